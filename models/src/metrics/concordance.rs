//! Harrell's concordance index, in n log n.

use rayon::prelude::*;

use super::ratio;

/// A row's three numbers, its sorted copy, and its count.
pub(super) const CONCORDANCE_ROW_BYTES: usize = 64;

/// How many ranks have been added below each, as a Fenwick tree.
struct Ranks(Vec<u64>);

impl Ranks {
    fn add(&mut self, rank: usize) {
        let (mut at, size) = (rank + 1, self.0.len());
        while at < size {
            self.0[at] += 1;
            at += at & at.wrapping_neg();
        }
    }

    fn below(&self, rank: usize) -> u64 {
        std::iter::successors(Some(rank), |at| (*at > 0).then(|| at & (at - 1))).map(|at| self.0[at]).sum()
    }
}

/// Of the pairs of rows in which one is known to have ended first, the share where its prediction is the lower. A tie of
/// predictions counts half. An event is whatever is not 0, and rows with a NaN do not count.
pub fn concordance(times: &[f64], predictions: &[f64], events: &[f64]) -> Option<f64> {
    let rows = (0..times.len()).filter(|&row| [times, predictions, events].iter().all(|values| !values[row].is_nan()));
    // Adding 0 makes the two zeros one.
    let mut rows = Vec::from_iter(rows.map(|row| (times[row] + 0.0, events[row] == 0.0, predictions[row] + 0.0, 0)));
    rows.par_sort_unstable_by(|a, b| a.2.total_cmp(&b.2));
    let mut distinct = 0;
    for tied in rows.chunk_by_mut(|a, b| a.2 == b.2) {
        tied.iter_mut().for_each(|row| row.3 = distinct);
        distinct += 1;
    }
    // A row that is censored at the time of an event has outlasted that.
    rows.par_sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    let (mut ended, mut count, mut halves, mut pairs) = (Ranks(vec![0; distinct + 1]), 0, 0u128, 0u128);
    for tied in rows.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
        halves += tied.iter().map(|row| u128::from(ended.below(row.3) + ended.below(row.3 + 1))).sum::<u128>();
        pairs += count * tied.len() as u128;
        if !tied[0].1 {
            tied.iter().for_each(|row| ended.add(row.3));
            count += tied.len() as u128;
        }
    }
    ratio(halves as f64, 2.0 * pairs as f64)
}

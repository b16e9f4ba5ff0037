//! What follows from how often each true label meets each predicted one.

use super::{mean, ratio};

/// One label's rows.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub actual: f64,
    predicted: f64,
    both: f64,
}

#[derive(Clone, Copy, Debug)]
pub enum Rate {
    Precision,
    Recall,
    F1,
}

impl Rate {
    fn of(self, tally: &Tally) -> Option<f64> {
        match self {
            Rate::Precision => ratio(tally.both, tally.predicted),
            Rate::Recall => ratio(tally.both, tally.actual),
            Rate::F1 => ratio(2.0 * tally.both, tally.actual + tally.predicted),
        }
    }
}

pub struct Contingency {
    pub(super) tallies: Vec<Tally>,
    /// The true label, the predicted one, and how many rows have them, which is not 0.
    cells: Vec<(usize, usize, f64)>,
    rows: f64,
}

impl Contingency {
    /// No pair of labels comes twice, and all are below `labels`.
    pub(super) fn new(labels: usize, cells: impl Iterator<Item = (usize, usize, f64)>) -> Contingency {
        let (mut tallies, mut cells) =
            (vec![Tally::default(); labels], Vec::from_iter(cells.filter(|cell| cell.2 > 0.0)));
        cells.sort_unstable_by_key(|cell| (cell.0, cell.1));
        for &(actual, predicted, count) in &cells {
            tallies[actual].actual += count;
            tallies[predicted].predicted += count;
            tallies[actual].both += if actual == predicted { count } else { 0.0 };
        }
        Contingency { rows: cells.iter().map(|cell| cell.2).sum(), tallies, cells }
    }

    pub(super) fn accuracy(&self) -> Option<f64> {
        ratio(self.tallies.iter().map(|tally| tally.both).sum(), self.rows)
    }

    pub(super) fn balanced_accuracy(&self) -> Option<f64> {
        mean(self.tallies.iter().filter_map(|tally| Rate::Recall.of(tally)))
    }

    /// Of one label, or else the mean over all that occur, with 0 where it is undefined.
    pub(super) fn rate(&self, rate: Rate, positive: Option<usize>) -> Option<f64> {
        let seen = self.tallies.iter().filter(|tally| tally.actual + tally.predicted > 0.0);
        positive.map_or_else(
            || mean(seen.map(|tally| rate.of(tally).unwrap_or(0.0))),
            |label| rate.of(&self.tallies[label]),
        )
    }

    pub(super) fn weighted_rate(&self, rate: Rate) -> Option<f64> {
        ratio(self.tallies.iter().map(|tally| tally.actual * rate.of(tally).unwrap_or(0.0)).sum(), self.rows)
    }

    pub(super) fn adjusted_rand(&self) -> Option<f64> {
        // Counts of pairs are exact here, where floats would cancel.
        let pairs = |count: f64| count as i128 * (count as i128 - 1) / 2;
        let [actual, predicted]: [i128; 2] = [|tally: &Tally| tally.actual, |tally: &Tally| tally.predicted]
            .map(|side| self.tallies.iter().map(side).map(pairs).sum());
        let both: i128 = self.cells.iter().map(|cell| pairs(cell.2)).sum();
        let [both, split, joined, apart] =
            [both, actual - both, predicted - both, pairs(self.rows) + both - actual - predicted]
                .map(|count| count as f64);
        let most = (both + split) * (split + apart) + (both + joined) * (joined + apart);
        Some(if split + joined == 0.0 { 1.0 } else { 2.0 * (both * apart - split * joined) / most })
    }

    pub(super) fn mutual_information(&self) -> f64 {
        let term = |&(actual, predicted, count): &(usize, usize, f64)| {
            count / self.rows
                * (count / self.tallies[actual].actual * (self.rows / self.tallies[predicted].predicted)).ln()
        };
        self.cells.iter().map(term).sum::<f64>().max(0.0)
    }

    /// The mutual information over these shares of the true labels' and the predicted ones' entropies.
    pub(super) fn explained(&self, [of_actual, of_predicted]: [f64; 2]) -> Option<f64> {
        let term = |count: f64| if count > 0.0 { count / self.rows * (self.rows / count).ln() } else { 0.0 };
        let entropy = self
            .tallies
            .iter()
            .map(|tally| of_actual * term(tally.actual) + of_predicted * term(tally.predicted))
            .sum();
        Some(ratio(self.mutual_information(), entropy).unwrap_or(1.0).min(1.0))
    }
}

//! Walks Parquet's hybrid of repeated and bit-packed runs. Each run's start depends on the one
//! before, which suits the host; the GPU is given the starts and unpacks the values.

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use arrow::util::bit_util::get_bit;
use bytemuck::{Pod, Zeroable};

use super::header::varint;

const REPEATED: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Run {
    /// The position of the run's first value, with `REPEATED` set for a run of one value.
    start: u32,
    /// That value, or else the byte where the packed values begin.
    payload: u32,
}

impl Run {
    pub fn first_value(self) -> usize {
        (self.start & !REPEATED) as usize
    }
}

/// The runs that hold the first `count` values, or `None` if `bytes` has fewer.
pub(super) fn find_runs(bytes: &[u8], bits: usize, count: usize) -> Option<Vec<Run>> {
    let (mut runs, mut rest, mut found) = (Vec::new(), bytes, 0);
    while found < count {
        let header = usize::try_from(varint(&mut rest)?).ok().filter(|&n| n < 1 << 33)?;
        let (start, packed) = (found as u32, header & 1 == 1);
        let length = (header / 2 * if packed { 8 } else { 1 }).min(count - found);
        let run = if packed {
            let payload = (bytes.len() - rest.len()) as u32;
            // Writers may leave out the padding of the last run.
            rest.split_off(..(length * bits).div_ceil(8))?;
            Run { start, payload }
        } else {
            let value = rest.split_off(..bits.div_ceil(8))?;
            Run { start: start | REPEATED, payload: value.iter().rfold(0, |sum, &byte| sum << 8 | u32::from(byte)) }
        };
        runs.extend((length > 0).then_some(run));
        found += length;
    }
    Some(runs)
}

/// The first `count` values of up to 8 bits, each with how many times it comes in a row.
pub(super) fn expand(bytes: &[u8], bits: usize, count: usize) -> Option<impl Iterator<Item = (u32, usize)>> {
    let runs = find_runs(bytes, bits, count)?;
    let ends = Vec::from_iter(runs.iter().skip(1).map(|run| run.first_value()).chain([count]));
    Some(runs.into_iter().zip(ends).flat_map(move |(run, end)| {
        let (is_repeated, length) = (run.start & REPEATED != 0, end - run.first_value());
        let packed = move |at: usize| {
            let bit = |k: usize| u32::from(get_bit(&bytes[run.payload as usize..], at * bits + k)) << k;
            (0..bits).map(bit).sum()
        };
        (0..if is_repeated { length.min(1) } else { length })
            .map(move |at| if is_repeated { (run.payload, length) } else { (packed(at), 1) })
    }))
}

/// The validity that one-bit definition levels stand for: `Some(None)` if no row is NULL.
pub(super) fn validity(levels: &[u8], rows: usize) -> Option<Option<BooleanBuffer>> {
    let runs = find_runs(levels, 1, rows)?;
    if runs.iter().all(|run| run.start & REPEATED != 0 && run.payload == 1) {
        return Some(None);
    }
    let mut bits = BooleanBufferBuilder::new(rows);
    let ends = runs.iter().skip(1).map(|run| run.first_value()).chain([rows]);
    for (run, end) in runs.iter().zip(ends) {
        let length = end - run.first_value();
        match (run.start & REPEATED != 0, run.payload) {
            (true, 0 | 1) => bits.append_n(length, run.payload == 1),
            (true, _) => return None,
            (false, byte) => bits.append_packed_range(0..length, &levels[byte as usize..]),
        }
    }
    let bits = bits.finish();
    Some((bits.count_set_bits() < rows).then_some(bits))
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn levels_of_both_kinds_of_run_become_bits() {
        let levels = [3 << 1, 1, 1 << 1 | 1, 0b0000_0101, 2 << 1, 0];
        let bits = validity(&levels, 13).unwrap().unwrap();
        assert_eq!(bits.set_indices().collect::<Vec<_>>(), [0, 1, 2, 3, 5]);
        assert_eq!(validity(&levels, 3), Some(None));
        assert_eq!(validity(&levels, 14), None);
    }

    #[test]
    fn runs_found_in_random_bytes_lie_within_them() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let bytes: Vec<u8> = (0..random.random_range(0..40)).map(|_| random.random()).collect();
            let (bits, count) = (random.random_range(0..=32), random.random_range(1..100));
            let Some(runs) = find_runs(&bytes, bits, count) else {
                continue;
            };
            accepted += 1;
            let ends = runs.iter().skip(1).map(|run| run.first_value()).chain([count]);
            for (run, end) in runs.iter().zip(ends).filter(|(run, _)| run.start & REPEATED == 0) {
                let packed_bits = (end - run.first_value()) * bits;
                assert!(run.payload as usize * 8 + packed_bits <= bytes.len() * 8);
            }
        }
        assert!(accepted > 1000);
    }
}

//! Chooses where each feature is cut into bins.

use arrow::datatypes::DataType;
use rayon::prelude::*;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::{NodeId, single_below};
use warpframe_kernels::trees::draw;

use crate::Result;
use crate::features::Feature;
use crate::statistics::moments;

/// The quantiles come from a sample of about this many values in all, within these numbers of rows.
const SAMPLE_VALUES: usize = 1 << 21;
const LEAST_SAMPLE_ROWS: usize = 1 << 13;
const MOST_SAMPLE_ROWS: usize = 1 << 17;

/// One row from each of `count` equal stretches, so that no period in the rows can bias them.
pub(super) fn spread_rows(rows: usize, count: usize) -> Vec<usize> {
    let start = |stretch: usize| stretch * rows / count.min(rows);
    (0..count.min(rows)).map(|at| start(at) + draw(0, at as u64) as usize % (start(at + 1) - start(at))).collect()
}

/// Cuts midway between values. While there are bins enough, each distinct value gets its own; the
/// others share them by their numbers of rows.
fn cuts_of(sorted: &[f64], mut bins: usize) -> impl Iterator<Item = (f64, f64)> {
    let runs: Vec<(f64, usize)> = sorted.chunk_by(|a, b| a == b).map(|run| (run[0], run.len())).collect();
    // A value that fills a bin by itself must not count toward the size of the others.
    let is_heavy = |count: usize| count * bins >= sorted.len();
    let heavy: Vec<bool> = runs.iter().map(|run| is_heavy(run.1)).collect();
    let mut heavy_left = heavy.iter().filter(|&&heavy| heavy).count();
    let mut light_left: usize = runs.iter().zip(&heavy).filter(|(_, heavy)| !**heavy).map(|(run, _)| run.1).sum();
    let (mut gaps, mut held) = (Vec::new(), 0);
    for (at, pair) in runs.windows(2).enumerate() {
        if heavy[at] {
            heavy_left -= 1
        } else {
            held += pair[0].1
        }
        let is_full = held * bins.saturating_sub(heavy_left).max(1) >= light_left;
        if bins > 1 && (heavy[at] || heavy[at + 1] || is_full || runs.len() - at <= bins) {
            gaps.push((pair[0].0, pair[1].0));
            (bins, light_left, held) = (bins - 1, light_left - held, 0);
        }
    }
    gaps.into_iter()
}

/// `inputs` are the features with NaN for NULL.
/// `categories` has the number of each categorical feature's named values, which are their own bins.
pub(super) fn find(
    dataset: &mut Dataset,
    features: &[Feature],
    inputs: &[NodeId],
    categories: &[Option<usize>],
    bins: usize,
) -> Result<Vec<Vec<f64>>> {
    let extremes = moments(dataset, features, None)?;
    let count = (SAMPLE_VALUES / features.len().next_power_of_two()).clamp(LEAST_SAMPLE_ROWS, MOST_SAMPLE_ROWS);
    let samples = dataset.sorted_sample(inputs, &spread_rows(dataset.rows(), count))?;
    let is_single = *dataset.graph.data_type(features[0].node) == DataType::Float32;
    let cuts = |(feature, mut sorted): (usize, Vec<f64>)| {
        if let Some(named) = categories[feature] {
            return (0..named).map(|code| code as f64 + 0.5).collect();
        }
        // The sample may have missed the few rows in which a flag is set.
        let (least, most) = (extremes[feature].min, extremes[feature].max);
        if least < most {
            sorted.splice(..0, sorted.first().is_none_or(|&first| least < first).then_some(least));
            sorted.extend(sorted.last().is_some_and(|&last| last < most).then_some(most));
        }
        let midway = |(low, high): (f64, f64)| match low.midpoint(high) {
            middle if is_single => single_below(middle).into(),
            middle => {
                if middle < high {
                    middle
                } else {
                    low
                }
            }
        };
        cuts_of(&sorted, bins).map(midway).collect()
    };
    Ok(samples.into_par_iter().enumerate().map(cuts).collect())
}

#[cfg(test)]
mod tests {
    use super::cuts_of;

    #[test]
    fn few_values_get_a_bin_each_and_many_share_them_evenly() {
        let lows = |sorted: &[f64], bins| cuts_of(sorted, bins).map(|gap| gap.0).collect::<Vec<_>>();
        assert_eq!(lows(&[1.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 3.0, 4.0], 4), [1.0, 2.0, 3.0]);
        assert_eq!(lows(&Vec::from_iter((1..=100).map(f64::from)), 4), [25.0, 50.0, 75.0]);
        let mostly_zero: Vec<f64> = [0.0; 900].into_iter().chain((1..=90).map(f64::from)).collect();
        assert_eq!(lows(&mostly_zero, 4), [0.0, 30.0, 60.0]);
        assert!(lows(&[], 4).is_empty());
    }
}

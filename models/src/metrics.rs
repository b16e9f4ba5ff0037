//! A classifier's scores, with scikit-learn's definitions. An undefined one is `None`.

use rayon::prelude::*;

pub(crate) const CLASSIFIER_METRICS: [&str; 8] =
    ["accuracy", "balanced_accuracy", "precision", "recall", "f1", "log_loss", "roc_auc", "average_precision"];

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    ratio(sum, count)
}

#[derive(Clone, Copy, Default)]
struct Tally {
    actual: f64,
    predicted: f64,
    both: f64,
}

/// The values of [`CLASSIFIER_METRICS`]: for the class `positive`, or else averaged over the
/// classes. A truth one past the last class is a label that the model has never seen.
pub(crate) fn classifier(
    truths: &[i32],
    predictions: &[i32],
    probabilities: &[&[f64]],
    positive: Option<usize>,
) -> [Option<f64>; 8] {
    let mut tallies = vec![Tally::default(); probabilities.len() + 1];
    for (&truth, &prediction) in truths.iter().zip(predictions) {
        tallies[truth as usize].actual += 1.0;
        tallies[prediction as usize].predicted += 1.0;
        tallies[truth as usize].both += f64::from(truth == prediction);
    }
    let of_classes = |score: fn(&Tally) -> Option<f64>| match positive {
        Some(class) => score(&tallies[class]),
        None => {
            let seen = tallies.iter().filter(|tally| tally.actual + tally.predicted > 0.0);
            mean(seen.map(|tally| score(tally).unwrap_or(0.0)))
        }
    };
    let recall = |tally: &Tally| ratio(tally.both, tally.actual);
    let surprise = |(row, &truth): (usize, &i32)| {
        let probability = probabilities.get(truth as usize).map_or(0.0, |column| column[row]);
        -probability.clamp(f64::EPSILON, 1.0 - f64::EPSILON).ln()
    };
    let ranked = positive.map_or(0..probabilities.len(), |class| class..class + 1);
    let rankings: Vec<_> = ranked.map(|class| ranking(probabilities[class], truths, class as i32)).collect();
    [
        ratio(tallies.iter().map(|tally| tally.both).sum(), truths.len() as f64),
        mean(tallies.iter().filter_map(recall)),
        of_classes(|tally| ratio(tally.both, tally.predicted)),
        of_classes(recall),
        of_classes(|tally| ratio(2.0 * tally.both, tally.actual + tally.predicted)),
        mean(truths.iter().enumerate().map(surprise)),
        mean(rankings.iter().filter_map(|ranking| ranking.0)),
        mean(rankings.iter().filter_map(|ranking| ranking.1)),
    ]
}

/// The ROC AUC and the average precision of one class against the rest. Equal scores count as one
/// threshold.
fn ranking(probabilities: &[f64], truths: &[i32], class: i32) -> (Option<f64>, Option<f64>) {
    // A probability has no sign, so its bits sort as it does and leave room for the truth.
    let key = |(p, &truth): (&f64, &i32)| p.to_bits() << 1 | u64::from(truth == class);
    let mut keys: Vec<u64> = probabilities.iter().zip(truths).map(key).collect();
    keys.par_sort_unstable_by(|a, b| b.cmp(a));
    let (mut positives, mut negatives, mut area, mut precisions) = (0.0, 0.0, 0.0, 0.0);
    for tied in keys.chunk_by(|a, b| a >> 1 == b >> 1) {
        let hits = tied.iter().filter(|&key| key & 1 == 1).count() as f64;
        let misses = tied.len() as f64 - hits;
        area += misses * (positives + hits / 2.0);
        (positives, negatives) = (positives + hits, negatives + misses);
        precisions += hits * positives / (positives + negatives);
    }
    (ratio(area, positives * negatives), ratio(precisions, positives))
}

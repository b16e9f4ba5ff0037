//! Metrics, with scikit-learn's definitions. One that is undefined is `None`.

mod aggregates;
mod concordance;
mod contingency;
mod curves;
mod scores;

pub use aggregates::{Form, Formula, Judgement, METRICS, Metric};
pub use concordance::concordance;
pub use curves::{PRECISION_RECALL_OPTIONS, ROC_OPTIONS};
pub(crate) use curves::{confusion_matrix, precision_recall_curve, roc_curve};
pub(crate) use scores::{SCORING, Scorer, Scoring, names_for};

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    ratio(sum, count)
}

/// The mean and the standard deviation, if all the values are defined.
pub(crate) fn mean_and_deviation(values: &[Option<f64>]) -> [Option<f64>; 2] {
    let values = values.iter().copied().collect::<Option<Vec<f64>>>().unwrap_or_default();
    let centre = mean(values.iter().copied());
    [centre, centre.and_then(|centre| mean(values.iter().map(|value| (value - centre).powi(2)))).map(f64::sqrt)]
}

//! A classifier's metrics that are tables. Each starts with a column of labels.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, UInt32Array};
use arrow::compute::take;
use warpframe_kernels::ranking::Steps;

use super::{Scorer, ratio};
use crate::Result;
use crate::options::{Kind, OptionSpec, Options};

const fn drop_intermediate(default: bool) -> OptionSpec {
    OptionSpec::new(
        &["drop_intermediate"],
        Kind::Flag(default),
        "Leave out the points that do not change the curve's shape.",
    )
}

pub const ROC_OPTIONS: &[OptionSpec] = &[drop_intermediate(true)];
pub const PRECISION_RECALL_OPTIONS: &[OptionSpec] = &[drop_intermediate(false)];

/// The true label, which is NULL for those that training did not see; the predicted one; and the count.
pub(crate) fn confusion_matrix(scorer: &mut Scorer, labels: &ArrayRef) -> Result<Vec<ArrayRef>> {
    let (classes, has_unseen) = (labels.len() as u32, scorer.unseen()? > 0.0);
    let cells = || 0..(classes + u32::from(has_unseen)) * classes;
    let actual = UInt32Array::from_iter(cells().map(|cell| Some(cell / classes).filter(|&class| class < classes)));
    let predicted = UInt32Array::from_iter_values(cells().map(|cell| cell % classes));
    let counts = Int64Array::from_iter_values(cells().zip(scorer.confusion()?).map(|(_, &count)| count as i64));
    Ok(vec![take(labels, &actual, None)?, take(labels, &predicted, None)?, Arc::new(counts)])
}

type Point = [Option<f64>; 3];

/// The points of the positive class, or of each class against the rest.
fn curves(scorer: &mut Scorer, labels: &ArrayRef, points: impl Fn(&Steps) -> Vec<Point>) -> Result<Vec<ArrayRef>> {
    let (mut classes, mut all) = (Vec::new(), Vec::new());
    for class in scorer.ranked_classes().take(if scorer.dataset.rows() > 0 { usize::MAX } else { 0 }) {
        let is_positive = scorer.is_of_class(class);
        all.extend(points(&scorer.dataset.steps(scorer.outputs[class], is_positive)?));
        classes.resize(all.len(), class as u32);
    }
    let column = |at: usize| Arc::new(Float64Array::from_iter(all.iter().map(|point| point[at]))) as ArrayRef;
    Ok(vec![take(labels, &UInt32Array::from(classes), None)?, column(0), column(1), column(2)])
}

/// The first step, the last, and those that are corners; or all, if the options say so.
fn kept(steps: &Steps, options: &Options, is_corner: impl Fn(usize) -> bool) -> Vec<usize> {
    let (last, keeps_all) = (steps.thresholds.len() - 1, !options.flag(&ROC_OPTIONS[0]));
    (0..=last).filter(|&at| keeps_all || at == 0 || at == last || is_corner(at)).collect()
}

fn share(counts: &[f64], at: usize) -> Option<f64> {
    ratio(counts[at], counts[counts.len() - 1])
}

/// The threshold, from infinity down, and the false and true positive rates.
pub(crate) fn roc_curve(scorer: &mut Scorer, labels: &ArrayRef, options: &Options) -> Result<Vec<ArrayRef>> {
    curves(scorer, labels, |steps @ Steps { thresholds, positives, negatives }| {
        let bends =
            |at: usize| [positives, negatives].iter().any(|counts| counts[at - 1] + counts[at + 1] != 2.0 * counts[at]);
        let point = |at: usize| [Some(thresholds[at]), share(negatives, at), share(positives, at)];
        let [_, false_rate, true_rate] = point(0).map(|rate| rate.map(|_| 0.0));
        [[Some(f64::INFINITY), false_rate, true_rate]]
            .into_iter()
            .chain(kept(steps, options, bends).into_iter().map(point))
            .collect()
    })
}

/// The threshold, up to infinity, the precision and the recall.
pub(crate) fn precision_recall_curve(
    scorer: &mut Scorer,
    labels: &ArrayRef,
    options: &Options,
) -> Result<Vec<ArrayRef>> {
    curves(scorer, labels, |steps @ Steps { thresholds, positives, negatives }| {
        let point = |at: usize| {
            [Some(thresholds[at]), ratio(positives[at], positives[at] + negatives[at]), share(positives, at)]
        };
        let end = [Some(f64::INFINITY), Some(1.0), share(positives, 0).map(|_| 0.0)];
        kept(steps, options, |at| positives[at - 1] != positives[at + 1])
            .into_iter()
            .rev()
            .map(point)
            .chain([end])
            .collect()
    })
}

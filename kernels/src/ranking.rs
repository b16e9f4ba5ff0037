//! How well scores put positive rows before the others. Equal scores count as one threshold.

use arrow::datatypes::DataType::Float64;
use rayon::prelude::*;

use crate::program::float_of_key;
use crate::program::{Graph, NodeId, Op, key_of_float};

/// A metric of labels and scores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scoring {
    LogLoss,
    RocAuc,
    AveragePrecision,
}

/// Each distinct score from the greatest down, and how many rows of either kind reach it.
#[derive(Debug, Default)]
pub struct Steps {
    pub thresholds: Vec<f64>,
    pub positives: Vec<f64>,
    pub negatives: Vec<f64>,
}

const LIKELIEST: f64 = 1.0 - f64::EPSILON;

/// The log loss of a row whose true label has this Float64 probability.
pub fn surprise(graph: &mut Graph, probability: NodeId) -> NodeId {
    let [least, most] = [f64::EPSILON, LIKELIEST].map(|bound| graph.number(bound, &Float64));
    let raised = graph.call("greatest", &[probability, least]);
    let bounded = graph.call("least", &[raised, most]);
    let log = graph.call("ln", &[bounded]);
    graph.add(Op::Negate, &[log], Float64)
}

impl Steps {
    /// Of each row's score, which is not NaN, and whether it is positive.
    pub fn of(rows: impl Iterator<Item = (f64, bool)>) -> Steps {
        let (mut keys, mut steps) = ([Vec::new(), Vec::new()], Steps::default());
        rows.for_each(|(score, is_positive)| keys[usize::from(is_positive)].push(key_of_float(score)));
        keys.iter_mut().for_each(|keys| keys.par_sort_unstable());
        let [mut negatives, mut positives] = keys;
        let totals = [positives.len(), negatives.len()];
        while let Some(&key) = positives.last().max(negatives.last()) {
            while positives.pop_if(|other| *other == key).or_else(|| negatives.pop_if(|other| *other == key)).is_some()
            {
            }
            steps.thresholds.push(float_of_key(key));
            steps.positives.push((totals[0] - positives.len()) as f64);
            steps.negatives.push((totals[1] - negatives.len()) as f64);
        }
        steps
    }

    /// The ROC AUC and the average precision, where they are defined.
    pub fn areas(&self) -> [Option<f64>; 2] {
        let (mut before, mut area, mut precisions) = ([0.0; 2], 0.0, 0.0);
        for (&positives, &negatives) in self.positives.iter().zip(&self.negatives) {
            area += (negatives - before[1]) * (positives + before[0]) / 2.0;
            precisions += (positives - before[0]) * positives / (positives + negatives);
            before = [positives, negatives];
        }
        [(area, before[0] * before[1]), (precisions, before[0])].map(|(sum, whole)| (whole > 0.0).then(|| sum / whole))
    }
}

impl Scoring {
    /// The rows are as for [`Steps::of`].
    pub fn of(self, rows: impl Iterator<Item = (f64, bool)>) -> Option<f64> {
        match self {
            Scoring::RocAuc => Steps::of(rows).areas()[0],
            Scoring::AveragePrecision => Steps::of(rows).areas()[1],
            Scoring::LogLoss => {
                let own =
                    |(probability, is_positive): (f64, bool)| if is_positive { probability } else { 1.0 - probability };
                let add = |(sum, count), own: f64| (sum - own.clamp(f64::EPSILON, LIKELIEST).ln(), count + 1.0);
                let (sum, count) = rows.map(own).fold((0.0, 0.0), add);
                (count > 0.0).then(|| sum / count)
            }
        }
    }
}

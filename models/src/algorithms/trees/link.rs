//! Turns a forest's sums into a task's outputs.

use std::sync::Arc;

use arrow::array::{Float64Array, Int32Array};
use arrow::datatypes::DataType::Float64;
use warpframe_kernels::program::{Comparison, Dense, DenseKind, Forest, Graph, NodeId, Op};

use crate::features::Feature;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Link {
    Identity,
    Exponential,
    /// A regressor's sigmoid.
    Probability,
    /// One margin, which times `slope` is the log-odds of the class `positive`.
    Logistic {
        positive: usize,
        slope: f64,
    },
    Softmax,
    /// One sum, which is the probability of the class `positive`.
    Share {
        positive: usize,
    },
    Shares,
    /// A mean depth, against the `usual` one. Scores are less `offset`, and outliers' are negative.
    Isolation {
        usual: f64,
        offset: f64,
    },
}

/// A dense operation on one input, that gives `own` for the class `positive` and `other` for the other.
fn two_classes(kind: DenseKind, positive: usize, own: (f64, f64), other: (f64, f64)) -> Dense {
    let classes = if positive == 1 { [other, own] } else { [own, other] };
    Dense {
        kind,
        rows: classes.iter().map(|class| vec![class.0]).collect(),
        bias: classes.iter().map(|class| class.1).collect(),
    }
}

impl Link {
    pub fn outputs(self, graph: &mut Graph, forest: Forest, inputs: &[NodeId]) -> Vec<NodeId> {
        let sums = graph.outputs(Op::Forest(Arc::new(forest)), inputs);
        self.of_sums(graph, &sums)
    }

    pub fn of_sums(self, graph: &mut Graph, sums: &[NodeId]) -> Vec<NodeId> {
        let exp = |graph: &mut Graph, power| graph.add(Op::Call("exp".into()), &[power], Float64);
        let line = |graph: &mut Graph, node, factor, offset| {
            Feature { name: "score".into(), node }.scaled(graph, 0.0, factor, offset, None)
        };
        let unchanged = |kind| {
            Dense::unbiased(
                kind,
                (0..sums.len()).map(|row| (0..sums.len()).map(|at| f64::from(at == row)).collect()).collect(),
            )
        };
        match self {
            Link::Identity => sums.to_vec(),
            Link::Exponential => vec![exp(graph, sums[0])],
            Link::Probability => vec![Link::Logistic { positive: 1, slope: 1.0 }.of_sums(graph, sums)[1]],
            Link::Logistic { positive, slope } => {
                graph.dense(two_classes(DenseKind::Softmax, positive, (slope, 0.0), (0.0, 0.0)), sums)
            }
            Link::Softmax => graph.dense(unchanged(DenseKind::Softmax), sums),
            Link::Share { positive } => {
                graph.dense(two_classes(DenseKind::Greatest, positive, (1.0, 0.0), (-1.0, 1.0)), sums)
            }
            Link::Shares => graph.dense(unchanged(DenseKind::Greatest), sums),
            Link::Isolation { usual, offset } => {
                let power = line(graph, sums[0], -std::f64::consts::LN_2 / usual, 0.0);
                let oddness = exp(graph, power);
                let (score, zero) =
                    (line(graph, oddness, -1.0, -offset), graph.literal(Arc::new(Float64Array::from(vec![0.0]))));
                let is_outlier = graph.compare(Comparison::Less, score, zero);
                let [outlier, inlier] = [-1, 1].map(|label| graph.literal(Arc::new(Int32Array::from(vec![label]))));
                vec![graph.choose(is_outlier, outlier, inlier), score]
            }
        }
    }
}

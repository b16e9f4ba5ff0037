//! `PREDICT(..., shap => true)`: each feature's share in a model's margin.

use std::sync::Arc;

use arrow::array::Float64Array;
use arrow::datatypes::DataType::Float64;
use warpframe_kernels::program::{Arithmetic, Dense, Explanation, Graph, Node, NodeId, Op};

use crate::features::Feature;
use crate::model::{Head, Model};
use crate::names::{as_suffix, numbered};
use crate::{Result, refuse};

/// One margin's mean over the training rows, and each feature's name and share.
type Shares = (f64, Vec<(String, NodeId)>);

/// The forest or the matrix that gives the margins from which `output` follows.
pub(crate) fn margins_of(graph: &Graph, output: NodeId) -> Option<&Node> {
    let several = |mut id: NodeId| {
        while !matches!(graph[id].op, Op::Dense(_) | Op::Forest(_)) {
            id = *graph[id].args.first()?;
        }
        Some(&graph[id])
    };
    let nearest = several(output)?;
    match (&nearest.op, &graph[nearest.args[0]].op) {
        (Op::Dense(_), Op::Output(_)) => several(nearest.args[0]),
        _ => Some(nearest),
    }
}

impl Model {
    /// The column that a feature named `column=value` indicates a value of.
    fn indicated_column<'a>(&self, feature: &'a str) -> &'a str {
        let mut prefixes = feature.match_indices('=').map(|(at, _)| &feature[..at]);
        prefixes
            .clone()
            .find(|prefix| self.inputs.iter().any(|input| input == prefix))
            .or(prefixes.next())
            .unwrap_or(feature)
    }

    /// A coefficient times its term's distance from its mean, which is also what stands in for NULL.
    fn linear_shares(
        &self,
        graph: &mut Graph,
        names: &[Arc<str>],
        terms: &[NodeId],
        (weights, mut base): (Vec<f64>, f64),
    ) -> Result<Shares> {
        let (mut shares, mut last_category) = (Vec::<(String, NodeId)>::new(), None);
        for ((name, &term), weight) in names.iter().zip(terms).zip(weights) {
            let (Op::Scale(scale), &[mut below]) = (&graph[term].op, &graph[term].args[..]) else {
                refuse!("shap cannot explain this model: it does not have its features' means");
            };
            let mean = scale.fill.unwrap_or(0.0);
            base += weight * mean;
            while let Op::Cast(_) = graph[below].op {
                below = graph[below].args[0];
            }
            let category = matches!(graph[below].op, Op::Indicator(_)).then(|| graph[below].args[0]);
            let node = graph.cast(term, Float64);
            let share = Feature { name: name.clone(), node }.scaled(graph, mean, weight, 0.0, None);
            match shares.last_mut() {
                Some((_, sum)) if category.is_some() && category == last_category => {
                    *sum = graph.add(Op::Arithmetic(Arithmetic::Add), &[*sum, share], Float64);
                }
                _ => shares.push((if category.is_some() { self.indicated_column(name) } else { name }.into(), share)),
            }
            last_category = category;
        }
        Ok((base, shares))
    }

    /// The new columns, for a model whose first output is `output` in `graph`.
    pub(crate) fn shap_columns(&self, graph: &mut Graph, output: NodeId) -> Result<Vec<(String, NodeId)>> {
        if let Some(sparse) = self.steps.last().and_then(|step| step.sparse.first()) {
            refuse!(
                "shap gives a column for each feature, and so cannot explain the sparse column \"{}\"",
                sparse.column
            );
        }
        let margins = match self.head {
            Head::Clusterer | Head::Mixture | Head::Membership | Head::Density => None,
            Head::Parametric { .. } => {
                let nodes = graph.reachable(&[output], |_| false).into_iter().map(|id| &graph[id]);
                nodes.rev().find(|node| matches!(node.op, Op::Forest(_)))
            }
            _ => margins_of(graph, output),
        };
        let found = margins.cloned().zip(self.steps.last());
        let Some((Node { op, args, .. }, step)) = found.filter(|(node, step)| node.args.len() == step.features.len())
        else {
            refuse!("shap explains trees and linear models, and not {}", self.algorithm);
        };
        let (suffixes, positive) = match &self.head {
            Head::Classifier { positive: None, texts, .. } => {
                (texts.iter().map(|text| format!("_{}", as_suffix(text))).collect(), None)
            }
            Head::Classifier { positive, .. } => (vec![String::new()], *positive),
            Head::Parametric { parameters, .. } => {
                (parameters.iter().map(|name| format!("_{}", as_suffix(name))).collect(), None)
            }
            _ => (vec![String::new()], None),
        };
        let mut columns = Vec::new();
        for (margin, suffix) in suffixes.iter().enumerate() {
            let (base, shares) = match &op {
                Op::Forest(forest) if forest.bases.len() == suffixes.len() => {
                    let explanation = Explanation::new(forest.clone(), margin)?;
                    let names = step.features.iter().map(|name| name.to_string());
                    (explanation.base(), names.zip(graph.outputs(Op::Shap(explanation), &args)).collect())
                }
                Op::Dense(dense) if dense.rows.len() == suffixes.len() + usize::from(positive.is_some()) => {
                    self.linear_shares(graph, &step.features, &args, linear_margin(dense, margin, positive))?
                }
                _ => refuse!("shap cannot explain this model: its margins are not those of its classes"),
            };
            columns.push((format!("shap_base{suffix}"), graph.literal(Arc::new(Float64Array::from(vec![base])))));
            columns.extend(shares.into_iter().map(|(name, node)| (format!("shap_{name}{suffix}"), node)));
        }
        Ok(numbered(columns.iter().map(|column| column.0.clone()))
            .into_iter()
            .zip(columns)
            .map(|(name, column)| (name, column.1))
            .collect())
    }
}

/// A margin's coefficients and bias. Of two classes, it is the positive one's less the other's.
fn linear_margin(dense: &Dense, margin: usize, positive: Option<usize>) -> (Vec<f64>, f64) {
    let bias = |row: usize| dense.bias.get(row).copied().unwrap_or(0.0);
    match positive {
        Some(own) => {
            (dense.rows[own].iter().zip(&dense.rows[1 - own]).map(|(a, b)| a - b).collect(), bias(own) - bias(1 - own))
        }
        None => (dense.rows[margin].clone(), bias(margin)),
    }
}

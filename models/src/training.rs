//! What an algorithm's `fit` is given, and what it gives back.

use std::sync::Arc;

use arrow::array::ArrayRef;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::neighbours::Directory;
use warpframe_kernels::program::{NodeId, NodeMap, Program};

use crate::features::{Feature, Source, SparseFeature};
use crate::model::Parameter;
use crate::options::Options;
use crate::target::{Classes, Target};
use crate::{Result, refuse};

/// What an algorithm is given to fit. The dataset has rows, and none of them has weight 0.
pub(crate) struct Training<'a> {
    pub name: &'static str,
    pub dataset: &'a mut Dataset,
    pub options: &'a Options,
    pub features: &'a [Feature],
    /// For each feature that is a numbered category, how many values have a number of their own.
    pub categories: &'a [Option<usize>],
    pub sparse: &'a [SparseFeature],
    pub raw: &'a [Source],
    /// The event's column, the formula's columns, those that a measure judges, or those that a search carries.
    pub given: &'a [Source],
    pub formula: Option<&'a Program>,
    pub target: Option<&'a Target>,
    pub weight: Option<NodeId>,
    pub warnings: &'a mut Vec<String>,
    /// What parameters are listed by: the features, and whatever the algorithm adds for raw columns.
    pub names: Vec<Arc<str>>,
    /// What each place of a list or sparse column that a step made stands for.
    pub part_names: &'a mut NodeMap<Arc<[String]>>,
    /// Whether it is a table function, whose model is never stored.
    pub is_call: bool,
    /// Whether no later step reads its outputs.
    pub is_last: bool,
    pub findings: &'a mut Findings,
}

/// What a fit may leave beside its outputs.
#[derive(Default)]
pub(crate) struct Findings {
    /// Of a table function: its outputs in all rows, which nothing else can compute.
    pub own_values: Option<Vec<ArrayRef>>,
    pub directory: Option<Directory>,
}

impl<'a> Training<'a> {
    pub fn refuse_weight(&self) -> Result<()> {
        match self.weight {
            Some(_) => refuse!("{} takes no WEIGHT with these options", self.name),
            None => Ok(()),
        }
    }

    pub fn classes(&self) -> Result<&'a Classes> {
        match self.target {
            Some(Target::Classes(classes)) => Ok(classes),
            _ => refuse!("{} needs classes as its target", self.name),
        }
    }

    pub fn number(&self) -> Result<&'a Feature> {
        match self.target {
            Some(Target::Number(number)) => Ok(number),
            _ => refuse!("{} needs a numeric target", self.name),
        }
    }

    /// The dense features and the sparse ones' indices.
    pub fn width(&self) -> usize {
        self.features.len() + self.sparse.iter().map(|column| column.width).sum::<usize>()
    }

    pub fn warn_of_no_convergence(&mut self, iterations: usize) {
        self.warnings.push(format!("{} did not converge in {iterations} iterations; raise max_iter or tol", self.name));
    }
}

/// What was learned, as nodes of the dataset's graph and as numbers for people to read.
pub(crate) struct Fitted {
    pub outputs: Vec<NodeId>,
    pub parameters: Vec<Parameter>,
    pub converged: bool,
}

impl Fitted {
    pub fn new(outputs: Vec<NodeId>, parameters: Vec<Parameter>) -> Fitted {
        Fitted { outputs, parameters, converged: true }
    }
}

//! A pipeline: row-wise steps, filters and transformers, and last the algorithm being trained.
//!
//! It is planned from names and types alone, as one graph in which each fitted column is a
//! placeholder. Fitting then fills the placeholders in, a step at a time, on one dataset.

mod choice;
mod fit;
mod plan;
mod search;
mod step;
mod validation;

use std::ops::Range;

use arrow::datatypes::DataType;
pub use choice::{Roles, Selection};
pub use fit::Trained;
pub use plan::{Column, PipelineBuilder};
pub use validation::VALIDATE_OPTIONS;
use validation::Validation;
use warpframe_kernels::program::{Graph, NodeId, NodeMap};

use crate::features::Source;
use crate::registry::{Call, Task};

#[derive(Debug)]
struct Step {
    call: Call,
    sources: Vec<Source>,
    /// Of a supervised transformer.
    target: Option<Source>,
    /// See [`crate::registry::Training::given`].
    given: Vec<Source>,
    /// Placeholders for the columns that the step gives to later ones. A column-wise step has one for each
    /// source, and may then have an indicator for each.
    outputs: Vec<NodeId>,
    /// Of a projection's outputs.
    names: Vec<String>,
}

#[derive(Debug)]
enum Stage {
    Fit(Step),
    Filter(NodeId),
    Limit(Range<usize>),
}

#[derive(Debug)]
pub struct Pipeline {
    graph: Graph,
    /// The names of the graph's inputs, which are the rows that a model takes.
    inputs: Vec<String>,
    /// The columns that training reads, and where each is among those of the source.
    reads: Vec<(usize, NodeId)>,
    stages: Vec<Stage>,
    last: Step,
    target: Option<Source>,
    weight: Option<Source>,
    validation: Option<Validation>,
    /// Whether it is a table function, and not TRAIN.
    is_call: bool,
    /// For a transformer: the columns that it makes, and the inputs that it drops.
    made: Vec<(String, NodeId)>,
    dropped: Vec<String>,
    warnings: Vec<String>,
}

impl Pipeline {
    /// The columns of the source that [`Pipeline::fit`] wants, in the order it wants them.
    pub fn columns_read(&self) -> Vec<usize> {
        self.reads.iter().map(|read| read.0).collect()
    }

    pub fn algorithm(&self) -> &'static str {
        self.last.call.algorithm.name()
    }

    pub fn task(&self) -> Task {
        self.last.call.algorithm.task
    }

    /// For a transformer or clusterer called on a relation: the columns that it makes, and the
    /// names of those that it drops. A made column takes the place of any other of its name.
    pub fn reshaping(&self) -> (Vec<(&str, DataType)>, &[String]) {
        let made = match self.last.call.algorithm.task.is_transformer() {
            true => (self.made.iter()).map(|(name, node)| (&**name, self.graph.data_type(*node).clone())).collect(),
            false => self.task().added_columns(),
        };
        (made, &self.dropped)
    }

    /// For a table function. The warnings of planning are about TRAIN's clauses.
    pub fn for_call(self) -> Pipeline {
        Pipeline { is_call: true, warnings: Vec::new(), ..self }
    }

    pub fn is_validated(&self) -> bool {
        self.validation.is_some()
    }

    fn steps(&self) -> impl Iterator<Item = &Step> {
        let inner = self.stages.iter().filter_map(|stage| if let Stage::Fit(step) = stage { Some(step) } else { None });
        inner.chain([&self.last])
    }

    /// Roughly how many times fitting goes through the rows.
    pub fn effort(&self) -> f64 {
        let of_trials = |validation: &Validation| {
            validation.fold_count() * validation.trials(self).map_or(1, |trials| trials.len())
        };
        (1 + self.validation.as_ref().map_or(0, of_trials)) as f64
            * self.steps().map(|step| step.call.algorithm.effort).sum::<f64>()
    }

    /// Why the GPU cannot fit this pipeline, if it cannot.
    pub fn gpu_obstacle(&self) -> Option<String> {
        let given = self.stages.iter().flat_map(|stage| match stage {
            Stage::Fit(step) => &step.outputs[..],
            _ => &[],
        });
        let given: Vec<NodeId> = self.reads.iter().map(|read| read.1).chain(given.copied()).collect();
        let given: NodeMap<usize> = given.into_iter().zip(0..).collect();
        let mut roots = self.roots();
        roots.retain(|root| !self.last.outputs.contains(root));
        let live = self.graph.reachable(&roots, |_| false);
        for stage in &self.stages {
            if let Stage::Fit(step) = stage {
                let sources = step.sources.iter().map(|source| source.node);
                roots.extend(sources.filter(|node| live.binary_search(node).is_ok()));
            }
        }
        let of_formula = || self.last.call.formula.as_ref()?.gpu_obstacle();
        self.graph.extract(&roots, |id| given.get(&id).copied()).gpu_obstacle().or_else(of_formula)
    }

    /// Everything that fitting needs the value of.
    fn roots(&self) -> Vec<NodeId> {
        let filters = self.stages.iter().filter_map(|stage| match stage {
            Stage::Filter(condition) => Some(*condition),
            _ => None,
        });
        let of_folds = self.validation.iter().flat_map(|validation| validation.groups.iter().chain(&validation.time));
        let roles = self.steps().flat_map(|step| &step.target).chain(&self.target).chain(&self.weight).chain(of_folds);
        let sources = self.last.sources.iter().chain(&self.last.given).chain(roles);
        let made = self.made.iter().map(|made| made.1);
        sources.map(|source| source.node).chain(filters).chain(made).collect()
    }
}

impl std::fmt::Display for Pipeline {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for stage in &self.stages {
            match stage {
                Stage::Fit(step) => write!(f, "{} |> ", step.call)?,
                Stage::Filter(_) => f.write_str("filter |> ")?,
                Stage::Limit(_) => f.write_str("limit |> ")?,
            }
        }
        self.last.call.fmt(f)
    }
}

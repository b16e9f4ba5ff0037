//! Fits a planned pipeline. Each step sees the one dataset through the steps before it.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::ArrayRef;
use warpframe_kernels::dataset::{Dataset, Shard, Store};
use warpframe_kernels::program::{Constant, Graph, NodeId, NodeMap};

use super::{Pipeline, Stage, Step};
use crate::algorithms::neighbours::N_NEIGHBORS;
use crate::algorithms::trees::{formula, natural};
use crate::family::Family;
use crate::features::Source;
use crate::model::{FittedStep, Head, Model};
use crate::options::{Options, POS_LABEL, Value};
use crate::registry::{Findings, Task};
use crate::target::{Classes, Target, read_labels, read_numbers, read_weights};
use crate::{Result, refuse};

/// A model, and how its training went.
pub struct Trained {
    pub model: Model,
    pub rows: usize,
    /// Those with a NULL target.
    pub rows_skipped: usize,
    /// The columns that the last step learned from.
    pub features: Vec<String>,
    pub converged: bool,
    pub warnings: Vec<String>,
    /// If it was validated: the mean of the folds' scores, and their deviation.
    pub score: Option<[Option<f64>; 2]>,
    /// For a supervised transformer called on a relation: the columns that it makes of each shard that has rows.
    /// They are cross-fitted, so the model would give others.
    pub cross_fitted: Option<Vec<Shard>>,
    /// For a table function that works on all rows at once: the columns that it makes, which its model cannot.
    pub own_values: Option<Vec<ArrayRef>>,
}

pub(super) struct Fitting<'a> {
    pub pipeline: &'a Pipeline,
    /// The planned nodes that the result depends on, in order.
    live: &'a [NodeId],
    pub dataset: Dataset,
    /// Where each planned node stands in the dataset's graph.
    pub copies: NodeMap,
    /// The placeholders of columns that a step turned out not to make.
    pub absent: HashSet<NodeId>,
    pub part_names: NodeMap<Arc<[String]>>,
    pub target: Option<Target>,
    pub weight: Option<NodeId>,
    pub steps: Vec<FittedStep>,
    pub findings: Findings,
    pub converged: bool,
    pub warnings: Vec<String>,
}

impl Pipeline {
    /// `rows` have the columns of [`Pipeline::columns_read`].
    pub fn fit(&self, rows: Store) -> Result<Trained> {
        let (mut graph, mut copies) = (Graph::default(), NodeMap::default());
        let reads: Vec<NodeId> = self.reads.iter().map(|read| read.1).collect();
        let (columns, live) =
            (graph.import(&self.graph, &reads, &mut copies), self.graph.reachable(&self.roots(), |_| false));
        let mut fitting = Fitting {
            pipeline: self,
            live: &live,
            dataset: Dataset::new(graph, &columns, rows),
            copies,
            absent: HashSet::new(),
            part_names: NodeMap::default(),
            target: None,
            weight: None,
            steps: Vec::new(),
            findings: Findings::default(),
            converged: true,
            warnings: self.warnings.clone(),
        };
        if self.validation.is_none() {
            self.steps().try_for_each(|step| step.call.options.refuse_searches(step.call.algorithm.name()))?;
        }
        let outcome = self.validation.as_ref().map(|validation| validation.run(&mut fitting)).transpose()?;
        let chosen = &mut outcome.iter().flat_map(|outcome| &outcome.best);
        for stage in &self.stages {
            match stage {
                Stage::Fit(step) => fitting.fit_inner(step, &step.call.options.choosing(chosen))?,
                Stage::Limit(rows) => fitting.dataset.slice(rows.clone())?,
                Stage::Filter(condition) => drop(fitting.filter(*condition)?),
            }
        }
        let offered = fitting.dataset.rows();
        let rows = fitting.read_roles(&self.last.call.options.get(&POS_LABEL))?;
        let (head, outputs) = fitting.fit_last(&self.last.call.options.choosing(chosen))?;
        let is_cross_fitted = self.is_call && self.last.target.is_some();
        let present = self.last.sources.iter().filter(|source| !fitting.absent.contains(&source.node));
        Ok(Trained {
            rows,
            rows_skipped: offered - rows,
            features: present.map(|source| source.name.clone()).collect(),
            score: outcome.as_ref().map(|outcome| outcome.score),
            cross_fitted: is_cross_fitted.then(|| fitting.dataset.shards_of(&outputs)).transpose()?,
            own_values: fitting.findings.own_values,
            model: Model {
                algorithm: self.algorithm().into(),
                inputs: self.inputs.clone(),
                program: fitting.dataset.graph.program(&outputs),
                head,
                steps: fitting.steps,
                statement: String::new(),
                rows: Some(rows),
                trials: outcome.map_or(Vec::new(), |outcome| outcome.table),
            },
            converged: fitting.converged,
            warnings: fitting.warnings,
        })
    }
}

fn regressor_head(task: Task, options: &Options, target: String) -> Result<Head> {
    let family = match task {
        Task::Distribution => natural::family(options)?,
        Task::Survival => Family::Weibull,
        Task::Formula => {
            let parameters = formula::unknowns(options)?.into_iter().map(|unknown| unknown.name).collect();
            return Ok(Head::Parametric { target, parameters, family: None });
        }
        _ => return Ok(Head::Regressor { target }),
    };
    let parameters = family.parameters().iter().map(|&name| name.into()).collect();
    Ok(Head::Parametric { target, parameters, family: Some(family) })
}

impl<'a> Fitting<'a> {
    /// The same state, to go another way with. It has no record of the steps so far.
    pub fn fork(&self) -> Fitting<'a> {
        Fitting {
            dataset: self.dataset.fork(),
            copies: self.copies.clone(),
            absent: self.absent.clone(),
            part_names: self.part_names.clone(),
            target: self.target.clone(),
            steps: Vec::new(),
            findings: Findings::default(),
            warnings: Vec::new(),
            ..*self
        }
    }

    pub fn is_live(&self, node: NodeId) -> bool {
        self.live.binary_search(&node).is_ok()
    }

    pub fn copy(&mut self, node: NodeId) -> NodeId {
        match self.copies.get(&node) {
            Some(&copy) => copy,
            None => self.dataset.graph.import(&self.pipeline.graph, &[node], &mut self.copies)[0],
        }
    }

    pub fn source(&mut self, planned: &Source) -> Source {
        Source { node: self.copy(planned.node), ..planned.clone() }
    }

    pub fn require_rows(&self, step: &Step) -> Result<()> {
        match self.dataset.rows() {
            0 => refuse!("{} has no rows to learn from: its input is empty", step.call.algorithm.name()),
            _ => Ok(()),
        }
    }

    /// Returns the condition's node in the dataset.
    pub fn filter(&mut self, planned: NodeId) -> Result<NodeId> {
        let condition = self.copy(planned);
        self.dataset.filter(condition)?;
        Ok(condition)
    }

    pub fn is_needed(&self, step: &Step) -> bool {
        step.outputs.iter().any(|&output| self.is_live(output))
    }

    pub fn fit_inner(&mut self, step: &Step, options: &Options) -> Result<()> {
        if self.is_needed(step) { self.fit(step, options).map(drop) } else { Ok(()) }
    }

    /// Reads the target and the weight. Returns how many rows have a target.
    pub fn read_roles(&mut self, pos_label: &Value) -> Result<usize> {
        let pipeline = self.pipeline;
        self.require_rows(&pipeline.last)?;
        let target = pipeline.target.as_ref().map(|target| self.source(target));
        let mut labels = None;
        if let Some(target) = &target {
            match pipeline.last.call.algorithm.task.is_classifier() {
                true => labels = Some(read_labels(&mut self.dataset, target)?),
                false => self.target = Some(Target::Number(read_numbers(&mut self.dataset, target)?)),
            }
            if self.dataset.rows() == 0 {
                refuse!("the target \"{}\" is NULL in every row", target.name);
            }
        }
        let rows = self.dataset.rows();
        if let Some(weight) = &pipeline.weight {
            let weight = self.source(weight);
            self.weight = Some(read_weights(&mut self.dataset, &weight)?);
        }
        if let (Some(target), Some(mut labels)) = (&target, labels) {
            if self.dataset.rows() < rows {
                labels = read_labels(&mut self.dataset, target)?;
            }
            self.target = Some(Target::Classes(Classes::new(&mut self.dataset, &target.name, &labels, pos_label)?));
        }
        Ok(rows)
    }

    /// Returns how to read the model's outputs, and those.
    pub fn fit_last(&mut self, options: &Options) -> Result<(Head, Vec<NodeId>)> {
        let (pipeline, task) = (self.pipeline, self.pipeline.last.call.algorithm.task);
        let target = self.target.as_ref().map(|target| match target {
            Target::Number(number) => number.node,
            Target::Classes(classes) => classes.node,
        });
        self.dataset.begin_last_fit(target.into_iter().chain(self.weight).collect());
        let mut outputs = self.fit(&pipeline.last, options)?;
        outputs.extend(target);
        let head = match (self.target.take(), task) {
            (Some(Target::Number(target)), _) => regressor_head(task, options, target.name.to_string())?,
            (Some(Target::Classes(Classes { labels, texts, positive, .. })), _) => Head::Classifier {
                labels: Constant(labels),
                texts,
                positive,
                has_scores: matches!(task, Task::MarginClassifier),
            },
            (None, Task::Clusterer) => Head::Clusterer,
            (None, Task::Mixture) => Head::Mixture,
            (None, Task::Detector) => Head::Detector,
            (None, Task::Membership) => Head::Membership,
            (None, Task::Density | Task::Measure { .. }) => Head::Density,
            (None, Task::Search) if let Some(directory) = self.findings.directory.take() => {
                Head::Search { directory: Arc::new(directory), neighbours: options.count(&N_NEIGHBORS).unwrap_or(1) }
            }
            (None, _) => {
                // A table function has promised its columns.
                let made = Vec::from_iter(
                    pipeline.made.iter().filter(|made| pipeline.is_call || !self.absent.contains(&made.1)),
                );
                outputs = made.iter().map(|made| self.copy(made.1)).collect();
                Head::Transformer {
                    names: made.iter().map(|made| made.0.clone()).collect(),
                    dropped: pipeline.dropped.clone(),
                }
            }
        };
        Ok((head, outputs))
    }
}

//! Fits a planned pipeline. Each step sees the one dataset through the steps before it.

use warpframe_kernels::column::Batch;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::{Constant, Graph, NodeId, NodeMap, Op, Runtime};
use warpframe_kernels::watch::{Activity, Watch};

use super::{Pipeline, Stage, Step};
use crate::columns::{list_item, value_type};
use crate::features::{Source, encode, numbered_categories, shared_real};
use crate::model::{FittedStep, Head, Model};
use crate::options::POS_LABEL;
use crate::registry::{Categories, Task, Training};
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
}

struct Fitting<'a> {
    plan: &'a Graph,
    /// The planned nodes that the result depends on, in order.
    live: Vec<NodeId>,
    dataset: Dataset,
    /// Where each planned node stands in the dataset's graph.
    copies: NodeMap,
    target: Option<Target>,
    weight: Option<NodeId>,
    steps: Vec<FittedStep>,
    converged: bool,
    warnings: Vec<String>,
}

impl Pipeline {
    /// `batches` have the columns of [`Pipeline::columns_read`], on the runtime's device.
    pub fn fit(&self, batches: Vec<Batch>, runtime: Runtime, watch: Watch) -> Result<Trained> {
        let (mut graph, mut copies) = (Graph::default(), NodeMap::default());
        let reads: Vec<NodeId> = self.reads.iter().map(|read| read.1).collect();
        let columns = graph.import(&self.graph, &reads, &mut copies);
        let mut fitting = Fitting {
            plan: &self.graph,
            live: self.graph.reachable(&self.roots(), |_| false),
            dataset: Dataset::new(graph, &columns, batches, runtime, watch),
            copies,
            target: None,
            weight: None,
            steps: Vec::new(),
            converged: true,
            warnings: self.warnings.clone(),
        };
        for stage in &self.stages {
            match stage {
                Stage::Fit(step) if !step.outputs.iter().any(|&output| fitting.is_live(output)) => {}
                Stage::Fit(step) => drop(fitting.fit(step)?),
                Stage::Limit(rows) => fitting.dataset.slice(rows.clone())?,
                Stage::Filter(condition) => {
                    let condition = fitting.copy(*condition);
                    fitting.dataset.filter(condition)?;
                }
            }
        }
        let offered = fitting.dataset.rows();
        let rows = fitting.read_roles(self)?;
        let target = fitting.target.as_ref().map(|target| match target {
            Target::Number(number) => number.node,
            Target::Classes(classes) => classes.node,
        });
        fitting.dataset.begin_last_fit(target.into_iter().chain(fitting.weight).collect());
        let mut outputs = fitting.fit(&self.last)?;

        let head = match (fitting.target.take(), self.last.call.algorithm.task) {
            (Some(Target::Number(target)), _) => {
                outputs.push(target.node);
                let target = target.name.to_string();
                Head::Regressor { target }
            }
            (Some(Target::Classes(classes)), _) => {
                outputs.push(classes.node);
                Head::Classifier { labels: Constant(classes.labels), texts: classes.texts, positive: classes.positive }
            }
            (None, Task::Clusterer) => Head::Clusterer,
            (None, Task::Detector) => Head::Detector,
            (None, _) => {
                outputs = self.made.iter().map(|made| fitting.copy(made.1)).collect();
                Head::Transformer {
                    names: self.made.iter().map(|made| made.0.clone()).collect(),
                    dropped: self.dropped.clone(),
                }
            }
        };
        Ok(Trained {
            model: Model {
                algorithm: self.algorithm().into(),
                inputs: self.inputs.clone(),
                program: fitting.dataset.graph.program(&outputs),
                head,
                steps: fitting.steps,
                statement: String::new(),
                rows: Some(rows),
            },
            rows,
            rows_skipped: offered - rows,
            features: self.last.sources.iter().map(|source| source.name.clone()).collect(),
            converged: fitting.converged,
            warnings: fitting.warnings,
        })
    }
}

impl Fitting<'_> {
    fn is_live(&self, node: NodeId) -> bool {
        self.live.binary_search(&node).is_ok()
    }

    fn copy(&mut self, node: NodeId) -> NodeId {
        match self.copies.get(&node) {
            Some(&copy) => copy,
            None => self.dataset.graph.import(self.plan, &[node], &mut self.copies)[0],
        }
    }

    fn source(&mut self, planned: &Source) -> Source {
        Source { node: self.copy(planned.node), ..planned.clone() }
    }

    fn require_rows(&self, step: &Step) -> Result<()> {
        match self.dataset.rows() {
            0 => refuse!("{} has no rows to learn from: its input is empty", step.call.algorithm.name()),
            _ => Ok(()),
        }
    }

    /// Reads the target and the weight. Returns how many rows have a target.
    fn read_roles(&mut self, pipeline: &Pipeline) -> Result<usize> {
        self.require_rows(&pipeline.last)?;
        let call = &pipeline.last.call;
        let target = pipeline.target.as_ref().map(|target| self.source(target));
        let mut labels = None;
        if let Some(target) = &target {
            match call.algorithm.task {
                Task::Classifier => labels = Some(read_labels(&mut self.dataset, target)?),
                _ => self.target = Some(Target::Number(read_numbers(&mut self.dataset, target)?)),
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
            let classes = Classes::new(&mut self.dataset, &target.name, &labels, &call.options.get(&POS_LABEL))?;
            self.target = Some(Target::Classes(classes));
        }
        Ok(rows)
    }

    /// Fits a step and fills in its placeholders. Returns the algorithm's own outputs.
    fn fit(&mut self, step: &Step) -> Result<Vec<NodeId>> {
        self.require_rows(step)?;
        self.dataset.watch.report(Some(Activity::Fitting { algorithm: step.call.algorithm.name(), iteration: None }));
        let columnwise = matches!(step.call.algorithm.task, Task::Columnwise);
        let shared = shared_real(self.plan, &step.sources);
        // For a column-wise step: each column, its placeholder, and its part of the features.
        let (mut features, mut parts, mut categories) = (Vec::new(), Vec::new(), Vec::new());
        for (position, planned) in step.sources.iter().enumerate() {
            let placeholder = columnwise.then(|| step.outputs[position]);
            if placeholder.is_some_and(|placeholder| !self.is_live(placeholder)) {
                continue;
            }
            let real = placeholder.map_or(&shared, |output| value_type(self.plan.data_type(output)));
            let (source, first) = (self.source(planned), features.len());
            if source.categorical && step.call.algorithm.categories == Categories::Numbered {
                let (feature, count) = numbered_categories(&mut self.dataset, &source, real, &mut self.warnings)?;
                features.push(feature);
                categories.push(Some(count));
            } else {
                features.extend(encode(&mut self.dataset, &source, real, &mut self.warnings)?);
                categories.resize(features.len(), None);
            }
            parts.extend(placeholder.map(|placeholder| (source.node, placeholder, first..features.len())));
        }
        let fitted = (step.call.algorithm.fit)(&mut Training {
            dataset: &mut self.dataset,
            options: &step.call.options,
            features: &features,
            categories: &categories,
            target: self.target.as_ref(),
            weight: self.weight,
            warnings: &mut self.warnings,
        })?;

        if !columnwise {
            self.copies.extend(step.outputs.iter().copied().zip(fitted.outputs.iter().copied()));
        }
        for (column, placeholder, part) in parts {
            let (data_type, values) = (self.plan.data_type(placeholder), &fitted.outputs[part]);
            let node = match list_item(data_type) {
                Some(_) => self.dataset.graph.add(Op::List, &[&[column], values].concat(), data_type.clone()),
                None => values[0],
            };
            self.copies.insert(placeholder, node);
        }
        self.dataset.watch.report(None);
        self.converged &= fitted.converged;
        self.steps.push(FittedStep {
            algorithm: step.call.algorithm.name().into(),
            options: step.call.options.in_force(),
            features: features.into_iter().map(|feature| feature.name).collect(),
            parameters: fitted.parameters,
        });
        Ok(fitted.outputs)
    }
}

//! Fits one step: hands the algorithm its columns as it wants them, and fills in the step's placeholders.

use std::collections::HashMap;
use std::ops::Range;

use arrow::array::new_null_array;
use arrow::datatypes::DataType::{self, Float64, Int64};
use warpframe_kernels::program::{NodeId, Op};
use warpframe_kernels::watch::Activity;

use super::Step;
use super::fit::Fitting;
use crate::algorithms::preprocessing::ADD_INDICATOR;
use crate::categories::Categories;
use crate::columns::{Kind, list_item, real_for, value_type};
use crate::features::{Feature, Source, SparseFeature, encode, numbered_categories, shared_real};
use crate::model::{FittedStep, SparseNames};
use crate::options::{Options, Value};
use crate::registry::{Inputs, Task, Training};
use crate::target::{Classes, Target, number};
use crate::{Result, refuse};

/// An encoder's indicators become dense features up to this many, even for what takes sparse ones.
const FEW_INDICATORS: usize = 64;
const MOST_DENSE_INDICATORS: usize = 10_000;

/// A step's columns, as its algorithm wants them.
#[derive(Default)]
struct Prepared {
    features: Vec<Feature>,
    categories: Vec<Option<usize>>,
    sparse: Vec<SparseFeature>,
    sparse_names: Vec<SparseNames>,
    raw: Vec<Source>,
    /// For each dense column, its position among the sources and its part of the features. The same for each raw one.
    parts: Vec<(usize, Range<usize>)>,
    raw_positions: Vec<usize>,
}

impl Fitting<'_> {
    /// Marks a planned column as one that this fit does not make. It is no feature, and NULL in expressions.
    fn leave_out(&mut self, placeholder: NodeId) {
        let null = self.dataset.graph.literal(new_null_array(self.pipeline.graph.data_type(placeholder), 1));
        self.copies.insert(placeholder, null);
        self.absent.insert(placeholder);
    }

    fn prepare(&mut self, step: &Step) -> Result<Prepared> {
        let (algorithm, plan, mut prepared) = (step.call.algorithm, &self.pipeline.graph, Prepared::default());
        let (shared, columnwise) = (
            shared_real(plan, &step.sources),
            if let Task::Columnwise(how) = algorithm.task { Some(how) } else { None },
        );
        for (position, planned) in step.sources.iter().enumerate() {
            if self.absent.contains(&planned.node)
                || columnwise.is_some_and(|how| !how.is_joint && !self.is_live(step.outputs[position]))
            {
                continue;
            }
            let real = columnwise.map_or(shared.clone(), |_| real_for([plan.data_type(planned.node)].into_iter()));
            let (source, first) = (self.source(planned), prepared.features.len());
            let (node, parts) = (&self.dataset.graph[source.node], self.part_names.get(&source.node).cloned());
            let most = if algorithm.inputs == Inputs::OrSparse { FEW_INDICATORS } else { MOST_DENSE_INDICATORS };
            if Kind::of(&node.data_type) == Kind::Sparse && !matches!(node.op, Op::OneHot(width) if width <= most) {
                if algorithm.inputs != Inputs::OrSparse {
                    refuse!(
                        "{} cannot use the sparse column \"{}\"; reduce it with truncated_svd first, or leave it out",
                        algorithm.name(),
                        source.name
                    );
                }
                let column = SparseFeature::measure(&mut self.dataset, &source)?;
                prepared.sparse_names.push(SparseNames {
                    column: column.name.clone(),
                    width: column.width,
                    parts: parts.unwrap_or_default(),
                });
                prepared.sparse.push(column);
            } else if source.categorical && (columnwise.is_some() || algorithm.inputs == Inputs::Raw) {
                prepared.raw.push(source);
                prepared.raw_positions.push(position);
            } else if source.categorical && algorithm.inputs == Inputs::Numbered {
                let (feature, count) = numbered_categories(&mut self.dataset, &source, &real, &mut self.warnings)?;
                prepared.features.push(feature);
                prepared.categories.push(Some(count));
            } else {
                prepared.features.extend(encode(
                    &mut self.dataset,
                    (&source, parts.as_deref()),
                    &real,
                    &mut self.warnings,
                )?);
                prepared.categories.resize(prepared.features.len(), None);
                prepared.parts.push((position, first..prepared.features.len()));
            }
        }
        Ok(prepared)
    }

    /// A supervised transformer's target. Rows without one stay.
    fn own_target(&mut self, planned: &Source) -> Result<Target> {
        let source = self.source(planned);
        if !source.categorical {
            return Ok(Target::Number(number(&mut self.dataset, &source)));
        }
        let labels = Categories::count(&mut self.dataset, source.node)?;
        Classes::new(&mut self.dataset, &source.name, &labels, &Value::Null).map(Target::Classes)
    }

    /// Returns the algorithm's own outputs.
    pub(super) fn fit(&mut self, step: &Step, options: &Options) -> Result<Vec<NodeId>> {
        self.require_rows(step)?;
        let algorithm = step.call.algorithm;
        self.dataset.watch.report(Some(Activity::Fitting { algorithm: algorithm.name(), iteration: None }));
        let (own_target, mut prepared) =
            (step.target.as_ref().map(|target| self.own_target(target)).transpose()?, self.prepare(step)?);
        if prepared.features.len() + prepared.sparse.len() + prepared.raw.len() == 0
            && !matches!(algorithm.task, Task::Columnwise(_))
        {
            refuse!("{} has no features: the steps before it made none", algorithm.name());
        }
        let given = Vec::from_iter(step.given.iter().map(|planned| self.source(planned)));
        let mut training = Training {
            given: &given,
            formula: step.call.formula.as_deref(),
            name: algorithm.name(),
            dataset: &mut self.dataset,
            options,
            features: &prepared.features,
            categories: &prepared.categories,
            sparse: &prepared.sparse,
            raw: &prepared.raw,
            target: own_target.as_ref().or(self.target.as_ref()),
            weight: self.weight,
            warnings: &mut self.warnings,
            names: prepared.features.iter().map(|feature| feature.name.clone()).collect(),
            part_names: &mut self.part_names,
            is_call: self.pipeline.is_call,
            is_last: std::ptr::eq(step, &self.pipeline.last),
            findings: &mut self.findings,
        };
        let (fitted, features) = ((algorithm.fit)(&mut training)?, training.names);
        match algorithm.task {
            Task::Columnwise(_) => self.replace_columns(step, options, &prepared, &fitted.outputs),
            Task::Projection(names_of) => {
                let known = Vec::from_iter(features.iter().map(|name| name.to_string()));
                let names = names_of(options, prepared.sparse.is_empty().then_some(&known))?;
                let made: HashMap<String, &NodeId> = names.into_iter().zip(&fitted.outputs).collect();
                for (name, &placeholder) in step.names.iter().zip(&step.outputs) {
                    match made.get(name) {
                        Some(&&node) => self.fill(placeholder, node),
                        None => self.leave_out(placeholder),
                    }
                }
            }
            _ => self.copies.extend(step.outputs.iter().copied().zip(fitted.outputs.iter().copied())),
        }
        self.dataset.watch.report(None);
        self.converged &= fitted.converged;
        let (sparse, parameters) = (std::mem::take(&mut prepared.sparse_names), fitted.parameters);
        self.steps.push(FittedStep {
            algorithm: algorithm.name().into(),
            options: options.in_force(),
            features,
            sparse,
            parameters,
        });
        Ok(fitted.outputs)
    }

    fn fill(&mut self, placeholder: NodeId, node: NodeId) {
        let node = self.dataset.graph.cast(node, self.pipeline.graph.data_type(placeholder).clone());
        self.copies.insert(placeholder, node);
    }

    fn replace_columns(&mut self, step: &Step, options: &Options, prepared: &Prepared, outputs: &[NodeId]) {
        let plan = &self.pipeline.graph;
        for (&position, &node) in prepared.raw_positions.iter().zip(&outputs[prepared.features.len()..]) {
            self.fill(step.outputs[position], node);
        }
        for (position, part) in &prepared.parts {
            let (planned, placeholder, mut node) =
                (step.sources[*position].node, step.outputs[*position], outputs[part.start]);
            if list_item(plan.data_type(planned)).is_some() {
                let (column, data_type) = (self.copy(planned), plan.data_type(placeholder).clone());
                node = self.dataset.graph.add(Op::List, &[&[column], &outputs[part.clone()]].concat(), data_type);
                self.part_names.get(&column).cloned().map(|names| self.part_names.insert(node, names));
            }
            self.fill(placeholder, node);
        }
        let (replacements, indicators) = step.outputs.split_at(step.sources.len());
        for (at, planned) in step.sources.iter().enumerate() {
            if self.absent.contains(&planned.node) {
                self.leave_out(replacements[at]);
            }
            match indicators.get(at) {
                Some(&indicator) if options.flag(&ADD_INDICATOR) && !self.absent.contains(&planned.node) => {
                    let column = self.copy(planned.node);
                    let is_missing = self.is_missing(column, plan.data_type(planned.node));
                    self.fill(indicator, is_missing);
                }
                Some(&indicator) => self.leave_out(indicator),
                None => {}
            }
        }
    }

    fn is_missing(&mut self, mut column: NodeId, data_type: &DataType) -> NodeId {
        let graph = &mut self.dataset.graph;
        if value_type(data_type).is_floating() && list_item(data_type).is_none() {
            let wide = graph.cast(column, Float64);
            column = graph.add(Op::FloatKey, &[wide], Int64);
        }
        graph.is_null(column)
    }
}

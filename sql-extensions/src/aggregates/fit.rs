//! `fit_<algorithm>`: a model for each group, fitted on the CPU with a group to a thread.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BinaryViewArray, StructArray, UInt64Array, new_null_array};
use datafusion::arrow::compute::take_arrays;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields};
use datafusion::common::hash_utils::{QualityRandomState, create_hashes};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, GroupsAccumulator, LogicalPlan, Signature, Volatility,
    WindowFunctionDefinition,
};
use rayon::prelude::*;
use warpframe_kernels::Device;
use warpframe_kernels::column::Batch;
use warpframe_kernels::dataset::{Shard, Store};
use warpframe_kernels::watch::Watch;
use warpframe_models::Error;
use warpframe_models::names::Name;
use warpframe_models::pipeline::{Pipeline, PipelineBuilder, Roles, Selection};
use warpframe_models::registry::{Call, Task};

use super::gathering::{Columns, Gathering, Summary, state_fields};
use crate::expressions::{identified_by_name, on_cpu};
use crate::{Warnings, external};

/// A model's inputs that were not plain columns have names that start with this.
pub(super) const UNNAMED: &str = "(argument ";
const MOST_WARNINGS: usize = 3;

#[derive(Clone)]
pub(super) struct Fit {
    name: String,
    signature: Signature,
    call: Call,
    /// Of the arguments, the target first.
    inputs: Vec<String>,
    warnings: Warnings,
    watch: Watch,
}

identified_by_name!(Fit);

/// A model is its file, and a NULL of the type that it predicts.
fn model_fields(prediction: DataType) -> Fields {
    vec![Field::new("file", DataType::BinaryView, true), Field::new("prediction", prediction, true)].into()
}

/// Gives the plan's fits this statement's warnings and its watch. One in a view was made by an earlier statement.
pub(crate) fn reporting_to(plan: LogicalPlan, warnings: &Warnings, watch: &Watch) -> Result<LogicalPlan> {
    let attach = |mut expr: Expr| {
        let function = match &mut expr {
            Expr::AggregateFunction(call) => Some(&mut call.func),
            Expr::WindowFunction(call) => match &mut call.fun {
                WindowFunctionDefinition::AggregateUDF(function) => Some(function),
                WindowFunctionDefinition::WindowUDF(_) => None,
            },
            _ => None,
        };
        if let Some(function) = function
            && let Some(fit) = function.inner().downcast_ref::<Fit>()
        {
            *function =
                Arc::new(AggregateUDF::from(Fit { warnings: warnings.clone(), watch: watch.clone(), ..fit.clone() }));
            return Ok(Transformed::yes(expr));
        }
        Ok(Transformed::no(expr))
    };
    let attached = plan.transform_up_with_subqueries(|part| match part {
        LogicalPlan::Aggregate(_) | LogicalPlan::Window(_) => part.map_expressions(|expr| expr.transform(attach)),
        _ => Ok(Transformed::no(part)),
    });
    Ok(attached?.data)
}

impl Fit {
    /// `names` are those of the arguments that are plain columns.
    pub fn new(call: Call, names: Vec<Option<String>>) -> Result<Fit> {
        let (algorithm, task) = (call.algorithm.name(), call.algorithm.task);
        call.options.refuse_searches(algorithm).map_err(external)?;
        call.algorithm.require_storable().map_err(external)?;
        if !task.predicts() {
            return plan_err!("{algorithm} is a {}, and fit_<algorithm> is for models that predict", task.name());
        } else if names.len() <= usize::from(task.is_supervised()) {
            return plan_err!(
                "fit_{algorithm} takes {}one or more features",
                if task.is_supervised() { "the target, and then " } else { "" }
            );
        }
        let inputs = Vec::from_iter(
            names.into_iter().zip(1..).map(|(name, place)| name.unwrap_or(format!("{UNNAMED}{place})"))),
        );
        if let Some(name) = inputs
            .iter()
            .enumerate()
            .find_map(|(at, name)| inputs[..at].iter().find(|earlier| earlier.eq_ignore_ascii_case(name)))
        {
            return plan_err!("fit_{algorithm} has two arguments named \"{name}\"");
        }
        let (name, signature) = (format!("(fit {call} to {inputs:?})"), Signature::variadic_any(Volatility::Immutable));
        Ok(Fit { name, signature, call, inputs, warnings: Warnings::default(), watch: Watch::default() })
    }

    fn plan(&self, types: &[DataType]) -> Result<Fitter> {
        let (task, columns) = (
            self.call.algorithm.task,
            self.inputs.iter().zip(types).map(|(name, of)| (None, name.clone(), of.clone())),
        );
        let mut names = self.inputs.iter().map(|name| Name { text: name.clone(), quoted: true });
        let is_feature =
            |name: &Name| self.call.formula_columns.iter().all(|own| own.matches([&*name.text].into_iter()).is_empty());
        let roles = Roles {
            target: task.is_supervised().then(|| names.next()).flatten(),
            selection: Selection::Features(names.filter(is_feature).collect()),
            ..Roles::default()
        };
        let pipeline = PipelineBuilder::new(columns).finish(self.call.clone(), &roles).map_err(external)?;
        let prediction = match (task, &types[0]) {
            _ if task.is_regressor() || matches!(task, Task::Density) => DataType::Float64,
            (_, DataType::Dictionary(_, label)) if task.is_classifier() => (**label).clone(),
            (_, label) if task.is_classifier() => label.clone(),
            _ => DataType::Int32,
        };
        Ok(Fitter {
            reads: pipeline.columns_read(),
            pipeline,
            prediction,
            warnings: self.warnings.clone(),
            watch: self.watch.clone(),
        })
    }

    fn gathering(&self, call: &AccumulatorArgs) -> Result<Box<Gathering>> {
        let types = Vec::from_iter(call.expr_fields.iter().map(|field| field.data_type().clone()));
        Ok(Box::new(Gathering::new(Arc::new(self.plan(&types)?), types)))
    }
}

struct Fitter {
    pipeline: Pipeline,
    reads: Vec<usize>,
    prediction: DataType,
    warnings: Warnings,
    watch: Watch,
}

impl Fitter {
    /// The model's file, if one can be fitted, and the warnings.
    fn of_group(&self, rows: &Columns) -> Result<(Option<Vec<u8>>, Vec<String>)> {
        // Rows reach a group in no set order. That of their hashes makes a fit repeatable.
        let (mut hashes, mut order) = (vec![0; rows[0].len()], Vec::from_iter(0..rows[0].len() as u64));
        create_hashes(rows, &QualityRandomState::with_seed(0), &mut hashes)?;
        order.sort_unstable_by_key(|&row| hashes[row as usize]);
        let batch =
            Batch::of_arrays(hashes.len(), take_arrays(rows, &UInt64Array::from(order), None)?).project(&self.reads);
        self.watch.check().map_err(external)?;
        match self.pipeline.fit(Store::here(
            vec![Shard::new(batch, Device::Cpu)],
            on_cpu().clone(),
            self.watch.silent(),
        )) {
            Ok(trained) => Ok((Some(trained.model.to_file().map_err(external)?), trained.warnings)),
            Err(why @ (Error::Invalid(_) | Error::Kernel(warpframe_kernels::Error::Infinity(_)))) => {
                Ok((None, vec![format!("there is no model: {why}")]))
            }
            Err(other) => Err(external(other)),
        }
    }
}

impl Summary for Fitter {
    fn condense(&self, rows: Columns) -> Result<Columns> {
        Ok(rows)
    }

    fn finish(&self, groups: Vec<Columns>) -> Result<ArrayRef> {
        let (files, warnings): (Vec<_>, Vec<_>) =
            groups.into_par_iter().map(|rows| self.of_group(&rows)).collect::<Result<_>>()?;
        let (mut counts, prefix) =
            (BTreeMap::<String, usize>::new(), format!("in some groups of fit_{}, ", self.pipeline.algorithm()));
        warnings.into_iter().flatten().for_each(|warning| *counts.entry(warning).or_default() += 1);
        let (mut commonest, told) = (
            Vec::from_iter(counts),
            self.warnings.so_far().iter().filter(|warning| warning.starts_with(&prefix)).count(),
        );
        commonest.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        self.warnings.add(&Vec::from_iter(
            commonest.iter().take(MOST_WARNINGS.saturating_sub(told)).map(|(warning, _)| format!("{prefix}{warning}")),
        ));
        let files: ArrayRef = Arc::new(BinaryViewArray::from_iter(files));
        let (nulls, predictions) = (files.nulls().cloned(), new_null_array(&self.prediction, files.len()));
        Ok(Arc::new(StructArray::new(model_fields(self.prediction.clone()), vec![files, predictions], nulls)))
    }
}

impl AggregateUDFImpl for Fit {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(DataType::Struct(model_fields(self.plan(types)?.prediction)))
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(state_fields(call.name, call.input_fields.iter().map(|field| field.data_type().clone()).collect()))
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(self.gathering(&call)?)
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(self.gathering(&call)?)
    }
}

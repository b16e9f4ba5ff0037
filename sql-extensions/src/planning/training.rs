//! Splits TRAIN's query into the source that it reads and the steps that the model stores.
//!
//! From the first transformer up, everything becomes one pipeline, and DataFusion never plans it.
//! The pipe steps below that stay in the source, and the model only remembers how to replay them.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, Result, TableReference, plan_err};
use datafusion::logical_expr::{Expr, FetchType, LogicalPlan, Projection, SkipType};
use warpframe_kernels::program::NodeId;
use warpframe_models::names::Name;
use warpframe_models::pipeline::{Column, Pipeline, PipelineBuilder, Roles, Selection};
use warpframe_models::registry::{self, Call};

use super::lineage::{contains_fit, first_fitted};
use super::node::{Node, Task};
use crate::expressions::{Lowering, Unlowerable};
use crate::external;

/// The pipeline, and the plan of its source.
pub(super) fn plan(query: &LogicalPlan, call: Call, roles: &Roles) -> Result<(Pipeline, LogicalPlan)> {
    let (mut steps, mut source) = (Vec::new(), query);
    while contains_fit(source) {
        steps.insert(0, source);
        source = replayable_input(source)?;
    }
    let mut builder = replaying_pipe_steps(source);
    builder.read_source();

    let select_at = selection_point(&steps, query, &roles.selection);
    let step_roles = roles_of_steps(&steps, roles.for_inner_steps(&call));
    for (position, (step, step_roles)) in steps.iter().zip(&step_roles).enumerate() {
        if position == select_at {
            builder.select(&roles.selection).map_err(external)?;
        }
        match Node::of(step).map(|node| &node.work.task) {
            Some(Task::Fit { call, .. }) => builder.call(call.clone(), step_roles).map_err(external)?,
            _ => add_step(&mut builder, step).or_else(|Unlowerable(why)| not_replayable(&why))?,
        }
    }
    if select_at == steps.len() {
        builder.select(&roles.selection).map_err(external)?;
    }
    let pipeline = builder.finish(call, roles).map_err(external)?;
    if let Some(name) = first_fitted(source, &pipeline.columns_read()) {
        return plan_err!(
            "column \"{name}\" of a cached table came from a transformer, which the model could not store; cache the \
             raw rows instead, or store the transformer with TRAIN and cache its TRANSFORM"
        );
    }
    Ok((pipeline, source.clone()))
}

fn relation(table: Option<&TableReference>) -> Option<Arc<str>> {
    table.map(|table| table.table().into())
}

pub(super) fn builder_for(plan: &LogicalPlan) -> PipelineBuilder {
    let columns = plan.schema().iter();
    PipelineBuilder::new(
        columns.map(|(table, field)| (relation(table), field.name().clone(), field.data_type().clone())),
    )
}

fn not_replayable<T>(what: &str) -> Result<T> {
    plan_err!(
        "{what}, so after a transformer a model could not replay it on one row; move it before the first transformer"
    )
}

fn replayable_input(step: &LogicalPlan) -> Result<&LogicalPlan> {
    use LogicalPlan::*;
    let what = match (step, Node::of(step).map(|node| &node.work.task)) {
        (Limit(limit), _) if limit.input.exists(|below| Ok(matches!(below, Sort(_)) && contains_fit(below)))? => {
            "ORDER BY with LIMIT"
        }
        (Projection(_) | Filter(_) | SubqueryAlias(_) | Sort(_) | Limit(_), _) => return Ok(step.inputs()[0]),
        (_, Some(Task::Fit { .. } | Task::PipeStep)) => return Ok(step.inputs()[0]),
        (_, Some(_)) => return not_replayable("PREDICT, TRANSFORM and EVALUATE use another model"),
        (Join(_), _) => "a join",
        (Aggregate(_) | Distinct(_), _) => "an aggregate",
        (Window(_), _) => "a window function",
        (Union(_), _) => "a union",
        _ => "an operator of this query",
    };
    not_replayable(&format!("{what} combines rows"))
}

fn is_identity(projection: &Projection) -> bool {
    let input = projection.input.schema();
    let same = |(expr, (table, field)): (&Expr, (Option<&TableReference>, &Arc<Field>))| matches!(expr, Expr::Column(column) if column.name == *field.name() && column.relation.as_ref() == table);
    projection.expr.len() == input.fields().len() && projection.expr.iter().zip(input.iter()).all(same)
}

/// A builder that starts below the row-wise pipe steps that end `source`, and has those in it.
fn replaying_pipe_steps(source: &LogicalPlan) -> PipelineBuilder {
    let (mut steps, mut below) = (Vec::new(), source);
    loop {
        below = match (below, Node::of(below)) {
            (_, Some(node)) if matches!(node.work.task, Task::PipeStep) => match node.input.inputs()[..] {
                [LogicalPlan::Window(_) | LogicalPlan::Unnest(_)] => break,
                [input] => {
                    steps.insert(0, &node.input);
                    input
                }
                _ => break,
            },
            (LogicalPlan::Projection(all), _) if is_identity(all) => &all.input,
            (LogicalPlan::Filter(_) | LogicalPlan::Sort(_) | LogicalPlan::Limit(_), _) => below.inputs()[0],
            _ => break,
        };
    }
    let mut builder = builder_for(steps.first().map_or(source, |first| first.inputs()[0]));
    for step in steps {
        // A step that is not row-wise is data preparation, and so is all before it.
        if add_step(&mut builder, step).is_err() {
            builder = builder_for(step);
        }
    }
    builder
}

/// The step before which FEATURES or EXCLUDE applies: before the projections, such as PCA, that end
/// the pipeline. If its names are not there, the nearest place where they are.
fn selection_point(steps: &[&LogicalPlan], query: &LogicalPlan, selection: &Selection) -> usize {
    let task = |step: &LogicalPlan| match &Node::of(step)?.work.task {
        Task::Fit { call, .. } => Some(call.algorithm.task),
        _ => None,
    };
    let replaces = |step: &&LogicalPlan| matches!(task(step), Some(registry::Task::Projection(_)));
    let keeps_names = |step: &&LogicalPlan| match step {
        LogicalPlan::Projection(projection) => !is_identity(projection),
        _ => task(step).is_some() && !replaces(step),
    };
    let usual = steps.iter().rposition(keeps_names).map_or(0, |last| last + 1);
    let has_names = |&point: &usize| {
        let schema = steps.get(point).map_or(query.schema(), |step| step.inputs()[0].schema());
        let names = schema.fields().iter().map(|field| field.name().as_str());
        selection.names().iter().all(|name| !name.matches(names.clone()).is_empty())
    };
    let earlier = (0..usual).rev().filter(|&point| replaces(&steps[point]));
    [usual].into_iter().chain(earlier).chain([steps.len()]).find(has_names).unwrap_or(usual)
}

/// Follows the reserved columns down through renamings, so that each step knows them by its names.
fn roles_of_steps(steps: &[&LogicalPlan], mut roles: Roles) -> Vec<Roles> {
    let mut all = Vec::new();
    for step in steps.iter().rev() {
        if let LogicalPlan::Projection(projection) = step {
            let names = projection.schema.fields().iter().map(|field| field.name().as_str());
            for name in roles.reserved.iter_mut().chain(roles.outer_target.as_mut().map(|target| &mut target.0)) {
                if let [only] = name.matches(names.clone())[..]
                    && let Expr::Column(column) = unaliased(&projection.expr[only])
                {
                    *name = Name { text: column.name.clone(), quoted: true };
                }
            }
        }
        all.insert(0, roles.clone());
    }
    all
}

pub(super) fn unaliased(expr: &Expr) -> &Expr {
    match expr {
        Expr::Alias(alias) => unaliased(&alias.expr),
        other => other,
    }
}

/// Adds a step other than a transformer.
fn add_step(builder: &mut PipelineBuilder, step: &LogicalPlan) -> Result<(), Unlowerable> {
    match step {
        LogicalPlan::Projection(projection) if !is_identity(projection) => {
            let values = lower(builder, &projection.expr)?;
            let named = projection.schema.iter().zip(values);
            let column = |((table, field), (node, excluded)): ((_, &Arc<Field>), _)| Column {
                relation: relation(table),
                name: field.name().clone(),
                node,
                excluded,
            };
            builder.columns = named.map(column).collect();
        }
        LogicalPlan::SubqueryAlias(alias) => {
            builder.columns.iter_mut().for_each(|column| column.relation = relation(Some(&alias.alias)));
        }
        LogicalPlan::Filter(filter) => {
            let (condition, _) = lower(builder, std::slice::from_ref(&filter.predicate))?[0];
            let condition = builder.graph.cast(condition, DataType::Boolean);
            builder.filter(condition);
        }
        LogicalPlan::Limit(limit) => match (limit.get_skip_type()?, limit.get_fetch_type()?) {
            (SkipType::Literal(skip), FetchType::Literal(fetch)) => {
                builder.limit(skip..fetch.map_or(usize::MAX, |fetch| skip.saturating_add(fetch)));
            }
            _ => return Err(Unlowerable("LIMIT is not a plain number".into())),
        },
        _ => {}
    }
    Ok(())
}

/// Each expression's node, and whether it is just a column that FEATURES or EXCLUDE left out.
///
/// Types are taken from the builder and not from the plan: a view may have been planned with a
/// column transformed that is now the target.
fn lower(builder: &mut PipelineBuilder, exprs: &[Expr]) -> Result<Vec<(NodeId, bool)>, Unlowerable> {
    let mut by_name: HashMap<&str, Vec<&Column>> = HashMap::new();
    builder.columns.iter().for_each(|column| by_name.entry(&column.name).or_default().push(column));
    let find = |wanted: &datafusion::common::Column| {
        let candidates = by_name.get(wanted.name()).map_or(&[][..], Vec::as_slice);
        let table = wanted.relation.as_ref().map(TableReference::table);
        let found = candidates.iter().find(|column| column.relation.as_deref() == table).or(candidates.first());
        found.copied().ok_or_else(|| Unlowerable(format!("column {wanted} is gone by this step")))
    };

    // A schema of only the columns in use keeps this fast on a wide table.
    let computed = exprs.iter().map(unaliased).filter(|expr| !matches!(expr, Expr::Column(_)));
    let mut used: Vec<_> = computed.flat_map(Expr::column_refs).collect();
    used.sort_unstable();
    used.dedup();
    let nodes: Vec<NodeId> = used.iter().map(|column| Ok(find(column)?.node)).collect::<Result<_, Unlowerable>>()?;
    let fields = used.iter().zip(&nodes).map(|(column, &node)| {
        let field = Field::new(column.name(), builder.graph.data_type(node).clone(), true);
        (column.relation.clone(), Arc::new(field))
    });
    let schema = Arc::new(DFSchema::new_with_metadata(fields.collect(), HashMap::new())?);
    let mut lowering = Lowering::new(&mut builder.graph, schema.as_arrow(), &nodes);
    let value = |expr: &Expr| match unaliased(expr) {
        Expr::Column(column) => find(column).map(|column| (column.node, column.excluded)),
        expr => Ok((lowering.lower_repeatable(expr, &schema)?, false)),
    };
    exprs.iter().map(value).collect()
}

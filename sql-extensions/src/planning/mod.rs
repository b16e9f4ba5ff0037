//! Plans a parsed statement: finds its files and models, and builds logical nodes for our table functions.

mod arguments;
mod formula;
mod lineage;
mod node;
mod parameter_types;
mod physical;
mod pipe_steps;
mod references;
mod relations;
mod row_wise;
mod split;
mod training;

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, Result, TableReference, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::OptimizerRule;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::sql::parser::Statement;
use datafusion::sql::planner::object_name_to_table_reference;
use datafusion::sql::sqlparser::ast::ObjectName;

pub(crate) use arguments::{Arguments, option_value};
pub(crate) use formula::Formula;
pub(crate) use node::RemovePipeMarks;
use node::{Node, Task};
pub(crate) use parameter_types::parameter_types;
pub(crate) use physical::PhysicalPlanner;
use references::References;
pub(crate) use references::reads_tables;
use relations::{CacheTarget, Relations};
pub(crate) use row_wise::program_of;
pub(crate) use split::SPLIT_OPTIONS;

use crate::aggregates::resolve_calls;
use crate::cached_table::CachedTable;
use crate::catalog::TableSlot;
use crate::model_store::ModelStore;
use crate::syntax::{Header, respell_missing_columns, with_old_spelling};

pub(crate) fn slot_of(state: &SessionState, table: TableReference) -> Result<TableSlot> {
    Ok(TableSlot { name: table.table().to_owned(), schema: state.schema_for_ref(table)? })
}

pub(crate) fn table_slot(state: &SessionState, table: ObjectName) -> Result<TableSlot> {
    let normalize = state.config_options().sql_parser.enable_ident_normalization;
    slot_of(state, object_name_to_table_reference(table, normalize)?)
}

pub(crate) fn check_distinct_names(schema: &DFSchema) -> Result<()> {
    let mut seen = HashSet::new();
    match schema.fields().iter().find(|field| !seen.insert(field.name())) {
        Some(field) => plan_err!("a table cannot have two columns named \"{}\"; rename one with AS", field.name()),
        None => Ok(()),
    }
}

/// Whether running the plan changes a table, a model or a file, be it under EXPLAIN or PREPARE.
pub(crate) fn changes_anything(plan: &LogicalPlan) -> bool {
    let changes = |part: &LogicalPlan| {
        let stores = Node::of(part).is_some_and(|node| matches!(node.work.task, Task::Train { .. } | Task::Cache(_)));
        Ok(stores || matches!(part, LogicalPlan::Ddl(_) | LogicalPlan::Dml(_) | LogicalPlan::Copy(_)))
    };
    plan.exists(changes).unwrap_or(true)
}

/// A plan that only passes columns between our own nodes gains nothing from DataFusion's other
/// rules, which would take longer than running it on a small table.
pub(crate) fn optimize(state: &SessionState, plan: &LogicalPlan) -> Result<LogicalPlan> {
    let needs_more = |plan: &LogicalPlan| {
        Ok(match plan {
            LogicalPlan::Projection(projection) => projection.expr.iter().any(|expr| expr.try_as_col().is_none()),
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::TableScan(_) => false,
            _ => Node::of(plan).is_none_or(|node| matches!(node.work.task, Task::PipeStep)),
        })
    };
    match plan.exists(needs_more)? {
        true => state.optimize(plan),
        false => Ok(OptimizeProjections::new().rewrite(plan.clone(), state)?.data),
    }
}

/// `state` is the statement's own copy, and gains its relation planner.
pub(crate) async fn plan(
    state: &mut SessionState,
    mut statement: Statement,
    header: Option<Header>,
    models: &Arc<ModelStore>,
) -> Result<LogicalPlan> {
    resolve_calls(state, &mut statement)?;
    let mut relations = Relations::new(models.clone(), References::open(state, &mut statement, models).await?);
    match header {
        Some(Header::Train(train)) => relations.train = Some(*train),
        Some(Header::Cache(cache)) => {
            let slot = table_slot(state, cache.table)?;
            let existing = slot.get().await?;
            let original = match existing.as_ref().and_then(CachedTable::of) {
                Some(cached) => cached.original.clone(),
                None => existing,
            };
            if cache.has_query && original.is_some() {
                return plan_err!("table \"{}\" already exists; drop it, or cache under another name", slot.name);
            }
            relations.cache = Some(CacheTarget { slot, original });
        }
        None => {}
    }
    state.register_relation_planner(Arc::new(relations))?;

    let mut suspected = Vec::new();
    let mut plan = loop {
        let error = match state.statement_to_plan(statement.clone()).await {
            Ok(plan) => break plan,
            Err(error) => error,
        };
        // Positions slow planning down, so they are collected only to mend or report an error.
        if std::mem::replace(&mut state.config_mut().options_mut().sql_parser.collect_spans, true) {
            suspected.extend(respell_missing_columns(&mut statement, &error).ok_or(error)?);
        }
    };
    for old in suspected {
        let as_written = with_old_spelling(statement.clone(), &old);
        if let Ok(also_valid) = state.statement_to_plan(as_written.clone()).await {
            (plan, statement) = (also_valid, as_written);
        }
    }
    Ok(plan)
}

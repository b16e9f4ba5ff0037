//! Traces which columns come from a transformer that no model has stored. Such values mean nothing
//! beside those of another fit, so using them to train or to predict would be silently wrong.

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, DFSchema};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::node::{Node, Task};
use crate::cached_table::CachedTable;

pub(super) fn is_fit(plan: &LogicalPlan) -> bool {
    Node::of(plan).is_some_and(|node| matches!(node.work.task, Task::Fit { .. }))
}

pub(super) fn contains_fit(plan: &LogicalPlan) -> bool {
    plan.exists(|plan| Ok(is_fit(plan))).unwrap_or(false)
}

/// For each of the plan's columns, whether such a transformer's values reach it.
pub(super) fn fitted_columns(plan: &LogicalPlan) -> Vec<bool> {
    let width = plan.schema().fields().len();
    let inputs: Vec<(&DFSchema, Vec<bool>)> =
        plan.inputs().into_iter().map(|input| (&**input.schema(), fitted_columns(input))).collect();
    let is_fitted = |column: &Column| {
        let mut inputs = inputs.iter();
        inputs.find_map(|(schema, fitted)| Some(fitted[schema.maybe_index_of_column(column)?]))
    };
    let reads_fitted = |expr: &Expr| expr.column_refs().into_iter().any(|column| is_fitted(column) == Some(true));
    if let Some(node) = Node::of(plan) {
        let sources = node.passed_through().into_iter();
        return sources.map(|source| source.map_or(is_fit(plan), |at| inputs[0].1[at])).collect();
    }
    match plan {
        LogicalPlan::TableScan(scan) => {
            let table = source_as_provider(&scan.source).ok();
            match (table.as_ref().and_then(CachedTable::of), &scan.projection) {
                (Some(cached), Some(columns)) => columns.iter().map(|&at| cached.fitted[at]).collect(),
                (Some(cached), None) => cached.fitted.clone(),
                (None, _) => vec![false; width],
            }
        }
        _ if !inputs.iter().any(|(_, fitted)| fitted.contains(&true)) => vec![false; width],
        LogicalPlan::Projection(projection) => projection.expr.iter().map(reads_fitted).collect(),
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => {
            (0..width).map(|at| inputs.iter().any(|(_, fitted)| fitted.get(at) == Some(&true))).collect()
        }
        _ => {
            let computed: Vec<String> = (plan.expressions().iter().filter(|expr| reads_fitted(expr)))
                .map(|expr| expr.schema_name().to_string())
                .collect();
            let columns = plan.schema().columns().into_iter();
            columns.map(|column| is_fitted(&column).unwrap_or_else(|| computed.contains(&column.name))).collect()
        }
    }
}

/// The name of the first of these columns that [`fitted_columns`] finds.
pub(super) fn first_fitted<'a>(plan: &'a LogicalPlan, columns: &[usize]) -> Option<&'a str> {
    let fitted = fitted_columns(plan);
    let first = columns.iter().find(|&&column| fitted[column])?;
    Some(plan.schema().field(*first).name())
}

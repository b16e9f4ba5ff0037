//! Plans the pipe operators that change columns. DataFusion plans the others.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::{Column, DFSchema, Result, plan_err};
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::utils::{find_aggregate_exprs, find_window_exprs};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Projection};
use datafusion::sql::sqlparser::ast::{AssignmentTarget, Ident, PipeOperator, Query, SelectItem};

use super::node::Node;
use crate::external;
use crate::syntax::{name_of, only_relation};

/// `query` is `SELECT * FROM relation |> operator`.
pub(super) fn plan(mut query: Query, context: &mut dyn RelationPlannerContext) -> Result<LogicalPlan> {
    use PipeOperator::*;
    let operator = match query.pipe_operators.pop() {
        Some(ours @ (Extend { .. } | Set { .. } | Drop { .. } | Rename { .. } | Where { .. })) => ours,
        native => {
            let row_wise = matches!(native, Some(Select { .. } | As { .. }));
            query.pipe_operators.extend(native);
            let plan = context.plan(only_relation(query))?;
            return if row_wise { Node::pipe_step(plan) } else { Ok(plan) };
        }
    };
    let input = context.plan(only_relation(query))?;
    let schema = input.schema().clone();
    let position = |ident: &Ident| {
        let names = schema.fields().iter().map(|field| field.name().as_str());
        name_of(ident).find("column", names).map_err(external)
    };
    let mut columns: Vec<Option<Expr>> = schema.columns().into_iter().map(|c| Some(Expr::Column(c))).collect();
    let mut change = |ident: &Ident, new: &dyn Fn(Column) -> Option<Expr>| {
        let at = position(ident)?;
        let old = Column::from(schema.qualified_field(at));
        match std::mem::replace(&mut columns[at], new(old.clone())) {
            Some(Expr::Column(unchanged)) if unchanged == old => Ok(()),
            _ => plan_err!("column {ident} is named twice in one pipe operator"),
        }
    };
    let mut added = Vec::new();
    match operator {
        Where { expr } => {
            let condition = context.sql_to_expr(expr, &schema)?;
            return LogicalPlanBuilder::from(input).filter(condition)?.build();
        }
        Extend { exprs } => {
            for item in exprs {
                added.push(match item {
                    SelectItem::UnnamedExpr(expr) => context.sql_to_expr(expr, &schema)?,
                    SelectItem::ExprWithAlias { expr, alias } => {
                        let name = context.normalize_ident(alias);
                        if schema.has_column_with_unqualified_name(&name) {
                            return plan_err!(
                                "EXTEND cannot add \"{name}\", which is already a column; use SET to replace it"
                            );
                        }
                        context.sql_to_expr(expr, &schema)?.alias(name)
                    }
                    other => return plan_err!("EXTEND takes expressions, not {other}"),
                });
            }
        }
        Set { assignments } => {
            for assignment in assignments {
                let ident = match &assignment.target {
                    AssignmentTarget::ColumnName(name) if name.0.len() == 1 => name.0[0].as_ident(),
                    _ => None,
                };
                let Some(ident) = ident else {
                    return plan_err!("SET takes one column's name, not {}", assignment.target);
                };
                let value = context.sql_to_expr(assignment.value.clone(), &schema)?;
                change(ident, &|old| Some(value.clone().alias(old.name)))?;
            }
        }
        Drop { columns } => columns.iter().try_for_each(|ident| change(ident, &|_| None))?,
        Rename { mappings } => {
            for mapping in mappings {
                let name = context.normalize_ident(mapping.alias);
                change(&mapping.ident, &|old| Some(Expr::Column(old).alias(&name)))?;
            }
        }
        _ => {}
    }
    Node::pipe_step(project(input, columns.into_iter().flatten().chain(added).collect())?)
}

pub(super) fn project(input: LogicalPlan, exprs: Vec<Expr>) -> Result<LogicalPlan> {
    if exprs.is_empty() {
        return plan_err!("DROP must leave at least one column");
    }
    if let Some(aggregate) = find_aggregate_exprs(&exprs).first() {
        return plan_err!("{aggregate} needs |> AGGREGATE, or OVER () to make it a window function");
    }
    match find_window_exprs(&exprs) {
        windows if windows.is_empty() => {
            // DataFusion would search the schema once for each column that only passes through.
            let schema = input.schema();
            let unchanged: HashMap<_, _> = schema.iter().map(|(table, field)| ((table, field.name()), field)).collect();
            let field = |expr: &Expr| match expr {
                Expr::Column(column) if unchanged.contains_key(&(column.relation.as_ref(), &column.name)) => {
                    Ok((column.relation.clone(), unchanged[&(column.relation.as_ref(), &column.name)].clone()))
                }
                _ => expr.to_field(schema),
            };
            let schema = DFSchema::new_with_metadata(
                exprs.iter().map(field).collect::<Result<_>>()?,
                schema.metadata().clone(),
            )?;
            Projection::try_new_with_schema(exprs, Arc::new(input), Arc::new(schema)).map(LogicalPlan::Projection)
        }
        windows => LogicalPlanBuilder::from(LogicalPlanBuilder::window_plan(input, windows)?).project(exprs)?.build(),
    }
}

//! Guesses the types of a statement's parameters from where they stand, for clients that need them.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::node::{Node, Task};
use super::training::unaliased;

/// The expressions that make a relation's columns.
fn definitions(plan: &LogicalPlan) -> Vec<&Expr> {
    match plan {
        LogicalPlan::SubqueryAlias(alias) => definitions(&alias.input),
        LogicalPlan::Values(values) => values.values[0].iter().collect(),
        LogicalPlan::Projection(projection) => {
            let below = definitions(&projection.input);
            let position = |expr: &Expr| projection.input.schema().maybe_index_of_column(expr.try_as_col()?);
            let own = projection.expr.iter().map(unaliased);
            own.map(|expr| position(expr).and_then(|at| below.get(at).copied()).unwrap_or(expr)).collect()
        }
        _ => Vec::new(),
    }
}

/// `plan` still has its placeholders. A type that nothing tells is Null.
pub(crate) fn parameter_types(plan: &LogicalPlan, count: usize) -> Result<Vec<DataType>> {
    let mut types = plan.get_parameter_types()?;
    let mut note = |expr: &Expr, data_type: &DataType| {
        if let Expr::Placeholder(placeholder) = expr {
            types.entry(placeholder.id.clone()).or_default().get_or_insert(data_type.clone());
        }
    };
    plan.apply_with_subqueries(|part| {
        if let Some(node) = Node::of(part)
            && let Task::Apply { model, .. } = &node.work.task
        {
            for (expr, field) in definitions(&node.input).into_iter().zip(node.input.schema().fields()) {
                model.input_type(field.name()).inspect(|trained| note(expr, trained));
            }
        }
        part.apply_expressions(|whole| {
            whole.apply(|expr| {
                if let Expr::Cast(cast) = expr {
                    note(&cast.expr, cast.field.data_type());
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok((1..=count).map(|number| types.remove(&format!("${number}")).flatten().unwrap_or(DataType::Null)).collect())
}

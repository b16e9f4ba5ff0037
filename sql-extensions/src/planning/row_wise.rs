//! Turns a query of its parameters alone, such as a one-row PREDICT, into a row program over them.
//! It then needs no planning, and takes many rows of parameters at once.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::{Expr, LogicalPlan};
use warpframe_kernels::program::{Graph, NodeId, Program};

use super::node::{Node, Task};
use super::training::unaliased;
use crate::expressions::Lowering;
use crate::syntax::Parameter;

const PARAMETERS: &str = "(parameters)";

struct Builder {
    graph: Graph,
    parameters: DFSchema,
    inputs: Vec<NodeId>,
}

/// `plan` has been analyzed, and not optimized.
pub(crate) fn program_of(plan: &LogicalPlan, parameters: &[DataType]) -> Option<Program> {
    let mut graph = Graph::default();
    let inputs = parameters.iter().enumerate().map(|(at, data_type)| graph.input(at, data_type.clone())).collect();
    let fields =
        parameters.iter().enumerate().map(|(at, data_type)| Field::new(at.to_string(), data_type.clone(), true));
    let parameters = DFSchema::try_from_qualified_schema(PARAMETERS, &Schema::new(Vec::from_iter(fields))).ok()?;
    let mut builder = Builder { graph, parameters, inputs };
    let outputs = builder.columns(plan)?;
    Some(builder.graph.program(&outputs))
}

fn reading_parameters(expr: Expr) -> Transformed<Expr> {
    match &expr {
        Expr::ScalarFunction(call) if let Some(Parameter { position, .. }) = call.func.inner().downcast_ref() => {
            Transformed::yes(Expr::Column(Column::new(Some(PARAMETERS), position.to_string())))
        }
        _ => Transformed::no(expr),
    }
}

impl Builder {
    fn columns(&mut self, plan: &LogicalPlan) -> Option<Vec<NodeId>> {
        let columns = match (plan, Node::of(plan).map(|node| (&node.work.task, &node.input))) {
            (LogicalPlan::EmptyRelation(empty), _) if empty.produce_one_row => Vec::new(),
            (LogicalPlan::SubqueryAlias(alias), _) => self.columns(&alias.input)?,
            (LogicalPlan::Values(values), _) if values.values.len() == 1 => {
                self.lower(&values.values[0], &DFSchema::empty(), Vec::new())?
            }
            (LogicalPlan::Projection(projection), _) => {
                let below = self.columns(&projection.input)?;
                self.lower(&projection.expr, projection.input.schema(), below)?
            }
            (_, Some((Task::Apply { model, how }, input))) => {
                let below = self.columns(input)?;
                self.graph.inline(&model.apply(how, input.schema().fields()).ok()?.program, &below)
            }
            _ => return None,
        };
        let declared = plan.schema().fields().iter().map(|field| field.data_type());
        columns.iter().map(|&id| self.graph.data_type(id)).eq(declared).then_some(columns)
    }

    fn lower(&mut self, exprs: &[Expr], input: &DFSchema, mut columns: Vec<NodeId>) -> Option<Vec<NodeId>> {
        let schema = Arc::new(input.join(&self.parameters).ok()?);
        columns.extend(&self.inputs);
        let mut lowering = Lowering::new(&mut self.graph, schema.as_arrow(), &columns);
        let value = |expr: &Expr| {
            let expr = unaliased(expr).clone().transform(|part| Ok(reading_parameters(part))).ok()?.data;
            match &expr {
                Expr::Column(column) => Some(columns[schema.maybe_index_of_column(column)?]),
                _ => lowering.lower_repeatable(&expr, &schema).ok(),
            }
        };
        exprs.iter().map(value).collect()
    }
}

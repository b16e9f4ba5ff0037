//! Lowers a logical expression that will be kept, and so must give the same value for the same
//! row, now and later.

use datafusion::common::DFSchemaRef;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, Volatility};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::create_physical_expr;
use warpframe_kernels::program::NodeId;

use super::{Lowering, Unlowerable};

impl Lowering<'_> {
    pub fn lower_repeatable(&mut self, expr: &Expr, schema: &DFSchemaRef) -> Result<NodeId, Unlowerable> {
        check_repeatable(expr)?;
        let simplifier = ExprSimplifier::new(SimplifyContext::builder().with_schema(schema.clone()).build());
        let expr = simplifier.simplify(simplifier.coerce(expr.clone(), schema)?)?;
        self.lower(&create_physical_expr(&expr, schema, &ExecutionProps::new(), &PhysicalPlanningContext::default())?)
    }
}

fn check_repeatable(expr: &Expr) -> Result<(), Unlowerable> {
    let mut problem = None;
    expr.exists(|part| {
        problem = match part {
            Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable => {
                Some(format!("{}() is volatile", call.name()))
            }
            Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_) => {
                Some("a subquery reads other rows".into())
            }
            _ => None,
        };
        Ok(problem.is_some())
    })?;
    problem.map_or(Ok(()), |problem| Err(Unlowerable(problem)))
}

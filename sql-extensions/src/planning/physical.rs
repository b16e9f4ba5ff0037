//! Gives each of our logical nodes its operator. Where that runs is decided later, by placement.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{LogicalPlan, UserDefinedLogicalNode, UserDefinedLogicalNodeCore};
use datafusion::physical_expr::{Distribution, OrderingRequirements};
use datafusion::physical_optimizer::output_requirements::OutputRequirementExec;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_planner::{self, DefaultPhysicalPlanner, ExtensionPlanner, PhysicalPlanner as _};
use warpframe_models::{Evaluation, Pairing};

use super::node::{Node, Task, positions};
use crate::external;
use crate::operators::{Cache, Evaluate, Exec, Fit, Operator, Pairs, Rows, Train};

/// Leaves a plan with none of our nodes to the planner that the session had.
#[derive(Debug)]
pub(crate) struct PhysicalPlanner(pub Arc<dyn QueryPlanner + Send + Sync>);

#[async_trait]
impl QueryPlanner for PhysicalPlanner {
    async fn create_physical_plan(&self, plan: &LogicalPlan, session: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        let search =
            |part: &LogicalPlan| Ok(Node::of(part).map_or(TreeNodeRecursion::Continue, |_| TreeNodeRecursion::Stop));
        if plan.apply_with_subqueries(search)? != TreeNodeRecursion::Stop {
            return self.0.create_physical_plan(plan, session).await;
        }
        let planner = DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(OurNodes)]);
        planner.create_physical_plan(plan, session).await
    }
}

struct OurNodes;

#[async_trait]
impl ExtensionPlanner for OurNodes {
    async fn plan_extension(
        &self,
        _planner: &dyn physical_planner::PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _logical_inputs: &[&LogicalPlan],
        physical_inputs: &[Arc<dyn ExecutionPlan>],
        _session: &dyn Session,
        _planning: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let Some(node) = node.as_any().downcast_ref::<Node>() else {
            return Ok(None);
        };
        let input = keep_sorted(physical_inputs[0].clone())?;
        let fields = input.schema().fields().clone();
        let reads = || positions(node.input.schema(), &node.work.reads);
        let operator: Arc<dyn Operator> = match &node.work.task {
            Task::PipeStep => return Ok(Some(physical_inputs[0].clone())),
            Task::Apply { model, how } => {
                let program = model.apply(how, &fields).map_err(external)?.program;
                let name = UserDefinedLogicalNodeCore::name(node).to_lowercase();
                Arc::new(Rows::of_model(program, format!("{name} {}", model.algorithm())))
            }
            Task::Pair { model, takes_all, options } => {
                let pairing = Pairing::new(model, *takes_all, options, &fields).map_err(external)?;
                Arc::new(Pairs(pairing))
            }
            Task::Evaluate { model, report, options } => {
                Arc::new(Evaluate(Evaluation::new(model.clone(), *report, options.clone(), &fields).map_err(external)?))
            }
            Task::Fit { pipeline, .. } => Arc::new(Fit { pipeline: pipeline.clone(), reads: reads()? }),
            Task::Train { pipeline, into } => {
                Arc::new(Train { pipeline: pipeline.clone(), reads: reads()?, into: into.clone() })
            }
            Task::Cache(into) => Arc::new(Cache { reads: reads()?, into: into.clone() }),
        };
        let schema = UserDefinedLogicalNodeCore::schema(node).inner().clone();
        Ok(Some(Arc::new(Exec::new(operator, Some(input), schema))))
    }
}

/// DataFusion removes a sort that nothing asks for, but our operators' results depend on order.
fn keep_sorted(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    if let Some(sort) = plan.downcast_ref::<SortExec>() {
        let (order, fetch) = (OrderingRequirements::from(sort.expr().clone()), sort.fetch());
        return Ok(Arc::new(OutputRequirementExec::new(plan, Some(order), Distribution::SinglePartition, fetch)));
    }
    if plan.is::<ProjectionExec>() || plan.is::<FilterExec>() {
        let input = keep_sorted(plan.children()[0].clone())?;
        return replace_children_if_necessary(plan, vec![input]);
    }
    Ok(plan)
}

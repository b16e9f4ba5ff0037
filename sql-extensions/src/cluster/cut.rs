//! The first physical rule of a session that has workers. It puts a [`ClusterExec`] in the place of each largest part of the
//! plan that they can run, and that is worth sending.

use std::sync::{Arc, LazyLock};

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::prelude::SessionContext;
use datafusion_proto::bytes::{physical_plan_from_bytes, physical_plan_to_bytes};

use super::exec::ClusterExec;
use super::{Cluster, scans};
use crate::operators::{Evaluate, Exec, Flow, Rows, Train};

type Plan = Arc<dyn ExecutionPlan>;

/// Their rows come in no order, or in a stated one.
const REORDERING: [&str; 8] = [
    "AggregateExec",
    "BoundedWindowAggExec",
    "CrossJoinExec",
    "HashJoinExec",
    "NestedLoopJoinExec",
    "SortExec",
    "SortMergeJoinExec",
    "WindowAggExec",
];
const ROW_WISE: [&str; 3] = ["FilterExec", "RowProgramExec", "UnnestExec"];
/// These alone would send the coordinator all that it could have read itself.
const IDLE: [&str; 7] = [
    "CoalescePartitionsExec",
    "EmptyExec",
    "GlobalLimitExec",
    "LocalLimitExec",
    "PlaceholderRowExec",
    "ProjectionExec",
    "UnionExec",
];
/// A table in memory goes with the plan up to this size.
const MOST_SENT_BYTES: usize = 16 << 20;

/// It has the functions that a worker does.
pub(super) static PLAIN: LazyLock<SessionState> = LazyLock::new(|| SessionContext::new().state());

/// Whether a worker could run the node, given its inputs.
fn can_be_sent(node: &Plan) -> bool {
    if let Some(exec) = node.downcast_ref::<Exec>() {
        let is_known =
            |name: &str| !name.starts_with(|first: char| first.is_ascii_lowercase()) || PLAIN.udf(name).is_ok();
        return exec
            .operator_as::<Rows>()
            .is_some_and(|rows| rows.programs().flat_map(|own| own.calls()).all(is_known));
    }
    let is_of_known_kind = match node.downcast_ref::<DataSourceExec>() {
        Some(source) => match source.data_source().downcast_ref::<MemorySourceConfig>() {
            Some(table) => {
                table.partitions().iter().flatten().map(|batch| batch.get_array_memory_size()).sum::<usize>()
                    <= MOST_SENT_BYTES
            }
            None => return scans::shared_parquet(node).is_some(),
        },
        None => [&REORDERING[..], &ROW_WISE, &IDLE].iter().any(|names| names.contains(&node.name())),
    };
    let there_and_back = || {
        let stubs = node.children().into_iter().map(|child| Arc::new(EmptyExec::new(child.schema())) as Plan).collect();
        physical_plan_from_bytes(
            &physical_plan_to_bytes(replace_children_if_necessary(node.clone(), stubs)?)?,
            &PLAIN.task_ctx(),
        )
    };
    is_of_known_kind && there_and_back().is_ok()
}

fn has_any(plan: &Plan, names: &[&str]) -> Result<bool> {
    plan.exists(|node| Ok(names.contains(&node.name())))
}

#[derive(Debug)]
pub(super) struct Cut(pub Arc<Cluster>);

impl Cut {
    /// `None` if all of the plan can be sent, which leaves the choice to its parent. Else the plan with its parts cut out.
    /// `is_ordered` says that an operator above reads the rows in their order.
    fn below(&self, plan: &Plan, is_ordered: bool, options: &ConfigOptions) -> Result<Option<Plan>> {
        let ours = plan.downcast_ref::<Exec>();
        let is_ordered = is_ordered || ours.is_some_and(|exec| exec.operator.flow() != Flow::Streaming);
        let cut: Vec<_> =
            plan.children().into_iter().map(|child| self.below(child, is_ordered, options)).collect::<Result<_>>()?;
        if cut.iter().all(Option::is_none) {
            if can_be_sent(plan) {
                return Ok(None);
            } else if let Some(learner) =
                ours.filter(|exec| exec.operator_as::<Train>().is_some() || exec.operator_as::<Evaluate>().is_some())
                && let Some(learning) = ClusterExec::plan(&self.0, &learner.inputs[0], Some(learner), options)?
            {
                return Ok(Some(learning));
            }
        }
        let children = plan.children().into_iter().zip(cut);
        let children = children.map(|(child, cut)| cut.map_or_else(|| self.whole(child, is_ordered, options), Ok));
        replace_children_if_necessary(plan.clone(), children.collect::<Result<_>>()?).map(Some)
    }

    fn whole(&self, plan: &Plan, is_ordered: bool, options: &ConfigOptions) -> Result<Plan> {
        let is_worth_sending = has_any(plan, &REORDERING)? || (!is_ordered && has_any(plan, &ROW_WISE)?);
        let sent = is_worth_sending.then(|| ClusterExec::plan(&self.0, plan, None, options)).transpose()?;
        Ok(sent.flatten().unwrap_or_else(|| plan.clone()))
    }
}

impl PhysicalOptimizerRule for Cut {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        if !plan.exists(|node| Ok(scans::large(node, options).is_some()))? {
            return Ok(plan);
        }
        self.below(&plan, false, options)?.map_or_else(|| self.whole(&plan, false, options), Ok)
    }

    fn name(&self) -> &str {
        "warpframe_cluster"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

//! Places one stage of a cluster's plan on a worker's devices. DataFusion has cut it into partitions already, so an operator
//! of ours takes all of its task's, and deals its rows out again as the next operator expects them.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_expr::Partitioning;
use datafusion::physical_expr::expressions::UnKnownColumn;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion_distributed::NetworkBoundaryExt;
use warpframe_kernels::Device;
use warpframe_kernels::gpu::Gpu;

use super::super::{Consumer, Placer, Plan};
use super::{is_row_wise, lower};
use crate::devices::{Choice, Devices};
use crate::operators::{Exec, Input, Relational, SecondChoice, Work};

/// Our operator, where it can stand for the node by itself.
fn replacement(plan: &Plan) -> Option<Relational> {
    if plan.downcast_ref::<AggregateExec>().is_some_and(|stage| stage.mode().input_mode() != AggregateInputMode::Raw) {
        return None;
    }
    lower(plan)?.ok().map(|found| found.0).filter(|operator| match operator.work {
        Work::Sort(_) => true,
        Work::Aggregate(..) | Work::Join(_) => plan.fetch().is_none() && plan.properties().output_ordering().is_none(),
        _ => false,
    })
}

fn dealt_out(plan: Plan, wanted: &Partitioning) -> Result<Plan> {
    let partitioning = match wanted {
        one if one.partition_count() == 1 => return Ok(plan),
        Partitioning::Hash(keys, _)
            if !keys.iter().any(|key| key.exists(|part| Ok(part.is::<UnKnownColumn>())).unwrap_or(true)) =>
        {
            wanted.clone()
        }
        any => Partitioning::RoundRobinBatch(any.partition_count()),
    };
    Ok(Arc::new(RepartitionExec::try_new(plan, partitioning)?))
}

/// `above` is the device of the operator of ours that the rows go to, if there is one.
fn converted(plan: &Plan, placer: &Placer, above: Option<&Gpu>) -> Result<Plan> {
    let children =
        |gpu| plan.children().into_iter().map(|child| converted(child, placer, gpu)).collect::<Result<Vec<_>>>();
    let Some(operator) = replacement(plan) else {
        return replace_children_if_necessary(plan.clone(), children(above.filter(|_| is_row_wise(plan)))?);
    };
    let Choice::Gpu(gpu) =
        above.map_or_else(|| placer.choose_for_relational(plan), |gpu| Ok(Choice::Gpu(gpu.clone())))?
    else {
        return replace_children_if_necessary(plan.clone(), children(None)?);
    };
    let exec = Exec::new(Arc::new(operator), children(Some(&gpu))?, plan.schema());
    let mut exec = exec.on(Device::Gpu(gpu.clone())).standing_in_for(plan.properties());
    if above.is_some() {
        return Ok(Arc::new(exec));
    }
    // What has come over the network cannot be read again.
    if !plan.exists(|node| Ok(node.is_network_boundary()))? {
        let original = plan.clone();
        let replan = Arc::new(move |input: &Input| Ok(Input { plans: vec![original.clone()], ..input.clone() }));
        exec.second_choice = Some(SecondChoice { replan, columns: None });
    }
    dealt_out(Arc::new(exec), &plan.properties().partitioning)
}

pub(crate) fn place_stage(stage: Plan, devices: &Devices, config: &ConfigOptions) -> Result<Plan> {
    let placer = Placer::new(devices, config);
    let placed = placer.place(converted(&stage, &placer, None)?, Consumer::SamePartitions)?;
    // A repartition at the head is taken for the shuffle's own, and replaced.
    Ok(if placed.is::<RepartitionExec>() && !stage.is::<RepartitionExec>() {
        Arc::new(CooperativeExec::new(placed))
    } else {
        placed
    })
}

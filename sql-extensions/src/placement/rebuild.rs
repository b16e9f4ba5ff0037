//! Builds a stretch again from the bottom up, with each operator on its device and a transfer
//! wherever the device changes.

use std::any::Any;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::Partitioning;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use warpframe_kernels::Device;
use warpframe_kernels::gpu::Gpu;

use super::stretch::{Leaf, Step, Stretch, only_shuffles, step_of};
use super::{Consumer, Placer, Plan};
use crate::devices::Choice;
use crate::expressions::Unlowerable;
use crate::operators::{Download, Exec, Flow, Generate, Operator, ParquetScan, Relational, Rows, SecondChoice, Upload};

enum Link {
    Ours(Step),
    /// DataFusion's operator stays, for this reason.
    Foreign(Plan, String),
    /// The limit that a filter had.
    Limit(usize),
}

fn as_rows(operator: &dyn Operator) -> Option<&Rows> {
    (operator as &dyn Any).downcast_ref()
}

fn partitions(plan: &Plan) -> usize {
    plan.properties().partitioning.partition_count()
}

fn gpu_holding(plan: &Plan) -> Option<Gpu> {
    match &plan.downcast_ref::<Exec>().filter(|exec| exec.yields_device_batches())?.device {
        Device::Gpu(gpu) => Some(gpu.clone()),
        Device::Cpu => None,
    }
}

fn on_host(plan: Plan) -> Plan {
    match gpu_holding(&plan) {
        Some(gpu) => transferred(plan, Download, &gpu),
        None => plan,
    }
}

/// `consumers` are the links that the rows will pass through.
fn on_gpu(plan: Plan, gpu: &Gpu, consumers: &[Link], feeds_gpu: bool) -> Plan {
    let mut flows = consumers.iter().map_while(|link| match link {
        Link::Ours(step) => Some(step.operator.flow()),
        _ => None,
    });
    match gpu_holding(&plan) {
        Some(_) => plan,
        None => transferred(plan, Upload { gathers: feeds_gpu || flows.any(|flow| flow != Flow::Streaming) }, gpu),
    }
}

fn transferred(plan: Plan, transfer: impl Operator, gpu: &Gpu) -> Plan {
    let schema = plan.schema();
    Arc::new(Exec::new(Arc::new(transfer), Some(plan), schema).on(Device::Gpu(gpu.clone())))
}

/// A source runs where its consumer will, so that nothing goes to the GPU only to come back.
fn beside_consumer(mut source: Exec, choice: &Choice, consumer: Option<&Link>) -> Exec {
    let consumer_on_gpu = match consumer {
        Some(Link::Ours(step)) => step.operator.gpu_obstacle().is_none(),
        other => other.is_none(),
    };
    match choice {
        Choice::Gpu(gpu) if consumer_on_gpu => source.device = Device::Gpu(gpu.clone()),
        Choice::Gpu(_) => source.reason = Some("the next operator runs on the CPU".into()),
        Choice::Cpu(reason) => source.reason = Some(reason.clone()),
    }
    source
}

/// Adds a step. Row programs fuse with the one below, so that unused columns are never computed.
fn push(links: &mut Vec<Link>, mut step: Step, for_gpu: bool) -> Result<()> {
    if let (Some(upper), Some(Link::Ours(below))) = (as_rows(&*step.operator), links.last_mut())
        && let Some(lower) = as_rows(&*below.operator)
    {
        let same_device = !for_gpu || (upper.gpu_obstacle().is_none() && lower.gpu_obstacle().is_none());
        if same_device && !upper.filters() {
            step.operator = Arc::new(lower.then(upper));
            links.pop();
        } else {
            let read = upper.columns_read();
            *below =
                Step { schema: Arc::new(below.schema.project(&read)?), operator: Arc::new(lower.selecting(&read)) };
            step.operator = Arc::new(upper.narrowed(&read));
        }
    }
    links.push(Link::Ours(step));
    Ok(())
}

fn links_of(stretch: &Stretch, for_gpu: bool) -> Result<Vec<Link>> {
    let mut links = Vec::new();
    if let Leaf::Parquet(takeover) = &stretch.leaf
        && let Some(projection) = &takeover.projection
    {
        let (operator, schema) = (Arc::new(projection.clone()), stretch.bottom.schema());
        links.push(Link::Ours(Step { operator, schema }));
    }
    for link in stretch.links.iter().filter(|link| !only_shuffles(link)) {
        match step_of(link) {
            Ok(step) => {
                push(&mut links, step, for_gpu)?;
                links.extend(link.fetch().map(Link::Limit));
            }
            Err(Unlowerable(why)) => links.push(Link::Foreign(link.clone(), why)),
        }
    }
    Ok(links)
}

impl Placer<'_> {
    pub(super) fn rebuild(&self, stretch: Stretch, choice: &Choice, consumer: Consumer) -> Result<Plan> {
        let resident = matches!(&stretch.leaf, Leaf::Ours(exec) if exec.device.is_gpu());
        if let Choice::Cpu(reason) = choice
            && stretch.effort() == 0.0
            && !resident
        {
            return self.leave_to_datafusion(stretch, reason, consumer);
        }
        let mut links = links_of(&stretch, matches!(choice, Choice::Gpu(_)))?;
        let mut plan = match &stretch.leaf {
            Leaf::Ours(exec) if !exec.inputs.is_empty() => self.relational(exec, links.first_mut())?,
            Leaf::Ours(exec) => self.own_source(exec, choice, links.first()),
            Leaf::Foreign => self.place_foreign(stretch.bottom.clone())?,
            Leaf::Parquet(takeover) => Arc::new(self.scan(&takeover.scan, choice, links.first())),
        };
        for (position, link) in links.iter().enumerate() {
            plan = match link {
                Link::Ours(step) => self.place_step(step, plan, choice, &links[position..])?,
                Link::Foreign(operator, why) => {
                    let operator = replace_children_if_necessary(operator.clone(), vec![on_host(plan)])?;
                    self.fallen_back(operator, why)?
                }
                Link::Limit(rows) => self.plumbing(Arc::new(LocalLimitExec::new(on_host(plan), *rows))),
            };
        }
        match choice {
            Choice::Gpu(gpu) if self.feeds_gpu => Ok(on_gpu(plan, gpu, &[], true)),
            _ => self.in_place_of(on_host(plan), &stretch.top, consumer),
        }
    }

    /// Places its inputs. It takes on a row program below it, and leaves out what the one `above` does not read.
    fn relational(&self, exec: &Exec, above: Option<&mut Link>) -> Result<Plan> {
        let place = |input: &Plan| self.feeding_gpu(true).place(input.clone(), Consumer::AnyPartitions);
        let mut exec =
            exec.remade(exec.operator.clone(), exec.inputs.iter().map(place).collect::<Result<_>>()?, exec.schema());
        let Some(operator) = exec.operator_as::<Relational>().cloned() else { return Ok(Arc::new(exec)) };
        if let Some(below) = exec.inputs[0].downcast_ref::<Exec>().filter(|below| below.device.is_gpu())
            && let Some(fused) = below.operator_as().and_then(|rows| operator.absorbing(rows))
        {
            exec = exec.remade(Arc::new(fused), below.inputs.clone(), exec.schema());
        }
        if let Some(Link::Ours(step)) = above
            && let Some(rows) = as_rows(&*step.operator)
            && let read = rows.columns_read()
            && let Some(narrower) = operator.selecting(&read)
        {
            step.operator = Arc::new(rows.narrowed(&read));
            exec = exec.remade(Arc::new(narrower), exec.inputs.clone(), Arc::new(exec.schema().project(&read)?));
            exec.second_choice = exec.second_choice.map(|whole| SecondChoice { columns: Some(read), ..whole });
        }
        Ok(Arc::new(exec))
    }

    /// Keeps DataFusion's operators and their partitions. Only the scan may become ours.
    fn leave_to_datafusion(&self, stretch: Stretch, reason: &str, consumer: Consumer) -> Result<Plan> {
        let choice = Choice::Cpu(reason.to_owned());
        let consumer = if stretch.links.is_empty() { consumer } else { Consumer::SamePartitions };
        let mut plan = match &stretch.leaf {
            Leaf::Ours(exec) => self.own_source(exec, &choice, None),
            Leaf::Foreign => self.place_foreign(stretch.bottom.clone())?,
            Leaf::Parquet(takeover) => {
                let mut plan: Plan = Arc::new(self.scan(&takeover.scan, &choice, None));
                if let Some(projection) = &takeover.projection {
                    let (operator, schema) = (Arc::new(projection.clone()), stretch.bottom.schema());
                    plan = self.place_step(&Step { operator, schema }, plan, &choice, &[])?;
                }
                self.in_place_of(plan, &stretch.bottom, consumer)?
            }
        };
        for link in stretch.links {
            let shuffles = only_shuffles(&link);
            let link = replace_children_if_necessary(link, vec![plan])?;
            plan = if shuffles { self.plumbing(link) } else { self.fallen_back(link, reason)? };
        }
        Ok(plan)
    }

    fn own_source(&self, exec: &Exec, choice: &Choice, consumer: Option<&Link>) -> Plan {
        if exec.operator_as::<Generate>().is_some() {
            return Arc::new(beside_consumer(exec.clone(), choice, consumer));
        }
        let mut exec = exec.clone();
        exec.reason = (!exec.device.is_gpu())
            .then(|| exec.operator.gpu_obstacle().unwrap_or("the table is cached in host memory".into()));
        Arc::new(exec)
    }

    fn scan(&self, scan: &Arc<ParquetScan>, choice: &Choice, consumer: Option<&Link>) -> Exec {
        beside_consumer(Exec::new(scan.clone(), None, scan.scan.schema.clone()), choice, consumer)
    }

    /// `rest` is this step and the links above it.
    fn place_step(&self, step: &Step, input: Plan, choice: &Choice, rest: &[Link]) -> Result<Plan> {
        let idle = as_rows(&*step.operator).is_some_and(Rows::computes_nothing);
        let learns = |link: &Link| matches!(link, Link::Ours(step) if step.operator.effort() > 0.0);
        let worth_upload = rest.iter().any(learns) || (self.wants_gpu_everywhere() && !idle);
        let gpu = match choice {
            Choice::Cpu(reason) => Err(reason.clone()),
            Choice::Gpu(_) if gpu_holding(&input).is_none() && !worth_upload => Err("its input is on the host".into()),
            Choice::Gpu(gpu) => step.operator.gpu_obstacle().map_or(Ok(gpu), Err),
        };
        let (input, device) = match gpu {
            Ok(gpu) => (on_gpu(input, gpu, rest, self.feeds_gpu), Device::Gpu(gpu.clone())),
            Err(_) => (on_host(input), Device::Cpu),
        };
        let mut exec = Exec::new(step.operator.clone(), Some(input), step.schema.clone()).on(device);
        exec.reason = gpu.err();
        if let Some(reason) = exec.reason.as_ref().filter(|_| !idle) {
            self.allow_fall_back(step.operator.name(), reason)?;
        }
        Ok(Arc::new(exec))
    }

    /// Gives a rebuilt plan what the node above was promised by `original`.
    fn in_place_of(&self, mut plan: Plan, original: &Plan, consumer: Consumer) -> Result<Plan> {
        if let Some(exec) = plan.downcast_ref::<Exec>() {
            plan = Arc::new(exec.clone().standing_in_for(original.properties()));
        }
        Ok(match partitions(original) {
            wanted if wanted == partitions(&plan) => plan,
            1 => self.plumbing(Arc::new(CoalescePartitionsExec::new(plan))),
            _ if consumer == Consumer::AnyPartitions => plan,
            wanted => self.plumbing(Arc::new(RepartitionExec::try_new(plan, Partitioning::RoundRobinBatch(wanted))?)),
        })
    }
}

//! Reads an operator's input: directly from one of ours, or from any other node by way of the host.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_plan::ExecutionPlan;
use futures::{StreamExt, TryStreamExt, stream};
use rayon::prelude::*;
use warpframe_kernels::Device;
use warpframe_kernels::cluster::Remote;
use warpframe_kernels::column::Batch;
use warpframe_kernels::dataset::{Keeper, Shard, Store};
use warpframe_kernels::program::{Runtime, is_plain};

use super::{Batches, Demand, Exec, Flow, Run, row_bytes};
use crate::{external, joined};

/// DataFusion's small batches are joined into ones of about this size.
const CHUNK_BYTES: usize = 32 << 20;
/// Keeps the bytes of a chunk's strings within 32-bit offsets.
pub(super) const MOST_VARIABLE_WIDTH_ROWS: usize = 1 << 16;

#[derive(Clone)]
pub(crate) struct Input {
    pub plans: Vec<Arc<dyn ExecutionPlan>>,
    pub partition: usize,
    pub context: Arc<TaskContext>,
}

impl Input {
    pub(super) fn plan(&self) -> Result<&Arc<dyn ExecutionPlan>> {
        self.plans.first().ok_or_else(|| internal_datafusion_err!("a source has no input"))
    }

    /// The batches of this partition.
    pub(super) fn stream(&self, run: &Arc<Run>, demand: Demand) -> Batches {
        or_failure(self.plan().and_then(|plan| {
            let batches = raw(plan, self.partition, &self.context, demand)?;
            Ok(if plan.is::<Exec>() { batches } else { in_chunks(batches, &plan.schema(), run.clone()) })
        }))
    }

    /// The batches of all partitions, in order. Where DataFusion cut the rows into partitions and
    /// batches depends on the number of threads, so its cuts are replaced by fixed ones.
    pub(super) fn gathered(&self, run: &Arc<Run>, demand: Demand) -> Result<Batches> {
        let plan = self.plan()?;
        let partition = |number| raw(plan, number, &self.context, demand);
        let batches = match plan.properties().partitioning.partition_count() {
            1 => partition(0)?,
            count => self.in_turn((0..count).map(partition).collect::<Result<_>>()?, run, demand),
        };
        Ok(if has_fixed_cuts(plan) { batches } else { in_chunks(batches, &plan.schema(), run.clone()) })
    }

    /// All of the input. What does not fit on the device goes to the host, and what does not fit there to disk.
    pub async fn shards(self, run: Arc<Run>) -> Result<Vec<Shard>> {
        let batches = self.gathered(&run, Demand::ToLearn)?;
        keep(batches, run.runtime.clone(), &run, Demand::ToLearn, None).await
    }

    /// As [`Input::shards`], unless a cluster's workers hold the rows.
    pub(super) async fn store(self, run: Arc<Run>) -> Result<Store> {
        let (runtime, watch) = (run.runtime.clone(), run.watch.clone());
        match self.plan()?.downcast_ref::<Exec>().and_then(|exec| exec.operator.link()) {
            Some(link) => run.blocking(|_| Remote::new(link, runtime, watch).map(Store::Away).map_err(external)).await,
            None => Ok(Store::here(self.shards(run).await?, runtime, watch)),
        }
    }

    /// All of the input, none of it on disk, and the claim on the host memory that it takes.
    pub(super) async fn cached(self, run: Arc<Run>) -> Result<(Vec<Shard>, MemoryReservation)> {
        let (batches, claim) = (self.gathered(&run, Demand::ToCache)?, self.reservation());
        Ok((keep(batches, run.runtime.clone(), &run, Demand::ToCache, Some(&claim)).await?, claim))
    }

    /// Runs the partitions together, and yields them one after another.
    fn in_turn(&self, partitions: Vec<Batches>, run: &Arc<Run>, demand: Demand) -> Batches {
        let start = |batches| {
            let (run, claim) = (run.clone(), (!demand.may_spill()).then(|| self.reservation()));
            let runtime = if self.plans[0].downcast_ref().is_some_and(Exec::yields_device_batches) {
                run.runtime.clone()
            } else {
                run.runtime.on(Device::Cpu)
            };
            SpawnedTask::spawn(async move { keep(batches, runtime, &run, demand, claim.as_ref()).await })
        };
        let finished = stream::iter(Vec::from_iter(partitions.into_iter().map(start))).then(|task| async {
            let shards = joined(task.join_unwind().await)??;
            Ok::<_, DataFusionError>(stream::iter(shards.into_iter().map(|shard| Ok(shard.into_batch()))))
        });
        run.clone().made_ready(finished.try_flatten().boxed(), Device::Cpu)
    }

    /// For an operator with several.
    pub(super) fn each(&self) -> impl Iterator<Item = Input> {
        self.plans.iter().map(|plan| Input { plans: vec![plan.clone()], ..self.clone() })
    }

    /// All of an input that is on the device.
    pub(super) async fn at_least_one_batch(self, run: Arc<Run>) -> Result<Vec<Batch>> {
        let (all, schema) = (self.gathered(&run, Demand::AllAtOnce)?, self.plan()?.schema());
        let (mut all, mut batches, claim) =
            (run.clone().made_ready(all, run.runtime.device.clone()), Vec::new(), self.reservation());
        while let Some(batch) = all.try_next().await? {
            claim.try_grow(batch.host_bytes())?;
            batches.push(batch);
        }
        if !batches.is_empty() {
            return Ok(batches);
        }
        run.blocking(|run| Ok(vec![Batch::from(RecordBatch::new_empty(schema)).upload(run.gpu()?).map_err(external)?]))
            .await
    }

    fn reservation(&self) -> MemoryReservation {
        MemoryConsumer::new("warpframe").register(self.context.memory_pool())
    }
}

/// A stream that could not be started yields its error.
pub(super) fn or_failure(batches: Result<Batches>) -> Batches {
    batches.unwrap_or_else(|error| stream::iter([Err(error)]).boxed())
}

/// Whether the batches were cut by one of our sources, or by an operator that gathered its input.
fn has_fixed_cuts(plan: &Arc<dyn ExecutionPlan>) -> bool {
    plan.downcast_ref::<Exec>().is_some_and(|exec| {
        exec.yields_device_batches()
            || exec.operator.flow() != Flow::Streaming
            || exec.inputs.iter().any(has_fixed_cuts)
    })
}

fn raw(plan: &Arc<dyn ExecutionPlan>, partition: usize, context: &Arc<TaskContext>, demand: Demand) -> Result<Batches> {
    Ok(match plan.downcast_ref::<Exec>() {
        Some(exec) => exec.batches(partition, context, demand),
        None => plan.execute(partition, context.clone())?.map_ok(Batch::from).boxed(),
    })
}

/// With a `claim`, nothing goes to disk, and it is an error if that cannot grow to hold what is on the host.
async fn keep(
    mut batches: Batches,
    mut runtime: Runtime,
    run: &Arc<Run>,
    demand: Demand,
    claim: Option<&MemoryReservation>,
) -> Result<Vec<Shard>> {
    runtime.host.take_if(|_| claim.is_some());
    let mut keeper = Keeper::new(runtime, run.gpu().map_or(0, |gpu| demand.whole_bytes(gpu)));
    while let Some(batch) = batches.try_next().await? {
        let before = keeper.so_far().len();
        if let Some(batch) = keeper.keep(batch) {
            keeper = run.blocking(move |_| keeper.step_down(batch).map(|()| keeper).map_err(external)).await?;
        }
        if let Some(claim) = claim {
            claim.try_grow(keeper.so_far()[before..].iter().map(|shard| shard.batch().host_bytes()).sum())?;
        }
    }
    Ok(keeper.finish())
}

fn chunk_rows(schema: &Schema, device: &Device) -> usize {
    let bytes = if let Device::Gpu(gpu) = device { CHUNK_BYTES.min(gpu.shard_bytes()) } else { CHUNK_BYTES };
    let rows = bytes / row_bytes(schema);
    let fixed = schema.fields().iter().all(|field| field.data_type().is_primitive() || is_plain(field.data_type()));
    let most = if fixed { usize::MAX } else { MOST_VARIABLE_WIDTH_ROWS };
    rows.next_power_of_two().clamp(if bytes < CHUNK_BYTES { 256 } else { 8192 }, most)
}

/// Recuts host batches so that all but the last have the same number of rows.
pub(super) fn in_chunks(batches: Batches, schema: &Schema, run: Arc<Run>) -> Batches {
    let size = chunk_rows(schema, &run.runtime.device);
    let start = (batches.fuse(), None::<Batch>);
    let chunks = stream::try_unfold(start, move |(mut batches, mut waiting)| {
        let run = run.clone();
        async move {
            let (mut parts, mut rows) = (Vec::new(), 0);
            while rows < size {
                let next = match waiting.take() {
                    Some(rest) => Some(rest),
                    None => batches.try_next().await?,
                };
                let Some(batch) = next else { break };
                let (arrays, taken) = (batch.arrays().map_err(external)?, batch.rows.min(size - rows));
                if taken < batch.rows {
                    let rest = arrays.iter().map(|array| array.slice(taken, batch.rows - taken));
                    waiting = Some(Batch::of_arrays(batch.rows - taken, rest));
                }
                parts.push(arrays.iter().map(|array| array.slice(0, taken)).collect::<Vec<_>>());
                rows += taken;
            }
            let arrays = match parts.len() {
                _ if rows == 0 => return Ok(None),
                1 => parts.remove(0),
                _ => run.blocking(move |_| join(&parts)).await?,
            };
            Ok(Some((Batch::of_arrays(rows, arrays), (batches, waiting))))
        }
    });
    chunks.boxed()
}

fn join(parts: &[Vec<ArrayRef>]) -> Result<Vec<ArrayRef>> {
    let column = |column: usize| {
        let pieces: Vec<&dyn Array> = parts.iter().map(|part| part[column].as_ref()).collect();
        Ok(concat(&pieces)?)
    };
    (0..parts[0].len()).into_par_iter().map(column).collect()
}

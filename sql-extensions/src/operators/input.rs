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
use warpframe_kernels::column::Batch;
use warpframe_kernels::program::is_plain;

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

/// All of an input, and the claim on the host memory that it takes.
pub(super) struct Collected {
    pub batches: Vec<Batch>,
    pub host_memory: MemoryReservation,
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
    pub(super) fn gathered(&self, run: &Arc<Run>) -> Result<Batches> {
        let plan = self.plan()?;
        let partition = |number| raw(plan, number, &self.context, Demand::AllAtOnce);
        let batches = match plan.properties().partitioning.partition_count() {
            1 => partition(0)?,
            count => in_turn((0..count).map(partition).collect::<Result<_>>()?, &self.reservation()),
        };
        Ok(if has_fixed_cuts(plan) { batches } else { in_chunks(batches, &plan.schema(), run.clone()) })
    }

    pub(super) async fn collect(&self, run: &Arc<Run>) -> Result<Collected> {
        let host_memory = self.reservation();
        Ok(Collected { batches: hold(self.gathered(run)?, &host_memory).await?, host_memory })
    }

    /// For an operator with several.
    pub(super) fn each(&self) -> impl Iterator<Item = Input> {
        self.plans.iter().map(|plan| Input { plans: vec![plan.clone()], ..self.clone() })
    }

    /// All of an input that is on the device.
    pub(super) async fn at_least_one_batch(self, run: Arc<Run>) -> Result<Vec<Batch>> {
        let (batches, schema) = (self.collect(&run).await?.batches, self.plan()?.schema());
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

/// Runs the partitions together, and yields them one after another.
fn in_turn(partitions: Vec<Batches>, memory: &MemoryReservation) -> Batches {
    let start = |batches| {
        let claim = memory.new_empty();
        SpawnedTask::spawn(async move { hold(batches, &claim).await })
    };
    let finished = stream::iter(Vec::from_iter(partitions.into_iter().map(start))).then(|task| async {
        let batches = joined(task.join_unwind().await)??;
        Ok::<_, DataFusionError>(stream::iter(batches.into_iter().map(Ok)))
    });
    finished.try_flatten().boxed()
}

fn raw(plan: &Arc<dyn ExecutionPlan>, partition: usize, context: &Arc<TaskContext>, demand: Demand) -> Result<Batches> {
    Ok(match plan.downcast_ref::<Exec>() {
        Some(exec) => exec.batches(partition, context, demand),
        None => plan.execute(partition, context.clone())?.map_ok(Batch::from).boxed(),
    })
}

async fn hold(mut batches: Batches, memory: &MemoryReservation) -> Result<Vec<Batch>> {
    let mut held = Vec::new();
    while let Some(batch) = batches.try_next().await? {
        memory.try_grow(batch.host_bytes())?;
        held.push(batch);
    }
    Ok(held)
}

fn chunk_rows(schema: &Schema) -> usize {
    let rows = CHUNK_BYTES / row_bytes(schema);
    let fixed = schema.fields().iter().all(|field| field.data_type().is_primitive() || is_plain(field.data_type()));
    let most = if fixed { usize::MAX } else { MOST_VARIABLE_WIDTH_ROWS };
    rows.next_power_of_two().clamp(8192, most)
}

/// Recuts host batches so that all but the last have the same number of rows.
pub(super) fn in_chunks(batches: Batches, schema: &Schema, run: Arc<Run>) -> Batches {
    let size = chunk_rows(schema);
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

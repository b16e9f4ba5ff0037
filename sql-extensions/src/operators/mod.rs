//! Our physical operators. Each works on batches of either device. [`Exec`] makes one into a node
//! of DataFusion's plan, and lets neighbours hand each other device batches directly.

mod cache;
mod csv_scan;
mod exec;
mod generate;
mod input;
mod join_filter;
mod learning;
mod relational;
mod rows;
mod scan;
mod transfers;

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result, internal_err};

use datafusion::physical_plan::metrics::{Count, Time};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use warpframe_kernels::Device;
use warpframe_kernels::column::Batch;
use warpframe_kernels::gpu::Gpu;
use warpframe_kernels::program::Runtime;
use warpframe_kernels::watch::Watch;

pub(crate) use cache::{Cache, CacheInto, CachedScan};
pub(crate) use csv_scan::{CsvColumn, CsvScan};
pub(crate) use exec::{Exec, needs_row_order};
pub(crate) use generate::Generate;
use input::Collected;
pub(crate) use input::Input;
pub(crate) use learning::{Evaluate, Fit, Train, TrainInto, train_schema};
pub(crate) use relational::{Relational, SecondChoice, Work};
pub(crate) use rows::Rows;
pub(crate) use scan::{ParquetScan, row_bytes};
pub(crate) use transfers::{Download, Upload};

use crate::joined;
use crate::scope::Scope;
use crate::serving::apart_from_fits;

pub(crate) type Batches = BoxStream<'static, Result<Batch>>;

/// How an operator's output follows from its input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Flow {
    /// It has no input, and knows its number of rows.
    Source(usize),
    /// Batch by batch, in as many partitions as the input has.
    Streaming,
    /// After all of the input, and on the same device.
    Whole,
    /// After all of the input, and on the host.
    Summary,
    /// From one input or several, in the place of one of DataFusion's operators, and only on the GPU.
    Relational,
}

/// How the consumer will use the batches, which decides their best size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Demand {
    OneAtATime,
    AllAtOnce,
}

pub(crate) trait Operator: Any + Debug + Send + Sync {
    fn name(&self) -> &'static str;

    /// For EXPLAIN.
    fn details(&self) -> String {
        String::new()
    }

    fn flow(&self) -> Flow;

    /// Roughly how many times it goes through its input. 0 for what is not worth a transfer.
    fn effort(&self) -> f64 {
        0.0
    }

    /// Why it cannot run on the GPU, if it cannot.
    fn gpu_obstacle(&self) -> Option<String> {
        None
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches;
}

/// One partition of one operator, running.
pub(crate) struct Run {
    runtime: Runtime,
    schema: SchemaRef,
    demand: Demand,
    scope: Arc<Scope>,
    /// Whether its work on the CPU must not wait for a fit.
    is_apart: bool,
    /// Cancelled when the consumer goes away.
    watch: Watch,
    elapsed: Time,
    /// The metrics for bytes to the device and to the host, and how much each has been told.
    traffic: Option<[(Count, AtomicUsize); 2]>,
}

impl Run {
    fn gpu(&self) -> Result<&Gpu> {
        match &self.runtime.device {
            Device::Gpu(gpu) => Ok(gpu),
            Device::Cpu => internal_err!("a transfer was placed on the CPU"),
        }
    }

    /// Does blocking work away from tokio's workers, and accounts for its time and transfers.
    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Run) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let run = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let _timer = run.elapsed.timer();
            let Device::Gpu(gpu) = &run.runtime.device else {
                // Inside the pool, each of the many small parallel steps starts without a hand-over.
                return if run.is_apart { apart_from_fits(|| work(&run)) } else { rayon::scope(|_| work(&run)) };
            };
            let outcome = work(&run);
            let totals = [gpu.traffic().bytes_to_device(), gpu.traffic().bytes_to_host()];
            for ((metric, told), total) in run.traffic.iter().flatten().zip(totals) {
                metric.add(total - told.swap(total, Relaxed));
            }
            outcome
        });
        joined(task.await)?
    }

    /// The batches of a source whose every step blocks.
    fn step_through(self: Arc<Self>, steps: impl Iterator<Item = Result<Vec<Batch>>> + Send + 'static) -> Batches {
        let steps = futures::stream::try_unfold(steps, move |mut steps| {
            let run = self.clone();
            async move {
                if steps.size_hint().1 == Some(0) {
                    return Ok(None);
                }
                run.blocking(|_| Ok(steps.next().transpose()?.map(|step| (step, steps)))).await
            }
        });
        Box::pin(steps.map_ok(|batches| futures::stream::iter(batches.into_iter().map(Ok))).try_flatten())
    }

    /// Does blocking work on each batch.
    fn map(
        self: Arc<Self>,
        batches: Batches,
        work: impl Fn(&Run, Batch) -> Result<Batch> + Send + Sync + 'static,
    ) -> Batches {
        let work = Arc::new(work);
        Box::pin(batches.and_then(move |batch| {
            let (run, work) = (self.clone(), work.clone());
            async move { run.blocking(move |run| work(run, batch)).await }
        }))
    }

    /// Does blocking work on all of the input at once.
    fn summarize(
        self: Arc<Self>,
        input: Input,
        work: impl FnOnce(&Run, Collected) -> Result<Vec<Batch>> + Send + 'static,
    ) -> Batches {
        let all = futures::stream::once(async move {
            let collected = input.collect(&self).await?;
            let batches = self.blocking(|run| work(run, collected)).await?;
            Ok::<_, DataFusionError>(futures::stream::iter(batches.into_iter().map(Ok)))
        });
        Box::pin(all.try_flatten())
    }
}

//! Our physical operators. Each works on batches of either device. [`Exec`] makes one into a node
//! of DataFusion's plan, and lets neighbours hand each other device batches directly.

mod cache;
mod csv_scan;
mod demand;
mod exec;
mod generate;
mod input;
mod join_filter;
mod learning;
mod pairs;
mod relational;
mod row_wise;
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
use warpframe_kernels::cluster::Link;
use warpframe_kernels::column::Batch;
use warpframe_kernels::gpu::Gpu;
use warpframe_kernels::program::Runtime;
use warpframe_kernels::watch::Watch;

pub(crate) use cache::{Cache, CacheInto, CachedScan};
pub(crate) use csv_scan::{CsvColumn, CsvScan};
use demand::Demand;
pub(crate) use exec::{Exec, needs_row_order};
pub(crate) use generate::Generate;
pub(crate) use input::Input;
pub(crate) use learning::{Evaluate, Fit, Train, TrainInto, train_schema};
pub(crate) use pairs::Pairs;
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

    /// The way to its rows, if they stay on a cluster's workers.
    fn link(&self) -> Option<Arc<dyn Link>> {
        None
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches;
}

/// One partition of one operator, running.
pub(crate) struct Run {
    pub runtime: Runtime,
    schema: SchemaRef,
    demand: Demand,
    requires_gpu: bool,
    scope: Arc<Scope>,
    /// Whether its work on the CPU must not wait for a fit.
    is_apart: bool,
    /// Cancelled when the consumer goes away.
    pub watch: Watch,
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

    fn warn_of_fall_back(&self) {
        self.scope.warnings.add(&["the device's memory was too small for a step, which ran on the CPU instead".into()]);
    }

    /// Does blocking work away from tokio's workers, and accounts for its time and transfers.
    pub async fn blocking<T: Send + 'static>(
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
                metric.add(total.saturating_sub(told.fetch_max(total, Relaxed)));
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

    /// Does blocking work on each item, on as many at once as there may be GPUs for.
    fn map<Item: Send + 'static, T: Send + 'static>(
        self: Arc<Self>,
        items: BoxStream<'static, Result<Item>>,
        work: impl Fn(&Run, Item) -> Result<T> + Send + Sync + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let at_once = match &self.runtime.device {
            Device::Gpu(gpu) if self.demand.unspread_bytes(gpu) < usize::MAX => gpu.team_size(),
            _ => 1,
        };
        let work = Arc::new(work);
        let started = items.map_ok(move |item| {
            let (run, work) = (self.clone(), work.clone());
            async move { run.blocking(move |run| work(run, item)).await }
        });
        Box::pin(started.try_buffered(at_once))
    }

    /// Does blocking work on what is made of all of the input.
    fn summarize<All: Send + 'static>(
        self: Arc<Self>,
        all: impl Future<Output = Result<All>> + Send + 'static,
        work: impl FnOnce(&Run, All) -> Result<Vec<Batch>> + Send + 'static,
    ) -> Batches {
        let results = futures::stream::once(async move {
            let all = all.await?;
            let batches = self.blocking(|run| work(run, all)).await?;
            Ok::<_, DataFusionError>(futures::stream::iter(batches.into_iter().map(Ok)))
        });
        Box::pin(results.try_flatten())
    }
}

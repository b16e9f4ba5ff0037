//! The operators that read Parquet files and cached tables, and the one that caches.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::catalog::TableProvider;
use futures::{StreamExt, TryStreamExt, stream};
use warpframe_kernels::Device;
use warpframe_kernels::parquet::Scan;

use super::{Batches, Collected, Demand, Flow, Input, Operator, Run};
use crate::cached_table::{CachedTable, Snapshot, TableSlot};
use crate::external;

/// How much a scan decodes at a time for a consumer that streams.
const CPU_STEP_BYTES: usize = 128 << 20;
const GPU_STEP_BYTES: usize = 1 << 30;

/// A guess, for types without a fixed width.
const VARIABLE_WIDTH_BYTES: usize = 16;

pub(crate) fn row_bytes(schema: &Schema) -> usize {
    let widths = schema.fields().iter().map(|field| field.data_type().primitive_width());
    widths.map(|width| width.unwrap_or(VARIABLE_WIDTH_BYTES)).sum::<usize>().max(1)
}

#[derive(Debug)]
pub(crate) struct ParquetScan {
    pub scan: Scan,
    pub files: usize,
    /// Row groups that the statistics ruled out.
    pub pruned: usize,
}

impl Operator for ParquetScan {
    fn name(&self) -> &'static str {
        "ParquetScanExec"
    }

    fn details(&self) -> String {
        format!(
            "files={}, row_groups={}, row_groups_pruned={}, columns={}",
            self.files,
            self.scan.row_groups.len(),
            self.pruned,
            self.scan.schema.fields().len()
        )
    }

    fn flow(&self) -> Flow {
        Flow::Source(self.scan.rows())
    }

    fn start(self: Arc<Self>, _: Input, run: Arc<Run>) -> Batches {
        let step_bytes = match (&run.runtime.device, run.demand) {
            (Device::Gpu(_), Demand::AllAtOnce) => usize::MAX,
            (Device::Gpu(gpu), Demand::OneAtATime) => GPU_STEP_BYTES.min(gpu.memory_limit() / 8),
            (Device::Cpu, _) => CPU_STEP_BYTES,
        };
        let steps = self.scan.steps(run.runtime.device.clone(), step_bytes / row_bytes(&self.scan.schema));
        let steps = stream::try_unfold(steps, move |mut steps| {
            let run = run.clone();
            async move {
                if steps.len() == 0 {
                    return Ok(None);
                }
                run.blocking(|_| Ok(steps.next().transpose().map_err(external)?.map(|step| (step, steps)))).await
            }
        });
        steps.map_ok(|batches| stream::iter(batches.into_iter().map(Ok))).try_flatten().boxed()
    }
}

#[derive(Debug)]
pub(crate) struct CachedScan {
    pub snapshot: Arc<Snapshot>,
    pub columns: Vec<usize>,
}

impl Operator for CachedScan {
    fn name(&self) -> &'static str {
        "CachedScanExec"
    }

    fn details(&self) -> String {
        format!("columns={}", self.columns.len())
    }

    fn flow(&self) -> Flow {
        Flow::Source(self.snapshot.batches.iter().map(|batch| batch.rows).sum())
    }

    fn start(self: Arc<Self>, _: Input, _: Arc<Run>) -> Batches {
        let batches: Vec<_> = self.snapshot.batches.iter().map(|batch| Ok(batch.project(&self.columns))).collect();
        stream::iter(batches).boxed()
    }
}

/// Where a snapshot goes. See [`CachedTable`].
#[derive(Clone, Debug)]
pub(crate) struct CacheInto {
    pub slot: TableSlot,
    pub original: Option<Arc<dyn TableProvider>>,
    pub fitted: Vec<bool>,
}

#[derive(Debug)]
pub(crate) struct Cache {
    pub reads: Vec<usize>,
    pub into: CacheInto,
}

impl Operator for Cache {
    fn name(&self) -> &'static str {
        "CacheExec"
    }

    fn details(&self) -> String {
        format!("table={}", self.into.slot.name)
    }

    fn flow(&self) -> Flow {
        Flow::Summary
    }

    /// Whoever caches a table means to use it many times.
    fn effort(&self) -> f64 {
        f64::INFINITY
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches {
        let schema = input.plan().and_then(|plan| Ok(plan.schema().project(&self.reads)?));
        run.summarize(input, move |run, Collected { batches, host_memory }| {
            let snapshot = Snapshot {
                batches: batches.iter().map(|batch| batch.project(&self.reads)).collect(),
                device: run.runtime.device.clone(),
                _host_memory: host_memory,
            };
            self.into.slot.set(Some(Arc::new(CachedTable {
                schema: Arc::new(schema?),
                snapshot: Arc::new(snapshot),
                fitted: self.into.fitted.clone(),
                original: self.into.original.clone(),
            })))?;
            Ok(Vec::new())
        })
    }
}

//! The operators that make a cached table and read it.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use futures::{StreamExt, stream};

use super::{Batches, Flow, Input, Operator, Run};
use crate::cached_table::{CachedTable, Snapshot};
use crate::catalog::TableSlot;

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
        run.clone().summarize(input.cached(run), move |run, (shards, host_memory)| {
            let snapshot = Snapshot {
                batches: shards.iter().map(|shard| shard.batch().project(&self.reads)).collect(),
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

//! CACHE TABLE: a snapshot that stays on the device that it was made on.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, plan_err};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use warpframe_kernels::Device;
use warpframe_kernels::column::Batch;

use warpframe_kernels::gpu::Gpu;

use crate::external;
use crate::failure::within;
use crate::operators::{CachedScan, Exec};

#[derive(Debug)]
pub(crate) struct Snapshot {
    pub batches: Vec<Batch>,
    pub device: Device,
    pub _host_memory: MemoryReservation,
}

#[derive(Debug)]
pub(crate) struct CachedTable {
    pub schema: SchemaRef,
    pub snapshot: Arc<Snapshot>,
    /// For each column, whether it came from a transformer that was fitted and then forgotten.
    pub fitted: Vec<bool>,
    /// The table that this one stands in for, until UNCACHE.
    pub original: Option<Arc<dyn TableProvider>>,
}

impl CachedTable {
    pub fn of(table: &Arc<dyn TableProvider>) -> Option<&CachedTable> {
        table.downcast_ref()
    }
}

#[async_trait]
impl TableProvider for CachedTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn insert_into(
        &self,
        _: &dyn Session,
        _: Arc<dyn ExecutionPlan>,
        _: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan_err!("a cached table is a snapshot; UNCACHE it before changing it")
    }

    async fn scan(
        &self,
        _state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if self.snapshot.device.is_gpu() {
            let lost = |error| within("the cached table is gone, so CACHE it again", external(error));
            Gpu::check_not_lost().map_err(lost)?;
        }
        let columns = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let schema = Arc::new(self.schema.project(&columns)?);
        let snapshot = self.snapshot.clone();
        let device = snapshot.device.clone();
        Ok(Arc::new(Exec::new(Arc::new(CachedScan { snapshot, columns }), None, schema).on(device)))
    }
}

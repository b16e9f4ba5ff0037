//! The source of generated rows, which makes them on the device that will use them.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use futures::{StreamExt, stream};
use warpframe_kernels::Device;
use warpframe_kernels::column::{Batch, MOST_BATCH_ROWS};
use warpframe_models::generators::Generated;

use super::scan::{row_bytes, turns};
use super::{Batches, Exec, Flow, Input, Operator, Run};
use crate::external;

#[derive(Debug)]
pub(crate) struct Generate(pub Generated);

#[async_trait]
impl TableProvider for Generate {
    fn schema(&self) -> SchemaRef {
        Arc::new(self.0.schema.clone())
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (Generated { rows, schema, program }, all) = (&self.0, Vec::from_iter(0..self.0.schema.fields().len()));
        let columns = projection.unwrap_or(&all);
        let program = program.graph.program(&Vec::from_iter(columns.iter().map(|&at| program.outputs[at])));
        let part =
            Generate(Generated { rows: limit.unwrap_or(*rows).min(*rows), schema: schema.project(columns)?, program });
        let schema = part.schema();
        Ok(Arc::new(Exec::new(Arc::new(part), None, schema)))
    }
}

impl Operator for Generate {
    fn name(&self) -> &'static str {
        "GenerateExec"
    }

    fn details(&self) -> String {
        format!("rows={}, columns={}", self.0.rows, self.0.schema.fields().len())
    }

    fn flow(&self) -> Flow {
        Flow::Source(self.0.rows)
    }

    fn start(self: Arc<Self>, _: Input, run: Arc<Run>) -> Batches {
        // Each row's number takes room as well.
        let ((devices, size), rows) = (turns(&run, self.0.rows, row_bytes(&self.0.schema) + 4), self.0.rows);
        let size = size.min(MOST_BATCH_ROWS / 2);
        let starts = stream::iter((0..rows).step_by(size).zip(devices.into_iter().cycle()).map(Ok)).boxed();
        let numbers = run.clone().map(starts, move |run, (first, device)| {
            match Batch::counting(&device, first..rows.min(first + size)) {
                Err(error) if error.is_device_full() && run.demand.may_step_down() => {
                    Batch::counting(&Device::Cpu, first..rows.min(first + size))
                }
                numbers => numbers,
            }
            .map_err(external)
        });
        run.row_wise(numbers, move |runtime, numbers| self.0.program.run(runtime, &numbers))
    }
}

//! The operator that reads surveyed CSV files.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::{Result, ScalarValue};

use warpframe_kernels::column::Batch;
use warpframe_kernels::csv::Table;

use super::input::in_chunks;
use super::{Batches, Flow, Input, Operator, Run};
use crate::external;

#[derive(Clone, Copy)]
pub(crate) enum CsvColumn {
    Own(usize),
    Partition(usize),
}

pub(crate) struct CsvScan {
    pub table: Arc<Table>,
    /// Which of the table's files to read, each with its partition's values.
    pub files: Vec<(usize, Vec<ScalarValue>)>,
    pub columns: Vec<CsvColumn>,
}

impl fmt::Debug for CsvScan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "files={}, columns={}", self.files.len(), self.columns.len())
    }
}

impl CsvScan {
    pub fn own_columns(&self) -> impl Iterator<Item = usize> {
        self.columns.iter().filter_map(|column| if let CsvColumn::Own(at) = column { Some(*at) } else { None })
    }

    fn completed(&self, own: &Batch, partition: &[ScalarValue], schema: &Schema) -> Result<Batch> {
        let mut arrays = own.arrays().map_err(external)?;
        for (position, (column, field)) in self.columns.iter().zip(schema.fields()).enumerate() {
            match column {
                CsvColumn::Own(_) if arrays[position].data_type() == field.data_type() => {}
                CsvColumn::Own(_) => arrays[position] = cast(&arrays[position], field.data_type())?,
                CsvColumn::Partition(key) => arrays.insert(position, partition[*key].to_array_of_size(own.rows)?),
            }
        }
        Ok(Batch::of_arrays(own.rows, arrays))
    }
}

impl Operator for CsvScan {
    fn name(&self) -> &'static str {
        "CsvScanExec"
    }

    fn details(&self) -> String {
        format!("{self:?}")
    }

    fn flow(&self) -> Flow {
        Flow::Source(self.files.iter().map(|(file, _)| self.table.rows(*file)).sum())
    }

    fn gpu_obstacle(&self) -> Option<String> {
        Some("it reads its source on the host".into())
    }

    fn start(self: Arc<Self>, _: Input, run: Arc<Run>) -> Batches {
        let schema = run.schema.clone();
        let steps = self.files.clone().into_iter().flat_map(move |(file, partition)| {
            let (scan, schema) = (self.clone(), schema.clone());
            self.table.clone().steps(file, self.own_columns().collect()).map(move |step| {
                step.map_err(external)?.iter().map(|own| scan.completed(own, &partition, &schema)).collect()
            })
        });
        // Cuts by rows, not by bytes, so that how a file was saved changes no bit of a model.
        in_chunks(run.clone().step_through(steps), &run.schema.clone(), run)
    }
}

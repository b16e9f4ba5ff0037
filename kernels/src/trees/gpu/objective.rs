//! Runs a given objective on the GPU.

use arrow::datatypes::DataType::Float32;

use crate::Result;
use crate::column::{Batch, Column, DeviceColumn};
use crate::gpu::Gpu;
use crate::program::{Functions, Program, Repeated};

pub(super) struct DeviceObjective {
    /// The program reads these, so each is a column of its own.
    pub margins: Vec<DeviceColumn>,
    pub slopes: Repeated,
    pub is_stale: bool,
}

impl DeviceObjective {
    pub fn new(gpu: &Gpu, functions: &dyn Functions, program: &Program, margins: usize, known: Batch) -> Result<Self> {
        let margins =
            (0..margins).map(|_| DeviceColumn::zeros(gpu, &Float32, known.rows, false)).collect::<Result<Vec<_>>>()?;
        let columns = margins.iter().cloned().map(Column::Device).chain(known.columns).collect();
        let slopes = Repeated::new(gpu, functions, program, &Batch { rows: known.rows, columns })?;
        Ok(DeviceObjective { margins, slopes, is_stale: true })
    }

    pub fn refresh(&mut self, gpu: &Gpu) -> Result<()> {
        if std::mem::take(&mut self.is_stale) { self.slopes.run(gpu) } else { Ok(()) }
    }
}

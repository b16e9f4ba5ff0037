//! Runs a given objective on the host.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float32Array};

use crate::Result;
use crate::column::{Batch, Column};
use crate::program::{Program, Runtime};

pub(super) struct HostObjective {
    program: Program,
    runtime: Runtime,
    known: Batch,
    /// Its outputs, for the margins as they were last measured.
    pub slopes: Vec<ArrayRef>,
    pub is_stale: bool,
}

impl HostObjective {
    pub fn new(program: &Program, runtime: &Runtime, known: Batch) -> HostObjective {
        HostObjective { program: program.clone(), runtime: runtime.clone(), known, slopes: Vec::new(), is_stale: true }
    }

    pub fn refresh(&mut self, margins: &[Vec<f32>]) -> Result<()> {
        if std::mem::take(&mut self.is_stale) {
            self.slopes.clear();
            let margins = margins.iter().map(|margins| Column::Host(Arc::new(Float32Array::from(margins.clone()))));
            let inputs = Batch { rows: self.known.rows, columns: margins.chain(self.known.columns.clone()).collect() };
            self.slopes = self.program.run(&self.runtime, &inputs)?.arrays()?;
        }
        Ok(())
    }
}

//! Grouping, joining, sorting and windows on the GPU. Each takes its whole input as one batch. Their
//! twins on the CPU are DataFusion's operators.
//!
//! Keys are described to the kernels at run time, so one compilation serves every query.

mod accumulate;
mod aggregate;
mod frames;
mod groups;
mod join;
mod judged;
mod keys;
mod learning;
mod pairs;
mod quantiles;
mod radix;
mod ranks;
mod sheet;
mod sort;
mod spreads;
mod window;

pub use aggregate::{Aggregation, Function, Measure};
pub use join::{Join, Keep};
pub use judged::Judge;
pub use keys::SortKey;
pub(crate) use learning::{ascending, sums_by_number, values_by_rank};
pub(crate) use ranks::{areas_of_all, steps};
pub use sort::Sort;
pub use window::{Bound, Frame, Window, WindowFunction};

use crate::Result;
use crate::column::{Batch, DeviceColumn};
use crate::gpu::Gpu;
use crate::program::{Functions, Program};

/// Where the work runs.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub gpu: &'a Gpu,
    pub functions: &'a dyn Functions,
}

impl Site<'_> {
    /// The outputs must have device types.
    fn run(&self, program: &Program, batch: &Batch) -> Result<Vec<DeviceColumn>> {
        let columns = program.on_gpu(self.gpu, self.functions, batch)?.columns;
        columns.iter().map(|column| column.device().cloned()).collect()
    }
}

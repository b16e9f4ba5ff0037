//! Everything in Warpframe that touches rows: devices, columns, row programs, the Parquet and CSV
//! readers, and the data passes, each with a CUDA kernel and a CPU twin.

mod array;
pub mod cluster;
pub mod column;
pub mod csv;
pub mod dataset;
mod error;
pub mod gpu;
pub mod ipc;
pub mod manifold;
pub mod memory;
pub mod neighbours;
pub mod parquet;
pub mod passes;
mod products;
pub mod program;
pub mod ranking;
pub mod relational;
pub mod sets;
mod simd;
pub mod sparse;
pub mod text;
pub mod trees;
pub mod watch;

pub use error::{Error, Result};

use gpu::Gpu;

/// Where a batch lives and where work on it runs.
#[derive(Clone, Debug)]
pub enum Device {
    Cpu,
    Gpu(Gpu),
}

impl Device {
    pub fn name(&self) -> &'static str {
        match self {
            Device::Cpu => "cpu",
            Device::Gpu(_) => "gpu",
        }
    }

    /// Of the GPUs that work with this one, that which has the batch.
    pub fn holding(&self, batch: &column::Batch) -> Device {
        match self {
            Device::Gpu(gpu) => {
                Device::Gpu(batch.ordinal().and_then(|ordinal| gpu.teammate(ordinal)).unwrap_or_else(|| gpu.clone()))
            }
            Device::Cpu => Device::Cpu,
        }
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self, Device::Gpu(_))
    }
}

//! A session's view of the GPU, which is opened only when it is worth the wait.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once, OnceLock};

use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray, UInt64Array};
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryPool;
use warpframe_kernels::gpu::Gpu;

use crate::{Settings, blocking};

#[derive(Debug, Default)]
pub(crate) struct Devices {
    /// Its budget covers everything that the session holds on the device.
    gpu: OnceLock<Gpu>,
    /// Work that went to the CPU only because the GPU was not open.
    forgone: AtomicU64,
}

impl Devices {
    pub fn gpu(&self, settings: &Settings) -> warpframe_kernels::Result<Gpu> {
        let gpu = match self.gpu.get() {
            Some(gpu) => gpu,
            None => {
                let opened = blocking(Gpu::open)?;
                self.gpu.get_or_init(|| opened)
            }
        };
        Ok(gpu.clone().with_limit(settings.device_memory_limit.unwrap_or(gpu.memory_limit())))
    }

    pub fn open_in_background() {
        static STARTED: Once = Once::new();
        STARTED.call_once(|| drop(std::thread::spawn(Gpu::open)));
    }

    /// Notes that the CPU took `work` which an open GPU would have, and returns the total so far.
    pub fn forgo(&self, work: f64) -> f64 {
        self.forgone.fetch_add(work as u64, Relaxed) as f64 + work
    }

    pub fn release_idle_memory(&self) {
        if let Some(gpu) = self.gpu.get() {
            // A failure means that the device is lost, which its next use reports.
            let _ = blocking(|| gpu.release_idle_memory());
        }
    }

    /// SHOW DEVICES.
    pub fn table(&self, settings: &Settings, host: &dyn MemoryPool) -> Result<RecordBatch> {
        let cpu = format!("{} threads", rayon::current_num_threads());
        let mut rows = vec![("cpu", cpu, [None, settings.memory_limit, Some(host.reserved()), None])];
        if let Ok(gpu) = self.gpu(settings) {
            let total = gpu.properties().total_memory;
            let memory = [total, gpu.memory_limit(), gpu.memory_used(), gpu.memory_peak()];
            rows.push(("gpu", gpu.properties().name.clone(), memory.map(Some)));
        }
        let bytes = |which: usize| -> ArrayRef {
            Arc::new(UInt64Array::from_iter(rows.iter().map(|row| row.2[which].map(|bytes| bytes as u64))))
        };
        Ok(RecordBatch::try_from_iter([
            ("device", Arc::new(StringArray::from_iter_values(rows.iter().map(|row| row.0))) as ArrayRef),
            ("name", Arc::new(StringArray::from_iter_values(rows.iter().map(|row| &row.1)))),
            ("memory_total", bytes(0)),
            ("memory_limit", bytes(1)),
            ("memory_used", bytes(2)),
            ("memory_peak", bytes(3)),
        ])?)
    }
}

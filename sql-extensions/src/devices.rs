//! A session's view of the GPUs, which are opened only when that is worth the wait.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once};

use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray, UInt64Array};
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryPool;
use warpframe_kernels::gpu::{Gpu, Gpus};

use crate::device_queue::DeviceQueue;
use crate::{DeviceChoice, Settings, blocking, external};

/// Work is the bytes of a job's source times the effort of its operators. For each CPU thread, this
/// is the work below which the CPU is done before an open GPU would be.
const OPEN_GPU_WORK: f64 = 2e6;
/// The same, where the GPU must first be opened.
const CLOSED_GPU_WORK: f64 = 2e9;
/// What pages take on their way into columns.
const STAGING_BYTES: f64 = 1e8;

pub(crate) enum Choice {
    Gpu(Gpu),
    /// With the reason.
    Cpu(String),
}

#[derive(Debug, Default)]
pub(crate) struct Devices {
    pub queue: DeviceQueue,
    /// Their budgets cover everything that the session holds on them.
    gpus: Gpus,
    /// Work that went to the CPU only because the GPU was not open.
    forgone: AtomicU64,
}

impl Devices {
    pub fn gpu(&self, settings: &Settings) -> warpframe_kernels::Result<Gpu> {
        Gpu::check_not_lost()?;
        let open = || self.gpus.open(settings.devices.clone(), settings.device_memory_limit);
        if Gpu::is_open() { open() } else { blocking(open) }
    }

    pub fn open_in_background(settings: &Settings) {
        static STARTED: Once = Once::new();
        let team = settings.devices.clone();
        STARTED.call_once(|| drop(std::thread::spawn(|| Gpus::default().open(team, None))));
    }

    /// What the settings decide, or the place of the rows, if they do.
    pub fn settled(&self, settings: &Settings, is_on_gpu: bool) -> Option<Result<Choice>> {
        match (settings.effective_device(), Gpu::check_not_lost()) {
            (DeviceChoice::Cpu, _) => Some(Ok(Choice::Cpu("warpframe.device is 'cpu'".into()))),
            (_, Err(lost)) if !is_on_gpu && !settings.require_gpu => Some(Ok(Choice::Cpu(lost.to_string()))),
            (DeviceChoice::Auto, _) if !is_on_gpu => None,
            _ => Some(self.gpu(settings).map(Choice::Gpu).map_err(external)),
        }
    }

    /// `work` is for all threads, and `held` is the device memory that it takes, on one GPU unless it `spreads`.
    pub fn by_size(&self, settings: &Settings, work: f64, (held, spreads): (f64, bool), will_run: bool) -> Choice {
        let work = work / rayon::current_num_threads() as f64;
        if work < OPEN_GPU_WORK {
            return Choice::Cpu("the job is too small for the GPU".into());
        }
        if !Gpu::is_open() && work < CLOSED_GPU_WORK {
            // Many such jobs together are worth it, though no one of them is worth the wait.
            if will_run && self.forgone.fetch_add(work as u64, Relaxed) as f64 + work >= CLOSED_GPU_WORK {
                Devices::open_in_background(settings);
            }
            return Choice::Cpu("the job is too small to be worth opening a GPU".into());
        }
        // What holds its input waits for others to finish; what streams had better not.
        let taken = |gpu: &Gpu| if held > 0.0 { self.queue.resident(gpu) } else { gpu.memory_used() };
        match self.gpu(settings) {
            Ok(gpu)
                if held / (if spreads { gpu.team_size() as f64 } else { 1.0 }) + taken(&gpu) as f64 + STAGING_BYTES
                    > gpu.memory_limit() as f64 =>
            {
                Choice::Cpu("the job may not fit in the device's memory".into())
            }
            Ok(gpu) => Choice::Gpu(gpu),
            Err(why) => Choice::Cpu(why.to_string()),
        }
    }

    pub fn release_idle_memory(&self) {
        if self.gpus.have_been_used() {
            // A failure means that the device is lost, which its next use reports.
            let _ = blocking(Gpu::release_idle_memory);
        }
    }

    /// SHOW DEVICES.
    pub fn table(&self, settings: &Settings, host: &dyn MemoryPool) -> Result<RecordBatch> {
        let cpu = format!("{} threads", rayon::current_num_threads());
        let mut rows = vec![("cpu".to_owned(), cpu, [None, settings.memory_limit, Some(host.reserved()), None])];
        for gpu in self.gpu(settings).map_or(Vec::new(), |first| blocking(|| first.team())) {
            let device = if gpu.ordinal() == 0 { "gpu".into() } else { format!("gpu:{}", gpu.ordinal()) };
            let total = gpu.properties().total_memory;
            let memory = [total, gpu.memory_limit(), gpu.memory_used(), gpu.memory_peak()];
            rows.push((device, gpu.properties().name.clone(), memory.map(Some)));
        }
        let bytes = |which: usize| -> ArrayRef {
            Arc::new(UInt64Array::from_iter(rows.iter().map(|row| row.2[which].map(|bytes| bytes as u64))))
        };
        Ok(RecordBatch::try_from_iter([
            ("device", Arc::new(StringArray::from_iter_values(rows.iter().map(|row| &row.0))) as ArrayRef),
            ("name", Arc::new(StringArray::from_iter_values(rows.iter().map(|row| &row.1)))),
            ("memory_total", bytes(0)),
            ("memory_limit", bytes(1)),
            ("memory_used", bytes(2)),
            ("memory_peak", bytes(3)),
        ])?)
    }
}

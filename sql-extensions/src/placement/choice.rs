//! Chooses a stretch's device. Work is the bytes of its source times the effort of its operators.

use datafusion::common::Result;
use datafusion::physical_plan::{StatisticsArgs, StatisticsContext};
use warpframe_kernels::gpu::Gpu;

use super::parquet::{distinct_files, scan_config};
use super::stretch::{Leaf, Stretch};
use super::{Placer, Plan};
use crate::devices::Devices;
use crate::operators::{Exec, Flow, Operator, row_bytes};
use crate::{DeviceChoice, external};

/// For each CPU thread, the work below which the CPU is done before an open GPU would be.
const OPEN_GPU_WORK: f64 = 2e6;
/// The same, where the GPU must first be opened.
const CLOSED_GPU_WORK: f64 = 2e9;
/// Learning needs this much device memory for each byte of its source, at most.
const MEMORY_FACTOR: f64 = 3.0;

/// What pages take on their way into columns.
const STAGING_BYTES: f64 = 1e8;

pub(super) enum Choice {
    Gpu(Gpu),
    /// With the reason.
    Cpu(String),
}

impl Placer<'_> {
    pub(super) fn wants_gpu_everywhere(&self) -> bool {
        self.settings.effective_device() == DeviceChoice::Gpu
    }

    pub(super) fn choose(&self, stretch: &Stretch) -> Result<Choice> {
        let cpu = |reason: &str| Ok(Choice::Cpu(reason.to_owned()));
        let resident = matches!(&stretch.leaf, Leaf::Ours(exec) if exec.device.is_gpu());
        match self.settings.effective_device() {
            DeviceChoice::Cpu => return cpu("warpframe.device is 'cpu'"),
            DeviceChoice::Auto if !resident => {}
            _ => return self.devices.gpu(&self.settings).map(Choice::Gpu).map_err(external),
        }
        let effort = stretch.effort();
        if effort == 0.0 {
            return cpu("it would gain less than the transfers cost");
        }
        let bytes = source_bytes(stretch);
        let work = bytes.max(1.0) * effort / rayon::current_num_threads() as f64;
        if work < OPEN_GPU_WORK {
            return cpu("the job is too small for the GPU");
        }
        if !Gpu::is_open() && work < CLOSED_GPU_WORK {
            // Many such jobs together are worth it, though no one of them is worth the wait.
            if self.explaining.is_none() && self.devices.forgo(work) >= CLOSED_GPU_WORK {
                Devices::open_in_background();
            }
            return cpu("the job is too small to be worth opening a GPU");
        }
        let gpu = match self.devices.gpu(&self.settings) {
            Ok(gpu) => gpu,
            Err(why) => return cpu(&why.to_string()),
        };
        let holds_all = stretch.links.iter().filter_map(|link| link.downcast_ref::<Exec>());
        let held = match holds_all.filter(|exec| exec.operator.flow() != Flow::Streaming).count() {
            0 => 0.0,
            _ if effort.is_infinite() => bytes,
            _ => bytes * MEMORY_FACTOR,
        };
        if held + gpu.memory_used() as f64 + STAGING_BYTES > gpu.memory_limit() as f64 {
            return cpu("the job may not fit in the device's memory");
        }
        Ok(Choice::Gpu(gpu))
    }
}

fn source_bytes(stretch: &Stretch) -> f64 {
    let (flow, schema) = match &stretch.leaf {
        Leaf::Ours(exec) => (exec.operator.flow(), stretch.bottom.schema()),
        Leaf::Parquet(takeover) => (takeover.scan.flow(), takeover.scan.scan.schema.clone()),
        Leaf::Foreign => return estimated_bytes(&stretch.bottom),
    };
    let Flow::Source(rows) = flow else { return 0.0 };
    rows as f64 * row_bytes(&schema) as f64
}

/// From DataFusion's estimate of the rows, or else from the size of the files below.
fn estimated_bytes(plan: &Plan) -> f64 {
    let statistics = StatisticsContext::new().compute(&**plan, &StatisticsArgs::new());
    match (statistics.ok().and_then(|known| known.num_rows.get_value().copied()), scan_config(plan)) {
        (Some(rows), _) => rows as f64 * row_bytes(&plan.schema()) as f64,
        (None, Some(config)) => distinct_files(config).iter().map(|file| file.object_meta.size as f64).sum(),
        (None, None) => plan.children().into_iter().map(estimated_bytes).sum(),
    }
}

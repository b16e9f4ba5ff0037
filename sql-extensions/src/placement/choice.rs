//! Chooses a stretch's device. Work is the bytes of its source times the effort of its operators.

use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::physical_plan::{StatisticsArgs, StatisticsContext};
use warpframe_kernels::Device;
use warpframe_kernels::gpu::Gpu;

use super::parquet::{distinct_files, is_local_parquet, scan_config};
use super::stretch::{Leaf, Stretch};
use super::{Placer, Plan};
use crate::DeviceChoice;
use crate::devices::Choice;
use crate::operators::{Exec, Flow, Generate, Operator, row_bytes};

/// Learning needs this much device memory for each byte of its source, at most.
const MEMORY_FACTOR: f64 = 3.0;

/// Of joining, grouping or sorting, against one pass of learning.
const RELATIONAL_EFFORT: f64 = 0.25;
/// Less than this is downloaded in less time than a few kernels take.
const LEAST_RESIDENT_BYTES: f64 = 4e6;

impl Placer<'_> {
    pub(super) fn wants_gpu_everywhere(&self) -> bool {
        self.feeds_gpu || self.settings.effective_device() == DeviceChoice::Gpu
    }

    fn settled(&self, is_resident: bool) -> Option<Result<Choice>> {
        self.devices.settled(&self.settings, is_resident || self.feeds_gpu)
    }

    fn by_size(&self, work: f64, held: (f64, bool)) -> Result<Choice> {
        Ok(self.devices.by_size(&self.settings, work, held, self.explaining.is_none()))
    }

    pub(super) fn choose(&self, stretch: &Stretch) -> Result<Choice> {
        if let Some(choice) = self.settled(matches!(&stretch.leaf, Leaf::Ours(exec) if exec.device.is_gpu())) {
            return choice;
        }
        let effort = stretch.effort();
        if effort == 0.0 {
            return cpu("it would gain less than the transfers cost");
        }
        let (bytes, execs) =
            (source_bytes(stretch), stretch.links.iter().filter_map(|link| link.downcast_ref::<Exec>()));
        let held = match execs.filter(|exec| exec.operator.flow() != Flow::Streaming).count() {
            0 => 0.0,
            _ if effort.is_infinite() => bytes,
            _ => bytes * MEMORY_FACTOR,
        };
        self.by_size(bytes.max(1.0) * effort, (held, true))
    }

    /// For a relational operator and all those below it.
    pub(super) fn choose_for_relational(&self, plan: &Plan) -> Result<Choice> {
        let mut bytes = [0.0; 3];
        plan.apply(|node| {
            if node.children().is_empty() {
                let is_resident = node.downcast_ref::<Exec>().is_some_and(|exec| exec.device.is_gpu());
                bytes[if is_resident {
                    0
                } else if is_local_parquet(node)
                    || node.downcast_ref::<Exec>().is_some_and(|exec| exec.operator_as::<Generate>().is_some())
                {
                    1
                } else {
                    2
                }] += estimated_bytes(node);
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        let [resident, in_parquet, on_host] = bytes;
        self.settled(resident >= LEAST_RESIDENT_BYTES.max(in_parquet + on_host)).unwrap_or_else(|| {
            let is_bounded = !plan.properties().boundedness.is_unbounded();
            match is_bounded && on_host <= in_parquet + resident {
                true => self.by_size(
                    (in_parquet + resident) * RELATIONAL_EFFORT,
                    ((in_parquet + on_host) * MEMORY_FACTOR, false),
                ),
                false => cpu("its input is on the host"),
            }
        })
    }
}

/// The GPU that a placed plan uses, if any, and about how much of its memory.
pub(crate) fn device_claim(plan: &Plan) -> Option<(Gpu, usize)> {
    fn held_bytes(plan: &Plan, is_held: bool, device: &mut Option<Gpu>) -> f64 {
        let on_gpu = plan.downcast_ref::<Exec>().filter(|exec| exec.device.is_gpu());
        if let Some(Exec { device: Device::Gpu(gpu), .. }) = on_gpu {
            device.get_or_insert(gpu.clone());
        }
        let holds = |exec: &Exec| !matches!(exec.operator.flow(), Flow::Streaming | Flow::Source(_));
        let is_held = is_held || on_gpu.is_some_and(holds);
        match &plan.children()[..] {
            [] if is_held => estimated_bytes(plan).max(1.0),
            children => children.iter().map(|child| held_bytes(child, is_held, device)).sum(),
        }
    }
    let mut device = None;
    let bytes = held_bytes(plan, false, &mut device) * MEMORY_FACTOR;
    device.map(|gpu| (gpu.clone(), gpu.memory_limit().min(bytes as usize)))
}

fn cpu(reason: &str) -> Result<Choice> {
    Ok(Choice::Cpu(reason.to_owned()))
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

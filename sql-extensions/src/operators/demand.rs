//! How a consumer will use an operator's batches, which decides their size and their GPUs.

use warpframe_kernels::Device;
use warpframe_kernels::gpu::Gpu;

/// How much a source gives at a time to a consumer that streams.
const CPU_STEP_BYTES: usize = 128 << 20;
const GPU_STEP_BYTES: usize = 4 << 30;
/// Less than this is not worth opening and coordinating more GPUs.
const LEAST_SPREAD_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Demand {
    OneAtATime,
    /// The same, on the way to a consumer that wants them on one GPU.
    OneAtATimeHere,
    /// As one batch on one GPU, or not at all.
    AllAtOnce,
    /// As shards, which may be anywhere.
    ToLearn,
    /// As one batch if it fits, since that suits every later use.
    ToCache,
}

impl Demand {
    /// For rows of which only some will reach the consumer.
    pub fn streamed(self) -> Demand {
        if matches!(self, Demand::OneAtATime | Demand::ToLearn) { Demand::OneAtATime } else { Demand::OneAtATimeHere }
    }

    /// Whether the consumer takes host batches from a GPU that has no room.
    pub fn may_step_down(self) -> bool {
        self != Demand::AllAtOnce
    }

    /// Whether rows that wait for the consumer may do so on disk. The others would need as much memory in the end.
    pub fn may_spill(self) -> bool {
        self.streamed() == Demand::OneAtATime
    }

    /// The largest input that needs no cutting, for it leaves room to work.
    pub fn whole_bytes(self, gpu: &Gpu) -> usize {
        gpu.memory_limit() / 4 * if self == Demand::ToCache { 3 } else { 1 }
    }

    /// The largest input that stays on one GPU.
    pub fn unspread_bytes(self, gpu: &Gpu) -> usize {
        match self {
            Demand::OneAtATime | Demand::ToLearn if gpu.team_size() > 1 => {
                self.whole_bytes(gpu).min(LEAST_SPREAD_BYTES)
            }
            Demand::ToCache if gpu.team_size() > 1 => self.whole_bytes(gpu),
            _ => usize::MAX,
        }
    }

    /// For a source of this size: the devices that take turns at it, and the bytes of a turn. It blocks while they open.
    pub fn turns(self, device: &Device, bytes: usize) -> (Vec<Device>, usize) {
        let Device::Gpu(gpu) = device else { return (vec![Device::Cpu], CPU_STEP_BYTES) };
        let size = match self {
            Demand::OneAtATime | Demand::OneAtATimeHere => GPU_STEP_BYTES.min(gpu.memory_limit() / 8),
            Demand::ToLearn | Demand::ToCache if bytes > self.whole_bytes(gpu) => gpu.shard_bytes(),
            _ => usize::MAX,
        };
        if bytes <= self.unspread_bytes(gpu) {
            return (vec![device.clone()], size);
        }
        let team = Vec::from_iter(crate::blocking(|| gpu.team()).into_iter().map(Device::Gpu));
        let share = bytes.div_ceil(team.len());
        (team, size.min(share))
    }
}

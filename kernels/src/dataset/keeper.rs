//! Makes shards of an input's batches as they come, so that an input larger than memory is never all in it.

use super::Shard;
use super::shard::ROOM_TO_SETTLE;
use crate::column::Batch;
use crate::gpu::Gpu;
use crate::program::Runtime;
use crate::{Device, Result};

/// An input that a GPU cannot hold whole is cut into shards of this part of its memory.
const SHARDS_TO_A_DEVICE: usize = 32;
/// Smaller shards spend too much of their time on getting started, so they may be twice that part of what is beyond this.
const EFFICIENT_SHARD_BYTES: usize = 128 << 20;

impl Gpu {
    pub fn shard_bytes(&self) -> usize {
        let enlarged = 2 * self.capacity().saturating_sub(EFFICIENT_SHARD_BYTES) / SHARDS_TO_A_DEVICE;
        (self.capacity() / SHARDS_TO_A_DEVICE).max(enlarged.min(EFFICIENT_SHARD_BYTES)).max(1)
    }

    /// Whether a batch of this size may stay, once it is there.
    pub fn has_room_to_keep(&self, bytes: usize) -> bool {
        self.room() >= (ROOM_TO_SETTLE + 1) * bytes
    }
}

pub struct Keeper {
    runtime: Runtime,
    /// So many more bytes may stay on the device, whatever room they leave.
    allowance: usize,
    shards: Vec<Shard>,
}

impl Keeper {
    /// An input of up to `whole_bytes` stays as it comes.
    pub fn new(runtime: Runtime, whole_bytes: usize) -> Keeper {
        Keeper { runtime, allowance: whole_bytes, shards: Vec::new() }
    }

    /// Keeps the batch where it is, or returns it for [`Keeper::step_down`]. This never blocks.
    pub fn keep(&mut self, batch: Batch) -> Option<Batch> {
        let device = self.runtime.device.holding(&batch);
        let mut shard = Shard::new(batch, device);
        let bytes = shard.own_device_bytes();
        let is_allowed = bytes <= self.allowance;
        self.allowance = self.allowance.saturating_sub(bytes);
        let has_room = is_allowed || shard.gpu().is_none_or(|gpu| gpu.room() >= ROOM_TO_SETTLE * bytes);
        if shard.is_away || !has_room || !shard.claim_host_memory(&self.runtime) {
            return Some(shard.batch);
        }
        self.shards.push(shard);
        None
    }

    pub fn step_down(&mut self, batch: Batch) -> Result<()> {
        let (parts, homes) = match &self.runtime.device {
            Device::Cpu => (vec![batch], vec![Device::Cpu]),
            Device::Gpu(gpu) => {
                // A batch that is little over the size stays whole.
                let count = (batch.device_bytes() + batch.host_bytes()) / gpu.shard_bytes();
                let parts =
                    if count > 1 || batch.ordinal().is_some() { batch.in_host_parts(gpu, count)? } else { vec![batch] };
                (parts, gpu.team().into_iter().map(Device::Gpu).collect())
            }
        };
        for part in parts {
            let mut shard = Shard::new(part, homes[self.shards.len() % homes.len()].clone());
            shard.leave_device(&self.runtime)?;
            self.shards.push(shard);
        }
        Ok(())
    }

    pub fn so_far(&self) -> &[Shard] {
        &self.shards
    }

    pub fn finish(self) -> Vec<Shard> {
        self.shards
    }
}

//! The pinned ring. Pageable memory crosses the bus at an eighth of the speed of pinned memory,
//! and pinning is slow, so all bulk data passes through a few slots that are pinned once.
//!
//! The ring is made of lanes. A lane is a stream and two slots: a thread fills one while the
//! other is in flight.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex};
use rayon::prelude::*;

use super::driver::{Event, Handle, Stream, cuda};
use super::{Buffer, Gpu};
use crate::Result;

/// Room for two of the usual 1 MiB Parquet pages and their descriptions.
pub(crate) const SLOT_BYTES: usize = (2 << 20) + (256 << 10);
/// More threads than this cannot make the bus any faster.
const MOST_LANES: usize = 16;
/// What a lane may hold on the device: the slot it fills, one with a dictionary, and their notes.
const LANE_DEVICE_BYTES: usize = 3 * SLOT_BYTES;
/// Copies are cut this small so that even a modest one is shared among threads.
const PIECE_BYTES: usize = 1 << 20;

struct Slot {
    memory: Handle<*mut u8>,
    copied: Event,
}

struct Slots {
    stream: Stream,
    filling: Slot,
    in_flight: Slot,
}

impl Slots {
    fn pin(main: Stream) -> Result<Slots> {
        let stream = main.sibling()?;
        let slot = || -> Result<Slot> {
            let mut memory = null_mut();
            // SAFETY: a context is current, and the allocation holds `SLOT_BYTES`.
            unsafe {
                cuda!(cuMemHostAlloc(&mut memory, SLOT_BYTES, 0))?;
                memory.cast::<u8>().write_bytes(0, SLOT_BYTES);
            }
            Ok(Slot { memory: Handle(memory.cast()), copied: Event::new(stream)? })
        };
        Ok(Slots { stream, filling: slot()?, in_flight: slot()? })
    }
}

#[derive(Default)]
struct Lanes {
    idle: Vec<Slots>,
    pinned: usize,
}

#[derive(Default)]
pub(super) struct Ring {
    lanes: Mutex<Lanes>,
    returned: Condvar,
}

impl Ring {
    fn take(&self, main: Stream) -> Result<Slots> {
        let mut lanes = self.lanes.lock();
        loop {
            if let Some(slots) = lanes.idle.pop() {
                return Ok(slots);
            }
            if lanes.pinned < MOST_LANES {
                lanes.pinned += 1;
                drop(lanes);
                return Slots::pin(main).inspect_err(|_| {
                    self.lanes.lock().pinned -= 1;
                    self.returned.notify_one();
                });
            }
            self.returned.wait(&mut lanes);
        }
    }
}

/// One thread's share of the ring. Its holder must not wait on other rayon tasks, since they may
/// be waiting for a lane.
pub(crate) struct Lane {
    /// Allocates and launches on this lane's stream.
    pub gpu: Gpu,
    slots: Option<Slots>,
}

impl Lane {
    fn slots(&mut self) -> &mut Slots {
        self.slots.as_mut().expect("present until dropped")
    }

    /// The slot that is free to be filled.
    pub fn slot(&mut self) -> &mut [u8] {
        // SAFETY: the slot is initialized, no copy is using it, and `self` is borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.slots().filling.memory.0, SLOT_BYTES) }
    }

    /// Starts copying the first `bytes` of the slot, and moves on to the other slot.
    pub fn send(&mut self, bytes: usize, to: &Buffer, offset: usize) -> Result<()> {
        self.start_copy(0..bytes, to, offset).and_then(|()| self.turn())
    }

    /// The slot must not be written to again before [`Lane::turn`].
    fn start_copy(&mut self, part: Range<usize>, to: &Buffer, offset: usize) -> Result<()> {
        assert!(part.end <= SLOT_BYTES && offset + part.len() <= to.bytes());
        self.gpu.traffic.to_device.fetch_add(part.len(), Relaxed);
        let (stream, from) = (self.slots().stream.bind()?, self.slots().filling.memory.0.wrapping_add(part.start));
        // SAFETY: both ranges were checked, and the slot is not reused before its event.
        unsafe { cuda!(cuMemcpyHtoDAsync_v2(to.address() + offset as u64, from.cast(), part.len(), stream)) }
    }

    fn turn(&mut self) -> Result<()> {
        let slots = self.slots();
        slots.filling.copied.record(slots.stream)?;
        std::mem::swap(&mut slots.filling, &mut slots.in_flight);
        slots.filling.copied.wait()
    }

    /// Sends pieces that fit in one slot together, with one event for all.
    fn write_together(&mut self, pieces: &[(&[u8], &Buffer, usize)]) -> Result<()> {
        let parts = Vec::from_iter(
            pieces.iter().scan(0, |end, piece| Some(std::mem::replace(end, *end + piece.0.len())..*end)),
        );
        pieces.iter().zip(&parts).for_each(|(piece, part)| self.slot()[part.clone()].copy_from_slice(piece.0));
        pieces.iter().zip(parts).try_for_each(|(&(_, to, offset), part)| self.start_copy(part, to, offset))?;
        self.turn()
    }

    /// Copies bytes of any length through the slots.
    pub fn write(&mut self, bytes: &[u8], to: &Buffer, offset: usize) -> Result<()> {
        for (index, piece) in bytes.chunks(SLOT_BYTES).enumerate() {
            self.slot()[..piece.len()].copy_from_slice(piece);
            self.send(piece.len(), to, offset + index * SLOT_BYTES)?;
        }
        Ok(())
    }

    /// Fills pieces that fit in one slot together, with one wait for all.
    fn read(&mut self, pieces: &mut [(u64, &mut [MaybeUninit<u8>])]) -> Result<()> {
        let (slot, stream) = (self.slot().as_mut_ptr(), self.gpu.stream.bind()?);
        let mut used = 0;
        for (from, to) in pieces.iter() {
            assert!(used + to.len() <= SLOT_BYTES);
            // SAFETY: the slot has room, and the caller cut `from` out of a live buffer.
            unsafe {
                let landing = slot.add(used).cast();
                cuda!(cuMemcpyDtoHAsync_v2(landing, *from, to.len(), stream))?;
            }
            used += to.len();
        }
        self.gpu.traffic.to_host.fetch_add(used, Relaxed);
        self.gpu.wait()?;
        let mut landed = &self.slot()[..];
        for (_, to) in pieces {
            let (piece, rest) = landed.split_at(to.len());
            to.write_copy_of_slice(piece);
            landed = rest;
        }
        Ok(())
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // After an error too, the lane's work must end before its buffers are freed.
        let _ = self.gpu.wait();
        let ring = &self.gpu.context.ring;
        ring.lanes.lock().idle.extend(self.slots.take());
        ring.returned.notify_one();
    }
}

/// A turn of a slot costs as much as sending a few hundred kilobytes, so small pieces take one together.
fn grouped<T>(pieces: impl Iterator<Item = T>, bytes: impl Fn(&T) -> usize) -> Vec<Vec<T>> {
    let (mut groups, mut room) = (Vec::<Vec<T>>::new(), 0);
    for piece in pieces {
        if bytes(&piece) > room {
            groups.push(Vec::new());
            room = PIECE_BYTES;
        }
        room -= bytes(&piece);
        groups.last_mut().expect("no piece is empty").push(piece);
    }
    groups
}

impl Gpu {
    /// Shares `tasks` among lanes. Each call of `work` pulls tasks until none is left. Earlier
    /// work is complete before any lane starts, and the lanes' work is complete on return.
    pub(crate) fn on_lanes<T: Send>(
        &self,
        tasks: Vec<T>,
        work: impl Fn(&mut Lane, &mut dyn Iterator<Item = T>) -> Result<()> + Sync,
    ) -> Result<()> {
        self.wait()?;
        let affordable = self.memory_limit().saturating_sub(self.memory_used()) / LANE_DEVICE_BYTES;
        let lanes = (tasks.len().min(affordable.clamp(1, MOST_LANES))).min(rayon::current_num_threads());
        let left = AtomicUsize::new(tasks.len());
        let queue = Mutex::new(tasks.into_iter());
        let run_lane = |_| {
            if left.load(Relaxed) == 0 {
                return Ok(());
            }
            let slots = self.context.ring.take(self.stream)?;
            let mut lane = Lane { gpu: Gpu { stream: slots.stream, ..self.clone() }, slots: Some(slots) };
            let mut pull = std::iter::from_fn(|| {
                let mut queue = queue.lock();
                let task = queue.next();
                left.store(queue.len(), Relaxed);
                task
            });
            let outcome = work(&mut lane, &mut pull).and_then(|()| lane.gpu.wait());
            outcome.inspect_err(|_| *queue.lock() = Vec::new().into_iter())
        };
        (0..lanes).into_par_iter().try_for_each(run_lane)
    }

    /// Copies each slice to the start of its buffer.
    pub(crate) fn upload(&self, copies: &[(&[u8], &Buffer)]) -> Result<()> {
        let pieces = copies.iter().flat_map(|&(from, to)| {
            let numbered = from.chunks(PIECE_BYTES).enumerate();
            numbered.map(move |(index, piece)| (piece, to, index * PIECE_BYTES))
        });
        self.on_lanes(grouped(pieces, |piece| piece.0.len()), |lane, groups| {
            for group in groups {
                lane.write_together(&group)?;
            }
            Ok(())
        })
    }

    /// Fills each slice from its buffer, starting at the given byte.
    pub(crate) fn download(&self, copies: Vec<(&Buffer, usize, &mut [MaybeUninit<u8>])>) -> Result<()> {
        let pieces = copies.into_iter().flat_map(|(from, offset, to)| {
            assert!(offset + to.len() <= from.bytes());
            (from.address() + offset as u64..).step_by(PIECE_BYTES).zip(to.chunks_mut(PIECE_BYTES))
        });
        self.on_lanes(grouped(pieces, |piece| piece.1.len()), |lane, groups| {
            for mut group in groups {
                lane.read(&mut group)?;
            }
            Ok(())
        })
    }
}

//! Device memory: the driver's stream-ordered pool, under a budget.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use cudarc::driver::sys;
use parking_lot::Mutex;

use super::Gpu;
use super::driver::{Context, Stream, check, cuda};
use super::kept::Release;
use crate::{Error, Result};

/// Kernels load whole vectors, so they may read this far past the last element.
const PADDING: usize = 64;
/// The driver takes from 5 to 100 µs for an allocation, which is as long as a kernel takes on a
/// buffer of this size. Such buffers are kept for the next request of the same size.
const MOST_SPARE_BYTES: usize = 16 << 20;
const MOST_SPARE_TOTAL: usize = 1 << 30;
const MOST_SPARE_SIZES: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Budget {
    used: AtomicUsize,
    peak: AtomicUsize,
    /// Unless it is 0, the driver has refused to go so far, because other processes hold the rest.
    ceiling: AtomicUsize,
    pub kept: Mutex<Vec<Weak<dyn Release>>>,
}

/// Freed buffers. One is used again only on its own stream, whose order makes that safe.
#[derive(Default)]
pub(super) struct Spares(Mutex<Shelves>);

#[derive(Default)]
struct Shelves {
    addresses: HashMap<(Stream, usize), Vec<u64>, ahash::RandomState>,
    total: usize,
}

fn free(address: u64, stream: Stream) {
    if let Ok(stream) = stream.bind() {
        // SAFETY: the address is a live allocation. A failure means that the context is lost,
        // which the next call reports.
        unsafe { sys::cuMemFreeAsync(address, stream) };
    }
}

impl Spares {
    fn take(&self, stream: Stream, bytes: usize) -> Option<u64> {
        let mut shelves = self.0.lock();
        let address = shelves.addresses.get_mut(&(stream, bytes))?.pop()?;
        shelves.total -= bytes;
        Some(address)
    }

    fn keep(&self, stream: Stream, bytes: usize, address: u64) {
        let mut shelves = self.0.lock();
        shelves.addresses.entry((stream, bytes)).or_default().push(address);
        shelves.total += bytes;
    }

    /// Frees them all if they take more than `room`, or have come to be of too many sizes.
    fn fit_in(&self, room: usize) {
        let mut shelves = self.0.lock();
        if shelves.total > room || shelves.addresses.len() > MOST_SPARE_SIZES {
            for ((stream, _), addresses) in std::mem::take(&mut *shelves).addresses {
                addresses.into_iter().for_each(|address| free(address, stream));
            }
        }
    }
}

/// Device memory, freed in the order of the stream that allocated it.
pub(crate) struct Buffer {
    address: u64,
    bytes: usize,
    stream: Stream,
    context: &'static Context,
    budget: Arc<Budget>,
}

impl Buffer {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn ordinal(&self) -> usize {
        self.context.ordinal
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes on the device", self.bytes)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
        match self.bytes <= MOST_SPARE_BYTES {
            true => self.context.spares.keep(self.stream, self.bytes, self.address),
            false => free(self.address, self.stream),
        }
    }
}

impl Gpu {
    pub fn memory_limit(&self) -> usize {
        // The driver needs some for kernels' code and stacks.
        self.limit.unwrap_or(self.properties().free_memory / 20 * 19)
    }

    /// The limit, or less where the driver has had less to give.
    pub(crate) fn capacity(&self) -> usize {
        match self.budget.ceiling.load(Relaxed) {
            0 => self.memory_limit(),
            ceiling => ceiling.min(self.memory_limit()),
        }
    }

    /// What models keep counts as free, since an allocation takes its place.
    pub(crate) fn room(&self) -> usize {
        self.capacity().saturating_sub(self.memory_used().saturating_sub(self.budget.kept_bytes()))
    }

    /// Other processes may have given memory back since the driver last refused.
    pub fn forget_refusals(&self) {
        self.gpus.0.get().into_iter().flatten().for_each(|budget| budget.ceiling.store(0, Relaxed));
    }

    pub fn memory_used(&self) -> usize {
        self.budget.used.load(Relaxed)
    }

    pub fn memory_peak(&self) -> usize {
        self.budget.peak.load(Relaxed)
    }

    /// Gives the pools' idle memory back, for other processes to use.
    pub fn release_idle_memory() -> Result<()> {
        Context::all_open().try_for_each(|context| {
            context.spares.fit_in(0);
            context.stream.wait()?;
            // SAFETY: the pool belongs to the device and is never destroyed.
            unsafe { cuda!(cuMemPoolTrimTo(context.pool.0, 0)) }
        })
    }

    /// Uninitialized memory.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Buffer> {
        match self.allocate_in_room(bytes) {
            Err(error) if error.is_device_full() && self.budget.release_kept() => self.allocate_in_room(bytes),
            outcome => outcome,
        }
    }

    fn allocate_in_room(&self, bytes: usize) -> Result<Buffer> {
        let limit = self.memory_limit();
        let exhausted = |used| Error::OutOfMemory { wanted: bytes, used, limit };
        let within_limit = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= limit);
        let used = self.budget.used.fetch_update(Relaxed, Relaxed, within_limit).map_err(exhausted)?;
        let address = match self.context.spares.take(self.stream, bytes) {
            Some(address) => Ok(address),
            None => self.allocate_anew(bytes, limit - used - bytes).and_then(|found| {
                found.ok_or_else(|| {
                    self.budget.ceiling.store(self.capacity().min(used + bytes), Relaxed);
                    exhausted(used)
                })
            }),
        };
        let address = address.inspect_err(|_| _ = self.budget.used.fetch_sub(bytes, Relaxed))?;
        self.budget.peak.fetch_max(used + bytes, Relaxed);
        Ok(Buffer { address, bytes, stream: self.stream, context: self.context, budget: self.budget.clone() })
    }

    /// `None` if the device is full. Spare buffers may take only the `room` that the budget leaves.
    fn allocate_anew(&self, bytes: usize, room: usize) -> Result<Option<u64>> {
        for room in [room.min(MOST_SPARE_TOTAL), 0] {
            self.context.spares.fit_in(room);
            let mut address = 0;
            // SAFETY: the out-pointer is to a local.
            let status = unsafe { sys::cuMemAllocAsync(&mut address, bytes + PADDING, self.stream.bind()?) };
            if status != sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY {
                return check("cuMemAllocAsync", status).map(|()| Some(address));
            }
        }
        Ok(None)
    }

    pub(crate) fn allocate_filled(&self, bytes: usize, value: u8) -> Result<Buffer> {
        let buffer = self.allocate(bytes)?;
        self.fill(&buffer, value).map(|()| buffer)
    }

    pub(crate) fn fill(&self, buffer: &Buffer, value: u8) -> Result<()> {
        // SAFETY: the range is the allocation's.
        unsafe { cuda!(cuMemsetD8Async(buffer.address, value, buffer.bytes + PADDING, self.stream.bind()?)) }
    }

    /// Uploads a kernel's parameters. Bulk data goes through the ring instead.
    pub(crate) fn put<T: Pod>(&self, values: &[T]) -> Result<Buffer> {
        let buffer = self.allocate(size_of_val(values))?;
        self.write(&buffer, values).map(|()| buffer)
    }

    /// As [`Gpu::put`], into the start of a buffer.
    pub(crate) fn write<T: Pod>(&self, buffer: &Buffer, values: &[T]) -> Result<()> {
        let bytes = size_of_val(values);
        assert!(bytes <= buffer.bytes);
        self.traffic.to_device.fetch_add(bytes, Relaxed);
        let (from, stream) = (values.as_ptr().cast(), self.stream.bind()?);
        // SAFETY: the driver has staged pageable memory by the time the call returns.
        unsafe { cuda!(cuMemcpyHtoDAsync_v2(buffer.address, from, bytes, stream)) }
    }

    /// Waits for a small result and downloads all of it.
    pub(crate) fn get<T: Pod>(&self, buffer: &Buffer) -> Result<Vec<T>> {
        self.get_first(buffer, buffer.bytes / size_of::<T>())
    }

    pub(crate) fn get_first<T: Pod>(&self, buffer: &Buffer, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        let bytes = size_of_val(&values[..]);
        assert!(bytes <= buffer.bytes);
        self.traffic.to_host.fetch_add(bytes, Relaxed);
        let (to, stream) = (values.as_mut_ptr().cast(), self.stream.bind()?);
        // SAFETY: both ranges hold `bytes`, and the copy ends before `values` is used.
        unsafe { cuda!(cuMemcpyDtoHAsync_v2(to, buffer.address, bytes, stream))? };
        self.wait()?;
        Ok(values)
    }
}

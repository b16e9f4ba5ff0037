//! Device memory: the driver's stream-ordered pool, under a budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Pod;
use cudarc::driver::sys;

use super::Gpu;
use super::driver::{Stream, check, cuda};
use crate::{Error, Result};

/// Kernels load whole vectors, so they may read this far past the last element.
const PADDING: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Budget {
    used: AtomicUsize,
    peak: AtomicUsize,
}

/// Device memory, freed in the order of the stream that allocated it.
#[derive(Debug)]
pub(crate) struct Buffer {
    address: u64,
    bytes: usize,
    stream: Stream,
    budget: Arc<Budget>,
}

impl Buffer {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
        if let Ok(stream) = self.stream.bind() {
            // SAFETY: the address is a live allocation. A failure means that the context is
            // lost, which the next call reports.
            unsafe { sys::cuMemFreeAsync(self.address, stream) };
        }
    }
}

impl Gpu {
    pub fn memory_limit(&self) -> usize {
        self.limit
    }

    pub fn memory_used(&self) -> usize {
        self.budget.used.load(Relaxed)
    }

    pub fn memory_peak(&self) -> usize {
        self.budget.peak.load(Relaxed)
    }

    /// Gives the pool's idle memory back, for other processes to use.
    pub fn release_idle_memory(&self) -> Result<()> {
        self.wait()?;
        // SAFETY: the pool belongs to the device and is never destroyed.
        unsafe { cuda!(cuMemPoolTrimTo(self.context.pool.0, 0)) }
    }

    /// Uninitialized memory.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let stream = self.stream.bind()?;
        let exhausted = |used| Error::OutOfMemory { wanted: bytes, used, limit: self.limit };
        let within_limit = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= self.limit);
        let used = (self.budget.used).fetch_update(Relaxed, Relaxed, within_limit).map_err(exhausted)?;
        let mut address = 0;
        // SAFETY: the out-pointer is to a local.
        let status = unsafe { sys::cuMemAllocAsync(&mut address, bytes + PADDING, stream) };
        if let Err(error) = check("cuMemAllocAsync", status) {
            self.budget.used.fetch_sub(bytes, Relaxed);
            let full = status == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
            return Err(if full { exhausted(used) } else { error });
        }
        self.budget.peak.fetch_max(used + bytes, Relaxed);
        Ok(Buffer { address, bytes, stream: self.stream, budget: self.budget.clone() })
    }

    pub(crate) fn allocate_filled(&self, bytes: usize, value: u8) -> Result<Buffer> {
        let buffer = self.allocate(bytes)?;
        let (address, stream) = (buffer.address, self.stream.bind()?);
        // SAFETY: the range is the allocation's.
        unsafe { cuda!(cuMemsetD8Async(address, value, bytes + PADDING, stream))? };
        Ok(buffer)
    }

    /// Uploads a kernel's parameters. Bulk data goes through the ring instead.
    pub(crate) fn put<T: Pod>(&self, values: &[T]) -> Result<Buffer> {
        let bytes = size_of_val(values);
        let buffer = self.allocate(bytes)?;
        self.traffic.to_device.fetch_add(bytes, Relaxed);
        let (from, stream) = (values.as_ptr().cast(), self.stream.bind()?);
        // SAFETY: the driver has staged pageable memory by the time the call returns.
        unsafe { cuda!(cuMemcpyHtoDAsync_v2(buffer.address, from, bytes, stream))? };
        Ok(buffer)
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

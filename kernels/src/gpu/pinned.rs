//! Host memory that the GPU reads by itself, at the speed of the bus. Pinning takes as long as several uploads through the
//! ring, so it is only for rows that cross again and again.

use std::collections::BTreeMap;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use arrow::buffer::Buffer as HostBuffer;
use cudarc::driver::sys;
use parking_lot::RwLock;
use rayon::prelude::*;

use super::Gpu;
use super::driver::{Stream, cuda};
use crate::Result;

const ALIGNMENT: usize = 64;

/// Where each slab starts, and its size.
static SLABS: RwLock<BTreeMap<usize, usize>> = RwLock::new(BTreeMap::new());

struct Slab {
    start: usize,
    stream: Stream,
}

impl Drop for Slab {
    fn drop(&mut self) {
        SLABS.write().remove(&self.start);
        // SAFETY: no buffer points into it any more. A failure means that the context is lost, and the memory with it.
        let _ = self.stream.bind().map(|_| unsafe { sys::cuMemFreeHost(self.start as *mut _) });
    }
}

pub(crate) fn is_pinned(bytes: &[u8]) -> bool {
    let at = bytes.as_ptr().addr();
    SLABS.read().range(..=at).next_back().is_some_and(|(start, size)| at + bytes.len() <= start + size)
}

impl Gpu {
    /// Copies of the parts in one allocation, which lasts as long as any of them.
    pub(crate) fn pinned(&self, parts: &[HostBuffer]) -> Result<Vec<HostBuffer>> {
        let mut size = 0;
        let place = |part: &HostBuffer| {
            size += part.len().next_multiple_of(ALIGNMENT);
            size - part.len().next_multiple_of(ALIGNMENT)
        };
        let (offsets, mut memory) = (Vec::from_iter(parts.iter().map(place)), null_mut());
        self.stream.bind()?;
        // SAFETY: a context is current.
        unsafe { cuda!(cuMemHostAlloc(&mut memory, size.max(1), sys::CU_MEMHOSTALLOC_PORTABLE))? };
        let slab = Arc::new(Slab { start: memory as usize, stream: self.stream });
        SLABS.write().insert(slab.start, size);
        // SAFETY: each part has its own range of the slab, which its buffer keeps alive.
        let copy = |(part, offset): (&HostBuffer, usize)| unsafe {
            let to = NonNull::new_unchecked((slab.start + offset) as *mut u8);
            to.as_ptr().copy_from_nonoverlapping(part.as_ptr(), part.len());
            HostBuffer::from_custom_allocation(to, part.len(), slab.clone())
        };
        Ok(parts.par_iter().zip(offsets).map(copy).collect())
    }
}

use std::mem::MaybeUninit;

use arrow::buffer::{Buffer, MutableBuffer};

/// Host memory for an array that threads fill in parts. Zeroing it first, on one thread, would
/// take longer than filling it.
pub(crate) struct Unfilled {
    memory: MutableBuffer,
    bytes: usize,
}

impl Unfilled {
    pub fn new(bytes: usize) -> Unfilled {
        let memory = MutableBuffer::with_capacity(bytes);
        Unfilled { memory, bytes }
    }

    pub fn space(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the buffer's capacity is at least `bytes`.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().cast(), self.bytes) }
    }

    /// # Safety
    /// All of [`Unfilled::space`] must have been written.
    pub unsafe fn finish(mut self) -> Buffer {
        // SAFETY: the caller has initialized these bytes.
        unsafe { self.memory.set_len(self.bytes) };
        self.memory.into()
    }
}

//! The device runtime: the driver, budgeted memory, the pinned ring and the kernel compiler.

mod compile;
mod disk_cache;
mod driver;
mod memory;
mod ring;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(crate) use compile::{Grid, Kernel, Source, source};
pub use driver::Properties;
use driver::{Context, Stream};
use memory::Budget;
pub(crate) use memory::Buffer;
pub(crate) use ring::{Lane, SLOT_BYTES};

use crate::Result;

/// Bytes that crossed the bus through one [`Gpu`] handle.
#[derive(Debug, Default)]
pub struct Traffic {
    to_device: AtomicUsize,
    to_host: AtomicUsize,
}

impl Traffic {
    pub fn bytes_to_device(&self) -> usize {
        self.to_device.load(Relaxed)
    }

    pub fn bytes_to_host(&self) -> usize {
        self.to_host.load(Relaxed)
    }
}

/// A handle on the GPU. Clones share a memory budget and count their transfers together.
#[derive(Clone)]
pub struct Gpu {
    context: &'static Context,
    stream: Stream,
    budget: Arc<Budget>,
    limit: usize,
    traffic: Arc<Traffic>,
}

impl Gpu {
    /// Opens the first GPU, with a budget of its own. The error says what is missing.
    pub fn open() -> Result<Gpu> {
        let context = Context::get()?;
        Ok(Gpu {
            context,
            stream: context.stream,
            budget: Arc::default(),
            // The driver needs some for kernels' code and stacks.
            limit: context.properties.free_memory / 20 * 19,
            traffic: Arc::default(),
        })
    }

    /// Whether [`Gpu::open`] would return at once.
    pub fn is_open() -> bool {
        Context::is_open()
    }

    /// Fails once the device has had a fault that ends its use by this process.
    pub fn check_not_lost() -> Result<()> {
        driver::FAULT.get().map_or(Ok(()), |fault| Err(crate::Error::Lost(fault.clone())))
    }

    pub fn properties(&self) -> &Properties {
        &self.context.properties
    }

    /// The same budget under another limit, in bytes.
    pub fn with_limit(self, limit: usize) -> Gpu {
        Gpu { limit, ..self }
    }

    /// The same budget, with transfers counted from zero.
    pub fn metered(&self) -> Gpu {
        Gpu { traffic: Arc::default(), ..self.clone() }
    }

    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    pub(crate) fn wait(&self) -> Result<()> {
        self.stream.wait()
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.properties().name)
    }
}

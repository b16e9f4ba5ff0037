//! The device runtime: the driver, budgeted memory, the pinned ring and the kernel compiler.

mod compile;
mod disk_cache;
mod driver;
mod kept;
mod memory;
mod ring;

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

pub(crate) use compile::{Grid, Kernel, Source, source};
pub use driver::Properties;
use driver::{Context, Stream};
pub(crate) use kept::Kept;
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

/// A budget for each of the machine's GPUs. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Gpus(Arc<OnceLock<Vec<Arc<Budget>>>>);

impl Gpus {
    /// The first GPU that opens of a team: those with these numbers, or all. The others are opened when there is work for
    /// them. `limit` is in bytes, for each. The error says what is missing.
    pub fn open(&self, team: Option<Arc<[usize]>>, limit: Option<usize>) -> Result<Gpu> {
        let team = team.map_or_else(|| Context::count().map(|count| (0..count).collect()), Ok)?;
        let first = || Context::get(team.first().copied().unwrap_or(0));
        let context = team.iter().find_map(|&ordinal| Context::get(ordinal).ok()).map_or_else(first, Ok)?;
        let (budget, gpus) = (self.budget(context)?, self.clone());
        Ok(Gpu { context, stream: context.stream, budget, limit, traffic: Arc::default(), gpus, team })
    }

    fn budget(&self, context: &Context) -> Result<Arc<Budget>> {
        let count = Context::count()?;
        Ok(self.0.get_or_init(|| (0..count).map(|_| Arc::default()).collect())[context.ordinal].clone())
    }

    pub fn have_been_used(&self) -> bool {
        self.0.get().is_some()
    }
}

/// A handle on one GPU of a team. Clones share a memory budget and count their transfers together.
#[derive(Clone)]
pub struct Gpu {
    context: &'static Context,
    stream: Stream,
    budget: Arc<Budget>,
    limit: Option<usize>,
    traffic: Arc<Traffic>,
    gpus: Gpus,
    team: Arc<[usize]>,
}

impl Gpu {
    /// The first GPU, with a budget of its own.
    pub fn open() -> Result<Gpu> {
        Gpus::default().open(None, None)
    }

    /// Whether some GPU has been opened, which takes long only the first time.
    pub fn is_open() -> bool {
        Context::is_any_open()
    }

    /// CUDA's number for it.
    pub fn ordinal(&self) -> usize {
        self.context.ordinal
    }

    /// Any GPU of the machine, under the same limit and with its transfers counted with this one's.
    pub(crate) fn on(&self, ordinal: usize) -> Result<Gpu> {
        if ordinal == self.ordinal() {
            return Ok(self.clone());
        }
        let context = Context::get(ordinal)?;
        Ok(Gpu { context, stream: context.stream, budget: self.gpus.budget(context)?, ..self.clone() })
    }

    pub(crate) fn teammate(&self, ordinal: usize) -> Option<Gpu> {
        self.team.contains(&ordinal).then(|| self.on(ordinal).ok()).flatten()
    }

    /// The most that [`Gpu::team`] can give, without opening any.
    pub fn team_size(&self) -> usize {
        self.team.len()
    }

    /// Those of the team that can be opened.
    pub fn team(&self) -> Vec<Gpu> {
        self.team.iter().filter_map(|&ordinal| self.teammate(ordinal)).collect()
    }

    /// Fails once the device has had a fault that ends its use by this process.
    pub fn check_not_lost() -> Result<()> {
        driver::FAULT.get().map_or(Ok(()), |fault| Err(crate::Error::Lost(fault.clone())))
    }

    pub fn properties(&self) -> &Properties {
        &self.context.properties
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

//! The training rows that a model holds, and their index on each device, which is built at its first use there.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::{Deserialize, Serialize};

use super::{Cells, Index, Points};
use crate::Result;
use crate::array::Place;
use crate::gpu::Kept;

/// A thread that waits in rayon's pool takes up its other jobs, and those may wait for what the thread is making.
static APART: LazyLock<ThreadPool> =
    LazyLock::new(|| ThreadPoolBuilder::new().build().expect("threads can be started"));

/// A value for each device.
pub(super) struct Prepared<T> {
    on_cpu: Mutex<Option<Arc<T>>>,
    on_gpus: Kept<T>,
}

impl<T> Default for Prepared<T> {
    fn default() -> Self {
        Prepared { on_cpu: Mutex::default(), on_gpus: Kept::default() }
    }
}

impl<T> std::fmt::Debug for Prepared<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}

impl<T: Send + Sync + 'static> Prepared<T> {
    pub fn get(&self, place: &Place, make: impl FnOnce() -> Result<T> + Send) -> Result<Arc<T>> {
        let make = || {
            let made = std::thread::scope(|scope| scope.spawn(|| APART.install(make)).join());
            made.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        if let Some(gpu) = place.gpu() {
            return self.on_gpus.get(gpu, make);
        }
        match &mut *self.on_cpu.lock() {
            Some(value) => Ok(value.clone()),
            empty => Ok(empty.insert(Arc::new(make()?)).clone()),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Reference {
    /// On the host.
    pub(super) points: Points,
    cells: Option<Cells>,
    #[serde(skip)]
    index: Prepared<Index>,
}

impl std::fmt::Debug for Reference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} points", self.count())
    }
}

impl Reference {
    pub fn new(place: &Place, points: Points, cells: Option<Cells>) -> Result<Reference> {
        Ok(Reference { points: points.into_host(place)?, cells, index: Prepared::default() })
    }

    pub fn count(&self) -> usize {
        self.points.count()
    }

    /// Whether it is whole, and takes features of these types.
    pub(super) fn takes(&self, types: &[&arrow::datatypes::DataType]) -> bool {
        let space = self.points.space;
        self.points.is_sound()
            && self.cells.as_ref().is_none_or(|cells| cells.fits(&self.points))
            && types.len() == space.features
            && types.iter().all(|&given| *given == space.real())
    }

    /// Roughly how long a search takes on one core, where the tree rules nothing out.
    pub(super) fn nanoseconds(&self) -> usize {
        100 + self.count() * self.points.space.stride() / 32
    }

    pub(super) fn index(&self, place: &Place) -> Result<Arc<Index>> {
        self.index.get(place, || match place.device.is_gpu() {
            true => Index::with_cells(place, &self.points.copied(place)?, self.cells.as_ref()),
            false => Index::with_cells(place, &self.points, self.cells.as_ref()),
        })
    }
}

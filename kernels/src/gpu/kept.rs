//! What a model keeps on a device between statements, for as long as nothing else needs the memory.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Gpu;
use super::memory::Budget;
use crate::Result;

pub(super) trait Release: Send + Sync {
    fn bytes(&self) -> usize;

    /// Whether it held anything.
    fn release(&self) -> bool;
}

/// With about how much of the device it takes.
type Held<T> = Mutex<Option<(Arc<T>, usize)>>;
type Slot<T> = Arc<Held<T>>;

/// One that is locked is being made, perhaps by this very thread.
impl<T: Send + Sync> Release for Held<T> {
    fn bytes(&self) -> usize {
        self.try_lock().and_then(|held| held.as_ref().map(|held| held.1)).unwrap_or(0)
    }

    fn release(&self) -> bool {
        self.try_lock().and_then(|mut held| held.take()).is_some()
    }
}

/// A value for each budget.
pub(crate) struct Kept<T>(Mutex<Vec<(Weak<Budget>, Slot<T>)>>);

impl<T> Default for Kept<T> {
    fn default() -> Self {
        Kept(Mutex::default())
    }
}

impl<T: Send + Sync + 'static> Kept<T> {
    pub fn get(&self, gpu: &Gpu, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let slot = self.slot(gpu);
        let mut held = slot.lock();
        if let Some((value, _)) = &*held {
            return Ok(value.clone());
        }
        let (before, value) = (gpu.memory_used(), Arc::new(make()?));
        *held = Some((value.clone(), gpu.memory_used().saturating_sub(before)));
        Ok(value)
    }

    fn slot(&self, gpu: &Gpu) -> Slot<T> {
        let (mut slots, budget) = (self.0.lock(), Arc::downgrade(&gpu.budget));
        if let Some((_, slot)) = slots.iter().find(|(own, _)| own.ptr_eq(&budget)) {
            return slot.clone();
        }
        let (slot, mut known) = (Slot::<T>::default(), gpu.budget.kept.lock());
        known.retain(|other| other.strong_count() > 0);
        known.push(Arc::downgrade(&slot) as Weak<dyn Release>);
        slots.push((budget, slot.clone()));
        slot
    }
}

impl Budget {
    pub(super) fn kept_bytes(&self) -> usize {
        self.kept.lock().iter().filter_map(Weak::upgrade).map(|slot| slot.bytes()).sum()
    }

    /// Whether any model kept anything.
    pub(super) fn release_kept(&self) -> bool {
        self.kept.lock().iter().filter_map(Weak::upgrade).filter(|slot| slot.release()).count() > 0
    }
}

//! What a model keeps on a device between statements, for as long as nothing else needs the memory.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Gpu;
use super::memory::Budget;
use crate::Result;

pub(super) trait Release: Send + Sync {
    /// Whether it held anything.
    fn release(&self) -> bool;
}

impl<T: Send + Sync> Release for Mutex<Option<Arc<T>>> {
    fn release(&self) -> bool {
        // One that is locked is being made, perhaps by this very thread.
        self.try_lock().and_then(|mut value| value.take()).is_some()
    }
}

type Slot<T> = Arc<Mutex<Option<Arc<T>>>>;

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
        let mut value = slot.lock();
        match &*value {
            Some(value) => Ok(value.clone()),
            None => Ok(value.insert(Arc::new(make()?)).clone()),
        }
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
    /// Whether any model kept anything.
    pub(super) fn release_kept(&self) -> bool {
        self.kept.lock().iter().filter_map(Weak::upgrade).filter(|slot| slot.release()).count() > 0
    }
}

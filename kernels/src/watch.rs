//! The two things that long work and its owner tell each other: how far it is, and when to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::{Error, Result};

/// What a statement is busy with.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activity {
    /// Finding the columns of text files. The totals are of the bytes as they are stored.
    Surveying {
        bytes: u64,
        of: u64,
    },
    Scanning {
        rows: u64,
        of: Option<u64>,
    },
    Fitting {
        algorithm: &'static str,
        iteration: Option<Iteration>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Iteration {
    pub done: usize,
    pub most: usize,
    pub loss: Option<f64>,
}

/// Clones share their state.
#[derive(Clone, Debug, Default)]
pub struct Watch {
    cancelled: Arc<AtomicBool>,
    activity: Arc<Mutex<Option<Activity>>>,
}

/// Cancels the work when it is dropped.
pub struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Watch {
    /// For a part of the work, which reports to the same place and is cancelled by itself.
    pub fn part(&self) -> (Watch, CancelOnDrop) {
        let cancelled = Arc::<AtomicBool>::default();
        (Watch { cancelled: cancelled.clone(), activity: self.activity.clone() }, CancelOnDrop(cancelled))
    }

    /// For one of many small parts, which is cancelled with the whole and reports nowhere.
    pub fn silent(&self) -> Watch {
        Watch { cancelled: self.cancelled.clone(), activity: Arc::default() }
    }

    pub fn check(&self) -> Result<()> {
        if self.cancelled.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    pub fn activity(&self) -> Option<Activity> {
        self.activity.lock().clone()
    }

    pub fn report(&self, activity: Option<Activity>) {
        *self.activity.lock() = activity;
    }

    /// Updates the fit that was last reported.
    pub fn iterated(&self, done: usize, most: usize, loss: Option<f64>) {
        if let Some(Activity::Fitting { iteration, .. }) = &mut *self.activity.lock() {
            *iteration = Some(Iteration { done, most, loss });
        }
    }
}

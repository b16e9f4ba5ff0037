//! Rows that are kept for later. They stay on their device while it has room, and else step down to host memory, and
//! from there to disk. Columns that something else holds too stay where they are, since moving them would free nothing.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use arrow::array::Array;
use rayon::prelude::*;

use crate::column::{Batch, Column};
use crate::gpu::{Buffer, Gpu};
use crate::memory::{Claim, HostMemory};
use crate::program::Runtime;
use crate::{Device, Error, Result};

/// The room that a shard must leave on its GPU, in its own size, to stay there and to settle there. The gap between
/// the two keeps it from going to and fro.
const ROOM_TO_STAY: usize = 3;
pub(super) const ROOM_TO_SETTLE: usize = 7;

/// Some consecutive rows, and what a solver remembers about them.
pub struct Shard {
    pub(crate) batch: Batch,
    /// Where work on it runs.
    pub(super) device: Device,
    /// Whether some columns must be fetched for that.
    pub(super) is_away: bool,
    /// It is dropped whenever the shard steps down, so a pass must be able to make it again.
    pub(crate) workspace: Option<Box<dyn Any + Send + Sync>>,
    /// What a pass that reports only changes has reported so far.
    pub(crate) reported: Vec<f64>,
    claim: Option<Claim>,
}

/// A column's place in memory. It keeps that place from being used again, and does not count as a holder.
enum Identity {
    Host(Weak<dyn Array>),
    Device(Weak<Buffer>),
}

impl Identity {
    fn of(column: &Column) -> Option<Identity> {
        match column {
            Column::Host(array) => Some(Identity::Host(Arc::downgrade(array))),
            Column::Device(column) => Some(Identity::Device(Arc::downgrade(&column.values))),
            Column::Spilled(_) => None,
        }
    }

    fn address(&self) -> usize {
        match self {
            Identity::Host(array) => array.as_ptr().addr(),
            Identity::Device(buffer) => buffer.as_ptr().addr(),
        }
    }
}

/// The columns that were fetched for a visit, each with the one that it stands in for.
#[derive(Default)]
pub(super) struct Fetched(Vec<(Identity, Column)>);

/// Copies of some of a shard's columns, ready for its device.
pub(super) struct Copies(Vec<usize>, Batch);

fn is_own_on_host(column: &Column) -> bool {
    matches!(column, Column::Host(array) if Arc::strong_count(array) == 1)
}

fn is_own_on_device(column: &Column) -> bool {
    matches!(column, Column::Device(column) if Arc::strong_count(&column.values) == 1)
}

impl Shard {
    /// It stays as it is.
    pub fn new(batch: Batch, device: Device) -> Shard {
        Shard {
            is_away: !batch.is_ready_for(&device),
            batch,
            device,
            workspace: None,
            reported: Vec::new(),
            claim: None,
        }
    }

    /// Not all of its columns need be on its device; see [`Batch::ready_for`].
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    pub fn into_batch(self) -> Batch {
        self.batch
    }

    /// A shard that shares these columns.
    pub fn project(&self, columns: &[usize]) -> Shard {
        Shard { claim: self.claim.clone(), ..Shard::new(self.batch.project(columns), self.device.clone()) }
    }

    /// A shard that shares the columns of both.
    pub fn beside(&self, other: &Shard) -> Shard {
        let batch = Batch { rows: self.batch.rows, columns: [&self.batch.columns[..], &other.batch.columns].concat() };
        Shard {
            claim: Some(Arc::new([self.claim.clone(), other.claim.clone()])),
            ..Shard::new(batch, self.device.clone())
        }
    }

    pub(crate) fn workspace<T: 'static>(&self) -> Result<&T> {
        let workspace = self.workspace.as_ref().and_then(|any| any.downcast_ref());
        workspace.ok_or_else(|| Error::Internal("another solver's workspace".into()))
    }

    pub(super) fn gpu(&self) -> Option<&Gpu> {
        if let Device::Gpu(gpu) = &self.device { Some(gpu) } else { None }
    }

    fn positions(&self, is_wanted: fn(&Column) -> bool) -> Vec<usize> {
        (0..self.batch.columns.len()).filter(|&at| is_wanted(&self.batch.columns[at])).collect()
    }

    pub(super) fn own_device_bytes(&self) -> usize {
        self.batch.columns.iter().filter(|column| is_own_on_device(column)).map(Column::device_bytes).sum()
    }

    pub(super) fn copies(&self, reads: &[usize]) -> Result<Copies> {
        let unready = self.batch.unready(&self.device, reads);
        let ready = self.batch.project(&unready).ready_for(&self.device)?;
        Ok(Copies(unready, ready))
    }

    pub(super) fn take_in(&mut self, Copies(positions, ready): Copies) -> Fetched {
        let swap = |(at, copy): (usize, Column)| {
            Some((Identity::of(&copy)?, std::mem::replace(&mut self.batch.columns[at], copy)))
        };
        Fetched(positions.into_iter().zip(ready.columns).filter_map(swap).collect())
    }

    /// Gives up the workspace, and the fetched columns wherever they stand by now.
    pub(super) fn put_back(&mut self, Fetched(fetched): Fetched) {
        let originals: HashMap<usize, &Column> =
            fetched.iter().map(|(copy, original)| (copy.address(), original)).collect();
        self.workspace = None;
        for column in &mut self.batch.columns {
            if let Some(&original) = Identity::of(column).and_then(|own| originals.get(&own.address())) {
                *column = original.clone();
            }
        }
        self.is_away = !self.batch.is_ready_for(&self.device);
    }

    /// After a visit, it keeps what there is room for. An only shard needs to leave none.
    pub(super) fn settle(
        &mut self,
        mut fetched: Fetched,
        has_changed: bool,
        is_only: bool,
        runtime: &Runtime,
    ) -> Result<()> {
        let (was_away, room_wanted) = match fetched.0.is_empty() {
            true => (false, ROOM_TO_STAY),
            false => (true, ROOM_TO_SETTLE),
        };
        let is_crowded =
            |gpu: &Gpu| gpu.room() < gpu.memory_limit() / 4 && gpu.room() < room_wanted * self.batch.device_bytes();
        if !is_only && self.gpu().is_some_and(is_crowded) {
            self.put_back(std::mem::take(&mut fetched));
            return self.leave_device(runtime);
        }
        if was_away || has_changed {
            if self.gpu().is_some() {
                fetched = Fetched::default();
            }
            if !self.claim_host_memory(runtime) {
                self.put_back(fetched);
                self.spill(runtime)?;
            }
            self.is_away = (self.is_away || was_away) && !self.batch.is_ready_for(&self.device);
        }
        Ok(())
    }

    pub(super) fn leave_device(&mut self, runtime: &Runtime) -> Result<()> {
        self.workspace = None;
        if let (Some(gpu), own) = (self.gpu(), self.positions(is_own_on_device)) {
            let on_host = self.batch.project(&own).download(gpu)?;
            own.into_iter().zip(on_host.columns).for_each(|(at, column)| self.batch.columns[at] = column);
        }
        self.is_away = !self.batch.is_ready_for(&self.device);
        if self.claim_host_memory(runtime) { Ok(()) } else { self.spill(runtime) }
    }

    /// Whether the budget has room for its own host columns.
    pub(super) fn claim_host_memory(&mut self, runtime: &Runtime) -> bool {
        let Some(HostMemory { budget, .. }) = runtime.host.as_deref() else { return true };
        let bytes = self.batch.project(&self.positions(is_own_on_host)).host_bytes();
        self.claim = None;
        self.claim = (bytes > 0).then(|| budget.claim(bytes)).flatten();
        bytes == 0 || self.claim.is_some()
    }

    pub(super) fn spill(&mut self, runtime: &Runtime) -> Result<()> {
        let Some(HostMemory { file, .. }) = runtime.host.as_deref() else { return Ok(()) };
        self.workspace = None;
        self.batch.columns.par_iter_mut().filter(|column| is_own_on_host(column)).try_for_each(
            |column| -> Result<()> {
                *column = Column::Spilled(Arc::new(file.write(column.host()?)?));
                Ok(())
            },
        )?;
        (self.claim, self.is_away) = (None, !self.batch.is_ready_for(&self.device));
        Ok(())
    }
}

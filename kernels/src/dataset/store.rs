//! Rows as numbered columns, in this process or on a cluster's workers, and what can be done to them in either place.

use std::ops::Range;

use arrow::array::ArrayRef;
use arrow::buffer::BooleanBuffer;
use serde::{Deserialize, Serialize};

use super::Shard;
use super::visits::Access;
use crate::cluster::Remote;
use crate::column::Batch;
use crate::program::{Constant, Program, Runtime};
use crate::watch::Watch;
use crate::{Device, Result};

pub enum Store {
    Here(Shards),
    Away(Remote),
}

/// The rows of one process. None of its shards is empty.
pub struct Shards {
    pub(crate) runtime: Runtime,
    pub(crate) list: Vec<Shard>,
    pub(crate) watch: Watch,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Change {
    /// The program's outputs become more columns.
    Append(Program),
    /// They take the place of all the columns.
    Replace(Program),
    /// A column with a value for each row.
    Attach(Constant),
    /// Keeps the rows where the program's output is true.
    Filter(Program),
    Slice(Range<usize>),
    /// Keeps about one row in so many.
    Thin(usize),
    /// Joins shards until they have about so many rows.
    Enlarge(usize),
}

/// A change that cannot fail and has no answer, so it can wait for the next message.
#[derive(Serialize, Deserialize)]
pub(crate) enum Tidying {
    /// The last column takes this one's place.
    Release(usize),
    ClearWorkspaces,
}

/// The columns of some rows for each of some shards, in order.
pub(crate) type Parts = Vec<Vec<ArrayRef>>;

impl Store {
    /// Once `watch` is cancelled, work on the rows fails.
    pub fn here(shards: Vec<Shard>, runtime: Runtime, watch: Watch) -> Store {
        Store::Here(Shards::new(shards, runtime, watch))
    }

    /// It shares the columns' memory.
    pub fn project(&self, columns: &[usize]) -> Store {
        match self {
            Store::Here(shards) => Store::Here(shards.project(columns)),
            Store::Away(remote) => Store::Away(remote.project(columns)),
        }
    }

    /// Whether any of the rows are worked on by a GPU.
    pub fn uses_gpu(&self) -> bool {
        match self {
            Store::Here(shards) => shards.runtime.device.is_gpu(),
            Store::Away(remote) => remote.uses_gpu(),
        }
    }

    pub(super) fn watch(&self) -> &Watch {
        match self {
            Store::Here(shards) => &shards.watch,
            Store::Away(remote) => remote.watch(),
        }
    }

    pub(super) fn runtime(&self) -> &Runtime {
        match self {
            Store::Here(shards) => &shards.runtime,
            Store::Away(remote) => remote.runtime(),
        }
    }

    pub(super) fn rows(&self) -> usize {
        match self {
            Store::Here(shards) => shards.rows(),
            Store::Away(remote) => remote.rows(),
        }
    }

    pub(super) fn may_have_nulls(&self, column: usize) -> bool {
        match self {
            Store::Here(shards) => shards.may_have_nulls(column),
            Store::Away(remote) => remote.may_have_nulls(column),
        }
    }

    pub(super) fn change(&mut self, change: Change) -> Result<()> {
        match self {
            Store::Here(shards) => shards.change(&change),
            Store::Away(remote) => remote.change(&change),
        }
    }

    pub(super) fn tidy(&mut self, tidying: Tidying) {
        match self {
            Store::Here(shards) => shards.tidy(&tidying),
            Store::Away(remote) => remote.tidy(tidying),
        }
    }

    /// A program's outputs in a few rows, given in ascending order.
    pub(crate) fn fetch(&self, program: &Program, rows: &[usize]) -> Result<Parts> {
        match self {
            Store::Here(shards) => shards.fetch(program, rows),
            Store::Away(remote) => remote.fetch(program, rows),
        }
    }

    pub(super) fn collect(&mut self, program: &Program) -> Result<Parts> {
        match self {
            Store::Here(shards) => shards
                .each_shard(Access { reads: &program.columns_read(), changes: false }, |runtime, shard, _| {
                    program.run(runtime, &shard.batch)?.fetch(&runtime.device)
                }),
            Store::Away(remote) => remote.collect(program),
        }
    }
}

impl Shards {
    pub(crate) fn new(mut list: Vec<Shard>, runtime: Runtime, watch: Watch) -> Shards {
        list.retain(|shard| shard.batch.rows > 0);
        Shards { runtime, list, watch }
    }

    pub(crate) fn rows(&self) -> usize {
        self.list.iter().map(|shard| shard.batch.rows).sum()
    }

    pub(crate) fn width(&self) -> usize {
        self.list.first().map_or(0, |shard| shard.batch.columns.len())
    }

    pub(crate) fn may_have_nulls(&self, column: usize) -> bool {
        self.list.iter().any(|shard| shard.batch.columns[column].may_have_nulls())
    }

    pub(crate) fn project(&self, columns: &[usize]) -> Shards {
        let list = self.list.iter().map(|shard| shard.project(columns)).collect();
        Shards { runtime: self.runtime.clone(), list, watch: self.watch.clone() }
    }

    pub(crate) fn tidy(&mut self, tidying: &Tidying) {
        for shard in &mut self.list {
            match *tidying {
                Tidying::Release(column) => drop(shard.batch.columns.swap_remove(column)),
                Tidying::ClearWorkspaces => (shard.workspace, shard.reported) = (None, Vec::new()),
            }
        }
    }

    pub(crate) fn change(&mut self, change: &Change) -> Result<()> {
        match change {
            Change::Append(program) | Change::Replace(program) => self
                .each_shard(Access { reads: &program.columns_read(), changes: true }, |runtime, shard, _| {
                    let computed = program.run(runtime, &shard.batch)?;
                    if let Change::Replace(_) = change {
                        shard.batch.columns.clear();
                    }
                    shard.batch.columns.extend(computed.columns);
                    Ok(())
                })
                .map(drop),
            Change::Attach(Constant(values)) => self
                .each_shard(Access { reads: &[], changes: true }, |runtime, shard, first| {
                    let part = Batch::of_arrays(shard.batch.rows, [values.slice(first, shard.batch.rows)]);
                    shard.batch.columns.extend(part.ready_for(&runtime.device)?.columns);
                    Ok(())
                })
                .map(drop),
            Change::Filter(program) => self
                .pick_rows(|runtime, batch, _| batch.filter(&runtime.device, &program.run(runtime, batch)?.columns[0])),
            Change::Slice(range) => self.pick_rows(|runtime, batch, first| {
                let is_kept = BooleanBuffer::collect_bool(batch.rows, |row| range.contains(&(first + row)));
                batch.filter_by_bits(&runtime.device, is_kept)
            }),
            Change::Thin(step) => self.pick_rows(|runtime, batch, _| batch.thinned(&runtime.device, *step)),
            Change::Enlarge(rows) => self.enlarge(*rows),
        }
    }

    /// Replaces each shard's rows, so that only those that are being worked on ever exist twice.
    fn pick_rows(&mut self, pick: impl Fn(&Runtime, &Batch, usize) -> Result<Batch> + Sync) -> Result<()> {
        self.each_shard(
            Access { reads: &Vec::from_iter(0..self.width()), changes: true },
            |runtime, shard, first_row| {
                (shard.batch, shard.workspace) = (pick(runtime, &shard.batch, first_row)?, None);
                Ok(())
            },
        )?;
        self.list.retain(|shard| shard.batch.rows > 0);
        Ok(())
    }

    /// A few rows, given in ascending order, with only what the program reads, ready for `to`.
    pub(crate) fn taken(&self, program: &Program, mut rows: &[usize], to: &Device) -> Result<(Program, Vec<Batch>)> {
        let (read, mut batches, mut first) = (program.columns_read(), Vec::new(), 0);
        for Shard { batch, device, .. } in &self.list {
            let (here, later) = rows.split_at(rows.partition_point(|&row| row < first + batch.rows));
            if !here.is_empty() {
                let indices = here.iter().map(|&row| (row - first) as u32).collect();
                let columns = batch.project(&read).off_disk()?;
                let few = columns.take(if columns.ordinal().is_some() { device } else { &Device::Cpu }, indices)?;
                batches.push(if to.is_gpu() {
                    few.ready_for(to)?
                } else {
                    Batch::of_arrays(few.rows, few.fetch(device)?)
                });
            }
            (rows, first) = (later, first + batch.rows);
        }
        Ok((program.narrowed(&read), batches))
    }

    pub(crate) fn fetch(&self, program: &Program, rows: &[usize]) -> Result<Parts> {
        let (program, batches) = self.taken(program, rows, &self.runtime.device)?;
        batches.iter().map(|batch| program.run(&self.runtime, batch)?.fetch(&self.runtime.device)).collect()
    }
}

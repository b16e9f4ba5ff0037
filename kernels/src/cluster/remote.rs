//! The coordinator's side.

use std::any::type_name;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rayon::prelude::*;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use super::{Chore, Command, Failure, Link, SetId, Status, decode, encode};
use crate::column::Batch;
use crate::dataset::{Change, Parts, Shard, Shards, Tidying};
use crate::memory::Claim;
use crate::passes::{Merger, Pass};
use crate::program::{Constant, Program, Runtime};
use crate::trees::BinnedRows;
use crate::watch::Watch;
use crate::{Device, Error, Result};

/// Answers of this size together are worth decoding in parallel.
const LARGE_ANSWER_BYTES: usize = 1 << 16;

/// What all sets of one statement's rows share.
struct Cluster {
    link: Arc<dyn Link>,
    /// Held from taking the chores until their message is answered, so that none is overtaken.
    turn: Mutex<()>,
    chores: Mutex<Vec<Chore>>,
    last_id: AtomicU64,
    /// The coordinator's own.
    runtime: Runtime,
    watch: Watch,
}

/// A set of rows that the parts hold until it is dropped.
pub struct Remote {
    cluster: Arc<Cluster>,
    id: SetId,
    /// Each part's rows among all.
    ranges: Vec<Range<usize>>,
    may_have_nulls: Vec<bool>,
    uses_gpu: bool,
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.cluster.chores.lock().push(Chore::Forget(self.id));
    }
}

fn arrays(constants: Vec<Constant>) -> Vec<arrow::array::ArrayRef> {
    constants.into_iter().map(|constant| constant.0).collect()
}

impl Remote {
    /// Waits until every part has read its rows.
    pub fn new(link: Arc<dyn Link>, runtime: Runtime, watch: Watch) -> Result<Remote> {
        let ranges = vec![0..0; link.workers().len()];
        let cluster =
            Cluster { link, turn: Mutex::new(()), chores: Mutex::default(), last_id: 0.into(), runtime, watch };
        let mut remote = Remote { cluster: cluster.into(), id: 0, ranges, may_have_nulls: Vec::new(), uses_gpu: false };
        remote.update(|_| Command::Describe).map(|()| remote)
    }

    /// Each part's answer, if it was given a command.
    pub(crate) fn ask<T: DeserializeOwned + Send>(
        &self,
        command: impl Fn(usize, &Range<usize>) -> Option<Command>,
    ) -> Result<Vec<Option<T>>> {
        let Cluster { link, turn, chores, watch, .. } = &*self.cluster;
        watch.check()?;
        let commands = Vec::from_iter(self.ranges.iter().enumerate().map(|(part, range)| command(part, range)));
        let answers = {
            let (_turn, chores) = (turn.lock(), std::mem::take(&mut *chores.lock()));
            link.exchange(commands.iter().map(|command| encode(&(&chores, self.id, command))).collect::<Result<_>>()?)?
        };
        let read = |(part, answer): (usize, &arrow::buffer::Buffer)| match commands[part] {
            None => Ok(None),
            Some(_) => decode::<Result<T, Failure>>(answer)?.map(Some).map_err(|failure| match failure {
                Failure::OfData(cause) => Error::Data(cause),
                Failure::OfWorker(cause) => Error::Cluster(format!("on worker {}: {cause}", link.workers()[part])),
            }),
        };
        let is_large = answers.iter().map(|answer| answer.len()).sum::<usize>() > LARGE_ANSWER_BYTES;
        let all = answers.par_iter().with_min_len(if is_large { 1 } else { usize::MAX }).enumerate();
        Vec::from_par_iter(all.map(read)).into_iter().collect()
    }

    /// The answers of the parts that have rows. `command` gets the position of a part's first row.
    pub(crate) fn ask_all<T: DeserializeOwned + Send>(&self, command: impl Fn(usize) -> Command) -> Result<Vec<T>> {
        Ok(self.ask(|_, range| (!range.is_empty()).then(|| command(range.start)))?.into_iter().flatten().collect())
    }

    fn update(&mut self, command: impl Fn(&Range<usize>) -> Command) -> Result<()> {
        let found = self.ask::<Status>(|_, range| Some(command(range)))?;
        let (mut end, mut may_have_nulls) = (0, Vec::new());
        for (range, status) in self.ranges.iter_mut().zip(found.into_iter().flatten()) {
            (*range, end) = (end..end + status.rows, end + status.rows);
            may_have_nulls.resize(may_have_nulls.len().max(status.may_have_nulls.len()), false);
            may_have_nulls.iter_mut().zip(status.may_have_nulls).for_each(|(any, own)| *any |= own);
            self.uses_gpu |= status.is_on_gpu && status.rows > 0;
        }
        self.may_have_nulls = may_have_nulls;
        Ok(())
    }

    /// Another name for as many rows, which the parts are yet to learn of.
    fn sibling(&self, may_have_nulls: Vec<bool>) -> Remote {
        let (cluster, ranges) = (self.cluster.clone(), self.ranges.clone());
        Remote {
            id: cluster.last_id.fetch_add(1, Relaxed) + 1,
            cluster,
            ranges,
            may_have_nulls,
            uses_gpu: self.uses_gpu,
        }
    }

    pub(crate) fn rows(&self) -> usize {
        self.ranges.last().map_or(0, |last| last.end)
    }

    pub(crate) fn uses_gpu(&self) -> bool {
        self.uses_gpu
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.cluster.runtime
    }

    pub(crate) fn watch(&self) -> &Watch {
        &self.cluster.watch
    }

    pub(crate) fn may_have_nulls(&self, column: usize) -> bool {
        self.may_have_nulls.get(column) == Some(&true)
    }

    pub(crate) fn project(&self, columns: &[usize]) -> Remote {
        let other = self.sibling(columns.iter().map(|&column| self.may_have_nulls(column)).collect());
        self.cluster.chores.lock().push(Chore::Project { from: self.id, columns: columns.to_vec(), into: other.id });
        other
    }

    pub(crate) fn tidy(&mut self, tidying: Tidying) {
        if let Tidying::Release(column) = tidying
            && column < self.may_have_nulls.len()
        {
            self.may_have_nulls.swap_remove(column);
        }
        self.cluster.chores.lock().push(Chore::Tidy(self.id, tidying));
    }

    pub(crate) fn change(&mut self, change: &Change) -> Result<()> {
        self.update(|own| {
            Command::Change(match change {
                Change::Attach(Constant(values)) => Change::Attach(Constant(values.slice(own.start, own.len()))),
                Change::Slice(all) => {
                    Change::Slice(all.start.saturating_sub(own.start)..all.end.saturating_sub(own.start))
                }
                alike => alike.clone(),
            })
        })
    }

    pub(crate) fn run<P: Pass>(&self, pass: &P) -> Result<P::Partial> {
        let pass = ByteBuf::from(encode(pass)?);
        let partials = self.ask_all(|_| Command::Pass(type_name::<P>().into(), pass.clone()))?;
        let mut merger = Merger::new(partials.len());
        partials.into_iter().for_each(|partial| merger.push(partial));
        merger.finish()
    }

    pub(crate) fn fetch(&self, program: &Program, rows: &[usize]) -> Result<Parts> {
        let found = self.ask::<Vec<Vec<Constant>>>(|_, range| {
            let [first, last] = [range.start, range.end].map(|bound| rows.partition_point(|&row| row < bound));
            let own = rows[first..last].iter().map(|row| row - range.start);
            (first < last).then(|| Command::Fetch(program.clone(), own.collect()))
        })?;
        Ok(found.into_iter().flatten().flatten().map(arrays).collect())
    }

    /// A shard of each part comes at a time, which bounds the messages.
    pub(crate) fn collect(&self, program: &Program) -> Result<Parts> {
        let mut parts = vec![Parts::new(); self.ranges.len()];
        for number in 0.. {
            let next =
                |part: usize, _: &_| (parts[part].len() == number).then(|| Command::Collect(program.clone(), number));
            let found = Vec::from_iter(self.ask::<Option<Vec<Constant>>>(next)?.into_iter().map(Option::flatten));
            if found.iter().all(Option::is_none) {
                break;
            }
            parts.iter_mut().zip(found).for_each(|(part, shard)| part.extend(shard.map(arrays)));
        }
        Ok(parts.concat())
    }

    /// The program's outputs as this machine's rows, and the claim on their memory.
    pub(crate) fn gathered(&self, program: &Program, purpose: &'static str) -> Result<(Shards, Option<Claim>)> {
        let Cluster { link, runtime, watch, .. } = &*self.cluster;
        link.warn(format!("{purpose} needs all rows at once, and runs on this machine alone"));
        let widths =
            (0..program.outputs.len()).map(|at| program.output_type(at).primitive_width().unwrap_or(size_of::<u128>()));
        let mut here = Shards::new(Vec::new(), runtime.on(Device::Cpu), watch.clone());
        let claim = here.make_room(purpose, self.rows() * widths.sum::<usize>())?;
        let shard =
            |arrays: Vec<arrow::array::ArrayRef>| Shard::new(Batch::of_arrays(arrays[0].len(), arrays), Device::Cpu);
        here.list.extend(self.collect(program)?.into_iter().map(shard));
        Ok((here, claim))
    }

    /// The set that tree commands are about.
    pub(crate) fn binned(&self, rows: &BinnedRows) -> Result<Remote> {
        let binned = self.sibling(Vec::new());
        self.ask_all::<()>(|first| Command::Bin { rows: rows.starting_at(first), into: binned.id })?;
        Ok(binned)
    }
}

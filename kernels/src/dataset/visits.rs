//! Takes work to every shard, wherever its rows are.

use rayon::prelude::*;

use super::shard::{Copies, Fetched};
use super::{Shard, Shards};
use crate::memory::Claim;
use crate::passes::{Merger, Pass, merge_in_order};
use crate::program::Runtime;
use crate::{Device, Error, Result};

/// It gets the shard's own runtime and the position of its first row. If it fails, it must leave the columns as they were.
pub(super) trait Work<T>: Fn(&Runtime, &mut Shard, usize) -> Result<T> + Sync {}
impl<T, F: Fn(&Runtime, &mut Shard, usize) -> Result<T> + Sync> Work<T> for F {}

#[derive(Clone, Copy)]
pub(super) struct Access<'a> {
    pub reads: &'a [usize],
    pub changes: bool,
}

struct Visit<'a, W> {
    runtime: &'a Runtime,
    access: Access<'a>,
    is_of_only_shard: bool,
    work: W,
}

impl<W> Visit<'_, W> {
    fn to<T>(&self, shard: &mut Shard, first_row: usize, copies: Option<Copies>) -> Result<T>
    where
        W: Work<T>,
    {
        let fetched = match copies {
            Some(copies) => shard.take_in(copies),
            None if shard.is_away => shard.copies(self.access.reads).map(|copies| shard.take_in(copies))?,
            None => Fetched::default(),
        };
        match (self.work)(&self.runtime.on(shard.device.clone()), shard, first_row) {
            Err(error) => {
                shard.put_back(fetched);
                Err(error)
            }
            // The work is done, so a failure from here on must not have it done again.
            Ok(result) => match shard.settle(fetched, self.access.changes, self.is_of_only_shard, self.runtime) {
                Err(error) if !error.is_device_full() => Err(error),
                _ => Ok(result),
            },
        }
    }
}

/// How many of the first shards are on different devices.
fn wave_size(shards: &[Shard]) -> usize {
    let ordinal = |shard: &Shard| shard.gpu().map(|gpu| gpu.ordinal());
    let repeats = |&at: &usize| shards[..at].iter().any(|earlier| ordinal(earlier) == ordinal(&shards[at]));
    (0..shards.len()).find(repeats).unwrap_or(shards.len())
}

/// Frees a GPU's memory, from its last shard on, until `is_enough` for the bytes freed so far. Returns whether any were.
fn evict(shards: &mut [Shard], device: &Device, runtime: &Runtime, is_enough: impl Fn(usize) -> bool) -> Result<bool> {
    let (Device::Gpu(gpu), mut freed) = (device, 0) else { return Ok(false) };
    for shard in shards.iter_mut().rev().filter(|shard| shard.gpu().is_some_and(|own| own.ordinal() == gpu.ordinal())) {
        if is_enough(freed) {
            break;
        }
        let had_workspace = shard.workspace.take().is_some();
        freed += shard.own_device_bytes().max(had_workspace.into());
        shard.leave_device(runtime)?;
    }
    Ok(freed > 0)
}

impl Shards {
    fn is_all_in_host_memory(&self) -> bool {
        !self.runtime.device.is_gpu() && !self.list.iter().any(|shard| shard.is_away)
    }

    fn first_rows(&self) -> Vec<usize> {
        self.list.iter().scan(0, |end, shard| Some(std::mem::replace(end, *end + shard.batch.rows))).collect()
    }

    /// One shard at a time for each device, while the next ones are fetched. `sink` gets the results in order.
    fn in_waves<T: Send>(&mut self, access: Access, work: impl Work<T>, mut sink: impl FnMut(T)) -> Result<()> {
        let (first_rows, runtime) = (self.first_rows(), &self.runtime);
        let visit = Visit { runtime, access, is_of_only_shard: self.list.len() == 1, work };
        let (mut start, mut ahead) = (0, Vec::<Option<Copies>>::new());
        while start < self.list.len() {
            self.watch.check()?;
            let size = wave_size(&self.list[start..]);
            let (wave, later) = self.list[start..].split_at_mut(size);
            let (next, mut copies) = (&later[..wave_size(later)], std::mem::take(&mut ahead));
            copies.resize_with(size, || None);
            let outcomes: Vec<Result<T>> = if size == 1 && !next.iter().any(|shard| shard.is_away) {
                vec![visit.to(&mut wave[0], first_rows[start], copies.pop().flatten())]
            } else {
                let visits = (wave, &first_rows[start..start + size], copies).into_par_iter();
                // What cannot be fetched now is tried again at its visit.
                let fetch = |shard: &Shard| shard.is_away.then(|| shard.copies(access.reads).ok()).flatten();
                let outcomes;
                (outcomes, ahead) = rayon::join(
                    || visits.map(|(shard, &first_row, copies)| visit.to(shard, first_row, copies)).collect(),
                    || next.par_iter().map(fetch).collect(),
                );
                outcomes
            };
            for (at, mut outcome) in (start..).zip(outcomes) {
                while let Err(Error::OutOfMemory { wanted, .. }) = outcome {
                    let had_copies = std::mem::take(&mut ahead).iter().any(Option::is_some);
                    let (device, (earlier, rest)) = (self.list[at].device.clone(), self.list.split_at_mut(at));
                    let (shard, later) = rest.split_at_mut(1);
                    let is_enough = |freed| freed >= wanted;
                    if !(had_copies
                        || evict(later, &device, runtime, is_enough)?
                        || evict(earlier, &device, runtime, is_enough)?)
                    {
                        break;
                    }
                    outcome = self.watch.check().and_then(|()| visit.to(&mut shard[0], first_rows[at], None));
                }
                sink(outcome?);
            }
            start += size;
        }
        Ok(())
    }

    pub(super) fn each_shard<T: Send>(&mut self, access: Access, work: impl Work<T>) -> Result<Vec<T>> {
        if !self.is_all_in_host_memory() {
            let mut results = Vec::new();
            return self.in_waves(access, work, |result| results.push(result)).map(|()| results);
        }
        let (first_rows, visit) =
            (self.first_rows(), Visit { runtime: &self.runtime, access, is_of_only_shard: false, work });
        let shards = self.list.par_iter_mut().zip(first_rows);
        shards.map(|(shard, first_row)| self.watch.check().and_then(|()| visit.to(shard, first_row, None))).collect()
    }

    /// Runs a pass over all rows, of which there must be some.
    pub(crate) fn run<P: Pass>(&mut self, pass: &P) -> Result<P::Partial> {
        if self.is_all_in_host_memory() {
            let (functions, watch) = (&*self.runtime.functions, &self.watch);
            return merge_in_order(&mut self.list, &|shard| watch.check().and_then(|()| pass.on_cpu(functions, shard)));
        }
        let work = |runtime: &Runtime, shard: &mut Shard, _| match &runtime.device {
            Device::Cpu => pass.on_cpu(&*runtime.functions, shard),
            Device::Gpu(gpu) => pass.on_gpu(gpu, &*runtime.functions, shard),
        };
        // Even a shard that is here may have to leave, and come back for its turn.
        let (reads, mut merger) = (
            if self.list.len() > 1 || self.list.iter().any(|shard| shard.is_away) {
                pass.columns_read()
            } else {
                Vec::new()
            },
            Merger::new(self.list.len()),
        );
        self.in_waves(Access { reads: &reads, changes: false }, work, |partial| merger.push(partial))?;
        merger.finish()
    }

    /// Has shards step down until the first device has room for something that needs all rows at once, or refuses that.
    pub(crate) fn make_room(&mut self, purpose: &'static str, needed: usize) -> Result<Option<Claim>> {
        let Device::Gpu(gpu) = &self.runtime.device else { return self.make_room_on_host(purpose, needed) };
        if needed > gpu.memory_limit() {
            return Err(Error::TooLarge { purpose, needed, limit: gpu.memory_limit(), is_on_gpu: true });
        }
        let wanted = needed + if self.list.len() > 1 { 3 * gpu.shard_bytes() } else { 0 };
        let movable = if self.list.len() > 1 { &mut self.list[..] } else { &mut [] };
        evict(movable, &self.runtime.device, &self.runtime, |_| gpu.room() >= wanted).map(|_| None)
    }

    pub(crate) fn make_room_on_host(&mut self, purpose: &'static str, needed: usize) -> Result<Option<Claim>> {
        let Some(host) = &self.runtime.host else { return Ok(None) };
        let (limit, mut shards) = (host.budget.limit(), self.list.iter_mut().rev());
        loop {
            match (host.budget.claim(needed), shards.next().filter(|_| needed <= limit)) {
                (Some(claim), _) => return Ok(Some(claim)),
                (None, Some(shard)) => shard.spill(&self.runtime)?,
                (None, None) => return Err(Error::TooLarge { purpose, needed, limit, is_on_gpu: false }),
            }
        }
    }
}

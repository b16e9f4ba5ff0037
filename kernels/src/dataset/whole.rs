//! The few things that need a column's rows all together: order statistics, rankings and permutations. Of a cluster's
//! rows, those columns come to this machine.

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use rayon::prelude::*;

use super::{Dataset, Shard, Shards, Store, join};
use crate::column::{Batch, Column, Indices, MOST_BATCH_ROWS};
use crate::memory::Claim;
use crate::neighbours::{Metric, Place, Points, Space};
use crate::program::{NodeId, Op, Program, Runtime, float_of_key, key_of_float};
use crate::ranking::Steps;
use crate::relational::{self, Site};
use crate::simd::{Real, with_real};
use crate::{Device, Error, Result};

/// With this many ranks to find, sorting is quicker than selecting.
const MANY_RANKS: usize = 32;
/// Keeps the offsets of lists and strings within 32 bits.
const MOST_JOINED_BYTES: usize = 1 << 28;

/// A row's value, and its key and its position before and after a round of sorting.
const SORTED_ROW_BYTES: usize = 32;
/// In the rows' order, in an index's, and in low precision.
const POINT_COPIES: usize = 3;
const QUANTILES: &str = "finding exact quantiles";
const RANKING: &str = "ranking the scores";

/// Puts the keys of these ranks, counted from `first`, where sorting would.
fn select(keys: &mut [i64], first: usize, ranks: &[u32]) {
    if ranks.len() > MANY_RANKS {
        keys.sort_unstable();
    } else if let Some(&middle) = ranks.get(ranks.len() / 2) {
        let (below, _, above) = keys.select_nth_unstable(middle as usize - first);
        select(below, first, &ranks[..ranks.len() / 2]);
        select(above, middle as usize + 1, &ranks[ranks.len() / 2 + 1..]);
    }
}

impl Shards {
    /// A program's outputs for one shard, on the first device.
    pub(crate) fn outputs(&self, program: &Program, shard: &Shard) -> Result<Batch> {
        self.watch.check()?;
        let batch = shard.batch.clone().ready_in(&program.columns_read(), &shard.device)?;
        program.run(&self.runtime.on(shard.device.clone()), &batch)?.ready_for(&self.runtime.device)
    }

    /// A program's outputs in all rows, on the device, and the claim on `row_bytes` for each row.
    pub(crate) fn joined(
        &mut self,
        program: &Program,
        purpose: &'static str,
        row_bytes: usize,
    ) -> Result<(Batch, Option<Claim>)> {
        let claim = self.make_room(purpose, self.rows() * row_bytes)?;
        if self.list.is_empty() {
            return Ok((Batch::of_arrays(0, join(program, &[])?), claim));
        }
        let parts = self.list.iter().map(|shard| self.outputs(program, shard)).collect::<Result<_>>()?;
        Ok((Batch::concat_on(self.site().map(|site| site.gpu), parts)?, claim))
    }

    pub(super) fn enlarge(&mut self, rows: usize) -> Result<()> {
        let size = |shard: &Shard| (shard.batch.rows, shard.batch.host_bytes() + shard.batch.device_bytes());
        let is_together = |shard: &Shard| shard.batch.is_ready_for(&self.runtime.device);
        if !self.list.iter().all(is_together)
            || !self.list.iter().rev().skip(1).any(|shard| 2 * shard.batch.rows <= rows)
        {
            return Ok(());
        }
        let most_bytes = self.site().map_or(MOST_JOINED_BYTES, |site| site.gpu.shard_bytes());
        let (mut groups, mut filled) = (Vec::<Vec<Shard>>::new(), (0, 0));
        for shard in std::mem::take(&mut self.list) {
            filled = (filled.0 + size(&shard).0, filled.1 + size(&shard).1);
            match groups.last_mut().filter(|_| filled.0 <= rows && filled.1 <= most_bytes) {
                Some(group) => group.push(shard),
                None => {
                    filled = size(&shard);
                    groups.push(vec![shard]);
                }
            }
        }
        let join = |group: Vec<Shard>| {
            let batch = Batch::concat_on(
                self.site().map(|site| site.gpu),
                group.into_iter().map(|shard| shard.batch).collect(),
            )?;
            let mut shard = Shard::new(batch, self.runtime.device.clone());
            shard.settle(Default::default(), true, false, &self.runtime).map(|()| shard)
        };
        self.list = match self.site() {
            Some(_) => groups.into_iter().map(join).collect::<Result<_>>()?,
            None => groups.into_par_iter().map(join).collect::<Result<_>>()?,
        };
        Ok(())
    }

    fn site(&self) -> Option<Site<'_>> {
        let Device::Gpu(gpu) = &self.runtime.device else { return None };
        Some(Site { gpu, functions: &*self.runtime.functions })
    }

    /// Each program has one output.
    fn values_by_rank(&mut self, wanted: Vec<(Program, Vec<u32>)>) -> Result<Vec<Vec<f64>>> {
        if self.site().is_some() {
            return wanted.into_iter().map(|(program, ranks)| self.values_by_rank_on_gpu(program, ranks)).collect();
        }
        let bytes = self.rows() * size_of::<i64>();
        let _first = self.make_room(QUANTILES, bytes)?;
        // As many more columns as there is memory for are worked on at the same time.
        let another = |_| self.runtime.host.as_ref().map_or(Some(None), |host| host.budget.claim(bytes).map(Some));
        let others = Vec::from_iter((1..rayon::current_num_threads()).map_while(another));
        let of_column = |(program, ranks): &(Program, Vec<u32>)| {
            let mut keys = Vec::with_capacity(self.rows());
            for shard in &self.list {
                let column = self.outputs(program, shard)?.arrays()?.remove(0);
                with_real!(column.data_type(), T => {
                    keys.extend(T::or_nan(&column).iter().filter(|x| !x.is_nan()).map(|&x| key_of_float(Into::<f64>::into(x))))
                });
            }
            select(&mut keys, 0, ranks);
            Ok(ranks.iter().map(|&rank| float_of_key(keys[rank as usize])).collect())
        };
        let turns = wanted
            .chunks(1 + others.len())
            .map(|columns| columns.par_iter().map(of_column).collect::<Result<Vec<_>>>());
        Ok(turns.collect::<Result<Vec<_>>>()?.concat())
    }

    fn values_by_rank_on_gpu(&mut self, Program { mut graph, outputs }: Program, ranks: Vec<u32>) -> Result<Vec<f64>> {
        let is_nan = graph.add(Op::Call("isnan".into()), &outputs, DataType::Boolean);
        let is_number = graph.add(Op::Not, &[is_nan], DataType::Boolean);
        let number = graph.only_if(is_number, outputs[0]);
        let values = self.joined(&graph.program(&[number]), QUANTILES, SORTED_ROW_BYTES)?.0;
        let found = relational::values_by_rank(self.site().expect("it is on a GPU"), &values, ranks)?;
        Ok(cast(&found, &DataType::Float64)?.as_primitive::<Float64Type>().values().to_vec())
    }

    fn steps(&mut self, program: &Program) -> Result<Steps> {
        let (Batch { rows, columns }, _claim) = self.joined(program, RANKING, SORTED_ROW_BYTES)?;
        match self.site() {
            Some(site) => relational::steps(site, [columns[0].device()?.clone(), columns[1].device()?.clone()], rows),
            None => Ok(Steps::of(
                f64::slice(columns[0].host()?).iter().copied().zip(columns[1].host()?.as_boolean().values()),
            )),
        }
    }

    fn areas(&mut self, program: &Program) -> Result<[Option<f64>; 2]> {
        if self.site().is_none() {
            return Ok(self.steps(program)?.areas());
        }
        let Batch { rows, columns } = self.joined(program, RANKING, SORTED_ROW_BYTES)?.0;
        let site = self.site().expect("just seen");
        relational::areas_of_all(site, [columns[0].device()?.clone(), columns[1].device()?.clone()], rows)
    }
}

impl Dataset {
    /// `work` gets rows of this machine, and the program for `nodes` over them.
    fn on_one_machine<T>(
        &mut self,
        nodes: &[NodeId],
        purpose: &'static str,
        work: impl FnOnce(&mut Shards, Program) -> Result<T>,
    ) -> Result<T> {
        let program = self.program(nodes);
        match &mut self.store {
            Store::Here(shards) => work(shards, program),
            Store::Away(remote) => {
                let (mut gathered, _claim) = remote.gathered(&program, purpose)?;
                work(&mut gathered, self.graph.extract(nodes, |id| nodes.iter().position(|&node| node == id)))
            }
        }
    }

    /// For each float node, the values at some positions of its ascending order. NULL and NaN have
    /// none, and the positions ascend without repeats.
    pub fn values_by_rank(&mut self, wanted: Vec<(NodeId, Vec<u32>)>) -> Result<Vec<Vec<f64>>> {
        let (mut found, at_once) = (Vec::new(), if let Store::Here(_) = self.store { usize::MAX } else { 1 });
        for wanted in wanted.chunks(at_once) {
            let nodes = Vec::from_iter(wanted.iter().map(|own| own.0));
            found.extend(self.on_one_machine(&nodes, QUANTILES, |shards, Program { graph, outputs }| {
                let each = outputs.iter().zip(wanted).map(|(&output, own)| (graph.program(&[output]), own.1.clone()));
                shards.values_by_rank(each.collect())
            })?);
        }
        Ok(found)
    }

    /// `score` is a Float64 and `is_positive` a Boolean, and neither is NULL or NaN.
    pub fn steps(&mut self, score: NodeId, is_positive: NodeId) -> Result<Steps> {
        self.on_one_machine(&[score, is_positive], RANKING, |shards, program| shards.steps(&program))
    }

    /// As [`Steps::areas`], with nothing else brought to the host.
    pub fn areas(&mut self, score: NodeId, is_positive: NodeId) -> Result<[Option<f64>; 2]> {
        self.on_one_machine(&[score, is_positive], RANKING, |shards, program| shards.areas(&program))
    }

    /// The values of `nodes` on the host, and the claim on `row_bytes` there for each row.
    pub fn on_host(
        &mut self,
        nodes: &[NodeId],
        purpose: &'static str,
        row_bytes: usize,
    ) -> Result<(Vec<ArrayRef>, Option<Claim>)> {
        self.on_one_machine(nodes, purpose, |shards, program| {
            let claim = shards.make_room_on_host(purpose, shards.rows() * row_bytes)?;
            let parts = shards.list.iter().map(|shard| shards.outputs(&program, shard)?.fetch(&shards.runtime.device));
            Ok((join(&program, &parts.collect::<Result<Vec<_>>>()?)?, claim))
        })
    }

    /// `nodes`, which are floats of one type without NULLs, as points on one device. Work on them will take `row_bytes`
    /// for each row, beside their copies.
    pub fn points(
        &mut self,
        nodes: &[NodeId],
        metric: Metric,
        purpose: &'static str,
        row_bytes: usize,
    ) -> Result<(Points, Place, Option<Claim>)> {
        let is_single = *self.graph.data_type(nodes[0]) == DataType::Float32;
        let space = Space { metric, is_single, features: nodes.len() };
        if self.rows() > MOST_BATCH_ROWS {
            return Err(Error::Data(format!("{purpose} takes at most {MOST_BATCH_ROWS} rows")));
        }
        self.on_one_machine(nodes, purpose, |shards, program| {
            let claim =
                shards.make_room(purpose, shards.rows() * (POINT_COPIES * 8 * space.row_words() + row_bytes))?;
            let place = Place { device: shards.runtime.device.clone(), watch: shards.watch.clone() };
            let (mut points, mut first) = (Points::zeros(&place, space, shards.rows())?, 0);
            for shard in &shards.list {
                let Batch { rows, columns } = shards.outputs(&program, shard)?;
                points.fill(&place, first, &columns, rows)?;
                first += rows;
            }
            Ok((points, place, claim))
        })
    }

    /// The same rows as one shard that stays in memory, with only what `nodes` are computed from.
    pub fn into_one_shard(mut self, nodes: &[NodeId], purpose: &'static str) -> Result<(Dataset, Option<Claim>)> {
        let kept = self.kept_inputs(nodes);
        let widths = kept.iter().map(|&node| self.graph.data_type(node).primitive_width().unwrap_or(size_of::<u128>()));
        let row_bytes = widths.sum();
        let (store, claim) = self.on_one_machine(&kept, purpose, |shards, program| {
            let ((batch, claim), runtime) =
                (shards.joined(&program, purpose, row_bytes)?, Runtime { host: None, ..shards.runtime.clone() });
            Ok((Store::here(vec![Shard::new(batch, runtime.device.clone())], runtime, shards.watch.clone()), claim))
        })?;
        Ok((Dataset::new(self.graph, &kept, store), claim))
    }

    /// For a dataset of one shard: the same, but with a kept node's values in the order of a kept
    /// UInt32 permutation of the rows.
    pub fn permuted(&self, node: NodeId, order: NodeId) -> Result<Dataset> {
        let (mut fork, at, order) = (self.fork(), self.resident[&node], self.resident[&order]);
        let Store::Here(Shards { runtime, list, .. }) = &mut fork.store else {
            return Err(Error::Internal("a cluster's rows cannot be permuted".into()));
        };
        let batch = &mut list[0].batch;
        batch.columns[at] = match &runtime.device {
            Device::Gpu(gpu) => {
                let order = Indices { column: batch.columns[order].device()?.clone(), count: batch.rows };
                order.of(gpu, vec![batch.columns[at].clone()])?.columns.remove(0)
            }
            Device::Cpu => {
                Column::Host(arrow::compute::take(batch.columns[at].host()?, batch.columns[order].host()?, None)?)
            }
        };
        Ok(fork)
    }
}

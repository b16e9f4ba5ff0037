//! The few things that need a column's rows all together: order statistics, rankings and permutations.

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use rayon::prelude::*;

use super::{Access, Dataset, Shard, join};
use crate::column::Batch;
use crate::memory::Claim;
use crate::program::{NodeId, Op, Program, Runtime, float_of_key, key_of_float};
use crate::ranking::Steps;
use crate::relational::{self, Site};
use crate::simd::{Real, with_real};
use crate::{Device, Result};

/// With this many ranks to find, sorting is quicker than selecting.
const MANY_RANKS: usize = 32;
/// Keeps the offsets of lists and strings within 32 bits.
const MOST_JOINED_BYTES: usize = 1 << 28;

/// A row's value, and its key and its position before and after a round of sorting.
const SORTED_ROW_BYTES: usize = 32;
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

impl Dataset {
    /// A program's outputs for one shard, on the dataset's own device.
    fn outputs(&self, program: &Program, shard: &Shard) -> Result<Batch> {
        self.watch.check()?;
        let batch = shard.batch.clone().ready_in(&program.columns_read(), &shard.device)?;
        program.run(&self.runtime.on(shard.device.clone()), &batch)?.ready_for(&self.runtime.device)
    }

    /// The values of `nodes` in all rows, on the device, and the claim on `row_bytes` for each row.
    fn joined(&mut self, nodes: &[NodeId], purpose: &'static str, row_bytes: usize) -> Result<(Batch, Option<Claim>)> {
        let (program, claim) = (self.program(nodes), self.make_room(purpose, self.rows() * row_bytes)?);
        if self.shards.is_empty() {
            return Ok((Batch::of_arrays(0, join(&program, &[])?), claim));
        }
        let parts = self.shards.iter().map(|shard| self.outputs(&program, shard)).collect::<Result<_>>()?;
        Ok((Batch::concat_on(self.site().map(|site| site.gpu), parts)?, claim))
    }

    /// Joins shards until they have about `rows`, for work whose cost for each shard would outweigh that of fewer.
    pub fn enlarge_shards(&mut self, rows: usize) -> Result<()> {
        let size = |shard: &Shard| (shard.batch.rows, shard.batch.host_bytes() + shard.batch.device_bytes());
        let is_together = |shard: &Shard| shard.batch.is_ready_for(&self.runtime.device);
        if !self.shards.iter().all(is_together)
            || !self.shards.iter().rev().skip(1).any(|shard| 2 * shard.batch.rows <= rows)
        {
            return Ok(());
        }
        let most_bytes = self.site().map_or(MOST_JOINED_BYTES, |site| site.gpu.shard_bytes());
        let (mut groups, mut filled) = (Vec::<Vec<Shard>>::new(), (0, 0));
        for shard in std::mem::take(&mut self.shards) {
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
        self.shards = match self.site() {
            Some(_) => groups.into_iter().map(join).collect::<Result<_>>()?,
            None => groups.into_par_iter().map(join).collect::<Result<_>>()?,
        };
        Ok(())
    }

    fn site(&self) -> Option<Site<'_>> {
        let Device::Gpu(gpu) = &self.runtime.device else { return None };
        Some(Site { gpu, functions: &*self.runtime.functions })
    }

    /// For each float node, the values at some positions of its ascending order. NULL and NaN have
    /// none, and the positions ascend without repeats.
    pub fn values_by_rank(&mut self, wanted: Vec<(NodeId, Vec<u32>)>) -> Result<Vec<Vec<f64>>> {
        if self.site().is_none() {
            let bytes = self.rows() * size_of::<i64>();
            let _first = self.make_room(QUANTILES, bytes)?;
            // As many more columns as there is memory for are worked on at the same time.
            let another = |_| self.runtime.host.as_ref().map_or(Some(None), |host| host.budget.claim(bytes).map(Some));
            let others = Vec::from_iter((1..rayon::current_num_threads()).map_while(another));
            let of_column = |(node, ranks): &(NodeId, Vec<u32>)| {
                let (program, mut keys) = (self.program(&[*node]), Vec::with_capacity(self.rows()));
                for shard in &self.shards {
                    let column = self.outputs(&program, shard)?.arrays()?.remove(0);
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
            return Ok(turns.collect::<Result<Vec<_>>>()?.concat());
        }
        let of_column = |(node, ranks): (NodeId, Vec<u32>)| {
            let is_nan = self.graph.add(Op::Call("isnan".into()), &[node], DataType::Boolean);
            let is_number = self.graph.add(Op::Not, &[is_nan], DataType::Boolean);
            let number = self.graph.only_if(is_number, node);
            let values = self.joined(&[number], QUANTILES, SORTED_ROW_BYTES)?.0;
            let found = relational::values_by_rank(self.site().expect("just seen"), &values, ranks)?;
            Ok(cast(&found, &DataType::Float64)?.as_primitive::<Float64Type>().values().to_vec())
        };
        wanted.into_iter().map(of_column).collect()
    }

    /// `score` is a Float64 and `is_positive` a Boolean, and neither is NULL or NaN.
    pub fn steps(&mut self, score: NodeId, is_positive: NodeId) -> Result<Steps> {
        let (Batch { rows, columns }, _claim) = self.joined(&[score, is_positive], RANKING, SORTED_ROW_BYTES)?;
        match self.site() {
            Some(site) => relational::steps(site, [columns[0].device()?.clone(), columns[1].device()?.clone()], rows),
            None => Ok(Steps::of(
                f64::slice(columns[0].host()?).iter().copied().zip(columns[1].host()?.as_boolean().values()),
            )),
        }
    }

    /// As [`Steps::areas`], with nothing else brought to the host.
    pub fn areas(&mut self, score: NodeId, is_positive: NodeId) -> Result<[Option<f64>; 2]> {
        if self.site().is_none() {
            return Ok(self.steps(score, is_positive)?.areas());
        }
        let Batch { rows, columns } = self.joined(&[score, is_positive], RANKING, SORTED_ROW_BYTES)?.0;
        let site = self.site().expect("just seen");
        relational::areas_of_all(site, [columns[0].device()?.clone(), columns[1].device()?.clone()], rows)
    }

    /// A node for values that the host has made, one for each row. It must not reach a stored program.
    pub fn attach(&mut self, values: ArrayRef) -> Result<NodeId> {
        let node = self.graph.input(usize::MAX, values.data_type().clone());
        self.each_shard(Access { reads: &[], changes: true }, |runtime, shard, first| {
            let part = Batch::of_arrays(shard.batch.rows, [values.slice(first, shard.batch.rows)]);
            shard.batch.columns.extend(part.ready_for(&runtime.device)?.columns);
            Ok(())
        })?;
        self.resident.insert(node, self.width);
        self.width += 1;
        Ok(node)
    }

    /// The same rows as one shard that stays in memory, with only what `nodes` are computed from.
    pub fn into_one_shard(mut self, nodes: &[NodeId], purpose: &'static str) -> Result<(Dataset, Option<Claim>)> {
        let kept = self.kept_inputs(nodes);
        let widths = kept.iter().map(|&node| self.graph.data_type(node).primitive_width().unwrap_or(size_of::<u128>()));
        let (batch, claim) = self.joined(&kept, purpose, widths.sum())?;
        let (shard, runtime) = (Shard::new(batch, self.runtime.device.clone()), Runtime { host: None, ..self.runtime });
        Ok((Dataset::new(self.graph, &kept, vec![shard], runtime, self.watch), claim))
    }

    /// For a dataset of one shard: the same, but with a kept node's values in the order of a kept
    /// UInt32 permutation of the rows.
    pub fn permuted(&self, node: NodeId, order: NodeId) -> Result<Dataset> {
        let (mut fork, at) = (self.fork(), self.resident[&node]);
        let (batch, order) = (&mut fork.shards[0].batch, self.resident[&order]);
        batch.columns[at] = match self.site() {
            Some(site) => {
                let order =
                    crate::column::Indices { column: batch.columns[order].device()?.clone(), count: batch.rows };
                order.of(site.gpu, vec![batch.columns[at].clone()])?.columns.remove(0)
            }
            None => crate::column::Column::Host(arrow::compute::take(
                batch.columns[at].host()?,
                batch.columns[order].host()?,
                None,
            )?),
        };
        Ok(fork)
    }
}

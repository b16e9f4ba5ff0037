//! The few things that need a column's rows all together: order statistics, rankings and permutations.

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use rayon::prelude::*;

use super::{Dataset, Shard, join};
use crate::column::Batch;
use crate::program::{NodeId, Op, float_of_key, key_of_float};
use crate::ranking::Steps;
use crate::relational::{self, Site};
use crate::simd::{Real, with_real};
use crate::{Device, Result};

/// With this many ranks to find, sorting is quicker than selecting.
const MANY_RANKS: usize = 32;
/// Keeps the offsets of lists and strings within 32 bits.
const MOST_JOINED_BYTES: usize = 1 << 28;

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
    /// The values of `nodes` in all rows, on the device.
    fn joined(&self, nodes: &[NodeId]) -> Result<Batch> {
        let program = self.program(nodes);
        if self.shards.is_empty() {
            return Ok(Batch::of_arrays(0, join(&program, &[])?));
        }
        let parts =
            self.shards.iter().map(|shard| self.watch.check().and_then(|()| program.run(&self.runtime, &shard.batch)));
        Batch::concat_on(self.site().map(|site| site.gpu), parts.collect::<Result<_>>()?)
    }

    /// Joins shards until they have about `rows`, for work whose cost for each shard would outweigh that of fewer.
    pub fn enlarge_shards(&mut self, rows: usize) -> Result<()> {
        let (mut groups, mut filled) = (Vec::<Vec<Batch>>::new(), (0, 0));
        for Shard { batch, .. } in std::mem::take(&mut self.shards) {
            filled = (filled.0 + batch.rows, filled.1 + batch.host_bytes());
            match groups.last_mut().filter(|_| filled.0 <= rows && filled.1 <= MOST_JOINED_BYTES) {
                Some(group) => group.push(batch),
                None => {
                    filled = (batch.rows, batch.host_bytes());
                    groups.push(vec![batch]);
                }
            }
        }
        let join = |group| Batch::concat_on(self.site().map(|site| site.gpu), group);
        let batches = match self.site() {
            Some(_) => groups.into_iter().map(join).collect::<Result<_>>()?,
            None => groups.into_par_iter().map(join).collect::<Result<_>>()?,
        };
        self.set_batches(batches);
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
            let of_column = |(node, ranks): (NodeId, Vec<u32>)| {
                let (program, mut keys) = (self.program(&[node]), Vec::with_capacity(self.rows()));
                for shard in &self.shards {
                    let column =
                        self.watch.check().and_then(|()| program.run(&self.runtime, &shard.batch)?.arrays())?.remove(0);
                    with_real!(column.data_type(), T => {
                        keys.extend(T::or_nan(&column).iter().filter(|x| !x.is_nan()).map(|&x| key_of_float(Into::<f64>::into(x))))
                    });
                }
                select(&mut keys, 0, &ranks);
                Ok(ranks.iter().map(|&rank| float_of_key(keys[rank as usize])).collect())
            };
            return wanted.into_par_iter().map(of_column).collect();
        }
        let of_column = |(node, ranks): (NodeId, Vec<u32>)| {
            let is_nan = self.graph.add(Op::Call("isnan".into()), &[node], DataType::Boolean);
            let is_number = self.graph.add(Op::Not, &[is_nan], DataType::Boolean);
            let number = self.graph.only_if(is_number, node);
            let found = relational::values_by_rank(self.site().expect("just seen"), &self.joined(&[number])?, ranks)?;
            Ok(cast(&found, &DataType::Float64)?.as_primitive::<Float64Type>().values().to_vec())
        };
        wanted.into_iter().map(of_column).collect()
    }

    /// `score` is a Float64 and `is_positive` a Boolean, and neither is NULL or NaN.
    pub fn steps(&self, score: NodeId, is_positive: NodeId) -> Result<Steps> {
        let Batch { rows, columns } = self.joined(&[score, is_positive])?;
        match self.site() {
            Some(site) => relational::steps(site, [columns[0].device()?.clone(), columns[1].device()?.clone()], rows),
            None => Ok(Steps::of(
                f64::slice(columns[0].host()?).iter().copied().zip(columns[1].host()?.as_boolean().values()),
            )),
        }
    }

    /// As [`Steps::areas`], with nothing else brought to the host.
    pub fn areas(&self, score: NodeId, is_positive: NodeId) -> Result<[Option<f64>; 2]> {
        let Some(site) = self.site() else { return Ok(self.steps(score, is_positive)?.areas()) };
        let Batch { rows, columns } = self.joined(&[score, is_positive])?;
        relational::areas_of_all(site, [columns[0].device()?.clone(), columns[1].device()?.clone()], rows)
    }

    /// A node for values that the host has made, one for each row. It must not reach a stored program.
    pub fn attach(&mut self, values: ArrayRef) -> Result<NodeId> {
        let (node, mut first) = (self.graph.input(usize::MAX, values.data_type().clone()), 0);
        for shard in &mut self.shards {
            let mut part = Batch::of_arrays(shard.batch.rows, [values.slice(first, shard.batch.rows)]);
            if let Device::Gpu(gpu) = &self.runtime.device {
                part = part.upload(gpu)?;
            }
            shard.batch.columns.extend(part.columns);
            first += part.rows;
        }
        self.resident.insert(node, self.width);
        self.width += 1;
        Ok(node)
    }

    /// The same rows as one shard, with only what `nodes` are computed from.
    pub fn in_one_shard(&self, nodes: &[NodeId]) -> Result<Dataset> {
        let kept = self.kept_inputs(nodes);
        Ok(Dataset::new(self.graph.clone(), &kept, vec![self.joined(&kept)?], self.runtime.clone(), self.watch.clone()))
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

//! The rows that a solver sees. It names values by the nodes of a graph, sends a [`Pass`], and
//! gets the merged result; where the rows are and how they are split is this module's business.

mod keeper;
mod shard;
mod visits;
mod whole;

use arrow::array::{Array, ArrayRef, new_empty_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::concat;
use arrow::datatypes::DataType;
pub use keeper::Keeper;
pub use shard::Shard;
use visits::Access;

use crate::column::Batch;
use crate::passes::Features;
use crate::program::{Graph, NodeId, NodeMap, Op, Program, Runtime};
use crate::watch::Watch;
use crate::{Device, Result};

pub struct Dataset {
    pub graph: Graph,
    runtime: Runtime,
    shards: Vec<Shard>,
    /// The column of every shard that holds a node's values.
    resident: NodeMap<usize>,
    width: usize,
    /// In the last fit: what is read beside the settled nodes.
    last_reads: Option<Vec<NodeId>>,
    pub watch: Watch,
}

impl Dataset {
    /// The shards' columns are the values of `columns`. Once `watch` is cancelled, passes fail.
    pub fn new(graph: Graph, columns: &[NodeId], mut shards: Vec<Shard>, runtime: Runtime, watch: Watch) -> Dataset {
        shards.retain(|shard| shard.batch.rows > 0);
        let resident = columns.iter().copied().zip(0..).collect();
        Dataset { graph, runtime, shards, resident, width: columns.len(), last_reads: None, watch }
    }

    pub fn rows(&self) -> usize {
        self.shards.iter().map(|shard| shard.batch.rows).sum()
    }

    /// The same rows and graph, to go another way with. It shares their memory.
    pub fn fork(&self) -> Dataset {
        Dataset {
            graph: self.graph.clone(),
            runtime: self.runtime.clone(),
            shards: self.shards.iter().map(Shard::fork).collect(),
            resident: self.resident.clone(),
            width: self.width,
            last_reads: None,
            watch: self.watch.clone(),
        }
    }

    /// Forgets the nodes that `work` adds, and frees those of them that it keeps.
    pub fn scratch<T>(&mut self, work: impl FnOnce(&mut Dataset) -> T) -> T {
        let (nodes, last_reads) = (self.graph.len(), self.last_reads.take());
        let outcome = work(self);
        let added = Vec::from_iter(self.resident.keys().copied().filter(|node| node.index() >= nodes));
        added.into_iter().for_each(|node| self.release(node));
        self.graph.truncate(nodes);
        self.last_reads = last_reads;
        outcome
    }

    /// Keeps the nodes that `work` adds and returns, and forgets how they are computed. They must not reach a stored program.
    pub fn detached(
        &mut self,
        count: usize,
        of: DataType,
        work: impl FnOnce(&mut Graph) -> Vec<NodeId>,
    ) -> Result<Vec<NodeId>> {
        let kept = Vec::from_iter((0..count).map(|_| self.graph.input(usize::MAX, of.clone())));
        self.scratch(|dataset| {
            let computed = work(&mut dataset.graph);
            dataset.keep(&computed)?;
            kept.iter().zip(computed).try_for_each(|(&node, other)| dataset.stand_in(node, other))
        })?;
        Ok(kept)
    }

    /// From now on `node` has the values of `other`, whatever the graph says.
    pub fn stand_in(&mut self, node: NodeId, other: NodeId) -> Result<()> {
        let column = self.column(other)?;
        self.resident.remove(&other);
        self.resident.insert(node, column);
        Ok(())
    }

    /// The values of `nodes`, as a shard for each of its own.
    pub fn shards_of(&self, nodes: &[NodeId]) -> Result<Vec<Shard>> {
        let mut fork = self.fork();
        fork.keep_only(nodes).map(|()| fork.shards)
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// In the last fit the dataset gives its rows up, so that each batch is freed once it has been read.
    /// They come from wherever they are.
    pub(crate) fn take_batches(&mut self) -> Vec<Batch> {
        match self.last_reads {
            Some(_) => self.shards.drain(..).map(|shard| shard.batch).collect(),
            None => self.shards.iter().map(|shard| shard.batch.clone()).collect(),
        }
    }

    pub(crate) fn program(&self, nodes: &[NodeId]) -> Program {
        self.graph.extract(nodes, |id| self.resident.get(&id).copied())
    }

    /// What a pass needs to read `nodes`. `weight` must be Float64, without NULLs.
    pub fn features(&mut self, nodes: &[NodeId], weight: Option<NodeId>) -> Result<Features> {
        if self.runtime.device.is_gpu() {
            // Every pass would have to make columns of these anyway.
            self.keep(&self.nearest(nodes, |graph, id| {
                graph.is_on_host(id)
                    || matches!(
                        graph[id].op,
                        Op::Output(_) | Op::Category(_) | Op::Element { .. } | Op::Terms(_) | Op::OneHot(_)
                    )
            }))?;
        }
        let weight = weight.map(|weight| self.column(weight)).transpose()?;
        Ok(Features { program: self.program(nodes), weight })
    }

    /// Promises that from now on, only the nodes last settled or written out, and these, will be read.
    pub fn begin_last_fit(&mut self, also_read: Vec<NodeId>) {
        self.last_reads = Some(also_read);
    }

    /// Adds to that promise.
    pub fn also_read(&mut self, node: NodeId) {
        self.last_reads.iter_mut().for_each(|reads| reads.push(node));
    }

    /// Prepares for many passes over `nodes`: keeps whatever costs more to compute than to read.
    /// Columns may move, so passes made before this must be made again.
    pub fn settle(&mut self, nodes: &[NodeId]) -> Result<()> {
        self.move_on_to(self.nearest(nodes, |graph, id| {
            let cheap = matches!(graph[id].op, Op::Scale(_) | Op::Cast(_) | Op::Indicator(_));
            !cheap || graph.is_on_host(id)
        }))
    }

    /// For very many passes over settled, rescaled columns. A kernel rescales for free as it loads,
    /// but the CPU would copy each block to do so.
    pub fn write_out(&mut self, nodes: &[NodeId]) -> Result<()> {
        let replaces_as_many = self.last_reads.is_some() && self.kept_inputs(nodes).len() >= nodes.len();
        match self.runtime.device {
            Device::Cpu if replaces_as_many => self.move_on_to(nodes.to_vec()),
            _ => Ok(()),
        }
    }

    /// Keeps `kept`. In the last fit, they take the memory of the old columns, shard by shard.
    fn move_on_to(&mut self, mut kept: Vec<NodeId>) -> Result<()> {
        let Some(also_read) = &self.last_reads else {
            return self.keep(&kept);
        };
        kept.extend(self.kept_inputs(also_read));
        kept.sort_unstable();
        kept.dedup();
        self.keep_only(&kept)
    }

    /// Computes distinct nodes, and gives up all other columns.
    pub fn keep_only(&mut self, kept: &[NodeId]) -> Result<()> {
        let program = self.program(kept);
        self.each_shard(Access { reads: &program.columns_read(), changes: true }, |runtime, shard, _| {
            shard.batch = program.run(runtime, &shard.batch)?;
            Ok(())
        })?;
        (self.resident, self.width) = (kept.iter().copied().zip(0..).collect(), kept.len());
        Ok(())
    }

    fn kept_inputs(&self, nodes: &[NodeId]) -> Vec<NodeId> {
        self.nearest(nodes, |_, _| false)
    }

    /// The kept or `wanted` nodes that `nodes` can be computed from.
    fn nearest(&self, nodes: &[NodeId], wanted: fn(&Graph, NodeId) -> bool) -> Vec<NodeId> {
        let stop = |id| self.resident.contains_key(&id) || wanted(&self.graph, id);
        let mut nearest = self.graph.reachable(nodes, stop);
        nearest.retain(|&id| stop(id));
        nearest
    }

    /// Computes `nodes` once and keeps them as columns.
    pub fn keep(&mut self, nodes: &[NodeId]) -> Result<()> {
        let absent = |id: &NodeId| !self.resident.contains_key(id);
        let absent: Vec<NodeId> = nodes.iter().copied().filter(absent).collect();
        if absent.is_empty() {
            return Ok(());
        }
        let program = self.program(&absent);
        self.each_shard(Access { reads: &program.columns_read(), changes: true }, |runtime, shard, _| {
            let computed = program.run(runtime, &shard.batch)?;
            shard.batch.columns.extend(computed.columns);
            Ok(())
        })?;
        self.resident.extend(absent.iter().copied().zip(self.width..));
        self.width += absent.len();
        Ok(())
    }

    /// Keeps a node, and returns the column by which a pass reads it.
    pub fn column(&mut self, node: NodeId) -> Result<usize> {
        self.keep(&[node])?;
        Ok(self.resident[&node])
    }

    /// Frees a kept node. Other columns move, so passes made before this must be made again.
    pub fn release(&mut self, node: NodeId) {
        let Some(freed) = self.resident.remove(&node) else {
            return;
        };
        self.width -= 1;
        let moved = self.resident.values_mut().filter(|column| **column == self.width);
        moved.for_each(|column| *column = freed);
        for shard in &mut self.shards {
            shard.batch.columns.swap_remove(freed);
        }
    }

    pub fn clear_workspaces(&mut self) {
        self.shards.iter_mut().for_each(|shard| (shard.workspace, shard.reported) = (None, Vec::new()));
    }

    /// Whether a column that `nodes` read has NULLs, as far as is known without a pass.
    pub fn may_read_nulls(&self, nodes: &[NodeId]) -> bool {
        let columns = self.program(nodes).columns_read();
        let has_nulls = |shard: &Shard| columns.iter().any(|&c| shard.batch.columns[c].may_have_nulls());
        self.shards.iter().any(has_nulls)
    }

    /// Replaces each shard's rows, so that only those that are being worked on ever exist twice.
    fn pick_rows(&mut self, pick: impl Fn(&Runtime, &Batch, usize) -> Result<Batch> + Sync) -> Result<()> {
        self.each_shard(
            Access { reads: &Vec::from_iter(0..self.width), changes: true },
            |runtime, shard, first_row| {
                (shard.batch, shard.workspace) = (pick(runtime, &shard.batch, first_row)?, None);
                Ok(())
            },
        )?;
        self.shards.retain(|shard| shard.batch.rows > 0);
        Ok(())
    }

    /// Keeps only the rows where `condition` is true.
    pub fn filter(&mut self, condition: NodeId) -> Result<()> {
        let program = self.program(&[condition]);
        self.pick_rows(|runtime, batch, _| batch.filter(&runtime.device, &program.run(runtime, batch)?.columns[0]))
    }

    /// Keeps only the rows whose positions are in `range`.
    pub fn slice(&mut self, range: std::ops::Range<usize>) -> Result<()> {
        self.pick_rows(|runtime, batch, first| {
            batch.filter_by_bits(
                &runtime.device,
                BooleanBuffer::collect_bool(batch.rows, |row| range.contains(&(first + row))),
            )
        })
    }

    /// About one row in `step`, with only the columns that `nodes` read.
    pub fn sample(&self, nodes: &[NodeId], step: usize) -> Result<Dataset> {
        let kept = self.kept_inputs(nodes);
        let columns: Vec<usize> = kept.iter().map(|id| self.resident[id]).collect();
        let shards = self.shards.iter().map(|shard| shard.project(&columns)).collect();
        let mut sample = Dataset::new(self.graph.clone(), &kept, shards, self.runtime.clone(), self.watch.clone());
        sample.pick_rows(|runtime, batch, _| batch.thinned(&runtime.device, step)).map(|()| sample)
    }

    /// A few rows, given in ascending order, with only what the program for `nodes` reads, ready for `to`.
    pub(crate) fn taken(&self, nodes: &[NodeId], mut rows: &[usize], to: &Device) -> Result<(Program, Vec<Batch>)> {
        let program = self.program(nodes);
        let (read, mut batches, mut first) = (program.columns_read(), Vec::new(), 0);
        for Shard { batch, device, .. } in &self.shards {
            let (here, later) = rows.split_at(rows.partition_point(|&row| row < first + batch.rows));
            if !here.is_empty() {
                let indices = here.iter().map(|&row| (row - first) as u32).collect();
                let columns = batch.project(&read).ready_for(&Device::Cpu)?;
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

    /// The values of `nodes` in a few rows, given in ascending order, on the host.
    pub fn fetch(&self, nodes: &[NodeId], rows: &[usize]) -> Result<Vec<ArrayRef>> {
        let (program, batches) = self.taken(nodes, rows, &self.runtime.device)?;
        let values = |batch| program.run(&self.runtime, batch)?.fetch(&self.runtime.device);
        join(&program, &batches.iter().map(values).collect::<Result<Vec<_>>>()?)
    }

    /// The values of `nodes` in all rows, on the host.
    pub fn collect(&mut self, nodes: &[NodeId]) -> Result<Vec<ArrayRef>> {
        let program = self.program(nodes);
        let parts = self
            .each_shard(Access { reads: &program.columns_read(), changes: false }, |runtime, shard, _| {
                program.run(runtime, &shard.batch)?.fetch(&runtime.device)
            })?;
        join(&program, &parts)
    }
}

fn join(program: &Program, parts: &[Vec<ArrayRef>]) -> Result<Vec<ArrayRef>> {
    let whole = |output: usize| {
        let pieces: Vec<&dyn Array> = parts.iter().map(|part| part[output].as_ref()).collect();
        match pieces.is_empty() {
            true => Ok(new_empty_array(program.output_type(output))),
            false => Ok(concat(&pieces)?),
        }
    };
    (0..program.outputs.len()).map(whole).collect()
}

//! The rows that a solver sees. It names values by the nodes of a graph, sends a [`Pass`], and
//! gets the merged result; where the rows are and how they are split is this module's business.

mod keeper;
mod shard;
mod store;
mod visits;
mod whole;

use arrow::array::{Array, ArrayRef, new_empty_array};
use arrow::compute::concat;
use arrow::datatypes::DataType;
pub use keeper::Keeper;
pub use shard::Shard;
pub(crate) use store::{Change, Parts, Tidying};
pub use store::{Shards, Store};

use crate::column::Batch;
use crate::passes::{Features, Pass};
use crate::program::{Constant, Graph, NodeId, NodeMap, Op, Program, Runtime};
use crate::watch::Watch;
use crate::{Device, Error, Result};

pub struct Dataset {
    pub graph: Graph,
    pub(crate) store: Store,
    /// The column of every shard that holds a node's values.
    resident: NodeMap<usize>,
    width: usize,
    /// In the last fit: what is read beside the settled nodes.
    last_reads: Option<Vec<NodeId>>,
    pub watch: Watch,
}

impl Dataset {
    /// The store's columns are the values of `columns`.
    pub fn new(graph: Graph, columns: &[NodeId], store: Store) -> Dataset {
        let (resident, watch) = (columns.iter().copied().zip(0..).collect(), store.watch().clone());
        Dataset { graph, store, resident, width: columns.len(), last_reads: None, watch }
    }

    /// Other rows, for the CPU, with the node of each column.
    pub fn of_arrays(&self, columns: Vec<ArrayRef>) -> (Dataset, Vec<NodeId>) {
        let (mut graph, runtime) = (Graph::default(), Runtime { host: None, ..self.store.runtime().on(Device::Cpu) });
        let nodes =
            Vec::from_iter(columns.iter().enumerate().map(|(at, own)| graph.input(at, own.data_type().clone())));
        let shard = Shard::new(Batch::of_arrays(columns[0].len(), columns), Device::Cpu);
        (Dataset::new(graph, &nodes, Store::here(vec![shard], runtime, self.watch.silent())), nodes)
    }

    pub fn rows(&self) -> usize {
        self.store.rows()
    }

    /// The same rows and graph, to go another way with. It shares their memory.
    pub fn fork(&self) -> Dataset {
        Dataset {
            graph: self.graph.clone(),
            store: self.store.project(&Vec::from_iter(0..self.width)),
            resident: self.resident.clone(),
            width: self.width,
            last_reads: None,
            watch: self.watch.clone(),
        }
    }

    /// Runs a pass over all rows, of which there must be some.
    pub fn run<P: Pass>(&mut self, pass: &P) -> Result<P::Partial> {
        match &mut self.store {
            Store::Here(shards) => shards.run(pass),
            Store::Away(remote) => remote.run(pass),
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
        match fork.keep_only(nodes).map(|()| fork.store)? {
            Store::Here(shards) => Ok(shards.list),
            Store::Away(_) => Err(Error::Internal("a cluster's shards cannot be handed on".into())),
        }
    }

    pub(crate) fn is_in_last_fit(&self) -> bool {
        self.last_reads.is_some()
    }

    pub(crate) fn program(&self, nodes: &[NodeId]) -> Program {
        self.graph.extract(nodes, |id| self.resident.get(&id).copied())
    }

    /// What a pass needs to read `nodes`. `weight` must be Float64, without NULLs.
    pub fn features(&mut self, nodes: &[NodeId], weight: Option<NodeId>) -> Result<Features> {
        if self.store.uses_gpu() {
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
        if replaces_as_many && !self.store.uses_gpu() { self.move_on_to(nodes.to_vec()) } else { Ok(()) }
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
        self.store.change(Change::Replace(self.program(kept)))?;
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
        self.store.change(Change::Append(self.program(&absent)))?;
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
        self.store.tidy(Tidying::Release(freed));
    }

    /// A node for values that the host has made, one for each row. It must not reach a stored program.
    pub fn attach(&mut self, values: ArrayRef) -> Result<NodeId> {
        let node = self.graph.input(usize::MAX, values.data_type().clone());
        self.store.change(Change::Attach(Constant(values)))?;
        self.resident.insert(node, self.width);
        self.width += 1;
        Ok(node)
    }

    pub fn clear_workspaces(&mut self) {
        self.store.tidy(Tidying::ClearWorkspaces);
    }

    /// Whether a column that `nodes` read has NULLs, as far as is known without a pass.
    pub fn may_read_nulls(&self, nodes: &[NodeId]) -> bool {
        self.program(nodes).columns_read().into_iter().any(|column| self.store.may_have_nulls(column))
    }

    /// Keeps only the rows where `condition` is true.
    pub fn filter(&mut self, condition: NodeId) -> Result<()> {
        self.store.change(Change::Filter(self.program(&[condition])))
    }

    /// Keeps only the rows whose positions are in `range`.
    pub fn slice(&mut self, range: std::ops::Range<usize>) -> Result<()> {
        self.store.change(Change::Slice(range))
    }

    /// Joins shards until they have about `rows`, for work whose cost for each shard would outweigh that of fewer.
    pub fn enlarge_shards(&mut self, rows: usize) -> Result<()> {
        self.store.change(Change::Enlarge(rows))
    }

    /// About one row in `step`, with only the columns that `nodes` read.
    pub fn sample(&self, nodes: &[NodeId], step: usize) -> Result<Dataset> {
        let kept = self.kept_inputs(nodes);
        let mut store = self.store.project(&Vec::from_iter(kept.iter().map(|id| self.resident[id])));
        store.change(Change::Thin(step)).map(|()| Dataset::new(self.graph.clone(), &kept, store))
    }

    /// The values of `nodes` in a few rows, given in ascending order, on the host.
    pub fn fetch(&self, nodes: &[NodeId], rows: &[usize]) -> Result<Vec<ArrayRef>> {
        let program = self.program(nodes);
        join(&program, &self.store.fetch(&program, rows)?)
    }

    /// The values of `nodes` in all rows, on the host.
    pub fn collect(&mut self, nodes: &[NodeId]) -> Result<Vec<ArrayRef>> {
        let program = self.program(nodes);
        join(&program, &self.store.collect(&program)?)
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

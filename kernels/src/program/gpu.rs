//! Runs a program on the GPU. Most nodes become generated code. The others are barriers, whose
//! results are made into columns first: dense operations, trees and new lists, which have a kernel of their own, and
//! the steps between numbers and the types that stay on the host.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};

use super::codegen::{Words, expression};
use super::loader::{Loader, ResidentProgram};
use super::{Functions, Graph, NodeId, NodeMap, Op, Program, cpu, is_plain};
use crate::column::lists::{elements_of, interleaved};
use crate::column::{Batch, Column, DeviceColumn, device_bits, is_viewed};
use crate::gpu::{Buffer, Gpu, Grid, Kernel, source};
use crate::sparse::one_hot_on_gpu;
use crate::{Device, Error, Result};

const THREADS: usize = 256;
const BLOCK_ROWS: usize = 4096;
/// An output made of more nodes than this would take seconds to compile.
const MOST_NODES: usize = 2000;

impl Graph {
    /// Whether the node reads or yields a type that stays on the host, or converts a list, which only the host does.
    pub(crate) fn is_on_host(&self, id: NodeId) -> bool {
        let (node, on_host) = (&self[id], |id: &NodeId| device_bits(self.data_type(*id)).is_none());
        let makes_list = || {
            let is_of_floats = |(item, _): (&FieldRef, usize)| {
                item.data_type().is_floating()
                    && node.args[1..].iter().all(|&arg| self.data_type(arg) == item.data_type())
            };
            elements_of(&node.data_type).is_some_and(|elements| match node.op {
                Op::List => !is_of_floats(elements),
                _ => matches!(node.op, Op::Cast(_) | Op::Literal(_) | Op::Subquery(_)),
            })
        };
        on_host(&id) || node.args.iter().any(on_host) || makes_list()
    }

    fn is_barrier(&self, id: NodeId) -> bool {
        matches!(self[id].op, Op::Input(_) | Op::Output(_) | Op::List | Op::Terms(_) | Op::OneHot(_))
            || self.is_on_host(id)
    }

    /// Whether kernels compute the nodes from the columns alone, so that a row can be left out as they do.
    pub(crate) fn can_be_masked(&self, roots: &[NodeId]) -> bool {
        self.reachable(roots, |_| false)
            .into_iter()
            .all(|id| self.column(id).is_some() || !(self.is_barrier(id) || self.makes_text(id)))
    }

    /// Whether a host node only reads a source's values or spells out a result, which is no
    /// fall-back to the CPU.
    fn only_converts(&self, id: NodeId) -> bool {
        let node = &self[id];
        match node.op {
            Op::Cast(_) => {
                let (from, to) = (self.data_type(node.args[0]), &node.data_type);
                let unpacks = from.is_numeric() || matches!(from, DataType::Dictionary(..));
                (unpacks && is_plain(to))
                    || from.is_null()
                    || (elements_of(from).is_some() && elements_of(to).is_some())
            }
            Op::Input(_) | Op::Literal(_) | Op::Subquery(_) | Op::Pick(_) => true,
            Op::Element { .. } | Op::List => true,
            _ => false,
        }
    }

    /// Why the GPU cannot compute `roots`, if it cannot.
    pub fn gpu_obstacle(&self, roots: &[NodeId]) -> Option<String> {
        let used = self.reachable(roots, |_| false);
        let has_kernel = |id: NodeId| match &self[id].op {
            _ if self.is_on_host(id) => self.only_converts(id),
            Op::Forest(forest) => forest.gpu_obstacle(self.data_type(id)).is_none(),
            Op::Input(_) | Op::Dense(_) | Op::Shap(_) | Op::Output(_) | Op::Scale(_) => true,
            Op::List | Op::Terms(_) | Op::OneHot(_) | Op::Sparse(_) | Op::Lookup(_) => true,
            _ => {
                let args = vec![String::new(); self[id].args.len()];
                expression(self, id, &args, &mut Words::default()).is_some()
            }
        };
        if let Some(&id) = used.iter().find(|&&id| !has_kernel(id)) {
            return Some(format!("there is no kernel for {}", self.describe(id)));
        }
        let size = |id: NodeId| self.reachable(&[id], |id| self.is_barrier(id)).len();
        let fed_to_barriers = (used.iter())
            .filter(|&&id| self[id].op.has_several_outputs() || matches!(self[id].op, Op::List))
            .flat_map(|&id| &self[id].args);
        let too_long =
            used.len() > MOST_NODES && (roots.iter().chain(fed_to_barriers)).any(|&id| size(id) > MOST_NODES);
        too_long.then(|| format!("an expression has more than {MOST_NODES} operations"))
    }

    fn describe(&self, id: NodeId) -> String {
        let node = &self[id];
        let types: Vec<String> = (node.args.iter()).map(|&arg| self.data_type(arg).to_string()).collect();
        let types = types.join(", ");
        match &node.op {
            Op::Call(name) => format!("{name}({types})"),
            Op::Cast(_) => format!("a cast from {types} to {}", node.data_type),
            Op::Forest(forest) => forest.gpu_obstacle(&node.data_type).unwrap_or_default(),
            Op::If => format!("a CASE that gives {}", node.data_type),
            other => format!("{other:?}({types})"),
        }
    }
}

pub(super) fn run(program: &Program, gpu: &Gpu, functions: &dyn Functions, batch: &Batch) -> Result<Batch> {
    let mut run = Run::new(&program.graph, gpu, functions, batch);
    Ok(Batch { rows: batch.rows, columns: run.columns(&program.outputs)? })
}

pub(super) struct Run<'a> {
    graph: &'a Graph,
    gpu: &'a Gpu,
    functions: &'a dyn Functions,
    batch: &'a Batch,
    known: NodeMap<Column>,
}

impl<'a> Run<'a> {
    pub fn new(graph: &'a Graph, gpu: &'a Gpu, functions: &'a dyn Functions, batch: &'a Batch) -> Self {
        let known = NodeMap::default();
        Run { graph, gpu, functions, batch, known }
    }

    fn columns(&mut self, nodes: &[NodeId]) -> Result<Vec<Column>> {
        self.pass_barriers(nodes)?;
        let unknown = |id: &NodeId| !self.known.contains_key(id);
        let unknown: Vec<NodeId> = nodes.iter().copied().filter(unknown).collect();
        if !unknown.is_empty() {
            let columns = write_rows(self.gpu, &self.any_loader(&unknown)?)?;
            self.known.extend(unknown.into_iter().zip(columns));
        }
        Ok(nodes.iter().map(|id| self.known[id].clone()).collect())
    }

    /// For a kernel that has no room for new strings: outputs that make any become columns first.
    pub fn loader(&mut self, nodes: &[NodeId]) -> Result<Loader<'a>> {
        let graph = self.graph;
        let makes_text = |roots: &[NodeId]| {
            graph.reachable(roots, |id| graph.is_barrier(id)).into_iter().any(|id| graph.makes_text(id))
        };
        if makes_text(nodes) {
            self.columns(&Vec::from_iter(nodes.iter().copied().filter(|&id| makes_text(&[id]))))?;
        }
        self.any_loader(nodes)
    }

    fn any_loader(&mut self, nodes: &[NodeId]) -> Result<Loader<'a>> {
        let barriers = self.pass_barriers(nodes)?;
        let columns = barriers.iter().map(|id| self.known[id].clone()).collect();
        let program = (self.graph).extract(nodes, |id| barriers.binary_search(&id).ok());
        let rows = self.batch.rows;
        Loader::generate(self.gpu, self.functions, program, Batch { rows, columns })
    }

    /// Makes columns of the nearest barriers below `nodes`, and returns them in order.
    fn pass_barriers(&mut self, nodes: &[NodeId]) -> Result<Vec<NodeId>> {
        let graph = self.graph;
        let is_barrier = |id| graph.is_barrier(id) || self.known.contains_key(&id);
        let mut barriers = graph.reachable(nodes, is_barrier);
        barriers.retain(|&id| is_barrier(id));
        let (mut outputs, mut on_host) = (NodeMap::default(), Vec::new());
        for &id in &barriers {
            let node = &graph[id];
            let column = match node.op {
                _ if self.known.contains_key(&id) => continue,
                Op::Input(column) => self.batch.columns[column].clone(),
                Op::Output(index) => {
                    let all = node.args[0];
                    if let Entry::Vacant(place) = outputs.entry(all) {
                        place.insert(self.all_outputs(all)?);
                    }
                    outputs[&all][index].clone()
                }
                _ if graph.is_on_host(id) => {
                    on_host.push(id);
                    continue;
                }
                _ => self.lists(id)?,
            };
            self.known.insert(id, column);
        }
        if !on_host.is_empty() {
            let columns = self.compute_on_host(&on_host)?;
            self.known.extend(on_host.into_iter().zip(columns));
        }
        Ok(barriers)
    }

    fn all_outputs(&mut self, id: NodeId) -> Result<Vec<Column>> {
        let node = &self.graph[id];
        match &node.op {
            Op::Dense(dense) => dense.on_gpu(self.gpu, &self.loader(&node.args)?),
            Op::Forest(forest) => forest.on_gpu(self.gpu, &self.loader(&node.args)?),
            Op::Shap(explanation) => explanation.on_gpu(self.gpu, &self.columns(&node.args)?, self.batch.rows),
            Op::Sparse(sparse) => sparse.on_gpu(self.gpu, self.columns(&node.args)?[0].device()?, self.batch.rows),
            Op::Lookup(lookup) => {
                lookup.run(Device::Gpu(self.gpu.clone()), &self.columns(&node.args)?, self.batch.rows)
            }
            other => Err(Error::Internal(format!("{other:?} has one output"))),
        }
    }

    /// The column of an operation that makes lists.
    fn lists(&mut self, id: NodeId) -> Result<Column> {
        let (node, gpu, rows) = (&self.graph[id], self.gpu, self.batch.rows);
        let columns = self.columns(&node.args)?;
        match &node.op {
            Op::Terms(terms) => terms.on_gpu(gpu, columns[0].device()?, rows),
            Op::OneHot(width) => one_hot_on_gpu(gpu, columns[0].device()?, rows, *width),
            _ => interleaved(gpu, columns[0].device()?, &columns[1..], &node.data_type, rows),
        }
    }

    fn compute_on_host(&mut self, nodes: &[NodeId]) -> Result<Vec<Column>> {
        let graph = self.graph;
        let is_given = |id| matches!(graph[id].op, Op::Input(_)) || !graph.is_on_host(id);
        let mut given = graph.reachable(nodes, is_given);
        given.retain(|&id| is_given(id));
        let inputs = Batch { rows: self.batch.rows, columns: self.columns(&given)? };
        let program = graph.extract(nodes, |id| given.binary_search(&id).ok());
        let outputs = cpu::run(&program, self.functions, &inputs.download(self.gpu)?)?;
        Ok(outputs.upload(self.gpu)?.columns)
    }
}

/// Columns for a loader's outputs, and the launch that fills them.
struct Writing {
    columns: Vec<DeviceColumn>,
    /// Of each column's values and validity.
    addresses: Buffer,
    kernel: Kernel,
    grid: Grid,
}

impl Writing {
    fn new(gpu: &Gpu, outputs: &Loader) -> Result<Writing> {
        let rows = outputs.rows();
        let columns: Vec<DeviceColumn> = (outputs.types())
            .map(|(data_type, nullable)| DeviceColumn::allocate(gpu, data_type, rows, nullable))
            .collect::<Result<_>>()?;
        let addresses: Vec<[u64; 2]> = columns.iter().map(DeviceColumn::addresses).collect();
        Ok(Writing {
            addresses: gpu.put(addresses.as_flattened())?,
            kernel: outputs.kernel(source!("rows.cu"), "", c"write_rows")?,
            grid: Grid::new(rows.div_ceil(BLOCK_ROWS) * columns.len(), THREADS),
            columns,
        })
    }
}

/// A program of floats that runs again and again, as its inputs change in place. No barrier may read those that do. It
/// waits for nothing, and where a row fails it gives what the hardware does.
pub(crate) struct Repeated {
    program: ResidentProgram,
    writing: Writing,
    rows: usize,
}

impl Repeated {
    pub fn new(gpu: &Gpu, functions: &dyn Functions, program: &Program, batch: &Batch) -> Result<Repeated> {
        let outputs = Loader::new(gpu, functions, program, batch)?;
        Ok(Repeated { writing: Writing::new(gpu, &outputs)?, program: outputs.into_resident()?, rows: batch.rows })
    }

    /// Where the addresses of each output's values and validity are.
    pub fn outputs(&self) -> u64 {
        self.writing.addresses.address()
    }

    pub fn run(&self, gpu: &Gpu) -> Result<()> {
        let arguments = [self.program.words.address(), self.rows as u64, self.outputs()];
        // SAFETY: the program keeps its inputs, and each output has its column.
        unsafe { gpu.launch(self.writing.kernel, self.writing.grid, &arguments) }
    }
}

fn write_rows(gpu: &Gpu, outputs: &Loader) -> Result<Vec<Column>> {
    let Writing { mut columns, addresses, kernel, grid } = Writing::new(gpu, outputs)?;
    // SAFETY: there is a column of `rows` for each output, and the arena has the room that it says.
    let launch = || unsafe { outputs.launch(kernel, grid, &outputs.whole(), &[addresses.address()]) };
    let (mut outcome, mut heap) = (launch(), None::<Arc<Buffer>>);
    // A run that lacks room says how much it wanted, but for strings made of those that it could not make.
    while let Some(arena) = &outputs.arena
        && let wanted = gpu.get::<u64>(arena)?[0] as usize
        && wanted > heap.as_ref().map_or(0, |heap| heap.bytes())
    {
        let size = if heap.take().is_some() { 2 * wanted } else { wanted };
        gpu.write(arena, &[0, size as u64, heap.insert(gpu.allocate(size)?.into()).address()])?;
        outcome = launch();
    }
    outcome?;
    for (output, column) in columns.iter_mut().enumerate().filter(|(_, column)| is_viewed(&column.data_type)) {
        column.hold(&outputs.heaps(output));
        column.hold(heap.as_slice());
    }
    Ok(columns.into_iter().map(Column::Device).collect())
}

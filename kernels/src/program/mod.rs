//! Row programs: the one form of all row-wise work, be it a SQL expression, a fitted transformer
//! or a model's prediction.

mod check;
mod codegen;
mod constant;
pub(crate) mod cpu;
mod curve;
mod dense;
mod forest;
mod gpu;
mod graph;
mod host_lists;
mod host_ops;
pub(crate) mod loader;
mod one_row;
mod op;
mod random;
mod special;
mod stored;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Datum};
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

pub use codegen::is_ordered;
pub use constant::{Constant, Subquery};
pub use curve::{Curve, Knots};
pub(crate) use dense::nearest;
pub use dense::{Dense, DenseKind};
pub use forest::{Branch, Explanation, Forest, MOST_TREE_DEPTH, Test, TreeNode, single_below};
pub(crate) use gpu::Repeated;
pub use graph::{Graph, Node, NodeId, NodeMap};
pub use one_row::{Cell, OneRow};
pub(crate) use op::key_of_float;
pub use op::{Arithmetic, CastMode, Comparison, Keys, Op, Scale, float_of_key, is_plain, is_text, tick_nanoseconds};
pub(crate) use random::{GOLDEN, word_of_text};
pub use random::{stirred, stirred_type};
pub use special::Special;
pub use stored::Ipc;
pub(crate) use stored::packed;

use crate::column::Batch;
use crate::gpu::Gpu;
use crate::memory::HostMemory;
use crate::{Device, Result};

/// An argument of a function: a column, or one value that stands for every row.
#[derive(Clone, Debug)]
pub struct Operand {
    pub array: ArrayRef,
    pub scalar: bool,
}

impl Datum for Operand {
    fn get(&self) -> (&dyn Array, bool) {
        (&self.array, self.scalar)
    }
}

/// Answers [`Op::Call`] on the CPU. The SQL layer fills it with DataFusion's functions.
pub trait Functions: Send + Sync {
    fn call(&self, name: &str, arguments: &[Operand], rows: usize, returns: &DataType) -> Result<ArrayRef>;
}

/// What a program needs in order to run.
#[derive(Clone)]
pub struct Runtime {
    pub device: Device,
    pub functions: Arc<dyn Functions>,
    /// Without it, kept rows take what they need.
    pub host: Option<Arc<HostMemory>>,
}

impl Runtime {
    pub fn on(&self, device: Device) -> Runtime {
        Runtime { device, functions: self.functions.clone(), host: self.host.clone() }
    }
}

/// A graph whose inputs are the columns of a batch, and the nodes that it yields.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub graph: Graph,
    pub outputs: Vec<NodeId>,
}

impl Program {
    /// The outputs for a batch that is on the runtime's device.
    pub fn run(&self, runtime: &Runtime, batch: &Batch) -> Result<Batch> {
        match &runtime.device {
            Device::Cpu => cpu::run(self, &*runtime.functions, batch),
            Device::Gpu(gpu) => self.on_gpu(gpu, &*runtime.functions, batch),
        }
    }

    pub(crate) fn on_gpu(&self, gpu: &Gpu, functions: &dyn Functions, batch: &Batch) -> Result<Batch> {
        gpu::run(self, gpu, functions, batch)
    }

    pub fn output_type(&self, index: usize) -> &DataType {
        self.graph.data_type(self.outputs[index])
    }

    /// The columns that the outputs depend on, in ascending order.
    pub fn columns_read(&self) -> Vec<usize> {
        self.graph.columns_read(&self.outputs)
    }

    /// The same program for a batch that has only `columns`, which are in ascending order.
    pub fn narrowed(&self, columns: &[usize]) -> Program {
        let position = |id| columns.binary_search(&self.graph.column(id)?).ok();
        self.graph.extract(&self.outputs, position)
    }

    /// Roughly how many nanoseconds a row takes on one core, in its trees and matrices.
    pub fn model_nanoseconds(&self) -> usize {
        let cost = |node: &Node| match &node.op {
            Op::Dense(dense) => dense.rows.len() * node.args.len() / 32,
            Op::Forest(forest) => 5 * forest.trees(),
            Op::Shap(explanation) => 5 * explanation.forest.nodes(),
            Op::Lookup(lookup) => lookup.nanoseconds(),
            Op::Terms(_) => 1000,
            _ => 0,
        };
        self.graph.nodes().iter().map(cost).sum()
    }

    /// How many plain passes over its columns it takes as long as.
    pub fn model_effort(&self) -> f64 {
        1.0 + self.model_nanoseconds() as f64 / self.columns_read().len().max(1) as f64
    }

    /// The names of the functions that it calls.
    pub fn calls(&self) -> impl Iterator<Item = &str> {
        self.graph.nodes().iter().filter_map(|node| if let Op::Call(name) = &node.op { Some(&**name) } else { None })
    }

    /// Whether the CPU runs this many rows on the calling thread alone.
    pub fn is_one_block(&self, rows: usize) -> bool {
        cpu::blocks(self, rows).len() <= 1
    }

    /// Why the GPU cannot run this program, if it cannot.
    pub fn gpu_obstacle(&self) -> Option<String> {
        self.graph.gpu_obstacle(&self.outputs)
    }
}

//! A typed graph of row-wise operations, in which every node comes after its arguments.

use std::collections::HashMap;
use std::sync::Arc;

use ahash::RandomState;
use arrow::array::{Array, ArrayRef, Float64Array, new_null_array};
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use super::{Arithmetic, CastMode, Comparison, Constant, Curve, Dense, Op, Program, is_text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(usize);

impl NodeId {
    pub(crate) fn index(self) -> usize {
        self.0
    }
}

pub type NodeMap<T = NodeId> = HashMap<NodeId, T, RandomState>;

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub args: Vec<NodeId>,

    pub data_type: DataType,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
}

impl std::ops::Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}

impl Graph {
    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Forgets the nodes after the first `count`.
    pub(crate) fn truncate(&mut self, count: usize) {
        self.nodes.truncate(count);
    }

    pub(super) fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn data_type(&self, id: NodeId) -> &DataType {
        &self[id].data_type
    }

    /// Adds a node, or a cheaper one with the same result.
    pub fn add(&mut self, op: Op, args: &[NodeId], data_type: DataType) -> NodeId {
        let first = args.first().map(|&id| &self[id]);
        match (&op, first) {
            (Op::Cast(_), Some(arg)) if arg.data_type == data_type => return args[0],
            (Op::Element { index, .. }, Some(list)) if matches!(list.op, Op::List) => {
                return self.cast(list.args[index + 1], data_type);
            }
            (Op::Scale(outer), Some(arg)) => {
                if let Op::Scale(inner) = &arg.op {
                    let (both, x) = (inner.then(outer), arg.args[0]);
                    return self.add(Op::Scale(both), &[x], data_type);
                }
            }
            // A value on its way to being widened need not pass through the type that it had in
            // training, which may be too narrow for it.
            (Op::Cast(CastMode::Error) | Op::Seconds, Some(arg))
                if matches!(arg.op, Op::Cast(CastMode::Conform { .. })) =>
            {
                let given = arg.args[0];
                let whole_to_whole =
                    self.data_type(given).is_integer() && arg.data_type.is_integer() && data_type == DataType::Int64;
                let text_to_text = is_text(&arg.data_type) && data_type == DataType::Utf8View;
                if whole_to_whole || text_to_text || data_type.is_floating() {
                    return self.add(op, &[given], data_type);
                }
            }
            _ => {}
        }
        self.push(op, args.to_vec(), data_type)
    }

    pub(super) fn push(&mut self, op: Op, args: Vec<NodeId>, data_type: DataType) -> NodeId {
        self.nodes.push(Node { op, args, data_type });
        NodeId(self.nodes.len() - 1)
    }

    pub fn input(&mut self, column: usize, data_type: DataType) -> NodeId {
        self.add(Op::Input(column), &[], data_type)
    }

    pub fn literal(&mut self, value: ArrayRef) -> NodeId {
        let data_type = value.data_type().clone();
        self.add(Op::Literal(Constant(value)), &[], data_type)
    }

    /// A literal of a numeric type.
    pub fn number(&mut self, value: f64, data_type: &DataType) -> NodeId {
        let wide: ArrayRef = Arc::new(Float64Array::from(vec![value]));
        self.literal(arrow::compute::cast(&wide, data_type).unwrap_or(wide))
    }

    /// On two nodes of one type.
    pub fn compute(&mut self, left: NodeId, how: Arithmetic, right: NodeId) -> NodeId {
        self.add(Op::Arithmetic(how), &[left, right], self.data_type(left).clone())
    }

    /// A function whose result has its first argument's type.
    pub fn call(&mut self, function: &str, args: &[NodeId]) -> NodeId {
        self.add(Op::Call(function.into()), args, self.data_type(args[0]).clone())
    }

    pub fn curve(&mut self, curve: Curve, value: NodeId) -> NodeId {
        self.add(Op::Curve(curve), &[value], self.data_type(value).clone())
    }

    /// The number at each Int32 position of `table`.
    pub fn pick(&mut self, table: Vec<f64>, position: NodeId) -> NodeId {
        self.add(Op::Pick(Constant(Arc::new(Float64Array::from(table)))), &[position], DataType::Float64)
    }

    pub fn is_null(&mut self, value: NodeId) -> NodeId {
        self.add(Op::IsNull, &[value], DataType::Boolean)
    }

    pub fn or_else(&mut self, value: NodeId, if_null: NodeId) -> NodeId {
        let is_null = self.is_null(value);
        self.choose(is_null, if_null, value)
    }

    pub fn cast(&mut self, value: NodeId, to: DataType) -> NodeId {
        self.add(Op::Cast(CastMode::Error), &[value], to)
    }

    pub fn compare(&mut self, how: Comparison, left: NodeId, right: NodeId) -> NodeId {
        self.add(Op::Compare(how), &[left, right], DataType::Boolean)
    }

    pub fn choose(&mut self, condition: NodeId, then: NodeId, otherwise: NodeId) -> NodeId {
        let data_type = self.data_type(then).clone();
        self.add(Op::If, &[condition, then, otherwise], data_type)
    }

    /// NULL where the condition does not hold.
    pub fn only_if(&mut self, condition: NodeId, value: NodeId) -> NodeId {
        let null = self.literal(new_null_array(self.data_type(value), 1));
        self.choose(condition, value, null)
    }

    pub fn dense(&mut self, dense: Dense, inputs: &[NodeId]) -> Vec<NodeId> {
        self.outputs(Op::Dense(Arc::new(dense)), inputs)
    }

    /// Adds an operation with several outputs over `inputs`, which share a float type, and returns them.
    pub fn outputs(&mut self, op: Op, inputs: &[NodeId]) -> Vec<NodeId> {
        let real = self.data_type(inputs[0]).clone();
        let types = op.output_types(&real);
        let all = self.add(op, inputs, real);
        let output = |(index, data_type)| self.add(Op::Output(index), &[all], data_type);
        types.into_iter().enumerate().map(output).collect()
    }

    /// The nodes that `roots` depend on, and the roots, arguments first. The search does not go
    /// below the nodes where `stop` is true.
    pub fn reachable(&self, roots: &[NodeId], stop: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
        let mut needed = vec![false; roots.iter().max().map_or(0, |last| last.0 + 1)];
        roots.iter().for_each(|root| needed[root.0] = true);
        let mut found = Vec::with_capacity(roots.len());
        for id in (0..needed.len()).rev().map(NodeId) {
            if needed[id.0] {
                found.push(id);
                if !stop(id) {
                    self[id].args.iter().for_each(|arg| needed[arg.0] = true);
                }
            }
        }
        found.reverse();
        found
    }

    /// The column that a node reads, if it is an input.
    pub fn column(&self, id: NodeId) -> Option<usize> {
        match self[id].op {
            Op::Input(column) => Some(column),
            _ => None,
        }
    }

    pub fn columns_read(&self, roots: &[NodeId]) -> Vec<usize> {
        let used = self.reachable(roots, |_| false);
        let mut columns: Vec<usize> = used.into_iter().filter_map(|id| self.column(id)).collect();
        columns.sort_unstable();
        columns.dedup();
        columns
    }

    /// Copies `roots` from another graph. `copies` says which of its nodes already stand here, and
    /// gains those that are copied.
    pub fn import(&mut self, from: &Graph, roots: &[NodeId], copies: &mut NodeMap) -> Vec<NodeId> {
        let used = from.reachable(roots, |id| copies.contains_key(&id));
        copies.reserve(used.len());
        self.nodes.reserve(used.len());
        for id in used {
            if !copies.contains_key(&id) {
                let node = &from[id];
                let args: Vec<NodeId> = node.args.iter().map(|arg| copies[arg]).collect();
                copies.insert(id, self.add(node.op.clone(), &args, node.data_type.clone()));
            }
        }
        roots.iter().map(|root| copies[root]).collect()
    }

    /// Copies a program whose input columns are these nodes, and returns its outputs.
    pub fn inline(&mut self, program: &Program, columns: &[NodeId]) -> Vec<NodeId> {
        let used = program.graph.reachable(&program.outputs, |_| false).into_iter();
        let mut copies = used.filter_map(|id| Some((id, columns[program.graph.column(id)?]))).collect();
        self.import(&program.graph, &program.outputs, &mut copies)
    }

    /// The program for `roots` alone. A node with a `column` becomes an input from that column.
    pub fn extract(&self, roots: &[NodeId], column: impl Fn(NodeId) -> Option<usize>) -> Program {
        let used = self.reachable(roots, |id| column(id).is_some());
        let renumber = |id: &NodeId| NodeId(used.partition_point(|other| other < id));
        let mut graph = Graph { nodes: Vec::with_capacity(used.len()) };
        for &id in &used {
            let node = &self[id];
            let (op, args) = match column(id) {
                Some(column) => (Op::Input(column), Vec::new()),
                None => (node.op.clone(), node.args.iter().map(renumber).collect()),
            };
            graph.push(op, args, node.data_type.clone());
        }
        let outputs = roots.iter().map(renumber).collect();
        Program { graph, outputs }
    }

    pub fn program(&self, roots: &[NodeId]) -> Program {
        self.extract(roots, |_| None)
    }

    /// Whether a node can be NULL, given whether each of its arguments can.
    pub(crate) fn can_be_null(&self, id: NodeId, args: &[bool]) -> bool {
        match &self[id].op {
            Op::Literal(value) => value.0.logical_null_count() > 0,
            Op::Cast(CastMode::Null) | Op::FloatKey | Op::Subquery(_) | Op::Element { .. } => true,
            Op::Call(name) if matches!(&**name, "nullif" | "date_part" | "array_element") => true,
            Op::Compare(Comparison::Distinct | Comparison::NotDistinct) => false,
            Op::IsNull | Op::Indicator(_) | Op::Stir => false,
            Op::Scale(scale) if scale.fill.is_some() => false,
            _ => args.contains(&true),
        }
    }
}

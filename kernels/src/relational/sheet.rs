//! Columns of one length, and formulas over them: the row-wise steps between the kernels.

use std::sync::Arc;

use arrow::array::Int64Array;
use arrow::datatypes::DataType::{self, Boolean};

use super::Site;
use crate::Result;
use crate::column::{Batch, DeviceColumn};
use crate::program::{Arithmetic, Comparison, Graph, NodeId, NodeMap, Op};

pub(super) struct Sheet {
    pub graph: Graph,
    pub batch: Batch,
}

impl Sheet {
    pub fn new(rows: usize) -> Sheet {
        Sheet { graph: Graph::default(), batch: Batch { rows, columns: Vec::new() } }
    }

    pub fn column(&mut self, column: DeviceColumn) -> NodeId {
        let input = self.graph.input(self.batch.columns.len(), column.data_type.clone());
        self.batch.columns.push(column.into());
        input
    }

    pub fn integer(&mut self, value: i64) -> NodeId {
        self.graph.literal(Arc::new(Int64Array::from(vec![value])))
    }

    /// `b` is first given the type of `a`.
    pub fn compute(&mut self, a: NodeId, how: Arithmetic, b: NodeId) -> NodeId {
        let data_type = self.graph.data_type(a).clone();
        let b = self.graph.cast(b, data_type.clone());
        self.graph.add(Op::Arithmetic(how), &[a, b], data_type)
    }

    pub fn call(&mut self, name: &str, args: &[NodeId], returns: &DataType) -> NodeId {
        self.graph.add(Op::Call(name.into()), args, returns.clone())
    }

    pub fn logic(&mut self, op: Op, args: &[NodeId]) -> NodeId {
        self.graph.add(op, args, Boolean)
    }

    pub fn is_not_null(&mut self, value: NodeId) -> NodeId {
        let is_null = self.logic(Op::IsNull, &[value]);
        self.logic(Op::Not, &[is_null])
    }

    /// NULL where the Int64 `count` is not above `least`.
    pub fn only_above(&mut self, count: NodeId, least: i64, value: NodeId) -> NodeId {
        let least = self.integer(least);
        let condition = self.graph.compare(Comparison::Greater, count, least);
        self.graph.only_if(condition, value)
    }

    /// The mean, of the type `returns`, of `count` values with this sum.
    pub fn mean(&mut self, sum: NodeId, count: NodeId, returns: &DataType) -> NodeId {
        let mean = if returns.is_floating() {
            self.compute(sum, Arithmetic::Divide, count)
        } else {
            let divisor = self.graph.cast(count, DataType::Decimal128(20, 0));
            self.call("/", &[sum, divisor], returns)
        };
        self.only_above(count, 0, mean)
    }

    pub fn may_be_null(&self, root: NodeId) -> bool {
        let mut known = NodeMap::<bool>::default();
        for id in self.graph.reachable(&[root], |_| false) {
            let args: Vec<bool> = self.graph[id].args.iter().map(|arg| known[arg]).collect();
            let of_column = self.graph.column(id).map(|column| self.batch.columns[column].may_have_nulls());
            known.insert(id, of_column.unwrap_or_else(|| self.graph.can_be_null(id, &args)));
        }
        known[&root]
    }

    pub fn run(&self, site: Site, nodes: &[NodeId]) -> Result<Vec<DeviceColumn>> {
        site.run(&self.graph.program(nodes), &self.batch)
    }

    pub fn run_one(&self, site: Site, node: NodeId) -> Result<DeviceColumn> {
        Ok(self.run(site, &[node])?.remove(0))
    }
}

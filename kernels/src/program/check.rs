//! Checks a program that comes from outside, such as a model file. Kernels and the evaluator trust
//! each node's arguments, types and tables.

use arrow::array::Array;
use arrow::datatypes::DataType::{self, *};

use super::op::tick_nanoseconds;
use super::{DenseKind, Graph, Keys, Node, NodeId, Op, Program};
use crate::sparse::sparse_type;

/// Keeps the evaluator's recursion within a thread's stack.
const MOST_DEPTH: usize = 10_000;

fn is_real(data_type: &DataType) -> bool {
    matches!(data_type, Float32 | Float64)
}

fn is_list(data_type: &DataType) -> bool {
    matches!(data_type, List(_) | LargeList(_) | FixedSizeList(..))
}

impl Graph {
    fn is_sound(&self, node: &Node, inputs: usize) -> bool {
        let (returns, types): (_, Vec<&DataType>) =
            (&node.data_type, node.args.iter().map(|&arg| self.data_type(arg)).collect());
        let all_alike = types.iter().all(|&given| given == returns);
        match (&node.op, &types[..]) {
            (Op::Output(index), [_]) => self[node.args[0]].op.output_types(types[0]).get(*index) == Some(returns),
            _ if node.args.iter().any(|&arg| self[arg].op.has_several_outputs()) => false,
            (Op::Input(column), []) => *column < inputs,
            (Op::Literal(value), []) => value.0.len() == 1 && value.0.data_type() == returns,
            (Op::Arithmetic(_), [_, _]) | (Op::Negate, [_]) => all_alike,
            (Op::Compare(_), [a, b]) => a == b && *returns == Boolean,
            (Op::And | Op::Or, [Boolean, Boolean]) | (Op::Not, [Boolean]) | (Op::IsNull, [_]) => *returns == Boolean,
            (Op::If, [Boolean, then, otherwise]) => *then == returns && *otherwise == returns,
            (Op::Cast(_), [_]) | (Op::Call(_), _) => true,
            (Op::Scale(_), [_]) | (Op::Least, [_, _]) => all_alike && is_real(returns),
            (Op::Seconds, [time]) => tick_nanoseconds(time).is_some() && *returns == Float64,
            (Op::FloatKey, [Float64]) => *returns == Int64,
            (Op::Category(keys), [key]) => {
                *returns == Int32 && matches!((&**keys, key), (Keys::Integers(_), Int64) | (Keys::Texts(_), Utf8View))
            }
            (Op::Indicator(_), [Int32]) => is_real(returns),
            (Op::Element { index, width, .. }, [list]) => is_list(list) && index < width,
            (Op::List, [_, _, ..]) => is_list(returns),
            (Op::Dense(dense), [_, ..]) => {
                let fits = |row: &Vec<f64>| row.len() == types.len();
                all_alike && is_real(returns) && !dense.rows.is_empty() && dense.rows.iter().all(fits)
            }
            (Op::Forest(forest), _) => {
                all_alike && is_real(returns) && forest.features == types.len() && forest.check().is_ok()
            }
            (Op::Pick(table), [Int32]) => {
                !table.0.is_empty() && table.0.null_count() == 0 && table.0.data_type() == returns
            }
            (Op::Curve(curve), [_]) => all_alike && is_real(returns) && curve.is_sound(),
            (Op::Terms(terms), [Utf8View]) => *returns == sparse_type() && terms.is_sound(),
            (Op::OneHot(_), [Int32]) => *returns == sparse_type(),
            (Op::Sparse(sparse), [_]) => all_alike && *returns == sparse_type() && sparse.is_sound(),
            (Op::Lookup(lookup), _) => all_alike && lookup.takes(&types),
            // Only PREDICT adds `Shap`.
            _ => false,
        }
    }

    /// How many keys a node looks its values up among, if it does.
    pub fn categories_of(&self, id: NodeId) -> Option<usize> {
        let Op::Category(keys) = &self[id].op else { return None };
        Some(keys.count())
    }

    /// How many classes an Int32 node can name, if it is the likeliest class of a classifier.
    pub fn classes_named_by(&self, id: NodeId) -> Option<usize> {
        let Op::Output(index) = self[id].op else { return None };
        match &self[self[id].args[0]].op {
            Op::Dense(dense)
                if matches!(dense.kind, DenseKind::Softmax | DenseKind::Greatest) && index == dense.rows.len() =>
            {
                Some(index)
            }
            _ => None,
        }
    }
}

impl Program {
    /// Says what is wrong with a program over `inputs` columns, if anything is.
    pub fn check(&self, inputs: usize) -> Result<(), String> {
        let mut depths: Vec<usize> = Vec::new();
        for node in self.graph.nodes() {
            let number = depths.len();
            let depth = node.args.iter().try_fold(0, |deepest, arg| Some(deepest.max(depths.get(arg.index())? + 1)));
            match depth {
                Some(depth) if depth <= MOST_DEPTH && self.graph.is_sound(node, inputs) => depths.push(depth),
                _ => return Err(format!("operation {number} of its program is malformed")),
            }
        }
        let exists = |id: &NodeId| id.index() < depths.len() && !self.graph[*id].op.has_several_outputs();
        self.outputs.iter().all(exists).then_some(()).ok_or("an output of its program is malformed".into())
    }
}

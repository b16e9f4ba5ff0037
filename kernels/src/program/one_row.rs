//! Runs a program on a single row. Arrays of one value would spend nearly all their time in the
//! allocator, so the usual operations work on plain values here, and give the same bits.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float32Array, Float64Array, Int64Array, StringArray, new_null_array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float32Type, Float64Type, Int32Type, Int64Type};
use num_traits::Float;

use super::dense::DenseRow;
use super::op::key_of_float;
use super::{Arithmetic, Functions, Keys, NodeId, Op, Operand, Program, Scale, host_ops};
use crate::simd::{Real, with_real};
use crate::{Error, Result};

/// One value of a column, whose type is known from elsewhere.
#[derive(Clone, Debug, Default)]
pub enum Cell {
    #[default]
    Null,
    Boolean(bool),
    /// Of an Int32 or an Int64.
    Integer(i64),
    /// A Float32 is widened, which loses nothing.
    Float(f64),
    Text(Arc<str>),
    /// An array of one value of any other type.
    Other(ArrayRef),
}

impl Cell {
    pub fn of(array: &ArrayRef, row: usize) -> Cell {
        match array.data_type() {
            _ if array.is_null(row) => Cell::Null,
            DataType::Float32 => Cell::Float(array.as_primitive::<Float32Type>().value(row).into()),
            DataType::Float64 => Cell::Float(array.as_primitive::<Float64Type>().value(row)),
            DataType::Int32 => Cell::Integer(array.as_primitive::<Int32Type>().value(row).into()),
            DataType::Int64 => Cell::Integer(array.as_primitive::<Int64Type>().value(row)),
            DataType::Boolean => Cell::Boolean(array.as_boolean().value(row)),
            DataType::Utf8 => Cell::Text(array.as_string::<i32>().value(row).into()),
            DataType::Utf8View => Cell::Text(array.as_string_view().value(row).into()),
            _ => Cell::Other(array.slice(row, 1)),
        }
    }

    pub fn to_array(&self, data_type: &DataType) -> Result<ArrayRef> {
        let widest: ArrayRef = match self {
            Cell::Null => new_null_array(data_type, 1),
            Cell::Boolean(value) => Arc::new(BooleanArray::from(vec![*value])),
            Cell::Integer(value) => Arc::new(Int64Array::from(vec![*value])),
            Cell::Float(value) if *data_type == DataType::Float32 => Arc::new(Float32Array::from(vec![*value as f32])),
            Cell::Float(value) => Arc::new(Float64Array::from(vec![*value])),
            Cell::Text(text) => Arc::new(StringArray::from(vec![&**text])),
            Cell::Other(array) => array.clone(),
        };
        Ok(if widest.data_type() == data_type { widest } else { cast(&widest, data_type)? })
    }

    fn or_nan<T: Real>(&self) -> T {
        T::of(if let Cell::Float(value) = self { *value } else { f64::NAN })
    }
}

/// What an operation works out once, for all rows.
enum Tables {
    None,
    Cells(Vec<Cell>),
    Positions(HashMap<String, i64, ahash::RandomState>),
    Singles(DenseRow<f32>),
    Doubles(DenseRow<f64>),
}

pub struct OneRow {
    program: Program,
    tables: Vec<Tables>,
    /// Where each node's cells start. An [`Op::Output`] shares the cell of its argument.
    places: Vec<usize>,
    cells: usize,
}

fn float<T: Real>(value: T) -> Cell {
    Cell::Float(value.into())
}

fn arithmetic<T: Real>(how: Arithmetic, left: T, right: T) -> Cell {
    float(match how {
        Arithmetic::Add => left + right,
        Arithmetic::Subtract => left - right,
        Arithmetic::Multiply => left * right,
        Arithmetic::Divide => left / right,
        Arithmetic::Remainder => left % right,
    })
}

/// `None` for infinity, which is an error.
#[inline(always)]
fn scaled<T: Real>(how: &Scale, cell: &Cell) -> Option<Cell> {
    match (cell, cell.or_nan::<T>()) {
        (Cell::Null, _) if how.fill.is_none() => Some(Cell::Null),
        (_, x) => (!Float::is_infinite(x)).then(|| float(host_ops::scaled(x, how.rounded()))),
    }
}

impl OneRow {
    pub fn new(program: &Program) -> OneRow {
        let program = program.graph.program(&program.outputs);
        let (mut places, mut cells, mut tables) = (Vec::<usize>::new(), 0, Vec::new());
        for node in program.graph.nodes() {
            places.push(match node.op {
                Op::Output(index) => places[node.args[0].index()] + index,
                _ => cells,
            });
            cells += node.op.output_types(&node.data_type).len().max(usize::from(!matches!(node.op, Op::Output(_))));
            tables.push(match &node.op {
                Op::Literal(table) | Op::Pick(table) => {
                    Tables::Cells((0..table.0.len()).map(|row| Cell::of(&table.0, row)).collect())
                }
                Op::Category(keys) => match &**keys {
                    Keys::Texts(texts) => Tables::Positions(texts.iter().cloned().zip(0..).collect()),
                    Keys::Integers(_) => Tables::None,
                },
                Op::Dense(dense) if node.data_type == DataType::Float32 => Tables::Singles(DenseRow::new(dense)),
                Op::Dense(dense) => Tables::Doubles(DenseRow::new(dense)),
                _ => Tables::None,
            });
        }
        OneRow { program, tables, places, cells }
    }

    /// The outputs for the row whose columns `input` gives. Every branch is evaluated, so an error
    /// only means that [`Program::run`] must decide.
    pub fn run(&self, functions: &dyn Functions, input: impl Fn(usize) -> Cell) -> Result<Vec<Cell>> {
        let (graph, mut cells) = (&self.program.graph, Vec::<Cell>::with_capacity(self.cells));
        for (node, tables) in graph.nodes().iter().zip(&self.tables) {
            let of = |id: &NodeId| &cells[self.places[id.index()]];
            let array = |id: &NodeId| of(id).to_array(graph.data_type(*id));
            let args = || node.args.iter().map(of);
            match (&node.op, tables) {
                (Op::Input(column), _) => cells.push(input(*column)),
                (Op::Output(_), _) => {}
                (_, Tables::Singles(dense)) => dense.apply(&Vec::from_iter(args().map(Cell::or_nan)), &mut cells),
                (_, Tables::Doubles(dense)) => dense.apply(&Vec::from_iter(args().map(Cell::or_nan)), &mut cells),
                (Op::Forest(forest), _) => {
                    let sums = forest.of_row(&node.data_type, args().map(Cell::or_nan));
                    cells.extend(sums.into_iter().map(Cell::Float));
                }
                (several, _) if several.has_several_outputs() => {
                    let outputs = several.outputs_on_cpu(&node.args.iter().map(array).collect::<Result<Vec<_>>>()?)?;
                    cells.extend(outputs.iter().map(|output| Cell::of(output, 0)));
                }
                _ => {
                    let mut given = args();
                    let first = (given.next(), given.next(), given.next());
                    let cell = match quickly(&node.op, &node.data_type, tables, first) {
                        Some(cell) => cell,
                        None => {
                            let operand = |id: &NodeId| {
                                let scalar = matches!(graph[*id].op, Op::Literal(_));
                                Ok::<_, Error>(Operand { array: array(id)?, scalar })
                            };
                            let operands: Vec<Operand> = node.args.iter().map(operand).collect::<Result<_>>()?;
                            Cell::of(&host_ops::apply(node, &operands, 1, functions)?, 0)
                        }
                    };
                    cells.push(cell);
                }
            }
        }
        Ok(self.program.outputs.iter().map(|id| cells[self.places[id.index()]].clone()).collect())
    }
}

/// `None` leaves the operation to the kernels for arrays.
#[inline(always)]
fn quickly(
    op: &Op,
    to: &DataType,
    tables: &Tables,
    args: (Option<&Cell>, Option<&Cell>, Option<&Cell>),
) -> Option<Cell> {
    use Cell::{Float, Integer, Null, Other, Text};
    use DataType::{Float32, Float64, Int64, Utf8, Utf8View};
    let Some(first) = args.0 else {
        return if let Tables::Cells(literal) = tables { literal.first().cloned() } else { None };
    };
    Some(match (op, first, args.1, to, tables) {
        (Op::Scale(how), ..) => with_real!(to, T => scaled::<T>(how, first)?),
        (_, Other(_), ..) => return None,
        (Op::Indicator(which), Null, ..) => Float(f64::from(which.is_none())),
        (Op::Indicator(which), Integer(category), ..) => Float(f64::from(*which == Some(*category as i32))),
        (Op::IsNull, ..) => Cell::Boolean(matches!(first, Null)),
        (Op::If, Cell::Boolean(true), then, ..) => then?.clone(),
        (Op::If, ..) => args.2?.clone(),
        (Op::Cast(_) | Op::Category(_) | Op::Pick(_) | Op::FloatKey | Op::Arithmetic(_), Null, ..) => Null,
        (Op::Cast(_), Float(x), _, Float32 | Float64, _) => with_real!(to, T => float(T::of(*x))),
        (Op::Cast(_), Integer(x), _, Float32 | Float64, _) => with_real!(to, T => float(*x as T)),
        (Op::Cast(_), Cell::Boolean(x), _, Float32 | Float64, _) => Float(f64::from(*x)),
        (Op::Cast(_), Integer(_), _, Int64, _) | (Op::Cast(_), Text(_), _, Utf8 | Utf8View, _) => first.clone(),
        (Op::Arithmetic(how), Float(left), Some(Float(right)), ..) => {
            with_real!(to, T => arithmetic(*how, T::of(*left), T::of(*right)))
        }
        (Op::Curve(curve), Float(x), ..) => with_real!(to, T => float(T::of(curve.of(*x)))),
        (Op::FloatKey, Float(x), ..) if !x.is_nan() => Integer(key_of_float(*x)),
        (Op::Category(keys), Text(text), _, _, Tables::Positions(positions)) => {
            Integer(positions.get(&**text).copied().unwrap_or(keys.count() as i64))
        }
        (Op::Category(keys), Integer(key), ..) => match &**keys {
            Keys::Integers(keys) => Integer(keys.binary_search(key).unwrap_or(keys.len()) as i64),
            Keys::Texts(_) => return None,
        },
        (Op::Pick(_), Integer(position), _, _, Tables::Cells(table)) => table.get(*position as usize)?.clone(),
        _ => return None,
    })
}

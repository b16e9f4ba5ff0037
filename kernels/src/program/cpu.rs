//! Runs a program on the CPU, in blocks of rows small enough to stay in cache between operations.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BooleanArray, NullBufferBuilder, UInt32Array, make_array, new_empty_array,
    new_null_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, concat, filter, take};
use rayon::prelude::*;

use super::{Functions, NodeId, NodeMap, Op, Operand, Program, host_lists, host_ops};
use crate::Result;
use crate::column::{Batch, Column, Unfilled};

/// A block's values fill about half of a typical L2 cache.
const BLOCK_VALUES: usize = 1 << 17;
/// A small batch is cut finer, so that threads can share it, but not below this.
const LEAST_BLOCK_VALUES: usize = 1 << 15;
const LEAST_BLOCKS: usize = 16;
/// Or below the rows whose trees and matrices take this long.
const LEAST_BLOCK_NANOSECONDS: usize = 50_000;
const LEAST_BLOCK_ROWS: usize = 64;
/// A list gives up this many of its places at once.
const ELEMENTS: usize = 64;

/// The blocks of a batch. They never depend on the number of threads.
pub(crate) fn blocks(program: &Program, rows: usize) -> Vec<Range<usize>> {
    let width = program.columns_read().len().max(program.outputs.len()).max(1);
    let usual = (BLOCK_VALUES / width).next_power_of_two().clamp(1024, 8192);
    let costly = (LEAST_BLOCK_NANOSECONDS / program.model_nanoseconds().max(1)).max(LEAST_BLOCK_ROWS);
    let least = (LEAST_BLOCK_VALUES / width).max(width).min(costly);
    let size = (rows / LEAST_BLOCKS).max(least).next_power_of_two().min(usual);
    let block = |first: usize| first..rows.min(first + size);
    (0..rows).step_by(size).map(block).collect()
}

#[derive(Clone)]
enum Value {
    One(Operand),
    Many(Arc<[ArrayRef]>),
}

impl Value {
    fn column(array: ArrayRef) -> Value {
        Value::One(Operand { array, scalar: false })
    }

    fn operand(&self) -> &Operand {
        match self {
            Value::One(operand) => operand,
            Value::Many(_) => unreachable!("only `Op::Output` reads a node with several outputs"),
        }
    }
}

pub(crate) struct Evaluator<'a> {
    program: &'a Program,
    functions: &'a dyn Functions,
    order: Vec<NodeId>,
    /// For each node, the last that reads it.
    last_reader: Vec<Option<NodeId>>,
}

impl<'a> Evaluator<'a> {
    pub fn new(program: &'a Program, functions: &'a dyn Functions) -> Self {
        let order = program.graph.reachable(&program.outputs, |_| false);
        let mut last_reader = vec![None; program.graph.len()];
        for &id in &order {
            for arg in &program.graph[id].args {
                last_reader[arg.index()] = Some(id);
            }
        }
        for output in &program.outputs {
            last_reader[output.index()] = None;
        }
        Evaluator { program, functions, order, last_reader }
    }

    /// The program's outputs for some rows of a host batch.
    pub fn block(&self, batch: &Batch, rows: Range<usize>) -> Result<Vec<ArrayRef>> {
        // An error may come from a row that a CASE or an AND would have passed over.
        match self.eagerly(&slices(batch, &rows), rows.len()) {
            Ok(values) => values.iter().map(|value| host_ops::expand(value.operand(), rows.len())).collect(),
            Err(_) => self.panel(batch, rows.clone(), 0..self.program.outputs.len()),
        }
    }

    /// As [`Evaluator::block`], for some of the outputs.
    pub fn panel(&self, batch: &Batch, rows: Range<usize>, outputs: Range<usize>) -> Result<Vec<ArrayRef>> {
        let (input, mut known) = (slices(batch, &rows), NodeMap::default());
        known.reserve(2 * outputs.len());
        let output =
            |&id: &NodeId| host_ops::expand(self.lazily(id, &input, rows.len(), &mut known)?.operand(), rows.len());
        self.program.outputs[outputs].iter().map(output).collect()
    }

    fn eagerly(&self, input: Input<'_>, rows: usize) -> Result<Vec<Value>> {
        let mut values: Vec<Option<Value>> = vec![None; self.last_reader.len()];
        let live =
            |values: &[Option<Value>], id: &NodeId| values[id.index()].clone().expect("kept until its last reader");
        let (mut args, mut unpacked) = (Vec::new(), (None, Vec::new()));
        for &id in &self.order {
            let node = &self.program.graph[id];
            args.extend(node.args.iter().map(|arg| live(&values, arg)));
            values[id.index()] = Some(match &node.op {
                Op::Element { index, width, column } if !args[0].operand().scalar => {
                    let first = index - index % ELEMENTS;
                    if unpacked.0 != Some((node.args[0], first, *width)) {
                        let places = first..(first + ELEMENTS).min(*width);
                        unpacked = (
                            Some((node.args[0], first, *width)),
                            host_lists::elements(&args[0].operand().array, places, *width, column)?,
                        );
                    }
                    Value::column(cast(&unpacked.1[index - first], &node.data_type)?)
                }
                _ => self.apply(id, &args, input, rows)?,
            });
            args.clear();
            for arg in &node.args {
                if self.last_reader[arg.index()] == Some(id) {
                    values[arg.index()] = None;
                }
            }
        }
        let outputs = self.program.outputs.iter();
        Ok(outputs.map(|id| live(&values, id)).collect())
    }

    /// Evaluates each branch only on the rows that reach it.
    fn lazily(&self, id: NodeId, input: Input<'_>, rows: usize, known: &mut NodeMap<Value>) -> Result<Value> {
        if let Some(value) = known.get(&id) {
            return Ok(value.clone());
        }
        let node = &self.program.graph[id];
        let mut args: Vec<Value> = Vec::new();
        for (position, &arg) in node.args.iter().enumerate() {
            let guarded = position > 0 && matches!(node.op, Op::If | Op::And | Op::Or);
            args.push(if guarded {
                let guard = host_ops::expand(args[0].operand(), rows)?;
                let is = |truth| BooleanBuffer::from_iter(guard.as_boolean().iter().map(|b| b == Some(truth)));
                let reaching = match (&node.op, position) {
                    (Op::And, _) => !&is(false),
                    (Op::If, 1) => is(true),
                    _ => !&is(true),
                };
                Value::column(self.only_where(arg, input, reaching.into())?)
            } else {
                self.lazily(arg, input, rows, known)?
            });
        }
        let value = self.apply(id, &args, input, rows)?;
        known.insert(id, value.clone());
        Ok(value)
    }

    /// The node's value where `mask` is true, and NULL elsewhere.
    fn only_where(&self, id: NodeId, input: Input<'_>, mask: BooleanArray) -> Result<ArrayRef> {
        let rows = mask.true_count();
        if rows == 0 {
            return Ok(new_null_array(self.program.graph.data_type(id), mask.len()));
        }
        let narrowed = |column| Ok(filter(&input(column)?, &mask)?);
        let value = self.lazily(id, &narrowed, rows, &mut NodeMap::default())?;
        let mut positions = 0..;
        let spread = mask.values().iter().map(|kept| kept.then(|| positions.next())?);
        let values = host_ops::expand(value.operand(), rows)?;
        Ok(take(&values, &UInt32Array::from_iter(spread), None)?)
    }

    fn apply(&self, id: NodeId, args: &[Value], input: Input<'_>, rows: usize) -> Result<Value> {
        let node = &self.program.graph[id];
        let columns = || args.iter().map(|arg| host_ops::expand(arg.operand(), rows)).collect::<Result<Vec<_>>>();
        Ok(match (&node.op, args) {
            (Op::Input(column), _) => Value::column(input(*column)?),
            (Op::Output(index), [Value::Many(all)]) => Value::column(all[*index].clone()),
            (several, _) if several.has_several_outputs() => Value::Many(several.outputs_on_cpu(&columns()?)?.into()),
            _ => {
                let operands: Vec<Operand> = args.iter().map(|a| a.operand().clone()).collect();
                let scalar = operands.iter().all(|operand| operand.scalar);
                let rows = if scalar { 1 } else { rows };
                let array = host_ops::apply(node, &operands, rows, self.functions)?;
                Value::One(Operand { array, scalar })
            }
        })
    }
}

type Input<'a> = &'a dyn Fn(usize) -> Result<ArrayRef>;

fn slices(batch: &Batch, rows: &Range<usize>) -> impl Fn(usize) -> Result<ArrayRef> {
    |column| Ok(batch.columns[column].host()?.slice(rows.start, rows.len()))
}

pub(super) fn run(program: &Program, functions: &dyn Functions, batch: &Batch) -> Result<Batch> {
    let passed_through = |id: NodeId| Some(batch.columns[program.graph.column(id)?].clone());
    let outputs = program.outputs.iter().copied();
    let computed: Vec<NodeId> = outputs.filter(|&id| passed_through(id).is_none()).collect();
    let mut arrays = compute(&program.graph.program(&computed), functions, batch)?.into_iter();
    let column = |&id| passed_through(id).or_else(|| arrays.next().map(Column::Host));
    Ok(Batch { rows: batch.rows, columns: program.outputs.iter().filter_map(column).collect() })
}

/// What is left of a block's array once its fixed-width values are in their place.
enum Rest {
    Nulls(usize, Option<arrow::buffer::NullBuffer>),
    Whole(ArrayRef),
}

fn compute(program: &Program, functions: &dyn Functions, batch: &Batch) -> Result<Vec<ArrayRef>> {
    let types = || (0..program.outputs.len()).map(|index| program.output_type(index));
    if batch.rows == 0 || program.outputs.is_empty() {
        return Ok(types().map(new_empty_array).collect());
    }
    let evaluator = Evaluator::new(program, functions);
    let blocks = blocks(program, batch.rows);
    if let [only] = &blocks[..] {
        return evaluator.block(batch, only.clone());
    }

    // Each block writes straight into the final arrays, so that no output exists twice.
    let mut finals: Vec<Option<(usize, Unfilled)>> =
        types().map(|t| t.primitive_width().map(|width| (width, Unfilled::new(batch.rows * width)))).collect();
    let mut places: Vec<Vec<Option<&mut [MaybeUninit<u8>]>>> = Vec::new();
    places.resize_with(blocks.len(), Vec::new);
    for output in &mut finals {
        let mut parts = (output.as_mut()).map(|(width, memory)| memory.space().chunks_mut(blocks[0].len() * *width));
        for block in &mut places {
            block.push(parts.as_mut().and_then(Iterator::next));
        }
    }
    let settle = |(array, place): (ArrayRef, Option<&mut [MaybeUninit<u8>]>)| match place {
        Some(place) => {
            let data = array.to_data();
            let first = data.offset() * (place.len() / data.len());
            place.write_copy_of_slice(&data.buffers()[0][first..first + place.len()]);
            Rest::Nulls(array.len(), array.nulls().cloned())
        }
        None => Rest::Whole(array),
    };
    let rests: Vec<Vec<Rest>> = (blocks.into_par_iter().zip(places))
        .map(|(rows, places)| {
            let arrays = evaluator.block(batch, rows)?;
            Ok(arrays.into_iter().zip(places).map(settle).collect())
        })
        .collect::<Result<_>>()?;

    let assemble = |(index, output): (usize, Option<(usize, Unfilled)>)| {
        let (mut nulls, mut parts) = (NullBufferBuilder::new(batch.rows), Vec::new());
        for block in &rests {
            match &block[index] {
                Rest::Nulls(_, Some(part)) => nulls.append_buffer(part),
                Rest::Nulls(rows, None) => nulls.append_n_non_nulls(*rows),
                Rest::Whole(part) => parts.push(part.as_ref()),
            }
        }
        let Some((_, memory)) = output else {
            return Ok(concat(&parts)?);
        };
        let data = ArrayData::builder(program.output_type(index).clone())
            .len(batch.rows)
            // SAFETY: every block succeeded, and so wrote its whole part.
            .add_buffer(unsafe { memory.finish() })
            .nulls(nulls.finish());
        Ok(make_array(data.build()?))
    };
    finals.into_iter().enumerate().map(assemble).collect()
}

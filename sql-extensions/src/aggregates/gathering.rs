//! The accumulator of aggregates that need all of a group's rows. It holds them in batches, and deals them out at the end.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, LargeListArray, UInt64Array, new_empty_array};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::{concat, filter, prep_null_mask_filter, take_arrays};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, UInt64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};

/// Rows as columns of equal length. Where groups are mixed, the first is each row's UInt64 group.
pub(super) type Columns = Vec<ArrayRef>;

pub(super) trait Summary: Send + Sync + 'static {
    /// What is held of the arguments, which come after the groups. It may have fewer rows.
    fn condense(&self, rows: Columns) -> Result<Columns>;

    /// A value for each group's rows.
    fn finish(&self, groups: Vec<Columns>) -> Result<ArrayRef>;
}

pub(super) fn state_fields(name: &str, held: Vec<DataType>) -> Vec<FieldRef> {
    let field = |(at, item)| Arc::new(Field::new(format!("{name}[{at}]"), DataType::new_large_list(item, true), true));
    held.into_iter().enumerate().map(field).collect()
}

fn keep_rows(rows: Columns, mask: &BooleanArray) -> Result<Columns> {
    Ok(rows.iter().map(|column| filter(column, mask)).collect::<Result<_, _>>()?)
}

pub(super) fn without_nulls(rows: Columns) -> Result<Columns> {
    match rows.iter().fold(None, |nulls, column| NullBuffer::union(nulls.as_ref(), column.nulls())) {
        Some(present) => keep_rows(rows, &BooleanArray::from(present.into_inner())),
        None => Ok(rows),
    }
}

pub(super) struct Gathering {
    summary: Arc<dyn Summary>,
    /// Of what is held, without the groups.
    types: Vec<DataType>,
    batches: Vec<Columns>,
    groups: usize,
    bytes: usize,
}

fn numbers(groups: impl Iterator<Item = usize>) -> ArrayRef {
    Arc::new(UInt64Array::from_iter_values(groups.map(|group| group as u64)))
}

impl Gathering {
    pub fn new(summary: Arc<dyn Summary>, types: Vec<DataType>) -> Gathering {
        Gathering { summary, types, batches: Vec::new(), groups: 0, bytes: 0 }
    }

    fn hold(&mut self, rows: Columns, groups: usize) -> Result<()> {
        self.bytes += rows.iter().map(|column| column.to_data().get_slice_memory_size()).sum::<Result<usize, _>>()?;
        self.batches.push(rows);
        self.groups = groups;
        Ok(())
    }

    /// The rows of the groups that are due, in the order of those, and where each group ends.
    fn emit(&mut self, due: EmitTo) -> Result<(Columns, OffsetBuffer<i64>)> {
        let (count, batches) =
            (if let EmitTo::First(count) = due { count } else { self.groups }, std::mem::take(&mut self.batches));
        let column = |(at, data_type): (usize, &DataType)| match batches.is_empty() {
            true => Ok(new_empty_array(data_type)),
            false => concat(&Vec::from_iter(batches.iter().map(|batch: &Columns| &*batch[at] as &dyn Array))),
        };
        let mut rows: Columns =
            [&DataType::UInt64].into_iter().chain(&self.types).enumerate().map(column).collect::<Result<_, _>>()?;
        drop(batches);
        let (groups, mut sizes) = (rows.remove(0).as_primitive::<UInt64Type>().values().clone(), vec![0; self.groups]);
        groups.iter().for_each(|&group| sizes[group as usize] += 1);
        let ends = OffsetBuffer::<i64>::from_lengths(sizes.iter().copied());
        if !groups.is_sorted() {
            let (mut next, mut order) = (ends.to_vec(), vec![0; groups.len()]);
            for (row, &group) in (0..).zip(&groups) {
                order[next[group as usize] as usize] = row;
                next[group as usize] += 1;
            }
            rows = take_arrays(&rows, &UInt64Array::from(order), None)?;
        }
        let (taken, later) = (
            ends[count] as usize,
            sizes[count..].iter().enumerate().flat_map(|(group, &size)| std::iter::repeat_n(group, size)),
        );
        (self.bytes, self.groups) = (0, 0);
        if count < sizes.len() {
            let rest = rows.iter().map(|column| column.slice(taken, column.len() - taken));
            self.hold([numbers(later)].into_iter().chain(rest).collect(), sizes.len() - count)?;
        }
        Ok((rows.iter().map(|column| column.slice(0, taken)).collect(), ends.slice(0, count)))
    }

    /// The one group, for an accumulator that may be asked again.
    fn copy(&self) -> Gathering {
        Gathering {
            summary: self.summary.clone(),
            types: self.types.clone(),
            batches: self.batches.clone(),
            groups: 1,
            bytes: self.bytes,
        }
    }
}

impl GroupsAccumulator for Gathering {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        mask: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        let mut rows = [&[numbers(groups.iter().copied())], values].concat();
        if let Some(mask) = mask {
            rows = keep_rows(rows, &if mask.null_count() > 0 { prep_null_mask_filter(mask) } else { mask.clone() })?;
        }
        self.hold(self.summary.condense(rows)?, count)
    }

    fn evaluate(&mut self, due: EmitTo) -> Result<ArrayRef> {
        let (rows, ends) = self.emit(due)?;
        let group = |ends: &[i64]| {
            rows.iter().map(|column| column.slice(ends[0] as usize, (ends[1] - ends[0]) as usize)).collect()
        };
        crate::blocking(|| self.summary.finish(ends.windows(2).map(group).collect()))
    }

    fn state(&mut self, due: EmitTo) -> Result<Vec<ArrayRef>> {
        let (rows, ends) = self.emit(due)?;
        let list = |column: ArrayRef| {
            Arc::new(LargeListArray::new(
                Arc::new(Field::new_list_field(column.data_type().clone(), true)),
                ends.clone(),
                column,
                None,
            ))
        };
        Ok(rows.into_iter().map(|column| list(column) as ArrayRef).collect())
    }

    fn merge_batch(&mut self, lists: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        let sizes = lists[0].as_list::<i64>().offsets().lengths();
        let items = lists.iter().map(|list| {
            let (ends, items) = (list.as_list::<i64>().offsets(), list.as_list::<i64>().values());
            items.slice(ends[0] as usize, (ends[list.len()] - ends[0]) as usize)
        });
        self.hold(
            [numbers(groups.iter().zip(sizes).flat_map(|(&group, size)| std::iter::repeat_n(group, size)))]
                .into_iter()
                .chain(items)
                .collect(),
            count,
        )
    }

    fn convert_to_state(&self, values: &[ArrayRef], mask: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let (mut apart, rows) = (Gathering::new(self.summary.clone(), self.types.clone()), values[0].len());
        GroupsAccumulator::update_batch(&mut apart, values, &Vec::from_iter(0..rows), mask, rows)?;
        GroupsAccumulator::state(&mut apart, EmitTo::All)
    }

    fn size(&self) -> usize {
        self.bytes
    }
}

impl std::fmt::Debug for Gathering {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} batches", self.batches.len())
    }
}

impl Accumulator for Gathering {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        GroupsAccumulator::update_batch(self, values, &vec![0; values[0].len()], None, 1)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&GroupsAccumulator::evaluate(&mut self.copy(), EmitTo::All)?, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let lists = GroupsAccumulator::state(&mut self.copy(), EmitTo::All)?;
        Ok(lists.iter().map(|list| ScalarValue::LargeList(Arc::new(list.as_list().clone()))).collect())
    }

    fn merge_batch(&mut self, lists: &[ArrayRef]) -> Result<()> {
        GroupsAccumulator::merge_batch(self, lists, &vec![0; lists[0].len()], 1)
    }

    fn size(&self) -> usize {
        self.bytes
    }
}

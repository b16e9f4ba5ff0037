//! Takes the host's lists of numbers apart into columns, and puts them together.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, UInt64Array};
use arrow::compute::{cast, interleave, take};
use arrow::datatypes::DataType;

use crate::simd::{Real, with_real};
use crate::{Error, Result};

/// The rows that are turned over together, so that both sides use whole cache lines.
const TILE_ROWS: usize = 16;

fn are_plain_floats(array: &ArrayRef) -> bool {
    matches!(array.data_type(), DataType::Float32 | DataType::Float64) && array.null_count() == 0
}

/// A column for each of these places of lists that must have `width` numbers.
pub(super) fn elements(lists: &ArrayRef, places: Range<usize>, width: usize, column: &str) -> Result<Vec<ArrayRef>> {
    let (values, starts): (_, Vec<usize>) = if let Some(list) = lists.as_list_opt::<i32>() {
        (list.values(), list.value_offsets().iter().map(|&start| start as usize).collect())
    } else if let Some(list) = lists.as_list_opt::<i64>() {
        (list.values(), list.value_offsets().iter().map(|&start| start as usize).collect())
    } else {
        let list = lists.as_fixed_size_list();
        (list.values(), (0..=list.len()).map(|row| row * list.value_length() as usize).collect())
    };
    let start_of = |(row, ends): (usize, &[usize])| match ends[1] - ends[0] {
        _ if lists.is_null(row) => Ok(None),
        length if length == width => Ok(Some(ends[0] as u64)),
        length => {
            Err(Error::Data(format!("column \"{column}\" has a list of {length} numbers where {width} are expected")))
        }
    };
    let present = starts.windows(2).enumerate().map(start_of).collect::<Result<UInt64Array>>()?;
    if lists.null_count() > 0 || !are_plain_floats(values) {
        let positions = |place: usize| present.unary::<_, arrow::datatypes::UInt64Type>(|start| start + place as u64);
        return places.map(|place| Ok(take(values, &positions(place), None)?)).collect();
    }
    with_real!(values.data_type(), T => {
        let mut columns = Vec::from_iter(places.clone().map(|_| Vec::with_capacity(lists.len())));
        for tile in T::slice(values)[starts[0]..starts[lists.len()]].chunks(TILE_ROWS * width) {
            for (place, column) in places.clone().zip(&mut columns) {
                column.extend(tile.chunks_exact(width).map(|row| row[place]));
            }
        }
        Ok(columns.into_iter().map(|column| T::array(column, None)).collect())
    })
}

/// A list of one number from each of `elements`, with the NULLs of `like`.
pub(super) fn list(like: &ArrayRef, elements: &[ArrayRef], to: &DataType) -> Result<ArrayRef> {
    let (DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _)) = to else {
        return Err(Error::Internal(format!("{to} is not a list")));
    };
    let width = elements.len();
    let values = if elements.iter().all(|element| are_plain_floats(element) && element.data_type() == item.data_type())
    {
        with_real!(item.data_type(), T => {
            let (columns, mut values) = (Vec::from_iter(elements.iter().map(T::slice)), vec![0.0; like.len() * width]);
            for (first, tile) in (0..).step_by(TILE_ROWS).zip(values.chunks_mut(TILE_ROWS * width)) {
                for (place, column) in columns.iter().enumerate() {
                    tile.chunks_exact_mut(width).zip(&column[first..]).for_each(|(row, &x)| row[place] = x);
                }
            }
            T::array(values, None)
        })
    } else {
        let row_major = Vec::from_iter((0..like.len() * width).map(|at| (at % width, at / width)));
        interleave(&Vec::from_iter(elements.iter().map(AsRef::as_ref)), &row_major)?
    };
    let lists = FixedSizeListArray::try_new(item.clone(), width as i32, values, like.logical_nulls())?;
    Ok(cast(&lists, to)?)
}

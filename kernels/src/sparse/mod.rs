//! Sparse columns: for each row a list of indices and values. They are only ever multiplied by a
//! dense matrix, from the right or, for sums over the rows, from the left.

mod gpu;

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, Float32Array, Int32Array, ListArray, StructArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Float32Type, Int32Type};
pub(crate) use gpu::{Factors, column_of, one_hot_on_gpu, products_on_gpu, sums_on_gpu};
use serde::{Deserialize, Serialize};

use crate::program::packed;
use crate::simd::Real;
use crate::{Error, Result};

static ENTRY: LazyLock<Fields> = LazyLock::new(|| {
    [("index", DataType::Int32), ("value", DataType::Float32)]
        .map(|(name, of)| Field::new(name, of, true))
        .to_vec()
        .into()
});

pub fn sparse_type() -> DataType {
    DataType::new_list(DataType::Struct(ENTRY.clone()), true)
}

/// Whether it is a list of `index` and `value`, which can be cast to [`sparse_type`].
pub fn is_like_sparse(data_type: &DataType) -> bool {
    let (DataType::List(item) | DataType::LargeList(item)) = data_type else { return false };
    let DataType::Struct(fields) = item.data_type() else { return false };
    matches!(&fields[..], [index, value] if (index.name().as_str(), value.name().as_str()) == ("index", "value")
        && index.data_type().is_integer() && value.data_type().is_numeric())
}

pub(crate) fn is_entry(item: &FieldRef) -> bool {
    matches!(item.data_type(), DataType::Struct(fields) if *fields == *ENTRY)
}

pub(crate) fn entries(indices: Vec<i32>, values: Vec<f32>) -> StructArray {
    let columns: [ArrayRef; 2] = [Arc::new(Int32Array::from(indices)), Arc::new(Float32Array::from(values))];
    StructArray::new(ENTRY.clone(), columns.into(), None)
}

/// The indices and the values of some entries, none of which may be NULL.
pub(crate) fn parts(entries: &dyn Array) -> Result<(&[i32], &[f32])> {
    let entries = entries.as_struct();
    if entries.null_count() + entries.columns().iter().map(|column| column.null_count()).sum::<usize>() > 0 {
        return Err(Error::Data("an entry of a sparse column is NULL, or has a NULL in it".into()));
    }
    Ok((
        entries.column(0).as_primitive::<Int32Type>().values(),
        entries.column(1).as_primitive::<Float32Type>().values(),
    ))
}

/// `ends` starts with 0.
pub(crate) fn array(
    ends: Vec<usize>,
    indices: Vec<i32>,
    values: Vec<f32>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let ends: Vec<i32> = ends
        .into_iter()
        .map(i32::try_from)
        .collect::<Result<_, _>>()
        .map_err(|_| Error::Data("a batch of a sparse column has over 2,147,483,647 entries".into()))?;
    let item = Arc::new(Field::new_list_field(DataType::Struct(ENTRY.clone()), true));
    Ok(Arc::new(ListArray::try_new(item, OffsetBuffer::new(ends.into()), Arc::new(entries(indices, values)), nulls)?))
}

/// A host column, in which a NULL row is an empty one.
pub struct SparseRows<'a> {
    lists: &'a ListArray,
    indices: &'a [i32],
    values: &'a [f32],
}

impl<'a> SparseRows<'a> {
    pub fn of(array: &'a ArrayRef) -> Result<Self> {
        let lists = array.as_list::<i32>();
        parts(lists.values()).map(|(indices, values)| SparseRows { lists, indices, values })
    }

    /// A negative index comes as a huge one.
    #[inline(always)]
    pub fn row(&self, row: usize) -> impl Iterator<Item = (usize, f64)> + use<'a> {
        let ends = self.lists.value_offsets();
        let range = if self.lists.is_null(row) { 0..0 } else { ends[row] as usize..ends[row + 1] as usize };
        let pairs = self.indices[range.clone()].iter().zip(&self.values[range]);
        pairs.map(|(&index, &value)| (index as usize, value.into()))
    }

    /// Adds each row's products with the matrix of `columns.len()` numbers for each index.
    pub(crate) fn add_products<T: Real>(
        &self,
        rows: Range<usize>,
        reading: Reading,
        matrix: &[f64],
        columns: &mut [Vec<T>],
    ) {
        let (count, mut sums) = (columns.len(), vec![0.0; columns.len()]);
        let width = matrix.len() / count;
        for (at, row) in rows.enumerate() {
            let entries =
                self.row(row).filter(|entry| entry.0 < width).map(|(index, value)| (index, reading.of(value)));
            if let [only] = columns {
                only[at] +=
                    T::of(entries.map(|(index, value)| value * matrix[index]).fold(0.0, |sum, term| sum + term));
                continue;
            }
            sums.fill(0.0);
            for (index, value) in entries {
                sums.iter_mut().zip(&matrix[index * count..]).for_each(|(sum, weight)| *sum += value * weight);
            }
            columns.iter_mut().zip(&sums).for_each(|(column, &sum)| column[at] += T::of(sum));
        }
    }

    /// Adds a row's entries times `factors` to the sums from `first` on, of the `count` that each index has.
    #[inline(always)]
    pub(crate) fn add_to_sums(
        &self,
        row: usize,
        reading: Reading,
        (first, count): (usize, usize),
        factors: &[f64],
        sums: &mut [f64],
    ) {
        let width = sums.len() / count;
        for (index, value) in self.row(row).filter(|entry| entry.0 < width) {
            let places = sums[index * count + first..].iter_mut();
            places.zip(factors).for_each(|(sum, factor)| *sum += reading.of(value) * factor);
        }
    }
}

/// What counts as an entry's value.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reading {
    Value,
    Square,
    /// 1 above this, and else 0.
    Above(f64),
}

impl Reading {
    #[inline(always)]
    fn of(self, value: f64) -> f64 {
        match self {
            Reading::Value => value,
            Reading::Square => value * value,
            Reading::Above(threshold) => f64::from(value > threshold),
        }
    }
}

/// A sparse column as a pass reads it. Indices from `width` on are left out.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SparseInput {
    pub column: usize,
    pub width: usize,
    pub reading: Reading,
}

/// An operation from a sparse column to Float64 columns, which are 0 for NULL.
#[derive(Debug, Serialize, Deserialize)]
pub enum Sparse {
    /// The matrix has `outputs` numbers for each index. Entries past its end are left out.
    Product {
        reading: Reading,
        outputs: usize,
        #[serde(with = "packed")]
        matrix: Vec<f64>,
    },
    /// One more than the greatest index, which is huge for a negative one; the least value or 0; and the sum of the squares.
    Extent,
}

impl Sparse {
    pub(crate) fn outputs(&self) -> usize {
        if let Sparse::Product { outputs, .. } = self { *outputs } else { 3 }
    }

    pub(crate) fn is_sound(&self) -> bool {
        !matches!(self, Sparse::Product { outputs, matrix, .. } if matrix.is_empty() || matrix.len().checked_rem(*outputs) != Some(0))
    }

    pub(crate) fn on_cpu(&self, array: &ArrayRef) -> Result<Vec<ArrayRef>> {
        let (rows, mut columns) = (SparseRows::of(array)?, vec![vec![0f64; array.len()]; self.outputs()]);
        match self {
            Sparse::Product { reading, matrix, .. } => {
                rows.add_products(0..array.len(), *reading, matrix, &mut columns)
            }
            Sparse::Extent => {
                for (row, (index, value)) in
                    (0..array.len()).flat_map(|row| rows.row(row).map(move |entry| (row, entry)))
                {
                    columns[0][row] = columns[0][row].max(f64::from(index as u32) + 1.0);
                    columns[1][row] = columns[1][row].min(value);
                    columns[2][row] += value * value;
                }
            }
        }
        Ok(columns.into_iter().map(|column| f64::array(column, None)).collect())
    }
}

/// A 1 at each Int32 position that is below `width`, and an empty row for any other.
pub(crate) fn one_hot(positions: &ArrayRef, width: usize) -> Result<ArrayRef> {
    let (mut ends, mut indices) = (Vec::with_capacity(positions.len() + 1), Vec::with_capacity(positions.len()));
    ends.push(0);
    for position in positions.as_primitive::<Int32Type>() {
        indices.extend(position.filter(|&position| (position as usize) < width));
        ends.push(indices.len());
    }
    let ones = vec![1.0; indices.len()];
    array(ends, indices, ones, positions.nulls().cloned())
}

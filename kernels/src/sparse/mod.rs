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
use crate::simd::{Real, prefetch, vectorized};
use crate::{Error, Result};

/// A matrix of this size stays in a near cache.
const CACHED_BYTES: usize = 1 << 21;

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

/// Runs `body` for pieces of `0..count` whose sizes are constants, so that their sums stay in registers.
macro_rules! in_pieces {
    ($count:expr, $first:ident, $size:ident => $body:expr) => {
        in_pieces!($count, $first, $size => $body, 16, 8, 4, 2, 1)
    };
    ($count:expr, $first:ident, $size:ident => $body:expr, $($each:literal),+) => {{
        let mut $first = 0;
        $(while $count - $first >= $each {
            const $size: usize = $each;
            $body;
            $first += $size;
        })+
    }};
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

    /// The entries below `width`, as `reading` has them.
    #[inline(always)]
    pub(crate) fn read(&self, row: usize, reading: Reading, width: usize) -> impl Iterator<Item = (usize, f64)> {
        self.row(row).filter(move |entry| entry.0 < width).map(move |(index, value)| (index, reading.of(value)))
    }

    /// Starts bringing into cache the `count` numbers that `matrix` has for each index of a row, if there is that row.
    #[inline(always)]
    fn prefetch(&self, row: usize, matrix: &[f64], count: usize) {
        if row < self.lists.len() && size_of_val(matrix) > CACHED_BYTES {
            for numbers in self.row(row).filter_map(|(index, _)| matrix.get(index.checked_mul(count)?..)?.get(..count))
            {
                numbers.iter().step_by(8).chain(numbers.last()).for_each(prefetch);
            }
        }
    }

    /// Adds each row's products with the matrix of `columns.len()` numbers for each index.
    pub(crate) fn add_products<T: Real>(
        &self,
        rows: Range<usize>,
        reading: Reading,
        matrix: &[f64],
        columns: &mut [Vec<T>],
    ) {
        #[inline(always)]
        fn piece<const SIZE: usize>(
            entries: impl Iterator<Item = (usize, f64)>,
            matrix: &[f64],
            count: usize,
        ) -> [f64; SIZE] {
            let mut sums = [0.0; SIZE];
            for (index, value) in entries {
                let weights = &matrix[index * count..][..SIZE];
                for lane in 0..SIZE {
                    sums[lane] = value.mul_add(weights[lane], sums[lane]);
                }
            }
            sums
        }
        let (count, width) = (columns.len(), matrix.len() / columns.len());
        vectorized!(for (at, row) in rows.enumerate() {
            self.prefetch(row + 1, matrix, count);
            in_pieces!(count, first, SIZE => {
                let sums = piece::<SIZE>(self.read(row, reading, width), &matrix[first..], count);
                columns[first..].iter_mut().zip(sums).for_each(|(column, sum)| column[at] += T::of(sum));
            });
        })
    }

    /// Adds each row's entries, times its value in each of `factors`, to the sums that each index has for those.
    pub(crate) fn add_to_sums<T: Real>(
        &self,
        rows: Range<usize>,
        reading: Reading,
        factors: &[Vec<T>],
        sums: &mut [f64],
    ) {
        #[inline(always)]
        fn piece<const SIZE: usize>(
            entries: impl Iterator<Item = (usize, f64)>,
            factors: [f64; SIZE],
            sums: &mut [f64],
            count: usize,
        ) {
            for (index, value) in entries {
                let sums = &mut sums[index * count..][..SIZE];
                for lane in 0..SIZE {
                    sums[lane] = value.mul_add(factors[lane], sums[lane]);
                }
            }
        }
        let (count, width) = (factors.len(), sums.len() / factors.len());
        vectorized!(for (at, row) in rows.enumerate() {
            self.prefetch(row + 1, sums, count);
            in_pieces!(count, first, SIZE => {
                let mut own = [0.0; SIZE];
                own.iter_mut().zip(&factors[first..]).for_each(|(own, factors)| *own = factors[at].into());
                piece(self.read(row, reading, width), own, &mut sums[first..], count);
            });
        })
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
                for row in 0..array.len() {
                    let (end, least, squares) =
                        rows.row(row).fold((0, 0.0, 0.0), |(end, least, squares), (index, value)| {
                            (
                                end.max(u64::from(index as u32) + 1),
                                if value < least { value } else { least },
                                squares + value * value,
                            )
                        });
                    columns
                        .iter_mut()
                        .zip([end as f64, least, squares])
                        .for_each(|(column, found)| column[row] = found);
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

//! Runs sparse.cu.

use std::sync::Arc;

use arrow::datatypes::DataType;

use super::{Reading, Sparse, sparse_type};
use crate::Result;
use crate::column::{Column, DeviceColumn};
use crate::gpu::{Buffer, Gpu, Source, source};

const SOURCE: Source = source!("sparse.cu");
/// Threads that share a row's entries.
const TEAM: usize = 8;

/// The `Input` of sparse.cu.
fn input(column: &DeviceColumn, reading: Reading, width: usize) -> [u64; 5] {
    let ([values, validity], (kind, threshold)) = (
        column.addresses(),
        match reading {
            Reading::Value => (0, 0.0),
            Reading::Square => (1, 0.0),
            Reading::Above(threshold) => (2, threshold),
        },
    );
    [values, validity, kind, threshold.to_bits(), width as u64]
}

/// Adds each row's products to the f64 columns at these addresses.
///
/// # Safety
/// The column and each of the others must have `rows`.
pub(crate) unsafe fn products_on_gpu(
    gpu: &Gpu,
    (column, rows): (&DeviceColumn, usize),
    reading: Reading,
    matrix: &[f64],
    to: &[u64],
) -> Result<()> {
    let (on_device, addresses) = (gpu.put(matrix)?, gpu.put(to)?);
    let rest = [on_device.address(), to.len() as u64, addresses.address()];
    // SAFETY: the matrix has a number for each index below the width and each output.
    unsafe {
        gpu.for_each(
            SOURCE,
            c"multiply",
            rows * to.len(),
            &[&input(column, reading, matrix.len() / to.len())[..], &rest].concat(),
        )
    }
}

/// What each row's entries are multiplied by, for each of some sums.
pub(crate) enum Factors {
    /// For each sum, a column of f64. They lie one after another.
    Each(u64),
    /// A row counts only for the sum that its Int32 group names, by its f64 weight, or 1 if that address is 0.
    OwnGroup { groups: u64, weights: u64 },
}

/// For each index, `count` sums over the rows. They are added as integers, so their order does not matter.
///
/// # Safety
/// The column and the factors must have `rows`, and each group must be below `count`.
pub(crate) unsafe fn sums_on_gpu(
    gpu: &Gpu,
    (column, rows): (&DeviceColumn, usize),
    (reading, width): (Reading, usize),
    factors: Factors,
    count: usize,
) -> Result<Vec<f64>> {
    let (groups, factors) = match factors {
        Factors::Each(columns) => (0, columns),
        Factors::OwnGroup { groups, weights } => (groups, weights),
    };
    let (bound, sums) = (gpu.allocate_filled(8, 0)?, gpu.allocate_filled(8 * width * count, 0)?);
    let arguments = [&input(column, reading, width)[..], &[groups, factors, count as u64, bound.address()]].concat();
    // SAFETY: there are `count` sums for each index below the width.
    unsafe {
        gpu.for_each(SOURCE, c"find_bound", rows, &arguments)?;
        gpu.for_each(SOURCE, c"add_rows", rows * TEAM, &[&arguments[..], &[sums.address()]].concat())?;
        gpu.for_each(SOURCE, c"to_floats", width * count, &[rows as u64, bound.address(), sums.address()])?;
    }
    gpu.get(&sums)
}

impl Sparse {
    pub(crate) fn on_gpu(&self, gpu: &Gpu, column: &DeviceColumn, rows: usize) -> Result<Vec<Column>> {
        let zeros = |_| DeviceColumn::zeros(gpu, &DataType::Float64, rows, false);
        let outputs: Vec<DeviceColumn> = (0..self.outputs()).map(zeros).collect::<Result<_>>()?;
        let addresses = Vec::from_iter(outputs.iter().map(|output| output.values.address()));
        // SAFETY: each column has `rows`.
        unsafe {
            match self {
                Sparse::Product { reading, matrix, .. } => {
                    products_on_gpu(gpu, (column, rows), *reading, matrix, &addresses)?
                }
                Sparse::Extent => {
                    gpu.for_each(SOURCE, c"measure", rows, &[&column.addresses()[..], &addresses].concat())?
                }
            }
        }
        Ok(outputs.into_iter().map(Column::Device).collect())
    }
}

/// A column whose views are yet to be written, with the NULLs of `like`.
pub(crate) fn column_of(gpu: &Gpu, like: &DeviceColumn, rows: usize, entries: Buffer) -> Result<DeviceColumn> {
    let column = DeviceColumn::allocate(gpu, &sparse_type(), rows, false)?;
    Ok(DeviceColumn { validity: like.validity.clone(), heaps: vec![Arc::new(entries)], ..column })
}

pub(crate) fn one_hot_on_gpu(gpu: &Gpu, positions: &DeviceColumn, rows: usize, width: usize) -> Result<Column> {
    let column = column_of(gpu, positions, rows, gpu.allocate(8 * rows)?)?;
    let arguments = [positions.values.address(), width as u64, column.heaps[0].address(), column.values.address()];
    // SAFETY: there is an entry and a view for each row.
    unsafe { gpu.for_each(SOURCE, c"one_hot", rows, &arguments) }.map(|()| column.into())
}

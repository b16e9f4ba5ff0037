//! Runs frames.cu.

use arrow::compute::SortOptions;
use arrow::datatypes::DataType::{self, Decimal128, Int64, UInt32};

use super::keys::Keys;
use super::sheet::Sheet;
use super::{Function, Site};
use crate::Result;
use crate::column::{DeviceColumn, Indices};
use crate::gpu::{Buffer, Grid, source};

const FAN: usize = 8;

/// A count, sum, mean, least or most of the values in each row's frame. `frames` has each one's begin and end.
pub(super) fn fold(
    site: Site,
    function: Function,
    values: DeviceColumn,
    frames: &Buffer,
    returns: &DataType,
) -> Result<DeviceColumn> {
    let (gpu, rows) = (site.gpu, frames.bytes() / 8);
    let (mode, partial_bytes, folded_type) = match (function, &values.data_type) {
        (Function::Least | Function::Most, _) => ("First", 8, UInt32),
        (_, DataType::Float64) => ("Floats", 16, DataType::Float64),
        (_, &Decimal128(digits, scale)) => ("Integers", 32, Decimal128((digits + 10).min(38), scale)),
        (_, other) => ("Integers", 32, other.clone()),
    };
    let settings = format!("constexpr Mode MODE = {mode};");
    let kernel = |name| gpu.kernel(source!("frames.cu"), &settings, name);
    let options = SortOptions { descending: function == Function::Most, nulls_first: false };
    let (keys, levels) =
        (Keys::ordered(gpu, vec![(values.clone(), options)])?, gpu.allocate(rows / (FAN - 1) * partial_bytes)?);
    let (folded, counts) =
        (DeviceColumn::allocate(gpu, &folded_type, rows, true)?, DeviceColumn::allocate(gpu, &Int64, rows, false)?);
    let (mut size, mut below, mut level) = (rows / FAN, 0, levels.address());
    let inputs = [rows as u64, keys.address(), levels.address(), frames.address(), folded.bits as u64 / 8];
    // SAFETY: the levels together have at most a seventh of the rows, and the frames lie within those.
    unsafe {
        while size > 0 {
            gpu.launch(kernel(c"fold_level")?, Grid::each(size), &[size as u64, keys.address(), below, level])?;
            (size, below, level) = (size / FAN, level, level + (size * partial_bytes) as u64);
        }
        gpu.launch(
            kernel(c"fold_frames")?,
            Grid::each(rows),
            &[&inputs[..], &folded.addresses(), &[counts.values.address()]].concat(),
        )?;
    }
    let mut sheet = Sheet::new(rows);
    let result = match function {
        Function::Count => return Ok(counts),
        Function::Least | Function::Most => {
            sheet.column(Indices { column: folded, count: rows }.of_column(gpu, &values)?)
        }
        Function::Mean => {
            let (sum, count) = (sheet.column(folded), sheet.column(counts));
            sheet.mean(sum, count, returns)
        }
        _ => sheet.column(folded),
    };
    let result = sheet.graph.cast(result, returns.clone());
    sheet.run_one(site, result)
}

//! Turns Arrow's strings into the device's, which text.cuh describes, and back.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringViewArray};
use arrow::buffer::{Buffer as HostBuffer, NullBuffer};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::DataType;
use rayon::prelude::*;

use super::{DeviceColumn, LAYOUT};
use crate::Result;
use crate::gpu::{Buffer, Gpu};

const SHORT_BYTES: usize = 12;
const TASK_ROWS: usize = 1 << 14;
/// A downloaded view's buffer starts at a multiple of this.
const BUFFER_STEP: usize = 1 << 31;

pub(crate) fn is_long(text: &[u8]) -> bool {
    text.len() > SHORT_BYTES
}

/// `address` is where the bytes of a long string will be.
#[inline]
pub(crate) fn view_of(text: &[u8], address: u64) -> u128 {
    let mut view = [0; 16];
    view[..4].copy_from_slice(&(text.len() as u32).to_le_bytes());
    if is_long(text) {
        view[4..8].copy_from_slice(&text[..4]);
        view[8..].copy_from_slice(&address.to_le_bytes());
    } else {
        view[4..4 + text.len()].copy_from_slice(text);
    }
    u128::from_le_bytes(view)
}

/// The views of some strings, and the bytes of the long ones, for a place that `reserve` finds for so many.
pub(crate) fn pack(array: &dyn Array, reserve: impl FnOnce(usize) -> Result<u64>) -> Result<(Vec<u128>, Vec<u8>)> {
    let array = cast(array, &DataType::Utf8View)?;
    let array = array.as_string_view();
    let long_ones = |task: usize| {
        let rows = task * TASK_ROWS..array.len().min((task + 1) * TASK_ROWS);
        rows.filter(|&row| array.views()[row] as u32 as usize > SHORT_BYTES && array.is_valid(row))
    };
    let mut views = array.views().to_vec();
    let sizes: Vec<usize> = (0..array.len().div_ceil(TASK_ROWS))
        .into_par_iter()
        .map(|task| long_ones(task).map(|row| array.value(row).len()).sum())
        .collect();
    let mut bytes = vec![0; sizes.iter().sum()];
    let (mut address, mut rest, mut tasks) = (reserve(bytes.len())?, &mut bytes[..], Vec::new());
    for (size, views) in sizes.into_iter().zip(views.chunks_mut(TASK_ROWS)) {
        tasks.push((views, rest.split_off_mut(..size).unwrap_or_default(), address));
        address += size as u64;
    }
    tasks.into_par_iter().enumerate().for_each(|(task, (views, bytes, address))| {
        let mut used = 0;
        for row in long_ones(task) {
            let text = array.value(row).as_bytes();
            bytes[used..][..text.len()].copy_from_slice(text);
            views[row % TASK_ROWS] = view_of(text, address + used as u64);
            used += text.len();
        }
    });
    Ok((views, bytes))
}

impl DeviceColumn {
    /// Arrow's views of some rows, and the bytes of the long ones.
    pub(super) fn packed(&self, gpu: &Gpu, first: usize, rows: usize) -> Result<[Arc<Buffer>; 2]> {
        let [values, validity] = self.addresses();
        let run = |views: u64, bytes: u64| -> Result<Buffer> {
            let used = gpu.allocate_filled(8, 0)?;
            let arguments = [values, validity, self.entries_address(), first as u64, used.address(), views, bytes];
            // SAFETY: the rows are the column's, and the second run has room for what the first counted.
            unsafe { gpu.for_each(LAYOUT, c"pack_texts", rows, &arguments) }.map(|()| used)
        };
        let size = if self.heaps.is_empty() { 0 } else { gpu.get::<u64>(&run(0, 0)?)?[0] as usize };
        let (views, bytes) = (gpu.allocate(16 * rows)?, gpu.allocate(size)?);
        run(views.address(), bytes.address())?;
        Ok([views.into(), bytes.into()])
    }
}

/// From what [`DeviceColumn::packed`] made.
pub(super) fn unpack(
    views: HostBuffer,
    bytes: HostBuffer,
    nulls: Option<NullBuffer>,
    to: &DataType,
) -> Result<ArrayRef> {
    let part = |start: usize| bytes.slice_with_length(start, (bytes.len() - start).min(u32::MAX as usize));
    let buffers: Vec<_> = (0..bytes.len()).step_by(BUFFER_STEP).map(part).collect();
    let array = StringViewArray::try_new(views.into(), buffers, nulls)?;
    Ok(cast_with_options(&array, to, &CastOptions { safe: false, ..CastOptions::default() })?)
}

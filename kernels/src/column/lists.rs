//! Turns Arrow's lists of numbers into the device's, which list.cuh describes, and back.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, LargeListArray, make_array};
use arrow::buffer::{BooleanBuffer, Buffer as HostBuffer, NullBuffer, OffsetBuffer};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, FieldRef};

use super::{Column, DeviceColumn, LAYOUT, Starts, fixed_values};
use crate::gpu::{Buffer, Gpu};
use crate::{Error, Result, sparse};

/// The elements' field and width in bytes, for a list that lives on the device.
pub fn elements_of(data_type: &DataType) -> Option<(&FieldRef, usize)> {
    let (DataType::List(field) | DataType::LargeList(field) | DataType::FixedSizeList(field, _)) = data_type else {
        return None;
    };
    if sparse::is_entry(field) {
        return matches!(data_type, DataType::List(_)).then_some((field, 8));
    }
    let is_number =
        field.data_type().is_integer() || matches!(field.data_type(), DataType::Float32 | DataType::Float64);
    Some((field, field.data_type().primitive_width().filter(|_| is_number)?))
}

pub(crate) fn view_of(length: u32, flags: u32, address: u64) -> u128 {
    u128::from(address) << 64 | u128::from(flags) << 32 | u128::from(length)
}

fn paired(entries: &dyn Array) -> Result<HostBuffer> {
    let (indices, values) = sparse::parts(entries)?;
    let entry = |(&index, value): (&i32, &f32)| u64::from(value.to_bits()) << 32 | u64::from(index as u32);
    Ok(indices.iter().zip(values).map(entry).collect())
}

/// Lists of one float from each of `elements`, with the NULLs of `like`.
pub(crate) fn interleaved(
    gpu: &Gpu,
    like: &DeviceColumn,
    elements: &[Column],
    to: &DataType,
    rows: usize,
) -> Result<Column> {
    let columns: Vec<[u64; 2]> =
        elements.iter().map(|column| Ok(column.device()?.addresses())).collect::<Result<_>>()?;
    let (count, bytes_each) = (rows * columns.len(), elements[0].device()?.bits / 8);
    let flags = if elements.iter().any(Column::may_have_nulls) { (count * bytes_each).div_ceil(16) } else { 0 };
    u32::try_from(flags).map_err(|_| Error::Data("a batch of lists is too large for the GPU".into()))?;
    let (heap, table) = (gpu.allocate(count * bytes_each + 16 * flags + 16)?, gpu.put(&columns)?);
    let lists = DeviceColumn::allocate(gpu, to, rows, false)?;
    let arguments = [
        table.address(),
        columns.len() as u64,
        bytes_each as u64,
        flags as u64,
        heap.address(),
        lists.values.address(),
    ];
    // SAFETY: each column has `rows`, and the heap has room for their values and flags.
    unsafe { gpu.for_each(LAYOUT, c"interleave", count, &arguments)? };
    Ok(DeviceColumn { validity: like.validity.clone(), heaps: vec![heap.into()], ..lists }.into())
}

/// The lists' views, and the contents of their heap, for a place that `reserve` finds for so many bytes.
pub(super) fn pack(
    array: &dyn Array,
    (field, width): (&FieldRef, usize),
    reserve: impl FnOnce(usize) -> Result<u64>,
) -> Result<(Vec<u128>, HostBuffer)> {
    let array = cast(array, &DataType::LargeList(field.clone()))?;
    let (lists, too_long) = (array.as_list::<i64>(), |_| Error::Data("a list is too long for the GPU".into()));
    let (first, end) = (lists.offsets()[0], lists.offsets()[lists.len()]);
    let elements = lists.values().slice(first as usize, (end - first) as usize);
    let (mut bytes, mut flags) =
        (if sparse::is_entry(field) { paired(&elements)? } else { fixed_values(&elements)? }, 0);
    if let Some(nulls) = elements.nulls().filter(|nulls| nulls.null_count() > 0) {
        let (mut both, start) = (bytes.to_vec(), bytes.len().next_multiple_of(16));
        both.resize(2 * start, 0);
        nulls.valid_indices().for_each(|element| both[start + element * width] = 1);
        (bytes, flags) = (both.into(), u32::try_from(start / 16).map_err(too_long)?);
    }
    let address = reserve(bytes.len())?;
    let view = |ends: &[i64]| {
        let length = u32::try_from(ends[1] - ends[0]).map_err(too_long)?;
        Ok(view_of(length, flags, address + (ends[0] - first) as u64 * width as u64))
    };
    Ok((lists.offsets().windows(2).map(view).collect::<Result<_>>()?, bytes))
}

impl DeviceColumn {
    /// For some rows, their Int64 offsets, their elements, and a byte for each that says whether it is there.
    pub(super) fn packed_lists(&self, gpu: &Gpu, first: usize, rows: usize, width: usize) -> Result<[Arc<Buffer>; 3]> {
        let (lengths, source) = (gpu.allocate(4 * rows)?, [&self.addresses()[..], &[first as u64]].concat());
        // SAFETY: the rows are the column's, and there is room for the elements that were counted.
        unsafe {
            gpu.for_each(LAYOUT, c"measure_lists", rows, &[&source[..], &[lengths.address()]].concat())?;
            let starts = Starts::of(gpu, &lengths, rows)?;
            let count = starts.total(gpu)?;
            let (elements, flags) = (gpu.allocate(count * width)?, gpu.allocate(count)?);
            let arguments = [
                source[0] + 16 * first as u64,
                rows as u64,
                starts.sums.address(),
                width as u64,
                elements.address(),
                flags.address(),
            ];
            gpu.for_each(LAYOUT, c"pack_lists", count, &arguments)?;
            Ok([starts.sums, elements, flags].map(Arc::new))
        }
    }
}

/// From what [`DeviceColumn::packed_lists`] made.
pub(super) fn unpack(
    [offsets, elements, flags]: [HostBuffer; 3],
    nulls: Option<NullBuffer>,
    field: &FieldRef,
    to: &DataType,
) -> Result<ArrayRef> {
    let absent = flags.contains(&0).then(|| BooleanBuffer::collect_bool(flags.len(), |at| flags[at] != 0).into());
    let elements = if sparse::is_entry(field) {
        let (indices, values) = elements
            .typed_data::<u64>()
            .iter()
            .map(|&entry| (entry as i32, f32::from_bits((entry >> 32) as u32)))
            .unzip();
        Arc::new(sparse::entries(indices, values))
    } else {
        make_array(
            ArrayData::builder(field.data_type().clone())
                .len(flags.len())
                .add_buffer(elements)
                .nulls(absent)
                .build()?,
        )
    };
    let lists = LargeListArray::try_new(field.clone(), OffsetBuffer::new(offsets.into()), elements, nulls)?;
    Ok(cast_with_options(&lists, to, &CastOptions { safe: false, ..CastOptions::default() })?)
}

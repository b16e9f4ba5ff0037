//! Columns and batches on either device.

mod concat;
pub(crate) mod lists;
mod places;
mod select;
mod spill;
mod starts;
pub(crate) mod texts;
mod transfer;
mod unfilled;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StringViewArray};
use arrow::datatypes::{DataType, IntervalUnit, SchemaRef};

pub(crate) use select::Indices;
pub(crate) use spill::SpillFile;
pub(crate) use starts::Starts;
pub(crate) use transfer::fixed_values;
pub(crate) use unfilled::Unfilled;

use crate::gpu::{Buffer, Gpu, Source, source};
use crate::program::is_text;
use crate::{Error, Result};

/// The most rows in one batch, so that a row's index fits in 32 bits. Offsets into a column's
/// memory are 64 bits wide.
pub const MOST_BATCH_ROWS: usize = 1 << 31;

const LAYOUT: Source = source!("layout.cu");
/// A decimal of up to this many digits takes 64 bits on the device.
const NARROW_DIGITS: u8 = 18;

/// A dictionary of integers, which `length` makes of one of strings, is those integers on the device.
pub(crate) fn unpacked(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) if matches!(**values, DataType::Int32 | DataType::Int64) => values,
        other => other,
    }
}

/// The width of a value, for the types that live on the device. The others stay on the host, even
/// in a device batch.
pub fn device_bits(data_type: &DataType) -> Option<usize> {
    use DataType::*;
    match unpacked(data_type) {
        Boolean => Some(1),
        Int8 | UInt8 => Some(8),
        Int16 | UInt16 => Some(16),
        Int32 | UInt32 | Float32 | Date32 => Some(32),
        Int64 | UInt64 | Float64 | Date64 | Timestamp(..) | Duration(_) | Decimal128(..=NARROW_DIGITS, 0..) => Some(64),
        Decimal128(_, 0..) | Interval(IntervalUnit::MonthDayNano) => Some(128),
        viewed if is_viewed(viewed) => Some(128),
        _ => None,
    }
}

/// Whether the type's values are views, which may point into heaps.
pub(crate) fn is_viewed(data_type: &DataType) -> bool {
    is_text(data_type) || lists::elements_of(data_type).is_some()
}

/// Bitmaps are whole 32-bit words, since kernels write them a word at a time.
pub(crate) fn bytes_for(rows: usize, bits: usize) -> usize {
    (rows * bits).div_ceil(32) * 4
}

/// Arrow's own count leaves out the strings that views point to, and has all the elements of a sliced list's parent.
fn own_bytes(array: &ArrayRef) -> usize {
    let of_lists = |elements: &ArrayRef, first: i64, end: i64| {
        own_bytes(&elements.slice(first as usize, (end - first) as usize)) + size_of::<i32>() * array.len()
    };
    if let Some(lists) = array.as_list_opt::<i32>() {
        of_lists(lists.values(), lists.offsets()[0].into(), lists.offsets()[lists.len()].into())
    } else if let Some(lists) = array.as_list_opt::<i64>() {
        of_lists(lists.values(), lists.offsets()[0], lists.offsets()[lists.len()])
    } else {
        // Views that repeat a string share its bytes.
        let strings = |views: &StringViewArray| match views.data_buffers().iter().map(|buffer| buffer.len()).sum() {
            0 => 0,
            all => views.total_buffer_bytes_used().min(all),
        };
        array.to_data().get_slice_memory_size().unwrap_or(0) + array.as_string_view_opt().map_or(0, strings)
    }
}

/// An Arrow array in device memory: values, and a validity bitmap if it may hold NULLs.
#[derive(Clone, Debug)]
pub struct DeviceColumn {
    pub(crate) data_type: DataType,
    pub(crate) bits: usize,
    pub(crate) values: Arc<Buffer>,
    pub(crate) validity: Option<Arc<Buffer>>,
    /// The strings of a dictionary, which may repeat. The values are then 32-bit positions among them.
    pub(crate) entries: Option<Arc<Buffer>>,
    /// What lists and long strings point into.
    pub(crate) heaps: Vec<Arc<Buffer>>,
}

impl DeviceColumn {
    /// An uninitialized column.
    pub(crate) fn allocate(gpu: &Gpu, data_type: &DataType, rows: usize, nullable: bool) -> Result<DeviceColumn> {
        let bits = DeviceColumn::bits_of(data_type)?;
        let buffer = |bits| gpu.allocate(bytes_for(rows, bits)).map(Arc::new);
        DeviceColumn::new(data_type, buffer(bits)?, nullable.then(|| buffer(1)).transpose()?)
    }

    /// A column of zeros, or of NULLs.
    pub(crate) fn zeros(gpu: &Gpu, data_type: &DataType, rows: usize, are_null: bool) -> Result<DeviceColumn> {
        let buffer = |bits| gpu.allocate_filled(bytes_for(rows, bits), 0).map(Arc::new);
        DeviceColumn::new(
            data_type,
            buffer(DeviceColumn::bits_of(data_type)?)?,
            are_null.then(|| buffer(1)).transpose()?,
        )
    }

    pub(crate) fn new(
        data_type: &DataType,
        values: Arc<Buffer>,
        validity: Option<Arc<Buffer>>,
    ) -> Result<DeviceColumn> {
        let bits = DeviceColumn::bits_of(data_type)?;
        Ok(DeviceColumn { data_type: data_type.clone(), bits, values, validity, entries: None, heaps: Vec::new() })
    }

    fn bits_of(data_type: &DataType) -> Result<usize> {
        device_bits(data_type).ok_or_else(|| Error::Internal(format!("{data_type} is not a device type")))
    }

    pub(crate) fn hold(&mut self, heaps: &[Arc<Buffer>]) {
        self.heaps.extend_from_slice(heaps);
        self.heaps.sort_by_key(|heap| heap.address());
        self.heaps.dedup_by_key(|heap| heap.address());
    }

    pub(crate) fn entries_address(&self) -> u64 {
        self.entries.as_ref().map_or(0, |entries| entries.address())
    }

    /// The addresses of the values and of the validity, or 0 for none.
    pub(crate) fn addresses(&self) -> [u64; 2] {
        let validity = self.validity.as_ref().map_or(0, |bitmap| bitmap.address());
        [self.values.address(), validity]
    }
}

#[derive(Clone, Debug)]
pub enum Column {
    Host(ArrayRef),
    Device(DeviceColumn),
    Spilled(Arc<spill::Spilled>),
}

impl From<DeviceColumn> for Column {
    fn from(column: DeviceColumn) -> Column {
        Column::Device(column)
    }
}

impl Column {
    pub fn data_type(&self) -> &DataType {
        match self {
            Column::Host(array) => array.data_type(),
            Column::Device(column) => &column.data_type,
            Column::Spilled(spilled) => &spilled.data_type,
        }
    }

    pub fn may_have_nulls(&self) -> bool {
        match self {
            Column::Host(array) => array.logical_null_count() > 0,
            Column::Device(column) => column.validity.is_some(),
            Column::Spilled(spilled) => spilled.has_nulls,
        }
    }

    pub(crate) fn device_bytes(&self) -> usize {
        let Column::Device(DeviceColumn { values, validity, entries, heaps, .. }) = self else { return 0 };
        [values].into_iter().chain(validity).chain(entries).chain(heaps).map(|buffer| buffer.bytes()).sum()
    }

    pub fn host(&self) -> Result<&ArrayRef> {
        match self {
            Column::Host(array) => Ok(array),
            _ => Err(Error::Internal("the CPU met a column that is not in host memory".into())),
        }
    }

    pub(crate) fn device(&self) -> Result<&DeviceColumn> {
        match self {
            Column::Device(column) => Ok(column),
            _ => Err(Error::Internal("a kernel met a column that is not on the device".into())),
        }
    }
}

/// Columns of equal length. For work on the CPU all must be host columns, and for work on a GPU those with
/// [`device_bits`] must be device columns; see [`Batch::ready_for`].
#[derive(Clone, Debug)]
pub struct Batch {
    pub rows: usize,
    pub columns: Vec<Column>,
}

impl Batch {
    pub fn of_arrays(rows: usize, arrays: impl IntoIterator<Item = ArrayRef>) -> Batch {
        let columns = arrays.into_iter().map(Column::Host).collect();
        Batch { rows, columns }
    }

    pub fn project(&self, indices: &[usize]) -> Batch {
        Batch { rows: self.rows, columns: indices.iter().map(|&i| self.columns[i].clone()).collect() }
    }

    /// The bytes of the batch's own rows on the host. A slice may keep more than that alive.
    pub fn host_bytes(&self) -> usize {
        let arrays =
            self.columns.iter().filter_map(|column| if let Column::Host(array) = column { Some(array) } else { None });
        arrays.map(own_bytes).sum()
    }

    pub(crate) fn device_bytes(&self) -> usize {
        self.columns.iter().map(Column::device_bytes).sum()
    }

    /// The arrays of a batch that is on the host.
    pub fn arrays(&self) -> Result<Vec<ArrayRef>> {
        (self.columns.iter()).map(|column| column.host().cloned()).collect()
    }

    pub fn to_record_batch(&self, schema: SchemaRef) -> Result<RecordBatch> {
        let options = RecordBatchOptions::new().with_row_count(Some(self.rows));
        let batch = RecordBatch::try_new_with_options(schema, self.arrays()?, &options);
        Ok(batch?)
    }
}

impl From<RecordBatch> for Batch {
    fn from(batch: RecordBatch) -> Batch {
        let (_, arrays, rows) = batch.into_parts();
        Batch::of_arrays(rows, arrays)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::ListArray;
    use arrow::datatypes::Float32Type;

    use super::*;

    #[test]
    fn a_slice_counts_its_own_strings_and_elements() {
        let texts = StringViewArray::from_iter_values((0..100).map(|row| format!("{row:1000}")));
        let lists = ListArray::from_iter_primitive::<Float32Type, _, _>((0..100).map(|_| Some([Some(1.0); 250])));
        for array in [Arc::new(texts) as ArrayRef, Arc::new(lists)] {
            assert!((10_000..10_200).contains(&Batch::of_arrays(10, [array.slice(5, 10)]).host_bytes()));
        }
    }
}

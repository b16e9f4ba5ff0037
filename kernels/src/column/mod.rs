//! Columns and batches on either device.

mod select;
mod transfer;
mod unfilled;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, SchemaRef};

pub(crate) use unfilled::Unfilled;

use crate::gpu::{Buffer, Gpu};
use crate::{Error, Result};

/// The most rows in one batch, so that a row's index fits in 32 bits. Offsets into a column's
/// memory are 64 bits wide.
pub const MOST_BATCH_ROWS: usize = 1 << 31;

/// The width of a value, for the types that live on the device. Strings, decimals and nested
/// types stay on the host until a program turns them into numbers.
pub fn device_bits(data_type: &DataType) -> Option<usize> {
    use DataType::*;
    match data_type {
        Boolean => Some(1),
        Int8 | UInt8 => Some(8),
        Int16 | UInt16 => Some(16),
        Int32 | UInt32 | Float32 | Date32 => Some(32),
        Int64 | UInt64 | Float64 | Date64 | Timestamp(..) => Some(64),
        _ => None,
    }
}

/// Bitmaps are whole 32-bit words, since kernels write them a word at a time.
pub(crate) fn bytes_for(rows: usize, bits: usize) -> usize {
    (rows * bits).div_ceil(32) * 4
}

/// An Arrow array in device memory: values, and a validity bitmap if it may hold NULLs.
#[derive(Clone, Debug)]
pub struct DeviceColumn {
    pub(crate) data_type: DataType,
    pub(crate) bits: usize,
    pub(crate) values: Arc<Buffer>,
    pub(crate) validity: Option<Arc<Buffer>>,
}

impl DeviceColumn {
    /// An uninitialized column.
    pub(crate) fn allocate(gpu: &Gpu, data_type: &DataType, rows: usize, nullable: bool) -> Result<DeviceColumn> {
        let bits =
            device_bits(data_type).ok_or_else(|| Error::Internal(format!("{data_type} is not a device type")))?;
        let buffer = |bits| gpu.allocate(bytes_for(rows, bits)).map(Arc::new);
        Ok(DeviceColumn {
            data_type: data_type.clone(),
            bits,
            values: buffer(bits)?,
            validity: nullable.then(|| buffer(1)).transpose()?,
        })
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
}

impl Column {
    pub fn data_type(&self) -> &DataType {
        match self {
            Column::Host(array) => array.data_type(),
            Column::Device(column) => &column.data_type,
        }
    }

    pub fn may_have_nulls(&self) -> bool {
        match self {
            Column::Host(array) => array.logical_null_count() > 0,
            Column::Device(column) => column.validity.is_some(),
        }
    }

    pub fn host(&self) -> Result<&ArrayRef> {
        match self {
            Column::Host(array) => Ok(array),
            Column::Device(_) => Err(Error::Internal("the CPU met a device column".into())),
        }
    }

    pub(crate) fn device(&self) -> Result<&DeviceColumn> {
        match self {
            Column::Device(column) => Ok(column),
            Column::Host(_) => Err(Error::Internal("a kernel met a host column".into())),
        }
    }
}

/// Columns of equal length. On the CPU all are host columns; on the GPU those with
/// [`device_bits`] are device columns.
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
        let arrays = self.columns.iter().filter_map(|column| column.host().ok());
        arrays.flat_map(|array| array.to_data().get_slice_memory_size()).sum()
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

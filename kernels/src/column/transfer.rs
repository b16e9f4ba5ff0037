//! Moves batches between the host and the device.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, Decimal128Array, make_array};
use arrow::buffer::{BooleanBuffer, Buffer as HostBuffer, NullBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type};

use super::{Batch, Column, DeviceColumn, Unfilled, bytes_for, device_bits, is_viewed, lists, texts, unpacked};
use crate::gpu::{Buffer, Gpu};
use crate::program::is_text;
use crate::{Device, Error, Result};

/// What is to be uploaded, and where to.
type Copies = Vec<(HostBuffer, Arc<Buffer>)>;

/// The values of an array of a fixed width, starting at its first row, as the device has them.
pub(crate) fn fixed_values(array: &dyn Array) -> Result<HostBuffer> {
    let array = cast(array, unpacked(array.data_type()))?;
    let (data, bits) = (array.to_data(), device_bits(array.data_type()).unwrap_or_default());
    let values = match (array.as_boolean_opt(), array.as_primitive_opt::<Decimal128Type>()) {
        (Some(booleans), _) => booleans.values().sliced(),
        (_, Some(decimals)) if bits == 64 => {
            let too_long = |_| Error::Data(format!("a value has more digits than its type, {}", array.data_type()));
            let narrow = decimals.iter().map(|value| i64::try_from(value.unwrap_or(0)).map_err(too_long));
            HostBuffer::from_vec(narrow.collect::<Result<Vec<_>>>()?)
        }
        _ => data.buffers()[0].slice(data.offset() * bits / 8),
    };
    Ok(values.slice_with_length(0, (array.len() * bits).div_ceil(8)))
}

fn send(gpu: &Gpu, bytes: HostBuffer, copies: &mut Copies) -> Result<Arc<Buffer>> {
    let buffer = Arc::new(gpu.allocate(bytes.len().next_multiple_of(4))?);
    copies.push((bytes, buffer.clone()));
    Ok(buffer)
}

/// The views of strings or lists. What they point to goes to a new heap.
fn send_views(gpu: &Gpu, array: &dyn Array, heaps: &mut Vec<Arc<Buffer>>, copies: &mut Copies) -> Result<Arc<Buffer>> {
    let reserve = |size| {
        heaps.extend((size > 0).then(|| gpu.allocate(size).map(Arc::new)).transpose()?);
        Ok(heaps.last().map_or(0, |heap| heap.address()))
    };
    let (views, bytes) = match lists::elements_of(array.data_type()) {
        Some(elements) => lists::pack(array, elements, reserve)?,
        None => texts::pack(array, reserve).map(|(views, bytes)| (views, HostBuffer::from_vec(bytes)))?,
    };
    copies.extend(heaps.last().map(|heap| (bytes, heap.clone())));
    send(gpu, HostBuffer::from_vec(views), copies)
}

fn send_column(gpu: &Gpu, array: &ArrayRef, bits: usize, copies: &mut Copies) -> Result<DeviceColumn> {
    let mut heaps = Vec::new();
    // A small slice of a large dictionary is better without it.
    let dictionary =
        array.as_any_dictionary_opt().filter(|dictionary| bits == 128 && dictionary.values().len() <= array.len());
    let (bits, values, entries) = match dictionary {
        Some(dictionary) => {
            let positions = send(gpu, fixed_values(&cast(dictionary.keys(), &DataType::UInt32)?)?, copies)?;
            (32, positions, Some(send_views(gpu, dictionary.values(), &mut heaps, copies)?))
        }
        None if is_viewed(array.data_type()) => (bits, send_views(gpu, array, &mut heaps, copies)?, None),
        None => (bits, send(gpu, fixed_values(array)?, copies)?, None),
    };
    let nulls = array.logical_nulls().filter(|nulls| nulls.null_count() > 0);
    let bitmap =
        |nulls: NullBuffer| send(gpu, nulls.inner().sliced().slice_with_length(0, array.len().div_ceil(8)), copies);
    let validity = nulls.map(bitmap).transpose()?;
    Ok(DeviceColumn { data_type: array.data_type().clone(), bits, values, validity, entries, heaps })
}

impl DeviceColumn {
    /// The buffers that hold some rows, each with its first byte and its number of bytes.
    fn parts(&self, gpu: &Gpu, first: usize, rows: usize) -> Result<Vec<(Arc<Buffer>, usize, usize)>> {
        let part = |buffer: &Arc<Buffer>, bits: usize| (buffer.clone(), first * bits / 8, bytes_for(rows, bits));
        let mut parts = Vec::from_iter(self.validity.iter().map(|bitmap| part(bitmap, 1)));
        let whole = |buffer: Arc<Buffer>| (buffer.clone(), 0, buffer.bytes());
        match lists::elements_of(&self.data_type) {
            Some((_, width)) => parts.extend(self.packed_lists(gpu, first, rows, width)?.map(whole)),
            None if is_text(&self.data_type) => parts.extend(self.packed(gpu, first, rows)?.map(whole)),
            None => parts.push(part(&self.values, self.bits)),
        }
        Ok(parts)
    }

    /// From the contents of its [`DeviceColumn::parts`].
    fn array(&self, rows: usize, mut next: impl FnMut() -> HostBuffer) -> Result<ArrayRef> {
        let nulls = self.validity.as_ref().map(|_| NullBuffer::new(BooleanBuffer::new(next(), 0, rows)));
        let (data_type, values) = (self.data_type.clone(), next());
        if let Some((field, _)) = lists::elements_of(&data_type) {
            return lists::unpack([values, next(), next()], nulls, field, &data_type);
        }
        Ok(match data_type {
            DataType::Decimal128(..) if self.bits == 64 => {
                let wide = values.typed_data::<i64>().iter().map(|&value| i128::from(value));
                Arc::new(Decimal128Array::new(wide.collect(), nulls).with_data_type(data_type))
            }
            _ if is_text(&data_type) => texts::unpack(values, next(), nulls, &data_type)?,
            _ => {
                let data = ArrayData::builder(unpacked(&data_type).clone()).len(rows).add_buffer(values).nulls(nulls);
                cast(&make_array(data.build()?), &data_type)?
            }
        })
    }
}

impl Batch {
    /// Uploads the host columns that have a device type.
    pub fn upload(mut self, gpu: &Gpu) -> Result<Batch> {
        let mut copies = Vec::new();
        for column in &mut self.columns {
            if let (Column::Host(array), Some(bits)) = (&*column, device_bits(column.data_type())) {
                *column = Column::Device(send_column(gpu, array, bits, &mut copies)?);
            }
        }
        let copies: Vec<_> = (copies.iter()).map(|(from, to)| (from.as_slice(), &**to)).collect();
        gpu.upload(&copies)?;
        Ok(self)
    }

    pub fn download(&self, gpu: &Gpu) -> Result<Batch> {
        self.download_rows(gpu, 0, self.rows)
    }

    /// Downloads `rows` rows from `first`, which must be a multiple of 32.
    pub fn download_rows(&self, gpu: &Gpu, first: usize, rows: usize) -> Result<Batch> {
        assert!(first.is_multiple_of(32) && first + rows <= self.rows);
        let gpu = &gpu.on(self.ordinal().unwrap_or(gpu.ordinal()))?;
        let on_device = self.columns.iter().filter_map(|column| column.device().ok());
        let parts = on_device.map(|column| column.parts(gpu, first, rows)).collect::<Result<Vec<_>>>()?.concat();
        let mut landings: Vec<Unfilled> = parts.iter().map(|part| Unfilled::new(part.2)).collect();
        gpu.download(parts.iter().zip(&mut landings).map(|(part, to)| (&*part.0, part.1, to.space())).collect())?;
        // SAFETY: the download wrote every byte.
        let mut landed = landings.into_iter().map(|to| unsafe { to.finish() });

        let arrays = self.columns.iter().map(|column| match column {
            Column::Host(array) => Ok(array.slice(first, rows)),
            Column::Spilled(spilled) => Ok(spilled.read()?.slice(first, rows)),
            Column::Device(column) => column.array(rows, || landed.next().unwrap_or_default()),
        });
        Ok(Batch::of_arrays(rows, arrays.collect::<Result<Vec<_>>>()?))
    }

    /// The arrays of a batch that is on `device`.
    pub fn fetch(&self, device: &Device) -> Result<Vec<ArrayRef>> {
        match device {
            Device::Cpu => self.arrays(),
            Device::Gpu(gpu) => self.download(gpu)?.arrays(),
        }
    }
}

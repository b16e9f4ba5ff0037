//! Moves batches between the host and the device.

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, make_array};
use arrow::buffer::Buffer;

use super::{Batch, Column, DeviceColumn, Unfilled, bytes_for, device_bits};
use crate::gpu::Gpu;
use crate::{Device, Result};

/// An array's values and validity, starting at its first row.
fn host_buffers(array: &ArrayRef, bits: usize) -> (Buffer, Option<Buffer>) {
    let values = match array.as_boolean_opt() {
        Some(booleans) => booleans.values().sliced(),
        None => {
            let data = array.to_data();
            data.buffers()[0].slice(data.offset() * bits / 8)
        }
    };
    let trim = |buffer: Buffer, bits: usize| buffer.slice_with_length(0, (array.len() * bits).div_ceil(8));
    let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
    let validity = nulls.map(|nulls| trim(nulls.inner().sliced(), 1));
    (trim(values, bits), validity)
}

impl Batch {
    /// Uploads the host columns that have a device type.
    pub fn upload(mut self, gpu: &Gpu) -> Result<Batch> {
        let mut copies = Vec::new();
        for column in &mut self.columns {
            let (Column::Host(array), Some(bits)) = (&*column, device_bits(column.data_type())) else {
                continue;
            };
            let (values, validity) = host_buffers(array, bits);
            let on_device = DeviceColumn::allocate(gpu, array.data_type(), self.rows, validity.is_some())?;
            copies.push((values, on_device.values.clone()));
            copies.extend(validity.zip(on_device.validity.clone()));
            *column = Column::Device(on_device);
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
        let on_device = || self.columns.iter().filter_map(|c| c.device().ok());
        let sources = || {
            on_device().flat_map(|column| {
                let validity = column.validity.as_deref().map(|bitmap| (bitmap, 1));
                [(&*column.values, column.bits)].into_iter().chain(validity)
            })
        };
        let mut landings: Vec<Unfilled> = sources().map(|(_, bits)| Unfilled::new(bytes_for(rows, bits))).collect();
        let copies = sources().zip(&mut landings).map(|((from, bits), to)| (from, first * bits / 8, to.space()));
        gpu.download(copies.collect())?;
        // SAFETY: the download wrote every byte.
        let mut landed = landings.into_iter().map(|to| unsafe { to.finish() });

        let arrays = self.columns.iter().map(|column| match column {
            Column::Host(array) => Ok(array.slice(first, rows)),
            Column::Device(column) => {
                let data = ArrayData::builder(column.data_type.clone())
                    .len(rows)
                    .add_buffers(landed.next())
                    .null_bit_buffer(column.validity.as_ref().and_then(|_| landed.next()));
                Ok(make_array(data.build()?))
            }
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

//! Plain arrays on either device, for work over all pairs of rows, whose values are no columns.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array};
use arrow::datatypes::DataType;
use bytemuck::Pod;

use crate::column::{Column, DeviceColumn, Indices};
use crate::gpu::{Buffer, Gpu, Grid, Source, source};
use crate::watch::Watch;
use crate::{Device, Result};

const SOURCE: Source = source!("array.cu");
/// Up to this size, the driver's own copy is sooner done than one through the ring.
const MOST_STAGED_BYTES: usize = 1 << 19;

/// Where such work runs. All of its arrays are there.
#[derive(Clone, Debug)]
pub struct Place {
    pub device: Device,
    pub watch: Watch,
}

impl Place {
    pub(crate) fn unwatched(device: Device) -> Place {
        Place { device, watch: Watch::default() }
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        if let Device::Gpu(gpu) = &self.device { Some(gpu) } else { None }
    }
}

#[derive(Debug)]
pub(crate) enum Array<T> {
    Host(Vec<T>),
    Device(Arc<Buffer>),
}

impl<T> Default for Array<T> {
    fn default() -> Self {
        Array::Host(Vec::new())
    }
}

impl<T: Pod> Array<T> {
    pub fn of(place: &Place, values: Vec<T>) -> Result<Array<T>> {
        if place.device.is_gpu() { Array::copied(place, &values) } else { Ok(Array::Host(values)) }
    }

    pub fn copied(place: &Place, values: &[T]) -> Result<Array<T>> {
        let Some(gpu) = place.gpu() else { return Ok(Array::Host(values.to_vec())) };
        if size_of_val(values) <= MOST_STAGED_BYTES {
            return Ok(Array::Device(gpu.put(values)?.into()));
        }
        let buffer = gpu.allocate(size_of_val(values))?;
        gpu.upload(&[(bytemuck::cast_slice(values), &buffer)])?;
        Ok(Array::Device(buffer.into()))
    }

    pub fn unfilled(gpu: &Gpu, count: usize) -> Result<Array<T>> {
        Ok(Array::Device(gpu.allocate(count * size_of::<T>())?.into()))
    }

    pub fn filled(gpu: &Gpu, count: usize, byte: u8) -> Result<Array<T>> {
        Ok(Array::Device(gpu.allocate_filled(count * size_of::<T>(), byte)?.into()))
    }

    pub fn len(&self) -> usize {
        match self {
            Array::Host(values) => values.len(),
            Array::Device(buffer) => buffer.bytes() / size_of::<T>(),
        }
    }

    pub fn host(&self) -> &[T] {
        let Array::Host(values) = self else { unreachable!("work on the CPU has its arrays there") };
        values
    }

    pub fn buffer(&self) -> &Arc<Buffer> {
        let Array::Device(buffer) = self else { unreachable!("work on a GPU has its arrays there") };
        buffer
    }

    pub fn to_vec(&self, place: &Place) -> Result<Vec<T>> {
        let (Array::Device(buffer), Some(gpu)) = (self, place.gpu()) else { return Ok(self.host().to_vec()) };
        if buffer.bytes() <= MOST_STAGED_BYTES {
            return gpu.get(buffer);
        }
        let mut values = Vec::<T>::with_capacity(self.len());
        // SAFETY: the vector has room for the buffer's bytes, the download writes them all, and any bytes are a `T`.
        unsafe {
            let room = std::slice::from_raw_parts_mut(values.as_mut_ptr().cast::<MaybeUninit<u8>>(), buffer.bytes());
            gpu.download(vec![(buffer, 0, room)])?;
            values.set_len(self.len());
        }
        Ok(values)
    }

    pub fn into_vec(self, place: &Place) -> Result<Vec<T>> {
        if let Array::Host(values) = self { Ok(values) } else { self.to_vec(place) }
    }
}

impl Array<f64> {
    /// Of a matrix with rows of `width`.
    pub fn column(&self, place: &Place, at: usize, width: usize) -> Result<Array<f64>> {
        let Some(gpu) = place.gpu() else {
            return Ok(Array::Host(self.host().chunks(width).map(|row| row[at]).collect()));
        };
        let rows = self.len() / width;
        let column = Array::unfilled(gpu, rows)?;
        // SAFETY: both have `rows`.
        unsafe { gpu.for_each(SOURCE, c"take_column", rows, &words![self, at, width, column])? };
        Ok(column)
    }

    /// On a GPU: the sum of `parts` arrays that stand one after another.
    pub fn summed(&self, gpu: &Gpu, parts: usize) -> Result<Array<f64>> {
        let sums = Array::unfilled(gpu, self.len() / parts)?;
        // SAFETY: each part is as long as the sums.
        unsafe { gpu.for_each(SOURCE, c"add_parts", sums.len(), &words![self, parts, sums])? };
        Ok(sums)
    }

    pub fn into_column(self) -> Result<Column> {
        Ok(match self {
            Array::Host(values) => Column::Host(Arc::new(Float64Array::from(values)) as ArrayRef),
            Array::Device(buffer) => DeviceColumn::new(&DataType::Float64, buffer, None)?.into(),
        })
    }
}

impl Array<u32> {
    pub fn indices(&self) -> Result<Indices> {
        Ok(Indices { column: DeviceColumn::new(&DataType::UInt32, self.buffer().clone(), None)?, count: self.len() })
    }

    /// On a GPU: the positions of the values in ascending order. Equal ones stay in their own.
    pub fn ascending(&self, gpu: &Gpu) -> Result<Array<u32>> {
        Ok(Array::Device(crate::relational::ascending(gpu, self.indices()?.column, self.len())?.column.values))
    }
}

/// A kernel's argument.
pub(crate) trait Word {
    fn word(&self) -> u64;
}

impl Word for usize {
    fn word(&self) -> u64 {
        *self as u64
    }
}

impl Word for bool {
    fn word(&self) -> u64 {
        u64::from(*self)
    }
}

impl Word for f64 {
    fn word(&self) -> u64 {
        self.to_bits()
    }
}

/// An array that was never made is a null pointer.
impl<T> Word for Array<T> {
    fn word(&self) -> u64 {
        if let Array::Device(buffer) = self { buffer.address() } else { 0 }
    }
}

macro_rules! words {
    ($($argument:expr),* $(,)?) => {{
        use $crate::array::Word;
        [$($argument.word()),*]
    }};
}
pub(crate) use words;

/// A `.cu` file with the declarations that it expects.
pub(crate) struct Module<'a> {
    pub gpu: &'a Gpu,
    pub source: Source,
    pub settings: String,
}

impl Module<'_> {
    /// # Safety
    /// As for [`Gpu::launch`].
    pub unsafe fn launch(&self, name: &CStr, grid: Grid, arguments: &[u64]) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.gpu.launch(self.gpu.kernel(self.source, &self.settings, name)?, grid, arguments) }
    }
}

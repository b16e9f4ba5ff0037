//! Picks rows of a batch, by a mask or by their indices.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{FilterBuilder, take};
use arrow::datatypes::DataType;
use rayon::prelude::*;

use super::{Batch, Column, DeviceColumn, bytes_for};
use crate::gpu::{Gpu, Grid, Source, source};
use crate::{Device, Result};

const SELECT: Source = source!("select.cu");
const THREADS: usize = 256;
/// A thread looks after one word of the mask.
const MASK_TILE_ROWS: usize = THREADS * 32;
const GATHER_TILE_ROWS: usize = THREADS * 4;

const RUN_ROWS: usize = u64::BITS as usize;

/// Rows of some batch, as UInt32. A NULL stands for a row of NULLs.
#[derive(Clone)]
pub(crate) struct Indices {
    pub column: DeviceColumn,
    pub count: usize,
}

impl Indices {
    pub fn allocate(gpu: &Gpu, count: usize, nullable: bool) -> Result<Indices> {
        Ok(Indices { column: DeviceColumn::allocate(gpu, &DataType::UInt32, count, nullable)?, count })
    }

    /// `count` rows: the first `run` of each `period`, from `first` on.
    pub fn runs(gpu: &Gpu, first: usize, count: usize, run: usize, period: usize) -> Result<Indices> {
        let indices = Indices::allocate(gpu, count, false)?;
        // SAFETY: there is room for `count` indices.
        unsafe {
            gpu.for_each(SELECT, c"list_runs", count, &[first as u64, run as u64, period as u64, indices.address()])?
        };
        Ok(indices)
    }

    /// The rows where `mask` is true.
    pub fn where_true(gpu: &Gpu, mask: &DeviceColumn, rows: usize) -> Result<Indices> {
        true_rows(gpu, mask, rows)?.map_or_else(|| Indices::runs(gpu, 0, rows, 1, 1), Ok)
    }

    pub fn address(&self) -> u64 {
        self.column.values.address()
    }

    pub fn of_column(&self, gpu: &Gpu, column: &DeviceColumn) -> Result<DeviceColumn> {
        Ok(self.of(gpu, vec![column.clone().into()])?.columns[0].device()?.clone())
    }

    pub fn of_indices(&self, gpu: &Gpu, others: &Indices) -> Result<Indices> {
        Ok(Indices { column: self.of_column(gpu, &others.column)?, count: self.count })
    }

    /// These rows of some columns, which must have them.
    pub fn of(&self, gpu: &Gpu, mut columns: Vec<Column>) -> Result<Batch> {
        let (rows, mut table, mut sources) = (self.count, Vec::new(), Vec::new());
        for column in &mut columns {
            if let Column::Device(from) = column {
                let buffer = |bits| gpu.allocate(bytes_for(rows, bits)).map(Arc::new);
                let validity =
                    (from.validity.is_some() || self.column.validity.is_some()).then(|| buffer(1)).transpose()?;
                let to = DeviceColumn { values: buffer(from.bits)?, validity, ..from.clone() };
                let ([values, validity], [to_values, to_validity]) = (from.addresses(), to.addresses());
                table.push([values, validity, to_values, to_validity, from.bits as u64]);
                sources.push(std::mem::replace(from, to));
            }
        }
        let grid = Grid::new(rows.div_ceil(GATHER_TILE_ROWS) * table.len(), THREADS);
        let (on_device, [indices, validity]) = (gpu.put(table.as_flattened())?, self.column.addresses());
        let arguments = [on_device.address(), table.len() as u64, indices, validity, rows as u64];
        // SAFETY: the indices are within the sources, and each output holds `rows`.
        unsafe { gpu.launch(gpu.kernel(SELECT, "", c"gather")?, grid, &arguments)? };

        if table.len() < columns.len() {
            let indices = Batch { rows, columns: vec![self.column.clone().into()] }.download(gpu)?.arrays()?;
            columns.par_iter_mut().try_for_each(|column| -> Result<()> {
                if let Column::Host(array) = column {
                    *array = take(array, &indices[0], None)?;
                }
                Ok(())
            })?;
        }
        Ok(Batch { rows, columns })
    }
}

impl Batch {
    /// The rows where the boolean `mask` is true, in their order.
    pub fn filter(&self, device: &Device, mask: &Column) -> Result<Batch> {
        match device {
            Device::Gpu(gpu) => match true_rows(gpu, mask.device()?, self.rows)? {
                Some(indices) => indices.of(gpu, self.columns.clone()),
                None => Ok(self.clone()),
            },
            Device::Cpu => {
                let filter = FilterBuilder::new(mask.host()?.as_boolean()).optimize().build();
                let arrays: Vec<_> = (self.columns.par_iter())
                    .map(|column| Ok(filter.filter(column.host()?)?))
                    .collect::<Result<_>>()?;
                Ok(Batch::of_arrays(filter.count(), arrays))
            }
        }
    }

    /// One row in `step`. They come in runs, so that gathering reads only the cache lines that it keeps.
    pub fn thinned(&self, device: &Device, step: usize) -> Result<Batch> {
        let Device::Gpu(gpu) = device else {
            let words = (0..self.rows.div_ceil(RUN_ROWS)).map(|run| if run % step == 0 { u64::MAX } else { 0 });
            return self.filter_by_bits(device, BooleanBuffer::new(words.collect(), 0, self.rows));
        };
        let period = RUN_ROWS * step;
        let rows = self.rows / period * RUN_ROWS + (self.rows % period).min(RUN_ROWS);
        Indices::runs(gpu, 0, rows, RUN_ROWS, period)?.of(gpu, self.columns.clone())
    }

    /// At most `count` rows of a GPU's batch, from `first` on.
    pub fn sliced(self, gpu: &Gpu, first: usize, count: usize) -> Result<Batch> {
        let (first, count) = (first.min(self.rows), count.min(self.rows.saturating_sub(first)));
        if count == self.rows {
            Ok(self)
        } else if self.is_ready_for(&Device::Gpu(gpu.clone())) {
            Indices::runs(gpu, first, count, 1, 1)?.of(gpu, self.columns)
        } else {
            Ok(Batch::of_arrays(count, self.download(gpu)?.arrays()?.iter().map(|array| array.slice(first, count))))
        }
    }

    /// As [`Batch::sliced`], on either device.
    pub fn sliced_on(self, device: &Device, first: usize, count: usize) -> Result<Batch> {
        let Device::Gpu(gpu) = device else {
            let count = count.min(self.rows - first);
            return Ok(Batch::of_arrays(count, self.arrays()?.iter().map(|array| array.slice(first, count))));
        };
        self.sliced(gpu, first, count)
    }

    /// As [`Batch::filter`], with a mask that is on the host.
    pub fn filter_by_bits(&self, device: &Device, bits: BooleanBuffer) -> Result<Batch> {
        let mut mask = Batch::of_arrays(self.rows, [Arc::new(BooleanArray::from(bits)) as ArrayRef]);
        if let Device::Gpu(gpu) = device {
            mask = mask.upload(gpu)?;
        }
        self.filter(device, &mask.columns[0])
    }

    pub fn take(&self, device: &Device, indices: Vec<u32>) -> Result<Batch> {
        assert!(indices.iter().all(|&index| (index as usize) < self.rows));
        let rows = indices.len();
        match device {
            Device::Gpu(gpu) => {
                let column = DeviceColumn::new(&DataType::UInt32, gpu.put(&indices)?.into(), None)?;
                Indices { column, count: rows }.of(gpu, self.columns.clone())
            }
            Device::Cpu => {
                let indices = UInt32Array::from(indices);
                let arrays: Vec<_> = (self.columns.iter())
                    .map(|column| Ok(take(column.host()?, &indices, None)?))
                    .collect::<Result<_>>()?;
                Ok(Batch::of_arrays(rows, arrays))
            }
        }
    }
}

/// The indices of the rows where `mask` is true, or `None` if that is all of them.
fn true_rows(gpu: &Gpu, mask: &DeviceColumn, rows: usize) -> Result<Option<Indices>> {
    let tiles = rows.div_ceil(MASK_TILE_ROWS);
    let (counts, total) = (gpu.allocate(tiles * 4)?, gpu.allocate(4)?);
    let [values, validity] = mask.addresses();
    let grid = Grid::new(tiles, THREADS);
    let count = gpu.kernel(SELECT, "", c"count_true")?;
    let accumulate = gpu.kernel(SELECT, "", c"accumulate")?;
    let shared = [values, validity, rows as u64, counts.address()];
    // SAFETY: the mask has `rows` bits, and there is a count for each tile.
    unsafe {
        gpu.launch(count, grid, &shared)?;
        let arguments = [counts.address(), tiles as u64, total.address()];
        gpu.launch(accumulate, Grid::new(1, THREADS), &arguments)?;
    }
    let kept = gpu.get::<u32>(&total)?[0] as usize;
    if kept == rows {
        return Ok(None);
    }
    let indices = Indices::allocate(gpu, kept, false)?;
    let list = gpu.kernel(SELECT, "", c"list_true")?;
    let arguments = [&shared[..], &[indices.address()]].concat();
    // SAFETY: there is room for every row that was counted.
    unsafe { gpu.launch(list, grid, &arguments)? };
    Ok(Some(indices))
}

impl Batch {
    /// One UInt32 column of these numbers.
    pub fn counting(device: &Device, numbers: std::ops::Range<usize>) -> Result<Batch> {
        let column = match device {
            Device::Cpu => {
                Column::Host(Arc::new(UInt32Array::from_iter_values(numbers.start as u32..numbers.end as u32)))
            }
            Device::Gpu(gpu) => Indices::runs(gpu, numbers.start, numbers.len(), 1, 1)?.column.into(),
        };
        Ok(Batch { rows: numbers.len(), columns: vec![column] })
    }
}

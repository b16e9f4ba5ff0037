//! Picks rows of a batch, by a mask or by their indices.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{FilterBuilder, take};
use arrow::datatypes::{DataType, UInt32Type};
use rayon::prelude::*;

use super::{Batch, Column, DeviceColumn};
use crate::gpu::{Gpu, Grid, Source, source};
use crate::{Device, Result};

const SELECT: Source = source!("select.cu");
const THREADS: usize = 256;
/// A thread looks after one word of the mask.
const MASK_TILE_ROWS: usize = THREADS * 32;
const GATHER_TILE_ROWS: usize = THREADS * 4;

const RUN_ROWS: usize = u64::BITS as usize;

impl Batch {
    /// The rows where the boolean `mask` is true, in their order.
    pub fn filter(&self, device: &Device, mask: &Column) -> Result<Batch> {
        match device {
            Device::Gpu(gpu) => match true_rows(gpu, mask.device()?, self.rows)? {
                Some(indices) => self.gather(gpu, &indices),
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
        let indices = DeviceColumn::allocate(gpu, &DataType::UInt32, rows, false)?;
        let arguments = [RUN_ROWS as u64, period as u64, rows as u64, indices.values.address()];
        // SAFETY: there is room for `rows` indices.
        unsafe {
            gpu.launch(gpu.kernel(SELECT, "", c"list_runs")?, Grid::new(rows.div_ceil(THREADS), THREADS), &arguments)?
        };
        self.gather(gpu, &Batch { rows, columns: vec![Column::Device(indices)] })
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
                let indices = DeviceColumn {
                    data_type: DataType::UInt32,
                    bits: 32,
                    values: gpu.put(&indices)?.into(),
                    validity: None,
                };
                let columns = vec![Column::Device(indices)];
                self.gather(gpu, &Batch { rows, columns })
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

    /// `indices` is one device column of UInt32.
    fn gather(&self, gpu: &Gpu, indices: &Batch) -> Result<Batch> {
        let rows = indices.rows;
        let mut columns = self.columns.clone();
        let mut table = Vec::new();
        for column in &mut columns {
            if let Column::Device(from) = column {
                let nullable = from.validity.is_some();
                let to = DeviceColumn::allocate(gpu, &from.data_type, rows, nullable)?;
                let ([values, validity], [to_values, to_validity]) = (from.addresses(), to.addresses());
                table.push([values, validity, to_values, to_validity, from.bits as u64]);
                *from = to;
            }
        }
        let kernel = gpu.kernel(SELECT, "", c"gather")?;
        let grid = Grid::new(rows.div_ceil(GATHER_TILE_ROWS) * table.len(), THREADS);
        let on_device = gpu.put(table.as_flattened())?;
        let arguments =
            [on_device.address(), table.len() as u64, indices.columns[0].device()?.values.address(), rows as u64];
        // SAFETY: the indices are within `self`, and each output holds `rows`.
        unsafe { gpu.launch(kernel, grid, &arguments)? };

        if table.len() < columns.len() {
            let indices = indices.download(gpu)?.arrays()?;
            let indices = indices[0].as_primitive::<UInt32Type>();
            columns.par_iter_mut().try_for_each(|column| -> Result<()> {
                if let Column::Host(array) = column {
                    *array = take(array, indices, None)?;
                }
                Ok(())
            })?;
        }
        Ok(Batch { rows, columns })
    }
}

/// The indices of the rows where `mask` is true, or `None` if that is all of them.
fn true_rows(gpu: &Gpu, mask: &DeviceColumn, rows: usize) -> Result<Option<Batch>> {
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
    let indices = DeviceColumn::allocate(gpu, &DataType::UInt32, kept, false)?;
    let list = gpu.kernel(SELECT, "", c"list_true")?;
    let arguments = [&shared[..], &[indices.values.address()]].concat();
    // SAFETY: there is room for every row that was counted.
    unsafe { gpu.launch(list, grid, &arguments)? };
    Ok(Some(Batch { rows: kept, columns: vec![Column::Device(indices)] }))
}

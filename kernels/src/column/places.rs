//! Brings a batch to where it is needed, from another GPU, from the host or from disk.

use rayon::prelude::*;

use super::{Batch, Column, device_bits};
use crate::gpu::Gpu;
use crate::{Device, Result};

impl Column {
    fn is_ready_for(&self, device: &Device) -> bool {
        match (self, device) {
            (Column::Spilled(_), _) | (Column::Device(_), Device::Cpu) => false,
            (Column::Host(array), _) => !device.is_gpu() || device_bits(array.data_type()).is_none(),
            (Column::Device(column), Device::Gpu(gpu)) => column.values.ordinal() == gpu.ordinal(),
        }
    }
}

impl Batch {
    pub fn is_ready_for(&self, device: &Device) -> bool {
        self.columns.iter().all(|column| column.is_ready_for(device))
    }

    /// Those of `columns` that work on `device` could not read as they are.
    pub(crate) fn unready(&self, device: &Device, columns: &[usize]) -> Vec<usize> {
        columns.iter().copied().filter(|&column| !self.columns[column].is_ready_for(device)).collect()
    }

    /// The number of the GPU that has its device columns.
    pub(crate) fn ordinal(&self) -> Option<usize> {
        self.columns
            .iter()
            .find_map(|column| if let Column::Device(column) = column { Some(column.values.ordinal()) } else { None })
    }

    /// Its other columns stay where they are.
    pub(crate) fn off_disk(mut self) -> Result<Batch> {
        self.columns.par_iter_mut().try_for_each(|column| -> Result<()> {
            if let Column::Spilled(spilled) = column {
                *column = Column::Host(spilled.read()?);
            }
            Ok(())
        })?;
        Ok(self)
    }

    /// The same rows, for work on `device`. For the CPU they only leave the disk, since a download takes their GPU.
    /// Between GPUs they go by way of the host, since views hold addresses.
    pub fn ready_for(mut self, device: &Device) -> Result<Batch> {
        if self.is_ready_for(device) {
            return Ok(self);
        }
        self = self.off_disk()?;
        match device {
            Device::Cpu => Ok(self),
            Device::Gpu(gpu) if self.ordinal().is_some_and(|own| own != gpu.ordinal()) => {
                self.download(gpu)?.upload(gpu)
            }
            Device::Gpu(gpu) => self.upload(gpu),
        }
    }

    /// As [`Batch::ready_for`], but the other columns stay where they are.
    pub(crate) fn ready_in(mut self, columns: &[usize], device: &Device) -> Result<Batch> {
        let unready = self.unready(device, columns);
        for (&at, column) in unready.iter().zip(self.project(&unready).ready_for(device)?.columns) {
            self.columns[at] = column;
        }
        Ok(self)
    }

    /// The rows on the host, in about `count` parts.
    pub fn in_host_parts(self, gpu: &Gpu, count: usize) -> Result<Vec<Batch>> {
        let whole = self.off_disk()?;
        let size = whole.rows.div_ceil(count.max(1)).max(1).next_multiple_of(32);
        (0..whole.rows)
            .step_by(size)
            .map(|first| whole.download_rows(gpu, first, size.min(whole.rows - first)))
            .collect()
    }
}

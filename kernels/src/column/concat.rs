//! Joins batches end to end.

use std::sync::Arc;

use arrow::array::Array;
use arrow::compute::concat;

use super::{Batch, Column, DeviceColumn, LAYOUT, MOST_BATCH_ROWS, bytes_for};
use crate::gpu::Gpu;
use crate::{Error, Result};

/// The parts are columns of one type, each with its number of rows.
fn joined(gpu: Option<&Gpu>, parts: Vec<(Column, usize)>, rows: usize) -> Result<Column> {
    let (Some(gpu), Column::Device(_)) = (gpu, &parts[0].0) else {
        let arrays: Vec<&dyn Array> = parts.iter().map(|part| Ok(&**part.0.host()?)).collect::<Result<_>>()?;
        return Ok(Column::Host(concat(&arrays)?));
    };
    let zeros = || gpu.allocate_filled(bytes_for(rows, 1), 0).map(Arc::new);
    let mut whole = DeviceColumn::allocate(gpu, parts[0].0.data_type(), rows, false)?;
    whole.validity = parts.iter().any(|part| part.0.may_have_nulls()).then(zeros).transpose()?;
    if whole.bits == 1 {
        whole.values = zeros()?;
    }
    let mut first = 0;
    for (part, count) in parts {
        let part = part.device()?;
        let arguments =
            [&part.addresses()[..], &[part.entries_address(), part.bits as u64], &whole.addresses(), &[first]];
        // SAFETY: the whole has room for all the parts, which are of its type.
        unsafe { gpu.for_each(LAYOUT, c"place_rows", count, &arguments.concat())? };
        whole.hold(&part.heaps);
        first += count as u64;
    }
    Ok(Column::Device(whole))
}

impl Batch {
    /// There must be a batch at least. Each of their columns is freed once it has been copied.
    pub fn concat(gpu: &Gpu, batches: Vec<Batch>) -> Result<Batch> {
        Batch::concat_on(Some(gpu), batches)
    }

    /// The same, wherever they are.
    pub(crate) fn concat_on(gpu: Option<&Gpu>, mut batches: Vec<Batch>) -> Result<Batch> {
        let rows: usize = batches.iter().map(|batch| batch.rows).sum();
        if let Some(only) = batches.iter().position(|batch| batch.rows == rows) {
            return Ok(batches.swap_remove(only));
        } else if rows > MOST_BATCH_ROWS {
            return Err(Error::TooManyRows);
        }
        let width = batches[0].columns.len();
        let mut parts: Vec<_> = batches.into_iter().map(|batch| (batch.columns.into_iter(), batch.rows)).collect();
        let column =
            |_| joined(gpu, parts.iter_mut().filter_map(|part| Some((part.0.next()?, part.1))).collect(), rows);
        Ok(Batch { rows, columns: (0..width).map(column).collect::<Result<_>>()? })
    }
}

//! Reads local Parquet files into batches, in parallel over row groups and columns.

mod chunk;
mod codec;
mod device;
mod file;
mod header;
mod host;
mod lists;
mod pages;
mod parcel;
mod runs;
mod snappy;
mod texts;

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{FieldRef, SchemaRef};
use rayon::prelude::*;

pub use file::ParquetFile;

use crate::column::{Batch, MOST_BATCH_ROWS, is_viewed};
use crate::{Device, Result};

/// On the CPU, row groups are joined or cut into batches of about this many rows. Just under a power
/// of two, so that a column and the allocator's padding fill a size class and do not spill over it.
const HOST_ROWS: usize = (1 << 16) - 512;
/// Keeps the offsets of a host array of strings or lists within 32 bits, with room for skew.
const MOST_HOST_VALUES: usize = 1 << 29;

/// Some consecutive rows of one row group.
#[derive(Clone, Debug)]
struct Piece {
    file: Arc<ParquetFile>,
    row_group: usize,
    rows: Range<usize>,
    /// The most list elements or string bytes that one column has in these rows.
    host_values: usize,
}

/// Which columns of which row groups to read.
#[derive(Clone, Debug)]
pub struct Scan {
    /// Columns are found by name. One that a file lacks is NULL, and one of another type is cast.
    pub schema: SchemaRef,
    pub row_groups: Vec<(Arc<ParquetFile>, usize)>,
}

impl Scan {
    pub fn rows(&self) -> usize {
        let rows = |(file, row_group): &(Arc<ParquetFile>, usize)| file.rows(*row_group);
        self.row_groups.iter().map(rows).fold(0, usize::saturating_add)
    }

    /// For the columns of strings and lists, about how many bytes a row has beside their views.
    pub fn heap_bytes_per_row(&self) -> usize {
        let fields = self.schema.fields().iter().filter(|field| is_viewed(field.data_type()));
        let bytes = |field: &FieldRef| -> i64 {
            let chunks = self.row_groups.iter().flat_map(|(file, row_group)| file.chunks(*row_group, field.name()));
            chunks.map(|chunk| chunk.uncompressed_size().max(0)).fold(0, i64::saturating_add)
        };
        fields.map(bytes).fold(0, i64::saturating_add) as usize / self.rows().max(1)
    }

    /// The batches in file order. Each step blocks while it reads about `step_rows` rows for each of `devices`, or one row group
    /// if that is more. Where it `may_step_down`, what a GPU has no room for comes in host batches.
    pub fn steps(
        &self,
        devices: Vec<Device>,
        step_rows: usize,
        may_step_down: bool,
    ) -> impl ExactSizeIterator<Item = Result<Vec<Batch>>> + use<> {
        let on_gpus = devices[0].is_gpu();
        let (mut steps, mut rows) = (Vec::<Vec<Vec<Piece>>>::new(), 0);
        for unit in self.units(if on_gpus { step_rows } else { HOST_ROWS }) {
            rows += unit_rows(&unit);
            match steps.last_mut() {
                Some(step) if (if on_gpus { step.len() < devices.len() } else { rows <= step_rows }) => step.push(unit),
                _ => {
                    rows = unit_rows(&unit);
                    steps.push(vec![unit]);
                }
            }
        }
        let schema = self.schema.clone();
        steps.into_iter().map(move |step| {
            let read = |(at, unit): (usize, &Vec<Piece>)| match &devices[at % devices.len()] {
                Device::Gpu(gpu) => match device::read(gpu, &schema, unit) {
                    Err(error) if may_step_down && error.is_device_full() => {
                        host::batches(&schema, unit, step_rows.min(HOST_ROWS))
                    }
                    batch => Ok(vec![batch?]),
                },
                Device::Cpu => host::batches(&schema, unit, HOST_ROWS),
            };
            match &step[..] {
                [only] => read((0, only)),
                units => Ok(units
                    .par_iter()
                    .enumerate()
                    .map(read)
                    .collect::<Result<Vec<_>>>()?
                    .into_iter()
                    .flatten()
                    .collect()),
            }
        })
    }

    /// The pieces of each batch. A piece is joined to those before it only if all fit in `rows`.
    fn units(&self, rows: usize) -> Vec<Vec<Piece>> {
        let mut units: Vec<Vec<Piece>> = Vec::new();
        let (mut unit_rows, mut unit_values) = (0, 0);
        for piece in self.pieces() {
            unit_rows += piece.rows.len();
            unit_values += piece.host_values;
            let fits = unit_rows <= rows.min(MOST_BATCH_ROWS) && unit_values <= MOST_HOST_VALUES;
            match units.last_mut() {
                Some(unit) if fits => unit.push(piece),
                _ => {
                    (unit_rows, unit_values) = (piece.rows.len(), piece.host_values);
                    units.push(vec![piece]);
                }
            }
        }
        units
    }

    /// Whole row groups, but for those too large for one array.
    fn pieces(&self) -> impl Iterator<Item = Piece> {
        self.row_groups.iter().flat_map(|(file, row_group)| {
            let (rows, values) = (file.rows(*row_group), file.host_values(*row_group, &self.schema));
            let parts = values.div_ceil(MOST_HOST_VALUES).max(rows.div_ceil(MOST_BATCH_ROWS)).max(1);
            let size = rows.div_ceil(parts).max(1);
            (0..rows).step_by(size).map(move |first| Piece {
                file: file.clone(),
                row_group: *row_group,
                rows: first..rows.min(first + size),
                host_values: values / parts,
            })
        })
    }
}

fn unit_rows(unit: &[Piece]) -> usize {
    unit.iter().map(|piece| piece.rows.len()).sum()
}

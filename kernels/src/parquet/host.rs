//! Decodes columns on the host, with one arrow-rs reader for each task.

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use arrow::compute::{CastOptions, cast_with_options, concat};
use arrow::datatypes::{Field, Schema};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use rayon::prelude::*;

use super::file::unless_damaged;
use super::{Piece, unit_rows};
use crate::Result;
use crate::column::Batch;

/// A reader costs time to set up, so it is given columns until it has about this many values.
const TASK_VALUES: usize = 1 << 14;

/// The reader's buffers for lists grow by doubling, so a batch of long lists has few rows.
const BATCH_VALUES: usize = 1 << 22;

/// The arrays of `columns`, which are positions in `schema`, over all the pieces.
pub(super) fn read(schema: &Schema, columns: &[usize], unit: &[Piece]) -> Result<Vec<ArrayRef>> {
    let groups = tasks(columns, unit).map(|columns| {
        let read = |piece| read_piece(schema, columns, piece, batch_rows(piece, piece.rows.len()));
        let parts = unit.par_iter().map(read).collect::<Result<Vec<_>>>()?.concat();
        let join = |column: usize| {
            let arrays: Vec<&dyn Array> = parts.iter().map(|part| part[column].as_ref()).collect();
            Ok(concat(&arrays)?)
        };
        (0..columns.len()).map(join).collect::<Result<Vec<_>>>()
    });
    Ok(groups.collect::<Result<Vec<_>>>()?.concat())
}

/// All columns of the pieces. One large piece becomes several batches, which are decoded
/// within the cache and can be freed one by one.
pub(super) fn batches(schema: &Schema, unit: &[Piece], most_rows: usize) -> Result<Vec<Batch>> {
    let (columns, rows) = (Vec::from_iter(0..schema.fields().len()), unit_rows(unit));
    let (piece, size) = (&unit[0], batch_rows(&unit[0], most_rows));
    if unit.len() > 1 || rows < 2 * size {
        return Ok(vec![Batch::of_arrays(rows, read(schema, &columns, unit)?)]);
    }
    let groups: Vec<_> =
        tasks(&columns, unit).map(|columns| read_piece(schema, columns, piece, size)).collect::<Result<_>>()?;
    let batch = |part: usize| {
        Batch::of_arrays(size.min(rows - part * size), groups.iter().flat_map(|group| group[part].iter().cloned()))
    };
    Ok((0..rows.div_ceil(size)).map(batch).collect())
}

fn batch_rows(piece: &Piece, most: usize) -> usize {
    (BATCH_VALUES.saturating_mul(piece.rows.len()) / piece.host_values.max(1)).clamp(1, most)
}

fn tasks<'a>(columns: &'a [usize], unit: &[Piece]) -> impl ParallelIterator<Item = &'a [usize]> + use<'a> {
    columns.par_chunks((TASK_VALUES * unit.len() / unit_rows(unit).max(1)).max(1))
}

/// The arrays of `columns` for each `size` rows.
fn read_piece(schema: &Schema, columns: &[usize], piece: &Piece, size: usize) -> Result<Vec<Vec<ArrayRef>>> {
    let fields = || columns.iter().map(|&column| schema.field(column));
    let file = &piece.file;
    let mut present: Vec<usize> = fields().filter_map(|f| Some(file.column(f.name())?.0)).collect();
    present.sort_unstable();
    present.dedup();
    let batches = unless_damaged(file.path(), || decode(piece, &present, size))?;
    let options = CastOptions { safe: false, ..CastOptions::default() };
    let array = |batch: &RecordBatch, field: &Field| {
        let position = file.column(field.name()).and_then(|c| present.binary_search(&c.0).ok());
        match position {
            None => Ok(new_null_array(field.data_type(), batch.num_rows())),
            Some(position) => cast_with_options(batch.column(position), field.data_type(), &options)
                .map_err(|cause| file.error(format!("column \"{}\": {cause}", field.name()))),
        }
    };
    batches.iter().map(|batch| fields().map(|field| array(batch, field)).collect()).collect()
}

fn decode(piece: &Piece, roots: &[usize], size: usize) -> Result<Vec<RecordBatch>> {
    let (file, rows) = (&piece.file, piece.rows.len());
    let mask = ProjectionMask::roots(file.reader.parquet_schema(), roots.iter().copied());
    let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file.contents()?, file.reader.clone())
        .with_projection(mask)
        .with_row_groups(vec![piece.row_group])
        .with_batch_size(size.min(rows));
    if rows < file.rows(piece.row_group) {
        builder = builder.with_offset(piece.rows.start).with_limit(rows);
    }
    let mut reader = builder.build().map_err(|cause| file.error(cause))?;
    let next = |first: usize| match reader.next().transpose().map_err(|cause| file.error(cause))? {
        Some(batch) if batch.num_rows() == size.min(rows - first) => Ok(batch),
        _ => Err(file.error("a column does not have the number of rows that the footer says")),
    };
    (0..rows).step_by(size).map(next).collect()
}

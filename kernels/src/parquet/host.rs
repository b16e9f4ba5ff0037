//! Decodes columns on the host, with one arrow-rs reader for each task.

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use arrow::compute::{CastOptions, cast_with_options, concat};
use arrow::datatypes::Schema;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use rayon::prelude::*;

use super::file::unless_damaged;
use super::{Piece, unit_rows};
use crate::Result;

/// A reader costs time to set up, so it is given columns until it has about this many values.
const TASK_VALUES: usize = 1 << 14;

/// The arrays of `columns`, which are positions in `schema`, over all the pieces.
pub(super) fn read(schema: &Schema, columns: &[usize], unit: &[Piece]) -> Result<Vec<ArrayRef>> {
    let together = (TASK_VALUES * unit.len() / unit_rows(unit).max(1)).max(1);
    let groups = columns.par_chunks(together).map(|columns| {
        let pieces: Vec<Vec<ArrayRef>> =
            (unit.par_iter()).map(|piece| read_piece(schema, columns, piece)).collect::<Result<_>>()?;
        let join = |column: usize| {
            let parts: Vec<&dyn Array> = pieces.iter().map(|piece| piece[column].as_ref()).collect();
            Ok(concat(&parts)?)
        };
        (0..columns.len()).map(join).collect::<Result<Vec<_>>>()
    });
    Ok(groups.collect::<Result<Vec<_>>>()?.concat())
}

fn read_piece(schema: &Schema, columns: &[usize], piece: &Piece) -> Result<Vec<ArrayRef>> {
    let fields = || columns.iter().map(|&column| schema.field(column));
    let file = &piece.file;
    let mut present: Vec<usize> = fields().filter_map(|f| Some(file.column(f.name())?.0)).collect();
    present.sort_unstable();
    present.dedup();
    let batch = unless_damaged(file.path(), || decode(piece, &present))?;
    let options = CastOptions { safe: false, ..CastOptions::default() };
    let array = |field: &arrow::datatypes::Field| {
        let position = file.column(field.name()).and_then(|c| present.binary_search(&c.0).ok());
        match position {
            None => Ok(new_null_array(field.data_type(), piece.rows.len())),
            Some(position) => cast_with_options(batch.column(position), field.data_type(), &options)
                .map_err(|cause| file.error(format!("column \"{}\": {cause}", field.name()))),
        }
    };
    fields().map(array).collect()
}

fn decode(piece: &Piece, roots: &[usize]) -> Result<RecordBatch> {
    let file = &piece.file;
    let mask = ProjectionMask::roots(file.reader.parquet_schema(), roots.iter().copied());
    let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file.contents()?, file.reader.clone())
        .with_projection(mask)
        .with_row_groups(vec![piece.row_group])
        .with_batch_size(piece.rows.len());
    if piece.rows.len() < file.rows(piece.row_group) {
        builder = builder.with_offset(piece.rows.start).with_limit(piece.rows.len());
    }
    let mut reader = builder.build().map_err(|cause| file.error(cause))?;
    match reader.next().transpose().map_err(|cause| file.error(cause))? {
        Some(batch) if batch.num_rows() == piece.rows.len() => Ok(batch),
        _ => Err(file.error("a column has fewer rows than the footer says")),
    }
}

//! Results as text for other programs.

use std::sync::Arc;

use warpframe::arrow::array::{Array, ArrayRef, RecordBatch, StringArray};
use warpframe::arrow::error::ArrowError;
use warpframe::arrow::util::display::{ArrayFormatter, FormatOptions};
use warpframe::arrow::util::pretty::pretty_format_batches_with_options;
use warpframe::arrow::{csv, json};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Csv,
    /// One object on each line.
    Json,
}

pub fn whole_table(batches: &[RecordBatch]) -> Result<String, ArrowError> {
    Ok(format!("{}\n", pretty_format_batches_with_options(batches, &FormatOptions::new().with_null("NULL"))?))
}

/// One batch of a format that streams.
pub fn rows(batch: &RecordBatch, format: Format, is_first: bool) -> Result<Vec<u8>, ArrowError> {
    let mut text = Vec::new();
    match format {
        Format::Csv => csv::WriterBuilder::new().with_header(is_first).build(&mut text).write(&flattened(batch)?)?,
        _ => {
            let builder = json::WriterBuilder::new().with_explicit_nulls(true);
            builder.build::<_, json::writer::LineDelimited>(&mut text).write(batch)?;
        }
    }
    Ok(text)
}

/// CSV has no lists or structs, so they are written as a table shows them.
fn flattened(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let flat = |array: &ArrayRef| -> Result<ArrayRef, ArrowError> {
        if !array.data_type().is_nested() {
            return Ok(array.clone());
        }
        let formatter = ArrayFormatter::try_new(array, &FormatOptions::new().with_null("NULL"))?;
        let text = |row| array.is_valid(row).then(|| formatter.value(row).to_string());
        Ok(Arc::new(StringArray::from_iter((0..array.len()).map(text))))
    };
    let names = batch.schema_ref().fields().iter().map(|field| field.name());
    let columns: Vec<ArrayRef> = batch.columns().iter().map(flat).collect::<Result<_, _>>()?;
    RecordBatch::try_from_iter(names.zip(columns))
}

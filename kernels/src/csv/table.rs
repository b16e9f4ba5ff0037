//! Surveys files that together are one table, and then yields their batches.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::array::{ArrayRef, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{Field, Schema};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::columns::{Column, Remark, Severity, decide};
use super::findings::Findings;
use super::pieces::{Piece, Reader, Rows};
use super::readings::Reading;
use super::{Options, Source};
use crate::column::Batch;
use crate::watch::Watch;
use crate::{Error, Result};

/// A piece's rows, each column by the narrowest reading that suited it there.
type Decoded = (usize, Vec<(Reading, ArrayRef)>);

struct File {
    source: Box<dyn Source>,
    positions: HashMap<String, usize>,
    rows: usize,
    warnings: Vec<String>,
    /// The first scan takes it, so that its memory goes as soon as that scan's consumer is done.
    kept: Mutex<Option<Vec<Decoded>>>,
}

pub struct Table {
    files: Vec<File>,
    columns: Vec<Column>,
    options: Options,
}

struct Surveyed {
    file: File,
    columns: Vec<(String, Findings)>,
    semicolons: bool,
}

fn survey(
    number: usize,
    source: Box<dyn Source>,
    options: &Options,
    budget: &AtomicUsize,
    watch: &Watch,
) -> Result<Surveyed> {
    let mut reader = Reader::open(number, &*source, options)?;
    let names = reader.layout.names.clone();
    let mut findings: Vec<Findings> =
        names.iter().map(|name| Findings::new(Reading::candidates(name, options))).collect();
    let (mut kept, mut rows, mut empty_rows) = (Some(Vec::new()), 0, 0);
    while let Some(step) = reader.step(|piece: &Piece, rows: Rows| {
        watch.check()?;
        let examine = |(column, known): (usize, &Findings)| known.examine(rows.column(column), piece);
        let (found, columns): (Vec<_>, Vec<_>) = findings.iter().enumerate().map(examine).unzip();
        Ok((found, (rows.count(), columns), rows.empty_rows))
    })? {
        for (found, decoded, empty) in step {
            findings.iter_mut().zip(found).for_each(|(known, later)| known.add(later));
            (rows, empty_rows) = (rows + decoded.0, empty_rows + empty);
            let bytes: usize = decoded.1.iter().map(|(_, array)| array.get_array_memory_size()).sum();
            kept.take_if(|_| budget.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_err());
            kept.as_mut().map(|kept| kept.push(decoded)).unwrap_or_default();
        }
    }

    let mut warnings: Vec<String> = reader.layout.warning.take().into_iter().collect();
    if empty_rows > 0 {
        warnings.push(format!(
            "{empty_rows} rows without a value are left out; READ_CSV's keep_empty_rows => true keeps them"
        ));
    }
    let mut columns: Vec<_> = names.into_iter().zip(findings).collect();
    // A delimiter at the end of each line makes no column.
    let is_unused = |found: &Findings| found.survivors().next() == Some(Reading::Null) && found.marker.is_none();
    while columns.len() > reader.layout.least_width && columns.pop_if(|(_, found)| is_unused(found)).is_some() {}
    let positions = columns.iter().map(|(name, _)| name.clone()).zip(0..).collect();
    Ok(Surveyed {
        file: File { source, positions, rows, warnings, kept: Mutex::new(kept) },
        semicolons: reader.layout.dialect.delimiter == b';',
        columns,
    })
}

impl Table {
    /// Reads all of every file. Columns of one name are one column. Up to `keep_bytes` of decoded
    /// rows are kept for the first scan.
    pub fn survey(sources: Vec<Box<dyn Source>>, options: Options, keep_bytes: usize, watch: &Watch) -> Result<Table> {
        let budget = AtomicUsize::new(keep_bytes);
        let each = |(number, source)| watch.check().and_then(|()| survey(number, source, &options, &budget, watch));
        let surveys: Vec<Result<Surveyed>> = sources.into_par_iter().enumerate().map(each).collect();
        let (mut files, mut columns, mut semicolons) = (Vec::new(), Vec::<(String, Findings)>::new(), false);
        let mut positions = HashMap::new();
        for surveyed in surveys {
            let surveyed = surveyed?;
            for (name, found) in surveyed.columns {
                let position = *positions.entry(name.clone()).or_insert(columns.len());
                match columns.get_mut(position) {
                    Some((_, known)) => known.add(found),
                    None => columns.push((name, found)),
                }
            }
            files.push(surveyed.file);
            semicolons |= surveyed.semicolons;
        }
        Ok(Table { files, columns: decide(columns, semicolons, &options), options })
    }

    pub fn schema(&self) -> Schema {
        let field = |column: &Column| Field::new(&column.name, column.reading.data_type(), true);
        Schema::new(self.columns.iter().map(field).collect::<Vec<_>>())
    }

    pub fn rows(&self, file: usize) -> usize {
        self.files[file].rows
    }

    /// What a statement that reads these columns must hear. Fails if one of them is ambiguous.
    pub fn warnings(&self, columns: impl Iterator<Item = usize>) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for file in &self.files {
            warnings.extend(file.warnings.iter().map(|warning| format!("{}: {warning}", file.source.name())));
        }
        for Column { name, remark, .. } in columns.map(|column| &self.columns[column]) {
            let Some(Remark { severity, example, predicate }) = remark else { continue };
            let file = self.files[example.file].source.name();
            let remark = format!("line {}: {} in column \"{name}\" {predicate}", example.line, example.shown);
            match severity {
                Severity::Warning => warnings.push(format!("{file}: {remark}")),
                Severity::Refusal => return Err(Error::file(file.as_ref(), remark)),
            }
        }
        Ok(warnings)
    }

    /// Some columns of one file, a few batches at a time. Each step blocks.
    pub fn steps(self: Arc<Self>, file: usize, columns: Vec<usize>) -> impl Iterator<Item = Result<Vec<Batch>>> + Send {
        let (mut reader, mut rows_read) = (None::<Reader>, 0);
        let mut step = move || {
            let own = &self.files[file];
            let wanted = columns.iter().map(|&column| &self.columns[column]);
            let wanted: Vec<_> =
                wanted.map(|column| (own.positions.get(&column.name).copied(), column.reading)).collect();
            let changed = || Error::file(own.source.name().as_ref(), "it changed while the statement ran");
            if reader.is_none() && rows_read == own.rows {
                return Ok(None);
            }
            let kept = own.kept.lock().take();
            let batches = match kept.and_then(|kept| kept.into_par_iter().map(|piece| reuse(piece, &wanted)).collect())
            {
                Some(batches) => Some(batches),
                None => match &mut reader {
                    Some(reader) => reader,
                    unopened => unopened.insert(Reader::open(file, &*own.source, &self.options)?),
                }
                .step(|_, rows| {
                    let read = |&(position, reading): &(Option<usize>, Reading)| match position {
                        Some(position) => rows.column(position).read(reading).map_err(|_| changed()),
                        None => Ok(new_null_array(&reading.data_type(), rows.count())),
                    };
                    Ok(Batch::of_arrays(rows.count(), wanted.iter().map(read).collect::<Result<Vec<_>>>()?))
                })?,
            };
            rows_read += batches.iter().flatten().map(|batch: &Batch| batch.rows).sum::<usize>();
            if batches.is_none() && rows_read != own.rows {
                Err(changed())
            } else {
                Ok::<Option<Vec<Batch>>, _>(batches)
            }
        };
        std::iter::from_fn(move || step().transpose())
    }
}

/// A kept piece as a batch, unless a column turned out to need its text again.
fn reuse((rows, decoded): Decoded, wanted: &[(Option<usize>, Reading)]) -> Option<Batch> {
    let column = |&(position, reading): &(Option<usize>, Reading)| match position.map(|position| &decoded[position]) {
        Some((used, array)) => used.implies(reading).then(|| cast(array, &reading.data_type()).ok())?,
        None => Some(new_null_array(&reading.data_type(), rows)),
    };
    Some(Batch::of_arrays(rows, wanted.iter().map(column).collect::<Option<Vec<_>>>()?))
}

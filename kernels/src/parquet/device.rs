//! Decodes flat columns on the GPU. Host threads read and decompress pages into the pinned ring
//! and check every length in them; the GPU unpacks, looks up and spreads the values.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use parquet::basic::Type as Stored;
use parquet::file::metadata::ColumnChunkMetaData;

use super::codec::Decompressor;
use super::file::Contents;
use super::header::{self, PageHeader, PageKind};
use super::pages::{Pages, Scratch, damaged};
use super::parcel::{ALL_VALID, Parcel, Placed, TILE_ROWS, Tile};
use super::runs::{Run, find_runs, validity};
use super::{Piece, host, unit_rows};
use crate::column::{Batch, Column, DeviceColumn, bytes_for, device_bits};
use crate::gpu::{Gpu, source};
use crate::{Error, Result};

/// A column on its way to the device.
struct Target<'a> {
    position: usize,
    field: &'a Field,
    column: DeviceColumn,
    has_nulls: AtomicBool,
    /// Set at a page whose encoding has no kernel. The host then decodes the whole column.
    declined: AtomicBool,
}

/// One column of one piece.
struct Chunk<'a> {
    number: usize,
    piece: &'a Piece,
    metadata: &'a ColumnChunkMetaData,
    stored_bits: usize,
    target: &'a Target<'a>,
    /// The row of the batch where the piece starts.
    to_row: usize,
}

/// The chunk and the width of its values, if the GPU can make `field` of them.
fn decodable<'a>(piece: &'a Piece, field: &Field) -> Option<(&'a ColumnChunkMetaData, usize)> {
    let to_bits = device_bits(field.data_type())?;
    let chunk = piece.file.chunks(piece.row_group, field.name()).next()?;
    let stored_bits = match (chunk.column_type(), field.data_type()) {
        (Stored::BOOLEAN, _) => 1,
        (Stored::INT32 | Stored::FLOAT, _) if to_bits <= 32 => 32,
        (Stored::INT64 | Stored::DOUBLE, _) if to_bits == 64 => 64,
        (Stored::INT96, DataType::Timestamp(TimeUnit::Nanosecond, _)) => 96,
        _ => return None,
    };
    let usable = piece.file.column(field.name())?.1.data_type() == field.data_type()
        && chunk.column_descr().max_rep_level() == 0
        && chunk.column_descr().max_def_level() <= 1
        && Decompressor::supports(chunk.compression());
    usable.then_some((chunk, stored_bits))
}

pub(super) fn read(gpu: &Gpu, schema: &Schema, unit: &[Piece]) -> Result<Batch> {
    let rows = unit_rows(unit);
    let mut targets = Vec::new();
    for (position, field) in schema.fields().iter().enumerate() {
        let chunks: Option<Vec<_>> = unit.iter().map(|piece| decodable(piece, field)).collect();
        if let (Some(chunks), Some(bits)) = (chunks, device_bits(field.data_type())) {
            // The kernel only clears bits, so that tiles which share a word need no order.
            let ones = || gpu.allocate_filled(bytes_for(rows, 1), 0xff).map(Arc::new);
            let optional = chunks.iter().any(|(chunk, _)| {
                let counted = chunk.statistics().and_then(|statistics| statistics.null_count_opt());
                chunk.column_descr().max_def_level() > 0 && counted != Some(0)
            });
            let column = DeviceColumn {
                data_type: field.data_type().clone(),
                bits,
                values: if bits == 1 { ones()? } else { gpu.allocate(bytes_for(rows, bits))?.into() },
                validity: optional.then(ones).transpose()?,
            };
            targets.push(Target {
                position,
                field,
                column,
                has_nulls: AtomicBool::new(false),
                declined: AtomicBool::new(false),
            });
        }
    }
    decode(gpu, unit, &targets)?;

    let mut columns: Vec<Option<Column>> = vec![None; schema.fields().len()];
    for mut target in targets.into_iter().filter(|target| !target.declined.load(Relaxed)) {
        target.column.validity.take_if(|_| !target.has_nulls.load(Relaxed));
        columns[target.position] = Some(Column::Device(target.column));
    }
    let others: Vec<usize> = (0..columns.len()).filter(|&c| columns[c].is_none()).collect();
    if !others.is_empty() {
        let decoded = Batch::of_arrays(rows, host::read(schema, &others, unit)?).upload(gpu)?;
        for (position, column) in others.into_iter().zip(decoded.columns) {
            columns[position] = Some(column);
        }
    }
    let columns = columns.into_iter().flatten().collect();
    Ok(Batch { rows, columns })
}

fn decode(gpu: &Gpu, unit: &[Piece], targets: &[Target]) -> Result<()> {
    let (mut chunks, mut to_row) = (Vec::new(), 0);
    for piece in unit {
        for target in targets {
            if let Some((metadata, stored_bits)) = decodable(piece, target.field) {
                chunks.push(Chunk { number: chunks.len(), piece, metadata, stored_bits, target, to_row });
            }
        }
        to_row += piece.rows.len();
    }
    let kernel = gpu.kernel(source!("decode.cu"), "", c"decode")?;
    let fault = gpu.put(&[u32::MAX])?;
    gpu.on_lanes(chunks.iter().collect(), |lane, chunks| {
        let mut parcel = Parcel::new(lane, kernel, fault.address());
        let (mut scratch, mut open) = (Scratch::default(), None::<(&Piece, Contents)>);
        for chunk in chunks.filter(|chunk| !chunk.target.declined.load(Relaxed)) {
            open.take_if(|(piece, _)| !Arc::ptr_eq(&piece.file, &chunk.piece.file));
            let (_, contents) = match &open {
                Some(open) => open,
                None => open.insert((chunk.piece, chunk.piece.file.contents()?)),
            };
            chunk.send(&mut Pages::new(&contents.file, chunk.metadata, &mut scratch), &mut parcel)?;
        }
        parcel.send()
    })?;
    match chunks.get(gpu.get::<u32>(&fault)?[0] as usize) {
        Some(chunk) => Err(chunk.error(damaged("a value is outside its dictionary"))),
        None => Ok(()),
    }
}

/// What the host learns from a data page before the GPU decodes it.
struct Layout {
    validity: Option<BooleanBuffer>,
    /// The byte where the plain values or the runs start.
    values: usize,
    runs: Vec<Run>,
    run_bits: usize,
}

impl Chunk<'_> {
    fn error(&self, cause: io::Error) -> Error {
        self.piece.file.error(format!("column \"{}\": {cause}", self.target.field.name()))
    }

    fn has_levels(&self) -> bool {
        self.metadata.column_descr().max_def_level() > 0
    }

    fn has_kernel_for(&self, page: &PageHeader) -> bool {
        let known_levels = match page.kind {
            PageKind::DataV1 { level_encoding } => level_encoding == header::RLE || !self.has_levels(),
            _ => true,
        };
        let known_values = match page.encoding {
            header::PLAIN | header::PLAIN_DICTIONARY | header::RLE_DICTIONARY => true,
            header::RLE => self.stored_bits == 1,
            _ => false,
        };
        known_levels && known_values
    }

    fn send(&self, pages: &mut Pages, parcel: &mut Parcel) -> Result<()> {
        let mut dictionary: Option<(Placed, usize)> = None;
        let mut page_row = 0;
        while page_row < self.piece.rows.end {
            let page = pages.next_header().map_err(|cause| self.error(cause))?;
            if !self.has_kernel_for(&page) {
                self.target.declined.store(true, Relaxed);
                return Ok(());
            }
            let mut read = |to: &mut [u8]| pages.read_page(&page, to).map_err(|cause| self.error(cause));
            if page.kind == PageKind::Dictionary {
                if page.values * self.stored_bits > page.plain_bytes * 8 {
                    return Err(self.error(damaged("a dictionary is shorter than its header says")));
                }
                dictionary = Some((parcel.add_page(page.plain_bytes, read)?.0, page.values));
                continue;
            }
            let page_rows = page_row..page_row + page.values;
            page_row = page_rows.end;
            if page_rows.is_empty() || page_rows.end <= self.piece.rows.start {
                continue;
            }
            if page_rows.end > self.piece.file.rows(self.piece.row_group) {
                return Err(self.error(damaged("it has more rows than the footer says")));
            }
            let (placed, layout) = parcel.add_page(page.plain_bytes, |to| {
                read(to)?;
                (self.layout(&page, to)).ok_or_else(|| self.error(damaged("a page is damaged")))
            })?;
            if layout.validity.is_some() && self.target.column.validity.is_none() {
                // The footer's count of NULLs was wrong, as some writers' are.
                self.target.declined.store(true, Relaxed);
                return Ok(());
            }
            let mut tile = Tile { values: placed.address + layout.values as u64, ..Tile::default() };
            if matches!(page.encoding, header::PLAIN_DICTIONARY | header::RLE_DICTIONARY) {
                let missing = || self.error(damaged("its dictionary is missing"));
                let (entries, size) = dictionary.as_ref().ok_or_else(missing)?;
                parcel.hold(entries);
                (tile.dictionary, tile.dictionary_size) = (entries.address, *size as u32);
            }
            self.add_tiles(parcel, tile, &layout, page_rows);
        }
        Ok(())
    }

    /// `None` if the page does not hold all that its header promises.
    fn layout(&self, page: &PageHeader, bytes: &[u8]) -> Option<Layout> {
        fn counted<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
            let length = u32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?);
            rest.split_off(..length as usize)
        }
        let mut rest = bytes;
        let levels = match page.kind {
            PageKind::DataV2 { repetition_bytes, definition_bytes, .. } => {
                &rest.split_off(..repetition_bytes + definition_bytes)?[repetition_bytes..]
            }
            _ if self.has_levels() => counted(&mut rest)?,
            _ => &[],
        };
        let validity = if self.has_levels() { validity(levels, page.values)? } else { None };
        let count = validity.as_ref().map_or(page.values, BooleanBuffer::count_set_bits);
        let run_bits = match page.encoding {
            _ if count == 0 => None,
            header::PLAIN => (count * self.stored_bits <= rest.len() * 8).then_some(None)?,
            header::RLE => rest.split_off(..4).map(|_| Some(1))?,
            _ => Some(Some(usize::from(*rest.split_off_first()?)).filter(|&bits| bits <= 32)?),
        };
        Some(Layout {
            validity,
            values: bytes.len() - rest.len(),
            runs: run_bits.map_or(Some(Vec::new()), |bits| find_runs(rest, bits, count))?,
            run_bits: run_bits.unwrap_or(0),
        })
    }

    /// Cuts the page's part of the piece into tiles. `page_rows` are rows of the row group.
    fn add_tiles(&self, parcel: &mut Parcel, mut tile: Tile, layout: &Layout, page_rows: Range<usize>) {
        let Layout { validity, runs, .. } = layout;
        let piece = &self.piece.rows;
        let wanted = piece.start.saturating_sub(page_rows.start)..piece.end.min(page_rows.end) - page_rows.start;
        let values_in = |rows: Range<usize>| match validity {
            Some(bits) => bits.inner().count_set_bits_offset(rows.start, rows.len()),
            None => rows.len(),
        };
        let validity_bit = validity.as_ref().map(|bits| parcel.add_note(bits.values()) * 8);
        let runs_byte = parcel.add_note(bytemuck::cast_slice(runs));
        self.target.has_nulls.fetch_or(validity.is_some(), Relaxed);
        [tile.to_values, tile.to_validity] = self.target.column.addresses();
        tile.run_bits = layout.run_bits as u32;
        tile.stored_bits = self.stored_bits as u32;
        tile.to_bits = self.target.column.bits as u32;
        tile.chunk = self.number as u32;

        let mut first_value = values_in(0..wanted.start);
        for first in wanted.clone().step_by(TILE_ROWS) {
            let rows = first..wanted.end.min(first + TILE_ROWS);
            let end_value = first_value + values_in(rows.clone());
            let first_run = runs.partition_point(|run| run.first_value() <= first_value).saturating_sub(1);
            let end_run = runs.partition_point(|run| run.first_value() < end_value);
            parcel.add_tile(Tile {
                to_row: (self.to_row + page_rows.start + first - piece.start) as u64,
                validity: validity_bit.map_or(ALL_VALID, |bit| (bit + first) as u64),
                runs: (runs_byte + first_run * size_of::<Run>()) as u64,
                run_count: end_run.saturating_sub(first_run) as u32,
                rows: rows.len() as u32,
                first_value: first_value as u32,
                ..tile
            });
            first_value = end_value;
        }
    }
}

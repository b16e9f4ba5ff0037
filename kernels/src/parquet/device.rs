//! Decodes flat columns on the GPU. Host threads read and decompress pages into the pinned ring;
//! the GPU unpacks, looks up and spreads the values.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use parking_lot::Mutex;
use parquet::basic::Type as Stored;
use parquet::file::metadata::ColumnChunkMetaData;

use super::chunk::{Chunk, Target};
use super::codec::Decompressor;
use super::file::Contents;
use super::lists::Elements;
use super::pages::{Pages, Scratch, damaged};
use super::parcel::Parcel;
use super::snappy::{Deferred, worthwhile_bytes};
use super::texts::Texts;
use super::{Piece, host, unit_rows};
use crate::Result;
use crate::column::lists::elements_of;
use crate::column::{Batch, Column, DeviceColumn, bytes_for, device_bits};
use crate::gpu::Gpu;
use crate::program::is_text;

/// The GPU decompresses about this many bytes at a time, while the host sends the next.
const WAVE_BYTES: usize = 256 << 20;

/// The chunk and the width of its values, if the GPU can make `field` of them.
fn decodable<'a>(piece: &'a Piece, field: &Field) -> Option<(&'a ColumnChunkMetaData, usize)> {
    let (element, depth) = elements_of(field.data_type()).map_or((field, 0), |(element, _)| (element, 1));
    let to_bits = device_bits(element.data_type())?;
    let chunk = piece.file.chunks(piece.row_group, field.name()).next()?;
    let stored_bits = match (chunk.column_type(), element.data_type()) {
        (Stored::BOOLEAN, _) => 1,
        // The host makes views of the strings as it finds their ends.
        (Stored::BYTE_ARRAY, text) if is_text(text) => 128,
        (Stored::INT32, DataType::Decimal128(..)) => 32,
        (Stored::FIXED_LEN_BYTE_ARRAY, DataType::Decimal128(..)) => {
            8 * usize::try_from(chunk.column_descr().type_length()).ok().filter(|bytes| (1..=16).contains(bytes))?
        }
        (Stored::INT32 | Stored::FLOAT, _) if to_bits <= 32 => 32,
        (Stored::INT64 | Stored::DOUBLE, _) if to_bits == 64 => 64,
        (Stored::INT96, DataType::Timestamp(TimeUnit::Nanosecond, _)) => 96,
        _ => return None,
    };
    let usable = piece.file.column(field.name())?.1.data_type() == field.data_type()
        && chunk.column_descr().max_rep_level() == depth
        && chunk.column_descr().max_def_level() <= 1 + 2 * depth
        && (depth == 0 || piece.rows.len() == piece.file.rows(piece.row_group))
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
                chunk.column_descr().max_def_level() > 0
                    && (counted != Some(0) || chunk.column_descr().max_rep_level() > 0)
            });
            let texts =
                is_text(field.data_type()).then(|| Texts::new(gpu, chunks.iter().map(|chunk| chunk.0))).transpose()?;
            let elements = elements_of(field.data_type())
                .map(|(_, bytes)| Elements::new(gpu, chunks.iter().map(|chunk| chunk.0), bytes))
                .transpose()?;
            let bits = if texts.as_ref().is_some_and(Texts::stay_positions) { 32 } else { bits };
            let values = if bits == 1 { ones()? } else { gpu.allocate(bytes_for(rows, bits))?.into() };
            let column = DeviceColumn {
                bits,
                ..DeviceColumn::new(field.data_type(), values, optional.then(ones).transpose()?)?
            };
            targets.push(Target {
                position,
                field,
                column,
                texts,
                elements,
                has_nulls: AtomicBool::new(false),
                declined: AtomicBool::new(false),
            });
        }
    }
    decode(gpu, unit, &targets)?;

    let mut columns: Vec<Option<Column>> = vec![None; schema.fields().len()];
    for mut target in targets.into_iter().filter(|target| !target.declined.load(Relaxed)) {
        target.column.validity.take_if(|_| !target.has_nulls.load(Relaxed));
        target.texts.map(|texts| texts.complete(gpu, &mut target.column)).transpose()?;
        target.column.heaps.extend(target.elements.map(|elements| Arc::new(elements.heap)));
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
    let (fault, mut earlier) = (gpu.put(&[u32::MAX])?, None);
    let (mut staged, mut rest) = (0, &chunks[..]);
    while !rest.is_empty() {
        let is_full = |chunk: &Chunk| {
            staged += worthwhile_bytes(chunk.metadata).min(WAVE_BYTES);
            staged >= WAVE_BYTES
        };
        let count = rest.iter().position(is_full).map_or(rest.len(), |last| last + 1);
        (earlier, staged) = (send_wave(gpu, rest.split_off(..count).unwrap_or_default(), earlier, fault.address())?, 0);
    }
    earlier.map(|last| last.finish(gpu, fault.address())).transpose()?;
    match chunks.get(gpu.get::<u32>(&fault)?[0] as usize) {
        Some(chunk) => Err(chunk.error(damaged("a page is damaged, or a value is outside its dictionary or its type"))),
        None => Ok(()),
    }
}

/// Finishes the `earlier` wave meanwhile, and returns what is left to do of this one.
fn send_wave(gpu: &Gpu, chunks: &[Chunk], earlier: Option<Deferred>, fault: u64) -> Result<Option<Deferred>> {
    let deferred = Deferred::new(gpu, &Vec::from_iter(chunks.iter().map(|chunk| worthwhile_bytes(chunk.metadata))))?;
    let earlier = Mutex::new(earlier);
    gpu.on_lanes(chunks.iter().collect(), |lane, chunks| {
        let waiting = earlier.lock().take();
        waiting.map(|earlier| earlier.finish(gpu, fault)).transpose()?;
        let mut parcel = Parcel::new(lane, deferred.as_ref(), fault);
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
    Ok(deferred)
}

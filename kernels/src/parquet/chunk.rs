//! Sends one column chunk to the GPU, page by page. The host checks every length in them.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::buffer::BooleanBuffer;
use arrow::datatypes::Field;
use parquet::basic::Type as Stored;
use parquet::file::metadata::ColumnChunkMetaData;

use super::Piece;
use super::header::{self, PageHeader, PageKind};
use super::pages::{Pages, damaged};
use super::parcel::{ALL_VALID, Conversion, Parcel, Placed, TILE_ROWS, Tile};
use super::runs::{Run, find_runs, validity};
use super::texts::Texts;
use crate::column::DeviceColumn;
use crate::{Error, Result};

/// A column on its way to the device.
pub(super) struct Target<'a> {
    pub position: usize,
    pub field: &'a Field,
    pub column: DeviceColumn,
    pub texts: Option<Texts>,
    pub has_nulls: AtomicBool,
    /// Set at a page whose encoding has no kernel. The host then decodes the whole column.
    pub declined: AtomicBool,
}

/// One column of one piece.
pub(super) struct Chunk<'a> {
    pub number: usize,
    pub piece: &'a Piece,
    pub metadata: &'a ColumnChunkMetaData,
    pub stored_bits: usize,
    pub target: &'a Target<'a>,
    /// The row of the batch where the piece starts.
    pub to_row: usize,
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
    pub fn error(&self, cause: io::Error) -> Error {
        self.piece.file.error(format!("column \"{}\": {cause}", self.target.field.name()))
    }

    fn has_levels(&self) -> bool {
        self.metadata.column_descr().max_def_level() > 0
    }

    fn conversion(&self) -> Conversion {
        match (self.metadata.column_type(), self.target.column.bits) {
            (Stored::FIXED_LEN_BYTE_ARRAY, _) => Conversion::BigEndian,
            (Stored::INT32, 64..) => Conversion::SignExtended,
            (Stored::BYTE_ARRAY, 32) => Conversion::Position,
            _ => Conversion::None,
        }
    }

    fn has_kernel_for(&self, page: &PageHeader) -> bool {
        let known_levels = match page.kind {
            PageKind::DataV1 { level_encoding } => level_encoding == header::RLE || !self.has_levels(),
            _ => true,
        };
        let known_values = match page.encoding {
            header::PLAIN => page.kind == PageKind::Dictionary || self.conversion() != Conversion::Position,
            header::PLAIN_DICTIONARY | header::RLE_DICTIONARY => true,
            header::RLE => self.stored_bits == 1,
            _ => false,
        };
        known_levels && known_values
    }

    /// The views of `count` plain strings, whose bytes go to the heap.
    fn views(&self, texts: &Texts, bytes: &[u8], count: usize, parcel: &mut Parcel) -> Result<Vec<u128>> {
        let (views, place) = texts.views(bytes, count).map_err(|cause| self.error(cause))?;
        place.map(|place| parcel.add_copy(bytes, place)).transpose().map(|_| views)
    }

    /// Sets the tile's dictionary, and returns what holds it.
    fn send_dictionary(
        &self,
        page: &PageHeader,
        read: impl FnOnce(&mut [u8]) -> Result<()>,
        parcel: &mut Parcel,
        tile: &mut Tile,
    ) -> Result<Option<Placed>> {
        let placed = match &self.target.texts {
            Some(texts) => {
                let mut bytes = vec![0; page.plain_bytes];
                read(&mut bytes)?;
                let views = self.views(texts, &bytes, page.values, parcel)?;
                tile.first_entry = texts.add_entries(&views).map_err(|cause| self.error(cause))?;
                (!texts.stay_positions()).then(|| parcel.add_bytes(bytemuck::cast_slice(&views))).transpose()?
            }
            None if page.values * self.stored_bits > page.plain_bytes * 8 => {
                return Err(self.error(damaged("a dictionary is shorter than its header says")));
            }
            None => Some(parcel.add_page(page.plain_bytes, read)?.0),
        };
        (tile.dictionary, tile.dictionary_size) =
            (placed.as_ref().map_or(0, |placed| placed.address), page.values as u32);
        Ok(placed)
    }

    /// Returns the address of the page's values or runs.
    fn send_values(
        &self,
        page: &PageHeader,
        read: impl FnOnce(&mut [u8]) -> Result<()>,
        parcel: &mut Parcel,
    ) -> Result<(u64, Layout)> {
        let look = |to: &mut [u8]| {
            read(to).and_then(|()| self.layout(page, to).ok_or_else(|| self.error(damaged("a page is damaged"))))
        };
        let Some(texts) = self.target.texts.as_ref().filter(|_| page.encoding == header::PLAIN) else {
            return parcel
                .add_page(page.plain_bytes, look)
                .map(|(placed, layout)| (placed.address + layout.values as u64, layout));
        };
        let mut bytes = vec![0; page.plain_bytes];
        let layout = look(&mut bytes)?;
        let count = layout.validity.as_ref().map_or(page.values, BooleanBuffer::count_set_bits);
        let views = self.views(texts, &bytes[layout.values..], count, parcel)?;
        Ok((parcel.add_bytes(bytemuck::cast_slice(&views))?.address, layout))
    }

    pub fn send(&self, pages: &mut Pages, parcel: &mut Parcel) -> Result<()> {
        let mut dictionary: Option<(Tile, Option<Placed>)> = None;
        let mut page_row = 0;
        while page_row < self.piece.rows.end {
            let page = pages.next_header().map_err(|cause| self.error(cause))?;
            if !self.has_kernel_for(&page) {
                self.target.declined.store(true, Relaxed);
                return Ok(());
            }
            let read = |to: &mut [u8]| pages.read_page(&page, to).map_err(|cause| self.error(cause));
            if page.kind == PageKind::Dictionary {
                let mut tile = Tile::default();
                let placed = self.send_dictionary(&page, read, parcel, &mut tile)?;
                dictionary = Some((tile, placed));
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
            let (values, layout) = self.send_values(&page, read, parcel)?;
            if layout.validity.is_some() && self.target.column.validity.is_none() {
                // The footer's count of NULLs was wrong, as some writers' are.
                self.target.declined.store(true, Relaxed);
                return Ok(());
            }
            let mut tile = Tile { values, ..Tile::default() };
            if matches!(page.encoding, header::PLAIN_DICTIONARY | header::RLE_DICTIONARY) {
                let (of_dictionary, entries) =
                    dictionary.as_ref().ok_or_else(|| self.error(damaged("its dictionary is missing")))?;
                entries.iter().for_each(|entries| parcel.hold(entries));
                tile = Tile { values, ..*of_dictionary };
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
            header::PLAIN if self.target.texts.is_some() => None,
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
        tile.conversion = self.conversion() as u32;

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

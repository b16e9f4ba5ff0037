//! Sends one column chunk to the GPU, page by page. The host checks every length in them.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Field};
use parquet::basic::Type as Stored;
use parquet::file::metadata::ColumnChunkMetaData;

use super::Piece;
use super::header::{self, PageHeader, PageKind};
use super::lists::{Elements, Lists};
use super::pages::{Pages, damaged};
use super::parcel::{ALL_VALID, Conversion, Parcel, Placed, TILE_ROWS, Tile};
use super::runs::{Run, find_runs, validity};
use super::snappy;
use super::texts::Texts;
use crate::column::DeviceColumn;
use crate::{Error, Result};

/// A column on its way to the device.
pub(super) struct Target<'a> {
    pub position: usize,
    pub field: &'a Field,
    pub column: DeviceColumn,
    pub texts: Option<Texts>,
    pub elements: Option<Elements>,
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
#[derive(Default)]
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

    /// Sends a page that is still compressed, where that gains. Returns the address that its plain bytes will have, and
    /// those of them that hold its levels.
    fn send_compressed(&self, page: &PageHeader, pages: &Pages, parcel: &mut Parcel) -> Result<Option<(u64, Vec<u8>)>> {
        let (plain_start, is_compressed) = page.plain_start();
        let suits = is_compressed
            && (page.kind == PageKind::Dictionary || page.encoding == header::PLAIN)
            && snappy::worthwhile_bytes(self.metadata) > 0
            && snappy::has_shrunk(page.stored_bytes, page.plain_bytes)
            && plain_start < page.stored_bytes
            && page.plain_bytes < snappy::MOST_PAGE_BYTES;
        let Some((deferred, to)) =
            parcel.deferred.filter(|_| suits).and_then(|deferred| Some((deferred, deferred.claim(page.plain_bytes)?)))
        else {
            return Ok(None);
        };
        let look = |stored: &[u8]| {
            let (tags, mut levels) = (
                snappy::tags_of(&stored[plain_start..], page.plain_bytes - plain_start)?,
                stored[..plain_start].to_vec(),
            );
            let kinds = usize::from(self.has_levels()) + usize::from(self.target.elements.is_some());
            let mut end = 0;
            for _ in 0..if matches!(page.kind, PageKind::DataV1 { .. }) { kinds } else { 0 } {
                end += 4 + u32::from_le_bytes(*snappy::start_of(tags, end + 4)?[end..].first_chunk()?) as usize;
                levels = snappy::start_of(tags, Some(end).filter(|&end| end <= page.plain_bytes)?)?;
            }
            Some((tags.len(), levels))
        };
        let (placed, (tag_bytes, levels)) = parcel.add_page(page.stored_bytes, |stored| {
            pages
                .read(stored)
                .and_then(|()| look(stored).ok_or_else(|| damaged("a page is damaged")))
                .map_err(|cause| self.error(cause))
        })?;
        let sizes = [tag_bytes, page.plain_bytes - plain_start, self.number].map(|size| size as u64);
        let from = placed.address + (page.stored_bytes - tag_bytes) as u64;
        deferred.waiting.lock().pages.push([from, to + plain_start as u64, sizes[0], sizes[1], sizes[2]]);
        Ok(Some((to, levels)))
    }

    /// A tile with only the dictionary set, and what holds that.
    fn send_dictionary(
        &self,
        page: &PageHeader,
        pages: &mut Pages,
        parcel: &mut Parcel,
    ) -> Result<(Tile, Option<Placed>)> {
        let mut tile = Tile { dictionary_size: page.values as u32, ..Tile::default() };
        if self.target.texts.is_none() && page.values * self.stored_bits > page.plain_bytes * 8 {
            return Err(self.error(damaged("a dictionary is shorter than its header says")));
        } else if let Some((dictionary, _)) = self.send_compressed(page, pages, parcel)? {
            return Ok((Tile { dictionary, ..tile }, None));
        }
        let mut read = |to: &mut [u8]| pages.read_page(page, to).map_err(|cause| self.error(cause));
        let placed = match &self.target.texts {
            Some(texts) => {
                let mut bytes = vec![0; page.plain_bytes];
                read(&mut bytes)?;
                let views = self.views(texts, &bytes, page.values, parcel)?;
                tile.first_entry = texts.add_entries(&views).map_err(|cause| self.error(cause))?;
                (!texts.stay_positions()).then(|| parcel.add_bytes(bytemuck::cast_slice(&views))).transpose()?
            }
            None => Some(parcel.add_page(page.plain_bytes, read)?.0),
        };
        Ok((Tile { dictionary: placed.as_ref().map_or(0, |placed| placed.address), ..tile }, placed))
    }

    /// Returns the address of the page's values or runs; or `None` for lists that the host must read.
    fn send_values(
        &self,
        page: &PageHeader,
        pages: &mut Pages,
        parcel: &mut Parcel,
        lists: Option<&mut Lists>,
    ) -> Result<Option<(u64, Layout)>> {
        let has_lists = lists.is_some();
        let look = |bytes: &[u8]| match self.layout(page, bytes, lists) {
            None if !has_lists => Err(self.error(damaged("a page is damaged"))),
            layout => Ok(layout),
        };
        let placed =
            |address: u64, layout: Option<Layout>| layout.map(|layout| (address + layout.values as u64, layout));
        if let Some((address, levels)) = self.send_compressed(page, pages, parcel)? {
            return Ok(placed(address, look(&levels)?));
        }
        let read = |to: &mut [u8]| pages.read_page(page, to).map_err(|cause| self.error(cause)).and_then(|()| look(to));
        let Some(texts) = self.target.texts.as_ref().filter(|_| page.encoding == header::PLAIN) else {
            return parcel.add_page(page.plain_bytes, read).map(|(page, layout)| placed(page.address, layout));
        };
        let mut buffer = std::mem::take(&mut parcel.scratch);
        buffer.resize(buffer.len().max(page.plain_bytes), 0);
        let bytes = &mut buffer[..page.plain_bytes];
        let Some(layout) = read(bytes)? else { return Ok(None) };
        let count = layout.validity.as_ref().map_or(page.values, BooleanBuffer::count_set_bits);
        let views = self.views(texts, &bytes[layout.values..], count, parcel)?;
        parcel.scratch = buffer;
        Ok(Some((parcel.add_bytes(bytemuck::cast_slice(&views))?.address, layout)))
    }

    pub fn send(&self, pages: &mut Pages, parcel: &mut Parcel) -> Result<()> {
        if !self.send_pages(pages, parcel)? {
            self.target.declined.store(true, Relaxed);
        }
        Ok(())
    }

    /// False if the host must decode the column.
    fn send_pages(&self, pages: &mut Pages, parcel: &mut Parcel) -> Result<bool> {
        let mut lists = self.target.elements.as_ref().map(|elements| elements.lists(self.metadata));
        // The places of a list's elements take the place of rows.
        let (wanted, most) = match &lists {
            Some(lists) => (0..lists.places, lists.places),
            None => (self.piece.rows.clone(), self.piece.file.rows(self.piece.row_group)),
        };
        let (mut dictionary, mut page_row) = (None::<(Tile, Option<Placed>)>, 0);
        while page_row < wanted.end {
            let page = pages.next_header().map_err(|cause| self.error(cause))?;
            if !self.has_kernel_for(&page) {
                return Ok(false);
            }
            if page.kind == PageKind::Dictionary {
                dictionary = Some(self.send_dictionary(&page, pages, parcel)?);
                continue;
            }
            let rows = page_row..page_row + page.values;
            page_row = rows.end;
            if rows.is_empty() || rows.end <= wanted.start {
                continue;
            }
            if rows.end > most {
                return Err(self.error(damaged("it has more rows than the footer says")));
            }
            let Some((values, layout)) = self.send_values(&page, pages, parcel, lists.as_mut())? else {
                return Ok(false);
            };
            let mut tile = Tile::default();
            if matches!(page.encoding, header::PLAIN_DICTIONARY | header::RLE_DICTIONARY) {
                let (of_dictionary, entries) =
                    dictionary.as_ref().ok_or_else(|| self.error(damaged("its dictionary is missing")))?;
                entries.iter().for_each(|entries| parcel.hold(entries));
                tile = *of_dictionary;
            }
            (tile.values, tile.stored_bits, tile.conversion) =
                (values, self.stored_bits as u32, self.conversion() as u32);
            let part = wanted.start.saturating_sub(rows.start)..wanted.end.min(rows.end) - rows.start;
            let to_row = rows.start + part.start - wanted.start;
            match lists.as_ref().zip(self.target.elements.as_ref()) {
                Some((lists, elements)) => {
                    let tile = Tile { to_values: lists.address, to_bits: 8 * elements.bytes_each as u32, ..tile };
                    self.add_tiles(parcel, tile, &layout, part, to_row);
                }
                None if !self.add_to_column(parcel, tile, &layout, part, to_row) => return Ok(false),
                None => {}
            }
        }
        lists.map_or(Ok(true), |lists| self.send_views(lists, parcel))
    }

    fn send_views(&self, mut lists: Lists, parcel: &mut Parcel) -> Result<bool> {
        let length = match self.target.field.data_type() {
            DataType::FixedSizeList(_, length) => Some(*length as usize),
            _ => None,
        };
        let (validity, rows) = (lists.validity.finish(), self.piece.rows.len());
        let Some(views) = lists.views(length).filter(|_| validity.len() == rows) else { return Ok(false) };
        let tile = Tile {
            values: parcel.add_bytes(bytemuck::cast_slice(&views))?.address,
            stored_bits: 128,
            ..Tile::default()
        };
        let layout = Layout { validity: Some(validity).filter(BooleanBuffer::has_false), ..Layout::default() };
        Ok(self.add_to_column(parcel, tile, &layout, 0..rows, 0))
    }

    /// `None` if the page does not hold all that its header promises. Of a plain page, `bytes` need only have the levels.
    fn layout(&self, page: &PageHeader, bytes: &[u8], lists: Option<&mut Lists>) -> Option<Layout> {
        fn counted<'a>(rest: &mut &'a [u8], is_there: bool) -> Option<&'a [u8]> {
            let length = if is_there { u32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?) } else { 0 };
            rest.split_off(..length as usize)
        }
        let mut rest = bytes;
        let (repetitions, levels) = match page.kind {
            PageKind::DataV2 { repetition_bytes, definition_bytes, .. } => {
                rest.split_off(..repetition_bytes + definition_bytes)?.split_at(repetition_bytes)
            }
            _ => (counted(&mut rest, lists.is_some())?, counted(&mut rest, self.has_levels())?),
        };
        let validity = match lists {
            Some(lists) => lists.add_page(repetitions, levels, page.values)?,
            None if self.has_levels() => validity(levels, page.values)?,
            None => None,
        };
        let (count, start) =
            (validity.as_ref().map_or(page.values, BooleanBuffer::count_set_bits), bytes.len() - rest.len());
        let run_bits = match page.encoding {
            _ if count == 0 => None,
            header::PLAIN if self.target.texts.is_some() => None,
            header::PLAIN => (count * self.stored_bits <= page.plain_bytes.checked_sub(start)? * 8).then_some(None)?,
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

    /// `to_row` is a row of the piece. False if the footer's count of NULLs was wrong, as some writers' are.
    fn add_to_column(
        &self,
        parcel: &mut Parcel,
        tile: Tile,
        layout: &Layout,
        part: Range<usize>,
        to_row: usize,
    ) -> bool {
        let (column, has_nulls) = (&self.target.column, layout.validity.is_some());
        let [to_values, to_validity] = column.addresses();
        self.target.has_nulls.fetch_or(has_nulls, Relaxed);
        self.add_tiles(
            parcel,
            Tile { to_values, to_validity, to_bits: column.bits as u32, ..tile },
            layout,
            part,
            self.to_row + to_row,
        );
        !has_nulls || column.validity.is_some()
    }

    /// Cuts the `wanted` rows of a page into tiles, which write them from `to_row` on.
    fn add_tiles(&self, parcel: &mut Parcel, mut tile: Tile, layout: &Layout, wanted: Range<usize>, to_row: usize) {
        let Layout { validity, runs, .. } = layout;
        let values_in = |rows: Range<usize>| match validity {
            Some(bits) => bits.inner().count_set_bits_offset(rows.start, rows.len()),
            None => rows.len(),
        };
        let validity_bit = validity.as_ref().map(|bits| parcel.add_note(bits.values()) * 8);
        let runs_byte = parcel.add_note(bytemuck::cast_slice(runs));
        (tile.run_bits, tile.chunk) = (layout.run_bits as u32, self.number as u32);

        let mut first_value = values_in(0..wanted.start);
        for first in wanted.clone().step_by(TILE_ROWS) {
            let rows = first..wanted.end.min(first + TILE_ROWS);
            let end_value = first_value + values_in(rows.clone());
            let first_run = runs.partition_point(|run| run.first_value() <= first_value).saturating_sub(1);
            let end_run = runs.partition_point(|run| run.first_value() < end_value);
            parcel.add_tile(Tile {
                to_row: (to_row + first - wanted.start) as u64,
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

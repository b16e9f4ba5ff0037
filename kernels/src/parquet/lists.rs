//! Lists of numbers. The GPU decodes their elements into a heap, with a place for each of the chunk's
//! levels, and the host reads the levels for where each list starts.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use parquet::file::metadata::ColumnChunkMetaData;

use super::runs::expand;
use crate::Result;
use crate::column::lists::view_of;
use crate::gpu::{Buffer, Gpu};

pub(super) struct Elements {
    pub heap: Buffer,
    pub bytes_each: usize,
    used: AtomicUsize,
}

impl Elements {
    pub fn new<'a>(
        gpu: &Gpu,
        chunks: impl Iterator<Item = &'a ColumnChunkMetaData>,
        bytes_each: usize,
    ) -> Result<Elements> {
        let places = chunks.map(|chunk| chunk.num_values().max(0) as usize).fold(0, usize::saturating_add);
        Ok(Elements { heap: gpu.allocate(places.saturating_mul(bytes_each))?, bytes_each, used: AtomicUsize::new(0) })
    }

    /// The lists of one of the chunks, so far none.
    pub fn lists(&self, chunk: &ColumnChunkMetaData) -> Lists {
        let (places, column) = (chunk.num_values().max(0) as usize, chunk.column_descr());
        Lists {
            address: self.heap.address() + (self.used.fetch_add(places, Relaxed) * self.bytes_each) as u64,
            bytes_each: self.bytes_each,
            present: column.max_def_level() as u32,
            has_element: column.max_def_level() as u32 - u32::from(column.self_type().is_optional()),
            places,
            used: 0,
            spans: Vec::new(),
            validity: BooleanBufferBuilder::new(0),
        }
    }
}

pub(super) struct Lists {
    pub address: u64,
    bytes_each: usize,
    /// The definition levels of a number, and of an element that may be NULL. An empty list has one less.
    present: u32,
    has_element: u32,
    pub places: usize,
    pub used: usize,
    /// The first place and the length of each list that is not NULL.
    spans: Vec<(usize, usize)>,
    pub validity: BooleanBufferBuilder,
}

impl Lists {
    /// Takes in a page's levels, and says which of its places have a value: `Some(None)` if all do.
    /// `None` for what the host had better read: a NULL element, or damage.
    pub fn add_page(&mut self, repetitions: &[u8], definitions: &[u8], count: usize) -> Option<Option<BooleanBuffer>> {
        let (mut continues, mut levels) =
            (expand(repetitions, 1, count)?, expand(definitions, self.present.checked_ilog2()? as usize + 1, count)?);
        let (mut has_value, mut first, mut level) = (BooleanBufferBuilder::new(count), (0, 0), (0, 0));
        let end = Some(self.used + count).filter(|&end| end <= self.places)?;
        while self.used < end {
            first = if first.1 > 0 { first } else { continues.next()? };
            level = if level.1 > 0 { level } else { levels.next()? };
            let (places, is_present) = (if first.0 == 0 { 1 } else { first.1.min(level.1) }, level.0 == self.present);
            if !is_present && (first.0 != 0 || level.0 >= self.has_element) {
                return None;
            }
            if first.0 == 0 {
                self.validity.append(level.0 + 1 >= self.has_element);
                self.spans.extend((level.0 + 1 >= self.has_element).then_some((self.used, usize::from(is_present))));
            } else {
                self.spans.last_mut().filter(|span| span.0 + span.1 == self.used)?.1 += places;
            }
            has_value.append_n(places, is_present);
            (self.used, first.1, level.1) = (self.used + places, first.1 - places, level.1 - places);
        }
        Some(Some(has_value.finish()).filter(BooleanBuffer::has_false))
    }

    /// `None` unless all have the `length` that their type fixes, if it does.
    pub fn views(&self, length: Option<usize>) -> Option<Vec<u128>> {
        let view = |&(first, own): &(usize, usize)| {
            let own = u32::try_from(own).ok().filter(|_| length.is_none_or(|length| length == own))?;
            Some(view_of(own, 0, self.address + (first * self.bytes_each) as u64))
        };
        self.spans.iter().map(view).collect()
    }
}

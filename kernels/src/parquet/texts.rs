//! What the chunks of one column of strings share: a heap for the long ones, and their dictionaries.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use parquet::basic::Encoding;
use parquet::file::metadata::ColumnChunkMetaData;

use super::pages::damaged;
use crate::Result;
use crate::column::DeviceColumn;
use crate::column::texts::{is_long, view_of};
use crate::gpu::{Buffer, Gpu};

pub(super) struct Texts {
    /// Whole pages are copied here.
    heap: Buffer,
    used: AtomicUsize,
    /// All the dictionaries, if every page has positions in one.
    entries: Option<Mutex<Vec<u128>>>,
}

impl Texts {
    pub fn new<'a>(gpu: &Gpu, chunks: impl Iterator<Item = &'a ColumnChunkMetaData> + Clone) -> Result<Texts> {
        let has_only_positions = |chunk: &ColumnChunkMetaData| {
            let is_only = |encoding| chunk.page_encoding_stats_mask().is_some_and(|mask| mask.is_only(encoding));
            is_only(Encoding::RLE_DICTIONARY) || is_only(Encoding::PLAIN_DICTIONARY)
        };
        // The pages' headers, which these sizes count, make up for the padding.
        let bytes =
            chunks.clone().map(|chunk| chunk.uncompressed_size().max(0) as usize).fold(0, usize::saturating_add);
        let entries = { chunks }.all(has_only_positions).then(Mutex::default);
        Ok(Texts { heap: gpu.allocate(bytes)?, used: AtomicUsize::new(0), entries })
    }

    pub fn stay_positions(&self) -> bool {
        self.entries.is_some()
    }

    /// The views of `count` plain strings, and the place to which `bytes` must be copied if any is long.
    pub fn views(&self, bytes: &[u8], count: usize) -> io::Result<(Vec<u128>, Option<u64>)> {
        let (mut views, mut place, mut rest) = (Vec::with_capacity(count.min(bytes.len() / 4)), None, bytes);
        for _ in 0..count {
            let length =
                rest.split_off(..4).and_then(|length| length.first_chunk()).map(|length| u32::from_le_bytes(*length));
            let offset = (bytes.len() - rest.len()) as u64;
            let text = length
                .and_then(|length| rest.split_off(..length as usize))
                .ok_or_else(|| damaged("a page is damaged"))?;
            if !text.is_ascii() && str::from_utf8(text).is_err() {
                return Err(damaged("a string is not UTF-8"));
            }
            if place.is_none() && is_long(text) {
                let size = bytes.len().next_multiple_of(8);
                let start = Some(self.used.fetch_add(size, Relaxed)).filter(|start| start + size <= self.heap.bytes());
                place = Some(
                    self.heap.address() + start.ok_or_else(|| damaged("a page is larger than its column"))? as u64,
                );
            }
            views.push(view_of(text, place.unwrap_or(0) + offset));
        }
        Ok((views, place))
    }

    /// Returns the position of the first among all the entries.
    pub fn add_entries(&self, views: &[u128]) -> io::Result<u32> {
        let Some(mut entries) = self.entries.as_ref().map(Mutex::lock) else { return Ok(0) };
        entries.extend(views);
        Ok(u32::try_from(entries.len()).map_err(|_| damaged("its dictionaries are too large"))? - views.len() as u32)
    }

    pub fn complete(self, gpu: &Gpu, column: &mut DeviceColumn) -> Result<()> {
        column.heaps.extend((self.used.into_inner() > 0).then(|| Arc::new(self.heap)));
        column.entries = self.entries.map(|entries| gpu.put(&entries.into_inner()).map(Arc::new)).transpose()?;
        Ok(())
    }
}

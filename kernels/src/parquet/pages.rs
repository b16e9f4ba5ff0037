//! Steps through the pages of a column chunk, and puts each one's plain bytes where it is told.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use parquet::basic::Compression;
use parquet::file::metadata::ColumnChunkMetaData;

use super::codec::Decompressor;
use super::header::PageHeader;

/// Most headers fit in this, and so do the pages of very small chunks.
const WINDOW_BYTES: usize = 2048;
/// Pages below this size are read many at a time, since copying them again costs less than a call for each.
const SMALL_PAGE_BYTES: usize = 64 << 10;
const SMALL_PAGES_WINDOW_BYTES: usize = 256 << 10;

pub(super) fn damaged(what: &str) -> io::Error {
    io::Error::other(what)
}

/// Memory that one thread uses again for each page.
#[derive(Default)]
pub(super) struct Scratch {
    window: Vec<u8>,
    stored: Vec<u8>,
    decompressor: Decompressor,
}

pub(super) struct Pages<'a> {
    file: &'a File,
    codec: Compression,
    scratch: &'a mut Scratch,
    window_start: u64,
    window_bytes: usize,
    /// Where the current page's body starts, and where the next header and the chunk's end are.
    body: u64,
    next: u64,
    end: u64,
    most_plain_bytes: usize,
}

impl<'a> Pages<'a> {
    pub fn new(file: &'a File, chunk: &ColumnChunkMetaData, scratch: &'a mut Scratch) -> Self {
        let (start, bytes) = chunk.byte_range();

        Pages {
            file,
            codec: chunk.compression(),
            scratch,
            window_start: start,
            window_bytes: 0,
            body: start,
            next: start,
            end: start + bytes,
            most_plain_bytes: chunk.uncompressed_size().max(0) as usize,
        }
    }

    fn in_window(&self, position: u64) -> &[u8] {
        let offset = (position - self.window_start) as usize;
        self.scratch.window.get(offset..self.window_bytes).unwrap_or_default()
    }

    pub fn next_header(&mut self) -> io::Result<PageHeader> {
        let left = (self.end - self.next) as usize;
        let header = loop {
            let seen = self.in_window(self.next);
            match PageHeader::parse(seen) {
                Some(header) => break header,
                None if left == 0 => return Err(damaged("it has fewer rows than the footer says")),
                None if seen.len() >= left => return Err(damaged("a page header is damaged")),
                None => {
                    let last_page = (self.next - self.body) as usize;
                    let are_small = left <= SMALL_PAGES_WINDOW_BYTES || (1..SMALL_PAGE_BYTES).contains(&last_page);
                    let size =
                        (seen.len() * 8).max(if are_small { SMALL_PAGES_WINDOW_BYTES } else { WINDOW_BYTES }).min(left);
                    let window = &mut self.scratch.window;
                    window.resize(window.len().max(size), 0);
                    (self.window_start, self.window_bytes) = (self.next, size);
                    self.file.read_exact_at(&mut window[..size], self.next)?;
                }
            }
        };
        if header.header_bytes + header.stored_bytes > left || header.plain_bytes > self.most_plain_bytes {
            return Err(damaged("a page is larger than its column"));
        }
        self.body = self.next + header.header_bytes as u64;
        self.next = self.body + header.stored_bytes as u64;
        Ok(header)
    }

    /// The page as it is stored.
    pub fn read(&self, to: &mut [u8]) -> io::Result<()> {
        let seen = self.in_window(self.body);
        let (known, rest) = to.split_at_mut(seen.len().min(to.len()));
        known.copy_from_slice(&seen[..known.len()]);
        self.file.read_exact_at(rest, self.body + known.len() as u64)
    }

    /// Fills `to`, of the header's `plain_bytes`. A page that is stored plain is read straight in.
    pub fn read_page(&mut self, header: &PageHeader, to: &mut [u8]) -> io::Result<()> {
        let (levels, compressed) = header.plain_start();
        let plain = !compressed || self.codec == Compression::UNCOMPRESSED;
        if levels > header.stored_bytes.min(to.len()) || (plain && header.stored_bytes != to.len()) {
            return Err(damaged("a page's sizes disagree"));
        }
        if plain {
            return self.read(to);
        }
        let mut buffer = std::mem::take(&mut self.scratch.stored);
        buffer.resize(buffer.len().max(header.stored_bytes), 0);
        let stored = &mut buffer[..header.stored_bytes];
        self.read(stored)?;
        to[..levels].copy_from_slice(&stored[..levels]);
        (self.scratch.decompressor).decompress(self.codec, &stored[levels..], &mut to[levels..])?;
        self.scratch.stored = buffer;
        Ok(())
    }
}

//! Snappy on the GPU. It decompresses one page more slowly than a host thread, and hundreds at once
//! many times faster than all of them. So its pages, and the tiles that read them, wait for one launch.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use parquet::basic::{Compression, Type};
use parquet::file::metadata::ColumnChunkMetaData;

use super::header::varint;
use super::parcel::{Placed, Tile, decode_tiles};
use crate::Result;
use crate::gpu::{Buffer, Gpu, Grid, source};

const THREADS: usize = 256;
pub(super) const MOST_PAGE_BYTES: usize = 1 << 30;
const USUAL_PAGE_BYTES: usize = 1 << 20;
/// With fewer pages for each thread, the host is done first.
const LEAST_PAGES_PER_THREAD: usize = 2;

/// What is mostly literals is no more than a copy for the host.
pub(super) fn has_shrunk(stored_bytes: usize, plain_bytes: usize) -> bool {
    stored_bytes < plain_bytes - plain_bytes / 10
}

/// The plain bytes of a chunk that the GPU could gain on, or else 0. The host must see strings, to find their ends.
pub(super) fn worthwhile_bytes(chunk: &ColumnChunkMetaData) -> usize {
    let (stored, plain) = (chunk.compressed_size() as usize, chunk.uncompressed_size().max(0) as usize);
    let suits = chunk.compression() == Compression::SNAPPY && chunk.column_type() != Type::BYTE_ARRAY;
    if suits && has_shrunk(stored, plain) { plain } else { 0 }
}

/// At least the first `wanted` bytes of a stream's content. `tags` is the stream without its length.
pub(super) fn start_of(tags: &[u8], wanted: usize) -> Option<Vec<u8>> {
    let (mut size, mut length) = (0, 0);
    while length < wanted {
        let tag = usize::from(*tags.get(size)?);
        let (own_size, own_length) = match (tag % 4, tag / 4) {
            (0, short @ ..60) => (2 + short, 1 + short),
            (0, long) => {
                let bytes =
                    tags.get(size + 1..size + long - 58)?.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
                // A literal can be cut short.
                if bytes >= wanted - length {
                    let mut start = start_of(tags, length)?;
                    start.extend(tags.get(size + long - 58..)?.get(..wanted - length)?);
                    return Some(start);
                }
                (long - 57 + bytes, 1 + bytes)
            }
            (1, bits) => (2, 4 + bits % 8),
            (kind, bits) => (2 * kind - 1, 1 + bits),
        };
        (size, length) = (size + own_size, length + own_length);
    }
    let header = (0..5).map(|byte| (length >> (7 * byte)) as u8 & 0x7f | if byte < 4 { 0x80 } else { 0 });
    snap::raw::Decoder::new().decompress_vec(&Vec::from_iter(header.chain(tags.get(..size)?.iter().copied()))).ok()
}

/// A stream without its length, if that is `plain_bytes`.
pub(super) fn tags_of(mut stream: &[u8], plain_bytes: usize) -> Option<&[u8]> {
    (varint(&mut stream)? == plain_bytes as u64).then_some(stream)
}

#[derive(Default)]
pub(super) struct Waiting {
    /// The `Page`s of snappy.cu.
    pub pages: Vec<[u64; 5]>,

    pub tiles: Vec<Tile>,
    pub memory: Vec<Placed>,
}

pub(super) struct Deferred {
    plain: Buffer,
    used: AtomicUsize,
    pub waiting: Mutex<Waiting>,
}

impl Deferred {
    /// `None` where the host is faster. `sizes` are the chunks' [`worthwhile_bytes`].
    pub fn new(gpu: &Gpu, sizes: &[usize]) -> Result<Option<Deferred>> {
        let pages: usize = sizes.iter().map(|bytes| bytes.div_ceil(USUAL_PAGE_BYTES)).sum();
        let bytes = sizes.iter().copied().fold(0, usize::saturating_add);
        if pages <= LEAST_PAGES_PER_THREAD * rayon::current_num_threads()
            || bytes > gpu.memory_limit().saturating_sub(gpu.memory_used()) / 4
        {
            return Ok(None);
        }
        Ok(Some(Deferred { plain: gpu.allocate(bytes)?, used: AtomicUsize::new(0), waiting: Mutex::default() }))
    }

    /// Room for a page's plain bytes, if any is left.
    pub fn claim(&self, bytes: usize) -> Option<u64> {
        let start = self.used.fetch_add(bytes, Relaxed);
        (start + bytes <= self.plain.bytes()).then(|| self.plain.address() + start as u64)
    }

    /// `fault` receives the least chunk that is damaged.
    pub fn finish(self, gpu: &Gpu, fault: u64) -> Result<()> {
        let Waiting { mut pages, tiles, memory } = self.waiting.into_inner();
        pages.sort_unstable_by_key(|page| std::cmp::Reverse(page[2]));
        let (on_device, tiles_on_device) = (gpu.put(&pages)?, gpu.put(&tiles)?);
        let kernel = gpu.kernel(source!("snappy.cu"), "", c"decompress")?;
        // SAFETY: each page has its room, the kernel checks every tag, and the tiles were checked against the plain sizes.
        let launched = unsafe {
            gpu.launch(kernel, Grid::new(pages.len(), THREADS), &[on_device.address(), fault])
                .and_then(|()| decode_tiles(gpu, tiles_on_device.address(), tiles.len(), 0, fault))
        };
        // The pages are freed on other streams than this one.
        gpu.wait().map(|()| drop(memory)).and(launched)
    }
}

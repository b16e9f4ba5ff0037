//! Decompresses a page into memory that the caller provides, which the parquet crate cannot do.

use std::io::{self, Read};

use parquet::basic::Compression;

/// Holds what is worth keeping from one page to the next.
#[derive(Default)]
pub(super) struct Decompressor {
    zstd: Option<zstd::bulk::Decompressor<'static>>,
}

impl Decompressor {
    /// The old LZ4 codec, whose framing differs among writers, is left to the parquet crate.
    pub fn supports(codec: Compression) -> bool {
        !matches!(codec, Compression::LZ4 | Compression::LZO)
    }

    /// Fills all of `to`.
    pub fn decompress(&mut self, codec: Compression, from: &[u8], to: &mut [u8]) -> io::Result<()> {
        let written = match codec {
            _ if to.is_empty() => 0,
            Compression::SNAPPY => snap::raw::Decoder::new().decompress(from, to)?,
            Compression::LZ4_RAW => lz4_flex::decompress_into(from, to).map_err(io::Error::other)?,
            Compression::ZSTD(_) => match &mut self.zstd {
                Some(zstd) => zstd,
                none => none.insert(zstd::bulk::Decompressor::new()?),
            }
            .decompress_to_buffer(from, to)?,
            Compression::GZIP(_) => return flate2::bufread::MultiGzDecoder::new(from).read_exact(to),
            Compression::BROTLI(_) => return brotli::Decompressor::new(from, 1 << 16).read_exact(to),
            other => return Err(io::Error::other(format!("{other} is not supported"))),
        };
        match written == to.len() {
            true => Ok(()),
            false => Err(io::Error::other("a page is shorter than its header says")),
        }
    }
}

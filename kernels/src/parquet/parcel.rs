//! Gathers pages in a slot of the pinned ring, with notes on how to decode them, and sends each
//! slotful as one copy and one launch.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::snappy::Deferred;
use crate::Result;
use crate::gpu::{Buffer, Gpu, Grid, Lane, SLOT_BYTES, source};

const THREADS: usize = 256;
pub(super) const TILE_ROWS: usize = THREADS * 32;
/// The part of a slot that pages leave free for the notes.
const NOTES_BYTES: usize = 128 << 10;
const PAGES_BYTES: usize = SLOT_BYTES - NOTES_BYTES;
const ALIGNMENT: usize = 16;
pub(super) const ALL_VALID: u64 = u64::MAX;

/// What becomes of a stored value.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Conversion {
    None,
    SignExtended,
    BigEndian,
    /// It stays a position in the dictionary.
    Position,
}

/// Some rows of one page: the work of one block. `decode.cu` has the same struct.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tile {
    pub values: u64,
    /// 0 unless the runs hold positions in a dictionary.
    pub dictionary: u64,
    pub to_values: u64,
    pub to_validity: u64,
    pub to_row: u64,
    /// Where the notes are, unless the launch says so.
    pub notes: u64,
    /// The bit in the notes where the rows' validity starts, or `ALL_VALID`.
    pub validity: u64,
    /// The byte in the notes where the runs start.
    pub runs: u64,
    /// 0 for plain values.
    pub run_count: u32,
    pub run_bits: u32,
    pub rows: u32,
    /// The position of the first value among the page's, which leave out NULLs.
    pub first_value: u32,
    pub dictionary_size: u32,
    pub stored_bits: u32,
    pub to_bits: u32,
    /// What the kernel reports if a position is outside the dictionary.
    pub chunk: u32,

    pub conversion: u32,
    /// For `Conversion::Position`, what is added.
    pub first_entry: u32,
}

/// A page's place on the device. The memory lasts as long as any copy of this.
#[derive(Clone)]
pub(super) struct Placed {
    pub address: u64,
    _memory: Arc<Buffer>,
}

pub(super) struct Parcel<'a> {
    lane: &'a mut Lane,
    /// With it, the tiles are not decoded yet.
    pub deferred: Option<&'a Deferred>,
    /// Receives the least `chunk` with a fault.
    fault: u64,
    /// Where the slot will land, and how much of it is filled.
    landing: Option<Arc<Buffer>>,
    filled: usize,
    notes: Vec<u8>,
    tiles: Vec<Tile>,
    /// Memory from other parcels that the tiles read.
    borrowed: Vec<Placed>,
    /// For a page that the host works on before it is sent.
    pub scratch: Vec<u8>,
}

/// # Safety
/// Every length in a tile must have been checked against its page. The kernel checks dictionary positions.
pub(super) unsafe fn decode_tiles(gpu: &Gpu, tiles: u64, count: usize, notes: u64, fault: u64) -> Result<()> {
    let kernel = gpu.kernel(source!("decode.cu"), "", c"decode")?;
    // SAFETY: the caller vouches for the tiles.
    unsafe { gpu.launch(kernel, Grid::new(count, THREADS), &[tiles, notes, fault]) }
}

impl<'a> Parcel<'a> {
    pub fn new(lane: &'a mut Lane, deferred: Option<&'a Deferred>, fault: u64) -> Self {
        Parcel {
            lane,
            deferred,
            fault,
            landing: None,
            filled: 0,
            notes: Vec::new(),
            tiles: Vec::new(),
            borrowed: Vec::new(),
            scratch: Vec::new(),
        }
    }

    /// Lets `fill` write a page of `bytes`, and look at it, on its way to the device.
    pub fn add_page<T>(&mut self, bytes: usize, fill: impl FnOnce(&mut [u8]) -> Result<T>) -> Result<(Placed, T)> {
        if self.filled + bytes > PAGES_BYTES || self.notes_bytes() > NOTES_BYTES / 2 {
            self.send()?;
        }
        if bytes > PAGES_BYTES {
            let mut page = vec![0; bytes];
            let seen = fill(&mut page)?;
            let placed = self.upload(&page)?;
            self.hold(&placed);
            return Ok((placed, seen));
        }
        let landing = match &self.landing {
            Some(landing) => landing,
            None => self.landing.insert(Arc::new(self.lane.gpu.allocate(SLOT_BYTES)?)),
        };
        let placed = Placed { address: landing.address() + self.filled as u64, _memory: landing.clone() };
        let seen = fill(&mut self.lane.slot()[self.filled..self.filled + bytes])?;
        self.filled += bytes.next_multiple_of(ALIGNMENT);
        Ok((placed, seen))
    }

    /// Has the bytes copied to `to`, where there must be room for them in whole words.
    pub fn add_copy(&mut self, bytes: &[u8], to: u64) -> Result<()> {
        let (from, words) = (self.add_bytes(bytes)?.address, bytes.len().div_ceil(8));
        for first in (0..words).step_by(TILE_ROWS) {
            let (values, to_values, rows) =
                (from + 8 * first as u64, to + 8 * first as u64, TILE_ROWS.min(words - first) as u32);
            self.add_tile(Tile {
                values,
                to_values,
                rows,
                validity: ALL_VALID,
                stored_bits: 64,
                to_bits: 64,
                ..Tile::default()
            });
        }
        Ok(())
    }

    pub fn add_bytes(&mut self, bytes: &[u8]) -> Result<Placed> {
        let copy = |to: &mut [u8]| {
            to.copy_from_slice(bytes);
            Ok(())
        };
        Ok(self.add_page(bytes.len(), copy)?.0)
    }

    /// Keeps a page alive until this parcel's tiles are decoded.
    pub fn hold(&mut self, page: &Placed) {
        self.borrowed.push(page.clone());
    }

    /// Returns the byte where the note starts.
    pub fn add_note(&mut self, note: &[u8]) -> usize {
        let start = self.notes.len();
        self.notes.extend(note);
        self.notes.resize(self.notes.len().next_multiple_of(ALIGNMENT), 0);
        start
    }

    pub fn add_tile(&mut self, tile: Tile) {
        self.tiles.push(tile);
    }

    fn notes_bytes(&self) -> usize {
        self.notes.len() + size_of_val(&self.tiles[..])
    }

    /// The slot must be empty.
    fn upload(&mut self, bytes: &[u8]) -> Result<Placed> {
        let memory = Arc::new(self.lane.gpu.allocate(bytes.len())?);
        self.lane.write(bytes, &memory, 0)?;
        Ok(Placed { address: memory.address(), _memory: memory })
    }

    /// Starts the copy and the decoding of what has been gathered.
    pub fn send(&mut self) -> Result<()> {
        let tiles_start = self.notes.len() as u64;
        let mut notes = std::mem::take(&mut self.notes);
        notes.extend(bytemuck::cast_slice(if self.deferred.is_some() { &[] } else { &self.tiles[..] }));
        let (filled, landing) = (std::mem::take(&mut self.filled), self.landing.take());
        let notes = match &landing {
            Some(landing) if filled + notes.len() <= SLOT_BYTES => {
                self.lane.slot()[filled..filled + notes.len()].copy_from_slice(&notes);
                self.lane.send(filled + notes.len(), landing, 0)?;
                Placed { address: landing.address() + filled as u64, _memory: landing.clone() }
            }
            Some(landing) => {
                self.lane.send(filled, landing, 0)?;
                self.upload(&notes)?
            }
            None if notes.is_empty() && self.tiles.is_empty() && self.borrowed.is_empty() => return Ok(()),
            None => self.upload(&notes)?,
        };
        match self.deferred.map(|deferred| deferred.waiting.lock()) {
            Some(mut waiting) => {
                waiting.tiles.extend(self.tiles.iter().map(|tile| Tile { notes: notes.address, ..*tile }));
                waiting.memory.extend(
                    self.borrowed.drain(..).chain([notes]).chain(landing.map(|_memory| Placed { address: 0, _memory })),
                );
            }
            // SAFETY: the tiles were checked as they were made. The pages are freed on this stream, after the launch.
            None => unsafe {
                decode_tiles(&self.lane.gpu, notes.address + tiles_start, self.tiles.len(), notes.address, self.fault)?
            },
        }
        self.tiles.clear();
        self.borrowed.clear();
        Ok(())
    }
}

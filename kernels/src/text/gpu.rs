//! Runs terms.cu.

use std::sync::LazyLock;

use super::{Coding, TermCount, TermCounts, Terms, Tokenizer, is_word, lower};
use crate::column::{Column, DeviceColumn, Starts};
use crate::gpu::{Buffer, Gpu, Source, source};
use crate::{Result, sparse};

const SOURCE: Source = source!("terms.cu");
const FIRST_SLOTS: usize = 1 << 18;
const GROWTH: usize = 8;
/// Of the `Slot` of terms.cu.
const SLOT_WORDS: usize = 4;

/// Runs of word characters beyond ASCII: the first, the last, and what lower case adds to each.
static LETTERS: LazyLock<Vec<[i32; 3]>> = LazyLock::new(|| {
    let mut runs = Vec::<[i32; 3]>::new();
    // The planes above have no letters.
    for letter in ('\u{80}'..'\u{40000}').filter(|&character| is_word(character)) {
        let (code, step) = (letter as i32, lower(letter) as i32 - letter as i32);
        match runs.last_mut() {
            Some([_, last, usual]) if *last + 1 == code && *usual == step => *last = code,
            _ => runs.push([code, code, step]),
        }
    }
    runs
});

/// A column, the `Reader` of terms.cu for it, and a word of room for each of its terms.
struct Reading {
    reader: Buffer,
    starts: Starts,
    room: Buffer,
    _tables: [Buffer; 2],
}

impl Reading {
    fn new(gpu: &Gpu, tokenizer: &Tokenizer, texts: &DeviceColumn, rows: usize) -> Result<Reading> {
        let ([values, validity], tables) =
            (texts.addresses(), [gpu.put(&LETTERS)?, gpu.put(&tokenizer.stop_hashes())?]);
        let [fewest, most] = tokenizer.words.map(|count| count as u64);
        let reader = gpu.put(&[
            [values, validity, texts.entries_address()],
            [tables[0].address(), LETTERS.len() as u64, tokenizer.lowercase.into()],
            [tables[1].address(), tokenizer.stop_words.len() as u64, fewest | most << 32],
        ])?;
        let counts = gpu.allocate(4 * rows)?;
        // SAFETY: the reader's column has `rows`, and so have the counts.
        unsafe { gpu.for_each(SOURCE, c"count_terms", rows, &[reader.address(), counts.address()])? };
        let starts = Starts::of(gpu, &counts, rows)?;
        Ok(Reading { room: gpu.allocate(8 * starts.total(gpu)?)?, reader, starts, _tables: tables })
    }

    fn arguments(&self, more: &[u64]) -> Vec<u64> {
        [&[self.reader.address(), self.starts.sums.address(), self.room.address()], more].concat()
    }
}

pub(super) fn vocabulary(gpu: &Gpu, tokenizer: &Tokenizer, texts: &DeviceColumn, rows: usize) -> Result<TermCounts> {
    let reading = Reading::new(gpu, tokenizer, texts, rows)?;
    let enough = (reading.room.bytes() / 4).next_power_of_two();
    let mut slots = FIRST_SLOTS.min(enough);
    // SAFETY: each row has room for its terms, and each list below has a place for each slot.
    unsafe {
        let (table, lengths) = loop {
            let (table, lengths) =
                (gpu.allocate_filled(8 * SLOT_WORDS * slots, 0)?, gpu.allocate_filled(4 * slots, 0)?);
            let is_full = gpu.allocate_filled(4, 0)?;
            let arguments = reading.arguments(&[table.address(), slots as u64, lengths.address(), is_full.address()]);
            gpu.for_each(SOURCE, c"gather_terms", rows, &arguments)?;
            if gpu.get::<u32>(&is_full)? == [0] {
                break (table, lengths);
            }
            slots = (slots * GROWTH).min(enough).max(2 * slots);
        };
        let starts = Starts::of(gpu, &lengths, slots)?;
        let spelled = gpu.allocate(starts.total(gpu)?)?;
        let arguments = [reading.reader.address(), table.address(), starts.sums.address(), spelled.address()];
        gpu.for_each(SOURCE, c"spell_terms", slots, &arguments)?;
        let (table, spelled) = (gpu.get::<[u64; SLOT_WORDS]>(&table)?, gpu.get::<u8>(&spelled)?);
        let mut rest = &spelled[..];
        let found = table.into_iter().filter(|slot| slot[2] > 0).map(|[hash, _, times, rows_and_length]| {
            let term = String::from_utf8_lossy(rest.split_off(..(rows_and_length >> 32) as usize).unwrap_or_default());
            (hash, TermCount { term: term.into(), rows: rows_and_length & u64::from(u32::MAX), times, last_row: 0 })
        });
        Ok(TermCounts(found.collect()))
    }
}

impl Terms {
    pub(crate) fn on_gpu(&self, gpu: &Gpu, texts: &DeviceColumn, rows: usize) -> Result<Column> {
        let reading = Reading::new(gpu, &self.tokenizer, texts, rows)?;
        let (table, weights) = (gpu.put(self.table())?, gpu.put(&self.weights)?);
        let coding = match self.coding {
            Coding::Listed(_) => [table.address(), self.table().len() as u64, 0],
            Coding::Hashed { width, is_signed } => [0, width as u64, is_signed.into()],
        };
        let weighing =
            [self.frequency as u64, if self.weights.is_empty() { 0 } else { weights.address() }, self.norm as u64];
        let mut arguments = reading.arguments(&[coding, weighing].concat());
        let column = sparse::column_of(gpu, texts, rows, reading.room)?;
        arguments.push(column.values.address());
        // SAFETY: each row has room for its terms, and a view; each index has a weight, if any has.
        unsafe { gpu.for_each(SOURCE, c"encode_terms", rows, &arguments) }.map(|()| column.into())
    }
}

//! Cuts strings into terms, and counts them: for a vocabulary, and into sparse rows.
//!
//! A word is a run of two or more letters, digits and underscores. A term is some consecutive words,
//! joined by spaces, and is known by a 64-bit hash of that.

mod gpu;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::OnceLock;

use ahash::RandomState;
use arrow::array::{Array, ArrayRef, AsArray};
use serde::{Deserialize, Serialize};

use crate::dataset::Shard;
use crate::gpu::Gpu;
use crate::passes::{Features, Partial, Pass};
use crate::program::{Functions, packed, word_of_text};
use crate::{Result, sparse};

pub const MOST_TERM_WORDS: usize = 16;
/// The CPU counts a vocabulary in runs of this many rows.
const RUN_ROWS: usize = 1 << 15;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tokenizer {
    pub lowercase: bool,
    /// The fewest and the most words of a term.
    pub words: [usize; 2],
    /// They are dropped before terms are made.
    pub stop_words: Vec<String>,
}

fn is_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Without the dot that İ would gain, so that a letter stays one.
fn lower(character: char) -> char {
    character.to_lowercase().next().unwrap_or(character)
}

/// One string's words, each followed by a space.
struct Words<'a> {
    tokenizer: &'a Tokenizer,
    stop_words: Vec<u64>,
    joined: Vec<u8>,
    starts: Vec<usize>,
}

impl Tokenizer {
    fn stop_hashes(&self) -> Vec<u64> {
        let mut hashes = Vec::from_iter(self.stop_words.iter().map(|word| word_of_text(word.as_bytes())));
        hashes.sort_unstable();
        hashes
    }

    fn reader(&self) -> Words<'_> {
        Words { tokenizer: self, stop_words: self.stop_hashes(), joined: Vec::new(), starts: Vec::new() }
    }
}

impl Words<'_> {
    fn each_term(&mut self, text: &str, mut sink: impl FnMut(&[u8])) {
        let Words { tokenizer, stop_words, joined, starts } = self;
        joined.clear();
        starts.clear();
        let (mut start, mut letters, mut last) = (0, 0, ' ');
        for character in text.chars().chain([' ']) {
            if character.is_ascii_alphanumeric() {
                joined.push(if tokenizer.lowercase { character.to_ascii_lowercase() } else { character } as u8);
            } else if character != ' ' && is_word(character) {
                let spelled = if tokenizer.lowercase { lower(character) } else { character };
                joined.extend(spelled.encode_utf8(&mut [0; 4]).bytes());
            } else {
                if last == 'Σ' && tokenizer.lowercase {
                    joined.splice(joined.len() - 'σ'.len_utf8().., "ς".bytes());
                }
                if letters >= 2
                    && (stop_words.is_empty() || stop_words.binary_search(&word_of_text(&joined[start..])).is_err())
                {
                    starts.push(start);
                    joined.push(b' ');
                    start = joined.len();
                }
                joined.truncate(start);
                (letters, last) = (0, ' ');
                continue;
            }
            (letters, last) = (letters + 1, character);
        }
        starts.push(start);
        for count in tokenizer.words[0]..=tokenizer.words[1] {
            starts.windows(count + 1).for_each(|run| sink(&joined[run[0]..run[count] - 1]));
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TermCount {
    pub term: Box<str>,
    pub rows: u64,
    pub times: u64,
    /// The last row that had it, while a run is counted.
    #[serde(skip)]
    last_row: usize,
}

/// By the terms' hashes.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TermCounts(pub HashMap<u64, TermCount, RandomState>);

impl Partial for TermCounts {
    fn merge(mut self, later: Self) -> Self {
        for (hash, found) in later.0 {
            match self.0.entry(hash) {
                Entry::Vacant(new) => drop(new.insert(found)),
                Entry::Occupied(mut known) => {
                    let known = known.get_mut();
                    (known.rows, known.times) = (known.rows + found.rows, known.times + found.times);
                }
            }
        }
        self
    }
}

/// The one feature is Utf8View.
#[derive(Serialize, Deserialize)]
pub struct Vocabulary(pub Features, pub Tokenizer);

impl Pass for Vocabulary {
    type Partial = TermCounts;

    fn columns_read(&self) -> Vec<usize> {
        self.0.columns_read([])
    }

    fn on_cpu(&self, functions: &dyn Functions, shard: &mut Shard) -> Result<TermCounts> {
        self.0.fold_blocks(functions, &shard.batch, RUN_ROWS, TermCounts::default, |TermCounts(counts), block| {
            let mut words = self.1.reader();
            for (row, text) in block.rows.zip(block.columns[0].as_string_view()) {
                words.each_term(text.unwrap_or_default(), |term| {
                    let new =
                        || TermCount { term: String::from_utf8_lossy(term).into(), rows: 1, times: 0, last_row: row };
                    let count = counts.entry(word_of_text(term)).or_insert_with(new);
                    count.rows += u64::from(std::mem::replace(&mut count.last_row, row) != row);
                    count.times += 1;
                });
            }
        })
    }

    fn on_gpu(&self, gpu: &Gpu, functions: &dyn Functions, shard: &mut Shard) -> Result<TermCounts> {
        let texts = self.0.program.on_gpu(gpu, functions, &shard.batch)?;
        gpu::vocabulary(gpu, &self.1, texts.columns[0].device()?, texts.rows)
    }
}

/// Which index a term has.
#[derive(Debug, Serialize, Deserialize)]
pub enum Coding {
    /// Its position here. Other terms are left out.
    Listed(Vec<String>),
    /// The size of its signed MurmurHash3, modulo the width. It may count with that sign.
    Hashed { width: usize, is_signed: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Frequency {
    Count,
    Presence,
    /// One more than the count's logarithm.
    Logarithm,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Norm {
    None,
    L1,
    L2,
}

/// From a Utf8View column to a sparse one, whose indices ascend.
#[derive(Serialize, Deserialize)]
pub struct Terms {
    pub tokenizer: Tokenizer,
    pub coding: Coding,
    pub frequency: Frequency,
    /// A factor for each index, or none at all.
    #[serde(with = "packed")]
    pub weights: Vec<f64>,
    pub norm: Norm,
    #[serde(skip)]
    pub table: TermTable,
}

/// Hashes and indices, by linear probing. It is made when it is first needed, and both devices read it.
#[derive(Default)]
pub struct TermTable(OnceLock<Vec<[u64; 2]>>);

const NO_INDEX: u64 = u64::MAX;

impl std::fmt::Debug for Terms {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} terms", self.width())
    }
}

/// Where the hash is, or would be.
#[inline(always)]
fn slot_of(table: &[[u64; 2]], hash: u64) -> usize {
    let mut slot = (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize & (table.len() - 1);
    while table[slot][1] != NO_INDEX && table[slot][0] != hash {
        slot = (slot + 1) & (table.len() - 1);
    }
    slot
}

fn murmur(bytes: &[u8]) -> i32 {
    let scrambled = |word: u32| word.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
    let (words, rest) = bytes.as_chunks();
    let step = |hash: u32, word: &[u8; 4]| {
        (hash ^ scrambled(u32::from_le_bytes(*word))).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64)
    };
    let tail = rest.iter().rev().fold(0, |tail, &byte| tail << 8 | u32::from(byte));
    let mut hash = words.iter().fold(0, step) ^ scrambled(tail) ^ bytes.len() as u32;
    hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
    hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
    (hash ^ hash >> 16) as i32
}

impl Terms {
    pub fn width(&self) -> usize {
        match &self.coding {
            Coding::Listed(terms) => terms.len(),
            Coding::Hashed { width, .. } => *width,
        }
    }

    pub(crate) fn is_sound(&self) -> bool {
        let [fewest, most] = self.tokenizer.words;
        (1..=i32::MAX as usize).contains(&self.width())
            && [0, self.width()].contains(&self.weights.len())
            && (1..=most).contains(&fewest)
            && most <= MOST_TERM_WORDS
    }

    fn table(&self) -> &[[u64; 2]] {
        self.table.0.get_or_init(|| {
            let terms = if let Coding::Listed(terms) = &self.coding { &terms[..] } else { &[] };
            let mut table = vec![[0, NO_INDEX]; (2 * terms.len() + 1).next_power_of_two()];
            for (index, hash) in (0..).zip(terms.iter().map(|term| word_of_text(term.as_bytes()))) {
                let slot = slot_of(&table, hash);
                table[slot] = [hash, index];
            }
            table
        })
    }

    pub(crate) fn on_cpu(&self, texts: &ArrayRef) -> Result<ArrayRef> {
        let (mut words, table) = (self.tokenizer.reader(), self.table());
        let (mut ends, mut indices, mut values) = (vec![0], Vec::new(), Vec::new());
        // A code is twice the index, plus 1 for a term that counts down.
        let (mut codes, mut row) = (Vec::<u32>::new(), Vec::new());
        for text in texts.as_string_view() {
            codes.clear();
            words.each_term(text.unwrap_or_default(), |term| match self.coding {
                Coding::Listed(_) => {
                    let [_, index] = table[slot_of(table, word_of_text(term))];
                    codes.extend((index != NO_INDEX).then(|| 2 * index as u32));
                }
                Coding::Hashed { width, is_signed } => {
                    let hash = murmur(term);
                    codes.push(hash.unsigned_abs() % width as u32 * 2 + u32::from(is_signed && hash < 0));
                }
            });
            codes.sort_unstable();
            for same in codes.chunk_by(|a, b| a / 2 == b / 2) {
                let (index, count) =
                    (same[0] as usize / 2, same.iter().map(|code| 1.0 - 2.0 * f64::from(code % 2)).sum::<f64>());
                let frequency = match self.frequency {
                    Frequency::Count => count,
                    Frequency::Presence => 1.0,
                    Frequency::Logarithm => 1.0 + count.ln(),
                };
                indices.push(index as i32);
                row.push(frequency * self.weights.get(index).unwrap_or(&1.0));
            }
            let size = match self.norm {
                Norm::None => 1.0,
                Norm::L1 => row.iter().map(|value| value.abs()).sum(),
                Norm::L2 => row.iter().map(|value| value * value).sum::<f64>().sqrt(),
            };
            values.extend(row.drain(..).map(|value| if size > 0.0 { value / size } else { value } as f32));
            ends.push(indices.len());
        }
        sparse::array(ends, indices, values, texts.nulls().cloned())
    }
}

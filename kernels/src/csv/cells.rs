//! Splits text into rows and cells.

use std::ops::Range;

use memchr::{memchr, memchr2, memrchr2};
use wide::u8x16;

use super::Fault;

#[derive(Clone, Copy, Debug)]
pub(super) struct Dialect {
    pub delimiter: u8,
    pub quote: Option<u8>,
    pub escape: Option<u8>,
    pub trim: bool,
}

/// Where a cell's value is in the text.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cell {
    pub start: u32,
    pub end: u32,
}

impl Cell {
    fn new(range: Range<usize>) -> Cell {
        Cell { start: range.start as u32, end: range.end as u32 }
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    #[inline(always)]
    pub fn of(self, text: &[u8]) -> &[u8] {
        &text[self.start as usize..self.end as usize]
    }
}

/// Finds the bytes that can end a cell or open a quote, 64 at a time.
struct Marks {
    wanted: [u8x16; 4],
    block: usize,
    found: u64,
}

impl Marks {
    #[inline(always)]
    fn seek(&mut self, text: &[u8], block: usize) {
        let mut padded = [b'a'; 64];
        let bytes = text[block..].first_chunk::<64>().unwrap_or_else(|| {
            padded[..text.len() - block].copy_from_slice(&text[block..]);
            &padded
        });
        (self.block, self.found) = (block, 0);
        for (number, lane) in bytes.as_chunks::<16>().0.iter().enumerate() {
            let [a, b, c, d] = self.wanted.map(|wanted| u8x16::from_array(*lane).simd_eq(wanted));
            self.found |= u64::from((a | b | c | d).to_bitmask()) << (16 * number);
        }
    }

    /// The next mark, or the text's length once there is none.
    #[inline(always)]
    fn next(&mut self, text: &[u8]) -> usize {
        while self.found == 0 {
            if self.block + 64 >= text.len() {
                return text.len();
            }
            self.seek(text, self.block + 64);
        }
        let at = self.block + self.found.trailing_zeros() as usize;
        self.found &= self.found - 1;
        at.min(text.len())
    }

    /// Passes over the marks up to and including `at`.
    fn skip(&mut self, text: &[u8], at: usize) {
        if at >= self.block + 64 {
            self.seek(text, at);
        }
        self.found &= !1 << (at - self.block);
    }
}

impl Dialect {
    fn is_padding(self, byte: u8) -> bool {
        matches!(byte, b' ' | b'\t') && byte != self.delimiter
    }

    /// Whether the quote at `at` is the first thing in its cell. Elsewhere it is just a character.
    fn opens(self, text: &[u8], at: usize) -> bool {
        let before = text[..at].iter().rfind(|&&byte| !self.is_padding(byte));
        before.is_none_or(|&byte| byte == self.delimiter || matches!(byte, b'\n' | b'\r'))
    }

    /// The quote that closes the one at `open`, and whether anything between them is escaped.
    fn closing(self, text: &[u8], open: usize) -> Option<(usize, bool)> {
        let (quote, mut from) = (text[open], open + 1);
        loop {
            let at = from + memchr2(quote, self.escape.unwrap_or(quote), text.get(from..)?)?;
            if text[at] == quote && text.get(at + 1) != Some(&quote) {
                return Some((at, from > open + 1));
            }
            from = at + 2;
        }
    }

    /// Moves the value to the front of `inside`, and returns its length.
    fn unescape(self, inside: &mut [u8]) -> usize {
        let (mut from, mut to) = (0, 0);
        let is_special = |byte: u8| Some(byte) == self.quote || Some(byte) == self.escape;
        while from < inside.len() {
            from += usize::from(is_special(inside[from]) && inside.get(from + 1).copied().is_some_and(is_special));
            inside[to] = inside[from];
            (from, to) = (from + 1, to + 1);
        }
        // Lines are counted later, so no line break may be left behind twice.
        inside[to..].fill(b' ');
        to
    }

    /// The length of the whole rows that `text` starts with, if there are any.
    pub fn whole_rows(self, text: &[u8]) -> Option<usize> {
        let (mut quoted, mut from) = (Vec::new(), 0);
        while let Some(at) = self.quote.and_then(|quote| Some(from + memchr(quote, text.get(from..)?)?)) {
            from = at + 1;
            if self.opens(text, at) {
                from = self.closing(text, at).map_or(text.len(), |(close, _)| close + 1);
                quoted.push(at..from);
            }
        }
        let mut end = text.len();
        for inside in quoted.into_iter().rev().chain([Range::default()]) {
            if let Some(at) = memrchr2(b'\n', b'\r', &text[inside.end..end]) {
                return Some(inside.end + at + 1);
            }
            end = inside.start;
        }
        None
    }

    #[inline(always)]
    fn unquoted(self, text: &[u8], range: Range<usize>) -> Cell {
        const NO_BREAK_SPACE: &[u8] = "\u{a0}".as_bytes();
        let mut value = &text[range.clone()];
        let is_plain = |byte: &u8| *byte as i8 > b' ' as i8;
        if !self.trim || (value.first().is_none_or(is_plain) && value.last().is_none_or(is_plain)) {
            return Cell::new(range);
        }
        while let Some(rest) = value.trim_ascii_start().strip_prefix(NO_BREAK_SPACE) {
            value = rest;
        }
        value = value.trim_ascii_start();
        let start = range.end - value.len();
        while let Some(rest) = value.trim_ascii_end().strip_suffix(NO_BREAK_SPACE) {
            value = rest;
        }
        Cell::new(start..start + value.trim_ascii_end().len())
    }

    /// Appends each row's cells to `cells` and then calls `row`, with the row's place in the text
    /// and the position of its first cell. Blank lines are no rows. Quoted values are unescaped
    /// where they stand. It stops early when `row` returns false.
    #[inline(always)]
    pub fn split(
        self,
        text: &mut [u8],
        cells: &mut Vec<Cell>,
        mut row: impl FnMut(&[u8], Range<usize>, &mut Vec<Cell>, usize) -> Result<bool, Fault>,
    ) -> Result<(), Fault> {
        let wanted = [self.delimiter, b'\n', b'\r', self.quote.unwrap_or(b'\n')].map(u8x16::splat);
        let mut marks = Marks { wanted, block: 0, found: 0 };
        marks.seek(text, 0);
        let (mut row_start, mut cell_start, mut first) = (0, 0, cells.len());
        while row_start < text.len() {
            let mut at = marks.next(text);
            if at < text.len() && Some(text[at]) == self.quote {
                if !self.opens(text, at) {
                    continue;
                }
                let cell;
                (cell, at) = self.quoted(text, at)?;
                marks.skip(text, at);
                cells.push(cell);
            } else {
                cells.push(self.unquoted(text, cell_start..at));
            }
            cell_start = at + 1;
            if text.get(at) != Some(&self.delimiter) {
                if cells.len() == first + 1 && text[row_start..at].trim_ascii().is_empty() {
                    cells.pop();
                } else if !row(text, row_start..at, cells, first)? {
                    break;
                }
                (row_start, first) = (cell_start, cells.len());
            }
        }
        Ok(())
    }

    /// The cell that opens at `open`, and the place of what ends it.
    fn quoted(self, text: &mut [u8], open: usize) -> Result<(Cell, usize), Fault> {
        let fault = |what: &str| Fault {
            at: open,
            problem: format!(
                "{what}; if quotes are plain text in this file, give READ_CSV quote => '', and if a backslash escapes \
                 them, escape => '\\'"
            ),
        };
        let (close, escaped) = self.closing(text, open).ok_or_else(|| fault("a quote is never closed"))?;
        let end = (close + 1..text.len()).find(|&at| !self.is_padding(text[at])).unwrap_or(text.len());
        if text.get(end).is_some_and(|&byte| byte != self.delimiter && !matches!(byte, b'\n' | b'\r')) {
            return Err(fault("a quoted value goes on after its closing quote"));
        }
        let length = if escaped { self.unescape(&mut text[open + 1..close]) } else { close - open - 1 };
        Ok((Cell::new(open + 1..open + 1 + length), end))
    }
}

//! Cuts a file into pieces of whole rows, which threads then split and read apart.

use std::io::Read;

use memchr::{memchr_iter, memrchr2};
use rayon::prelude::*;

use super::cells::Cell;
use super::layout::Layout;
use super::readings::{Look, Values};
use super::{Fault, Options, Source, shown};
use crate::{Error, Result};

/// A piece and its cells stay in cache while one column after another is read.
const PIECE_BYTES: usize = 1 << 20;
/// A wide file has larger pieces, so that each array is worth its overhead.
const PIECE_BYTES_PER_COLUMN: usize = 4 << 10;
const MOST_ROW_BYTES: usize = 256 << 20;
/// The last piece has at least this much, so that a footer is never cut.
const FOOTER_BYTES: usize = 64 << 10;
const PIECES_PER_THREAD: usize = 4;
const TOTALS: [&str; 8] = ["total", "totals", "grand total", "sum", "summe", "gesamt", "totale", "合计"];

pub(super) struct Piece {
    pub file: usize,
    first_line: usize,
    line_end: u8,
    is_last: bool,
}

impl Piece {
    pub fn line_at(&self, text: &[u8], at: usize) -> usize {
        self.first_line + memchr_iter(self.line_end, &text[..at]).count()
    }
}

/// A piece's rows, each with one cell for each column.
pub(super) struct Rows<'a> {
    text: &'a [u8],
    cells: Vec<Cell>,
    width: usize,
    options: &'a Options,
    pub empty_rows: usize,
}

impl Rows<'_> {
    pub fn count(&self) -> usize {
        self.cells.len() / self.width
    }

    pub fn column(&self, column: usize) -> Values<'_> {
        let cells = self.cells.get(column..).unwrap_or_default();
        Values { text: self.text, cells, width: self.width, null_values: &self.options.null_values }
    }

    /// Refuses a last row of numbers whose label is "Total", unless other rows have that label too.
    fn check_last(&self) -> Result<(), Fault> {
        let last = self.cells.rchunks(self.width).next().unwrap_or_default();
        let Some(column) = last.iter().position(|cell| !cell.is_empty()) else { return Ok(()) };
        let label = last[column].of(self.text);
        let word = label.strip_suffix(b":").unwrap_or(label);
        if TOTALS.iter().any(|total| total.as_bytes().eq_ignore_ascii_case(word))
            && last.iter().any(|cell| Look::of(cell.of(self.text)) == Look::Number)
            && self.column(column).cells().filter(|cell| cell.of(self.text) == label).count() == 1
        {
            let problem = format!(
                "the last row, {}, may sum up the others; give READ_CSV skip_footer => 1 to leave it out, or \
                 skip_footer => 0 to keep it",
                shown(label)
            );
            return Err(Fault { at: last[column].start as usize, problem });
        }
        Ok(())
    }
}

fn check_encoding(text: &[u8]) -> Result<(), Fault> {
    let Err(error) = str::from_utf8(text) else { return Ok(()) };
    let problem = "the text is not UTF-8; give READ_CSV its encoding, such as encoding => 'windows-1252'".into();
    Err(Fault { at: error.valid_up_to(), problem })
}

fn split<'a>(text: &'a mut [u8], layout: &Layout, options: &'a Options, is_last: bool) -> Result<Rows<'a>, Fault> {
    check_encoding(text)?;
    let (width, mut cells, mut empty_rows) = (layout.names.len(), Vec::with_capacity(text.len() / 6), 0);
    layout.dialect.split(text, &mut cells, |text, place, cells, first| {
        let row = &cells[first..];
        let is_empty = width > 1 && !options.keep_empty_rows && row.iter().all(Cell::is_empty);
        if is_empty || text[place.clone()] == layout.header {
            empty_rows += usize::from(is_empty);
            cells.truncate(first);
        } else if row.len() != width {
            let advice = match row.get(width..) {
                Some(more) if !more.iter().all(Cell::is_empty) => {
                    "quote the values that hold the delimiter, or give READ_CSV the right delimiter or skip"
                }
                None if row.len() < layout.least_width && !options.pad_short_rows => {
                    "give READ_CSV pad_short_rows => true if the rest are NULL, or skip_footer if this is a note at the end"
                }
                _ => {
                    cells.resize(first + width, Cell::default());
                    return Ok(true);
                }
            };
            let problem = format!("{} has {} values for {width} columns; {advice}", shown(&text[place.clone()]), row.len());
            return Err(Fault { at: place.start, problem });
        }
        Ok(true)
    })?;
    let rows = Rows { text, cells, width, options, empty_rows };
    if is_last && options.skip_footer.is_none() {
        rows.check_last()?;
    }
    Ok(rows)
}

/// The text that is not yet in a piece.
struct Unread {
    reader: Box<dyn Read + Send>,
    text: Vec<u8>,
    ended: bool,
    next: Piece,
}

impl Unread {
    fn fill(&mut self, bytes: usize) -> Result<(), Fault> {
        let missing = bytes.saturating_sub(self.text.len());
        if !self.ended && missing > 0 {
            self.text.reserve_exact(missing);
            let read = (&mut self.reader).take(missing as u64).read_to_end(&mut self.text);
            self.ended = read.map_err(|error| Fault { at: self.text.len(), problem: error.to_string() })? < missing;
        }
        Ok(())
    }

    /// How much of the text is about `bytes` of whole rows, by `whole_rows`.
    fn measure(&mut self, mut bytes: usize, whole_rows: impl Fn(&[u8]) -> Option<usize>) -> Result<usize, Fault> {
        loop {
            self.fill(bytes + FOOTER_BYTES)?;
            if self.ended {
                return Ok(self.text.len());
            } else if let Some(length) = whole_rows(&self.text[..bytes]) {
                return Ok(length);
            } else if bytes >= MOST_ROW_BYTES {
                let problem = format!("a row is longer than {} MiB, or a quote is never closed", MOST_ROW_BYTES >> 20);
                return Err(Fault { at: 0, problem });
            }
            bytes *= 2;
        }
    }

    fn take(&mut self, length: usize) -> (Piece, Vec<u8>) {
        let rest = self.text.split_off(length);
        let text = std::mem::replace(&mut self.text, rest);
        let piece = Piece { is_last: self.ended && self.text.is_empty(), ..self.next };
        self.next.first_line = piece.line_at(&text, text.len());
        (piece, text)
    }

    /// Drops the last lines that have anything but delimiters on them.
    fn drop_footer(&mut self, lines: usize, delimiter: u8) {
        for _ in 0..lines.min(self.text.len()) {
            let last = self.text.iter().rposition(|&byte| !byte.is_ascii_whitespace() && byte != delimiter);
            self.text.truncate(memrchr2(b'\n', b'\r', &self.text[..last.unwrap_or(0)]).unwrap_or(0));
        }
    }
}

pub(super) struct Reader {
    name: String,
    pub layout: Layout,
    options: Options,
    unread: Unread,
    ahead: Vec<(Piece, Vec<u8>)>,
}

fn located(name: &str, piece: &Piece, text: &[u8], fault: Fault) -> Error {
    Error::file(name.as_ref(), format!("line {}: {}", piece.line_at(text, fault.at), fault.problem))
}

impl Reader {
    pub fn open(file: usize, source: &dyn Source, options: &Options) -> Result<Reader> {
        let name = source.name().to_owned();
        let reader = source.open().map_err(|cause| Error::file(name.as_ref(), cause))?;
        let next = Piece { file, first_line: 1, line_end: b'\n', is_last: false };
        let mut unread = Unread { reader, text: Vec::new(), ended: false, next };
        let mut find = || {
            let two_lines = |text: &[u8]| {
                let end = memrchr2(b'\n', b'\r', text)?;
                memrchr2(b'\n', b'\r', text[..end].trim_ascii_end()).map(|_| end)
            };
            let length = unread.measure(PIECE_BYTES, two_lines)?;
            let start = &unread.text[..length];
            unread.next.line_end = if start.contains(&b'\n') { b'\n' } else { b'\r' };
            check_encoding(start)?;
            if start.iter().take(2).any(|&byte| byte == 0) {
                let problem =
                    "the text is not UTF-8; give READ_CSV its encoding, such as encoding => 'utf-16le'".into();
                return Err(Fault { at: 0, problem });
            }
            Layout::find(start, options)
        };
        let layout = find().map_err(|fault| located(&name, &unread.next, &unread.text, fault))?;
        unread.take(layout.body_start);
        let mut reader = Reader { name, layout, options: options.clone(), unread, ahead: Vec::new() };
        // The first piece goes alone, since it rules out most readings for all the others.
        reader.ahead = cut(&reader.name, &mut reader.unread, &reader.layout, options, 1)?;
        Ok(reader)
    }

    /// What `work` makes of each of the next few pieces, or `None` at the end. The pieces after
    /// those are read meanwhile.
    pub fn step<T: Send>(&mut self, work: impl Fn(&Piece, Rows) -> Result<T> + Sync) -> Result<Option<Vec<T>>> {
        let Reader { name, layout, options, unread, ahead } = self;
        if ahead.is_empty() {
            return Ok(None);
        }
        let one = |(piece, mut text): (Piece, Vec<u8>)| match split(&mut text, layout, options, piece.is_last) {
            Ok(rows) => work(&piece, rows),
            Err(fault) => Err(located(name, &piece, &text, fault)),
        };
        let pieces = std::mem::take(ahead).into_par_iter().with_max_len(1);
        let count = PIECES_PER_THREAD * rayon::current_num_threads();
        let (next, made) =
            rayon::join(|| cut(name, unread, layout, options, count), || pieces.map(one).collect::<Vec<_>>());
        // The first fault in the file is the one to report, whichever thread met it first.
        let made = made.into_iter().collect::<Result<_>>()?;
        *ahead = next?;
        Ok(Some(made))
    }
}

fn cut(
    name: &str,
    unread: &mut Unread,
    layout: &Layout,
    options: &Options,
    count: usize,
) -> Result<Vec<(Piece, Vec<u8>)>> {
    let bytes = (PIECE_BYTES_PER_COLUMN * layout.names.len()).clamp(PIECE_BYTES, 16 * PIECE_BYTES);
    let mut pieces = Vec::new();
    while pieces.len() < count && !(unread.ended && unread.text.is_empty()) {
        let measured = unread.measure(bytes, |text| layout.dialect.whole_rows(text));
        let length = measured.map_err(|fault| located(name, &unread.next, &unread.text, fault))?;
        if unread.ended {
            unread.drop_footer(options.skip_footer.unwrap_or(0), layout.dialect.delimiter);
        }
        pieces.push(unread.take(length.min(unread.text.len())));
    }
    Ok(pieces)
}

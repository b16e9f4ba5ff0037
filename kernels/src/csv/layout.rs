//! Finds the table in the start of a file: its delimiter, its header, and where its rows begin.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use memchr::memchr2;

use super::cells::Dialect;
use super::readings::Look;
use super::{Fault, Options, numbers, shown};

const SAMPLE_ROWS: usize = 200;
/// The rows whose values say what each column holds.
const BODY_ROWS: usize = 24;
const MOST_COLUMNS: usize = 100_000;
/// A table this narrow is no wider than the `name, value` lines that may stand above it.
const NARROW: usize = 3;
const MOST_PREAMBLE_ROWS: usize = 30;

#[derive(Debug)]
pub(super) struct Layout {
    pub dialect: Dialect,
    pub names: Vec<String>,
    /// Columns from here on have no name and were empty so far. A row need not have them.
    pub least_width: usize,
    /// The header's line, which comes again where files were joined.
    pub header: Vec<u8>,
    pub body_start: usize,
    pub warning: Option<String>,
}

struct Row {
    place: Range<usize>,
    cells: Vec<Vec<u8>>,
    follows_gap: bool,
}

impl Row {
    /// Up to the last cell with a value.
    fn filled_width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    fn values(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    fn cell(&self, column: usize) -> &[u8] {
        self.cells.get(column).map_or(&[], Vec::as_slice)
    }
}

/// The place after `count` more lines.
fn after_lines(text: &[u8], mut at: usize, count: usize) -> usize {
    for _ in 0..count {
        let Some(end) = memchr2(b'\n', b'\r', &text[at..]) else { return text.len() };
        at += end + if text[at + end..].starts_with(b"\r\n") { 2 } else { 1 };
    }
    at
}

/// The first rows with any value, up to a fault in the quoting.
fn sample(text: &[u8], start: usize, dialect: Dialect) -> (Vec<Row>, Option<Fault>) {
    let mut rows: Vec<Row> = Vec::new();
    let fault = Dialect { trim: true, ..dialect }.split(
        &mut text[start..].to_vec(),
        &mut Vec::new(),
        |copy, place, cells, _| {
            let place = start + place.start..start + place.end;
            if cells.len() > MOST_COLUMNS {
                let problem = format!("it has {} columns, and a file may have {MOST_COLUMNS}", cells.len());
                return Err(Fault { at: place.start - start, problem });
            }
            let follows_gap = rows.last().is_some_and(|last| after_lines(text, last.place.end, 1) < place.start);
            let row = Row { place, cells: cells.drain(..).map(|cell| cell.of(copy).to_vec()).collect(), follows_gap };
            rows.extend((row.values() > 0).then_some(row));
            Ok(rows.len() < SAMPLE_ROWS)
        },
    );
    (rows, fault.err().map(|fault| Fault { at: start + fault.at, ..fault }))
}

/// How many rows have the commonest width, and that width.
fn usual_width(rows: &[Row]) -> (usize, usize) {
    let mut counts = HashMap::new();
    rows.iter().for_each(|row| *counts.entry(row.cells.len()).or_insert(0) += 1);
    counts.into_iter().map(|(width, count)| (count, width)).max().unwrap_or_default()
}

/// The delimiter that splits the most rows into one width. A comma loses a tie, as the likeliest to
/// be part of the values.
fn likeliest(text: &[u8], start: usize, dialect: Dialect) -> u8 {
    let fit = |&delimiter: &u8| {
        let mut rows = sample(text, start, Dialect { delimiter, ..dialect }).0;
        // A few values of a single column may hold any character, but not most of the last ones.
        let splits = usual_width(&rows[rows.len() / 2..]).1 > 1;
        rows.retain(|row| row.cells.len() > 1);
        splits.then(|| (usual_width(&rows).0, delimiter))
    };
    let present = b",|;\t".iter().filter(|delimiter| text[start..].contains(delimiter));
    present.filter_map(fit).max_by_key(|(rows, _)| *rows).map_or(b',', |(_, delimiter)| delimiter)
}

/// What the later rows of the sample say of the table.
struct Body {
    width: usize,
    /// The columns that have values.
    used: usize,
    /// The columns that hold something other than text.
    typed: Vec<(usize, Look)>,
}

impl Body {
    fn of(rows: &[Row]) -> Body {
        let usual = usual_width(&rows[rows.len() / 2..]).1;
        let whole: Vec<&Row> = rows.iter().filter(|row| row.cells.len() == usual).collect();
        let body = &whole[(whole.len() / 2).max(whole.len().saturating_sub(BODY_ROWS))..];
        let width = body.iter().map(|row| row.filled_width()).max().unwrap_or(0);
        let looks = (0..width).map(|column| (column, Look::of_most(body.iter().map(|row| row.cell(column)))));
        Body {
            width,
            used: (0..width).filter(|&column| body.iter().any(|row| !row.cell(column).is_empty())).count(),
            typed: looks.filter(|(_, look)| *look != Look::Text).collect(),
        }
    }

    /// How many of the row's typed cells are like their columns, and how many are unlike them.
    fn compare(&self, row: &Row) -> (usize, usize) {
        let looks = self.typed.iter().map(|&(column, look)| (Look::of(row.cell(column)), look));
        let present = looks.filter(|(found, _)| *found != Look::Missing);
        present.fold((0, 0), |(like, unlike), (a, b)| (like + usize::from(a == b), unlike + usize::from(a != b)))
    }

    fn is_data(&self, row: &Row) -> bool {
        row.cells.len() >= self.width && matches!(self.compare(row), (1.., 0))
    }

    fn is_words(&self, row: &Row) -> bool {
        row.cells.len() >= self.width && matches!(self.compare(row), (0, 1..))
    }

    /// A title fills a cell or two of its row. A header fills nearly all, but perhaps not the first.
    fn is_full(&self, row: &Row) -> bool {
        row.cells.len() >= self.width && 4 * (row.values() + usize::from(row.cell(0).is_empty())) >= 3 * self.used
    }

    /// Whether the row's numbers are years, or pandas' 0, 1, 2.
    fn counts_columns(&self, row: &Row) -> bool {
        let named: Option<Vec<i64>> =
            self.typed.iter().map(|&(column, _)| numbers::integer(row.cell(column))).collect();
        named.is_some_and(|named| {
            let years = named.iter().all(|year| (1900..2100).contains(year)) && named.is_sorted_by(|a, b| a < b);
            named.len() > 1 && (years || named.iter().copied().eq(0..named.len() as i64))
        })
    }

    /// The table's first row.
    fn first_row(&self, rows: &[Row]) -> usize {
        let restarts = |row: &Row| self.width <= NARROW && row.follows_gap && self.is_full(row) && self.is_words(row);
        if let Some(restart) = rows.iter().take(MOST_PREAMBLE_ROWS).position(restarts) {
            return restart;
        }
        let first = rows.iter().position(|row| self.is_full(row) || self.is_data(row)).unwrap_or(0);
        let names_some = |row: &Row| row.cells.len() >= self.width && row.values() > 1;
        first - usize::from(first > 0 && self.is_data(&rows[first]) && names_some(&rows[first - 1]))
    }
}

/// Each name once, and none empty.
fn distinct_names(header: Option<&Row>, width: usize) -> Vec<String> {
    let written = |column| header.map_or("".into(), |row| String::from_utf8_lossy(row.cell(column))).trim().to_owned();
    let mut taken: HashSet<String> = (0..width).map(written).collect();
    let mut uses = HashMap::new();
    let name = |column: usize| {
        let (mut base, count) = (written(column), uses.entry(written(column)).or_insert(0));
        *count += 1;
        match (base.is_empty(), *count) {
            (false, 1) => return base,
            (false, _) => base = format!("{base}_{count}"),
            (true, _) => base = format!("column_{}", column + 1),
        }
        while !taken.insert(base.clone()) {
            base.push('_');
        }
        base
    };
    (0..width).map(name).collect()
}

impl Layout {
    /// `text` is some whole lines from the start of a file.
    pub fn find(text: &[u8], options: &Options) -> Result<Layout, Fault> {
        let Options { quote, escape, trim, .. } = *options;
        let (mut start, mut delimiter) = (after_lines(text, 0, options.skip.unwrap_or(0)), options.delimiter);
        // Excel's way of naming the delimiter.
        if let [b's', b'e', b'p', b'=', named, b'\n' | b'\r', ..] = text[start..]
            && named.is_ascii()
            && !matches!(named, b'\n' | b'\r' | b'"')
        {
            (start, delimiter) = (after_lines(text, start, 1), delimiter.or(Some(named)));
        }
        let mut dialect = Dialect { delimiter: b',', quote, escape, trim };
        dialect.delimiter = delimiter.unwrap_or_else(|| likeliest(text, start, dialect));
        let (rows, fault) = sample(text, start, dialect);
        if rows.is_empty() {
            let problem = "the file has no header and no rows".into();
            return Err(fault.unwrap_or(Fault { at: start, problem }));
        }

        let body = Body::of(&rows);
        let first = if options.skip.is_some() { 0 } else { body.first_row(&rows) };
        let (top, next) = (&rows[first], rows.get(first + 1));
        let line = |row: &Row| shown(&text[row.place.clone()]);
        let is_like_data = next.is_some() && body.is_data(top);
        let has_header = options.header.unwrap_or(!is_like_data || body.counts_columns(top));
        let warning = match (options.header, has_header) {
            (None, false) if first > 0 => {
                let problem = format!(
                    "{} has fewer columns than the rows below it; if it is no header, give READ_CSV skip and \
                     header => false, and otherwise the right delimiter",
                    line(&rows[first - 1])
                );
                return Err(Fault { at: rows[first - 1].place.start, problem });
            }
            (None, false) => Some(format!(
                "its first line, {}, is read as data; READ_CSV's header => true makes it names",
                line(top)
            )),
            _ if first > 0 => Some(format!(
                "the table is read from {} on, without the lines above; READ_CSV's skip says how many to leave out",
                line(top)
            )),
            (None, true) if is_like_data => Some(format!(
                "its first line, {}, is read as names; READ_CSV's header => false makes it data",
                line(top)
            )),
            _ => None,
        };
        if let Some(next) = next.filter(|next| has_header && body.typed.len() > 1 && body.is_words(next))
            && options.skip_after_header.is_none()
        {
            let problem = format!(
                "{} has words where the rows below it have values; give READ_CSV skip_after_header => 1 if these are \
                 units, skip to leave out the lines above if this is the header, or skip_after_header => 0 if it is data",
                line(next)
            );
            return Err(Fault { at: next.place.start, problem });
        }

        let width = if has_header { top.cells.len() } else { top.cells.len().max(body.width) };
        Ok(Layout {
            dialect,
            names: distinct_names(has_header.then_some(top), width),
            least_width: if has_header { top.filled_width() } else { body.width.max(top.filled_width()) },
            header: if has_header && width > 1 && !is_like_data && !body.typed.is_empty() {
                text[top.place.clone()].to_vec()
            } else {
                Vec::new()
            },
            body_start: match has_header {
                true => after_lines(text, top.place.end, 1 + options.skip_after_header.unwrap_or(0)),
                false => top.place.start,
            },
            warning,
        })
    }
}

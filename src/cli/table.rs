//! A result as a table that fits the terminal.

use console::{Alignment, measure_text_width, pad_str, style, truncate_str};
use indicatif::HumanCount;
use warpframe::arrow::array::{Array, RecordBatch};
use warpframe::arrow::compute::concat_batches;
use warpframe::arrow::datatypes::{DataType, SchemaRef};
use warpframe::arrow::error::ArrowError;
use warpframe::arrow::util::display::{ArrayFormatter, FormatOptions};

use super::messages::printable;

const GAP: &str = "…";
/// Columns are left out rather than made narrower than this. Numbers are never cut.
const LEAST_TEXT_WIDTH: usize = 16;
/// A table of one or two columns, such as a plan, may wrap its text onto this many lines in all.
const WRAPPED_LINES: usize = 400;
const WRAPPED_LINES_OF_A_FIELD: usize = 6;
/// The border and a space on each side.
const PADDING: usize = 3;

/// The first and the last rows of a result, however long it is.
pub struct Ends {
    schema: SchemaRef,
    most: usize,
    head: Vec<RecordBatch>,
    tail: Vec<RecordBatch>,
    rows: usize,
}

struct Column {
    heading: Vec<String>,
    /// `None` for NULL.
    cells: Vec<Option<String>>,
    is_numeric: bool,
}

impl Column {
    fn natural_width(&self) -> usize {
        let lines = self.cells.iter().flat_map(|cell| cell.as_deref().unwrap_or("NULL").lines());
        lines.chain(self.heading.iter().map(String::as_str)).map(measure_text_width).max().unwrap_or(0).max(1)
    }

    fn least_width(&self) -> usize {
        let values = self.cells.iter().flatten().filter(|_| self.is_numeric).map(String::len);
        self.natural_width().min(values.fold(LEAST_TEXT_WIDTH, usize::max))
    }
}

fn type_name(data_type: &DataType) -> String {
    match data_type {
        DataType::Dictionary(_, values) => type_name(values),
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            type_name(item.data_type()) + "[]"
        }
        _ if data_type.is_string() => "text".into(),
        _ => data_type.to_string().split('(').next().unwrap_or_default().to_lowercase(),
    }
}

fn counted(count: usize, shown: usize, noun: &str) -> String {
    let shown = if shown < count { format!(" ({shown} shown)") } else { String::new() };
    format!("{} {noun}{}{shown}", HumanCount(count as u64), if count == 1 { "" } else { "s" })
}

impl Ends {
    pub fn new(schema: SchemaRef, most: usize) -> Ends {
        Ends { schema, most, head: Vec::new(), tail: Vec::new(), rows: 0 }
    }

    pub fn push(&mut self, batch: RecordBatch) {
        let (rows, tail_rows) = (batch.num_rows(), self.most / 2);
        let to_head = (self.most - tail_rows).saturating_sub(self.rows).min(rows);
        self.head.extend((to_head > 0).then(|| batch.slice(0, to_head)));
        self.tail.push(batch.slice(to_head, rows - to_head));
        let mut excess = self.tail.iter().map(RecordBatch::num_rows).sum::<usize>().saturating_sub(tail_rows);
        self.tail.retain_mut(|part| {
            let dropped = excess.min(part.num_rows());
            (*part, excess) = (part.slice(dropped, part.num_rows() - dropped), excess - dropped);
            part.num_rows() > 0
        });
        self.rows += rows;
    }

    /// `most_lines` is how many lines of `width` a value may take.
    fn column(
        &self,
        shown: &RecordBatch,
        position: usize,
        width: usize,
        most_lines: usize,
    ) -> Result<Column, ArrowError> {
        let (field, array) = (self.schema.field(position), shown.column(position));
        let (formatter, nulls) =
            (ArrayFormatter::try_new(array, &FormatOptions::new().with_null("NULL"))?, array.logical_nulls());
        let cell = |row: usize| {
            let text: String = formatter.value(row).to_string().chars().take(2 * width * most_lines + 1).collect();
            let lines = text.split(|c| c == '\n' && most_lines > 1).map(printable);
            nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(|| lines.collect::<Vec<_>>().join("\n"))
        };
        let mut cells: Vec<_> = (0..array.len()).map(cell).collect();
        if self.rows > self.most {
            cells.insert(self.most - self.most / 2, Some("⋮".into()));
        }
        let heading = vec![printable(field.name()), type_name(field.data_type())];
        Ok(Column { heading, cells, is_numeric: field.data_type().is_numeric() })
    }

    pub fn fitted(&self, width: usize) -> Result<String, ArrowError> {
        let (shown, count) =
            (concat_batches(&self.schema, self.head.iter().chain(&self.tail))?, self.schema.fields().len());
        let most_lines = if count <= 2 { (WRAPPED_LINES / shown.num_rows().max(1)).max(1) } else { 1 };
        // Columns are taken from both ends in turn, while there is room.
        let (mut left, mut right, mut room) = (Vec::new(), Vec::new(), width.saturating_sub(1));
        while left.len() + right.len() < count {
            let from_left = left.len() <= right.len();
            let column =
                self.column(&shown, if from_left { left.len() } else { count - 1 - right.len() }, width, most_lines)?;
            let gap = if left.len() + right.len() + 1 < count { 1 + PADDING } else { 0 };
            if column.least_width() + PADDING + gap > room && !left.is_empty() {
                break;
            }
            room = room.saturating_sub(column.least_width() + PADDING);
            if from_left { left.push(column) } else { right.insert(0, column) }
        }
        let kept = left.len() + right.len();
        if self.rows == 1 && kept < count && count <= self.most {
            return self.as_fields(&shown, width);
        } else if kept < count {
            let cells = vec![Some(GAP.into()); left[0].cells.len()];
            left.push(Column { heading: vec![GAP.into(), String::new()], cells, is_numeric: false });
        }
        left.append(&mut right);
        let mut table = draw(&left, width, most_lines);
        if self.rows != 1 || kept < count {
            let size = format!("{}, {}", counted(self.rows, shown.num_rows(), "row"), counted(count, kept, "column"));
            table += &format!("{}\n", style(size).dim());
        }
        Ok(table)
    }

    /// One row that is too wide reads better down the page.
    fn as_fields(&self, row: &RecordBatch, width: usize) -> Result<String, ArrowError> {
        let [mut names, mut values] =
            [(); 2].map(|()| Column { heading: Vec::new(), cells: Vec::new(), is_numeric: false });
        for position in 0..row.num_columns() {
            let mut column = self.column(row, position, width, WRAPPED_LINES_OF_A_FIELD)?;
            names.cells.push(Some(column.heading.swap_remove(0)));
            values.cells.append(&mut column.cells);
        }
        Ok(draw(&[names, values], width, WRAPPED_LINES_OF_A_FIELD))
    }
}

/// The widths at which the columns fit: the widest text gives way first.
fn widths(columns: &[Column], width: usize) -> Vec<usize> {
    let room = width.saturating_sub(1 + PADDING * columns.len());
    let bounds: Vec<_> = columns.iter().map(|column| (column.least_width(), column.natural_width())).collect();
    let capped = |cap: usize| bounds.iter().map(move |&(least, natural)| cap.clamp(least, natural).min(room.max(1)));
    capped((0..=room).rfind(|&cap| capped(cap).sum::<usize>() <= room).unwrap_or(0)).collect()
}

fn wrapped(text: &str, width: usize, most_lines: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for mut rest in text.split('\n') {
        while measure_text_width(rest) > width && lines.len() + 1 < most_lines {
            let fitting = truncate_str(rest, width, "").len().max(rest.ceil_char_boundary(1));
            let end =
                rest[..fitting].rfind(' ').filter(|&space| space > fitting / 2).map_or(fitting, |space| space + 1);
            lines.push(rest[..end].into());
            rest = &rest[end..];
        }
        lines.push(rest.into());
    }
    if lines.len() > most_lines {
        lines.truncate(most_lines);
        lines[most_lines - 1] += GAP;
    }
    let cut =
        |line: String| if measure_text_width(&line) > width { truncate_str(&line, width, GAP).into() } else { line };
    lines.into_iter().map(cut).collect()
}

fn draw(columns: &[Column], width: usize, most_lines: usize) -> String {
    let (widths, bar) = (widths(columns, width), style("│").dim().to_string());
    let rule = |left: &str, middle: &str, right: &str| {
        let parts: Vec<String> = widths.iter().map(|width| "─".repeat(width + 2)).collect();
        format!("{}\n", style(format!("{left}{}{right}", parts.join(middle))).dim())
    };
    let row = |lines_of: &dyn Fn(&Column, usize) -> Vec<String>| {
        let cells: Vec<Vec<String>> =
            columns.iter().zip(&widths).map(|(column, &width)| lines_of(column, width)).collect();
        let line = |number: usize| {
            let padded = cells.iter().zip(columns).zip(&widths).map(|((lines, column), &width)| {
                let alignment = if column.is_numeric { Alignment::Right } else { Alignment::Left };
                format!(" {} {bar}", pad_str(lines.get(number).map_or("", String::as_str), width, alignment, None))
            });
            format!("{bar}{}\n", padded.collect::<String>())
        };
        (0..cells.iter().map(Vec::len).max().unwrap_or(0)).map(line).collect::<String>()
    };
    let mut table = rule("┌", "┬", "┐");
    if !columns[0].heading.is_empty() {
        table += &row(&|column, width| {
            let [name, data_type] = [0, 1].map(|line| wrapped(&column.heading[line], width, 1).concat());
            vec![style(name).bold().to_string(), style(data_type).dim().to_string()]
        });
        table += &rule("├", "┼", "┤");
    }
    for number in 0..columns[0].cells.len() {
        table += &row(&|column, width| match &column.cells[number] {
            Some(text) => wrapped(text, width, most_lines),
            None => vec![style("NULL").dim().to_string()],
        });
    }
    table + &rule("└", "┴", "┘")
}

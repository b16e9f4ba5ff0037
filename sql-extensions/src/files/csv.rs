//! READ_CSV's options.

use datafusion::common::{Result, plan_err};
use encoding_rs::{Encoding, UTF_8};
use warpframe_kernels::csv::{self, DateOrder, DecimalMark, Table};
use warpframe_kernels::watch::Watch;
use warpframe_models::names::Name;
use warpframe_models::options::{Kind, OptionSpec, Options, Value};

use super::listing::Listed;
use super::text::sources;
use crate::{external, joined};

const LINES: Kind = Kind::Count { least: 0, default: None };
const DELIMITER: OptionSpec = OptionSpec::new(
    &["delimiter", "sep"],
    Kind::Character,
    "What separates values. By default a comma, a semicolon, a tab or a bar, whichever fits.",
);
const QUOTE: OptionSpec = OptionSpec::new(
    &["quote"],
    Kind::Character,
    "What encloses a value: a double quote by default, or '' for nothing.",
);
const ESCAPE: OptionSpec =
    OptionSpec::new(&["escape"], Kind::Character, "What comes before a quote inside quotes, if it is not doubled.");
const HEADER: OptionSpec = OptionSpec::new(
    &["header"],
    Kind::Switch,
    "Whether the first row has the names. Without them they are column_1, column_2, ....",
);
const SKIP: OptionSpec = OptionSpec::new(&["skip"], LINES, "How many lines stand above the table.");
const SKIP_AFTER_HEADER: OptionSpec = OptionSpec::new(
    &["skip_after_header"],
    LINES,
    "How many lines, such as units, stand between the header and the rows.",
);
const SKIP_FOOTER: OptionSpec = OptionSpec::new(
    &["skip_footer"],
    LINES,
    "How many lines, such as totals or notes, follow the rows. Empty ones do not count.",
);
const ENCODING: OptionSpec = OptionSpec::new(
    &["encoding"],
    Kind::Text,
    "Such as 'windows-1252' or 'shift_jis'. By default UTF-8, or what a byte-order mark says.",
);
const DECIMAL: OptionSpec = OptionSpec::new(
    &["decimal"],
    Kind::Choice(&["auto", ".", ","]),
    "The decimal mark. The other sets thousands apart.",
);
const DATE_ORDER: OptionSpec = OptionSpec::new(
    &["date_order"],
    Kind::Choice(&["auto", "dmy", "mdy", "ymd"]),
    "How to read 01/02/2024. Given this, a year may have two digits.",
);
const NULL_VALUES: OptionSpec =
    OptionSpec::new(&["null_values"], Kind::Texts, "More values that mean NULL, in every column.");
const TEXT_COLUMNS: OptionSpec = OptionSpec::new(&["text_columns"], Kind::Columns, "Read these columns as text.");
const NUMBER_COLUMNS: OptionSpec = OptionSpec::new(
    &["number_columns"],
    Kind::Columns,
    "Read these as floats, without leading zeros, currency signs, % or a short unit after a space. (5) and 5- are negative.",
);
const TRIM: OptionSpec =
    OptionSpec::new(&["trim"], Kind::Flag(true), "Drop the spaces around values that are not quoted.");
const PAD_SHORT_ROWS: OptionSpec =
    OptionSpec::new(&["pad_short_rows"], Kind::Flag(false), "Give a row with too few values NULL for the rest.");
const KEEP_EMPTY_ROWS: OptionSpec =
    OptionSpec::new(&["keep_empty_rows"], Kind::Flag(false), "Read a line of bare delimiters as a row of NULLs.");

pub const READ_CSV_OPTIONS: &[OptionSpec] = &[
    DELIMITER,
    QUOTE,
    ESCAPE,
    HEADER,
    SKIP,
    SKIP_AFTER_HEADER,
    SKIP_FOOTER,
    ENCODING,
    DECIMAL,
    DATE_ORDER,
    NULL_VALUES,
    TEXT_COLUMNS,
    NUMBER_COLUMNS,
    TRIM,
    PAD_SHORT_ROWS,
    KEEP_EMPTY_ROWS,
];

#[derive(Clone, Debug, Default)]
pub(crate) struct CsvSettings {
    options: csv::Options,
    /// `None` for UTF-8, which is checked and never mended.
    encoding: Option<&'static Encoding>,
}

impl CsvSettings {
    pub fn new(written: Vec<(String, Value)>) -> Result<CsvSettings> {
        let given = Options::check("read_csv", READ_CSV_OPTIONS, written).map_err(external)?;
        let character = |option| given.text(option).map(|text| text.bytes().next());
        let texts = |option| given.columns(option).into_iter().flatten().map(|name| name.text).collect();
        let options = csv::Options {
            delimiter: character(&DELIMITER).flatten(),
            quote: character(&QUOTE).unwrap_or(Some(b'"')),
            escape: character(&ESCAPE).flatten(),
            header: (given.get(&HEADER) != Value::Null).then(|| given.flag(&HEADER)),
            skip: given.count(&SKIP),
            skip_after_header: given.count(&SKIP_AFTER_HEADER),
            skip_footer: given.count(&SKIP_FOOTER),
            decimal: match given.text(&DECIMAL).as_deref() {
                Some(".") => Some(DecimalMark::Point),
                Some(",") => Some(DecimalMark::Comma),
                _ => None,
            },
            date_order: match given.text(&DATE_ORDER).as_deref() {
                Some("dmy") => Some(DateOrder::DayFirst),
                Some("mdy") => Some(DateOrder::MonthFirst),
                Some("ymd") => Some(DateOrder::YearFirst),
                _ => None,
            },
            null_values: texts(&NULL_VALUES),
            text_columns: texts(&TEXT_COLUMNS),
            number_columns: texts(&NUMBER_COLUMNS),
            trim: given.flag(&TRIM),
            pad_short_rows: given.flag(&PAD_SHORT_ROWS),
            keep_empty_rows: given.flag(&KEEP_EMPTY_ROWS),
        };
        let csv::Options { delimiter, quote, escape, .. } = options;
        let is_misused = |byte: u8| matches!(byte, b'\n' | b'\r') || byte.is_ascii_alphanumeric();
        if [delimiter, quote, escape].into_iter().flatten().any(is_misused)
            || (delimiter.is_some() && [quote, escape].contains(&delimiter))
        {
            return plan_err!(
                "read_csv's delimiter must differ from its quote and escape, and none may be a letter, a digit or a line break"
            );
        }
        let encoding = match given
            .text(&ENCODING)
            .map(|label| (Encoding::for_label_no_replacement(label.replace("latin-", "latin").as_bytes()), label))
        {
            Some((None, label)) => return plan_err!("there is no encoding '{label}'; name one such as 'windows-1252'"),
            named => named.and_then(|named| named.0).filter(|&encoding| encoding != UTF_8),
        };
        Ok(CsvSettings { options, encoding })
    }

    /// Reads the files through. See [`Table::survey`].
    pub(super) async fn survey(&self, files: &[Listed], keep_bytes: usize, watch: &Watch) -> Result<Table> {
        let ((part, _cancel), options) = (watch.part(), self.options.clone());
        let sources = sources(files, self.encoding, part.clone());
        let surveyed = tokio::task::spawn_blocking(move || Table::survey(sources, options, keep_bytes, &part)).await;
        watch.report(None);
        let table = joined(surveyed)?.map_err(external)?;
        let schema = table.schema();
        for name in self.options.text_columns.iter().chain(&self.options.number_columns) {
            Name::bare(name).find("column", schema.fields().iter().map(|field| &**field.name())).map_err(external)?;
        }
        Ok(table)
    }
}

//! Reads CSV files as people save them.
//!
//! A *survey* reads every value of every file and finds each column's type, so that no late row is
//! a surprise. It keeps what it decodes while a budget lasts; other files are read a second time.

mod cells;
mod columns;
mod dates;
mod findings;
mod layout;
mod numbers;
mod pieces;
mod readings;
mod table;

use std::io::{self, Read};

pub use dates::DateOrder;
pub use numbers::DecimalMark;
pub use table::Table;

/// What the user says of the files. Whatever is `None` is inferred.
#[derive(Clone, Debug)]
pub struct Options {
    pub delimiter: Option<u8>,
    /// `None` for files in which nothing is quoted.
    pub quote: Option<u8>,
    pub escape: Option<u8>,
    pub header: Option<bool>,
    pub skip: Option<usize>,
    pub skip_after_header: Option<usize>,
    pub skip_footer: Option<usize>,
    pub decimal: Option<DecimalMark>,
    pub date_order: Option<DateOrder>,
    pub null_values: Vec<String>,
    pub text_columns: Vec<String>,
    pub number_columns: Vec<String>,
    pub trim: bool,
    pub pad_short_rows: bool,
    pub keep_empty_rows: bool,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            delimiter: None,
            quote: Some(b'"'),
            escape: None,
            header: None,
            skip: None,
            skip_after_header: None,
            skip_footer: None,
            decimal: None,
            date_order: None,
            null_values: Vec::new(),
            text_columns: Vec::new(),
            number_columns: Vec::new(),
            trim: true,
            pad_short_rows: false,
            keep_empty_rows: false,
        }
    }
}

/// A file that can be read more than once.
pub trait Source: Send + Sync {
    /// For messages.
    fn name(&self) -> &str;

    /// Its text, which should be UTF-8.
    fn open(&self) -> io::Result<Box<dyn Read + Send>>;
}

/// What is wrong with some text, and at which of its bytes.
#[derive(Debug)]
struct Fault {
    at: usize,
    problem: String,
}

/// A value as a message shows it.
fn shown(value: &[u8]) -> String {
    const MOST_CHARACTERS: usize = 40;
    let text = String::from_utf8_lossy(&value[..value.len().min(4 * MOST_CHARACTERS + 4)]);
    let start: String = text.chars().take(MOST_CHARACTERS).collect();
    let plain = start.replace(char::is_control, "\u{fffd}");
    format!("'{plain}{}'", if start.len() < text.len() { "..." } else { "" })
}

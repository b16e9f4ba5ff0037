//! What the line editor asks of us: whether an entry is whole, and its colours.

use std::borrow::Cow;

use console::Style;
use rustyline::highlight::{CmdKind, Highlighter};
use rustyline::hint::Hinter;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use tokio::runtime::Handle;
use warpframe::Engine;
use warpframe_models::registry::Algorithm;
use warpframe_sql::KEYWORDS;

use crate::cli::lexer::{Kind, is_complete, lex, split_at_command};

/// A longer entry is not coloured, since each key would colour all of it again.
const MOST_COLOURED_BYTES: usize = 20_000;

pub struct Assistant {
    pub engine: Engine,
    pub runtime: Handle,
    pub last_columns: Vec<String>,
}

/// The words that a newcomer tries first.
pub fn as_command(entry: &str) -> Option<&'static str> {
    match &*entry.trim().trim_end_matches(';').to_lowercase() {
        "help" | "?" | "\\?" => Some(".help"),
        "exit" | "quit" | "\\q" => Some(".quit"),
        _ => None,
    }
}

impl rustyline::Helper for Assistant {}

impl Hinter for Assistant {
    type Hint = String;
}

impl Validator for Assistant {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let mut rest = context.input();
        while let (_, command, after) = split_at_command(rest)
            && !command.is_empty()
        {
            rest = after;
        }
        Ok(if is_complete(rest) || as_command(rest).is_some() {
            ValidationResult::Valid(None)
        } else {
            ValidationResult::Incomplete
        })
    }
}

impl Highlighter for Assistant {
    fn highlight<'l>(&self, entry: &'l str, _: usize) -> Cow<'l, str> {
        if entry.starts_with('.') || entry.len() > MOST_COLOURED_BYTES {
            return entry.into();
        }
        let coloured = |(kind, text): (Kind, &str)| {
            let style = match kind {
                Kind::Word if KEYWORDS.iter().any(|keyword| keyword.eq_ignore_ascii_case(text)) => Style::new().green(),
                Kind::Word if Algorithm::named(text).is_some() => Style::new().cyan(),
                Kind::Text | Kind::Unclosed => Style::new().yellow(),
                Kind::Number => Style::new().magenta(),
                Kind::Comment => Style::new().dim(),
                _ => Style::new(),
            };
            style.apply_to(text).to_string()
        };
        lex(entry).into_iter().map(coloured).collect()
    }

    fn highlight_char(&self, entry: &str, _: usize, kind: CmdKind) -> bool {
        kind != CmdKind::MoveCursor && entry.len() <= MOST_COLOURED_BYTES
    }
}

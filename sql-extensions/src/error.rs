//! A statement's error as its user should see it: the cause alone, the nearest name, and the place.

use std::fmt;

use datafusion::arrow::error::ArrowError;
use datafusion::common::{DataFusionError, SchemaError};
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan};
use warpframe_models::names::{is_typo, suggestion};

use crate::syntax::KEYWORDS;
use crate::{ErrorKind, Statement};

/// A line of a long script is cut to about this many characters on each side of the place.
const CONTEXT_CHARACTERS: usize = 48;

/// Why a statement failed. It prints as the cause alone; `source` gives the layers around that.
#[derive(Debug)]
pub struct Error {
    source: Box<DataFusionError>,
    kind: ErrorKind,
    message: String,
    place: Option<Box<Place>>,
}

/// The part of a script that an error is about.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    /// Counted from 1, as is the column, in characters.
    pub line: usize,
    pub column: usize,
    /// Some of the line before the part, the part itself, and some of the line after it.
    pub excerpt: [String; 3],
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.source)
    }
}

impl From<DataFusionError> for Error {
    fn from(source: DataFusionError) -> Error {
        Error { kind: ErrorKind::of(&source), message: cause(&source), source: Box::new(source), place: None }
    }
}

pub(crate) fn cause(error: &DataFusionError) -> String {
    match error.find_root() {
        DataFusionError::SQL(parser, _) => match &**parser {
            ParserError::RecursionLimitExceeded => {
                "the statement is nested too deeply; datafusion.sql_parser.recursion_limit is the limit".into()
            }
            ParserError::TokenizerError(message) | ParserError::ParserError(message) => {
                format!("syntax error: {message}")
            }
        },
        DataFusionError::SchemaError(error, _) => match &**error {
            SchemaError::FieldNotFound { field, valid_fields } => {
                let nearest = suggestion(field.name(), valid_fields.iter().map(|column| column.name()));
                format!("there is no column \"{}\"{nearest}", field.flat_name())
            }
            other => other.to_string(),
        },
        DataFusionError::External(inner) => match inner.source().and_then(|source| source.downcast_ref()) {
            Some(wrapped) => cause(wrapped),
            None => inner.to_string(),
        },
        DataFusionError::ArrowError(arrow, _) => match &**arrow {
            ArrowError::ExternalError(inner) => inner.to_string(),
            other => other.to_string(),
        },
        DataFusionError::ObjectStore(store) => {
            // The last of its causes says what really happened, such as a refused connection.
            let causes = std::iter::successors(Some(&**store as &dyn std::error::Error), |error| error.source());
            let (whole, last) = (store.to_string(), causes.last().map_or(String::new(), ToString::to_string));
            if whole.contains(&last) { whole } else { format!("{whole}: {last}") }
        }
        root => root.message().into_owned(),
    }
}

fn text_of(token: &TokenWithSpan) -> Option<&str> {
    match &token.token {
        Token::Word(word) => Some(&word.value),
        Token::SingleQuotedString(text) => Some(text),
        _ => None,
    }
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn into_source(self) -> DataFusionError {
        self.kind.error(self.message)
    }

    /// Where in the script the error is, if it is about some part of it.
    pub fn place(&self) -> Option<&Place> {
        self.place.as_deref()
    }

    pub(crate) fn at(mut self, script: &str, Span { start, end }: Span) -> Error {
        let (line, column) = (start.line as usize, start.column as usize);
        self.place = line.checked_sub(1).and_then(|before| script.lines().nth(before)).map(|text| {
            let part =
                |range: std::ops::Range<usize>| -> String { text.chars().take(range.end).skip(range.start).collect() };
            let first = column.saturating_sub(1);
            let end = (if end.line == start.line { end.column as usize - 1 } else { usize::MAX })
                .clamp(first + 1, first + 2 * CONTEXT_CHARACTERS);
            let cut = |is_cut: bool| if is_cut { "..." } else { "" };
            let before =
                format!("{}{}", cut(first > CONTEXT_CHARACTERS), part(first.saturating_sub(CONTEXT_CHARACTERS)..first));
            let after = part(end..end + CONTEXT_CHARACTERS) + cut(text.chars().nth(end + CONTEXT_CHARACTERS).is_some());
            Box::new(Place { line, column, excerpt: [before, part(first..end), after] })
        });
        self
    }

    /// An error of planning `statement`, with its place and the nearest of `tables`.
    pub(crate) fn explained(source: DataFusionError, statement: &Statement, tables: &[String]) -> Error {
        let (mut error, tokens) = (Error::from(source), &statement.tokens);
        let missing = error.message.strip_prefix("table '").and_then(|rest| rest.strip_suffix("' not found"));
        if let Some(name) = missing.map(|name| name.trim_start_matches("datafusion.").trim_start_matches("public.")) {
            error.kind = ErrorKind::NotFound;
            error.message =
                format!("there is no table \"{name}\"{}", suggestion(name, tables.iter().map(String::as_str)));
        }
        let reported = error.source.iter().find_map(|error| error.diagnostic()?.span).map(|span| {
            let [start, end] = [span.start, span.end].map(|at| Location::new(at.line, at.column));
            Span::new(start, end)
        });
        let span = match error.source.find_root() {
            DataFusionError::SQL(..) => error.explain_syntax(tokens),
            _ => reported.filter(|span| span.start.line > 0).or_else(|| error.first_named(tokens)),
        };
        match span {
            Some(span) => error.at(&statement.script, span),
            None => error,
        }
    }

    /// The parser puts the place at the end of its message.
    fn explain_syntax(&mut self, tokens: &[TokenWithSpan]) -> Option<Span> {
        let Some((message, place)) = self.message.rsplit_once(" at Line: ") else {
            let end = tokens.last().filter(|_| self.message.contains("EOF"))?.span.end;
            self.message = self.message.replace("EOF", "the end of the statement");
            return Some(Span::new(end, end));
        };
        let (line, column) = place.split_once(", Column: ")?;
        let start = Location::new(line.parse().ok()?, column.parse().ok()?);
        let found = tokens.iter().position(|token| token.span.start == start)?;
        // A misspelt keyword is often taken for an alias, so that the word after it seems wrong.
        let misspelt = |token: &TokenWithSpan| {
            let Token::Word(word) = &token.token else { return None };
            let written = word.value.to_ascii_uppercase();
            let is_near = |keyword: &&&str| written.len() > 2 && is_typo(&written, keyword);
            let nearest = KEYWORDS
                .iter()
                .find(is_near)
                .filter(|_| word.quote_style.is_none() && !KEYWORDS.contains(&&*written))?;
            Some((token.span, format!("; did you mean {nearest}?")))
        };
        let (span, hint) =
            tokens[..=found].iter().rev().take(2).find_map(misspelt).unwrap_or((tokens[found].span, String::new()));
        self.message = format!("{message}{hint}");
        Some(span)
    }

    /// The token of the first name that the message quotes, or says is an option.
    fn first_named(&self, tokens: &[TokenWithSpan]) -> Option<Span> {
        let message = self.message.split("; did you mean").next()?;
        let option = message.split_once("'s option ").and_then(|(_, rest)| rest.split(' ').next());
        let quoted = |quote: char| message.split(quote).skip(1).step_by(2);
        let names = option.into_iter().chain(quoted('"')).chain(quoted('\''));
        let named = |name: &str| {
            let is_it = |text: &str| {
                text.eq_ignore_ascii_case(name) || text.split_once('@').is_some_and(|(model, _)| model == name)
            };
            tokens.iter().find(|token| text_of(token).is_some_and(is_it))
        };
        names.into_iter().find_map(named).map(|token| token.span)
    }
}

//! Splits a script into statements, each of which knows its own text.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::plan_datafusion_err;
use datafusion::error::DataFusionError;
use datafusion::logical_expr::ScalarUDF;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Tokenizer, Word};

use super::limits::{Depth, MOST_SCRIPT_BYTES};
use super::parameters::number_question_marks;
use super::{dialect, is_word};
use crate::Error;
use crate::files::without_secrets;

/// One statement of a script, not yet parsed.
#[derive(Clone, Debug)]
pub struct Statement {
    /// Without white space, comments or the closing semicolon.
    pub(crate) tokens: Vec<TokenWithSpan>,
    pub(crate) script: Arc<str>,
    pub(super) bytes: Range<usize>,
    pub(super) depth: Depth,
    /// The functions that its tokens call in the place of parameters.
    pub(crate) parameters: Vec<Arc<ScalarUDF>>,
    /// Whether a parameter's value has become a token.
    pub(crate) has_written_values: bool,
}

/// Turns lines and columns into offsets, in ascending order.
struct Offsets<'a> {
    rest: std::str::CharIndices<'a>,
    here: Location,
}

impl Offsets<'_> {
    fn of(&mut self, wanted: Location) -> usize {
        while self.here < wanted
            && let Some((_, passed)) = self.rest.next()
        {
            let Location { line, column } = self.here;
            self.here = if passed == '\n' { Location::new(line + 1, 1) } else { Location::new(line, column + 1) };
        }
        self.rest.offset()
    }
}

impl Statement {
    pub(crate) fn split(script: &str, config: &ConfigOptions) -> Result<Vec<Statement>, Error> {
        if script.len() > MOST_SCRIPT_BYTES {
            return Err(
                plan_datafusion_err!("the SQL is longer than the limit of {} MiB", MOST_SCRIPT_BYTES >> 20).into()
            );
        }
        let mut tokens = Tokenizer::new(&*dialect(config)?, script).tokenize_with_location().map_err(|error| {
            let span = Span::new(error.location, error.location);
            Error::from(DataFusionError::from(ParserError::TokenizerError(error.message))).at(script, span)
        })?;
        tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
        number_question_marks(&mut tokens);
        let (shared, mut offsets) =
            (Arc::<str>::from(script), Offsets { rest: script.char_indices(), here: Location::new(1, 1) });
        let statement = |tokens: &[TokenWithSpan]| {
            let bytes = offsets.of(tokens.first()?.span.start)..offsets.of(tokens.last()?.span.end);
            Some(Statement {
                tokens: tokens.to_vec(),
                script: shared.clone(),
                bytes,
                depth: Depth::of(tokens),
                parameters: Vec::new(),
                has_written_values: false,
            })
        };
        Ok(tokens.split(|token| token.token == Token::SemiColon).filter_map(statement).collect())
    }

    /// As it was written, without the closing semicolon.
    pub fn text(&self) -> &str {
        &self.script[self.bytes.clone()]
    }

    /// The text to keep in a model, which others may be given.
    pub(crate) fn text_without_secrets(&self) -> String {
        self.tokens.iter().fold(self.text().to_owned(), |text, token| {
            let (Token::SingleQuotedString(value) | Token::Word(Word { value, .. })) = &token.token else {
                return text;
            };
            let written = |value: &str| value.replace('\'', "''");
            without_secrets(value).map(|plain| text.replace(&written(value), &written(&plain))).unwrap_or(text)
        })
    }

    pub(crate) fn starts_with(&self, word: &str) -> bool {
        is_word(&self.tokens[0].token, word)
    }

    pub(crate) fn is_shallow(&self) -> bool {
        self.depth.is_shallow()
    }
}

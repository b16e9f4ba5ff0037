//! `?` and `$1`. A value never passes through SQL text: it becomes one token, or a function that
//! gives it. Unlike DataFusion's placeholders these have their types while PREDICT is planned, and
//! may stand for a path, a model or an option.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use datafusion::sql::sqlparser::keywords::Keyword::*;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{Statement, TableFunction, is_word, keyword, relation_position};

pub(crate) const MOST_PARAMETERS: usize = 65_535;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Parameter {
    name: String,
    pub position: usize,
    value: ScalarValue,
    signature: Signature,
}

impl ScalarUDFImpl for Parameter {
    fn name(&self) -> &str {
        &self.name
    }

    fn schema_name(&self, _: &[Expr]) -> Result<String> {
        Ok(self.name.clone())
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.value.data_type())
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(ColumnarValue::Scalar(self.value.clone()))
    }

    fn simplify(&self, _: Vec<Expr>, _: &SimplifyContext) -> Result<ExprSimplifyResult> {
        Ok(ExprSimplifyResult::Simplified(lit(self.value.clone())))
    }
}

/// Counted from 0.
fn position_of(token: &TokenWithSpan) -> Option<usize> {
    let Token::Placeholder(name) = &token.token else { return None };
    name.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)
}

/// Makes each `?` into `$n`.
pub(super) fn number_question_marks(tokens: &mut [TokenWithSpan]) {
    let is_mark = |token: &&mut TokenWithSpan| matches!(&token.token, Token::Placeholder(name) if name == "?");
    for (number, mark) in (1..).zip(tokens.iter_mut().filter(is_mark)) {
        mark.token = Token::Placeholder(format!("${number}"));
    }
}

/// Whether a path or a model may be the token at `at`, as an argument of one of our table functions.
fn is_table_argument(tokens: &[TokenWithSpan], at: usize) -> bool {
    let function = |back: usize| {
        let [name, open] = tokens.get(at.checked_sub(back + 1)?..)?.first_chunk()?;
        (open.token == Token::LParen).then(|| name.token.to_string().to_ascii_lowercase())
    };
    let takes_name = |name: String| relation_position(&name).is_some() || TableFunction::named(&name).is_some();
    let is_second = at > 0 && tokens[at - 1].token == Token::Comma;
    function(1).is_some_and(takes_name)
        || (is_second && function(3).is_some_and(|name| relation_position(&name) == Some(1)))
}

impl Statement {
    /// PREPARE keeps its placeholders for EXECUTE.
    fn takes_parameters(&self) -> bool {
        keyword(&self.tokens[0]) != PREPARE
    }

    pub(crate) fn parameter_count(&self) -> usize {
        let positions = self.tokens.iter().filter_map(position_of).filter(|_| self.takes_parameters());
        positions.max().map_or(0, |last| last + 1)
    }

    /// There must be a value for each parameter.
    pub(crate) fn bound(&self, values: &[ScalarValue]) -> Statement {
        let mut bound = Statement { tokens: Vec::with_capacity(self.tokens.len()), ..self.clone() };
        let is_setting = keyword(&self.tokens[0]) == SET;
        for (at, token) in self.tokens.iter().enumerate() {
            let placed = |new| TokenWithSpan::new(new, token.span);
            let Some(position) = position_of(token).filter(|_| self.takes_parameters()) else {
                bound.tokens.push(token.clone());
                continue;
            };
            let (value, before) = (&values[position], keyword(&self.tokens[at.saturating_sub(1)]));
            let needs_text = matches!(before, FROM | JOIN | COPY | TO | LOCATION | INTERVAL | ESCAPE)
                || is_word(&self.tokens[at.saturating_sub(1)].token, "MODEL")
                || is_table_argument(&self.tokens, at);
            if is_setting || (needs_text && value.try_as_str().flatten().is_some()) {
                bound.tokens.push(placed(Token::SingleQuotedString(value.to_string())));
                bound.has_written_values = true;
                continue;
            }
            let (name, signature) = (format!("${}", position + 1), Signature::nullary(Volatility::Immutable));
            bound.tokens.extend([Token::make_word(&name, Some('"')), Token::LParen, Token::RParen].map(placed));
            bound.parameters.push(Arc::new(ScalarUDF::from(Parameter {
                name,
                position,
                value: value.clone(),
                signature,
            })));
        }
        bound
    }
}

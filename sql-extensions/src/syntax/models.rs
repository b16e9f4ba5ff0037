//! Parses the statements about stored models.

use datafusion::common::Result;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{is_word, name_of};
use crate::model_store::ModelStatement;

pub(super) fn is_about_models(tokens: &[TokenWithSpan]) -> bool {
    let is = |at: usize, words: &[&str]| {
        tokens.get(at).is_some_and(|token| words.iter().any(|word| is_word(&token.token, word)))
    };
    // `DESCRIBE model` is about a table of that name.
    let has_name = tokens.get(2).is_some_and(|name| name.token != Token::Period);
    (is(0, &["SHOW"]) && is(1, &["MODELS"]))
        || is(0, &["EXPORT", "IMPORT"])
        || (is(1, &["MODEL"]) && (is(0, &["DROP"]) || (is(0, &["DESCRIBE", "DESC"]) && has_name)))
}

fn path(parser: &mut Parser, after: Keyword) -> Result<String> {
    parser.expect_keyword(after)?;
    match parser.next_token() {
        TokenWithSpan { token: Token::SingleQuotedString(path), .. } => Ok(path),
        other => Ok(parser.expected("a path in single quotes", other)?),
    }
}

pub(super) fn parse(mut parser: Parser, lower_case_names: bool) -> Result<ModelStatement> {
    let (verb, noun) = (parser.next_token().to_string().to_ascii_uppercase(), parser.next_token());
    if verb != "SHOW" && !is_word(&noun.token, "MODEL") {
        parser.expected::<()>("MODEL", noun)?;
    }
    let statement = match verb.as_str() {
        "SHOW" => ModelStatement::Show,
        "DROP" => {
            let if_exists = parser.parse_keywords(&[Keyword::IF, Keyword::EXISTS]);
            ModelStatement::Drop { model: name_of(&parser.parse_identifier()?), if_exists }
        }
        "EXPORT" => {
            let model = name_of(&parser.parse_identifier()?);
            ModelStatement::Export { model, path: path(&mut parser, Keyword::TO)? }
        }
        "IMPORT" => {
            let name = parser.parse_identifier()?;
            let name = if lower_case_names && name.quote_style.is_none() {
                name.value.to_ascii_lowercase()
            } else {
                name.value
            };
            ModelStatement::Import { name, path: path(&mut parser, Keyword::FROM)? }
        }
        _ => ModelStatement::Describe(name_of(&parser.parse_identifier()?)),
    };
    if parser.peek_token_ref().token != Token::EOF {
        parser.expected::<()>("end of statement", parser.peek_token())?;
    }
    Ok(statement)
}

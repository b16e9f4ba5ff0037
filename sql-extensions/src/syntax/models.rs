//! Parses the statements about stored models.

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{IsOptional, Parser};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use warpframe_models::ImportedColumns;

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

fn imported_columns(parser: &mut Parser) -> Result<ImportedColumns> {
    let mut columns = ImportedColumns::default();
    loop {
        if columns.features.is_none() && is_word(&parser.peek_token_ref().token, "FEATURES") {
            parser.advance_token();
            let names = parser.parse_parenthesized_column_list(IsOptional::Mandatory, false)?;
            columns.features = Some(names.into_iter().map(|name| name.value).collect());
        } else if columns.target.is_none() && is_word(&parser.peek_token_ref().token, "TARGET") {
            parser.advance_token();
            columns.target = Some(parser.parse_identifier()?.value);
        } else {
            return Ok(columns);
        }
    }
}

pub(super) fn parse(mut parser: Parser, lower_case_names: bool, statement: String) -> Result<ModelStatement> {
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
            let path = path(&mut parser, Keyword::TO)?;
            let format = parser.parse_keyword(Keyword::FORMAT).then(|| parser.parse_identifier()).transpose()?;
            let as_xgboost = match format.map(|format| format.value.to_ascii_lowercase()).as_deref() {
                None | Some("warpframe") => false,
                Some("xgboost") if path.ends_with(".ubj") => {
                    return plan_err!("FORMAT xgboost writes JSON, so end '{path}' with .json");
                }
                Some("xgboost") => true,
                Some(other) => {
                    return plan_err!("there is no format \"{other}\"; the formats are warpframe and xgboost");
                }
            };
            ModelStatement::Export { model, path, as_xgboost }
        }
        "IMPORT" => {
            let name = parser.parse_identifier()?;
            let name = if lower_case_names && name.quote_style.is_none() {
                name.value.to_ascii_lowercase()
            } else {
                name.value
            };
            let path = path(&mut parser, Keyword::FROM)?;
            ModelStatement::Import { name, path, columns: imported_columns(&mut parser)?, statement }
        }
        _ => ModelStatement::Describe(name_of(&parser.parse_identifier()?)),
    };
    if parser.peek_token_ref().token != Token::EOF {
        parser.expected::<()>("end of statement", parser.peek_token())?;
    }
    Ok(statement)
}

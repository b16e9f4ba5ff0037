//! Parses what TRAIN and CACHE TABLE say before their query.

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::{FunctionArg, Ident, ObjectName};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{IsOptional, Parser};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use warpframe_models::names::Name;
use warpframe_models::options::Search;
use warpframe_models::pipeline::{Roles, Selection};

use super::{is_word, keyword};

#[derive(Clone, Debug)]
pub(crate) enum Header {
    Train(Box<TrainHeader>),
    Cache(CacheHeader),
}

#[derive(Clone, Debug)]
pub(crate) struct TrainHeader {
    pub algorithm: Ident,
    pub options: Vec<FunctionArg>,
    pub model: Option<Ident>,
    pub roles: Roles,
    /// VALIDATE's options. A search implies the clause.
    pub validation: Option<Vec<FunctionArg>>,
    pub statement: String,
}

#[derive(Clone, Debug)]
pub(crate) struct CacheHeader {
    pub table: ObjectName,
    /// Whether the rows come from a query, rather than from the table itself.
    pub has_query: bool,
}

impl Header {
    pub(super) fn written_as(mut self, statement: String) -> Header {
        if let Header::Train(train) = &mut self {
            train.statement = statement;
        }
        self
    }
}

pub(crate) fn name_of(ident: &Ident) -> Name {
    Name { text: ident.value.clone(), quoted: ident.quote_style == Some('"') }
}

/// Where TRAIN or CACHE begins: first, or after what EXPLAIN or PREPARE says.
pub(super) fn start(tokens: &[TokenWithSpan]) -> Option<usize> {
    let word = |at: usize| tokens.get(at).map_or(Keyword::NoKeyword, keyword);
    let mut at = 0;
    if word(0) == Keyword::PREPARE {
        at = 1 + (0..tokens.len()).position(|at| word(at) == Keyword::AS)?;
    } else if word(0) == Keyword::EXPLAIN {
        at = 1;
        if tokens.get(1)?.token == Token::LParen && !matches!(word(2), Keyword::SELECT | Keyword::FROM | Keyword::WITH)
        {
            at += tokens.iter().position(|token| token.token == Token::RParen)?;
        }
        while matches!(word(at), Keyword::ANALYZE | Keyword::VERBOSE | Keyword::FORMAT) {
            at += if word(at) == Keyword::FORMAT { 2 } else { 1 };
        }
    }
    (is_word(&tokens.get(at)?.token, "TRAIN") || word(at) == Keyword::CACHE).then_some(at)
}

/// The header, and the tokens of its query. `parser` reads `tokens`.
pub(super) fn parse(mut parser: Parser, tokens: &[TokenWithSpan]) -> Result<(Header, Vec<TokenWithSpan>)> {
    let header = if parser.parse_keyword(Keyword::CACHE) {
        parser.expect_keyword(Keyword::TABLE)?;
        let (first, table) = (parser.index(), parser.parse_object_name(false)?);
        let has_query = parser.peek_token_ref().token != Token::EOF;
        let header = Header::Cache(CacheHeader { table, has_query });
        if !has_query {
            let from = TokenWithSpan::wrap(Token::make_keyword("FROM"));
            return Ok((header, [&[from], &tokens[first..]].concat()));
        }
        header
    } else {
        parser.advance_token();
        let mut header = train(&mut parser)?;
        let is_search = |pair: &[TokenWithSpan]| {
            pair[0].token == Token::RArrow
                && Search::named(&pair[1].token.to_string(), Vec::new()).is_some()
                && pair[2].token == Token::LParen
        };
        if tokens.windows(3).any(is_search) {
            header.validation.get_or_insert_default();
        }
        Header::Train(Box::new(header))
    };
    if !parser.parse_keyword(Keyword::AS) && !parser.peek_keyword(Keyword::FROM) {
        let expected = match header {
            Header::Train(_) => "INTO, TARGET, WEIGHT, FEATURES, EXCLUDE, VALIDATE, FROM or AS",
            Header::Cache(_) => "AS",
        };
        parser.expected::<()>(expected, parser.peek_token())?;
    }
    let query = &tokens[parser.index().min(tokens.len())..];
    // The query is about to be put in parentheses, which a stray one must not close.
    let mut depth = 0usize;
    for token in query {
        match token.token {
            Token::LParen => depth += 1,
            Token::RParen if depth == 0 => parser.expected("end of statement", token.clone())?,
            Token::RParen => depth -= 1,
            _ => {}
        }
    }
    if query.is_empty() {
        parser.expected::<()>("a query", parser.peek_token())?;
    }
    Ok((header, query.to_vec()))
}

fn train(parser: &mut Parser) -> Result<TrainHeader> {
    if parser.peek_keyword(Keyword::FROM) || parser.peek_keyword(Keyword::INTO) {
        parser.expected::<()>("an algorithm", parser.peek_token())?;
    }
    let mut header = TrainHeader {
        algorithm: parser.parse_identifier()?,
        options: Vec::new(),
        model: None,
        roles: Roles::default(),
        validation: None,
        statement: String::new(),
    };
    if parser.consume_token(&Token::LParen) {
        header.options = parser.parse_optional_args()?;
    }
    let clauses = ["INTO", "TARGET", "WEIGHT", "FEATURES", "EXCLUDE", "VALIDATE"];
    while let Some(clause) = clauses.into_iter().find(|clause| is_word(&parser.peek_token_ref().token, clause)) {
        parser.advance_token();
        if clause != "VALIDATE" && parser.peek_keyword(Keyword::FROM) {
            parser.expected::<()>(&format!("a name after {clause}"), parser.peek_token())?;
        }
        let roles = &mut header.roles;
        let repeated = match clause {
            "INTO" => header.model.replace(parser.parse_identifier()?).is_some(),
            "TARGET" => roles.target.replace(name_of(&parser.parse_identifier()?)).is_some(),
            "WEIGHT" => roles.weight.replace(name_of(&parser.parse_identifier()?)).is_some(),
            "VALIDATE" => {
                let options =
                    if parser.consume_token(&Token::LParen) { parser.parse_optional_args()? } else { Vec::new() };
                header.validation.replace(options).is_some()
            }
            _ => {
                let columns = parser.parse_parenthesized_column_list(IsOptional::Mandatory, false)?;
                let names = columns.iter().map(name_of).collect();
                let selection =
                    if clause == "FEATURES" { Selection::Features(names) } else { Selection::Exclude(names) };
                if !matches!(std::mem::replace(&mut roles.selection, selection), Selection::All) {
                    return plan_err!("TRAIN takes one FEATURES or one EXCLUDE, not both or more");
                }
                false
            }
        };
        if repeated {
            return plan_err!("TRAIN takes only one {clause}");
        }
    }
    Ok(header)
}

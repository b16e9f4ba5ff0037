//! Turns Warpframe's SQL into statements that DataFusion can plan. TRAIN and CACHE TABLE become
//! table functions in a plain query, so that they work under EXPLAIN like any other.

mod functions;
mod header;
mod letter_case;
mod limits;
mod models;
mod parameters;
mod rewrite;
mod script;
mod tokens;

use std::ops::ControlFlow;

use datafusion::common::config::ConfigOptions;
use datafusion::common::{DataFusionError, Result, plan_datafusion_err};
use datafusion::sql::parser::{CopyToSource, DFParserBuilder, Statement as DataFusionStatement};
use datafusion::sql::sqlparser::ast::{ObjectName, VisitMut, VisitorMut};
use datafusion::sql::sqlparser::dialect::{Dialect, dialect_from_str};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

pub use functions::{TABLE_FUNCTIONS, TableFunction, relation_position};
pub(crate) use header::{Header, TrainHeader, name_of};
pub(crate) use letter_case::{respell_missing_columns, with_old_spelling};
pub use limits::MOST_SCRIPT_BYTES;
pub(crate) use parameters::{MOST_PARAMETERS, Parameter};
pub(crate) use rewrite::{PIPE_STEP, direct_relation, only_relation};
pub use script::Statement;

use crate::files::{Access, supply_copy_format};
use crate::model_store::ModelStatement;

/// The words that people type, the commonest first. The parser knows a thousand more.
pub const KEYWORDS: &[&str] = &[
    "SELECT",
    "FROM",
    "WHERE",
    "GROUP",
    "ORDER",
    "BY",
    "LIMIT",
    "TRAIN",
    "INTO",
    "TARGET",
    "WEIGHT",
    "FEATURES",
    "EXCLUDE",
    "VALIDATE",
    "CALL",
    "EXTEND",
    "MODEL",
    "MODELS",
    "TABLE",
    "TABLES",
    "VIEW",
    "CREATE",
    "REPLACE",
    "DROP",
    "DESCRIBE",
    "SHOW",
    "EXPLAIN",
    "ANALYZE",
    "COPY",
    "EXPORT",
    "IMPORT",
    "CACHE",
    "UNCACHE",
    "INSERT",
    "VALUES",
    "UPDATE",
    "DELETE",
    "SET",
    "RENAME",
    "AGGREGATE",
    "WITH",
    "AS",
    "JOIN",
    "LEFT",
    "RIGHT",
    "INNER",
    "OUTER",
    "FULL",
    "CROSS",
    "ON",
    "USING",
    "HAVING",
    "OFFSET",
    "DISTINCT",
    "UNION",
    "INTERSECT",
    "EXCEPT",
    "ALL",
    "AND",
    "OR",
    "NOT",
    "IN",
    "IS",
    "NULL",
    "TRUE",
    "FALSE",
    "LIKE",
    "ILIKE",
    "BETWEEN",
    "EXISTS",
    "IF",
    "CASE",
    "WHEN",
    "THEN",
    "ELSE",
    "END",
    "CAST",
    "OVER",
    "PARTITION",
    "PARTITIONED",
    "FILTER",
    "ASC",
    "DESC",
    "INTERVAL",
    "TO",
    "FORMAT",
    "STORED",
    "OPTIONS",
    "EXTERNAL",
    "LOCATION",
    "DEVICES",
    "PREPARE",
    "EXECUTE",
];

/// The table function that stands for the statement's [`Header`].
pub(crate) const HEADER_FUNCTION: &str = "(statement)";

pub(crate) enum Parsed {
    Sql { statement: Box<DataFusionStatement>, header: Option<Header> },
    Models(ModelStatement),
    ShowDevices,
    Uncache { table: ObjectName, if_exists: bool },
}

impl Parsed {
    /// Whether it is known to change something before it is planned.
    pub fn is_change(&self) -> bool {
        match self {
            Parsed::Sql { header, .. } => header.is_some(),
            Parsed::Models(statement) => statement.is_change(),
            Parsed::ShowDevices => false,
            Parsed::Uncache { .. } => true,
        }
    }
}

fn dialect(config: &ConfigOptions) -> Result<Box<dyn Dialect>> {
    let name = &config.sql_parser.dialect;
    dialect_from_str(name).ok_or_else(|| plan_datafusion_err!("there is no SQL dialect {name}"))
}

/// Whether the token is this word, unquoted. TRAIN's words are not keywords of the parser.
fn is_word(token: &Token, text: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(text))
}

fn keyword(token: &TokenWithSpan) -> Keyword {
    match &token.token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

fn select_all_from() -> [TokenWithSpan; 3] {
    [Token::make_keyword("SELECT"), Token::Mul, Token::make_keyword("FROM")].map(TokenWithSpan::wrap)
}

impl Statement {
    pub(crate) fn parse(&self, config: &ConfigOptions, access: &Access) -> Result<Parsed> {
        self.depth.check()?;
        let (dialect, depth) = (dialect(config)?, config.sql_parser.recursion_limit.get());
        let parser_of = |tokens: &[TokenWithSpan]| {
            Parser::new(&*dialect).with_recursion_limit(depth).with_tokens_with_locations(tokens.to_vec())
        };
        let mut tokens = self.tokens.clone();
        match &tokens[..] {
            all if models::is_about_models(all) => {
                return models::parse(
                    parser_of(all),
                    config.sql_parser.enable_ident_normalization,
                    self.text_without_secrets(),
                )
                .map(Parsed::Models);
            }
            [show, devices] if is_word(&show.token, "SHOW") && is_word(&devices.token, "DEVICES") => {
                return Ok(Parsed::ShowDevices);
            }
            [uncache, rest @ ..] if keyword(uncache) == Keyword::UNCACHE => {
                let mut parser = parser_of(rest);
                parser.expect_keyword(Keyword::TABLE)?;
                let if_exists = parser.parse_keywords(&[Keyword::IF, Keyword::EXISTS]);
                let table = parser.parse_object_name(false)?;
                parser.expect_token(&Token::EOF)?;
                return Ok(Parsed::Uncache { table, if_exists });
            }
            _ => {}
        }

        let mut header = None;
        if let Some(start) = header::start(&tokens) {
            let (found, query) = header::parse(parser_of(&tokens[start..]), &tokens[start..])?;
            let call = [Token::make_word(HEADER_FUNCTION, Some('"')), Token::LParen, Token::LParen];
            tokens.truncate(start);
            tokens.extend(select_all_from());
            tokens.extend(call.map(TokenWithSpan::wrap));
            tokens.extend(query);
            tokens.extend([Token::RParen, Token::RParen].map(TokenWithSpan::wrap));
            header = Some(found.written_as(self.text_without_secrets()));
        }
        let mut parser =
            DFParserBuilder::new(tokens::supply_select(tokens::end_drop_lists(tokens::copy_from_path(tokens))))
                .with_dialect(&*dialect)
                .with_recursion_limit(depth)
                .build()?;
        let mut statement = Box::new(parser.parse_statement()?);
        if parser.parser.peek_token_ref().token != Token::EOF {
            parser.parser.expected::<()>("end of statement", parser.parser.peek_token())?;
        }
        visit(&mut statement, &mut rewrite::Rewriter)?;
        access.admit_statement(&mut statement)?;
        supply_copy_format(&mut statement)?;
        Ok(Parsed::Sql { statement, header })
    }
}

/// Walks all the SQL in a statement.
pub(crate) fn visit<V: VisitorMut<Break = DataFusionError>>(
    statement: &mut DataFusionStatement,
    visitor: &mut V,
) -> Result<()> {
    let flow = match statement {
        DataFusionStatement::Statement(statement) => statement.visit(visitor),
        DataFusionStatement::Explain(explain) => return visit(&mut explain.statement, visitor),
        DataFusionStatement::CopyTo(copy) => match &mut copy.source {
            CopyToSource::Query(query) => query.visit(visitor),
            CopyToSource::Relation(_) => ControlFlow::Continue(()),
        },
        DataFusionStatement::CreateExternalTable(_) | DataFusionStatement::Reset(_) => ControlFlow::Continue(()),
    };
    flow.break_value().map_or(Ok(()), Err)
}

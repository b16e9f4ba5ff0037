//! Plans the SQL expression that `formula_boosting` is given.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{DFSchema, Result, plan_datafusion_err, plan_err};
use datafusion::sql::sqlparser::ast::{self, Ident};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use warpframe_kernels::program::Graph;
use warpframe_models::names::Name;
use warpframe_models::registry::Call;

use super::arguments::Planner;
use crate::expressions::{Lowering, Unlowerable};
use crate::external;
use crate::syntax::name_of;

/// Keeps it shallow, and its derivatives within what a kernel holds.
const MOST_TOKENS: usize = 400;

/// A formula that has been read. Each name in it is quoted, and is a parameter's or that of one of the call's columns.
pub(crate) struct Formula {
    expr: ast::Expr,
    parameters: Vec<String>,
}

fn parse(text: &str) -> Result<ast::Expr> {
    let unreadable = |why: &dyn std::fmt::Display| plan_datafusion_err!("the formula is no SQL expression: {why}");
    let mut tokens = Tokenizer::new(&GenericDialect, text).tokenize_with_location().map_err(|why| unreadable(&why))?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    if tokens.len() > MOST_TOKENS {
        return plan_err!("the formula has {} words and signs, and the limit is {MOST_TOKENS}", tokens.len());
    }
    let mut parser = Parser::new(&GenericDialect).with_tokens_with_locations(tokens);
    let expr = parser.parse_expr().and_then(|expr| parser.expect_token(&Token::EOF).map(|_| expr));
    expr.map_err(|why| unreadable(&why.to_string().trim_start_matches("sql parser error: ")))
}

impl Formula {
    /// If the call has one. The call learns which columns it reads.
    pub fn read(call: &mut Call) -> Result<Option<Formula>> {
        let Some((text, parameters)) = call.written_formula().map_err(external)? else { return Ok(None) };
        let (mut expr, columns) = (parse(&text)?, &mut call.formula_columns);
        let refusal = ast::visit_expressions_mut(&mut expr, |part| {
            match part {
                ast::Expr::Identifier(ident) => {
                    let (name, known) = (name_of(ident), parameters.iter().map(String::as_str));
                    let exact = name.matches(known).first().map_or(&name.text, |&at| &parameters[at]);
                    if !parameters.contains(exact) && !columns.iter().any(|column| column.text == *exact) {
                        columns.push(name.clone());
                    }
                    *ident = Ident::with_quote('"', exact);
                }
                ast::Expr::Subquery(_) | ast::Expr::InSubquery { .. } | ast::Expr::Exists { .. } => {
                    return ControlFlow::Break("a subquery");
                }
                ast::Expr::CompoundIdentifier(_) => return ControlFlow::Break("a table's name before a column's"),
                _ => {}
            }
            ControlFlow::Continue(())
        });
        match refusal {
            ControlFlow::Break(what) => plan_err!("a formula cannot have {what}"),
            ControlFlow::Continue(()) => Ok(Some(Formula { expr, parameters })),
        }
    }

    /// Gives the call its program, over a relation with these columns.
    pub fn lower(self, call: &mut Call, relation: &Schema, mut planner: impl Planner) -> Result<()> {
        let names = relation.fields().iter().map(|field| field.name().as_str());
        if let Some(both) = self.parameters.iter().find(|name| !Name::bare(*name).matches(names.clone()).is_empty()) {
            return plan_err!("\"{both}\" is both a column and a parameter of the formula; rename one of them");
        }
        let column = |name: &Name| {
            let found = name.find("column or parameter", names.clone()).map_err(external)?;
            Ok(Field::new(&name.text, relation.field(found).data_type().clone(), true))
        };
        let parameters = self.parameters.iter().map(|name| Ok(Field::new(name, DataType::Float64, false)));
        let fields = parameters.chain(call.formula_columns.iter().map(column)).collect::<Result<Vec<_>>>()?;
        let mut graph = Graph::default();
        let inputs =
            Vec::from_iter(fields.iter().enumerate().map(|(at, field)| graph.input(at, field.data_type().clone())));
        let schema = Arc::new(DFSchema::try_from(Schema::new(fields))?);
        let value = Lowering::new(&mut graph, schema.as_arrow(), &inputs)
            .lower_repeatable(&planner.plan(self.expr, &schema)?, &schema)
            .or_else(|Unlowerable(why)| plan_err!("the formula cannot be computed from one row: {why}"))?;
        if !graph.data_type(value).is_numeric() {
            return plan_err!("the formula must give a number, and not {}", graph.data_type(value));
        }
        // Each input stays, so that its type is known even where nothing reads it any more.
        call.formula = Some(Arc::new(graph.program(&[&[value], &inputs[..]].concat())));
        Ok(())
    }
}

//! Rewrites pipe operators and relation arguments as table functions over subqueries. In that form
//! DataFusion finds the tables that they name, and hands them to our relation planner.

use std::ops::ControlFlow;
use std::sync::LazyLock;

use datafusion::common::{DataFusionError, Result, not_impl_err, plan_err};
use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName, PipeOperator, Query, Select,
    SelectItem, SetExpr, TableAlias, TableFactor, TableFunctionArgs, Value, ValueWithSpan, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use warpframe_models::names::suggestion;
use warpframe_models::registry::Algorithm;

use super::{HEADER_FUNCTION, TABLE_FUNCTIONS, relation_position};

/// The table function whose one argument is `SELECT * FROM relation |> operator`.
pub(crate) const PIPE_STEP: &str = "(pipe)";

static SELECT_ALL: LazyLock<Query> = LazyLock::new(|| {
    let parser = Parser::new(&GenericDialect).try_with_sql("SELECT * FROM t");
    *parser.and_then(|mut parser| parser.parse_query()).expect("a fixed, valid query")
});

fn first_relation(query: &mut Query) -> Option<&mut TableFactor> {
    match &mut *query.body {
        SetExpr::Select(select) => Some(&mut select.from.first_mut()?.relation),
        _ => None,
    }
}

fn select_all(relation: TableFactor) -> Query {
    let mut query = SELECT_ALL.clone();
    if let Some(place) = first_relation(&mut query) {
        *place = relation;
    }
    query
}

/// The relation of a query that is `SELECT * FROM relation` and nothing more.
fn whole_relation(query: &mut Query) -> Option<&mut TableFactor> {
    let relation = std::mem::replace(first_relation(query)?, table(bare(Ident::new("t")), None));
    let is_whole = *query == *SELECT_ALL;
    let place = first_relation(query)?;
    *place = relation;
    is_whole.then_some(place)
}

/// If `factor` calls one of our learning functions on a plain relation, that relation.
pub(crate) fn direct_relation(factor: &mut TableFactor) -> Option<&TableFactor> {
    let TableFactor::Table { name, args: Some(call), .. } = factor else {
        return None;
    };
    let function = &name.0.first()?.as_ident()?.value;
    let position = if function == HEADER_FUNCTION { 0 } else { relation_position(function)? };
    match call.args.get_mut(position)? {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Subquery(query))) => {
            whole_relation(query).map(|whole| &*whole)
        }
        _ => None,
    }
}

/// The query as a relation. `SELECT * FROM t` is just `t`, which spares a wide projection.
pub(crate) fn only_relation(mut query: Query) -> TableFactor {
    if let Some(relation) = whole_relation(&mut query) {
        return std::mem::replace(relation, table(ObjectName(Vec::new()), None));
    }
    TableFactor::Derived { lateral: false, subquery: Box::new(query), alias: None, sample: None }
}

fn bare(name: Ident) -> ObjectName {
    vec![name].into()
}

fn table(name: ObjectName, args: Option<Vec<FunctionArg>>) -> TableFactor {
    TableFactor::Table {
        name,
        alias: None,
        args: args.map(|args| TableFunctionArgs { args, settings: None }),
        with_hints: Vec::new(),
        version: None,
        with_ordinality: false,
        partitions: Vec::new(),
        json_path: None,
        sample: None,
        index_hints: Vec::new(),
    }
}

fn subquery(query: Query) -> FunctionArg {
    FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Subquery(Box::new(query))))
}

fn arguments(function: Function) -> Vec<FunctionArg> {
    match function.args {
        FunctionArguments::None => Vec::new(),
        FunctionArguments::Subquery(query) => vec![subquery(*query)],
        FunctionArguments::List(list) => list.args,
    }
}

fn relation_argument(function: &ObjectName, argument: Expr) -> Result<Query> {
    Ok(select_all(match argument {
        Expr::Subquery(query) => return Ok(*query),
        Expr::Nested(inner) => return relation_argument(function, *inner),
        Expr::Identifier(name) => table(bare(name), None),
        Expr::CompoundIdentifier(parts) => table(parts.into(), None),
        Expr::Value(ValueWithSpan { value: Value::SingleQuotedString(path), .. }) => {
            table(bare(Ident::with_quote('\'', path)), None)
        }
        Expr::Function(call) => table(call.name.clone(), Some(arguments(call))),
        other => return plan_err!("{function} needs a table, a quoted path or a subquery, not {other}"),
    }))
}

fn wrap_relation(function: &ObjectName, args: &mut [FunctionArg]) -> Result<()> {
    if let Some(position) = relation_position(&function.to_string())
        && let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))) = args.get_mut(position)
    {
        let written = std::mem::replace(argument, Expr::value(Value::Null));
        *argument = Expr::Subquery(Box::new(relation_argument(function, written)?));
    }
    Ok(())
}

fn piped(input: TableFactor, operator: PipeOperator) -> Result<TableFactor> {
    let mut input = select_all(input);
    let PipeOperator::Call { function, alias } = operator else {
        input.pipe_operators.push(operator);
        return Ok(table(bare(Ident::with_quote('"', PIPE_STEP)), Some(vec![subquery(input)])));
    };
    let (name, mut args) = (function.name.clone(), arguments(function));
    let Some(position) = relation_position(&name.to_string()) else {
        let known = Algorithm::all().map(|algorithm| algorithm.name());
        let nearest = suggestion(
            &name.to_string(),
            known.chain(
                TABLE_FUNCTIONS.iter().map(|function| function.name).filter(|name| relation_position(name).is_some()),
            ),
        );
        return plan_err!("CALL takes a function of a relation, and {name} is none{nearest}");
    };
    args.insert(position.min(args.len()), subquery(input));
    let mut call = table(name, Some(args));
    if let TableFactor::Table { alias: place, .. } = &mut call {
        *place = alias.map(|name| TableAlias { explicit: true, name, columns: Vec::new(), at: None });
    }
    Ok(call)
}

fn unpipe(query: &mut Query) -> Result<()> {
    if query.pipe_operators.is_empty() {
        return Ok(());
    }
    let (operators, with) = (std::mem::take(&mut query.pipe_operators), query.with.take());
    let first = only_relation(std::mem::replace(query, SELECT_ALL.clone()));
    *query = select_all(operators.into_iter().try_fold(first, piped)?);
    query.with = with;
    Ok(())
}

pub(super) struct Rewriter;

fn flow(outcome: Result<()>) -> ControlFlow<DataFusionError> {
    outcome.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl VisitorMut for Rewriter {
    type Break = DataFusionError;

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Self::Break> {
        flow(match factor {
            // DataFusion would silently return every row.
            TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. } => {
                not_impl_err!("TABLESAMPLE is not supported; filter with WHERE random() < fraction")
            }
            TableFactor::Table { name, args: Some(call), .. } => wrap_relation(name, &mut call.args),
            _ => Ok(()),
        })
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        let has_pattern = |item: &SelectItem| match item {
            SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options) => options.opt_ilike.is_some(),
            _ => false,
        };
        // DataFusion would silently return every column.
        flow(match select.projection.iter().any(has_pattern) {
            true => not_impl_err!("* ILIKE is not supported; name the columns, or use * EXCLUDE"),
            false => Ok(()),
        })
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        flow(unpipe(query))
    }
}

//! Reads the arguments of our table functions: positional ones, then `name => value` options.

use datafusion::arrow::array::Array;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr};
use warpframe_models::names::Name;
use warpframe_models::options::{Search, Value};

use crate::syntax::name_of;

pub(crate) struct Arguments {
    pub positional: Vec<ast::Expr>,
    pub options: Vec<(String, Value)>,
}

/// What can plan an expression.
pub(crate) trait Planner {
    fn plan(&mut self, expr: ast::Expr, columns: &DFSchema) -> Result<Expr>;
}

impl Planner for &mut (dyn RelationPlannerContext + '_) {
    fn plan(&mut self, expr: ast::Expr, columns: &DFSchema) -> Result<Expr> {
        self.sql_to_expr(expr, columns)
    }
}

impl Planner for &SessionState {
    fn plan(&mut self, expr: ast::Expr, columns: &DFSchema) -> Result<Expr> {
        self.create_logical_expr_from_sql_expr(ast::ExprWithAlias { expr, alias: None }, columns)
    }
}

impl Arguments {
    pub fn read(function: &str, args: Vec<FunctionArg>, mut planner: impl Planner) -> Result<Arguments> {
        let (mut positional, mut options) = (Vec::new(), Vec::new());
        for arg in args {
            match arg {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) if options.is_empty() => positional.push(expr),
                FunctionArg::Named { name, arg: FunctionArgExpr::Expr(expr), .. }
                | FunctionArg::ExprNamed {
                    name: ast::Expr::Identifier(name), arg: FunctionArgExpr::Expr(expr), ..
                } => options.push((name.value, value(expr, &mut planner)?)),
                other => return plan_err!("{function}'s options are written name => value, not {other}"),
            }
        }
        Ok(Arguments { positional, options })
    }
}

/// For what takes nothing but options.
pub(super) fn only_options(owner: &str, args: Vec<FunctionArg>, planner: impl Planner) -> Result<Vec<(String, Value)>> {
    let Arguments { positional, options } = Arguments::read(owner, args, planner)?;
    positional
        .first()
        .map_or(Ok(options), |unnamed| plan_err!("{owner}'s options are written name => value, not {unnamed}"))
}

pub(super) fn first_argument(arguments: &[FunctionArg]) -> Option<&ast::Expr> {
    match arguments.first()? {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(first)) => Some(first),
        _ => None,
    }
}

pub(super) fn model_name(argument: &ast::Expr) -> Result<Name> {
    match argument {
        ast::Expr::Identifier(ident) => Ok(name_of(ident)),
        ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::SingleQuotedString(text), .. }) => {
            Ok(Name::bare(text))
        }
        other => plan_err!("the first argument must be a model's name, not {other}"),
    }
}

/// A constant expression's value. A bare name counts as a string, so `columns => [a, b]` works.
fn value(written: ast::Expr, context: &mut impl Planner) -> Result<Value> {
    match written {
        ast::Expr::Identifier(ident) => Ok(Value::Text(ident.value)),
        ast::Expr::Array(ast::Array { elem: items, .. }) | ast::Expr::Tuple(items) => {
            items.into_iter().map(|item| value(item, context)).collect::<Result<_>>().map(Value::List)
        }
        ast::Expr::Dictionary(fields) => {
            let pair = |field: ast::DictionaryField| {
                Ok(Value::List(vec![Value::Text(field.key.value), value(*field.value, context)?]))
            };
            fields.into_iter().map(pair).collect::<Result<_>>().map(Value::List)
        }
        ast::Expr::Function(ast::Function { name, args: ast::FunctionArguments::List(list), .. })
            if Search::named(&name.to_string(), Vec::new()).is_some() =>
        {
            let item = |argument| match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(item)) => value(item, context),
                other => plan_err!("{name} takes plain values, not {other}"),
            };
            let values = list.args.into_iter().map(item).collect::<Result<_>>()?;
            Ok(Search::named(&name.to_string(), values).map_or(Value::Null, Value::Search))
        }
        ast::Expr::Nested(inner) => value(*inner, context),
        other => {
            let expr = match context.plan(other, &DFSchema::empty())? {
                literal @ Expr::Literal(..) => literal,
                computed => {
                    let simplifier = ExprSimplifier::new(SimplifyContext::builder().build());
                    simplifier.simplify(simplifier.coerce(computed, &DFSchema::empty())?)?
                }
            };
            match expr {
                Expr::Literal(scalar, _) => option_value(scalar),
                other => plan_err!("an option must be a constant, not {other}"),
            }
        }
    }
}

pub(crate) fn option_value(scalar: ScalarValue) -> Result<Value> {
    let data_type = scalar.data_type();
    Ok(match scalar {
        _ if scalar.is_null() => Value::Null,
        ScalarValue::Boolean(Some(flag)) => Value::Boolean(flag),
        ScalarValue::List(list) => {
            let items =
                (0..list.values().len()).map(|at| option_value(ScalarValue::try_from_array(list.values(), at)?));
            Value::List(items.collect::<Result<_>>()?)
        }
        _ if data_type.is_integer() => Value::Integer(scalar.cast_to(&DataType::Int64)?.try_into()?),
        _ if data_type.is_numeric() => Value::Float(scalar.cast_to(&DataType::Float64)?.try_into()?),
        _ => Value::Text(scalar.to_string()),
    })
}

//! Finds a statement's calls of our aggregates, and puts functions that DataFusion can plan in their place.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType::{Boolean, Float64, Int64};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, DuplicateTreatment, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentList,
    FunctionArguments, Ident, Select, SelectItem, VisitorMut,
};
use warpframe_kernels::program::{Arithmetic, Graph, NodeId, Op};
use warpframe_kernels::ranking::Scoring;
use warpframe_models::metrics::{Form, Formula, Judgement, METRICS, Metric};
use warpframe_models::options::Options;
use warpframe_models::registry::{ALGORITHMS, Algorithm, Call};

use super::concordance::Concordance;
use super::fit::Fit;
use super::variance::Variance;
use super::{MetricFunction, Predict};
use crate::expressions::GraphFunction;
use crate::external;
use crate::planning::{self, Arguments};
use crate::syntax::visit;

/// Some metrics repeat their arguments, so each level multiplies the statement's size.
const MOST_NESTING: usize = 6;

enum Ours {
    Metric(&'static Metric),
    Fit(&'static Algorithm),
    Predict,
}

pub(crate) fn function_names() -> impl Iterator<Item = String> {
    let fits = ALGORITHMS
        .iter()
        .filter(|algorithm| algorithm.task.predicts())
        .map(|algorithm| format!("fit_{}", algorithm.name()));
    METRICS.iter().map(|metric| metric.name.to_owned()).chain(fits).chain(["predict".into()])
}

/// `state` is the statement's own copy, and gains the functions.
pub(crate) fn resolve_calls(state: &mut SessionState, statement: &mut Statement) -> Result<()> {
    visit(statement, &mut Calls { state, depth: 0 })
}

struct Calls<'a> {
    state: &'a mut SessionState,
    depth: usize,
}

/// The same call, with its FILTER and OVER, of another function.
fn calling(like: &Function, name: &str, arguments: Vec<Expr>) -> Expr {
    let args = arguments.into_iter().map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))).collect();
    let args = FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: Vec::new() });
    Expr::Function(Function { name: vec![Ident::with_quote('"', name)].into(), args, ..like.clone() })
}

fn scalar(like: &Function, name: &str, arguments: Vec<Expr>) -> Expr {
    calling(&Function { filter: None, over: None, ..like.clone() }, name, arguments)
}

fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

fn number(text: &str) -> Expr {
    Expr::value(ast::Value::Number(text.into(), false))
}

/// The name of a plain column.
fn column_name(argument: &Expr) -> Option<String> {
    match argument {
        Expr::Identifier(name) => Some(name.value.clone()),
        Expr::CompoundIdentifier(parts) => parts.last().map(|name| name.value.clone()),
        _ => None,
    }
}

fn error(formula: Formula, graph: &mut Graph, pair: &[NodeId]) -> NodeId {
    let [actual, predicted] = [pair[0], pair[1]].map(|value| {
        let value = graph.cast(value, Float64);
        if formula != Formula::MeanSquaredLog {
            return value;
        }
        let one = graph.number(1.0, &Float64);
        let shifted = graph.compute(value, Arithmetic::Add, one);
        graph.call("ln", &[shifted])
    });
    let error = graph.compute(actual, Arithmetic::Subtract, predicted);
    match formula {
        Formula::MeanAbsolute | Formula::MedianAbsolute => graph.call("abs", &[error]),
        _ => graph.compute(error, Arithmetic::Multiply, error),
    }
}

fn first_if_paired(graph: &mut Graph, pair: &[NodeId]) -> NodeId {
    let (first, is_alone) = (graph.cast(pair[0], Float64), graph.is_null(pair[1]));
    let is_paired = graph.add(Op::Not, &[is_alone], Boolean);
    graph.only_if(is_paired, first)
}

fn null_for_nan(graph: &mut Graph, score: &[NodeId]) -> NodeId {
    let score = graph.cast(score[0], Float64);
    let key = graph.add(Op::FloatKey, &[score], Int64);
    first_if_paired(graph, &[score, key])
}

impl Calls<'_> {
    /// A function that the session was given wins over ours.
    fn ours(&self, expr: &Expr) -> Option<Ours> {
        let Expr::Function(Function { name, args: FunctionArguments::List(_), .. }) = expr else { return None };
        let [only] = &name.0[..] else { return None };
        let name = only.as_ident()?.value.to_ascii_lowercase();
        let ours = match name.strip_prefix("fit_") {
            Some(algorithm) => Ours::Fit(Algorithm::named(algorithm)?),
            None if name == "predict" => Ours::Predict,
            None => Ours::Metric(METRICS.iter().find(|metric| metric.name == name)?),
        };
        (!self.state.scalar_functions().contains_key(&name) && !self.state.aggregate_functions().contains_key(&name))
            .then_some(ours)
    }

    fn scalar(&mut self, like: &Function, function: Arc<ScalarUDF>, arguments: Vec<Expr>) -> Result<Expr> {
        self.state.register_udf(function.clone()).map(|_| scalar(like, function.name(), arguments))
    }

    fn aggregate(&mut self, like: &Function, function: AggregateUDF, arguments: Vec<Expr>) -> Result<Expr> {
        let call = calling(like, function.name(), arguments);
        self.state.register_udaf(Arc::new(function)).map(|_| call)
    }

    /// SQL's own aggregates of each row's error.
    fn errors(&mut self, call: &Function, name: &'static str, formula: Formula, pair: Vec<Expr>) -> Result<Expr> {
        let each = GraphFunction::udf(format!("({name})"), Some(name), move |graph, pair| error(formula, graph, pair));
        let each = self.scalar(call, each, pair.clone())?;
        let usual = calling(call, if formula == Formula::MedianAbsolute { "median" } else { "avg" }, vec![each]);
        Ok(match formula {
            Formula::RootMeanSquared => scalar(call, "sqrt", vec![usual]),
            Formula::R2 => {
                let actual =
                    self.scalar(call, GraphFunction::udf("(target)".into(), Some(name), first_if_paired), pair)?;
                let variance = self.aggregate(call, Variance::default().into(), vec![actual])?;
                let variance = scalar(call, "nullif", vec![variance, number("0")]);
                binary(number("1"), BinaryOperator::Minus, binary(usual, BinaryOperator::Divide, variance))
            }
            _ => usual,
        })
    }

    fn concordance(&mut self, call: &Function, name: &'static str, mut arguments: Vec<Expr>) -> Result<Expr> {
        match arguments.len() {
            2 => arguments.push(number("1")),
            3 => {}
            _ => return plan_err!("{name} is written {name}(time, prediction [, event])"),
        }
        let float = GraphFunction::udf("(float)".into(), Some(name), |graph, value| graph.cast(value[0], Float64));
        let floats =
            arguments.into_iter().map(|value| self.scalar(call, float.clone(), vec![value])).collect::<Result<_>>()?;
        self.aggregate(call, Concordance::new().into(), floats)
    }

    fn metric(
        &mut self,
        call: &Function,
        metric: &'static Metric,
        Arguments { mut positional, options }: Arguments,
    ) -> Result<Expr> {
        let (name, judgement) = (metric.name, Judgement::new(metric, options).map_err(external)?);
        match metric.form {
            Form::Concordance => return self.concordance(call, name, positional),
            _ if positional.len() != 2 => {
                return plan_err!("{name} takes the true value and the predicted one, as in {name}(y, p)");
            }
            Form::Errors(formula) => return self.errors(call, name, formula, positional),
            Form::Scores(_) => {
                let score = positional.split_off(1);
                positional.push(self.scalar(
                    call,
                    GraphFunction::udf("(score)".into(), Some(name), null_for_nan),
                    score,
                )?);
            }
            _ => {}
        }
        let result =
            self.aggregate(call, MetricFunction::new(judgement, call.over.is_some()).into(), positional.clone())?;
        if !matches!(metric.form, Form::Scores(Scoring::LogLoss)) {
            return Ok(result);
        }
        let bound = |extreme, op, limit| binary(calling(call, extreme, positional[1..].to_vec()), op, number(limit));
        let condition = binary(
            bound("min", BinaryOperator::GtEq, "0"),
            BinaryOperator::And,
            bound("max", BinaryOperator::LtEq, "1"),
        );
        let [case_token, end_token] = [(); 2].map(|()| AttachedToken::empty());
        Ok(Expr::Case {
            case_token,
            end_token,
            operand: None,
            conditions: vec![ast::CaseWhen { condition, result }],
            else_result: None,
        })
    }

    fn resolve(&mut self, call: &Function, ours: Ours) -> Result<Expr> {
        let (name, FunctionArguments::List(list)) = (call.name.to_string(), &call.args) else {
            unreachable!("ours have lists")
        };
        if list.duplicate_treatment == Some(DuplicateTreatment::Distinct)
            || !list.clauses.is_empty()
            || !call.within_group.is_empty()
        {
            return plan_err!("{name} takes no DISTINCT, ORDER BY or other clause among its arguments");
        }
        let arguments = Arguments::read(&name, list.args.clone(), &*self.state)?;
        let names = Vec::from_iter(arguments.positional.iter().map(column_name));
        match ours {
            Ours::Metric(metric) => self.metric(call, metric, arguments),
            Ours::Fit(algorithm) => {
                let mut fitted = Call::new(algorithm.name(), arguments.options).map_err(external)?;
                // The arguments' types are not known yet, and a formula takes each as a Float64.
                if let Some(formula) = planning::Formula::read(&mut fitted)? {
                    let columns = Vec::from_iter(names.iter().flatten().map(|name| Field::new(name, Float64, true)));
                    formula.lower(&mut fitted, &Schema::new(columns), &*self.state)?;
                }
                let fit = Fit::new(fitted, names)?;
                self.aggregate(call, fit.into(), arguments.positional)
            }
            Ours::Predict if names.len() < 2 || call.over.is_some() || call.filter.is_some() => {
                plan_err!(
                    "in an expression, predict takes a model from fit_<algorithm> and its features; PREDICT(m, t) goes after FROM"
                )
            }
            Ours::Predict => {
                Options::check("predict", &[], arguments.options).map_err(external)?;
                self.scalar(call, Arc::new(Predict::new(names[1..].to_vec()).into()), arguments.positional)
            }
        }
    }
}

impl VisitorMut for Calls<'_> {
    type Break = DataFusionError;

    /// A column is named as it was written.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<DataFusionError> {
        for item in &mut select.projection {
            if let SelectItem::UnnamedExpr(expr) = item
                && ast::visit_expressions(expr, |part| {
                    self.ours(part).map_or(ControlFlow::Continue(()), ControlFlow::Break)
                })
                .is_break()
            {
                *item =
                    SelectItem::ExprWithAlias { alias: Ident::with_quote('"', expr.to_string()), expr: expr.clone() };
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        self.depth += usize::from(self.ours(expr).is_some());
        match self.depth > MOST_NESTING {
            true => ControlFlow::Break(DataFusionError::Plan(format!(
                "metrics and models are nested over {MOST_NESTING} deep in one expression"
            ))),
            false => ControlFlow::Continue(()),
        }
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        if let (Some(ours), Expr::Function(call)) = (self.ours(expr), &*expr) {
            self.depth -= 1;
            *expr = self.resolve(call, ours).map_or_else(ControlFlow::Break, ControlFlow::Continue)?;
        }
        ControlFlow::Continue(())
    }
}

//! Lowers GROUP BY.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType::{self, Decimal128, Float32, Float64, Int64, UInt64};
use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::ScalarValue;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use warpframe_kernels::relational::{Aggregation, Function, Measure};
use warpframe_models::metrics::Form;

use super::{Expr, Lowered, Values, listed};
use crate::aggregates::MetricFunction;
use crate::expressions::Unlowerable;
use crate::operators::{Relational, Rows, Work};

/// DataFusion plans an aggregation in two stages, of which the first has the expressions.
pub(super) fn first_stage(stage: &AggregateExec) -> Option<&AggregateExec> {
    let mut below = stage.input();
    while stage.mode().input_mode() != AggregateInputMode::Raw {
        match below.downcast_ref() {
            Some(earlier) => return first_stage(earlier),
            None => below = below.children().first()?,
        }
    }
    Some(stage)
}

pub(super) fn literal(expr: &Expr, to: &DataType) -> Option<ScalarValue> {
    expr.downcast_ref::<Literal>()?.value().cast_to(to).ok()
}

/// The function, and those of its arguments that vary.
pub(super) fn function(call: &AggregateFunctionExpr, values: &Values) -> Lowered<(Function, Vec<Expr>)> {
    let (name, mut arguments) = (call.fun().name(), call.expressions());
    let types = arguments.iter().map(|argument| argument.data_type(values.schema)).collect::<Result<Vec<_>, _>>()?;
    let are_numbers = types.iter().all(DataType::is_numeric);
    let function = match (name, &types[..]) {
        ("count", [_, ..]) => Some(Function::Count),
        ("sum", [Int64 | UInt64 | Float64 | Decimal128(..)]) => Some(Function::Sum),
        ("avg", [Float64 | Decimal128(..)]) => Some(Function::Mean),
        ("min", [_]) => Some(Function::Least),
        ("max", [_]) => Some(Function::Most),
        ("median", [Float32 | Float64 | Decimal128(..)]) => Some(Function::Median),
        (crate::aggregates::VARIANCE, [_]) => Some(Function::Covariance { of_sample: false }),
        ("var" | "var_pop", [_]) | ("covar_samp" | "covar_pop", [_, _]) if are_numbers => {
            Some(Function::Covariance { of_sample: !name.ends_with("pop") })
        }
        ("stddev" | "stddev_pop", [_]) if are_numbers => Some(Function::Deviation { of_sample: name == "stddev" }),
        ("corr", [_, _]) if are_numbers => Some(Function::Correlation),
        ("percentile_cont", [Float32 | Float64, _]) => {
            match arguments.pop().and_then(|level| literal(&level, &Float64)) {
                Some(ScalarValue::Float64(Some(level @ 0.0..=1.0))) => {
                    let descends = call.order_bys().first().is_some_and(|key| key.options.descending);
                    Some(Function::Quantile(if descends { 1.0 - level } else { level }))
                }
                _ => None,
            }
        }
        _ => None,
    };
    let missing = || Unlowerable(format!("there is no kernel for {name}({})", listed(&types).trim_matches(['[', ']'])));
    Ok((function.ok_or_else(missing)?, arguments))
}

/// The measures that make up DataFusion's state of a call, for another machine to merge.
fn state_of(call: &AggregateFunctionExpr, measure: Measure) -> Lowered<Vec<Measure>> {
    let part = |function, state: &FieldRef| Measure { function, returns: state.data_type().clone(), ..measure.clone() };
    match (measure.function, &call.state_fields()?[..]) {
        (Function::Count | Function::Sum | Function::Least | Function::Most, [state]) if !measure.distinct => {
            Ok(vec![part(measure.function, state)])
        }
        (Function::Mean, [count, sum]) if !measure.distinct => {
            Ok(vec![part(Function::Count, count), part(Function::Sum, sum)])
        }
        _ => Err(Unlowerable(format!("there is no kernel for a part of {}", call.name()))),
    }
}

pub(super) fn lower(stage: &AggregateExec, gives_states: bool) -> Lowered<Relational> {
    let (schema, keys, mut measures) = (stage.input().schema(), stage.group_expr().expr(), Vec::new());
    if stage.group_expr().has_grouping_set() {
        return Err(Unlowerable("there is no kernel for grouping sets".into()));
    }
    let mut values = Values::new(&schema);
    keys.iter().try_for_each(|(key, _)| values.key(key).map(drop))?;
    for (call, filter) in stage.aggr_expr().iter().zip(stage.filter_expr()) {
        let metric = call.fun().inner().downcast_ref::<MetricFunction>().map(|metric| &metric.judgement);
        let (function, arguments) = match metric.map(|judgement| judgement.metric.form) {
            Some(Form::Scores(scoring)) => (Function::Scored(scoring), call.expressions()),
            Some(_) => (Function::Judged, call.expressions()),
            None => function(call, &values)?,
        };
        let argument = |argument: &Expr| {
            let value = if metric.is_some() { values.comparable(argument)? } else { values.lower(argument)? };
            values.filtered(value, filter.as_ref()).map(|value| values.output(value))
        };
        let arguments = arguments.iter().map(argument).collect::<Lowered<_>>()?;
        let measure = Measure {
            function,
            arguments,
            distinct: call.is_distinct(),
            returns: call.field().data_type().clone(),
            judge: metric.map(|judgement| Arc::new(judgement.clone()) as _),
        };
        measures.extend(if gives_states { state_of(call, measure)? } else { vec![measure] });
    }
    let details = format!(
        "by={}, measures={}",
        listed(keys.iter().map(|key| &key.1)),
        listed(stage.aggr_expr().iter().map(|call| call.name()))
    );
    let rows = Rows::new(None, values.program(), "aggregate".into());
    Ok(Relational { work: Work::Aggregate(Aggregation { keys: keys.len(), measures }, rows), details })
}

//! Lowers window functions.

use std::sync::Arc;

use datafusion::arrow::array::{Int64Array, new_null_array};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNano};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{WindowFrameBound, WindowFrameUnits};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::window::{PlainAggregateWindowExpr, SlidingAggregateWindowExpr, StandardWindowExpr};
use datafusion::physical_plan::WindowExpr;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec, WindowUDFExpr};
use warpframe_kernels::program::{Op, tick_nanoseconds};
use warpframe_kernels::relational::{Bound, Function, Window, WindowFunction};

use super::aggregate::{function, literal};
use super::{Lowered, Plan, Values, listed};
use crate::expressions::Unlowerable;
use crate::operators::{Relational, Work};

const DAY_NANOSECONDS: i128 = 86_400_000_000_000;

/// How many of the key's units an offset of RANGE is, if that is a whole number and the same for every row.
fn units(offset: &ScalarValue, key: &DataType) -> Option<i64> {
    match *offset {
        ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano { months: 0, days, nanoseconds })) => {
            let has_short_days =
                matches!(key, DataType::Timestamp(_, Some(zone)) if &**zone != "UTC" && !zone.starts_with(['+', '-']));
            let (length, tick) =
                (i128::from(days) * DAY_NANOSECONDS + i128::from(nanoseconds), i128::from(tick_nanoseconds(key)?));
            i64::try_from(length / tick).ok().filter(|_| length % tick == 0 && !(has_short_days && days != 0))
        }
        _ if key.is_integer() => i64::try_from(offset.cast_to(&DataType::Int64).ok()?).ok(),
        _ => None,
    }
}

fn bound(call: &dyn WindowExpr, bound: &WindowFrameBound, values: &Values) -> Option<Bound> {
    let counts_rows = call.get_window_frame().units == WindowFrameUnits::Rows;
    let (offset, sign) = match bound {
        WindowFrameBound::CurrentRow => return Some(if counts_rows { Bound::Rows(0) } else { Bound::Peers }),
        WindowFrameBound::Preceding(offset) => (offset, -1),
        WindowFrameBound::Following(offset) => (offset, 1),
    };
    match (call.get_window_frame().units, call.order_by()) {
        _ if offset.is_null() => Some(Bound::Rows(sign * i64::MAX)),
        (WindowFrameUnits::Rows, _) => Some(Bound::Rows(sign * units(offset, &DataType::Int64)?)),
        (WindowFrameUnits::Range, [key]) => {
            Some(Bound::Values(units(offset, &key.expr.data_type(values.schema).ok()?)?.checked_mul(sign)?))
        }
        _ => None,
    }
}

fn of_position(call: &WindowUDFExpr, values: &mut Values) -> Lowered<Option<WindowFunction>> {
    Ok(Some(match (call.fun().name(), call.args()) {
        ("row_number", _) => WindowFunction::RowNumber,
        ("rank", _) => WindowFunction::Rank,
        ("dense_rank", _) => WindowFunction::DenseRank,
        // Nothing else tells of IGNORE NULLS.
        (name @ ("lag" | "lead"), [value, rest @ ..]) if !format!("{call:?}").contains("ignore_nulls: true") => {
            let value = values.lower(value)?;
            let data_type = values.graph.data_type(value).clone();
            let rows = rest.first().map_or(Some(1), |rows| i64::try_from(literal(rows, &DataType::Int64)?).ok());
            let otherwise = rest
                .get(1)
                .map_or(Some(new_null_array(&data_type, 1)), |given| literal(given, &data_type)?.to_array().ok());
            let Some((rows, otherwise)) = rows.zip(otherwise) else { return Ok(None) };
            let (offset, otherwise) =
                (if name == "lag" { rows.saturating_neg() } else { rows }, values.graph.literal(otherwise));
            WindowFunction::Shift { value: values.output(value), offset, otherwise: values.output(otherwise) }
        }
        _ => return Ok(None),
    }))
}

fn of_frame(call: &dyn WindowExpr, values: &mut Values) -> Lowered<Option<WindowFunction>> {
    let plain = call.as_any().downcast_ref().map(PlainAggregateWindowExpr::get_aggregate_expr);
    let aggregate = plain.or(call.as_any().downcast_ref().map(SlidingAggregateWindowExpr::get_aggregate_expr));
    // Nothing else tells of a FILTER.
    let Some(aggregate) =
        aggregate.filter(|aggregate| !aggregate.is_distinct() && !format!("{call:?}").contains("filter: Some"))
    else {
        return Ok(None);
    };
    let ((function, arguments), frame) = (function(aggregate, values)?, call.get_window_frame());
    let ends = [&frame.start_bound, &frame.end_bound].map(|end| bound(call, end, values));
    let (
        Function::Count | Function::Sum | Function::Mean | Function::Least | Function::Most,
        [value],
        [Some(start), Some(end)],
    ) = (function, &arguments[..], ends)
    else {
        return Ok(None);
    };
    let mut value = values.lower(value)?;
    if function == Function::Count {
        let graph = &mut values.graph;
        let is_null = graph.add(Op::IsNull, &[value], DataType::Boolean);
        let [null, one] = [None, Some(1)].map(|count| graph.literal(Arc::new(Int64Array::from(vec![count]))));
        value = graph.choose(is_null, null, one);
    }
    Ok(Some(WindowFunction::Fold {
        function,
        value: values.output(value),
        frame: [start, end],
        returns: aggregate.field().data_type().clone(),
    }))
}

/// The calls share their PARTITION BY and ORDER BY.
fn window(calls: &[Arc<dyn WindowExpr>], mut values: Values) -> Lowered<Window> {
    let options = SortOptions { descending: false, nulls_first: false };
    let partition = calls[0].partition_by().iter().map(|key| PhysicalSortExpr::new(key.clone(), options));
    let keys = partition
        .chain(calls[0].order_by().iter().cloned())
        .map(|key| values.sort_key(&key))
        .collect::<Lowered<_>>()?;
    let function = |call: &Arc<dyn WindowExpr>| {
        let standard = call.as_any().downcast_ref::<StandardWindowExpr>();
        let found = match standard.and_then(|call| call.get_standard_func_expr().as_any().downcast_ref()) {
            Some(call) => of_position(call, &mut values)?,
            None => of_frame(&**call, &mut values)?,
        };
        found.ok_or_else(|| Unlowerable(format!("there is no kernel for {}", call.name())))
    };
    let functions = calls.iter().map(function).collect::<Lowered<_>>()?;
    Ok(Window { values: values.program(), keys, partition_keys: calls[0].partition_by().len(), functions })
}

pub(super) fn lower(plan: &Plan) -> Option<Lowered<Relational>> {
    let calls = plan
        .downcast_ref()
        .map(BoundedWindowAggExec::window_expr)
        .or(plan.downcast_ref().map(WindowAggExec::window_expr))?;
    let (schema, details) =
        (plan.children()[0].schema(), format!("calls={}", listed(calls.iter().map(|call| call.name()))));
    let alike = calls.chunk_by(|a, b| a.partition_by() == b.partition_by() && a.order_by() == b.order_by());
    let windows = alike.map(|calls| window(calls, Values::new(&schema))).collect::<Lowered<_>>();
    Some(windows.map(|windows| Relational { work: Work::Windows(windows), details }))
}

//! The measures that sort each group: medians and quantiles, and the extremes of strings and wide decimals.

use std::sync::Arc;

use arrow::array::Float64Array;
use arrow::compute::SortOptions;
use arrow::datatypes::DataType::{self, Float64, Int64, UInt32};

use super::accumulate::Fold;
use super::aggregate::{Function, Measure, Work};
use super::sheet::Sheet;
use super::sort;
use crate::Result;
use crate::column::Starts;
use crate::column::{DeviceColumn, Indices};
use crate::program::Arithmetic::{Add, Divide, Multiply, Subtract};
use crate::program::{Comparison, NodeId, Op};

/// DataFusion cuts the weight of the upper neighbour to so many parts.
const WEIGHT_PARTS: i64 = 1_000_000;

/// The values that count, by group and then in ascending order.
fn sorted(work: &mut Work, node: NodeId) -> Result<DeviceColumn> {
    let (gpu, values) = (work.site.gpu, work.values(&[node])?.remove(0));
    let mut sheet = Sheet::new(work.rows.batch.rows);
    let value = sheet.column(values.clone());
    let mut counts = sheet.is_not_null(value);
    if let Some(mask) = work.grouping.mask.clone().map(|mask| sheet.column(mask)) {
        counts = sheet.logic(Op::And, &[counts, mask]);
    }
    let rows = Indices::where_true(gpu, &sheet.run_one(work.site, counts)?, sheet.batch.rows)?;
    let values = rows.of_column(gpu, &DeviceColumn { validity: None, ..values })?;
    let keys =
        [rows.of_indices(gpu, &work.numbers()?)?.column, values.clone()].map(|key| (key, SortOptions::default()));
    sort::order(gpu, keys.into(), rows.count)?.of_column(gpu, &values)
}

pub(super) fn find(work: &mut Work, measure: &Measure, node: NodeId) -> Result<NodeId> {
    let (site, sorted, count) = (work.site, sorted(work, node)?, work.fold(node, Fold::Count));
    work.run_folds()?;
    let (groups, returns) = (&mut work.groups, &measure.returns);
    let narrow_count = groups.graph.cast(count, UInt32);
    let starts = Starts::of(site.gpu, &groups.run_one(site, narrow_count)?.values, groups.batch.rows)?;
    let start = groups.column(DeviceColumn::new(&Int64, starts.sums.into(), None)?);

    let level = match measure.function {
        Function::Least => 0.0,
        Function::Most => 1.0,
        Function::Quantile(level) => level,
        _ => 0.5,
    };
    let (level, one) = (groups.graph.literal(Arc::new(Float64Array::from(vec![level]))), groups.integer(1));
    let last = groups.compute(count, Subtract, one);
    let place = groups.compute(level, Multiply, last);
    let [below, above] = ["floor", "ceil"].map(|rounding| groups.call(rounding, &[place], &Float64));
    let mut neighbour = |offset: NodeId| -> Result<NodeId> {
        let position = groups.compute(start, Add, offset);
        let position = groups.graph.cast(position, UInt32);
        let position = groups.only_above(count, 0, position);
        let positions = Indices { column: groups.run_one(site, position)?, count: groups.batch.rows };
        Ok(groups.column(positions.of_column(site.gpu, &sorted)?))
    };
    let (low, high) = (neighbour(below)?, neighbour(above)?);
    let between = match (measure.function, returns) {
        (Function::Median, &DataType::Decimal128(_, scale)) => {
            let (sum, two) = (groups.call("+", &[low, high], &DataType::Decimal128(38, scale)), groups.integer(2));
            groups.mean(sum, two, returns)
        }
        (Function::Median, _) => {
            let (sum, two) = (groups.compute(low, Add, high), groups.integer(2));
            groups.compute(sum, Divide, two)
        }
        (Function::Quantile(_), _) => {
            let (fraction, parts) = (groups.compute(place, Subtract, below), groups.integer(WEIGHT_PARTS));
            let scaled = groups.compute(fraction, Multiply, parts);
            let (whole, [low, high]) =
                (groups.call("floor", &[scaled], &Float64), [low, high].map(|end| groups.graph.cast(end, Float64)));
            let (weight, gap) = (groups.compute(whole, Divide, parts), groups.compute(high, Subtract, low));
            let step = groups.compute(gap, Multiply, weight);
            groups.compute(low, Add, step)
        }
        _ => low,
    };
    let (is_exact, [low, between]) = (
        groups.graph.compare(Comparison::Equal, below, above),
        [low, between].map(|node| groups.graph.cast(node, returns.clone())),
    );
    Ok(groups.graph.choose(is_exact, low, between))
}

//! Variance, covariance and correlation, from the distances to each group's mean, so that a large offset costs no digits.

use arrow::datatypes::DataType::{Boolean, Float64};

use super::accumulate::Fold;
use super::aggregate::{Function, Work};
use crate::Result;
use crate::program::Arithmetic::{Divide, Multiply, Subtract};
use crate::program::{NodeId, Op};

/// The one or two arguments are Float64, and NULL in the same rows.
pub(super) fn find(work: &mut Work, function: Function, arguments: &[NodeId]) -> Result<NodeId> {
    let (site, count, last) = (work.site, work.count(arguments[0]), arguments.len() - 1);
    let sums: Vec<NodeId> = arguments.iter().map(|&node| work.fold(node, Fold::Sum(Float64))).collect();
    work.run_folds()?;
    let means: Vec<NodeId> = sums.iter().map(|&sum| work.groups.compute(sum, Divide, count)).collect();
    let (numbers, mut distances) = (work.numbers()?, Vec::new());
    for (&node, mean) in arguments.iter().zip(work.groups.run(site, &means)?) {
        // Where all rows are left out, their group does not exist.
        let mean = if work.grouping.count == 0 { node } else { work.rows.column(numbers.of_column(site.gpu, &mean)?) };
        distances.push(work.rows.compute(node, Subtract, mean));
    }
    // The means were rounded, which the sums of the distances make up for.
    let moment = |work: &mut Work, a: usize, b: usize| {
        let product = work.rows.compute(distances[a], Multiply, distances[b]);
        let [products, of_a, of_b] =
            [product, distances[a], distances[b]].map(|node| work.fold(node, Fold::Sum(Float64)));
        let offsets = work.groups.compute(of_a, Multiply, of_b);
        let offset = work.groups.compute(offsets, Divide, count);
        let moment = work.groups.compute(products, Subtract, offset);
        if a == b { work.groups.call("abs", &[moment], &Float64) } else { moment }
    };
    let shared = moment(work, 0, last);
    let result = if let Function::Covariance { of_sample } | Function::Deviation { of_sample } = function {
        let groups = &mut work.groups;
        let lost = groups.integer(of_sample.into());
        let freedom = groups.compute(count, Subtract, lost);
        let mut spread = groups.compute(shared, Divide, freedom);
        if matches!(function, Function::Deviation { .. }) {
            spread = groups.call("sqrt", &[spread], &Float64);
        }
        groups.only_above(freedom, 0, spread)
    } else {
        let (squares, groups) = ([moment(work, 0, 0), moment(work, last, last)], &mut work.groups);
        let [a, b] = squares.map(|square| groups.call("sqrt", &[square], &Float64));
        let scale = groups.compute(a, Multiply, b);
        let (correlation, is_flat) = (groups.compute(shared, Divide, scale), groups.call("iszero", &[scale], &Boolean));
        // DataFusion's is NaN where both sums are, and NULL where one is.
        let [a, b] = [sums[0], sums[last]].map(|sum| groups.call("isnan", &[sum], &Boolean));
        let one_is_nan = groups.graph.compare(crate::program::Comparison::NotEqual, a, b);
        let is_undefined = groups.logic(Op::Or, &[is_flat, one_is_nan]);
        let is_defined = groups.logic(Op::Not, &[is_undefined]);
        let correlation = groups.graph.only_if(is_defined, correlation);
        groups.only_above(count, 0, correlation)
    };
    work.run_folds().map(|()| result)
}

//! The twins of ranking.rs. The columns are Float64 scores, and whether each row is positive; neither has a NULL.

use arrow::compute::SortOptions;
use arrow::datatypes::DataType::{Float64, Int64, UInt32};

use super::accumulate::{Fold, Grouping};
use super::learning::as_floats;
use super::sheet::Sheet;
use super::{Site, sort};
use crate::Result;
use crate::column::{DeviceColumn, Indices, Starts};
use crate::program::Arithmetic::{Add, Divide, Multiply, Subtract};
use crate::program::{Comparison, NodeId, Op};
use crate::ranking::{Steps, surprise};

/// A row for each run of equal scores in a group, from the greatest down.
struct Runs {
    sheet: Sheet,
    score: NodeId,
    groups: Option<Indices>,
    /// Float64 counts of the positives and of the others: in the run, and from the group's start to its end.
    own: [NodeId; 2],
    so_far: [NodeId; 2],
}

impl Sheet {
    fn gathered(&mut self, site: Site, table: &DeviceColumn, position: NodeId) -> Result<NodeId> {
        let position = self.graph.cast(position, UInt32);
        let positions = Indices { column: self.run_one(site, position)?, count: self.batch.rows };
        Ok(self.column(positions.of_column(site.gpu, table)?))
    }

    fn positions(&mut self, site: Site) -> Result<NodeId> {
        let positions = self.column(Indices::runs(site.gpu, 0, self.batch.rows, 1, 1)?.column);
        Ok(self.graph.cast(positions, Int64))
    }

    /// For each row the Int64 sum of a node over the rows before it, and then the total.
    fn sums_before(&mut self, site: Site, counts: NodeId) -> Result<DeviceColumn> {
        let counts = self.graph.cast(counts, UInt32);
        DeviceColumn::new(
            &Int64,
            Starts::of(site.gpu, &self.run_one(site, counts)?.values, self.batch.rows)?.sums.into(),
            None,
        )
    }
}

fn runs(site: Site, [scores, hits]: [DeviceColumn; 2], count: usize, grouping: &Grouping) -> Result<Runs> {
    let (gpu, scores) = (site.gpu, DeviceColumn { validity: None, ..scores });
    let keys = grouping.numbers.iter().map(|numbers| (numbers.column.clone(), SortOptions::default()));
    let order = sort::order(gpu, keys.chain([(scores.clone(), SortOptions::default().desc())]).collect(), count)?;
    let (scores, mut rows) = (order.of_column(gpu, &scores)?, Sheet::new(count));
    let numbers = grouping.numbers.as_ref().map(|numbers| order.of_indices(gpu, numbers)).transpose()?;

    let (position, [one, last]) = (rows.positions(site)?, [1, count as i64 - 1].map(|value| rows.integer(value)));
    let next = rows.compute(position, Add, one);
    let (next, mut is_last) =
        (rows.call("least", &[next, last], &Int64), rows.graph.compare(Comparison::Equal, position, last));
    for key in [&scores].into_iter().chain(numbers.iter().map(|numbers| &numbers.column)) {
        let (own, following) = (rows.column(key.clone()), rows.gathered(site, key, next)?);
        let differs = rows.graph.compare(Comparison::NotEqual, own, following);
        is_last = rows.logic(Op::Or, &[is_last, differs]);
    }
    let (lasts, hit) =
        (Indices::where_true(gpu, &rows.run_one(site, is_last)?, count)?, rows.column(order.of_column(gpu, &hits)?));
    let hits_before = rows.sums_before(site, hit)?;
    let (mut groups, sizes) =
        (Sheet::new(grouping.count), grouping.fold(site, &rows, &[(one, Fold::Count)])?.remove(0));
    let sizes = groups.column(sizes);
    let group_starts = groups.sums_before(site, sizes)?;

    let mut sheet = Sheet::new(lasts.count);
    let (run, [zero, one]) = (sheet.positions(site)?, [0, 1].map(|value| sheet.integer(value)));
    let (last, earlier) = (sheet.column(lasts.column.clone()), sheet.compute(run, Subtract, one));
    let (end, earlier) = (sheet.compute(one, Add, last), sheet.call("greatest", &[earlier, zero], &Int64));
    let earlier_last = sheet.gathered(site, &lasts.column, earlier)?;
    let (start, is_first) = (sheet.compute(one, Add, earlier_last), sheet.graph.compare(Comparison::Equal, run, zero));
    let start = sheet.graph.choose(is_first, zero, start);
    let groups = numbers.map(|numbers| lasts.of_indices(gpu, &numbers)).transpose()?;
    let group = groups.as_ref().map_or(zero, |groups| sheet.column(groups.column.clone()));
    let (group_start, hits_by_end) =
        (sheet.gathered(site, &group_starts, group)?, sheet.gathered(site, &hits_before, end)?);
    let mut counts_from = |start: NodeId| -> Result<[NodeId; 2]> {
        let (before, all) = (sheet.gathered(site, &hits_before, start)?, sheet.compute(end, Subtract, start));
        let hits = sheet.compute(hits_by_end, Subtract, before);
        Ok([hits, sheet.compute(all, Subtract, hits)].map(|count| sheet.graph.cast(count, Float64)))
    };
    let (own, so_far) = (counts_from(start)?, counts_from(group_start)?);
    Ok(Runs { score: sheet.column(lasts.of_column(gpu, &scores)?), sheet, groups, own, so_far })
}

pub(crate) fn steps(site: Site, columns: [DeviceColumn; 2], count: usize) -> Result<Steps> {
    let Runs { sheet, score, so_far: [positives, negatives], .. } = runs(site, columns, count, &Grouping::whole())?;
    let mut found = as_floats(site, sheet.run(site, &[negatives, positives, score])?, sheet.batch.rows)?;
    let mut next = || found.pop().unwrap_or_default();
    Ok(Steps { thresholds: next(), positives: next(), negatives: next() })
}

/// Each group's sum of the first node over the product of its sums of the others; NULL where that is 0.
fn ratios(site: Site, grouping: &Grouping, rows: &Sheet, fractions: &[&[NodeId]]) -> Result<Vec<DeviceColumn>> {
    let folds = Vec::from_iter(fractions.concat().into_iter().map(|node| (node, Fold::Sum(Float64))));
    let (mut sums, mut groups) = (grouping.fold(site, rows, &folds)?.into_iter(), Sheet::new(grouping.count));
    let ratio = |nodes: &&[NodeId]| {
        let parts = Vec::from_iter(sums.by_ref().take(nodes.len()).map(|sum| groups.column(sum)));
        let divisor = parts[2..].iter().fold(parts[1], |product, &factor| groups.compute(product, Multiply, factor));
        let (ratio, zero) = (groups.compute(parts[0], Divide, divisor), groups.graph.number(0.0, &Float64));
        let is_defined = groups.graph.compare(Comparison::Greater, divisor, zero);
        groups.graph.only_if(is_defined, ratio)
    };
    let ratios = Vec::from_iter(fractions.iter().map(ratio));
    groups.run(site, &ratios)
}

/// Each group's ROC AUC, and its average precision.
pub(super) fn areas(
    site: Site,
    columns: [DeviceColumn; 2],
    count: usize,
    grouping: &Grouping,
) -> Result<Vec<DeviceColumn>> {
    let Runs { mut sheet, groups, own: [hits, misses], so_far: [positives, negatives], .. } =
        runs(site, columns, count, grouping)?;
    let two = sheet.integer(2);
    let (half, seen) = (sheet.compute(hits, Divide, two), sheet.compute(positives, Add, negatives));
    let (height, precision) = (sheet.compute(positives, Subtract, half), sheet.compute(positives, Divide, seen));
    let (area, precisions) = (sheet.compute(misses, Multiply, height), sheet.compute(hits, Multiply, precision));
    let by_group = Grouping { mask: None, numbers: groups, count: grouping.count };
    ratios(site, &by_group, &sheet, &[&[area, hits, misses], &[precisions, hits]])
}

pub(crate) fn areas_of_all(site: Site, columns: [DeviceColumn; 2], count: usize) -> Result<[Option<f64>; 2]> {
    use arrow::array::AsArray;
    let found = crate::column::Batch {
        rows: 1,
        columns: areas(site, columns, count, &Grouping::whole())?.into_iter().map(Into::into).collect(),
    };
    let arrays = found.download(site.gpu)?.arrays()?;
    Ok([0, 1].map(|at| arrays[at].as_primitive::<arrow::datatypes::Float64Type>().iter().next().flatten()))
}

pub(super) fn mean_surprise(
    site: Site,
    columns: [DeviceColumn; 2],
    count: usize,
    grouping: &Grouping,
) -> Result<DeviceColumn> {
    let mut rows = Sheet::new(count);
    let ([probability, hit], one) = (columns.map(|column| rows.column(column)), rows.graph.number(1.0, &Float64));
    let opposite = rows.compute(one, Subtract, probability);
    let own = rows.graph.choose(hit, probability, opposite);
    let surprise = surprise(&mut rows.graph, own);
    Ok(ratios(site, grouping, &rows, &[&[surprise, one]])?.remove(0))
}

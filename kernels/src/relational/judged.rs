//! Metrics as measures. The device counts each group's distinct labels, which are few, and the host judges those.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array};
use arrow::datatypes::{Int64Type, UInt32Type};

use super::accumulate::{Fold, Grouping};
use super::aggregate::{Function, Work};
use super::groups::Groups;
use crate::Result;
use crate::column::{Batch, DeviceColumn, Indices};
use crate::program::{NodeId, Op};
use crate::ranking::Scoring;

pub trait Judge: std::fmt::Debug + Send + Sync {
    /// A number for one group, from its distinct labels, or pairs of them, and how many rows have
    /// each. For [`Function::Scored`] it is the position of the positive label, or -1 if none is.
    fn judge(&self, labels: &[ArrayRef], counts: &[i64], is_grouped: bool) -> Result<Option<f64>>;
}

fn uploaded(work: &Work, array: ArrayRef) -> Result<DeviceColumn> {
    Batch::of_arrays(array.len(), [array]).upload(work.site.gpu)?.columns[0].device().cloned()
}

/// `nodes` are NULL together.
pub(super) fn find(work: &mut Work, function: Function, judge: &dyn Judge, nodes: &[NodeId]) -> Result<NodeId> {
    let (site, gpu, rows) = (work.site, work.site.gpu, work.rows.batch.rows);
    let mut counts = work.rows.is_not_null(nodes[0]);
    if let Some(mask) = work.grouping.mask.clone().map(|mask| work.rows.column(mask)) {
        counts = work.rows.logic(Op::And, &[mask, counts]);
    }
    let (mask, mut keys) = (work.rows.run_one(site, counts)?, work.values(nodes)?);
    let scores = matches!(function, Function::Scored(_)).then(|| keys.remove(1));
    keys.push(work.numbers()?.column);
    let Groups { numbers, firsts } = Groups::new(gpu, &keys, rows, Some(&mask))?;
    let by_label = Grouping { mask: Some(mask.clone()), numbers: Some(numbers.clone()), count: firsts.count };
    let one = work.rows.integer(1);
    let mut tally = firsts.of(gpu, keys.into_iter().map(Into::into).collect())?;
    tally.columns.extend(by_label.fold(site, &work.rows, &[(one, Fold::Count)])?.into_iter().map(Into::into));

    let tally = tally.download(gpu)?.arrays()?;
    let [labels @ .., groups, counts] = &tally[..] else { unreachable!("both were added above") };
    let (groups, counts) = (groups.as_primitive::<UInt32Type>().values(), counts.as_primitive::<Int64Type>().values());
    let mut order = Vec::from_iter(0..firsts.count as u32);
    order.sort_by_key(|&label| groups[label as usize]);
    let (mut verdicts, mut is_positive) = (vec![None; work.grouping.count], vec![false; order.len().max(1)]);
    for own in order.chunk_by(|&a, &b| groups[a as usize] == groups[b as usize]) {
        let labels = arrow::compute::take_arrays(labels, &arrow::array::UInt32Array::from(own.to_vec()), None)?;
        let counts = Vec::from_iter(own.iter().map(|&label| counts[label as usize]));
        let verdict = judge.judge(&labels, &counts, work.grouping.numbers.is_some())?;
        verdicts[groups[own[0] as usize] as usize] = verdict;
        (0..)
            .zip(own)
            .for_each(|(position, &label)| is_positive[label as usize] = verdict == Some(f64::from(position)));
    }
    let verdicts = uploaded(work, Arc::new(Float64Array::from(verdicts)))?;
    let (Function::Scored(scoring), Some(scores)) = (function, scores) else { return Ok(work.groups.column(verdicts)) };

    let hits = numbers.of_column(gpu, &uploaded(work, Arc::new(BooleanArray::from(is_positive)))?)?;
    let kept = Indices::where_true(gpu, &mask, rows)?;
    let numbers = work.grouping.numbers.as_ref().map(|numbers| kept.of_indices(gpu, numbers)).transpose()?;
    let grouping = Grouping { mask: None, numbers, count: work.grouping.count };
    let columns = [kept.of_column(gpu, &scores)?, kept.of_column(gpu, &hits)?];
    let values = match scoring {
        Scoring::LogLoss => super::ranks::mean_surprise(site, columns, kept.count, &grouping)?,
        Scoring::RocAuc => super::ranks::areas(site, columns, kept.count, &grouping)?.remove(0),
        Scoring::AveragePrecision => super::ranks::areas(site, columns, kept.count, &grouping)?.remove(1),
    };
    let (verdicts, values) = (work.groups.column(verdicts), work.groups.column(values));
    let is_judged = work.groups.is_not_null(verdicts);
    Ok(work.groups.graph.only_if(is_judged, values))
}

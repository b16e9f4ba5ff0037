//! Trees' rows on the host.

mod histograms;
mod margins;
mod objective;
mod splits;

use arrow::array::ArrayRef;
use num_traits::Float;
use rayon::prelude::*;

pub(super) use histograms::{add_to_bin, combine};
use objective::HostObjective;
pub(super) use splits::{Evidence, Unslotted};

use super::spread::Tally;
use super::{
    BINS, BinNode, BinnedRows, Capacity, Level, Loss, MISSING_BIN, Measures, ResidualCount, Row, Split, Splits,
    TreeRows, TreeStart,
};
use super::{TreePart, ready};
use crate::column::Batch;
use crate::memory::Claim;
use crate::program::cpu::Evaluator;
use crate::program::{Program, Runtime};
use crate::simd::{Real, with_real};
use crate::watch::Watch;
use crate::{Device, Result};

/// Histograms are built for this many features at a time, which together fit in L1.
const GROUP: usize = 8;
const BINNING_ROWS: usize = 1024;
const MOVED_ROWS: usize = 16_384;
const HISTOGRAM_BYTES: usize = 512 << 20;
const FEW_ROWS: usize = 256;

/// For each feature and each pair of channels, the sums of each bin.
pub(super) type Histogram = Vec<[[i64; 2]; BINS]>;

pub(super) struct HostRows {
    /// A row's bins lie together, for the histograms.
    bins: Vec<u8>,
    stride: usize,
    /// And a feature's do, for moving rows.
    columns: Vec<Vec<u8>>,
    targets: Vec<f32>,
    /// Empty if all are 1.
    weights: Vec<f32>,
    margins: Vec<Vec<f32>>,
    /// For a softmax, each row's greatest margin and its sum of powers.
    normalizers: Vec<[f32; 2]>,
    objective: Option<HostObjective>,
    held_out: (u64, u32),
    channels: usize,
    counts_votes: bool,
    list: Vec<Row>,
    scratch: Vec<Row>,
    slots: Vec<Histogram>,
    _claim: Option<Claim>,
}

pub(super) fn capacity(features: usize, channels: usize, rows: usize) -> Capacity {
    let slot_bytes = features * channels.div_ceil(2) * size_of::<[[i64; 2]; BINS]>();
    Capacity { slots: (HISTOGRAM_BYTES.min((rows * features).max(64 << 20)) / slot_bytes).max(1), few_rows: FEW_ROWS }
}

/// `parts` have the program's outputs.
pub(super) fn sorted_values(program: &Program, parts: &[Vec<ArrayRef>]) -> Vec<Vec<f64>> {
    let sorted = |feature: usize| {
        let mut values: Vec<f64> = with_real!(program.output_type(feature), T => {
            parts.iter().flat_map(|part| T::slice(&part[feature])).map(|&x| Into::<f64>::into(x)).filter(|x| !x.is_nan()).collect()
        });
        values.sort_unstable_by(f64::total_cmp);
        values
    };
    (0..program.outputs.len()).into_par_iter().map(sorted).collect()
}

/// `cuts` ends with infinities. Several searches go in step, so that none waits for its loads.
fn find_bins<T: Real>(values: &[T], cuts: &[T; BINS], bins: &mut [u8]) {
    const SEARCHES: usize = 8;
    for (values, bins) in values.chunks(SEARCHES).zip(bins.chunks_mut(SEARCHES)) {
        let (values, mut found): ([T; SEARCHES], _) =
            (std::array::from_fn(|at| values[at.min(values.len() - 1)]), [0usize; SEARCHES]);
        for step in (0..BINS.ilog2()).rev().map(|power| 1 << power) {
            for (found, &x) in found.iter_mut().zip(&values) {
                *found += step * usize::from(cuts[(*found + step - 1) % BINS] < x);
            }
        }
        for ((bin, found), x) in bins.iter_mut().zip(found).zip(values) {
            *bin = if Float::is_nan(x) { MISSING_BIN } else { found } as u8;
        }
    }
}

impl HostRows {
    pub fn new(
        binning @ BinnedRows { programs, .. }: &BinnedRows,
        runtime: &Runtime,
        (batches, claim): (Vec<Batch>, Option<Claim>),
        objective: Option<(&Program, Batch)>,
        watch: &Watch,
    ) -> Result<HostRows> {
        let (rows, width) = (batches.iter().map(|batch| batch.rows).sum(), binning.cuts.len());
        let stride = width.next_multiple_of(GROUP);
        let (mut bins, mut columns) = (vec![0; rows * stride], Vec::from_iter((0..width).map(|_| vec![0; rows])));
        let (mut targets, mut weights) = (vec![0.0; rows], vec![0.0; if binning.has_weights() { rows } else { 0 }]);

        // Each block has its own part of every array, and a batch is freed with its last block.
        let (mut blocks, mut rest) = (Vec::new(), (&mut bins[..], &mut targets[..], &mut weights[..]));
        let mut column_rests: Vec<&mut [u8]> = columns.iter_mut().map(Vec::as_mut_slice).collect();
        let is_all_ready = batches.iter().all(|batch| batch.is_ready_for(&Device::Cpu));
        let [features, roles] = programs.each_ref().map(|program| Evaluator::new(program, &*runtime.functions));
        let mut batches = batches.into_iter().peekable();
        while let Some(batch) = batches.next() {
            let batch = std::sync::Arc::new(ready(batch, programs, &Device::Cpu)?);
            for first in (0..batch.rows).step_by(BINNING_ROWS) {
                let count = BINNING_ROWS.min(batch.rows - first);
                let parts: Vec<&mut [u8]> =
                    column_rests.iter_mut().filter_map(|rest| rest.split_off_mut(..count)).collect();
                let roles = [rest.1.split_off_mut(..count), rest.2.split_off_mut(..count)];
                blocks.push((
                    batch.clone(),
                    first..first + count,
                    rest.0.split_off_mut(..count * stride).unwrap_or_default(),
                    parts,
                    roles,
                ));
            }
            // Batches that come from disk are binned one at a time.
            if is_all_ready && batches.peek().is_some() {
                continue;
            }
            with_real!(programs[0].output_type(0), T => {
                let padded = |cuts: &Vec<f64>| std::array::from_fn(|at| T::of(cuts.get(at).copied().unwrap_or(f64::INFINITY)));
                let cuts: Vec<[T; BINS]> = binning.cuts.iter().map(padded).collect();
                blocks.par_drain(..).try_for_each(|(batch, rows, by_row, parts, places)| -> Result<()> {
                    watch.check()?;
                    for (feature, (values, part)) in features.block(&batch, rows.clone())?.iter().zip(parts).enumerate() {
                        find_bins(T::slice(values), &cuts[feature], part);
                        by_row[feature..].iter_mut().step_by(stride).zip(&*part).for_each(|(to, &bin)| *to = bin);
                    }
                    for (values, place) in roles.block(&batch, rows)?.iter().zip(places.into_iter().flatten()) {
                        place.copy_from_slice(f32::slice(values));
                    }
                    Ok(())
                })?
            });
        }
        Ok(HostRows {
            bins,
            stride,
            columns,
            targets,
            weights,
            margins: vec![vec![0.0; rows]; binning.margins],
            normalizers: vec![[0.0; 2]; if binning.margins > 1 && objective.is_none() { rows } else { 0 }],
            objective: objective.map(|(program, known)| HostObjective::new(program, runtime, known)),
            held_out: binning.held_out,
            channels: binning.channels,
            counts_votes: false,
            list: vec![Row::default(); rows],
            scratch: vec![Row::default(); rows],
            slots: Vec::new(),
            _claim: claim,
        })
    }

    fn evidence(&self) -> Evidence<'_> {
        Evidence { channels: self.channels, slots: &self.slots, unslotted: Unslotted::Rows(self) }
    }

    fn pairs(&self) -> usize {
        self.channels.div_ceil(2)
    }

    /// What a row adds to one pair of channels.
    #[inline(always)]
    fn addends(&self, row: &Row, pair: usize) -> [i64; 2] {
        let hessian = row.hessian as i64;
        let vote = |channel: usize| if channel == 0 || channel == row.gradient as usize + 1 { hessian } else { 0 };
        if self.counts_votes { [vote(2 * pair), vote(2 * pair + 1)] } else { [hessian, row.gradient as i64] }
    }

    /// Keeps each side's rows in their order, so that later reads of their bins go forward.
    fn move_rows(&mut self, level: &Level, splits: &mut [Split]) {
        let (mut list, mut scratch, mut done, mut nodes) = (&mut self.list[..], &mut self.scratch[..], 0, Vec::new());
        for (node, split) in level.nodes.iter().zip(splits) {
            let (gap, count) = (node.rows.begin as usize - done, node.rows.count());
            let [list, scratch] =
                [&mut list, &mut scratch].map(|rest| &mut rest.split_off_mut(..gap + count).unwrap_or_default()[gap..]);
            nodes.extend(self.columns.get(split.feature as usize).map(|column| (split, column, list, scratch)));
            done = node.rows.end as usize;
        }
        nodes.into_par_iter().for_each(|(split, column, list, scratch)| {
            // The left rows go to the front of each part's scratch, and the right ones to its back.
            let part = |(rows, scratch): (&[Row], &mut [Row])| {
                let (mut left, mut right) = (0, rows.len());
                for row in rows {
                    let goes_left = usize::from(split.goes_left(column[row.index as usize].into()));
                    (scratch[left], scratch[right - 1]) = (*row, *row);
                    (left, right) = (left + goes_left, right + goes_left - 1);
                }
                scratch[left..].reverse();
                left
            };
            if list.len() <= MOVED_ROWS {
                split.left_rows = part((list, scratch)) as u32;
                return list.copy_from_slice(scratch);
            }
            let lefts: Vec<usize> =
                list.par_chunks(MOVED_ROWS).zip(scratch.par_chunks_mut(MOVED_ROWS)).map(part).collect();
            split.left_rows = lefts.iter().sum::<usize>() as u32;
            let (left, right): (Vec<_>, Vec<_>) =
                scratch.chunks(MOVED_ROWS).zip(lefts).map(|(part, left)| part.split_at(left)).unzip();
            gather([left, right].concat(), list);
        });
    }
}

/// Copies the parts one after another to the start of `list`, in parallel.
fn gather(parts: Vec<&[Row]>, mut list: &mut [Row]) {
    let copies: Vec<_> = parts.into_iter().filter_map(|part| Some((list.split_off_mut(..part.len())?, part))).collect();
    copies.into_par_iter().for_each(|(to, part)| to.copy_from_slice(part));
}

impl TreeRows for HostRows {
    fn capacity(&self) -> Capacity {
        capacity(self.stride, self.channels, self.targets.len())
    }

    fn advance(&mut self, tree: &[BinNode], margin: usize) -> Result<()> {
        self.add_leaves(tree, margin);
        self.objective.iter_mut().for_each(|objective| objective.is_stale = true);
        Ok(())
    }

    fn measure(&mut self, loss: Loss) -> Result<Measures> {
        self.objective.iter_mut().try_for_each(|objective| objective.refresh(&self.margins))?;
        Ok(self.sum_measures(loss))
    }

    fn start_tree(&mut self, start: &TreeStart) -> Result<usize> {
        self.counts_votes = start.loss == Loss::Votes;
        Ok(self.list_rows(start))
    }

    fn grow(&mut self, level: &Level) -> Result<Splits> {
        self.build_histograms(level);
        let mut found = self.evidence().find_splits(level, &level.nodes);
        if level.moves_rows {
            self.move_rows(level, &mut found.splits);
        }
        Ok(found)
    }

    fn count_residuals(&mut self, count: &ResidualCount) -> Result<Vec<u64>> {
        Ok(self.weigh_residuals(count))
    }
}

impl TreePart for HostRows {
    fn features(&self) -> usize {
        self.columns.len()
    }

    fn tally(&mut self, level: &Level) -> Result<Tally> {
        self.build_histograms(level);
        Ok(self.evidence().tally(level))
    }

    fn divide(&mut self, level: &Level, splits: &mut [Split]) -> Result<()> {
        self.move_rows(level, splits);
        Ok(())
    }
}

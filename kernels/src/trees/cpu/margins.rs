//! The passes over all rows, between one tree and the next: margins, losses and gradients.

use std::ops::Range;

use rayon::prelude::*;

use super::{HostRows, gather};
use crate::simd::{Real, exp_of_negative, ln_one_plus, sum, vectorized};
use crate::trees::{BINS, BinNode, Loss, Measures, ResidualCount, Row, Sampling, TreeStart, draw, residual_key};

const BLOCK_ROWS: usize = 2048;
/// This many rows walk a tree in step.
const WALKS: usize = 8;
/// A Poisson step sees the curvature as if the margin were this much higher, so that it cannot overshoot.
const POISSON_CAUTION: f64 = 2.013_752_707_470_476_6;

/// A block's gradients, hessians and losses, before weights.
type Slopes = [[f64; BLOCK_ROWS]; 3];

#[inline(always)]
fn exp(x: f64) -> f64 {
    let small = exp_of_negative(-x.abs().min(300.0));
    if x > 0.0 { 1.0 / small } else { small }
}

#[inline(always)]
fn fill(slopes: &mut Slopes, margins: &[f32], targets: &[f32], slope: impl Fn(f64, f64) -> [f64; 3]) {
    let [gradients, hessians, losses] = slopes;
    for ((((gradient, hessian), loss), &margin), &target) in
        gradients.iter_mut().zip(hessians).zip(losses).zip(margins).zip(targets)
    {
        [*gradient, *hessian, *loss] = slope(margin.into(), target.into());
    }
}

/// A leaf leads to itself, so that walks in step need no branch.
fn looping(tree: &[BinNode]) -> (Vec<BinNode>, usize) {
    let mut depths = vec![0; tree.len()];
    for (id, node) in tree.iter().enumerate().filter(|(_, node)| node.left > 0) {
        let depth = depths[id] + 1;
        depths[node.left as usize..][..2].fill(depth);
    }
    let looped = |(id, node): (usize, &BinNode)| match node.left {
        0 => BinNode { feature: 0, left: id as u32, left_bins: [u32::MAX; BINS / 32], ..*node },
        _ => *node,
    };
    (tree.iter().enumerate().map(looped).collect(), depths.into_iter().max().unwrap_or(0))
}

impl HostRows {
    fn blocks(&self) -> impl IndexedParallelIterator<Item = Range<usize>> + use<> {
        let rows = self.targets.len();
        (0..rows.div_ceil(BLOCK_ROWS))
            .into_par_iter()
            .map(move |block| block * BLOCK_ROWS..rows.min((block + 1) * BLOCK_ROWS))
    }

    /// Calls `arrive` with each row and its leaf.
    fn walk(&self, (tree, depth): &(Vec<BinNode>, usize), rows: Range<usize>, mut arrive: impl FnMut(usize, &BinNode)) {
        for first in rows.clone().step_by(WALKS) {
            let starts: [usize; WALKS] = std::array::from_fn(|walk| (first + walk).min(rows.end - 1) * self.stride);
            let mut places = [0; WALKS];
            for _ in 0..*depth {
                for (place, start) in places.iter_mut().zip(starts) {
                    let node = &tree[*place];
                    let bin = usize::from(self.bins[start + node.feature as usize]);
                    *place = (node.left + 1 - (node.left_bins[bin / 32] >> (bin % 32) & 1)) as usize;
                }
            }
            (first..rows.end).zip(places).for_each(|(row, place)| arrive(row, &tree[place]));
        }
    }

    pub(super) fn add_leaves(&mut self, tree: &[BinNode], margin: usize) {
        let (tree, mut margins) = (looping(tree), std::mem::take(&mut self.margins[margin]));
        self.blocks().zip(margins.par_chunks_mut(BLOCK_ROWS)).for_each(|(rows, margins)| {
            self.walk(&tree, rows, |row, leaf| margins[row % BLOCK_ROWS] += leaf.value);
        });
        self.margins[margin] = margins;
    }

    #[inline(always)]
    fn slopes(&self, loss: Loss, margin: usize, rows: Range<usize>, slopes: &mut Slopes) {
        let margins = self.margins.get(margin).map_or(&[0.0; BLOCK_ROWS][..], |margins| &margins[rows.clone()]);
        let targets = &self.targets[rows.clone()];
        match loss {
            Loss::Squared => fill(slopes, margins, targets, |m, y| [m - y, 1.0, (m - y) * (m - y)]),
            Loss::Quantile(level) => fill(slopes, margins, targets, |m, y| {
                let slope = if m > y {
                    1.0 - level
                } else if m < y {
                    -level
                } else {
                    0.0
                };
                [slope, 1.0, slope * (m - y)]
            }),
            // The hessian is that of the parabola that touches the loss here and lies above it elsewhere.
            Loss::Huber(delta) => fill(slopes, margins, targets, |m, y| {
                let share = if (m - y).abs() > delta { delta / (m - y).abs() } else { 1.0 };
                [(m - y) * share, share, (m - y) * (m - y) * share * (1.0 - share / 2.0)]
            }),
            Loss::Poisson => {
                fill(slopes, margins, targets, |m, y| [exp(m) - y, exp(m) * POISSON_CAUTION, exp(m) - y * m])
            }
            Loss::Logistic => fill(slopes, margins, targets, |m, y| {
                let small = exp_of_negative(-m.abs());
                let (greater, lesser) = (1.0 / (1.0 + small), small * (1.0 / (1.0 + small)));
                [if m > 0.0 { greater } else { lesser } - y, greater * lesser, ln_one_plus(small) + m.max(0.0) - y * m]
            }),
            Loss::Softmax => {
                let [gradients, hessians, _] = slopes;
                let rows = margins.iter().zip(targets).zip(&self.normalizers[rows]);
                for ((gradient, hessian), ((&m, &y), &[greatest, total])) in
                    gradients.iter_mut().zip(hessians).zip(rows)
                {
                    let probability = exp_of_negative(f64::from(m) - f64::from(greatest)) / f64::from(total);
                    (*gradient, *hessian) =
                        (probability - f64::from(y == margin as f32), 2.0 * probability * (1.0 - probability));
                }
            }
            Loss::Given(margin) => {
                let given = self
                    .objective
                    .iter()
                    .flat_map(|given| [1 + 2 * margin, 2 + 2 * margin, 0].map(|at| &given.slopes[at]));
                for (slopes, given) in slopes.iter_mut().zip(given) {
                    slopes
                        .iter_mut()
                        .zip(&f32::slice(given)[rows.clone()])
                        .for_each(|(slope, &given)| *slope = given.into());
                }
            }
            Loss::Votes => fill(slopes, margins, targets, |_, _| [0.0, 1.0, 0.0]),
        }
    }

    /// Sets a block's normalizers. Its gradient and hessian are bounds on the sums over all classes.
    #[inline(always)]
    fn normalize(&self, rows: Range<usize>, normalizers: &mut [[f32; 2]], [gradients, hessians, losses]: &mut Slopes) {
        normalizers.fill([f32::MIN, 0.0]);
        for margins in &self.margins {
            normalizers.iter_mut().zip(&margins[rows.clone()]).for_each(|(own, &margin)| own[0] = own[0].max(margin));
        }
        let totals = &mut *hessians;
        totals.fill(0.0);
        for margins in &self.margins {
            for ((total, own), &margin) in totals.iter_mut().zip(&*normalizers).zip(&margins[rows.clone()]) {
                *total += exp_of_negative(f64::from(margin) - f64::from(own[0]));
            }
        }
        for (at, row) in rows.enumerate() {
            normalizers[at][1] = hessians[at] as f32;
            let below = f64::from(self.margins[self.targets[row] as usize][row]) - f64::from(normalizers[at][0]);
            losses[at] = ln_one_plus(hessians[at] - 1.0) - below;
            gradients[at] = 2.0 * (1.0 - exp_of_negative(below) / hessians[at]);
            hessians[at] = 2.0 * gradients[at];
        }
    }

    #[inline(always)]
    fn is_held_out(&self, row: usize) -> bool {
        self.held_out.1 > 0 && draw(self.held_out.0, row as u64) < self.held_out.1
    }

    #[inline(always)]
    fn weight(&self, row: usize) -> f64 {
        self.weights.get(row).map_or(1.0, |&weight| weight.into())
    }

    /// 0 for a row that the tree does not see.
    #[inline(always)]
    fn drawn_weight(&self, row: usize, sampling: &Option<Sampling>) -> f64 {
        let draws = sampling.as_ref().map_or(1, |Sampling { seed, thresholds }| {
            let drawn = draw(*seed, row as u64);
            thresholds.iter().filter(|&&threshold| threshold <= drawn).count()
        });
        if self.is_held_out(row) { 0.0 } else { draws as f64 * self.weight(row) }
    }

    pub(super) fn sum_measures(&mut self, loss: Loss) -> Measures {
        let mut normalizers = std::mem::take(&mut self.normalizers);
        let mut parts = normalizers.chunks_mut(BLOCK_ROWS);
        let parts: Vec<_> = (0..self.blocks().len()).map(|_| parts.next()).collect();
        let block = |slopes: &mut Box<Slopes>, (rows, normalizers): (Range<usize>, Option<&mut [[f32; 2]]>)| {
            vectorized!({
                match normalizers {
                    Some(normalizers) => self.normalize(rows.clone(), normalizers, slopes),
                    None => self.slopes(loss, 0, rows.clone(), slopes),
                }
                let (mut sums, count) = (Measures::default(), rows.len());
                slopes[0].iter_mut().for_each(|gradient| *gradient = gradient.abs());
                if self.weights.is_empty() && self.held_out.1 == 0 {
                    sums.weight = count as f64;
                } else {
                    for (at, row) in rows.enumerate() {
                        let held_out = if self.is_held_out(row) { self.weight(row) } else { 0.0 };
                        (sums.held_out_loss, sums.held_out_weight) =
                            (sums.held_out_loss + held_out * slopes[2][at], sums.held_out_weight + held_out);
                        sums.weight += self.weight(row) - held_out;
                        slopes.iter_mut().for_each(|values| values[at] *= self.weight(row) - held_out);
                    }
                }
                Measures {
                    gradient_size: sum(&slopes[0][..count]),
                    hessian: sum(&slopes[1][..count]),
                    loss: sum(&slopes[2][..count]),
                    ..sums
                }
            })
        };
        let blocks: Vec<Measures> =
            self.blocks().zip(parts).map_init(|| Box::new([[0.0; BLOCK_ROWS]; 3]), block).collect();
        self.normalizers = normalizers;
        blocks.iter().fold(Measures::default(), Measures::plus)
    }

    pub(super) fn list_rows(&mut self, start: &TreeStart) -> usize {
        let TreeStart { loss, margin, scales: [gradient_scale, hessian_scale], sampling } = start;
        let has_all = sampling.is_none() && self.held_out.1 == 0;
        let mut listed = std::mem::take(if has_all { &mut self.list } else { &mut self.scratch });
        let block = |slopes: &mut Box<Slopes>, (rows, listed): (Range<usize>, &mut [Row])| {
            vectorized!({
                self.slopes(*loss, *margin, rows.clone(), slopes);
                let mut count = 0;
                for (at, row) in rows.enumerate() {
                    let weight = if has_all { self.weight(row) } else { self.drawn_weight(row, sampling) };
                    let gradient = if *loss == Loss::Votes {
                        self.targets[row]
                    } else {
                        (slopes[0][at] * weight * gradient_scale).round_ties_even() as f32
                    };
                    // Every row weighs something, so that a bin with rows can be told from one without.
                    let hessian = (slopes[1][at] * weight * hessian_scale).round_ties_even().max(1.0) as f32;
                    listed[count] = Row { index: row as u32, gradient, hessian };
                    count += usize::from(has_all || weight > 0.0);
                }
                count
            })
        };
        let blocks = self.blocks().zip(listed.par_chunks_mut(BLOCK_ROWS));
        let counts: Vec<usize> = blocks.map_init(|| Box::new([[0.0; BLOCK_ROWS]; 3]), block).collect();
        if !has_all {
            gather(
                listed.chunks(BLOCK_ROWS).zip(&counts).map(|(block, &count)| &block[..count]).collect(),
                &mut self.list,
            );
        }
        *(if has_all { &mut self.list } else { &mut self.scratch }) = listed;
        counts.into_iter().sum()
    }

    pub(super) fn weigh_residuals(&self, count: &ResidualCount) -> Vec<u64> {
        let (tree, zeros) = (looping(&count.tree), || vec![0; count.prefixes.len() * BINS]);
        let block = |mut weights: Vec<u64>, rows| {
            self.walk(&tree, rows, |row, &BinNode { leaf, .. }| {
                let residual = self.targets[row] - self.margins[0][row];
                let key = u64::from(residual_key(if count.of_sizes { residual.abs() } else { residual }))
                    << (8 * count.known_bytes);
                if key >> 32 == u64::from(count.prefixes[leaf as usize]) {
                    let weight = self.drawn_weight(row, &count.sampling) * count.weight_scale;
                    weights[leaf as usize * BINS + (key >> 24) as usize % BINS] += weight.ceil() as u64;
                }
            });
            weights
        };
        let add = |mut sums: Vec<u64>, more: Vec<u64>| {
            sums.iter_mut().zip(more).for_each(|(sum, x)| *sum += x);
            sums
        };
        let blocks = self.blocks();
        let least = blocks.len().div_ceil(rayon::current_num_threads());
        blocks.with_min_len(least).fold(zeros, block).reduce_with(add).unwrap_or_else(zeros)
    }
}

//! UMAP's descent. In an epoch each row moves alone, among the others as they stood when the epoch began, so the result depends
//! on no order of work, and is the same on both devices.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::graph::Link;
use super::powers::{exp2, log2};
use super::{Affinity, Weighting};
use crate::Result;
use crate::array::{Array, Module, Place, words};
use crate::gpu::{Gpu, Grid, source};
use crate::neighbours::Neighbours;
use crate::program::stirred;
use crate::simd::vectorized;

/// A link's pull and the pushes that go with it are worked out this many at a time.
const LANES: usize = 8;
/// So many due links of a window have their forces worked out from one position, to share a latency.
const AT_ONCE: usize = 2;
const WINDOW: usize = 32;
/// A row with more links than this takes another run of them in each epoch. Only rows that many others repeat have so many.
const MOST_LINKS: usize = 512;
const MOST_FORCE: f32 = 4.0;
const THREADS: usize = 128;
const BLOCK_ROWS: usize = 256;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Umap {
    pub components: usize,
    /// Closeness in the embedding is `1 / (1 + a * distance^(2 b))`.
    pub a: f64,
    pub b: f64,
    pub repulsion: f64,
    /// Random rows that push for each link that pulls.
    pub negatives: usize,
    pub learning_rate: f64,
    pub epochs: usize,
    pub seed: u64,
}

/// `$body` is compiled for each length of a position.
macro_rules! with_stride {
    ($stride:expr, $N:ident => $body:expr) => {
        with_stride!($stride, $N => $body, 2 4 8 16 32 64 128)
    };
    ($stride:expr, $N:ident => $body:expr, $($each:literal)*) => {
        match $stride {
            $($each => {
                const $N: usize = $each;
                $body
            })*
            _ => unreachable!("a stride is a small power of two"),
        }
    };
}

/// What differs between the training rows and new ones.
#[derive(Clone, Copy)]
struct Descent {
    umap: Umap,
    /// A link between training rows stands for both of its directions.
    pull: f64,
}

#[inline(always)]
fn mixed(mut x: u32) -> u32 {
    x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}

impl Descent {
    /// Adds the forces of some links to `moves`. Each comes with the state that its pushing rows are drawn from.
    #[inline(always)]
    fn add_forces<const N: usize>(
        &self,
        own: &[f32; N],
        others: &[[f32; N]],
        due: &[(u32, u32)],
        moves: &mut [f32; N],
    ) {
        let Umap { a, b, repulsion, negatives, .. } = self.umap;
        let (pull, push, a, b) = ((-2.0 * a * b) as f32, (2.0 * repulsion * b) as f32, a as f32, b as f32);
        for first in (0..=negatives).step_by(LANES) {
            let (mut gaps, mut squares) = ([[0.0f32; AT_ONCE * LANES]; N], [0.0f32; AT_ONCE * LANES]);
            let used = LANES.min(negatives + 1 - first);
            for (link, &(to, state)) in due.iter().enumerate() {
                for lane in 0..used {
                    let drawn =
                        (u64::from(mixed(state.wrapping_add((first + lane) as u32))) * others.len() as u64) >> 32;
                    let other = &others[if first + lane == 0 { to as usize } else { drawn as usize }];
                    for axis in 0..N {
                        gaps[axis][link * LANES + lane] = own[axis] - other[axis];
                    }
                }
            }
            for gaps in &gaps {
                for lane in 0..AT_ONCE * LANES {
                    squares[lane] = gaps[lane].mul_add(gaps[lane], squares[lane]);
                }
            }
            let mut factors = [0.0f32; AT_ONCE * LANES];
            for lane in 0..AT_ONCE * LANES {
                let (square, pulls) = (squares[lane] + 1e-20, first == 0 && lane % LANES == 0);
                let power = exp2(b * log2(square));
                let (above, below) = if pulls { (pull * power, square) } else { (push, square + 0.001) };
                factors[lane] = above / (below * a.mul_add(power, 1.0));
            }
            for axis in 0..N {
                let mut forces = [0.0f32; AT_ONCE * LANES];
                for lane in 0..AT_ONCE * LANES {
                    let force = factors[lane] * gaps[axis][lane];
                    let force = if force > -MOST_FORCE { force } else { -MOST_FORCE };
                    let times = if first == 0 && lane % LANES == 0 { self.pull as f32 } else { 1.0 };
                    forces[lane] = times * if force < MOST_FORCE { force } else { MOST_FORCE };
                }
                moves[axis] += crate::simd::sum_lanes(forces);
            }
        }
    }

    /// One row's epoch. A link is due as often as its weight says.
    #[inline(always)]
    fn step<const N: usize>(&self, own: &mut [f32; N], others: &[[f32; N]], links: &[Link], seed: u32, epoch: usize) {
        let rate = (self.umap.learning_rate * (1.0 - epoch as f64 / self.umap.epochs as f64)) as f32;
        let (state, turn) = (mixed(seed.wrapping_add(mixed(epoch as u32))), epoch / links.len().div_ceil(MOST_LINKS));
        let first = epoch % links.len().div_ceil(MOST_LINKS) * MOST_LINKS;
        for (window, links) in links[first..links.len().min(first + MOST_LINKS)].chunks(WINDOW).enumerate() {
            let mut waiting = 0u32;
            for (at, link) in links.iter().enumerate() {
                waiting |=
                    u32::from(((turn + 1) as f32 * link.weight).floor() > (turn as f32 * link.weight).floor()) << at;
            }
            while waiting != 0 {
                let (mut due, count, mut moves) =
                    ([(0, 0); AT_ONCE], AT_ONCE.min(waiting.count_ones() as usize), [0.0; N]);
                for due in &mut due[..count] {
                    let at = waiting.trailing_zeros() as usize;
                    (*due, waiting) = (
                        (links[at].to, state.wrapping_add(((window * WINDOW + at) as u32) << 8)),
                        waiting & (waiting - 1),
                    );
                }
                self.add_forces(own, others, &due[..count], &mut moves);
                for axis in 0..N {
                    own[axis] = rate.mul_add(moves[axis], own[axis]);
                }
            }
        }
    }

    fn module<'a>(&self, gpu: &'a Gpu) -> Module<'a> {
        let settings = format!(
            "constexpr int STRIDE = {}, NEGATIVES = {}, LANES = {LANES}, AT_ONCE = {AT_ONCE}, MOST_LINKS = {MOST_LINKS};",
            self.umap.stride(),
            self.umap.negatives
        );
        Module { gpu, source: source!("umap.cu"), settings }
    }

    fn words(&self, others: usize) -> [u64; 8] {
        let Umap { a, b, repulsion, learning_rate, epochs, .. } = self.umap;
        words![others, epochs, learning_rate, self.pull, -2.0 * a * b, 2.0 * repulsion * b, a, b]
    }
}

impl Umap {
    pub const MOST_COMPONENTS: usize = 128;
    pub const MOST_NEGATIVES: usize = 100;
    pub const MOST_EPOCHS: usize = 1_000_000;

    pub(crate) fn is_sound(&self) -> bool {
        (1..=Umap::MOST_COMPONENTS).contains(&self.components)
            && self.negatives <= Umap::MOST_NEGATIVES
            && self.epochs <= Umap::MOST_EPOCHS
    }

    fn stride(&self) -> usize {
        self.components.next_power_of_two().max(2)
    }

    /// Positions as the memory of Float32s, filled up with zeros.
    pub(crate) fn packed(&self, positions: &[f64]) -> Vec<f64> {
        let mut words = vec![0.0; positions.len() / self.components * self.stride() / 2];
        for (to, from) in
            bytemuck::cast_slice_mut(&mut words).chunks_mut(self.stride()).zip(positions.chunks(self.components))
        {
            to.iter_mut().zip(from).for_each(|(to, &x): (&mut f32, _)| *to = x as f32);
        }
        words
    }

    fn unpacked(&self, words: &[f64]) -> Vec<f64> {
        let positions = bytemuck::cast_slice::<_, f32>(words).chunks(self.stride());
        positions.flat_map(|position| position[..self.components].iter().map(|&x| f64::from(x))).collect()
    }

    /// Positions go in and come out row by row.
    pub fn embed(&self, place: &Place, graph: &Affinity, start: &[f64]) -> Result<Vec<f64>> {
        let (descent, count, seed) = (Descent { umap: *self, pull: 2.0 }, graph.count(), stirred(self.seed, 1));
        let (mut now, mut next) = (Array::of(place, self.packed(start))?, Array::of(place, self.packed(start))?);
        for epoch in 0..self.epochs {
            place.watch.check()?;
            place.watch.iterated(epoch, self.epochs, None);
            if let Array::Host(next) = &mut next {
                with_stride!(self.stride(), N => {
                    let others = bytemuck::cast_slice::<_, f32>(now.host()).as_chunks::<N>().0;
                    let blocks = bytemuck::cast_slice_mut::<_, f32>(next).as_chunks_mut::<N>().0.par_chunks_mut(BLOCK_ROWS);
                    blocks.enumerate().for_each(|(block, positions)| {
                        vectorized!(for (row, to) in (block * BLOCK_ROWS..).zip(positions) {
                            let mut own = others[row];
                            descent.step(&mut own, others, graph.links_of(row), stirred(seed, row as u64) as u32, epoch);
                            *to = own;
                        })
                    })
                });
            } else if let Some(gpu) = place.gpu() {
                let own = words![graph.starts, graph.links, seed as usize, epoch, now, next];
                let (grid, arguments) =
                    (Grid::new((count * LANES).div_ceil(THREADS), THREADS), [&own[..], &descent.words(count)].concat());
                // SAFETY: each row has its two positions, and links lead to rows.
                unsafe { descent.module(gpu).launch(c"take_epoch", grid, &arguments)? };
            }
            std::mem::swap(&mut now, &mut next);
        }
        Ok(self.unpacked(&now.into_vec(place)?))
    }

    /// New rows start amid their neighbours, which stay where they are. One that equals a training row gets its position.
    pub(crate) fn place(
        &self,
        place: &Place,
        neighbours: Neighbours,
        packed: &Array<f64>,
        rows: usize,
    ) -> Result<Array<f64>> {
        let umap = Umap { epochs: self.epochs / 3, learning_rate: self.learning_rate / 4.0, ..*self };
        let (descent, links) = (Descent { umap, pull: 1.0 }, Weighting::Fuzzy.weigh(place, &neighbours)?);
        let (count, each) = (neighbours.count(), neighbours.each);
        let Some(gpu) = place.gpu() else {
            let mut found = vec![0.0; count * self.components];
            let lists = links.host().par_chunks(each).zip(neighbours.distances.host().par_chunks(each));
            with_stride!(self.stride(), N => found.par_chunks_mut(self.components).zip(lists).for_each(|(found, (links, distances))| {
                let others = bytemuck::cast_slice::<_, f32>(packed.host()).as_chunks::<N>().0;
                let mut own = others[links[0].to as usize];
                if distances[0] > 0.0 {
                    let total: f32 = links.iter().map(|link| link.weight).sum();
                    let mean = |axis: usize| links.iter().map(|link| link.weight * others[link.to as usize][axis]).sum::<f32>();
                    own = std::array::from_fn(|axis| mean(axis) / total);
                    let seed = stirred(self.seed, links[0].to.into()) as u32;
                    vectorized!(for epoch in 0..umap.epochs {
                        descent.step(&mut own, others, links, seed, epoch);
                    });
                }
                found.iter_mut().zip(own).for_each(|(to, x)| *to = x.into());
            }));
            return Ok(Array::Host(found));
        };
        let found = Array::unfilled(gpu, count * self.components)?;
        let own = words![count, each, links, neighbours.distances, self.seed as usize, packed, self.components, found];
        let (grid, arguments) =
            (Grid::new((count * LANES).div_ceil(THREADS), THREADS), [&own[..], &descent.words(rows)].concat());
        // SAFETY: each query has its links and its results, and links lead to training rows.
        unsafe { descent.module(gpu).launch(c"place", grid, &arguments)? };
        Ok(found)
    }
}

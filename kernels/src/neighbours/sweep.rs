//! Takes queries through an index: on the CPU here, and on the GPU in sweep.cuh.

use std::ops::Range;

use num_traits::Float;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::index::{Index, Packed};
use super::{Metric, NONE};
use crate::Result;
use crate::array::Place;
use crate::simd::{Real, with_real};

/// Queries that go together: a warp, or a few vectors.
pub(super) const GROUP: usize = 32;
const MOST_LONE_QUERIES: usize = 6;
/// The bound of a visitor that needs to see no more.
pub(super) const FINISHED: f64 = f64::NEG_INFINITY;

/// One query's search. Distances are reduced ones.
pub(super) trait Visitor: Send {
    /// Whether it adds up terms, and so takes whole leaves from left to right, and not the nearer ones first.
    const IS_ORDERED: bool = false;

    /// It is shown no point beyond this.
    fn bound(&self) -> f64;

    /// Whether to enter a node whose box is within the bound.
    fn wants(&self, _node: usize, _distance: f64) -> bool {
        true
    }

    fn visit(&mut self, _row: u32, _distance: f64) {}

    /// For one that is ordered. Some of these may be beyond its bound.
    fn visit_leaf(&mut self, _rows: &[u32], _distances: &mut [f64]) {}

    fn finish(&mut self) {}
}

/// `$body` is compiled for each way of measuring, with `$metric` as a constant.
macro_rules! for_each_metric {
    ($given:expr, $metric:ident => $body:expr) => {
        match $given {
            Metric::Euclidean | Metric::Cosine => {
                let $metric = Metric::Euclidean;
                $body
            }
            Metric::InnerProduct => {
                let $metric = Metric::InnerProduct;
                $body
            }
            Metric::Manhattan => {
                let $metric = Metric::Manhattan;
                $body
            }
        }
    };
}

/// A group's queries are the lanes of its vectors.
struct Group<'a, T, V> {
    index: &'a Index,
    visitors: &'a mut [V],
    /// Feature by feature.
    values: Vec<[T; GROUP]>,
    rounded: Vec<[f32; GROUP]>,
    rounded_rows: &'a [f32],
    norms: [f32; GROUP],
    /// Of the lanes that want the leaf that is being scanned. Nothing is within those of the others.
    bounds: [T; GROUP],
    limits: [f32; GROUP],
    /// For ordered visitors: the distances to a leaf's points, and one lane's.
    leaf: Vec<[T; GROUP]>,
    own: Vec<f64>,
}

fn turned<T: Real>(points: &[T], stride: usize, width: usize) -> Vec<[T; GROUP]> {
    let value = |lane: usize, feature: usize| points.get(lane * stride + feature).copied().unwrap_or(T::of(0.0));
    (0..width).map(|feature| std::array::from_fn(|lane| value(lane, feature))).collect()
}

#[inline(always)]
fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[inline(always)]
fn mask_of(test: impl Fn(usize) -> bool) -> u32 {
    let mut mask = 0;
    for lane in 0..GROUP {
        mask |= u32::from(test(lane)) << lane;
    }
    mask
}

/// For each of some points, whether any query's screen lets it pass. A group fills `VECTORS` of the processor's.
#[inline(always)]
fn passes<S: Simd, const VECTORS: usize, const POINTS: usize>(
    simd: S,
    queries: &[[f32; GROUP]],
    limits: &[f32; GROUP],
    points: [&[f32]; POINTS],
    norms: [f32; POINTS],
) -> [bool; POINTS] {
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; POINTS];
    for at in 0..POINTS {
        sums[at] = [simd.splat_f32s(norms[at]); VECTORS];
    }
    for (feature, query) in queries.iter().enumerate() {
        let query = S::as_simd_f32s(query).0;
        let mut values = [simd.splat_f32s(0.0); POINTS];
        for at in 0..POINTS {
            // SAFETY: a point has as many features as the queries.
            values[at] = simd.splat_f32s(unsafe { *points[at].get_unchecked(feature) });
        }
        for vector in 0..VECTORS {
            for at in 0..POINTS {
                sums[at][vector] = simd.mul_add_e_f32s(query[vector], values[at], sums[at][vector]);
            }
        }
    }
    let mut found = [false; POINTS];
    for at in 0..POINTS {
        let scores: &[f32] = bytemuck::cast_slice(&sums[at]);
        for lane in 0..GROUP {
            found[at] |= scores[lane] >= limits[lane];
        }
    }
    found
}

impl<T: Real, V: Visitor> WithSimd for &mut Group<'_, T, V> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        self.run(simd);
    }
}

impl<T: Real, V: Visitor> Group<'_, T, V> {
    /// The distances to a node's box, and the lanes that want the node.
    #[inline(always)]
    fn probe(&self, node: usize) -> ([T; GROUP], u32) {
        let (stride, mut sums) = (self.index.space.stride(), [T::of(0.0); GROUP]);
        if self.index.row_ranges.host()[node][0] == NONE {
            return (sums, 0);
        }
        let (low, high) = bytemuck::cast_slice::<_, T>(self.index.boxes.host())[2 * node * stride..].split_at(stride);
        for_each_metric!(self.index.space.metric, metric => {
            for ((query, &low), &high) in self.values.iter().zip(low).zip(high) {
                for lane in 0..GROUP {
                    sums[lane] = metric.add(sums[lane], query[lane], metric.nearest_in(query[lane], low, high));
                }
            }
        });
        let mut wanting = 0;
        for (lane, (visitor, &sum)) in self.visitors.iter().zip(&sums).enumerate() {
            let sum = Float::max(sum, <T as Float>::neg_infinity());
            wanting |= u32::from(sum <= T::of(visitor.bound()) && visitor.wants(node, sum.into())) << lane;
        }
        (sums, wanting)
    }

    #[inline(always)]
    fn read_bound(&mut self, lane: usize) {
        self.bounds[lane] = T::of(self.visitors[lane].bound());
        if let Some(screen) = &self.index.screen {
            self.limits[lane] = -(Into::<f64>::into(self.bounds[lane]) * screen.factor) as f32 - self.norms[lane];
        }
    }

    #[inline(always)]
    fn distances(&self, position: usize) -> [T; GROUP] {
        let (values, mut sums) = (&self.index.packed.values, [T::of(0.0); GROUP]);
        let point = &bytemuck::cast_slice::<_, T>(values.host())[position * self.index.space.stride()..];
        for_each_metric!(self.index.space.metric, metric => {
            for (query, &x) in self.values.iter().zip(point) {
                for lane in 0..GROUP {
                    sums[lane] = metric.add(sums[lane], query[lane], x);
                }
            }
            if metric == Metric::InnerProduct {
                sums.iter_mut().for_each(|sum| *sum = Float::min(*sum, <T as Float>::infinity()));
            }
        });
        sums
    }

    #[inline(always)]
    fn show_leaf(&mut self, positions: Range<usize>, wanting: u32) {
        self.leaf.resize(positions.len(), [T::of(0.0); GROUP]);
        for position in positions.clone() {
            self.leaf[position - positions.start] = self.distances(position);
        }
        self.own.resize(positions.len(), 0.0);
        for lane in lanes(wanting) {
            for (to, distances) in self.own.iter_mut().zip(&self.leaf) {
                *to = distances[lane % GROUP].into();
            }
            self.visitors[lane].visit_leaf(&self.index.packed.rows.host()[positions.clone()], &mut self.own);
        }
    }

    #[inline(always)]
    fn show(&mut self, position: usize) {
        let (sums, rows) = (self.distances(position), &self.index.packed.rows);
        for lane in lanes(mask_of(
            #[inline(always)]
            |lane| sums[lane] <= self.bounds[lane],
        )) {
            self.visitors[lane].visit(rows.host()[position], sums[lane].into());
            self.read_bound(lane);
        }
    }

    #[inline(always)]
    fn screen<S: Simd, const VECTORS: usize, const POINTS: usize>(&mut self, simd: S, positions: Range<usize>) {
        let Index { packed, space, .. } = self.index;
        let (rounded, norms, stride) = (packed.rounded.host(), packed.norms.host(), space.stride());
        for first in positions.clone().step_by(POINTS) {
            let (mut points, mut own_norms) = ([&rounded[..0]; POINTS], [0.0; POINTS]);
            for at in 0..POINTS {
                let position = (first + at).min(positions.end - 1);
                (points[at], own_norms[at]) = (&rounded[position * stride..][..stride], norms[position]);
            }
            let found = passes::<S, VECTORS, POINTS>(simd, &self.rounded, &self.limits, points, own_norms);
            for (position, passes) in (first..positions.end).zip(found) {
                if passes {
                    self.show(position);
                }
            }
        }
    }

    /// For so few queries that most lanes would be idle: the lanes are features.
    #[inline(always)]
    fn screen_each<S: Simd>(&mut self, simd: S, positions: Range<usize>, wanting: u32) {
        let (Index { packed, space, .. }, queries) = (self.index, self.rounded_rows);
        for position in positions {
            let (point, point_rest) =
                S::as_simd_f32s(&packed.rounded.host()[position * space.stride()..][..space.stride()]);
            let mut passes = false;
            for lane in lanes(wanting) {
                let (query, query_rest) = S::as_simd_f32s(&queries[lane * space.stride()..][..space.stride()]);
                let mut sums = simd.splat_f32s(0.0);
                for (&a, &b) in query.iter().zip(point) {
                    sums = simd.mul_add_e_f32s(a, b, sums);
                }
                let rest: f32 = query_rest.iter().zip(point_rest).map(|(a, b)| a * b).sum();
                passes |= simd.reduce_sum_f32s(sums) + rest + packed.norms.host()[position] >= self.limits[lane];
            }
            if passes {
                self.show(position);
            }
        }
    }

    #[inline(always)]
    fn scan<S: Simd>(&mut self, simd: S, leaf: usize, wanting: u32) {
        (self.bounds, self.limits) = ([<T as Float>::nan(); GROUP], [f32::NAN; GROUP]);
        for lane in lanes(wanting) {
            self.read_bound(lane);
        }
        let positions = leaf * self.index.leaf_rows..self.index.count().min((leaf + 1) * self.index.leaf_rows);
        if V::IS_ORDERED {
            self.show_leaf(positions, wanting);
        } else if self.index.screen.is_none() {
            for position in positions {
                self.show(position);
            }
        } else if wanting.count_ones() as usize <= MOST_LONE_QUERIES.min(self.index.space.stride() / 16) {
            self.screen_each(simd, positions, wanting);
        } else if const { size_of::<S::f32s>() == 64 } {
            self.screen::<S, 2, 8>(simd, positions);
        } else if const { size_of::<S::f32s>() == 32 } {
            self.screen::<S, 4, 3>(simd, positions);
        } else if const { size_of::<S::f32s>() == 16 } {
            self.screen::<S, 8, 2>(simd, positions);
        } else {
            self.screen::<S, GROUP, 1>(simd, positions);
        }
    }

    #[inline(always)]
    fn run<S: Simd>(&mut self, simd: S) {
        let mut pending = vec![1];
        while let Some(mut node) = pending.pop() {
            let mut wanting = self.probe(node).1;
            while wanting != 0 && node < self.index.leaves {
                let ((to_left, left), (to_right, right)) = (self.probe(2 * node), self.probe(2 * node + 1));
                let prefer_right = right
                    & (!left
                        | mask_of(
                            #[inline(always)]
                            |lane| to_right[lane] < to_left[lane],
                        ));
                let goes_right =
                    left == 0 || (!V::IS_ORDERED && 2 * prefer_right.count_ones() > (left | right).count_ones());
                (node, wanting) = if goes_right { (2 * node + 1, right) } else { (2 * node, left) };
                pending.extend((left != 0 && right != 0).then_some(node ^ 1));
            }
            if wanting != 0 {
                self.scan(simd, node - self.index.leaves, wanting);
            }
        }
    }
}

impl Index {
    /// On the CPU, with a visitor for each row of the queries.
    pub(super) fn sweep<V: Visitor>(
        &self,
        place: &Place,
        queries: &Packed,
        visitors: impl Iterator<Item = V>,
    ) -> Result<()> {
        let mut by_row = Vec::from_iter(visitors.map(Some));
        let mut visitors = Vec::from_iter(queries.rows.host().iter().filter_map(|&row| by_row[row as usize].take()));
        drop(by_row);
        visitors.par_chunks_mut(GROUP).enumerate().try_for_each(|(group, visitors)| {
            place.watch.check()?;
            with_real!(&self.space.real(), T => self.sweep_group::<T, V>(queries, group * GROUP, visitors));
            Ok(())
        })
    }

    fn sweep_group<T: Real, V: Visitor>(&self, queries: &Packed, first: usize, visitors: &mut [V]) {
        let (stride, width) = (self.space.stride(), self.space.width());
        let values = turned(&bytemuck::cast_slice(queries.values.host())[first * stride..], stride, width);
        let (mut rounded_rows, mut rounded, mut norms) = (&[][..], Vec::new(), [0.0; GROUP]);
        if self.screen.is_some() {
            rounded_rows = &queries.rounded.host()[first * stride..];
            rounded = turned(rounded_rows, stride, width);
            norms = turned(&queries.norms.host()[first..], 1, 1)[0];
        }
        let (bounds, limits) = ([T::of(0.0); GROUP], [0.0; GROUP]);
        let mut group = Group {
            index: self,
            visitors,
            values,
            rounded,
            rounded_rows,
            norms,
            bounds,
            limits,
            leaf: Vec::new(),
            own: Vec::new(),
        };
        pulp::Arch::new().dispatch(&mut group);
        visitors.iter_mut().for_each(V::finish);
    }
}

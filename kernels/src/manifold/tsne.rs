//! t-SNE's descent, with Barnes and Hut's approximation of the pushes between all pairs.
//!
//! The tree is that of an index, with a group of queries in each leaf. Its order is kept for several iterations, while its
//! nodes are summed up anew in each.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::Affinity;
use crate::Result;
use crate::array::{Array, Module, Place, words};
use crate::gpu::{Gpu, Grid, source};
use crate::neighbours::{Metric, Points, Space, in_boxes};
use crate::simd::vectorized;

const LEAF: usize = 32;
const ITERATIONS_IN_ONE_ORDER: usize = 12;
/// Closeness hardly changes over less than a unit, so a small enough node may stand for its points even from within.
const SOFTENING: f32 = 0.05;
const LEAST_GAIN: f32 = 0.01;
const THREADS: usize = 128;

/// Up to three components, and a fourth number whose meaning depends on the array.
type Quad = [f32; 4];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Node {
    /// Its mean, and its number of points.
    centre: Quad,
    /// With the square of its longest side.
    low: Quad,
    high: Quad,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Motion {
    velocity: Quad,
    /// Less 1, so that zeros are a start.
    gain: Quad,
}

#[derive(Clone, Copy)]
pub struct TsneStep {
    pub exaggeration: f64,
    pub momentum: f64,
    pub learning_rate: f64,
    /// A node stands for its points where it is smaller than this times its distance.
    pub angle: f64,
}

pub struct Tsne<'a> {
    place: &'a Place,
    graph: &'a Affinity,
    positions: Points,
    iterations: usize,
    order: Array<u32>,
    motions: Array<Motion>,
}

impl Node {
    fn of(point: &Quad) -> Node {
        Node { centre: [point[0], point[1], point[2], 1.0], low: *point, high: *point }
    }

    fn join(mut self, other: Node) -> Node {
        if other.centre[3] > 0.0 {
            self.centre[3] += other.centre[3];
            for axis in 0..3 {
                self.centre[axis] += (other.centre[axis] - self.centre[axis]) * (other.centre[3] / self.centre[3]);
                (self.low[axis], self.high[axis]) =
                    (self.low[axis].min(other.low[axis]), self.high[axis].max(other.high[axis]));
                self.low[3] = self.low[3].max((self.high[axis] - self.low[axis]).powi(2));
            }
        }
        self
    }
}

/// For a group, axis by axis: the pushes on each point, and then its summed closeness to all.
#[inline(always)]
fn pushes<const AXES: usize>(own: &[Quad], sorted: &[Quad], nodes: &[Node], angle: f32) -> [[f32; LEAF]; 4] {
    let own: [[f32; LEAF]; AXES] =
        std::array::from_fn(|axis| std::array::from_fn(|lane| own[lane.min(own.len() - 1)][axis]));
    #[inline(always)]
    fn square<const AXES: usize>(own: &[[f32; LEAF]; AXES], lane: usize, other: &Quad, mut sum: f32) -> f32 {
        for axis in 0..AXES {
            sum = (own[axis][lane] - other[axis]).mul_add(own[axis][lane] - other[axis], sum);
        }
        sum
    }
    #[inline(always)]
    fn add<const AXES: usize>(sums: &mut [[f32; LEAF]; 4], own: &[[f32; LEAF]; AXES], other: &Quad, mass: f32) {
        for lane in 0..LEAF {
            let closeness = 1.0 / square(own, lane, other, 1.0);
            sums[3][lane] = mass.mul_add(closeness, sums[3][lane]);
            for axis in 0..AXES {
                sums[axis][lane] =
                    (mass * closeness * closeness).mul_add(own[axis][lane] - other[axis], sums[axis][lane]);
            }
        }
    }
    let (mut sums, mut at, leaves) = ([[0.0; LEAF]; 4], 1, nodes.len() / 2);
    loop {
        let (Node { centre, low, .. }, mut is_near) = (&nodes[at], false);
        for lane in 0..LEAF {
            is_near |= low[3] > angle * angle * square(&own, lane, centre, SOFTENING);
        }
        if !is_near {
            add(&mut sums, &own, centre, centre[3]);
        } else if at < leaves {
            at *= 2;
            continue;
        } else {
            for other in &sorted[(at - leaves) * LEAF..][..centre[3] as usize] {
                add(&mut sums, &own, other, 1.0);
            }
        }
        at = (at + 1) >> (at + 1).trailing_zeros();
        if at == 1 {
            return sums;
        }
    }
}

impl<'a> Tsne<'a> {
    pub const MOST_COMPONENTS: usize = 3;

    /// `start` has each component's values.
    pub fn new(place: &'a Place, graph: &'a Affinity, start: &[Vec<f64>]) -> Result<Tsne<'a>> {
        let value = |row: usize, axis: usize| start.get(axis).map_or(0.0, |values| values[row] as f32);
        let quads: Vec<Quad> = (0..graph.count()).map(|row| std::array::from_fn(|axis| value(row, axis))).collect();
        let space = Space { metric: Metric::Euclidean, is_single: true, features: start.len() };
        let positions = Points { space, values: Array::of(place, bytemuck::pod_collect_to_vec(&quads))? };
        Ok(Tsne { place, graph, positions, iterations: 0, order: Array::default(), motions: Array::default() })
    }

    /// Each component's values.
    pub fn finish(self) -> Result<Vec<Vec<f64>>> {
        let words = self.positions.values.into_vec(self.place)?;
        let values =
            |axis: usize| bytemuck::cast_slice::<_, Quad>(&words).iter().map(|quad| quad[axis].into()).collect();
        Ok((0..self.positions.space.features).map(values).collect())
    }

    /// Some iterations, which start from rest.
    pub fn descend(&mut self, step: TsneStep, iterations: usize, of_all: usize) -> Result<()> {
        self.motions = Array::of(self.place, vec![Motion::zeroed(); self.graph.count()])?;
        for _ in 0..iterations {
            self.place.watch.check()?;
            self.place.watch.iterated(self.iterations, of_all, None);
            if self.iterations.is_multiple_of(ITERATIONS_IN_ONE_ORDER) {
                self.order = in_boxes(self.place, &self.positions, LEAF)?;
            }
            self.positions.values = match self.place.gpu() {
                Some(gpu) => self.iterate_on_gpu(gpu, step)?,
                None => self.iterate_on_cpu(step),
            };
            self.iterations += 1;
        }
        Ok(())
    }

    fn leaves(&self) -> usize {
        self.graph.count().div_ceil(LEAF).next_power_of_two()
    }

    /// A pull's factor. The links' weights add up to twice the rows.
    fn pull(&self, step: TsneStep) -> f64 {
        step.exaggeration / (2 * self.graph.count()) as f64
    }

    fn iterate_on_cpu(&mut self, step: TsneStep) -> Array<f64> {
        let (positions, leaves) = (bytemuck::cast_slice::<_, Quad>(self.positions.values.host()), self.leaves());
        let sorted = Vec::from_iter(self.order.host().iter().map(|&row| positions[row as usize]));
        let mut nodes = vec![Node::zeroed(); 2 * leaves];
        nodes[leaves..].par_iter_mut().zip(sorted.par_chunks(LEAF)).with_min_len(64).for_each(|(node, points)| {
            *node = points[1..].iter().map(Node::of).fold(Node::of(&points[0]), Node::join);
        });
        (1..leaves).rev().for_each(|at| nodes[at] = nodes[2 * at].join(nodes[2 * at + 1]));
        let (angle, is_flat) = (step.angle as f32, self.positions.space.features < 3);
        let of_group = |own: &[Quad]| match is_flat {
            true => vectorized!(pushes::<2>(own, &sorted, &nodes, angle)),
            false => vectorized!(pushes::<3>(own, &sorted, &nodes, angle)),
        };
        let groups: Vec<_> = sorted.par_chunks(LEAF).map(of_group).collect();
        let (mut pushes, mut total) = (vec![[0.0; 4]; positions.len()], 0.0);
        for (at, &row) in self.order.host().iter().enumerate() {
            pushes[row as usize] = std::array::from_fn(|axis| groups[at / LEAF][axis][at % LEAF]);
            total += f64::from(pushes[row as usize][3] - 1.0).max(0.0);
        }
        let (pull, push) = (self.pull(step) as f32, total.max(1e-12).recip() as f32);
        let (graph, mut next) = (self.graph, self.positions.values.host().to_vec());
        let Array::Host(motions) = &mut self.motions else { unreachable!("they are made where the work is") };
        let rows = bytemuck::cast_slice_mut::<_, Quad>(&mut next).par_iter_mut().zip(motions).zip(pushes).enumerate();
        rows.with_min_len(64).for_each(|(row, ((own, motion), pushes))| {
            let (mut pulls, here) = (wide::f32x4::ZERO, wide::f32x4::from(*own));
            for link in graph.links_of(row) {
                let gap = here - wide::f32x4::from(positions[link.to as usize]);
                let [x, y, z, _] = (gap * gap).to_array();
                pulls += gap * wide::f32x4::splat(link.weight / (1.0 + x + y + z));
            }
            for axis in 0..3 {
                let (slope, gain) =
                    (4.0 * (pull * pulls.to_array()[axis] - push * pushes[axis]), motion.gain[axis] + 1.0);
                let gain = if slope * motion.velocity[axis] < 0.0 { gain + 0.2 } else { (gain * 0.8).max(LEAST_GAIN) };
                motion.gain[axis] = gain - 1.0;
                motion.velocity[axis] =
                    step.momentum as f32 * motion.velocity[axis] - step.learning_rate as f32 * gain * slope;
                own[axis] += motion.velocity[axis];
            }
        });
        Array::Host(next)
    }

    fn iterate_on_gpu(&self, gpu: &Gpu, step: TsneStep) -> Result<Array<f64>> {
        let settings = format!("constexpr f32 SOFTENING = {SOFTENING}, LEAST_GAIN = {LEAST_GAIN};");
        let (module, count, leaves) =
            (Module { gpu, source: source!("tsne.cu"), settings }, self.graph.count(), self.leaves());
        let (sorted, pushes) = (Array::<Quad>::unfilled(gpu, leaves * LEAF)?, Array::<Quad>::unfilled(gpu, count)?);
        let (nodes, total) = (Array::<Node>::unfilled(gpu, 2 * leaves)?, Array::<u64>::unfilled(gpu, 1)?);
        let (now, next) = (&self.positions.values, Array::unfilled(gpu, self.positions.values.len())?);
        // The total closeness is an integer, so that the order of its terms does not matter.
        let unit = 2f64.powi(62) / (count as f64).powi(2);
        let (tree, warps) = (words![count, leaves, self.order, sorted, nodes], |count: usize| {
            Grid::new((count * LEAF).div_ceil(THREADS), THREADS)
        });
        let forces = words![self.graph.starts, self.graph.links, pushes, total, unit, self.pull(step)];
        let motion = words![step.momentum, step.learning_rate, self.motions, now, next];
        // SAFETY: the arrays have a place for each row or node, and the sorted points fill all leaves.
        unsafe {
            module.launch(c"sum_leaves", warps(leaves), &[&tree[..], &words![now]].concat())?;
            module.launch(c"sum_nodes", Grid::new(1, 1024), &words![leaves, nodes, total])?;
            let arguments = [&tree[..], &words![step.angle, pushes, total, unit]].concat();
            module.launch(c"push", Grid::new(count.div_ceil(LEAF), THREADS), &arguments)?;
            module.launch(c"move", warps(count), &[&words![count][..], &forces, &motion].concat())?;
        }
        Ok(next)
    }
}

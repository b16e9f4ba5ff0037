//! Weighs each row's neighbours, and joins the lists into a symmetric graph.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::powers::{exp2, log2};
use crate::Result;
use crate::array::{Array, Module, Place, words};
use crate::gpu::{Gpu, Grid, source};
use crate::neighbours::{Metric, Neighbours};
use crate::simd::vectorized;

/// The search for a row's rate of decay starts from 2 to this power on either side of 1 over its mean gap.
const FIRST_STEP: f32 = 16.0;
const STEPS: usize = 22;
/// Rows that the CPU searches for together.
const LANES: usize = 16;

#[derive(Clone, Copy)]
pub enum Weighting {
    /// A half each way.
    Even,
    /// UMAP's: they fall with the distance beyond the nearest, and add up to the logarithm of their number.
    Fuzzy,
    /// t-SNE's: they fall with the squared distance, add up to 1, and have this perplexity.
    Perplexity(f64),
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Link {
    pub to: u32,
    pub weight: f32,
}

/// Each row's links are its own neighbours, and then the rows that only it is a neighbour of.
pub struct Affinity {
    /// Of each row's links, and then their end.
    pub(super) starts: Array<u32>,
    pub(super) links: Array<Link>,
}

fn module(gpu: &Gpu, metric: Metric) -> Module<'_> {
    Module { gpu, source: source!("graph.cu"), settings: format!("typedef f32 Real;\n{}", metric.settings()) }
}

impl Weighting {
    /// Its number for graph.cu, and what the sum or the entropy of `each` weights is to be.
    fn goal(self, each: usize) -> (usize, f32) {
        match self {
            Weighting::Even => (0, 0.0),
            Weighting::Fuzzy => (1, log2((each + 1) as f32)),
            Weighting::Perplexity(perplexity) => (2, log2(perplexity as f32)),
        }
    }

    /// How far each neighbour is beyond the nearest, over the mean of that.
    fn gaps(self, metric: Metric, reduced: &[f64]) -> impl Iterator<Item = f32> {
        let is_fuzzy = matches!(self, Weighting::Fuzzy);
        let measure =
            move |&reduced: &f64| metric.distance(reduced) * if is_fuzzy { 1.0 } else { metric.distance(reduced) };
        let least = reduced.iter().map(measure).find(|&x| x > 0.0 || !is_fuzzy).unwrap_or(0.0);
        let gaps = reduced.iter().map(move |x| (measure(x) - least).max(0.0));
        let mean = gaps.clone().sum::<f64>() / reduced.len() as f64;
        gaps.map(move |gap| if gap > 0.0 { (gap / mean) as f32 } else { 0.0 })
    }

    /// Turns gaps into weights, by bisection.
    #[inline(always)]
    fn calibrate(self, gaps: &mut [[f32; LANES]]) {
        let (goal, is_fuzzy) = (self.goal(gaps.len()).1, matches!(self, Weighting::Fuzzy));
        let (mut powers, mut rates, mut sums, mut step) = ([0.0; LANES], [0.0; LANES], [0.0f32; LANES], FIRST_STEP);
        for _ in 0..STEPS {
            let mut moments = [0.0f32; LANES];
            for lane in 0..LANES {
                (rates[lane], sums[lane]) = (exp2(powers[lane]), 0.0);
            }
            for gaps in &*gaps {
                for lane in 0..LANES {
                    let weight = exp2(-rates[lane] * gaps[lane]);
                    (sums[lane], moments[lane]) = (sums[lane] + weight, weight.mul_add(gaps[lane], moments[lane]));
                }
            }
            for lane in 0..LANES {
                let found =
                    if is_fuzzy { sums[lane] } else { log2(sums[lane]) + rates[lane] * moments[lane] / sums[lane] };
                powers[lane] += if found > goal { step } else { -step };
            }
            step /= 2.0;
        }
        for gaps in gaps {
            for lane in 0..LANES {
                gaps[lane] = exp2(-rates[lane] * gaps[lane]) / if is_fuzzy { 1.0 } else { sums[lane] };
            }
        }
    }

    pub(super) fn weigh(self, place: &Place, neighbours: &Neighbours) -> Result<Array<Link>> {
        let (&Neighbours { metric, each, .. }, count) = (neighbours, neighbours.count());
        let Some(gpu) = place.gpu() else {
            let mut links = Vec::from_iter(neighbours.rows.host().iter().map(|&to| Link { to, weight: 0.5 }));
            let blocks = links.par_chunks_mut(LANES * each).zip(neighbours.distances.host().par_chunks(LANES * each));
            blocks.filter(|_| !matches!(self, Weighting::Even)).for_each(|(links, distances)| {
                let mut turned = vec![[0.0; LANES]; each];
                for (lane, reduced) in distances.chunks(each).enumerate() {
                    turned.iter_mut().zip(self.gaps(metric, reduced)).for_each(|(gaps, gap)| gaps[lane] = gap);
                }
                vectorized!(self.calibrate(&mut turned));
                for (lane, links) in links.chunks_mut(each).enumerate() {
                    links.iter_mut().zip(&turned).for_each(|(link, weights)| link.weight = weights[lane]);
                }
            });
            return Ok(Array::Host(links));
        };
        let (links, (kind, goal)) = (Array::unfilled(gpu, count * each)?, self.goal(each));
        let search = words![kind, f64::from(goal), f64::from(FIRST_STEP), STEPS];
        let arguments = [&words![count, each, neighbours.rows, neighbours.distances, links][..], &search].concat();
        // SAFETY: each pair has its link.
        unsafe { module(gpu, metric).launch(c"weigh", Grid::new(count.div_ceil(64), 64), &arguments)? };
        Ok(links)
    }
}

impl Affinity {
    /// Where two rows are each other's neighbours, the weights add up; fuzzy ones as the chances of either.
    pub fn new(place: &Place, neighbours: Neighbours, weighting: Weighting) -> Result<Affinity> {
        let (own, count, each) = (weighting.weigh(place, &neighbours)?, neighbours.count(), neighbours.each);
        let (overlap, pairs) = (f32::from(matches!(weighting, Weighting::Fuzzy)), count * each);
        let Neighbours { metric, rows, distances, .. } = neighbours;
        drop(distances);
        let Some(gpu) = place.gpu() else { return Ok(Affinity::on_cpu(own.host(), rows.host(), each, overlap)) };
        let (module, weights, keys) =
            (module(gpu, metric), Array::<f32>::unfilled(gpu, pairs)?, Array::unfilled(gpu, pairs)?);
        let (starts, links) = (Array::unfilled(gpu, count + 1)?, Array::unfilled(gpu, 2 * pairs)?);
        // SAFETY: each pair has its weight and its key, and makes two links at most.
        unsafe {
            module.launch(
                c"pair_up",
                Grid::each(pairs),
                &words![count, each, own, f64::from(overlap), weights, keys],
            )?;
            let order = keys.ascending(gpu)?;
            let shared = words![count, each, keys, order, starts];
            module.launch(c"find_starts", Grid::each(count + 1), &shared)?;
            module.launch(c"write_links", Grid::each(pairs), &[&shared[..], &words![rows, weights, links]].concat())?;
        }
        Ok(Affinity { starts, links })
    }

    fn on_cpu(own: &[Link], rows: &[u32], each: usize, overlap: f32) -> Affinity {
        let pair_up = |(pair, link): (usize, &Link)| {
            let first = link.to as usize * each;
            let back = rows[first..first + each].iter().position(|&to| to as usize == pair / each);
            let other = back.map_or(0.0, |at| own[first + at].weight);
            (link.weight + other - overlap * link.weight * other, back.is_none())
        };
        let paired: Vec<(f32, bool)> = own.par_iter().enumerate().map(pair_up).collect();
        let one_way = || own.iter().zip(&paired).enumerate().filter(|(_, (_, paired))| paired.1);
        let mut starts = vec![0u32; own.len() / each + 1];
        one_way().for_each(|(_, (link, _))| starts[link.to as usize + 1] += 1);
        (1..starts.len()).for_each(|row| starts[row] += starts[row - 1] + each as u32);
        let (mut links, mut ends) = (vec![Link::zeroed(); starts[starts.len() - 1] as usize], starts.clone());
        for (end, (own, paired)) in ends.iter_mut().zip(own.chunks(each).zip(paired.chunks(each))) {
            let places = links[*end as usize..].iter_mut();
            places
                .zip(own.iter().zip(paired))
                .for_each(|(place, (link, paired))| *place = Link { weight: paired.0, ..*link });
            *end += each as u32;
        }
        for (pair, (link, paired)) in one_way() {
            links[ends[link.to as usize] as usize] = Link { to: (pair / each) as u32, weight: paired.0 };
            ends[link.to as usize] += 1;
        }
        Affinity { starts: Array::Host(starts), links: Array::Host(links) }
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    #[inline(always)]
    pub(super) fn links_of(&self, row: usize) -> &[Link] {
        &self.links.host()[self.starts.host()[row] as usize..self.starts.host()[row + 1] as usize]
    }
}

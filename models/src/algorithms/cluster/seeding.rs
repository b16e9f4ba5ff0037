//! Chooses rows to serve as k-means centres.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::{Segment, SegmentSums};
use warpframe_kernels::program::{NodeId, Op};

use super::space::{Centre, Space, floats};
use crate::Result;

pub(super) struct Seeder<'a> {
    pub dataset: &'a mut Dataset,
    pub space: Space,
    pub weight: Option<NodeId>,
    /// A sum of squared distances below this is rounding: every row lies on a centre.
    pub negligible: f64,
    random: ChaCha8Rng,
}

/// A value for each row, summed by segments, from which rows are drawn in proportion to it.
struct Odds {
    /// Multiplied together, they give a row's value.
    factors: Vec<NodeId>,
    segments: Vec<(usize, f64)>,
}

impl Odds {
    fn total(&self) -> f64 {
        self.segments.iter().map(|segment| segment.1).sum()
    }
}

/// The position where the running sum of `values` passes `mark`, and how much of `mark` is left.
fn locate(values: impl Iterator<Item = f64>, mut mark: f64) -> (usize, f64) {
    let mut found = (0, 0.0);
    for (position, value) in values.enumerate().filter(|&(_, value)| value > 0.0) {
        found = (position, mark);
        if mark < value {
            break;
        }
        mark -= value;
    }
    found
}

impl<'a> Seeder<'a> {
    pub fn new(dataset: &'a mut Dataset, space: Space, weight: Option<NodeId>, negligible: f64, seed: u64) -> Self {
        Seeder { dataset, space, weight, negligible, random: ChaCha8Rng::seed_from_u64(seed) }
    }

    pub fn centres_at(&self, rows: Vec<usize>) -> Result<Vec<Centre>> {
        self.space.points_at(self.dataset, rows)
    }

    /// The odds for each of `values`, times `weight`.
    fn odds(&mut self, values: &[NodeId], weight: Option<NodeId>) -> Result<Vec<Odds>> {
        let pass = SegmentSums(self.dataset.features(values, weight)?);
        let segments: Vec<Segment> = self.dataset.run(&pass)?;
        let odds = |(column, &value)| Odds {
            factors: [value].into_iter().chain(weight).collect(),
            segments: segments.iter().map(|segment| (segment.rows, segment.totals[column])).collect(),
        };
        Ok(values.iter().enumerate().map(odds).collect())
    }

    fn draw(&mut self, odds: &Odds, count: usize) -> Result<Vec<Centre>> {
        let (total, mut rows) = (odds.total(), Vec::new());
        for _ in 0..count {
            let totals = odds.segments.iter().map(|segment| segment.1);
            let (segment, mark) = locate(totals, self.random.random::<f64>() * total);
            let first: usize = odds.segments[..segment].iter().map(|segment| segment.0).sum();
            let within: Vec<usize> = (first..first + odds.segments[segment].0).collect();
            let mut values = vec![1.0; within.len()];
            for factor in self.dataset.fetch(&odds.factors, &within)? {
                values.iter_mut().zip(floats(&factor)?).for_each(|(value, factor)| *value *= factor);
            }
            rows.push(first + locate(values.into_iter(), mark).0);
        }
        self.centres_at(rows)
    }

    /// Rows drawn in proportion to their weights.
    pub fn at_random(&mut self, count: usize) -> Result<Vec<Centre>> {
        let Some(weight) = self.weight else {
            let rows = rand::seq::index::sample(&mut self.random, self.dataset.rows(), count);
            return self.centres_at(rows.into_vec());
        };
        let odds = self.odds(&[weight], None)?.remove(0);
        self.draw(&odds, count)
    }

    fn odds_by_distance(&mut self, centres: Vec<Centre>) -> Result<Odds> {
        let real = self.space.real(&self.dataset.graph);
        let distance = self.dataset.detached(1, real, |graph| vec![self.space.nearest(graph, &centres)[1]])?[0];
        Ok(self.odds(&[distance], self.weight)?.remove(0))
    }

    /// The weighted sum of the rows' squared distances from their nearest centres.
    pub fn inertia(&mut self, centres: Vec<Centre>) -> Result<f64> {
        let odds = self.odds_by_distance(centres)?;
        self.dataset.release(odds.factors[0]);
        Ok(odds.total())
    }

    /// Rows drawn in proportion to their squared distances from `centres`, if any row has one.
    pub fn far_from(&mut self, centres: Vec<Centre>, count: usize) -> Result<Option<Vec<Centre>>> {
        let odds = self.odds_by_distance(centres)?;
        let drawn = (odds.total() > self.negligible).then(|| self.draw(&odds, count));
        self.dataset.release(odds.factors[0]);
        drawn.transpose()
    }

    /// Greedy k-means++: each centre is the best of a few rows drawn by squared distance.
    pub fn plus_plus(&mut self, count: usize) -> Result<Vec<Centre>> {
        let trials = 2 + (count as f64).ln() as usize;
        let mut centres = self.at_random(1)?;
        let mut odds = self.odds_by_distance(centres.clone())?;
        while centres.len() < count && odds.total() > self.negligible {
            let (closest, mut candidates) = (odds.factors[0], self.draw(&odds, trials)?);
            let real = self.space.real(&self.dataset.graph);
            let if_chosen = self.dataset.detached(trials, real.clone(), |graph| {
                let distances = self.space.distances(graph, &candidates);
                distances.into_iter().map(|distance| graph.add(Op::Least, &[distance, closest], real.clone())).collect()
            })?;

            let mut outcomes = self.odds(&if_chosen, self.weight)?;
            let best = (0..trials).min_by(|&a, &b| outcomes[a].total().total_cmp(&outcomes[b].total()));
            let best = best.unwrap_or_default();
            centres.push(candidates.swap_remove(best));
            odds = outcomes.swap_remove(best);
            for unused in outcomes.iter().map(|odds| odds.factors[0]).chain([closest]) {
                self.dataset.release(unused);
            }
        }
        self.dataset.release(odds.factors[0]);
        centres.resize(count, centres[0].clone());
        Ok(centres)
    }
}

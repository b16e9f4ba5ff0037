//! Chooses rows to serve as k-means centres.

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::{Segment, SegmentSums};
use warpframe_kernels::program::{Dense, DenseKind, NodeId, Op};

use crate::Result;

pub(super) type Centre = Vec<f64>;

pub(super) struct Seeder<'a> {
    pub dataset: &'a mut Dataset,
    /// The centred features.
    pub points: Vec<NodeId>,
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

fn floats(array: &ArrayRef) -> Result<Vec<f64>> {
    Ok(cast(array, &DataType::Float64)?.as_primitive::<Float64Type>().values().to_vec())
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
    pub fn new(
        dataset: &'a mut Dataset,
        points: Vec<NodeId>,
        weight: Option<NodeId>,
        negligible: f64,
        seed: u64,
    ) -> Self {
        Seeder { dataset, points, weight, negligible, random: ChaCha8Rng::seed_from_u64(seed) }
    }

    pub fn centres_at(&self, mut rows: Vec<usize>) -> Result<Vec<Centre>> {
        rows.sort_unstable();
        let columns = self.dataset.fetch(&self.points, &rows)?;
        let columns: Vec<Vec<f64>> = columns.iter().map(floats).collect::<Result<_>>()?;
        Ok((0..rows.len()).map(|row| columns.iter().map(|column| column[row]).collect()).collect())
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

    /// Each row's squared distance from the nearest of `centres`.
    pub fn distance_from(&mut self, centres: Vec<Centre>) -> NodeId {
        self.dataset.graph.dense(Dense::unbiased(DenseKind::Nearest, centres), &self.points)[1]
    }

    fn odds_by_distance(&mut self, centres: Vec<Centre>) -> Result<Odds> {
        let distance = self.distance_from(centres);
        self.dataset.keep(&[distance])?;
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
            let graph = &mut self.dataset.graph;
            let real = graph.data_type(closest).clone();
            let distances = graph.dense(Dense::unbiased(DenseKind::Distances, candidates.clone()), &self.points);
            let if_chosen = |distance| graph.add(Op::Least, &[distance, closest], real.clone());
            let if_chosen: Vec<NodeId> = distances.into_iter().map(if_chosen).collect();
            self.dataset.keep(&if_chosen)?;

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

//! Fits any linear model by passes that measure its loss, on dense and sparse features alike.

use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::{Charge, Loss};
use warpframe_kernels::program::NodeId;

use super::coordinates::Coordinates;
use super::lbfgs::Search;
use super::{FIT_INTERCEPT, MAX_ITER, Solution, TOL};
use crate::Result;
use crate::design::Design;
use crate::features::nodes;
use crate::linalg::{add_scaled, dot};
use crate::options::Options;
use crate::registry::Training;
use crate::statistics::{terms, total_weight};

/// The first steps are taken on one row in this many, if that leaves enough rows.
const SAMPLE_STEP: usize = 16;
const SAMPLE_ROWS_PER_UNKNOWN: usize = 100;
const MOST_SAMPLE_ITERATIONS: usize = 30;
/// The optimum of a sample, or of a rounder loss, is further than this from the true one.
const ROUGH_TOLERANCE: f64 = 1e-3;
/// A loss with a corner is solved with that rounded over each of these multiples of its final width.
const ROUNDINGS: [f64; 3] = [1000.0, 100.0, 10.0];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Intercept {
    None,
    Free,
    /// By `l2`, as if it were one more coefficient.
    Penalized,
}

/// The weighted sum of the loss, plus `l1` times the coefficients' sizes and `l2` times half their squares.
pub(super) struct Problem {
    pub loss: Loss,
    pub targets: NodeId,
    pub margins: usize,
    pub l1: f64,
    pub l2: f64,
    pub is_positive: bool,
    pub intercept: Intercept,
    /// The part of the intercept that has been taken out of the targets.
    pub offset: f64,
    /// Roughly the loss's second derivative by a margin, and a row's loss at the start.
    pub curvature: f64,
    pub usual_loss: f64,
}

impl Problem {
    /// One margin, without a penalty.
    pub fn new(loss: Loss, targets: NodeId, options: &Options) -> Problem {
        let intercept = if options.flag(&FIT_INTERCEPT) { Intercept::Free } else { Intercept::None };
        Problem {
            loss,
            targets,
            margins: 1,
            l1: 0.0,
            l2: 0.0,
            is_positive: false,
            intercept,
            offset: 0.0,
            curvature: 1.0,
            usual_loss: 1.0,
        }
    }

    pub fn has_corners(&self) -> bool {
        self.l1 > 0.0 || self.is_positive
    }

    /// The losses that lead up to the true one.
    fn rounder_losses(&self) -> Vec<Loss> {
        let rounder = |factor: f64| match self.loss {
            Loss::Hinge(Charge::Linear { rounding }) => {
                Some(Loss::Hinge(Charge::Linear { rounding: rounding * factor }))
            }
            Loss::Distance { free, charge: Charge::Linear { rounding } } => {
                Some(Loss::Distance { free, charge: Charge::Linear { rounding: rounding * factor } })
            }
            _ => None,
        };
        ROUNDINGS.into_iter().filter_map(rounder).collect()
    }

    pub fn solve(&self, training: &mut Training) -> Result<Solution> {
        let sparse = training.sparse.iter().map(|column| column.node);
        training.dataset.keep(&[self.targets])?;
        training.dataset.also_read(self.targets);
        training.dataset.settle(&Vec::from_iter(nodes(training.features).into_iter().chain(sparse)))?;
        let (coordinates, is_centred) = (Coordinates::measure(training, self)?, self.intercept != Intercept::None);
        let (dataset, summary, weight) = (&mut *training.dataset, &coordinates.summary, training.weight);
        let design = Design::new(terms(dataset, training.features, &summary.dense_means, is_centred), training.sparse);
        let corners = match self.has_corners() {
            true => {
                coordinates.corners(self.l1 / summary.weight / self.usual_loss, self.is_positive).repeat(self.margins)
            }
            false => Vec::new(),
        };
        let search = Search::from_zero(coordinates.size() * self.margins, corners);
        let mut descent = Descent { problem: self, coordinates: &coordinates, design: &design, weight, search };
        let (most, tolerance) =
            (training.options.count(&MAX_ITER).unwrap_or_default(), training.options.number(&TOL).unwrap_or_default());
        let (mut losses, rough) = (self.rounder_losses(), tolerance.max(ROUGH_TOLERANCE));
        if dataset.rows() / SAMPLE_STEP >= SAMPLE_ROWS_PER_UNKNOWN * descent.search.position.len() {
            // Most steps only find the neighbourhood of the optimum, and a sample finds it as well.
            let sample = &mut dataset
                .sample(&[&design.nodes()[..], &[self.targets], weight.as_slice()].concat(), SAMPLE_STEP)?;
            let sample_weight = total_weight(sample, weight)?;
            for loss in if losses.is_empty() { vec![self.loss] } else { std::mem::take(&mut losses) } {
                descent.run(sample, sample_weight, loss, most.min(MOST_SAMPLE_ITERATIONS), rough)?;
            }
        }
        losses.into_iter().try_for_each(|loss| descent.run(dataset, summary.weight, loss, most, rough))?;
        descent.run(dataset, summary.weight, self.loss, most, tolerance)?;

        let (Search { position, iterations, converged, .. }, stride) = (descent.search, design.width() + 1);
        let numbers = coordinates.numbers(&position);
        Ok(Solution {
            rows: numbers.chunks(stride).map(|margin| margin[1..].to_vec()).collect(),
            bias: numbers.chunks(stride).map(|margin| margin[0] + self.offset).collect(),
            means: coordinates.summary.dense_means,
            iterations: Some(iterations),
            converged,
        })
    }
}

struct Descent<'a> {
    problem: &'a Problem,
    coordinates: &'a Coordinates,
    design: &'a Design,
    weight: Option<NodeId>,
    search: Search,
}

impl Descent<'_> {
    /// Goes on over `dataset`, which may be a sample that has only `own_weight`.
    fn run(&mut self, dataset: &mut Dataset, own_weight: f64, loss: Loss, most: usize, tolerance: f64) -> Result<()> {
        let Descent { problem, coordinates, design, .. } = *self;
        let (mut objective, watch) =
            (design.objective(dataset, loss, problem.targets, self.weight)?, dataset.watch.clone());
        let (share, l2) =
            (1.0 / own_weight / problem.usual_loss, problem.l2 / coordinates.summary.weight / problem.usual_loss);
        let means = &coordinates.summary.means[..design.dense.len()];
        let smooth = |position: &[f64]| {
            let numbers = coordinates.numbers(position);
            let (sum, mut gradient) = objective.at(dataset, &numbers)?;
            gradient.iter_mut().for_each(|slope| *slope *= share);
            let mut value = sum * share;
            for (own, gradient) in numbers.chunks(design.width() + 1).zip(gradient.chunks_mut(design.width() + 1)) {
                value += l2 * dot(&own[1..], &own[1..]) / 2.0;
                add_scaled(&mut gradient[1..], l2, &own[1..]);
                if problem.intercept == Intercept::Penalized {
                    let at_origin = own[0] + problem.offset - dot(&own[1..=means.len()], means);
                    value += l2 * at_origin * at_origin / 2.0;
                    gradient[0] += l2 * at_origin;
                    add_scaled(&mut gradient[1..], -l2 * at_origin, means);
                }
            }
            Ok((value, coordinates.gradient(&gradient)))
        };
        let outcome = self.search.minimize(smooth, most, tolerance, &watch);
        dataset.clear_workspaces();
        outcome
    }
}

//! The coordinates in which a linear model is solved, where the features are of equal size and, if they are few,
//! uncorrelated. That changes the path and not the optimum, and makes unscaled data cost no more steps.

use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{Mat, MatMut, Par};

use super::descent::{Intercept, Problem};
use super::lbfgs::Corner;
use crate::Result;
use crate::linalg::{cholesky, dot};
use crate::registry::Training;
use crate::statistics::{Spread, Summary};

/// Beyond this, the covariance matrix costs more than the steps that it saves.
const MOST_WHITENED_FEATURES: usize = 512;
/// Keeps rounding noise along collinear features from being magnified.
const RIDGE: f64 = 1e-5;

/// L, where L Lᵀ is the Hessian by one margin's unknowns at the start.
enum Whitening {
    Full(Mat<f64>),
    Diagonal(Vec<f64>),
}

/// A margin's numbers are its bias and then a weight for each feature.
pub(super) struct Coordinates {
    pub summary: Summary,
    whitening: Whitening,
    /// Which of the numbers are unknown. A sparse index that no row has stays 0.
    unknowns: Vec<usize>,
    /// For each unknown, what the bias gives up for a unit of it. This centres sparse columns without filling them.
    centres: Vec<f64>,
}

impl Coordinates {
    pub fn measure(training: &mut Training, problem: &Problem) -> Result<Coordinates> {
        let (dense, is_centred) = (training.features.len(), problem.intercept != Intercept::None);
        let is_full = training.sparse.is_empty() && dense <= MOST_WHITENED_FEATURES && !problem.has_corners();
        let spread =
            is_full.then(|| Spread::measure(training.dataset, training.features, training.weight)).transpose()?;
        let summary = spread.as_ref().map_or_else(|| Summary::measure(training), |spread| Ok(spread.summary()))?;
        let is_used = |&number: &usize| number <= dense || summary.squares(number - 1) > 0.0;
        let unknowns = Vec::from_iter((usize::from(!is_centred)..=training.width()).filter(is_used));
        // How the intercept at the origin follows from each number.
        let lever = |number: usize| number.checked_sub(1).map_or(1.0, |feature| -summary.means[feature]);
        let l2 = problem.l2 / summary.weight;
        let hessian = |a: usize, b: usize| {
            let product = match (a.min(b), &spread) {
                (0, _) => f64::from(a == b),
                (_, Some(spread)) => spread.scatter.covariance(a - 1, b - 1),
                (_, None) => summary.variances[a - 1],
            };
            let data = problem.curvature * if is_centred { product } else { product + lever(a) * lever(b) };
            let of_intercept = if problem.intercept == Intercept::Penalized { l2 * lever(a) * lever(b) } else { 0.0 };
            match (data + of_intercept) * if a == b { 1.0 + RIDGE } else { 1.0 }
                + if a == b && a > 0 { l2 } else { 0.0 }
            {
                0.0 => f64::from(a == b),
                entry => entry / problem.usual_loss,
            }
        };
        let whitening = match is_full {
            true => Whitening::Full(cholesky(
                Mat::from_fn(unknowns.len(), unknowns.len(), |a, b| hessian(unknowns[a], unknowns[b])).as_ref(),
            )?),
            false => Whitening::Diagonal(unknowns.iter().map(|&number| hessian(number, number).sqrt()).collect()),
        };
        let centres =
            unknowns.iter().map(|&number| if is_centred && number > dense { -lever(number) } else { 0.0 }).collect();
        Ok(Coordinates { summary, whitening, unknowns, centres })
    }

    /// How many unknowns a margin has.
    pub fn size(&self) -> usize {
        self.unknowns.len()
    }

    /// For one margin, where a unit of a coefficient costs `l1`.
    pub fn corners(&self, l1: f64, is_positive: bool) -> Vec<Corner> {
        let Whitening::Diagonal(roots) = &self.whitening else { return Vec::new() };
        let corner = |(&number, root)| if number == 0 { Corner::NONE } else { Corner::new(l1 / root, is_positive) };
        self.unknowns.iter().zip(roots).map(corner).collect()
    }

    /// Multiplies each margin's unknowns by L⁻¹, or by its transpose.
    fn solve(&self, all: &mut [f64], transposed: bool) {
        let (size, margins) = (self.size(), all.len() / self.size());
        match &self.whitening {
            Whitening::Diagonal(roots) => {
                all.chunks_mut(size).for_each(|own| own.iter_mut().zip(roots).for_each(|(x, root)| *x /= root))
            }
            Whitening::Full(lower) => match (MatMut::from_column_major_slice_mut(all, size, margins), transposed) {
                (all, true) => solve_upper_triangular_in_place(lower.transpose(), all, Par::Seq),
                (all, false) => solve_lower_triangular_in_place(lower.as_ref(), all, Par::Seq),
            },
        }
    }

    /// The margins' numbers at a position.
    pub fn numbers(&self, position: &[f64]) -> Vec<f64> {
        let (mut solved, stride) = (position.to_vec(), self.summary.means.len() + 1);
        self.solve(&mut solved, true);
        let mut numbers = vec![0.0; position.len() / self.size() * stride];
        for (numbers, own) in numbers.chunks_mut(stride).zip(solved.chunks(self.size())) {
            self.unknowns.iter().zip(own).for_each(|(&at, &x)| numbers[at] = x);
            numbers[0] -= dot(own, &self.centres);
        }
        numbers
    }

    /// The gradient by the position, from that by the numbers.
    pub fn gradient(&self, by_numbers: &[f64]) -> Vec<f64> {
        let mut gradient = Vec::new();
        for own in by_numbers.chunks(self.summary.means.len() + 1) {
            gradient.extend(self.unknowns.iter().zip(&self.centres).map(|(&at, centre)| own[at] - centre * own[0]));
        }
        self.solve(&mut gradient, false);
        gradient
    }
}

//! Least squares, with any penalty. Up to some thousands of dense features, one pass finds all that it needs.

use faer::{ColRef, Mat};
use warpframe_kernels::program::DenseKind;

use super::descent::Problem;
use super::lbfgs::{Corner, Search};
use super::regressors::squared_errors;
use super::{ALPHA, FIT_INTERCEPT, MAX_ITER, Solution, TOL, max_iter, normal_equations};
use crate::Result;
use crate::linalg::dot;
use crate::options::{CATEGORICAL_FEATURES, Kind, OptionSpec, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::MOST_COVARIANCE_FEATURES;

/// With a penalty, more features than this are solved sooner by iterating over the rows.
const MOST_PENALIZED_FEATURES: usize = 2048;
/// Iterations that read no rows cost little, so they go this much further than `tol`.
const FINER: f64 = 1e-3;

const POSITIVE: OptionSpec = OptionSpec::new(&["positive"], Kind::Flag(false), "Allow no coefficient below 0.");
const L1_RATIO: OptionSpec =
    OptionSpec::new(&["l1_ratio"], Kind::Fraction(Some(0.5)), "The share of the penalty that is L1.");

pub(crate) const LINEAR_REGRESSION: Algorithm = Algorithm {
    names: &["linear_regression"],
    about: "Ordinary least squares. Where dense features are collinear it gives the solution of least norm. It iterates only \
            for `positive`, for sparse columns, and for thousands of features. Learns `coef` and `intercept`.",
    task: Task::Regressor,
    options: &[FIT_INTERCEPT, POSITIVE, max_iter(1000), TOL, CATEGORICAL_FEATURES],
    inputs: Inputs::OrSparse,
    effort: 2.0,
    fit: |training| fit(training, Penalty::default()),
};

pub(crate) const RIDGE: Algorithm = Algorithm {
    names: &["ridge"],
    about: "As `linear_regression`, but minimizes the summed squared errors plus alpha times the squared coefficients.",
    options: &[ALPHA, FIT_INTERCEPT, POSITIVE, max_iter(1000), TOL, CATEGORICAL_FEATURES, SEED],
    fit: |training| {
        fit(training, Penalty { summed_l2: training.options.number(&ALPHA).unwrap_or_default(), ..Penalty::default() })
    },
    ..LINEAR_REGRESSION
};

pub(crate) const LASSO: Algorithm = Algorithm {
    names: &["lasso"],
    about: "Minimizes half the mean squared error plus alpha times the coefficients' sizes, which makes some exactly 0. Learns \
            `coef`, `intercept` and `n_iter`.",
    fit: |training| mixed(training, 1.0),
    ..RIDGE
};

pub(crate) const ELASTIC_NET: Algorithm = Algorithm {
    names: &["elastic_net"],
    about: "As `lasso`, with a mix of the coefficients' sizes and half their squares as the penalty.",
    options: &[ALPHA, L1_RATIO, FIT_INTERCEPT, POSITIVE, max_iter(1000), TOL, CATEGORICAL_FEATURES, SEED],
    fit: |training| mixed(training, training.options.number(&L1_RATIO).unwrap_or_default()),
    ..RIDGE
};

/// What the coefficients' sizes and half their squares cost beside half the mean squared error.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Penalty {
    pub l1: f64,
    pub l2: f64,
    /// Beside half the sum.
    pub summed_l2: f64,
}

impl Penalty {
    fn l2_for(self, total_weight: f64) -> f64 {
        self.l2 + self.summed_l2 / total_weight
    }
}

fn mixed(training: &mut Training, l1_share: f64) -> Result<Fitted> {
    let alpha = training.options.number(&ALPHA).unwrap_or_default();
    fit(training, Penalty { l1: alpha * l1_share, l2: alpha * (1.0 - l1_share), summed_l2: 0.0 })
}

pub(super) fn fit(training: &mut Training, penalty: Penalty) -> Result<Fitted> {
    let most = if penalty == Penalty::default() { MOST_COVARIANCE_FEATURES - 1 } else { MOST_PENALIZED_FEATURES };
    let solution = if training.sparse.is_empty() && training.features.len() <= most {
        by_products(training, penalty)?
    } else {
        let ((problem, weight), is_positive) = (squared_errors(training)?, training.options.flag(&POSITIVE));
        Problem { l1: 2.0 * weight * penalty.l1, l2: 2.0 * weight * penalty.l2_for(weight), is_positive, ..problem }
            .solve(training)?
    };
    Ok(solution.fitted(training, DenseKind::Linear, None))
}

fn by_products(training: &mut Training, penalty: Penalty) -> Result<Solution> {
    let (width, options) = (training.features.len(), training.options);
    let (columns, spread, mut solution) = Solution::without_coefficients(training)?;
    let (mut products, l2) =
        (spread.products(width + 1, options.flag(&FIT_INTERCEPT)), penalty.l2_for(spread.scatter.weight));
    (0..width).for_each(|feature| products[(feature, feature)] += l2);
    if penalty.l1 == 0.0 && !options.flag(&POSITIVE) {
        solution.rows.push(normal_equations::solve(training, &columns, &solution.means, &products, l2)?);
        return Ok(solution);
    }

    // The features and the target are scaled to size 1.
    let sizes =
        Vec::from_iter((0..=width).map(|at| if products[(at, at)] > 0.0 { products[(at, at)].sqrt() } else { 1.0 }));
    let scaled = Mat::from_fn(width + 1, width + 1, |a, b| products[(a, b)] / sizes[a] / sizes[b]);
    let smooth = |position: &[f64]| {
        let with_target = [position, &[-1.0]].concat();
        let mut gradient = Vec::from_iter((&scaled * ColRef::from_slice(&with_target)).iter().copied());
        let value = dot(&gradient, &with_target) / 2.0;
        gradient.pop();
        Ok((value, gradient))
    };
    let corners =
        sizes[..width].iter().map(|size| Corner::new(penalty.l1 / size / sizes[width], options.flag(&POSITIVE)));
    let (mut search, tolerance) =
        (Search::from_zero(width, corners.collect()), options.number(&TOL).unwrap_or_default());
    search.minimize(
        smooth,
        options.count(&MAX_ITER).unwrap_or_default(),
        tolerance * FINER,
        &training.dataset.watch,
    )?;
    solution.rows.push(search.position.iter().zip(&sizes).map(|(x, size)| x / size * sizes[width]).collect());
    Ok(Solution { iterations: Some(search.iterations), converged: search.steepest <= tolerance, ..solution })
}

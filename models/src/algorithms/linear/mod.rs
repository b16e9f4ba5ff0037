//! Linear models.

mod classifiers;
mod coordinates;
mod descent;
mod lars;
mod lbfgs;
mod least_squares;
mod normal_equations;
mod regressors;

pub(crate) use classifiers::{LINEAR_SVC, LOGISTIC_REGRESSION};
pub(crate) use lars::LARS;
pub(crate) use least_squares::{ELASTIC_NET, LASSO, LINEAR_REGRESSION, RIDGE};
pub(crate) use regressors::{GAMMA_REGRESSOR, LINEAR_SVR, POISSON_REGRESSOR, TWEEDIE_REGRESSOR};
use warpframe_kernels::program::{Dense, DenseKind};

use crate::Result;
use crate::design::Design;
use crate::features::{Feature, widened};
use crate::model::Parameter;
use crate::options::{Kind, OptionSpec};
use crate::registry::{Fitted, Training};
use crate::statistics::{Spread, terms};

/// The width over which the corner of a hinge or of an absolute error is rounded, in units of the target.
const CORNER_ROUNDING: f64 = 1e-3;

const FIT_INTERCEPT: OptionSpec = OptionSpec::new(&["fit_intercept"], Kind::Flag(true), "Learn a constant term.");
const C: OptionSpec = OptionSpec::new(&["c"], Kind::Positive(1.0), "The inverse of the penalty's strength.");
const ALPHA: OptionSpec = OptionSpec::new(&["alpha"], Kind::NotNegative(1.0), "The penalty's strength.");
const TOL: OptionSpec = OptionSpec::new(
    &["tol"],
    Kind::NotNegative(1e-4),
    "Stop when no entry of the gradient, for whitened features, is larger.",
);
const MAX_ITER: OptionSpec = max_iter(100);

const fn max_iter(default: i64) -> OptionSpec {
    OptionSpec::new(&["max_iter"], Kind::Count { least: 1, default: Some(default) }, "The most L-BFGS iterations.")
}

/// Each margin's coefficients and bias. With an intercept, that is for dense features less their means.
struct Solution {
    rows: Vec<Vec<f64>>,
    bias: Vec<f64>,
    means: Vec<(f64, f64)>,
    iterations: Option<usize>,
    converged: bool,
}

impl Solution {
    /// For least squares: the features as Float64 and then the target, their spread, and the part of a solution that follows from it.
    fn without_coefficients(training: &mut Training) -> Result<(Vec<Feature>, Spread, Solution)> {
        let columns =
            [widened(&mut training.dataset.graph, training.features), vec![training.number()?.clone()]].concat();
        let (spread, width) = (Spread::measure(training.dataset, &columns, training.weight)?, training.features.len());
        let bias = vec![if training.options.flag(&FIT_INTERCEPT) { spread.mean(width) } else { 0.0 }];
        let means = spread.means[..width].to_vec();
        Ok((columns, spread, Solution { rows: Vec::new(), bias, means, iterations: None, converged: true }))
    }

    /// For a single margin of two classes, `positive` is the one that it speaks for.
    fn fitted(self, training: &mut Training, kind: DenseKind, positive: Option<usize>) -> Fitted {
        let (Solution { mut rows, mut bias, means, iterations, converged }, is_centred) =
            (self, training.options.flag(&FIT_INTERCEPT));
        if !converged {
            training.warn_of_no_convergence(iterations.unwrap_or_default());
        }
        let at_origin = |(row, bias): (&Vec<f64>, &f64)| match is_centred {
            true => bias - row.iter().zip(&means).map(|(coefficient, mean)| coefficient * mean.0).sum::<f64>(),
            false => 0.0,
        };
        let intercepts = Vec::from_iter(rows.iter().zip(&bias).map(at_origin));
        let mut parameters = match kind {
            DenseKind::Linear => {
                vec![Parameter::by_feature("coef", rows[0].clone()), Parameter::scalar("intercept", intercepts[0])]
            }
            _ => vec![Parameter::matrix("coef", rows.clone()), Parameter::by_index("intercept", intercepts)],
        };
        parameters.extend(iterations.map(|count| Parameter::scalar("n_iter", count as f64)));
        if let Some(class) = positive {
            rows.insert(1 - class, vec![0.0; training.width()]);
            bias.insert(1 - class, 0.0);
        }
        let wide = widened(&mut training.dataset.graph, training.features);
        let design = Design::new(terms(training.dataset, &wide, &means, is_centred), training.sparse);
        Fitted {
            outputs: design.outputs(&mut training.dataset.graph, Dense { kind, rows, bias }),
            parameters,
            converged,
        }
    }
}

//! Linear regressors with other losses than least squares: generalized linear models and support vectors.

use warpframe_kernels::passes::{Charge, Loss};
use warpframe_kernels::program::DenseKind;

use super::descent::{Intercept, Problem};
use super::least_squares::{self, Penalty};
use super::{ALPHA, C, CORNER_ROUNDING, FIT_INTERCEPT, MAX_ITER, TOL, max_iter};
use crate::options::{CATEGORICAL_FEATURES, Kind, OptionSpec, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::moments;
use crate::{Result, refuse};

const POWER: OptionSpec = OptionSpec::new(
    &["power"],
    Kind::Number(Some(0.0)),
    "The variance goes with the mean to this power, which is not between 0 and 1.",
);
const LINK: OptionSpec = OptionSpec::new(
    &["link"],
    Kind::Choice(&["auto", "log", "identity"]),
    "What of the mean is linear. 'auto' is 'log' for a positive power, and else 'identity', which only power 0 has.",
);
const EPSILON: OptionSpec = OptionSpec::new(&["epsilon"], Kind::NotNegative(0.0), "The error that costs nothing.");
const LOSS: OptionSpec = OptionSpec::new(
    &["loss"],
    Kind::Choice(&["epsilon_insensitive", "squared_epsilon_insensitive"]),
    "Charge the error beyond `epsilon`, or its square.",
);

pub(crate) const POISSON_REGRESSOR: Algorithm = Algorithm {
    names: &["poisson_regressor"],
    about: "For counts. Minimizes half the mean Poisson deviance of the margin's exponential, plus alpha times half the squared \
            coefficients. Learns `coef`, `intercept` and `n_iter`.",
    task: Task::Regressor,
    options: &[ALPHA, FIT_INTERCEPT, MAX_ITER, TOL, CATEGORICAL_FEATURES],
    inputs: Inputs::OrSparse,
    effort: 5.0,
    fit: |training| with_log_link(training, 1.0),
};

pub(crate) const GAMMA_REGRESSOR: Algorithm = Algorithm {
    names: &["gamma_regressor"],
    about: "As `poisson_regressor`, with the gamma deviance, for positive amounts.",
    fit: |training| with_log_link(training, 2.0),
    ..POISSON_REGRESSOR
};

pub(crate) const TWEEDIE_REGRESSOR: Algorithm = Algorithm {
    names: &["tweedie_regressor"],
    about: "As `poisson_regressor`, for any Tweedie distribution. A power between 1 and 2 suits amounts that are often 0.",
    options: &[POWER, LINK, ALPHA, FIT_INTERCEPT, MAX_ITER, TOL, CATEGORICAL_FEATURES],
    fit: tweedie,
    ..POISSON_REGRESSOR
};

pub(crate) const LINEAR_SVR: Algorithm = Algorithm {
    names: &["linear_svr"],
    about: "Minimizes c times the weighted loss, plus half the squares of the coefficients and of the intercept. Learns `coef`, \
            `intercept` and `n_iter`.",
    options: &[C, EPSILON, LOSS, FIT_INTERCEPT, max_iter(1000), TOL, CATEGORICAL_FEATURES, SEED],
    effort: 15.0,
    fit: support_vectors,
    ..POISSON_REGRESSOR
};

fn tweedie(training: &mut Training) -> Result<Fitted> {
    let (options, power) = (training.options, training.options.number(&POWER).unwrap_or_default());
    match options.is(&LINK, "log") || (options.is(&LINK, "auto") && power > 0.0) {
        _ if power > 0.0 && power < 1.0 => {
            refuse!("tweedie_regressor's option power cannot be {power}: none is between 0 and 1")
        }
        true => with_log_link(training, power),
        false if power == 0.0 => least_squares::fit(
            training,
            Penalty { l2: options.number(&ALPHA).unwrap_or_default(), ..Penalty::default() },
        ),
        false => refuse!("tweedie_regressor has the identity link only for power 0; give link => 'log'"),
    }
}

fn with_log_link(training: &mut Training, power: f64) -> Result<Fitted> {
    let (target, options) = (training.number()?, training.options);
    let found = moments(training.dataset, std::slice::from_ref(target), training.weight)?[0];
    let (name, mean, least) = (training.name, found.mean().0, found.min);
    if (power >= 2.0 && least <= 0.0) || (power >= 1.0 && least < 0.0) {
        refuse!(
            "{name} needs a target {}, and \"{}\" is as low as {least}",
            if power >= 2.0 { "above 0" } else { "of 0 or more" },
            target.name
        );
    } else if mean <= 0.0 {
        refuse!("{name} needs a target whose mean is above 0, and that of \"{}\" is {mean}", target.name);
    }
    // The intercept takes the target's unit, so that the margins start right, at 0.
    let unit = if options.flag(&FIT_INTERCEPT) { mean } else { 1.0 };
    let (targets, curvature) =
        (target.scaled(&mut training.dataset.graph, 0.0, 1.0 / unit, 0.0, None), (mean / unit).powf(2.0 - power));
    let problem = Problem {
        l2: options.number(&ALPHA).unwrap_or_default() * found.weight / unit.powf(2.0 - power),
        offset: unit.ln(),
        curvature,
        usual_loss: curvature * if unit == mean { (found.variance() / (mean * mean)).clamp(1e-6, 1.0) } else { 1.0 },
        ..Problem::new(Loss::Tweedie { power }, targets, options)
    };
    let mut fitted = problem.solve(training)?.fitted(training, DenseKind::Linear, None);
    fitted.outputs[0] = training.dataset.graph.call("exp", &fitted.outputs);
    Ok(fitted)
}

/// The problem of squared errors, without a penalty, and the rows' total weight.
pub(super) fn squared_errors(training: &mut Training) -> Result<(Problem, f64)> {
    let (target, options) = (training.number()?, training.options);
    let found = moments(training.dataset, std::slice::from_ref(target), training.weight)?[0];
    let offset = if options.flag(&FIT_INTERCEPT) { found.mean().0 } else { 0.0 };
    let (targets, squares) = (
        target.scaled(&mut training.dataset.graph, offset, 1.0, 0.0, None),
        found.variance() + (found.mean().0 - offset).powi(2),
    );
    let problem = Problem::new(Loss::Distance { free: 0.0, charge: Charge::Squared }, targets, options);
    Ok((
        Problem { offset, curvature: 2.0, usual_loss: if squares > 0.0 { squares } else { 1.0 }, ..problem },
        found.weight,
    ))
}

fn support_vectors(training: &mut Training) -> Result<Fitted> {
    let (options, mut problem, mut charge) = (training.options, squared_errors(training)?.0, Charge::Squared);
    if options.is(&LOSS, "epsilon_insensitive") {
        let unit = problem.usual_loss.sqrt();
        (charge, problem.curvature, problem.usual_loss) =
            (Charge::Linear { rounding: CORNER_ROUNDING * unit }, 1.0 / unit, unit);
    }
    let problem = Problem {
        loss: Loss::Distance { free: options.number(&EPSILON).unwrap_or_default(), charge },
        l2: 1.0 / options.number(&C).unwrap_or_default(),
        intercept: if problem.intercept == Intercept::Free { Intercept::Penalized } else { Intercept::None },
        ..problem
    };
    Ok(problem.solve(training)?.fitted(training, DenseKind::Linear, None))
}

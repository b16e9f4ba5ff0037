//! Logistic regression and the linear support vector classifier.

use warpframe_kernels::passes::{Charge, Loss};
use warpframe_kernels::program::DenseKind;

use super::descent::{Intercept, Problem};
use super::{C, CORNER_ROUNDING, FIT_INTERCEPT, MAX_ITER, TOL, max_iter};
use crate::options::{CATEGORICAL_FEATURES, CLASS_WEIGHT, Kind, OptionSpec, POS_LABEL, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::target::weigh_classes;
use crate::{Result, refuse};

const PENALTY: OptionSpec = OptionSpec::new(
    &["penalty"],
    Kind::Choice(&["l2", "l1", "elasticnet", "none"]),
    "Half the coefficients' squares, their sizes, a mix by `l1_ratio`, or nothing. The intercept is never penalized.",
);
const L1_RATIO: OptionSpec = OptionSpec::new(
    &["l1_ratio"],
    Kind::Fraction(None),
    "The share of the penalty that is L1. It implies 'elasticnet'.",
);
const SVC_PENALTY: OptionSpec = OptionSpec::new(
    &["penalty"],
    Kind::Choice(&["l2", "l1"]),
    "Half the squares of the coefficients and of the intercept, or the sizes of the coefficients alone.",
);
const LOSS: OptionSpec = OptionSpec::new(
    &["loss"],
    Kind::Choice(&["squared_hinge", "hinge"]),
    "What a row costs for falling short of the margin.",
);

pub(crate) static LOGISTIC_REGRESSION: Algorithm = Algorithm {
    names: &["logistic_regression"],
    about: "Minimizes c times the weighted log loss plus the penalty; multinomial for more than two classes. Learns `coef`, \
            `intercept` and `n_iter`. With two classes they describe the positive one; with more, `index` counts the classes \
            in ascending order.",
    task: Task::Classifier,
    options: &[C, PENALTY, L1_RATIO, CLASS_WEIGHT, FIT_INTERCEPT, MAX_ITER, TOL, POS_LABEL, CATEGORICAL_FEATURES, SEED],
    inputs: Inputs::OrSparse,
    effort: 5.0,
    fit: logistic,
};

pub(crate) static LINEAR_SVC: Algorithm = Algorithm {
    names: &["linear_svc"],
    about: "Minimizes c times the weighted hinge loss plus the penalty, for each class against the rest. It gives scores and \
            no probabilities, and learns what `logistic_regression` does.",
    task: Task::MarginClassifier,
    options: &[
        C,
        LOSS,
        SVC_PENALTY,
        CLASS_WEIGHT,
        FIT_INTERCEPT,
        max_iter(1000),
        TOL,
        POS_LABEL,
        CATEGORICAL_FEATURES,
        SEED,
    ],
    inputs: Inputs::OrSparse,
    effort: 10.0,
    fit: support_vectors,
};

fn fit(training: &mut Training, problem: Problem, kind: DenseKind) -> Result<Fitted> {
    let classes = training.classes()?;
    if training.options.is_given(&CLASS_WEIGHT) {
        weigh_classes(training, classes, None)?;
    }
    let margins = if classes.positive.is_some() { 1 } else { classes.texts.len() };
    let mut solution = Problem { margins, ..problem }.solve(training)?;
    if classes.positive == Some(0) {
        solution.rows[0].iter_mut().chain(&mut solution.bias).for_each(|number| *number = 0.0 - *number);
    }
    Ok(solution.fitted(training, kind, classes.positive))
}

fn logistic(training: &mut Training) -> Result<Fitted> {
    let (options, classes) = (training.options, training.classes()?);
    let (penalty, strength) =
        (options.text(&PENALTY).unwrap_or_default(), 1.0 / options.number(&C).unwrap_or_default());
    let [l1, l2] = match (&*penalty, options.number(&L1_RATIO)) {
        (_, Some(share)) if penalty == "elasticnet" || !options.is_given(&PENALTY) => [share, 1.0 - share],
        ("l2", None | Some(0.0)) => [0.0, 1.0],
        ("l1", None | Some(1.0)) => [1.0, 0.0],
        ("none", None) => [0.0, 0.0],
        (_, None) => refuse!("logistic_regression needs l1_ratio with penalty => 'elasticnet'"),
        (_, Some(_)) => refuse!("logistic_regression's option l1_ratio does not go with penalty => '{penalty}'"),
    };
    let curvature = if classes.positive.is_some() { 0.25 } else { 1.0 / classes.texts.len() as f64 };
    let problem =
        Problem { l1: l1 * strength, l2: l2 * strength, curvature, ..Problem::new(Loss::Log, classes.node, options) };
    fit(training, problem, DenseKind::Softmax)
}

fn support_vectors(training: &mut Training) -> Result<Fitted> {
    let options = training.options;
    let charge =
        if options.is(&LOSS, "hinge") { Charge::Linear { rounding: CORNER_ROUNDING } } else { Charge::Squared };
    let (mut problem, strength) = (
        Problem::new(Loss::Hinge(charge), training.classes()?.node, options),
        1.0 / options.number(&C).unwrap_or_default(),
    );
    match options.is(&SVC_PENALTY, "l1") {
        true => problem.l1 = strength,
        false if problem.intercept == Intercept::None => problem.l2 = strength,
        false => (problem.l2, problem.intercept) = (strength, Intercept::Penalized),
    }
    fit(
        training,
        Problem { curvature: if charge == Charge::Squared { 2.0 } else { 1.0 }, ..problem },
        DenseKind::Greatest,
    )
}

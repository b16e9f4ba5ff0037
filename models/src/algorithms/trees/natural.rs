//! Natural-gradient boosting: trees learn a distribution's parameters, by steps of its gradient over its Fisher information.

use warpframe_kernels::program::{Comparison, NodeId};

use super::booster::boosting_options;
use super::parametric::{Axis, Slopes, boost, fit_constants, losses, means};
use crate::calculus::{Term, Terms};
use crate::family::Family;
use crate::features::Feature;
use crate::options::{Kind, OptionSpec, Options};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::moments;
use crate::target::number;
use crate::{Error, Result, refuse};

/// A leaf moves a logarithm by at most this, before the learning rate.
const MOST_LOG_STEP: f64 = 1.0;
/// A split's gain is a score test's χ², and the best of many cuts gains about this by chance. Trees that fit such noise
/// would shrink the spread until it no longer covers new rows.
const LEAST_GAIN: f64 = 10.0;
const TWEEDIE_POWERS: std::ops::RangeInclusive<f64> = 1.01..=1.99;

const DISTRIBUTION: OptionSpec = OptionSpec::new(
    &["distribution"],
    Kind::Choice(&["normal", "lognormal", "gamma", "poisson", "student_t", "negative_binomial", "tweedie"]),
    "The family whose parameters are learned.",
);
const POWER: OptionSpec = OptionSpec::new(
    &["power"],
    Kind::Size,
    "For 'tweedie': the power of the mean that the variance grows as, from 1.01 to 1.99; by default 1.5.",
);
pub(crate) const EVENT: OptionSpec = OptionSpec::new(
    &["event"],
    Kind::Text,
    "The column that is true or 1 where the time was observed, and false or 0 where it is only known to be longer. By \
     default all were observed.",
);

pub(crate) static NATURAL_BOOSTING: Algorithm = Algorithm {
    names: &["natural_boosting"],
    about: "Boosted trees for each parameter of the target's distribution. Predicts its mean, parameters and quantiles. \
            Learns `feature_importances` and `n_estimators`, the rounds kept.",
    task: Task::Distribution,
    options: boosting_options!(depth 4, gamma LEAST_GAIN, DISTRIBUTION, POWER),
    inputs: Inputs::Numbered,
    effort: 300.0,
    fit: |training| fit(training, family(training.options)?),
};

pub(crate) static WEIBULL_BOOSTING: Algorithm = Algorithm {
    names: &["weibull_boosting"],
    about: "Boosted trees for the scale and the shape of a time that may be censored. Predicts its median, quantiles and \
            chances of survival. Learns `feature_importances` and `n_estimators`, the rounds kept.",
    task: Task::Survival,
    options: boosting_options!(depth 3, gamma LEAST_GAIN, EVENT),
    fit: |training| fit(training, Family::Weibull),
    ..NATURAL_BOOSTING
};

pub(crate) fn family(options: &Options) -> Result<Family> {
    Ok(match (&*options.text(&DISTRIBUTION).unwrap_or_default(), options.number(&POWER)) {
        ("tweedie", Some(power)) if !TWEEDIE_POWERS.contains(&power) => {
            refuse!(
                "the power of 'tweedie' must be from 1.01 to 1.99, not {power}; at the ends are 'poisson' and 'gamma'"
            )
        }
        ("tweedie", power) => Family::Tweedie { power: power.unwrap_or(1.5) },
        (_, Some(_)) => refuse!("power is for distribution => 'tweedie'"),
        ("lognormal", _) => Family::LogNormal,
        ("gamma", _) => Family::Gamma,
        ("poisson", _) => Family::Poisson,
        ("student_t", _) => Family::StudentT,
        ("negative_binomial", _) => Family::NegativeBinomial,
        _ => Family::Normal,
    })
}

fn slopes<'g>(family: Family, raw: &[Term<'g>], y: Term<'g>, event: Term<'g>) -> Result<Slopes<'g>> {
    let parameters = family.of_raw(raw);
    let loss = family.surprise(&parameters, y, event);
    let gradient =
        |&raw: &Term<'g>| Ok(loss.derivative(raw).map_err(Error::Invalid)?.unwrap_or_else(|| y.terms.number(0.0)));
    let curvature = (0..).map(|at| [at, at]).zip(family.information(&parameters, y)).collect();
    Ok(Slopes { loss, gradients: raw.iter().map(gradient).collect::<Result<_>>()?, curvature })
}

/// 1 where the time was observed, and 0 elsewhere.
fn read_events(training: &mut Training) -> Result<NodeId> {
    let Some(source) = training.given.first() else {
        return Ok(Terms::on(&mut training.dataset.graph).number(1.0).node);
    };
    let (event, name) = (number(training.dataset, source), &source.name);
    let terms = Terms::on(&mut training.dataset.graph);
    let other = Feature {
        name: event.name.clone(),
        node: terms.of(event.node).when(Comparison::Equal, 1.0, 0.0, terms.of(event.node)).node,
    };
    let found = moments(training.dataset, &[event.clone(), other], None)?;
    if found[0].missing > 0 {
        refuse!("the event \"{name}\" is NULL or NaN in {} rows", found[0].missing);
    } else if let Some(value) = [found[1].min, found[1].max].into_iter().find(|&value| value != 0.0) {
        refuse!("the event \"{name}\" must be true or false, or 1 or 0, but has the value {value}");
    } else if found[0].max == 0.0 {
        refuse!("the event \"{name}\" never happens: every time is censored, so there is nothing to learn from");
    }
    Ok(event.node)
}

/// Checks the target, and guesses the raw parameters.
fn first_guess(training: &mut Training, family: Family) -> Result<Vec<f64>> {
    let target = training.number()?;
    let (mut found, name) =
        (moments(training.dataset, std::slice::from_ref(target), training.weight)?[0], &target.name);
    let owner =
        training.options.text(&DISTRIBUTION).map_or(training.name.into(), |name| format!("the '{name}' distribution"));
    match family.takes_zero() {
        Some(false) if found.min <= 0.0 => {
            refuse!("{owner} needs a target above 0, but \"{name}\" is as low as {}", found.min)
        }
        Some(true) if found.min < 0.0 => {
            refuse!("{owner} needs a target of 0 or more, but \"{name}\" is as low as {}", found.min)
        }
        _ if found.min == found.max && (family != Family::Poisson || found.max == 0.0) => {
            refuse!("the target \"{name}\" is {} in every row, so {owner} has no spread to learn", found.min)
        }
        _ => {}
    }
    if family == Family::LogNormal {
        let node = Terms::on(&mut training.dataset.graph).of(target.node).ln().node;
        found = moments(training.dataset, &[Feature { name: name.clone(), node }], training.weight)?[0];
    }
    Ok(family.guess(found.mean().0, found.variance()))
}

fn fit(training: &mut Training, family: Family) -> Result<Fitted> {
    let axis = |(at, start): (usize, f64)| match family.range(at, start) {
        [low, high] if low.is_finite() => {
            Axis { start: start.clamp(low, high), range: [low, high], most_step: MOST_LOG_STEP, ..Axis::free(start) }
        }
        _ => Axis::free(start),
    };
    let (target, event) = (training.number()?, read_events(training)?);
    let (known, mut axes) =
        ([target.node, event], Vec::from_iter(first_guess(training, family)?.into_iter().enumerate().map(axis)));
    let known = &known[..1 + usize::from(family == Family::Weibull)];
    let losses = losses(move |raw, known| {
        slopes(family, raw, raw[0].terms.of(known[0]), raw[0].terms.of(known[known.len() - 1]))
    });
    let Some(first) = means(training, &axes, known, &losses)? else {
        refuse!("the target \"{}\" spans too many powers of ten for its likelihood to be computed", target.name);
    };
    fit_constants(training, &mut axes, first, known, &losses)?;
    if family.has_location() {
        // Weighing rows by their information would neglect those that are fitted worst, since the scale grows there.
        (axes[0].unit, axes[0].is_even) = (axes[1].start.exp(), true);
    }
    let (raw, learned) = boost(training, &axes, known, &losses, "lower learning_rate")?;
    let terms = Terms::on(&mut training.dataset.graph);
    let parameters = family.of_raw(&terms.all(&raw));
    let outputs = [family.prediction(&parameters)].into_iter().chain(parameters).map(|term| term.node);
    Ok(Fitted::new(outputs.chain(known[1..].iter().copied()).collect(), learned))
}

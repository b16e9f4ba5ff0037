//! Kernel density estimates.

use std::f64::consts::{FRAC_PI_2, LN_2, PI};

use warpframe_kernels::neighbours::{Answer, Density, Metric, Shape};

use super::{Cloud, METRIC, metric};
use crate::features::numbers;
use crate::model::Parameter;
use crate::options::{CATEGORICAL_FEATURES, COLUMNS, EXCLUDE, Kind, OptionSpec};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::{Result, refuse};

/// All the shares that are left out come to less than this of the sum.
const NEGLIGIBLE: f64 = 1e-13;

const BANDWIDTH: OptionSpec = OptionSpec::new(
    &["bandwidth"],
    Kind::SizeOrRule(&["scott", "silverman"]),
    "How far each row's share spreads. The rules are for standardized features.",
);
const KERNEL: OptionSpec = OptionSpec::new(
    &["kernel"],
    Kind::Choice(&["gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"]),
    "How a share falls with the distance.",
);
const NORM: OptionSpec =
    OptionSpec::new(METRIC.names, Kind::Choice(&["euclidean", "manhattan"]), "The distance between rows.");

pub(crate) const KERNEL_DENSITY: Algorithm = Algorithm {
    names: &["kernel_density"],
    about: "Spreads a share around each training row. Its `prediction` is the logarithm of the density. Learns `bandwidth`.",
    task: Task::Density,
    options: &[BANDWIDTH, KERNEL, NORM, CATEGORICAL_FEATURES, COLUMNS, EXCLUDE],
    inputs: Inputs::Dense,
    effort: 1000.0,
    fit,
};

/// Of a whole number, or of one and a half.
fn log_factorial(x: f64) -> f64 {
    let factors = (0..x.ceil() as usize).map(|step| (x - step as f64).ln());
    factors.sum::<f64>() + if x.fract() == 0.0 { 0.0 } else { PI.ln() / 2.0 }
}

/// The logarithm of a shape's integral over all `width` dimensions, at a bandwidth of 1.
fn log_integral(shape: Shape, metric: Metric, width: f64) -> f64 {
    let of_ball = match metric {
        Metric::Manhattan => width * LN_2 - log_factorial(width),
        _ => width / 2.0 * PI.ln() - log_factorial(width / 2.0),
    };
    let cosine_term = |term: u8| {
        let power = f64::from(2 * term);
        (-FRAC_PI_2 * FRAC_PI_2).powi(term.into()) / log_factorial(power).exp() * width / (width + power)
    };
    of_ball
        + match shape {
            Shape::Gaussian => width / 2.0 * LN_2 + log_factorial(width / 2.0),
            Shape::Exponential => log_factorial(width),
            Shape::Tophat => 0.0,
            Shape::Epanechnikov => (2.0 / (width + 2.0)).ln(),
            Shape::Linear => -(width + 1.0).ln(),
            Shape::Cosine => (0..14).map(cosine_term).sum::<f64>().ln(),
        }
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let (options, rows, width) = (training.options, training.dataset.rows() as f64, training.features.len() as f64);
    let shape = match options.text(&KERNEL).as_deref() {
        Some("tophat") => Shape::Tophat,
        Some("epanechnikov") => Shape::Epanechnikov,
        Some("exponential") => Shape::Exponential,
        Some("linear") => Shape::Linear,
        Some("cosine") => Shape::Cosine,
        _ => Shape::Gaussian,
    };
    let by_rule =
        (rows * if options.is(&BANDWIDTH, "scott") { 1.0 } else { (width + 2.0) / 4.0 }).powf(-1.0 / (width + 4.0));
    let (bandwidth, metric) = (options.number(&BANDWIDTH).unwrap_or(by_rule), metric(training));
    if !(1e-100..=1e100).contains(&bandwidth) {
        refuse!("kernel_density's bandwidth must be from 1e-100 to 1e100; rescale the features");
    }
    let cloud = Cloud::of_features(training, training.features, metric, 0)?;
    let weights = training.weight.map_or(Ok(Vec::new()), |weight| numbers(training.dataset, weight))?;
    let (total, lightest) = match weights.iter().copied().reduce(f64::min) {
        Some(lightest) => (weights.iter().sum(), lightest),
        None => (rows, 1.0),
    };
    let density = Density {
        shape,
        bandwidth,
        log_total: total.ln() + log_integral(shape, metric, width) + width * bandwidth.ln(),
        depth: total.ln() - lightest.ln() - NEGLIGIBLE.ln(),
    };
    let outputs = cloud.into_lookup(training, None, 1, (Answer::Density(density), weights))?;
    Ok(Fitted::new(outputs, vec![Parameter::scalar("bandwidth", bandwidth)]))
}

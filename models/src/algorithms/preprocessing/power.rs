//! Power transforms. The likelihood is concave in the power, so Newton's steps find it, for all columns in each pass.

use arrow::datatypes::DataType::Float64;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::ColumnMoments;
use warpframe_kernels::program::{Comparison, Curve, Graph, NodeId};

use super::STANDARDIZE;
use crate::features::Feature;
use crate::model::Parameter;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec};
use crate::registry::{Algorithm, Fitted, Training};
use crate::statistics::moments;
use crate::{Result, refuse};

const MOST_ITERATIONS: usize = 60;
/// In units of one over the logarithms' deviation: the step of the differences, and the last of Newton's.
const PROBE: f64 = 2e-4;
const LAST_STEP: f64 = 1e-4;
/// Keeps the squares of all powers finite.
const MOST_EXPONENT: f64 = 250.0;

const METHOD: OptionSpec = OptionSpec::new(
    &["method"],
    Kind::Choice(&["yeo-johnson", "box-cox"]),
    "'box-cox' takes only positive values, and gives NaN for a new one that is not.",
);
const STANDARDIZED: OptionSpec =
    OptionSpec::new(&["standardize"], Kind::Flag(true), "Give the results a mean of 0 and a variance of 1.");

pub(crate) const POWER_TRANSFORMER: Algorithm = Algorithm {
    names: &["power_transformer"],
    about: "Raises each column to the power that makes it most nearly normal. Learns `lambdas`.",
    options: &[METHOD, STANDARDIZED, COLUMNS, EXCLUDE],
    effort: 60.0,
    fit,
    ..STANDARDIZE
};

/// One column's search.
struct Search {
    feature: Feature,
    is_box_cox: bool,
    /// Of the logarithms. Around their mean, powers of values that are far from 0 lose no digits.
    centre: f64,
    mean: f64,
    deviation: f64,
    power: f64,
    bracket: [f64; 2],
    is_done: bool,
}

impl Search {
    fn transformed(&self, graph: &mut Graph, power: f64, centre: f64) -> Feature {
        let curve = if self.is_box_cox { Curve::BoxCox { power, centre } } else { Curve::YeoJohnson { power, centre } };
        Feature { name: self.feature.name.clone(), node: graph.curve(curve, self.feature.node) }
    }

    fn probes(&self) -> [f64; 3] {
        [-1.0, 0.0, 1.0].map(|side| self.power + side * PROBE / self.deviation)
    }

    fn step(&mut self, found: &[ColumnMoments]) {
        let (probes, width) = (self.probes(), PROBE / self.deviation);
        let [below, here, above] =
            [0, 1, 2].map(|at| found[at].variance().ln() / 2.0 + (probes[at] - self.power) * (self.centre - self.mean));
        let (slope, curvature) = ((above - below) / (2.0 * width), (above - 2.0 * here + below) / (width * width));
        self.bracket[usize::from(slope > 0.0)] = self.power;
        let ([low, high], most) = (self.bracket, 2.0 / self.deviation);
        let newton =
            self.power - if curvature > 0.0 { (slope / curvature).clamp(-most, most) } else { most.copysign(slope) };
        let next = if (low..=high).contains(&newton) { newton } else { low.midpoint(high) };
        self.is_done = (next - std::mem::replace(&mut self.power, next)).abs() * self.deviation < LAST_STEP;
    }
}

fn start(training: &mut Training) -> Result<Vec<Search>> {
    let (is_box_cox, mut searches) = (training.options.is(&METHOD, "box-cox"), Vec::new());
    for (feature, raw) in training.features.iter().zip(moments(training.dataset, training.features, training.weight)?) {
        if is_box_cox && raw.min <= 0.0 {
            refuse!(
                "'box-cox' needs positive values, and column \"{}\" has {}; use 'yeo-johnson'",
                feature.name,
                raw.min
            );
        }
        let finite = feature.checked(&mut training.dataset.graph);
        let feature = Feature { name: feature.name.clone(), node: training.dataset.graph.cast(finite, Float64) };
        searches.push((
            raw,
            Search {
                feature,
                is_box_cox,
                centre: 0.0,
                mean: 0.0,
                deviation: 1.0,
                power: 1.0,
                bracket: [0.0; 2],
                is_done: false,
            },
        ));
    }
    // The signed logarithm is the transform by 0 above 0, and that by 2 below.
    let logarithms = training.dataset.scratch(|dataset| {
        let logarithm = |(_, search): &(ColumnMoments, Search)| {
            let graph = &mut dataset.graph;
            let ([above, below], zero) =
                ([0.0, 2.0].map(|power| search.transformed(graph, power, 0.0).node), graph.number(0.0, &Float64));
            let is_negative = graph.compare(Comparison::Less, search.feature.node, zero);
            Feature {
                name: search.feature.name.clone(),
                node: if is_box_cox { above } else { graph.choose(is_negative, below, above) },
            }
        };
        let logarithms = Vec::from_iter(searches.iter().map(logarithm));
        moments(dataset, &logarithms, training.weight)
    })?;
    let started = searches.into_iter().zip(logarithms).map(|((raw, search), logs)| {
        let (mean, deviation) = (logs.mean().0, logs.variance().sqrt());
        let centre = if raw.min >= 0.0 { mean } else { 0.0 };
        let most = MOST_EXPONENT / (logs.max - centre).max(centre - logs.min);
        let (bracket, is_done) = ([if raw.min < 0.0 { 2.0 - most } else { -most }, most], deviation == 0.0);
        let power = if is_done { 1.0 } else { 1f64.min(most).max(bracket[0]) };
        Search { centre, mean, deviation, bracket, is_done, power, ..search }
    });
    Ok(started.collect())
}

fn iterate(dataset: &mut Dataset, searches: &mut [Search], weight: Option<NodeId>) -> Result<bool> {
    for iteration in 0..MOST_ITERATIONS {
        let mut open = Vec::from_iter(searches.iter_mut().filter(|search| !search.is_done));
        if open.is_empty() {
            return Ok(true);
        }
        let found = dataset.scratch(|dataset| {
            let probes = open.iter().flat_map(|search| {
                search.probes().map(|power| search.transformed(&mut dataset.graph, power, search.centre))
            });
            let probes = Vec::from_iter(probes);
            moments(dataset, &probes, weight)
        })?;
        open.iter_mut().zip(found.chunks(3)).for_each(|(search, found)| search.step(found));
        dataset.watch.iterated(iteration + 1, MOST_ITERATIONS, None);
    }
    Ok(false)
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let (mut searches, is_standardized) = (start(training)?, training.options.flag(&STANDARDIZED));
    let (dataset, weight) = (&mut *training.dataset, training.weight);
    let converged = iterate(dataset, &mut searches, weight)?;
    let transformed = |search: &Search| {
        search.transformed(&mut dataset.graph, search.power, if is_standardized { search.centre } else { 0.0 })
    };
    let mut outputs = Vec::from_iter(searches.iter().map(transformed));
    if is_standardized {
        for (found, output) in moments(dataset, &outputs, weight)?.iter().zip(&mut outputs) {
            let factor = if found.variance() > 0.0 { found.variance().sqrt().recip() } else { 1.0 };
            output.node = output.scaled(&mut dataset.graph, found.mean().0, factor, 0.0, None);
        }
    }
    let narrowed = |(output, own): (&Feature, &Feature)| {
        dataset.graph.cast(output.node, dataset.graph.data_type(own.node).clone())
    };
    Ok(Fitted {
        outputs: outputs.iter().zip(training.features).map(narrowed).collect(),
        parameters: vec![Parameter::by_feature("lambdas", searches.iter().map(|search| search.power))],
        converged,
    })
}

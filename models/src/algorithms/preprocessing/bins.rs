//! Transformers that place each value among some knots.

use std::sync::Arc;

use arrow::datatypes::DataType::{self, Float64, Int32};
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::ColumnMoments;
use warpframe_kernels::program::{CastMode, Curve, Graph, Knots, NodeId, Op};

use super::STANDARDIZE;
use super::encoders::{indicators, indicators_type};
use crate::columns::{in_floats, list_item};
use crate::design::Design;
use crate::features::Feature;
use crate::model::Parameter;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec, Options, SEED};
use crate::registry::{Algorithm, Columnwise, Fitted, Task, Training};
use crate::statistics::{Between, moments, quantiles};
use crate::{Result, refuse};

/// How near to 0 and 1 a rank may come before it is made normal.
const NORMAL_MARGIN: f64 = 1e-7;
const MOST_KMEANS_ITERATIONS: usize = 300;
const KMEANS_TOLERANCE: f64 = 1e-4;

const THRESHOLD: OptionSpec =
    OptionSpec::new(&["threshold"], Kind::Number(Some(0.0)), "The greatest value that becomes 0.");
const N_QUANTILES: OptionSpec = OptionSpec::new(
    &["n_quantiles"],
    Kind::Between { least: 2, most: 1_000_000, default: Some(1000) },
    "How many quantiles to keep, if there are that many rows.",
);
const OUTPUT_DISTRIBUTION: OptionSpec =
    OptionSpec::new(&["output_distribution"], Kind::Choice(&["uniform", "normal"]), "How the results are spread.");
const N_BINS: OptionSpec = OptionSpec::new(
    &["n_bins"],
    Kind::Between { least: 2, most: 10_000, default: Some(5) },
    "How many bins to make. Those without width are dropped.",
);
const ENCODE: OptionSpec = OptionSpec::new(
    &["encode"],
    Kind::Choice(&["onehot", "onehot-dense", "ordinal"]),
    "A sparse column, a list of indicators, or the bin's number from 0.",
);
const STRATEGY: OptionSpec = OptionSpec::new(
    &["strategy"],
    Kind::Choice(&["quantile", "uniform", "kmeans"]),
    "Bins of equal counts, of equal widths, or around k-means' centres.",
);

pub(crate) const BINARIZER: Algorithm = Algorithm {
    names: &["binarizer"],
    about: "Gives 1 for a value above the threshold, and 0 for the others.",
    options: &[THRESHOLD, COLUMNS, EXCLUDE],
    fit: binarize,
    ..STANDARDIZE
};

pub(crate) const QUANTILE_TRANSFORMER: Algorithm = Algorithm {
    names: &["quantile_transformer"],
    about: "Replaces each value by its rank, from 0 to 1. The quantiles are those of all rows. It takes no `WEIGHT`. \
            Learns `quantiles`.",
    options: &[N_QUANTILES, OUTPUT_DISTRIBUTION, SEED, COLUMNS, EXCLUDE],
    effort: 20.0,
    fit: rank,
    ..STANDARDIZE
};

pub(crate) const K_BINS_DISCRETIZER: Algorithm = Algorithm {
    names: &["k_bins_discretizer", "kbins_discretizer"],
    about: "Replaces each value by its bin. The edges are those of all rows. It takes no `WEIGHT`. Learns `bin_edges`, \
            which repeat their last where bins were dropped.",
    task: Task::Columnwise(Columnwise { gives: binned_type, ..Columnwise::FLOATS }),
    options: &[N_BINS, ENCODE, STRATEGY, SEED, COLUMNS, EXCLUDE],
    effort: 10.0,
    fit: discretize,
    ..STANDARDIZE
};

/// How many knots are at or below the feature, as a float.
fn steps(graph: &mut Graph, feature: &Feature, knots: Vec<f64>) -> NodeId {
    let finite = feature.checked(graph);
    graph.curve(Curve::Steps(Arc::new(Knots(knots))), finite)
}

/// 1 above the threshold, as the feature's type has it.
pub(crate) fn above(graph: &mut Graph, feature: &Feature, threshold: f64) -> NodeId {
    let threshold = if *graph.data_type(feature.node) == Float64 { threshold } else { f64::from(threshold as f32) };
    steps(graph, feature, vec![threshold.next_up()])
}

fn binarize(training: &mut Training) -> Result<Fitted> {
    moments(training.dataset, training.features, None)?;
    let threshold = training.options.number(&THRESHOLD).unwrap_or_default();
    let outputs = training.features.iter().map(|feature| above(&mut training.dataset.graph, feature, threshold));
    Ok(Fitted::new(outputs.collect(), Vec::new()))
}

fn evenly(count: usize) -> Vec<f64> {
    (0..count).map(|step| step as f64 / (count - 1).max(1) as f64).collect()
}

fn by_index(name: &str, columns: &[Vec<f64>]) -> Parameter {
    let longest = columns.iter().map(Vec::len).max().unwrap_or(0);
    Parameter::matrix(
        name,
        (0..longest).map(|at| columns.iter().map(|own| own[at.min(own.len() - 1)]).collect()).collect(),
    )
}

fn rank(training: &mut Training) -> Result<Fitted> {
    let count = training.options.count(&N_QUANTILES).unwrap_or_default().min(training.dataset.rows());
    let found = quantiles(training, &evenly(count), Between::Linear)?;
    let (graph, is_normal) = (&mut training.dataset.graph, training.options.is(&OUTPUT_DISTRIBUTION, "normal"));
    let output = |(feature, knots): (&Feature, &Vec<f64>)| {
        let (finite, curve) = (feature.checked(graph), Curve::Rank(Arc::new(Knots(knots.clone()))));
        if !is_normal {
            return graph.curve(curve, finite);
        }
        let wide = graph.cast(finite, Float64);
        let rank = graph.curve(curve, wide);
        let normal = graph.curve(Curve::Normal { margin: NORMAL_MARGIN }, rank);
        graph.cast(normal, graph.data_type(feature.node).clone())
    };
    Ok(Fitted::new(training.features.iter().zip(&found).map(output).collect(), vec![by_index("quantiles", &found)]))
}

fn binned_type(options: &Options, column: &DataType) -> Result<DataType> {
    match options.is(&ENCODE, "ordinal") {
        true => Ok(in_floats(column)),
        false if list_item(column).is_some() => {
            refuse!("k_bins_discretizer takes a list only with encode => 'ordinal'")
        }
        false => Ok(indicators_type(options.is(&ENCODE, "onehot"))),
    }
}

fn as_position(graph: &mut Graph, bin: NodeId) -> NodeId {
    graph.add(Op::Cast(CastMode::Null), &[bin], Int32)
}

/// Lloyd's iterations in one dimension, from equal bins.
fn kmeans_edges(
    dataset: &mut Dataset,
    feature: &Feature,
    found: &ColumnMoments,
    mut edges: Vec<f64>,
) -> Result<Vec<f64>> {
    let (count, mean) = (edges.len() - 1, found.mean().0);
    let mut centres = Vec::from_iter(edges.windows(2).map(|pair| pair[0].midpoint(pair[1])));
    for _ in 0..MOST_KMEANS_ITERATIONS {
        let (weights, sums) = dataset.scratch(|dataset| {
            let graph = &mut dataset.graph;
            let (bin, centred) = (steps(graph, feature, edges[1..count].to_vec()), feature.centred(graph, (mean, 0.0)));
            let (bin, missing) = (as_position(graph, bin), graph.number(count as f64, &Int32));
            let bin = graph.or_else(bin, missing);
            Design::dense(vec![centred]).group_sums(dataset, bin, count + 1, None)
        })?;
        let mut shift = 0.0;
        for (bin, centre) in centres.iter_mut().enumerate().filter(|(bin, _)| weights[*bin] > 0.0) {
            let moved = mean + sums[bin][0] / weights[bin];
            shift += (moved - std::mem::replace(centre, moved)).powi(2);
        }
        edges[1..].iter_mut().zip(centres.windows(2)).for_each(|(edge, pair)| *edge = pair[0].midpoint(pair[1]));
        if shift <= KMEANS_TOLERANCE * found.variance() {
            break;
        }
    }
    Ok(edges)
}

fn discretize(training: &mut Training) -> Result<Fitted> {
    training.refuse_weight()?;
    let (options, levels) = (training.options, evenly(training.options.count(&N_BINS).unwrap_or_default() + 1));
    let mut edges = Vec::new();
    if options.is(&STRATEGY, "quantile") {
        edges = quantiles(training, &levels, Between::Averaged)?;
    } else {
        for (feature, found) in training.features.iter().zip(moments(training.dataset, training.features, None)?) {
            let [low, high] = if found.weight > 0.0 { [found.min, found.max] } else { [0.0; 2] };
            let even = levels.iter().map(|level| low + level * (high - low)).collect();
            edges.push(if options.is(&STRATEGY, "kmeans") {
                kmeans_edges(training.dataset, feature, &found, even)?
            } else {
                even
            });
        }
    }
    let mut outputs = Vec::new();
    for (feature, edges) in training.features.iter().zip(&mut edges) {
        edges.dedup();
        let inner = edges.get(1..edges.len() - 1).unwrap_or_default();
        let bin = steps(&mut training.dataset.graph, feature, inner.to_vec());
        outputs.push(if options.is(&ENCODE, "ordinal") {
            bin
        } else {
            let (bin, names) =
                (as_position(&mut training.dataset.graph, bin), (0..=inner.len()).map(|bin| bin.to_string()));
            indicators(training, bin, names.collect(), options.is(&ENCODE, "onehot"))?
        });
    }
    Ok(Fitted::new(outputs, vec![by_index("bin_edges", &edges)]))
}

//! k-means on the leading eigenvectors of the neighbour graph.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float32Array, Float64Array};
use arrow::datatypes::Int32Type;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use warpframe_kernels::neighbours::NONE;
use warpframe_kernels::program::{Dense, DenseKind, stirred};

use super::kmeans::{N_CLUSTERS, Settings, cluster};
use super::linkage::labelled;
use crate::algorithms::manifold::{AFFINITY, GRAPH_NEIGHBORS, eigenvectors};
use crate::algorithms::neighbours::METRIC;
use crate::features::{Feature, numbers};
use crate::linalg::dot;
use crate::options::{CATEGORICAL_FEATURES, COLUMNS, EXCLUDE, Kind, OptionSpec, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::{Result, refuse};

/// k-means needs no more digits than this.
const TOLERANCE: f64 = 1e-2;
const SAMPLED_FOR_EACH: usize = 128;

const N_INIT: OptionSpec =
    OptionSpec::new(&["n_init"], Kind::Count { least: 1, default: Some(10) }, "How many starts k-means tries.");

pub(crate) const SPECTRAL_CLUSTERING: Algorithm = Algorithm {
    names: &["spectral_clustering"],
    about: "Cuts the graph of each row's neighbours where it is thinnest.",
    task: Task::Clusterer,
    options: &[N_CLUSTERS, GRAPH_NEIGHBORS, AFFINITY, METRIC, N_INIT, SEED, CATEGORICAL_FEATURES, COLUMNS, EXCLUDE],
    inputs: Inputs::Dense,
    effort: 1000.0,
    fit,
};

fn singles(values: impl Iterator<Item = f64>) -> ArrayRef {
    Arc::new(Float32Array::from_iter_values(values.map(|value| value as f32)))
}

/// About `count` rows that stand for all, and their weights. A cluster lies the further out the smaller it is, so drawing by
/// the squared length misses none.
fn sample(vectors: &[Vec<f64>], count: usize, seed: u64) -> (Vec<usize>, Vec<f64>) {
    let mut squares = vec![0.0; vectors[0].len()];
    vectors.iter().for_each(|values| squares.iter_mut().zip(values).for_each(|(sum, x)| *sum += x * x));
    let (total, rows, mut random) =
        (squares.iter().sum::<f64>(), squares.len() as f64, ChaCha8Rng::seed_from_u64(seed));
    let draw = |(row, square): (usize, &f64)| {
        let chance = (count as f64 * (square / total + 1.0 / rows) / 2.0).min(1.0);
        (random.random::<f64>() < chance).then_some((row, chance.recip()))
    };
    squares.iter().enumerate().filter_map(draw).unzip()
}

/// k-means on the sampled rows, on the host, with its starts side by side.
fn best_centres(
    training: &Training,
    vectors: &[Vec<f64>],
    sampled: &[usize],
    weights: Vec<f64>,
) -> Result<Vec<Vec<f64>>> {
    let (options, weights) = (training.options, Float64Array::from(weights));
    let columns = vectors.iter().map(|values| singles(sampled.iter().map(|&row| values[row])));
    let (few, mut nodes) = training.dataset.of_arrays(columns.chain([Arc::new(weights.clone()) as _]).collect());
    let weight = nodes.pop();
    let features = Vec::from_iter(nodes.iter().map(|&node| Feature { name: "eigenvector".into(), node }));
    let attempt = |start: usize| {
        let (mut few, settings) =
            (few.fork(), Settings::usual(1 + vectors.len(), stirred(options.seed(), start as u64)));
        let centres = cluster(&mut few, &features, &[], weight, &settings)?.centres();
        let squares = few.graph.dense(Dense::unbiased(DenseKind::Nearest, centres.clone()), &nodes)[1];
        Ok((dot(&numbers(&mut few, squares)?, weights.values()), centres))
    };
    let attempts: Vec<(f64, _)> =
        (0..options.count(&N_INIT).unwrap_or(1)).into_par_iter().map(attempt).collect::<Result<_>>()?;
    Ok(attempts.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1).unwrap_or_default())
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let (options, rows) = (training.options, training.dataset.rows());
    let count = options.count(&N_CLUSTERS).unwrap_or_default();
    if rows < count {
        refuse!("spectral_clustering has {rows} rows, which is fewer than n_clusters = {count}");
    } else if count == 1 {
        return Ok(labelled(training, vec![0; rows]));
    }
    // The first eigenvector is constant.
    let vectors = eigenvectors(training, count - 1, TOLERANCE)?;
    let (sampled, weights) = sample(&vectors, SAMPLED_FOR_EACH * count.max(8), options.seed());
    let centres = best_centres(training, &vectors, &sampled, weights)?;
    let (mut all, nodes) =
        training.dataset.of_arrays(vectors.par_iter().map(|values| singles(values.iter().copied())).collect());
    let nearest = all.graph.dense(Dense::unbiased(DenseKind::Nearest, centres), &nodes)[0];
    let (found, mut names, mut next) = (all.collect(&[nearest])?, vec![None; count], 0..);
    let number = |&cluster: &i32| *names[cluster as usize].get_or_insert_with(|| next.next().unwrap_or(NONE));
    Ok(labelled(training, found[0].as_primitive::<Int32Type>().values().iter().map(number)))
}

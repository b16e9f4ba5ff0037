//! Embeddings that keep each row's neighbours near it.

mod spectral;
mod spectrum;
mod tsne;
mod umap;

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array};
use arrow::compute::cast;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warpframe_kernels::manifold::{Affinity, Weighting};
use warpframe_kernels::neighbours::{Cells, Index};

pub(crate) use spectral::SPECTRAL_EMBEDDING;
pub(super) use spectral::{AFFINITY, GRAPH_NEIGHBORS, eigenvectors};
pub(crate) use tsne::TSNE;
pub(crate) use umap::UMAP;

use super::neighbours::Cloud;
use crate::Result;
use crate::options::{Kind, OptionSpec, Options};
use crate::registry::Training;

/// For each neighbour of a row: its place in the list, in the sort, and twice in the graph.
const NEIGHBOUR_BYTES: usize = 48;

const fn n_components(most: usize) -> OptionSpec {
    OptionSpec::new(
        &["n_components"],
        Kind::Between { least: 1, most: most as i64, default: Some(2) },
        "How many columns to give.",
    )
}

fn components(options: &Options) -> usize {
    options.count(&n_components(0)).unwrap_or_default()
}

fn names(prefix: &str, options: &Options) -> Result<Vec<String>> {
    Ok(super::decomposition::numbered(prefix, components(options)))
}

/// In which each row has `others` as neighbours of its own.
fn graph(cloud: &Cloud, cells: Option<&Cells>, others: usize, weighting: Weighting) -> Result<Affinity> {
    let neighbours = Index::with_cells(&cloud.place, &cloud.points, cells)?.nearest_others(&cloud.place, others)?;
    Ok(Affinity::new(&cloud.place, neighbours, weighting)?)
}

/// Uniform between -1 and 1.
fn noise(seed: u64, count: usize, rows: usize) -> Vec<Vec<f64>> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..count).map(|_| (0..rows).map(|_| f64::from(random.random::<f32>()) * 2.0 - 1.0).collect()).collect()
}

fn mean_and_deviation(values: &[f64]) -> (f64, f64) {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    (mean, (values.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / values.len() as f64).sqrt())
}

/// In the features' own type.
fn columns(training: &Training, components: Vec<Vec<f64>>) -> Result<Vec<ArrayRef>> {
    let real = training.dataset.graph.data_type(training.features[0].node);
    components.into_iter().map(|values| Ok(cast(&(Arc::new(Float64Array::from(values)) as ArrayRef), real)?)).collect()
}

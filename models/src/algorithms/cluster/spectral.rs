//! k-means on the leading eigenvectors of the neighbour graph.

use std::sync::Arc;

use arrow::array::{AsArray, Float32Array};
use arrow::datatypes::Int32Type;
use warpframe_kernels::neighbours::NONE;

use super::kmeans::{Clustering, N_CLUSTERS, Settings, cluster};
use super::linkage::labelled;
use crate::algorithms::manifold::{AFFINITY, GRAPH_NEIGHBORS, eigenvectors};
use crate::algorithms::neighbours::METRIC;
use crate::features::Feature;
use crate::options::{CATEGORICAL_FEATURES, COLUMNS, EXCLUDE, Kind, OptionSpec, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::{Result, refuse};

/// k-means needs no more digits than this.
const TOLERANCE: f64 = 1e-2;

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

fn fit(training: &mut Training) -> Result<Fitted> {
    let (options, rows) = (training.options, training.dataset.rows());
    let count = options.count(&N_CLUSTERS).unwrap_or_default();
    if rows < count {
        refuse!("spectral_clustering has {rows} rows, which is fewer than n_clusters = {count}");
    } else if count == 1 {
        return Ok(labelled(training, vec![0; rows]));
    }
    let mut features = Vec::new();
    // The first eigenvector is constant.
    for values in eigenvectors(training, count - 1, TOLERANCE)? {
        let values = Float32Array::from_iter_values(values.into_iter().map(|value| value as f32));
        features.push(Feature { name: "eigenvector".into(), node: training.dataset.attach(Arc::new(values))? });
    }
    let settings = Settings::usual(count, options.seed()).with_starts(options.count(&N_INIT).unwrap_or(1));
    let Clustering { run, space, .. } = cluster(training.dataset, &features, &[], None, &settings)?;
    let [nearest, _] = space.nearest(&mut training.dataset.graph, &run.centres);
    let (found, mut numbers, mut next) = (training.dataset.collect(&[nearest])?, vec![None; count], 0..);
    let number = |&cluster: &i32| *numbers[cluster as usize].get_or_insert_with(|| next.next().unwrap_or(NONE));
    Ok(labelled(training, found[0].as_primitive::<Int32Type>().values().iter().map(number)))
}

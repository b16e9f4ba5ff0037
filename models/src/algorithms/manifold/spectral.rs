//! Laplacian eigenmaps.

use rayon::prelude::*;
use warpframe_kernels::manifold::{Vectors, Weighting};

use super::spectrum::Search;
use super::{NEIGHBOUR_BYTES, columns, components, graph, n_components, names};
use crate::algorithms::neighbours::{Cloud, METRIC};
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::{Result, refuse};

const MOST_VECTORS: usize = 1024;
const MOST_WALKS: usize = 30_000;
const TOLERANCE: f64 = 1e-5;

pub(crate) const GRAPH_NEIGHBORS: OptionSpec = OptionSpec::new(
    &["n_neighbors"],
    Kind::Count { least: 2, default: Some(10) },
    "How many neighbours a row has in the graph, itself among them.",
);
pub(crate) const AFFINITY: OptionSpec =
    OptionSpec::new(&["affinity"], Kind::Choice(&["nearest_neighbors"]), "The graph joins each row to its neighbours.");

pub(crate) const SPECTRAL_EMBEDDING: Algorithm = Algorithm {
    names: &["spectral_embedding"],
    about: "Replaces its columns with `spectral1`, `spectral2`, ..., the smoothest functions on the graph of each row's neighbours.",
    task: Task::Projection(|options, _| names("spectral", options)),
    options: &[n_components(MOST_VECTORS), GRAPH_NEIGHBORS, AFFINITY, METRIC, SEED, COLUMNS, EXCLUDE],
    inputs: Inputs::Dense,
    effort: 1000.0,
    fit: |training| {
        let found = eigenvectors(training, components(training.options), TOLERANCE)?;
        Ok(Fitted::new(training.give(columns(training, found)?), Vec::new()))
    },
};

/// Each has its greatest magnitude on the positive side.
pub(crate) fn eigenvectors(training: &mut Training, count: usize, tolerance: f64) -> Result<Vec<Vec<f64>>> {
    if count > MOST_VECTORS {
        refuse!("{} finds at most {MOST_VECTORS} eigenvectors", training.name);
    }
    training.require_rows(count + 1)?;
    let others = training.at_most_rows("n_neighbors", training.options.count(&GRAPH_NEIGHBORS).unwrap_or_default()) - 1;
    let cloud = Cloud::of(training, 128 + NEIGHBOUR_BYTES * others + 32 * Vectors::room_for(count + 8))?;
    let search = Search { count, seed: training.options.seed(), tolerance, most_walks: MOST_WALKS };
    let (mut found, has_converged) = search.run(&cloud.place, &graph(&cloud, None, others, Weighting::Even)?)?;
    if !has_converged {
        training.warnings.push(format!("{}'s eigenvectors did not converge; raise n_neighbors", training.name));
    }
    found.par_iter_mut().for_each(|values| {
        if values.iter().fold(0.0f64, |most, &x| if x.abs() > most.abs() { x } else { most }) < 0.0 {
            values.iter_mut().for_each(|x| *x = -*x);
        }
    });
    Ok(found)
}

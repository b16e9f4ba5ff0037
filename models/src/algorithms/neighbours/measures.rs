//! How good a clustering or an embedding is.

use std::sync::Arc;

use arrow::array::{AsArray, Float64Array};
use arrow::datatypes::Int32Type;
use warpframe_kernels::neighbours::{Index, Metric};

use super::{Cloud, METRIC, N_NEIGHBORS};
use crate::categories::Categories;
use crate::features::{encode, shared_real};
use crate::options::{CATEGORICAL_FEATURES, COLUMNS, EXCLUDE, Kind, OptionSpec};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::{Result, refuse};

pub(crate) const LABELS: OptionSpec =
    OptionSpec::new(&["labels"], Kind::Text, "The column of each row's cluster. By default `prediction`.");
pub(crate) const EMBEDDING: OptionSpec =
    OptionSpec::new(&["embedding"], Kind::Columns, "The columns of the embedding. It must be given.");

pub(crate) const SILHOUETTE_SAMPLES: Algorithm = Algorithm {
    names: &["silhouette_samples"],
    about: "Adds `silhouette`, from -1 to 1: how much nearer a row is to its own cluster than to the next.",
    task: Task::Measure { column: "silhouette", is_averaged: false },
    options: &[LABELS, METRIC, CATEGORICAL_FEATURES, COLUMNS, EXCLUDE],
    inputs: Inputs::Dense,
    effort: 5000.0,
    fit: silhouettes,
};

pub(crate) const SILHOUETTE_SCORE: Algorithm = Algorithm {
    names: &["silhouette_score", "silhouette"],
    about: "Gives one row, with the mean `silhouette`.",
    task: Task::Measure { column: "silhouette", is_averaged: true },
    ..SILHOUETTE_SAMPLES
};

pub(crate) const TRUSTWORTHINESS: Algorithm = Algorithm {
    names: &["trustworthiness"],
    about: "Gives one row, with `trustworthiness` from 0 to 1: how far neighbours in the embedding are neighbours by the features too.",
    task: Task::Measure { column: "trustworthiness", is_averaged: true },
    options: &[EMBEDDING, N_NEIGHBORS, METRIC, CATEGORICAL_FEATURES, COLUMNS, EXCLUDE],
    fit: trustworthiness,
    ..SILHOUETTE_SAMPLES
};

fn given(training: &mut Training, values: Vec<f64>) -> Fitted {
    Fitted::new(training.give(vec![Arc::new(Float64Array::from(values))]), Vec::new())
}

fn silhouettes(training: &mut Training) -> Result<Fitted> {
    let (column, rows) = (&training.given[0], training.dataset.rows());
    let clusters = Categories::count(training.dataset, column.node)?;
    if clusters.nulls > 0 {
        refuse!("the labels in \"{}\" have NULLs; filter those rows out", column.name);
    } else if !(2..rows).contains(&clusters.counts.len()) {
        refuse!(
            "a silhouette needs at least 2 clusters and fewer than rows, and \"{}\" has {} in {rows} rows",
            column.name,
            clusters.counts.len()
        );
    }
    let positions = clusters.positions(&mut training.dataset.graph);
    let labels = training.dataset.collect(&[positions])?.remove(0);
    let labels = labels.as_primitive::<Int32Type>().values().iter().map(|&label| label as u32).collect();
    let cloud = Cloud::of(training, 128)?;
    Ok(given(training, cloud.points.silhouettes(&cloud.place, labels)?))
}

fn trustworthiness(training: &mut Training) -> Result<Fitted> {
    let (count, rows) = (training.options.count(&N_NEIGHBORS).unwrap_or(1), training.dataset.rows());
    if count >= rows.div_ceil(2) {
        refuse!("trustworthiness needs n_neighbors = {count} to be less than half of its {rows} rows");
    }
    let (real, mut embedding) = (shared_real(&training.dataset.graph, training.given), Vec::new());
    for source in training.given {
        embedding.extend(encode(training.dataset, (source, None), &real, training.warnings)?);
    }
    let embedded = Cloud::of_features(training, &embedding, Metric::Euclidean, 0)?;
    let Cloud { points, place, .. } = &Cloud::of(training, 128 + 24 * count)?;
    let neighbours = Index::new(place, &embedded.points)?.nearest_others(place, count)?;
    // A row is nearer to itself than the others are, so that many are a rank from 1.
    let ranks = Index::new(place, points)?.count_nearer(place, points, neighbours)?;
    let worst = count as f64 * (2.0 * rows as f64 - 3.0 * count as f64 - 1.0) / 2.0;
    let excess = |row: usize| ranks.iter().map(|ranks| (ranks[row] as usize).saturating_sub(count)).sum::<usize>();
    Ok(given(training, (0..rows).map(|row| 1.0 - excess(row) as f64 / worst).collect()))
}

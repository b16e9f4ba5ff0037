//! Clusters of rows that can be reached from one another: DBSCAN, single linkage and HDBSCAN.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int32Array};
use arrow::datatypes::DataType;
use rayon::prelude::*;
use warpframe_kernels::neighbours::{Answer, Index, Member, NONE};
use warpframe_kernels::sets::Sets;

use super::hierarchy::{Hierarchy, Selection};
use crate::algorithms::neighbours::{Cloud, METRIC};
use crate::model::Parameter;
use crate::options::{CATEGORICAL_FEATURES, COLUMNS, EXCLUDE, Kind, OptionSpec};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::{Result, refuse};

/// For a row's visitor, its edges and its labels.
const ROW_BYTES: usize = 256;

const EPS: OptionSpec = OptionSpec::new(&["eps"], Kind::Positive(0.5), "How far apart two neighbours may be.");
const MIN_SAMPLES: OptionSpec = OptionSpec::new(
    &["min_samples"],
    Kind::Count { least: 1, default: Some(5) },
    "How many neighbours a core row has, itself among them.",
);
const N_CLUSTERS: OptionSpec = OptionSpec::new(
    &["n_clusters"],
    Kind::Count { least: 1, default: None },
    "How many clusters to find. By default 2.",
);
const DISTANCE_THRESHOLD: OptionSpec = OptionSpec::new(
    &["distance_threshold"],
    Kind::Size,
    "In the place of n_clusters: join only what is nearer than this.",
);
const LINKAGE: OptionSpec =
    OptionSpec::new(&["linkage"], Kind::Choice(&["single"]), "Two clusters are as far apart as their nearest rows.");
const MIN_CLUSTER_SIZE: OptionSpec =
    OptionSpec::new(&["min_cluster_size"], Kind::Count { least: 2, default: Some(5) }, "The fewest rows in a cluster.");
const CORE_SAMPLES: OptionSpec = OptionSpec::new(
    MIN_SAMPLES.names,
    Kind::Count { least: 1, default: None },
    "A row's density is judged by so many neighbours, itself among them. By default min_cluster_size.",
);
const MAX_CLUSTER_SIZE: OptionSpec = OptionSpec::new(
    &["max_cluster_size"],
    Kind::Count { least: 1, default: None },
    "For 'eom': larger clusters give way to their parts.",
);
const METHOD: OptionSpec = OptionSpec::new(
    &["cluster_selection_method"],
    Kind::Choice(&["eom", "leaf"]),
    "Keep the clusters that last longest, or the finest ones.",
);
const EPSILON: OptionSpec = OptionSpec::new(
    &["cluster_selection_epsilon"],
    Kind::NotNegative(0.0),
    "Clusters that are nearer to each other than this stay together.",
);
const ALLOW_SINGLE_CLUSTER: OptionSpec =
    OptionSpec::new(&["allow_single_cluster"], Kind::Flag(false), "Whether all rows may be one cluster.");

pub(crate) const DBSCAN: Algorithm = Algorithm {
    names: &["dbscan"],
    about: "Core rows that are neighbours share a cluster, which their other neighbours join. The rest are noise, -1.",
    task: Task::Clusterer,
    options: &[EPS, MIN_SAMPLES, METRIC, CATEGORICAL_FEATURES, COLUMNS, EXCLUDE],
    inputs: Inputs::Dense,
    effort: 1000.0,
    fit: dbscan,
};

pub(crate) const AGGLOMERATIVE_CLUSTERING: Algorithm = Algorithm {
    names: &["agglomerative_clustering"],
    about: "Joins the two nearest clusters again and again, starting from single rows.",
    options: &[N_CLUSTERS, DISTANCE_THRESHOLD, LINKAGE, METRIC, CATEGORICAL_FEATURES, COLUMNS, EXCLUDE],
    fit: single_linkage,
    ..DBSCAN
};

pub(crate) const HDBSCAN: Algorithm = Algorithm {
    names: &["hdbscan"],
    about: "Finds the clusters that DBSCAN would keep longest as `eps` falls, and adds the strength of each row's membership as \
            `probability`. Noise is -1. Learns `n_clusters`. It takes no WEIGHT.",
    task: Task::Membership,
    options: &[
        MIN_CLUSTER_SIZE,
        CORE_SAMPLES,
        METHOD,
        EPSILON,
        MAX_CLUSTER_SIZE,
        ALLOW_SINGLE_CLUSTER,
        METRIC,
        CATEGORICAL_FEATURES,
        COLUMNS,
        EXCLUDE,
    ],
    fit: hdbscan,
    ..DBSCAN
};

/// The outputs of a table function whose rows are in these clusters.
pub(super) fn labelled(training: &mut Training, labels: impl IntoIterator<Item = u32>) -> Fitted {
    let labels = Int32Array::from(Vec::from_iter(labels.into_iter().map(u32::cast_signed)));
    Fitted::new(training.give(vec![Arc::new(labels)]), Vec::new())
}

fn dbscan(training: &mut Training) -> Result<Fitted> {
    let (options, Cloud { points, place, .. }) = (training.options, &Cloud::of(training, ROW_BYTES)?);
    let (radius, least) = (options.number(&EPS).unwrap_or_default(), options.count(&MIN_SAMPLES).unwrap_or_default());
    let mut regions = Index::new(place, points)?.dense_regions(place, radius, least)?;
    let firsts = Vec::from_iter(regions.iter().zip(0..).filter_map(|(&first, row)| (first == row).then_some(row)));
    let number = |first: &mut u32| *first = firsts.binary_search(first).map_or(NONE, |number| number as u32);
    regions.par_iter_mut().with_min_len(1 << 14).for_each(number);
    Ok(labelled(training, regions))
}

fn single_linkage(training: &mut Training) -> Result<Fitted> {
    let (options, rows) = (training.options, training.dataset.rows());
    let (count, threshold) = match (options.count(&N_CLUSTERS), options.number(&DISTANCE_THRESHOLD)) {
        (Some(_), Some(_)) => refuse!("agglomerative_clustering takes n_clusters or distance_threshold, not both"),
        (None, Some(threshold)) => (1, threshold),
        (count, None) => (count.unwrap_or(2), f64::INFINITY),
    };
    if rows < count {
        refuse!("agglomerative_clustering has {rows} rows, which is fewer than n_clusters = {count}");
    }
    let Cloud { points, place, .. } = &Cloud::of(training, ROW_BYTES)?;
    let (edges, mut clusters) = (Index::new(place, points)?.spanning_tree(place, &vec![0.0; rows])?, Sets::new(rows));
    for edge in edges[..rows - count].iter().take_while(|edge| points.metric().distance(edge.weight) < threshold) {
        clusters.join(edge.rows);
    }
    Ok(labelled(training, clusters.numbers().0))
}

fn hdbscan(training: &mut Training) -> Result<Fitted> {
    let (options, rows) = (training.options, training.dataset.rows());
    let least = options.count(&MIN_CLUSTER_SIZE).unwrap_or_default();
    let samples = training.at_most_rows("min_samples", options.count(&CORE_SAMPLES).unwrap_or(least));
    let cloud = Cloud::of(training, ROW_BYTES + 12 * samples)?;
    let (place, metric, index) = (&cloud.place, cloud.points.metric(), Index::new(&cloud.place, &cloud.points)?);
    let cores = if samples > 1 { index.nearest_others(place, samples - 1)?.furthest(place)? } else { vec![0.0; rows] };
    let hierarchy = Hierarchy::new(&index.spanning_tree(place, &cores)?, metric, least);
    drop(index);
    let selection = Selection {
        takes_leaves: options.is(&METHOD, "leaf"),
        epsilon: options.number(&EPSILON).unwrap_or_default(),
        most_rows: options.count(&MAX_CLUSTER_SIZE).unwrap_or(usize::MAX),
        allows_root: options.flag(&ALLOW_SINGLE_CLUSTER),
    };
    let (members, count) = hierarchy.members(&selection, cores.into_iter().map(|core| metric.distance(core)));
    let values: Vec<ArrayRef> = vec![
        Arc::new(Int32Array::from_iter_values(members.iter().map(|member| member.label as i32))),
        Arc::new(Float64Array::from_iter_values(members.iter().map(|member| member.strength))),
    ];
    if training.is_call {
        return Ok(Fitted::new(training.give(values), Vec::new()));
    }
    let answer = (Answer::Membership { core_rank: samples - 1 }, Member::numbers(&members));
    let mut outputs = cloud.into_lookup(training, None, rows.min(2 * samples), answer)?;
    training.remember(&outputs, values)?;
    outputs[0] = training.dataset.graph.cast(outputs[0], DataType::Int32);
    Ok(Fitted::new(outputs, vec![Parameter::scalar("n_clusters", count as f64)]))
}

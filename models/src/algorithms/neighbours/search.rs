//! Models that hold their training rows, and answer from the nearest.

use warpframe_kernels::neighbours::{Answer, Cells, Directory, Reference};
use warpframe_kernels::program::{Dense, DenseKind, NodeId};

use super::{Cloud, METRIC, N_LISTS, N_PROBES};
use crate::features::numbers;
use crate::linalg::identity;
use crate::model::Parameter;
use crate::names::numbered;
use crate::options::{CATEGORICAL_FEATURES, COLUMNS, EXCLUDE, Kind, OptionSpec, POS_LABEL};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::moments;
use crate::{Result, refuse};

pub(crate) const N_NEIGHBORS: OptionSpec =
    OptionSpec::new(&["n_neighbors"], Kind::Count { least: 1, default: Some(5) }, "How many neighbours a row has.");
const ANY_METRIC: OptionSpec = OptionSpec::new(
    METRIC.names,
    Kind::Choice(&["euclidean", "cosine", "manhattan", "inner_product"]),
    "The distance between rows. 'cosine' is 1 less the cosine, and 'inner_product' the negative of the product.",
);
const ALGORITHM: OptionSpec = OptionSpec::new(
    &["algorithm"],
    Kind::Choice(&["auto", "brute", "kd_tree", "ball_tree", "ivf"]),
    "'ivf' is approximate. The others are all the one exact search.",
);
const WEIGHTS: OptionSpec = OptionSpec::new(
    &["weights"],
    Kind::Choice(&["uniform", "distance"]),
    "Whether neighbours count alike, or as 1 over their distance.",
);

pub(crate) const NEAREST_NEIGHBORS: Algorithm = Algorithm {
    names: &["nearest_neighbors"],
    about: "Holds its rows, with the columns that are no features, for NEIGHBORS and PAIRWISE_DISTANCES. It takes no WEIGHT.",
    task: Task::Search,
    options: &[N_NEIGHBORS, ANY_METRIC, ALGORITHM, N_LISTS, N_PROBES, CATEGORICAL_FEATURES, COLUMNS, EXCLUDE],
    inputs: Inputs::Dense,
    effort: 2.0,
    fit: fit_search,
};

pub(crate) const K_NEIGHBORS_CLASSIFIER: Algorithm = Algorithm {
    names: &["k_neighbors_classifier"],
    about: "Predicts the commonest class among the nearest training rows. It takes no WEIGHT.",
    task: Task::Classifier,
    options: &[N_NEIGHBORS, WEIGHTS, ANY_METRIC, ALGORITHM, N_LISTS, N_PROBES, POS_LABEL, CATEGORICAL_FEATURES],
    fit: |training| {
        let (classes, count) = (training.classes()?.node, training.classes()?.texts.len());
        let mut fitted = fit(training, classes, |by_distance| Answer::Votes { classes: count, by_distance })?;
        fitted.outputs =
            training.dataset.graph.dense(Dense::unbiased(DenseKind::Greatest, identity(count)), &fitted.outputs);
        Ok(fitted)
    },
    ..K_NEIGHBORS_REGRESSOR
};

pub(crate) const K_NEIGHBORS_REGRESSOR: Algorithm = Algorithm {
    names: &["k_neighbors_regressor"],
    about: "Predicts the mean target of the nearest training rows. It takes no WEIGHT.",
    task: Task::Regressor,
    options: &[N_NEIGHBORS, WEIGHTS, ANY_METRIC, ALGORITHM, N_LISTS, N_PROBES, CATEGORICAL_FEATURES],
    fit: |training| {
        let target = training.number()?;
        moments(training.dataset, std::slice::from_ref(target), None)?;
        fit(training, target.node, |by_distance| Answer::Mean { by_distance })
    },
    ..NEAREST_NEIGHBORS
};

fn gather(training: &mut Training) -> Result<(Cloud, Option<Cells>, Vec<Parameter>)> {
    let cloud = Cloud::of(training, 0)?;
    let cells = cloud.cells(training, training.options.is(&ALGORITHM, "ivf"))?;
    Ok((cloud, cells, vec![Parameter::scalar("n_samples_fit", training.dataset.rows() as f64)]))
}

fn fit(training: &mut Training, target: NodeId, answer: impl Fn(bool) -> Answer) -> Result<Fitted> {
    let by_distance = training.options.is(&WEIGHTS, "distance");
    if by_distance && training.options.is(&METRIC, "inner_product") {
        refuse!("weights => 'distance' needs a distance, which 'inner_product' is not");
    }
    let count = training.at_most_rows("n_neighbors", training.options.count(&N_NEIGHBORS).unwrap_or(1));
    let ((cloud, cells, parameters), table) = (gather(training)?, numbers(training.dataset, target)?);
    Ok(Fitted::new(cloud.into_lookup(training, cells, count, (answer(by_distance), table))?, parameters))
}

fn fit_search(training: &mut Training) -> Result<Fitted> {
    let (cloud, cells, parameters) = gather(training)?;
    let carried = Vec::from_iter(training.given.iter().map(|source| source.node));
    let values = if carried.is_empty() { Vec::new() } else { training.dataset.collect(&carried)? };
    let columns = numbered(training.given.iter().map(|source| source.name.clone())).into_iter().zip(values).collect();
    training.findings.directory = Some(Directory::new(Reference::new(&cloud.place, cloud.points, cells)?, columns));
    Ok(Fitted::new(cloud.nodes, parameters))
}

//! Principal components, and their uncentred kin.

use arrow::datatypes::DataType;
use warpframe_kernels::program::{Dense, DenseKind, NodeId};

use super::axes::{Axes, N_ITER, N_OVERSAMPLES, SVD_SOLVER, n_iter};
use super::numbered;
use crate::design::Design;
use crate::linalg::dot;
use crate::model::Parameter;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec, Options, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::{MOST_COVARIANCE_FEATURES, Summary, terms};
use crate::{Result, refuse};

/// The most components that a share of the variance may come to.
const MOST_FOR_A_SHARE: usize = 1024;

const N_COMPONENTS: OptionSpec = OptionSpec::new(
    &["n_components"],
    Kind::CountOrShare { count: None, share: None },
    "How many components to keep, or the share of the variance that they must exceed. By default one for each feature.",
);
const SVD_COMPONENTS: OptionSpec =
    OptionSpec::new(&["n_components"], Kind::Count { least: 1, default: Some(2) }, "How many components to keep.");
const WHITEN: OptionSpec = OptionSpec::new(
    &["whiten"],
    Kind::Flag(false),
    "Give each component a variance of 1. One that has no variance stays 0.",
);

pub(crate) static PCA: Algorithm = Algorithm {
    names: &["pca"],
    about: "Replaces its columns with their principal components `pc1`, `pc2`, .... Each component's largest entry is positive. \
            Called on a relation with a share of the variance, it gives NULL in the columns that it turns out not to need. Learns \
            `mean`, `components`, `explained_variance`, `explained_variance_ratio` and `singular_values`.",
    task: Task::Projection(|options, features| Ok(numbered("pc", count("pca", options, features.map(<[_]>::len))?))),
    options: &[N_COMPONENTS, WHITEN, SVD_SOLVER, n_iter(7), N_OVERSAMPLES, SEED, COLUMNS, EXCLUDE],
    inputs: Inputs::OrSparse,
    effort: 2.0,
    fit: principal,
};

pub(crate) static TRUNCATED_SVD: Algorithm = Algorithm {
    names: &["truncated_svd"],
    about: "As `pca` without centring, which suits sparse columns. It gives `svd1`, `svd2`, ..., and learns no `mean`.",
    task: Task::Projection(|options, features| {
        Ok(numbered("svd", count("truncated_svd", options, features.map(<[_]>::len))?))
    }),
    options: &[SVD_COMPONENTS, SVD_SOLVER, N_ITER, N_OVERSAMPLES, SEED, COLUMNS, EXCLUDE],
    inputs: Inputs::OrSparse,
    effort: 6.0,
    fit: truncated,
};

/// The most components that a fit can give.
fn count(algorithm: &str, options: &Options, features: Option<usize>) -> Result<usize> {
    match (options.count(&N_COMPONENTS), features) {
        (Some(count), Some(features)) if count > features => {
            refuse!("{algorithm} cannot give n_components = {count} from {features} features")
        }
        (Some(count), None) if count > MOST_COVARIANCE_FEATURES => {
            refuse!("{algorithm} gives at most {MOST_COVARIANCE_FEATURES} components, not n_components = {count}")
        }
        (None, _) if options.number(&N_COMPONENTS).is_some() => {
            Ok(features.unwrap_or(usize::MAX).min(MOST_FOR_A_SHARE))
        }
        (Some(count), _) | (None, Some(count)) => Ok(count),
        (None, None) => {
            refuse!("{algorithm} needs n_components for a list column, whose length is not known in advance")
        }
    }
}

fn axes(training: &mut Training, is_centred: bool) -> Result<Axes> {
    let (count, rows) = (count(training.name, training.options, Some(training.width()))?, training.dataset.rows());
    if training.options.count(&N_COMPONENTS).is_some_and(|count| count > rows) {
        refuse!("{} cannot give n_components = {count} from {rows} rows", training.name);
    }
    Axes::find(training, count, is_centred)
}

fn project(training: &mut Training, summary: &Summary, rows: Vec<Vec<f64>>, is_centred: bool) -> Vec<NodeId> {
    let (dense, design) = (
        training.features.len(),
        Design::new(terms(training.dataset, training.features, &summary.dense_means, is_centred), training.sparse),
    );
    let bias =
        rows.iter().filter(|_| is_centred).map(|row| 0.0 - dot(&row[dense..], &summary.means[dense..])).collect();
    design.outputs(&mut training.dataset.graph, Dense { kind: DenseKind::Linear, rows, bias })
}

fn parameters(Axes { summary, vectors, squares }: Axes, variances: &[f64], correction: f64) -> Vec<Parameter> {
    vec![
        Parameter::matrix("components", vectors),
        Parameter::by_index("explained_variance", variances.iter().map(|variance| variance * correction)),
        Parameter::by_index(
            "explained_variance_ratio",
            variances.iter().map(|variance| variance / summary.total_variance()),
        ),
        Parameter::by_index("singular_values", squares.iter().map(|square| (square * summary.weight).sqrt())),
    ]
}

fn principal(training: &mut Training) -> Result<Fitted> {
    let mut axes = axes(training, true)?;
    if let Some(share) = training.options.number(&N_COMPONENTS) {
        let mut left = share * axes.summary.total_variance();
        let enough = axes.squares.iter().position(|square| {
            left -= square;
            left < 0.0
        });
        let count = match enough {
            None if axes.squares.len() < training.width() => {
                refuse!("pca needs over {MOST_FOR_A_SHARE} components for {share} of the variance; give a count")
            }
            _ => enough.map_or(axes.squares.len(), |last| last + 1),
        };
        axes.squares.truncate(count);
        axes.vectors.truncate(count);
    }
    // A weight counts as that many rows, so one row's worth is spent on the mean.
    let (weight, mut rows, variances) = (axes.summary.weight, axes.vectors.clone(), axes.squares.clone());
    let unbiased = if weight > 1.0 { weight / (weight - 1.0) } else { 1.0 };
    if training.options.flag(&WHITEN) {
        let single = training
            .features
            .first()
            .is_some_and(|first| *training.dataset.graph.data_type(first.node) == DataType::Float32);
        let noise = variances[0] * if single { 1e-6 } else { 1e-13 };
        for (row, &variance) in rows.iter_mut().zip(&variances) {
            let factor = if variance > noise { (variance * unbiased).sqrt().recip() } else { 0.0 };
            row.iter_mut().for_each(|entry| *entry *= factor);
        }
    }
    let (outputs, mean) =
        (project(training, &axes.summary, rows, true), Parameter::by_feature("mean", axes.summary.means.clone()));
    Ok(Fitted::new(outputs, [mean].into_iter().chain(parameters(axes, &variances, unbiased)).collect()))
}

fn truncated(training: &mut Training) -> Result<Fitted> {
    let axes = axes(training, false)?;
    let variance = |(vector, square): (&Vec<f64>, &f64)| (square - dot(vector, &axes.summary.means).powi(2)).max(0.0);
    let variances = Vec::from_iter(axes.vectors.iter().zip(&axes.squares).map(variance));
    Ok(Fitted::new(project(training, &axes.summary, axes.vectors.clone(), false), parameters(axes, &variances, 1.0)))
}

//! One normal distribution for all rows, with its covariance as measured or shrunk.

use arrow::datatypes::DataType::Float64;
use faer::Mat;
use warpframe_kernels::program::{Arithmetic, Dense, DenseKind, Graph, NodeId};

use crate::features::{Feature, widened};
use crate::linalg::eigen;
use crate::model::Parameter;
use crate::options::{CATEGORICAL_FEATURES, COLUMNS, EXCLUDE, Kind, OptionSpec};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::{Spread, moments, terms};
use crate::{Result, refuse};

/// A direction with less than this of the standardized features' greatest variance has none.
const LEAST_VARIANCE: f64 = 1e-11;

const ASSUME_CENTERED: OptionSpec = OptionSpec::new(&["assume_centered"], Kind::Flag(false), "Take the means to be 0.");

pub(crate) const EMPIRICAL_COVARIANCE: Algorithm = Algorithm {
    names: &["empirical_covariance"],
    about: "Fits one normal distribution. Its `prediction` is the logarithm of the density, and PREDICT adds `mahalanobis`, the squared \
            distance. Learns `location`, `covariance` and `precision`.",
    task: Task::Density,
    options: &[ASSUME_CENTERED, CATEGORICAL_FEATURES, COLUMNS, EXCLUDE],
    inputs: Inputs::Dense,
    effort: 2.0,
    fit: |training| fit(training, false),
};

pub(crate) const LEDOIT_WOLF: Algorithm = Algorithm {
    names: &["ledoit_wolf"],
    about: "As `empirical_covariance`, shrunk towards equal variances by as much as its noise calls for. It also learns `shrinkage`.",
    fit: |training| fit(training, true),
    ..EMPIRICAL_COVARIANCE
};

fn squared_length(graph: &mut Graph, values: &[NodeId]) -> NodeId {
    graph.dense(Dense::unbiased(DenseKind::Distances, vec![vec![0.0; values.len()]]), values)[0]
}

/// Returns the share that it has given to equal variances.
fn shrink(training: &mut Training, points: &[NodeId], covariance: &mut Mat<f64>) -> Result<f64> {
    let length =
        Feature { name: "a row's squared length".into(), node: squared_length(&mut training.dataset.graph, points) };
    let lengths = moments(training.dataset, &[length], training.weight)?.remove(0);
    let noise = (lengths.variance() + lengths.mean().0.powi(2) - covariance.squared_norm_l2()) / lengths.weight;
    let equal = Mat::<f64>::identity(points.len(), points.len()) * faer::Scale(lengths.mean().0 / points.len() as f64);
    let distance = (&*covariance - &equal).squared_norm_l2();
    let share = if distance > 0.0 { (noise / distance).clamp(0.0, 1.0) } else { 0.0 };
    *covariance = &*covariance * faer::Scale(1.0 - share) + equal * faer::Scale(share);
    Ok(share)
}

fn rows_of(matrix: &Mat<f64>) -> Vec<Vec<f64>> {
    matrix.row_iter().map(|row| row.iter().copied().collect()).collect()
}

fn fit(training: &mut Training, shrinks: bool) -> Result<Fitted> {
    let (features, is_centred) =
        (widened(&mut training.dataset.graph, training.features), !training.options.flag(&ASSUME_CENTERED));
    let (spread, width) = (Spread::measure(training.dataset, &features, training.weight)?, features.len());
    let (points, mut covariance) =
        (terms(training.dataset, &features, &spread.means, is_centred), spread.products(width, is_centred));
    let shrinkage = shrinks.then(|| shrink(training, &points, &mut covariance)).transpose()?;
    let sizes =
        Vec::from_iter((0..width).map(|at| if covariance[(at, at)] > 0.0 { covariance[(at, at)].sqrt() } else { 1.0 }));
    let (variances, axes) =
        eigen(Mat::from_fn(width, width, |a, b| covariance[(a, b)] / sizes[a] / sizes[b]).as_ref())?;
    let rank = variances.partition_point(|&variance| variance > LEAST_VARIANCE * variances[0]);
    if rank == 0 {
        refuse!("{} has no spread to measure: all rows are the same", training.name);
    } else if rank < width {
        training.warnings.push(format!(
            "{}'s rows vary in only {rank} of {width} directions, and it ignores the others",
            training.name
        ));
    }
    let whitening =
        Mat::from_fn(rank, width, |axis, feature| axes[(feature, axis)] / sizes[feature] / variances[axis].sqrt());
    let log_volume =
        variances[..rank].iter().map(|variance| (std::f64::consts::TAU * variance).ln() / 2.0).sum::<f64>()
            + sizes.iter().map(|size| size.ln()).sum::<f64>();
    let graph = &mut training.dataset.graph;
    let whitened = graph.dense(Dense::unbiased(DenseKind::Linear, rows_of(&whitening)), &points);
    let distance = squared_length(graph, &whitened);
    let [factor, constant] = [-0.5, log_volume].map(|number| graph.number(number, &Float64));
    let exponent = graph.compute(distance, Arithmetic::Multiply, factor);
    let mut parameters = vec![
        Parameter::by_feature("location", (0..width).map(|at| if is_centred { spread.mean(at) } else { 0.0 })),
        Parameter::matrix("covariance", rows_of(&covariance)),
        Parameter::matrix("precision", rows_of(&(whitening.transpose() * &whitening))),
    ];
    parameters.extend(shrinkage.map(|share| Parameter::scalar("shrinkage", share)));
    Ok(Fitted::new(vec![graph.compute(exponent, Arithmetic::Subtract, constant), distance], parameters))
}

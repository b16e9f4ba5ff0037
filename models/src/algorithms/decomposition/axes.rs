//! The axes along which the rows reach furthest: from the covariance matrix or, where that would be too large, by
//! multiplying a few vectors by it again and again, straight from the rows.

use arrow::datatypes::DataType::Float64;
use faer::Mat;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warpframe_kernels::passes::{Charge, Loss};

use crate::design::Design;
use crate::features::nodes;
use crate::linalg::{dot, eigen, leading_eigen};
use crate::options::{Kind, OptionSpec};
use crate::registry::Training;
use crate::statistics::{MOST_COVARIANCE_FEATURES, Spread, Summary, terms};
use crate::{Result, refuse};

/// Up to this many features the covariance matrix is always quick.
const FEW_FEATURES: usize = 2048;
/// Entries this close in size count as equal when an axis's sign is chosen, so that rounding
/// cannot make the devices disagree.
const SIGN_TOLERANCE: f64 = 1e-5;

/// Above this ratio of their products' least eigenvalue to the greatest, vectors are made orthonormal from those alone.
const WELL_CONDITIONED: f64 = 1e-9;
/// The angle by which a direction may still turn when refining stops.
const SETTLED: f64 = 1e-5;

pub(super) const SVD_SOLVER: OptionSpec = OptionSpec::new(
    &["svd_solver", "algorithm"],
    Kind::Choice(&["auto", "full", "randomized"]),
    "'full' is exact, and builds a square matrix of the features. 'auto' is 'randomized' for sparse columns, and for a few \
     components of over 2,048 features.",
);
pub(super) const N_OVERSAMPLES: OptionSpec = OptionSpec::new(
    &["n_oversamples"],
    Kind::Between { least: 0, most: 1000, default: Some(10) },
    "How many more vectors 'randomized' follows than it keeps.",
);
pub(super) const N_ITER: OptionSpec = n_iter(5);

pub(super) const fn n_iter(default: i64) -> OptionSpec {
    OptionSpec::new(
        &["n_iter", "iterated_power"],
        Kind::Count { least: 0, default: Some(default) },
        "How often 'randomized' refines its vectors, unless they settle sooner.",
    )
}

pub(super) struct Axes {
    pub summary: Summary,
    /// Each has a length of 1, or of 0 if the rows have no more directions. Its largest entry is positive.
    pub vectors: Vec<Vec<f64>>,
    /// The rows' mean square along each, from the greatest down.
    pub squares: Vec<f64>,
}

fn with_positive_peak(mut vector: Vec<f64>) -> Vec<f64> {
    let peak = vector.iter().fold(0.0, |peak, entry| entry.abs().max(peak));
    let first_at_peak = vector.iter().find(|entry| entry.abs() >= peak * (1.0 - SIGN_TOLERANCE));
    if first_at_peak.is_some_and(|&entry| entry < 0.0) {
        vector.iter_mut().for_each(|entry| *entry = -*entry);
    }
    vector
}

/// The matrix's products with its eigenvectors, as orthonormal columns, and their squared lengths before that.
/// Those that are only rounding noise become 0.
fn orthonormal(matrix: &Mat<f64>, gram: Mat<f64>, noise: f64) -> Result<(Mat<f64>, Vec<f64>)> {
    let (values, mut rotation) = eigen(gram.as_ref())?;
    for (mut column, &value) in rotation.col_iter_mut().zip(&values) {
        column *= faer::Scale(if value > noise * values[0] { value.sqrt().recip() } else { 0.0 });
    }
    Ok((matrix * rotation, values))
}

/// Whether the matrix leaves the best `count` directions of a basis as they are. `gram` has the products of the basis's
/// images with one another, and `reduced` those with the basis.
fn has_settled(gram: &Mat<f64>, reduced: Mat<f64>, count: usize) -> Result<bool> {
    let (values, directions) = eigen(((&reduced + reduced.transpose()) / 2.0).as_ref())?;
    Ok(values.iter().zip(directions.col_iter()).take(count).all(|(value, direction)| {
        let square = direction.transpose() * gram * direction;
        (square - value * value).abs() < (SETTLED * value).powi(2)
    }))
}

impl Axes {
    /// Through the mean, or through the origin.
    pub fn find(training: &mut Training, count: usize, is_centred: bool) -> Result<Axes> {
        let (width, options) = (training.width(), training.options);
        super::check_size(training.name, count, width)?;
        let is_quick = width <= FEW_FEATURES || (width <= MOST_COVARIANCE_FEATURES && 10 * count > width);
        if let Some(column) = training.sparse.first().filter(|_| options.is(&SVD_SOLVER, "full")) {
            refuse!("{} cannot use the sparse column \"{}\" with svd_solver => 'full'", training.name, column.name);
        } else if options.is(&SVD_SOLVER, "randomized")
            || (options.is(&SVD_SOLVER, "auto") && !(is_quick && training.sparse.is_empty()))
        {
            return Axes::by_iteration(training, count, is_centred);
        }
        let spread = Spread::measure(training.dataset, training.features, training.weight)?;
        let (squares, vectors) = leading_eigen(spread.products(width, is_centred).as_ref(), count)?;
        let vectors = vectors.col_iter().map(|vector| with_positive_peak(vector.iter().copied().collect())).collect();
        Ok(Axes { summary: spread.summary(), vectors, squares })
    }

    /// Subspace iteration, finished by Nyström's approximation, which gets the last pass's worth of accuracy for free.
    fn by_iteration(training: &mut Training, count: usize, is_centred: bool) -> Result<Axes> {
        let (options, dense, width) = (training.options, training.features.len(), training.width());
        training.dataset.settle(&Vec::from_iter(
            nodes(training.features).into_iter().chain(training.sparse.iter().map(|column| column.node)),
        ))?;
        let (summary, dataset) = (Summary::measure(training)?, &mut *training.dataset);
        let design = Design::new(terms(dataset, training.features, &summary.dense_means, is_centred), training.sparse);
        let used = Vec::from_iter((0..width).filter(|&feature| feature == 0 || summary.squares(feature) > 0.0));
        let size = (count + options.count(&N_OVERSAMPLES).unwrap_or_default()).min(used.len());
        // The gradient of the squared margins is the matrix of products times their weights.
        let zero = dataset.graph.number(0.0, &Float64);
        let mut objective =
            design.objective(dataset, Loss::Distance { free: 0.0, charge: Charge::Squared }, zero, training.weight)?;
        let (mut random, passes) =
            (ChaCha8Rng::seed_from_u64(options.seed()), 1 + options.count(&N_ITER).unwrap_or_default());
        let (mut image, mut basis) =
            (Mat::from_fn(used.len(), size, |_, _| random.random_range(-1.0..1.0)), Mat::new());
        // In this unit no product of products overflows.
        let unit = used.iter().map(|&feature| summary.squares(feature)).sum::<f64>().max(f64::MIN_POSITIVE);
        let mut gram = image.transpose() * &image;
        for pass in 0..passes {
            let (rotated, values) = orthonormal(&image, gram, 0.0)?;
            basis = if values[size - 1] > WELL_CONDITIONED * values[0] { rotated } else { image.qr().compute_thin_Q() };
            let mut numbers = vec![0.0; size * (width + 1)];
            for (own, vector) in numbers.chunks_mut(width + 1).zip(basis.col_iter()) {
                used.iter().zip(vector.iter()).for_each(|(&feature, &entry)| own[1 + feature] = entry);
                own[0] = if is_centred { -dot(&own[1 + dense..], &summary.means[dense..]) } else { 0.0 };
            }
            let gradient = objective.at(dataset, &numbers)?.1;
            image = Mat::from_fn(used.len(), size, |at, vector| {
                gradient[vector * (width + 1) + 1 + used[at]] / (2.0 * summary.weight) / unit
            });
            dataset.watch.iterated(pass + 1, passes, None);
            gram = image.transpose() * &image;
            if has_settled(&gram, basis.transpose() * &image, count)? {
                break;
            }
        }
        dataset.clear_workspaces();
        let noise = if design.is_single(&dataset.graph) { 1e-7 } else { 1e-13 };
        let root = orthonormal(&image, basis.transpose() * &image, noise)?.0;
        let (found, mut squares) = orthonormal(&root, root.transpose() * &root, noise)?;
        let vector = |axis: usize| {
            let mut vector = vec![0.0; width];
            used.iter()
                .enumerate()
                .filter(|_| axis < size)
                .for_each(|(at, &feature)| vector[feature] = found[(at, axis)]);
            with_positive_peak(vector)
        };
        squares.iter_mut().for_each(|square| *square *= unit);
        squares.resize(count, 0.0);
        Ok(Axes { vectors: (0..count).map(vector).collect(), squares, summary })
    }
}

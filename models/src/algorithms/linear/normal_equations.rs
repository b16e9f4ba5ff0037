//! Solves least squares from the Gram matrix of the features and the target.
//!
//! A Gram matrix squares the condition number. Where that would cost accuracy, a second pass
//! measures the features again after the first has nearly orthogonalized them, which is as
//! accurate as a QR decomposition.

use arrow::datatypes::DataType;
use faer::{Col, Mat};
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::{Dense, DenseKind, NodeId};

use super::FIT_INTERCEPT;
use crate::Result;
use crate::features::Feature;
use crate::linalg::{eigen, svd};
use crate::registry::Training;
use crate::statistics::{Spread, terms};

/// Above this ratio of the least eigenvalue to the greatest, one pass leaves nine good digits.
const WELL_CONDITIONED: f64 = 1e-6;
/// An eigenvalue below this fraction of the greatest is rounding noise.
const EIGENVALUE_NOISE: f64 = 1e-15;

/// `columns` are the features as Float64 and then the target. `products` has `l2` added to each feature's square.
pub(super) fn solve(
    training: &mut Training,
    columns: &[Feature],
    means: &[(f64, f64)],
    products: &Mat<f64>,
    l2: f64,
) -> Result<Vec<f64>> {
    let (problem, width, intercept) = (Scaled::new(products)?, means.len(), training.options.flag(&FIT_INTERCEPT));
    if problem.values[width - 1] > WELL_CONDITIONED * problem.values[0] {
        return Ok(problem.solve_directly());
    }
    // Directions thinner than the data's own rounding are no directions.
    let single = *training.dataset.graph.data_type(training.features[0].node) == DataType::Float32;
    let terms = terms(training.dataset, &columns[..width], means, intercept);
    let mut products =
        problem.measure_rotated(training.dataset, &terms, &columns[width], training.weight, intercept)?;
    if l2 > 0.0 {
        let (rotation, mut of_features) = (problem.rotation(), products.submatrix_mut(0, 0, width, width));
        of_features += faer::Scale(l2) * (&rotation * rotation.transpose());
    }
    problem.solve_with_least_norm(&products, if single { 2e-7 } else { 1e-12 })
}

/// The problem with every feature scaled to size 1.
struct Scaled {
    sizes: Vec<f64>,
    /// The eigenvalues and eigenvectors of the scaled features' products.
    values: Vec<f64>,
    vectors: Mat<f64>,
    with_target: Col<f64>,
}

impl Scaled {
    /// `products` has the target last.
    fn new(products: &Mat<f64>) -> Result<Scaled> {
        let width = products.ncols() - 1;
        let size = |j: usize| if products[(j, j)] > 0.0 { products[(j, j)].sqrt() } else { 1.0 };
        let sizes: Vec<f64> = (0..width).map(size).collect();
        let scaled = Mat::from_fn(width, width, |a, b| products[(a, b)] / sizes[a] / sizes[b]);
        let (values, vectors) = eigen(scaled.as_ref())?;
        Ok(Scaled { with_target: Col::from_fn(width, |j| products[(j, width)] / sizes[j]), sizes, values, vectors })
    }

    fn unscaled(&self, solution: &Col<f64>) -> Col<f64> {
        Col::from_fn(self.sizes.len(), |j| solution[j] / self.sizes[j])
    }

    fn solve_directly(&self) -> Vec<f64> {
        let along = self.vectors.transpose() * &self.with_target;
        let solution = &self.vectors * Col::from_fn(along.nrows(), |k| along[k] / self.values[k]);
        self.unscaled(&solution).iter().copied().collect()
    }

    /// How far the features reach along eigenvector `k`, as far as the first pass could tell.
    fn extent(&self, k: usize) -> f64 {
        self.values[k].max(EIGENVALUE_NOISE * self.values[0].max(1.0)).sqrt()
    }

    /// Each row takes the features along one eigenvector, divided by its extent.
    fn rotation(&self) -> Mat<f64> {
        Mat::from_fn(self.sizes.len(), self.sizes.len(), |k, j| self.vectors[(j, k)] / self.sizes[j] / self.extent(k))
    }

    /// The products of the rotated features and the target.
    fn measure_rotated(
        &self,
        dataset: &mut Dataset,
        terms: &[NodeId],
        target: &Feature,
        weight: Option<NodeId>,
        intercept: bool,
    ) -> Result<Mat<f64>> {
        let width = terms.len();
        let rotation = Dense::unbiased(
            DenseKind::Linear,
            self.rotation().row_iter().map(|row| row.iter().copied().collect()).collect(),
        );
        let feature = |node| Feature { name: "rotated feature".into(), node };
        let rotated = dataset.graph.dense(rotation, terms).into_iter().map(feature);
        let columns: Vec<Feature> = rotated.chain([target.clone()]).collect();
        Ok(Spread::measure(dataset, &columns, weight)?.products(width + 1, intercept))
    }

    fn solve_with_least_norm(&self, products: &Mat<f64>, thinnest: f64) -> Result<Vec<f64>> {
        let width = self.sizes.len();
        // The scaled features are Q R, for orthonormal Q, and `reached` is the target in Q's terms.
        let (values, vectors) = eigen(products.submatrix(0, 0, width, width))?;
        let root = |k: usize| if values[k] > 1e2 * EIGENVALUE_NOISE * values[0] { values[k].sqrt() } else { 0.0 };
        let r =
            Mat::from_fn(width, width, |k, j| root(k) * vectors[(j, k)] * self.extent(j)) * self.vectors.transpose();
        let along = vectors.transpose() * products.col(width).subrows(0, width);
        let reached = Col::from_fn(width, |k| if root(k) > 0.0 { along[k] / root(k) } else { 0.0 });

        let (u, singular, v) = svd(r.as_ref())?;
        let rank = singular.iter().filter(|&&value| value > thinnest * singular[0]).count();
        let along = u.transpose() * reached;
        let mut solution = self.unscaled(&(v.subcols(0, rank) * Col::from_fn(rank, |k| along[k] / singular[k])));
        if rank < width {
            // The norm that must be least is that of the unscaled coefficients.
            let free = Mat::from_fn(width, width - rank, |j, k| v[(j, rank + k)] / self.sizes[j]);
            let basis = free.qr().compute_thin_Q();
            solution -= &basis * (basis.transpose() * &solution);
        }
        Ok(solution.iter().copied().collect())
    }
}

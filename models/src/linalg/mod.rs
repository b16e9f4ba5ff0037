//! The small dense problems that are left once the rows are summed.

mod leading;

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::evd::{ComputeEigenvectors, self_adjoint_evd, self_adjoint_evd_scratch};
use faer::{ColRef, Mat, MatRef, Par};

use crate::{Error, Result};

/// Below this size, waking threads costs more than they save.
const LEAST_PARALLEL_SIZE: usize = 512;

fn failed(what: &str) -> Error {
    Error::Invalid(format!("{what} did not converge: the features' values are too extreme"))
}

fn threads_for(size: usize) -> Par {
    if size < LEAST_PARALLEL_SIZE { Par::Seq } else { Par::rayon(0) }
}

/// The eigenvalues of a symmetric matrix from the greatest down, none below 0, and the
/// eigenvectors as columns.
pub(crate) fn eigen(matrix: MatRef<f64>) -> Result<(Vec<f64>, Mat<f64>)> {
    let (size, threads) = (matrix.nrows(), threads_for(matrix.nrows()));
    let (mut values, mut vectors) = (Diag::zeros(size), Mat::zeros(size, size));
    let scratch = self_adjoint_evd_scratch::<f64>(size, ComputeEigenvectors::Yes, threads, Default::default());
    let mut scratch = MemBuffer::new(scratch);
    let stack = MemStack::new(&mut scratch);
    self_adjoint_evd(matrix, values.as_mut(), Some(vectors.as_mut()), threads, stack, Default::default())
        .map_err(|_| failed("an eigendecomposition"))?;
    let values = values.column_vector().iter().rev().map(|value| value.max(0.0));
    Ok((values.collect(), vectors.reverse_cols().to_owned()))
}

/// The first `count` results of [`eigen`].
pub(crate) fn leading_eigen(matrix: MatRef<f64>, count: usize) -> Result<(Vec<f64>, Mat<f64>)> {
    if let Some(found) = (3 * count <= matrix.nrows()).then(|| leading::find(matrix, count)).flatten() {
        return Ok(found);
    }
    let (values, vectors) = eigen(matrix)?;
    Ok((values[..count].to_vec(), vectors.subcols(0, count).to_owned()))
}

/// U, the singular values from the greatest down, and V.
pub(crate) fn svd(matrix: MatRef<f64>) -> Result<(Mat<f64>, Vec<f64>, Mat<f64>)> {
    let found = matrix.svd().map_err(|_| failed("a singular value decomposition"))?;
    let values = found.S().column_vector().iter().copied().collect();
    Ok((found.U().to_owned(), values, found.V().to_owned()))
}

/// L, for which L Lᵀ is the matrix, in the lower triangle.
pub(crate) fn cholesky(matrix: MatRef<f64>) -> Result<Mat<f64>> {
    let (mut lower, threads) = (matrix.to_owned(), threads_for(matrix.nrows()));
    let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f64>(matrix.nrows(), threads, Default::default()));
    cholesky_in_place(lower.as_mut(), Default::default(), threads, MemStack::new(&mut scratch), Default::default())
        .map_err(|_| failed("a Cholesky decomposition"))?;
    Ok(lower)
}

pub(crate) fn dot(left: &[f64], right: &[f64]) -> f64 {
    ColRef::from_slice(left).transpose() * ColRef::from_slice(right)
}

/// Adds `factor` times `step` to `vector`.
pub(crate) fn add_scaled(vector: &mut [f64], factor: f64, step: &[f64]) {
    vector.iter_mut().zip(step).for_each(|(x, step)| *x += factor * step);
}

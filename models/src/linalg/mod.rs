//! The small dense problems that are left once the rows are summed. faer is built without threads,
//! since its parallel results depend on their number.

mod leading;

use faer::{ColRef, Mat, MatRef, Side};

use crate::{Error, Result};

fn failed(what: &str) -> Error {
    Error::Invalid(format!("{what} did not converge: the features' values are too extreme"))
}

/// The eigenvalues of a symmetric matrix from the greatest down, none below 0, and the
/// eigenvectors as columns.
pub(crate) fn eigen(matrix: MatRef<f64>) -> Result<(Vec<f64>, Mat<f64>)> {
    let found = matrix.self_adjoint_eigen(Side::Lower).map_err(|_| failed("an eigendecomposition"))?;
    let values = found.S().column_vector().iter().rev().map(|value| value.max(0.0));
    Ok((values.collect(), found.U().reverse_cols().to_owned()))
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
    let found = matrix.thin_svd().map_err(|_| failed("a singular value decomposition"))?;
    let values = found.S().column_vector().iter().copied().collect();
    Ok((found.U().to_owned(), values, found.V().to_owned()))
}

/// The lower triangular L for which L Lᵀ is the matrix.
pub(crate) fn cholesky(matrix: MatRef<f64>) -> Result<Mat<f64>> {
    let found = matrix.llt(Side::Lower).map_err(|_| failed("a Cholesky decomposition"))?;
    Ok(found.L().to_owned())
}

pub(crate) fn dot(left: &[f64], right: &[f64]) -> f64 {
    ColRef::from_slice(left).transpose() * ColRef::from_slice(right)
}

/// Adds `factor` times `step` to `vector`.
pub(crate) fn add_scaled(vector: &mut [f64], factor: f64, step: &[f64]) {
    vector.iter_mut().zip(step).for_each(|(x, step)| *x += factor * step);
}

pub(crate) fn identity(size: usize) -> Vec<Vec<f64>> {
    (0..size).map(|row| (0..size).map(|column| f64::from(row == column)).collect()).collect()
}

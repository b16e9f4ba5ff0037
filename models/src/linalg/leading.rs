//! A few leading eigenpairs, in a quarter of the time that all of them take. faer makes the matrix
//! tridiagonal; bisection then finds each value, and inverse iteration its vector.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::tridiag::{tridiag_in_place, tridiag_in_place_scratch};
use faer::linalg::householder::{
    apply_block_householder_sequence_on_the_left_in_place_scratch as reflect_scratch,
    apply_block_householder_sequence_on_the_left_in_place_with_conj as reflect,
};
use faer::linalg::qr::no_pivoting::factor::recommended_block_size;
use faer::{Conj, Mat, MatRef, Par, Scale};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{add_scaled, dot};

const BISECTIONS: usize = 56;
const INVERSE_ITERATIONS: usize = 2;
/// Relative to the trace. Values below the first are too small for bisection to pin down.
const LEAST_VALUE: f64 = 1e-7;
const MOST_RESIDUAL: f64 = 1e-14;

/// `None` where the result would be less accurate than a full decomposition's.
pub(super) fn find(matrix: MatRef<f64>, count: usize) -> Option<(Vec<f64>, Mat<f64>)> {
    let (size, threads) = (matrix.nrows(), Par::Seq);
    let trace = Some(matrix.diagonal().column_vector().sum()).filter(|trace| trace.is_normal())?;
    let block = recommended_block_size::<f64>(size, size);
    let (mut reduced, mut reflections) = (Scale(1.0 / trace) * matrix, Mat::zeros(block, size - 1));
    let scratch = tridiag_in_place_scratch::<f64>(size, threads, Default::default());
    let mut scratch = MemBuffer::new(scratch.or(reflect_scratch::<f64>(size - 1, block, count)));
    let stack = MemStack::new(&mut scratch);
    tridiag_in_place(reduced.as_mut(), reflections.as_mut(), threads, stack, Default::default());
    let band = Band {
        diagonal: (0..size).map(|i| reduced[(i, i)]).collect(),
        beside: (0..size).map(|i| if i == 0 { 0.0 } else { reduced[(i, i - 1)] }).chain([0.0]).collect(),
    };

    let values = Some(band.leading_values(count)).filter(|values| values[count - 1] > LEAST_VALUE)?;
    let (mut found, mut random) = (Vec::new(), ChaCha8Rng::seed_from_u64(0));
    for &value in &values {
        let start = (0..size).map(|_| random.random::<f64>() - 0.5).collect();
        found.push(band.vector_for(value, start, &found)?);
    }
    let mut vectors = Mat::from_fn(size, count, |row, column| found[column][row]);
    let below = reduced.submatrix(1, 0, size - 1, size - 1);
    reflect(below, reflections.as_ref(), Conj::No, vectors.as_mut().subrows_mut(1, size - 1), threads, stack);
    Some((values.iter().map(|value| value * trace).collect(), vectors))
}

/// A symmetric tridiagonal matrix whose eigenvalues lie between 0 and 1.
struct Band {
    diagonal: Vec<f64>,
    /// The entry to the left of each diagonal one, with a 0 at either end.
    beside: Vec<f64>,
}

fn not_zero(pivot: f64, least: f64) -> f64 {
    if pivot.abs() < least { -least } else { pivot }
}

impl Band {
    /// The matrix less x has as many negative pivots as it has eigenvalues below x. All the
    /// searches advance together, since each alone would wait on its divisions.
    fn leading_values(&self, count: usize) -> Vec<f64> {
        let (mut values, mut step) = (vec![0.5; count], 0.5);
        for _ in 0..BISECTIONS {
            let (mut pivots, mut above) = (vec![1.0; count], vec![0.0; count]);
            for (diagonal, beside) in self.diagonal.iter().zip(&self.beside) {
                for ((pivot, above), value) in pivots.iter_mut().zip(&mut above).zip(&values) {
                    *pivot = not_zero(diagonal - value - beside * beside / *pivot, f64::MIN_POSITIVE);
                    *above += if *pivot > 0.0 { 1.0 } else { 0.0 };
                }
            }
            step /= 2.0;
            for (rank, (value, above)) in values.iter_mut().zip(above).enumerate() {
                *value += if above > rank as f64 { step } else { -step };
            }
        }
        values
    }

    /// Kept orthogonal to the `earlier` vectors, which separates those of equal values.
    fn vector_for(&self, value: f64, mut vector: Vec<f64>, earlier: &[Vec<f64>]) -> Option<Vec<f64>> {
        for _ in 0..INVERSE_ITERATIONS {
            self.solve_shifted(value, &mut vector);
            for other in earlier.iter().chain(earlier) {
                let overlap = dot(other, &vector);
                add_scaled(&mut vector, -overlap, other);
            }
            let length = dot(&vector, &vector).sqrt();
            vector.iter_mut().for_each(|entry| *entry /= length);
        }
        let entry = |i: usize| vector.get(i).unwrap_or(&0.0);
        let residual = |i: usize| {
            self.beside[i] * entry(i.wrapping_sub(1))
                + (self.diagonal[i] - value) * entry(i)
                + self.beside[i + 1] * entry(i + 1)
        };
        (0..vector.len()).all(|i| residual(i).abs() < MOST_RESIDUAL).then_some(vector)
    }

    /// Gaussian elimination with row exchanges, which leave two entries right of each pivot.
    fn solve_shifted(&self, shift: f64, x: &mut [f64]) {
        let size = x.len();
        let mut upper = Vec::with_capacity(size);
        let mut row = [self.diagonal[0] - shift, self.beside[1], 0.0];
        for i in 1..size {
            let mut next = [self.beside[i], self.diagonal[i] - shift, self.beside[i + 1]];
            if next[0].abs() > row[0].abs() {
                std::mem::swap(&mut row, &mut next);
                x.swap(i - 1, i);
            }
            row[0] = not_zero(row[0], f64::EPSILON / 16.0);
            let factor = next[0] / row[0];
            x[i] -= factor * x[i - 1];
            upper.push(row);
            row = [next[1] - factor * row[1], next[2] - factor * row[2], 0.0];
        }
        upper.push([not_zero(row[0], f64::EPSILON / 16.0), 0.0, 0.0]);
        let (mut next, mut after) = (0.0, 0.0);
        for (x, row) in x.iter_mut().zip(upper).rev() {
            *x = (*x - row[1] * next - row[2] * after) / row[0];
            (next, after) = (*x, next);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A matrix with these eigenvalues and random eigenvectors.
    fn with_values(values: &[f64]) -> Mat<f64> {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let basis = Mat::from_fn(values.len(), values.len(), |_, _| random.random::<f64>() - 0.5).qr().compute_Q();
        Mat::from_fn(values.len(), values.len(), |i, k| basis[(i, k)] * values[k]) * basis.transpose()
    }

    #[test]
    fn finds_distinct_close_and_equal_values() {
        let spread: Vec<f64> = (0..70).map(|k| 1e3 * 0.8f64.powi(k)).collect();
        let close: Vec<f64> = (0..70).map(|k| 1.0 - 1e-9 * f64::from(k)).collect();
        let equal: Vec<f64> = (0..70).map(|k| f64::from(10 - k / 7)).collect();
        let diagonal = Mat::from_fn(70, 70, |i, k| if i == k { equal[i] } else { 0.0 });
        for (values, matrix) in [
            (&spread, with_values(&spread)),
            (&close, with_values(&close)),
            (&equal, with_values(&equal)),
            (&equal, diagonal),
        ] {
            let (found, vectors) = find(matrix.as_ref(), 16).unwrap();
            let scaled = Mat::from_fn(70, 16, |i, k| vectors[(i, k)] * values[k]);
            assert!(found.iter().zip(values).all(|(a, b)| (a - b).abs() < 1e-12 * values[0]));
            assert!((&matrix * &vectors - scaled).norm_l2() < 1e-11 * values[0]);
            assert!((vectors.transpose() * &vectors - Mat::<f64>::identity(16, 16)).norm_l2() < 1e-12);
        }
    }

    #[test]
    fn declines_a_matrix_of_too_low_rank() {
        let values: Vec<f64> = (0..30).map(|k| if k < 3 { 1.0 } else { 0.0 }).collect();
        assert!(find(with_values(&values).as_ref(), 5).is_none());
    }
}

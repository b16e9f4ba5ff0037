//! The leading eigenvectors of a random walk on a graph, by subspace iteration with Chebyshev's polynomials.
//!
//! A block of vectors finds repeated eigenvalues, as those of a graph in several pieces are, where Lanczos' method may miss them.

use faer::Mat;
use warpframe_kernels::manifold::{Affinity, Degrees, Vectors};
use warpframe_kernels::neighbours::Place;

use crate::linalg::eigen;
use crate::{Result, refuse};

const LEAST_SPARE_VECTORS: usize = 4;
/// A filter raises no vector by more than e to this power over another, so that the block keeps its rank.
const MOST_GAIN: f64 = 10.0;
const MOST_DEGREE: usize = 300;
/// A filter of that degree can still tell this from 1.
const HIGHEST_CUT: f64 = 1.0 - 5e-5;
/// A residual comes from a difference of squares, and has half the digits.
const LEAST_RESIDUAL: f64 = 3e-7;
const LEAST_SHARE: f64 = 1e-12;

pub(super) struct Search {
    pub count: usize,
    pub seed: u64,
    /// About how far a vector may be from the true ones.
    pub tolerance: f64,
    pub most_walks: usize,
}

/// The best that the span of some vectors has, but for the constant one, from the greatest eigenvalue down.
struct Estimates {
    /// The constant vector's come first. They undo what the filter has raised it by.
    factors: Vec<Vec<f64>>,
    values: Vec<f64>,
    residuals: Vec<f64>,
}

fn estimate(
    place: &Place,
    (graph, degrees): (&Affinity, &Degrees),
    vectors: &Vectors,
    count: usize,
) -> Result<Estimates> {
    let walked = graph.walk(place, vectors, vectors, [1.0, 0.0, 0.0])?;
    let own = degrees.products(place, vectors, vectors)?;
    // A walk keeps a vector's constant part, so all three lose the same.
    let varying = |all: &[Vec<f64>]| {
        Mat::from_fn(count, count, |i, j| all[i + 1][j + 1] - own[i + 1][0] * own[j + 1][0] / own[0][0])
    };
    let (gram, once) = (varying(&own), varying(&degrees.products(place, vectors, &walked)?));
    let twice = varying(&degrees.products(place, &walked, &walked)?);
    let scales = Vec::from_iter((0..count).map(|i| gram[(i, i)].max(f64::MIN_POSITIVE).sqrt().recip()));
    let (shares, axes) = eigen(Mat::from_fn(count, count, |i, j| gram[(i, j)] * scales[i] * scales[j]).as_ref())?;
    let rank = shares.partition_point(|&share| share > LEAST_SHARE);
    let basis = Mat::from_fn(count, rank, |i, j| scales[i] * axes[(i, j)] / shares[j].sqrt());
    // Adding 1 keeps the eigenvalues from being negative.
    let (raised, turns) = eigen((basis.transpose() * (&once + &gram) * &basis).as_ref())?;
    let (found, values) = (&basis * &turns, Vec::from_iter(raised.iter().map(|value| value - 1.0)));
    let squares = found.transpose() * &twice * &found;
    let factors_of = |j: usize| {
        let constant: f64 = (0..count).map(|i| found[(i, j)] * own[i + 1][0] / own[0][0]).sum();
        [-constant].into_iter().chain(found.col(j).iter().copied()).collect()
    };
    Ok(Estimates {
        factors: [vec![own[0][0].sqrt().recip()]].into_iter().chain((0..rank).map(factors_of)).collect(),
        residuals: (0..rank).map(|j| (squares[(j, j)] - values[j] * values[j]).max(0.0).sqrt()).collect(),
        values,
    })
}

impl Search {
    /// The vectors after the constant one, whose squares times the degrees add up to 1, and whether they have converged.
    /// The graph has more rows than that.
    pub fn run(&self, place: &Place, graph: &Affinity) -> Result<(Vec<Vec<f64>>, bool)> {
        let (rows, degrees) = (graph.count(), graph.degrees(place)?);
        let mut count = Vectors::room_for(1 + self.count + LEAST_SPARE_VECTORS).min(rows) - 1;
        let (mut vectors, mut walks) = (Vectors::random(place, rows, 1 + count, self.seed)?, 0);
        loop {
            let Estimates { factors, values, residuals } = estimate(place, (graph, &degrees), &vectors, count)?;
            count = values.len();
            if count < self.count {
                refuse!("the neighbour graph has too few distinct eigenvectors; ask for fewer");
            }
            let allowed = (self.tolerance * (values[self.count - 1] - values[count - 1])).max(LEAST_RESIDUAL);
            let has_converged =
                count + 1 == rows || residuals[..self.count].iter().all(|&residual| residual <= allowed);
            if has_converged || walks >= self.most_walks {
                let found = vectors.combined(place, &factors[1..=self.count])?;
                return Ok((found.first(place, self.count)?, has_converged));
            }
            // The polynomial is small from -1 to the cut, and grows fast above it.
            let cut = values[count - 1].clamp(-0.5, HIGHEST_CUT);
            let (slope, shift) = (2.0 / (cut + 1.0), (1.0 - cut) / (cut + 1.0));
            let degree = ((MOST_GAIN / (slope + shift).acosh()) as usize).min(MOST_DEGREE).min(self.most_walks - walks);
            let mut before = vectors.combined(place, &factors)?;
            vectors = graph.walk(place, &before, &before, [slope, shift, 0.0])?;
            for _ in 1..degree {
                let next = graph.walk(place, &vectors, &before, [2.0 * slope, 2.0 * shift, -1.0])?;
                before = std::mem::replace(&mut vectors, next);
            }
            walks += degree;
        }
    }
}

//! A few vectors over the graph's rows, and what the search for its eigenvectors does with them.

use rayon::prelude::*;

use super::Affinity;
use crate::Result;
use crate::array::{Array, Place, words};
use crate::gpu::{Grid, Source, source};
use crate::program::stirred;
use crate::simd::{prefetch, vectorized};

const VECTORS: Source = source!("vectors.cu");
/// Rows are filled up to whole runs of this many numbers, which are a cache line.
const RUN: usize = 8;
const BLOCK_ROWS: usize = 1024;
const GPU_BLOCK_ROWS: usize = 128;
const MOST_GPU_PARTS: usize = 1024;
const THREADS: usize = 256;

/// Row by row.
pub struct Vectors {
    values: Array<f64>,
    stride: usize,
}

impl Vectors {
    /// The number of vectors that take no more time than `count`.
    pub fn room_for(count: usize) -> usize {
        count.next_multiple_of(RUN)
    }

    /// The first is all ones, and the others are uniform around 0.
    pub fn random(place: &Place, rows: usize, count: usize, seed: u64) -> Result<Vectors> {
        let (stride, seed) = (Vectors::room_for(count), stirred(seed, 0));
        let Some(gpu) = place.gpu() else {
            let value = |at: usize| match at % stride {
                0 => 1.0,
                _ => f64::from((stirred(seed, at as u64) >> 32) as i32) * 2f64.powi(-31),
            };
            return Ok(Vectors {
                values: Array::Host((0..rows * stride).into_par_iter().map(value).collect()),
                stride,
            });
        };
        let values = Array::unfilled(gpu, rows * stride)?;
        // SAFETY: it has a thread for each value.
        unsafe { gpu.for_each(VECTORS, c"draw", rows * stride, &words![stride, seed as usize, values])? };
        Ok(Vectors { values, stride })
    }

    fn rows(&self) -> usize {
        self.values.len() / self.stride
    }

    /// A new vector for each list of factors, as the sum of the first few times those.
    pub fn combined(&self, place: &Place, factors: &[Vec<f64>]) -> Result<Vectors> {
        let (stride, rows) = (Vectors::room_for(factors.len()), self.rows());
        let factor = |at: usize| factors.get(at % stride).and_then(|own| own.get(at / stride)).copied().unwrap_or(0.0);
        let matrix = Array::of(place, (0..self.stride * stride).map(factor).collect())?;
        let Some(gpu) = place.gpu() else {
            let mut values = vec![0.0; rows * stride];
            let pairs = values.par_chunks_mut(stride).zip(self.values.host().par_chunks(self.stride));
            pairs.with_min_len(BLOCK_ROWS).for_each(|(to, from)| {
                vectorized!(
                    from.iter().zip(matrix.host().chunks(stride)).for_each(|(&x, factors)| add_scaled(to, x, factors))
                )
            });
            return Ok(Vectors { values: Array::Host(values), stride });
        };
        let values = Array::unfilled(gpu, rows * stride)?;
        // SAFETY: the matrix has a row for each old vector and a column for each new one.
        unsafe {
            gpu.for_each(VECTORS, c"combine", rows * stride, &words![self.values, self.stride, matrix, stride, values])?
        };
        Ok(Vectors { values, stride })
    }

    /// The first few, on the host.
    pub fn first(self, place: &Place, count: usize) -> Result<Vec<Vec<f64>>> {
        let values = self.values.into_vec(place)?;
        Ok((0..count).into_par_iter().map(|at| values.chunks(self.stride).map(|row| row[at]).collect()).collect())
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f64], factor: f64, terms: &[f64]) {
    for (sums, terms) in sums.as_chunks_mut::<RUN>().0.iter_mut().zip(terms.as_chunks::<RUN>().0) {
        for lane in 0..RUN {
            sums[lane] = factor.mul_add(terms[lane], sums[lane]);
        }
    }
}

impl Affinity {
    /// The weighted mean of `now` over each row's links, `now` itself and `before`, each times its factor and added up.
    pub fn walk(&self, place: &Place, now: &Vectors, before: &Vectors, factors: [f64; 3]) -> Result<Vectors> {
        place.watch.check()?;
        let (stride, [of_mean, of_now, of_before]) = (now.stride, factors);
        let Some(gpu) = place.gpu() else {
            let (mut values, now, before) = (vec![0.0; now.values.len()], now.values.host(), before.values.host());
            values.par_chunks_mut(BLOCK_ROWS * stride).enumerate().for_each(|(block, values)| {
                vectorized!(for (row, to) in (block * BLOCK_ROWS..).zip(values.chunks_mut(stride)) {
                    let (links, next) = (self.links_of(row), self.links_of((row + 1).min(self.count() - 1)));
                    next.iter().for_each(|link| prefetch(&now[link.to as usize * stride]));
                    for (first, to) in (0..).step_by(RUN).zip(to.as_chunks_mut::<RUN>().0) {
                        let (mut sums, mut degree, at) = ([0.0; RUN], 0.0, row * stride + first);
                        for link in links {
                            degree += f64::from(link.weight);
                            add_scaled(&mut sums, link.weight.into(), &now[link.to as usize * stride + first..][..RUN]);
                        }
                        add_scaled(to, of_mean / degree, &sums);
                        add_scaled(to, of_now, &now[at..at + RUN]);
                        add_scaled(to, of_before, &before[at..at + RUN]);
                    }
                })
            });
            return Ok(Vectors { values: Array::Host(values), stride });
        };
        let values = Array::unfilled(gpu, now.values.len())?;
        let arguments =
            words![self.starts, self.links, stride, now.values, before.values, of_mean, of_now, of_before, values];
        // SAFETY: all the vectors have the graph's rows, and the same stride.
        unsafe { gpu.for_each(VECTORS, c"walk", values.len() / 2, &arguments)? };
        Ok(Vectors { values, stride })
    }

    /// The sum of each row's weights.
    pub fn degrees(&self, place: &Place) -> Result<Degrees> {
        let Some(gpu) = place.gpu() else {
            let degree = |row| self.links_of(row).iter().map(|link| f64::from(link.weight)).sum();
            return Ok(Degrees(Array::Host((0..self.count()).into_par_iter().map(degree).collect())));
        };
        let degrees = Array::unfilled(gpu, self.count())?;
        // SAFETY: each row has its sum.
        unsafe { gpu.for_each(VECTORS, c"add_weights", self.count(), &words![self.starts, self.links, degrees])? };
        Ok(Degrees(degrees))
    }
}

pub struct Degrees(Array<f64>);

impl Degrees {
    /// For each vector on the left, its product with each on the right, in which a row counts as much as its degree.
    pub fn products(&self, place: &Place, left: &Vectors, right: &Vectors) -> Result<Vec<Vec<f64>>> {
        let (stride, rows) = (left.stride, left.rows());
        let sums = match place.gpu() {
            Some(gpu) => {
                let parts = rows.div_ceil(GPU_BLOCK_ROWS).min(MOST_GPU_PARTS);
                let terms = Array::<f64>::unfilled(gpu, parts * stride * stride)?;
                let arguments = words![rows, stride, self.0, left.values, right.values, terms];
                let grid = Grid::new(parts, THREADS.min(stride * stride));
                // SAFETY: each block has its matrix.
                unsafe { gpu.launch(gpu.kernel(VECTORS, "", c"multiply")?, grid, &arguments)? };
                terms.summed(gpu, parts)?.into_vec(place)?
            }
            None => {
                let block_rows = rows.div_ceil(64).max(BLOCK_ROWS);
                let of_block = |(block, degrees): (usize, &[f64])| {
                    let [left, right] =
                        [left, right].map(|own| own.values.host()[block * block_rows * stride..].chunks(stride));
                    let mut sums = vec![0.0; stride * stride];
                    vectorized!(for (degree, (left, right)) in degrees.iter().zip(left.zip(right)) {
                        sums.chunks_mut(stride).zip(left).for_each(|(sums, x)| add_scaled(sums, degree * x, right));
                    });
                    sums
                };
                let (parts, mut sums): (Vec<_>, _) = (
                    self.0.host().par_chunks(block_rows).enumerate().map(of_block).collect(),
                    vec![0.0; stride * stride],
                );
                parts.iter().for_each(|part| crate::passes::add_to(&mut sums, part));
                sums
            }
        };
        Ok(sums.chunks(stride).map(<[f64]>::to_vec).collect())
    }
}

//! Each column's count, mean, variance and range, leaving out NULL and NaN.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::{Block, Features, Partial, Pass};
use crate::Result;
use crate::dataset::Shard;
use crate::gpu::{Gpu, Grid, source};
use crate::program::Functions;
use crate::program::loader::Loader;
use crate::simd::{LANES, Real, sum_lanes, vectorized, with_real};

const THREADS: usize = 256;
/// The rows that a block loads at once.
const STEP_ROWS: usize = 4096;
/// Enough blocks for each multiprocessor that the last ones to finish matter little.
const BLOCKS_PER_MULTIPROCESSOR: usize = 16;
const SEGMENT_ROWS: usize = 4 * STEP_ROWS;

/// Sums are taken around `shift`, a value of the column, so that they cancel nothing.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct ColumnMoments {
    /// The weight of the rows that are neither NULL nor NaN.
    pub weight: f64,
    shift: f64,
    sum: f64,
    squares: f64,
    pub min: f64,
    pub max: f64,
    pub missing: u64,
}

impl ColumnMoments {
    /// The mean as a float, and what rounding took from it. 0 where every value is missing.
    pub fn mean(&self) -> (f64, f64) {
        match self.weight > 0.0 {
            true => split_sum(self.shift, self.sum / self.weight),
            false => (0.0, 0.0),
        }
    }

    pub fn variance(&self) -> f64 {
        let variance = (self.squares - self.sum * self.sum / self.weight) / self.weight;
        // Not `max`, which would turn an overflow's NaN into 0.
        if self.weight == 0.0 || variance < 0.0 { 0.0 } else { variance }
    }

    pub fn total(&self) -> f64 {
        self.shift * self.weight + self.sum
    }

    pub fn has_infinity(&self) -> bool {
        self.min == f64::NEG_INFINITY || self.max == f64::INFINITY
    }

    fn join(self, other: Self) -> Self {
        let (base, other) = if self.weight > 0.0 { (self, other) } else { (other, self) };
        let step = if other.weight > 0.0 { other.shift - base.shift } else { 0.0 };
        ColumnMoments {
            weight: base.weight + other.weight,
            shift: base.shift,
            sum: base.sum + (other.sum + other.weight * step),
            squares: base.squares + (other.squares + step * (2.0 * other.sum + other.weight * step)),
            min: base.min.min(other.min),
            max: base.max.max(other.max),
            missing: base.missing + other.missing,
        }
    }
}

/// `large + small` as a float, and the rounding error of that.
pub(super) fn split_sum(large: f64, small: f64) -> (f64, f64) {
    let sum = large + small;
    (sum, (large - sum) + small)
}

impl Partial for Vec<ColumnMoments> {
    fn merge(self, later: Self) -> Self {
        self.into_iter().zip(later).map(|(a, b)| a.join(b)).collect()
    }
}

/// The features are floats, each of either width.
#[derive(Serialize, Deserialize)]
pub struct Moments(pub Features);

impl Pass for Moments {
    type Partial = Vec<ColumnMoments>;

    fn columns_read(&self) -> Vec<usize> {
        self.0.columns_read([])
    }

    fn on_cpu(&self, functions: &dyn Functions, shard: &mut Shard) -> Result<Self::Partial> {
        self.0.reduce_blocks(functions, &shard.batch, |block| of_block(&block))
    }

    fn on_gpu(&self, gpu: &Gpu, functions: &dyn Functions, shard: &mut Shard) -> Result<Self::Partial> {
        let loader = self.0.loader(gpu, functions, &shard.batch)?;
        let blocks = gpu.properties().multiprocessors * BLOCKS_PER_MULTIPROCESSOR;
        let ranges = (blocks / loader.width()).max(1);
        let range_rows = loader.rows().div_ceil(ranges).next_multiple_of(STEP_ROWS);
        let ranges = by_range(gpu, &self.0, &loader, shard, range_rows)?;
        let ranges = ranges.chunks(loader.width()).map(<[_]>::to_vec);
        Ok(ranges.reduce(Partial::merge).unwrap_or_default())
    }
}

/// Each feature's weighted total over some consecutive rows.
#[derive(Debug, Serialize, Deserialize)]
pub struct Segment {
    pub rows: usize,
    pub totals: Vec<f64>,
}

impl Segment {
    fn new(rows: usize, moments: &[ColumnMoments]) -> Segment {
        let totals = moments.iter().map(ColumnMoments::total).collect();
        Segment { rows, totals }
    }
}

impl Partial for Vec<Segment> {
    fn merge(mut self, later: Self) -> Self {
        self.extend(later);
        self
    }
}

/// Totals for runs of some thousands of rows: enough to draw a row in proportion to its value
/// while fetching only one run.
#[derive(Serialize, Deserialize)]
pub struct SegmentSums(pub Features);

impl Pass for SegmentSums {
    type Partial = Vec<Segment>;

    fn columns_read(&self) -> Vec<usize> {
        self.0.columns_read([])
    }

    fn on_cpu(&self, functions: &dyn Functions, shard: &mut Shard) -> Result<Self::Partial> {
        let segment = |block: Block| vec![Segment::new(block.rows.len(), &of_block(&block))];
        self.0.reduce_blocks(functions, &shard.batch, segment)
    }

    fn on_gpu(&self, gpu: &Gpu, functions: &dyn Functions, shard: &mut Shard) -> Result<Self::Partial> {
        let loader = self.0.loader(gpu, functions, &shard.batch)?;
        let ranges = by_range(gpu, &self.0, &loader, shard, SEGMENT_ROWS)?;
        let rows = |number: usize| (loader.rows() - number * SEGMENT_ROWS).min(SEGMENT_ROWS);
        let numbered = ranges.chunks(loader.width()).enumerate();
        Ok(numbered.map(|(number, moments)| Segment::new(rows(number), moments)).collect())
    }
}

/// The moments of every feature in the first range of rows, then in the second, and so on.
fn by_range(
    gpu: &Gpu,
    features: &Features,
    loader: &Loader,
    shard: &Shard,
    range_rows: usize,
) -> Result<Vec<ColumnMoments>> {
    let blocks = loader.rows().div_ceil(range_rows) * loader.width();
    let results = gpu.allocate(blocks * size_of::<ColumnMoments>())?;
    let kernel = loader.kernel(source!("moments.cu"), &features.weighted_setting(), c"moments")?;
    let weights = features.weights_address(&shard.batch)?;
    let arguments = [weights, range_rows as u64, results.address()];
    // SAFETY: there is a result for each block.
    unsafe { loader.launch(kernel, Grid::new(blocks, THREADS), &loader.whole(), &arguments)? };
    gpu.get(&results)
}

fn of_block(block: &Block) -> Vec<ColumnMoments> {
    let columns = block.columns.iter().map(|column| {
        with_real!(column.data_type(), T => {
            let values = T::or_nan(column);
            match block.weights {
                Some(weights) => vectorized!(of_column::<T, true>(&values, weights)),
                None => vectorized!(of_column::<T, false>(&values, &[])),
            }
        })
    });
    columns.collect()
}

#[inline(always)]
fn of_column<T: Real, const WEIGHTED: bool>(values: &[T], weights: &[f64]) -> ColumnMoments {
    let shift = values.iter().map(|&x| x.into()).find(|x: &f64| x.is_finite()).unwrap_or(0.0);
    let [mut weight, mut sum, mut squares, mut present] = [[0.0; LANES]; 4];
    let (mut min, mut max) = ([f64::INFINITY; LANES], [f64::NEG_INFINITY; LANES]);
    let padded = |rest: &[T]| std::array::from_fn(|lane| *rest.get(lane).unwrap_or(&T::of(f64::NAN)));
    let (chunks, rest) = values.as_chunks::<LANES>();
    let (weight_chunks, rest_weights) = weights.as_chunks::<LANES>();
    let last: [T; LANES] = padded(rest);
    let last_weights: [f64; LANES] = std::array::from_fn(|lane| *rest_weights.get(lane).unwrap_or(&0.0));
    for number in 0..=chunks.len() {
        let chunk = chunks.get(number).unwrap_or(&last);
        let weights = weight_chunks.get(number).unwrap_or(&last_weights);
        for lane in 0..LANES {
            let x: f64 = chunk[lane].into();
            let deviation = if x.is_nan() { 0.0 } else { x - shift };
            let here = if x.is_nan() { 0.0 } else { 1.0 };
            let weighted = if WEIGHTED { weights[lane] * deviation } else { deviation };
            if WEIGHTED {
                weight[lane] = weights[lane].mul_add(here, weight[lane]);
            }
            present[lane] += here;
            sum[lane] += weighted;
            squares[lane] = weighted.mul_add(deviation, squares[lane]);
            min[lane] = if x < min[lane] { x } else { min[lane] };
            max[lane] = if x > max[lane] { x } else { max[lane] };
        }
    }
    ColumnMoments {
        weight: sum_lanes(if WEIGHTED { weight } else { present }),
        shift,
        sum: sum_lanes(sum),
        squares: sum_lanes(squares),
        min: min.into_iter().fold(f64::INFINITY, f64::min),
        max: max.into_iter().fold(f64::NEG_INFINITY, f64::max),
        missing: values.len() as u64 - sum_lanes(present) as u64,
    }
}

//! The means of the features and the sums of their products.

use faer::linalg::matmul::triangular::{BlockStructure, matmul};
use faer::{Accum, MatMut, MatRef, Par};
use serde::{Deserialize, Serialize};

use super::moments::split_sum;
use super::{Block, Features, Partial, Pass, sum_partials};
use crate::Result;
use crate::dataset::Shard;
use crate::gpu::{Gpu, Grid, source};
use crate::program::Functions;
use crate::simd::{Real, sum, vectorized, with_real};

/// A warp multiplies one group of features by another.
const GROUP: usize = 32;
const THREADS: usize = 512;
/// Tiles are as long as fit in this much shared memory. Loads in flight need the rest, as cache.
const MOST_SHARED_BYTES: usize = 144 << 10;
/// The groups that fit in shared memory together.
const MOST_GROUPS: usize = 4;
/// A pair's products, then its left group's sums, then the weight.
const PAIR_NUMBERS: usize = GROUP * GROUP + GROUP + 1;

/// Sums around `shift`. A missing or infinite value makes its column's sums NaN.
#[derive(Debug, Serialize, Deserialize)]
pub struct Scatter {
    pub weight: f64,
    shift: Vec<f64>,
    sums: Vec<f64>,
    /// Column by column; only the lower triangle is used.
    products: Vec<f64>,
}

impl Scatter {
    pub fn width(&self) -> usize {
        self.shift.len()
    }

    /// A feature's mean as a float, and what rounding took from it.
    pub fn mean(&self, feature: usize) -> (f64, f64) {
        split_sum(self.shift[feature], self.sums[feature] / self.weight)
    }

    /// The weighted mean of the product of two features' deviations from their means.
    pub fn covariance(&self, a: usize, b: usize) -> f64 {
        let product = self.products[a.min(b) * self.width() + a.max(b)];
        let covariance = (product - self.sums[a] * self.sums[b] / self.weight) / self.weight;
        if a == b && covariance < 0.0 { 0.0 } else { covariance }
    }

    pub fn is_finite(&self) -> bool {
        (0..self.width()).all(|feature| self.covariance(feature, feature).is_finite())
    }
}

impl Partial for Scatter {
    fn merge(mut self, later: Self) -> Self {
        let width = self.width();
        let steps: Vec<f64> = (0..width).map(|j| later.shift[j] - self.shift[j]).collect();
        let moved: Vec<f64> = (0..width).map(|j| later.sums[j] + later.weight * steps[j]).collect();
        vectorized!({
            for j in 0..width {
                let column = j * width + j..(j + 1) * width;
                let products = self.products[column.clone()].iter_mut().zip(&later.products[column]);
                for ((product, other), (step, moved)) in products.zip(steps[j..].iter().zip(&moved[j..])) {
                    *product += other + (step * later.sums[j] + moved * steps[j]);
                }
                self.sums[j] += moved[j];
            }
        });
        self.weight += later.weight;
        self
    }
}

/// The features are floats of one width.
#[derive(Serialize, Deserialize)]
pub struct Gram(pub Features);

impl Pass for Gram {
    type Partial = Scatter;

    fn on_cpu(&self, functions: &dyn Functions, shard: &mut Shard) -> Result<Scatter> {
        self.0.reduce_blocks(functions, &shard.batch, |block| {
            with_real!(block.columns[0].data_type(), T => {
                // The squares of very large or very small floats need the wider type.
                let (scatter, in_range) = of_block::<T, T>(&block);
                if in_range { scatter } else { of_block::<T, f64>(&block).0 }
            })
        })
    }

    fn on_gpu(&self, gpu: &Gpu, functions: &dyn Functions, shard: &mut Shard) -> Result<Scatter> {
        let loader = self.0.loader(gpu, functions, &shard.batch)?;
        let width = loader.width();
        let jobs = jobs(width.div_ceil(GROUP));
        let most = |size: fn(&Job) -> usize| jobs.iter().map(size).max().unwrap_or(1);
        let (pairs, groups) = (most(|job| job.pairs.len()), most(|job| job.groups.len()));
        // With few pairs, several warps share each, taking different rows of the tile.
        let slices = match pairs {
            1 => 4,
            2..=4 => 2,
            _ => 1,
        };
        let bytes_for = |tile_rows: usize| (groups * GROUP * (2 * (tile_rows + 4) + 1) + 2 * tile_rows) * 8;
        let room = gpu.properties().shared_memory.min(MOST_SHARED_BYTES);
        let tile_rows = [128, 64].into_iter().find(|&rows| bytes_for(rows) <= room).unwrap_or(32);
        let settings = format!(
            "{}\nconstexpr int PAIRS = {pairs}, SLICES = {slices}, GROUPS = {groups}, TILE_ROWS = {tile_rows};",
            self.0.weighted_setting()
        );
        let kernel = loader.kernel(source!("gram.cu"), &settings, c"gram")?;
        // Each block leaves a result that is worth some tiles' work to add up.
        let ranges = (gpu.properties().multiprocessors / jobs.len()).clamp(1, loader.rows().div_ceil(4 * tile_rows));

        let (mut panels, mut tasks) = (Vec::new(), Vec::new());
        let mut all_pairs = Vec::new();
        for job in &jobs {
            let features = job.groups.iter().flat_map(|group| group * GROUP..(group + 1) * GROUP);
            panels.push(features.filter(|&feature| feature < width).collect());
            for slot in 0..pairs {
                tasks.push(job.pairs.get(slot).map_or([-1; 4], |&(left, right)| {
                    all_pairs.push((job.groups[left], job.groups[right]));
                    [all_pairs.len() - 1, left, right, job.groups[left]].map(|n| n as i32)
                }));
            }
        }
        let tasks = gpu.put(tasks.as_flattened())?;
        let numbers = all_pairs.len() * PAIR_NUMBERS;
        let partials = gpu.allocate(ranges * slices * numbers * 8)?;
        let shift = gpu.allocate(width.next_multiple_of(GROUP) * 8)?;
        let arguments = [
            self.0.weights_address(&shard.batch)?,
            tasks.address(),
            jobs.len() as u64,
            all_pairs.len() as u64,
            partials.address(),
            shift.address(),
        ];
        let grid = Grid { blocks: ranges * jobs.len(), threads: THREADS, shared_bytes: bytes_for(tile_rows) };
        // SAFETY: each warp with a task has its own place in `partials`.
        unsafe { loader.launch(kernel, grid, &panels, &arguments)? };
        let totals = sum_partials(gpu, &partials, numbers)?;
        Ok(assemble(gpu.get_first(&shift, width)?, &all_pairs, &totals))
    }
}

/// What one block loads, and the pairs that it multiplies, as positions in `groups`.
struct Job {
    groups: Vec<usize>,
    pairs: Vec<(usize, usize)>,
}

/// Covers each pair of groups once.
fn jobs(groups: usize) -> Vec<Job> {
    let all: Vec<usize> = (0..groups).collect();
    let panel = if groups <= MOST_GROUPS { groups } else { MOST_GROUPS / 2 };
    let panels: Vec<&[usize]> = all.chunks(panel).collect();
    let mut jobs = Vec::new();
    for (number, &left) in panels.iter().enumerate() {
        let size = left.len();
        jobs.push(Job {
            groups: left.to_vec(),
            pairs: (0..size).flat_map(|a| (a..size).map(move |b| (a, b))).collect(),
        });
        for &right in &panels[number + 1..] {
            let with_right = |a| (size..size + right.len()).map(move |b| (a, b));
            jobs.push(Job { groups: [left, right].concat(), pairs: (0..size).flat_map(with_right).collect() });
        }
    }
    jobs
}

fn assemble(shift: Vec<f64>, pairs: &[(usize, usize)], totals: &[f64]) -> Scatter {
    let width = shift.len();
    let (mut sums, mut products) = (vec![0.0; width], vec![0.0; width * width]);
    for (&(left, right), numbers) in pairs.iter().zip(totals.chunks(PAIR_NUMBERS)) {
        let features = |group: usize| (group * GROUP..width).take(GROUP).enumerate();
        for (a, column) in features(left) {
            if left == right {
                sums[column] = numbers[GROUP * GROUP + a];
            }
            for (b, row) in features(right).filter(|&(_, row)| row >= column) {
                products[column * width + row] = numbers[a * GROUP + b];
            }
        }
    }
    Scatter { weight: totals[PAIR_NUMBERS - 1], shift, sums, products }
}

/// Multiplies in `Work`, around the block's own means. Also says whether `Work` had the range.
fn of_block<T: Real, Work: Real>(block: &Block) -> (Scatter, bool) {
    let (rows, width) = (block.rows.len(), block.columns.len());
    let weight = block.weights.map_or(rows as f64, sum);
    let roots: Option<Vec<Work>> = (block.weights).map(|weights| weights.iter().map(|w| Work::of(w.sqrt())).collect());
    // Columns a power of two apart would share their cache sets.
    let stride = rows.next_multiple_of(32) + 16;
    let mut centred = vec![Work::of(0.0); stride * width];
    let (mut shift, mut sums) = (Vec::new(), Vec::new());
    for (column, to) in block.columns.iter().zip(centred.chunks_mut(stride)) {
        let (middle, rest) = vectorized!(centre(&T::or_nan(column), roots.as_deref(), &mut to[..rows]));
        shift.push(middle);
        sums.push(rest);
    }
    let x = MatRef::from_column_major_slice_with_stride(&centred, rows, width, stride);
    let mut products = vec![Work::of(0.0); width * width];
    matmul(
        MatMut::from_column_major_slice_mut(&mut products, width, width),
        BlockStructure::TriangularLower,
        Accum::Replace,
        x.transpose(),
        BlockStructure::Rectangular,
        x,
        BlockStructure::Rectangular,
        Work::of(1.0),
        Par::Seq,
    );
    let products: Vec<f64> = products.into_iter().map(Into::into).collect();
    let in_range = size_of::<Work>() == 8
        || centred.chunks(stride).enumerate().all(|(j, column)| {
            (1e-25..1e35).contains(&products[j * width + j]) || column.iter().all(|&x| x == Work::of(0.0))
        });
    let scatter = Scatter { weight, shift, sums, products };
    (scatter, in_range)
}

/// Writes the deviations from a value near the mean, times the roots of the weights. Returns that
/// value and the weighted sum of the deviations.
#[inline(always)]
fn centre<T: Real, Work: Real>(values: &[T], roots: Option<&[Work]>, to: &mut [Work]) -> (f64, f64) {
    let widen = |x: T| Work::of(x.into());
    // Measured from the first value, a constant column has exactly that value as its mean.
    let first = widen(values[0]);
    let sample = &values[..values.len().min(64)];
    let drift = sample.iter().fold(0.0, |sum, &x| sum + (widen(x) - first).into());
    let middle = first + Work::of(drift / sample.len() as f64);
    to.iter_mut().zip(values).for_each(|(to, &x)| *to = widen(x) - middle);
    let Some(roots) = roots else {
        return (middle.into(), sum(to).into());
    };
    to.iter_mut().zip(roots).for_each(|(to, &root)| *to *= root);
    (middle.into(), crate::simd::dot(to, roots).into())
}

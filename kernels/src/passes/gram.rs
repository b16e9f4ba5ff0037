//! The means of the features and the sums of their products.

use serde::{Deserialize, Serialize};

use super::moments::split_sum;
use super::{Block, Features, Partial, Pass, sum_partials};
use crate::Result;
use crate::dataset::Shard;
use crate::gpu::{Gpu, Grid, source};
use crate::products::{self, TILE as CPU_TILE, VECTOR_BYTES};
use crate::program::Functions;
use crate::simd::{Real, dot, sum, sum_lanes, vectorized, with_real};

/// A warp multiplies one group of features by another.
const GROUP: usize = 32;
const THREADS: usize = 512;
/// The groups that fit in shared memory together.
const MOST_GROUPS: usize = 4;
/// A pair's products, then its left group's sums, then the weight.
const PAIR_NUMBERS: usize = GROUP * GROUP + GROUP + 1;

/// The CPU multiplies this many columns, which stay in L2, by all the others before it takes more.
const CPU_PANEL: usize = 64;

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

    fn columns_read(&self) -> Vec<usize> {
        self.0.columns_read([])
    }

    fn on_cpu(&self, functions: &dyn Functions, shard: &mut Shard) -> Result<Scatter> {
        self.0.reduce_blocks(functions, &shard.batch, |block| {
            with_real!(block.columns[0].data_type(), T => {
                // The squares of very large or very small floats need the wider type.
                let (scatter, in_range) = of_block::<T, T, { VECTOR_BYTES / size_of::<T>() }>(&block);
                if in_range { scatter } else { of_block::<T, f64, { VECTOR_BYTES / 8 }>(&block).0 }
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
        let room = gpu.properties().shared_memory;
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
fn of_block<T: Real, Work: Real, const LANES: usize>(block: &Block) -> (Scatter, bool) {
    let (rows, width) = (block.rows.len(), block.columns.len());
    let weight = block.weights.map_or(rows as f64, sum);
    let roots: Option<Vec<Work>> = block.weights.map(|weights| weights.iter().map(|w| Work::of(w.sqrt())).collect());
    // An odd number of vectors, or the columns would share their cache sets.
    let stride = rows.div_ceil(LANES) | 1;
    let mut centred = Vec::with_capacity(stride * LANES * (width + CPU_TILE) + LANES);
    let unaligned = centred.as_ptr() as usize / size_of::<Work>() % LANES;
    centred.resize(LANES - unaligned, Work::of(0.0));
    let (start, mut shift, mut sums) = (centred.len(), Vec::with_capacity(width), Vec::with_capacity(width));
    for column in &block.columns {
        let (middle, rest) = vectorized!(centre(&T::or_nan(column), roots.as_deref(), &mut centred));
        shift.push(middle);
        sums.push(rest);
        centred.resize(start + shift.len() * stride * LANES, Work::of(0.0));
    }
    centred.resize(start + width.next_multiple_of(CPU_TILE) * stride * LANES, Work::of(0.0));
    let columns: Vec<&[[Work; LANES]]> = centred[start..].as_chunks().0.chunks(stride).collect();
    let products = vectorized!(lower_triangle(&columns, width));
    let has_range = |j: usize| {
        (1e-25..1e35).contains(&products[j * width + j])
            || columns[j].as_flattened().iter().all(|&x| x == Work::of(0.0))
    };
    let in_range = size_of::<Work>() == 8 || (0..width).all(has_range);
    (Scatter { weight, shift, sums, products }, in_range)
}

/// Appends the deviations from a value near the mean, times the roots of the weights. Returns that
/// value and the weighted sum of the deviations.
#[inline(always)]
fn centre<T: Real, Work: Real>(values: &[T], roots: Option<&[Work]>, to: &mut Vec<Work>) -> (f64, f64) {
    let widen = |x: T| Work::of(x.into());
    // Measured from the first value, a constant column has exactly that value as its mean.
    let first = widen(values[0]);
    let sample = &values[..values.len().min(16)];
    let drift = sample.iter().fold(0.0, |sum, &x| sum + (widen(x) - first).into());
    let (middle, start) = (first + Work::of(drift / sample.len() as f64), to.len());
    for (to, &x) in to.spare_capacity_mut()[..values.len()].iter_mut().zip(values) {
        to.write(widen(x) - middle);
    }
    // SAFETY: the loop has written that many values.
    unsafe { to.set_len(start + values.len()) };
    let deviations = &mut to[start..];
    let Some(roots) = roots else {
        return (middle.into(), sum(deviations).into());
    };
    deviations.iter_mut().zip(roots).for_each(|(deviation, &root)| *deviation *= root);
    (middle.into(), dot(deviations, roots).into())
}

/// A general matrix product would compute both triangles at these sizes, and copy its operands first.
#[inline(always)]
fn lower_triangle<T: Real, const LANES: usize>(columns: &[&[[T; LANES]]], width: usize) -> Vec<f64> {
    let (mut products, tiles) = (vec![0.0; width * width], columns.as_chunks::<CPU_TILE>().0);
    for panel in (0..tiles.len()).step_by(CPU_PANEL / CPU_TILE) {
        let panel = panel..tiles.len().min(panel + CPU_PANEL / CPU_TILE);
        for left in 0..panel.end {
            for right in left.max(panel.start)..panel.end {
                for (a, sums) in (left * CPU_TILE..width).zip(products::of_tile(&tiles[left], &tiles[right])) {
                    for (b, lanes) in (right * CPU_TILE..width).zip(sums) {
                        products[a * width + b] = sum_lanes(lanes).into();
                    }
                }
            }
        }
    }
    products
}

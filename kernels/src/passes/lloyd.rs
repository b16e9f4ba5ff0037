//! One step of k-means: gives each row to its nearest centre, and reports what moved.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::{Block, Features, Partial, Pass, add_to};
use crate::Result;
use crate::dataset::Shard;
use crate::gpu::{Buffer, Gpu, Grid, Source, source};
use crate::program::{Dense, Functions, nearest};
use crate::simd::{Real, with_real};

const LLOYD: Source = source!("lloyd.cu");
const NO_CLUSTER: i32 = -1;
/// The tensor cores take 16 rows, 16 centres and 16 features at a time.
const FRAGMENT: usize = 16;
const FRAGMENT_BYTES: usize = FRAGMENT * FRAGMENT * 2;
/// Rows of up to this many fragments stay in registers while the centres go by.
const MOST_HELD_FRAGMENTS: usize = 8;
const PACK_THREADS: usize = 256;
const PACK_ROWS: usize = 128;
const PACK_FEATURES: usize = 32;
const STEP_THREADS: usize = 32;
const FINISH_THREADS: usize = 128;
/// Small tables of sums are repeated until they have this many cells, to spread the atomics.
const SPREAD_CELLS: usize = 1 << 16;

/// What the rows that changed cluster add to and take from each cluster.
#[derive(Debug, Serialize, Deserialize)]
pub struct Moves {
    /// 0 only if no row has moved.
    pub changed: u64,
    /// For each cluster: the weighted sum of each feature, the weight, and the number of rows.
    pub sums: Vec<f64>,
}

impl Moves {
    /// A shard that has lost its workspace counts every row as new, and must take back what it said before.
    fn since_last_report(mut self, shard: &mut Shard, is_afresh: bool) -> Moves {
        if shard.reported.is_empty() {
            shard.reported = self.sums.clone();
        } else if is_afresh {
            for (sum, reported) in self.sums.iter_mut().zip(&mut shard.reported) {
                *sum -= std::mem::replace(reported, *sum);
            }
            self.changed = self.sums.iter().any(|&sum| sum != 0.0).into();
        } else {
            add_to(&mut shard.reported, &self.sums);
        }
        self
    }
}

impl Partial for Moves {
    fn merge(mut self, later: Self) -> Self {
        self.changed += later.changed;
        add_to(&mut self.sums, &later.sums);
        self
    }
}

/// The shard's workspace remembers each row's cluster; clear it to start again. The features are
/// floats of one width, without NULLs, centred near 0.
#[derive(Serialize, Deserialize)]
pub struct Lloyd {
    pub features: Features,
    pub centres: Dense,
    /// The greatest magnitude of each feature.
    pub reach: Vec<f64>,
    pub total_weight: f64,
}

/// A shard's rows as the GPU step reads them.
struct Packed {
    /// Row by row, in full precision, for the few rows that each step looks at closely.
    points: Buffer,
    /// In half precision, in the order of the tensor cores' registers.
    fragments: Buffer,
    /// For each row, its length and the length of what half precision lost.
    sizes: Buffer,
    clusters: Buffer,
}

impl Pass for Lloyd {
    type Partial = Moves;

    fn columns_read(&self) -> Vec<usize> {
        self.features.columns_read([])
    }

    fn on_cpu(&self, functions: &dyn Functions, shard: &mut Shard) -> Result<Moves> {
        let is_afresh = shard.workspace.is_none();
        let unassigned = (0..shard.batch.rows).map(|_| AtomicI32::new(NO_CLUSTER));
        (shard.workspace).get_or_insert_with(|| Box::new(unassigned.collect::<Vec<_>>()));
        let clusters: &Vec<AtomicI32> = shard.workspace()?;
        let moves = self.features.reduce_blocks(functions, &shard.batch, |block| {
            let clusters = &clusters[block.rows.clone()];
            with_real!(block.columns[0].data_type(), T => self.of_block::<T>(&block, clusters))
        })?;
        Ok(moves.since_last_report(shard, is_afresh))
    }

    fn on_gpu(&self, gpu: &Gpu, functions: &dyn Functions, shard: &mut Shard) -> Result<Moves> {
        let is_afresh = shard.workspace.is_none();
        if is_afresh {
            shard.workspace = Some(Box::new(self.pack(gpu, functions, shard)?));
        }
        let packed: &Packed = shard.workspace()?;
        let (rows, width, count) = (shard.batch.rows, self.reach.len(), self.centres.rows.len());
        let (tiles, depth) = (count.div_ceil(FRAGMENT), width.div_ceil(FRAGMENT));
        let (centres, real) = with_real!(self.features.program.output_type(0), T => {
            let values: Vec<T> = self.centres.rows.iter().flatten().map(|&x| T::of(x)).collect();
            (gpu.put(&values)?, std::any::type_name::<T>())
        });
        let held = if depth <= MOST_HELD_FRAGMENTS { depth } else { 0 };
        let settings = format!("typedef {real} Real;\nconstexpr int HELD = {held};");
        let kernel = |name| gpu.kernel(LLOYD, &settings, name);

        // Sums are integers, in the finest units that keep a sum within 61 bits and a term within 50.
        let heaviest = if self.features.weight.is_some() { self.total_weight } else { 1.0 };
        let unit = |reach: &f64| scale_to(reach * self.total_weight, 61, 900).min(scale_to(reach * heaviest, 50, 900));
        let units: Vec<f64> = self.reach.iter().chain([&1.0]).map(unit).chain([1.0]).collect();
        let units = gpu.put(&units)?;
        let cells = count * (width + 2) + 1;
        let copies = (SPREAD_CELLS / cells).max(1);
        // Two words for the largest centre, then the tables.
        let sums = gpu.allocate_filled((1 + copies * cells * 2) * 8, 0)?;
        let fragments = gpu.allocate(tiles * depth * FRAGMENT_BYTES)?;
        let half_norms = gpu.allocate(tiles * FRAGMENT * 4)?;
        let totals = gpu.allocate(cells * 8)?;

        let shared =
            [centres.address(), count as u64, width as u64, fragments.address(), half_norms.address(), sums.address()];
        let step = [
            packed.points.address(),
            packed.fragments.address(),
            packed.sizes.address(),
            packed.clusters.address(),
            self.features.weights_address(&shard.batch)?,
            rows as u64,
            units.address(),
            copies as u64,
        ];
        let finish = [sums.address(), copies as u64, cells as u64, width as u64, units.address(), totals.address()];
        let scale = [self.half_scale().to_bits()];
        // SAFETY: the buffers were sized above and in `pack` from the numbers that are passed.
        unsafe {
            gpu.launch(kernel(c"pack_centres")?, Grid::new(tiles, 32), &[&shared[..], &scale].concat())?;
            let grid = Grid::new(rows.div_ceil(STEP_THREADS), STEP_THREADS);
            gpu.launch(kernel(c"step")?, grid, &[&shared[..], &step].concat())?;
            let grid = Grid::new(cells.div_ceil(FINISH_THREADS), FINISH_THREADS);
            gpu.launch(kernel(c"finish")?, grid, &finish)?;
        }
        let mut sums = gpu.get::<f64>(&totals)?;
        let changed = sums.pop().unwrap_or_default() as u64;
        Ok(Moves { changed, sums }.since_last_report(shard, is_afresh))
    }
}

/// The power of two, of exponent within `limit`, that takes `magnitude` just under 2^`bits`.
fn scale_to(magnitude: f64, bits: i32, limit: i32) -> f64 {
    let exponent = bits.saturating_sub(magnitude.log2().ceil() as i32);
    2f64.powi(exponent.clamp(-limit, limit))
}

impl Lloyd {
    /// Brings the features into the upper range of half precision.
    fn half_scale(&self) -> f64 {
        let limit = with_real!(self.features.program.output_type(0), T => T::MAX_EXP - 28);
        scale_to(self.reach.iter().copied().fold(0.0, f64::max), 12, limit)
    }

    fn pack(&self, gpu: &Gpu, functions: &dyn Functions, shard: &Shard) -> Result<Packed> {
        let loader = self.features.loader(gpu, functions, &shard.batch)?;
        let (rows, width) = (loader.rows(), loader.width());
        let padded = rows.next_multiple_of(PACK_ROWS);
        let real_bytes = with_real!(&loader.real(), T => size_of::<T>());
        let packed = Packed {
            points: gpu.allocate(rows * width * real_bytes)?,
            fragments: gpu.allocate(padded / FRAGMENT * width.div_ceil(FRAGMENT) * FRAGMENT_BYTES)?,
            sizes: gpu.allocate(padded * 8)?,
            clusters: gpu.allocate_filled(padded * 4, NO_CLUSTER as u8)?,
        };
        let [all] = loader.whole();
        let panels: Vec<Vec<usize>> = all.chunks(PACK_FEATURES).map(<[_]>::to_vec).collect();
        let kernel = loader.kernel(source!("lloyd_pack.cu"), "", c"pack_rows")?;
        let arguments = [
            width as u64,
            self.half_scale().to_bits(),
            packed.points.address(),
            packed.fragments.address(),
            packed.sizes.address(),
        ];
        let grid = Grid::new(padded / PACK_ROWS, PACK_THREADS);
        // SAFETY: what the kernel writes for whole blocks is padded to whole blocks.
        unsafe { loader.launch(kernel, grid, &panels, &arguments)? };
        Ok(packed)
    }

    fn of_block<T: Real>(&self, block: &Block, clusters: &[AtomicI32]) -> Moves {
        let features = block.slices::<T>();
        let stride = features.len() + 2;
        let moved: Vec<(usize, i32, i32)> = (nearest(&self.centres, &features).0.into_iter())
            .zip(clusters)
            .enumerate()
            .map(|(row, (new, cluster))| (row, cluster.load(Relaxed), new))
            .filter(|(_, old, new)| old != new)
            .collect();
        let mut sums = vec![0.0; self.centres.rows.len() * stride];
        let mut values = vec![1.0; stride];
        for &(row, old, new) in &moved {
            clusters[row].store(new, Relaxed);
            let weight = block.weights.map_or(1.0, |weights| weights[row]);
            for (value, feature) in values.iter_mut().zip(&features) {
                *value = weight * feature[row].into();
            }
            values[stride - 2] = weight;
            add_to(&mut sums[new as usize * stride..], &values);
            if old != NO_CLUSTER {
                let left = sums[old as usize * stride..].iter_mut();
                left.zip(&values).for_each(|(sum, value)| *sum -= value);
            }
        }
        let changed = moved.len() as u64;
        Moves { changed, sums }
    }
}

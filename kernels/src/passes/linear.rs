//! A linear model's loss, and its gradient.

use arrow::array::AsArray;
use arrow::datatypes::Int32Type;
use serde::{Deserialize, Serialize};

use super::losses::{Loss, Targets};
use super::{Block, Features, Partial, Pass, add_to, sum_partials};
use crate::Result;
use crate::dataset::Shard;
use crate::gpu::{Buffer, Gpu, Grid, Kernel, source};
use crate::program::loader::ResidentProgram;
use crate::program::{Dense, Functions};
use crate::simd::{Real, dot, sum, vectorized, with_real};
use crate::sparse::{Factors, SparseInput, SparseRows, products_on_gpu, sums_on_gpu};

const THREADS: usize = 256;
const TILE_ROWS: usize = 128;
/// Margins that a thread sums at once.
const MARGIN_TILE: usize = 4;
/// Past this size a block's workspace goes to global memory.
const MOST_SHARED_BYTES: usize = 12 << 10;
/// The blocks' partial gradients take no more than this.
const MOST_PARTIAL_BYTES: usize = 1 << 30;

/// Weighted sums over the rows.
#[derive(Debug, Serialize, Deserialize)]
pub struct Slope {
    pub loss: f64,
    /// For each margin: the derivative by its bias, then by each weight.
    pub gradient: Vec<f64>,
    /// For each sparse column, laid out as its matrix is.
    pub sparse: Vec<Vec<f64>>,
}

impl Partial for Slope {
    fn merge(mut self, later: Self) -> Self {
        self.loss += later.loss;
        add_to(&mut self.gradient, &later.gradient);
        self.sparse.iter_mut().zip(&later.sparse).for_each(|(sums, more)| add_to(sums, more));
        self
    }
}

/// The features are finite floats of one width, without NULLs. The shard's workspace remembers all
/// but the numbers of the margins and of the loss; clear it to change the rest.
#[derive(Serialize, Deserialize)]
pub struct LinearLoss {
    pub features: Features,
    /// The column that the loss wants.
    pub targets: usize,
    pub loss: Loss,
    pub margins: Dense,
    /// Each with a matrix that has a number for each margin, index after index.
    pub sparse: Vec<(SparseInput, Vec<f64>)>,
}

impl Pass for LinearLoss {
    type Partial = Slope;

    fn on_cpu(&self, functions: &dyn Functions, shard: &mut Shard) -> Result<Slope> {
        let (batch, targets) = (&shard.batch, shard.batch.columns[self.targets].host()?);
        let rows_of = |(input, _): &(SparseInput, _)| SparseRows::of(batch.columns[input.column].host()?);
        let sparse: Vec<SparseRows> = self.sparse.iter().map(rows_of).collect::<Result<_>>()?;
        let zero = || Slope {
            loss: 0.0,
            gradient: vec![0.0; self.numbers() - 1],
            sparse: self.sparse.iter().map(|(_, matrix)| vec![0.0; matrix.len()]).collect(),
        };
        // A run is long enough to outweigh clearing and merging its sums.
        let run_rows = self.sparse.iter().map(|(input, _)| input.width / 4).sum();
        self.features.fold_blocks(functions, batch, run_rows, zero, |slope, block| {
            let targets = match targets.as_primitive_opt::<Int32Type>() {
                Some(classes) => Targets::Classes(&classes.values()[block.rows.clone()]),
                None => Targets::Numbers(&f64::slice(targets)[block.rows.clone()]),
            };
            with_real!(block.columns[0].data_type(), T => self.add_block::<T>(&block, targets, &sparse, slope))
        })
    }

    fn on_gpu(&self, gpu: &Gpu, functions: &dyn Functions, shard: &mut Shard) -> Result<Slope> {
        if shard.workspace.is_none() {
            shard.workspace = Some(Box::new(self.prepare(gpu, functions, shard)?));
        }
        let (Prepared { program, kernel, grid, residuals, partials }, batch) = (shard.workspace()?, &shard.batch);
        let (rows, margins) = (batch.rows, self.margins.rows.len());
        let matrix =
            with_real!(self.features.program.output_type(0), T => gpu.put(&self.margins.tiled::<T>(self.tile()))?);
        // It takes the sparse columns' part of each margin to the kernel, and the residuals back.
        let exchange = (!self.sparse.is_empty()).then(|| gpu.allocate_filled(8 * rows * margins, 0)).transpose()?;
        let exchanged = exchange.as_ref().map_or(0, Buffer::address);
        let ([first, second], columns) = (
            self.loss.for_kernel().1,
            Vec::from_iter((0..margins).map(|margin| exchanged + (8 * rows * margin) as u64)),
        );
        let arguments = [
            program.words.address(),
            rows as u64,
            batch.columns[self.targets].device()?.values.address(),
            self.features.weights_address(batch)?,
            matrix.address(),
            margins as u64,
            first.to_bits(),
            second.to_bits(),
            exchanged,
            residuals.address(),
            partials.address(),
        ];
        // SAFETY: each block has its own part of both buffers, and the exchange has a column for each margin.
        let sparse = unsafe {
            for (input, matrix) in &self.sparse {
                products_on_gpu(gpu, (batch.columns[input.column].device()?, rows), input.reading, matrix, &columns)?;
            }
            gpu.launch(*kernel, *grid, &arguments)?;
            let sums = |(input, _): &(SparseInput, _)| {
                let column = (batch.columns[input.column].device()?, rows);
                sums_on_gpu(gpu, column, (input.reading, input.width), Factors::Each(exchanged), margins)
            };
            self.sparse.iter().map(sums).collect::<Result<_>>()?
        };
        let mut gradient = sum_partials(gpu, partials, self.numbers())?;
        let loss = gradient.pop().unwrap_or_default();
        Ok(Slope { loss, gradient, sparse })
    }
}

/// What stays the same from one iteration to the next.
struct Prepared {
    program: ResidentProgram,
    kernel: Kernel,
    grid: Grid,
    residuals: Buffer,
    partials: Buffer,
}

impl LinearLoss {
    fn tile(&self) -> usize {
        if self.margins.rows.len() == 1 { 1 } else { MARGIN_TILE }
    }

    /// The dense gradient and the loss.
    fn numbers(&self) -> usize {
        self.margins.rows.len() * (self.features.width() + 1) + 1
    }

    fn prepare(&self, gpu: &Gpu, functions: &dyn Functions, shard: &Shard) -> Result<Prepared> {
        let (loader, tile) = (self.features.loader(gpu, functions, &shard.batch)?, self.tile());
        let real_bytes = with_real!(&loader.real(), T => size_of::<T>());
        let residual_bytes = self.margins.rows.len().next_multiple_of(tile) * TILE_ROWS * real_bytes;
        let workspace_bytes = residual_bytes + self.numbers() * 8;
        let in_shared = workspace_bytes <= MOST_SHARED_BYTES;
        let shared_bytes = if in_shared { workspace_bytes } else { 0 };
        let settings = format!(
            "{}\n#define LOSS {}\nconstexpr int TILE = {tile};\nconstexpr bool IN_SHARED = {in_shared}, HAS_SPARSE = {};",
            self.features.weighted_setting(),
            self.loss.for_kernel().0,
            !self.sparse.is_empty(),
        );
        let kernel = loader.kernel(source!("linear.cu"), &settings, c"linear_loss")?;
        let most = loader.rows().div_ceil(TILE_ROWS).min(MOST_PARTIAL_BYTES.div_ceil(8 * self.numbers()));
        let blocks = gpu.resident_blocks(kernel, THREADS, shared_bytes)?.min(most);
        Ok(Prepared {
            program: loader.into_resident()?,
            kernel,
            grid: Grid { blocks, threads: THREADS, shared_bytes },
            residuals: gpu.allocate(if in_shared { 0 } else { blocks * residual_bytes })?,
            partials: gpu.allocate(blocks * self.numbers() * 8)?,
        })
    }

    fn add_block<T: Real>(&self, block: &Block, targets: Targets, sparse: &[SparseRows], slope: &mut Slope) {
        let features = block.slices::<T>();
        let mut residuals = self.margins.sums::<T, false>(&features);
        for (rows, (input, matrix)) in sparse.iter().zip(&self.sparse) {
            rows.add_products(block.rows.clone(), input.reading, matrix, &mut residuals);
        }
        vectorized!({
            let (losses, stride) = (self.loss.apply(&mut residuals, targets), features.len() + 1);
            for (residual, gradient) in residuals.iter_mut().zip(slope.gradient.chunks_mut(stride)) {
                for (residual, &weight) in residual.iter_mut().zip(block.weights.unwrap_or(&[])) {
                    *residual *= T::of(weight);
                }
                gradient[0] += sum(residual).into();
            }
            for (position, feature) in (1..).zip(&features) {
                for (residual, gradient) in residuals.iter().zip(slope.gradient.chunks_mut(stride)) {
                    gradient[position] += dot(residual, feature).into();
                }
            }
            slope.loss += match block.weights {
                Some(weights) => dot(&losses, weights),
                None => sum(&losses),
            };
        });
        let mut factors = vec![0.0; residuals.len()];
        for ((rows, (input, _)), sums) in sparse.iter().zip(&self.sparse).zip(&mut slope.sparse) {
            for (at, row) in block.rows.clone().enumerate() {
                factors.iter_mut().zip(&residuals).for_each(|(factor, residual)| *factor = residual[at].into());
                rows.add_to_sums(row, input.reading, (0, factors.len()), &factors, sums);
            }
        }
    }
}

//! A linear model's loss, and its gradient.

use std::ops::Range;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::Int32Type;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::losses::{Loss, Targets};
use super::{Block, Features, Partial, Pass, add_to, merge_in_order, sum_partials};
use crate::Result;
use crate::column::Batch;
use crate::dataset::Shard;
use crate::gpu::{Buffer, Gpu, Grid, Kernel, source};
use crate::products::{TILE as CPU_TILE, of_all_pairs};
use crate::program::cpu::Evaluator;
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
/// So many blocks share each tile of rows, if there are too few tiles and at least so many features.
const SPLITS: usize = 16;
const LEAST_SPLIT_FEATURES: usize = 2048;

/// The CPU reads more features than this in panels.
const MOST_WHOLE_FEATURES: usize = 1024;
const PANEL_FEATURES: usize = 64;
const PANEL_ROWS: usize = 1024;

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

    fn columns_read(&self) -> Vec<usize> {
        self.features.columns_read(self.sparse.iter().map(|(input, _)| input.column).chain([self.targets]))
    }

    fn on_cpu(&self, functions: &dyn Functions, shard: &mut Shard) -> Result<Slope> {
        let (batch, targets) = (&shard.batch, shard.batch.columns[self.targets].host()?);
        let rows_of = |(input, _): &(SparseInput, _)| SparseRows::of(batch.columns[input.column].host()?);
        let beside = Beside { targets, sparse: self.sparse.iter().map(rows_of).collect::<Result<_>>()? };
        let zero = || Slope {
            loss: 0.0,
            gradient: vec![0.0; self.numbers() - 1],
            sparse: self.sparse.iter().map(|(_, matrix)| vec![0.0; matrix.len()]).collect(),
        };
        // A run is long enough to outweigh clearing and merging its sums.
        let run_rows = self.sparse.iter().map(|(input, _)| input.width).sum();
        with_real!(self.features.program.output_type(0), T => {
            if self.features.width() > MOST_WHOLE_FEATURES {
                return self.by_panels::<T>(functions, batch, &beside, zero());
            }
            self.features.fold_blocks(functions, batch, run_rows, zero, |slope, block| {
                let features = block.slices::<T>();
                let residuals = self.residuals(&block, self.margins.sums::<T, false>(&features), &beside, slope);
                let stride = features.len() + 1;
                products(&features, &residuals, |feature, margin, sum| slope.gradient[margin * stride + 1 + feature] += sum);
            })
        })
    }

    fn on_gpu(&self, gpu: &Gpu, functions: &dyn Functions, shard: &mut Shard) -> Result<Slope> {
        if shard.workspace.is_none() {
            shard.workspace = Some(Box::new(self.prepare(gpu, functions, shard)?));
        }
        let (Prepared { program, kernel, grid, residuals, partials, shares }, batch) =
            (shard.workspace()?, &shard.batch);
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
        let mut arguments = [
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
            shares.as_ref().map_or(0, Buffer::address),
            true.into(),
        ];
        // SAFETY: each block has its own part of both buffers, and the exchange has a column for each margin.
        let sparse = unsafe {
            for (input, matrix) in &self.sparse {
                products_on_gpu(gpu, (batch.columns[input.column].device()?, rows), input.reading, matrix, &columns)?;
            }
            if shares.is_some() {
                gpu.fill(partials, 0)?;
                gpu.launch(*kernel, *grid, &arguments)?;
            }
            arguments[arguments.len() - 1] = false.into();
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
    shares: Option<Buffer>,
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
        let tiles = loader.rows().div_ceil(TILE_ROWS);
        let is_wide = !in_shared && self.sparse.is_empty() && self.features.width() >= LEAST_SPLIT_FEATURES;
        let splits = if is_wide && tiles < 2 * gpu.properties().multiprocessors { SPLITS } else { 1 };
        let settings = format!(
            "{}\n#define LOSS {}\nconstexpr int TILE = {tile}, SPLITS = {splits};\nconstexpr bool IN_SHARED = {in_shared}, HAS_SPARSE = {};",
            self.features.weighted_setting(),
            self.loss.for_kernel().0,
            !self.sparse.is_empty(),
        );
        let kernel = loader.kernel(source!("linear.cu"), &settings, c"linear_loss")?;
        let most = tiles.min(MOST_PARTIAL_BYTES.div_ceil(8 * self.numbers()));
        let teams = gpu.resident_blocks(kernel, THREADS, shared_bytes)?.min(most);
        let blocks = teams * splits;
        Ok(Prepared {
            program: loader.into_resident()?,
            kernel,
            grid: Grid { blocks, threads: THREADS, shared_bytes },
            residuals: gpu.allocate(if in_shared { 0 } else { blocks * residual_bytes })?,
            partials: gpu.allocate(teams * self.numbers() * 8)?,
            shares: (splits > 1).then(|| gpu.allocate(tiles * splits * residual_bytes)).transpose()?,
        })
    }

    /// A block of very many features would not stay in cache. It is read twice instead, a panel of them at a time.
    fn by_panels<T: Real>(
        &self,
        functions: &dyn Functions,
        batch: &Batch,
        beside: &Beside,
        mut slope: Slope,
    ) -> Result<Slope> {
        let (evaluator, width) = (Evaluator::new(&self.features.program, functions), self.features.width());
        let (weights, margins) = (self.features.host_weights(batch)?, self.margins.rows.len());
        let panel = |first: usize| {
            let features = first..width.min(first + PANEL_FEATURES);
            (self.margins.part(features.clone()), vec![0.0; features.len() * margins], features)
        };
        let mut panels = Vec::from_par_iter((0..width).into_par_iter().step_by(PANEL_FEATURES).map(panel));
        for first in (0..batch.rows).step_by(PANEL_ROWS) {
            let rows = first..batch.rows.min(first + PANEL_ROWS);
            let block = |features: &Range<usize>| {
                let columns = evaluator.panel(batch, rows.clone(), features.clone())?;
                Result::<_>::Ok(Block {
                    rows: rows.clone(),
                    columns,
                    weights: weights.map(|weights| &weights[rows.clone()]),
                })
            };
            let Margins(sums) = merge_in_order(&mut panels, &|(part, _, features)| {
                Ok(Margins(part.sums::<T, false>(&block(features)?.slices())))
            })?;
            let residuals = self.residuals(&block(&(0..0))?, sums, beside, &mut slope);
            panels.par_iter_mut().try_for_each(|(_, sums, features)| {
                let add = |feature, margin, sum| sums[margin * features.len() + feature] += sum;
                block(features).map(|block| products(&block.slices(), &residuals, add))
            })?;
        }
        for (_, sums, features) in &panels {
            for (gradient, sums) in slope.gradient.chunks_mut(width + 1).zip(sums.chunks(features.len())) {
                gradient[1..][features.clone()].copy_from_slice(sums);
            }
        }
        Ok(slope)
    }

    /// Turns the dense features' margins into the weighted derivatives by the margins, and adds all but those features'
    /// part to the slope.
    fn residuals<T: Real>(
        &self,
        block: &Block,
        mut margins: Vec<Vec<T>>,
        beside: &Beside,
        slope: &mut Slope,
    ) -> Vec<Vec<T>> {
        let targets = match beside.targets.as_primitive_opt::<Int32Type>() {
            Some(classes) => Targets::Classes(&classes.values()[block.rows.clone()]),
            None => Targets::Numbers(&f64::slice(beside.targets)[block.rows.clone()]),
        };
        for (rows, (input, matrix)) in beside.sparse.iter().zip(&self.sparse) {
            rows.add_products(block.rows.clone(), input.reading, matrix, &mut margins);
        }
        vectorized!({
            let (losses, stride) = (self.loss.apply(&mut margins, targets), self.features.width() + 1);
            for (residual, gradient) in margins.iter_mut().zip(slope.gradient.chunks_mut(stride)) {
                for (residual, &weight) in residual.iter_mut().zip(block.weights.unwrap_or(&[])) {
                    *residual *= T::of(weight);
                }
                gradient[0] += sum(residual).into();
            }
            slope.loss += match block.weights {
                Some(weights) => dot(&losses, weights),
                None => sum(&losses),
            };
        });
        for ((rows, (input, _)), sums) in beside.sparse.iter().zip(&self.sparse).zip(&mut slope.sparse) {
            rows.add_to_sums(block.rows.clone(), input.reading, &margins, sums);
        }
        margins
    }
}

/// What the CPU reads beside the dense features.
struct Beside<'a> {
    targets: &'a ArrayRef,
    sparse: Vec<SparseRows<'a>>,
}

/// Some features' part of each margin.
struct Margins<T>(Vec<Vec<T>>);

impl<T: Real> Partial for Margins<T> {
    fn merge(mut self, later: Self) -> Self {
        for (sums, more) in self.0.iter_mut().zip(&later.0) {
            sums.iter_mut().zip(more).for_each(|(sum, &x)| *sum += x);
        }
        self
    }
}

/// Gives `sink` each feature's position, each margin's, and the product of the feature and the residuals.
fn products<T: Real>(features: &[&[T]], residuals: &[Vec<T>], mut sink: impl FnMut(usize, usize, f64)) {
    let residuals = Vec::from_iter(residuals.iter().map(Vec::as_slice));
    vectorized!(if residuals.len() >= CPU_TILE - 1 {
        of_all_pairs(features, &residuals, |feature, margin, sum| sink(feature, margin, sum.into()));
    } else {
        for (position, feature) in features.iter().enumerate() {
            for (margin, residual) in residuals.iter().enumerate() {
                sink(position, margin, dot(residual, feature).into());
            }
        }
    })
}

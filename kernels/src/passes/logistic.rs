//! The log loss of a linear classifier, and its gradient.

use arrow::array::AsArray;
use arrow::datatypes::Int32Type;
use serde::{Deserialize, Serialize};

use super::{Block, Features, Partial, Pass, add_to, sum_partials};
use crate::Result;
use crate::dataset::Shard;
use crate::gpu::{Buffer, Gpu, Grid, Kernel, source};
use crate::program::loader::ResidentProgram;
use crate::program::{Dense, Functions};
use crate::simd::{Real, dot, exp_of_negative, ln_one_plus, sum, vectorized, with_real};

const THREADS: usize = 256;
const TILE_ROWS: usize = 128;
/// Classes whose margins a thread sums at once.
const CLASS_TILE: usize = 4;
/// Past this size a block's workspace goes to global memory.
const MOST_SHARED_BYTES: usize = 12 << 10;

/// Weighted sums over the rows.
#[derive(Debug, Serialize, Deserialize)]
pub struct Slope {
    pub loss: f64,
    /// For each margin: the derivative by its bias, then by each weight.
    pub gradient: Vec<f64>,
}

impl Partial for Slope {
    fn merge(mut self, later: Self) -> Self {
        self.loss += later.loss;
        add_to(&mut self.gradient, &later.gradient);
        self
    }
}

/// The features are finite floats of one width, without NULLs. The shard's workspace remembers all
/// but the margins' values; clear it to change the rest.
#[derive(Serialize, Deserialize)]
pub struct LogLoss {
    pub features: Features,
    /// An Int32 column of class numbers.
    pub classes: usize,
    /// One margin for each class; or only one, for class 1 against class 0.
    pub margins: Dense,
}

impl Pass for LogLoss {
    type Partial = Slope;

    fn on_cpu(&self, functions: &dyn Functions, shard: &mut Shard) -> Result<Slope> {
        let classes = shard.batch.columns[self.classes].host()?;
        let classes = classes.as_primitive::<Int32Type>().values();
        self.features.reduce_blocks(functions, &shard.batch, |block| {
            let classes = &classes[block.rows.clone()];
            with_real!(block.columns[0].data_type(), T => self.of_block::<T>(&block, classes))
        })
    }

    fn on_gpu(&self, gpu: &Gpu, functions: &dyn Functions, shard: &mut Shard) -> Result<Slope> {
        if shard.workspace.is_none() {
            shard.workspace = Some(Box::new(self.prepare(gpu, functions, shard)?));
        }
        let Prepared { program, kernel, grid, residuals, partials } = shard.workspace()?;
        let matrix =
            with_real!(self.features.program.output_type(0), T => gpu.put(&self.margins.tiled::<T>(self.tile()))?);
        let arguments = [
            program.words.address(),
            shard.batch.rows as u64,
            shard.batch.columns[self.classes].device()?.values.address(),
            self.features.weights_address(&shard.batch)?,
            matrix.address(),
            self.margins.rows.len() as u64,
            residuals.address(),
            partials.address(),
        ];
        // SAFETY: each block has its own part of both buffers.
        unsafe { gpu.launch(*kernel, *grid, &arguments)? };
        let mut gradient = sum_partials(gpu, partials, self.numbers())?;
        let loss = gradient.pop().unwrap_or_default();
        Ok(Slope { loss, gradient })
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

impl LogLoss {
    fn tile(&self) -> usize {
        if self.margins.rows.len() == 1 { 1 } else { CLASS_TILE }
    }

    /// The gradient and the loss.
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
            "{}\nconstexpr int TILE = {tile};\nconstexpr bool IN_SHARED = {in_shared};",
            self.features.weighted_setting()
        );
        let kernel = loader.kernel(source!("logistic.cu"), &settings, c"log_loss")?;
        let blocks = gpu.resident_blocks(kernel, THREADS, shared_bytes)?.min(loader.rows().div_ceil(TILE_ROWS));
        Ok(Prepared {
            program: loader.into_resident()?,
            kernel,
            grid: Grid { blocks, threads: THREADS, shared_bytes },
            residuals: gpu.allocate(if in_shared { 0 } else { blocks * residual_bytes })?,
            partials: gpu.allocate(blocks * self.numbers() * 8)?,
        })
    }

    fn of_block<T: Real>(&self, block: &Block, classes: &[i32]) -> Slope {
        let features = block.slices::<T>();
        let mut residuals = self.margins.sums::<T, false>(&features);
        vectorized!({
            let losses = match &mut residuals[..] {
                [only] => binary(only, classes),
                each => multinomial(each, classes),
            };
            let mut gradient = Vec::with_capacity(residuals.len() * (features.len() + 1));
            for residual in &mut residuals {
                for (residual, &weight) in residual.iter_mut().zip(block.weights.unwrap_or(&[])) {
                    *residual *= T::of(weight);
                }
                gradient.push(sum(residual).into());
                for feature in &features {
                    gradient.push(dot(residual, feature).into());
                }
            }
            let loss = match block.weights {
                Some(weights) => dot(&losses, weights),
                None => sum(&losses),
            };
            Slope { loss, gradient }
        })
    }
}

/// Turns margins into probability less truth, and returns each row's loss.
#[inline(always)]
fn binary<T: Real>(margins: &mut [T], classes: &[i32]) -> Vec<f64> {
    let mut losses = vec![0.0; classes.len()];
    for ((value, loss), &class) in margins.iter_mut().zip(&mut losses).zip(classes) {
        let sign = f64::from(1i32.wrapping_sub(class.wrapping_mul(2)));
        let against: f64 = sign * (*value).into();
        let small = exp_of_negative(-against.abs());
        *loss = if against > 0.0 { against } else { 0.0 } + ln_one_plus(small);
        *value = T::of(sign * if against > 0.0 { 1.0 } else { small } / (1.0 + small));
    }
    losses
}

/// As `binary`. The other classes' powers are summed apart from the true one's, so that a loss
/// near 0 keeps its digits.
#[inline(always)]
fn multinomial<T: Real>(margins: &mut [Vec<T>], classes: &[i32]) -> Vec<f64> {
    let rows = classes.len();
    let mut greatest = margins[0].clone();
    for column in &margins[1..] {
        for (best, &margin) in greatest.iter_mut().zip(column) {
            *best = if margin > *best { margin } else { *best };
        }
    }
    let (mut others, mut behind) = (vec![0.0; rows], vec![0.0; rows]);
    for (class, column) in margins.iter_mut().enumerate() {
        let (column, greatest) = (&mut column[..rows], &greatest[..rows]);
        for row in 0..rows {
            let gap: f64 = (greatest[row] - column[row]).into();
            let (power, is_true) = (exp_of_negative(-gap), classes[row] == class as i32);
            others[row] += if is_true { 0.0 } else { power };
            behind[row] = if is_true { gap } else { behind[row] };
            column[row] = T::of(power);
        }
    }
    let (mut losses, mut shares) = (vec![0.0; rows], vec![0.0; rows]);
    for row in 0..rows {
        let own = exp_of_negative(-behind[row]);
        losses[row] = behind[row] + ln_one_plus(((own - 1.0) + others[row]).abs());
        shares[row] = 1.0 / (own + others[row]);
    }
    for (class, column) in margins.iter_mut().enumerate() {
        let column = &mut column[..rows];
        for row in 0..rows {
            let excess = if classes[row] == class as i32 { -others[row] } else { column[row].into() };
            column[row] = T::of(excess * shares[row]);
        }
    }
    losses
}

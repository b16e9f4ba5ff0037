//! The rows that trees grow on: each feature as a byte, its bin, with a target, a weight and the
//! margins so far. A solver grows a tree a level at a time through [`TreeRows`].
//!
//! Gradients are rounded to integers before they are summed, and both devices compute them and the
//! gains by the same operations. So no order of rows, and no choice of device, changes a tree.

mod cpu;
mod gpu;
mod spread;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

pub(crate) use spread::{TreeCommand, TreePart};

use crate::column::Batch;
use crate::dataset::{Dataset, Shards, Store};
use crate::program::{NodeId, Program};
use crate::{Device, Error, Result};

pub const BINS: usize = 256;
pub const MISSING_BIN: usize = BINS - 1;
pub const NONE: u32 = u32::MAX;
/// A row is drawn at most this many times.
pub const MOST_DRAWS: usize = 12;
/// A node that tries few of the features goes without a histogram up to this many times as many rows.
const MOST_SPARSITY: usize = 16;
const GROWING: &str = "growing trees";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Loss {
    Squared,
    Quantile(f64),
    /// With the residual at which it turns linear.
    Huber(f64),
    Poisson,
    Logistic,
    Softmax,
    /// No gradient: a row adds its weight to its class's sum.
    Votes,
    /// What the [`Objective`] gives for this margin.
    Given(usize),
}

/// A loss as a row program. It reads the margins as Float32, and then the known nodes. Its outputs are Float32 and never NULL:
/// the loss, and then each margin's gradient and hessian. It runs when margins that have changed are first measured.
#[derive(Clone, Copy)]
pub struct Objective<'a> {
    pub known: &'a [NodeId],
    pub program: &'a Program,
}

/// What the rows are made of.
pub struct Binning<'a> {
    /// Floats of one type, with NaN for what is missing.
    pub features: &'a [NodeId],
    /// For each feature, in ascending order. A value's bin is the number of cuts below it.
    pub cuts: &'a [Vec<f64>],
    /// Float32, as is the weight.
    pub target: NodeId,
    pub weight: Option<NodeId>,
    /// How many margins each row has. Without any, the margin is 0.
    pub margins: usize,
    /// The sums in a bin: the weight's, then the gradient's or each class's.
    pub channels: usize,
    /// A row is held out if its [`draw`] for this seed is below this number.
    pub held_out: (u64, u32),
    pub objective: Option<Objective<'a>>,
}

/// A [`Binning`] in terms of columns.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BinnedRows {
    /// Of the features; and of the target, and the weight if there is one.
    programs: [Program; 2],
    cuts: Vec<Vec<f64>>,
    margins: usize,
    channels: usize,
    held_out: (u64, u32),
    /// Of the known nodes, and of the objective.
    objective: Option<[Program; 2]>,
    /// Whether the shards give their rows up, so that each batch is freed once it has been read.
    consumes: bool,
}

impl BinnedRows {
    /// For rows that are counted from this one.
    pub fn starting_at(&self, first_row: usize) -> BinnedRows {
        BinnedRows { held_out: (seed_from(self.held_out.0, first_row), self.held_out.1), ..self.clone() }
    }

    fn has_weights(&self) -> bool {
        self.programs[1].outputs.len() > 1
    }
}

/// Weighted sums over the training rows, and then over those held out.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Measures {
    pub gradient_size: f64,
    pub hessian: f64,
    pub loss: f64,
    pub weight: f64,
    pub held_out_loss: f64,
    pub held_out_weight: f64,
}

impl Measures {
    fn plus(self, other: &Measures) -> Measures {
        let [mut sums, more]: [[f64; 6]; 2] = bytemuck::cast([self, *other]);
        sums.iter_mut().zip(more).for_each(|(sum, x)| *sum += x);
        bytemuck::cast(sums)
    }
}

/// How many times each training row counts: as many as there are thresholds up to its [`draw`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sampling {
    pub seed: u64,
    pub thresholds: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TreeStart {
    pub loss: Loss,
    pub margin: usize,
    /// Powers of two that turn gradients and hessians into integers.
    pub scales: [f64; 2],
    pub sampling: Option<Sampling>,
}

/// A node's rows are the positions from `begin` to `end` in the tree's list of rows.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct NodeRows {
    pub begin: u32,
    pub end: u32,
    /// Which of the histograms is the node's. With [`NONE`], its features are counted one by one.
    pub slot: u32,
}

impl NodeRows {
    pub fn count(&self) -> usize {
        (self.end - self.begin) as usize
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct OpenNode {
    pub rows: NodeRows,
    /// It tries this many of the level's features, from this one on and around the end.
    pub first_feature: u32,
    pub features: u32,
    /// The channel by whose mean the categories are put in order.
    pub order_channel: u32,
}

/// In the units of the integer sums.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct SplitRule {
    pub l1: f64,
    pub l2: f64,
    pub least_weight: f64,
    /// A gain must exceed this, plus this fraction of the node's own score, which may be rounding.
    pub least_gain: f64,
    pub noise: f64,
    /// 1 for entropy, and 0 for squares.
    pub by_entropy: u64,
}

/// Builds histograms, finds each node's best split, and moves its left rows before its right ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Level {
    pub builds: Vec<NodeRows>,
    /// After the builds, the second of each pair of slots is taken from the first.
    pub subtractions: Vec<[u32; 2]>,
    /// In the order of their rows.
    pub nodes: Vec<OpenNode>,
    /// Each is twice the feature's number, plus 1 if it is categorical.
    pub features: Vec<u32>,
    pub rule: SplitRule,
    pub moves_rows: bool,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Split {
    pub gain: f64,
    /// [`NONE`] where no split is good enough.
    pub feature: u32,
    /// Known only if the rows were moved.
    pub left_rows: u32,
    pub left_bins: [u32; BINS / 32],
}

impl Split {
    #[inline(always)]
    pub fn goes_left(&self, bin: usize) -> bool {
        self.left_bins[bin / 32] >> (bin % 32) & 1 == 1
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Splits {
    pub splits: Vec<Split>,
    /// For each node, each channel's sum on the left, and then each one's total.
    pub sums: Vec<i64>,
}

/// A tree over bins. The root is first, and a right child follows its left one.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct BinNode {
    pub feature: u32,
    /// 0 for a leaf.
    pub left: u32,
    pub value: f32,
    /// A leaf's number among the leaves.
    pub leaf: u32,
    pub left_bins: [u32; BINS / 32],
}

/// One round of a radix selection among each leaf's residuals, by their [`residual_key`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResidualCount {
    pub tree: Vec<BinNode>,
    /// For each leaf, the bytes of the key that are known. The next byte is counted.
    pub prefixes: Vec<u32>,
    pub known_bytes: u32,
    pub of_sizes: bool,
    pub weight_scale: f64,
    pub sampling: Option<Sampling>,
}

/// What a device is good at.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub slots: usize,
    /// A node of up to this many rows, that tries all features, is quicker without a histogram.
    pub few_rows: usize,
}

impl Capacity {
    /// As `few_rows`, for a node that tries only some of the features.
    pub fn few_rows_trying(&self, tried: usize, features: usize) -> usize {
        self.few_rows * (features / tried).min(MOST_SPARSITY)
    }
}

pub trait TreeRows: Send {
    fn capacity(&self) -> Capacity;

    /// Adds a tree's leaves to one margin of every row.
    fn advance(&mut self, tree: &[BinNode], margin: usize) -> Result<()>;

    /// It must come between a change of the margins and the next round's trees.
    fn measure(&mut self, loss: Loss) -> Result<Measures>;

    /// Makes the tree's list of rows, with their gradients. Returns its length.
    fn start_tree(&mut self, start: &TreeStart) -> Result<usize>;

    fn grow(&mut self, level: &Level) -> Result<Splits>;

    /// For each leaf and each value of the next byte, the training rows' weight.
    fn count_residuals(&mut self, count: &ResidualCount) -> Result<Vec<u64>>;
}

/// A row of a tree's list. Its numbers are whole. Under [`Loss::Votes`] the gradient is the class.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Row {
    index: u32,
    gradient: f32,
    hessian: f32,
}

/// A row's random number, by SplitMix64.
#[inline(always)]
pub fn draw(seed: u64, row: u64) -> u32 {
    (crate::program::stirred(seed, row.wrapping_sub(1)) >> 32) as u32
}

/// The seed that draws for row 0 what this one does for `first_row`.
fn seed_from(seed: u64, first_row: usize) -> u64 {
    seed.wrapping_add((first_row as u64).wrapping_mul(crate::program::GOLDEN))
}

/// Keys sort as their residuals do.
#[inline(always)]
fn residual_key(residual: f32) -> u32 {
    residual.to_bits() ^ if residual.is_sign_negative() { u32::MAX } else { 1 << 31 }
}

pub fn residual_of_key(key: u32) -> f32 {
    f32::from_bits(key ^ if key >> 31 == 0 { u32::MAX } else { 1 << 31 })
}

impl Dataset {
    /// Some rows' values of each feature, in ascending order and without NaN. None may be NULL.
    pub fn sorted_sample(&self, features: &[NodeId], rows: &[usize]) -> Result<Vec<Vec<f64>>> {
        let program = self.program(features);
        let Store::Here(shards) = &self.store else {
            return Ok(cpu::sorted_values(&program, &self.store.fetch(&program, rows)?));
        };
        // The GPU holds the rows, and pads their copies to a power of two.
        let bytes = 3 * rows.len() * features.len() * size_of::<f64>();
        if let Device::Gpu(gpu) = &shards.runtime.device
            && gpu.room() >= bytes
        {
            let (program, batches) = shards.taken(&program, rows, &shards.runtime.device)?;
            return gpu::sorted_values(gpu, &*shards.runtime.functions, &program, &batches);
        }
        let ((program, batches), runtime) =
            (shards.taken(&program, rows, &Device::Cpu)?, shards.runtime.on(Device::Cpu));
        let parts = batches.par_iter().map(|batch| program.run(&runtime, batch)?.arrays());
        Ok(cpu::sorted_values(&program, &parts.collect::<Result<Vec<_>>>()?))
    }

    /// In the last fit this takes the place of the dataset's own rows.
    pub fn binned(&mut self, binning: &Binning) -> Result<Box<dyn TreeRows>> {
        if self.rows() >= NONE as usize {
            return Err(Error::Data(format!("trees take fewer than {NONE} rows")));
        }
        let &Binning { features, cuts, target, weight, margins, channels, held_out, objective } = binning;
        let objective = objective.map(|given| [self.program(given.known), given.program.clone()]);
        let programs = [self.program(features), self.program(&Vec::from_iter([target].into_iter().chain(weight)))];
        let rows = BinnedRows {
            programs,
            cuts: cuts.to_vec(),
            margins,
            channels,
            held_out,
            objective,
            consumes: self.is_in_last_fit(),
        };
        Ok(match &mut self.store {
            Store::Here(shards) => shards.binned(&rows)?,
            Store::Away(remote) => Box::new(spread::SpreadRows::new(remote.binned(&rows)?, features.len(), channels)),
        })
    }
}

impl Shards {
    pub(crate) fn binned<'a>(&mut self, rows: &'a BinnedRows) -> Result<Box<dyn TreePart>> {
        // The CPU has the bins by row and by column.
        let bins = rows.cuts.len().next_multiple_of(8) * if self.runtime.device.is_gpu() { 1 } else { 2 };
        let row_bytes =
            bins + 2 * size_of::<Row>() + size_of::<f32>() * (rows.programs[1].outputs.len() + rows.margins);
        let slope_bytes = rows.objective.as_ref().map_or(0, |[known, given]| {
            size_of::<f64>() * known.outputs.len() + size_of::<f32>() * given.outputs.len()
        });
        let claim = self.make_room(GROWING, self.rows() * (row_bytes + slope_bytes))?;
        let join = |[known, given]: &'a [Program; 2]| Ok::<_, Error>((given, self.joined(known, GROWING, 0)?.0));
        let objective = rows.objective.as_ref().map(join).transpose()?;
        let batches = match rows.consumes {
            true => self.list.drain(..).map(|shard| shard.batch).collect(),
            false => self.list.iter().map(|shard| shard.batch.clone()).collect(),
        };
        Ok(match &self.runtime.device {
            Device::Cpu => Box::new(cpu::HostRows::new(rows, &self.runtime, (batches, claim), objective, &self.watch)?),
            Device::Gpu(device) => {
                Box::new(gpu::DeviceRows::new(rows, device, &*self.runtime.functions, batches, objective)?)
            }
        })
    }
}

/// A batch with what either program reads made ready.
fn ready(batch: Batch, programs: &[Program; 2], device: &Device) -> Result<Batch> {
    let reads = std::collections::BTreeSet::from_iter(programs.iter().flat_map(Program::columns_read));
    batch.ready_in(&Vec::from_iter(reads), device)
}

//! Trees' rows on the GPU.

mod bins;
mod level;
mod objective;

pub(super) use bins::sorted_values;
use objective::DeviceObjective;

use super::{
    BINS, BinNode, BinnedRows, Capacity, Level, Loss, MOST_DRAWS, Measures, ResidualCount, Row, Sampling, Splits,
    TreeRows, TreeStart,
};
use crate::Result;
use crate::column::Batch;
use crate::gpu::{Buffer, Gpu, Grid, Kernel, source};
use crate::program::{Functions, Program};

const THREADS: usize = 256;
const LISTED_ROWS: usize = 4 * THREADS;
const MEASURING_BLOCKS_PER_MULTIPROCESSOR: usize = 4;
/// Histograms may take this share of what the bins do, or else this many bytes.
const HISTOGRAM_SHARE: f64 = 0.38;
const LEAST_HISTOGRAM_BYTES: usize = 16 << 20;
const FEW_ROWS: usize = 512;
/// Residuals are counted in at least this many tables, whether for leaves or as copies.
const LEAST_RESIDUAL_TABLES: usize = 64;

pub(super) struct DeviceRows {
    gpu: Gpu,
    rows: usize,
    features: usize,
    stride: usize,
    channels: usize,
    holds_out: bool,
    bins: Buffer,
    /// `Data` of margins.cu, and what it points to.
    data: Buffer,
    margins: Buffer,
    _pointed_to: [Buffer; 2],
    objective: Option<DeviceObjective>,
    /// The tree's list of rows, and where they move to.
    lists: [Buffer; 2],
    histograms: Buffer,
    /// The loss that the kernels of margins.cu were last compiled for.
    loss: Loss,
    level: level::Workspace,
}

impl Loss {
    fn name_and_parameter(self) -> (&'static str, u64) {
        match self {
            Loss::Squared => ("Squared", 0),
            Loss::Quantile(level) => ("Quantile", level.to_bits()),
            Loss::Huber(delta) => ("Huber", delta.to_bits()),
            Loss::Poisson => ("Poisson", 0),
            Loss::Logistic => ("Logistic", 0),
            Loss::Softmax => ("Softmax", 0),
            Loss::Votes => ("Votes", 0),
            Loss::Given(margin) => ("Given", (margin as f64).to_bits()),
        }
    }
}

fn slot_bytes(stride: usize, channels: usize) -> usize {
    stride * channels.next_multiple_of(2) * BINS * size_of::<i64>()
}

impl DeviceRows {
    pub fn new(
        binning: &BinnedRows,
        gpu: &Gpu,
        functions: &dyn Functions,
        batches: Vec<Batch>,
        objective: Option<(&Program, Batch)>,
    ) -> Result<DeviceRows> {
        let (rows, width) = (batches.iter().map(|batch| batch.rows).sum::<usize>(), binning.cuts.len());
        let stride = width.next_multiple_of(width.next_power_of_two().clamp(8, 32));
        let (bins, roles) = bins::fill(gpu, functions, &binning.programs, &binning.cuts, batches, stride)?;
        let given = |(program, known)| DeviceObjective::new(gpu, functions, program, binning.margins, known);
        let objective = objective.map(given).transpose()?;
        let (own_margins, slopes) =
            objective.as_ref().map_or((binning.margins, 0), |given| (0, given.slopes.outputs()));
        let margins = gpu.allocate_filled(rows * own_margins * 4, 0)?;
        let normalizers = gpu.allocate(if own_margins > 1 { rows * 8 } else { 0 })?;
        let weights = if binning.has_weights() { roles.address() + 4 * rows as u64 } else { 0 };
        let sizes = [rows, stride, own_margins].map(|size| size as u64);
        let addresses = [bins.address(), roles.address(), weights, margins.address(), normalizers.address(), slopes];
        let data = gpu.put(&[&sizes[..], &addresses, &[binning.held_out.0, binning.held_out.1.into()]].concat())?;
        let (slot, room) = (slot_bytes(stride, binning.channels), (HISTOGRAM_SHARE * bins.bytes() as f64) as usize);
        let lists = [gpu.allocate(rows * size_of::<Row>())?, gpu.allocate(rows * size_of::<Row>())?];
        let slots = (room.max(LEAST_HISTOGRAM_BYTES).min(gpu.room() / 2) / slot).min(2 * rows / FEW_ROWS).max(1);
        Ok(DeviceRows {
            gpu: gpu.clone(),
            rows,
            features: width,
            stride,
            channels: binning.channels,
            holds_out: binning.held_out.1 > 0,
            lists,
            histograms: gpu.allocate(slots * slot)?,
            bins,
            data,
            margins,
            _pointed_to: [roles, normalizers],
            objective,
            loss: Loss::Squared,
            level: level::Workspace::default(),
        })
    }

    fn kernel(&self, name: &std::ffi::CStr) -> Result<Kernel> {
        self.gpu.kernel(
            source!("margins.cu"),
            &format!("constexpr Loss LOSS = {};", self.loss.name_and_parameter().0),
            name,
        )
    }

    fn put_sampling(&self, sampling: &Option<Sampling>) -> Result<Option<Buffer>> {
        let put = |Sampling { seed, thresholds }: &Sampling| {
            assert!(thresholds.len() <= MOST_DRAWS);
            self.gpu.put(&[&[*seed as u32, (seed >> 32) as u32, thresholds.len() as u32], &thresholds[..]].concat())
        };
        sampling.as_ref().map(put).transpose()
    }

    /// Padded, so that the next tree finds a spare buffer of its size.
    fn put_tree(&self, tree: &[BinNode]) -> Result<Buffer> {
        let buffer = self.gpu.allocate(size_of_val(tree).next_power_of_two())?;
        self.gpu.write(&buffer, tree).map(|()| buffer)
    }
}

fn address_of(buffer: &Option<Buffer>) -> u64 {
    buffer.as_ref().map_or(0, Buffer::address)
}

impl TreeRows for DeviceRows {
    fn capacity(&self) -> Capacity {
        Capacity { slots: self.histograms.bytes() / slot_bytes(self.stride, self.channels), few_rows: FEW_ROWS }
    }

    fn advance(&mut self, tree: &[BinNode], margin: usize) -> Result<()> {
        let tree = self.put_tree(tree)?;
        let margins = match &mut self.objective {
            Some(objective) => {
                objective.is_stale = true;
                objective.margins[margin].values.address()
            }
            None => self.margins.address() + (margin * self.rows * 4) as u64,
        };
        let arguments = [self.data.address(), tree.address(), margins];
        // SAFETY: the solver's tree is over these rows' features, and the margin is one of theirs.
        unsafe {
            self.gpu.launch(self.kernel(c"advance")?, Grid::new(self.rows.div_ceil(THREADS), THREADS), &arguments)
        }
    }

    fn measure(&mut self, loss: Loss) -> Result<Measures> {
        self.loss = loss;
        self.objective.iter_mut().try_for_each(|objective| objective.refresh(&self.gpu))?;
        let blocks = self
            .rows
            .div_ceil(THREADS)
            .min(MEASURING_BLOCKS_PER_MULTIPROCESSOR * self.gpu.properties().multiprocessors);
        let partials = self.gpu.allocate(blocks * size_of::<Measures>())?;
        let arguments = [self.data.address(), loss.name_and_parameter().1, partials.address()];
        // SAFETY: each block has its partial.
        unsafe { self.gpu.launch(self.kernel(c"measure")?, Grid::new(blocks, THREADS), &arguments)? };
        Ok(self.gpu.get::<Measures>(&partials)?.iter().fold(Measures::default(), Measures::plus))
    }

    fn start_tree(&mut self, TreeStart { loss, margin, scales, sampling }: &TreeStart) -> Result<usize> {
        self.loss = *loss;
        let count = (sampling.is_some() || self.holds_out).then(|| self.gpu.allocate_filled(4, 0)).transpose()?;
        let (sampling, [gradient_scale, hessian_scale]) = (self.put_sampling(sampling)?, scales.map(f64::to_bits));
        let (parameter, list) = (loss.name_and_parameter().1, self.lists[0].address());
        let arguments = [
            self.data.address(),
            parameter,
            *margin as u64,
            gradient_scale,
            hessian_scale,
            address_of(&sampling),
            list,
            address_of(&count),
        ];
        // SAFETY: the list has room for every row.
        unsafe {
            self.gpu.launch(
                self.kernel(c"list_rows")?,
                Grid::new(self.rows.div_ceil(LISTED_ROWS), THREADS),
                &arguments,
            )?
        };
        count.map_or(Ok(self.rows), |count| Ok(self.gpu.get::<u32>(&count)?[0] as usize))
    }

    fn grow(&mut self, level: &Level) -> Result<Splits> {
        self.grow_level(level)
    }

    fn count_residuals(&mut self, count: &ResidualCount) -> Result<Vec<u64>> {
        let (leaves, sampling) = (count.prefixes.len(), self.put_sampling(&count.sampling)?);
        let (tree, prefixes, copies) =
            (self.put_tree(&count.tree)?, self.gpu.put(&count.prefixes)?, LEAST_RESIDUAL_TABLES.div_ceil(leaves));
        let weights = self.gpu.allocate_filled(copies * leaves * BINS * 8, 0)?;
        let arguments = [
            self.data.address(),
            tree.address(),
            prefixes.address(),
            leaves as u64,
            count.known_bytes.into(),
            count.of_sizes.into(),
            count.weight_scale.to_bits(),
            address_of(&sampling),
            weights.address(),
            copies as u64,
        ];
        // SAFETY: each leaf has a prefix, and a table in each copy.
        unsafe {
            self.gpu.launch(
                self.kernel(c"count_residuals")?,
                Grid::new(self.rows.div_ceil(THREADS), THREADS),
                &arguments,
            )?
        };
        let all = self.gpu.get::<u64>(&weights)?;
        Ok((0..leaves * BINS).map(|at| all[at..].iter().step_by(leaves * BINS).sum()).collect())
    }
}

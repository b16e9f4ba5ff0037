//! Passes: the only code that exists once for each device. A pass reads a shard and yields a
//! small result that merges. Blocks of rows are fixed and merge in a fixed order, so threads and
//! timing change no bit.

mod distinct;
mod gram;
mod group_sums;
mod linear;
mod lloyd;
mod losses;
mod moments;

use std::ops::Range;

use arrow::array::ArrayRef;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use distinct::{Counts, Distinct};
pub use gram::{Gram, Scatter};
pub use group_sums::{GroupSums, Totals};
pub use linear::{LinearLoss, Slope};
pub use lloyd::{Lloyd, Moves};
pub use losses::{Charge, Loss};
pub use moments::{ColumnMoments, Moments, Segment, SegmentSums};

use crate::column::Batch;
use crate::dataset::Shard;
use crate::gpu::{Buffer, Gpu, Grid, source};
use crate::program::cpu::{Evaluator, blocks};
use crate::program::loader::Loader;
use crate::program::{Functions, Program};
use crate::simd::Real;
use crate::{Error, Result};

/// A command to every shard. It is plain data, so that a shard may be anywhere.
pub trait Pass: Serialize + DeserializeOwned + Sync {
    type Partial: Partial + Serialize + DeserializeOwned;

    fn columns_read(&self) -> Vec<usize>;

    fn on_cpu(&self, functions: &dyn Functions, shard: &mut Shard) -> Result<Self::Partial>;

    fn on_gpu(&self, gpu: &Gpu, functions: &dyn Functions, shard: &mut Shard) -> Result<Self::Partial>;
}

pub trait Partial: Send {
    /// The result for these rows followed by the rows of `later`.
    fn merge(self, later: Self) -> Self;
}

/// The values that a pass reads from each row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Features {
    pub program: Program,
    /// A Float64 column of positive weights.
    pub weight: Option<usize>,
}

/// Some rows of the features, in cache.
pub(crate) struct Block<'a> {
    pub rows: Range<usize>,
    pub columns: Vec<ArrayRef>,
    weights: Option<&'a [f64]>,
}

impl Block<'_> {
    fn slices<T: Real>(&self) -> Vec<&[T]> {
        self.columns.iter().map(T::slice).collect()
    }
}

impl Features {
    pub fn width(&self) -> usize {
        self.program.outputs.len()
    }

    /// With some `others` that a pass reads beside them.
    pub(crate) fn columns_read(&self, others: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let all = self.program.columns_read().into_iter().chain(self.weight).chain(others);
        Vec::from_iter(std::collections::BTreeSet::from_iter(all))
    }

    /// Merges what `work` makes of each block of a host batch.
    fn reduce_blocks<P: Partial>(
        &self,
        functions: &dyn Functions,
        batch: &Batch,
        work: impl Fn(Block<'_>) -> P + Sync,
    ) -> Result<P> {
        self.reduce_runs(functions, batch, 0, |blocks| blocks.next().expect("a run has a block").map(&work))
    }

    /// For partial results that are large: the blocks of a run of about `run_rows` all add to one.
    pub(crate) fn fold_blocks<P: Partial>(
        &self,
        functions: &dyn Functions,
        batch: &Batch,
        run_rows: usize,
        zero: impl Fn() -> P + Sync,
        add: impl Fn(&mut P, Block<'_>) + Sync,
    ) -> Result<P> {
        self.reduce_runs(functions, batch, run_rows, |blocks| {
            let mut partial = zero();
            blocks.try_for_each(|block| block.map(|block| add(&mut partial, block))).map(|()| partial)
        })
    }

    fn reduce_runs<'a, P: Partial>(
        &self,
        functions: &dyn Functions,
        batch: &'a Batch,
        run_rows: usize,
        work: impl Fn(&mut &mut dyn Iterator<Item = Result<Block<'a>>>) -> Result<P> + Sync,
    ) -> Result<P> {
        let evaluator = Evaluator::new(&self.program, functions);
        let weights = self.host_weights(batch)?;
        let block = |rows: &Range<usize>| {
            let (columns, weights) =
                (evaluator.block(batch, rows.clone())?, weights.map(|weights| &weights[rows.clone()]));
            Ok(Block { rows: rows.clone(), columns, weights })
        };
        let all = blocks(&self.program, batch.rows);
        let mut runs = Vec::from_iter(all.chunks(1 + run_rows / all.first().map_or(1, Range::len)));
        merge_in_order(&mut runs, &|run| work(&mut (&mut run.iter().map(block) as &mut dyn Iterator<Item = _>)))
    }

    fn loader<'a>(&'a self, gpu: &'a Gpu, functions: &'a dyn Functions, batch: &'a Batch) -> Result<Loader<'a>> {
        Loader::new(gpu, functions, &self.program, batch)
    }

    fn host_weights<'a>(&self, batch: &'a Batch) -> Result<Option<&'a [f64]>> {
        self.weight.map(|column| batch.columns[column].host().map(f64::slice)).transpose()
    }

    /// The address of the weights, or 0 for none.
    fn weights_address(&self, batch: &Batch) -> Result<u64> {
        let address = |column: usize| Ok(batch.columns[column].device()?.values.address());
        self.weight.map_or(Ok(0), address)
    }

    fn weighted_setting(&self) -> String {
        format!("constexpr bool WEIGHTED = {};", self.weight.is_some())
    }
}

/// Works on all items in parallel, and merges the results along a tree that depends on their
/// number alone.
pub(crate) fn merge_in_order<T: Send, P: Partial>(
    items: &mut [T],
    work: &(impl Fn(&mut T) -> Result<P> + Sync),
) -> Result<P> {
    match items {
        [] => Err(no_rows()),
        [only] => work(only),
        _ => {
            let (earlier, later) = items.split_at_mut(items.len() / 2);
            let (earlier, later) = rayon::join(|| merge_in_order(earlier, work), || merge_in_order(later, work));
            Ok(earlier?.merge(later?))
        }
    }
}

fn no_rows() -> Error {
    Error::Internal("a pass over no rows".into())
}

/// Merges results that come one by one along the tree of [`merge_in_order`].
pub(crate) struct Merger<P> {
    /// For each result that is to come, from the last: how many merges it completes.
    merges: Vec<usize>,
    waiting: Vec<P>,
}

impl<P: Partial> Merger<P> {
    pub fn new(count: usize) -> Self {
        fn list(count: usize, completed: usize, merges: &mut Vec<usize>) {
            if count > 1 {
                list(count - count / 2, completed + 1, merges);
                list(count / 2, 0, merges);
            } else {
                merges.push(completed);
            }
        }
        let mut merges = Vec::new();
        list(count, 0, &mut merges);
        Merger { merges, waiting: Vec::new() }
    }

    pub fn push(&mut self, partial: P) {
        let earlier = self.waiting.split_off(self.waiting.len() - self.merges.pop().unwrap_or(0));
        self.waiting.push(earlier.into_iter().rfold(partial, |later, earlier| earlier.merge(later)));
    }

    pub fn finish(mut self) -> Result<P> {
        self.waiting.pop().ok_or_else(no_rows)
    }
}

pub(crate) fn add_to(sums: &mut [f64], more: &[f64]) {
    sums.iter_mut().zip(more).for_each(|(sum, x)| *sum += x);
}

/// Adds up the blocks' partial results, each of `width` numbers, and downloads the total.
fn sum_partials(gpu: &Gpu, partials: &Buffer, width: usize) -> Result<Vec<f64>> {
    const COLUMNS: usize = 16;
    const THREADS: usize = 512;
    let total = gpu.allocate(width * 8)?;
    let kernel = gpu.kernel(source!("sum_partials.cu"), "", c"sum_partials")?;
    let count = partials.bytes() / total.bytes();
    let arguments = [partials.address(), count as u64, width as u64, total.address()];
    // SAFETY: both buffers have the sizes that the arguments state.
    unsafe { gpu.launch(kernel, Grid::new(width.div_ceil(COLUMNS), THREADS), &arguments)? };
    gpu.get(&total)
}

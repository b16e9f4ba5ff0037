//! Weighted sums of features for each of some numbered groups, such as classes or categories.

use arrow::array::AsArray;
use arrow::datatypes::Int32Type;
use serde::{Deserialize, Serialize};

use super::{Block, Features, Partial, Pass, add_to, sum_partials};
use crate::Result;
use crate::column::Batch;
use crate::dataset::Shard;
use crate::gpu::{Gpu, Grid, source};
use crate::program::Functions;
use crate::relational::{Site, sums_by_number};
use crate::simd::{LANES, Real, sum_lanes, vectorized, with_real};
use crate::sparse::{Factors, SparseInput, SparseRows, sums_on_gpu};

/// Up to this many groups, a masked sum for each is quicker than adding each value to its own.
const FEW_GROUPS: usize = 6;
/// Up to this many, each of the GPU's threads has its own sums. More are GROUP BY's.
const MOST_PRIVATE_GROUPS: usize = 64;
const THREADS: usize = 128;
/// The rows that a block loads at once.
const STEP_ROWS: usize = 2048;
const BLOCKS_PER_MULTIPROCESSOR: usize = 32;

/// Each list has a number for each group.
#[derive(Debug, Serialize, Deserialize)]
pub struct Totals {
    pub weights: Vec<f64>,
    pub features: Vec<Vec<f64>>,
    /// For each sparse column, such a list for each index in turn.
    pub sparse: Vec<Vec<f64>>,
}

impl Partial for Totals {
    fn merge(mut self, later: Self) -> Self {
        add_to(&mut self.weights, &later.weights);
        let pairs = self.features.iter_mut().zip(&later.features).chain(self.sparse.iter_mut().zip(&later.sparse));
        pairs.for_each(|(sums, more)| add_to(sums, more));
        self
    }
}

/// The features, of which there may be none, are finite floats without NULLs.
#[derive(Serialize, Deserialize)]
pub struct GroupSums {
    pub features: Features,
    pub sparse: Vec<SparseInput>,
    /// An Int32 column without NULLs, whose values are below `count`.
    pub groups: usize,
    pub count: usize,
}

#[inline(always)]
fn weighted_sum<T: Real>(values: &[T], weights: &[f64]) -> f64 {
    let ((values, rest), (weights, last_weights)) = (values.as_chunks::<LANES>(), weights.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (values, weights) in values.iter().zip(weights) {
        lanes = std::array::from_fn(|lane| weights[lane].mul_add(values[lane].into(), lanes[lane]));
    }
    rest.iter().zip(last_weights).fold(sum_lanes(lanes), |sum, (&x, weight)| weight.mul_add(x.into(), sum))
}

impl GroupSums {
    /// As [`sums_by_number`].
    fn private_sums(&self, Site { gpu, functions }: Site, batch: &Batch) -> Result<Vec<Vec<f64>>> {
        let (loader, width) = (self.features.loader(gpu, functions, batch)?, self.features.width() + 1);
        let ranges = (gpu.properties().multiprocessors * BLOCKS_PER_MULTIPROCESSOR / width).max(1);
        let range_rows = batch.rows.div_ceil(ranges).next_multiple_of(STEP_ROWS);
        let blocks = batch.rows.div_ceil(range_rows) * width;
        let partials = gpu.allocate(blocks * self.count * 8)?;
        let kernel = loader.kernel(source!("group_sums.cu"), &self.features.weighted_setting(), c"group_sums")?;
        let (numbers, weights) =
            (batch.columns[self.groups].device()?.values.address(), self.features.weights_address(batch)?);
        let arguments = [numbers, self.count as u64, weights, range_rows as u64, partials.address()];
        let grid = Grid { blocks, threads: THREADS, shared_bytes: self.count * THREADS * 8 };
        // SAFETY: each block has a result for each group, and the rows' groups are below the count.
        unsafe { loader.launch(kernel, grid, &loader.whole(), &arguments)? };
        Ok(sum_partials(gpu, &partials, width * self.count)?.chunks(self.count).map(<[f64]>::to_vec).collect())
    }

    fn add_block(&self, block: &Block, groups: &[i32], totals: &mut Totals) {
        let weights = block.weights.map_or_else(|| vec![1.0; groups.len()], <[f64]>::to_vec);
        let rows = || groups.iter().map(|&group| group as usize).zip(&weights);
        rows().for_each(|(group, weight)| totals.weights[group] += weight);
        let mask = |own: usize| Vec::from_iter(rows().map(|(group, &weight)| if group == own { weight } else { 0.0 }));
        let masks = Vec::from_iter(
            (0..self.count).take_while(|_| self.count <= FEW_GROUPS && !block.columns.is_empty()).map(mask),
        );
        for (column, sums) in block.columns.iter().zip(&mut totals.features) {
            with_real!(column.data_type(), T => {
                let values = T::slice(column);
                for (sum, mask) in sums.iter_mut().zip(&masks) {
                    *sum += vectorized!(weighted_sum(values, mask));
                }
                if masks.is_empty() {
                    rows().zip(values).for_each(|((group, weight), &x)| sums[group] += weight * Into::<f64>::into(x));
                }
            });
        }
    }
}

impl Pass for GroupSums {
    type Partial = Totals;

    fn columns_read(&self) -> Vec<usize> {
        self.features.columns_read(self.sparse.iter().map(|input| input.column).chain([self.groups]))
    }

    fn on_cpu(&self, functions: &dyn Functions, shard: &mut Shard) -> Result<Totals> {
        let (batch, zeros) = (&shard.batch, |lists: usize| vec![0.0; lists * self.count]);
        let groups = batch.columns[self.groups].host()?.as_primitive::<Int32Type>().values();
        let rows_of = |input: &SparseInput| SparseRows::of(batch.columns[input.column].host()?);
        let sparse: Vec<SparseRows> = self.sparse.iter().map(rows_of).collect::<Result<_>>()?;
        let zero = || Totals {
            weights: zeros(1),
            features: vec![zeros(1); self.features.width()],
            sparse: self.sparse.iter().map(|input| zeros(input.width)).collect(),
        };
        let run_rows = self.count * (2 + self.sparse.iter().map(|input| input.width / 4).sum::<usize>());
        self.features.fold_blocks(functions, batch, run_rows, zero, |totals, block| {
            self.add_block(&block, &groups[block.rows.clone()], totals);
            for ((rows, input), sums) in sparse.iter().zip(&self.sparse).zip(&mut totals.sparse) {
                for (at, row) in block.rows.clone().enumerate() {
                    let weight = block.weights.map_or(1.0, |weights| weights[at]);
                    let own = &mut sums[groups[row] as usize..];
                    rows.read(row, input.reading, input.width)
                        .for_each(|(index, value)| own[index * self.count] += value * weight);
                }
            }
        })
    }

    fn on_gpu(&self, gpu: &Gpu, functions: &dyn Functions, shard: &mut Shard) -> Result<Totals> {
        let (batch, groups) = (&shard.batch, shard.batch.columns[self.groups].device()?);
        let mut features = match self.count <= MOST_PRIVATE_GROUPS && self.features.width() > 0 {
            true => self.private_sums(Site { gpu, functions }, batch)?,
            false => sums_by_number(Site { gpu, functions }, &self.features, batch, groups, self.count)?,
        };
        let sums = |input: &SparseInput| {
            let own =
                Factors::OwnGroup { groups: groups.values.address(), weights: self.features.weights_address(batch)? };
            let column = (batch.columns[input.column].device()?, batch.rows);
            // SAFETY: all are columns of the batch, and the groups are below the count.
            unsafe { sums_on_gpu(gpu, column, (input.reading, input.width), own, self.count) }
        };
        let sparse = self.sparse.iter().map(sums).collect::<Result<_>>()?;
        Ok(Totals { weights: features.pop().unwrap_or_default(), features, sparse })
    }
}

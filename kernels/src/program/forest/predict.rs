//! Sums a forest's leaves. On both devices a leaf leads to itself, so that several walks go on in
//! step, without a branch, until all have arrived.

use std::sync::OnceLock;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use num_traits::Float;
use rayon::prelude::*;

use super::{FLAG_BITS, Forest, IS_CATEGORICAL, MISSING_GOES_RIGHT, is_in_set, single_below};
use crate::Result;
use crate::column::{Column, DeviceColumn};
use crate::gpu::{Gpu, Grid, source};
use crate::program::loader::Loader;
use crate::simd::{Real, vectorized};

/// The CPU walks this many rows in step, whose places stay in registers.
const WALKS: usize = 8;
/// One row finds most nodes outside L1, and more walks hide the wait.
const TREES_IN_STEP: usize = 16;
/// It takes a tile of rows through one tree after another, so that both stay in cache.
const TILE_ROWS: usize = 64;
/// Near the root it is quicker to put each test to a whole tile, in vectors, than to walk.
const SWEPT_NODES: u32 = 31;
const LEAST_SWEPT_ROWS: usize = 16;
/// Whether all walks have arrived is asked only every so many levels.
const LEVELS_BETWEEN_CHECKS: usize = 4;

const THREADS: usize = 512;
/// Leaves room for a few blocks on a multiprocessor, and for the nodes in its L1.
const TILE_BYTES: usize = 64 << 10;
const LEAST_TILE_ROWS: usize = 4;
const MOST_TILE_BYTES: usize = 92 << 10;

/// A tile has each feature twice, with a missing value below all others and above them, and a node
/// reads the copy that sends it the right way.
#[derive(Clone, Copy)]
struct HostNode<T> {
    threshold: T,
    /// Where the copy starts in a tile. The low bit marks a categorical test.
    copy: u32,
    left: u32,
}

#[inline(always)]
fn both_copies<T: Real>(x: T) -> [T; 2] {
    if Float::is_nan(x) { [Float::neg_infinity(), Float::infinity()] } else { [x, x] }
}

struct HostNodes<T> {
    nodes: Vec<HostNode<T>>,
    /// Below each node, how long the longest walk is.
    heights: Vec<u16>,
    /// By each tree's root, what [`HostNodes::top`] says.
    tops: NodeTops,
}

type NodeTops = std::collections::HashMap<u32, (usize, usize), ahash::RandomState>;

/// Each form of the nodes is made when it is first needed.
#[derive(Default)]
pub(super) struct Compiled {
    singles: OnceLock<HostNodes<f32>>,
    doubles: OnceLock<HostNodes<f64>>,
    /// `None` if a node does not fit in eight bytes.
    narrow: OnceLock<Option<Vec<[u32; 2]>>>,
    wide: OnceLock<Vec<[u64; 2]>>,
}

impl<T: Real> HostNodes<T> {
    #[inline(always)]
    fn is_swept(node: &HostNode<T>, root: u32, id: u32) -> bool {
        node.left > id && node.left - root < u8::MAX.into() && node.copy & 1 == 0
    }

    /// Where a sweep ends below `id`, and how many levels it leaves.
    fn top(&self, root: u32, id: u32) -> (usize, usize) {
        let node = &self.nodes[id as usize];
        if id - root >= SWEPT_NODES || !Self::is_swept(node, root, id) {
            return (0, self.heights[id as usize].into());
        }
        let [left, right] = [0, 1].map(|side| self.top(root, node.left + side));
        (left.0.max(right.0).max(id as usize + 1), left.1.max(right.1))
    }

    /// Where each row is after the nodes from `root` to `end`. A child comes after its parent.
    #[inline(always)]
    fn sweep(&self, root: u32, end: usize, tile: &[T]) -> [u32; TILE_ROWS] {
        // Counted from the root, a place fits in a byte, and all of them in a vector or two.
        let mut places = [0u8; TILE_ROWS];
        for (node, own) in self.nodes[root as usize..end.max(root as usize)].iter().zip(0..) {
            if Self::is_swept(node, root, root + u32::from(own)) {
                let (values, left) = (&tile[node.copy as usize..][..TILE_ROWS], (node.left - root) as u8);
                let next: [u8; TILE_ROWS] = std::array::from_fn(|row| left + u8::from(values[row] > node.threshold));
                places = std::array::from_fn(|row| {
                    std::hint::select_unpredictable(places[row] == own, next[row], places[row])
                });
            }
        }
        places.map(|place| root + u32::from(place))
    }
}

impl Forest {
    fn host_nodes<T: Real>(&self, threshold: fn(f64) -> T) -> HostNodes<T> {
        let node = |id: usize| match (self.tests[id], self.lefts[id]) {
            (_, 0) => HostNode { threshold: <T as Float>::infinity(), copy: 0, left: id as u32 },
            (test, left) => {
                let copy = (2 * (test >> FLAG_BITS) + (test & MISSING_GOES_RIGHT)) * TILE_ROWS as u32;
                let threshold = Float::max(threshold(self.values[id]), <T as Float>::min_value());
                HostNode { threshold, copy: copy | u32::from(test & IS_CATEGORICAL != 0), left }
            }
        };
        let mut heights = vec![0; self.tests.len()];
        for (id, &left) in self.lefts.iter().enumerate().rev().filter(|(_, left)| **left > 0) {
            heights[id] = 1 + heights[left as usize].max(heights[left as usize + 1]);
        }
        let mut trees =
            HostNodes { nodes: (0..self.tests.len()).map(node).collect(), heights, tops: NodeTops::default() };
        trees.tops = self.groups.iter().flatten().map(|&root| (root, trees.top(root, root))).collect();
        trees
    }

    fn singles(&self) -> &HostNodes<f32> {
        self.compiled.singles.get_or_init(|| self.host_nodes(single_below))
    }

    fn doubles(&self) -> &HostNodes<f64> {
        self.compiled.doubles.get_or_init(|| self.host_nodes(|threshold| threshold))
    }

    pub(in crate::program) fn on_cpu(&self, inputs: &[ArrayRef]) -> Vec<ArrayRef> {
        assert_eq!(inputs.len(), self.features);
        let sums = match *inputs[0].data_type() == DataType::Float32 {
            true => self.sums(self.singles(), inputs),
            false => self.sums(self.doubles(), inputs),
        };
        let finish = |(sums, base): (Vec<f64>, &f64)| {
            f64::array(sums.into_iter().map(|sum| base + sum / self.divisor).collect(), None)
        };
        sums.into_iter().zip(&self.bases).map(finish).collect()
    }

    /// The outputs for one row of floats of type `real`.
    pub(in crate::program) fn of_row(&self, real: &DataType, row: impl Iterator<Item = f64>) -> Vec<f64> {
        let mut sums = match *real == DataType::Float32 {
            true => self.sums_of_row(self.singles(), row),
            false => self.sums_of_row(self.doubles(), row),
        };
        sums.iter_mut().zip(&self.bases).for_each(|(sum, base)| *sum = base + *sum / self.divisor);
        sums
    }

    /// With only one row, it is several trees that are walked in step.
    fn sums_of_row<T: Real>(&self, trees: &HostNodes<T>, row: impl Iterator<Item = f64>) -> Vec<f64> {
        let copies: Vec<[T; 2]> = row.map(|x| both_copies(T::of(x))).collect();
        assert_eq!(copies.len(), self.features);
        let (copies, mut sums) = (copies.as_flattened(), vec![0.0; self.bases.len()]);
        // SAFETY: `check` or `add_tree` has seen that each node's feature exists.
        let read = |_, copy: usize| unsafe { *copies.get_unchecked(copy / TILE_ROWS) };
        for (roots, sums) in self.groups.iter().zip(sums.chunks_mut(self.leaf_width)) {
            for roots in roots.chunks(TREES_IN_STEP) {
                let mut places: [u32; TREES_IN_STEP] = std::array::from_fn(|tree| roots[tree.min(roots.len() - 1)]);
                let levels = roots.iter().map(|&root| trees.heights[root as usize]).max().map_or(0, usize::from);
                match self.sets.is_empty() {
                    true => self.walk::<T, false, _>(trees, &mut places, levels, read),
                    false => self.walk::<T, true, _>(trees, &mut places, levels, read),
                }
                for (position, sum) in sums.iter_mut().enumerate() {
                    let leaves = places[..roots.len()].iter();
                    *sum = leaves.fold(*sum, |sum, &leaf| sum + self.leaf_value(leaf as usize, position));
                }
            }
        }
        sums
    }

    fn sums<T: Real>(&self, trees: &HostNodes<T>, inputs: &[ArrayRef]) -> Vec<Vec<f64>> {
        /// A run of trees with about this many nodes stays in L2 while all of a block's tiles pass.
        const RUN_NODES: u32 = 1 << 15;
        let (rows, tile_values) = (inputs[0].len(), 2 * self.features * TILE_ROWS);
        let mut tiles = vec![T::of(0.0); rows.div_ceil(TILE_ROWS) * tile_values];
        for (feature, input) in inputs.iter().enumerate() {
            for (tile, values) in tiles.chunks_mut(tile_values).zip(T::slice(input).chunks(TILE_ROWS)) {
                let (low, high) = tile[2 * feature * TILE_ROWS..].split_at_mut(TILE_ROWS);
                for ((low, high), &x) in low.iter_mut().zip(high).zip(values) {
                    [*low, *high] = both_copies(x);
                }
            }
        }
        let mut sums = vec![vec![0.0; rows]; self.bases.len()];
        for (roots, sums) in self.groups.iter().zip(sums.chunks_mut(self.leaf_width)) {
            for run in roots.chunk_by(|a, b| a / RUN_NODES == b / RUN_NODES) {
                let top = |root: u32| {
                    if rows < LEAST_SWEPT_ROWS { (0, trees.heights[root as usize].into()) } else { trees.tops[&root] }
                };
                let tops: Vec<_> = run.iter().map(|&root| (root, top(root))).collect();
                for (first, tile) in (0..).step_by(TILE_ROWS).zip(tiles.chunks(tile_values)) {
                    for &(root, (end, levels)) in &tops {
                        let mut places = vectorized!(trees.sweep(root, end, tile));
                        let walks = places.as_chunks_mut().0.iter_mut().take((rows - first).div_ceil(WALKS));
                        for (row, places) in (0..).step_by(WALKS).zip(walks) {
                            let tile = &tile[row..];
                            // SAFETY: each node's feature exists, and a tile has a multiple of `WALKS` rows.
                            let read = |row: usize, copy: usize| unsafe { *tile.get_unchecked(copy + row) };
                            match self.sets.is_empty() {
                                true => self.walk::<T, false, WALKS>(trees, places, levels, read),
                                false => self.walk::<T, true, WALKS>(trees, places, levels, read),
                            }
                        }
                        self.add_leaves(&places, first, sums);
                    }
                }
            }
        }
        sums
    }

    fn add_leaves(&self, leaves: &[u32], first_row: usize, sums: &mut [Vec<f64>]) {
        if let [sums] = sums {
            return sums[first_row..]
                .iter_mut()
                .zip(leaves)
                .for_each(|(sum, &leaf)| *sum += self.values[leaf as usize]);
        }
        for (position, sums) in sums.iter_mut().enumerate() {
            for (sum, &leaf) in sums[first_row..].iter_mut().zip(leaves) {
                *sum += self.leaf_value(leaf as usize, position);
            }
        }
    }

    /// Takes walks on to their leaves, which are at most `levels` away. `read` gives a walk's value
    /// of the copy that starts at some place in a tile.
    #[inline(always)]
    fn walk<T: Real, const HAS_SETS: bool, const COUNT: usize>(
        &self,
        trees: &HostNodes<T>,
        reached: &mut [u32; COUNT],
        mut levels: usize,
        read: impl Fn(usize, usize) -> T,
    ) {
        let mut places = reached.map(|place| place as usize);
        while levels > 0 {
            for _ in 0..levels.min(LEVELS_BETWEEN_CHECKS) {
                for (walk, place) in places.iter_mut().enumerate() {
                    // SAFETY: `check` or `add_tree` has seen that children exist.
                    let node = unsafe { *trees.nodes.get_unchecked(*place) };
                    let copy = if HAS_SETS { node.copy & !1 } else { node.copy };
                    let x = read(walk, copy as usize);
                    let goes_right = match HAS_SETS && node.copy & 1 == 1 && Float::is_finite(x) {
                        true => !is_in_set(&self.sets, self.values[*place] as usize, x.into()),
                        false => x > node.threshold,
                    };
                    *place = node.left as usize + usize::from(goes_right);
                }
            }
            levels = levels.saturating_sub(LEVELS_BETWEEN_CHECKS);
            if levels > LEVELS_BETWEEN_CHECKS {
                levels = places.iter().map(|&place| trees.heights[place]).max().map_or(0, usize::from);
            }
        }
        *reached = places.map(|place| place as u32);
    }

    pub(in crate::program) fn gpu_obstacle(&self, real: &DataType) -> Option<String> {
        let most = MOST_TILE_BYTES / LEAST_TILE_ROWS / real.primitive_width()?;
        (self.features > most).then(|| format!("trees over more than {most} {real} features"))
    }

    /// A node's test, its step, and its threshold or the start of its set.
    fn device_node(&self, id: usize) -> (u32, u32, Result<f64, u32>) {
        match (self.tests[id], self.lefts[id]) {
            (_, 0) => (0, 0, Ok(f64::INFINITY)),
            (test, left) if test & IS_CATEGORICAL == 0 => (test, left - id as u32, Ok(self.values[id])),
            (test, left) => (test, left - id as u32, Err(self.values[id] as u32)),
        }
    }

    pub(in crate::program) fn on_gpu(&self, gpu: &Gpu, features: &Loader) -> Result<Vec<Column>> {
        let (real, rows, ids) =
            (features.real(), features.rows(), || (0..self.tests.len()).into_par_iter().with_min_len(1 << 14));
        let test_bits = self.features.next_power_of_two().ilog2() + FLAG_BITS;
        let narrow = |id| {
            let (test, step, value) = self.device_node(id);
            (step.leading_zeros() >= test_bits)
                .then(|| [value.map_or_else(|set| set, |x| single_below(x).to_bits()), step << test_bits | test])
        };
        let wide = |id| {
            let (test, step, value) = self.device_node(id);
            [value.map_or_else(u64::from, f64::to_bits), u64::from(step) << 32 | u64::from(test)]
        };
        let narrow = (real == DataType::Float32)
            .then(|| self.compiled.narrow.get_or_init(|| ids().map(narrow).collect()).as_ref())
            .flatten();
        let nodes = match narrow {
            Some(nodes) => gpu.put(nodes)?,
            None => gpu.put(self.compiled.wide.get_or_init(|| ids().map(wide).collect()))?,
        };

        let columns: Vec<DeviceColumn> = self
            .bases
            .iter()
            .map(|_| DeviceColumn::allocate(gpu, &DataType::Float64, rows, false))
            .collect::<Result<_>>()?;
        let outputs: Vec<[u64; 2]> =
            columns.iter().zip(&self.bases).map(|(column, base)| [column.values.address(), base.to_bits()]).collect();
        let ends = self.groups.iter().scan(0, |end, roots| {
            *end += roots.len() as u32;
            Some(*end)
        });
        let starts: Vec<u32> = [0].into_iter().chain(ends).collect();
        let tables = [
            nodes,
            gpu.put(&self.values)?,
            gpu.put(&self.leaves)?,
            gpu.put(&self.sets)?,
            gpu.put(&self.groups.concat())?,
            gpu.put(&starts)?,
        ];
        let outputs = gpu.put(&outputs)?;

        let row_bytes = self.features * real.primitive_width().unwrap_or(8);
        let tile_rows = 1 << (TILE_BYTES / row_bytes).clamp(LEAST_TILE_ROWS, THREADS).ilog2();
        let settings = format!(
            "constexpr int ROWS = {tile_rows}, THREADS = {THREADS}, TEST_BITS = {test_bits}, LEAF_WIDTH = {};\n\
             constexpr bool HAS_SETS = {}, IS_NARROW = {};",
            self.leaf_width,
            !self.sets.is_empty(),
            narrow.is_some()
        );
        let kernel = features.kernel(source!("predict.cu"), &settings, c"predict")?;
        let mut arguments: Vec<u64> = tables.iter().map(|table| table.address()).collect();
        arguments.extend([self.groups.len() as u64, outputs.address(), self.divisor.to_bits()]);
        let grid = Grid { shared_bytes: tile_rows * row_bytes, ..Grid::new(rows.div_ceil(tile_rows), THREADS) };
        // SAFETY: the tables are those of sound trees, the tile has all features, and each output holds `rows`.
        unsafe { features.launch(kernel, grid, &features.whole(), &arguments)? };
        Ok(columns.into_iter().map(Column::Device).collect())
    }
}

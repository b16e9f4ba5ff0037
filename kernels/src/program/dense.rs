//! Operations that set a row's features against every row of a small matrix: projections,
//! margins and distances.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array};
use arrow::datatypes::DataType;
use num_traits::Float;
use serde::{Deserialize, Serialize};

use super::Cell;
use super::loader::Loader;
use crate::Result;
use crate::column::{Column, DeviceColumn};
use crate::gpu::{Gpu, Grid, source};
use crate::simd::{LANES, Real, exp_of_negative, has_many_registers, vectorized, with_real};

/// Rows and matrix rows whose sums the CPU keeps in registers.
const CPU_ROWS: usize = 32;
const CPU_TILE: usize = 4;
/// Chunks of those rows are gathered this many at a time, since memory is slow to give short runs.
const CPU_CHUNKS: usize = 4;
const THREADS: usize = 128;
/// A GPU thread keeps this many bytes of sums for each of its four rows.
const GPU_TILE_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DenseKind {
    /// For each matrix row, its dot product with the features plus its bias.
    Linear,
    /// The softmax of `Linear`, then the Int32 position of the greatest.
    Softmax,
    /// `Linear`, then the Int32 position of the greatest. The first wins a tie.
    Greatest,
    /// For each matrix row, its squared distance from the features.
    Distances,
    /// The Int32 position of the least of `Distances`, then that distance. The first wins a tie.
    Nearest,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dense {
    pub kind: DenseKind,
    pub rows: Vec<Vec<f64>>,
    /// One for each row; missing ones are 0.
    pub bias: Vec<f64>,
}

impl Dense {
    pub fn unbiased(kind: DenseKind, rows: Vec<Vec<f64>>) -> Dense {
        let bias = Vec::new();
        Dense { kind, rows, bias }
    }

    /// The part that multiplies these features. The first part has the bias.
    pub(crate) fn part(&self, features: std::ops::Range<usize>) -> Dense {
        let bias = if features.start == 0 { self.bias.clone() } else { Vec::new() };
        Dense { kind: self.kind, rows: self.rows.iter().map(|row| row[features.clone()].to_vec()).collect(), bias }
    }

    pub(super) fn output_types(&self, real: &DataType) -> Vec<DataType> {
        let each = vec![real.clone(); self.rows.len()];
        match self.kind {
            DenseKind::Linear | DenseKind::Distances => each,
            DenseKind::Softmax | DenseKind::Greatest => [each, vec![DataType::Int32]].concat(),
            DenseKind::Nearest => vec![DataType::Int32, real.clone()],
        }
    }

    /// The matrix in tiles of `tile` rows: for each tile its biases, then its weights for each
    /// feature in turn.
    pub(crate) fn tiled<T: Real>(&self, tile: usize) -> Vec<T> {
        let width = self.rows[0].len() + 1;
        let mut tiled = vec![T::of(0.0); self.rows.len().next_multiple_of(tile) * width];
        for (index, row) in self.rows.iter().enumerate() {
            let bias = self.bias.get(index).unwrap_or(&0.0);
            let places = tiled[index / tile * tile * width + index % tile..].iter_mut();
            for (place, &value) in places.step_by(tile).zip([bias].into_iter().chain(row)) {
                *place = T::of(value);
            }
        }
        tiled
    }

    pub(super) fn on_cpu(&self, inputs: &[ArrayRef]) -> Vec<ArrayRef> {
        with_real!(inputs[0].data_type(), T => {
            let inputs: Vec<&[T]> = inputs.iter().map(T::slice).collect();
            let (mut columns, positions) = match self.kind {
                DenseKind::Linear => (self.sums::<T, false>(&inputs), None),
                DenseKind::Distances => (self.sums::<T, true>(&inputs), None),
                DenseKind::Softmax | DenseKind::Greatest => {
                    let mut sums = self.sums::<T, false>(&inputs);
                    let positions =
                        vectorized!(classify(self.kind, &mut sums));
                    (sums, Some(positions))
                }
                DenseKind::Nearest => {
                    let (positions, distances) = nearest(self, &inputs);
                    return vec![Arc::new(Int32Array::from(positions)), T::array(distances, None)];
                }
            };
            let reals = columns.drain(..).map(|column| T::array(column, None));
            let positions = positions.map(|p| Arc::new(Int32Array::from(p)) as ArrayRef);
            reals.chain(positions).collect()
        })
    }

    pub(crate) fn sums<T: Real, const SQUARES: bool>(&self, inputs: &[&[T]]) -> Vec<Vec<T>> {
        let rows = inputs[0].len();
        let room = || Vec::with_capacity(rows.next_multiple_of(CPU_ROWS));
        let mut columns: Vec<Vec<T>> = self.rows.iter().map(|_| room()).collect();
        vectorized!(self.sweep::<T, SQUARES>(
            inputs,
            #[inline(always)]
            |_, index, sums| columns[index].extend_from_slice(sums),
        ));
        columns.iter_mut().for_each(|column| column.truncate(rows));
        columns
    }

    /// Gives `sink` each chunk's number, each matrix row's index, and their sums.
    #[inline(always)]
    fn sweep<T: Real, const SQUARES: bool>(&self, inputs: &[&[T]], mut sink: impl FnMut(usize, usize, &[T; CPU_ROWS])) {
        let tiled = self.tiled::<T>(CPU_TILE);
        let tiles = tiled.as_chunks::<CPU_TILE>().0.chunks(inputs.len() + 1);
        // Columns lie a power of two apart and would evict one another from L1; a chunk does not.
        let (rows, width) = (inputs[0].len(), inputs.len());
        let mut chunks = vec![[T::of(0.0); CPU_ROWS]; CPU_CHUNKS * width];
        for first in (0..rows).step_by(CPU_CHUNKS * CPU_ROWS) {
            let end = rows.min(first + CPU_CHUNKS * CPU_ROWS);
            for (column, input) in inputs.iter().enumerate() {
                let (whole, rest) = input[first..end].as_chunks::<CPU_ROWS>();
                for (number, values) in whole.iter().enumerate() {
                    chunks[number * width + column] = *values;
                }
                if !rest.is_empty() {
                    chunks[whole.len() * width + column][..rest.len()].copy_from_slice(rest);
                }
            }
            for (position, chunk) in (first / CPU_ROWS..end.div_ceil(CPU_ROWS)).zip(chunks.chunks(width)) {
                for (number, tile) in tiles.clone().enumerate() {
                    let sums = tile_sums::<T, SQUARES>(chunk, tile);
                    for (index, sums) in (number * CPU_TILE..self.rows.len()).zip(&sums) {
                        sink(position, index, sums);
                    }
                }
            }
        }
    }

    pub(super) fn on_gpu(&self, gpu: &Gpu, features: &Loader) -> Result<Vec<Column>> {
        let (real, rows) = (features.real(), features.rows());
        let (tile, matrix) = with_real!(&real, T => {
            let tile = (self.rows.len().next_power_of_two()).min(GPU_TILE_BYTES / size_of::<T>());
            (tile, gpu.put(&self.tiled::<T>(tile))?)
        });
        let columns: Vec<DeviceColumn> = (self.output_types(&real).iter())
            .map(|data_type| DeviceColumn::allocate(gpu, data_type, rows, false))
            .collect::<Result<_>>()?;
        let addresses: Vec<u64> = columns.iter().map(|c| c.values.address()).collect();
        let addresses = gpu.put(&addresses)?;
        let settings = format!("#define KIND {:?}\nconstexpr int TILE = {tile};", self.kind);
        let kernel = features.kernel(source!("dense.cu"), &settings, c"dense")?;
        let arguments = [matrix.address(), features.width() as u64, self.rows.len() as u64, addresses.address()];
        let grid = Grid::new(rows.div_ceil(4 * THREADS), THREADS);
        // SAFETY: the matrix is padded to whole tiles, and each output holds `rows`.
        unsafe { features.launch(kernel, grid, &features.whole(), &arguments)? };
        Ok(columns.into_iter().map(Column::Device).collect())
    }
}

/// A [`Dense`] laid out for one row of features at a time: the lanes are matrix rows.
pub(super) struct DenseRow<T> {
    kind: DenseKind,
    rows: usize,
    tiled: Vec<T>,
}

impl<T: Real> DenseRow<T> {
    pub fn new(dense: &Dense) -> Self {
        DenseRow { kind: dense.kind, rows: dense.rows.len(), tiled: dense.tiled(LANES) }
    }

    #[inline(always)]
    fn sums<const SQUARES: bool>(&self, features: &[T]) -> Vec<T> {
        let mut all = Vec::with_capacity(self.rows.next_multiple_of(LANES));
        for tile in self.tiled.as_chunks::<LANES>().0.chunks(features.len() + 1) {
            let mut sums = tile[0];
            for (&x, weights) in features.iter().zip(&tile[1..]) {
                sums = std::array::from_fn(|lane| with_term::<T, SQUARES>(sums[lane], x, weights[lane]));
            }
            all.extend(sums);
        }
        all.truncate(self.rows);
        all
    }

    /// Appends the outputs.
    pub fn apply(&self, features: &[T], outputs: &mut Vec<Cell>) {
        let is_distance = matches!(self.kind, DenseKind::Distances | DenseKind::Nearest);
        let sums = vectorized!(if is_distance { self.sums::<true>(features) } else { self.sums::<false>(features) });
        let float = |value: T| Cell::Float(value.into());
        match self.kind {
            DenseKind::Linear | DenseKind::Distances => outputs.extend(sums.into_iter().map(float)),
            DenseKind::Softmax | DenseKind::Greatest => {
                let mut columns: Vec<[T; 1]> = sums.into_iter().map(|sum| [sum]).collect();
                let position = vectorized!(classify(self.kind, &mut columns))[0];
                outputs.extend(columns.into_iter().map(|[value]| float(value)).chain([Cell::Integer(position.into())]));
            }
            DenseKind::Nearest => {
                let closer = |best: (i64, T), next: (i64, T)| if next.1 < best.1 { next } else { best };
                let (position, least) = (0..).zip(sums).fold((0, <T as Float>::infinity()), closer);
                outputs.extend([Cell::Integer(position), float(least)]);
            }
        }
    }
}

#[inline(always)]
fn with_term<T: Real, const SQUARES: bool>(sum: T, x: T, weight: T) -> T {
    if SQUARES { Float::mul_add(x - weight, x - weight, sum) } else { Float::mul_add(x, weight, sum) }
}

#[inline(always)]
fn tile_sums<T: Real, const SQUARES: bool>(
    chunk: &[[T; CPU_ROWS]],
    tile: &[[T; CPU_TILE]],
) -> [[T; CPU_ROWS]; CPU_TILE] {
    match size_of::<T>() {
        _ if has_many_registers() => in_parts::<T, SQUARES, CPU_ROWS>(chunk, tile),
        4 => in_parts::<T, SQUARES, 16>(chunk, tile),
        _ => in_parts::<T, SQUARES, 8>(chunk, tile),
    }
}

/// It takes the chunk's rows `ROWS` at a time.
#[inline(always)]
fn in_parts<T: Real, const SQUARES: bool, const ROWS: usize>(
    chunk: &[[T; CPU_ROWS]],
    tile: &[[T; CPU_TILE]],
) -> [[T; CPU_ROWS]; CPU_TILE] {
    #[inline(always)]
    fn add<T: Real, const SQUARES: bool, const ROWS: usize>(sums: &mut [T; ROWS], x: &[T; ROWS], weight: T) {
        for row in 0..ROWS {
            sums[row] = with_term::<T, SQUARES>(sums[row], x[row], weight);
        }
    }
    let mut sums = [[T::of(0.0); CPU_ROWS]; CPU_TILE];
    for part in 0..CPU_ROWS / ROWS {
        // Four named arrays stay in registers, where an array of arrays would not.
        let [mut a, mut b, mut c, mut d] = tile[0].map(|bias| [bias; ROWS]);
        for (x, weights) in chunk.iter().zip(&tile[1..]) {
            let x = &x.as_chunks().0[part];
            add::<T, SQUARES, ROWS>(&mut a, x, weights[0]);
            add::<T, SQUARES, ROWS>(&mut b, x, weights[1]);
            add::<T, SQUARES, ROWS>(&mut c, x, weights[2]);
            add::<T, SQUARES, ROWS>(&mut d, x, weights[3]);
        }
        for (sums, own) in sums.iter_mut().zip([a, b, c, d]) {
            sums.as_chunks_mut().0[part] = own;
        }
    }
    sums
}

/// For each row, the nearest of `centres` and the squared distance to it.
pub(crate) fn nearest<T: Real>(centres: &Dense, inputs: &[&[T]]) -> (Vec<i32>, Vec<T>) {
    let rows = inputs[0].len();
    let mut positions = vec![[0; CPU_ROWS]; rows.div_ceil(CPU_ROWS)];
    let mut least = vec![[<T as Float>::infinity(); CPU_ROWS]; positions.len()];
    vectorized!(centres.sweep::<T, true>(
        inputs,
        #[inline(always)]
        |chunk, index, distances| {
            let (mut position, mut best) = (positions[chunk], least[chunk]);
            for row in 0..CPU_ROWS {
                let closer = distances[row] < best[row];
                position[row] = if closer { index as i32 } else { position[row] };
                best[row] = if closer { distances[row] } else { best[row] };
            }
            (positions[chunk], least[chunk]) = (position, best);
        },
    ));
    let (mut positions, mut least) = (positions.into_flattened(), least.into_flattened());
    positions.truncate(rows);
    least.truncate(rows);
    (positions, least)
}

/// The position of each row's greatest margin. A softmax also turns the margins into probabilities.
#[inline(always)]
fn classify<T: Real>(kind: DenseKind, margins: &mut [impl AsMut<[T]>]) -> Vec<i32> {
    let mut greatest = margins[0].as_mut().to_vec();
    let mut positions = vec![0; greatest.len()];
    for (class, column) in margins.iter_mut().enumerate() {
        for ((best, position), &mut margin) in greatest.iter_mut().zip(&mut positions).zip(column.as_mut()) {
            *position = if margin > *best { class as i32 } else { *position };
            *best = if margin > *best { margin } else { *best };
        }
    }
    if kind != DenseKind::Softmax {
        return positions;
    }
    let mut totals = vec![T::of(0.0); greatest.len()];
    for column in margins.iter_mut() {
        for ((value, total), &best) in column.as_mut().iter_mut().zip(&mut totals).zip(&greatest) {
            *value = T::of(exp_of_negative((*value - best).into()));
            *total += *value;
        }
    }
    for column in margins {
        for (value, &total) in column.as_mut().iter_mut().zip(&totals) {
            *value /= total;
        }
    }
    positions
}

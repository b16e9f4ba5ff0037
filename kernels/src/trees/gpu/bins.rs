//! Runs bins.cu.

use rayon::prelude::*;

use crate::column::Batch;
use crate::gpu::{Buffer, Gpu, Grid, Source, source};
use crate::program::loader::Loader;
use crate::program::{Functions, Program};
use crate::simd::{Real, with_real};
use crate::trees::{BINS, ready};
use crate::{Device, Result};

const SOURCE: Source = source!("bins.cu");
const THREADS: usize = 256;
const SORT_THREADS: usize = 1024;
const PANEL: usize = 64;
const TILE_ROWS: usize = 256;
const COPIED_ROWS: usize = 4096;

/// Writes each output from `to` on, `room` values apart, with infinity for NaN.
///
/// # Safety
/// There must be room for all the loader's rows at each of those places.
unsafe fn copy_outputs(outputs: &Loader, to: u64, room: usize) -> Result<()> {
    let grid = Grid::new(outputs.rows().div_ceil(COPIED_ROWS) * outputs.width(), THREADS);
    // SAFETY: the caller vouches for the room.
    unsafe {
        outputs.launch(
            outputs.kernel(SOURCE, "", c"copy_outputs")?,
            grid,
            &outputs.whole(),
            &[to, room as u64, f64::INFINITY.to_bits()],
        )
    }
}

pub fn sorted_values(
    gpu: &Gpu,
    functions: &dyn Functions,
    program: &Program,
    batches: &[Batch],
) -> Result<Vec<Vec<f64>>> {
    let (count, width) = (batches.iter().map(|batch| batch.rows).sum::<usize>(), program.outputs.len());
    let room = count.next_power_of_two();
    with_real!(program.output_type(0), T => {
        let (samples, mut first) = (gpu.allocate(width * room * size_of::<T>())?, 0);
        for batch in batches {
            let features = Loader::new(gpu, functions, program, batch)?;
            // SAFETY: each feature has room for the rows of all the batches.
            unsafe { copy_outputs(&features, samples.address() + (first * size_of::<T>()) as u64, room)? };
            first += batch.rows;
            if first == count {
                let (kernel, arguments) = (features.kernel(SOURCE, "", c"sort_samples")?, [samples.address(), count as u64, room as u64]);
                // SAFETY: as above.
                unsafe { gpu.launch(kernel, Grid::new(width, SORT_THREADS), &arguments)? };
            }
        }
        let present = |sorted: &[T]| sorted.iter().map(|&x| Into::<f64>::into(x)).take_while(|x| x.is_finite()).collect();
        Ok(gpu.get::<T>(&samples)?.par_chunks(room).map(present).collect())
    })
}

/// The bins of all rows; and their targets, followed by their weights if there are any.
pub fn fill(
    gpu: &Gpu,
    functions: &dyn Functions,
    programs @ [features, roles]: &[Program; 2],
    cuts: &[Vec<f64>],
    batches: Vec<Batch>,
    stride: usize,
) -> Result<(Buffer, Buffer)> {
    let rows: usize = batches.iter().map(|batch| batch.rows).sum();
    let (bins, copied) = (gpu.allocate(rows * stride)?, gpu.allocate(rows * roles.outputs.len() * 4)?);
    let padded = cuts.iter().flat_map(|cuts| cuts.iter().copied().chain(std::iter::repeat(f64::INFINITY)).take(BINS));
    let on_device = with_real!(features.output_type(0), T => gpu.put(&padded.map(T::of).collect::<Vec<_>>())?);
    let (panels, mut first) = (Vec::from_iter(Vec::from_iter(0..cuts.len()).chunks(PANEL).map(<[usize]>::to_vec)), 0);
    for batch in batches {
        let batch = ready(batch, programs, &Device::Gpu(gpu.clone()))?;
        let loader = Loader::new(gpu, functions, features, &batch)?;
        let grid = Grid::new(batch.rows.div_ceil(TILE_ROWS) * panels.len(), THREADS);
        let arguments =
            [on_device.address(), bins.address() + (first * stride) as u64, stride as u64, panels.len() as u64];
        // SAFETY: each feature has its cuts, and both buffers have room for the rows of all the batches.
        unsafe {
            loader.launch(loader.kernel(SOURCE, "", c"find_bins")?, grid, &panels, &arguments)?;
            copy_outputs(&Loader::new(gpu, functions, roles, &batch)?, copied.address() + 4 * first as u64, rows)?;
        }
        first += batch.rows;
    }
    Ok((bins, copied))
}

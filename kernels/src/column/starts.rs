//! Runs starts.cu.

use crate::Result;
use crate::gpu::{Buffer, Gpu, Grid, Source, source};

const SOURCE: Source = source!("starts.cu");
const THREADS: usize = 256;
const TILE: usize = 8 * THREADS;

pub(crate) struct Starts {
    /// For each count the u64 sum of those before it, and then the total.
    pub sums: Buffer,
    total: Buffer,
}

impl Starts {
    /// `counts` starts with `count` u32s.
    pub fn of(gpu: &Gpu, counts: &Buffer, count: usize) -> Result<Starts> {
        assert!(4 * count <= counts.bytes());
        let grid = Grid::new(count / TILE + 1, THREADS);
        let (tiles, sums, total) = (gpu.allocate(8 * grid.blocks)?, gpu.allocate(8 * (count + 1))?, gpu.allocate(8)?);
        let (of_tiles, of_totals) = (gpu.kernel(SOURCE, "", c"sum_tiles")?, gpu.kernel(SOURCE, "", c"sum_totals")?);
        // SAFETY: each block has its tile's word, and there is a sum for each count and one more.
        unsafe {
            gpu.launch(of_tiles, grid, &[count as u64, counts.address(), tiles.address(), 0])?;
            gpu.launch(of_totals, Grid::new(1, THREADS), &[grid.blocks as u64, tiles.address(), total.address()])?;
            gpu.launch(of_tiles, grid, &[count as u64, counts.address(), tiles.address(), sums.address()])?;
        }
        Ok(Starts { sums, total })
    }

    pub fn total(&self, gpu: &Gpu) -> Result<usize> {
        Ok(gpu.get::<u64>(&self.total)?[0] as usize)
    }
}

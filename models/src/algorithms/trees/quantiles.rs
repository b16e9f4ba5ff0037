//! Exact weighted quantiles of each leaf's residuals, found a byte at a time.

use warpframe_kernels::trees::{BINS, BinNode, ResidualCount, Sampling, TreeRows, residual_of_key};

use crate::Result;

#[derive(Clone, Copy)]
pub(super) struct Quantile {
    pub level: f64,
    /// Whether it is of the residuals' sizes.
    pub of_sizes: bool,
    /// Turns the rows' weights into integers.
    pub weight_scale: f64,
}

impl Quantile {
    /// For each leaf, the least residual at or below which lies `level` of its weight.
    pub fn of_leaves(
        &self,
        rows: &mut dyn TreeRows,
        tree: &[BinNode],
        sampling: &Option<Sampling>,
    ) -> Result<Vec<f32>> {
        let (Quantile { level, of_sizes, weight_scale }, leaves) = (*self, tree.len().div_ceil(2));
        let (tree, prefixes, sampling) = (tree.to_vec(), vec![0; leaves], sampling.clone());
        let mut count = ResidualCount { tree, prefixes, known_bytes: 0, of_sizes, weight_scale, sampling };
        let mut wanted = vec![0; leaves];
        while count.known_bytes < 4 {
            let weights = rows.count_residuals(&count)?;
            for ((prefix, wanted), weights) in count.prefixes.iter_mut().zip(&mut wanted).zip(weights.chunks(BINS)) {
                if count.known_bytes == 0 {
                    *wanted = ((level * weights.iter().sum::<u64>() as f64).ceil() as u64).max(1);
                }
                let mut byte = 0;
                while byte + 1 < BINS && weights[byte] < *wanted {
                    (*wanted, byte) = (*wanted - weights[byte], byte + 1);
                }
                *prefix = *prefix << 8 | byte as u32;
            }
            count.known_bytes += 1;
        }
        Ok(count.prefixes.into_iter().map(residual_of_key).collect())
    }

    pub fn of_all(&self, rows: &mut dyn TreeRows) -> Result<f32> {
        Ok(self.of_leaves(rows, &[BinNode::default()], &None)?[0])
    }
}

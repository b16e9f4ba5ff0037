//! Each feature's share in one output of a forest. See [`super::shap_steps`] for the method.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::shap_steps::{
    CASES, ENTER, GOES_LEFT, GOES_RIGHT, HAS_FAILED, MOST_PATH_FEATURES, NO_ANCESTOR, Steps, gauss_points,
};
use super::{FLAG_BITS, Forest, IS_CATEGORICAL, MISSING_GOES_RIGHT, is_in_set};
use crate::column::{Column, DeviceColumn};
use crate::gpu::{Gpu, Grid, source};
use crate::program::codegen::c_type;
use crate::simd::{Real, vectorized, with_real};
use crate::{Error, Result};

/// The CPU takes this many rows through each step, as the lanes of its vectors.
const LANES: usize = 32;
const THREADS: usize = 128;
/// About how many bytes of steps one launch takes. The next ones are made while it runs.
const LAUNCH_BYTES: usize = 4 << 20;

/// It has an output for each of the forest's features.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub(in crate::program) forest: Arc<Forest>,
    output: usize,
}

impl Explanation {
    pub fn new(forest: Arc<Forest>, output: usize) -> Result<Explanation> {
        let refuse = |why: String| Err(Error::Data(format!("shap cannot explain this model: {why}")));
        match forest.shape().features {
            _ if !forest.has_covers() => refuse("its file does not say how many rows reached each node".into()),
            most if most > MOST_PATH_FEATURES => {
                refuse(format!("a path tests {most} features, and the limit is {MOST_PATH_FEATURES}"))
            }
            _ => Ok(Explanation { forest, output }),
        }
    }

    /// The trees, and the position in their leaves.
    fn trees(&self) -> (&[u32], usize) {
        (&self.forest.groups[self.output / self.forest.leaf_width], self.output % self.forest.leaf_width)
    }

    /// The output's mean over the training rows, to which the shares add.
    pub fn base(&self) -> f64 {
        let (Explanation { forest, output }, (roots, position)) = (self, self.trees());
        forest.bases[*output]
            + roots.iter().map(|&root| forest.expected(root as usize, position)).sum::<f64>() / forest.divisor
    }

    fn points(&self) -> Vec<(f64, f64)> {
        gauss_points(self.forest.shape().features.div_ceil(2))
    }

    pub(in crate::program) fn on_cpu(&self, inputs: &[ArrayRef]) -> Vec<ArrayRef> {
        let (rows, width, (roots, position), points) = (inputs[0].len(), inputs.len(), self.trees(), self.points());
        let mut tiles = vec![[0.0; LANES]; rows.div_ceil(LANES) * width];
        for (feature, input) in inputs.iter().enumerate() {
            with_real!(input.data_type(), T => T::slice(input).iter().enumerate().for_each(|(row, &x)| {
                tiles[row / LANES * width + feature][row % LANES] = Into::<f64>::into(x);
            }));
        }
        let mut shares = vec![[0.0; LANES]; tiles.len()];
        for &root in roots {
            let steps = self.forest.steps(root, position, &points);
            for (tile, shares) in tiles.chunks(width).zip(shares.chunks_mut(width)) {
                vectorized!(self.take_steps(&steps, points.len(), tile, shares));
            }
        }
        let column = |feature: usize| {
            f64::array(shares[feature..].iter().step_by(width).flatten().copied().take(rows).collect(), None)
        };
        (0..width).map(column).collect()
    }

    #[inline(always)]
    fn take_steps(&self, steps: &Steps, points: usize, tile: &[[f64; LANES]], shares: &mut [[f64; LANES]]) {
        // The cases are as wide as the numbers, so that choosing by them is a vector's blend.
        let mut cases = vec![[0u64; LANES]; self.forest.shape().depth];
        let mut state = vec![([1.0f64; LANES], [0.0f64; LANES]); points];
        for (step, numbers) in steps.steps.iter().zip(steps.numbers.chunks_exact(CASES * 2 * points)) {
            let feature = (step.test >> FLAG_BITS) as usize;
            if step.kind == ENTER {
                let (above, values, mut ways) = (cases[step.ancestor_depth as usize], &tile[feature], [0; LANES]);
                for lane in 0..LANES {
                    ways[lane] = u64::from(values[lane] > step.value);
                }
                if step.test & IS_CATEGORICAL != 0 {
                    ways = values.map(|x| u64::from(!is_in_set(&self.forest.sets, step.value as usize, x)));
                }
                for lane in 0..LANES {
                    let way =
                        if values[lane].is_nan() { u64::from(step.test & MISSING_GOES_RIGHT) } else { ways[lane] };
                    let has_failed = (step.ancestor_way != NO_ANCESTOR) & (above[lane] != u64::from(step.ancestor_way));
                    ways[lane] = if has_failed { HAS_FAILED.into() } else { way };
                }
                cases[step.depth as usize] = ways;
            }
            let (ways, mut share) = (cases[step.depth as usize], shares[feature]);
            for (point, (product, sum)) in state.iter_mut().enumerate() {
                let of_cases = |at: usize| [numbers[at], numbers[2 * points + at], numbers[4 * points + at]];
                let (weights, factors) = (of_cases(point), of_cases(points + point));
                for lane in 0..LANES {
                    let chosen = |[left, right, failed]: [f64; CASES]| {
                        let other = if ways[lane] == u64::from(GOES_RIGHT) { right } else { failed };
                        if ways[lane] == u64::from(GOES_LEFT) { left } else { other }
                    };
                    sum[lane] = step.leaf.mul_add(product[lane], sum[lane]);
                    share[lane] = chosen(weights).mul_add(sum[lane], share[lane]);
                    product[lane] *= chosen(factors);
                }
            }
            shares[feature] = share;
        }
    }

    pub(in crate::program) fn on_gpu(&self, gpu: &Gpu, features: &[Column], rows: usize) -> Result<Vec<Column>> {
        let (forest, (mut roots, position), points) = (&self.forest, self.trees(), self.points());
        let (mut results, mut columns) = (Vec::new(), Vec::new());
        for feature in features {
            let shares = DeviceColumn::zeros(gpu, &DataType::Float64, rows, false)?;
            columns.push([feature.device()?.values.address(), shares.values.address()]);
            results.push(shares.into());
        }
        let (columns, sets) = (gpu.put(&columns)?, gpu.put(&forest.sets)?);
        let settings = format!(
            "#include \"common.cuh\"\ntypedef {} Real;\nconstexpr int POINTS = {}, DEPTH = {};\nconstexpr bool HAS_SETS = {};",
            c_type(features[0].data_type()).unwrap_or_default(),
            points.len(),
            forest.shape().depth.next_multiple_of(8),
            !forest.sets.is_empty()
        );
        let kernel = gpu.kernel(source!("shap.cu"), &settings, c"explain")?;
        let trees = forest.groups.iter().map(Vec::len).sum::<usize>().max(1);
        let tree_bytes = forest.tests.len().div_ceil(2 * trees) * 3 * CASES * 2 * points.len() * 8;
        while let Some(some) =
            roots.split_off(..roots.len().min(LAUNCH_BYTES.div_ceil(tree_bytes.max(1)))).filter(|some| !some.is_empty())
        {
            let made: Vec<Steps> = some.par_iter().map(|&root| forest.steps(root, position, &points)).collect();
            let steps = made.iter().map(|tree| &tree.steps[..]).collect::<Vec<_>>().concat();
            let numbers = gpu.put(&made.iter().map(|tree| &tree.numbers[..]).collect::<Vec<_>>().concat())?;
            let on_device = gpu.put(&steps)?;
            let arguments = [
                on_device.address(),
                numbers.address(),
                steps.len() as u64,
                columns.address(),
                sets.address(),
                rows as u64,
            ];
            // SAFETY: the steps name the forest's features and sets, no deeper than `DEPTH`, and each column has `rows`.
            unsafe { gpu.launch(kernel, Grid::new(rows.div_ceil(THREADS), THREADS), &arguments)? };
        }
        gpu.wait()?;
        Ok(results)
    }
}

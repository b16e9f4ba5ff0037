//! Shares a sweep among a GPU's warps, and starts kernels that use sweep.cuh.

use std::ffi::CStr;

use super::index::{Index, Packed};
use super::sweep::GROUP;
use crate::Result;
use crate::array::{Module, Place, words};
use crate::gpu::{Gpu, Grid, Source};

const WARPS_PER_MULTIPROCESSOR: usize = 16;
const MOST_BLOCK_WARPS: usize = 4;
const MOST_BLOCK_BYTES: usize = 48 << 10;
const MOST_PARTS: usize = 256;
/// A launch has about this many terms at most, so that a cancellation is seen within a second or so.
const MOST_LAUNCH_TERMS: usize = 1 << 44;

/// Each warp takes one group through one part of the tree.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub first_group: usize,
    pub groups: usize,
    pub parts: usize,
    pub warp_bytes: usize,
}

impl Index {
    /// Into how many parts of at least `least_rows` to cut the tree, where there are too few queries to keep a GPU busy.
    pub(super) fn parts(&self, gpu: &Gpu, queries: usize, least_rows: usize) -> usize {
        let (groups, resident) = (queries.div_ceil(GROUP), WARPS_PER_MULTIPROCESSOR * gpu.properties().multiprocessors);
        let wanted = if groups >= resident { 1 } else { 4 * resident / groups.max(1) };
        1 << wanted.min(MOST_PARTS).min(self.leaves).min(self.count() / least_rows).max(1).ilog2()
    }

    /// Launches that cover all queries, with at most `most_groups` in each.
    pub(super) fn launches(&self, queries: &Packed, parts: usize, most_groups: usize) -> impl Iterator<Item = Launch> {
        let all = queries.rows.len().div_ceil(GROUP);
        let by_time = (MOST_LAUNCH_TERMS / (GROUP * self.count() * self.space.stride())).max(1 << 13);
        let step = all.div_ceil(all.div_ceil(by_time.min(most_groups).max(1)).max(1)).max(1);
        let launch =
            move |first_group| Launch { first_group, groups: step.min(all - first_group), parts, warp_bytes: 0 };
        (0..all).step_by(step).map(launch)
    }

    pub(super) fn module<'a>(&self, gpu: &'a Gpu, source: Source) -> Module<'a> {
        let mut module = self.space.module(gpu, source);
        module.settings += &format!("constexpr bool SCREENS = {};", self.screen.is_some());
        module
    }

    /// Runs a kernel whose parameters are `arguments` and then a `Sweep`.
    ///
    /// # Safety
    /// As for [`Gpu::launch`].
    pub(super) unsafe fn launch(
        &self,
        place: &Place,
        (module, name): (&Module, &CStr),
        queries: &Packed,
        launch: Launch,
        arguments: &[u64],
    ) -> Result<()> {
        if launch.first_group > 0 {
            module.gpu.wait()?;
        }
        place.watch.check()?;
        let side = |own: &Packed| words![own.values, own.rounded, own.norms, own.rows, own.rows.len()];
        let factor = self.screen.as_ref().map_or(0.0, |screen| screen.factor);
        let tree = words![self.boxes, self.row_ranges, self.space.stride() / 4, self.leaf_rows, self.leaves, factor];
        let share = words![launch.first_group, launch.groups, launch.parts];
        let warps = (MOST_BLOCK_BYTES / launch.warp_bytes.max(1)).clamp(1, MOST_BLOCK_WARPS);
        let blocks = (launch.groups * launch.parts).div_ceil(warps);
        let grid = Grid { blocks, threads: warps * GROUP, shared_bytes: warps * launch.warp_bytes };
        // SAFETY: the `Sweep` describes this index and queries packed for it; the caller vouches for the rest.
        unsafe { module.launch(name, grid, &[arguments, &side(queries), &side(&self.packed), &tree, &share].concat()) }
    }

    /// As [`Index::launch`], for all of the index's own points and with the tree whole.
    ///
    /// # Safety
    /// As for [`Gpu::launch`].
    pub(super) unsafe fn launch_own(&self, place: &Place, kernel: (&Module, &CStr), arguments: &[u64]) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        let run = |launch| unsafe { self.launch(place, kernel, &self.packed, launch, arguments) };
        self.launches(&self.packed, 1, usize::MAX).try_for_each(run)
    }
}

//! Each query's nearest points. Of equally near ones, the earlier rows win.

use super::cells::Probing;
use super::index::{Index, Packed};
use super::launch::Launch;
use super::sweep::{GROUP, Visitor};
use super::{Metric, NONE, Points};
use crate::array::{Array, Place, words};
use crate::gpu::{Gpu, Grid, source};
use crate::{Error, Result};

/// So that a pair's number fits in 32 bits.
const MOST_PAIRS: usize = 1 << 31;
const MOST_SHARED_HEAP_BYTES: usize = 48 << 10;
const MOST_SCRATCH_BYTES: usize = 1 << 29;

/// For each query, the same number of rows with their reduced distances.
pub struct Neighbours {
    pub(crate) metric: Metric,
    pub(crate) each: usize,
    pub(crate) rows: Array<u32>,
    pub(crate) distances: Array<f64>,
}

impl Neighbours {
    pub(crate) fn count(&self) -> usize {
        self.rows.len() / self.each
    }

    /// Each query's reduced distance to its last neighbour.
    pub fn furthest(&self, place: &Place) -> Result<Vec<f64>> {
        self.distances.column(place, self.each - 1, self.each)?.into_vec(place)
    }
}

/// A heap with the furthest on top.
struct Nearest<'a> {
    distances: &'a mut [f64],
    rows: &'a mut [u32],
    skipped: u32,
    row_ranges: &'a [[u32; 2]],
    /// With the cell of the query.
    probing: Option<(&'a Probing, u32)>,
}

impl Nearest<'_> {
    #[inline(always)]
    fn entry(&self, at: usize) -> (f64, u32) {
        (self.distances[at], self.rows[at])
    }

    #[inline(always)]
    fn replace_top(&mut self, entry: (f64, u32), size: usize) {
        let precedes = |a: (f64, u32), b: (f64, u32)| (a.0 < b.0) | ((a.0 == b.0) & (a.1 < b.1));
        let mut at = 0;
        while 2 * at + 1 < size {
            let child = 2 * at + 1;
            let child = child + usize::from(precedes(self.entry(child), self.entry((child + 1).min(size - 1))));
            if precedes(self.entry(child), entry) {
                break;
            }
            (self.distances[at], self.rows[at]) = self.entry(child);
            at = child;
        }
        (self.distances[at], self.rows[at]) = entry;
    }
}

impl Visitor for Nearest<'_> {
    #[inline(always)]
    fn bound(&self) -> f64 {
        self.distances[0]
    }

    #[inline(always)]
    fn wants(&self, node: usize, distance: f64) -> bool {
        (distance, self.row_ranges[node][0]) < self.entry(0)
            && self.probing.is_none_or(|(probing, cell)| probing.reaches_node(cell, node))
    }

    #[inline(always)]
    fn visit(&mut self, row: u32, distance: f64) {
        if (distance, row) < self.entry(0)
            && row != self.skipped
            && self.probing.is_none_or(|(probing, cell)| probing.reaches_row(cell, row))
        {
            self.replace_top((distance, row), self.rows.len());
        }
    }

    fn finish(&mut self) {
        for last in (1..self.rows.len()).rev() {
            let (top, moved) = (self.entry(0), self.entry(last));
            self.replace_top(moved, last);
            (self.distances[last], self.rows[last]) = top;
        }
    }
}

struct Search<'a> {
    queries: &'a Packed,
    each: usize,
    skips_own_row: bool,
    /// With the cell of each query.
    probing: Option<(&'a Probing, &'a Array<u32>)>,
}

impl Index {
    /// `each` is at most the number of its points.
    pub(crate) fn nearest(&self, place: &Place, queries: &Points, each: usize) -> Result<Neighbours> {
        let probing = self.probing.as_ref().filter(|probing| probing.always_reaches(each));
        let cells = probing.map(|probing| probing.cells_of(place, queries)).transpose()?;
        let queries = &self.pack(place, queries, cells.as_ref())?;
        self.search(place, Search { queries, each, skips_own_row: false, probing: probing.zip(cells.as_ref()) })
    }

    /// The reduced distance to the nearest one.
    pub(super) fn nearest_of_packed(&self, place: &Place, queries: &Packed) -> Result<Array<f64>> {
        Ok(self.search(place, Search { queries, each: 1, skips_own_row: false, probing: None })?.distances)
    }

    /// The same for its own points, none of which is its own neighbour.
    pub fn nearest_others(&self, place: &Place, each: usize) -> Result<Neighbours> {
        let probing = self.probing.as_ref().filter(|probing| probing.always_reaches(each + 1));
        let probing = probing.map(|probing| (probing, &probing.cells));
        self.search(place, Search { queries: &self.packed, each, skips_own_row: true, probing })
    }

    fn search(&self, place: &Place, search: Search) -> Result<Neighbours> {
        let (each, count) = (search.each, search.queries.rows.len());
        assert!(each > 0 && each + usize::from(search.skips_own_row) <= self.count());
        if count * each > MOST_PAIRS {
            return Err(Error::Data(format!(
                "{each} neighbours for each of {count} rows are over {MOST_PAIRS} in all; ask for fewer"
            )));
        }
        let (rows, distances) = match place.gpu() {
            Some(gpu) => self.search_on_gpu(place, gpu, &search)?,
            None => {
                let (mut rows, mut distances) = (vec![NONE; count * each], vec![f64::INFINITY; count * each]);
                let heaps = rows.chunks_mut(each).zip(distances.chunks_mut(each)).enumerate();
                let visitors = heaps.map(|(row, (rows, distances))| Nearest {
                    distances,
                    rows,
                    skipped: if search.skips_own_row { row as u32 } else { NONE },
                    row_ranges: self.row_ranges.host(),
                    probing: search.probing.map(|(probing, cells)| (probing, cells.host()[row])),
                });
                self.sweep(place, search.queries, visitors)?;
                (Array::Host(rows), Array::Host(distances))
            }
        };
        Ok(Neighbours { metric: self.space.metric, each, rows, distances })
    }

    fn search_on_gpu(&self, place: &Place, gpu: &Gpu, search: &Search) -> Result<(Array<u32>, Array<f64>)> {
        let (&Search { queries, each, .. }, module) = (search, self.module(gpu, source!("nearest.cu")));
        let count = queries.rows.len();
        let (rows, distances) = (Array::unfilled(gpu, count * each)?, Array::unfilled(gpu, count * each)?);
        let (parts, bounds) = (self.parts(gpu, count, 64 * each), Array::<u64>::filled(gpu, count, u8::MAX)?);
        let heap_bytes = GROUP * each * if self.space.is_single { 8 } else { 16 };
        let warp_bytes = if heap_bytes <= MOST_SHARED_HEAP_BYTES { heap_bytes } else { 0 };
        let probing = search.probing.map_or([0; 5], |(probing, cells)| probing.words(cells));
        for launch in self.launches(queries, parts, MOST_SCRATCH_BYTES.min(gpu.room() / 8) / (parts * heap_bytes)) {
            let heaps = Array::<u8>::unfilled(gpu, launch.groups * parts * heap_bytes)?;
            let arguments = [&words![each, heaps, warp_bytes > 0, bounds, search.skips_own_row][..], &probing].concat();
            // SAFETY: each warp has its heaps, and each query its bound, its cell and its results.
            unsafe {
                self.launch(place, (&module, c"find_nearest"), queries, Launch { warp_bytes, ..launch }, &arguments)?;
                let share = words![launch.first_group, launch.groups, parts];
                let arguments = [&words![count, queries.rows, each, heaps, rows, distances][..], &share].concat();
                module.launch(c"merge_parts", Grid::new(launch.groups, GROUP), &arguments)?;
            }
        }
        Ok((rows, distances))
    }
}

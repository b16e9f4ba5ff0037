//! Points laid out for sweeps, under a tree of boxes.
//!
//! The tree is complete and binary: node 1 is the root, node `n` has the children `2n` and `2n + 1`, and the leaves are runs
//! of consecutive positions.

use num_traits::Float;
use rayon::prelude::*;

use super::cells::Probing;
use super::order::{by_label, in_boxes};
use super::points::Space;
use super::{Metric, NONE, Points};
use crate::Result;
use crate::array::{Array, Place, words};
use crate::gpu::{Grid, Source, source};
use crate::simd::{Real, with_real};

const INDEX: Source = source!("index.cu");
/// A GPU's sweep takes this many points at a time.
pub(super) const TILE: usize = 64;
/// With so few features, boxes rule out nearly everything, and exact distances cost no more than a screen.
const MOST_UNSCREENED: usize = 8;
const SAMPLED: usize = 63;
/// What a typical point's greatest feature is scaled to, and what no feature of a screened point exceeds.
const TYPICAL: f64 = 16.0;
const LARGEST: f32 = 6e4;

/// A cheap lower bound on a reduced distance: `-(norm of a + norm of b + a·b) / factor`, from copies in low precision.
pub(super) struct Screen {
    centre: Array<f64>,
    scale: f64,
    /// What turns a squared length into a norm. It allows for all that rounding can do.
    weight: f64,
    slack: f64,
    pub factor: f64,
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    let middle = values.len() / 2;
    (!values.is_empty()).then(|| *values.select_nth_unstable_by(middle, f64::total_cmp).1)
}

impl Screen {
    /// By medians, since the few points that are far out may as well pass unscreened.
    fn fit(place: &Place, points: &Points) -> Result<Screen> {
        let (space, sample) = (points.space, points.sample(place, SAMPLED)?.into_host(place)?.widened());
        let (stride, is_product) = (space.stride(), space.metric == Metric::InnerProduct);
        let middle = |feature| median(sample.chunks(stride).map(|point| point[feature]).collect());
        let centre = Vec::from_iter((0..stride).map(|feature| middle(feature).filter(|_| !is_product).unwrap_or(0.0)));
        let reach = |point: &[f64]| point.iter().zip(&centre).fold(0.0, |most, (x, c)| f64::max(most, (x - c).abs()));
        let typical = median(sample.chunks(stride).map(reach).filter(|&reach| reach > 0.0).collect()).unwrap_or(1.0);
        let most = if space.is_single { 40.0 } else { 400.0 };
        let scale = (TYPICAL / typical).log2().round().clamp(-most, most).exp2();
        let of_half_precision = if place.device.is_gpu() { 1.1 * 2f64.powi(-10) } else { 0.0 };
        let error = of_half_precision + (stride + 8) as f64 * 2f64.powi(-21);
        Ok(Screen {
            centre: Array::of(place, centre)?,
            scale,
            weight: (error - f64::from(!is_product)) / 2.0,
            slack: stride as f64 * 2f64.powi(-30),
            factor: scale * scale / if is_product { 1.0 } else { 2.0 },
        })
    }

    /// Returns the norm.
    fn round<T: Real>(&self, point: &[T], rounded: &mut [f32]) -> f32 {
        for ((to, &x), &centre) in rounded.iter_mut().zip(point).zip(self.centre.host()) {
            *to = (((Into::<f64>::into(x) - centre) * self.scale) as f32).clamp(-LARGEST, LARGEST);
        }
        let square: f32 = rounded.iter().map(|x| x * x).sum();
        if square < LARGEST * LARGEST { square * self.weight as f32 + self.slack as f32 } else { f32::INFINITY }
    }
}

/// Points in some order. The CPU has them row by row, and the GPU as index.cu says.
pub(super) struct Packed {
    /// The row at each position.
    pub rows: Array<u32>,
    pub values: Array<f64>,
    pub rounded: Array<f32>,
    pub norms: Array<f32>,
}

impl Packed {
    fn new(place: &Place, points: &Points, rows: Array<u32>, screen: Option<&Screen>) -> Result<Packed> {
        let (space, stride, count) = (points.space, points.space.stride(), rows.len());
        let (mut rounded, mut norms) = (Array::default(), Array::default());
        let Some(gpu) = place.gpu() else {
            let sorted = points.taken(place, &rows)?;
            if let Some(screen) = screen {
                let mut all = vec![0.0; count * stride];
                norms = Array::Host(with_real!(&space.real(), T => {
                    let pairs = sorted.host::<T>().par_chunks(stride).zip(all.par_chunks_mut(stride));
                    pairs.with_min_len(TILE).map(|(point, to)| screen.round(point, to)).collect()
                }));
                rounded = Array::Host(all);
            }
            return Ok(Packed { rows, values: sorted.values, rounded, norms });
        };
        let (padded, module) = (count.next_multiple_of(TILE), space.module(gpu, INDEX));
        let values = Array::unfilled(gpu, padded * space.row_words())?;
        let shared = words![count, points.values, stride / 4, rows];
        // SAFETY: what the kernels write is padded to whole tiles.
        unsafe {
            module.launch(c"pack_panels", Grid::new(padded / TILE, TILE), &[&shared[..], &words![values]].concat())?;
            if let Some(Screen { centre, scale, weight, slack, .. }) = screen {
                rounded = Array::unfilled(gpu, padded * stride.next_multiple_of(16) / 2)?;
                norms = Array::unfilled(gpu, padded)?;
                let arguments = [&shared[..], &words![centre, scale, weight, slack, rounded, norms]].concat();
                module.launch(c"pack_fragments", Grid::new(padded / TILE, 2 * TILE), &arguments)?;
            }
        }
        Ok(Packed { rows, values, rounded, norms })
    }
}

/// For each node, the least label of its points and the complement of the greatest. Both are [`NONE`] if it has none.
pub(super) type Ranges = Array<[u32; 2]>;

/// Each point's label, and those of the nodes.
#[derive(Clone, Copy)]
pub(super) struct Labels<'a> {
    pub of_rows: &'a [u32],
    pub ranges: &'a [[u32; 2]],
}

impl Labels<'_> {
    #[inline(always)]
    pub fn has_only(&self, node: usize, label: u32) -> bool {
        self.ranges[node][0] == NONE || self.ranges[node] == [label, !label]
    }
}

pub struct Index {
    pub(super) space: Space,
    pub(super) packed: Packed,
    pub(super) screen: Option<Screen>,
    pub(super) leaf_rows: usize,
    /// A power of two.
    pub(super) leaves: usize,
    /// For each node, a point of its least values and then one of its greatest.
    pub(super) boxes: Array<f64>,
    pub(super) row_ranges: Ranges,
    /// What makes a search for the nearest an approximate one.
    pub(super) probing: Option<Probing>,
}

fn is_screened(space: Space) -> bool {
    space.metric != Metric::Manhattan && space.width() > MOST_UNSCREENED
}

/// Enough that a leaf's box costs little beside its points.
fn leaf_rows(place: &Place, space: Space) -> usize {
    match (is_screened(space), place.device.is_gpu()) {
        (true, true) => (32 * space.stride()).next_power_of_two().min(4096),
        (true, false) => (8 * space.stride()).next_power_of_two().min(512),
        (false, _) => TILE,
    }
}

impl Index {
    pub fn new(place: &Place, points: &Points) -> Result<Index> {
        let leaf_rows = leaf_rows(place, points.space);
        Index::in_order(place, points, in_boxes(place, points, leaf_rows)?, leaf_rows)
    }

    /// One leaf, for so few points that ordering the queries would cost more than it saves. They are shuffled,
    /// since a sweep that comes ever nearer to a query must measure them all.
    pub(super) fn flat(place: &Place, points: &Points) -> Result<Index> {
        let mut rows = Vec::from_iter(0..points.count() as u32);
        rows.sort_unstable_by_key(|row| row.reverse_bits());
        Index::in_order(place, points, Array::of(place, rows)?, points.count().next_multiple_of(TILE))
    }

    /// For sweeps that no point is beyond the bound of.
    pub(super) fn unscreened(self) -> Index {
        Index { screen: None, ..self }
    }

    /// A sweep from left to right meets each label's points together.
    pub(super) fn by_label(place: &Place, points: &Points, labels: &Array<u32>) -> Result<Index> {
        Index::in_order(place, points, by_label(place, labels)?, leaf_rows(place, points.space))
    }

    fn in_order(place: &Place, points: &Points, order: Array<u32>, leaf_rows: usize) -> Result<Index> {
        let space = points.space;
        let screen = is_screened(space).then(|| Screen::fit(place, points)).transpose()?;
        let mut index = Index {
            space,
            packed: Packed::new(place, points, order, screen.as_ref())?,
            screen,
            leaf_rows,
            leaves: points.count().div_ceil(leaf_rows).next_power_of_two(),
            boxes: Array::default(),
            row_ranges: Array::default(),
            probing: None,
        };
        (index.boxes, index.row_ranges) = (index.find_boxes(place)?, index.ranges(place, None)?);
        Ok(index)
    }

    pub fn count(&self) -> usize {
        self.packed.rows.len()
    }

    /// Other points, as queries. Without `labels` to order them by, near ones come together.
    pub(super) fn pack(&self, place: &Place, queries: &Points, labels: Option<&Array<u32>>) -> Result<Packed> {
        assert_eq!(queries.space, self.space);
        let together = if self.screen.is_some() { self.leaf_rows } else { TILE / 2 };
        let order = match labels {
            Some(labels) => by_label(place, labels)?,
            None => in_boxes(place, queries, if self.leaves > 1 { together } else { usize::MAX })?,
        };
        Packed::new(place, queries, order, self.screen.as_ref())
    }

    fn find_boxes(&self, place: &Place) -> Result<Array<f64>> {
        let (stride, words) = (self.space.stride(), 4 * self.leaves * self.space.row_words());
        let Some(gpu) = place.gpu() else {
            let mut boxes = vec![0.0; words];
            with_real!(&self.space.real(), T => self.fill_boxes::<T>(bytemuck::cast_slice_mut(&mut boxes)));
            return Ok(Array::Host(boxes));
        };
        let (boxes, module) = (Array::unfilled(gpu, words)?, self.space.module(gpu, INDEX));
        let arguments = words![self.count(), self.packed.values, stride / 4, self.leaf_rows, self.leaves, boxes];
        // SAFETY: there is a box for each node.
        unsafe {
            module.launch(c"leaf_boxes", Grid::new(self.leaves * stride / 4, 32), &arguments)?;
            for nodes in (0..self.leaves.ilog2()).rev().map(|level| 1usize << level) {
                module.launch(c"join_boxes", Grid::each(nodes * stride), &words![nodes, stride, boxes])?;
            }
        }
        Ok(boxes)
    }

    fn fill_boxes<T: Real>(&self, boxes: &mut [T]) {
        let (stride, points) = (self.space.stride(), bytemuck::cast_slice::<_, T>(self.packed.values.host()));
        let enclose = |own: &mut [T], points: &[T]| {
            let (low, high) = own.split_at_mut(stride);
            low.copy_from_slice(&points[..stride]);
            high.copy_from_slice(&points[..stride]);
            for point in points.chunks(stride) {
                for ((low, high), &x) in low.iter_mut().zip(&mut *high).zip(point) {
                    (*low, *high) = (Float::min(*low, x), Float::max(*high, x));
                }
            }
        };
        let leaves = boxes[2 * stride * self.leaves..].par_chunks_mut(2 * stride);
        leaves.zip(points.par_chunks(self.leaf_rows * stride)).for_each(|(own, points)| enclose(own, points));
        let (mut first, mut filled) = (self.leaves, self.count().div_ceil(self.leaf_rows));
        while first > 1 {
            let (upper, children) = boxes.split_at_mut(2 * stride * first);
            let pairs =
                upper[stride * first..].chunks_mut(2 * stride).zip(children[..2 * stride * filled].chunks(4 * stride));
            pairs.for_each(|(own, corners)| enclose(own, corners));
            (first, filled) = (first / 2, filled.div_ceil(2));
        }
    }

    /// Of a label for each row, or else of the rows themselves.
    pub(super) fn ranges(&self, place: &Place, labels: Option<&Array<u32>>) -> Result<Ranges> {
        let Some(gpu) = place.gpu() else {
            let (mut ranges, labels) = (vec![[NONE; 2]; 2 * self.leaves], labels.map(Array::host));
            let join = |a: [u32; 2], b: [u32; 2]| [a[0].min(b[0]), a[1].min(b[1])];
            for (range, rows) in ranges[self.leaves..].iter_mut().zip(self.packed.rows.host().chunks(self.leaf_rows)) {
                let own = rows.iter().map(|&row| labels.map_or(row, |labels| labels[row as usize]));
                *range = own.filter(|&label| label != NONE).map(|label| [label, !label]).fold(*range, join);
            }
            (1..self.leaves).rev().for_each(|node| ranges[node] = join(ranges[2 * node], ranges[2 * node + 1]));
            return Ok(Array::Host(ranges));
        };
        let (ranges, none) = (Array::filled(gpu, 2 * self.leaves, u8::MAX)?, Array::default());
        let arguments =
            words![self.count(), self.packed.rows, labels.unwrap_or(&none), self.leaf_rows, self.leaves, ranges];
        // SAFETY: there is a label for each row, and a range for each node.
        unsafe { self.space.module(gpu, INDEX).launch(c"find_ranges", Grid::each(self.count()), &arguments)? };
        Ok(ranges)
    }
}

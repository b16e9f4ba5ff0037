//! What can be reached from what: dense regions, and the tree that spans all points.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;

use super::index::Index;
use super::sweep::Visitor;
use super::{NONE, Neighbours, Points};
use crate::Result;
use crate::array::{Array, Place, words};
use crate::gpu::{Grid, Source, source};
use crate::sets::Sets;
use crate::simd::with_real;

const REACH: Source = source!("reach.cu");
/// A point stops after joining so many others, and goes on once the regions found so far can be passed over whole.
/// That keeps a large radius from costing a step for each pair.
const MOST_LINKS: usize = 24;
/// At first each point is a region, and a few links are enough to make those far fewer.
const FIRST_LINKS: usize = 3;
const FINISHED: f64 = f64::NEG_INFINITY;

fn link_limits() -> impl Iterator<Item = usize> {
    [FIRST_LINKS].into_iter().chain(std::iter::repeat(MOST_LINKS))
}

fn has_only(range: [u32; 2], label: u32) -> bool {
    range[0] == NONE || range == [label, !label]
}

/// Counts the points within a radius, up to `most`.
struct Count<'a> {
    radius: f64,
    most: u32,
    count: &'a mut u32,
}

impl Visitor for Count<'_> {
    #[inline(always)]
    fn bound(&self) -> f64 {
        if *self.count < self.most { self.radius } else { FINISHED }
    }

    #[inline(always)]
    fn visit(&mut self, _: u32, _: f64) {
        *self.count += 1;
    }
}

/// Each point's label, and those of the nodes.
#[derive(Clone, Copy)]
struct Labels<'a> {
    of_rows: &'a [u32],
    ranges: &'a [[u32; 2]],
}

/// A forest in which each row's parent is an earlier row, or itself.
struct Regions(Vec<AtomicU32>);

impl Regions {
    fn root(&self, mut row: u32) -> u32 {
        loop {
            let parent = self.0[row as usize].load(Relaxed);
            let above = self.0[parent as usize].load(Relaxed);
            if above == parent {
                return parent;
            }
            self.0[row as usize].store(above, Relaxed);
            row = above;
        }
    }

    fn join(&self, mut a: u32, mut b: u32) {
        loop {
            (a, b) = (self.root(a), self.root(b));
            if a == b || self.0[a.max(b) as usize].compare_exchange(a.max(b), a.min(b), Relaxed, Relaxed).is_ok() {
                return;
            }
        }
    }
}

/// Joins a core point to those of other regions that are within the radius.
struct Link<'a> {
    radius: f64,
    own: u32,
    last_joined: u32,
    labels: &'a Labels<'a>,
    regions: &'a Regions,
    /// Where it is not 0 at the end, the point has seen all that it can.
    links_left: &'a mut u8,
}

impl Visitor for Link<'_> {
    #[inline(always)]
    fn bound(&self) -> f64 {
        if *self.links_left > 0 { self.radius } else { FINISHED }
    }

    #[inline(always)]
    fn wants(&self, node: usize, _: f64) -> bool {
        !has_only(self.labels.ranges[node], self.own) && !has_only(self.labels.ranges[node], self.last_joined)
    }

    #[inline(always)]
    fn visit(&mut self, row: u32, _: f64) {
        let other = self.labels.of_rows[row as usize];
        if other != NONE && other != self.own && other != self.last_joined {
            self.regions.join(self.own, other);
            self.last_joined = other;
            *self.links_left -= 1;
        }
    }
}

/// Finds the least label within the radius.
struct Border<'a> {
    radius: f64,
    labels: &'a Labels<'a>,
    least: &'a mut u32,
}

impl Visitor for Border<'_> {
    #[inline(always)]
    fn bound(&self) -> f64 {
        self.radius
    }

    #[inline(always)]
    fn wants(&self, node: usize, _: f64) -> bool {
        self.labels.ranges[node][0] < *self.least
    }

    #[inline(always)]
    fn visit(&mut self, row: u32, _: f64) {
        *self.least = self.labels.of_rows[row as usize].min(*self.least);
    }
}

/// Finds the lightest edge to a point with another label, unless that is heavier than one from elsewhere in the piece.
struct Foreign<'a> {
    own: u32,
    core: f64,
    cores: &'a [f64],
    labels: &'a Labels<'a>,
    row_ranges: &'a [[u32; 2]],
    /// The bits of the piece's lightest edge so far.
    lightest: &'a AtomicU64,
    best: (f64, u32),
    found: (&'a mut f64, &'a mut u32),
}

impl Visitor for Foreign<'_> {
    #[inline(always)]
    fn bound(&self) -> f64 {
        let bound = f64::from_bits(self.lightest.load(Relaxed));
        if self.core <= bound { bound } else { FINISHED }
    }

    #[inline(always)]
    fn wants(&self, node: usize, distance: f64) -> bool {
        !has_only(self.labels.ranges[node], self.own) && (distance.max(self.core), self.row_ranges[node][0]) < self.best
    }

    #[inline(always)]
    fn visit(&mut self, row: u32, distance: f64) {
        if self.labels.of_rows[row as usize] != self.own {
            let edge = (distance.max(self.core).max(self.cores[row as usize]), row);
            if edge < self.best {
                self.best = edge;
                self.lightest.fetch_min(edge.0.to_bits(), Relaxed);
            }
        }
    }

    fn finish(&mut self) {
        (*self.found.0, *self.found.1) = self.best;
    }
}

/// Edges are ordered by their fields, so there is only one least spanning tree.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Edge {
    /// A reduced distance.
    pub weight: f64,
    /// The earlier one first.
    pub rows: [u32; 2],
}

impl Index {
    /// For each of its points, how many are within its radius, up to `most`. A radius is a reduced distance.
    fn counts(&self, place: &Place, radii: &Array<f64>, most: usize) -> Result<Array<u32>> {
        let (count, most) = (self.count(), most.min(NONE as usize));
        let Some(gpu) = place.gpu() else {
            let mut counts = vec![0; count];
            let pairs = counts.iter_mut().zip(radii.host().iter().cycle());
            self.sweep(place, &self.packed, pairs.map(|(count, &radius)| Count { radius, most: most as u32, count }))?;
            return Ok(Array::Host(counts));
        };
        let counts = Array::unfilled(gpu, count)?;
        let arguments = words![radii, radii.len() > 1, most, counts];
        // SAFETY: each row has its count, and its radius unless all share one.
        unsafe { self.launch_own(place, (&self.module(gpu, REACH), c"count_within"), &arguments)? };
        Ok(counts)
    }

    /// For each of its `points` and each of the `others` that it has elsewhere, how many points are nearer here.
    /// The result has a vector for each rank.
    pub fn count_nearer(&self, place: &Place, points: &Points, others: Neighbours) -> Result<Vec<Vec<u32>>> {
        let Neighbours { each, distances, .. } = points.measure(place, points, others.rows)?;
        let of_rank = |rank| {
            let radii = distances.column(place, rank, each)?.into_vec(place)?.into_iter();
            let radii =
                with_real!(&self.space.real(), T => radii.map(|x| Into::<f64>::into((x as T).next_down())).collect());
            self.counts(place, &Array::of(place, radii)?, usize::MAX)?.into_vec(place)
        };
        (0..each).map(of_rank).collect()
    }

    /// DBSCAN. A core point has `least` points within `radius`, itself among them, and core points that near share a region.
    /// Each point gets the first core row of its region, or of the first region that is that near, or [`NONE`].
    pub fn dense_regions(&self, place: &Place, radius: f64, least: usize) -> Result<Vec<u32>> {
        let (radius, count) = (self.space.metric.reduced(radius), self.count());
        let counts = self.counts(place, &Array::of(place, vec![radius])?, least)?;
        let Some(gpu) = place.gpu() else { return self.dense_regions_on_cpu(place, radius, counts.host(), least) };
        let (module, grid) = (self.module(gpu, REACH), Grid::each(count));
        let [parents, labels, found] = [(); 3].map(|()| Array::<u32>::unfilled(gpu, count));
        let (parents, labels, found, is_open) = (parents?, labels?, found?, Array::<u8>::filled(gpu, count, 1)?);
        // SAFETY: the arrays have a place for each row, and the ranges one for each node.
        unsafe {
            module.launch(c"mark_cores", grid, &words![count, counts, least, parents, labels])?;
            for most in link_limits() {
                let (ranges, any_open) = (self.ranges(place, Some(&labels))?, Array::<u32>::filled(gpu, 1, 0)?);
                let arguments = words![radius, labels, ranges, parents, most, is_open, any_open];
                self.launch_own(place, (&module, c"link_cores"), &arguments)?;
                module.launch(c"find_roots", grid, &words![count, parents, labels])?;
                if any_open.to_vec(place)? == [0] {
                    break;
                }
            }
            let ranges = self.ranges(place, Some(&labels))?;
            self.launch_own(place, (&module, c"find_borders"), &words![radius, labels, ranges, found])?;
        }
        found.into_vec(place)
    }

    fn dense_regions_on_cpu(&self, place: &Place, radius: f64, counts: &[u32], least: usize) -> Result<Vec<u32>> {
        let regions = &Regions((0..self.count() as u32).map(AtomicU32::new).collect());
        let mut is_open = Vec::from_iter(counts.iter().map(|&count| count as usize >= least));
        let mut limits = link_limits();
        loop {
            let label =
                |(row, &count): (usize, &u32)| if count as usize >= least { regions.root(row as u32) } else { NONE };
            let of_rows = Array::Host(counts.par_iter().enumerate().map(label).collect());
            let ranges = self.ranges(place, Some(&of_rows))?;
            let labels = &Labels { of_rows: of_rows.host(), ranges: ranges.host() };
            if !is_open.contains(&true) {
                let mut found = labels.of_rows.to_vec();
                let radius = |label: u32| if label == NONE { radius } else { FINISHED };
                let visitors = found.iter_mut().map(|least| Border { radius: radius(*least), labels, least });
                return self.sweep(place, &self.packed, visitors).map(|()| found);
            }
            let most = limits.next().unwrap_or(MOST_LINKS) as u8;
            let mut left = Vec::from_iter(is_open.iter().map(|&is_open| u8::from(is_open) * most));
            let pairs = left.iter_mut().zip(labels.of_rows);
            self.sweep(
                place,
                &self.packed,
                pairs.map(|(links_left, &own)| Link { radius, own, last_joined: own, labels, regions, links_left }),
            )?;
            is_open.iter_mut().zip(left).for_each(|(is_open, left)| *is_open &= left == 0);
        }
    }

    /// The least spanning tree, lightest edge first, by Borůvka's rounds. An edge weighs at least its ends' `cores`.
    pub fn spanning_tree(&self, place: &Place, cores: &[f64]) -> Result<Vec<Edge>> {
        let (count, cores) = (self.count(), Array::copied(place, cores)?);
        let mut edges = Vec::with_capacity(count);
        let (mut labels, mut piece_count) = (Vec::from_iter(0..count as u32), count);
        while piece_count > 1 {
            let (weights, others) = self.edges_out(place, &cores, &labels, piece_count)?;
            let mut lightest = vec![Edge { weight: f64::INFINITY, rows: [NONE; 2] }; piece_count];
            for (row, ((weight, other), &label)) in (0u32..).zip(weights.into_iter().zip(others).zip(&labels)) {
                let edge = Edge { weight, rows: [row.min(other), row.max(other)] };
                if other != NONE && edge < lightest[label as usize] {
                    lightest[label as usize] = edge;
                }
            }
            let mut merged = Sets::new(piece_count);
            let ends = |edge: &Edge| edge.rows.map(|row| labels[row as usize]);
            edges.extend(lightest.into_iter().filter(|edge| merged.join(ends(edge)).is_some()));
            let numbers;
            (numbers, piece_count) = merged.numbers();
            labels.iter_mut().for_each(|label| *label = numbers[*label as usize]);
        }
        edges.par_sort_unstable_by_key(|edge| (edge.weight.to_bits(), edge.rows));
        Ok(edges)
    }

    /// An edge for some of each piece's points, its lightest among them, as the weight and the other end.
    fn edges_out(
        &self,
        place: &Place,
        cores: &Array<f64>,
        labels: &[u32],
        pieces: usize,
    ) -> Result<(Vec<f64>, Vec<u32>)> {
        let (count, of_rows) = (self.count(), Array::copied(place, labels)?);
        let ranges = self.ranges(place, Some(&of_rows))?;
        let Some(gpu) = place.gpu() else {
            let (mut weights, mut others) = (vec![0.0; count], vec![NONE; count]);
            let lightest = Vec::from_iter((0..pieces).map(|_| AtomicU64::new(f64::INFINITY.to_bits())));
            let (labels, cores) = (&Labels { of_rows: labels, ranges: ranges.host() }, cores.host());
            let rows = weights.iter_mut().zip(&mut others).zip(labels.of_rows.iter().zip(cores));
            let visitors = rows.map(|(found, (&own, &core))| Foreign {
                own,
                core,
                cores,
                labels,
                row_ranges: self.row_ranges.host(),
                lightest: &lightest[own as usize],
                best: (f64::INFINITY, NONE),
                found,
            });
            return self.sweep(place, &self.packed, visitors).map(|()| (weights, others));
        };
        let (weights, others) = (Array::unfilled(gpu, count)?, Array::unfilled(gpu, count)?);
        let lightest = Array::<u64>::filled(gpu, pieces, u8::MAX)?;
        let arguments = words![cores, of_rows, ranges, lightest, weights, others];
        // SAFETY: the arrays have a place for each row, node or piece.
        unsafe { self.launch_own(place, (&self.module(gpu, REACH), c"find_foreign"), &arguments)? };
        Ok((weights.into_vec(place)?, others.into_vec(place)?))
    }
}

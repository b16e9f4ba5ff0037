//! What lies within a radius of each point: how many others, and the dense regions that they make.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rayon::prelude::*;

use super::index::{Index, Labels};
use super::sweep::{FINISHED, Visitor};
use super::{NONE, Neighbours, Points};
use crate::Result;
use crate::array::{Array, Place, words};
use crate::gpu::{Grid, Source, source};
use crate::simd::with_real;

const REACH: Source = source!("reach.cu");
/// A point stops after joining so many others, and goes on once the regions found so far can be passed over whole.
/// That keeps a large radius from costing a step for each pair.
const MOST_LINKS: usize = 24;
/// At first each point is a region, and a few links are enough to make those far fewer.
const FIRST_LINKS: usize = 3;

fn link_limits() -> impl Iterator<Item = usize> {
    [FIRST_LINKS].into_iter().chain(std::iter::repeat(MOST_LINKS))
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
        !self.labels.has_only(node, self.own) && !self.labels.has_only(node, self.last_joined)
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
}

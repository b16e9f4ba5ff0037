//! The least spanning tree of all points.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;

use super::NONE;
use super::index::{Index, Labels};
use super::sweep::{FINISHED, Visitor};
use crate::Result;
use crate::array::{Array, Place, words};
use crate::gpu::source;
use crate::sets::Sets;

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
        !self.labels.has_only(node, self.own) && (distance.max(self.core), self.row_ranges[node][0]) < self.best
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
        unsafe { self.launch_own(place, (&self.module(gpu, source!("spanning.cu")), c"find_foreign"), &arguments)? };
        Ok((weights.into_vec(place)?, others.into_vec(place)?))
    }
}

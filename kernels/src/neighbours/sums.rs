//! Sums over all points for each query: densities and silhouettes.

use serde::{Deserialize, Serialize};

use super::index::Index;
use super::sweep::Visitor;
use super::{Metric, NONE, Points};
use crate::Result;
use crate::array::{Array, Place, words};
use crate::gpu::{Grid, Source, source};
use crate::simd::{exp_of_negative, sum};

const SUMS: Source = source!("sums.cu");
const LEAST_PART_ROWS: usize = 256;

/// How a point's share falls with its distance. The first two never reach 0, and the others do at the bandwidth.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Shape {
    Gaussian,
    Exponential,
    Tophat,
    Epanechnikov,
    Linear,
    Cosine,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Density {
    pub shape: Shape,
    pub bandwidth: f64,
    /// The logarithm of what the sum is divided by.
    pub log_total: f64,
    /// Shares that are less than the nearest point's by a factor of e to this power are left out.
    pub depth: f64,
}

impl Density {
    /// Minus the logarithm of an endless shape's share, and 0 for the others.
    #[inline(always)]
    fn exponent(&self, metric: Metric, reduced: f64) -> f64 {
        match (self.shape, metric) {
            (Shape::Gaussian, Metric::Euclidean) => reduced * (0.5 / (self.bandwidth * self.bandwidth)),
            (Shape::Gaussian, _) => reduced * reduced * (0.5 / (self.bandwidth * self.bandwidth)),
            (Shape::Exponential, _) => metric.distance(reduced) / self.bandwidth,
            _ => 0.0,
        }
    }

    /// In bandwidths, given the nearest point's exponent.
    fn reach(&self, nearest: f64) -> f64 {
        match self.shape {
            Shape::Gaussian => (2.0 * (nearest + self.depth)).sqrt(),
            Shape::Exponential => nearest + self.depth,
            _ => 1.0,
        }
    }
}

/// Shares are relative to the nearest point's, so that they do not vanish far from all points.
struct Shares<'a> {
    density: &'a Density,
    metric: Metric,
    weights: &'a [f64],
    nearest: f64,
    bound: f64,
    sum: f64,
    log_density: &'a mut f64,
}

impl Visitor for Shares<'_> {
    const IS_ORDERED: bool = true;

    #[inline(always)]
    fn bound(&self) -> f64 {
        self.bound
    }

    #[inline(always)]
    fn visit_leaf(&mut self, rows: &[u32], reduced: &mut [f64]) {
        let (&Shares { metric, nearest, bound, .. }, density) = (&*self, *self.density);
        for x in &mut *reduced {
            *x = if *x <= bound { *x } else { f64::INFINITY };
        }
        if let Shape::Gaussian | Shape::Exponential = density.shape {
            for x in &mut *reduced {
                *x = nearest - density.exponent(metric, *x);
            }
            for x in &mut *reduced {
                *x = exp_of_negative(*x);
            }
        } else {
            for x in &mut *reduced {
                *x = match (density.shape, metric.distance(*x) / density.bandwidth) {
                    (_, 1.0..) => 0.0,
                    (Shape::Epanechnikov, x) => 1.0 - x * x,
                    (Shape::Linear, x) => 1.0 - x,
                    (Shape::Cosine, x) => (std::f64::consts::FRAC_PI_2 * x).cos(),
                    _ => 1.0,
                };
            }
        }
        if !self.weights.is_empty() {
            reduced.iter_mut().zip(rows).for_each(|(share, &row)| *share *= self.weights[row as usize]);
        }
        self.sum += sum(reduced);
    }

    fn finish(&mut self) {
        *self.log_density = f64::max(self.sum.ln() - self.nearest - self.density.log_total, f64::NEG_INFINITY);
    }
}

/// Meets the clusters one after another.
struct Silhouette<'a> {
    metric: Metric,
    labels: &'a [u32],
    own: u32,
    present: u32,
    count: f64,
    sum: f64,
    /// The mean distances to its own cluster and to the nearest other.
    means: [f64; 2],
    found: &'a mut f64,
}

impl Silhouette<'_> {
    fn end_cluster(&mut self) {
        if self.present == self.own {
            self.means[0] = self.sum / (self.count - 1.0);
        } else {
            self.means[1] = self.means[1].min(self.sum / self.count);
        }
        (self.sum, self.count) = (0.0, 0.0);
    }
}

impl Visitor for Silhouette<'_> {
    const IS_ORDERED: bool = true;

    #[inline(always)]
    fn bound(&self) -> f64 {
        f64::INFINITY
    }

    #[inline(always)]
    fn visit_leaf(&mut self, mut rows: &[u32], reduced: &mut [f64]) {
        let metric = self.metric;
        for x in &mut *reduced {
            *x = metric.distance(*x);
        }
        while let Some(label) = rows.first().map(|&row| self.labels[row as usize]) {
            if label != self.present {
                self.end_cluster();
                self.present = label;
            }
            let is_own = |&row: &u32| self.labels[row as usize] == label;
            let run = if is_own(&rows[rows.len() - 1]) { rows.len() } else { rows.partition_point(is_own) };
            (self.sum, self.count) =
                (self.sum + sum(&reduced[reduced.len() - rows.len()..][..run]), self.count + run as f64);
            rows = &rows[run..];
        }
    }

    fn finish(&mut self) {
        self.end_cluster();
        let [within, between] = self.means;
        let value = (between - within) / within.max(between);
        *self.found = if value.is_nan() { 0.0 } else { value };
    }
}

impl Index {
    /// `weights` has one for each row, or none.
    pub(super) fn log_densities(
        &self,
        place: &Place,
        queries: &Points,
        density: &Density,
        weights: &Array<f64>,
    ) -> Result<Array<f64>> {
        let (metric, count, packed) = (self.space.metric, queries.count(), self.pack(place, queries, None)?);
        let nearest = self.nearest_of_packed(place, &packed)?;
        let Some(gpu) = place.gpu() else {
            let mut found = vec![0.0; count];
            let visitors = found.iter_mut().zip(nearest.host()).map(|(log_density, &reduced)| {
                let nearest = density.exponent(metric, reduced);
                let bound = metric.reduced(density.reach(nearest) * density.bandwidth).max(reduced);
                Shares { density, metric, weights: weights.host(), nearest, bound, sum: 0.0, log_density }
            });
            return self.sweep(place, &packed, visitors).map(|()| Array::Host(found));
        };
        let (module, parts) = (self.module(gpu, SUMS), self.parts(gpu, count, LEAST_PART_ROWS));
        let shared = words![density.shape as usize, density.bandwidth, nearest];
        let terms = Array::<f64>::unfilled(gpu, parts * count)?;
        // SAFETY: each query has its nearest distance and a term for each part, and each row its weight if any has.
        unsafe {
            for launch in self.launches(&packed, parts, usize::MAX) {
                let arguments = [&shared[..], &words![density.depth, weights, weights.len() > 0, terms]].concat();
                self.launch(place, (&module, c"add_shares"), &packed, launch, &arguments)?;
            }
            let sums = terms.summed(gpu, parts)?;
            let arguments = [&shared[..], &words![density.log_total, count, sums]].concat();
            module.launch(c"take_logarithms", Grid::each(count), &arguments).map(|()| sums)
        }
    }
}

impl Points {
    /// A cluster's only point has 0.
    pub fn silhouettes(&self, place: &Place, labels: Vec<u32>) -> Result<Vec<f64>> {
        let labels = Array::of(place, labels)?;
        let index = Index::by_label(place, self, &labels)?.unscreened();
        let Some(gpu) = place.gpu() else {
            let (mut found, metric, labels) = (vec![0.0; self.count()], self.metric(), labels.host());
            let visitors = found.iter_mut().zip(labels).map(|(found, &own)| Silhouette {
                metric,
                labels,
                own,
                present: NONE,
                count: 0.0,
                sum: 0.0,
                means: [0.0, f64::INFINITY],
                found,
            });
            return index.sweep(place, &index.packed, visitors).map(|()| found);
        };
        let found = Array::unfilled(gpu, self.count())?;
        // SAFETY: each row has its label and its result.
        unsafe { index.launch_own(place, (&index.module(gpu, SUMS), c"find_silhouettes"), &words![labels, found])? };
        found.into_vec(place)
    }
}

//! Distances between all pairs of rows, without a matrix of them.
//!
//! An [`Index`] sorts points into a tree of boxes. A *sweep* takes 32 queries at a time through the tree, screens the
//! leaves that they cannot rule out in low precision, and shows each query's *visitor* the exact distances that are within its
//! bound. Exact distances add their terms in the features' order, so both devices get the same bits and break ties alike.

mod cells;
mod index;
mod launch;
mod lookup;
mod matches;
mod nearest;
mod order;
mod points;
mod reach;
mod reference;
mod spanning;
mod sums;
mod sweep;

use num_traits::Float;
use serde::{Deserialize, Serialize};

pub use cells::Cells;
pub use index::Index;
pub use lookup::{Answer, Lookup, Member};
pub use matches::{Directory, Matching};
pub use nearest::Neighbours;
pub(crate) use order::in_boxes;
pub use points::Points;
pub(crate) use points::Space;
pub use reference::Reference;
pub use spanning::Edge;
pub use sums::{Density, Shape};

pub use crate::array::Place;
use crate::simd::Real;

/// No row, and no label.
pub const NONE: u32 = u32::MAX;

/// Searches compare *reduced* distances, which are in the same order and cost less.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Metric {
    Euclidean,
    /// Its points have length 1, so half their squared distance is 1 less the cosine.
    Cosine,
    /// The negative of the product.
    InnerProduct,
    Manhattan,
}

impl Metric {
    #[inline(always)]
    pub fn distance(self, reduced: f64) -> f64 {
        match self {
            Metric::Euclidean => reduced.sqrt(),
            Metric::Cosine => reduced / 2.0,
            Metric::InnerProduct | Metric::Manhattan => reduced,
        }
    }

    pub fn reduced(self, distance: f64) -> f64 {
        match self {
            Metric::Euclidean => distance * distance,
            Metric::Cosine => distance * 2.0,
            Metric::InnerProduct | Metric::Manhattan => distance,
        }
    }

    /// Adds one feature's term.
    #[inline(always)]
    fn add<T: Real>(self, sum: T, query: T, point: T) -> T {
        match self {
            Metric::Euclidean | Metric::Cosine => Float::mul_add(query - point, query - point, sum),
            Metric::InnerProduct => Float::mul_add(-query, point, sum),
            Metric::Manhattan => sum + Float::abs(query - point),
        }
    }

    /// The value from `low` to `high` whose term is least.
    #[inline(always)]
    fn nearest_in<T: Real>(self, query: T, low: T, high: T) -> T {
        match self {
            Metric::InnerProduct if query < T::of(0.0) => low,
            Metric::InnerProduct => high,
            _ => {
                let above = if query < low { low } else { query };
                if above > high { high } else { above }
            }
        }
    }

    /// For metric.cuh.
    pub(crate) fn settings(self) -> String {
        format!("#define METRIC {self:?}\n")
    }
}

//! The operation of a row program that answers from a row's nearest training rows.

use arrow::datatypes::DataType;
use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::reference::Prepared;
use super::{Density, Metric, Neighbours, Points, Reference};
use crate::array::{Array, Place, words};
use crate::column::Column;
use crate::gpu::{Grid, source};
use crate::manifold::Umap;
use crate::program::packed;
use crate::{Device, Result};

/// What the outputs are, and what the table has for each training row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// Each class's share of the neighbours; a row's class. `by_distance` weighs them by 1 over their distance.
    Votes { classes: usize, by_distance: bool },
    /// The neighbours' mean; a row's value.
    Mean { by_distance: bool },
    /// The logarithm of the density; a row's weight, or nothing for any row.
    Density(Density),
    /// HDBSCAN's cluster and the strength of membership; a [`Member`]. The neighbour of this rank gives the core distance.
    Membership { core_rank: usize },
    /// A place in an embedding; a row's place.
    Placement(Umap),
}

/// A row of HDBSCAN's hierarchy. A level is 1 over a distance.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Member {
    pub label: f64,
    pub strength: f64,
    pub core: f64,
    /// Where the row leaves the hierarchy.
    pub level: f64,
    /// Where its cluster begins, and where the strength of membership reaches 1.
    pub birth: f64,
    pub peak: f64,
}

impl Member {
    pub fn numbers(members: &[Member]) -> Vec<f64> {
        bytemuck::cast_slice(members).to_vec()
    }

    pub fn strength_at(&self, level: f64) -> f64 {
        if level >= self.peak { 1.0 } else { level / self.peak }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Lookup {
    reference: Reference,
    neighbours: usize,
    answer: Answer,
    #[serde(with = "packed")]
    table: Vec<f64>,
    #[serde(skip)]
    placed_table: Prepared<Array<f64>>,
}

impl std::fmt::Debug for Lookup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} of {:?}", self.answer, self.reference)
    }
}

/// Where some are at no distance, only those count.
fn weights(metric: Metric, distances: &[f64], by_distance: bool) -> impl Iterator<Item = f64> + Clone {
    distances.iter().map(move |&reduced| match by_distance {
        true if reduced > distances[0] => metric.distance(distances[0]) / metric.distance(reduced),
        _ => 1.0,
    })
}

impl Lookup {
    pub fn new(reference: Reference, neighbours: usize, answer: Answer, table: Vec<f64>) -> Lookup {
        Lookup { reference, neighbours, answer, table, placed_table: Prepared::default() }
    }

    pub(crate) fn outputs(&self) -> usize {
        match self.answer {
            Answer::Votes { classes, .. } => classes,
            Answer::Mean { .. } | Answer::Density(_) => 1,
            Answer::Membership { .. } => 2,
            Answer::Placement(umap) => umap.components,
        }
    }

    pub(crate) fn nanoseconds(&self) -> usize {
        self.reference.nanoseconds()
    }

    pub(crate) fn takes(&self, types: &[&DataType]) -> bool {
        if !self.reference.takes(types) {
            return false;
        }
        let (rows, numbers) = (self.reference.count(), self.table.len());
        (1..=rows).contains(&self.neighbours)
            && match self.answer {
                Answer::Votes { classes, .. } => {
                    numbers == rows
                        && classes <= rows
                        && self.table.iter().all(|class| (0.0..classes as f64).contains(class))
                }
                Answer::Mean { .. } => numbers == rows,
                Answer::Density(_) => numbers == rows || numbers == 0,
                Answer::Membership { core_rank } => {
                    8 * numbers == rows * size_of::<Member>() && core_rank < self.neighbours
                }
                Answer::Placement(umap) => umap.is_sound() && numbers == rows * umap.components,
            }
    }

    /// The outputs are Float64.
    pub(crate) fn run(&self, device: Device, features: &[Column], rows: usize) -> Result<Vec<Column>> {
        let place = &Place::unwatched(device);
        let found = match rows {
            0 => Array::of(place, Vec::new())?,
            _ => self.answers(place, &Points::of_columns(place, self.reference.points.space, features, rows)?)?,
        };
        (0..self.outputs()).map(|output| found.column(place, output, self.outputs())?.into_column()).collect()
    }

    /// Row by row.
    fn answers(&self, place: &Place, queries: &Points) -> Result<Array<f64>> {
        let index = self.reference.index(place)?;
        let table = self.placed_table.get(place, || match self.answer {
            Answer::Placement(umap) => Array::of(place, umap.packed(&self.table)),
            _ => Array::copied(place, &self.table),
        })?;
        let nearest = || index.nearest(place, queries, self.neighbours);
        let (kernel, setting) = match self.answer {
            Answer::Density(density) => return index.log_densities(place, queries, &density, &table),
            Answer::Placement(umap) => return umap.place(place, nearest()?, &table, index.count()),
            Answer::Votes { by_distance, .. } => (c"vote", usize::from(by_distance)),
            Answer::Mean { by_distance } => (c"average", usize::from(by_distance)),
            Answer::Membership { core_rank } => (c"find_members", core_rank),
        };
        let (Neighbours { each, rows, distances, .. }, count, width) = (nearest()?, queries.count(), self.outputs());
        let Some(gpu) = place.gpu() else {
            let mut found = vec![0.0; count * width];
            let lists = rows.host().par_chunks(each).zip(distances.host().par_chunks(each));
            let pairs = found.par_chunks_mut(width).zip(lists).with_min_len(1024);
            pairs.for_each(|(found, (rows, distances))| self.answer_one(rows, distances, found));
            return Ok(Array::Host(found));
        };
        let (found, module) = (Array::filled(gpu, count * width, 0)?, queries.space.module(gpu, source!("lookup.cu")));
        let arguments = words![count, each, rows, distances, table, setting, width, found];
        // SAFETY: the table is sound for the rows, and each query has its outputs.
        unsafe { module.launch(kernel, Grid::each(count), &arguments)? };
        Ok(found)
    }

    fn answer_one(&self, rows: &[u32], distances: &[f64], found: &mut [f64]) {
        let metric = self.reference.points.metric();
        match self.answer {
            Answer::Votes { by_distance, .. } | Answer::Mean { by_distance } => {
                let weights = weights(metric, distances, by_distance);
                for (&row, weight) in rows.iter().zip(weights.clone()) {
                    match (self.answer, self.table[row as usize]) {
                        (Answer::Mean { .. }, value) => found[0] += weight * value,
                        (_, class) => found[class as usize] += weight,
                    }
                }
                let total: f64 = weights.sum();
                found.iter_mut().for_each(|sum| *sum /= total);
            }
            Answer::Membership { core_rank } => {
                let member = |at: usize| bytemuck::cast_slice::<_, Member>(&self.table)[rows[at] as usize];
                let reach = |at: usize| metric.distance(distances[at.max(core_rank)]).max(member(at).core);
                let best = (1..rows.len()).fold(0, |best, at| if reach(at) < reach(best) { at } else { best });
                let (own, level) = (member(best), reach(best).recip());
                found.copy_from_slice(&match () {
                    _ if distances[0] == 0.0 => [member(0).label, member(0).strength],
                    _ if own.label >= 0.0 && level >= own.birth => [own.label, own.strength_at(level.min(own.level))],
                    _ => [-1.0, 0.0],
                });
            }
            Answer::Density(_) | Answer::Placement(_) => unreachable!("they take all queries at once"),
        }
    }
}

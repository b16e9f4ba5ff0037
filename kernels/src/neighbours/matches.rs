//! Pairs each row of a batch with training rows, and with the columns that were stored for those.

use std::sync::Arc;

use arrow::array::{Array as _, ArrayRef};
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use super::reference::Prepared;
use super::{Neighbours, Points, Reference};
use crate::Result;
use crate::array::{Array, Place, words};
use crate::column::{Batch, Column};
use crate::gpu::{Grid, source};
use crate::program::Constant;

#[derive(Debug, Serialize, Deserialize)]
pub struct Directory {
    reference: Reference,
    pub columns: Vec<(String, Constant)>,
    #[serde(skip)]
    placed_columns: Prepared<Batch>,
    #[serde(skip)]
    placed_points: Prepared<Points>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Matching {
    /// So many, or all that there are, nearest first.
    Nearest(usize),
    /// All, in their own order.
    All,
}

fn taken(place: &Place, batch: &Batch, rows: Array<u32>) -> Result<Vec<Column>> {
    let taken = match place.gpu() {
        Some(gpu) => rows.indices()?.of(gpu, batch.columns.clone()),
        None => batch.take(&place.device, rows.into_vec(place)?),
    };
    Ok(taken?.columns)
}

/// For each of `count` queries and each of its `each` pairs, the number of the query, or else that of the pair.
fn numbered(place: &Place, count: usize, each: usize, is_of_query: bool) -> Result<Array<u32>> {
    let Some(gpu) = place.gpu() else {
        let number = |at: usize| if is_of_query { at / each } else { at % each } as u32;
        return Ok(Array::Host((0..count * each).map(number).collect()));
    };
    let numbers = Array::unfilled(gpu, count * each)?;
    // SAFETY: each pair has its number.
    unsafe { gpu.for_each(source!("matches.cu"), c"number_pairs", count * each, &words![each, is_of_query, numbers])? };
    Ok(numbers)
}

impl Directory {
    pub fn new(reference: Reference, columns: Vec<(String, ArrayRef)>) -> Directory {
        let columns = columns.into_iter().map(|(name, values)| (name, Constant(values))).collect();
        Directory { reference, columns, placed_columns: Prepared::default(), placed_points: Prepared::default() }
    }

    /// Whether it is whole, and takes features of these types.
    pub fn takes(&self, types: &[&DataType]) -> bool {
        self.reference.takes(types) && self.columns.iter().all(|(_, values)| values.0.len() == self.reference.count())
    }

    /// How many rows each query is paired with.
    pub fn each(&self, matching: Matching) -> usize {
        let all = self.reference.count();
        if let Matching::Nearest(count) = matching { count.min(all) } else { all }
    }

    /// Roughly how long a query takes on one core.
    pub fn nanoseconds(&self) -> usize {
        self.reference.nanoseconds()
    }

    /// A row for each pair: the query's columns of `kept`, the Int64 rank unless all are matched, the Float64 distance, and the
    /// stored columns. There must be some queries.
    pub fn matches(&self, place: &Place, matching: Matching, features: &Batch, kept: &Batch) -> Result<Batch> {
        let (stored, count, each) = (&self.reference.points, features.rows, self.each(matching));
        let queries = Points::of_columns(place, stored.space, &features.columns, count)?;
        let found = match (matching, place.gpu()) {
            (Matching::Nearest(_), _) => self.reference.index(place)?.nearest(place, &queries, each)?,
            (Matching::All, None) => stored.measure(place, &queries, numbered(place, count, each, false)?)?,
            (Matching::All, Some(_)) => {
                let points = self.placed_points.get(place, || stored.copied(place))?;
                points.measure(place, &queries, numbered(place, count, each, false)?)?
            }
        };
        let mut columns = taken(place, kept, numbered(place, count, each, true)?)?;
        if matching != Matching::All {
            let ranks = Arc::new(arrow::array::Int64Array::from_iter_values(1..=each as i64)) as ArrayRef;
            let ranks = Batch::of_arrays(each, [ranks]).ready_for(&place.device)?;
            columns.extend(taken(place, &ranks, numbered(place, count, each, false)?)?);
        }
        let Neighbours { rows, mut distances, metric, .. } = found;
        if let Array::Host(all) = &mut distances {
            all.iter_mut().for_each(|reduced| *reduced = metric.distance(*reduced));
        } else if let Some(gpu) = place.gpu() {
            let module = stored.space.module(gpu, source!("points.cu"));
            // SAFETY: it changes each distance in place.
            unsafe { module.launch(c"unreduce", Grid::each(count * each), &words![count * each, distances])? };
        }
        columns.push(distances.into_column()?);
        let own = self.placed_columns.get(place, || {
            Batch::of_arrays(stored.count(), self.columns.iter().map(|own| own.1.0.clone())).ready_for(&place.device)
        })?;
        columns.extend(taken(place, &own, rows)?);
        Ok(Batch { rows: count * each, columns })
    }
}

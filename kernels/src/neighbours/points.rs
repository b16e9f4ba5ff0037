//! Rows as points: one matrix, row by row.

use arrow::datatypes::DataType;
use num_traits::Float;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Metric, Neighbours};
use crate::Result;
use crate::array::{Array, Module, Place, words};
use crate::column::Column;
use crate::gpu::{Gpu, Grid, Source, source};
use crate::program::packed;
use crate::simd::{Real, vectorized, with_real};

const POINTS: Source = source!("points.cu");
const BLOCK_ROWS: usize = 256;

/// What the numbers of a matrix mean.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Space {
    pub metric: Metric,
    pub is_single: bool,
    pub features: usize,
}

impl Space {
    pub fn real(self) -> DataType {
        if self.is_single { DataType::Float32 } else { DataType::Float64 }
    }

    /// A row of zeros has no direction, so the cosine gives it one of its own.
    pub fn width(self) -> usize {
        self.features + usize::from(self.metric == Metric::Cosine)
    }

    /// Rows are filled up with zeros to whole fours.
    pub fn stride(self) -> usize {
        self.width().next_multiple_of(4)
    }

    /// How many Float64s would take a row's memory.
    pub fn row_words(self) -> usize {
        self.stride() >> usize::from(self.is_single)
    }

    pub fn module(self, gpu: &Gpu, source: Source) -> Module<'_> {
        let real = if self.is_single { "f32" } else { "f64" };
        Module { gpu, source, settings: format!("typedef {real} Real;\n{}", self.metric.settings()) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Points {
    pub(crate) space: Space,
    /// The memory of floats of either width.
    #[serde(with = "on_host")]
    pub(crate) values: Array<f64>,
}

mod on_host {
    use super::*;

    pub fn serialize<S: serde::Serializer>(values: &Array<f64>, serializer: S) -> Result<S::Ok, S::Error> {
        packed::serialize(values.host(), serializer)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Array<f64>, D::Error> {
        packed::deserialize(deserializer).map(Array::Host)
    }
}

fn normalize<T: Real>(point: &mut [T], features: usize) {
    let length = point[..features].iter().fold(0.0f64, |sum, &x| f64::mul_add(x.into(), x.into(), sum)).sqrt();
    if length > 0.0 {
        point[..features].iter_mut().for_each(|x| *x = T::of(Into::<f64>::into(*x) / length));
    } else {
        point[features] = T::of(1.0);
    }
}

impl Points {
    pub(crate) fn zeros(place: &Place, space: Space, count: usize) -> Result<Points> {
        let values = match place.gpu() {
            Some(gpu) => Array::filled(gpu, count * space.row_words(), 0)?,
            None => Array::Host(vec![0.0; count * space.row_words()]),
        };
        Ok(Points { space, values })
    }

    pub(crate) fn of_columns(place: &Place, space: Space, columns: &[Column], rows: usize) -> Result<Points> {
        let mut points = Points::zeros(place, space, rows)?;
        points.fill(place, 0, columns, rows).map(|()| points)
    }

    /// Takes the rows from `first` on out of a column for each feature, none of which has NULLs.
    pub(crate) fn fill(&mut self, place: &Place, first: usize, columns: &[Column], rows: usize) -> Result<()> {
        let (space, stride) = (self.space, self.space.stride());
        assert!(first + rows <= self.count() && columns.len() == space.features);
        assert!(columns.iter().all(|column| *column.data_type() == space.real()));
        if let Array::Host(values) = &mut self.values {
            return with_real!(&space.real(), T => {
                let columns = columns.iter().map(|column| Ok(T::slice(column.host()?))).collect::<Result<Vec<_>>>()?;
                let own = &mut bytemuck::cast_slice_mut::<_, T>(values)[first * stride..(first + rows) * stride];
                own.par_chunks_mut(BLOCK_ROWS * stride).enumerate().for_each(|(block, points)| {
                    for (feature, column) in columns.iter().enumerate() {
                        let pairs = points.chunks_mut(stride).zip(&column[block * BLOCK_ROWS..]);
                        pairs.for_each(|(point, &x)| point[feature] = x);
                    }
                    if space.metric == Metric::Cosine {
                        vectorized!(for point in points.chunks_mut(stride) {
                            normalize(point, space.features);
                        });
                    }
                });
                Ok(())
            });
        }
        let addresses = columns.iter().map(|column| Ok(column.device()?.values.address())).collect::<Result<_>>()?;
        let addresses = Array::<u64>::of(place, addresses)?;
        let arguments = words![rows, addresses, space.features, stride / 4, first, self.values];
        let gpu = place.gpu().expect("its values are there");
        // SAFETY: the columns have `rows` of the space's type, and the matrix has room for them.
        unsafe { space.module(gpu, POINTS).launch(c"fill", Grid::each(rows), &arguments) }
    }

    pub fn count(&self) -> usize {
        self.values.len() / self.space.row_words()
    }

    pub fn metric(&self) -> Metric {
        self.space.metric
    }

    pub(super) fn host<T: Real>(&self) -> &[T] {
        bytemuck::cast_slice(self.values.host())
    }

    /// For points on the host: all their numbers.
    pub(super) fn widened(&self) -> Vec<f64> {
        with_real!(&self.space.real(), T => self.host::<T>().iter().map(|&x| Into::<f64>::into(x)).collect())
    }

    pub(super) fn narrowed(space: Space, values: &[f64]) -> Points {
        let words = with_real!(&space.real(), T => {
            bytemuck::pod_collect_to_vec(&Vec::from_iter(values.iter().map(|&x| T::of(x))))
        });
        Points { space, values: Array::Host(words) }
    }

    pub fn into_host(self, place: &Place) -> Result<Points> {
        Ok(Points { space: self.space, values: Array::Host(self.values.into_vec(place)?) })
    }

    /// For points on the host.
    pub(super) fn copied(&self, place: &Place) -> Result<Points> {
        Ok(Points { space: self.space, values: Array::copied(place, self.values.host())? })
    }

    pub(super) fn is_sound(&self) -> bool {
        (1..=self.values.len().saturating_mul(2)).contains(&self.space.features)
            && self.values.len().is_multiple_of(self.space.row_words())
            && self.count() <= crate::column::MOST_BATCH_ROWS
            && with_real!(&self.space.real(), T => self.host::<T>().iter().all(|&x| Float::is_finite(x)))
    }

    pub(super) fn taken(&self, place: &Place, rows: &Array<u32>) -> Result<Points> {
        let (mut taken, width) = (Points::zeros(place, self.space, rows.len())?, self.space.row_words());
        if let Array::Host(values) = &mut taken.values {
            let pairs = values.par_chunks_mut(width).zip(rows.host()).with_min_len(BLOCK_ROWS);
            pairs.for_each(|(to, &row)| to.copy_from_slice(&self.values.host()[row as usize * width..][..width]));
        } else if let Some(gpu) = place.gpu() {
            let arguments = words![taken.values.len(), self.values, rows, width, taken.values];
            // SAFETY: the rows are the matrix's own.
            unsafe { self.space.module(gpu, POINTS).launch(c"take", Grid::each(taken.values.len()), &arguments)? };
        }
        Ok(taken)
    }

    /// At most `count` of them, spread over the rows.
    pub(super) fn sample(&self, place: &Place, count: usize) -> Result<Points> {
        let (all, count) = (self.count(), count.min(self.count()));
        // Even steps could fall in with a period of the rows.
        let row = |at: usize| {
            let (first, end) = (at * all / count, (at + 1) * all / count);
            (first + crate::program::stirred(0, at as u64) as usize % (end - first)) as u32
        };
        self.taken(place, &Array::of(place, (0..count).map(row).collect())?)
    }

    /// The distances from each query to the same number of these points, whose `rows` are given.
    pub(super) fn measure(&self, place: &Place, queries: &Points, rows: Array<u32>) -> Result<Neighbours> {
        let (space, each) = (self.space, rows.len() / queries.count().max(1));
        let distances = match place.gpu() {
            Some(gpu) => {
                let distances = Array::unfilled(gpu, rows.len())?;
                let arguments =
                    words![rows.len(), queries.values, self.values, space.stride() / 4, rows, each, distances];
                // SAFETY: each query has `each` rows, which are the matrix's own.
                unsafe { space.module(gpu, POINTS).launch(c"measure", Grid::each(rows.len()), &arguments)? };
                distances
            }
            None => with_real!(&space.real(), T => {
                let (mut distances, points, stride) = (vec![0.0; rows.len()], self.host::<T>(), space.stride());
                let pairs = distances.par_chunks_mut(each.max(1)).zip(rows.host().par_chunks(each.max(1)));
                pairs.zip(queries.host::<T>().par_chunks(stride)).for_each(|((distances, rows), query)| {
                    vectorized!(for (distance, &row) in distances.iter_mut().zip(rows) {
                        let terms = query.iter().zip(&points[row as usize * stride..]);
                        let sum = terms.fold(T::of(0.0), |sum, (&a, &b)| space.metric.add(sum, a, b));
                        *distance = f64::min(Into::<f64>::into(sum), f64::INFINITY);
                    })
                });
                Array::Host(distances)
            }),
        };
        Ok(Neighbours { metric: space.metric, each, rows, distances })
    }
}

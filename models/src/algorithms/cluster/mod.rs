//! Clustering.

mod kmeans;
mod mixture;
mod seeding;
mod space;

pub(crate) use kmeans::KMEANS;
pub(crate) use mixture::GAUSSIAN_MIXTURE;

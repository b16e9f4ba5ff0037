//! Clustering.

mod kmeans;
mod seeding;

pub(crate) use kmeans::KMEANS;

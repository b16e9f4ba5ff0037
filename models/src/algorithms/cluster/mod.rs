//! Clustering.

mod hierarchy;
mod kmeans;
mod linkage;
mod mixture;
mod seeding;
mod space;
mod spectral;

pub(crate) use kmeans::KMEANS;
pub(crate) use linkage::{AGGLOMERATIVE_CLUSTERING, DBSCAN, HDBSCAN};
pub(crate) use mixture::GAUSSIAN_MIXTURE;
pub(crate) use spectral::SPECTRAL_CLUSTERING;

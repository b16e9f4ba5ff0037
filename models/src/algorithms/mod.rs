//! The solvers. Each is plain Rust over a dataset's passes, and so runs on any device.

pub(crate) mod bayes;
pub(crate) mod cluster;
pub(crate) mod covariance;
pub(crate) mod decomposition;
pub(crate) mod linear;
pub(crate) mod manifold;
pub(crate) mod neighbours;
pub(crate) mod preprocessing;
pub(crate) mod trees;

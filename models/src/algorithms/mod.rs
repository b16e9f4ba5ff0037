//! Each algorithm's registry entry and solver.

pub(crate) mod cluster;
pub(crate) mod linear;
pub(crate) mod pca;
pub(crate) mod standardize;
pub(crate) mod trees;

//! The graph of each row's neighbours, and the embeddings that are found on it.

mod graph;
mod powers;
mod tsne;
mod umap;
mod vectors;

pub use graph::{Affinity, Weighting};
pub use tsne::{Tsne, TsneStep};
pub use umap::Umap;
pub use vectors::{Degrees, Vectors};

//! Warpframe's algorithms and what surrounds them: options, features, pipelines, fitted models
//! and their metrics. A solver here never sees a row: it sends passes to a dataset.

mod algorithms;
mod apply;
mod calculus;
mod categories;
mod columns;
mod design;
mod evaluate;
mod exchange;
mod family;
mod features;
pub mod file;
mod folds;
pub mod generators;
mod linalg;
pub mod metrics;
mod model;
pub mod names;
pub mod options;
pub mod pipeline;
pub mod registry;
mod search;
mod shap;
mod statistics;
mod target;
mod training;

pub use apply::{Application, Applied, OutputColumn, PREDICT_OPTIONS};
pub use columns::SPLIT_COLUMN;
pub use evaluate::{Evaluation, Report};
pub use exchange::ImportedColumns;
pub use model::{Model, Parameter};
pub use search::{NEIGHBORS_OPTIONS, PAIRWISE_OPTIONS, Pairing};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The statement or the data breaks a rule; the text says which.
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Kernel(#[from] warpframe_kernels::Error),
    #[error(transparent)]
    Arrow(#[from] arrow::error::ArrowError),
}

/// Returns an [`Error::Invalid`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Error::Invalid(format!($($message)*)))
    };
}
pub(crate) use refuse;

//! Metrics and training as aggregate functions, and the scalar `predict`. Each call becomes a function of its own,
//! which has its options in it.

mod calls;
mod concordance;
mod fit;
mod gathering;
mod metric;
mod predict;
mod variance;

pub(crate) use calls::{function_names, resolve_calls};
pub(crate) use fit::reporting_to;
pub(crate) use metric::MetricFunction;
pub(crate) use predict::Predict;
pub(crate) use variance::VARIANCE;

//! What a service needs: statements that are prepared once, and models that score without planning.

mod predictor;
mod prepared;
mod scorer;

use std::sync::LazyLock;

pub use predictor::{Prediction, Predictor};
pub use prepared::{Description, Prepared};

/// Runs parallel work away from the threads that fit models. A thread that waits for a share of its
/// job takes up any other job of its pool, and a fit would hold it for minutes.
pub(crate) fn apart_from_fits<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    static POOL: LazyLock<Option<rayon::ThreadPool>> = LazyLock::new(|| rayon::ThreadPoolBuilder::new().build().ok());
    match &*POOL {
        Some(pool) => pool.install(work),
        None => work(),
    }
}

//! Warpframe's SQL on top of DataFusion: the statements and table functions, their operators, and
//! the rule that places each operator on a device.

mod cached_table;
mod devices;
mod expressions;
mod model_catalog;
mod operators;
mod placement;
mod planning;
mod session;
mod settings;
mod syntax;

use datafusion::error::DataFusionError;

pub use session::{Response, Session, Warnings};
pub use settings::{DeviceChoice, Settings, parse_size};
pub use syntax::Statement;

/// Carries an error of the lower crates through DataFusion.
fn external(error: impl std::error::Error + Send + Sync + 'static) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// Runs blocking work from a function that cannot await, without stalling the other tasks.
fn blocking<T>(work: impl FnOnce() -> T) -> T {
    use tokio::runtime::{Handle, RuntimeFlavor};
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

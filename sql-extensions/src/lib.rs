//! Warpframe's SQL on top of DataFusion: the statements and table functions, their operators, and
//! the rule that places each operator on a device.

mod aggregates;
mod cached_table;
mod catalog;
#[cfg(feature = "cluster")]
mod cluster;
mod device_queue;
mod devices;
mod error;
mod expressions;
mod failure;
mod files;
mod host_memory;
mod model_store;
mod operators;
mod placement;
mod planning;
mod scope;
mod serving;
mod session;
mod settings;
mod syntax;

use datafusion::error::DataFusionError;

#[cfg(feature = "cluster")]
pub use cluster::Cluster;
pub use error::{Error, Place};
pub use failure::ErrorKind;
pub use files::READ_CSV_OPTIONS;
pub use scope::{Progress, Warnings};
pub use serving::{Description, Prediction, Predictor, Prepared};
pub use session::{IfExists, Names, Reading, Response, Restrictions, Session};
pub use settings::{DeviceChoice, Settings, parse_size};
pub use syntax::{KEYWORDS, MOST_SCRIPT_BYTES, Statement, TABLE_FUNCTIONS, TableFunction, relation_position};
pub use warpframe_kernels::ipc::check_message;
pub use warpframe_kernels::watch::{Activity, Iteration};

/// Carries an error of the lower crates through DataFusion.
fn external(error: impl std::error::Error + Send + Sync + 'static) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

fn joined<T>(task: Result<T, tokio::task::JoinError>) -> Result<T, DataFusionError> {
    task.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))
}

/// Runs blocking work from a function that cannot await, without stalling the other tasks.
fn blocking<T>(work: impl FnOnce() -> T) -> T {
    use tokio::runtime::{Handle, RuntimeFlavor};
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

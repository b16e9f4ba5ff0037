//! DataFusion's readers do not say which file is damaged, and some of arrow-rs's panic on one.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use datafusion::arrow::error::ArrowError;
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileScanConfigBuilder};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, SendableRecordBatchStream};
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::unreadable;
use crate::placement::distinct_files;

fn damaged() -> DataFusionError {
    std::io::Error::other("it is damaged").into()
}

pub(super) async fn unless_damaged<T>(read: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(read).catch_unwind().await.unwrap_or_else(|_| Err(damaged()))
}

/// A scan also evaluates the expressions that were pushed into it, whose errors are the query's.
fn is_of_reading(error: &DataFusionError) -> bool {
    use ArrowError::{ArithmeticOverflow, CastError, ComputeError, DivideByZero};
    match error.find_root() {
        DataFusionError::ArrowError(error, _) => {
            !matches!(**error, DivideByZero | ArithmeticOverflow(_) | CastError(_) | ComputeError(_))
        }
        DataFusionError::ParquetError(_) | DataFusionError::IoError(_) | DataFusionError::ObjectStore(_) => true,
        _ => false,
    }
}

/// Reads each file by itself, until one fails.
async fn blame(config: &FileScanConfig, context: &Arc<TaskContext>, error: DataFusionError) -> DataFusionError {
    let name = |file: &PartitionedFile| {
        format!("{}{}", config.object_store_url.as_str().trim_start_matches("file://"), file.path())
    };
    let files = distinct_files(config);
    if let [only] = files[..] {
        return unreadable(&name(only), error);
    }
    for file in files {
        let mut whole = file.clone();
        whole.range = None;
        let alone = FileScanConfigBuilder::from(config.clone()).with_file_groups(vec![FileGroup::new(vec![whole])]);
        let read = async {
            let batches =
                DataSourceExec::from_data_source(alone.with_limit(None).build()).execute(0, context.clone())?;
            batches.try_for_each(|_| async { Ok(()) }).await
        };
        if let Some(own) = unless_damaged(read).await.err().filter(is_of_reading) {
            return unreadable(&name(file), own);
        }
    }
    error
}

/// The batches of a scan of `config`, with errors that name the file.
pub(crate) fn naming_damaged_files(
    batches: SendableRecordBatchStream,
    config: &FileScanConfig,
    context: Arc<TaskContext>,
) -> SendableRecordBatchStream {
    let (schema, scan) = (batches.schema(), Arc::new((config.clone(), context)));
    let unpanicking = AssertUnwindSafe(batches).catch_unwind().map(|batch| batch.unwrap_or_else(|_| Err(damaged())));
    let named = unpanicking.or_else(move |error| {
        let scan = scan.clone();
        async move { Err(if is_of_reading(&error) { blame(&scan.0, &scan.1, error).await } else { error }) }
    });
    Box::pin(RecordBatchStreamAdapter::new(schema, named))
}

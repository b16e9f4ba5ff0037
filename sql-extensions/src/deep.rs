//! DataFusion recurses over expressions and plans, and a long chain of them overflows a thread's
//! usual stack, which ends the process. Such statements run on threads of our own.

use std::sync::OnceLock;

use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use datafusion::physical_plan::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use futures::StreamExt;
use tokio::runtime::{Builder, Runtime};

use crate::joined;

/// Only the pages that are used take memory.
const STACK_BYTES: usize = 1 << 30;

/// Starts a statement, and later reads and drops its batches, all on deep stacks.
pub(crate) async fn run(
    start: impl Future<Output = Result<SendableRecordBatchStream>> + Send + 'static,
) -> Result<SendableRecordBatchStream> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let built = RUNTIME.get_or_init(|| Builder::new_multi_thread().enable_all().thread_stack_size(STACK_BYTES).build());
    let runtime = built.as_ref().map_err(|error| std::io::Error::from(error.kind()))?;
    let relay = async {
        let mut batches = start.await?;
        let mut relayed = RecordBatchReceiverStream::builder(batches.schema(), 1);
        let sender = relayed.tx();
        relayed.spawn(async move {
            while let Some(batch) = batches.next().await
                && sender.send(batch).await.is_ok()
            {}
            Ok(())
        });
        Ok(relayed.build())
    };
    let task = {
        let _inside = runtime.enter();
        SpawnedTask::spawn(relay)
    };
    joined(task.await)?
}

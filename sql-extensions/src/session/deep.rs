//! DataFusion recurses over expressions and plans, and a long chain of them overflows a thread's
//! usual stack, which ends the process. Such statements run on threads of our own.

use std::sync::OnceLock;

use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use datafusion::physical_plan::SendableRecordBatchStream;
use datafusion::physical_plan::stream::{RecordBatchReceiverStream, RecordBatchStreamAdapter};
use futures::StreamExt;
use tokio::runtime::{Builder, Runtime};

use crate::joined;

/// Only the pages that are used take memory.
const STACK_BYTES: usize = 1 << 30;

/// Runs `work` on a deep stack, as are the tasks that it starts.
pub(super) async fn run<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let built = RUNTIME.get_or_init(|| Builder::new_multi_thread().enable_all().thread_stack_size(STACK_BYTES).build());
    let runtime = built.as_ref().map_err(|error| std::io::Error::from(error.kind()))?;
    let task = {
        let _inside = runtime.enter();
        SpawnedTask::spawn(work)
    };
    joined(task.await)?
}

/// Has the present runtime read and drop the batches, whoever asks for them.
pub(super) fn relayed(mut batches: SendableRecordBatchStream) -> SendableRecordBatchStream {
    let (schema, (ask, asked)) = (batches.schema(), tokio::sync::oneshot::channel::<()>());
    let mut relayed = RecordBatchReceiverStream::builder(schema.clone(), 1);
    let sender = relayed.tx();
    relayed.spawn(async move {
        if asked.await.is_ok() {
            while let Some(batch) = batches.next().await
                && sender.send(batch).await.is_ok()
            {}
        }
        Ok(())
    });
    let relayed = relayed.build();
    let on_demand = futures::stream::once(async move {
        let _ = ask.send(());
        relayed
    });
    Box::pin(RecordBatchStreamAdapter::new(schema, on_demand.flatten()))
}

//! DataFusion finishes the files of a COPY that fails, so that half a result takes an old file's
//! place. Here its writes are held back until all of the statement has succeeded.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::execution::TaskContext;
use datafusion::execution::object_store::ObjectStoreRegistry;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, SendableRecordBatchStream, collect};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, Result, UploadPart,
};
use parking_lot::Mutex;
use url::Url;

const CONCURRENT_COMMITS: usize = 8;
const NOT_YET: PutResult = PutResult { e_tag: None, version: None };

/// Each one makes a file appear.
type Commits = Arc<Mutex<Vec<BoxFuture<'static, Result<PutResult>>>>>;

/// A registry or a store whose files appear only when the commits are run.
struct Held<T>(T, Commits);

impl<T: fmt::Debug> fmt::Debug for Held<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T: fmt::Display> fmt::Display for Held<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl ObjectStoreRegistry for Held<Arc<dyn ObjectStoreRegistry>> {
    fn register_store(&self, url: &Url, store: Arc<dyn ObjectStore>) -> Option<Arc<dyn ObjectStore>> {
        self.0.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> datafusion::common::Result<Arc<dyn ObjectStore>> {
        Ok(Arc::new(Held(self.0.get_store(url)?, self.1.clone())))
    }
}

#[async_trait]
impl ObjectStore for Held<Arc<dyn ObjectStore>> {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let (store, path) = (self.0.clone(), path.clone());
        self.1.lock().push(Box::pin(async move { store.put_opts(&path, payload, options).await }));
        Ok(NOT_YET)
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        Ok(Box::new(Held(Some(self.0.put_multipart_opts(path, options).await?), self.1.clone())))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.0.get_opts(path, options).await
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.0.get_ranges(path, ranges).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.0.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.0.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.0.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.0.copy_opts(from, to, options).await
    }
}

#[async_trait]
impl MultipartUpload for Held<Option<Box<dyn MultipartUpload>>> {
    fn put_part(&mut self, payload: PutPayload) -> UploadPart {
        self.0.as_mut().expect("no part follows the end of an upload").put_part(payload)
    }

    async fn complete(&mut self) -> Result<PutResult> {
        if let Some(mut upload) = self.0.take() {
            self.1.lock().push(Box::pin(async move { upload.complete().await }));
        }
        Ok(NOT_YET)
    }

    async fn abort(&mut self) -> Result<()> {
        match self.0.take() {
            Some(mut upload) => upload.abort().await,
            None => Ok(()),
        }
    }
}

/// Runs a plan that writes files.
pub(crate) fn write_all_or_nothing(plan: Arc<dyn ExecutionPlan>, context: TaskContext) -> SendableRecordBatchStream {
    let (commits, usual, schema) = (Commits::default(), context.runtime_env(), plan.schema());
    let object_store_registry = Arc::new(Held(usual.object_store_registry.clone(), commits.clone()));
    let context = context.with_runtime(Arc::new(RuntimeEnv { object_store_registry, ..RuntimeEnv::clone(&usual) }));
    let written = stream::once(async move {
        let counts = collect(plan, Arc::new(context)).await?;
        let commits = std::mem::take(&mut *commits.lock());
        stream::iter(commits).buffer_unordered(CONCURRENT_COMMITS).boxed().try_collect::<Vec<_>>().await?;
        datafusion::common::Result::<_>::Ok(stream::iter(counts).map(Ok))
    });
    Box::pin(RecordBatchStreamAdapter::new(schema, written.try_flatten()))
}

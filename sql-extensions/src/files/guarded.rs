//! Holds every request to a store to an [`Access`], so that a link met in a folder leads nowhere either.

use std::fmt;
use std::future::ready;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::execution::object_store::ObjectStoreRegistry;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, Result,
};
use url::Url;

use super::Access;

#[derive(Debug)]
pub(crate) struct GuardedStores(pub Arc<dyn ObjectStoreRegistry>, pub Arc<Access>);

impl ObjectStoreRegistry for GuardedStores {
    fn register_store(&self, url: &Url, store: Arc<dyn ObjectStore>) -> Option<Arc<dyn ObjectStore>> {
        self.0.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> datafusion::common::Result<Arc<dyn ObjectStore>> {
        Ok(Arc::new(Guarded { store: self.0.get_store(url)?, url: url.clone(), access: self.1.clone() }))
    }
}

#[derive(Clone, Debug)]
struct Guarded {
    store: Arc<dyn ObjectStore>,
    url: Url,
    access: Arc<Access>,
}

impl fmt::Display for Guarded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

impl Guarded {
    fn check(&self, path: &Path) -> Result<&dyn ObjectStore> {
        let source = || "it leads outside what the server offers".into();
        match self.access.allows(&self.url, path) {
            true => Ok(&*self.store),
            false => Err(object_store::Error::PermissionDenied { path: path.to_string(), source: source() }),
        }
    }

    fn shows(&self, path: &Path) -> bool {
        !(self.url.scheme() == "file" && self.access.hides(path))
    }
}

#[async_trait]
impl ObjectStore for Guarded {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.check(path)?.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.check(path)?.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.check(path)?.get_opts(path, options).await
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.check(path)?.get_ranges(path, ranges).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let guard = self.clone();
        self.store.delete_stream(paths.and_then(move |path| ready(guard.check(&path).map(|_| path))).boxed())
    }

    /// Our own readers open what a listing gave them, so each file is checked here.
    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (guard, folder) = (self.clone(), prefix.cloned().unwrap_or_default());
        let files = match self.check(&folder) {
            Ok(store) => store.list(prefix),
            Err(refusal) => return stream::iter([Err(refusal)]).boxed(),
        };
        let checked = move |file: ObjectMeta| match guard.shows(&file.location) {
            // The file's name may itself be from outside.
            true if guard.check(&file.location).is_err() => Err(object_store::Error::PermissionDenied {
                path: folder.to_string(),
                source: "a link in it leads outside what the server offers".into(),
            }),
            is_shown => Ok(is_shown.then_some(file)),
        };
        files.try_filter_map(move |file| ready(checked(file))).boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let mut found = self.check(prefix.unwrap_or(&Path::default()))?.list_with_delimiter(prefix).await?;
        found.common_prefixes.retain(|folder| self.shows(folder));
        found.objects.retain(|file| self.shows(&file.location));
        found.objects.iter().try_for_each(|file| self.check(&file.location).map(drop))?;
        Ok(found)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.check(from)?;
        self.check(to)?.copy_opts(from, to, options).await
    }
}

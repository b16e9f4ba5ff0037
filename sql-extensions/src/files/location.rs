//! A path or URL, as a store and a place in it.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path as LocalPath, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use datafusion::catalog::Session;
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::execution::object_store::{ObjectStoreRegistry, ObjectStoreUrl};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use url::Url;

use super::Access;
use super::stores::{is_web, store_url, without_secrets};
use crate::joined;

const UNFINISHED_PREFIX: &str = ".unfinished-";
/// An unfinished file this old has no writer any more.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug)]
pub(crate) struct Location {
    /// For messages.
    pub name: String,
    pub store_url: ObjectStoreUrl,
    pub store: Arc<dyn ObjectStore>,
    pub path: Path,
    /// A web server has no folders to list.
    pub is_web: bool,
}

/// `None` for a URL.
pub(super) fn local_path_of(text: &str) -> Option<PathBuf> {
    let has_scheme = text.split_once("://").is_some_and(|(scheme, _)| scheme.chars().all(char::is_alphanumeric));
    let from_home = text.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    (!has_scheme && !text.starts_with("file:/")).then(|| from_home.unwrap_or(text.into()))
}

/// An absolute path without `..`, which keeps the name of a link and need not exist.
pub(super) fn resolved(path: &LocalPath) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => Ok(resolved(parent)?.join(name)),
        _ => path.canonicalize(),
    }
}

impl Location {
    /// A place that SQL names, if the session may touch it.
    pub fn admitted(text: &str, state: &dyn Session) -> Result<Location> {
        let stores = &*state.runtime_env().object_store_registry;
        let location = Location::parse(&Access::of(state.config()).admit(text)?, stores)?;
        let name = local_path_of(text).map_or(location.name, |path| path.display().to_string());
        Ok(Location { name, store: stores.get_store(location.store_url.as_ref())?, ..location })
    }

    pub fn parse(text: &str, stores: &dyn ObjectStoreRegistry) -> Result<Location> {
        if let Some(path) = local_path_of(text) {
            return Location::local(&path);
        }
        let malformed = |cause| plan_datafusion_err!("it is no URL: {cause}");
        let mut url = Url::parse(text).map_err(malformed)?;
        if !is_web(&url) {
            // In a key these are just characters.
            url = Url::parse(&text.replace('?', "%3F").replace('#', "%23")).map_err(malformed)?;
        }
        let (store_url, path) = (store_url(&url, stores)?, Path::from_url_path(url.path())?);
        let name = without_secrets(text).unwrap_or(text.into());
        Ok(Location { name, store: stores.get_store(store_url.as_ref())?, store_url, path, is_web: is_web(&url) })
    }

    pub fn local(path: &LocalPath) -> Result<Location> {
        Ok(Location {
            name: path.display().to_string(),
            store_url: ObjectStoreUrl::local_filesystem(),
            store: Arc::new(LocalFileSystem::new()),
            path: Path::from_absolute_path(resolved(path)?)?,
            is_web: false,
        })
    }

    /// Another place in the same store.
    pub fn at(&self, path: Path) -> Location {
        let name = match path.prefix_match(&self.path) {
            Some(parts) => {
                parts.fold(self.name.trim_end_matches('/').to_owned(), |name, part| name + "/" + part.as_ref())
            }
            None => format!("{}{path}", self.store_url.as_str().trim_start_matches("file://")),
        };
        Location { name, path, ..self.clone() }
    }

    pub fn is_local(&self) -> bool {
        self.store_url == ObjectStoreUrl::local_filesystem()
    }

    pub fn local_path(&self) -> Option<PathBuf> {
        self.is_local().then(|| LocalFileSystem::new().path_to_filesystem(&self.path).ok())?
    }

    /// `None` where there is no file.
    pub async fn status(&self) -> Result<Option<ObjectMeta>> {
        if let Some(status) = self.local_path().and_then(|path| path.metadata().ok())
            && !(status.is_file() || status.is_dir())
        {
            return Err(plan_datafusion_err!(
                "it is a pipe or a device, which cannot be read twice; save it to a file"
            ));
        }
        // A signed URL is good for GET alone.
        let found = match self.is_web {
            true => self.store.get(&self.path).await.map(|response| response.meta),
            false => self.store.head(&self.path).await,
        };
        match found {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    /// As [`Location::status`], in a few microseconds for a local file.
    pub async fn size(&self) -> Result<Option<u64>> {
        match self.local_path() {
            Some(path) => Ok(path.metadata().ok().map(|status| status.len())),
            None => Ok(self.status().await?.map(|status| status.size)),
        }
    }

    pub async fn read(&self) -> Result<Bytes> {
        Ok(self.store.get(&self.path).await?.bytes().await?)
    }

    /// Writes a whole file or nothing, durably. Returns false if the file exists and is not to be replaced.
    pub async fn write(&self, content: Bytes, replace: bool) -> Result<bool> {
        if let Some(path) = self.local_path() {
            let task = tokio::task::spawn_blocking(move || write_locally(&path, &content, replace));
            return Ok(joined(task.await)??);
        }
        let mode = if replace { PutMode::Overwrite } else { PutMode::Create };
        match self.store.put_opts(&self.path, content.into(), mode.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            other => Ok(other.map(|_| true)?),
        }
    }
}

fn make_folder(folder: &LocalPath) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    make_folder(parent)?;
    std::fs::create_dir_all(folder)?;
    std::fs::File::open(parent)?.sync_all()
}

/// object_store's own writer never waits for the disk.
fn write_locally(path: &LocalPath, content: &[u8], replace: bool) -> io::Result<bool> {
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    make_folder(folder)?;
    let permissions = PermissionsExt::from_mode(0o666);
    let mut file = tempfile::Builder::new().prefix(UNFINISHED_PREFIX).permissions(permissions).tempfile_in(folder)?;
    file.as_file_mut().write_all(content)?;
    file.as_file().sync_all()?;
    match if replace { file.persist(path) } else { file.persist_noclobber(path) } {
        Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        other => other.map_err(io::Error::from).and_then(|_| std::fs::File::open(folder)?.sync_all()).map(|()| true),
    }
}

/// Removes the file if a writer that was killed left it behind.
pub(crate) fn remove_if_abandoned(folder: &Location, file: &ObjectMeta) {
    let age = std::time::SystemTime::from(file.last_modified).elapsed();
    if file.location.filename().is_some_and(|name| name.starts_with(UNFINISHED_PREFIX))
        && age.is_ok_and(|age| age > ABANDONED_AFTER)
    {
        // It is out of sight, so it may as well stay if it must.
        folder.at(file.location.clone()).local_path().map(std::fs::remove_file);
    }
}

//! Where models are kept: the file `<name>/<version>.wfm` in a folder, a bucket or memory.
//!
//! There is no index and no lock. A version is taken by creating its file, which only one writer
//! can do, and is dropped by putting a marker in its place, so that its number stays taken.

mod loaded;
mod statements;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use datafusion::common::{Result, plan_err};
use datafusion::execution::object_store::ObjectStoreRegistry;
use object_store::ObjectMeta;
use object_store::path::Path;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use warpframe_models::Model;
use warpframe_models::names::Name;

pub(crate) use loaded::Loaded;
pub(crate) use statements::ModelStatement;

use crate::error::cause;
use crate::failure::within;
use crate::files::{Location, remove_if_abandoned};
use crate::{ErrorKind, joined};

const EXTENSION: &str = ".wfm";
const DROPPED: &[u8] = b"dropped\n";
/// What file systems allow.
const MOST_FOLDER_BYTES: usize = 255;
/// For how many names the last model used is kept decoded, to spare the next statement the reading.
const CACHED_MODELS: usize = 8;

#[derive(Debug)]
pub(crate) struct ModelStore {
    address: String,
    stores: Arc<dyn ObjectStoreRegistry>,
    /// Found at first use, so that statements without models do not depend on it.
    root: OnceLock<Location>,
    recent: Mutex<VecDeque<(ObjectMeta, Arc<Model>)>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Version {
    pub name: String,
    pub number: u32,
    file: Location,
    status: ObjectMeta,
}

/// Only characters that mean nothing to any store, and no capitals, since some ignore case.
fn folder_name(name: &str) -> String {
    let encoded = |byte: u8| match byte {
        b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    };
    name.bytes().map(encoded).collect()
}

impl Version {
    async fn is_dropped(&self) -> Result<bool> {
        Ok(self.status.size == DROPPED.len() as u64 && self.file.read().await? == DROPPED)
    }

    fn unreadable(&self, why: impl std::fmt::Display) -> datafusion::common::DataFusionError {
        ErrorKind::Storage
            .error(format!("cannot read model \"{}@{}\" from {}: {why}", self.name, self.number, self.file.name))
    }

    /// The file, and the model that it is known to hold.
    async fn read(&self) -> Result<(Bytes, Model)> {
        let bytes = self.file.read().await.map_err(|error| self.unreadable(cause(&error)))?;
        let decode = move || Model::from_file(&bytes).map(|model| (bytes, model));
        joined(tokio::task::spawn_blocking(decode).await)?.map_err(|why| self.unreadable(why))
    }
}

impl ModelStore {
    /// Without an address, the models are in memory.
    pub fn new(address: Option<String>, stores: Arc<dyn ObjectStoreRegistry>) -> ModelStore {
        let address = address.unwrap_or("memory://models".into());
        ModelStore { address, stores, root: OnceLock::new(), recent: Mutex::default() }
    }

    pub fn check_name(name: &str) -> Result<()> {
        if name.is_empty() || name.contains('@') {
            return plan_err!("a model's name cannot be empty or contain @, which marks a version");
        } else if folder_name(name).len() > MOST_FOLDER_BYTES {
            return plan_err!(
                "a model's name may have {MOST_FOLDER_BYTES} bytes, where each that is not a-z, 0-9, _ or - counts as 3"
            );
        }
        Ok(())
    }

    fn failed(&self, error: impl Into<datafusion::common::DataFusionError>) -> datafusion::common::DataFusionError {
        within(format_args!("cannot use the model store {}", self.address), error)
    }

    fn root(&self) -> Result<&Location> {
        if let Some(root) = self.root.get() {
            return Ok(root);
        }
        let root = Location::parse(&self.address, &*self.stores).map_err(|error| self.failed(error))?;
        Ok(self.root.get_or_init(|| root))
    }

    /// `relative` is made of [`folder_name`]s and numbers.
    fn place(&self, relative: &str) -> Result<Location> {
        let root = self.root()?;
        Ok(root.at(Path::parse(format!("{}/{relative}", root.path))?))
    }

    /// The names that have a folder, though all their versions may be dropped.
    async fn folders(&self) -> Result<Vec<String>> {
        let root = self.root()?;
        let listed = root.store.list_with_delimiter(Some(&root.path)).await.map_err(|error| self.failed(error))?;
        let name = |folder: &str| {
            Some(percent_decode_str(folder).decode_utf8().ok()?.into_owned()).filter(|name| folder_name(name) == folder)
        };
        let mut names: Vec<String> =
            listed.common_prefixes.iter().filter_map(|folder| name(folder.filename()?)).collect();
        names.sort_unstable();
        Ok(names)
    }

    /// The oldest first, with those that are dropped.
    async fn numbers_taken(&self, name: &str) -> Result<Vec<Version>> {
        if ModelStore::check_name(name).is_err() {
            return Ok(Vec::new());
        }
        let folder = self.place(&folder_name(name))?;
        let listed = folder.store.list_with_delimiter(Some(&folder.path)).await.map_err(|error| self.failed(error))?;
        let version = |status: ObjectMeta| {
            remove_if_abandoned(&folder, &status);
            let digits = status.location.filename()?.strip_suffix(EXTENSION)?;
            let number = digits.parse().ok().filter(|number: &u32| number.to_string() == digits)?;
            Some(Version { name: name.into(), number, file: folder.at(status.location.clone()), status })
        };
        let mut versions: Vec<Version> = listed.objects.into_iter().filter_map(version).collect();
        versions.sort_unstable_by_key(|version| version.number);
        Ok(versions)
    }

    async fn versions(&self, name: &str) -> Result<Vec<Version>> {
        let mut versions = Vec::new();
        for version in self.numbers_taken(name).await? {
            if !version.is_dropped().await? {
                versions.push(version);
            }
        }
        Ok(versions)
    }

    /// The versions of each model, in the order of their names.
    pub async fn all(&self) -> Result<Vec<Vec<Version>>> {
        let names = self.folders().await?;
        let mut all = futures::future::try_join_all(names.iter().map(|name| self.versions(name))).await?;
        all.retain(|versions| !versions.is_empty());
        Ok(all)
    }

    /// All versions of `name`, or the one that `name@2` says. The inner error says that there is none.
    async fn find(&self, reference: &Name) -> Result<Result<Vec<Version>>> {
        let (text, number) =
            reference.text.rsplit_once('@').map_or((&*reference.text, None), |(text, number)| (text, Some(number)));
        let (name, mut versions) = (Name { text: text.into(), ..*reference }, self.versions(text).await?);
        if versions.is_empty() {
            let mut all = self.all().await?;
            match name.find("model", all.iter().map(|versions| &*versions[0].name)) {
                Ok(position) => versions = all.swap_remove(position),
                Err(missing) => return Ok(Err(ErrorKind::NotFound.error(missing.to_string()))),
            }
        }
        let newest = versions[versions.len() - 1].number;
        versions.retain(|version| number.is_none_or(|number| number.parse() == Ok(version.number)));
        let missing = || {
            ErrorKind::NotFound
                .error(format!("model {name} has no version {}; its newest is {newest}", number.unwrap_or_default()))
        };
        Ok(Some(versions).filter(|versions| !versions.is_empty()).ok_or_else(missing))
    }

    async fn newest(&self, reference: &Name) -> Result<Version> {
        Ok(self.find(reference).await??.into_iter().next_back().expect("`find` gives some"))
    }

    async fn load(&self, version: &Version) -> Result<Arc<Model>> {
        if let Some((_, model)) = self.recent.lock().iter().find(|(status, _)| *status == version.status) {
            return Ok(model.clone());
        }
        Ok(self.remember(version.status.clone(), version.read().await?.1))
    }

    fn remember(&self, status: ObjectMeta, model: Model) -> Arc<Model> {
        let (model, mut recent) = (Arc::new(model), self.recent.lock());
        recent.retain(|(other, _)| other.location.parts().rev().nth(1) != status.location.parts().rev().nth(1));
        recent.push_front((status, model.clone()));
        recent.truncate(CACHED_MODELS);
        model
    }

    /// Where the files are, if they are local.
    pub fn folder(&self) -> Result<Option<std::path::PathBuf>> {
        Ok(self.root()?.local_path())
    }

    fn file(&self, name: &str, number: u32) -> Result<Location> {
        self.place(&format!("{}/{number}{EXTENSION}", folder_name(name)))
    }

    /// Stores a model as its `file`, and returns its version's number, counted from 1.
    pub async fn add(&self, name: &str, file: Bytes, model: Model) -> Result<u32> {
        let last = self.numbers_taken(name).await?.pop().map_or(0, |version| version.number);
        for number in (last..u32::MAX).map(|taken| taken + 1) {
            let place = self.file(name, number)?;
            let written = place.write(file.clone(), false).await;
            if written
                .map_err(|error| within(format_args!("cannot store model \"{name}\" as {}", place.name), error))?
            {
                if let Ok(Some(status)) = place.status().await {
                    self.remember(status, model);
                }
                return Ok(number);
            }
        }
        plan_err!("model \"{name}\" has used up its version numbers")
    }
}

//! Which files and URLs SQL may touch.

use std::io;
use std::path::{Component, Path as LocalPath, PathBuf};
use std::sync::Arc;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::prelude::SessionConfig;
use datafusion::sql::parser::Statement;
use object_store::path::Path;
use tempfile::{NamedTempFile, TempDir};
use url::Url;

use super::location::local_path_of;
use super::stores::{is_web, real_scheme, without_secrets};
use crate::ErrorKind;
use crate::failure::within;

const MOST_PATH_BYTES: usize = 8192;

/// It travels in the session's configuration. By default it allows everything.
#[derive(Debug, Default)]
pub(crate) struct Access(Option<Fence>);

/// Its paths have no links in them.
#[derive(Debug)]
struct Fence {
    root: PathBuf,
    urls: Vec<(Url, Path)>,
    hidden: Vec<PathBuf>,
    /// For local copies of remote files.
    scratch: TempDir,
}

/// Where an absolute path leads, or would if it were made.
fn followed(path: &LocalPath) -> io::Result<PathBuf> {
    let existing = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok()).unwrap_or(path);
    let rest = path.strip_prefix(existing).map_err(io::Error::other)?;
    match rest.components().all(|part| matches!(part, Component::Normal(_))) {
        true => Ok(existing.canonicalize()?.join(rest)),
        false => Err(io::ErrorKind::NotFound.into()),
    }
}

fn is_same_store(allowed: &Url, given: &Url) -> bool {
    // In Azure's URLs the user is the container.
    let usual_port = is_web(allowed).then(|| if allowed.scheme() == "http" { 80 } else { 443 });
    (allowed.scheme(), allowed.host_str()) == (real_scheme(given), given.host_str())
        && allowed.port().or(usual_port) == given.port().or(usual_port)
        && (is_web(allowed) || allowed.username() == given.username())
}

impl Fence {
    fn holds(&self, path: &LocalPath) -> bool {
        followed(path).is_ok_and(|real| {
            let is_shown = !self.hidden.iter().any(|hidden| real.starts_with(hidden));
            (real.starts_with(&self.root) && is_shown) || real.starts_with(self.scratch.path())
        })
    }
}

impl Access {
    /// Allows only `root` without `hidden`, and what is under `urls`.
    pub fn only(root: &LocalPath, urls: &[String], hidden: &[PathBuf]) -> Result<Access> {
        let folder = std::fs::read_dir(root).and_then(|_| root.canonicalize());
        let root = folder.map_err(|error| within(format_args!("cannot use {} as the root", root.display()), error))?;
        let prefix = |text: &String| {
            let url = Url::parse(text).ok().filter(|url| url.has_host() && url.scheme() != "file");
            let url = url.ok_or_else(|| plan_datafusion_err!("'{text}' is no store URL such as s3://bucket/folder"))?;
            Ok((url.clone(), Path::from_url_path(url.path())?))
        };
        let hidden = hidden.iter().map(|path| followed(&std::path::absolute(path)?)).collect::<io::Result<_>>()?;
        let scratch = TempDir::new_in(std::env::temp_dir().canonicalize()?)?;
        Ok(Access(Some(Fence { root, urls: urls.iter().map(prefix).collect::<Result<_>>()?, hidden, scratch })))
    }

    pub fn of(config: &SessionConfig) -> Arc<Access> {
        config.get_extension().unwrap_or_default()
    }

    pub fn allows(&self, store: &Url, path: &Path) -> bool {
        self.0.as_ref().is_none_or(|fence| match store.scheme() {
            "file" => fence.holds(&LocalPath::new("/").join(path.as_ref())),
            _ => fence.urls.iter().any(|(url, prefix)| is_same_store(url, store) && path.prefix_matches(prefix)),
        })
    }

    /// Whether a listing leaves this local path out.
    pub(super) fn hides(&self, path: &Path) -> bool {
        let path = LocalPath::new("/").join(path.as_ref());
        self.0.iter().flat_map(|fence| &fence.hidden).any(|hidden| path.starts_with(hidden))
    }

    /// The path or URL to use for what SQL wrote. A relative path starts at the root. A refusal
    /// does not tell whether there is such a file.
    pub fn admit(&self, text: &str) -> Result<String> {
        let local = local_path_of(text);
        if local.is_some() && text.len() > MOST_PATH_BYTES {
            return plan_err!("a path may have {MOST_PATH_BYTES} bytes");
        }
        let Some(fence) = &self.0 else { return Ok(text.into()) };
        let Some(path) = local.map(|path| fence.root.join(path)) else {
            let allowed = |url: &Url| Path::from_url_path(url.path()).is_ok_and(|path| self.allows(url, &path));
            return match Url::parse(text).is_ok_and(|url| allowed(&url)) {
                true => Ok(text.into()),
                false => Err(ErrorKind::Denied.error("it is outside the server's root and the URLs that it allows")),
            };
        };
        let goes_up = |ancestor: &&LocalPath| ancestor.ends_with("..");
        match path.ancestors().filter(goes_up).chain([&*path]).all(|step| fence.holds(step)) {
            true => Ok(path.to_string_lossy().into()),
            false => Err(ErrorKind::Denied.error("it is outside what the server's root offers")),
        }
    }

    /// Admits the paths that DataFusion opens by itself.
    pub fn admit_statement(&self, statement: &mut Statement) -> Result<()> {
        let paths = match statement {
            Statement::Explain(explain) => return self.admit_statement(&mut explain.statement),
            Statement::CopyTo(copy) => std::slice::from_mut(&mut copy.target),
            // Such a table opens its file without a store.
            Statement::CreateExternalTable(table) if table.unbounded && self.0.is_some() => {
                return Err(ErrorKind::Denied.error("the server has no UNBOUNDED tables"));
            }
            Statement::CreateExternalTable(table) => &mut table.locations,
            _ => return Ok(()),
        };
        for path in paths {
            let name = without_secrets(path).unwrap_or(path.clone());
            *path = self.admit(path).map_err(|error| within(format_args!("cannot use '{name}'"), error))?;
        }
        Ok(())
    }

    pub(super) fn scratch_file(&self) -> io::Result<NamedTempFile> {
        self.0.as_ref().map_or_else(NamedTempFile::new, |fence| NamedTempFile::new_in(&fence.scratch))
    }
}

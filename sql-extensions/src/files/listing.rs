//! Finds the files that a path, a folder or a glob means, and the Hive partitions that they lie in.

use std::collections::BTreeMap;
use std::io::Write;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use futures::{StreamExt, TryStreamExt, stream};
use glob::Pattern;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};
use percent_encoding::percent_decode_str;
use tempfile::{NamedTempFile, TempPath};

use super::Location;
use crate::{ErrorKind, blocking};

const CONCURRENT_LISTINGS: usize = 16;
/// Ends a loop of links.
const MOST_DEPTH: usize = 32;
const HIVE_NULL: &str = "__HIVE_DEFAULT_PARTITION__";

#[derive(Clone, Debug)]
pub(super) struct Listed {
    pub location: Location,
    pub status: ObjectMeta,
    /// The `key=value` folders between the listed one and the file.
    pub partitions: Vec<(String, Option<String>)>,
}

impl Listed {
    pub async fn takes_ranges(&self) -> bool {
        self.location.store.get_range(&self.location.path, 0..1).await.is_ok()
    }

    /// Downloads the file, which from then on means the copy.
    pub async fn move_to_disk(&mut self, to: NamedTempFile) -> Result<TempPath> {
        let (mut file, copy) = to.into_parts();
        let mut parts = self.location.store.get(&self.location.path).await?.into_stream();
        while let Some(part) = parts.try_next().await? {
            blocking(|| file.write_all(&part))?;
        }
        self.location = Location { name: self.location.name.clone(), ..Location::local(&copy)? };
        self.status = self.location.store.head(&self.location.path).await?;
        Ok(copy)
    }
}

pub(super) struct Listing {
    pub files: Vec<Listed>,
    /// Whether the user named a folder, and so did not choose among its files.
    pub is_folder: bool,
}

/// The folder before the first wildcard, and the parts after it. A local name that exists is no pattern.
fn split_pattern(location: &Location) -> (Location, Vec<String>) {
    let parts: Vec<_> = location.path.parts().collect();
    let up_to = |end: usize| Path::from_iter(parts[..end].iter().cloned());
    let exists = |end: usize| location.at(up_to(end)).local_path().is_some_and(|path| path.exists());
    let is_pattern = |at: &usize| parts[*at].as_ref().contains(['*', '?', '[']) && !exists(at + 1);
    match (0..parts.len()).find(is_pattern) {
        Some(first) => {
            let mut base = location.at(up_to(first));
            let written: Vec<&str> = location.name.trim_end_matches('/').split('/').collect();
            base.name = Some(written[..written.len().saturating_sub(parts.len() - first)].join("/"))
                .filter(|name| !name.is_empty())
                .unwrap_or(".".into());
            (base, parts[first..].iter().map(|part| part.as_ref().to_owned()).collect())
        }
        None => (location.clone(), Vec::new()),
    }
}

/// Writers keep checksums, logs and unfinished files under such names.
fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || (name.starts_with('_') && !name.contains('='))
}

/// In the order of their paths.
pub(super) async fn list(location: &Location) -> Result<Listing> {
    if let Some(status) = location.status().await? {
        let only = Listed { location: location.clone(), status, partitions: Vec::new() };
        return Ok(Listing { files: vec![only], is_folder: false });
    } else if location.is_web {
        return Err(ErrorKind::NotFound.error("there is no such file"));
    }
    let (base, mut parts) = split_pattern(location);
    let is_folder = parts.is_empty() || location.name.ends_with('/');
    if is_folder || parts.last().is_some_and(|last| last == "**") {
        parts.push("*".into());
    }
    let patterns: Vec<Pattern> = (parts.iter().map(|part| Pattern::new(part)).collect::<Result<_, _>>())
        .map_err(|cause| plan_datafusion_err!("it is no glob: {}", cause.msg))?;
    let matches = |next: usize, name: &str| {
        patterns[next].matches(name) && (!is_hidden(name) || parts[next].starts_with(['.', '_']))
    };

    // Each folder to list comes with the first pattern that is yet to match.
    let (mut files, mut folders, mut passed_over) = (BTreeMap::new(), vec![(base.path.clone(), 0)], false);
    for _ in 0..MOST_DEPTH {
        folders.sort_unstable();
        folders.dedup();
        let list = |(folder, next): (Path, usize)| {
            let store = base.store.clone();
            async move { store.list_with_delimiter(Some(&folder)).await.map(|found| (found, next)) }
        };
        let lists = stream::iter(std::mem::take(&mut folders)).map(list).buffered(CONCURRENT_LISTINGS);
        for (found, first) in lists.try_collect::<Vec<_>>().await? {
            let next = (first..parts.len()).find(|&at| parts[at] != "**").unwrap_or(first);
            let is_last = next + 1 == parts.len();
            for file in found.objects.into_iter().filter(|_| is_last) {
                if matches(next, file.location.filename().unwrap_or_default()) {
                    files.insert(file.location.clone(), file);
                }
            }
            for folder in found.common_prefixes {
                let name = folder.filename().unwrap_or_default();
                if !is_last && matches(next, name) {
                    folders.push((folder.clone(), next + 1));
                }
                match !is_hidden(name) {
                    true if first < next || (is_last && name.contains('=')) => folders.push((folder, first)),
                    visible => passed_over |= visible && is_folder,
                }
            }
        }
    }
    if !folders.is_empty() {
        return plan_err!("its folders are nested more than {MOST_DEPTH} deep");
    } else if files.is_empty() && passed_over {
        return plan_err!("it holds only folders; end the path with /** to read the files in them");
    } else if files.is_empty() {
        return Err(ErrorKind::NotFound.error("there is no such file"));
    }
    let listed = |status: ObjectMeta| Listed {
        location: base.at(status.location.clone()),
        partitions: partitions(&base.path, &status.location),
        status,
    };
    Ok(Listing { files: files.into_values().map(listed).collect(), is_folder })
}

fn partitions(base: &Path, file: &Path) -> Vec<(String, Option<String>)> {
    let mut folders: Vec<_> = file.prefix_match(base).into_iter().flatten().collect();
    folders.pop();
    let decoded = |text: &str| percent_decode_str(text).decode_utf8().map_or(text.to_owned(), String::from);
    let pairs = folders.iter().filter_map(|folder| folder.as_ref().split_once('='));
    pairs.map(|(key, value)| (decoded(key), (value != HIVE_NULL).then(|| decoded(value)))).collect()
}

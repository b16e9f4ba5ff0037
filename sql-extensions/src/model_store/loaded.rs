//! A model that has been read, and whether its name still stands for it.

use std::sync::Arc;

use datafusion::common::Result;
use warpframe_models::Model;
use warpframe_models::names::Name;

use super::{DROPPED, ModelStore, Version};
use crate::files::Location;

#[derive(Debug)]
pub(crate) struct Loaded {
    pub model: Arc<Model>,
    version: Version,
    store: Arc<ModelStore>,
    /// The next version's file, unless a version was asked for.
    next: Option<Location>,
    /// The first file of a model whose name is just as it was asked for, where this one's differs in case.
    closer: Option<Location>,
}

impl ModelStore {
    /// The newest version of `name`, or the version that `name@2` says.
    pub async fn get(self: &Arc<Self>, reference: &Name) -> Result<Loaded> {
        let version = self.newest(reference).await?;
        let (asked, is_pinned) =
            reference.text.rsplit_once('@').map_or((&*reference.text, false), |(name, _)| (name, true));
        Ok(Loaded {
            model: self.load(&version).await?,
            next: (!is_pinned).then(|| self.file(&version.name, version.number.saturating_add(1))).transpose()?,
            closer: (asked != version.name).then(|| self.file(asked, 1)).transpose()?,
            store: self.clone(),
            version,
        })
    }
}

impl Loaded {
    pub fn name(&self) -> &str {
        &self.version.name
    }

    pub fn number(&self) -> u32 {
        self.version.number
    }

    /// Numbers have no gaps, so this needs no listing, and sees what other processes did too.
    pub async fn is_current(&self) -> Result<bool> {
        if let Some(closer) = &self.closer
            && closer.size().await?.is_some()
        {
            return Ok(false);
        }
        if let Some(next) = &self.next {
            let (mut number, mut size) = (self.number().saturating_add(1), next.size().await?);
            while size == Some(DROPPED.len() as u64) && number < u32::MAX {
                number += 1;
                size = self.store.file(self.name(), number)?.size().await?;
            }
            if size.is_some() {
                return Ok(false);
            }
        }
        Ok(self.version.file.size().await? == Some(self.version.status.size))
    }
}

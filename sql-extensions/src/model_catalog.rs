//! A session's models, in memory. Training into a name adds a version.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use parking_lot::RwLock;
use warpframe_models::Model;
use warpframe_models::names::Name;

use crate::external;

#[derive(Debug, Default)]
pub(crate) struct ModelCatalog {
    versions: RwLock<BTreeMap<String, Vec<Arc<Model>>>>,
}

impl ModelCatalog {
    pub fn check_name(name: &str) -> Result<()> {
        if name.is_empty() || name.contains('@') {
            return plan_err!("a model's name cannot be empty or contain @, which marks a version");
        }
        Ok(())
    }

    /// Returns the new version's number, counted from 1.
    pub fn add(&self, name: &str, model: Model) -> usize {
        let mut all = self.versions.write();
        let versions = all.entry(name.to_owned()).or_default();
        versions.push(Arc::new(model));
        versions.len()
    }

    /// The newest version of `name`, or the version that `name@2` says.
    pub fn get(&self, reference: &Name) -> Result<Arc<Model>> {
        let (text, version) = match reference.text.rsplit_once('@') {
            Some((text, version)) => (text, Some(version)),
            None => (reference.text.as_str(), None),
        };
        let name = Name { text: text.to_owned(), ..*reference };
        let all = self.versions.read();
        let position = name.find("model", all.keys().map(String::as_str)).map_err(external)?;
        let versions = all.values().nth(position).map_or(&[][..], Vec::as_slice);
        let number = version.map_or(Some(versions.len()), |version| version.parse().ok());
        match number.and_then(|number| versions.get(number.checked_sub(1)?)) {
            Some(model) => Ok(model.clone()),
            None => plan_err!(
                "model {name} has no version {}; its newest is {}",
                version.unwrap_or_default(),
                versions.len()
            ),
        }
    }
}

//! Where tables are kept. One is replaced in a single step, so that no other statement finds it missing.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{SchemaProvider, TableProvider};
use datafusion::common::{DataFusionError, Result, plan_err};
use parking_lot::RwLock;

use crate::ErrorKind;
use crate::cached_table::CachedTable;

type Table = Arc<dyn TableProvider>;

#[derive(Debug, Default)]
pub(crate) struct Tables(RwLock<HashMap<String, Table>>);

pub(crate) fn already_exists(name: &str) -> DataFusionError {
    ErrorKind::AlreadyExists.error(format!("table \"{name}\" already exists"))
}

#[async_trait]
impl SchemaProvider for Tables {
    fn table_names(&self) -> Vec<String> {
        self.0.read().keys().cloned().collect()
    }

    async fn table(&self, name: &str) -> Result<Option<Table>> {
        Ok(self.0.read().get(name).cloned())
    }

    fn register_table(&self, name: String, table: Table) -> Result<Option<Table>> {
        match self.0.write().entry(name) {
            Entry::Occupied(taken) => return Err(already_exists(taken.key())),
            Entry::Vacant(free) => free.insert(table),
        };
        Ok(None)
    }

    fn deregister_table(&self, name: &str) -> Result<Option<Table>> {
        Ok(self.0.write().remove(name))
    }

    fn table_exist(&self, name: &str) -> bool {
        self.0.read().contains_key(name)
    }
}

/// A table's place in the catalog.
#[derive(Clone, Debug)]
pub(crate) struct TableSlot {
    pub schema: Arc<dyn SchemaProvider>,
    pub name: String,
}

impl TableSlot {
    pub async fn get(&self) -> Result<Option<Table>> {
        self.schema.table(&self.name).await
    }

    /// Fails if the place is taken.
    pub fn add(&self, table: Table) -> Result<()> {
        self.schema.register_table(self.name.clone(), table).map(drop)
    }

    pub fn set(&self, table: Option<Table>) -> Result<()> {
        if let (Some(Tables(tables)), Some(table)) = (self.schema.downcast_ref(), &table) {
            let _old = tables.write().insert(self.name.clone(), table.clone());
            return Ok(());
        }
        self.schema.deregister_table(&self.name)?;
        table.map_or(Ok(()), |table| self.add(table))
    }

    /// Drops the snapshot, and brings back the table that it stood in for.
    pub async fn uncache(&self, if_exists: bool) -> Result<()> {
        match self.get().await?.as_ref().and_then(CachedTable::of) {
            Some(cached) => self.set(cached.original.clone()),
            None if if_exists => Ok(()),
            None => plan_err!("table \"{}\" is not cached", self.name),
        }
    }
}

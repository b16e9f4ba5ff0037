//! The names that a session knows, for completing what a user types.

use std::sync::Arc;

use datafusion::catalog::{SchemaProvider, TableProvider};
use datafusion::common::Result;
use datafusion::execution::SessionState;

use crate::Session;
use crate::files::FileTable;

/// Files are opened for their columns only if that is quick.
const MOST_OPENED_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Names {
    /// Each with its columns.
    pub tables: Vec<(String, Vec<String>)>,
    pub models: Vec<String>,
    pub functions: Vec<String>,
    pub settings: Vec<String>,
}

pub(crate) fn default_schema(state: &SessionState) -> Option<Arc<dyn SchemaProvider>> {
    state.schema_for_ref("t").ok()
}

fn columns(table: &dyn TableProvider) -> Vec<String> {
    table.schema().fields().iter().map(|field| field.name().clone()).collect()
}

impl Session {
    pub async fn names(&self) -> Result<Names> {
        let (state, mut tables) = (self.context().state(), Vec::new());
        if let Some(schema) = default_schema(&state) {
            for name in schema.table_names() {
                tables.extend(schema.table(&name).await?.map(|table| (name, columns(&*table))));
            }
        }
        let functions = state.scalar_functions().keys().chain(state.aggregate_functions().keys());
        Ok(Names {
            tables,
            models: self
                .shared
                .models
                .all()
                .await
                .into_iter()
                .flatten()
                .map(|versions| versions[0].name.clone())
                .collect(),
            functions: functions
                .chain(state.window_functions().keys())
                .chain(state.table_functions().keys())
                .cloned()
                .chain(crate::aggregates::function_names())
                .collect(),
            settings: state.config_options().entries().into_iter().map(|entry| entry.key).collect(),
        })
    }

    /// The columns of a local file, or none if it would take long to find them.
    pub async fn columns_of_file(&self, path: &str) -> Vec<String> {
        let is_quick = |status: std::fs::Metadata| status.len() <= MOST_OPENED_BYTES || path.ends_with(".parquet");
        match std::fs::metadata(path).is_ok_and(|status| status.is_file() && is_quick(status)) {
            true => FileTable::open(&self.context().state(), path, None)
                .await
                .map_or(Vec::new(), |(table, _)| columns(&table)),
            false => Vec::new(),
        }
    }
}

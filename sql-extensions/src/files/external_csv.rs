//! CREATE EXTERNAL TABLE over CSV files, where their columns are to be inferred.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::common::Result;
use datafusion::datasource::provider::DefaultTableFactory;
use datafusion::logical_expr::CreateExternalTable;
use warpframe_models::options::Value;

use super::format::Format;
use super::{CsvSettings, FileTable};

/// A table with declared columns, a folder to insert into, or other options stays DataFusion's.
#[derive(Debug)]
pub(crate) struct ExternalCsv;

fn as_read_csv_option((key, value): (&String, &String)) -> Option<(String, Value)> {
    match key.as_str() {
        "format.has_header" => Some(("header".into(), Value::Boolean(value.to_lowercase().parse().ok()?))),
        "format.delimiter" if value.len() == 1 => Some(("delimiter".into(), Value::Text(value.clone()))),
        _ => None,
    }
}

#[async_trait]
impl TableProviderFactory for ExternalCsv {
    async fn create(&self, state: &dyn Session, table: &CreateExternalTable) -> Result<Arc<dyn TableProvider>> {
        if let [path] = &table.locations[..]
            && Format::of(path) == Some(Format::Csv)
            && !std::path::Path::new(path).is_dir()
            && table.schema.fields().is_empty()
            && table.table_partition_cols.is_empty()
            && !table.unbounded
            && let Some(options) = table.options.iter().map(as_read_csv_option).collect()
        {
            return Ok(Arc::new(FileTable::open(state, path, Some(CsvSettings::new(options)?)).await?.0));
        }
        DefaultTableFactory::new().create(state, table).await
    }
}

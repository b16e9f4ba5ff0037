//! One local Parquet file that goes straight into one of our functions. DataFusion's general table
//! reads the footer, gathers statistics and plans a scan that placement would then replace, which
//! takes longer than training on a small file does.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DFSchema, Result};
use datafusion::datasource::file_format::parquet::transform_schema_to_view;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionConfig;
use warpframe_kernels::parquet::ParquetFile;

use super::Access;
use crate::external;
use crate::operators::{Exec, ParquetScan};
use crate::scope::HasWorkers;

#[derive(Debug)]
pub(crate) struct ParquetTable {
    file: Arc<ParquetFile>,
    schema: SchemaRef,
}

impl ParquetTable {
    /// `None` unless the path is one such file, and the settings are the ones that this mirrors.
    pub fn open(path: &str, config: &SessionConfig) -> Result<Option<ParquetTable>> {
        let Ok(path) = &Access::of(config).admit(path) else { return Ok(None) };
        let options = &config.options().execution.parquet;
        let usual = options.skip_metadata
            && options.schema_force_view_types
            && options.pruning
            && !options.binary_as_string
            && options.coerce_int96.is_none()
            && config.get_extension::<HasWorkers>().is_none();
        if !(usual && path.ends_with(".parquet") && Path::new(path).is_file()) {
            return Ok(None);
        }
        let file = ParquetFile::open(std::path::absolute(path)?).map_err(external)?;
        let fields =
            file.schema().fields().iter().map(|field| field.as_ref().clone().with_metadata(Default::default()));
        let schema = Arc::new(transform_schema_to_view(&Schema::new(fields.collect::<Vec<_>>())));
        let file = Arc::new(file.viewed_as(&schema).map_err(external)?);
        Ok(Some(ParquetTable { file, schema }))
    }
}

#[async_trait]
impl TableProvider for ParquetTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        // A view outlives its statement, and the file may have been written again since.
        let file = match self.file.is_current() {
            true => self.file.clone(),
            false => ParquetFile::open(self.file.path().into())
                .and_then(|file| file.viewed_as(&self.schema))
                .map_err(external)?
                .into(),
        };
        let predicate = conjunction(filters.iter().cloned())
            .map(|filter| state.create_physical_expr(filter, &DFSchema::try_from(self.schema.clone())?))
            .transpose()?;
        let schema =
            projection.map_or(Ok(self.schema.clone()), |columns| self.schema.project(columns).map(Arc::new))?;
        let scan = ParquetScan::new(&[(file, 0..i64::MAX)], &self.schema, schema.clone(), predicate);
        Ok(Arc::new(Exec::new(Arc::new(scan), None, schema)))
    }
}

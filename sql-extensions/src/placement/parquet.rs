//! Replaces DataFusion's scan of local Parquet files with ours, keeping its pruning of row groups.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::{ParquetAccessPlan, ParquetFileMetrics, RowGroupAccessPlanFilter};
use datafusion::datasource::physical_plan::{FileScanConfig, FileSource, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::local::LocalFileSystem;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_optimizer::pruning::{PruningPredicate, build_pruning_predicate};
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet};
use rayon::prelude::*;
use warpframe_kernels::parquet::{ParquetFile, Scan};

use super::Plan;
use super::stretch::project;
use crate::external;
use crate::operators::{ParquetScan, Rows};

/// Below this size, DataFusion's one thread for each row group is quick enough.
const LEAST_PLAIN_SCAN_BYTES: u64 = 8 << 20;

/// Our scan, and the expressions that DataFusion had pushed into its own.
pub(super) struct Takeover {
    pub scan: Arc<ParquetScan>,
    pub projection: Option<Rows>,
}

pub(super) fn scan_config(plan: &Plan) -> Option<&FileScanConfig> {
    plan.downcast_ref::<DataSourceExec>()?.data_source().downcast_ref()
}

/// A file that was cut into ranges appears once.
pub(super) fn distinct_files(config: &FileScanConfig) -> Vec<&PartitionedFile> {
    let mut seen = HashSet::new();
    let all = config.file_groups.iter().flat_map(|group| group.iter());
    all.filter(|file| seen.insert(file.path())).collect()
}

/// `wanted` says that the rows go to the GPU or to learning. Other scans are taken over only where
/// DataFusion would leave threads idle and has no filter to skip pages by.
pub(super) fn take_over(plan: &Plan, wanted: bool, options: &ConfigOptions) -> Result<Option<Takeover>> {
    let Some((config, source)) =
        scan_config(plan).and_then(|c| Some((c, c.file_source.downcast_ref::<ParquetSource>()?)))
    else {
        return Ok(None);
    };
    let (files, threads) = (distinct_files(config), options.execution.target_partitions);
    let bytes: u64 = files.iter().map(|file| file.object_meta.size).sum();
    let worthwhile = wanted || (source.filter().is_none() && files.len() < threads && bytes >= LEAST_PLAIN_SCAN_BYTES);
    let parquet = &source.table_parquet_options().global;
    let filters_itself = parquet.pushdown_filters || options.execution.parquet.pushdown_filters;
    let ordinary = config.object_store_url == ObjectStoreUrl::local_filesystem()
        && config.limit.is_none()
        && config.output_partitioning.is_none()
        && (files.len() == 1 || plan.properties().output_ordering().is_none())
        && !(filters_itself && source.filter().is_some())
        && parquet.coerce_int96.is_none();
    let Some(exprs) = source.projection().filter(|_| worthwhile && ordinary) else {
        return Ok(None);
    };

    let table = source.table_schema();
    let Ok(projection) = project(exprs.as_ref(), table.table_schema()) else {
        return Ok(None);
    };
    let columns = projection.columns_read();
    // The columns after the files' own come from folder names.
    if columns.last().is_some_and(|&last| last >= table.file_schema().fields().len()) {
        return Ok(None);
    }
    let schema = Arc::new(table.table_schema().project(&columns)?);
    let open = |file: &&PartitionedFile| {
        let path = LocalFileSystem::new().path_to_filesystem(file.path())?;
        ParquetFile::open(path, table.file_schema()).map(Arc::new).map_err(external)
    };
    let opened: Vec<Arc<ParquetFile>> = files.par_iter().map(open).collect::<Result<_>>()?;
    if !opened.iter().all(|file| has_same_nesting(file, &schema)) {
        return Ok(None);
    }

    let predicate = source.filter().filter(|_| parquet.pruning);
    let pruning =
        predicate.and_then(|predicate| build_pruning_predicate(predicate, table.file_schema(), &Count::new()));
    let row_groups: Vec<_> = (opened.iter())
        .flat_map(|file| {
            surviving(file, pruning.as_deref(), table.file_schema()).into_iter().map(|group| (file.clone(), group))
        })
        .collect();
    let all_groups: usize = opened.iter().map(|file| file.footer().num_row_groups()).sum();
    if !wanted && all_groups >= threads {
        return Ok(None);
    }
    let is_plain = *schema == *plan.schema() && projection.keeps_columns(&columns);
    Ok(Some(Takeover {
        projection: (!is_plain).then(|| projection.narrowed(&columns)),
        scan: Arc::new(ParquetScan {
            files: opened.len(),
            pruned: all_groups - row_groups.len(),
            scan: Scan { schema, row_groups },
        }),
    }))
}

/// DataFusion reconciles nested types that differ between files; we only cast flat ones.
fn has_same_nesting(file: &ParquetFile, schema: &Schema) -> bool {
    let mut nested = schema.fields().iter().filter(|field| field.data_type().is_nested());
    nested.all(|field| file.column(field.name()).is_none_or(|(_, own)| own.data_type() == field.data_type()))
}

/// The row groups that may have a matching row.
fn surviving(file: &ParquetFile, predicate: Option<&PruningPredicate>, schema: &SchemaRef) -> Vec<usize> {
    let footer = file.footer();
    let mut groups = RowGroupAccessPlanFilter::new(ParquetAccessPlan::new_all(footer.num_row_groups()));
    // Statistics are in the file's own type, so they mean nothing for a column that will be cast.
    let comparable = |predicate: &&PruningPredicate| {
        collect_columns(predicate.orig_expr()).iter().all(|column| {
            let wanted: Option<&DataType> = schema.field_with_name(column.name()).ok().map(|field| field.data_type());
            file.column(column.name()).is_some_and(|(_, own)| Some(own.data_type()) == wanted)
        })
    };
    if let Some(predicate) = predicate.filter(comparable) {
        let metrics = ParquetFileMetrics::new(0, "", &ExecutionPlanMetricsSet::new());
        let stored = footer.file_metadata().schema_descr();
        groups.prune_by_statistics(file.schema(), stored, footer.row_groups(), predicate, &metrics);
    }
    groups.row_group_indexes().collect()
}

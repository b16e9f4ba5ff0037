//! Replaces DataFusion's scan of local Parquet files with ours, keeping its pruning of row groups.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileScanConfig, FileSource, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::local::LocalFileSystem;
use datafusion::object_store::path::Path;
use rayon::prelude::*;
use warpframe_kernels::parquet::ParquetFile;

use super::Plan;
use super::stretch::project;
use crate::external;
use crate::operators::{Exec, ParquetScan, Rows};

/// Below this size, DataFusion's one thread for each row group is quick enough.
const LEAST_PLAIN_SCAN_BYTES: u64 = 8 << 20;

/// Our scan, and the expressions that DataFusion had pushed into its own.
pub(super) struct Takeover {
    pub scan: Arc<ParquetScan>,
    pub projection: Option<Rows>,
}

pub(crate) fn scan_config(plan: &Plan) -> Option<&FileScanConfig> {
    plan.downcast_ref::<DataSourceExec>()?.data_source().downcast_ref()
}

pub(super) fn is_local_parquet(leaf: &Plan) -> bool {
    let is_ours = leaf.downcast_ref::<Exec>().is_some_and(|exec| exec.operator_as::<ParquetScan>().is_some());
    is_ours
        || scan_config(leaf).is_some_and(|config| {
            config.file_source.is::<ParquetSource>() && config.object_store_url == ObjectStoreUrl::local_filesystem()
        })
}

/// A file that was cut into ranges appears once.
pub(crate) fn distinct_files(config: &FileScanConfig) -> Vec<&PartitionedFile> {
    let mut seen = HashSet::new();
    let all = config.file_groups.iter().flat_map(|group| group.iter());
    all.filter(|file| seen.insert(file.path())).collect()
}

/// Which bytes of each file the scan has, if they are consecutive. On a worker they may be only some.
fn byte_ranges(config: &FileScanConfig) -> Option<HashMap<&Path, Range<i64>>> {
    let mut pieces = Vec::from_iter(config.file_groups.iter().flat_map(|group| group.iter()).map(|file| {
        let (start, end) = file.range();
        (file.path(), start as i64..if end < file.object_meta.size { end as i64 } else { i64::MAX })
    }));
    pieces.sort_by_key(|(path, bytes)| (*path, bytes.start));
    let joined = |own: &[(_, Range<i64>)]| {
        let is_whole = own.windows(2).all(|pair| pair[0].1.end == pair[1].1.start);
        is_whole.then(|| (own[0].0, own[0].1.start..own[own.len() - 1].1.end))
    };
    pieces.chunk_by(|a, b| a.0 == b.0).map(joined).collect()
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
    let Some((exprs, ranges)) =
        source.projection().filter(|_| worthwhile && ordinary).and_then(|own| Some((own, byte_ranges(config)?)))
    else {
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
        let status = &file.object_meta;
        let known = |size, time| {
            file.extensions.get_arc().filter(|_| (size, time) == (status.size, status.last_modified.into()))
        };
        ParquetFile::with_footer(path, known)
            .and_then(|file| file.viewed_as(table.file_schema()))
            .map(|opened| (Arc::new(opened), ranges[file.path()].clone()))
            .map_err(external)
    };
    let opened: Vec<_> = files.par_iter().map(open).collect::<Result<_>>()?;
    if !opened.iter().all(|(file, _)| has_same_nesting(file, &schema)) {
        return Ok(None);
    }

    if !wanted && opened.iter().map(|(file, _)| file.footer().num_row_groups()).sum::<usize>() >= threads {
        return Ok(None);
    }
    let is_plain = *schema == *plan.schema() && projection.keeps_columns(&columns);
    let predicate = source.filter().filter(|_| parquet.pruning);
    Ok(Some(Takeover {
        projection: (!is_plain).then(|| projection.narrowed(&columns)),
        scan: Arc::new(ParquetScan::new(&opened, table.file_schema(), schema, predicate)),
    }))
}

/// DataFusion reconciles nested types that differ between files; we only cast flat ones.
fn has_same_nesting(file: &ParquetFile, schema: &Schema) -> bool {
    let mut nested = schema.fields().iter().filter(|field| field.data_type().is_nested());
    nested.all(|field| file.column(field.name()).is_none_or(|(_, own)| own.data_type() == field.data_type()))
}

//! The formats that DataFusion reads for us: Parquet, JSON and Arrow.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::{ColumnStatistics, Result, ScalarValue, Statistics, internal_datafusion_err, plan_err};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::metadata::DFParquetMetadata;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::SessionState;
use datafusion::parquet::file::metadata::{PageIndexPolicy, ParquetMetaData};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use warpframe_kernels::ipc::check_lengths;

use super::blame::unless_damaged;
use super::format::{Format, compression_of};
use super::listing::Listed;
use super::{Access, unreadable};
use crate::blocking;
use crate::scope::Scope;

#[derive(Debug)]
pub(super) struct TypedFormat(Arc<dyn FileFormat>);

/// DataFusion reads ranges, which not every web server takes, and trusts an Arrow file's lengths.
pub(super) async fn make_readable(file: &mut Listed, is_arrow: bool, state: &dyn Session) -> Result<()> {
    if (is_arrow && !file.location.is_local()) || (file.location.is_web && !file.takes_ranges().await) {
        let copy = file.move_to_disk(Access::of(state.config()).scratch_file()?).await?;
        Scope::of(state.config()).downloads.lock().push(copy);
    }
    match file.location.local_path().filter(|_| is_arrow) {
        Some(path) => Ok(blocking(|| check_lengths(std::fs::File::open(path)?))?),
        None => Ok(()),
    }
}

/// Sets the statistics of the `wanted` columns. Those of the others, and the page index, would take longer than a scan on the GPU.
async fn read_footer(
    state: &dyn Session,
    file: &Listed,
    schema: &Schema,
    wanted: &[usize],
    statistics: &mut Statistics,
) -> Result<Arc<ParquetMetaData>> {
    let footer = DFParquetMetadata::new(&*file.location.store, &file.status)
        .with_metadata_size_hint(state.config_options().execution.parquet.metadata_size_hint)
        .with_file_metadata_cache(Some(state.runtime_env().cache_manager.get_file_metadata_cache()))
        .with_page_index_policy(Some(PageIndexPolicy::Skip))
        .fetch_metadata()
        .await?;
    let wanted: Vec<usize> = wanted.iter().copied().filter(|&column| column < schema.fields().len()).collect();
    let found = DFParquetMetadata::statistics_from_parquet_metadata(&footer, &Arc::new(schema.project(&wanted)?))?;
    statistics.num_rows = found.num_rows;
    wanted
        .into_iter()
        .zip(found.column_statistics)
        .for_each(|(column, own)| statistics.column_statistics[column] = own);
    let is_reversed = |column: &ColumnStatistics| {
        column
            .min_value
            .get_value()
            .zip(column.max_value.get_value())
            .is_some_and(|(min, max)| !max.is_null() && min > max)
    };
    match statistics.column_statistics.iter().any(is_reversed) {
        true => plan_err!("it is damaged: a column's least value is above its greatest"),
        false => Ok(footer),
    }
}

/// Whether a JSON file is one array of objects, rather than an object on each line.
async fn is_json_array(Listed { location, status, .. }: &Listed) -> Result<bool> {
    if status.size == 0 {
        return Ok(false);
    }
    let stored = location.store.get(&location.path).await?.into_stream().err_into().boxed();
    let start = compression_of(&location.name).convert_stream(stored)?.try_next().await?;
    Ok(start.is_some_and(|text| text.trim_ascii_start().starts_with(b"[")))
}

impl TypedFormat {
    pub async fn new(state: &dyn Session, format: Format, files: &[Listed]) -> Result<TypedFormat> {
        let mut options = HashMap::new();
        if let (Format::Json, [first, others @ ..]) = (format, files) {
            let (name, compression) = (&first.location.name, compression_of(&first.location.name));
            if let Some(other) = others.iter().find(|other| compression_of(&other.location.name) != compression) {
                return plan_err!("{name} and {} differ in compression; choose with a glob", other.location.name);
            }
            let is_array = is_json_array(first).await.map_err(|error| unreadable(name, error))?;
            options.insert("format.newline_delimited".into(), (!is_array).to_string());
            options.insert("format.compression".into(), compression.get_variant().to_string());
        }
        let factory = state
            .as_any()
            .downcast_ref::<SessionState>()
            .and_then(|state| state.get_file_format_factory(format.name()));
        factory
            .ok_or_else(|| internal_datafusion_err!("no reader for {format:?}"))?
            .create(state, &options)
            .map(TypedFormat)
    }

    /// The columns of all the files together.
    pub async fn schema(&self, state: &dyn Session, files: &[Listed]) -> Result<SchemaRef> {
        let infer = async |files: &[Listed]| {
            let objects: Vec<_> = files.iter().map(|file| file.status.clone()).collect();
            unless_damaged(self.0.infer_schema(state, &files[0].location.store, &objects)).await
        };
        let mut error = match infer(files).await {
            Ok(schema) => return Ok(schema),
            Err(error) => error,
        };
        // The error names no file. The one to blame ends the shortest run of files that fails.
        let (mut good, mut bad) = (0, files.len());
        while good + 1 < bad {
            let middle = good.midpoint(bad);
            match infer(&files[..middle]).await {
                Ok(_) => good = middle,
                Err(earlier) => (bad, error) = (middle, earlier),
            }
        }
        Err(unreadable(&files[bad - 1].location.name, error))
    }

    /// `table` is its schema, and how many of its columns are not the partitions'.
    pub async fn scan(
        &self,
        state: &dyn Session,
        files: Vec<(Listed, Vec<ScalarValue>)>,
        (schema, own_columns): (&SchemaRef, usize),
        projection: Vec<usize>,
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let Some(location) = &files.first().map(|(first, _)| first.location.clone()) else {
            return Ok(Arc::new(EmptyExec::new(Arc::new(schema.project(&projection)?))));
        };
        let (own, keys) = schema.fields().split_at(own_columns);
        let own = Arc::new(Schema::new_with_metadata(own, schema.metadata().clone()));
        let options = &state.config_options().execution;
        let described = |(file, values): (Listed, Vec<ScalarValue>)| {
            let (own, projection) = (own.clone(), &projection);
            async move {
                let mut described = PartitionedFile::new_from_meta(file.status.clone()).with_partition_values(values);
                let mut statistics = Statistics::new_unknown(&own);
                if options.collect_statistics && self.0.downcast_ref::<ParquetFormat>().is_some() {
                    let read = unless_damaged(read_footer(state, &file, &own, projection, &mut statistics)).await;
                    described.extensions.insert_arc(read.map_err(|error| unreadable(&file.location.name, error))?);
                }
                Result::<_>::Ok(described.with_statistics(Arc::new(statistics)))
            }
        };
        let files: Vec<PartitionedFile> =
            stream::iter(files).map(described).buffered(options.meta_fetch_concurrency.get()).try_collect().await?;
        let statistics =
            Statistics::try_merge_iter(files.iter().filter_map(|file| file.statistics.as_deref()), schema)?;
        let source = self.0.file_source(TableSchema::builder(own).with_table_partition_cols(keys.to_vec()).build());
        let config = FileScanConfigBuilder::new(location.store_url.clone(), source)
            .with_file_groups(FileGroup::new(files).split_files(options.target_partitions))
            .with_statistics(statistics)
            .with_projection_indices(Some(projection))?
            .with_limit(limit);
        self.0.create_physical_plan(state, config.build()).await
    }
}

//! Shares a scan among tasks. Each gets consecutive bytes of the files, so that the tasks in turn have the rows in one
//! machine's order, on which a seeded fit depends.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::{Result, Statistics};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileGroup, FileGroupPartitioner, FileScanConfig, FileScanConfigBuilder, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::parquet::file::metadata::ParquetMetaData;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse as TaskCount, DistributedLeafExec, ScaleUpLeafNodeEvent,
    ScaleUpLeafNodeEventResponse,
};
use url::Url;

use crate::Settings;
use crate::files::is_usual_store;
use crate::operators::Exec;
use crate::placement::scan_config;

type Plan = Arc<dyn ExecutionPlan>;

/// A scan of Parquet files that another machine can find by their names.
pub(super) fn shared_parquet(node: &Plan) -> Option<&FileScanConfig> {
    scan_config(node).filter(|scan| {
        // A listing leaves out hidden files, so one of those is this machine's copy of a remote one.
        let mut names = scan.file_groups.iter().flat_map(FileGroup::iter).filter_map(|file| file.path().filename());
        scan.file_source.is::<ParquetSource>()
            && is_usual_store(AsRef::<Url>::as_ref(&scan.object_store_url))
            && !names.any(|name| name.starts_with(".tmp"))
    })
}

/// Such a scan, if it is to be shared.
pub(super) fn large<'a>(node: &'a Plan, options: &ConfigOptions) -> Option<&'a FileScanConfig> {
    shared_parquet(node).filter(|scan| {
        let bytes: u64 = scan.file_groups.iter().flat_map(FileGroup::iter).map(|file| file.effective_size()).sum();
        bytes >= Settings::of(options).cluster_threshold() as u64
            && scan.limit.is_none()
            && scan.output_ordering.is_empty()
            && scan.output_partitioning.is_none()
    })
}

/// A row group goes with the piece that it starts in, so a cut just after a start would make the shares uneven.
fn cut_at_row_groups(file: &PartitionedFile) -> PartitionedFile {
    let Some(footer) = file.extensions.get_arc::<ParquetMetaData>() else { return file.clone() };
    let starts = footer.row_groups().iter().skip(1).filter_map(|group| group.columns().first());
    let starts = starts
        .filter_map(|chunk| u64::try_from(chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset())).ok());
    let cuts = starts.chain([0, file.object_meta.size]);
    let nearest = |byte: u64| cuts.clone().min_by_key(|cut| cut.abs_diff(byte)).unwrap_or(byte) as i64;
    file.clone().with_range(nearest(file.range().0), nearest(file.range().1))
}

/// The scan as so many, each with so many partitions.
pub(super) fn shares(scan: &FileScanConfig, count: usize, partitions: usize) -> Vec<Plan> {
    let cutter =
        FileGroupPartitioner::new().with_target_partitions(count * partitions).with_repartition_file_min_size(0);
    let mut groups = cutter.repartition_file_groups(&scan.file_groups).unwrap_or_else(|| scan.file_groups.clone());
    groups.resize_with(groups.len().max(count * partitions), FileGroup::default);
    let mut statistics = scan.statistics();
    if count > 1 {
        for group in &mut groups {
            *group = group.iter().map(cut_at_row_groups).filter(|piece| piece.effective_size() > 0).collect();
        }
        let rows = statistics.num_rows.map(|rows| rows / count).to_inexact();
        statistics = Statistics::new_unknown(scan.file_source.table_schema().table_schema()).with_num_rows(rows);
    }
    let share = |groups: &[FileGroup]| {
        let own = FileScanConfigBuilder::from(scan.clone()).with_file_groups(groups.to_vec());
        DataSourceExec::from_data_source(own.with_statistics(statistics.clone()).build()) as Plan
    };
    groups.chunks(groups.len().div_ceil(count)).map(share).collect()
}

pub(super) fn task_count(event: DesiredTaskCountEvent, most: usize) -> Option<Result<TaskCount>> {
    // The only leaf of ours that is sent is the one for commands, which every task has.
    let count = match event.plan {
        leaf if !leaf.children().is_empty() => return None,
        leaf if leaf.is::<Exec>() => TaskCount::desired(1),
        leaf if large(leaf, event.session_config.options()).is_some() => TaskCount::desired(most),
        _ => TaskCount::maximum(1),
    };
    Some(Ok(count))
}

pub(super) fn share_out(event: ScaleUpLeafNodeEvent) -> Option<Result<ScaleUpLeafNodeEventResponse>> {
    let (leaf, scan) = (event.plan.clone(), scan_config(event.plan)?);
    let shared = match event.task_count {
        1 => Ok(leaf),
        count => DistributedLeafExec::try_new(leaf, shares(scan, count, scan.file_groups.len()))
            .map(|all| Arc::new(all) as Plan),
    };
    Some(shared.map(ScaleUpLeafNodeEventResponse::new))
}

//! The operator that reads local Parquet files, with DataFusion's pruning of row groups.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::datasource::listing::FileRange;
use datafusion::datasource::physical_plan::parquet::{ParquetAccessPlan, ParquetFileMetrics, RowGroupAccessPlanFilter};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_optimizer::pruning::{PruningPredicate, build_pruning_predicate};
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet};

use datafusion::parquet::file::statistics::Statistics;
use parking_lot::Mutex;
use warpframe_kernels::Device;
use warpframe_kernels::parquet::{ParquetFile, Scan};

use super::{Batches, Flow, Input, Operator, Run};
use crate::external;

/// A guess, for types without a fixed width.
const VARIABLE_WIDTH_BYTES: usize = 16;

pub(crate) fn row_bytes(schema: &Schema) -> usize {
    let widths = schema.fields().iter().map(|field| field.data_type().primitive_width());
    widths.map(|width| width.unwrap_or(VARIABLE_WIDTH_BYTES)).sum::<usize>().max(1)
}

/// The devices that take turns at a source, and how many rows a turn has.
pub(super) fn turns(run: &Run, rows: usize, row_bytes: usize) -> (Vec<Device>, usize) {
    let (devices, bytes) = run.demand.turns(&run.runtime.device, rows.saturating_mul(row_bytes));
    (devices, bytes.div_ceil(row_bytes).max(1))
}

#[derive(Debug)]
pub(crate) struct ParquetScan {
    pub scan: Scan,
    files: usize,
    /// Row groups that the statistics ruled out.
    pruned: usize,
    /// Set by a join, before the scan starts, to those that may hold one of its keys.
    narrowed: Mutex<Option<Scan>>,
}

impl ParquetScan {
    /// Reads `schema` from the row groups that start within each file's range of bytes, and where `predicate`, over the columns of `table`, may hold.
    pub fn new(
        files: &[(Arc<ParquetFile>, Range<i64>)],
        table: &SchemaRef,
        schema: SchemaRef,
        predicate: Option<Arc<dyn PhysicalExpr>>,
    ) -> ParquetScan {
        let pruning = predicate.and_then(|predicate| build_pruning_predicate(predicate, table, &Count::new()));
        let row_groups: Vec<_> = (files.iter())
            .flat_map(|(file, bytes)| {
                surviving(file, bytes, pruning.as_deref(), table).into_iter().map(|group| (file.clone(), group))
            })
            .collect();
        ParquetScan {
            files: files.len(),
            pruned: files.iter().map(|(file, _)| file.footer().num_row_groups()).sum::<usize>() - row_groups.len(),
            scan: Scan { schema, row_groups },
            narrowed: Mutex::default(),
        }
    }

    /// Each row group's least and greatest value of a column of integers or times, if they are known.
    fn ranges(&self, column: usize) -> Option<Vec<[i64; 2]>> {
        let field = self.scan.schema.field(column);
        let is_whole = field.data_type().is_signed_integer()
            || matches!(field.data_type(), DataType::Date32 | DataType::Timestamp(..));
        let range = |(file, group): &(Arc<ParquetFile>, usize)| {
            file.column(field.name()).filter(|(_, own)| is_whole && own.data_type() == field.data_type())?;
            match file.chunks(*group, field.name()).next()?.statistics()? {
                Statistics::Int32(values) => Some([*values.min_opt()?, *values.max_opt()?].map(i64::from)),
                Statistics::Int64(values) => Some([*values.min_opt()?, *values.max_opt()?]),
                _ => None,
            }
        };
        self.scan.row_groups.iter().map(range).collect()
    }

    /// Whether the rows are in some order by the column, so that a range of it rules row groups out.
    pub fn is_clustered_by(&self, column: usize) -> bool {
        self.ranges(column)
            .is_some_and(|ranges| ranges.iter().map(|range| range[0]).max() > ranges.iter().map(|range| range[1]).min())
    }

    /// Without a range, no row is wanted.
    pub(super) fn keep_only(&self, column: usize, wanted: Option<[i64; 2]>) {
        let overlaps = |[least, most]: &[i64; 2]| wanted.is_some_and(|[first, last]| first <= *most && *least <= last);
        *self.narrowed.lock() = self.ranges(column).map(|ranges| {
            let groups = self.scan.row_groups.iter().zip(ranges).filter(|(_, range)| overlaps(range));
            Scan { schema: self.scan.schema.clone(), row_groups: groups.map(|(group, _)| group.clone()).collect() }
        });
    }
}

/// The row groups that may have a matching row.
fn surviving(
    file: &ParquetFile,
    bytes: &Range<i64>,
    predicate: Option<&PruningPredicate>,
    schema: &SchemaRef,
) -> Vec<usize> {
    let footer = file.footer();
    let mut groups = RowGroupAccessPlanFilter::new(ParquetAccessPlan::new_all(footer.num_row_groups()));
    if *bytes != (0..i64::MAX) {
        groups.prune_by_range(footer.row_groups(), &FileRange { start: bytes.start, end: bytes.end });
    }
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

impl Operator for ParquetScan {
    fn name(&self) -> &'static str {
        "ParquetScanExec"
    }

    fn details(&self) -> String {
        format!(
            "files={}, row_groups={}, row_groups_pruned={}, columns={}",
            self.files,
            self.scan.row_groups.len(),
            self.pruned,
            self.scan.schema.fields().len()
        )
    }

    fn flow(&self) -> Flow {
        Flow::Source(self.scan.rows())
    }

    fn start(self: Arc<Self>, _: Input, run: Arc<Run>) -> Batches {
        let narrowed = self.narrowed.lock().take();
        let scan = narrowed.as_ref().unwrap_or(&self.scan);
        let (devices, rows) =
            turns(&run, scan.rows(), row_bytes(&scan.schema).saturating_add(scan.heap_bytes_per_row()));
        let steps = scan.steps(devices, rows, run.demand.may_step_down());
        run.step_through(steps.map(|step| step.map_err(external)))
    }
}

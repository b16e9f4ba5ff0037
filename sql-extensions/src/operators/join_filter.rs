//! Lets one side of a join rule out row groups of the other side's files.

use std::any::Any;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlan;
use warpframe_kernels::column::Batch;
use warpframe_kernels::program::Program;
use warpframe_kernels::relational::{Aggregation, Function, Join, Keep, Measure, Site};

use super::{Exec, ParquetScan, Rows, Run};
use crate::external;

#[derive(Debug)]
pub(super) struct JoinFilter {
    /// The side that is scanned, once the other is known.
    pub side: usize,
    scan: Arc<ParquetScan>,
    column: usize,
    /// The other side's key.
    key: Program,
}

/// The scan and its column, if a column of the plan comes straight from one.
fn origin(plan: &Arc<dyn ExecutionPlan>, column: usize) -> Option<(Arc<ParquetScan>, usize)> {
    let exec = plan.downcast_ref::<Exec>()?;
    match exec.operator_as::<Rows>().map(Rows::program) {
        Some(program) => origin(&exec.inputs[0], program.graph.column(program.outputs[column])?),
        None => Some(((exec.operator.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()?, column)),
    }
}

impl JoinFilter {
    /// For the larger of the scans whose rows count only if they have a match, and are in some order by a key.
    pub fn of(join: &Join, inputs: &[Arc<dyn ExecutionPlan>]) -> Option<JoinFilter> {
        let needs_match = |&side: &usize| match join.keep {
            _ if join.nulls_match => false,
            Keep::Pairs { unmatched } => !unmatched[side],
            Keep::Matched(_) => true,
            Keep::Unmatched(kept) | Keep::Marked(kept) => kept != side,
            Keep::NotIn => false,
        };
        let filter = |(side, key): (usize, usize)| {
            let (own, other) = (&join.keys[side], &join.keys[1 - side]);
            let (scan, column) = origin(&inputs[side], own.graph.column(own.outputs[key])?)?;
            scan.is_clustered_by(column).then(|| JoinFilter {
                side,
                scan,
                column,
                key: other.graph.program(&[other.outputs[key]]),
            })
        };
        let keys =
            (0..2).filter(needs_match).flat_map(|side| (0..join.keys[side].outputs.len()).map(move |key| (side, key)));
        keys.filter_map(filter).max_by_key(|filter| filter.scan.scan.rows())
    }

    pub fn apply(&self, run: &Run, other_side: &Batch) -> Result<()> {
        let site = Site { gpu: run.gpu()?, functions: &*run.runtime.functions };
        let measure = |function| Measure {
            judge: None,
            function,
            arguments: vec![0],
            distinct: false,
            returns: self.key.output_type(0).clone(),
        };
        let ends = Aggregation { keys: 0, measures: [Function::Least, Function::Most].map(measure).into() };
        let ends = ends
            .run(site, None, &self.key, other_side.clone())
            .and_then(|ends| ends.fetch(&run.runtime.device))
            .map_err(external)?;
        let [least, most] = [cast(&ends[0], &DataType::Int64)?, cast(&ends[1], &DataType::Int64)?];
        let range = least.is_valid(0).then(|| [&least, &most].map(|end| end.as_primitive::<Int64Type>().value(0)));
        self.scan.keep_only(self.column, range);
        Ok(())
    }
}

//! The operators that move batches across the bus, so that EXPLAIN shows each crossing.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use futures::{StreamExt, TryStreamExt, stream};
use warpframe_kernels::column::Batch;

use super::input::{MOST_VARIABLE_WIDTH_ROWS, or_failure};
use super::{Batches, Demand, Flow, Input, Operator, Run};
use crate::external;

/// A large batch is downloaded in parts of about this many values, so that a consumer who stops
/// early, or writes as it reads, does not need all of it on the host.
const DOWNLOAD_VALUES: usize = 8 << 20;

#[derive(Debug)]
pub(crate) struct Upload {
    /// For a consumer of all the rows: batches cannot be cut anew once they are on the device.
    pub gathers: bool,
}

impl Operator for Upload {
    fn name(&self) -> &'static str {
        "UploadExec"
    }

    fn flow(&self) -> Flow {
        if self.gathers { Flow::Whole } else { Flow::Streaming }
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches {
        let batches = match self.gathers {
            true => or_failure(input.gathered(&run, run.demand)),
            false => input.stream(&run, run.demand),
        };
        // The size of the input is not known, so the GPUs take turns once it has turned out large.
        let (mut here, mut turn) = (run.gpu().map_or(0, |gpu| run.demand.unspread_bytes(gpu)), 0);
        let dealt = batches.map_ok(move |batch| {
            here = here.saturating_sub(batch.host_bytes());
            turn += usize::from(here == 0);
            (batch, turn)
        });
        run.map(dealt.boxed(), |run, (batch, turn)| {
            let team = if turn > 0 { run.gpu()?.team() } else { vec![run.gpu()?.clone()] };
            let gpu = &team[turn % team.len()];
            if run.demand == Demand::ToLearn && !gpu.has_room_to_keep(batch.host_bytes()) {
                return Ok(batch);
            }
            match batch.clone().upload(gpu) {
                Err(error) if error.is_device_full() && run.demand.may_step_down() => Ok(batch),
                uploaded => uploaded.map_err(external),
            }
        })
    }
}

#[derive(Debug)]
pub(crate) struct Download;

impl Operator for Download {
    fn name(&self) -> &'static str {
        "DownloadExec"
    }

    fn flow(&self) -> Flow {
        Flow::Streaming
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches {
        download(input.stream(&run, run.demand), run)
    }
}

pub(super) fn download(batches: Batches, run: Arc<Run>) -> Batches {
    let has_offsets = |data_type: &DataType| data_type.is_nested() || *data_type == DataType::Utf8;
    let most = if run.schema.fields().iter().any(|field| has_offsets(field.data_type())) {
        MOST_VARIABLE_WIDTH_ROWS
    } else {
        usize::MAX
    };
    let size = (DOWNLOAD_VALUES / run.schema.fields().len().max(1)).next_power_of_two().clamp(32, most);
    let parts = batches.map_ok(move |batch| {
        let (batch, run): (Arc<Batch>, _) = (Arc::new(batch), run.clone());
        stream::iter((0..batch.rows).step_by(size)).then(move |first| {
            let (batch, run) = (batch.clone(), run.clone());
            let rows = size.min(batch.rows - first);
            async move { run.blocking(move |run| batch.download_rows(run.gpu()?, first, rows).map_err(external)).await }
        })
    });
    parts.try_flatten().boxed()
}

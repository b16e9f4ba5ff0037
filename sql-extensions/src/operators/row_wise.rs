//! Applies row-wise work to each batch on the GPU that has it, in parts if it has no room, and else on the CPU.

use std::sync::Arc;

use datafusion::common::DataFusionError;
use futures::{StreamExt, TryStreamExt, stream};
use warpframe_kernels::column::Batch;
use warpframe_kernels::program::Runtime;
use warpframe_kernels::{Device, Result};

use super::{Batches, Run};
use crate::external;

const PARTS: usize = 16;

enum Outcome {
    Done(Batch),
    InParts(Vec<Batch>),
}

impl Run {
    pub(super) fn row_wise(
        self: Arc<Self>,
        batches: Batches,
        work: impl Fn(&Runtime, Batch) -> Result<Batch> + Send + Sync + 'static,
    ) -> Batches {
        let on = Arc::new(move |run: &Run, device: Device, batch: Batch| {
            let batch = batch.ready_for(&device)?;
            work(&run.runtime.on(device), batch)
        });
        let of_whole = {
            let on = on.clone();
            move |run: &Run, batch: Batch| {
                let device = run.runtime.device.holding(&batch);
                let spare = (device.is_gpu() && run.demand.may_step_down()).then(|| batch.clone());
                match (on(run, device, batch), spare) {
                    (Err(error), Some(batch)) if error.is_device_full() => {
                        batch.in_host_parts(run.gpu()?, PARTS).map(Outcome::InParts)
                    }
                    (done, _) => done.map(Outcome::Done),
                }
                .map_err(external)
            }
        };
        let of_part = move |run: &Run, part: Batch| match on(run, run.runtime.device.clone(), part.clone()) {
            Err(error) if error.is_device_full() && !run.requires_gpu => {
                run.warn_of_fall_back();
                on(run, Device::Cpu, part).map_err(external)
            }
            done => done.map_err(external),
        };
        let outcomes = self.clone().map(batches, of_whole).map_ok(move |outcome| match outcome {
            Outcome::Done(batch) => stream::iter([Ok::<_, DataFusionError>(batch)]).boxed(),
            Outcome::InParts(parts) => self.clone().map(stream::iter(parts).map(Ok).boxed(), of_part.clone()),
        });
        outcomes.try_flatten().boxed()
    }

    /// The same rows in batches of at most `size`, none of them empty.
    pub(super) fn in_pieces(self: Arc<Self>, batches: Batches, size: usize) -> Batches {
        let cut = move |run: &Run, (batch, first): (Batch, usize)| {
            let device = run.runtime.device.holding(&batch);
            batch.ready_for(&device).and_then(|batch| batch.sliced_on(&device, first, size)).map_err(external)
        };
        let pieces = move |batch: Batch| match batch.rows {
            rows if (1..=size).contains(&rows) => stream::iter([Ok(batch)]).boxed(),
            rows => self
                .clone()
                .map(stream::iter((0..rows).step_by(size)).map(move |first| Ok((batch.clone(), first))).boxed(), cut),
        };
        batches.map_ok(pieces).try_flatten().boxed()
    }

    /// It waits only for the batches that are somewhere else.
    pub(super) fn made_ready(self: Arc<Self>, batches: Batches, device: Device) -> Batches {
        let ready = move |batch: Batch| {
            let (run, device) = (self.clone(), device.clone());
            async move {
                match batch.is_ready_for(&device) {
                    true => Ok(batch),
                    false => run.blocking(move |_| batch.ready_for(&device).map_err(external)).await,
                }
            }
        };
        batches.and_then(ready).boxed()
    }
}

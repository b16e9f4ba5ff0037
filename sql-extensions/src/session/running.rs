//! Takes a logical plan to its batches, in its turn on the device.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, SendableRecordBatchStream};
use futures::{StreamExt, TryStreamExt, stream};

use warpframe_kernels::watch::CancelOnDrop;

use crate::aggregates::reporting_to;
use crate::devices::Devices;
use crate::failure::is_device_full;
use crate::operators::needs_row_order;
use crate::placement::{Explaining, device_claim};
use crate::scope::Scope;
use crate::{DeviceChoice, Progress, Settings, planning};

type Plan = Arc<dyn ExecutionPlan>;

pub(super) struct Planned {
    state: SessionState,
    logical: LogicalPlan,
    pub physical: Plan,
    /// Stops the fits that DataFusion's aggregates run.
    fits: Arc<CancelOnDrop>,
}

async fn physical(state: &SessionState, plan: &LogicalPlan) -> Result<Plan> {
    let plan = state.query_planner().create_physical_plan(&planning::optimize(state, plan)?, state).await?;
    state.config().get_extension::<Progress>().inspect(|progress| progress.follow(&plan));
    Ok(plan)
}

impl Planned {
    pub async fn new(mut state: SessionState, logical: LogicalPlan) -> Result<Planned> {
        let explaining = match logical {
            LogicalPlan::Explain(_) => Some(Explaining::PlanOnly),
            LogicalPlan::Analyze(_) => Some(Explaining::WithRun),
            _ => None,
        };
        if let Some(explaining) = explaining {
            state.config_mut().options_mut().extensions.insert(explaining);
        }
        let scope = Scope::of(state.config());
        let (watch, fits) = scope.watch.part();
        let logical = reporting_to(logical, &scope.warnings, &watch)?;
        let physical = physical(&state, &logical).await?;
        if needs_row_order(&physical) {
            state.config_mut().options_mut().execution.enable_file_stream_work_stealing = false;
        }
        Ok(Planned { state, logical, physical, fits: Arc::new(fits) })
    }

    /// Waits for room on the device, and keeps it while `work` runs. If there is too little after all, `work` runs
    /// again: alone, and then on the CPU. So it must have no effect when it fails.
    pub async fn in_turn<T, Work: Future<Output = Result<T>>>(
        self,
        devices: &Devices,
        work: impl Fn(Plan, TaskContext) -> Work,
    ) -> Result<T> {
        let Planned { mut state, logical, physical: plan, fits: _alive } = self;
        let Some((gpu, bytes)) = device_claim(&plan) else { return work(plan, TaskContext::from(&state)).await };
        let turn = devices.queue.turn(&gpu, bytes).await;
        gpu.forget_refusals();
        let mut outcome = work(plan, TaskContext::from(&state)).await;
        let was_shared = turn.was_shared();
        drop(turn);
        if was_shared && outcome.as_ref().is_err_and(is_device_full) {
            let _alone = devices.queue.turn(&gpu, gpu.memory_limit()).await;
            outcome = work(physical(&state, &logical).await?, TaskContext::from(&state)).await;
        }
        let settings = Settings::of(state.config_options());
        if !settings.require_gpu && outcome.as_ref().is_err_and(is_device_full) {
            let warning = "the device's memory was too small for the statement, which ran on the CPU instead";
            Scope::of(state.config()).warnings.add(&[warning.into()]);
            state.config_mut().options_mut().extensions.insert(Settings { device: DeviceChoice::Cpu, ..settings });
            outcome = work(physical(&state, &logical).await?, TaskContext::from(&state)).await;
        }
        outcome
    }

    /// Nothing runs until the stream is read. Its turn ends with the first batch, by which all that
    /// needs whole inputs is done, so that a slow reader holds up no one.
    pub fn stream(
        self,
        devices: Arc<Devices>,
        execute: fn(Plan, TaskContext) -> Result<SendableRecordBatchStream>,
    ) -> SendableRecordBatchStream {
        let (schema, fits) = (self.physical.schema(), self.fits.clone());
        let start = move |plan, context| async move {
            let mut batches = execute(plan, context)?.fuse();
            Ok(stream::iter(batches.try_next().await?.map(Ok)).chain(batches))
        };
        let batches = stream::once(async move { self.in_turn(&devices, start).await });
        Box::pin(RecordBatchStreamAdapter::new(
            schema,
            batches.try_flatten().inspect(move |_| {
                let _alive = &fits;
            }),
        ))
    }
}

//! Learning on a cluster is one long query. Each task of its last stage holds its rows, takes commands from a feed, and
//! yields its answers as rows. So the rows are held exactly as long as the coordinator is there to ask about them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use datafusion::arrow::array::{ArrayRef, AsArray, LargeBinaryArray, UInt64Array};
use datafusion::arrow::buffer::{Buffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, Field, Schema, UInt64Type};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder, MetricType, Time};
use datafusion::physical_plan::{ExecutionPlan, SendableRecordBatchStream};
use datafusion_distributed::{DistributedTaskContext, WorkUnitFeed, WorkUnitFeedProvider};
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use warpframe_kernels::Error;
use warpframe_kernels::cluster::{Link, Part};
use warpframe_kernels::column::Batch;
use warpframe_kernels::watch::Watch;

use crate::error::cause;
use crate::operators::{Batches, Exec, Flow, Input, Operator, Run};
use crate::{Warnings, external};

type Plan = Arc<dyn ExecutionPlan>;

/// How soon a wait for answers notices that the statement is cancelled.
const GLANCE: Duration = Duration::from_millis(50);

/// The receiving end of each task's commands.
#[derive(Debug)]
pub(super) struct Inboxes(Mutex<Vec<Option<UnboundedReceiver<Bytes>>>>);

impl WorkUnitFeedProvider for Inboxes {
    type WorkUnit = Bytes;

    fn feed(&self, task: usize, _: Arc<TaskContext>) -> Result<BoxStream<'static, Result<Bytes>>> {
        let inbox = self.0.lock().get_mut(task).and_then(Option::take);
        Ok(inbox.ok_or_else(|| internal_datafusion_err!("task {task} has no commands"))?.map(Ok).boxed())
    }
}

/// It only carries the feed, which must be in a leaf of the plan.
#[derive(Debug)]
pub(super) struct Commands(pub WorkUnitFeed<Inboxes>);

impl Operator for Commands {
    fn name(&self) -> &'static str {
        "CommandsExec"
    }

    fn flow(&self) -> Flow {
        Flow::Source(0)
    }

    fn start(self: Arc<Self>, _: Input, _: Arc<Run>) -> Batches {
        stream::empty().boxed()
    }
}

struct Holding(Part);

impl Drop for Holding {
    fn drop(&mut self) {
        tracing::debug!("a task's rows are freed");
    }
}

/// Stands in for the coordinator's learner when a worker chooses its device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Hold {
    effort: f64,
    gpu_obstacle: Option<String>,
    #[serde(skip)]
    commands: Option<Plan>,
}

impl Hold {
    /// The plan that holds `rows` in so many tasks, and the way to each.
    pub fn over(rows: Plan, learner: &dyn Operator, tasks: usize) -> (Plan, Vec<UnboundedSender<Bytes>>) {
        let (outboxes, inboxes) = (0..tasks).map(|_| unbounded()).map(|(to, from)| (to, Some(from))).unzip();
        let commands = Commands(WorkUnitFeed::new(Inboxes(Mutex::new(inboxes))));
        let commands: Plan = Arc::new(Exec::new(Arc::new(commands), [], Schema::empty().into()));
        let hold = Hold { effort: learner.effort(), gpu_obstacle: learner.gpu_obstacle(), commands: None };
        let fields =
            vec![Field::new("task", DataType::UInt64, false), Field::new("answer", DataType::LargeBinary, false)];
        (Arc::new(Exec::new(Arc::new(hold), [rows, commands], Schema::new(fields).into())), outboxes)
    }

    pub fn obeying(self, commands: Plan) -> Hold {
        Hold { commands: Some(commands), ..self }
    }

    async fn answers(self: Arc<Self>, input: Input, run: Arc<Run>) -> Result<Batches> {
        let commands = self.commands.as_ref().and_then(|plan| plan.downcast_ref::<Exec>()?.operator_as());
        let Commands(feed) = commands.ok_or_else(|| internal_datafusion_err!("rows are held without commands"))?;
        let (commands, task) =
            (feed.feed(0, input.context.clone())?, DistributedTaskContext::from_ctx(&input.context).task_index);
        let part = Part::new(input.shards(run.clone()).await?, run.runtime.clone(), run.watch.clone());
        tracing::debug!("a task holds its rows");
        let part = Arc::new(Mutex::new(Holding(part)));
        let answer = move |command: Bytes| {
            let (run, part) = (run.clone(), part.clone());
            async move {
                let bytes = run.blocking(move |_| part.lock().0.answer(&command).map_err(external)).await?;
                let answer = LargeBinaryArray::new(OffsetBuffer::from_lengths([bytes.len()]), bytes.into(), None);
                Ok(Batch::of_arrays(1, [Arc::new(UInt64Array::from(vec![task as u64])) as ArrayRef, Arc::new(answer)]))
            }
        };
        Ok(commands.and_then(answer).boxed())
    }
}

impl Operator for Hold {
    fn name(&self) -> &'static str {
        "HoldExec"
    }

    fn flow(&self) -> Flow {
        Flow::Summary
    }

    fn effort(&self) -> f64 {
        self.effort
    }

    fn gpu_obstacle(&self) -> Option<String> {
        self.gpu_obstacle.clone()
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches {
        stream::once(self.answers(input, run)).try_flatten().boxed()
    }
}

/// What EXPLAIN ANALYZE shows of the exchanges.
pub(super) struct Traffic {
    exchanges: Count,
    bytes_to_workers: Count,
    bytes_from_workers: Count,
    waiting: Time,
}

impl Traffic {
    pub fn new(metrics: &ExecutionPlanMetricsSet) -> Traffic {
        let metric = || MetricBuilder::new(metrics).with_type(MetricType::Summary);
        Traffic {
            exchanges: metric().counter("exchanges", 0),
            bytes_to_workers: metric().counter("bytes_to_workers", 0),
            bytes_from_workers: metric().counter("bytes_from_workers", 0),
            waiting: metric().subset_time("waiting_for_workers", 0),
        }
    }
}

/// The coordinator's end of that query.
pub(super) struct Line {
    pub workers: Vec<String>,
    pub outboxes: Vec<UnboundedSender<Bytes>>,
    /// Or why they have stopped.
    pub answers: Mutex<Result<SendableRecordBatchStream, String>>,
    pub runtime: Handle,
    pub watch: Watch,
    pub warnings: Warnings,
    pub traffic: Traffic,
}

impl std::fmt::Debug for Line {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(&self.workers).finish()
    }
}

impl Line {
    async fn one_from_each(&self, answers: &mut SendableRecordBatchStream) -> Result<Vec<Buffer>, String> {
        let mut found = vec![None; self.outboxes.len()];
        while found.iter().any(Option::is_none) {
            self.watch.check().map_err(|error| error.to_string())?;
            let Ok(next) = tokio::time::timeout(GLANCE, answers.try_next()).await else { continue };
            let batch = next.map_err(|error| cause(&error))?.ok_or("the workers have stopped answering")?;
            let (task, answer) =
                (batch.column(0).as_primitive::<UInt64Type>().value(0), batch.column(1).as_binary::<i64>());
            *found.get_mut(task as usize).ok_or("an unknown task has answered")? =
                Some(answer.values().slice_with_length(answer.value_offsets()[0] as usize, answer.value(0).len()));
        }
        Ok(found.into_iter().flatten().collect())
    }
}

impl Link for Line {
    fn workers(&self) -> &[String] {
        &self.workers
    }

    fn exchange(&self, messages: Vec<Vec<u8>>) -> warpframe_kernels::Result<Vec<Buffer>> {
        let (mut state, _timer) = (self.answers.lock(), self.traffic.waiting.timer());
        let answers = state.as_mut().map_err(|why| Error::Cluster(why.clone()))?;
        self.traffic.exchanges.add(1);
        for (outbox, message) in self.outboxes.iter().zip(messages) {
            self.traffic.bytes_to_workers.add(message.len());
            // Where the task is gone, the stream of answers says why.
            let _ = outbox.unbounded_send(message.into());
        }
        let found = self.runtime.block_on(self.one_from_each(answers)).inspect_err(|why| *state = Err(why.clone()));
        self.traffic.bytes_from_workers.add(found.iter().flatten().map(Buffer::len).sum());
        self.watch.check().and(found.map_err(Error::Cluster))
    }

    fn warn(&self, warning: String) {
        self.warnings.add(&[warning]);
    }
}

/// A learner's input on the coordinator.
#[derive(Debug)]
pub(super) struct Held(pub Arc<Line>);

impl Operator for Held {
    fn name(&self) -> &'static str {
        "HeldExec"
    }

    fn flow(&self) -> Flow {
        Flow::Source(0)
    }

    fn link(&self) -> Option<Arc<dyn Link>> {
        Some(self.0.clone())
    }

    fn start(self: Arc<Self>, _: Input, _: Arc<Run>) -> Batches {
        stream::iter([Err(internal_datafusion_err!("the workers' rows stay there"))]).boxed()
    }
}

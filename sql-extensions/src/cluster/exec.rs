//! The node of the coordinator's plan that stands for work on the cluster. It plans that work anew for the workers that
//! answer, and again for the rest if one is lost before the first rows.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::catalog::Session;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionStateBuilder, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, reset_plan_states};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream,
};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{
    DesiredTaskCountEvent, DistributedExec, DistributedExt, NetworkBoundaryExt, RouteTasksEvent,
    RouteTasksEventResponse, SessionStateBuilderExt, WorkerResolver, display_plan_ascii,
};
use futures::channel::mpsc::UnboundedSender;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use url::Url;

use super::codec::Codec;
use super::holding::{Commands, Held, Hold, Line, Traffic};
use super::{Cluster, Roll, SHARED_SETTINGS, name_of, scans};
use crate::operators::Exec;
use crate::scope::Scope;
use crate::{ErrorKind, external};

type Plan = Arc<dyn ExecutionPlan>;

/// datafusion-distributed keeps a stage of one task on the coordinator, and DataFusion plans a single partition as if it had
/// all the rows. So there are at least this many of each.
const LEAST_SHARES: usize = 2;

/// It has a plan already.
#[derive(Debug)]
struct Given(Plan);

#[async_trait]
impl QueryPlanner for Given {
    async fn create_physical_plan(&self, _: &LogicalPlan, _: &dyn Session) -> Result<Plan> {
        Ok(self.0.clone())
    }
}

struct Present(Vec<Url>);

impl WorkerResolver for Present {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}

struct Distributed {
    plan: Plan,
    config: SessionConfig,
    /// For learning: each task's worker, and the way to it.
    tasks: Vec<(String, UnboundedSender<Bytes>)>,
}

#[derive(Clone, Debug)]
struct Job {
    cluster: Arc<Cluster>,
    /// As it was before any physical rule.
    rows: Plan,
    /// What learns from them, on the coordinator. Without it they come there.
    learner: Option<Exec>,
}

impl Job {
    fn config(&self, options: &ConfigOptions, roll: &Roll, tasks: usize) -> Result<SessionConfig> {
        let mut options = options.clone();
        options.execution.target_partitions = roll.threads.max(LEAST_SHARES);
        // The first cannot cross the network, and the second would take the files out of their order.
        for rule in ["enable_dynamic_filter_pushdown", "enable_sort_pushdown"] {
            options.set(&format!("datafusion.optimizer.{rule}"), "false")?;
        }
        let shared = options.entries().into_iter().filter(|entry| SHARED_SETTINGS.contains(&&*entry.key));
        let shared =
            std::collections::HashMap::<_, _>::from_iter(shared.filter_map(|entry| Some((entry.key, entry.value?))));
        let workers = roll.present.clone();
        let in_turn = move |event: RouteTasksEvent| {
            Some(Ok(RouteTasksEventResponse::new(workers.iter().cycle().take(event.task_count).cloned().collect())))
        };
        let config = SessionConfig::from(options)
            .with_distributed_worker_resolver(Present(roll.present.clone()))
            .with_distributed_channel_resolver(self.cluster.channels.clone())
            .with_distributed_user_codec(Codec)
            .with_distributed_work_unit_feed(|exec: &Exec| exec.operator_as().map(|Commands(feed)| feed))
            .with_distributed_desired_task_count_handler(move |event: DesiredTaskCountEvent| {
                scans::task_count(event, tasks)
            })
            .with_distributed_scale_up_leaf_node_handler(scans::share_out)
            .with_distributed_route_tasks_handler(in_turn)
            .with_distributed_passthrough_headers((&shared).try_into().map_err(external)?)?
            .with_distributed_max_tasks_per_stage(tasks)?
            .with_distributed_metrics_collection(false)?;
        // Partial results do not shrink.
        if self.learner.is_some() { config.with_distributed_compression(None) } else { Ok(config) }
    }

    /// `None` if the work does not divide.
    fn distributed(&self, options: &ConfigOptions, roll: &Roll) -> Result<Option<Distributed>> {
        let count = roll.present.len().max(LEAST_SHARES);
        let config = self.config(options, roll, count)?;
        let in_partitions = |node: Plan| {
            let divided =
                scans::large(&node, options).map(|scan| scans::shares(scan, 1, config.target_partitions()).remove(0));
            Ok(divided.map_or(Transformed::no(node), Transformed::yes))
        };
        let (rules, plan) =
            (PhysicalOptimizer::new().rules, reset_plan_states(self.rows.clone())?.transform_up(in_partitions)?);
        let mut plan = rules.iter().try_fold(plan.data, |plan, rule| rule.optimize(plan, config.options()))?;
        let mut outboxes = Vec::new();
        if let Some(learner) = &self.learner {
            (plan, outboxes) = Hold::over(plan, &*learner.operator, count);
            plan = Arc::new(CoalescePartitionsExec::new(plan));
        }
        let planning = SessionStateBuilder::new().with_config(config).with_query_planner(Arc::new(Given(plan)));
        let state = planning.with_distributed_planner().build();
        let planned = state.query_planner().create_physical_plan(&LogicalPlan::default(), &state).now_or_never();
        let plan = planned.ok_or_else(|| internal_datafusion_err!("dividing a plan had to wait"))??;
        if !plan.is::<DistributedExec>() {
            return Ok(None);
        } else if self.learner.is_some() {
            let Some(last_stage) = plan.children()[0].children()[0].as_network_boundary() else { return Ok(None) };
            outboxes.truncate(last_stage.input_stage().task_count());
        }
        let names = roll.present.iter().cycle().map(|worker| name_of(worker).to_owned());
        Ok(Some(Distributed { plan, config: state.config().clone(), tasks: names.zip(outboxes).collect() }))
    }

    fn start(
        &self,
        roll: &Roll,
        context: &Arc<TaskContext>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Result<SendableRecordBatchStream> {
        let distributed = self.distributed(context.session_config().options(), roll)?;
        let Distributed { plan, config, tasks } =
            distributed.ok_or_else(|| internal_datafusion_err!("a plan no longer divides"))?;
        let own =
            TaskContext::from(&*super::cut::PLAIN).with_session_config(config).with_runtime(context.runtime_env());
        let batches = plan.execute(0, Arc::new(own))?;
        let Some(learner) = &self.learner else { return Ok(batches) };
        let (scope, (workers, outboxes)) = (Scope::of(context.session_config()), tasks.into_iter().unzip());
        let (watch, alive) = scope.watch.part();
        let line = Line {
            workers,
            outboxes,
            answers: Ok(batches).into(),
            runtime: tokio::runtime::Handle::current(),
            watch,
            warnings: scope.warnings.clone(),
            traffic: Traffic::new(metrics),
        };
        let held: Plan = Arc::new(Exec::new(Arc::new(Held(Arc::new(line))), [], self.rows.schema()));
        let results = Exec::new(learner.operator.clone(), [held], learner.schema()).execute(0, context.clone())?;
        let results = results.inspect(move |_| {
            let _alive = &alive;
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(learner.schema(), results)))
    }

    /// The error, or in its place the loss of workers that explains it.
    async fn explained(self, error: DataFusionError, workers: Vec<Url>) -> DataFusionError {
        match self.cluster.call_roll(&workers).await {
            Ok(roll) if !roll.absences.is_empty() => lost(&roll, "part of the result has been given already"),
            _ => error,
        }
    }

    async fn run(
        self,
        context: Arc<TaskContext>,
        metrics: ExecutionPlanMetricsSet,
    ) -> Result<impl futures::Stream<Item = Result<datafusion::arrow::array::RecordBatch>>> {
        let mut roll = self.cluster.call_roll(&self.cluster.workers).await?;
        loop {
            if roll.present.is_empty() {
                return Err(lost(&roll, "no worker is left"));
            }
            let absences =
                Vec::from_iter(roll.absences.iter().map(|absence| format!("{absence}; the others do its work")));
            Scope::of(context.session_config()).warnings.add(&absences);
            let mut batches = self.start(&roll, &context, &metrics)?.fuse();
            let error = match batches.try_next().await {
                Err(error) => error,
                Ok(first) => {
                    let rest =
                        batches.or_else(move |error| self.clone().explained(error, roll.present.clone()).map(Err));
                    return Ok(stream::iter(first.map(Ok)).chain(rest));
                }
            };
            drop(batches);
            roll = self.cluster.call_roll(&roll.present).await?;
            if roll.absences.is_empty() {
                return Err(error);
            }
        }
    }
}

fn lost(roll: &Roll, outcome: &str) -> DataFusionError {
    ErrorKind::Cluster.error(format!("{}; {outcome}", roll.absences.join(", and ")))
}

#[derive(Debug)]
pub(super) struct ClusterExec {
    job: Job,
    /// The stages as they would be if every worker answered, and were like this machine.
    foreseen: Plan,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl ClusterExec {
    /// `None` if the work does not divide.
    pub fn plan(
        cluster: &Arc<Cluster>,
        rows: &Plan,
        learner: Option<&Exec>,
        options: &ConfigOptions,
    ) -> Result<Option<Plan>> {
        let job = Job { cluster: cluster.clone(), rows: rows.clone(), learner: learner.cloned() };
        let all = Roll {
            present: cluster.workers.clone(),
            threads: options.execution.target_partitions,
            absences: Vec::new(),
        };
        let Some(Distributed { plan: foreseen, .. }) = job.distributed(options, &all)? else { return Ok(None) };
        let known = match learner {
            Some(learner) => EquivalenceProperties::new(learner.schema()),
            None => foreseen.properties().eq_properties.clone(),
        };
        let one = Partitioning::UnknownPartitioning(1);
        let properties = Arc::new(PlanProperties::new(known, one, EmissionType::Both, Boundedness::Bounded));
        Ok(Some(Arc::new(ClusterExec { job, foreseen, properties, metrics: ExecutionPlanMetricsSet::new() })))
    }
}

impl DisplayAs for ClusterExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let mut facts = vec![format!("workers={}", self.job.cluster.workers.len())];
        facts.extend(self.job.learner.iter().map(|learner| format!("for={}", learner.name())));
        match format {
            DisplayFormatType::TreeRender => f.write_str(&facts.join("\n")),
            _ => write!(
                f,
                "ClusterExec: {}\n{}",
                facts.join(", "),
                display_plan_ascii(&*self.foreseen, false).trim_end()
            ),
        }
    }
}

impl ExecutionPlan for ClusterExec {
    fn name(&self) -> &str {
        "ClusterExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = stream::once(self.job.clone().run(context, self.metrics.clone())).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

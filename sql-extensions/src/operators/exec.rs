//! An operator as a node of DataFusion's physical plan.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, Statistics};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricType, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream, StatisticsArgs,
};
use futures::{StreamExt, TryStreamExt, stream};
use warpframe_kernels::Device;
use warpframe_kernels::column::Batch;
use warpframe_kernels::program::Runtime;
use warpframe_kernels::watch::CancelOnDrop;

use super::{Batches, Demand, Download, Fit, Flow, Input, Operator, Run, SecondChoice, Train, relational, transfers};
use crate::expressions::SessionFunctions;
use crate::host_memory::host_memory;
use crate::scope::Scope;
use crate::{Settings, external};

#[derive(Clone, Debug)]
pub(crate) struct Exec {
    pub operator: Arc<dyn Operator>,
    pub inputs: Vec<Arc<dyn ExecutionPlan>>,
    pub device: Device,
    /// Why it is on the CPU.
    pub reason: Option<String>,
    pub second_choice: Option<SecondChoice>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

/// Whether some operator's result depends on the order of all its input.
pub(crate) fn needs_row_order(plan: &Arc<dyn ExecutionPlan>) -> bool {
    let reads_all = |plan: &Arc<dyn ExecutionPlan>| {
        let flow = plan.downcast_ref::<Exec>().map(|exec| exec.operator.flow());
        Ok(matches!(flow, Some(Flow::Whole | Flow::Summary | Flow::Relational)))
    };
    plan.exists(reads_all).unwrap_or(true)
}

impl Exec {
    /// On the CPU, until it is placed.
    pub fn new(
        operator: Arc<dyn Operator>,
        inputs: impl IntoIterator<Item = Arc<dyn ExecutionPlan>>,
        schema: SchemaRef,
    ) -> Exec {
        let inputs = Vec::from_iter(inputs);
        let (partitions, emission) = match (operator.flow(), inputs.first()) {
            (Flow::Streaming, Some(input)) => {
                (input.properties().partitioning.partition_count(), input.properties().emission_type)
            }
            (Flow::Source(_), _) => (1, EmissionType::Incremental),
            _ => (1, EmissionType::Final),
        };
        let boundedness = inputs.first().map_or(Boundedness::Bounded, |input| input.properties().boundedness);
        let partitioning = Partitioning::UnknownPartitioning(partitions);
        let properties = PlanProperties::new(EquivalenceProperties::new(schema), partitioning, emission, boundedness);
        Exec {
            operator,
            inputs,
            device: Device::Cpu,
            reason: None,
            second_choice: None,
            properties: Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative)),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    /// The same node with other parts.
    pub fn remade(&self, operator: Arc<dyn Operator>, inputs: Vec<Arc<dyn ExecutionPlan>>, schema: SchemaRef) -> Exec {
        let mut exec = Exec::new(operator, inputs, schema);
        let partitions = |exec: &Exec| exec.properties.partitioning.partition_count();
        if partitions(&exec) == partitions(self) && exec.schema() == self.schema() {
            exec.properties = self.properties.clone();
        }
        Exec {
            device: self.device.clone(),
            reason: self.reason.clone(),
            second_choice: self.second_choice.clone(),
            ..exec
        }
    }

    pub fn on(self, device: Device) -> Exec {
        Exec { device, ..self }
    }

    /// Takes on what the plan knew of the rows of the node that this one replaces.
    pub fn standing_in_for(mut self, original: &PlanProperties) -> Exec {
        let own = &self.properties.partitioning;
        let same_partitions = own.partition_count() == original.partitioning.partition_count();
        let partitioning = if same_partitions { &original.partitioning } else { own };
        let properties = original.clone().with_partitioning(partitioning.clone());
        self.properties = Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative));
        self
    }

    pub fn operator_as<T: Operator>(&self) -> Option<&T> {
        (&*self.operator as &dyn Any).downcast_ref()
    }

    pub fn yields_device_batches(&self) -> bool {
        self.device.is_gpu() && self.operator.flow() != Flow::Summary && self.operator_as::<Download>().is_none()
    }

    fn run(&self, partition: usize, context: &Arc<TaskContext>, demand: Demand) -> (Arc<Run>, CancelOnDrop) {
        let metric = || MetricBuilder::new(&self.metrics).with_type(MetricType::Summary);
        let traffic = ["bytes_to_device", "bytes_to_host"];
        let (device, traffic) = match &self.device {
            Device::Gpu(gpu) => {
                let counters = traffic.map(|name| (metric().counter(name, partition), AtomicUsize::new(0)));
                (Device::Gpu(gpu.metered()), Some(counters))
            }
            Device::Cpu => (Device::Cpu, None),
        };
        let functions = Arc::new(SessionFunctions(context.clone()));
        let scope = Scope::of(context.session_config());
        let (watch, guard) = scope.watch.part();
        let host = Some(Arc::new(host_memory(&context.runtime_env())));
        let (runtime, elapsed) = (Runtime { device, functions, host }, metric().elapsed_compute(partition));
        let requires_gpu = Settings::of(context.session_config().options()).require_gpu;
        let is_apart = scope.is_served && self.operator_as::<Train>().is_none() && self.operator_as::<Fit>().is_none();
        (
            Arc::new(Run {
                runtime,
                schema: self.schema(),
                demand,
                requires_gpu,
                scope,
                is_apart,
                watch,
                elapsed,
                traffic,
            }),
            guard,
        )
    }

    /// The output of one partition, on whichever device the operator leaves it.
    pub(super) fn batches(&self, partition: usize, context: &Arc<TaskContext>, demand: Demand) -> Batches {
        let (run, guard) = self.run(partition, context, demand);
        let rows = MetricBuilder::new(&self.metrics).with_type(MetricType::Summary).output_rows(partition);

        let input = Input { plans: self.inputs.clone(), partition, context: context.clone() };
        let counted = move |batch: &Batch| {
            let _alive = &guard;
            rows.add(batch.rows);
        };
        let mut batches = self.operator.clone().start(input.clone(), run.clone());
        if let Some(second) = self.second_choice.clone() {
            batches = relational::or_second_choice(batches, second, input, run);
        }
        batches.inspect_ok(counted).boxed()
    }
}

impl DisplayAs for Exec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let mut facts = vec![format!("device={}", self.device.name())];
        facts.extend(self.reason.iter().map(|reason| format!("reason={reason}")));
        facts.extend(Some(self.operator.details()).filter(|details| !details.is_empty()));
        match format {
            DisplayFormatType::TreeRender => f.write_str(&facts.join("\n")),
            _ => write!(f, "{}: {}", self.name(), facts.join(", ")),
        }
    }
}

impl ExecutionPlan for Exec {
    fn name(&self) -> &str {
        self.operator.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.inputs.iter().collect()
    }

    /// Each operator is parallel inside, and dealing batches out would lose their order.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.children().len()]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(self.remade(self.operator.clone(), children, self.schema())))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let mut batches = self.batches(partition, &context, Demand::OneAtATime);
        if self.yields_device_batches() {
            batches = transfers::download(batches, self.run(partition, &context, Demand::OneAtATime).0);
        }
        let (schema, size) = (self.schema(), context.session_config().batch_size());
        let sliced = batches.and_then(move |batch| {
            let slices = batch.to_record_batch(schema.clone()).map_err(external).map(|whole| {
                let rows = whole.num_rows();
                stream::iter((0..rows).step_by(size).map(move |first| Ok(whole.slice(first, size.min(rows - first)))))
            });
            std::future::ready(slices)
        });
        Ok(make_cooperative(Box::pin(RecordBatchStreamAdapter::new(self.schema(), sliced.try_flatten()))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let mut statistics = Statistics::new_unknown(&self.schema());
        if let Flow::Source(rows) = self.operator.flow() {
            statistics.num_rows = Precision::Exact(rows);
        }
        Ok(Arc::new(statistics))
    }
}

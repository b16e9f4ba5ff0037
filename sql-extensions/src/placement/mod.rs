//! The last physical rule. It cuts the plan into stretches, each a leaf and the row-wise and
//! learning operators above it, and gives each stretch to a device.

mod choice;
mod explain;
mod parquet;
mod rebuild;
mod relational;
mod stretch;

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::{Result, plan_err};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_optimizer::output_requirements::OutputRequirementExec;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;

pub(crate) use choice::device_claim;
pub(crate) use explain::Explaining;
use explain::OnCpu;
pub(crate) use parquet::distinct_files;
use stretch::Stretch;
#[cfg(feature = "cluster")]
pub(crate) use {parquet::scan_config, relational::place_stage};

use crate::devices::{Choice, Devices};
use crate::expressions::Unlowerable;
use crate::operators::Exec;
use crate::{DeviceChoice, Settings};

type Plan = Arc<dyn ExecutionPlan>;
type Rule = Arc<dyn PhysicalOptimizerRule + Send + Sync>;

/// Operators that only read, write or pass rows on. They are no fall-back.
const PLUMBING: &[&str] = &[
    "AnalyzeExec",
    "ClusterExec",
    "CoalescePartitionsExec",
    "CooperativeExec",
    "DataSinkExec",
    "DataSourceExec",
    "DmlResultExec",
    "EmptyExec",
    "ExplainExec",
    "GlobalLimitExec",
    "LazyMemoryExec",
    "LocalLimitExec",
    "PlaceholderRowExec",
    "RepartitionExec",
    "ScalarSubqueryExec",
    "StreamingTableExec",
];

/// A session's rules, with ours after those that may spare a query its scan, and at the end.
pub(crate) fn with_our_rules(rules: Vec<Rule>, devices: Arc<Devices>) -> Vec<Rule> {
    let usual = PhysicalOptimizer::new().rules;
    let wrapped = |rule: Rule| match usual.iter().any(|known| known.name() == rule.name()) {
        true => Arc::new(WhereUseful(rule)) as Rule,
        false => rule,
    };
    let mut rules: Vec<Rule> = rules.into_iter().map(wrapped).collect();
    let early = rules.iter().position(|rule| rule.name() == "aggregate_statistics").map_or(0, |at| at + 1);
    rules.insert(early, Arc::new(relational::Conversion { devices: devices.clone() }));
    rules.push(Arc::new(Placement { devices }));
    rules
}

/// One of DataFusion's rules, left out where it would do harm or could do nothing.
#[derive(Debug)]
struct WhereUseful(Rule);

/// Whether the plan has only our own operators, which placement arranges by itself.
fn is_all_ours(plan: &Plan, on_gpu: bool) -> bool {
    let is_ours = match plan.downcast_ref::<Exec>() {
        Some(exec) => !on_gpu || !exec.inputs.is_empty() || exec.device.is_gpu(),
        None if on_gpu => {
            plan.is::<ProjectionExec>()
                || plan.is::<FilterExec>()
                || plan.is::<ScalarSubqueryExec>()
                || plan.is::<OutputRequirementExec>()
        }
        None => plan.is::<ProjectionExec>(),
    };
    is_ours && plan.children().into_iter().all(|child| is_all_ours(child, on_gpu))
}

impl PhysicalOptimizerRule for WhereUseful {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        // Expressions pushed into a source would be hidden from the GPU.
        let hides_work =
            || self.name() == "ProjectionPushdown" && Settings::of(config).effective_device() == DeviceChoice::Gpu;
        // The rule that notes the order of the result also takes its notes away.
        let is_idle = is_all_ours(&plan, false) || (self.name() != "OutputRequirements" && is_all_ours(&plan, true));
        if is_idle || hides_work() { Ok(plan) } else { self.0.optimize(plan, config) }
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }
}

#[derive(Debug)]
struct Placement {
    devices: Arc<Devices>,
}

impl PhysicalOptimizerRule for Placement {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        Placer::new(&self.devices, config).place(plan, Consumer::AnyPartitions)
    }

    fn name(&self) -> &str {
        "warpframe_placement"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// What the node above a stretch needs of it.
#[derive(Clone, Copy, PartialEq)]
enum Consumer {
    AnyPartitions,
    /// It was planned for a number of partitions, and gets that number.
    SamePartitions,
}

struct Placer<'a> {
    devices: &'a Devices,
    config: &'a ConfigOptions,
    settings: Settings,
    explaining: Option<Explaining>,
    /// Whether the rows go to one of our relational operators.
    feeds_gpu: bool,
}

impl<'a> Placer<'a> {
    fn new(devices: &'a Devices, config: &'a ConfigOptions) -> Placer<'a> {
        let explaining = config.extensions.get::<Explaining>().copied();
        Placer { devices, config, settings: Settings::of(config), explaining, feeds_gpu: false }
    }

    fn feeding_gpu(&self, feeds_gpu: bool) -> Placer<'a> {
        Placer { feeds_gpu, ..Placer::new(self.devices, self.config) }
    }

    fn place(&self, plan: Plan, consumer: Consumer) -> Result<Plan> {
        let stretch = Stretch::ending_at(plan, self)?;
        let choice = self.choose(&stretch)?;
        self.rebuild(stretch, &choice, consumer)
    }

    /// Places what is below an operator that only DataFusion has.
    fn place_foreign(&self, plan: Plan) -> Result<Plan> {
        let merges = matches!(plan.name(), "AnalyzeExec" | "CoalescePartitionsExec" | "RepartitionExec");
        let consumer = if merges { Consumer::AnyPartitions } else { Consumer::SamePartitions };
        let children = plan.children().into_iter().map(|child| self.feeding_gpu(false).place(child.clone(), consumer));
        let children = children.collect::<Result<_>>()?;
        let (reason, plan) = (self.why_foreign(&plan)?, replace_children_if_necessary(plan, children)?);
        match PLUMBING.contains(&plan.name()) {
            true if plan.name() == "ClusterExec" => Ok(plan),
            true if plan.children().is_empty() => Ok(self.annotated(plan, "it reads its source on the host")),
            true => Ok(self.plumbing(plan)),
            false => self.fallen_back(plan, &reason),
        }
    }

    /// Only worked out where someone will read it.
    fn why_foreign(&self, plan: &Plan) -> Result<String> {
        let is_asked = self.explaining.is_some() || self.settings.require_gpu;
        Ok(match is_asked.then(|| relational::lower(plan)).flatten() {
            None => "there is no GPU operator for it".into(),
            Some(Err(Unlowerable(why))) => why,
            Some(Ok(_)) => match self.choose_for_relational(plan)? {
                Choice::Cpu(why) => why,
                Choice::Gpu(_) => "it is part of a step that runs on the CPU".into(),
            },
        })
    }

    fn annotated(&self, plan: Plan, reason: &str) -> Plan {
        let visible = self.explaining.is_some() && plan.name() != "AnalyzeExec";
        if visible || parquet::scan_config(&plan).is_some() { Arc::new(OnCpu::new(plan, reason)) } else { plan }
    }

    fn plumbing(&self, plan: Plan) -> Plan {
        self.annotated(plan, "it only passes host batches on")
    }

    fn fallen_back(&self, plan: Plan, reason: &str) -> Result<Plan> {
        self.allow_fall_back(plan.name(), reason)?;
        Ok(self.annotated(plan, reason))
    }

    /// Plain EXPLAIN shows the fall-backs that would be errors, so that all can be seen at once.
    fn allow_fall_back(&self, operator: &str, reason: &str) -> Result<()> {
        if self.settings.require_gpu && self.explaining != Some(Explaining::PlanOnly) {
            return plan_err!("warpframe.require_gpu is on, but {operator} would run on the CPU: {reason}");
        }
        Ok(())
    }
}

//! Makes DataFusion's own operators explain themselves: their device, and which file they fail on.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ExtensionOptions};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, config_err};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream, StatisticsArgs,
};

use super::Plan;
use super::parquet::scan_config;
use crate::files::naming_damaged_files;

/// Present in the configuration of an EXPLAIN statement, which is all that a rule gets to see.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Explaining {
    PlanOnly,
    WithRun,
}

impl ConfigExtension for Explaining {
    const PREFIX: &'static str = "warpframe_explaining";
}

impl ExtensionOptions for Explaining {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(*self)
    }

    fn set(&mut self, key: &str, _: &str) -> Result<()> {
        config_err!("there is no setting {key}")
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        Vec::new()
    }
}

/// Behaves as the operator that it wraps.
#[derive(Debug)]
pub(super) struct OnCpu {
    operator: Plan,
    reason: String,
}

impl OnCpu {
    pub fn new(operator: Plan, reason: &str) -> OnCpu {
        let reason = reason.to_owned();
        OnCpu { operator, reason }
    }
}

impl DisplayAs for OnCpu {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let own = fmt::from_fn(|f| self.operator.fmt_as(format, f)).to_string();
        match (format, own.split_once(": ")) {
            (DisplayFormatType::TreeRender, _) => write!(f, "device=cpu\nreason={}\n{own}", self.reason),
            (_, Some((name, details))) => write!(f, "{name}: device=cpu, reason={}, {details}", self.reason),
            (_, None) => write!(f, "{own}: device=cpu, reason={}", self.reason),
        }
    }
}

impl ExecutionPlan for OnCpu {
    fn name(&self) -> &str {
        self.operator.name()
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(&*self.operator)
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.operator.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.operator.children()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.operator.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(OnCpu::new(replace_children_if_necessary(self.operator.clone(), children)?, &self.reason)))
    }

    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        Ok(Arc::new(OnCpu::new(self.operator.clone().reset_state()?, &self.reason)))
    }

    fn with_new_state(&self, state: Arc<dyn Any + Send + Sync>) -> Option<Plan> {
        Some(Arc::new(OnCpu::new(self.operator.with_new_state(state)?, &self.reason)))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = self.operator.execute(partition, context.clone())?;
        Ok(match scan_config(&self.operator) {
            Some(config) => naming_damaged_files(batches, config, context),
            None => batches,
        })
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.operator.metrics()
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.operator.child_stats_requests(partition)
    }

    fn statistics_from_inputs(&self, inputs: &[Arc<Statistics>], args: &StatisticsArgs) -> Result<Arc<Statistics>> {
        self.operator.statistics_from_inputs(inputs, args)
    }
}

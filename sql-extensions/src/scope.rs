//! What the parts of one statement share, and what its caller can see of it while it runs.

use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::physical_plan::{ExecutionPlan, StatisticsArgs, StatisticsContext};
use datafusion::prelude::SessionConfig;
use parking_lot::Mutex;
use warpframe_kernels::watch::{Activity, Watch};

use crate::model_store::Loaded;

/// What a statement wants its user to know. It is complete once the results have been read.
#[derive(Clone, Debug, Default)]
pub struct Warnings(Arc<Mutex<Vec<String>>>);

impl Warnings {
    /// Removes and returns the warnings so far.
    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }

    pub(crate) fn so_far(&self) -> Vec<String> {
        self.0.lock().clone()
    }

    pub(crate) fn add(&self, warnings: &[String]) {
        let mut all = self.0.lock();
        let new: Vec<String> = warnings.iter().filter(|warning| !all.contains(warning)).cloned().collect();
        all.extend(new);
    }
}

/// It travels in the statement's copy of the configuration.
#[derive(Debug, Default)]
pub(crate) struct Scope {
    pub warnings: Warnings,
    pub watch: Watch,
    /// How much a survey of CSV files may keep, to spare the scan a second reading.
    pub keep_bytes: usize,
    /// Local copies of remote files, which go when the statement does.
    pub downloads: Mutex<Vec<tempfile::TempPath>>,
    /// The versions that its names stood for.
    pub models: Mutex<Vec<Loaded>>,
    /// Whether it is a server's client's, and so runs beside fits that are not its own.
    pub is_served: bool,
}

impl Scope {
    pub fn of(config: &SessionConfig) -> Arc<Scope> {
        config.get_extension().unwrap_or_default()
    }
}

/// It is in the configuration of a session that has a cluster.
#[derive(Debug)]
pub(crate) struct HasWorkers;

/// Tells how far one statement is. Clones watch the same statement.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub(crate) watch: Watch,
    sources: Arc<Mutex<Vec<Arc<dyn ExecutionPlan>>>>,
}

impl Progress {
    pub(crate) fn follow(&self, plan: &Arc<dyn ExecutionPlan>) {
        let mut sources = self.sources.lock();
        // This visitor never fails.
        let _ = plan.apply(|node| {
            sources.extend(node.children().is_empty().then(|| node.clone()));
            Ok(TreeNodeRecursion::Continue)
        });
    }

    /// `None` while the statement is being planned.
    pub fn activity(&self) -> Option<Activity> {
        self.watch.activity().or_else(|| {
            let sources = self.sources.lock();
            let expected = |source: &Arc<dyn ExecutionPlan>| {
                let statistics = StatisticsContext::new().compute(&**source, &StatisticsArgs::new()).ok()?;
                Some(*statistics.num_rows.get_value()? as u64)
            };
            let rows = sources.iter().filter_map(|source| source.metrics()?.output_rows()).sum::<usize>() as u64;
            (!sources.is_empty()).then(|| Activity::Scanning { rows, of: sources.iter().map(expected).sum() })
        })
    }
}

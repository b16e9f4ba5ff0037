//! A session as a worker. It only reads, only where it is allowed to, and places each stage on its own devices.

use std::path::Path;
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, plan_err};
use datafusion::datasource::sink::DataSinkExec;
use datafusion::execution::SessionState;
use datafusion::physical_plan::{ExecutionPlan, displayable};
use datafusion_distributed::{
    DistributedExt, Worker, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse, WorkerQueryContext,
};
use url::Url;

use super::codec::Codec;
use super::{Channels, SHARED_SETTINGS, introduction};
use crate::files::Access;
use crate::placement::{distinct_files, place_stage, scan_config};
use crate::{ErrorKind, Session, Settings, external};

/// Our own scan opens local files by itself, so the stores' guard is not enough.
fn admit(node: &Arc<dyn ExecutionPlan>, access: &Access) -> Result<TreeNodeRecursion> {
    if node.is::<DataSinkExec>() {
        return Err(ErrorKind::Denied.error("a worker writes no files"));
    }
    let Some(scan) = scan_config(node) else { return Ok(TreeNodeRecursion::Continue) };
    let store: &Url = scan.object_store_url.as_ref();
    for file in distinct_files(scan) {
        let (name, local) = (format!("{store}{}", file.path()), Path::new("/").join(file.path().as_ref()));
        if !access.allows(store, file.path()) {
            return Err(
                ErrorKind::Denied.error(format!("{name} is outside a worker's --root and the URLs that it allows"))
            );
        } else if store.scheme() == "file" && !local.metadata().is_ok_and(|found| found.len() == file.object_meta.size)
        {
            return plan_err!("a worker does not find {name} as the coordinator does; the path must be shared");
        }
    }
    Ok(TreeNodeRecursion::Continue)
}

impl Session {
    /// `channels` lead to the other workers.
    pub fn into_worker(self, channels: Channels) -> Worker {
        let runtime = self.context().runtime_env();
        let build = move |task: WorkerQueryContext| std::future::ready(self.state_for(task, channels.clone()));
        Worker::from_session_builder(build).with_runtime_env(runtime).with_version(introduction())
    }

    fn state_for(
        &self,
        WorkerQueryContext { mut builder, headers }: WorkerQueryContext,
        channels: Channels,
    ) -> Result<SessionState> {
        let (own, options) = (self.context().copied_config(), builder.config().get_or_insert_default().options_mut());
        options.extensions.insert(Settings::of(own.options()));
        options.execution.enable_file_stream_work_stealing = false;
        for (key, value) in SHARED_SETTINGS.iter().filter_map(|&key| Some((key, headers.get(key)?))) {
            options.set(key, value.to_str().map_err(external)?)?;
        }
        // Footers serve one statement, so that a changed file is always read afresh.
        self.context().runtime_env().cache_manager.get_file_metadata_cache().clear();
        let (access, devices) = (Access::of(&own), self.shared.devices.clone());
        let place = move |stage: WorkerPlanRewriteEvent| {
            stage.plan.apply(|node| admit(node, &access))?;
            let placed = place_stage(stage.plan, &devices, stage.session_config.options())?;
            tracing::debug!("a task runs:\n{}", displayable(&*placed).indent(false));
            Ok(WorkerPlanRewriteEventResponse::new(placed))
        };
        let builder = builder.with_distributed_user_codec(Codec).with_distributed_channel_resolver(channels);
        Ok(builder.with_distributed_worker_plan_rewrite_handler(place).build())
    }
}

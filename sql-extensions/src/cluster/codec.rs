//! Our operators as they travel to a worker.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, internal_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_distributed::{WorkUnitFeed, WorkUnitFeedProto};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use serde::{Deserialize, Serialize};
use warpframe_kernels::cluster::{decode, encode};
use warpframe_kernels::program::Ipc;

use super::holding::{Commands, Hold};
use crate::external;
use crate::operators::{Exec, Rows};

type Plan = Arc<dyn ExecutionPlan>;

#[derive(Serialize, Deserialize)]
enum Sent {
    Rows(Rows),
    /// The name of the feed.
    Commands(Vec<u8>),
    Hold(Hold),
}

#[derive(Debug)]
pub(super) struct Codec;

impl PhysicalExtensionCodec for Codec {
    fn try_encode(&self, node: Plan, to: &mut Vec<u8>, _: &dyn PhysicalProtoConverterExtension) -> Result<()> {
        let sent = node.downcast_ref::<Exec>().and_then(|exec| {
            (exec.operator_as().cloned().map(Sent::Rows))
                .or_else(|| exec.operator_as().map(|Commands(feed)| Sent::Commands(feed.to_proto().id)))
                .or_else(|| exec.operator_as().cloned().map(Sent::Hold))
        });
        let Some(sent) = sent else { return internal_err!("{} cannot go to a worker", node.name()) };
        to.extend(encode(&(sent, Ipc(RecordBatch::new_empty(node.schema())))).map_err(external)?);
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let (sent, Ipc(no_rows)) = decode(bytes).map_err(external)?;
        Ok(Arc::new(match (sent, inputs) {
            (Sent::Rows(rows), [input]) => Exec::new(Arc::new(rows), [input.clone()], no_rows.schema()),
            (Sent::Commands(id), []) => {
                Exec::new(Arc::new(Commands(WorkUnitFeed::from_proto(WorkUnitFeedProto { id })?)), [], no_rows.schema())
            }
            // With one input it is placed as any operator that learns.
            (Sent::Hold(hold), [rows, commands]) => {
                Exec::new(Arc::new(hold.obeying(commands.clone())), [rows.clone()], no_rows.schema())
            }
            _ => return internal_err!("an operator came with the wrong number of inputs"),
        }))
    }
}

//! NEIGHBORS and PAIRWISE_DISTANCES. They give many rows for each, so they take their input in pieces.

use std::sync::Arc;

use warpframe_kernels::Device;
use warpframe_models::Pairing;

use super::{Batches, Flow, Input, Operator, Run};

/// The most values in a batch of results, unless one row has more.
const MOST_VALUES_ON_CPU: usize = 1 << 23;
const MOST_VALUES_ON_GPU: usize = 1 << 27;
const VALUE_BYTES: usize = 16;

#[derive(Debug)]
pub(crate) struct Pairs(pub Pairing);

impl Operator for Pairs {
    fn name(&self) -> &'static str {
        "NeighborsExec"
    }

    fn details(&self) -> String {
        format!("each={}", self.0.each())
    }

    fn flow(&self) -> Flow {
        Flow::Streaming
    }

    fn effort(&self) -> f64 {
        self.0.effort()
    }

    fn gpu_obstacle(&self) -> Option<String> {
        self.0.program.gpu_obstacle()
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches {
        let most_values = match &run.runtime.device {
            Device::Cpu => MOST_VALUES_ON_CPU,
            Device::Gpu(gpu) => MOST_VALUES_ON_GPU.min(gpu.memory_limit() / 8 / VALUE_BYTES),
        };
        let size = (most_values / self.0.width / self.0.each()).max(1);
        let (pieces, watch) =
            (run.clone().in_pieces(input.stream(&run, run.demand.streamed()), size), run.watch.clone());
        run.row_wise(pieces, move |runtime, batch| self.0.run(runtime, &watch, &batch))
    }
}

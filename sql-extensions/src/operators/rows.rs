//! Filters, projections and stored models: a row program, after an optional condition.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use warpframe_kernels::column::Batch;
use warpframe_kernels::program::{Op, Program, Runtime};

use super::{Batches, Flow, Input, Operator, Run};

/// A cancellation is seen between batches, so a costly model takes smaller ones.
const MOST_BATCH_NANOSECONDS: usize = 2_000_000_000;
const LEAST_CUT_ROWS: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Rows {
    condition: Option<Program>,
    program: Program,
    /// What the programs came from, in order.
    steps: Vec<String>,
    applies_model: bool,
}

impl Rows {
    pub fn new(condition: Option<Program>, program: Program, step: String) -> Rows {
        Rows { condition, program, steps: vec![step], applies_model: false }
    }

    pub fn of_model(program: Program, step: String) -> Rows {
        Rows { applies_model: true, ..Rows::new(None, program, step) }
    }

    pub fn filters(&self) -> bool {
        self.condition.is_some()
    }

    pub(super) fn condition(&self) -> Option<&Program> {
        self.condition.as_ref()
    }

    pub(super) fn program(&self) -> &Program {
        &self.program
    }

    /// Whether it only picks columns and repeats constants, which no device does better.
    pub fn computes_nothing(&self) -> bool {
        let Program { graph, outputs } = &self.program;
        !self.filters() && outputs.iter().all(|&id| matches!(graph[id].op, Op::Input(_) | Op::Literal(_)))
    }

    /// Whether its outputs are exactly these columns of its input.
    pub fn keeps_columns(&self, columns: &[usize]) -> bool {
        let outputs = self.program.outputs.iter().map(|&id| self.program.graph.column(id));
        outputs.eq(columns.iter().copied().map(Some))
    }

    /// One operator for `self` and then `next`, which must not filter. What `next` does not read
    /// is no longer computed.
    pub fn then(&self, next: &Rows) -> Rows {
        let mut graph = self.program.graph.clone();
        let outputs = graph.inline(&next.program, &self.program.outputs);
        Rows {
            condition: self.condition.clone(),
            program: graph.program(&outputs),
            steps: [&self.steps[..], &next.steps].concat(),
            applies_model: self.applies_model || next.applies_model,
        }
    }

    pub fn columns_read(&self) -> Vec<usize> {
        let mut columns: Vec<usize> = self.programs().flat_map(Program::columns_read).collect();
        columns.sort_unstable();
        columns.dedup();
        columns
    }

    /// The same work on an input that has only `columns`, which are in ascending order.
    pub fn narrowed(&self, columns: &[usize]) -> Rows {
        Rows {
            condition: self.condition.as_ref().map(|condition| condition.narrowed(columns)),
            program: self.program.narrowed(columns),
            ..self.clone()
        }
    }

    /// Keeps only these outputs.
    pub fn selecting(&self, outputs: &[usize]) -> Rows {
        let outputs: Vec<_> = outputs.iter().map(|&output| self.program.outputs[output]).collect();
        Rows { program: self.program.graph.program(&outputs), ..self.clone() }
    }

    pub fn programs(&self) -> impl Iterator<Item = &Program> {
        self.condition.iter().chain([&self.program])
    }

    fn apply(&self, runtime: &Runtime, batch: Batch) -> warpframe_kernels::Result<Batch> {
        let Some(condition) = &self.condition else {
            return self.program.run(runtime, &batch);
        };
        let (mask, columns) = (condition.run(runtime, &batch)?, self.program.columns_read());
        let kept = batch.project(&columns).filter(&runtime.device, &mask.columns[0])?;
        drop(batch);
        self.program.narrowed(&columns).run(runtime, &kept)
    }
}

impl Operator for Rows {
    fn name(&self) -> &'static str {
        "RowProgramExec"
    }

    fn details(&self) -> String {
        format!("steps=[{}]", self.steps.join(" |> "))
    }

    fn flow(&self) -> Flow {
        Flow::Streaming
    }

    fn effort(&self) -> f64 {
        if self.applies_model { self.program.model_effort() } else { 0.0 }
    }

    fn gpu_obstacle(&self) -> Option<String> {
        self.programs().find_map(Program::gpu_obstacle)
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches {
        // Rows that a filter will drop should never all be in memory.
        let demand = if self.filters() { run.demand.streamed() } else { run.demand };
        let mut batches = input.stream(&run, demand);
        if !run.runtime.device.is_gpu() && self.program.model_nanoseconds() > 0 {
            let size = (MOST_BATCH_NANOSECONDS * rayon::current_num_threads() / self.program.model_nanoseconds())
                .max(LEAST_CUT_ROWS);
            batches = run.clone().in_pieces(batches, size);
        }
        run.row_wise(batches, move |runtime, batch| self.apply(runtime, batch))
    }
}

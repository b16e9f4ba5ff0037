//! The operators that need all their rows at once: TRAIN, a transformer's fit, and EVALUATE.

use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, ListBuilder, StringArray, StringBuilder,
};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt, stream};
use warpframe_kernels::column::Batch;
use warpframe_kernels::dataset::{Shard, Store};
use warpframe_kernels::program::{NodeMap, Program};
use warpframe_models::pipeline::{Pipeline, Trained};
use warpframe_models::{Application, Applied, Evaluation, OutputColumn};

use super::{Batches, Flow, Input, Operator, Run};
use crate::external;
use crate::model_store::ModelStore;
use crate::scope::HasWorkers;

const ON_ONE_MACHINE: &str = "it learns on this machine alone: workers do so only for TRAIN, and only from Parquet files of at least \
    warpframe.cluster_threshold, without ORDER BY or LIMIT";

fn warn_of_idle_workers(input: &Input, rows: &Store, run: &Run) {
    if input.context.session_config().get_extension::<HasWorkers>().is_some() && matches!(rows, Store::Here(_)) {
        run.scope.warnings.add(&[ON_ONE_MACHINE.into()]);
    }
}

fn fit(pipeline: &Pipeline, rows: Store, run: &Run) -> Result<Trained> {
    let trained = pipeline.fit(rows).map_err(external)?;
    run.scope.warnings.add(&trained.warnings);
    Ok(trained)
}

pub(crate) fn train_schema(is_validated: bool) -> SchemaRef {
    let texts = || DataType::new_list(DataType::Utf8, true);
    let columns = [
        ("model", DataType::Utf8),
        ("version", DataType::Int64),
        ("algorithm", DataType::Utf8),
        ("rows", DataType::Int64),
        ("rows_skipped", DataType::Int64),
        ("features", texts()),
        ("device", DataType::Utf8),
        ("seconds", DataType::Float64),
        ("converged", DataType::Boolean),
        ("warnings", texts()),
    ];
    let scores = ["score", "score_std"]
        .into_iter()
        .filter(|_| is_validated)
        .map(|name| Field::new(name, DataType::Float64, true));
    Arc::new(Schema::new(Vec::from_iter(
        columns.into_iter().map(|(name, data_type)| Field::new(name, data_type, false)).chain(scores),
    )))
}

#[derive(Clone, Debug)]
pub(crate) struct TrainInto {
    pub store: Arc<ModelStore>,
    pub name: String,
    pub statement: String,
}

#[derive(Debug)]
pub(crate) struct Train {
    pub pipeline: Arc<Pipeline>,
    pub reads: Vec<usize>,
    pub into: TrainInto,
}

impl Operator for Train {
    fn name(&self) -> &'static str {
        "TrainExec"
    }

    fn details(&self) -> String {
        format!("model={}, steps=[{}]", self.into.name, self.pipeline)
    }

    fn flow(&self) -> Flow {
        Flow::Summary
    }

    fn effort(&self) -> f64 {
        self.pipeline.effort()
    }

    fn gpu_obstacle(&self) -> Option<String> {
        self.pipeline.gpu_obstacle()
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches {
        let started = Instant::now();
        let trained = stream::once(async move {
            let (all, train) = (input.clone().store(run.clone()).await?, self.clone());
            let device = if all.uses_gpu() { "gpu" } else { "cpu" };
            warn_of_idle_workers(&input, &all, &run);
            let learn = move |run: &Run| {
                let read = all.project(&train.reads);
                drop(all);
                let mut trained = fit(&train.pipeline, read, run)?;
                trained.model.statement = train.into.statement.clone();
                Ok((trained.model.to_file().map_err(external)?, trained))
            };
            let (file, trained) = run.blocking(learn).await?;
            // A statement that was cancelled meanwhile never gets here.
            let version = self.into.store.add(&self.into.name, file.into(), trained.model).await?;
            let text = |text: &str| Arc::new(StringArray::from(vec![text])) as ArrayRef;
            let count = |count: usize| Arc::new(Int64Array::from(vec![count as i64])) as ArrayRef;
            let texts = |texts: Vec<String>| {
                let mut list = ListBuilder::new(StringBuilder::new());
                list.append_value(texts.into_iter().map(Some));
                Arc::new(list.finish()) as ArrayRef
            };
            let row = [
                text(&self.into.name),
                count(version as usize),
                text(self.pipeline.algorithm()),
                count(trained.rows),
                count(trained.rows_skipped),
                texts(trained.features),
                text(device),
                Arc::new(Float64Array::from(vec![started.elapsed().as_micros() as f64 / 1e6])),
                Arc::new(BooleanArray::from(vec![trained.converged])),
                texts(run.scope.warnings.so_far()),
            ];
            let scores =
                trained.score.into_iter().flatten().map(|score| Arc::new(Float64Array::from(vec![score])) as ArrayRef);
            Ok(Batch::of_arrays(1, row.into_iter().chain(scores)))
        });
        trained.boxed()
    }
}

/// Fits a transformer or clusterer on its input, and applies it to that input.
#[derive(Debug)]
pub(crate) struct Fit {
    pub pipeline: Arc<Pipeline>,
    pub reads: Vec<usize>,
}

/// The shards with the columns in `made` appended, and a program that takes those in the place of what `program` computes.
fn with_own_values(
    shards: Vec<Shard>,
    made: Vec<Shard>,
    program: &Program,
    columns: &[OutputColumn],
) -> (Vec<Shard>, Program) {
    let computed = program.outputs.iter().zip(columns).filter(|(_, column)| !matches!(column, OutputColumn::Kept(_)));
    let places: NodeMap<usize> = computed.map(|(&node, _)| node).zip(shards[0].batch().columns.len()..).collect();
    let pairs = shards.iter().filter(|shard| shard.batch().rows > 0).zip(&made);
    (
        pairs.map(|(shard, made)| shard.beside(made)).collect(),
        program.graph.extract(&program.outputs, |node| places.get(&node).copied()),
    )
}

/// The columns of all rows, as a shard for each of `shards` that has any.
fn cut_like(shards: &[Shard], columns: &[ArrayRef], run: &Run) -> Vec<Shard> {
    let sizes = shards.iter().map(|shard| shard.batch().rows).filter(|&rows| rows > 0);
    let cut = |end: &mut usize, rows: usize| {
        let first = std::mem::replace(end, *end + rows);
        let batch = Batch::of_arrays(rows, columns.iter().map(|column| column.slice(first, rows)));
        Some(Shard::new(batch, run.runtime.device.clone()))
    };
    sizes.scan(0, cut).collect()
}

impl Operator for Fit {
    fn name(&self) -> &'static str {
        "FitExec"
    }

    fn details(&self) -> String {
        format!("steps=[{}]", self.pipeline)
    }

    fn flow(&self) -> Flow {
        Flow::Whole
    }

    fn effort(&self) -> f64 {
        self.pipeline.effort()
    }

    fn gpu_obstacle(&self) -> Option<String> {
        self.pipeline.gpu_obstacle()
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches {
        let fitted = stream::once(async move {
            let schema = input.plan()?.schema();
            let shards = input.clone().shards(run.clone()).await?;
            let learned_from = shards.iter().map(|shard| shard.project(&self.reads)).collect();
            let learned_from = Store::here(learned_from, run.runtime.clone(), run.watch.clone());
            warn_of_idle_workers(&input, &learned_from, &run);
            let how = Application::Call(self.pipeline.task());
            let Trained { model, cross_fitted, own_values, .. } =
                run.blocking(move |run| fit(&self.pipeline, learned_from, run)).await?;
            let Applied { program, columns } = model.apply(&how, schema.fields()).map_err(external)?;
            let (shards, program) = match cross_fitted.or_else(|| Some(cut_like(&shards, &own_values?, &run))) {
                Some(made) => with_own_values(shards, made, &program, &columns),
                None => (shards, program),
            };
            let batches = stream::iter(shards).map(|shard| Ok(shard.into_batch())).boxed();
            Result::<_>::Ok(run.row_wise(batches, move |runtime, batch| program.run(runtime, &batch)))
        });
        fitted.try_flatten().boxed()
    }
}

#[derive(Debug)]
pub(crate) struct Evaluate(pub Evaluation);

impl Operator for Evaluate {
    fn name(&self) -> &'static str {
        "EvaluateExec"
    }

    fn flow(&self) -> Flow {
        Flow::Summary
    }

    fn effort(&self) -> f64 {
        self.0.effort()
    }

    fn gpu_obstacle(&self) -> Option<String> {
        self.0.gpu_obstacle()
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches {
        run.clone().summarize(input.store(run), move |run, rows| {
            let mut warnings = Vec::new();
            let scores = self.0.run(rows, &mut warnings);
            run.scope.warnings.add(&warnings);
            Ok(vec![scores.map_err(external)?.into()])
        })
    }
}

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
use warpframe_models::pipeline::{Pipeline, Trained};
use warpframe_models::{Application, Evaluation};

use super::{Batches, Collected, Flow, Input, Operator, Run};
use crate::external;
use crate::model_store::ModelStore;

fn fit(pipeline: &Pipeline, batches: Vec<Batch>, run: &Run) -> Result<Trained> {
    let trained = pipeline.fit(batches, run.runtime.clone(), run.watch.clone()).map_err(external)?;
    run.scope.warnings.add(&trained.warnings);
    Ok(trained)
}

pub(crate) fn train_schema() -> SchemaRef {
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
    Arc::new(Schema::new(columns.map(|(name, data_type)| Field::new(name, data_type, false)).to_vec()))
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
            let (Collected { batches, host_memory }, train) = (input.collect(&run).await?, self.clone());
            let learn = move |run: &Run| {
                let (batches, _claim) =
                    (batches.into_iter().map(|batch| batch.project(&train.reads)).collect(), host_memory);
                let mut trained = fit(&train.pipeline, batches, run)?;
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
                text(run.runtime.device.name()),
                Arc::new(Float64Array::from(vec![started.elapsed().as_micros() as f64 / 1e6])),
                Arc::new(BooleanArray::from(vec![trained.converged])),
                texts(run.scope.warnings.so_far()),
            ];
            Ok(Batch::of_arrays(1, row))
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
            let Collected { batches, host_memory } = input.collect(&run).await?;
            let learned_from = batches.iter().map(|batch| batch.project(&self.reads)).collect();
            let model = run.blocking(move |run| Ok(fit(&self.pipeline, learned_from, run)?.model)).await?;
            let program = model.apply(&Application::Call, schema.fields()).map_err(external)?.program;
            Result::<_>::Ok(run.map(stream::iter(batches).map(Ok).boxed(), move |run, batch| {
                let _claim = &host_memory;
                program.run(&run.runtime, &batch).map_err(external)
            }))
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
        1.0
    }

    fn gpu_obstacle(&self) -> Option<String> {
        self.0.gpu_obstacle()
    }

    fn start(self: Arc<Self>, input: Input, run: Arc<Run>) -> Batches {
        run.summarize(input, move |run, Collected { batches, host_memory: _claim }| {
            let mut warnings = Vec::new();
            let scores = self.0.run(batches, run.runtime.clone(), run.watch.clone(), &mut warnings);
            run.scope.warnings.add(&warnings);
            Ok(vec![scores.map_err(external)?.into()])
        })
    }
}

//! EVALUATE: scores a model on a relation that has its inputs and its target.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, new_null_array};
use arrow::compute::{filter, is_not_null};
use arrow::datatypes::{DataType, Field, Fields, Float64Type, Int32Type, Schema, SchemaRef};
use warpframe_kernels::column::Batch;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::{Arithmetic, Graph, NodeId, Op, Runtime};
use warpframe_kernels::watch::Watch;

use crate::apply::Binding;
use crate::features::Feature;
use crate::metrics::{self, CLASSIFIER_METRICS};
use crate::model::{Head, Model};
use crate::statistics::moments;
use crate::{Result, refuse};

#[derive(Debug)]
pub struct Evaluation {
    model: Arc<Model>,
    graph: Graph,
    columns: Vec<NodeId>,
    /// The model's outputs, with the target last if it has one.
    outputs: Vec<NodeId>,
    schema: SchemaRef,
}

/// How many rows had a target, and the metrics.
type Scores = (usize, Vec<Option<f64>>);

impl Evaluation {
    pub fn new(model: Arc<Model>, fields: &Fields) -> Result<Evaluation> {
        let metrics: &[&str] = match &model.head {
            Head::Transformer { .. } => refuse!("the model is a transformer ({}), which has no score", model.algorithm),
            Head::Detector => refuse!("{} has no target to be scored against; use PREDICT", model.algorithm),
            Head::Clusterer => &["inertia"],
            Head::Regressor { .. } => &["r2", "rmse", "mae"],
            Head::Classifier { .. } => &CLASSIFIER_METRICS,
        };
        let mut schema = vec![Field::new("rows", DataType::Int64, false)];
        schema.extend(metrics.iter().map(|&name| Field::new(name, DataType::Float64, true)));
        if let Head::Classifier { labels, .. } = &model.head {
            schema.push(Field::new("pos_label", labels.0.data_type().clone(), true));
        }
        let mut binding = Binding::new(&model, fields);
        let outputs = binding.bind(&model.program.outputs)?;
        let Binding { graph, columns, .. } = binding;
        Ok(Evaluation { model, graph, columns, outputs, schema: Arc::new(Schema::new(schema)) })
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub fn columns_read(&self) -> Vec<usize> {
        self.graph.columns_read(&self.outputs)
    }

    /// The columns that the predictions read, without those that only the target does.
    pub fn feature_columns(&self) -> Vec<usize> {
        self.graph.columns_read(&self.outputs[..1])
    }

    pub fn gpu_obstacle(&self) -> Option<String> {
        self.graph.gpu_obstacle(&self.outputs)
    }

    pub fn run(
        &self,
        batches: Vec<Batch>,
        runtime: Runtime,
        watch: Watch,
        warnings: &mut Vec<String>,
    ) -> Result<RecordBatch> {
        let dataset = &mut Dataset::new(self.graph.clone(), &self.columns, batches, runtime, watch);
        let (rows, scores) = match &self.model.head {
            Head::Classifier { positive, .. } => self.classifier(dataset, *positive, warnings)?,
            _ if dataset.rows() == 0 => (0, vec![None; self.schema.fields().len() - 1]),
            Head::Regressor { target } => self.regressor(dataset, target)?,
            _ => {
                let distance = moments(dataset, &[named("distance", self.outputs[1])], None)?[0];
                let inertia = distance.weight * (distance.variance() + distance.mean().0.powi(2));
                (dataset.rows(), vec![Some(inertia)])
            }
        };
        let mut columns: Vec<ArrayRef> = vec![Arc::new(Int64Array::from(vec![rows as i64]))];
        columns.extend(scores.into_iter().map(|score| Arc::new(Float64Array::from(vec![score])) as ArrayRef));
        if let Head::Classifier { labels, positive, .. } = &self.model.head {
            let none = || new_null_array(labels.0.data_type(), 1);
            columns.push(positive.map_or_else(none, |class| labels.0.slice(class, 1)));
        }
        Ok(RecordBatch::try_new(self.schema.clone(), columns)?)
    }

    fn regressor(&self, dataset: &mut Dataset, name: &str) -> Result<Scores> {
        let (graph, target) = (&mut dataset.graph, self.outputs[1]);
        let error = graph.add(Op::Arithmetic(Arithmetic::Subtract), &self.outputs, DataType::Float64);
        let size = graph.add(Op::Call("abs".into()), &[error], DataType::Float64);
        let found = moments(dataset, &[named(name, target), named("error", size)], None)?;
        let (target, size) = (found[0], found[1]);
        let squared = size.variance() + size.mean().0.powi(2);
        let defined = |score: f64| Some(score).filter(|score| target.weight > 0.0 && score.is_finite());
        let scores = [1.0 - squared / target.variance(), squared.sqrt(), size.mean().0];
        Ok((target.weight as usize, scores.map(defined).to_vec()))
    }

    fn classifier(&self, dataset: &mut Dataset, positive: Option<usize>, warnings: &mut Vec<String>) -> Result<Scores> {
        let mut columns = dataset.collect(&self.outputs)?;
        let classes = columns.len() - 2;
        if columns[classes + 1].null_count() > 0 {
            let labelled = is_not_null(&columns[classes + 1])?;
            columns = columns.iter().map(|column| filter(column, &labelled)).collect::<Result<_, _>>()?;
        }
        let probabilities: Vec<&[f64]> =
            (columns[..classes].iter()).map(|column| &column.as_primitive::<Float64Type>().values()[..]).collect();
        let [predictions, truths] = [classes, classes + 1].map(|at| columns[at].as_primitive::<Int32Type>().values());
        let unseen = truths.iter().filter(|&&truth| truth as usize == classes).count();
        if unseen > 0 {
            warnings.push(format!("{unseen} rows have a label that training did not see, and count as wrong"));
        }
        let scores = metrics::classifier(truths, predictions, &probabilities, positive);
        Ok((truths.len(), scores.to_vec()))
    }
}

fn named(name: &str, node: NodeId) -> Feature {
    let name = name.into();
    Feature { name, node }
}

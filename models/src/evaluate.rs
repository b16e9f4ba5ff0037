//! EVALUATE and its kin: each reports on a model, given a relation that has its inputs and its target.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray, UInt32Array, new_null_array};
use arrow::datatypes::DataType::{Float64, Int64, Utf8};
use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use warpframe_kernels::dataset::{Dataset, Store};
use warpframe_kernels::program::{Graph, NodeId, stirred};

use crate::apply::Binding;
use crate::folds::permutation;
use crate::metrics::{self, PRECISION_RECALL_OPTIONS, ROC_OPTIONS, SCORING, Scorer, Scoring, mean_and_deviation};
use crate::model::{Head, Model};
use crate::options::{Kind, OptionSpec, Options, SEED};
use crate::{Result, refuse};

const N_REPEATS: OptionSpec = OptionSpec::new(
    &["n_repeats"],
    Kind::Between { least: 1, most: 10_000, default: Some(5) },
    "How often each column is shuffled.",
);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Report {
    Scores,
    ConfusionMatrix,
    RocCurve,
    PrecisionRecallCurve,
    PermutationImportance,
}

impl Report {
    /// Each with the name of its table function, its options, and what it gives.
    pub const ALL: [(Report, &str, &[OptionSpec], &str); 5] = [
        (Report::Scores, "evaluate", &[], "One row of metrics."),
        (
            Report::ConfusionMatrix,
            "confusion_matrix",
            &[],
            "The number of `rows` for each `label` and `prediction`. Labels that training did not see are NULL.",
        ),
        (
            Report::RocCurve,
            "roc_curve",
            ROC_OPTIONS,
            "`threshold`, `fpr` and `tpr`, for the positive `label` or for each against the rest.",
        ),
        (
            Report::PrecisionRecallCurve,
            "precision_recall_curve",
            PRECISION_RECALL_OPTIONS,
            "`threshold`, `precision` and `recall`, for the positive `label` or for each against the rest.",
        ),
        (
            Report::PermutationImportance,
            "permutation_importance",
            &[N_REPEATS, SCORING, SEED],
            "For each raw column, as `feature`, how much worse the score gets when it is shuffled: `importance` and `importance_std`.",
        ),
    ];

    pub fn named(function: &str) -> Option<Report> {
        Report::ALL.into_iter().find(|report| report.1 == function).map(|report| report.0)
    }
}

#[derive(Debug)]
pub struct Evaluation {
    model: Arc<Model>,
    report: Report,
    options: Options,
    graph: Graph,
    fields: Fields,
    columns: Vec<NodeId>,
    /// The model's outputs, with the target last if it has one.
    outputs: Vec<NodeId>,
    schema: SchemaRef,
}

fn schema_of(model: &Model, report: Report, options: &Options) -> Result<Schema> {
    let metrics = metrics::names_for(&model.algorithm, model.head.task())?;
    let floats = |names: &[&str]| Vec::from_iter(names.iter().map(|&name| Field::new(name, Float64, true)));
    let labels = if let Head::Classifier { labels, .. } = &model.head { Some(labels.0.data_type()) } else { None };
    let label = |name: &str| Vec::from_iter(labels.map(|labels| Field::new(name, labels.clone(), true)));
    let parts = match report {
        Report::Scores => [vec![Field::new("rows", Int64, false)], floats(metrics), label("pos_label")],
        Report::PermutationImportance => {
            Scoring::new(options, &model.algorithm, model.head.task())?;
            [vec![Field::new("feature", Utf8, false)], floats(&["importance"]), floats(&["importance_std"])]
        }
        _ if labels.is_none() => refuse!("this table is for classifiers, and {} is none", model.algorithm),
        Report::ConfusionMatrix => [label("label"), label("prediction"), vec![Field::new("rows", Int64, false)]],
        Report::RocCurve => [label("label"), floats(&["threshold"]), floats(&["fpr", "tpr"])],
        Report::PrecisionRecallCurve => [label("label"), floats(&["threshold"]), floats(&["precision", "recall"])],
    };
    Ok(Schema::new(parts.concat()))
}

fn floats(values: impl IntoIterator<Item = Option<f64>>) -> ArrayRef {
    Arc::new(Float64Array::from_iter(values))
}

impl Evaluation {
    pub fn new(model: Arc<Model>, report: Report, options: Options, fields: &Fields) -> Result<Evaluation> {
        let (schema, mut binding) = (Arc::new(schema_of(&model, report, &options)?), Binding::new(&model, fields));
        let outputs = binding.bind(&model.program.outputs)?;
        let Binding { graph, columns, .. } = binding;
        Ok(Evaluation { model, report, options, graph, fields: fields.clone(), columns, outputs, schema })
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

    /// Roughly how many times it goes through the rows.
    pub fn effort(&self) -> f64 {
        let shuffles = self.options.count(&N_REPEATS).unwrap_or(0) * self.feature_columns().len();
        (1 + shuffles) as f64 * self.model.program.model_effort()
    }

    pub fn run(&self, rows: Store, warnings: &mut Vec<String>) -> Result<RecordBatch> {
        let dataset = Dataset::new(self.graph.clone(), &self.columns, rows);
        if self.report == Report::PermutationImportance {
            return Ok(RecordBatch::try_new(self.schema.clone(), self.importances(dataset)?)?);
        }
        let scorer = &mut Scorer::new(dataset, &self.model.head, &self.outputs)?;
        let columns = match (&self.model.head, self.report) {
            (Head::Classifier { labels, .. }, Report::ConfusionMatrix) => metrics::confusion_matrix(scorer, &labels.0)?,
            (Head::Classifier { labels, .. }, Report::RocCurve) => {
                metrics::roc_curve(scorer, &labels.0, &self.options)?
            }
            (Head::Classifier { labels, .. }, Report::PrecisionRecallCurve) => {
                metrics::precision_recall_curve(scorer, &labels.0, &self.options)?
            }
            _ => self.scores(scorer, warnings)?,
        };
        Ok(RecordBatch::try_new(self.schema.clone(), columns)?)
    }

    fn scores(&self, scorer: &mut Scorer, warnings: &mut Vec<String>) -> Result<Vec<ArrayRef>> {
        let mut columns: Vec<ArrayRef> = vec![Arc::new(Int64Array::from(vec![scorer.dataset.rows() as i64]))];
        for metric in metrics::names_for(&self.model.algorithm, self.model.head.task())? {
            columns.push(floats([scorer.score(metric)?]));
        }
        if let Head::Classifier { labels, positive, .. } = &self.model.head {
            let (none, unseen) = (|| new_null_array(labels.0.data_type(), 1), scorer.unseen()?);
            columns.push(positive.map_or_else(none, |class| labels.0.slice(class, 1)));
            warnings.extend(
                (unseen > 0.0)
                    .then(|| format!("{unseen} rows have a label that training did not see, and count as wrong")),
            );
        }
        Ok(columns)
    }

    /// How much worse the score gets when one of the relation's columns is shuffled.
    fn importances(&self, dataset: Dataset) -> Result<Vec<ArrayRef>> {
        if dataset.rows() == 0 {
            refuse!("permutation_importance has no rows to shuffle: its input is empty");
        }
        let (features, scoring) =
            (self.feature_columns(), Scoring::new(&self.options, &self.model.algorithm, self.model.head.task())?);
        let score = |rows: Dataset| scoring.of(&mut Scorer::new(rows, &self.model.head, &self.outputs)?);
        let (mut whole, _claim) = dataset.into_one_shard(&self.outputs, "permutation_importance")?;
        let (unshuffled, mut losses) = (score(whole.fork())?, vec![Vec::new(); features.len()]);
        for repeat in 0..self.options.count(&N_REPEATS).unwrap_or_default() {
            let order = permutation(whole.rows(), stirred(self.options.seed(), repeat as u64));
            let order = whole.attach(Arc::new(UInt32Array::from(order)))?;
            for (&column, losses) in features.iter().zip(&mut losses) {
                let shuffled = score(whole.permuted(self.columns[column], order)?)?;
                losses.push(unshuffled.zip(shuffled).map(|(before, after)| scoring.direction() * (before - after)));
            }
            whole.release(order);
        }
        let names = StringArray::from_iter_values(features.iter().map(|&column| self.fields[column].name()));
        let [means, deviations] = [0, 1].map(|at| floats(losses.iter().map(|own| mean_and_deviation(own)[at])));
        Ok(vec![Arc::new(names), means, deviations])
    }
}

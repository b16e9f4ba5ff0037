//! Scores a model's outputs where the rows are.

use arrow::array::AsArray;
use arrow::datatypes::DataType::{Float64, Int32, Int64};
use arrow::datatypes::Float64Type;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::{ColumnMoments, Moments};
use warpframe_kernels::program::{Arithmetic, Comparison, Dense, DenseKind, NodeId, Op};
use warpframe_kernels::ranking::surprise;

use super::concordance::CONCORDANCE_ROW_BYTES;
use super::contingency::{Contingency, Rate};
use super::{concordance, mean};
use crate::calculus::Terms;
use crate::design::Design;
use crate::features::Feature;
use crate::model::Head;
use crate::options::{Kind, OptionSpec, Options};
use crate::registry::Task;
use crate::statistics::moments;
use crate::target::keep_present;
use crate::{Result, refuse};

pub(crate) const SCORING: OptionSpec = OptionSpec::new(
    &["scoring"],
    Kind::Choice(&[
        "auto",
        "accuracy",
        "balanced_accuracy",
        "precision",
        "recall",
        "f1",
        "precision_macro",
        "recall_macro",
        "f1_macro",
        "log_loss",
        "neg_log_loss",
        "roc_auc",
        "average_precision",
        "r2",
        "rmse",
        "mae",
        "neg_mean_squared_error",
        "neg_root_mean_squared_error",
        "neg_mean_absolute_error",
        "inertia",
        "log_likelihood",
        "nll",
        "concordance",
    ]),
    "By default the first metric of EVALUATE. For a loss, less is better unless it starts with 'neg_'.",
);

/// The metrics that EVALUATE gives.
pub(crate) fn names_for(algorithm: &str, task: Task) -> Result<&'static [&'static str]> {
    Ok(match task {
        Task::Columnwise(_) | Task::Projection(_) => {
            refuse!("the model is a transformer ({algorithm}), which has no score")
        }
        Task::Search | Task::Measure { .. } => refuse!("{algorithm} has no score"),
        Task::Detector | Task::Membership => refuse!("{algorithm} has no target to be scored against; use PREDICT"),
        Task::Clusterer => &["inertia"],
        Task::Mixture | Task::Density => &["log_likelihood"],
        Task::Regressor | Task::Formula => &["r2", "rmse", "mae"],
        Task::Distribution => &["nll", "r2", "rmse", "mae"],
        Task::Survival => &["concordance", "nll"],
        Task::Classifier | Task::MarginClassifier => {
            &["accuracy", "balanced_accuracy", "precision", "recall", "f1", "log_loss", "roc_auc", "average_precision"]
        }
    })
}

/// The one metric by which models are compared.
#[derive(Clone, Debug)]
pub(crate) struct Scoring {
    pub name: String,
}

impl Scoring {
    /// `options` has [`SCORING`].
    pub fn new(options: &Options, algorithm: &str, task: Task) -> Result<Scoring> {
        let (known, name) = (names_for(algorithm, task)?, options.text(&SCORING).unwrap_or_default());
        let scoring = Scoring { name: if name == "auto" { known[0].into() } else { name } };
        let metric = scoring.metric().trim_end_matches("_macro").replace("squared_error", "rmse");
        if !known.contains(&&*metric) || (metric == "log_loss" && matches!(task, Task::MarginClassifier)) {
            refuse!("{algorithm} cannot be scored by '{}'", scoring.name);
        }
        Ok(scoring)
    }

    fn metric(&self) -> &str {
        match self.name.trim_start_matches("neg_") {
            "mean_squared_error" => "squared_error",
            "root_mean_squared_error" => "rmse",
            "mean_absolute_error" => "mae",
            other => other,
        }
    }

    /// 1 if a greater score is better, and else -1.
    pub fn direction(&self) -> f64 {
        if ["log_loss", "rmse", "mae", "inertia", "nll"].contains(&&*self.name) { -1.0 } else { 1.0 }
    }

    pub fn of(&self, scorer: &mut Scorer) -> Result<Option<f64>> {
        Ok(scorer.score(self.metric())?.map(|score| if self.name.starts_with("neg_") { -score } else { score }))
    }
}

/// The rows that have a target, and what has been found of them so far.
pub(crate) struct Scorer<'a> {
    pub dataset: Dataset,
    head: &'a Head,
    /// The model's, with the target last if it has one.
    pub(super) outputs: &'a [NodeId],
    /// For each true class, and then for labels that training did not see: how often each class is predicted.
    confusion: Option<Vec<f64>>,
    areas: Option<Vec<[Option<f64>; 2]>>,
    errors: Option<Vec<ColumnMoments>>,
}

fn named(name: &str, node: NodeId) -> Feature {
    Feature { name: name.into(), node }
}

fn mean_square(found: &ColumnMoments) -> f64 {
    found.variance() + found.mean().0.powi(2)
}

impl<'a> Scorer<'a> {
    pub fn new(mut dataset: Dataset, head: &'a Head, outputs: &'a [NodeId]) -> Result<Scorer<'a>> {
        dataset.keep_only(outputs)?;
        for &target in &outputs[outputs.len() - head.answers()..] {
            if dataset.rows() == 0 {
                break;
            } else if *dataset.graph.data_type(target) == Float64 {
                let present = dataset.graph.add(Op::FloatKey, &[target], Int64);
                if moments(&mut dataset, &[named(head.target_name(), target)], None)?[0].missing > 0 {
                    keep_present(&mut dataset, present)?;
                }
            } else if dataset.may_read_nulls(&[target]) {
                keep_present(&mut dataset, target)?;
            }
        }
        Ok(Scorer { dataset, head, outputs, confusion: None, areas: None, errors: None })
    }

    fn classes(&self) -> usize {
        self.outputs.len() - 2
    }

    /// The positive class, or else all.
    pub(super) fn ranked_classes(&self) -> std::ops::Range<usize> {
        self.positive().map_or(0..self.classes(), |class| class..class + 1)
    }

    fn positive(&self) -> Option<usize> {
        if let Head::Classifier { positive, .. } = self.head { *positive } else { None }
    }

    pub(super) fn is_of_class(&mut self, class: usize) -> NodeId {
        let number = self.dataset.graph.number(class as f64, &Int32);
        self.dataset.graph.compare(Comparison::Equal, self.outputs[self.outputs.len() - 1], number)
    }

    pub(super) fn confusion(&mut self) -> Result<&[f64]> {
        let (classes, graph) = (self.outputs.len() - 2, &mut self.dataset.graph);
        if self.confusion.is_none() {
            let stride = graph.number(classes as f64, &Int32);
            let first = graph.compute(self.outputs[classes + 1], Arithmetic::Multiply, stride);
            let (cell, cells) = (graph.compute(first, Arithmetic::Add, self.outputs[classes]), (classes + 1) * classes);
            self.confusion = Some(match self.dataset.rows() {
                0 => vec![0.0; cells],
                _ => Design::dense(Vec::new()).group_sums(&mut self.dataset, cell, cells, None)?.0,
            });
        }
        Ok(self.confusion.as_deref().unwrap_or_default())
    }

    fn contingency(&mut self) -> Result<Contingency> {
        let classes = self.classes();
        let cells = self.confusion()?.iter().enumerate().map(|(cell, &count)| (cell / classes, cell % classes, count));
        Ok(Contingency::new(classes + 1, cells))
    }

    /// How many rows have a label that training did not see.
    pub fn unseen(&mut self) -> Result<f64> {
        let classes = self.classes();
        Ok(self.confusion()?[classes * classes..].iter().sum())
    }

    fn area(&mut self, which: usize) -> Result<Option<f64>> {
        if self.areas.is_none() {
            let classes = self.ranked_classes();
            let of_class = |class| {
                let is_positive = self.is_of_class(class);
                self.dataset.areas(self.outputs[class], is_positive)
            };
            self.areas = Some(classes.map(of_class).collect::<Result<_, _>>()?);
        }
        Ok(mean(self.areas.iter().flatten().filter_map(|areas| areas[which])))
    }

    fn log_loss(&mut self) -> Result<f64> {
        let (classes, graph) = (self.outputs.len() - 2, &mut self.dataset.graph);
        let if_true = |class: usize| {
            let is_true = graph.add(Op::Indicator(Some(class as i32)), &[self.outputs[classes + 1]], Float64);
            graph.compute(is_true, Arithmetic::Multiply, self.outputs[class])
        };
        let terms = Vec::from_iter((0..classes).map(if_true));
        let own = graph.dense(Dense::unbiased(DenseKind::Linear, vec![vec![1.0; classes]]), &terms)[0];
        let surprise = surprise(graph, own);
        Ok(self.moments_of("log loss", surprise)?.mean().0)
    }

    fn moments_of(&mut self, name: &str, node: NodeId) -> Result<ColumnMoments> {
        Ok(moments(&mut self.dataset, &[named(name, node)], None)?[0])
    }

    /// Of the target, and of the error's size.
    fn errors(&mut self) -> Result<&[ColumnMoments]> {
        if self.errors.is_none() {
            let target = self.outputs[self.outputs.len() - 1];
            let error = self.dataset.graph.compute(self.outputs[0], Arithmetic::Subtract, target);
            let columns =
                [named(self.head.target_name(), target), named("error", self.dataset.graph.call("abs", &[error]))];
            self.errors = Some(moments(&mut self.dataset, &columns, None)?);
        }
        Ok(self.errors.as_deref().unwrap_or_default())
    }

    /// The mean of minus the log likelihood. It has none where a row's target is impossible.
    fn log_likelihood(&mut self) -> Result<f64> {
        let density = self.outputs[usize::from(matches!(self.head, Head::Mixture))];
        let pass = Moments(self.dataset.features(&[density], None)?);
        let found = self.dataset.run(&pass)?.remove(0);
        // A row may lie beyond the reach of all kernels.
        Ok(if found.has_infinity() { f64::NEG_INFINITY } else { found.mean().0 })
    }

    fn surprise(&mut self) -> Result<Option<f64>> {
        let Head::Parametric { family: Some(family), parameters, .. } = self.head else { return Ok(None) };
        let terms = Terms::on(&mut self.dataset.graph);
        let (outputs, last) = (terms.all(self.outputs), self.outputs.len() - 1);
        let event = outputs[last - 1].when(Comparison::Equal, 0.0, 0.0, 1.0);
        let surprise = family.surprise_of_any(&outputs[1..=parameters.len()], outputs[last], event).node;
        let pass = Moments(self.dataset.features(&[surprise], None)?);
        let found = self.dataset.run(&pass)?[0];
        Ok((found.missing == 0 && !found.has_infinity()).then(|| found.mean().0))
    }

    fn concordance(&mut self) -> Result<Option<f64>> {
        let &[prediction, .., event, time] = self.outputs else { return Ok(None) };
        let (columns, _claim) =
            self.dataset.on_host(&[time, prediction, event], "the concordance", CONCORDANCE_ROW_BYTES)?;
        let [times, predictions, events] = [0, 1, 2].map(|at| columns[at].as_primitive::<Float64Type>().values());
        Ok(concordance(times, predictions, events))
    }

    pub fn score(&mut self, metric: &str) -> Result<Option<f64>> {
        let positive = self.positive().filter(|_| !metric.ends_with("_macro"));
        let score = match metric.trim_end_matches("_macro") {
            _ if self.dataset.rows() == 0 => None,
            "accuracy" => self.contingency()?.accuracy(),
            "balanced_accuracy" => self.contingency()?.balanced_accuracy(),
            "precision" => self.contingency()?.rate(Rate::Precision, positive),
            "recall" => self.contingency()?.rate(Rate::Recall, positive),
            "f1" => self.contingency()?.rate(Rate::F1, positive),
            "log_loss" if matches!(self.head, Head::Classifier { has_scores: true, .. }) => None,
            "log_loss" => Some(self.log_loss()?),
            "roc_auc" => self.area(0)?,
            "average_precision" => self.area(1)?,
            "r2" => Some(1.0 - mean_square(&self.errors()?[1]) / self.errors()?[0].variance()),
            "squared_error" => Some(mean_square(&self.errors()?[1])),
            "rmse" => Some(mean_square(&self.errors()?[1]).sqrt()),
            "mae" => Some(self.errors()?[1].mean().0),
            "inertia" => Some(self.dataset.rows() as f64 * mean_square(&self.moments_of("distance", self.outputs[1])?)),
            "log_likelihood" => Some(self.log_likelihood()?),
            "nll" => self.surprise()?,
            "concordance" => self.concordance()?,
            other => refuse!("there is no metric {other}"),
        };
        Ok(score.filter(|score| score.is_finite()))
    }
}

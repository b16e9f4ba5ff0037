//! A fitted model: one row program from raw columns to results, whatever device it came from.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};
use warpframe_kernels::neighbours::Directory;
use warpframe_kernels::program::{Constant, NodeId, Program};

use crate::family::Family;
use crate::names::numbered;
use crate::registry::{Columnwise, Task};
use crate::{Result, refuse};

/// Model files hold these names and fields, and those of the types in them.
#[derive(Debug, Serialize, Deserialize)]
pub struct Model {
    pub(crate) algorithm: String,
    /// The names of the program's input columns.
    pub(crate) inputs: Vec<String>,
    /// Its outputs are those of the algorithm's task; then, if there is one, the target.
    pub(crate) program: Program,
    pub(crate) head: Head,
    pub(crate) steps: Vec<FittedStep>,
    /// What made it, for people to read.
    pub statement: String,
    /// How many rows it learned from, if that is known.
    pub(crate) rows: Option<usize>,
    /// The columns of MODEL_TRIALS, if it was validated.
    #[serde(default)]
    pub(crate) trials: Vec<(String, Constant)>,
}

/// How to read the program's outputs.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Head {
    Transformer {
        /// One for each output. An input's name means that the output takes its place.
        names: Vec<String>,
        /// Inputs that do not pass through.
        dropped: Vec<String>,
    },
    Clusterer,
    Mixture,
    Detector,
    Membership,
    Density,
    /// Its outputs are the features.
    Search {
        directory: Arc<Directory>,
        /// How many NEIGHBORS gives by default.
        neighbours: usize,
    },
    Regressor {
        target: String,
    },
    /// Of a distribution, a survival time or, without a family, a formula.
    Parametric {
        target: String,
        parameters: Vec<String>,
        family: Option<Family>,
    },
    Classifier {
        labels: Constant,
        texts: Vec<String>,
        positive: Option<usize>,
        /// In the place of probabilities.
        #[serde(default)]
        has_scores: bool,
    },
}

impl Head {
    /// As far as its outputs tell.
    pub fn task(&self) -> Task {
        match self {
            Head::Transformer { .. } => Task::Columnwise(Columnwise::FLOATS),
            Head::Clusterer => Task::Clusterer,
            Head::Mixture => Task::Mixture,
            Head::Detector => Task::Detector,
            Head::Membership => Task::Membership,
            Head::Density => Task::Density,
            Head::Search { .. } => Task::Search,
            Head::Regressor { .. } => Task::Regressor,
            Head::Parametric { family: None, .. } => Task::Formula,
            Head::Parametric { family: Some(Family::Weibull), .. } => Task::Survival,
            Head::Parametric { .. } => Task::Distribution,
            Head::Classifier { has_scores, .. } => {
                if *has_scores {
                    Task::MarginClassifier
                } else {
                    Task::Classifier
                }
            }
        }
    }

    pub fn target_name(&self) -> &str {
        if let Head::Regressor { target } | Head::Parametric { target, .. } = self { target } else { "target" }
    }

    /// How many of the program's last outputs are unknown at prediction: the target, which is last, and an event.
    pub fn answers(&self) -> usize {
        usize::from(self.task().is_supervised()) + usize::from(matches!(self.task(), Task::Survival))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FittedStep {
    pub algorithm: String,
    /// Each name with its value as SQL.
    pub options: Vec<(String, String)>,
    pub features: Vec<Arc<str>>,
    /// Their indices follow the features.
    #[serde(default)]
    pub sparse: Vec<SparseNames>,
    pub parameters: Vec<Parameter>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SparseNames {
    pub column: Arc<str>,
    pub width: usize,
    /// What each index stands for, if that is known.
    pub parts: Arc<[String]>,
}

impl FittedStep {
    fn feature_names(&self) -> impl Iterator<Item = String> {
        let sparse = self.sparse.iter().flat_map(|SparseNames { column, width, parts }| {
            (0..*width).map(move |at| {
                parts.get(at).map_or_else(|| format!("{column}[{at}]"), |part| format!("{column}={part}"))
            })
        });
        self.features.iter().map(|name| name.to_string()).chain(sparse)
    }
}

/// Something learned, under scikit-learn's name for it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Parameter {
    name: String,
    /// Whether the rows are numbered, as clusters, components and classes are.
    indexed: bool,
    /// Whether a row has one value for each feature, or just one.
    by_feature: bool,
    rows: Vec<Vec<f64>>,
}

impl Parameter {
    fn new(name: &str, indexed: bool, by_feature: bool, rows: Vec<Vec<f64>>) -> Parameter {
        Parameter { name: name.into(), indexed, by_feature, rows }
    }

    pub(crate) fn scalar(name: &str, value: f64) -> Parameter {
        Parameter::new(name, false, false, vec![vec![value]])
    }

    pub(crate) fn by_feature(name: &str, values: impl IntoIterator<Item = f64>) -> Parameter {
        Parameter::new(name, false, true, vec![values.into_iter().collect()])
    }

    pub(crate) fn by_index(name: &str, values: impl IntoIterator<Item = f64>) -> Parameter {
        Parameter::new(name, true, false, values.into_iter().map(|value| vec![value]).collect())
    }

    pub(crate) fn matrix(name: &str, rows: Vec<Vec<f64>>) -> Parameter {
        Parameter::new(name, true, true, rows)
    }
}

impl Model {
    pub fn algorithm(&self) -> &str {
        &self.algorithm
    }

    pub fn is_transformer(&self) -> bool {
        matches!(self.head, Head::Transformer { .. })
    }

    /// The program's results, and its answers.
    pub(crate) fn outputs(&self) -> (&[NodeId], &[NodeId]) {
        self.program.outputs.split_at(self.program.outputs.len() - self.head.answers())
    }

    /// The names of the inputs but for the target and the event.
    pub fn known_inputs(&self) -> Vec<&str> {
        let answers = self.program.graph.columns_read(self.outputs().1);
        self.inputs.iter().enumerate().filter(|(at, _)| !answers.contains(at)).map(|(_, name)| &**name).collect()
    }

    /// The type that an input had in training.
    pub fn input_type(&self, name: &str) -> Option<&DataType> {
        let Program { graph, outputs } = &self.program;
        let is_it = |id: &_| graph.column(*id).is_some_and(|column| self.inputs[column].eq_ignore_ascii_case(name));
        graph.reachable(outputs, |_| false).into_iter().find(is_it).map(|id| graph.data_type(id))
    }

    /// Properties and their values: the statement, each step with its options, and each input.
    pub fn description(&self) -> Vec<(&'static str, String)> {
        let mut facts = vec![("algorithm", self.algorithm.clone()), ("statement", self.statement.clone())];
        facts.extend(self.rows.map(|rows| ("rows", rows.to_string())));
        for step in &self.steps {
            let options: Vec<String> = step.options.iter().map(|(name, value)| format!("{name} => {value}")).collect();
            facts.push(("step", format!("{}({})", step.algorithm, options.join(", "))));
        }
        let (graph, (results, target)) = (&self.program.graph, self.outputs());
        for (property, roots) in [("input", results), ("target", target)] {
            let inputs = graph.reachable(roots, |_| false).into_iter();
            let named = |id| Some(format!("{}: {}", self.inputs[graph.column(id)?], graph.data_type(id)));
            facts.extend(inputs.filter_map(named).map(|input| (property, input)));
        }
        if let Head::Classifier { texts, positive, .. } = &self.head {
            facts.push(("classes", texts.join(", ")));
            facts.extend(positive.map(|class| ("pos_label", texts[class].clone())));
        }
        facts
    }

    /// A row for each combination of options that was validated.
    pub fn trials(&self) -> Result<RecordBatch> {
        if self.trials.is_empty() {
            refuse!("the model has no trials; TRAIN it with VALIDATE");
        }
        Ok(RecordBatch::try_from_iter(self.trials.iter().map(|(name, values)| (name, values.0.clone())))?)
    }

    /// Rows of `step`, `parameter`, `index`, `feature` and `value`.
    pub fn parameters(&self) -> Result<RecordBatch> {
        let step_names = numbered(self.steps.iter().map(|step| step.algorithm.clone()));
        let mut rows = Vec::new();
        for (step, step_name) in self.steps.iter().zip(&step_names) {
            for parameter in &step.parameters {
                for (index, values) in (0..).zip(&parameter.rows) {
                    let (index, mut names): (Option<i64>, _) =
                        (parameter.indexed.then_some(index), step.feature_names());
                    let mut feature = || parameter.by_feature.then(|| names.next()).flatten();
                    rows.extend(values.iter().map(|&value| (step_name, &parameter.name, index, feature(), value)));
                }
            }
        }
        let rows = rows.iter();
        let columns: [(&str, ArrayRef, bool); 5] = [
            ("step", Arc::new(StringArray::from_iter_values(rows.clone().map(|row| row.0))), false),
            ("parameter", Arc::new(StringArray::from_iter_values(rows.clone().map(|row| row.1))), false),
            ("index", Arc::new(Int64Array::from_iter(rows.clone().map(|row| row.2))), true),
            ("feature", Arc::new(StringArray::from_iter(rows.clone().map(|row| row.3.as_deref()))), true),
            ("value", Arc::new(Float64Array::from_iter_values(rows.map(|row| row.4))), false),
        ];
        Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
    }
}

//! The list of algorithms. Statements, table functions, option checking, the reference page and
//! the common tests all follow from an entry here.

use std::fmt;

use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::NodeId;

use crate::algorithms::{cluster, linear, pca, standardize, trees};
use crate::features::Feature;
use crate::model::Parameter;
use crate::names::{Name, suggestion};
use crate::options::{CATEGORICAL_FEATURES, OptionSpec, Options, Value};
use crate::target::Target;
use crate::{Result, refuse};

pub static ALGORITHMS: &[&Algorithm] = &[
    &standardize::STANDARDIZE,
    &pca::PCA,
    &cluster::KMEANS,
    &linear::LINEAR_REGRESSION,
    &linear::LOGISTIC_REGRESSION,
    &trees::GRADIENT_BOOSTING_CLASSIFIER,
    &trees::GRADIENT_BOOSTING_REGRESSOR,
    &trees::RANDOM_FOREST_CLASSIFIER,
    &trees::RANDOM_FOREST_REGRESSOR,
    &trees::DECISION_TREE_CLASSIFIER,
    &trees::DECISION_TREE_REGRESSOR,
    &trees::ISOLATION_FOREST,
];

/// Names a projection's new columns, given its options and, if it is known yet, its input's width.
pub(crate) type OutputNames = fn(&Options, Option<usize>) -> Result<Vec<String>>;

/// What an algorithm does, which also says what its `fit` returns as outputs.
#[derive(Clone, Copy, Debug)]
pub enum Task {
    /// A transformer with one output for each feature, which takes its place.
    Columnwise,
    /// A transformer whose outputs together replace its features.
    Projection(OutputNames),
    /// The Int32 cluster, and the Float64 distance from it.
    Clusterer,
    /// The Int32 label, -1 for an outlier and 1 for the others, and the Float64 score.
    Detector,
    /// The Float64 prediction.
    Regressor,
    /// Each class's Float64 probability, then the Int32 number of the likeliest.
    Classifier,
}

impl Task {
    pub fn is_transformer(self) -> bool {
        matches!(self, Task::Columnwise | Task::Projection(_))
    }

    pub fn is_supervised(self) -> bool {
        matches!(self, Task::Regressor | Task::Classifier)
    }

    pub fn name(self) -> &'static str {
        match self {
            Task::Columnwise | Task::Projection(_) => "transformer",
            Task::Clusterer => "clusterer",
            Task::Detector => "detector",
            Task::Regressor => "regressor",
            Task::Classifier => "classifier",
        }
    }
}

/// What a categorical column becomes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Categories {
    OneHot,
    /// One feature: the value's position among the column's commonest, or their count for another.
    Numbered,
}

#[derive(Debug)]
pub struct Algorithm {
    /// Ours first, then scikit-learn's.
    pub names: &'static [&'static str],
    pub about: &'static str,
    pub task: Task,
    pub options: &'static [OptionSpec],
    pub(crate) categories: Categories,
    /// Roughly how many times a fit goes through the rows, for choosing a device.
    pub(crate) effort: f64,
    pub(crate) fit: fn(&mut Training) -> Result<Fitted>,
}

impl Algorithm {
    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    pub fn named(name: &str) -> Option<&'static Algorithm> {
        let answers = |algorithm: &&Algorithm| algorithm.names.iter().any(|n| n.eq_ignore_ascii_case(name));
        ALGORITHMS.iter().copied().find(answers)
    }
}

/// An algorithm with checked options.
#[derive(Clone, Debug)]
pub struct Call {
    pub algorithm: &'static Algorithm,
    pub options: Options,
}

impl Call {
    pub fn new(name: &str, options: Vec<(String, Value)>) -> Result<Call> {
        let Some(algorithm) = Algorithm::named(name) else {
            let names = ALGORITHMS.iter().flat_map(|algorithm| algorithm.names.iter().copied());
            refuse!("there is no algorithm \"{name}\"{}", suggestion(name, names));
        };
        let options = Options::check(algorithm.name(), algorithm.options, options)?;
        Ok(Call { algorithm, options })
    }

    /// The columns that the options give a role, which earlier transformers must leave alone.
    pub fn named_columns(&self) -> Vec<Name> {
        self.options.columns(&CATEGORICAL_FEATURES).unwrap_or_default()
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.algorithm.name(), self.options)
    }
}

/// What an algorithm is given to fit. The dataset has rows, and none of them has weight 0.
pub(crate) struct Training<'a> {
    pub dataset: &'a mut Dataset,
    pub options: &'a Options,
    pub features: &'a [Feature],
    /// For each feature that is a numbered category, how many values have a number of their own.
    pub categories: &'a [Option<usize>],
    pub target: Option<&'a Target>,
    pub weight: Option<NodeId>,
    pub warnings: &'a mut Vec<String>,
}

/// What was learned, as nodes of the dataset's graph and as numbers for people to read.
pub(crate) struct Fitted {
    pub outputs: Vec<NodeId>,
    pub parameters: Vec<Parameter>,
    pub converged: bool,
}

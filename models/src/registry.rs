//! The list of algorithms. Statements, table functions, option checking, the reference page and
//! the common tests all follow from an entry here.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::DataType;
use warpframe_kernels::program::Program;

use crate::algorithms::{
    bayes, cluster, covariance, decomposition, linear, manifold, neighbours, preprocessing, trees,
};
use crate::columns::in_floats;
use crate::names::{Name, suggestion};
use crate::options::{CATEGORICAL_FEATURES, OptionSpec, Options, Value};
pub(crate) use crate::training::{Findings, Fitted, Training};
use crate::{Result, refuse};

/// Those that TRAIN can store.
pub static ALGORITHMS: &[&Algorithm] = &[
    &preprocessing::STANDARDIZE,
    &preprocessing::MIN_MAX_SCALER,
    &preprocessing::MAX_ABS_SCALER,
    &preprocessing::ROBUST_SCALER,
    &preprocessing::NORMALIZER,
    &preprocessing::BINARIZER,
    &preprocessing::POWER_TRANSFORMER,
    &preprocessing::QUANTILE_TRANSFORMER,
    &preprocessing::K_BINS_DISCRETIZER,
    &preprocessing::POLYNOMIAL_FEATURES,
    &preprocessing::SIMPLE_IMPUTER,
    &preprocessing::ONE_HOT_ENCODER,
    &preprocessing::ORDINAL_ENCODER,
    &preprocessing::TARGET_ENCODER,
    &preprocessing::COUNT_VECTORIZER,
    &preprocessing::TFIDF_VECTORIZER,
    &preprocessing::HASHING_VECTORIZER,
    &decomposition::PCA,
    &decomposition::TRUNCATED_SVD,
    &decomposition::GAUSSIAN_RANDOM_PROJECTION,
    &decomposition::SPARSE_RANDOM_PROJECTION,
    &manifold::UMAP,
    &cluster::KMEANS,
    &cluster::GAUSSIAN_MIXTURE,
    &cluster::HDBSCAN,
    &neighbours::NEAREST_NEIGHBORS,
    &neighbours::K_NEIGHBORS_CLASSIFIER,
    &neighbours::K_NEIGHBORS_REGRESSOR,
    &neighbours::KERNEL_DENSITY,
    &covariance::EMPIRICAL_COVARIANCE,
    &covariance::LEDOIT_WOLF,
    &linear::LINEAR_REGRESSION,
    &linear::RIDGE,
    &linear::LASSO,
    &linear::ELASTIC_NET,
    &linear::LARS,
    &linear::POISSON_REGRESSOR,
    &linear::GAMMA_REGRESSOR,
    &linear::TWEEDIE_REGRESSOR,
    &linear::LINEAR_SVR,
    &linear::LOGISTIC_REGRESSION,
    &linear::LINEAR_SVC,
    &bayes::GAUSSIAN_NB,
    &bayes::MULTINOMIAL_NB,
    &bayes::BERNOULLI_NB,
    &bayes::COMPLEMENT_NB,
    &bayes::CATEGORICAL_NB,
    &trees::GRADIENT_BOOSTING_CLASSIFIER,
    &trees::GRADIENT_BOOSTING_REGRESSOR,
    &trees::natural::NATURAL_BOOSTING,
    &trees::natural::WEIBULL_BOOSTING,
    &trees::formula::FORMULA_BOOSTING,
    &trees::RANDOM_FOREST_CLASSIFIER,
    &trees::RANDOM_FOREST_REGRESSOR,
    &trees::DECISION_TREE_CLASSIFIER,
    &trees::DECISION_TREE_REGRESSOR,
    &trees::ISOLATION_FOREST,
];

/// Those that cannot place new rows, and so exist only as table functions.
pub static CALL_ONLY: &[&Algorithm] = &[
    &cluster::DBSCAN,
    &cluster::AGGLOMERATIVE_CLUSTERING,
    &cluster::SPECTRAL_CLUSTERING,
    &manifold::SPECTRAL_EMBEDDING,
    &manifold::TSNE,
    &neighbours::SILHOUETTE_SAMPLES,
    &neighbours::SILHOUETTE_SCORE,
    &neighbours::TRUSTWORTHINESS,
];

/// Names a projection's new columns, given its options and, if they are known yet, its features' names.
/// A fit may make only the first few of them.
pub(crate) type OutputNames = fn(&Options, Option<&[String]>) -> Result<Vec<String>>;

/// The columns that a column-wise transformer works on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Takes {
    Numbers,
    /// Strings, and any other single values that `columns` names.
    Categories,
    Strings,
    NumbersAndStrings,
}

#[derive(Clone, Copy, Debug)]
pub struct Columnwise {
    pub(crate) takes: fn(&Options) -> Takes,
    /// The type that a column of this type becomes.
    pub(crate) gives: fn(&Options, &DataType) -> Result<DataType>,
    /// Whether each result depends on all the columns.
    pub(crate) is_joint: bool,
    pub is_supervised: bool,
}

impl Columnwise {
    pub(crate) const FLOATS: Columnwise = Columnwise {
        takes: |_| Takes::Numbers,
        gives: |_, column| Ok(in_floats(column)),
        is_joint: false,
        is_supervised: false,
    };
}

/// What an algorithm does, which also says what its `fit` returns as outputs.
#[derive(Clone, Copy, Debug)]
pub enum Task {
    /// A transformer with one output for each feature, then for each raw column, which takes its place.
    Columnwise(Columnwise),
    /// A transformer whose outputs together replace its features.
    Projection(OutputNames),
    /// The Int32 cluster, and the Float64 distance from it.
    Clusterer,
    /// The likeliest Int32 component, the Float64 log density, and each component's Float64 probability.
    Mixture,
    /// The Int32 cluster or -1, and the Float64 strength of the membership.
    Membership,
    /// The Float64 logarithm of the density; and for a normal one, the squared Mahalanobis distance.
    Density,
    /// The features, by which its rows are searched.
    Search,
    /// A Float64 for each row, which a table function may give the mean of.
    Measure { column: &'static str, is_averaged: bool },
    /// The Int32 label, -1 for an outlier and 1 for the others, and the Float64 score.
    Detector,
    /// The Float64 prediction.
    Regressor,
    /// The Float64 mean, and each of the distribution's parameters.
    Distribution,
    /// The same with the median for the mean; and then the event, as a Float64.
    Survival,
    /// The Float64 value of a formula, and each of its parameters.
    Formula,
    /// Each class's Float64 probability, then the Int32 number of the likeliest.
    Classifier,
    /// The same with scores in the place of probabilities. Of two classes, the negative one's is 0.
    MarginClassifier,
}

impl Task {
    pub fn is_transformer(self) -> bool {
        matches!(self, Task::Columnwise(_) | Task::Projection(_))
    }

    pub fn is_classifier(self) -> bool {
        matches!(self, Task::Classifier | Task::MarginClassifier)
    }

    pub fn is_regressor(self) -> bool {
        matches!(self, Task::Regressor | Task::Distribution | Task::Survival | Task::Formula)
    }

    /// Whether it predicts a target.
    pub fn is_supervised(self) -> bool {
        self.is_classifier() || self.is_regressor()
    }

    /// Whether PREDICT takes its models.
    pub fn predicts(self) -> bool {
        !self.is_transformer() && !matches!(self, Task::Search | Task::Measure { .. })
    }

    /// What a table function that is no transformer adds to its relation. They are its first outputs.
    pub(crate) fn added_columns(self) -> Vec<(&'static str, DataType)> {
        match self {
            Task::Membership => vec![("prediction", DataType::Int32), ("probability", DataType::Float64)],
            Task::Density => vec![("prediction", DataType::Float64)],
            Task::Measure { column, .. } => vec![(column, DataType::Float64)],
            _ => vec![("prediction", DataType::Int32)],
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Task::Columnwise(_) | Task::Projection(_) => "transformer",
            Task::Clusterer | Task::Mixture | Task::Membership => "clusterer",
            Task::Density => "density estimator",
            Task::Search => "search index",
            Task::Measure { .. } => "measure",
            Task::Detector => "detector",
            Task::Regressor | Task::Distribution | Task::Survival | Task::Formula => "regressor",
            Task::Classifier | Task::MarginClassifier => "classifier",
        }
    }
}

/// How an algorithm wants its columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Inputs {
    /// As floats, with indicators for a categorical column.
    Dense,
    /// The same, and sparse columns as they are.
    OrSparse,
    /// As floats, and for a categorical column the value's position among its commonest, or their count for another.
    Numbered,
    /// As they are.
    Raw,
}

#[derive(Debug)]
pub struct Algorithm {
    /// Ours first, then scikit-learn's.
    pub names: &'static [&'static str],
    pub about: &'static str,
    pub task: Task,
    pub options: &'static [OptionSpec],
    pub(crate) inputs: Inputs,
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
        Algorithm::all().find(answers)
    }

    pub fn all() -> impl Iterator<Item = &'static Algorithm> + Clone {
        ALGORITHMS.iter().chain(CALL_ONLY).copied()
    }

    pub fn is_call_only(&self) -> bool {
        CALL_ONLY.iter().any(|other| other.name() == self.name())
    }

    pub fn is_table_function(&self) -> bool {
        !self.task.is_supervised() && !matches!(self.task, Task::Search)
    }

    /// For what would put it in a model.
    pub fn require_storable(&self) -> Result<()> {
        if self.is_call_only() {
            refuse!(
                "{0} cannot place new rows, so no model can hold it; use it as a table function, as in FROM {0}(t)",
                self.name()
            );
        }
        Ok(())
    }
}

/// An algorithm with checked options.
#[derive(Clone, Debug)]
pub struct Call {
    pub algorithm: &'static Algorithm,
    pub options: Options,
    /// The SQL layer finds these in [`Call::written_formula`].
    pub formula_columns: Vec<Name>,
    /// And makes this of it. It reads the parameters and then those columns, and gives its value and then those inputs.
    pub formula: Option<Arc<Program>>,
}

impl Call {
    pub fn new(name: &str, options: Vec<(String, Value)>) -> Result<Call> {
        let Some(algorithm) = Algorithm::named(name) else {
            let names = Algorithm::all().flat_map(|algorithm| algorithm.names.iter().copied());
            refuse!("there is no algorithm \"{name}\"{}", suggestion(name, names));
        };
        let options = Options::check_with_searches(algorithm.name(), algorithm.options, options)?;
        Ok(Call { algorithm, options, formula_columns: Vec::new(), formula: None })
    }

    /// The text of its formula, if it has one, and the names of the parameters.
    pub fn written_formula(&self) -> Result<Option<(String, Vec<String>)>> {
        if !matches!(self.algorithm.task, Task::Formula) {
            return Ok(None);
        }
        let names = trees::formula::unknowns(&self.options)?.into_iter().map(|unknown| unknown.name).collect();
        Ok(self.options.text(&trees::formula::FORMULA).map(|text| (text, names)))
    }

    pub fn event(&self) -> Option<Name> {
        self.options.text(&trees::natural::EVENT).map(Name::bare)
    }

    /// The columns that a measure judges.
    pub(crate) fn judged_columns(&self) -> Result<Vec<Name>> {
        let takes_labels = self.algorithm.options.iter().any(|option| option.names == neighbours::LABELS.names);
        Ok(match (self.algorithm.task, self.options.columns(&neighbours::EMBEDDING)) {
            _ if takes_labels => {
                vec![Name::bare(self.options.text(&neighbours::LABELS).unwrap_or("prediction".into()))]
            }
            (_, Some(columns)) if !columns.is_empty() => columns,
            (Task::Measure { .. }, _) => refuse!("{} needs embedding => ['column', ...]", self.algorithm.name()),
            _ => Vec::new(),
        })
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

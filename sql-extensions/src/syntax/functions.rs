//! Our table functions, but for the algorithms.

use std::sync::LazyLock;

use warpframe_models::generators::GENERATORS;
use warpframe_models::options::OptionSpec;
use warpframe_models::registry::Algorithm;
use warpframe_models::{NEIGHBORS_OPTIONS, PAIRWISE_OPTIONS, PREDICT_OPTIONS, Report};

use crate::READ_CSV_OPTIONS;
use crate::planning::SPLIT_OPTIONS;

#[derive(Debug)]
pub struct TableFunction {
    pub name: &'static str,
    /// What comes before the options: `model`, `relation` or `path`.
    pub arguments: &'static [&'static str],
    pub options: &'static [OptionSpec],
    pub about: &'static str,
}

pub static TABLE_FUNCTIONS: LazyLock<Vec<TableFunction>> = LazyLock::new(|| {
    const BOTH: &[&str] = &["model", "relation"];
    let function = |name, arguments, options, about| TableFunction { name, arguments, options, about };
    let mut all = vec![
        function("predict", BOTH, PREDICT_OPTIONS, "The relation's columns, and the model's predictions."),
        function("transform", BOTH, &[], "The rows after a stored transformer."),
        function(
            "neighbors",
            BOTH,
            NEIGHBORS_OPTIONS,
            "A row for each of a row's nearest in a `nearest_neighbors` model: its columns, `rank` from 1, `distance`, and \
             `neighbor_<column>` for each column that was no feature.",
        ),
        function(
            "pairwise_distances",
            BOTH,
            PAIRWISE_OPTIONS,
            "As `neighbors`, for all of the model's rows and without `rank`.",
        ),
    ];
    all.extend(Report::ALL.map(|(_, name, options, about)| function(name, BOTH, options, about)));
    all.extend([
        function(
            "model_parameters",
            &["model"],
            &[],
            "What was learned, as rows of `step`, `parameter`, `index`, `feature` and `value`.",
        ),
        function(
            "model_trials",
            &["model"],
            &[],
            "A row for each combination of options that VALIDATE tried, with its rank and each fold's score.",
        ),
        function(
            "split",
            &["relation"],
            SPLIT_OPTIONS,
            "Adds `split`, 'train' or 'test', from a hash of the key and the seed.",
        ),
        function(
            "read_csv",
            &["path"],
            READ_CSV_OPTIONS,
            "Reads text files, with options in the place of what would be inferred.",
        ),
    ]);
    all.extend(GENERATORS.iter().map(|generator| function(generator.name, &[], generator.options, generator.about)));
    all
});

impl TableFunction {
    pub fn named(name: &str) -> Option<&'static TableFunction> {
        TABLE_FUNCTIONS.iter().find(|function| function.name.eq_ignore_ascii_case(name))
    }

    pub fn takes_model(&self) -> bool {
        self.arguments.contains(&"model")
    }

    /// How a call is written.
    pub fn usage(&self) -> String {
        let options = (!self.options.is_empty()).then_some("option => value, ...");
        format!("{}({})", self.name, Vec::from_iter(self.arguments.iter().copied().chain(options)).join(", "))
    }
}

/// Which argument of one of our table functions is its relation.
pub fn relation_position(function: &str) -> Option<usize> {
    match TableFunction::named(function) {
        Some(known) => known.arguments.iter().position(|&argument| argument == "relation"),
        None => Algorithm::named(function).map(|_| 0),
    }
}

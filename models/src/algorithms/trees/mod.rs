//! Trees: boosted, in forests, alone, and for finding outliers.

mod booster;
mod boosting;
mod cuts;
mod forest;
pub(crate) mod formula;
mod grower;
mod isolation;
pub(crate) mod link;
pub(crate) mod natural;
mod parametric;
mod quantiles;
mod rows;

pub(crate) use boosting::{GRADIENT_BOOSTING_CLASSIFIER, GRADIENT_BOOSTING_REGRESSOR};
pub(crate) use forest::{
    DECISION_TREE_CLASSIFIER, DECISION_TREE_REGRESSOR, RANDOM_FOREST_CLASSIFIER, RANDOM_FOREST_REGRESSOR,
};
pub(crate) use isolation::ISOLATION_FOREST;

use crate::options::{Kind, OptionSpec, Value};
use crate::{Result, refuse};

const N_ESTIMATORS: OptionSpec = OptionSpec::new(
    &["n_estimators"],
    Kind::Between { least: 1, most: 1_000_000, default: Some(100) },
    "How many trees, or rounds of trees, to grow.",
);
const MAX_BIN: OptionSpec = OptionSpec::new(
    &["max_bin", "max_bins"],
    Kind::Between { least: 2, most: 256, default: Some(256) },
    "Into how many quantiles a feature is cut, counting one for missing values.",
);
/// How many of `total` a value of [`Kind::Portion`] means.
fn portion(value: &Value, total: usize, option: &str) -> Result<usize> {
    let count = match value {
        Value::Integer(count) if *count as usize > total => refuse!("{option} is {count}, and there are only {total}"),
        Value::Integer(count) => *count as f64,
        Value::Float(share) => share * total as f64,
        Value::Text(rule) if rule == "sqrt" => (total as f64).sqrt(),
        Value::Text(_) => (total as f64).log2(),
        _ => total as f64,
    };
    Ok((count as usize).max(1))
}

/// The values as shares of their sum.
pub(crate) fn shares(mut values: Vec<f64>) -> Vec<f64> {
    let total = values.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    values.iter_mut().for_each(|value| *value /= total);
    values
}

//! Linear models.

mod lbfgs;
mod least_squares;
mod logistic;

pub(crate) use least_squares::LINEAR_REGRESSION;
pub(crate) use logistic::LOGISTIC_REGRESSION;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::NodeId;

use crate::features::Feature;
use crate::options::{Kind, OptionSpec};
use crate::statistics::centred;

const FIT_INTERCEPT: OptionSpec =
    OptionSpec { names: &["fit_intercept"], kind: Kind::Flag(true), about: "Learn a constant term." };

/// What the coefficients multiply. With an intercept the features are centred, so that values far
/// from 0 cancel nothing.
fn terms(dataset: &mut Dataset, features: &[Feature], means: &[(f64, f64)], intercept: bool) -> Vec<NodeId> {
    if intercept {
        return centred(dataset, features, means);
    }
    let pairs = features.iter().zip(means);
    pairs.map(|(feature, mean)| feature.filled(&mut dataset.graph, mean.0)).collect()
}

/// The intercept for uncentred features, given the one for centred features.
fn intercept_at_zero(bias: f64, coefficients: &[f64], means: &[(f64, f64)]) -> f64 {
    bias - coefficients.iter().zip(means).map(|(c, mean)| c * mean.0).sum::<f64>()
}

//! The first look at the features, which also finds missing and infinite values.

use faer::Mat;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::{ColumnMoments, Gram, Moments, Scatter};
use warpframe_kernels::program::NodeId;

use crate::features::{Feature, nodes};
use crate::{Result, refuse};

/// Each thread holds a matrix of this size squared.
pub(crate) const MOST_COVARIANCE_FEATURES: usize = 8192;

pub(crate) fn moments(
    dataset: &mut Dataset,
    features: &[Feature],
    weight: Option<NodeId>,
) -> Result<Vec<ColumnMoments>> {
    let pass = Moments(dataset.features(&nodes(features), weight)?);
    let moments = dataset.run(&pass)?;
    for (feature, moments) in features.iter().zip(&moments) {
        if moments.has_infinity() {
            return Err(warpframe_kernels::Error::Infinity(feature.name.to_string()).into());
        }
        if !moments.variance().is_finite() {
            refuse!("column \"{}\" has values too large to square", feature.name);
        }
    }
    Ok(moments)
}

/// Means and covariances, with the mean standing in for each missing value.
pub(crate) struct Spread {
    pub means: Vec<(f64, f64)>,
    pub scatter: Scatter,
}

impl Spread {
    /// One pass, unless values turn out to be missing.
    pub fn measure(dataset: &mut Dataset, features: &[Feature], weight: Option<NodeId>) -> Result<Spread> {
        if features.len() > MOST_COVARIANCE_FEATURES {
            refuse!(
                "there are {} features, and this algorithm takes at most {MOST_COVARIANCE_FEATURES}",
                features.len()
            );
        }
        let gram = |dataset: &mut Dataset, nodes: &[NodeId]| {
            let pass = Gram(dataset.features(nodes, weight)?);
            dataset.run(&pass)
        };
        if !dataset.may_read_nulls(&nodes(features)) {
            let scatter = gram(dataset, &nodes(features))?;
            if scatter.is_finite() {
                let means = (0..features.len()).map(|feature| scatter.mean(feature)).collect();
                return Ok(Spread { means, scatter });
            }
        }
        let means: Vec<_> = moments(dataset, features, weight)?.iter().map(ColumnMoments::mean).collect();
        let centred = centred(dataset, features, &means);
        let scatter = gram(dataset, &centred)?;
        Ok(Spread { means, scatter })
    }

    pub fn mean(&self, feature: usize) -> f64 {
        self.means[feature].0
    }

    /// The mean products of the first `width` features: around their means, or around 0.
    pub fn products(&self, width: usize, around_means: bool) -> Mat<f64> {
        Mat::from_fn(width, width, |a, b| match around_means {
            true => self.scatter.covariance(a, b),
            false => self.scatter.covariance(a, b) + self.mean(a) * self.mean(b),
        })
    }
}

/// Each feature less its mean, with 0 where it is missing.
pub(crate) fn centred(dataset: &mut Dataset, features: &[Feature], means: &[(f64, f64)]) -> Vec<NodeId> {
    let pairs = features.iter().zip(means);
    pairs.map(|(feature, &mean)| feature.centred(&mut dataset.graph, mean)).collect()
}

pub(crate) fn total_weight(dataset: &mut Dataset, weight: Option<NodeId>) -> Result<f64> {
    let Some(weight) = weight else {
        return Ok(dataset.rows() as f64);
    };
    let pass = Moments(dataset.features(&[weight], None)?);
    Ok(dataset.run(&pass)?[0].total())
}

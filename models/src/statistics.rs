//! The first look at the features, which also finds missing and infinite values.

use std::collections::BTreeSet;

use faer::Mat;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::{ColumnMoments, Gram, Moments, Scatter};
use warpframe_kernels::program::NodeId;
use warpframe_kernels::sparse::Reading;

use crate::design::Design;
use crate::features::{Feature, SparseFeature, nodes};
use crate::registry::Training;
use crate::{Result, refuse};

/// Each thread holds a matrix of this size squared.
pub(crate) const MOST_COVARIANCE_FEATURES: usize = 8192;
/// Float32 can hold the squares of distances in this range.
pub(crate) const SINGLE_PRECISION_REACH: std::ops::Range<f64> = 1e-12..1e15;

pub(crate) fn moments(
    dataset: &mut Dataset,
    features: &[Feature],
    weight: Option<NodeId>,
) -> Result<Vec<ColumnMoments>> {
    if features.is_empty() {
        return Ok(Vec::new());
    }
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

    pub fn summary(&self) -> Summary {
        let (means, variances) =
            (0..self.means.len()).map(|at| (self.mean(at), self.scatter.covariance(at, at))).unzip();
        Summary { dense_means: self.means.clone(), means, variances, weight: self.scatter.weight }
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

/// The mean and the variance of each feature, the sparse ones' indices too, with the mean standing in for missing values.
pub(crate) struct Summary {
    /// In two parts.
    pub dense_means: Vec<(f64, f64)>,
    pub means: Vec<f64>,
    pub variances: Vec<f64>,
    pub weight: f64,
}

impl Summary {
    pub fn measure(training: &mut Training) -> Result<Summary> {
        let found = moments(training.dataset, training.features, training.weight)?;
        Summary::of(training.dataset, &found, training.sparse, training.weight)
    }

    pub fn of(
        dataset: &mut Dataset,
        dense: &[ColumnMoments],
        sparse: &[SparseFeature],
        weight: Option<NodeId>,
    ) -> Result<Summary> {
        let (design, total) = (Design::new(Vec::new(), sparse), total_weight(dataset, weight)?);
        let (means, squares) = (
            design.sparse_means(dataset, Reading::Value, weight)?,
            design.sparse_means(dataset, Reading::Square, weight)?,
        );
        let variances = squares.iter().zip(&means).map(|(square, mean)| (square - mean * mean).max(0.0));
        Ok(Summary {
            dense_means: dense.iter().map(ColumnMoments::mean).collect(),
            variances: dense
                .iter()
                .map(|column| column.variance() * (column.weight / total))
                .chain(variances)
                .collect(),
            means: dense.iter().map(|column| column.mean().0).chain(means).collect(),
            weight: total,
        })
    }

    /// A feature's mean square.
    pub fn squares(&self, feature: usize) -> f64 {
        self.variances[feature] + self.means[feature].powi(2)
    }

    /// It is never 0, so that it can divide.
    pub fn total_variance(&self) -> f64 {
        self.variances.iter().sum::<f64>().max(f64::MIN_POSITIVE)
    }
}

/// What coefficients multiply: the features, centred or not, with their means where they are missing.
/// Centring keeps values far from 0 from cancelling.
pub(crate) fn terms(
    dataset: &mut Dataset,
    features: &[Feature],
    means: &[(f64, f64)],
    is_centred: bool,
) -> Vec<NodeId> {
    if is_centred {
        return centred(dataset, features, means);
    }
    features.iter().zip(means).map(|(feature, mean)| feature.filled(&mut dataset.graph, mean.0)).collect()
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

/// What a quantile is that falls between two values.
#[derive(Clone, Copy)]
pub(crate) enum Between {
    Linear,
    /// The upper one; or their mean, where exactly that share of the rows is below it.
    Averaged,
}

/// Each feature's exact quantiles at these levels. Those of a feature without values are 0.
pub(crate) fn quantiles(training: &mut Training, levels: &[f64], between: Between) -> Result<Vec<Vec<f64>>> {
    training.refuse_weight()?;
    let place = |count: f64, level: f64| {
        let (low, share) = match between {
            Between::Linear => ((level * (count - 1.0)).floor(), (level * (count - 1.0)).fract()),
            Between::Averaged if (level * count - (level * count).round()).abs() < 1e-9 => {
                ((level * count).round() - 1.0, 0.5)
            }
            Between::Averaged => ((level * count).floor(), 0.0),
        };
        ([low, low + share.ceil()].map(|rank| rank.clamp(0.0, count - 1.0) as u32), share)
    };
    let counts = Vec::from_iter(moments(training.dataset, training.features, None)?.iter().map(|found| found.weight));
    let ranks = |&count: &f64| {
        let ranks = BTreeSet::from_iter(levels.iter().filter(|_| count > 0.0).flat_map(|&level| place(count, level).0));
        Vec::from_iter(ranks)
    };
    let ranks = Vec::from_iter(counts.iter().map(ranks));
    let wanted = nodes(training.features).into_iter().zip(ranks.clone()).filter(|(_, ranks)| !ranks.is_empty());
    let mut found = training.dataset.scratch(|dataset| dataset.values_by_rank(wanted.collect()))?.into_iter();
    let of_feature = |(ranks, &count): (&Vec<u32>, &f64)| {
        let Some(values) = (count > 0.0).then(|| found.next()).flatten() else { return vec![0.0; levels.len()] };
        let quantile = |&level: &f64| {
            let (around, share) = place(count, level);
            let [low, high] = around.map(|rank| values[ranks.partition_point(|&other| other < rank)]);
            (low + share * (high - low)).clamp(low, high)
        };
        levels.iter().map(quantile).collect()
    };
    Ok(ranks.iter().zip(&counts).map(of_feature).collect())
}

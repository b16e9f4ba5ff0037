//! Algorithms over the distances between rows, and what they share.

mod density;
mod measures;
mod search;

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::cast;
use warpframe_kernels::memory::Claim;
use warpframe_kernels::neighbours::{Answer, Cells, Lookup, Metric, Place, Points, Reference};
use warpframe_kernels::program::{NodeId, Op};

pub(crate) use density::KERNEL_DENSITY;
pub(crate) use measures::{EMBEDDING, LABELS, SILHOUETTE_SAMPLES, SILHOUETTE_SCORE, TRUSTWORTHINESS};
pub(crate) use search::{K_NEIGHBORS_CLASSIFIER, K_NEIGHBORS_REGRESSOR, N_NEIGHBORS, NEAREST_NEIGHBORS};

use crate::features::{Feature, widened};
use crate::options::{Kind, OptionSpec};
use crate::registry::Training;
use crate::statistics::{SINGLE_PRECISION_REACH, moments};
use crate::{Result, refuse};

/// Stands for what a table function has found of its own rows.
const OWN_VALUES: &str = "(own values)";

pub(super) const METRIC: OptionSpec = OptionSpec::new(
    &["metric"],
    Kind::Choice(&["euclidean", "cosine", "manhattan"]),
    "The distance between rows. 'cosine' is 1 less the cosine.",
);
pub(super) const N_LISTS: OptionSpec = OptionSpec::new(
    &["n_lists"],
    Kind::Between { least: 1, most: Cells::MOST as i64, default: None },
    "For 'ivf': how many cells the rows are cut into. By default the root of their number.",
);
pub(super) const N_PROBES: OptionSpec = OptionSpec::new(
    &["n_probes"],
    Kind::Count { least: 1, default: None },
    "For 'ivf': how many cells are searched. By default three times the root of n_lists.",
);

/// The training rows as points on one device.
pub(super) struct Cloud {
    /// What their features are computed by.
    pub nodes: Vec<NodeId>,
    pub points: Points,
    pub place: Place,
    _claim: Option<Claim>,
}

impl Cloud {
    /// Of the step's features, for an algorithm that takes no weights and needs `row_bytes` more for each row.
    pub fn of(training: &mut Training, row_bytes: usize) -> Result<Cloud> {
        if training.weight.is_some() {
            refuse!("{} takes no WEIGHT", training.name);
        }
        Cloud::of_features(training, training.features, metric(training), row_bytes)
    }

    /// They are not centred, which would round them and so undo ties.
    pub fn of_features(
        training: &mut Training,
        features: &[Feature],
        metric: Metric,
        row_bytes: usize,
    ) -> Result<Cloud> {
        let (found, dataset) = (moments(training.dataset, features, training.weight)?, &mut *training.dataset);
        let largest = |size: fn(f64, f64) -> f64| found.iter().map(|own| size(own.min, own.max)).fold(0.0, f64::max);
        let fits = largest(|min, max| max - min) >= SINGLE_PRECISION_REACH.start
            && largest(|min, max| max.max(-min)) < SINGLE_PRECISION_REACH.end;
        let features = if fits { features.to_vec() } else { widened(&mut dataset.graph, features) };
        let filled = features.iter().zip(&found).map(|(feature, own)| feature.filled(&mut dataset.graph, own.mean().0));
        let nodes = Vec::from_iter(filled);
        let (points, place, _claim) = dataset.points(&nodes, metric, training.name, row_bytes)?;
        Ok(Cloud { nodes, points, place, _claim })
    }

    pub fn cells(&self, training: &Training, is_approximate: bool) -> Result<Option<Cells>> {
        let (options, rows) = (training.options, self.points.count());
        if !is_approximate && (options.is_given(&N_LISTS) || options.is_given(&N_PROBES)) {
            refuse!("n_lists and n_probes are for algorithm => 'ivf'");
        } else if !is_approximate {
            return Ok(None);
        } else if self.points.metric() == Metric::InnerProduct {
            refuse!("algorithm => 'ivf' cannot search by inner product; use 'cosine', or the exact search");
        }
        let lists = options.count(&N_LISTS).unwrap_or(rows.isqrt().min(Cells::MOST)).min(rows);
        let probes = options.count(&N_PROBES).unwrap_or((9 * lists).isqrt());
        Ok(Some(Cells::fit(&self.place, &self.points, lists, probes)?))
    }

    /// The outputs of a model that holds these points.
    pub fn into_lookup(
        self,
        training: &mut Training,
        cells: Option<Cells>,
        neighbours: usize,
        (answer, table): (Answer, Vec<f64>),
    ) -> Result<Vec<NodeId>> {
        let lookup = Lookup::new(Reference::new(&self.place, self.points, cells)?, neighbours, answer, table);
        Ok(training.dataset.graph.outputs(Op::Lookup(Arc::new(lookup)), &self.nodes))
    }
}

fn metric(training: &Training) -> Metric {
    match training.options.text(&METRIC).as_deref() {
        Some("cosine") => Metric::Cosine,
        Some("manhattan") => Metric::Manhattan,
        Some("inner_product") => Metric::InnerProduct,
        _ => Metric::Euclidean,
    }
}

impl Training<'_> {
    /// The option's value, or with a warning the number of rows where they are fewer.
    pub(super) fn at_most_rows(&mut self, option: &str, wanted: usize) -> usize {
        let rows = self.dataset.rows();
        if wanted > rows {
            self.warnings.push(format!(
                "{} has {rows} rows, which is fewer than {option} = {wanted}; it uses them all",
                self.name
            ));
        }
        wanted.min(rows)
    }

    pub(super) fn require_rows(&self, least: usize) -> Result<usize> {
        match self.dataset.rows() {
            rows if rows < least => refuse!("{} needs at least {least} rows, and has {rows}", self.name),
            rows => Ok(rows),
        }
    }

    /// The outputs of a table function that has worked out these values for its own rows.
    pub(super) fn give(&mut self, values: Vec<ArrayRef>) -> Vec<NodeId> {
        let mut stand_in =
            |own: &ArrayRef| self.dataset.graph.add(Op::Call(OWN_VALUES.into()), &[], own.data_type().clone());
        let outputs = values.iter().map(&mut stand_in).collect();
        self.findings.own_values = Some(values);
        outputs
    }

    /// Spares later steps from computing `outputs`, whose values in the training rows are known.
    pub(super) fn remember(&mut self, outputs: &[NodeId], values: Vec<ArrayRef>) -> Result<()> {
        for (&output, values) in outputs.iter().zip(values).filter(|_| !self.is_last) {
            let known = self.dataset.attach(cast(&values, self.dataset.graph.data_type(output))?)?;
            self.dataset.stand_in(output, known)?;
        }
        Ok(())
    }
}

//! Prepares what every tree learner needs: weights, a centred target, and the binned rows.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Float64Type};
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::ColumnMoments;
use warpframe_kernels::program::{NodeId, Op};
use warpframe_kernels::trees::{Binning, MISSING_BIN, Objective, TreeRows};

use super::{MAX_BIN, cuts};
use crate::features::{Feature, nodes};

use crate::registry::Training;
use crate::statistics::moments;
use crate::target::Classes;
use crate::{Result, refuse};

/// Targets and weights are kept as Float32, and their products must fit too.
const LARGEST: f64 = 1e30;
const MEDIAN_SAMPLE_ROWS: usize = 1001;

/// The features as trees see them.
pub(super) struct Splittable {
    /// With NaN for what is missing.
    pub inputs: Vec<NodeId>,
    pub cuts: Vec<Vec<f64>>,
    pub is_categorical: Vec<bool>,
}

pub(super) struct Shape<'a> {
    pub margins: usize,
    pub channels: usize,
    pub held_out: (u64, u32),
    pub objective: Option<Objective<'a>>,
}

pub(super) fn inputs(training: &mut Training) -> Vec<NodeId> {
    training.features.iter().map(|feature| feature.filled(&mut training.dataset.graph, f64::NAN)).collect()
}

pub(super) fn bin(
    training: &mut Training,
    target: NodeId,
    shape: Shape,
) -> Result<(Arc<Splittable>, Box<dyn TreeRows>)> {
    let bins = training.options.count(&MAX_BIN).unwrap_or_default().clamp(3, MISSING_BIN + 1) - 1;
    training.dataset.settle(&nodes(training.features))?;
    let inputs = inputs(training);
    let cuts = cuts::find(training.dataset, training.features, &inputs, training.categories, bins)?;
    if let Some(weight) = training.weight {
        let found = moments(training.dataset, &[Feature { name: "weight".into(), node: weight }], None)?[0];
        if !(LARGEST.recip()..LARGEST).contains(&found.max) {
            refuse!(
                "the greatest weight is {:e}, and trees take one from {:e} to {LARGEST:e}",
                found.max,
                LARGEST.recip()
            );
        }
    }
    let graph = &mut training.dataset.graph;
    let (target, weight) =
        (graph.cast(target, DataType::Float32), training.weight.map(|weight| graph.cast(weight, DataType::Float32)));
    let Shape { margins, channels, held_out, objective } = shape;
    let rows = training.dataset.binned(&Binning {
        features: &inputs,
        cuts: &cuts,
        target,
        weight,
        margins,
        channels,
        held_out,
        objective,
    })?;
    let is_categorical = training.categories.iter().map(Option::is_some).collect();
    Ok((Arc::new(Splittable { inputs, cuts, is_categorical }), rows))
}

pub(super) fn target_moments(training: &mut Training, target: &Feature) -> Result<ColumnMoments> {
    let found = moments(training.dataset, std::slice::from_ref(target), training.weight)?[0];
    if found.max - found.min > LARGEST || (found.max > found.min && found.max - found.min < LARGEST.recip()) {
        refuse!(
            "the target \"{}\" spans {:e}; trees need it scaled to between {:e} and {LARGEST:e}",
            target.name,
            found.max - found.min,
            LARGEST.recip()
        );
    }
    Ok(found)
}

/// A usual value, and the target less that. Unlike the mean, an outlier does not move it, so Float32
/// keeps the digits of the usual rows.
pub(super) fn centred(dataset: &mut Dataset, target: &Feature) -> Result<(f64, NodeId)> {
    let sample = dataset.fetch(&[target.node], &cuts::spread_rows(dataset.rows(), MEDIAN_SAMPLE_ROWS))?;
    let mut values = sample[0].as_primitive::<Float64Type>().values().to_vec();
    let middle = values.len() / 2;
    let centre = *values.select_nth_unstable_by(middle, f64::total_cmp).1;
    Ok((centre, target.centred(&mut dataset.graph, (centre, 0.0))))
}

/// 1 for the positive one of two classes; with more, the class's number.
pub(super) fn class_target(dataset: &mut Dataset, classes: &Classes) -> NodeId {
    classes.positive.map_or(classes.node, |class| {
        dataset.graph.add(Op::Indicator(Some(class as i32)), &[classes.node], DataType::Float32)
    })
}

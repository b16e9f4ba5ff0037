//! Transformers that shift and rescale.

use arrow::datatypes::DataType::{Boolean, Float64};
use warpframe_kernels::passes::ColumnMoments;
use warpframe_kernels::program::{Arithmetic, Comparison, Dense, DenseKind, NodeId, Op};

use crate::features::{Feature, widened};
use crate::model::Parameter;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec};
use crate::registry::{Algorithm, Columnwise, Fitted, Inputs, Task, Training};
use crate::statistics::{Between, moments, quantiles};
use crate::{Result, refuse};

const WITH_MEAN: OptionSpec = OptionSpec { names: &["with_mean"], kind: Kind::Flag(true), about: "Subtract the mean." };
const WITH_STD: OptionSpec =
    OptionSpec { names: &["with_std"], kind: Kind::Flag(true), about: "Divide by the standard deviation." };

pub(crate) const STANDARDIZE: Algorithm = Algorithm {
    names: &["standardize", "standard_scaler"],
    about: "Gives each column a mean of 0 and a variance of 1. A constant column becomes 0. \
            Learns `mean`, `var` and `scale`.",
    task: Task::Columnwise(Columnwise::FLOATS),
    options: &[WITH_MEAN, WITH_STD, COLUMNS, EXCLUDE],
    inputs: Inputs::Dense,
    effort: 1.0,
    fit: standardize,
};

fn standardize(training: &mut Training) -> Result<Fitted> {
    let found = moments(training.dataset, training.features, training.weight)?;
    let (with_mean, with_std) = (training.options.flag(&WITH_MEAN), training.options.flag(&WITH_STD));
    let scales: Vec<f64> = (found.iter().map(|column| column.variance().sqrt()))
        .map(|deviation| if with_std && deviation > 0.0 { deviation } else { 1.0 })
        .collect();
    let columns = training.features.iter().zip(&found).zip(&scales);
    let outputs = columns.map(|((feature, column), scale)| {
        let (centre, rest) = if with_mean { column.mean() } else { (0.0, 0.0) };
        feature.scaled(&mut training.dataset.graph, centre, 1.0 / scale, -rest / scale, None)
    });
    Ok(Fitted {
        outputs: outputs.collect(),
        parameters: vec![
            Parameter::by_feature("mean", found.iter().map(|column| column.mean().0)),
            Parameter::by_feature("var", found.iter().map(|column| column.variance())),
            Parameter::by_feature("scale", scales),
        ],
        converged: true,
    })
}

const FEATURE_RANGE: OptionSpec =
    OptionSpec::new(&["feature_range"], Kind::Range([0.0, 1.0]), "What the least and the greatest value become.");
const CLIP: OptionSpec = OptionSpec::new(&["clip"], Kind::Flag(false), "Keep new values within the range too.");
const WITH_CENTERING: OptionSpec = OptionSpec::new(&["with_centering"], Kind::Flag(true), "Subtract the median.");
const WITH_SCALING: OptionSpec =
    OptionSpec::new(&["with_scaling"], Kind::Flag(true), "Divide by the quantiles' distance.");
const QUANTILE_RANGE: OptionSpec =
    OptionSpec::new(&["quantile_range"], Kind::Range([25.0, 75.0]), "The two quantiles, in percent.");
const NORM: OptionSpec =
    OptionSpec::new(&["norm"], Kind::Choice(&["l2", "l1", "max"]), "How a row's size is measured.");

pub(crate) const MIN_MAX_SCALER: Algorithm = Algorithm {
    names: &["min_max_scaler"],
    about: "Maps each column's range to another. Learns `data_min`, `data_max`, `scale` and `min`.",
    options: &[FEATURE_RANGE, CLIP, COLUMNS, EXCLUDE],
    fit: min_max,
    ..STANDARDIZE
};

pub(crate) const MAX_ABS_SCALER: Algorithm = Algorithm {
    names: &["max_abs_scaler"],
    about: "Divides each column by its greatest size. Learns `max_abs` and `scale`.",
    options: &[COLUMNS, EXCLUDE],
    fit: max_abs,
    ..STANDARDIZE
};

pub(crate) const ROBUST_SCALER: Algorithm = Algorithm {
    names: &["robust_scaler"],
    about: "Centres each column on its median, and divides by its interquartile range. Both are exact. It takes no \
            `WEIGHT`. Learns `center` and `scale`.",
    options: &[WITH_CENTERING, WITH_SCALING, QUANTILE_RANGE, COLUMNS, EXCLUDE],
    effort: 10.0,
    fit: robust,
    ..STANDARDIZE
};

pub(crate) const NORMALIZER: Algorithm = Algorithm {
    names: &["normalizer"],
    about: "Gives each row a size of 1, over all its columns together. A missing value adds nothing to the size.",
    task: Task::Columnwise(Columnwise { is_joint: true, ..Columnwise::FLOATS }),
    options: &[NORM, COLUMNS, EXCLUDE],
    fit: normalize,
    ..STANDARDIZE
};

fn or_one(size: f64) -> f64 {
    if size > 0.0 { size } else { 1.0 }
}

/// Both are 0 for a column without a value.
fn extremes(training: &mut Training) -> Result<Vec<[f64; 2]>> {
    let of = |column: &ColumnMoments| if column.weight > 0.0 { [column.min, column.max] } else { [0.0; 2] };
    Ok(moments(training.dataset, training.features, None)?.iter().map(of).collect())
}

/// Each feature less its centre, over its scale, plus `offset`.
fn rescaled(training: &mut Training, centres: &[f64], scales: &[f64], offset: f64) -> Vec<NodeId> {
    let columns = training.features.iter().zip(centres).zip(scales);
    columns
        .map(|((feature, &centre), scale)| {
            feature.scaled(&mut training.dataset.graph, centre, 1.0 / scale, offset, None)
        })
        .collect()
}

fn min_max(training: &mut Training) -> Result<Fitted> {
    let (found, [low, high]) = (extremes(training)?, training.options.range(&FEATURE_RANGE));
    if low == high {
        refuse!("min_max_scaler's option feature_range must have two different ends");
    }
    let (least, scales): (Vec<f64>, Vec<f64>) =
        found.iter().map(|[min, max]| (min, or_one(max - min) / (high - low))).unzip();
    let (mut outputs, graph) = (rescaled(training, &least, &scales, low), &mut training.dataset.graph);
    for output in outputs.iter_mut().filter(|_| training.options.flag(&CLIP)) {
        // NaN sorts above all numbers, and must stay as it is.
        let (is_nan, value) = (graph.add(Op::Call("isnan".into()), &[*output], Boolean), *output);
        for (beyond, end) in [(Comparison::Less, low), (Comparison::Greater, high)] {
            let end = graph.number(end, &graph.data_type(value).clone());
            let is_beyond = graph.compare(beyond, value, end);
            *output = graph.choose(is_beyond, end, *output);
        }
        *output = graph.choose(is_nan, value, *output);
    }
    let parameters = vec![
        Parameter::by_feature("data_min", least.clone()),
        Parameter::by_feature("data_max", found.iter().map(|range| range[1])),
        Parameter::by_feature("scale", scales.iter().map(|scale| 1.0 / scale)),
        Parameter::by_feature("min", least.iter().zip(&scales).map(|(least, scale)| low - least / scale)),
    ];
    Ok(Fitted::new(outputs, parameters))
}

fn max_abs(training: &mut Training) -> Result<Fitted> {
    let sizes = Vec::from_iter(extremes(training)?.iter().map(|[min, max]| min.abs().max(max.abs())));
    let scales = Vec::from_iter(sizes.iter().copied().map(or_one));
    let outputs = rescaled(training, &vec![0.0; scales.len()], &scales, 0.0);
    Ok(Fitted::new(outputs, vec![Parameter::by_feature("max_abs", sizes), Parameter::by_feature("scale", scales)]))
}

fn robust(training: &mut Training) -> Result<Fitted> {
    let (options, [low, high]) = (training.options, training.options.range(&QUANTILE_RANGE));
    if low < 0.0 || high > 100.0 {
        refuse!("robust_scaler's option quantile_range must lie within 0 and 100");
    }
    let found = quantiles(training, &[0.5, low / 100.0, high / 100.0], Between::Linear)?;
    let centres = Vec::from_iter(found.iter().map(|at| if options.flag(&WITH_CENTERING) { at[0] } else { 0.0 }));
    let scales =
        Vec::from_iter(found.iter().map(|at| if options.flag(&WITH_SCALING) { or_one(at[2] - at[1]) } else { 1.0 }));
    let outputs = rescaled(training, &centres, &scales, 0.0);
    Ok(Fitted::new(outputs, vec![Parameter::by_feature("center", centres), Parameter::by_feature("scale", scales)]))
}

fn normalize(training: &mut Training) -> Result<Fitted> {
    moments(training.dataset, training.features, None)?;
    let (graph, features, norm) = (&mut training.dataset.graph, training.features, training.options.text(&NORM));
    let wide = widened(graph, features);
    let mut terms = Vec::from_iter(wide.iter().map(|feature| feature.filled(graph, 0.0)));
    // A dense operation is computed once for a row, where an expression would be for each output.
    let size = if norm.as_deref() == Some("l2") {
        let squares = graph.dense(Dense::unbiased(DenseKind::Distances, vec![vec![0.0; terms.len()]]), &terms);
        graph.call("sqrt", &squares)
    } else {
        terms.iter_mut().for_each(|term| *term = graph.call("abs", &[*term]));
        if norm.as_deref() == Some("max") {
            terms = vec![graph.call("greatest", &terms)];
        }
        graph.dense(Dense::unbiased(DenseKind::Linear, vec![vec![1.0; terms.len()]]), &terms)[0]
    };
    let [zero, one] = [0.0, 1.0].map(|value| graph.number(value, &Float64));
    let (has_size, inverse) =
        (graph.compare(Comparison::Greater, size, zero), graph.compute(one, Arithmetic::Divide, size));
    let factor = graph.choose(has_size, inverse, one);
    let factor = graph.dense(Dense::unbiased(DenseKind::Linear, vec![vec![1.0]]), &[factor])[0];
    let output = |(wide, own): (&Feature, &Feature)| {
        let scaled = graph.compute(wide.node, Arithmetic::Multiply, factor);
        graph.cast(scaled, graph.data_type(own.node).clone())
    };
    Ok(Fitted::new(wide.iter().zip(features).map(output).collect(), Vec::new()))
}

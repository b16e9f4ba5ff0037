//! Replaces categories by the mean of the target.

use std::sync::Arc;

use arrow::array::Int32Array;
use arrow::datatypes::DataType::{self, Float64, Int32};
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::{Arithmetic, NodeId, Op};

use crate::categories::Categories;
use crate::design::Design;
use crate::features::Feature;
use crate::folds;
use crate::model::Parameter;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec, SEED};
use crate::registry::{Algorithm, Columnwise, Fitted, Inputs, Takes, Task, Training};
use crate::statistics::moments;
use crate::target::Target;
use crate::{Result, refuse};

pub(crate) const TARGET: OptionSpec =
    OptionSpec::new(&["target"], Kind::Text, "The target column. Within TRAIN it is the TARGET.");
pub(crate) const TARGET_TYPE: OptionSpec = OptionSpec::new(
    &["target_type"],
    Kind::Choice(&["auto", "continuous", "binary", "multiclass"]),
    "'multiclass' gives a list, with a share for each class. 'auto' is 'binary' for strings, booleans and a classifier's labels.",
);
const SMOOTH: OptionSpec = OptionSpec::new(
    &["smooth"],
    Kind::Number(None),
    "How many rows of the overall mean each category gets. By default its variance decides.",
);
const CV: OptionSpec = OptionSpec::new(
    &["cv"],
    Kind::Between { least: 2, most: 100, default: Some(5) },
    "How many folds to cross-fit in.",
);
const SHUFFLE: OptionSpec =
    OptionSpec::new(&["shuffle"], Kind::Flag(true), "Make the folds of random rows, or else of consecutive ones.");

pub(crate) const TARGET_ENCODER: Algorithm = Algorithm {
    names: &["target_encoder"],
    about: "Replaces each string column, or each that `columns` names, by its value's mean target, drawn toward the overall mean. \
            The rows that it is fitted on get the means of the other folds; new rows get those of all. NULL is a value, and an \
            unseen one gets the overall mean. It takes no `WEIGHT`. Learns `encodings` and `target_mean`.",
    task: Task::Columnwise(Columnwise {
        takes: |_| Takes::Categories,
        gives: |options, _| {
            Ok(if options.is(&TARGET_TYPE, "multiclass") { DataType::new_list(Float64, true) } else { Float64 })
        },
        is_supervised: true,
        ..Columnwise::FLOATS
    }),
    options: &[TARGET, TARGET_TYPE, SMOOTH, CV, SHUFFLE, SEED, COLUMNS, EXCLUDE],
    inputs: Inputs::Raw,
    effort: 6.0,
    fit,
};

/// The count, the sum and the sum of the squares.
type Sums = [f64; 3];

fn combined(left: Sums, sign: f64, right: &Sums) -> Sums {
    std::array::from_fn(|at| left[at] + sign * right[at])
}

/// The encoding of each category that has these sums.
fn encodings(categories: &[Sums], smooth: Option<f64>) -> Vec<f64> {
    let spread = |[count, sum, squares]: Sums| (sum / count, (squares / count - (sum / count).powi(2)).max(0.0));
    let all = categories.iter().fold([0.0; 3], |all, own| combined(all, 1.0, own));
    let (overall, variance) = if all[0] > 0.0 { spread(all) } else { (0.0, 0.0) };
    let encoding = |&own: &Sums| {
        let (mean, own_variance) = spread(own);
        let trust = own[0] / (own[0] + smooth.unwrap_or(own_variance / variance));
        if own[0] > 0.0 && trust.is_finite() { overall + trust * (mean - overall) } else { overall }
    };
    categories.iter().map(encoding).collect()
}

/// A Float64 for each thing to take the mean of, and what is NULL in the rows without a target.
fn outcomes(training: &mut Training) -> Result<(Vec<Feature>, NodeId)> {
    let (graph, is_list) = (&mut training.dataset.graph, training.options.is(&TARGET_TYPE, "multiclass"));
    match training.target {
        Some(Target::Classes(classes)) => {
            let wanted = match classes.positive {
                _ if is_list => 0..classes.texts.len(),
                Some(class) => class..class + 1,
                None => refuse!(
                    "the target has {} classes; give target_encoder target_type => 'multiclass' or 'continuous'",
                    classes.texts.len()
                ),
            };
            let share = |class: usize| Feature {
                name: classes.texts[class].as_str().into(),
                node: graph.add(Op::Indicator(Some(class as i32)), &[classes.node], Float64),
            };
            Ok((wanted.map(share).collect(), classes.node))
        }
        Some(Target::Number(number)) => {
            Ok((vec![number.clone()], graph.add(Op::FloatKey, &[number.node], DataType::Int64)))
        }
        None => refuse!("target_encoder needs a target"),
    }
}

/// Each row's fold, or one past the last for a row without a target.
fn fold_of_rows(training: &mut Training, target: NodeId, count: usize) -> Result<NodeId> {
    let Training { dataset, options, .. } = training;
    let folds = match options.flag(&SHUFFLE) {
        true => folds::dealt(&vec![0; dataset.rows()], options.seed(), |rank| (rank % count) as i32),
        false => folds::consecutive(dataset.rows(), count),
    };
    let (fold, graph) = (dataset.attach(Arc::new(Int32Array::from(folds)))?, &mut dataset.graph);
    let (is_missing, past) = (graph.is_null(target), graph.number(count as f64, &Int32));
    Ok(graph.choose(is_missing, past, fold))
}

/// For each outcome, the sums of each fold's categories.
fn sums(
    dataset: &mut Dataset,
    cells: NodeId,
    [folds, categories]: [usize; 2],
    centred: &[NodeId],
) -> Result<Vec<Vec<Sums>>> {
    let terms =
        centred.iter().flat_map(|&value| [value, dataset.graph.compute(value, Arithmetic::Multiply, value)]).collect();
    let (counts, sums) = Design::dense(terms).group_sums(dataset, cells, (folds + 1) * categories, None)?;
    let of = |outcome: usize| {
        (0..folds * categories)
            .map(|cell| [counts[cell], sums[cell][2 * outcome], sums[cell][2 * outcome + 1]])
            .collect()
    };
    Ok((0..centred.len()).map(of).collect())
}

fn fit(training: &mut Training) -> Result<Fitted> {
    training.refuse_weight()?;
    let (folds, smooth) = (training.options.count(&CV).unwrap_or_default(), training.options.number(&SMOOTH));
    if smooth.is_some_and(|smooth| smooth < 0.0) {
        refuse!("target_encoder's option smooth must be 0 or more");
    }
    let (outcomes, target) = outcomes(training)?;
    let (fold, dataset) = (fold_of_rows(training, target, folds)?, &mut *training.dataset);
    let shifts = Vec::from_iter(moments(dataset, &outcomes, None)?.iter().map(|found| found.mean().0));
    let centred = Vec::from_iter(
        outcomes.iter().zip(&shifts).map(|(outcome, &shift)| outcome.centred(&mut dataset.graph, (shift, 0.0))),
    );
    let (mut outputs, mut learned, mut means) = (Vec::new(), vec![Vec::new(); outcomes.len()], Vec::new());
    for source in training.raw {
        let categories = Categories::count(dataset, source.node)?;
        let (count, position) = (categories.counts.len() + 2, categories.positions_or_last(&mut dataset.graph));
        dataset.keep(&[position])?;
        let stride = dataset.graph.number(count as f64, &Int32);
        let first = dataset.graph.compute(fold, Arithmetic::Multiply, stride);
        let (cell, mut encoded) = (dataset.graph.compute(first, Arithmetic::Add, position), Vec::new());
        means.clear();
        for ((cells, shift), learned) in
            sums(dataset, cell, [folds, count], &centred)?.iter().zip(&shifts).zip(&mut learned)
        {
            let whole = Vec::from_iter(
                (0..count)
                    .map(|at| cells[at..].iter().step_by(count).fold([0.0; 3], |all, own| combined(all, 1.0, own))),
            );
            let others = cells
                .chunks(count)
                .map(|own| whole.iter().zip(own).map(|(&all, own)| combined(all, -1.0, own)).collect());
            let tables = others.chain([whole.clone()]).flat_map(|sums: Vec<Sums>| encodings(&sums, smooth));
            let tables = Vec::from_iter(tables.map(|encoding| shift + encoding));
            let of_all = tables[folds * count..].to_vec();
            learned.extend(of_all[..count - 2].iter().chain(of_all.last().filter(|_| categories.nulls > 0)));
            means.push(of_all[count - 2]);
            let (stored, cross_fitted) = (dataset.graph.pick(of_all, position), dataset.graph.pick(tables, cell));
            dataset.stand_in(stored, cross_fitted)?;
            encoded.push(stored);
        }
        dataset.release(cell);
        let values = categories.texts()?.into_iter().chain((categories.nulls > 0).then(|| "(null)".into()));
        training.names.extend(values.map(|value| format!("{}={value}", source.name).into()));
        if training.options.is(&TARGET_TYPE, "multiclass") {
            encoded = vec![dataset.graph.add(
                Op::List,
                &[&[position], &encoded[..]].concat(),
                DataType::new_list(Float64, true),
            )];
            training.part_names.insert(encoded[0], outcomes.iter().map(|outcome| outcome.name.to_string()).collect());
        }
        outputs.push(encoded[0]);
    }
    Ok(Fitted::new(outputs, vec![Parameter::matrix("encodings", learned), Parameter::by_index("target_mean", means)]))
}

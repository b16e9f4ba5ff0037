//! Turns categories into numbers.

use std::sync::Arc;

use arrow::array::Int32Array;
use arrow::datatypes::DataType::{self, Float32, Int32};
use warpframe_kernels::program::{Comparison, Constant, NodeId, Op};
use warpframe_kernels::sparse::sparse_type;

use crate::categories::Categories;
use crate::features::Source;
use crate::model::Parameter;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec, Value};
use crate::registry::{Algorithm, Columnwise, Fitted, Inputs, Takes, Task, Training};
use crate::{Result, refuse};

const MOST_DENSE_INDICATORS: usize = 10_000;

const SPARSE_OUTPUT: OptionSpec =
    OptionSpec::new(&["sparse_output"], Kind::Flag(true), "Give a sparse column, or else a list of Float32.");
const DROP: OptionSpec = OptionSpec::new(
    &["drop"],
    Kind::Choice(&["none", "first", "if_binary"]),
    "Leave out the first indicator: of every column, or of those that have two.",
);
const MIN_FREQUENCY: OptionSpec = OptionSpec::new(
    &["min_frequency"],
    Kind::CountOrShare { count: None, share: None },
    "Values in fewer rows than this share one indicator.",
);
const MAX_CATEGORIES: OptionSpec = OptionSpec::new(
    &["max_categories"],
    Kind::Count { least: 1, default: None },
    "The most indicators of a column's values, with the shared one.",
);
const UNKNOWN_VALUE: OptionSpec = OptionSpec::new(
    &["unknown_value"],
    Kind::Between { least: i32::MIN as i64, most: i32::MAX as i64, default: None },
    "What a value that training did not see becomes. By default NULL.",
);

pub(crate) const ONE_HOT_ENCODER: Algorithm = Algorithm {
    names: &["one_hot_encoder"],
    about: "Replaces each string column, or each that `columns` names, by indicators: of its values in ascending order, then of \
            the rare ones together, and of NULL if there was any. An unseen value has none. Learns each one's `index`.",
    task: Task::Columnwise(Columnwise {
        takes: |_| Takes::Categories,
        gives: |options, _| Ok(indicators_type(options.flag(&SPARSE_OUTPUT))),
        ..Columnwise::FLOATS
    }),
    options: &[SPARSE_OUTPUT, DROP, MIN_FREQUENCY, MAX_CATEGORIES, COLUMNS, EXCLUDE],
    inputs: Inputs::Raw,
    effort: 4.0,
    fit: one_hot,
};

pub(crate) const ORDINAL_ENCODER: Algorithm = Algorithm {
    names: &["ordinal_encoder", "label_encoder"],
    about: "Replaces each string column, or each that `columns` names, by its value's Int32 position in ascending order. \
            Learns each value's `index`.",
    task: Task::Columnwise(Columnwise { takes: |_| Takes::Categories, gives: |_, _| Ok(Int32), ..Columnwise::FLOATS }),
    options: &[UNKNOWN_VALUE, COLUMNS, EXCLUDE],
    fit: ordinal,
    ..ONE_HOT_ENCODER
};

pub(super) fn indicators_type(is_sparse: bool) -> DataType {
    if is_sparse { sparse_type() } else { DataType::new_list(Float32, true) }
}

/// A column with an indicator for each of `names`, of which `position` says which is 1.
pub(super) fn indicators(
    training: &mut Training,
    position: NodeId,
    names: Vec<String>,
    is_sparse: bool,
) -> Result<NodeId> {
    let graph = &mut training.dataset.graph;
    let column = if is_sparse {
        graph.add(Op::OneHot(names.len()), &[position], sparse_type())
    } else if (1..=MOST_DENSE_INDICATORS).contains(&names.len()) {
        let each = Vec::from_iter(
            (0..names.len() as i32).map(|which| graph.add(Op::Indicator(Some(which)), &[position], Float32)),
        );
        graph.add(Op::List, &[&[position], &each[..]].concat(), indicators_type(false))
    } else {
        refuse!(
            "a list may have from 1 to {MOST_DENSE_INDICATORS} indicators, not {}; ask for a sparse column",
            names.len()
        )
    };
    training.part_names.insert(column, names.into());
    Ok(column)
}

/// Names the step's features after a column's values, and gives each its position.
fn note(training: &mut Training, source: &Source, values: &[String], positions: &mut Vec<f64>) {
    training.names.extend(values.iter().map(|value| format!("{}={value}", source.name).into()));
    positions.extend((0..values.len()).map(|position| position as f64));
}

fn one_hot(training: &mut Training) -> Result<Fitted> {
    let (options, mut outputs, mut positions) = (training.options, Vec::new(), Vec::new());
    let least = options.amount(&MIN_FREQUENCY, training.dataset.rows()).unwrap_or(0.0);
    for source in training.raw {
        let categories = Categories::count(training.dataset, source.node)?;
        let (texts, frequent) =
            (categories.texts()?, categories.counts.iter().filter(|&&count| count as f64 >= least).count());
        let most = options.count(&MAX_CATEGORIES).unwrap_or(usize::MAX);
        let kept = categories.commonest(if frequent == texts.len() && frequent <= most {
            frequent
        } else {
            frequent.min(most - 1)
        });
        let mut names = Vec::from_iter(kept.iter().map(|&at| texts[at].clone()));
        // For each value, then for an unseen one, then for NULL.
        let mut places = [vec![kept.len() as i32; texts.len()], vec![-1; 2]].concat();
        (0..).zip(&kept).for_each(|(place, &at)| places[at] = place);
        names.extend((kept.len() < texts.len()).then(|| "(other)".into()));
        if categories.nulls > 0 {
            places[texts.len() + 1] = names.len() as i32;
            names.push("(null)".into());
        }
        if options.is(&DROP, "first") || (options.is(&DROP, "if_binary") && names.len() == 2) {
            names.remove(0);
            places.iter_mut().for_each(|place| *place -= 1);
        }
        let position = categories.positions_or_last(&mut training.dataset.graph);
        let place =
            training.dataset.graph.add(Op::Pick(Constant(Arc::new(Int32Array::from(places)))), &[position], Int32);
        note(training, source, &names, &mut positions);
        outputs.push(indicators(training, place, names, options.flag(&SPARSE_OUTPUT))?);
    }
    Ok(Fitted::new(outputs, vec![Parameter::by_feature("index", positions)]))
}

fn ordinal(training: &mut Training) -> Result<Fitted> {
    let (mut outputs, mut positions) = (Vec::new(), Vec::new());
    let unknown =
        if let Value::Integer(value) = training.options.get(&UNKNOWN_VALUE) { Some(value as i32) } else { None };
    for source in training.raw {
        let (categories, graph) = (Categories::count(training.dataset, source.node)?, &mut training.dataset.graph);
        if unknown.is_some_and(|value| (0..categories.counts.len() as i32).contains(&value)) {
            refuse!("ordinal_encoder's option unknown_value is the position of a value of \"{}\"", source.name);
        }
        let (position, past) = (categories.positions(graph), graph.number(categories.counts.len() as f64, &Int32));
        let (is_unknown, unknown) = (
            graph.compare(Comparison::Equal, position, past),
            graph.literal(Arc::new(Int32Array::from(vec![unknown]))),
        );
        outputs.push(graph.choose(is_unknown, unknown, position));
        note(training, source, &categories.texts()?, &mut positions);
    }
    Ok(Fitted::new(outputs, vec![Parameter::by_feature("index", positions)]))
}

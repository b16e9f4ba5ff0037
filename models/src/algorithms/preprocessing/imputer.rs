//! Fills in what is missing.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewArray};
use arrow::datatypes::DataType::Utf8View;
use warpframe_kernels::program::{NodeId, is_text};

use crate::categories::Categories;
use crate::columns::in_floats;
use crate::features::Feature;
use crate::model::Parameter;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec, Value};
use crate::registry::{Algorithm, Columnwise, Fitted, Inputs, Takes, Task, Training};
use crate::statistics::{Between, moments, quantiles};
use crate::{Result, refuse};

const STRATEGY: OptionSpec = OptionSpec::new(
    &["strategy"],
    Kind::Choice(&["mean", "median", "most_frequent", "constant"]),
    "The last two fill strings too. Of equally frequent values the least wins.",
);
const FILL_VALUE: OptionSpec =
    OptionSpec::new(&["fill_value"], Kind::Label, "For 'constant'. By default 0, and 'missing_value' in strings.");
pub(crate) const ADD_INDICATOR: OptionSpec =
    OptionSpec::new(&["add_indicator"], Kind::Flag(false), "Add a boolean `<column>_missing` for each column.");

pub(crate) const SIMPLE_IMPUTER: Algorithm = Algorithm {
    names: &["simple_imputer"],
    about: "Replaces NULL and NaN. A column without any value gets the default of `fill_value`. 'median' and 'most_frequent' \
            take no `WEIGHT`. Learns `statistics`, of the numeric columns.",
    task: Task::Columnwise(Columnwise {
        takes: |options| {
            if options.is(&STRATEGY, "mean") || options.is(&STRATEGY, "median") {
                Takes::Numbers
            } else {
                Takes::NumbersAndStrings
            }
        },
        gives: |_, column| Ok(if is_text(column) { Utf8View } else { in_floats(column) }),
        ..Columnwise::FLOATS
    }),
    options: &[STRATEGY, FILL_VALUE, ADD_INDICATOR, COLUMNS, EXCLUDE],
    inputs: Inputs::Dense,
    effort: 4.0,
    fit,
};

fn commonest(training: &mut Training, column: NodeId) -> Result<Categories> {
    training.refuse_weight()?;
    let mut categories = Categories::count(training.dataset, column)?;
    categories.keep_commonest(1);
    Ok(categories)
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let (strategy, given) = (training.options.text(&STRATEGY).unwrap_or_default(), training.options.get(&FILL_VALUE));
    if given != Value::Null && strategy != "constant" {
        refuse!("simple_imputer's option fill_value needs strategy => 'constant'");
    }
    let found = moments(training.dataset, training.features, training.weight)?;
    let fills: Vec<f64> = match (&*strategy, &given) {
        ("mean", _) => found.iter().map(|column| column.mean().0).collect(),
        ("median", _) => quantiles(training, &[0.5], Between::Linear)?.concat(),
        ("most_frequent", _) => {
            let features = training.features;
            let mode = |feature: &Feature| {
                Ok(commonest(training, feature.node)?.floats().into_iter().flatten().next().unwrap_or(0.0))
            };
            features.iter().map(mode).collect::<Result<_>>()?
        }
        (_, Value::Text(_) | Value::Boolean(_)) if !found.is_empty() => {
            refuse!(
                "fill_value {given} is no number, as \"{}\" needs; choose with columns => [...]",
                training.features[0].name
            )
        }
        _ => vec![given.as_number().unwrap_or(0.0); found.len()],
    };
    let mut outputs = Vec::from_iter(
        training.features.iter().zip(&fills).map(|(feature, &fill)| feature.filled(&mut training.dataset.graph, fill)),
    );
    for source in training.raw {
        let mode = (strategy == "most_frequent").then(|| commonest(training, source.node)?.texts()).transpose()?;
        let fill = mode.and_then(|mut texts| texts.pop()).or(given.as_label()).unwrap_or("missing_value".into());
        let graph = &mut training.dataset.graph;
        let (column, fill) =
            (graph.cast(source.node, Utf8View), graph.literal(Arc::new(StringViewArray::from(vec![fill])) as ArrayRef));
        outputs.push(graph.or_else(column, fill));
    }
    Ok(Fitted::new(outputs, vec![Parameter::by_feature("statistics", fills)]))
}

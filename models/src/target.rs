//! Reads the target and the weight, and leaves out the rows that cannot teach anything.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array};
use arrow::datatypes::DataType;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::{Arithmetic, Comparison, NodeId, Op};

use crate::categories::Categories;

use crate::design::Design;
use crate::features::{Feature, Source, single};
use crate::options::{CLASS_WEIGHT, OptionSpec, Value};
use crate::registry::Training;
use crate::statistics::moments;
use crate::{Result, refuse};

pub(crate) const MOST_CLASSES: usize = 1000;

#[derive(Clone)]
pub(crate) enum Target {
    Number(Feature),
    Classes(Classes),
}

#[derive(Clone)]
pub(crate) struct Classes {
    /// Each row's class, as an Int32 position in `labels`.
    pub node: NodeId,
    /// In ascending order and in the target's own type.
    pub labels: ArrayRef,
    pub texts: Vec<String>,
    /// Only where there are two classes.
    pub positive: Option<usize>,
}

pub(crate) fn keep_present(dataset: &mut Dataset, key: NodeId) -> Result<()> {
    let missing = dataset.graph.add(Op::IsNull, &[key], DataType::Boolean);
    let present = dataset.graph.add(Op::Not, &[missing], DataType::Boolean);
    Ok(dataset.filter(present)?)
}

pub(crate) fn number(dataset: &mut Dataset, source: &Source) -> Feature {
    single(&mut dataset.graph, source, &DataType::Float64)
}

/// Drops the rows where the target is NULL or NaN.
pub(crate) fn read_numbers(dataset: &mut Dataset, source: &Source) -> Result<Feature> {
    let target = number(dataset, source);
    if moments(dataset, std::slice::from_ref(&target), None)?[0].missing > 0 {
        let key = dataset.graph.add(Op::FloatKey, &[target.node], DataType::Int64);
        keep_present(dataset, key)?;
    }
    Ok(target)
}

/// Drops the rows where the target is NULL or NaN.
pub(crate) fn read_labels(dataset: &mut Dataset, source: &Source) -> Result<Categories> {
    let labels = Categories::count(dataset, source.node)?;
    let name = &source.name;
    match labels.floats().and_then(|mut floats| floats.find(|x| x.fract() != 0.0)) {
        Some(x) if x.is_infinite() => return Err(warpframe_kernels::Error::Infinity(name.clone()).into()),
        Some(x) => refuse!(
            "the target \"{name}\" has the value {x}, but a label must be a whole number, a string \
             or a boolean; use a regressor to predict a quantity"
        ),
        None if labels.nulls > 0 => keep_present(dataset, labels.key())?,
        None => {}
    }
    Ok(labels)
}

/// Drops the rows of weight 0.
pub(crate) fn read_weights(dataset: &mut Dataset, source: &Source) -> Result<NodeId> {
    let weight = number(dataset, source);
    let found = moments(dataset, std::slice::from_ref(&weight), None)?[0];
    let name = &source.name;
    if found.missing > 0 {
        refuse!("the weight \"{name}\" is NULL or NaN in {} rows", found.missing);
    } else if found.min < 0.0 {
        refuse!("the weight \"{name}\" is negative in some rows (as low as {})", found.min);
    } else if found.max == 0.0 {
        refuse!("the weight \"{name}\" is 0 in every row");
    } else if found.min == 0.0 {
        let zero = dataset.graph.literal(Arc::new(Float64Array::from(vec![0.0])));
        let counts = dataset.graph.compare(Comparison::Greater, weight.node, zero);
        dataset.filter(counts)?;
    }
    Ok(weight.node)
}

impl Classes {
    pub fn new(dataset: &mut Dataset, name: &str, found: &Categories, pos_label: &Value) -> Result<Classes> {
        if found.counts.len() > MOST_CLASSES {
            refuse!(
                "the target \"{name}\" has {} classes, and a classifier takes at most {MOST_CLASSES}",
                found.counts.len()
            );
        }
        let (labels, texts) = (found.values()?, found.texts()?);
        let written = pos_label.as_label();

        let positive = match (&texts[..], written) {
            ([only], _) => refuse!("the target \"{name}\" has only one class, {only}; two or more are needed"),
            ([a, b], Some(written)) => match texts.iter().position(|text| *text == written) {
                None => refuse!("pos_label {pos_label} is not a class of \"{name}\", whose classes are {a} and {b}"),
                position => position,
            },
            ([_, _], None) => Some(found.usual_positive()),
            (_, Some(_)) => refuse!("pos_label needs two classes, but \"{name}\" has {}", texts.len()),
            (_, None) => None,
        };
        Ok(Classes { node: found.positions(&mut dataset.graph), labels, texts, positive })
    }
}

/// Multiplies the rows' weights by those of their classes, and returns each class's total.
pub(crate) fn weigh_classes(
    training: &mut Training,
    classes: &Classes,
    positive_factor: Option<&OptionSpec>,
) -> Result<Vec<f64>> {
    let Training { dataset, options, .. } = training;
    let totals = Design::dense(Vec::new()).group_sums(dataset, classes.node, classes.texts.len(), training.weight)?.0;
    let mut factors = vec![1.0; totals.len()];
    match options.get(&CLASS_WEIGHT) {
        Value::Text(_) => {
            factors = totals.iter().map(|total| totals.iter().sum::<f64>() / totals.len() as f64 / total).collect()
        }
        Value::List(pairs) => {
            for (label, factor) in pairs.iter().filter_map(Value::as_labelled_number) {
                match classes.texts.iter().position(|text| text == label) {
                    Some(class) => factors[class] = factor,
                    None => refuse!("class_weight names '{label}', and the classes are {}", classes.texts.join(", ")),
                }
            }
        }
        _ => {}
    }
    match (classes.positive, positive_factor.and_then(|option| options.number(option)).filter(|&factor| factor != 1.0))
    {
        (Some(class), Some(factor)) => factors[class] *= factor,
        (None, Some(_)) => refuse!("scale_pos_weight needs two classes; use class_weight"),
        _ => {}
    }
    if factors.iter().any(|&factor| factor != 1.0) {
        let factor = dataset.graph.pick(factors.clone(), classes.node);
        let times = |weight| dataset.graph.compute(weight, Arithmetic::Multiply, factor);
        training.weight = Some(training.weight.map_or(factor, times));
    }
    Ok(totals.iter().zip(factors).map(|(total, factor)| total * factor).collect())
}

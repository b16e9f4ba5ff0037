//! Reads the target and the weight, and leaves out the rows that cannot teach anything.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array};
use arrow::datatypes::DataType;
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::{Comparison, NodeId, Op};

use crate::categories::Categories;
use crate::columns::Kind;
use crate::features::{Feature, Source, encode};
use crate::options::Value;
use crate::statistics::moments;
use crate::{Result, refuse};

pub(crate) const MOST_CLASSES: usize = 1000;

pub(crate) enum Target {
    Number(Feature),
    Classes(Classes),
}

pub(crate) struct Classes {
    /// Each row's class, as an Int32 position in `labels`.
    pub node: NodeId,
    /// In ascending order and in the target's own type.
    pub labels: ArrayRef,
    pub texts: Vec<String>,
    /// Only where there are two classes.
    pub positive: Option<usize>,
}

fn keep_present(dataset: &mut Dataset, key: NodeId) -> Result<()> {
    let missing = dataset.graph.add(Op::IsNull, &[key], DataType::Boolean);
    let present = dataset.graph.add(Op::Not, &[missing], DataType::Boolean);
    Ok(dataset.filter(present)?)
}

fn number(dataset: &mut Dataset, source: &Source) -> Result<Feature> {
    Ok(encode(dataset, source, &DataType::Float64, &mut Vec::new())?.remove(0))
}

/// Drops the rows where the target is NULL or NaN.
pub(crate) fn read_numbers(dataset: &mut Dataset, source: &Source) -> Result<Feature> {
    let target = number(dataset, source)?;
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
    let weight = number(dataset, source)?;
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
        let written = match pos_label {
            Value::Null => None,
            Value::Text(text) => Some(text.clone()),
            Value::Float(number) => Some(number.to_string()),
            other => Some(other.to_string()),
        };
        let is_text = Kind::of(labels.data_type()) == Kind::Text;
        let positive = match (&texts[..], written) {
            ([only], _) => refuse!("the target \"{name}\" has only one class, {only}; two or more are needed"),
            ([a, b], Some(written)) => match texts.iter().position(|text| *text == written) {
                None => refuse!("pos_label {pos_label} is not a class of \"{name}\", whose classes are {a} and {b}"),
                position => position,
            },
            ([_, _], None) => Some(usize::from(!(is_text && found.counts[0] < found.counts[1]))),
            (_, Some(_)) => refuse!("pos_label needs two classes, but \"{name}\" has {}", texts.len()),
            (_, None) => None,
        };
        Ok(Classes { node: found.positions(&mut dataset.graph), labels, texts, positive })
    }
}

//! Turns columns of any usable type into features: floats, which may still be missing.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::{cast, kernels::length::length};
use arrow::datatypes::{DataType, Int64Type};
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::{Graph, NodeId, Op, Scale};
use warpframe_kernels::trees::BINS;

use crate::categories::Categories;
use crate::columns::{Kind, real_for, value_type};
use crate::{Result, refuse};

const MOST_CATEGORIES: usize = 100;

#[derive(Clone, Debug)]
pub(crate) struct Feature {
    pub name: Arc<str>,
    pub node: NodeId,
}

impl Feature {
    /// The feature less `mean`, which comes in two parts, with 0 where it is missing.
    pub fn centred(&self, graph: &mut Graph, mean: (f64, f64)) -> NodeId {
        self.scaled(graph, mean.0, 1.0, -mean.1, Some(0.0))
    }

    /// The feature, with `mean` where it is missing.
    pub fn filled(&self, graph: &mut Graph, mean: f64) -> NodeId {
        self.scaled(graph, 0.0, 1.0, 0.0, Some(mean))
    }

    pub fn scaled(&self, graph: &mut Graph, centre: f64, factor: f64, offset: f64, fill: Option<f64>) -> NodeId {
        let scale = Scale { centre, factor, offset, fill, column: self.name.clone() };
        let real = graph.data_type(self.node).clone();
        graph.add(Op::Scale(scale), &[self.node], real)
    }
}

pub(crate) fn nodes(features: &[Feature]) -> Vec<NodeId> {
    features.iter().map(|feature| feature.node).collect()
}

/// The same features as Float64.
pub(crate) fn widened(graph: &mut Graph, features: &[Feature]) -> Vec<Feature> {
    let widen =
        |feature: &Feature| Feature { name: feature.name.clone(), node: graph.cast(feature.node, DataType::Float64) };
    features.iter().map(widen).collect()
}

/// A column that is to become features.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub name: String,
    pub node: NodeId,
    pub categorical: bool,
}

/// The float type that `sources` share.
pub(crate) fn shared_real(graph: &Graph, sources: &[Source]) -> DataType {
    let numeric = sources.iter().filter(|source| !source.categorical);
    real_for(numeric.map(|source| graph.data_type(source.node)))
}

/// The features of one column, of type `real`.
pub(crate) fn encode(
    dataset: &mut Dataset,
    source: &Source,
    real: &DataType,
    warnings: &mut Vec<String>,
) -> Result<Vec<Feature>> {
    let data_type = dataset.graph.data_type(source.node).clone();
    let name: Arc<str> = source.name.as_str().into();
    let value = match Kind::of(&data_type) {
        _ if source.categorical => return one_hot(dataset, source, real, warnings),
        Kind::Vector => {
            let width = list_width(dataset, source)?;
            let element = |index| {
                let column = name.clone();
                let op = Op::Element { index, width, column };
                Feature {
                    name: format!("{name}[{}]", index + 1).into(),
                    node: dataset.graph.add(op, &[source.node], real.clone()),
                }
            };
            return Ok((0..width).map(element).collect());
        }
        Kind::Time => {
            let time = dataset.graph.cast(source.node, value_type(&data_type).clone());
            dataset.graph.add(Op::Seconds, &[time], DataType::Float64)
        }
        _ => source.node,
    };
    let node = dataset.graph.cast(value, real.clone());
    Ok(vec![Feature { name, node }])
}

/// The length of the column's first list. The others must agree when they are read.
fn list_width(dataset: &Dataset, source: &Source) -> Result<usize> {
    let mut rows = 0..0;
    while rows.end < dataset.rows() {
        rows = rows.end..(16 * rows.end + 1).min(dataset.rows());
        let lists = dataset.fetch(&[source.node], &rows.clone().collect::<Vec<_>>())?;
        let lengths = cast(&length(&lists[0])?, &DataType::Int64)?;
        match lengths.as_primitive::<Int64Type>().iter().flatten().next() {
            Some(0) => refuse!("column \"{}\" has an empty list", source.name),
            Some(width) => return Ok(width as usize),
            None => {}
        }
    }
    refuse!("column \"{}\" has only NULLs, so the length of its lists is unknown", source.name)
}

/// A categorical column as one feature of type `real`, and how many of its values have their own number.
pub(crate) fn numbered_categories(
    dataset: &mut Dataset,
    source: &Source,
    real: &DataType,
    warnings: &mut Vec<String>,
) -> Result<(Feature, usize)> {
    // One bin is for the other values, and one for NULL.
    let (categories, _) = commonest(dataset, source, BINS - 2, warnings)?;
    let positions = categories.positions(&mut dataset.graph);
    Ok((
        Feature { name: source.name.as_str().into(), node: dataset.graph.cast(positions, real.clone()) },
        categories.counts.len(),
    ))
}

/// The `most` commonest values, and how many distinct ones there are.
fn commonest(
    dataset: &mut Dataset,
    source: &Source,
    most: usize,
    warnings: &mut Vec<String>,
) -> Result<(Categories, usize)> {
    let mut categories = Categories::count(dataset, source.node)?;
    let distinct = categories.counts.len();
    categories.keep_commonest(most);
    let covered = categories.counts.iter().sum::<u64>() + categories.nulls;
    if 2 * covered < dataset.rows() as u64 {
        warnings.push(format!(
            "column \"{}\" has {distinct} distinct values, and most rows have none of the {most} commonest; consider leaving it out",
            source.name
        ));
    }
    Ok((categories, distinct))
}

fn one_hot(
    dataset: &mut Dataset,
    source: &Source,
    real: &DataType,
    warnings: &mut Vec<String>,
) -> Result<Vec<Feature>> {
    let (categories, distinct) = commonest(dataset, source, MOST_CATEGORIES, warnings)?;
    let mut levels: Vec<(String, Option<i32>)> = categories.texts()?.into_iter().zip((0..).map(Some)).collect();
    if distinct > MOST_CATEGORIES {
        levels.push(("(other)".into(), Some(MOST_CATEGORIES as i32)));
    }
    if categories.nulls > 0 {
        levels.push(("(null)".into(), None));
    }
    let positions = categories.positions(&mut dataset.graph);
    let indicator = |(text, which)| Feature {
        name: format!("{}={text}", source.name).into(),
        node: dataset.graph.add(Op::Indicator(which), &[positions], real.clone()),
    };
    Ok(levels.into_iter().map(indicator).collect())
}

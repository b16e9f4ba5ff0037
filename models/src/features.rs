//! Turns columns of any usable type into features: floats, which may still be missing.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::{cast, kernels::length::length};
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::{Graph, NodeId, Op, Scale};
use warpframe_kernels::sparse::{Sparse, sparse_type};
use warpframe_kernels::trees::BINS;

use crate::categories::Categories;
use crate::columns::{Kind, real_for, value_type};
use crate::statistics::moments;
use crate::{Result, refuse};

const MOST_CATEGORIES: usize = 100;
const MOST_SPARSE_WIDTH: usize = 1 << 26;
const LEAST_SHARD_ROWS: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) struct Feature {
    pub name: Arc<str>,
    pub node: NodeId,
}

impl Feature {
    /// The feature as it is, with an error for infinity.
    pub fn checked(&self, graph: &mut Graph) -> NodeId {
        self.scaled(graph, 0.0, 1.0, 0.0, None)
    }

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

/// The values of a numeric node without NULLs, on the host.
pub(crate) fn numbers(dataset: &mut Dataset, node: NodeId) -> Result<Vec<f64>> {
    let node = dataset.graph.cast(node, DataType::Float64);
    Ok(dataset.collect(&[node])?[0].as_primitive::<Float64Type>().values().to_vec())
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

/// A column of single numbers or times as a feature of type `real`.
pub(crate) fn single(graph: &mut Graph, source: &Source, real: &DataType) -> Feature {
    let (mut value, data_type) = (source.node, graph.data_type(source.node).clone());
    if Kind::of(&data_type) == Kind::Time {
        let time = graph.cast(value, value_type(&data_type).clone());
        value = graph.add(Op::Seconds, &[time], DataType::Float64);
    }
    Feature { name: source.name.as_str().into(), node: graph.cast(value, real.clone()) }
}

/// The features of one column, of type `real`. `parts` name a list's places, if a step made it.
pub(crate) fn encode(
    dataset: &mut Dataset,
    (source, parts): (&Source, Option<&[String]>),
    real: &DataType,
    warnings: &mut Vec<String>,
) -> Result<Vec<Feature>> {
    let (column, node) = (Arc::<str>::from(source.name.as_str()), dataset.graph[source.node].clone());
    let (ops, from): (Vec<Op>, _) = match (Kind::of(&node.data_type), node.op) {
        _ if source.categorical => return one_hot(dataset, source, real, warnings),
        (_, Op::OneHot(width)) => ((0..width as i32).map(|which| Op::Indicator(Some(which))).collect(), node.args[0]),
        (Kind::Vector, _) => {
            let width = parts.map_or_else(|| list_width(dataset, source), |parts| Ok(parts.len()))?;
            // Each feature will be an array of its own in each shard.
            dataset.enlarge_shards(LEAST_SHARD_ROWS)?;
            ((0..width).map(|index| Op::Element { index, width, column: column.clone() }).collect(), source.node)
        }
        _ => return Ok(vec![single(&mut dataset.graph, source, real)]),
    };
    let feature = |(index, op)| Feature {
        name: parts
            .map_or_else(|| format!("{column}[{}]", index + 1), |parts| format!("{column}={}", parts[index]))
            .into(),
        node: dataset.graph.add(op, &[from], real.clone()),
    };
    Ok(ops.into_iter().enumerate().map(feature).collect())
}

#[derive(Clone, Debug)]
pub(crate) struct SparseFeature {
    pub name: Arc<str>,
    pub node: NodeId,
    pub width: usize,
    /// Its least value, or 0.
    pub least: f64,
}

impl SparseFeature {
    /// Keeps the column, and checks its entries.
    pub fn measure(dataset: &mut Dataset, source: &Source) -> Result<SparseFeature> {
        let (name, node) = (Arc::<str>::from(source.name.as_str()), dataset.graph.cast(source.node, sparse_type()));
        let known = match &dataset.graph[node].op {
            Op::Terms(terms) => terms.width(),
            Op::OneHot(width) => *width,
            _ => 0,
        };
        dataset.keep(&[node])?;
        let found = dataset.scratch(|dataset| {
            let extent = dataset.graph.outputs(Op::Sparse(Arc::new(Sparse::Extent)), &[node]);
            moments(dataset, &Vec::from_iter(extent.into_iter().map(|node| Feature { name: name.clone(), node })), None)
        })?;
        if found[2].missing > 0 {
            refuse!("the sparse column \"{name}\" has a value that is NaN");
        } else if found[0].max > MOST_SPARSE_WIDTH as f64 {
            refuse!("the sparse column \"{name}\" has an index that is not from 0 to {}", MOST_SPARSE_WIDTH - 1);
        }
        Ok(SparseFeature { name, node, width: known.max(found[0].max as usize).max(1), least: found[1].min })
    }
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

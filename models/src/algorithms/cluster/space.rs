//! The rows as points, and their distances from centres.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::program::{Dense, DenseKind, Graph, NodeId, Op};
use warpframe_kernels::sparse::{Sparse, SparseRows};

use crate::Result;
use crate::design::Design;
use crate::linalg::dot;

pub(super) type Centre = Vec<f64>;

#[derive(Clone)]
pub(super) struct Space {
    /// The dense features are centred, and Float64 if there are sparse ones.
    pub design: Design,
    /// With sparse columns, a distance comes from products and from these sums of each row's squares.
    pub squares: Vec<NodeId>,
}

pub(super) fn floats(array: &ArrayRef) -> Result<Vec<f64>> {
    Ok(cast(array, &DataType::Float64)?.as_primitive::<Float64Type>().values().to_vec())
}

/// The greatest of some floats, none of which is NULL or NaN.
pub(super) fn greatest(graph: &mut Graph, values: &[NodeId]) -> NodeId {
    let real = graph.data_type(values[0]).clone();
    let negated = Vec::from_iter(values.iter().map(|&value| graph.add(Op::Negate, &[value], real.clone())));
    let least = negated[1..].iter().fold(negated[0], |least, &next| graph.add(Op::Least, &[least, next], real.clone()));
    graph.add(Op::Negate, &[least], real)
}

impl Space {
    pub fn new(graph: &mut Graph, design: Design) -> Space {
        let mut squares = Vec::from_iter(
            design.sparse.iter().map(|column| graph.outputs(Op::Sparse(Arc::new(Sparse::Extent)), &[column.node])[2]),
        );
        if !squares.is_empty() && !design.dense.is_empty() {
            squares.extend(
                graph.dense(Dense::unbiased(DenseKind::Distances, vec![vec![0.0; design.dense.len()]]), &design.dense),
            );
        }
        Space { design, squares }
    }

    pub fn real(&self, graph: &Graph) -> DataType {
        if self.design.is_single(graph) { DataType::Float32 } else { DataType::Float64 }
    }

    /// Minus each squared distance, then the position of the nearest centre.
    fn closeness(&self, graph: &mut Graph, centres: &[Centre]) -> Vec<NodeId> {
        let row = |centre: &Centre| self.squares.iter().map(|_| -1.0).chain(centre.iter().map(|x| 2.0 * x)).collect();
        let (rows, bias) =
            centres.iter().map(|centre| (row(centre), -dot(centre, centre))).unzip::<_, _, Vec<Vec<f64>>, _>();
        Design::new([&self.squares[..], &self.design.dense].concat(), &self.design.sparse)
            .outputs(graph, Dense { kind: DenseKind::Greatest, rows, bias })
    }

    /// Each row's squared distance from each centre.
    pub fn distances(&self, graph: &mut Graph, centres: &[Centre]) -> Vec<NodeId> {
        if self.squares.is_empty() {
            return graph.dense(Dense::unbiased(DenseKind::Distances, centres.to_vec()), &self.design.dense);
        }
        self.closeness(graph, centres)[..centres.len()]
            .iter()
            .map(|&closeness| graph.call("abs", &[closeness]))
            .collect()
    }

    /// The position of the nearest centre, and the squared distance from it.
    pub fn nearest(&self, graph: &mut Graph, centres: &[Centre]) -> [NodeId; 2] {
        if self.squares.is_empty() {
            let nearest = graph.dense(Dense::unbiased(DenseKind::Nearest, centres.to_vec()), &self.design.dense);
            return [nearest[0], nearest[1]];
        }
        let closeness = self.closeness(graph, centres);
        let closest = greatest(graph, &closeness[..centres.len()]);
        [closeness[centres.len()], graph.call("abs", &[closest])]
    }

    pub fn points_at(&self, dataset: &Dataset, mut rows: Vec<usize>) -> Result<Vec<Centre>> {
        rows.sort_unstable();
        let (columns, mut points) =
            (dataset.fetch(&self.design.nodes(), &rows)?, vec![vec![0.0; self.design.width()]; rows.len()]);
        let mut first = self.design.dense.len();
        for (at, column) in columns[..first].iter().enumerate() {
            points.iter_mut().zip(floats(column)?).for_each(|(point, x)| point[at] = x);
        }
        for (column, feature) in columns[first..].iter().zip(&self.design.sparse) {
            let entries = SparseRows::of(column)?;
            points
                .iter_mut()
                .enumerate()
                .for_each(|(row, point)| entries.row(row).for_each(|(index, value)| point[first + index] += value));
            first += feature.width;
        }
        Ok(points)
    }
}

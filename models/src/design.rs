//! A solver's matrix of features, some of them in dense columns and some in sparse ones. Its numbers
//! are laid out as the features are: the dense ones, then each sparse column's indices.

use std::sync::Arc;

use arrow::datatypes::DataType::{Float32, Float64, Int32};
use warpframe_kernels::dataset::Dataset;
use warpframe_kernels::passes::{GroupSums, LinearLoss, Loss};
use warpframe_kernels::program::{Dense, DenseKind, Graph, NodeId, Op};
use warpframe_kernels::sparse::{Reading, Sparse, SparseInput};

use crate::Result;
use crate::features::SparseFeature;

#[derive(Clone)]
pub(crate) struct Design {
    /// Finite floats of one width, without NULLs.
    pub dense: Vec<NodeId>,
    pub sparse: Vec<SparseFeature>,
    pub reading: Reading,
}

/// A loss over a dataset, ready to be measured again and again.
pub(crate) struct Objective<'a> {
    design: &'a Design,
    pub pass: LinearLoss,
}

impl Design {
    pub fn new(dense: Vec<NodeId>, sparse: &[SparseFeature]) -> Design {
        Design { dense, sparse: sparse.to_vec(), reading: Reading::Value }
    }

    pub fn dense(dense: Vec<NodeId>) -> Design {
        Design::new(dense, &[])
    }

    pub fn width(&self) -> usize {
        self.dense.len() + self.sparse.iter().map(|column| column.width).sum::<usize>()
    }

    pub fn nodes(&self) -> Vec<NodeId> {
        self.dense.iter().copied().chain(self.sparse.iter().map(|column| column.node)).collect()
    }

    fn sparse_inputs(&self, dataset: &mut Dataset) -> Result<Vec<SparseInput>> {
        let input = |own: &SparseFeature| {
            Ok(SparseInput { column: dataset.column(own.node)?, width: own.width, reading: self.reading })
        };
        self.sparse.iter().map(input).collect()
    }

    /// For each sparse column, each index's number from each of `rows`.
    fn sparse_matrices(&self, rows: &[&[f64]]) -> Vec<Vec<f64>> {
        let mut first = self.dense.len();
        let matrix = |column: &SparseFeature| {
            first += column.width;
            let mut matrix = vec![0.0; column.width * rows.len()];
            for (at, row) in rows.iter().enumerate() {
                matrix[at..]
                    .iter_mut()
                    .step_by(rows.len())
                    .zip(&row[first - column.width..])
                    .for_each(|(to, &number)| *to = number);
            }
            matrix
        };
        self.sparse.iter().map(matrix).collect()
    }

    /// Each group's weight, and its weighted sum of each feature. `groups` is an Int32 below `count`.
    pub fn group_sums(
        &self,
        dataset: &mut Dataset,
        groups: NodeId,
        count: usize,
        weight: Option<NodeId>,
    ) -> Result<(Vec<f64>, Vec<Vec<f64>>)> {
        let (groups, sparse) = (dataset.column(groups)?, self.sparse_inputs(dataset)?);
        let pass = GroupSums { features: dataset.features(&self.dense, weight)?, sparse, groups, count };
        let totals = dataset.run(&pass)?;
        let of = |group: usize| {
            let sparse = totals.sparse.iter().flat_map(|sums| sums[group..].iter().step_by(count));
            totals.features.iter().map(|sums| &sums[group]).chain(sparse).copied().collect()
        };
        let sums = (0..count).map(of).collect();
        Ok((totals.weights, sums))
    }

    /// The weighted mean of each sparse index's values, as `reading` has them.
    pub fn sparse_means(&self, dataset: &mut Dataset, reading: Reading, weight: Option<NodeId>) -> Result<Vec<f64>> {
        if self.sparse.is_empty() {
            return Ok(Vec::new());
        }
        let design = Design { dense: Vec::new(), sparse: self.sparse.clone(), reading };
        dataset.keep(&design.nodes())?;
        weight.map(|weight| dataset.keep(&[weight])).transpose()?;
        let (weights, sums) = dataset.scratch(|dataset| {
            let only = dataset.graph.number(0.0, &Int32);
            design.group_sums(dataset, only, 1, weight)
        })?;
        Ok(sums[0].iter().map(|sum| sum / weights[0]).collect())
    }

    pub fn objective(
        &self,
        dataset: &mut Dataset,
        loss: Loss,
        targets: NodeId,
        weight: Option<NodeId>,
    ) -> Result<Objective<'_>> {
        // The kernel wants at least one dense feature.
        let dense = if self.dense.is_empty() { vec![dataset.graph.number(0.0, &Float64)] } else { self.dense.clone() };
        let sparse = self.sparse_inputs(dataset)?.into_iter().map(|input| (input, Vec::new())).collect();
        let (targets, margins) = (dataset.column(targets)?, Dense::unbiased(DenseKind::Linear, Vec::new()));
        Ok(Objective {
            design: self,
            pass: LinearLoss { features: dataset.features(&dense, weight)?, targets, loss, margins, sparse },
        })
    }

    /// The outputs of a dense operation on the rows' products with the features.
    pub fn outputs(&self, graph: &mut Graph, Dense { kind, mut rows, bias }: Dense) -> Vec<NodeId> {
        let (mut inputs, count) = (self.dense.clone(), rows.len());
        let real = self.dense.first().map_or(Float64, |&first| graph.data_type(first).clone());
        let matrices = self.sparse_matrices(&Vec::from_iter(rows.iter().map(Vec::as_slice)));
        rows.iter_mut().for_each(|row| row.truncate(self.dense.len()));
        for (column, matrix) in self.sparse.iter().zip(matrices) {
            let product = Sparse::Product { reading: self.reading, outputs: count, matrix };
            inputs.extend(
                graph
                    .outputs(Op::Sparse(Arc::new(product)), &[column.node])
                    .into_iter()
                    .map(|sum| graph.cast(sum, real.clone())),
            );
            rows.iter_mut().enumerate().for_each(|(own, row)| row.extend((0..count).map(|at| f64::from(at == own))));
        }
        graph.dense(Dense { kind, rows, bias }, &inputs)
    }

    /// Whether the dense features are computed in Float32.
    pub fn is_single(&self, graph: &Graph) -> bool {
        self.dense.first().is_some_and(|&first| *graph.data_type(first) == Float32)
    }
}

impl Objective<'_> {
    /// The summed loss and its gradient. `numbers` has each margin's bias and then its weights.
    pub fn at(&mut self, dataset: &mut Dataset, numbers: &[f64]) -> Result<(f64, Vec<f64>)> {
        let (own, margins) = (self.design.dense.len(), numbers.chunks(self.design.width() + 1));
        let rows = Vec::from_iter(margins.clone().map(|margin| &margin[1..]));
        self.pass.margins.bias = margins.map(|margin| margin[0]).collect();
        self.pass.margins.rows =
            rows.iter().map(|row| if own == 0 { vec![0.0] } else { row[..own].to_vec() }).collect();
        self.pass
            .sparse
            .iter_mut()
            .zip(self.design.sparse_matrices(&rows))
            .for_each(|(sparse, matrix)| sparse.1 = matrix);
        let (slope, mut gradient) = (dataset.run(&self.pass)?, Vec::with_capacity(numbers.len()));
        for (margin, dense) in slope.gradient.chunks(own.max(1) + 1).enumerate() {
            gradient.extend(&dense[..=own]);
            slope.sparse.iter().for_each(|sums| gradient.extend(sums[margin..].iter().step_by(rows.len())));
        }
        Ok((slope.loss, gradient))
    }
}

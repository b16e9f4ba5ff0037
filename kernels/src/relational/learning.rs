//! What solvers borrow from grouping and sorting.

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::DataType::{Float64, UInt32};
use arrow::datatypes::Float64Type;

use super::accumulate::{Fold, Grouping};
use super::sheet::Sheet;
use super::{Site, sort};
use crate::column::{Batch, DeviceColumn, Indices};
use crate::gpu::Gpu;
use crate::passes::Features;
use crate::program::{Arithmetic, NodeId};
use crate::{Device, Result};

pub(super) fn as_floats(site: Site, columns: Vec<DeviceColumn>, rows: usize) -> Result<Vec<Vec<f64>>> {
    let arrays = Batch { rows, columns: columns.into_iter().map(Into::into).collect() }.download(site.gpu)?.arrays()?;
    arrays.iter().map(|array| Ok(cast(array, &Float64)?.as_primitive::<Float64Type>().values().to_vec())).collect()
}

/// For each feature its weighted sum in each group, and last the groups' weights.
pub(crate) fn sums_by_number(
    site: Site,
    features: &Features,
    batch: &Batch,
    numbers: &DeviceColumn,
    count: usize,
) -> Result<Vec<Vec<f64>>> {
    let mut rows = Sheet { graph: features.program.graph.clone(), batch: batch.clone() };
    let weight = features.weight.map(|column| rows.graph.input(column, Float64));
    let weighted = |&feature: &NodeId| match weight {
        Some(weight) => rows.compute(weight, Arithmetic::Multiply, feature),
        None => rows.graph.cast(feature, Float64),
    };
    let terms: Vec<NodeId> = features.program.outputs.iter().map(weighted).collect();
    let mut folds = Vec::from_iter(terms.into_iter().chain(weight).map(|term| (term, Fold::Sum(Float64))));
    folds.extend(weight.is_none().then(|| (rows.integer(1), Fold::Count)));
    let numbers = Some(Indices { column: DeviceColumn { data_type: UInt32, ..numbers.clone() }, count: batch.rows });
    as_floats(site, Grouping { mask: None, numbers, count }.fold(site, &rows, &folds)?, count)
}

/// The rows in ascending order, with NULLs last. Equal ones stay in their own.
pub(crate) fn ascending(gpu: &Gpu, key: DeviceColumn, rows: usize) -> Result<Indices> {
    sort::order(gpu, vec![(key, SortOptions { descending: false, nulls_first: false })], rows)
}

/// The values that would be at these positions if the one column were sorted, with NULLs last.
pub(crate) fn values_by_rank(site: Site, column: &Batch, ranks: Vec<u32>) -> Result<ArrayRef> {
    let (device, key) = (Device::Gpu(site.gpu.clone()), column.columns[0].device()?.clone());
    let order = ascending(site.gpu, key, column.rows)?;
    let rows = Batch { rows: column.rows, columns: vec![order.column.into()] }.take(&device, ranks)?;
    let rows = Indices { column: rows.columns[0].device()?.clone(), count: rows.rows };
    Ok(rows.of(site.gpu, column.columns.clone())?.fetch(&device)?.remove(0))
}

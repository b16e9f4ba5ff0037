//! ORDER BY, with or without a LIMIT. Equal rows keep their order.

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;

use super::groups::Groups;
use super::keys::{Keys, SortKey};
use super::{Site, radix};
use crate::Result;
use crate::column::{Batch, DeviceColumn, Indices};
use crate::gpu::{Gpu, Source, source};
use crate::program::{Program, is_text};

const SOURCE: Source = source!("sort.cu");
/// Up to this many rows, merging takes fewer launches than a radix sort.
const FEW_ROWS: usize = 1 << 12;
/// The first rows are picked before they are sorted, if they are fewer than one in so many.
const LEAST_SELECTIVITY: usize = 64;

pub(super) type Ordered = Vec<(DeviceColumn, SortOptions)>;

#[derive(Clone, Debug)]
pub struct Sort {
    pub values: Program,
    pub keys: Vec<SortKey>,
    pub limit: Option<usize>,
}

pub(super) fn with_options(columns: &[DeviceColumn], keys: &[SortKey]) -> Ordered {
    keys.iter().map(|key| (columns[key.output].clone(), key.options)).collect()
}

fn merged(gpu: &Gpu, keys: &Keys, rows: usize) -> Result<Indices> {
    let (mut order, mut next) = (Indices::runs(gpu, 0, rows, 1, 1)?, Indices::allocate(gpu, rows, false)?);
    for level in 0..rows.next_power_of_two().ilog2() {
        // SAFETY: both lists, and the keys, have `rows`.
        unsafe {
            gpu.for_each(SOURCE, c"merge_runs", rows, &[keys.address(), 1 << level, order.address(), next.address()])?
        };
        std::mem::swap(&mut order, &mut next);
    }
    Ok(order)
}

/// Numbers that sort as the strings do. Only the distinct ones are compared.
fn ranks(gpu: &Gpu, texts: DeviceColumn, rows: usize) -> Result<DeviceColumn> {
    let Groups { numbers, firsts } = Groups::new(gpu, std::slice::from_ref(&texts), rows, None)?;
    let order = merged(gpu, &Keys::new(gpu, &[firsts.of_column(gpu, &texts)?])?, firsts.count)?;
    let ranks = Indices::allocate(gpu, order.count, false)?;
    // SAFETY: the order lists each group once.
    unsafe { gpu.for_each(SOURCE, c"rank_rows", order.count, &[order.address(), ranks.address()])? };
    Ok(DeviceColumn { validity: texts.validity, ..numbers.of_column(gpu, &ranks.column)? })
}

pub(super) fn order(gpu: &Gpu, columns: Ordered, rows: usize) -> Result<Indices> {
    if rows <= FEW_ROWS {
        return merged(gpu, &Keys::ordered(gpu, columns)?, rows);
    }
    let fixed = |(column, options): (DeviceColumn, _)| {
        Ok((if is_text(&column.data_type) { ranks(gpu, column, rows)? } else { column }, options))
    };
    radix::order(gpu, &Keys::ordered(gpu, columns.into_iter().map(fixed).collect::<Result<_>>()?)?, rows)
}

/// Some rows, which are listed in ascending order, in the order of the columns.
fn order_of_some(gpu: &Gpu, columns: &Ordered, rows: &Indices) -> Result<Indices> {
    let some = columns.iter().map(|(column, options)| Ok((rows.of_column(gpu, column)?, *options)));
    order(gpu, some.collect::<Result<_>>()?, rows.count)?.of_indices(gpu, rows)
}

/// An order that starts with the first `limit` rows. None of them is after the last of a sample's first.
fn leading(gpu: &Gpu, columns: Ordered, rows: usize, limit: usize) -> Result<Indices> {
    let period = (rows / limit).isqrt();
    let sample = order_of_some(gpu, &columns, &Indices::runs(gpu, 0, rows / period, 1, period)?)?;
    let (keys, marks) =
        (Keys::ordered(gpu, columns.clone())?, DeviceColumn::allocate(gpu, &DataType::Boolean, rows, false)?);
    let arguments = [keys.address(), sample.address(), limit as u64 - 1, marks.values.address()];
    // SAFETY: the sample has more than `limit` rows, and the marks have `rows`.
    unsafe { gpu.for_each(SOURCE, c"mark_leading", rows, &arguments)? };
    order_of_some(gpu, &columns, &Indices::where_true(gpu, &marks, rows)?)
}

impl Sort {
    pub fn run(&self, site: Site, batch: Batch) -> Result<Batch> {
        let (columns, rows) = (with_options(&site.run(&self.values, &batch)?, &self.keys), batch.rows);
        let count = self.limit.map_or(rows, |limit| limit.min(rows));
        let order = match rows > FEW_ROWS && (1..rows / LEAST_SELECTIVITY).contains(&count) {
            true => leading(site.gpu, columns, rows, count)?,
            false => order(site.gpu, columns, rows)?,
        };
        Indices { count, ..order }.of(site.gpu, batch.columns)
    }
}

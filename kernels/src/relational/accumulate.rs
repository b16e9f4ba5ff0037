//! Runs accumulate.cu.

use arrow::datatypes::DataType;

use super::Site;
use super::sheet::Sheet;
use crate::Result;
use crate::column::{DeviceColumn, Indices, device_bits};
use crate::gpu::{Grid, Source, source};
use crate::program::NodeId;
use crate::program::loader::Loader;

const RESULTS: Source = source!("results.cu");
const THREADS: usize = 256;
const CELLS: usize = 2048;
/// A block's rows. With shared memory it takes more, so that clearing and flushing that is little of its work.
const BLOCK_ROWS: usize = 1 << 12;
const MOST_SHARED_BLOCK_ROWS: usize = 1 << 16;

/// What to find of a node's values that are not NULL. A group without any gets 0 for a sum, and anything for an extreme.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Fold {
    Count,
    /// Of this type, which wraps if it is an integer. Floats are Float64.
    Sum(DataType),
    /// Of values of 32 or 64 bits.
    Most,
    Least,
}

/// As in accumulate.cu.
#[derive(Clone, Copy)]
enum Kind {
    Count,
    Sum,
    FloatSum,
    Size,
    Most,
    Least,
}

/// Which group each row counts for.
pub(super) struct Grouping {
    /// A row that is false in it counts for none. It has no NULLs.
    pub mask: Option<DeviceColumn>,
    /// Without them there is one group.
    pub numbers: Option<Indices>,
    pub count: usize,
}

impl Grouping {
    pub fn whole() -> Grouping {
        Grouping { mask: None, numbers: None, count: 1 }
    }

    /// Each entry is a node and its `Accumulator`.
    fn launch(&self, site: Site, rows: &Sheet, entries: Vec<(NodeId, [u64; 4])>) -> Result<()> {
        if entries.is_empty() || self.count == 0 {
            return Ok(());
        }
        let (nodes, accumulators): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        let (program, accumulators) = (rows.graph.program(&nodes), site.gpu.put(&accumulators)?);
        let loader = Loader::new(site.gpu, site.functions, &program, &rows.batch)?;
        let copies = (CELLS / self.count).checked_ilog2().map_or(0, |power| 1 << power.min(5));
        let share = (loader.rows() * nodes.len() / (8 * site.gpu.properties().multiprocessors)).next_power_of_two();
        let block_rows = if copies > 0 { share.clamp(BLOCK_ROWS, MOST_SHARED_BLOCK_ROWS) } else { BLOCK_ROWS };
        let (mask, numbers) = (
            self.mask.as_ref().map_or(0, |mask| mask.values.address()),
            self.numbers.as_ref().map_or(0, Indices::address),
        );
        let arguments = [accumulators.address(), mask, numbers, self.count as u64, copies, block_rows as u64];
        let grid = Grid::new(loader.rows().div_ceil(block_rows) * nodes.len(), THREADS);
        // SAFETY: the mask and the numbers have the sheet's rows, and each accumulator has a result for each group.
        unsafe {
            loader.launch(
                loader.kernel(source!("accumulate.cu"), "", c"accumulate")?,
                grid,
                &loader.whole(),
                &arguments,
            )
        }
    }

    /// A column for each fold, with a row for each group. It takes one pass, and a second for sums of floats.
    pub fn fold(&self, site: Site, rows: &Sheet, folds: &[(NodeId, Fold)]) -> Result<Vec<DeviceColumn>> {
        let (gpu, mut passes, mut results) = (site.gpu, [Vec::new(), Vec::new()], Vec::new());
        for (node, fold) in folds {
            let (kind, data_type) = match fold {
                Fold::Count => (Kind::Count, &DataType::Int64),
                Fold::Sum(DataType::Float64) => (Kind::Size, &DataType::Int64),
                Fold::Sum(data_type) => (Kind::Sum, data_type),
                Fold::Most => (Kind::Most, &DataType::Int64),
                Fold::Least => (Kind::Least, &DataType::Int64),
            };
            let result = DeviceColumn::zeros(gpu, data_type, self.count, false)?;
            passes[0].push((*node, [kind as u64, (result.bits == 128).into(), result.values.address(), 0]));
            let units = matches!(kind, Kind::Size).then(|| gpu.allocate_filled(16 * self.count, 0)).transpose()?;
            passes[1].extend(
                units.iter().map(|units| (*node, [Kind::FloatSum as u64, 1, units.address(), result.values.address()])),
            );
            results.push((result, units));
        }
        passes.into_iter().try_for_each(|entries| self.launch(site, rows, entries))?;

        let finish =
            |((result, units), (node, fold)): ((DeviceColumn, Option<crate::gpu::Buffer>), &(NodeId, Fold))| {
                let data_type = rows.graph.data_type(*node);
                let (name, arguments) = match (fold, &units) {
                    (_, Some(units)) => (c"float_sums", vec![units.address()]),
                    (Fold::Most | Fold::Least, _) => {
                        let (flip, bits) =
                            (if *fold == Fold::Least { u64::MAX } else { 0 }, device_bits(data_type).unwrap_or(0));
                        (
                            c"extremes",
                            vec![
                                flip,
                                (!data_type.is_unsigned_integer()).into(),
                                data_type.is_floating().into(),
                                bits as u64,
                            ],
                        )
                    }
                    _ => return Ok(result),
                };
                let values = DeviceColumn::allocate(gpu, data_type, self.count, false)?;
                let arguments = [&[result.values.address()], &arguments[..], &[values.values.address()]].concat();
                // SAFETY: each buffer has a value for each group.
                unsafe { gpu.for_each(RESULTS, name, self.count, &arguments) }.map(|()| values)
            };
        results.into_iter().zip(folds).map(finish).collect()
    }
}

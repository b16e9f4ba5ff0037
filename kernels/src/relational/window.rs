//! Window functions that share a PARTITION BY and an ORDER BY. The rows come out in that order.

use arrow::datatypes::DataType;

use super::keys::{Keys, SortKey};
use super::sheet::Sheet;
use super::{Function, Site, frames, sort};
use crate::Result;
use crate::column::{Batch, DeviceColumn, Indices, MOST_BATCH_ROWS};
use crate::gpu::{Buffer, Gpu, Source, source};
use crate::program::{Op, Program};

const SOURCE: Source = source!("window.cu");

/// One end of a frame. An offset is negative for what comes before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
    Rows(i64),
    /// The first or the last of the rows that tie with this one.
    Peers,
    /// By the one key of the order, which is an integer, a date or a timestamp.
    Values(i64),
}

pub type Frame = [Bound; 2];

/// Arguments are outputs of the window's program.
#[derive(Clone, Debug)]
pub enum WindowFunction {
    RowNumber,
    Rank,
    DenseRank,
    /// The value of the row that is `offset` on, or else the other one.
    Shift {
        value: usize,
        offset: i64,
        otherwise: usize,
    },
    /// The value is Int64, UInt64, Float64 or a decimal, but for `Least` and `Most`.
    Fold {
        function: Function,
        value: usize,
        frame: Frame,
        returns: DataType,
    },
}

/// It adds a column for each function.
#[derive(Clone, Debug)]
pub struct Window {
    pub values: Program,
    /// The first `partition_keys` of them are those of PARTITION BY.
    pub keys: Vec<SortKey>,
    pub partition_keys: usize,
    pub functions: Vec<WindowFunction>,
}

/// No offset beyond this reaches another row.
fn within_reach(rows: i64) -> u64 {
    rows.clamp(-(MOST_BATCH_ROWS as i64), MOST_BATCH_ROWS as i64) as u64
}

impl Bound {
    fn words(self) -> [u64; 2] {
        match self {
            Bound::Rows(offset) => [0, within_reach(offset)],
            Bound::Peers => [1, 0],
            Bound::Values(offset) => [2, offset as u64],
        }
    }
}

impl WindowFunction {
    fn needs_peers(&self) -> bool {
        match self {
            WindowFunction::Fold { frame, .. } => frame.iter().any(|bound| !matches!(bound, Bound::Rows(_))),
            other => matches!(other, WindowFunction::Rank | WindowFunction::DenseRank),
        }
    }
}

/// Where the keys change.
fn starts(gpu: &Gpu, keys: sort::Ordered, rows: usize) -> Result<Indices> {
    let (keys, marks) = (Keys::ordered(gpu, keys)?, DeviceColumn::allocate(gpu, &DataType::Boolean, rows, false)?);
    // SAFETY: the keys and the marks have `rows`.
    unsafe { gpu.for_each(SOURCE, c"mark_starts", rows, &[keys.address(), marks.values.address()])? };
    Indices::where_true(gpu, &marks, rows)
}

impl Window {
    pub fn run(&self, site: Site, mut batch: Batch) -> Result<Batch> {
        let (gpu, rows) = (site.gpu, batch.rows);
        if !self.keys.is_empty() {
            let keys =
                self.values.graph.program(&Vec::from_iter(self.keys.iter().map(|key| self.values.outputs[key.output])));
            let keys = site.run(&keys, &batch)?.into_iter().zip(self.keys.iter().map(|key| key.options));
            batch = sort::order(gpu, keys.collect(), rows)?.of(gpu, batch.columns)?;
        }
        let values = site.run(&self.values, &batch)?;
        let keys = sort::with_options(&values, &self.keys);
        let partitions = starts(gpu, keys[..self.partition_keys].to_vec(), rows)?;
        let peers = self
            .functions
            .iter()
            .any(WindowFunction::needs_peers)
            .then(|| starts(gpu, keys.clone(), rows))
            .transpose()?;
        let runs = gpu.put(
            &[&partitions, peers.as_ref().unwrap_or(&partitions)].map(|runs| [runs.address(), runs.count as u64]),
        )?;
        let (order, mut last_frames) =
            (Keys::ordered(gpu, keys[self.partition_keys..].to_vec())?, None::<(Frame, Buffer)>);

        for function in &self.functions {
            let numbers = |numbering: u64| {
                let numbers = DeviceColumn::allocate(gpu, &DataType::UInt64, rows, false)?;
                // SAFETY: the runs are of these rows, and each has its number.
                unsafe {
                    gpu.for_each(SOURCE, c"number_rows", rows, &[runs.address(), numbering, numbers.values.address()])
                }
                .map(|()| numbers)
            };
            let column = match *function {
                WindowFunction::RowNumber => numbers(0)?,
                WindowFunction::Rank => numbers(1)?,
                WindowFunction::DenseRank => numbers(2)?,
                WindowFunction::Shift { value, offset, otherwise } => {
                    let (others, mut sheet) = (Indices::allocate(gpu, rows, true)?, Sheet::new(rows));
                    let arguments = [[runs.address(), within_reach(offset)], others.column.addresses()].concat();
                    // SAFETY: as above.
                    unsafe { gpu.for_each(SOURCE, c"shift_rows", rows, &arguments)? };
                    let columns = [others.of_column(gpu, &values[value])?, values[otherwise].clone(), others.column];
                    let [shifted, otherwise, other] = columns.map(|column| sheet.column(column));
                    let is_outside = sheet.logic(Op::IsNull, &[other]);
                    let result = sheet.graph.choose(is_outside, otherwise, shifted);
                    sheet.run_one(site, result)?
                }
                WindowFunction::Fold { function, value, frame, ref returns } => {
                    let frames = match last_frames.take().filter(|last| last.0 == frame) {
                        Some((_, frames)) => frames,
                        None => {
                            let frames = gpu.allocate(8 * rows)?;
                            let arguments = [
                                &[runs.address(), order.address()],
                                frame.map(Bound::words).as_flattened(),
                                &[frames.address()],
                            ]
                            .concat();
                            // SAFETY: as above, and a frame by values has its key.
                            unsafe { gpu.for_each(SOURCE, c"find_frames", rows, &arguments) }.map(|()| frames)?
                        }
                    };
                    frames::fold(
                        site,
                        function,
                        values[value].clone(),
                        &last_frames.insert((frame, frames)).1,
                        returns,
                    )?
                }
            };
            batch.columns.push(column.into());
        }
        Ok(batch)
    }
}

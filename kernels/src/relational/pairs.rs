//! The pairs of rows whose keys are equal, a part at a time.

use arrow::datatypes::DataType;

use super::groups::Table;
use crate::Result;
use crate::column::Starts;
use crate::column::{DeviceColumn, Indices};
use crate::gpu::{Buffer, Gpu, Source, source};

const SOURCE: Source = source!("pairs.cu");

/// In the order of their probe rows.
pub(super) enum Pairs {
    /// Each probe row has one at most. These are the probe rows and the build rows.
    Listed(Box<[Indices; 2]>),
    Repeating(Box<Repeats>),
    All {
        probe_rows: usize,
        build_rows: usize,
    },
}

/// What `list_pairs` reads.
pub(super) struct Repeats {
    count: usize,
    probe_rows: Indices,
    firsts: Indices,
    pair_starts: Starts,
    starts: Starts,
    members: Buffer,
}

/// Which of the indices are not NULL.
pub(super) fn is_present(indices: &Indices) -> Result<DeviceColumn> {
    let validity = indices.column.validity.clone().unwrap_or_else(|| unreachable!("a lookup has a bitmap"));
    DeviceColumn::new(&DataType::Boolean, validity, None)
}

impl Pairs {
    /// `matches` are what the table found for the probe rows.
    pub fn new(gpu: &Gpu, table: Table, matches: &Indices) -> Result<Pairs> {
        let probe_rows = Indices::where_true(gpu, &is_present(matches)?, matches.count)?;
        let mut firsts = Indices { column: DeviceColumn { validity: None, ..matches.column.clone() }, ..*matches };
        if probe_rows.count < matches.count {
            firsts = probe_rows.of_indices(gpu, &firsts)?;
        }
        if !table.has_repeats(gpu)? {
            return Ok(Pairs::Listed([probe_rows, firsts].into()));
        }
        let own_firsts = table.into_firsts(gpu)?;
        let (rows, [values, validity]) = (own_firsts.count, own_firsts.column.addresses());
        let counts = DeviceColumn::zeros(gpu, &DataType::UInt32, rows, false)?;
        let (places, members) = (gpu.allocate(4 * rows)?, gpu.allocate(4 * rows)?);
        // SAFETY: each buffer has a word for each build row, and the starts are those of the counts.
        let starts = unsafe {
            gpu.for_each(
                SOURCE,
                c"count_members",
                rows,
                &[values, validity, counts.values.address(), places.address()],
            )?;
            let starts = Starts::of(gpu, &counts.values, rows)?;
            let arguments = [values, validity, places.address(), starts.sums.address(), members.address()];
            gpu.for_each(SOURCE, c"list_members", rows, &arguments).map(|()| starts)?
        };
        let pair_starts = Starts::of(gpu, &firsts.of_column(gpu, &counts)?.values, firsts.count)?;
        Ok(Pairs::Repeating(
            Repeats { count: pair_starts.total(gpu)?, probe_rows, firsts, pair_starts, starts, members }.into(),
        ))
    }

    pub fn count(&self) -> usize {
        match self {
            Pairs::Listed(both) => both[0].count,
            Pairs::Repeating(repeats) => repeats.count,
            Pairs::All { probe_rows, build_rows } => probe_rows * build_rows,
        }
    }

    /// The probe rows and the build rows of about `most` pairs from `first` on.
    pub fn part(&self, gpu: &Gpu, first: usize, most: usize) -> Result<[Indices; 2]> {
        let (name, arguments) = match self {
            Pairs::Listed(all) => return Ok((**all).clone()),
            Pairs::All { build_rows, .. } => (c"list_all_pairs", vec![*build_rows as u64]),
            Pairs::Repeating(repeats) => {
                let Repeats { probe_rows, firsts, pair_starts, starts, members, .. } = &**repeats;
                let probes = [firsts.count as u64, pair_starts.sums.address(), probe_rows.address(), firsts.address()];
                (c"list_pairs", [&probes[..], &[starts.sums.address(), members.address()]].concat())
            }
        };
        let count = most.min(self.count() - first);
        let part = [Indices::allocate(gpu, count, false)?, Indices::allocate(gpu, count, false)?];
        let arguments = [&[first as u64], &arguments[..], &part.each_ref().map(Indices::address)].concat();
        // SAFETY: these pairs exist, and there is room for them.
        unsafe { gpu.for_each(SOURCE, name, count, &arguments) }.map(|()| part)
    }
}

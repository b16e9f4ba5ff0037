//! Joins. The side with fewer rows goes into the table, whichever it is in the query.

use arrow::datatypes::DataType;

use super::Site;
use super::groups::{Table, mark};
use super::pairs::{Pairs, is_present};
use super::sheet::Sheet;
use crate::column::{Batch, Column, DeviceColumn, Indices, MOST_BATCH_ROWS};
use crate::gpu::Gpu;
use crate::program::{Op, Program};
use crate::watch::Watch;
use crate::{Error, Result};

/// Pairs that a condition may yet drop are listed this many at a time, or as many as the free memory has room for.
const PART_PAIRS: usize = 1 << 26;
const PAIR_BYTES: usize = 256;

/// What a join gives. Side 0 is the left one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keep {
    /// The pairs, and for each side whether also its rows that are in none.
    Pairs {
        unmatched: [bool; 2],
    },
    Matched(usize),
    Unmatched(usize),
    /// As `Unmatched(0)`, but a NULL key might equal any other.
    NotIn,
    /// All of a side's rows, with a last column that says whether each is matched.
    Marked(usize),
}

#[derive(Clone, Debug)]
pub struct Join {
    /// For each side. Without outputs, all rows pair up.
    pub keys: [Program; 2],
    pub nulls_match: bool,
    /// What a pair must meet too, and the side and column of each of its inputs.
    pub condition: Option<(Program, Vec<(usize, usize)>)>,
    pub keep: Keep,
    /// Which of the result's columns are wanted.
    pub columns: Vec<usize>,
}

fn negated(site: Site, marks: DeviceColumn, rows: usize) -> Result<DeviceColumn> {
    let mut sheet = Sheet::new(rows);
    let marks = sheet.column(marks);
    let others = sheet.logic(Op::Not, &[marks]);
    sheet.run_one(site, others)
}

fn as_batch([left, right]: [Indices; 2]) -> Batch {
    Batch { rows: left.count, columns: vec![left.column.into(), right.column.into()] }
}

fn as_pairs(batch: Batch) -> Result<[Indices; 2]> {
    let side =
        |side: usize| batch.columns[side].device().map(|column| Indices { column: column.clone(), count: batch.rows });
    Ok([side(0)?, side(1)?])
}

/// The columns, each named by its side and position, for some pairs. `whole` is a side whose rows they are, in order.
fn gather(
    gpu: &Gpu,
    sides: &[Batch; 2],
    pairs: &[Indices; 2],
    whole: Option<usize>,
    wanted: &[(usize, usize)],
) -> Result<Batch> {
    let of_side = |side: usize| -> Result<_> {
        let columns: Vec<Column> =
            wanted.iter().filter(|at| at.0 == side).map(|at| sides[side].columns[at.1].clone()).collect();
        Ok(if whole == Some(side) || columns.is_empty() { columns } else { pairs[side].of(gpu, columns)?.columns }
            .into_iter())
    };
    let mut gathered = [of_side(0)?, of_side(1)?];
    Ok(Batch { rows: pairs[0].count, columns: wanted.iter().filter_map(|at| gathered[at.0].next()).collect() })
}

impl Join {
    pub fn gpu_obstacle(&self) -> Option<String> {
        self.keys.iter().chain(self.condition.as_ref().map(|condition| &condition.0)).find_map(Program::gpu_obstacle)
    }

    /// Calls `sink` with the left and right rows of the pairs that meet the condition, a part at a time.
    fn each_part(
        &self,
        site: Site,
        sides: &[Batch; 2],
        (pairs, probe): (Pairs, usize),
        watch: &Watch,
        mut sink: impl FnMut([Indices; 2]) -> Result<()>,
    ) -> Result<()> {
        let (gpu, mut first) = (site.gpu, 0);
        let most = match (&self.condition, self.keep) {
            (None, Keep::Pairs { .. }) if pairs.count() > MOST_BATCH_ROWS => return Err(Error::TooManyRows),
            (None, Keep::Pairs { .. }) => MOST_BATCH_ROWS,
            _ => (gpu.memory_limit().saturating_sub(gpu.memory_used()) / PAIR_BYTES).clamp(1 << 10, PART_PAIRS),
        };
        loop {
            watch.check()?;
            let mut part = pairs.part(gpu, first, most)?;
            part.rotate_left(probe);
            first += part[0].count;
            if let Some((condition, inputs)) = &self.condition {
                let mask = site.run(condition, &gather(gpu, sides, &part, None, inputs)?)?.remove(0);
                part = as_pairs(Indices::where_true(gpu, &mask, part[0].count)?.of(gpu, as_batch(part).columns)?)?;
            }
            sink(part)?;
            if first == pairs.count() {
                return Ok(());
            }
        }
    }

    pub fn run(&self, site: Site, sides: [Batch; 2], watch: &Watch) -> Result<Batch> {
        let keys = [site.run(&self.keys[0], &sides[0])?, site.run(&self.keys[1], &sides[1])?];
        let (gpu, probe) = (site.gpu, usize::from(sides[1].rows > sides[0].rows));
        let (build_rows, probe_rows) = (sides[1 - probe].rows, sides[probe].rows);
        let mut lookup = None;
        if !keys[0].is_empty() {
            let table = Table::new(gpu, &keys[1 - probe], build_rows, None, self.nulls_match, probe_rows)?;
            lookup = Some((table.find(gpu, &keys[probe], probe_rows)?, table));
        }
        let pairs = |lookup: Option<(Indices, Table)>| {
            let all = Ok(Pairs::All { probe_rows, build_rows });
            lookup.map_or(all, |(matches, table)| Pairs::new(gpu, table, &matches)).map(|pairs| (pairs, probe))
        };
        let side = match self.keep {
            Keep::Pairs { unmatched } => return self.of_pairs(site, &sides, pairs(lookup)?, unmatched, watch),
            Keep::Matched(side) | Keep::Unmatched(side) | Keep::Marked(side) => side,
            Keep::NotIn => 0,
        };

        let rows = sides[side].rows;
        let mut marks = DeviceColumn::zeros(gpu, &DataType::Boolean, rows, false)?;
        match lookup {
            Some((matches, _)) if self.condition.is_none() && side == probe => marks = is_present(&matches)?,
            Some((matches, table)) if self.condition.is_none() => {
                mark(gpu, &matches, &marks)?;
                marks = table.into_firsts(gpu)?.of_column(gpu, &marks)?;
                // The gather wrote false under each NULL.
                marks.validity = None;
            }
            lookup => self.each_part(site, &sides, pairs(lookup)?, watch, |part| mark(gpu, &part[side], &marks))?,
        }
        let mut all = sides[side].clone();
        all.columns.push(marks.clone().into());
        let all = all.project(&self.columns);
        let kept = match self.keep {
            Keep::Marked(_) => return Ok(all),
            Keep::Matched(_) => marks,
            Keep::NotIn if sides[1].rows > 0 => {
                if has_null(gpu, &keys[1][0], sides[1].rows)? {
                    return all.sliced(gpu, 0, 0);
                }
                DeviceColumn { validity: keys[0][0].validity.clone(), ..negated(site, marks, rows)? }
            }
            _ => negated(site, marks, rows)?,
        };
        Indices::where_true(gpu, &kept, rows)?.of(gpu, all.columns)
    }

    fn of_pairs(
        &self,
        site: Site,
        sides: &[Batch; 2],
        pairs: (Pairs, usize),
        unmatched: [bool; 2],
        watch: &Watch,
    ) -> Result<Batch> {
        let (gpu, mut parts) = (site.gpu, Vec::new());
        let whole = Some(pairs.1)
            .filter(|&probe| matches!(&pairs.0, Pairs::Listed(both) if both[0].count == sides[probe].rows));
        self.each_part(site, sides, pairs, watch, |part| {
            parts.push(as_batch(part));
            Ok(())
        })?;
        let matched = Batch::concat(gpu, parts)?;
        let (pairs, mut parts) = (as_pairs(matched.clone())?, vec![matched]);
        for side in (0..2).filter(|&side| unmatched[side]) {
            let (rows, marks) =
                (sides[side].rows, DeviceColumn::zeros(gpu, &DataType::Boolean, sides[side].rows, false)?);
            mark(gpu, &pairs[side], &marks)?;
            let alone = Indices::where_true(gpu, &negated(site, marks, rows)?, rows)?;
            let nulls =
                Indices { column: DeviceColumn::zeros(gpu, &DataType::UInt32, alone.count, true)?, count: alone.count };
            parts.push(as_batch(if side == 0 { [alone, nulls] } else { [nulls, alone] }));
        }
        let all = as_pairs(Batch::concat(gpu, parts)?)?;
        let whole = whole.filter(|&side| [pairs[0].count, all[0].count] == [sides[side].rows; 2]);
        let place =
            |&column: &usize| column.checked_sub(sides[0].columns.len()).map_or((0, column), |column| (1, column));
        gather(gpu, sides, &all, whole, &Vec::from_iter(self.columns.iter().map(place)))
    }
}

fn has_null(gpu: &Gpu, column: &DeviceColumn, rows: usize) -> Result<bool> {
    let Some(validity) = column.validity.clone() else { return Ok(false) };
    Ok(Indices::where_true(gpu, &DeviceColumn::new(&DataType::Boolean, validity, None)?, rows)?.count < rows)
}

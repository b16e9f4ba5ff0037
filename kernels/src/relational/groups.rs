//! Finds the rows that have the same key, for grouping and for joins.

use arrow::datatypes::DataType;

use super::keys::Keys;
use crate::Result;
use crate::column::{DeviceColumn, Indices};
use crate::gpu::{Buffer, Gpu, Source, source};

const SOURCE: Source = source!("groups.cu");
/// A direct table may have this many slots for each row that will use it, and these many in any case.
const DIRECT_SLOTS_PER_ROW: usize = 4;
const FREE_DIRECT_SLOTS: usize = 1 << 16;
const MOST_SLOTS: usize = u32::MAX as usize - 1;

pub(super) struct Table {
    keys: Keys,
    slots: Buffer,
    /// The `Table` of groups.cu.
    words: [u64; 4],
    nulls_match: bool,
    /// Each row's slot.
    places: Indices,
    has_repeats: Buffer,
}

/// The groups are numbered in the order of their first rows.
pub(super) struct Groups {
    /// Each row's group; 0 for a row that was left out.
    pub numbers: Indices,
    pub firsts: Indices,
}

/// Sets the bits of a Boolean column at some of its rows.
pub(super) fn mark(gpu: &Gpu, rows: &Indices, marks: &DeviceColumn) -> Result<()> {
    let [values, validity] = rows.column.addresses();
    mark_listed(gpu, [rows.count as u64, values, validity, marks.values.address()])
}

fn mark_listed(gpu: &Gpu, arguments: [u64; 4]) -> Result<()> {
    // SAFETY: the list has that many rows, which are within the bitmap.
    unsafe { gpu.for_each(SOURCE, c"mark_rows", (arguments[0] as usize).div_ceil(4), &arguments) }
}

impl Table {
    /// Leaves out the rows that are false in `mask`, which has no NULLs. `lookups` is how many will follow.
    pub fn new(
        gpu: &Gpu,
        columns: &[DeviceColumn],
        rows: usize,
        mask: Option<&DeviceColumn>,
        nulls_match: bool,
        lookups: usize,
    ) -> Result<Table> {
        let keys = Keys::new(gpu, columns)?;
        let most_direct = (DIRECT_SLOTS_PER_ROW * rows + lookups + FREE_DIRECT_SLOTS).min(MOST_SLOTS - 2) as u64;
        let range = match keys.keys[..] {
            [key] if key.is_text + key.is_float == 0 => keys.ranges(gpu, rows)?.pop(),
            _ => None,
        };
        let (capacity, is_direct, least) = match range {
            Some([least, span]) if span < most_direct => (span as usize + 2, 1, least),
            // Few rows get a sparse table, in which a key that is absent shows at once.
            _ => ((2 * rows + 1).max((8 * rows).min(1 << 20)).min(MOST_SLOTS), 0, 0),
        };
        let (slots, has_repeats) = (gpu.allocate_filled(4 * capacity, 0xff)?, gpu.allocate_filled(4, 0)?);
        let (words, places) =
            ([slots.address(), capacity as u64, is_direct, least], Indices::allocate(gpu, rows, false)?);
        let mask = mask.map_or(0, |mask| mask.values.address());
        let arguments = [keys.address(), mask, nulls_match.into(), places.address(), has_repeats.address()];
        // SAFETY: the keys, the mask and the places have `rows`, and the table has a slot more than there can be keys.
        unsafe { gpu.for_each(SOURCE, c"insert", rows, &[&words[..], &arguments].concat())? };
        Ok(Table { keys, slots, words, nulls_match, places, has_repeats })
    }

    pub fn has_repeats(&self, gpu: &Gpu) -> Result<bool> {
        Ok(gpu.get::<u32>(&self.has_repeats)?[0] != 0)
    }

    /// For each of some other rows, whose keys are of the same types, the first row here that has its key.
    pub fn find(&self, gpu: &Gpu, columns: &[DeviceColumn], rows: usize) -> Result<Indices> {
        let (keys, matches) = (Keys::new(gpu, columns)?, Indices::allocate(gpu, rows, true)?);
        let arguments = [self.keys.address(), keys.address(), self.nulls_match.into()];
        // SAFETY: the keys and the matches have `rows`.
        unsafe {
            gpu.for_each(SOURCE, c"find", rows, &[&self.words[..], &arguments, &matches.column.addresses()].concat())?
        };
        Ok(matches)
    }

    /// For each row, what its slot holds.
    fn into_contents(self, gpu: &Gpu, nullable: bool) -> Result<Indices> {
        let mut places = self.places;
        let validity =
            nullable.then(|| DeviceColumn::allocate(gpu, &DataType::Boolean, places.count, false)).transpose()?;
        places.column.validity = validity.map(|bitmap| bitmap.values);
        let [values, validity] = places.column.addresses();
        // SAFETY: each place is a slot or NONE.
        unsafe { gpu.for_each(SOURCE, c"read_slots", places.count, &[self.slots.address(), values, validity])? };
        Ok(places)
    }

    /// For each row, the first that has its key. NULL for one that was left out.
    pub fn into_firsts(self, gpu: &Gpu) -> Result<Indices> {
        self.into_contents(gpu, true)
    }

    pub fn first_rows(&self, gpu: &Gpu) -> Result<DeviceColumn> {
        let is_first = DeviceColumn::zeros(gpu, &DataType::Boolean, self.places.count, false)?;
        mark_listed(gpu, [self.words[1], self.slots.address(), 0, is_first.values.address()])?;
        Ok(is_first)
    }
}

impl Groups {
    pub fn new(gpu: &Gpu, columns: &[DeviceColumn], rows: usize, mask: Option<&DeviceColumn>) -> Result<Groups> {
        let table = Table::new(gpu, columns, rows, mask, true, 0)?;
        let firsts = Indices::where_true(gpu, &table.first_rows(gpu)?, rows)?;
        // SAFETY: each first row has a slot.
        unsafe {
            gpu.for_each(
                SOURCE,
                c"number_slots",
                firsts.count,
                &[firsts.address(), table.places.address(), table.slots.address()],
            )?
        };
        Ok(Groups { numbers: table.into_contents(gpu, false)?, firsts })
    }
}

//! Sorts by keys of a fixed width. Only the bits in which they differ are packed into words and sorted.

use super::keys::Keys;
use crate::Result;
use crate::column::Indices;
use crate::column::Starts;
use crate::gpu::{Gpu, Grid, source};

const THREADS: usize = 256;
const TILE: usize = 12 * THREADS;
const DIGITS: usize = 256;

/// The `Field`s of radix.cu, and how many bits they take.
#[derive(Default)]
struct Word {
    fields: Vec<[u64; 5]>,
    bits: u64,
}

/// From the least significant on.
fn words(gpu: &Gpu, keys: &Keys, rows: usize) -> Result<Vec<Word>> {
    let mut words = Vec::<Word>::new();
    for (number, [least, span]) in keys.ranges(gpu, rows)?.into_iter().enumerate().rev() {
        let sizes = [u64::from(u64::BITS - span.leading_zeros()), u64::from(keys.keys[number].validity != 0)];
        for (is_null_flag, bits) in (0..).zip(sizes).filter(|&(_, bits)| bits > 0) {
            let mut word = words.pop_if(|word| word.bits + bits <= 64).unwrap_or_default();
            word.fields.push([number as u64, is_null_flag, least, span, word.bits]);
            word.bits += bits;
            words.push(word);
        }
    }
    Ok(words)
}

pub(super) fn order(gpu: &Gpu, keys: &Keys, rows: usize) -> Result<Indices> {
    let (grid, mut order) = (Grid::new(rows.div_ceil(TILE), THREADS), None::<Indices>);
    let address = |order: &Option<Indices>| order.as_ref().map_or(0, Indices::address);
    for Word { fields, bits } in words(gpu, keys, rows)? {
        let width = bits.next_multiple_of(32);
        let settings = format!("typedef u{width} Word;");
        let kernel = |name| gpu.kernel(source!("radix.cu"), &settings, name);
        let mut words = [gpu.allocate(rows * width as usize / 8)?, gpu.allocate(rows * width as usize / 8)?];
        let (on_device, counts) = (gpu.put(&fields)?, gpu.allocate(4 * DIGITS * grid.blocks)?);
        let arguments = [
            rows as u64,
            keys.address(),
            on_device.address(),
            fields.len() as u64,
            address(&order),
            words[0].address(),
        ];
        // SAFETY: the keys, the words and the orders have `rows`, and each tile has its counts.
        unsafe {
            gpu.launch(kernel(c"make_words")?, Grid::each(rows), &arguments)?;
            for shift in (0..bits).step_by(8) {
                let (from, to) = (words[0].address(), if shift + 8 < bits { words[1].address() } else { 0 });
                gpu.launch(kernel(c"count_digits")?, grid, &[rows as u64, from, shift, counts.address()])?;
                let (starts, next) =
                    (Starts::of(gpu, &counts, DIGITS * grid.blocks)?, Indices::allocate(gpu, rows, false)?);
                let arguments = [rows as u64, from, address(&order), shift, starts.sums.address(), to, next.address()];
                gpu.launch(kernel(c"scatter")?, grid, &arguments)?;
                order = Some(next);
                words.swap(0, 1);
            }
        }
    }
    order.map_or_else(|| Indices::runs(gpu, 0, rows, 1, 1), Ok)
}

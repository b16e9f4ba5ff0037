//! Describes columns to keys.cuh.

use arrow::compute::SortOptions;
use bytemuck::{Pod, Zeroable};

use crate::Result;
use crate::column::DeviceColumn;
use crate::gpu::{Buffer, Gpu, Grid, source};
use crate::program::is_text;

const THREADS: usize = 256;
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct SortKey {
    /// Which of a program's outputs.
    pub output: usize,
    pub options: SortOptions,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Key {
    values: u64,
    pub validity: u64,
    entries: u64,
    bits: u8,
    stride: u8,
    is_signed: u8,
    pub is_float: u8,
    pub is_text: u8,
    descending: u8,
    nulls_first: u8,
    padding: u8,
}

pub(super) struct Keys {
    pub keys: Vec<Key>,
    on_device: Buffer,
    _columns: Vec<DeviceColumn>,
}

impl Keys {
    /// For telling rows apart.
    pub fn new(gpu: &Gpu, columns: &[DeviceColumn]) -> Result<Keys> {
        Keys::ordered(gpu, columns.iter().map(|column| (column.clone(), SortOptions::default())).collect())
    }

    pub fn ordered(gpu: &Gpu, columns: Vec<(DeviceColumn, SortOptions)>) -> Result<Keys> {
        let mut keys = Vec::new();
        for (column, options) in &columns {
            let ([values, validity], data_type) = (column.addresses(), &column.data_type);
            let key = Key {
                values,
                validity,
                entries: column.entries_address(),
                bits: column.bits.min(64) as u8,
                stride: (column.bits / 8) as u8,
                is_signed: (column.bits > 1 && !data_type.is_unsigned_integer()).into(),
                is_float: data_type.is_floating().into(),
                is_text: is_text(data_type).into(),
                descending: options.descending.into(),
                nulls_first: options.nulls_first.into(),
                padding: 0,
            };
            match column.bits == 128 && key.is_text == 0 {
                true => keys.extend([Key { values: values + 8, ..key }, Key { is_signed: 0, ..key }]),
                false => keys.push(key),
            }
        }
        let on_device = gpu.put(&[&[keys.len() as u64, 0], bytemuck::cast_slice(&keys)].concat())?;
        Ok(Keys { keys, on_device, _columns: columns.into_iter().map(|column| column.0).collect() })
    }

    pub fn address(&self) -> u64 {
        self.on_device.address()
    }

    /// For each key, none of them a string, the least of its `ordered` values and how far the greatest is above it.
    pub fn ranges(&self, gpu: &Gpu, rows: usize) -> Result<Vec<[u64; 2]>> {
        let found = gpu.allocate_filled(16 * self.keys.len(), 0)?;
        let blocks = rows.div_ceil(THREADS).min(BLOCKS_PER_MULTIPROCESSOR * gpu.properties().multiprocessors);
        let kernel = gpu.kernel(source!("keys.cu"), "", c"find_ranges")?;
        // SAFETY: the keys have `rows`, and each has its two words.
        unsafe { gpu.launch(kernel, Grid::new(blocks, THREADS), &[rows as u64, self.address(), found.address()])? };
        let range = |[inverse_least, most]: [u64; 2]| [!inverse_least, most.saturating_sub(!inverse_least)];
        Ok(gpu.get(&found)?.into_iter().map(range).collect())
    }
}

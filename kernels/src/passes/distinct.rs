//! How often each value of a column occurs.

use std::collections::HashMap;
use std::hash::Hash;

use ahash::RandomState;
use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Int64Type};
use serde::{Deserialize, Serialize};

use super::{Features, Partial, Pass};
use crate::Result;
use crate::column::Batch;
use crate::dataset::Shard;
use crate::gpu::{Gpu, Grid, source};
use crate::program::Functions;
use crate::relational::{Aggregation, Function, Measure, Site};

const THREADS: usize = 256;
const BLOCK_ROWS: usize = 16_384;
const FIRST_SLOTS: usize = 1024;
const GROWTH: usize = 32;
/// The kernel's table starts with these many counters, and a key is stored XOR this.
const COUNTERS: usize = 4;
const EMPTY_KEY: i64 = i64::MIN;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    pub integers: HashMap<i64, u64, RandomState>,
    pub texts: HashMap<String, u64, RandomState>,
    pub nulls: u64,
}

impl Partial for Counts {
    fn merge(mut self, later: Self) -> Self {
        fn add<K: Hash + Eq>(to: &mut HashMap<K, u64, RandomState>, from: HashMap<K, u64, RandomState>) {
            from.into_iter().for_each(|(key, count)| *to.entry(key).or_default() += count);
        }
        add(&mut self.integers, later.integers);
        add(&mut self.texts, later.texts);
        self.nulls += later.nulls;
        self
    }
}

/// The one feature is Int64 or Utf8View.
#[derive(Serialize, Deserialize)]
pub struct Distinct(pub Features);

impl Distinct {
    fn of_texts(&self, site: Site, batch: &Batch) -> Result<Counts> {
        let count = Measure {
            function: Function::Count,
            arguments: vec![0],
            distinct: false,
            returns: DataType::Int64,
            judge: None,
        };
        let groups = Aggregation { keys: 1, measures: vec![count] }.run(site, None, &self.0.program, batch.clone())?;
        let found = groups.download(site.gpu)?.arrays()?;
        let counts = found[0].as_string_view().iter().zip(found[1].as_primitive::<Int64Type>().values());
        let texts: HashMap<_, _, _> =
            counts.filter_map(|(text, &count)| Some((text?.to_owned(), count as u64))).collect();
        Ok(Counts { nulls: batch.rows as u64 - texts.values().sum::<u64>(), texts, ..Counts::default() })
    }
}

impl Pass for Distinct {
    type Partial = Counts;

    fn columns_read(&self) -> Vec<usize> {
        self.0.columns_read([])
    }

    fn on_cpu(&self, functions: &dyn Functions, shard: &mut Shard) -> Result<Counts> {
        self.0.reduce_blocks(functions, &shard.batch, |block| count(&block.columns[0]))
    }

    fn on_gpu(&self, gpu: &Gpu, functions: &dyn Functions, shard: &mut Shard) -> Result<Counts> {
        if *self.0.program.output_type(0) != DataType::Int64 {
            return self.of_texts(Site { gpu, functions }, &shard.batch);
        }
        let loader = self.0.loader(gpu, functions, &shard.batch)?;
        let kernel = loader.kernel(source!("distinct.cu"), "", c"count_keys")?;
        let grid = Grid::new(loader.rows().div_ceil(BLOCK_ROWS), THREADS);
        let mut slots = FIRST_SLOTS;
        loop {
            let table = gpu.allocate_filled((COUNTERS + 2 * slots) * 8, 0)?;
            let arguments = [table.address(), slots as u64];
            // SAFETY: the table has its counters and `slots` slots.
            unsafe { loader.launch(kernel, grid, &loader.whole(), &arguments)? };
            let words = gpu.get::<u64>(&table)?;
            let (&[0, nulls, empty_keys, _], entries) = words.split_at(COUNTERS) else {
                // The first counter says that the table was too small.
                slots = (slots * GROWTH).min((4 * loader.rows()).next_power_of_two()).max(2 * slots);
                continue;
            };
            let entries = entries.chunks(2).map(|entry| (entry[0] as i64 ^ EMPTY_KEY, entry[1]));
            let entries = entries.chain([(EMPTY_KEY, empty_keys)]);
            return Ok(Counts {
                integers: entries.filter(|&(_, count)| count > 0).collect(),
                nulls,
                ..Counts::default()
            });
        }
    }
}

fn count(column: &ArrayRef) -> Counts {
    fn tally<K: Hash + Eq>(keys: impl Iterator<Item = Option<K>>) -> HashMap<K, u64, RandomState> {
        let mut counts = HashMap::default();
        keys.flatten().for_each(|key| *counts.entry(key).or_default() += 1);
        counts
    }
    let mut counts = Counts { nulls: column.null_count() as u64, ..Counts::default() };
    match column.as_primitive_opt::<Int64Type>() {
        Some(integers) => counts.integers = tally(integers.iter()),
        None => {
            let borrowed = tally(column.as_string_view().iter()).into_iter();
            counts.texts = borrowed.map(|(text, count)| (text.to_owned(), count)).collect();
        }
    }
    counts
}

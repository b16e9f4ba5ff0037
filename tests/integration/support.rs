use std::path::Path;
use std::sync::Arc;

use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::file::properties::WriterProperties;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warpframe::arrow::array::{Array, ArrayRef, AsArray, Float32Array, Float64Array, RecordBatch, StructArray};
use warpframe::arrow::compute::{cast, concat_batches};
use warpframe::arrow::datatypes::{DataType, Float64Type};
use warpframe::arrow::util::display::{ArrayFormatter, FormatOptions};
use warpframe::{DeviceChoice, Engine};

/// Makes two tests of each function, which takes a `Db`: one on the CPU and one on the GPU.
macro_rules! on_both_devices {
    ($($test:ident),+ $(,)?) => {
        mod cpu {
            $(#[test]
            fn $test() {
                super::$test(&$crate::support::Db::cpu())
            })+
        }
        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $test() {
                super::$test(&$crate::support::Db::gpu())
            })+
        }
    };
}
pub(crate) use on_both_devices;

/// An engine with blocking calls. On the GPU any fall-back is an error, except in a script that has
/// the comment `/* cpu */`.
pub struct Db {
    pub engine: Engine,
    pub device: DeviceChoice,
    pub runtime: tokio::runtime::Runtime,
}

impl Db {
    pub fn on(device: DeviceChoice) -> Db {
        let engine = Engine::builder().device(device).build().unwrap();
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
        Db { engine, device, runtime }
    }

    pub fn cpu() -> Db {
        Db::on(DeviceChoice::Cpu)
    }

    pub fn gpu() -> Db {
        Db::on(DeviceChoice::Gpu)
    }

    pub fn is_gpu(&self) -> bool {
        self.device == DeviceChoice::Gpu
    }

    pub fn try_run(&self, script: &str) -> Result<(RecordBatch, Vec<String>), warpframe::Error> {
        let required = self.is_gpu() && !script.contains("/* cpu */");
        self.runtime.block_on(async {
            self.engine.sql(&format!("SET warpframe.require_gpu = {required}")).await?.batches().await?;
            let mut results = self.engine.sql(script).await?;
            let batches = results.batches().await?;
            Ok((concat_batches(&results.schema(), &batches).unwrap(), results.take_warnings()))
        })
    }

    pub fn run(&self, script: &str) -> RecordBatch {
        self.try_run(script).unwrap_or_else(|error| panic!("{error}\nin: {script}")).0
    }

    pub fn error(&self, script: &str) -> String {
        match self.try_run(script) {
            Ok(_) => panic!("no error from: {script}"),
            Err(error) => error.to_string(),
        }
    }

    /// Row by row, with NaN for NULL, and with all that is in a list.
    pub fn numbers(&self, script: &str) -> Vec<f64> {
        rows_in_turn(&self.run(script).into()).concat()
    }

    pub fn texts(&self, script: &str) -> Vec<String> {
        texts(&self.run(script)).concat()
    }

    pub fn parameter(&self, model: &str, name: &str) -> Vec<f64> {
        self.numbers(&format!("SELECT value FROM MODEL_PARAMETERS({model}) WHERE parameter = '{name}' /* cpu */"))
    }

    pub fn table(&self, name: &str, batch: RecordBatch) {
        self.run(&format!("DROP TABLE IF EXISTS {name}"));
        self.engine.register_batches(name, vec![batch]).unwrap();
    }
}

fn rows_in_turn(table: &StructArray) -> Vec<Vec<f64>> {
    let mut rows = vec![Vec::new(); table.len()];
    for column in table.columns() {
        match column.as_list_opt::<i32>() {
            None => rows.iter_mut().zip(floats(column)).for_each(|(row, number)| row.push(number)),
            Some(lists) => {
                for (row, items) in rows.iter_mut().zip(lists.iter()).filter_map(|(row, items)| Some((row, items?))) {
                    row.extend(
                        items.as_struct_opt().map_or_else(|| floats(&items), |entries| rows_in_turn(entries).concat()),
                    );
                }
            }
        }
    }
    rows
}

pub fn floats(array: &ArrayRef) -> Vec<f64> {
    let wide = cast(array, &DataType::Float64).unwrap();
    wide.as_primitive::<Float64Type>().iter().map(|value| value.unwrap_or(f64::NAN)).collect()
}

pub fn texts(batch: &RecordBatch) -> Vec<Vec<String>> {
    let options = FormatOptions::new().with_null("NULL");
    let columns: Vec<_> =
        batch.columns().iter().map(|array| ArrayFormatter::try_new(array, &options).unwrap()).collect();
    (0..batch.num_rows()).map(|row| columns.iter().map(|column| column.value(row).to_string()).collect()).collect()
}

pub fn batch<N: AsRef<str>>(columns: impl IntoIterator<Item = (N, ArrayRef)>) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, array)| (name, array, true))).unwrap()
}

pub fn doubles(values: impl IntoIterator<Item = f64>) -> ArrayRef {
    Arc::new(Float64Array::from_iter_values(values))
}

pub fn singles(values: impl IntoIterator<Item = f64>) -> ArrayRef {
    Arc::new(Float32Array::from_iter_values(values.into_iter().map(|value| value as f32)))
}

pub fn array(array: impl Array + 'static) -> ArrayRef {
    Arc::new(array)
}

pub fn random(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

/// Roughly normal, with variance 1.
pub fn noise(random: &mut ChaCha8Rng, count: usize) -> Vec<f64> {
    (0..count).map(|_| (0..3).map(|_| random.random_range(-1.0..1.0)).sum()).collect()
}

/// The bytes with a few of them changed, dropped or repeated, or with the end cut off.
pub fn mutated(whole: &[u8], random: &mut ChaCha8Rng) -> Vec<u8> {
    let mut bytes = whole.to_vec();
    for _ in 0..random.random_range(1..4) {
        let (at, other) = (random.random_range(0..bytes.len()), whole[random.random_range(0..whole.len())]);
        match random.random_range(0..12) {
            0 => bytes.truncate(at + 1),
            1 if bytes.len() > 1 => drop(bytes.remove(at)),
            2 => bytes.insert(at, other),
            3..6 => bytes[at] = random.random(),
            _ => bytes[at] = other,
        }
    }
    bytes
}

pub fn write_parquet(path: &Path, batch: &RecordBatch, properties: WriterProperties) -> String {
    let mut writer =
        ArrowWriter::try_new(std::fs::File::create(path).unwrap(), batch.schema(), Some(properties)).unwrap();
    writer.write(batch).unwrap();
    writer.close().unwrap();
    format!("'{}'", path.display())
}

/// Fails unless the numbers agree to `tolerance` times the largest expected one. NaN never passes.
#[track_caller]
pub fn assert_close(found: &[f64], expected: &[f64], tolerance: f64, what: &str) {
    assert!(
        !expected.is_empty() && found.len() == expected.len(),
        "{what}: {} numbers, not {}",
        found.len(),
        expected.len()
    );
    let allowed = tolerance * expected.iter().fold(0.0, |largest, x| x.abs().max(largest));
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= allowed, "{what}: number {at} is {found}, not {expected}");
    }
}

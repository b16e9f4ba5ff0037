//! Warpframe's side of benches/serving.py, which is where to start. It prints one JSON object.
//!
//!     serving_times embedded MODELS MODEL ROWS.parquet
//!     serving_times flight ADDRESS MODEL ROWS.parquet
//!     serving_times load ADDRESS SECONDS

mod embedded;
mod flight;
mod load;

use std::time::{Duration, Instant};

use warpframe::arrow::array::RecordBatch;
use warpframe::arrow::compute::concat_batches;
use warpframe::datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const TIME_FOR_EACH: Duration = Duration::from_millis(300);
const LEAST_RUNS: usize = 5;

fn features(path: &str) -> Outcome<RecordBatch> {
    let batches: Vec<_> =
        ParquetRecordBatchReaderBuilder::try_new(std::fs::File::open(path)?)?.build()?.collect::<Result<_, _>>()?;
    let mut rows = concat_batches(batches[0].schema_ref(), &batches)?;
    rows.remove_column(rows.schema().index_of("y")?);
    Ok(rows)
}

fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share) as usize]
}

/// The median milliseconds of `job`, which is given the number of its run. One untimed run comes first.
async fn median_ms<T>(mut job: impl AsyncFnMut(usize) -> Outcome<T>) -> Outcome<f64> {
    job(0).await?;
    let (first, mut times) = (Instant::now(), Vec::new());
    while times.len() < LEAST_RUNS || first.elapsed() < TIME_FOR_EACH {
        let started = Instant::now();
        std::hint::black_box(job(times.len() + 1).await?);
        times.push(started.elapsed().as_secs_f64() * 1e3);
    }
    Ok(quantile(&mut times, 0.5))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let report = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["embedded", models, model, rows] => embedded::times(models, model, features(rows)?).await?,
        ["flight", address, model, rows] => flight::times(address, model, features(rows)?).await?,
        ["load", address, seconds] => load::run(address, Duration::from_secs(seconds.parse()?)).await?,
        _ => return Err("run the suite embedded, flight or load of benches/run.py".into()),
    };
    println!("{report}");
    Ok(())
}

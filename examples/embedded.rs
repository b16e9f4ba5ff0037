//! Trains on a file and scores rows held in memory. From the repository's root:
//! `cargo run --example embedded`

use std::sync::Arc;

use futures::TryStreamExt;
use warpframe::Engine;
use warpframe::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringArray};
use warpframe::arrow::datatypes::Float64Type;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::new()?;

    let train = "TRAIN linear_regression INTO spending TARGET spend FROM 'examples/data/customers.csv'";
    let mut report = engine.sql(train).await?;
    report.batches().await?;
    for warning in report.take_warnings() {
        eprintln!("warning: {warning}");
    }

    let newcomers = RecordBatch::try_from_iter([
        ("age", Arc::new(Int64Array::from(vec![Some(30), None])) as ArrayRef),
        ("income", Arc::new(Int64Array::from(vec![50_000, 90_000]))),
        ("plan", Arc::new(StringArray::from(vec!["basic", "family"]))),
    ])?;
    engine.register_batches("newcomers", vec![newcomers])?;

    let mut results = engine.sql("SELECT prediction FROM PREDICT(spending, newcomers)").await?;
    while let Some(batch) = results.try_next().await? {
        for spend in batch.column(0).as_primitive::<Float64Type>().values() {
            println!("expected to spend {spend:.2}");
        }
    }
    Ok(())
}

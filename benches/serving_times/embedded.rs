//! A predictor in this process, with the system's allocator. Each run scores other rows.

use serde_json::json;
use warpframe::arrow::array::{AsArray, RecordBatch};
use warpframe::arrow::compute::cast;
use warpframe::arrow::datatypes::{DataType, Float64Type};
use warpframe::{Engine, Value};

use crate::{Outcome, median_ms};

const SIZES: [usize; 13] = [1, 4, 10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000];
const SINGLE_ROWS: usize = 1000;

pub async fn times(models: &str, model: &str, rows: RecordBatch) -> Outcome<serde_json::Value> {
    let engine = Engine::builder().models(models).build()?;
    // This opens the GPU, as a service does when it starts.
    engine.sql("SHOW DEVICES").await?.batches().await?;
    let (predictor, names) =
        (engine.model(model).await?, Vec::from_iter(rows.schema_ref().fields().iter().map(|field| field.name())));
    let single = |row: usize| -> Outcome<Vec<(&String, Value)>> {
        names
            .iter()
            .zip(rows.columns())
            .map(|(&name, column)| Ok((name, Value::try_from_array(column, row)?)))
            .collect()
    };
    let singles: Vec<_> = (0..SINGLE_ROWS).map(single).collect::<Outcome<_>>()?;
    let row_ms = median_ms(async |run| Ok(predictor.predict_row(&singles[run % SINGLE_ROWS])?)).await?;
    let mut batches = Vec::new();
    for size in SIZES.into_iter().filter(|&size| size <= rows.num_rows()) {
        let parts: Vec<_> =
            (0..(rows.num_rows() / size).min(SINGLE_ROWS)).map(|part| rows.slice(part * size, size)).collect();
        let ms = median_ms(async |run| Ok(predictor.predict(&parts[run % parts.len()])?)).await?;
        let answers = cast(&predictor.predict(&parts[0])?["probability"], &DataType::Float64)?;
        batches.push(json!({"rows": size, "ms": ms, "last": answers.as_primitive::<Float64Type>().value(size - 1)}));
    }
    let answers = singles.iter().map(|row| Ok(predictor.predict_row(row)?.number("probability")));
    Ok(json!({"row_ms": row_ms, "answers": answers.collect::<Outcome<Vec<_>>>()?, "batches": batches}))
}

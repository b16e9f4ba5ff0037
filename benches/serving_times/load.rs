//! Many clients at once, who score, train, and leave in the middle of a statement.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use rand::{Rng, SeedableRng};
use serde_json::json;
use warpframe::arrow::array::{ArrayRef, AsArray, Float64Array, RecordBatch};
use warpframe::arrow::datatypes::{Float64Type, Int64Type};

use crate::flight::{Client, channel, execute, query};
use crate::{Outcome, quantile};

const CLIENTS: u64 = 64;
/// Of a thousand actions.
const TRAININGS: u32 = 2;
const DEPARTURES: u32 = 4;
/// Every version is the line 2x + 1.
const TRAIN: &str =
    "TRAIN linear_regression INTO line TARGET y AS SELECT value / 100.0 AS x, value / 50.0 + 1 AS y FROM range(100000)";

#[derive(Default)]
struct Record {
    scoring_ms: Vec<f64>,
    training_ms: Vec<f64>,
    versions: Vec<i64>,
    wrong: usize,
    departures: usize,
}

fn versions(batches: &[RecordBatch]) -> impl Iterator<Item = i64> {
    batches.iter().flat_map(|batch| batch["version"].as_primitive::<Int64Type>().values().to_vec())
}

async fn one_client(address: &str, seed: u64, end: Instant) -> Outcome<Record> {
    let (mut random, mut record) = (rand_chacha::ChaCha8Rng::seed_from_u64(seed), Record::default());
    while Instant::now() < end {
        let mut client = Client::new(channel(address).await?);
        let mut statement =
            client.prepare("SELECT prediction FROM PREDICT(line, (SELECT ? AS x))".into(), None).await?;
        while let (started, DEPARTURES..) = (Instant::now(), random.random_range(0..1000))
            && started < end
        {
            if random.random_range(0..1000) < TRAININGS {
                record.versions.extend(versions(&query(&mut client, TRAIN).await?));
                record.training_ms.push(started.elapsed().as_secs_f64() * 1e3);
                continue;
            }
            let x = random.random_range(-1e3..1e3);
            let row = RecordBatch::try_from_iter([("x", Arc::new(Float64Array::from(vec![x])) as ArrayRef)])?;
            let found =
                execute(&mut client, &mut statement, row).await?.column(0).as_primitive::<Float64Type>().value(0);
            record.scoring_ms.push(started.elapsed().as_secs_f64() * 1e3);
            record.wrong += usize::from(!(-1e-6..1e-6).contains(&(found - (2.0 * x + 1.0))));
        }
        if random.random() {
            let _ = tokio::time::timeout(Duration::from_millis(random.random_range(1..20)), query(&mut client, TRAIN))
                .await;
        } else {
            let info = client.execute("FROM range(1000000000)".into(), None).await?;
            client.do_get(info.endpoint[0].ticket.clone().ok_or("no ticket")?).await?.next().await;
        }
        record.departures += 1;
    }
    Ok(record)
}

pub async fn run(address: &str, duration: Duration) -> Outcome<serde_json::Value> {
    let mut client = Client::new(channel(address).await?);
    query(&mut client, TRAIN).await?;
    let end = Instant::now() + duration;
    let records = futures::future::try_join_all((0..CLIENTS).map(|seed| one_client(address, seed, end))).await?;
    let models = query(&mut client, "SHOW MODELS").await?;
    let is_whole_line = models[0]["model"].as_string::<i32>().iter().zip(models[0]["error"].as_string::<i32>());
    let mut stored: HashSet<i64> = versions(&models)
        .zip(is_whole_line)
        .filter(|(_, found)| *found == (Some("line"), None))
        .map(|(version, _)| version)
        .collect();
    let times = |of: fn(&Record) -> &[f64]| {
        let mut all = Vec::from_iter(records.iter().flat_map(of).copied());
        json!({"count": all.len(), "p50": quantile(&mut all, 0.5), "p99": quantile(&mut all, 0.99)})
    };
    Ok(json!({
        "clients": CLIENTS,
        "scoring": times(|record| &record.scoring_ms),
        "training": times(|record| &record.training_ms),
        "wrong": records.iter().map(|record| record.wrong).sum::<usize>(),
        "lost": records.iter().flat_map(|record| &record.versions).filter(|version| !stored.remove(version)).count(),
        "departures": records.iter().map(|record| record.departures).sum::<usize>(),
    }))
}

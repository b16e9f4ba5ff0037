//! An HTTP service that scores one JSON row at a time, and takes up new versions of its model as
//! they are trained. From the repository's root:
//!
//!     warpframe -f examples/spending.sql
//!     cargo run --example scoring_service spending
//!     curl localhost:8080/predict -d '{"age": 30, "income": 50000, "plan": "basic"}'

use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Map, Value as Json, json};
use tokio::sync::watch;
use warpframe::{Engine, Predictor, Value};

type Failure = Box<dyn std::error::Error + Send + Sync>;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

fn value((name, json): (String, Json)) -> Result<(String, Value), Failure> {
    let value = match json {
        Json::Null => Value::Null,
        Json::Bool(flag) => flag.into(),
        Json::Number(number) => number.as_i64().map_or(number.as_f64().into(), Value::from),
        Json::String(text) => text.into(),
        _ => return Err(format!("\"{name}\" must be a number, a string, a boolean or null").into()),
    };
    Ok((name, value))
}

fn score(predictor: &Predictor, body: &str) -> Result<Json, Failure> {
    let row: Vec<_> = serde_json::from_str::<Map<_, _>>(body)?.into_iter().map(value).collect::<Result<_, _>>()?;
    let (prediction, mut answer) = (predictor.predict_row(&row)?, json!({"version": predictor.version()}));
    for (name, value) in prediction.iter() {
        answer[name] = match value {
            Value::Boolean(flag) => json!(flag),
            _ if value.is_null() || value.data_type().is_numeric() => json!(prediction.number(name)),
            _ => json!(value.to_string()),
        };
    }
    Ok(answer)
}

/// A row takes microseconds, so it is scored right here.
async fn predict(State(newest): State<watch::Receiver<Predictor>>, body: String) -> impl IntoResponse {
    let (status, answer) = match score(&newest.borrow(), &body) {
        Ok(answer) => (StatusCode::OK, answer),
        Err(error) => (StatusCode::BAD_REQUEST, json!({"error": error.to_string()})),
    };
    (status, [(header::CONTENT_TYPE, "application/json")], answer.to_string())
}

/// If the store cannot be read, the last version goes on serving.
async fn follow(engine: Engine, name: String, newest: watch::Sender<Predictor>) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let serving = newest.borrow().clone();
        if !serving.is_current().await.unwrap_or(false) {
            match engine.model(&name).await {
                Ok(predictor) => drop(newest.send_replace(predictor)),
                Err(error) => eprintln!("still serving version {}: {error}", serving.version()),
            }
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().ok_or("usage: scoring_service MODEL [ADDRESS]")?;
    let engine =
        Engine::builder().models(std::env::var("WARPFRAME_MODELS").unwrap_or(".warpframe/models".into())).build()?;
    let (publish, newest) = watch::channel(engine.model(&name).await?);
    tokio::spawn(follow(engine, name, publish));

    let listener = tokio::net::TcpListener::bind(arguments.next().unwrap_or("127.0.0.1:8080".into())).await?;
    println!("listening on {}", listener.local_addr()?);
    Ok(axum::serve(listener, axum::Router::new().route("/predict", axum::routing::post(predict)).with_state(newest))
        .await?)
}

//! Calls to a server, with arrow-flight's client.

use std::time::Instant;

use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::sql::client::{FlightSqlServiceClient, PreparedStatement};
use arrow_flight::sql::{CommandStatementQuery, ProstMessageExt};
use arrow_flight::{FlightClient, FlightDescriptor, FlightInfo};
use futures::{SinkExt, TryStreamExt};
use prost::Message;
use serde_json::json;
use tonic::transport::{Channel, Endpoint};
use warpframe::arrow::array::RecordBatch;

use crate::{Outcome, median_ms, quantile};

pub type Client = FlightSqlServiceClient<Channel>;

const WINDOW_BYTES: u32 = 16 << 20;
const FRAME_BYTES: u32 = 1 << 20;
const STREAMS: usize = 3;

pub async fn channel(address: &str) -> Outcome<Channel> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))?.max_frame_size(FRAME_BYTES);
    Ok(endpoint.initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES).connect().await?)
}

pub async fn fetch(client: &mut Client, info: FlightInfo) -> Outcome<Vec<RecordBatch>> {
    Ok(client.do_get(info.endpoint[0].ticket.clone().ok_or("no ticket")?).await?.try_collect().await?)
}

pub async fn query(client: &mut Client, sql: &str) -> Outcome<Vec<RecordBatch>> {
    let info = client.execute(sql.into(), None).await?;
    fetch(client, info).await
}

/// DoPut, GetFlightInfo and DoGet.
pub async fn execute(
    client: &mut Client,
    statement: &mut PreparedStatement<Channel>,
    row: RecordBatch,
) -> Outcome<RecordBatch> {
    statement.set_parameters(row)?;
    Ok(fetch(client, statement.execute().await?).await?.remove(0))
}

pub async fn times(address: &str, model: &str, rows: RecordBatch) -> Outcome<serde_json::Value> {
    let channel = channel(address).await?;
    let (mut client, mut plain) = (Client::new(channel.clone()), FlightClient::new(channel));
    let row = |run: usize| rows.slice(run % rows.num_rows(), 1);
    let empty_ms = median_ms(async |_| Ok(plain.list_actions().await?.try_collect::<Vec<_>>().await?)).await?;

    let columns = Vec::from_iter(rows.schema_ref().fields().iter().map(|field| format!("? AS {}", field.name())));
    let sql = format!("SELECT probability FROM PREDICT({model}, (SELECT {}))", columns.join(", "));
    let mut statement = client.prepare(sql.clone(), None).await?;
    let prepared_ms = median_ms(async |run| execute(&mut client, &mut statement, row(run)).await.map(drop)).await?;
    let expected = execute(&mut client, &mut statement, row(0)).await?;

    let command = CommandStatementQuery { query: sql, transaction_id: None }.as_any().encode_to_vec();
    let (mut sender, receiver) = futures::channel::mpsc::channel(1);
    sender.send(Ok(row(0))).await?;
    let requests = FlightDataEncoderBuilder::new().with_flight_descriptor(Some(FlightDescriptor::new_cmd(command)));
    let mut answers = plain.do_exchange(requests.build(receiver)).await?;
    let agrees = answers.try_next().await?.is_some_and(|answer| answer == expected);
    let exchange = async |run| {
        sender.send(Ok(row(run))).await?;
        Ok(answers.try_next().await?.map(drop).ok_or("no answer")?)
    };
    let exchange_ms = median_ms(exchange).await?;

    let mut rates = Vec::new();
    for _ in 0..STREAMS {
        let (started, info) = (Instant::now(), client.execute("FROM big".into(), None).await?);
        let batches = client.do_get(info.endpoint[0].ticket.clone().ok_or("no ticket")?).await?;
        let row_bytes = |batch: &RecordBatch| -> usize {
            batch.columns().iter().flat_map(|column| column.data_type().primitive_width()).sum()
        };
        let bytes = batches.try_fold(0, async |bytes, batch| Ok(bytes + batch.num_rows() * row_bytes(&batch))).await?;
        rates.push(bytes as f64 / started.elapsed().as_secs_f64());
    }
    Ok(json!({
        "empty_ms": empty_ms, "prepared_ms": prepared_ms, "exchange_ms": exchange_ms, "agrees": agrees,
        "bytes_per_second": quantile(&mut rates, 0.5),
    }))
}

//! How statements, and what they hold, come to an end. With room for one statement, the next one
//! tells whether the last has let go.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use arrow_flight::sql::client::FlightSqlServiceClient;
use arrow_flight::{Action, CancelFlightInfoRequest, CancelFlightInfoResult, CancelStatus};
use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tonic::Code;
use warpframe::Engine;
use warpframe::server::Options;

use super::protocol::{into_table, numbers};
use super::{Client, ENDLESS, LINE, Served, channel, eventually, status_of};
use crate::command::warpframe;

const ENDLESS_TRAIN: &str = "TRAIN gradient_boosting_regressor(n_estimators => 100000) INTO slow TARGET y
    AS SELECT random() AS x, random() AS y FROM range(100000)";

async fn for_one_statement(options: Options) -> Served {
    Served::with(Engine::builder().device(warpframe::DeviceChoice::Cpu), Options { most_statements: 1, ..options })
        .await
}

async fn until_busy(served: &Served, is_busy: bool) {
    let mut client = served.client().await;
    let is_so = async || {
        client.attempt("SHOW MODELS").await.is_err_and(|status| status.code() == Code::ResourceExhausted) == is_busy
    };
    eventually(if is_busy { "the statement starts" } else { "the statement ends" }, is_so).await;
}

/// Runs it, without giving way to the statements that ask whether it runs.
fn started(mut client: Client, sql: &'static str) -> JoinHandle<()> {
    tokio::spawn(async move {
        while client.attempt(sql).await.is_err_and(|status| status.code() == Code::ResourceExhausted) {}
    })
}

/// A client whose connection is cut when the task is aborted.
async fn relayed(served: &Served) -> (Client, JoinHandle<()>) {
    let (listener, server) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), served.address);
    let address = listener.local_addr().unwrap();
    let relay = tokio::spawn(async move {
        let (mut near, mut far) = (listener.accept().await.unwrap().0, TcpStream::connect(server).await.unwrap());
        let _ = tokio::io::copy_bidirectional(&mut near, &mut far).await;
    });
    (Client(FlightSqlServiceClient::new(channel(address).await)), relay)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_vanishes_frees_what_it_held() {
    let served = for_one_statement(Options::default()).await;
    for sql in [ENDLESS, ENDLESS_TRAIN] {
        let (client, relay) = relayed(&served).await;
        let _running = started(client, sql);
        until_busy(&served, true).await;
        relay.abort();
        until_busy(&served, false).await;
    }
    assert!(served.engine.names().await.unwrap().models.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_that_is_cut_off_leaves_no_table() {
    let served = for_one_statement(Options::default()).await;
    let (mut client, relay) = relayed(&served).await;
    let endless = stream::iter([Ok(numbers([1]))]).chain(stream::pending());
    let upload = tokio::spawn(async move { client.0.execute_ingest(into_table("t"), endless).await });
    tokio::time::sleep(Duration::from_millis(300)).await;
    relay.abort();
    assert!(upload.await.unwrap().is_err());
    until_busy(&served, false).await;
    assert!(served.engine.names().await.unwrap().tables.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_is_cancelled_by_its_ticket() {
    let served = for_one_statement(Options::default()).await;
    let mut client = served.client().await;
    let info = client.info(ENDLESS).await.unwrap();
    let batches = client.0.do_get(info.endpoint[0].ticket.clone().unwrap()).await.unwrap();
    for expected in [CancelStatus::Cancelled, CancelStatus::NotCancellable] {
        let action = Action::new("CancelFlightInfo", CancelFlightInfoRequest::new(info.clone()).encode_to_vec());
        let answer = client.0.do_action(action).await.unwrap().message().await.unwrap().unwrap();
        assert_eq!(CancelFlightInfoResult::decode(answer.body).unwrap().status(), expected);
    }
    assert_eq!(status_of(batches.try_collect::<Vec<_>>().await.unwrap_err()).code(), Code::Cancelled);
    until_busy(&served, false).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_state_expires() {
    let served = for_one_statement(Options { idle_timeout: Duration::from_millis(400), ..Options::default() }).await;
    let (mut client, mut reader) = (served.client().await, served.client().await);
    let (mut prepared, unread) =
        (client.0.prepare("SELECT 1".into(), None).await.unwrap(), client.info("SELECT 1").await.unwrap());
    // Without back-pressure this would fill the memory.
    let info = reader.info("FROM range(1000000000000)").await.unwrap();
    let stalled = reader.0.do_get(info.endpoint[0].ticket.clone().unwrap()).await.unwrap();
    until_busy(&served, false).await;
    tokio::time::sleep(Duration::from_millis(600)).await;
    assert_eq!(status_of(stalled.try_collect::<Vec<_>>().await.unwrap_err()).code(), Code::DeadlineExceeded);
    assert_eq!(status_of(prepared.execute().await.unwrap_err()).code(), Code::NotFound);
    assert_eq!(client.fetch(&unread).await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test(flavor = "multi_thread")]
async fn scoring_goes_on_during_a_fit() {
    let served = Served::new().await;
    let mut client = served.client().await;
    client.run(LINE).await;
    let training = started(served.client().await, ENDLESS_TRAIN);
    for _ in 0..30 {
        assert_eq!(
            client.run("SELECT round(max(prediction)) FROM PREDICT(line, (SELECT value AS x FROM range(99999)))").await,
            ["199997.0"]
        );
    }
    assert!(!training.is_finished());
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_lets_statements_finish() {
    let mut server = warpframe(&["serve", "--listen", "127.0.0.1:0"]).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(server.stderr.take().unwrap()).lines().map(Result::unwrap);
    let address = log.next().unwrap().rsplit(' ').next().unwrap().to_owned();
    let mut client = Client(FlightSqlServiceClient::new(channel(&address).await));
    let info = client.info("FROM range(10000000)").await.unwrap();
    let batches = client.0.do_get(info.endpoint[0].ticket.clone().unwrap()).await.unwrap();
    assert!(Command::new("sh").args(["-c", &format!("kill -TERM {}", server.id())]).status().unwrap().success());
    assert!(log.next().unwrap().contains("draining"));
    let mut late = Client(FlightSqlServiceClient::new(channel(&address).await));
    eventually("a refusal", async || {
        late.info("SELECT 1").await.is_err_and(|status| status.code() == Code::Unavailable)
    })
    .await;
    assert_eq!(batches.try_fold(0, async |rows, batch| Ok(rows + batch.num_rows())).await.unwrap(), 10_000_000);
    assert!(tokio::task::block_in_place(|| server.wait()).unwrap().success());
}

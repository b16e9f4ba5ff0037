//! `warpframe serve`, through arrow-flight's client. Each test starts its own server on the loopback interface.

mod device;
mod guards;
mod lifetimes;
mod protocol;

use std::net::SocketAddr;

use arrow_flight::FlightInfo;
use arrow_flight::error::FlightError;
use arrow_flight::sql::client::FlightSqlServiceClient;
use futures::TryStreamExt;
use tempfile::TempDir;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use warpframe::arrow::array::RecordBatch;
use warpframe::server::{Options, Server};
use warpframe::{DeviceChoice, Engine, EngineBuilder};

use crate::support::texts;

const LINE: &str = "TRAIN linear_regression INTO line TARGET y AS SELECT value AS x, 2 * value + 1 AS y FROM range(9)";
const ENDLESS: &str = "SELECT sum(value % 7) FROM range(1000000000000)";

/// Its root is `folder/root`, with the model store in it.
struct Served {
    address: SocketAddr,
    folder: TempDir,
    engine: Engine,
}

impl Served {
    async fn new() -> Served {
        Served::with(Engine::builder().device(DeviceChoice::Cpu), Options::default()).await
    }

    async fn with(builder: EngineBuilder, options: Options) -> Served {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().join("root");
        std::fs::create_dir(&root).unwrap();
        let engine = builder.models(root.join("models").display().to_string()).build().unwrap();
        let server = Server::bind(&engine, Options { listen: "127.0.0.1:0".into(), root, ..options }).await.unwrap();
        let address = server.address().unwrap();
        tokio::spawn(server.run(std::future::pending()));
        Served { address, folder, engine }
    }

    async fn client(&self) -> Client {
        Client::of(self.address).await
    }
}

async fn channel(address: impl std::fmt::Display) -> Channel {
    Endpoint::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap()
}

#[derive(Clone)]
pub struct Client(FlightSqlServiceClient<Channel>);

fn status_of(error: FlightError) -> Status {
    match error {
        FlightError::Tonic(status) => *status,
        other => Status::unknown(other.to_string()),
    }
}

impl Client {
    pub async fn of(address: impl std::fmt::Display) -> Client {
        Client(FlightSqlServiceClient::new(channel(address).await))
    }

    async fn info(&mut self, sql: &str) -> Result<FlightInfo, Status> {
        self.0.execute(sql.into(), None).await.map_err(status_of)
    }

    async fn fetch(&mut self, info: &FlightInfo) -> Result<Vec<RecordBatch>, Status> {
        let batches = self.0.do_get(info.endpoint[0].ticket.clone().unwrap()).await.map_err(status_of)?;
        batches.try_collect().await.map_err(status_of)
    }

    /// All values, row by row.
    async fn read(&mut self, info: FlightInfo) -> Vec<String> {
        self.fetch(&info).await.unwrap().iter().flat_map(texts).flatten().collect()
    }

    async fn attempt(&mut self, sql: &str) -> Result<Vec<RecordBatch>, Status> {
        let info = self.info(sql).await?;
        self.fetch(&info).await
    }

    pub async fn run(&mut self, sql: &str) -> Vec<String> {
        let batches = self.attempt(sql).await.unwrap_or_else(|status| panic!("{status}\nin: {sql}"));
        batches.iter().flat_map(texts).flatten().collect()
    }

    /// Returns the message.
    async fn refused(&mut self, sql: &str, code: Code) -> String {
        let Err(status) = self.attempt(sql).await else { panic!("no error from: {sql}") };
        assert_eq!(status.code(), code, "{status}\nin: {sql}");
        status.message().into()
    }
}

/// Waits until it holds, and fails after a generous time.
async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = std::time::Instant::now();
    while !holds().await {
        assert!(started.elapsed().as_secs() < 60, "never: {what}");
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}

//! An Arrow Flight SQL server for an [`Engine`].
//!
//! ```no_run
//! # async fn serve(engine: warpframe::Engine) -> std::io::Result<()> {
//! use warpframe::server::{Options, Server};
//!
//! let server = Server::bind(&engine, Options { root: "data".into(), ..Options::default() }).await?;
//! server.run(async { tokio::signal::ctrl_c().await.unwrap_or_default() }).await
//! # }
//! ```

pub(crate) mod auth;
mod clients;
mod connection;
pub(crate) mod entrance;
mod incoming;
mod metadata;
mod outgoing;
mod service;
mod statements;
mod status;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arrow_flight::flight_service_server::FlightServiceServer;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::service::interceptor::InterceptedService;
use tonic_health::ServingStatus;

use crate::Engine;
use auth::Token;
use clients::Clients;
use entrance::{Entrance, failed};
use service::Service;

/// Of one gRPC message, of that once it is decompressed, and of all the parameters of one execution.
const MOST_MESSAGE_BYTES: usize = 256 << 20;
const MOST_CALLS_OF_A_CONNECTION: u32 = 128;
/// A client whose machine is gone is noticed within twice this.
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// For the last bytes of results that are complete.
const CLOSING_TIME: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Options {
    /// An address that is not loopback needs a token.
    pub listen: String,
    /// The only local folder that SQL may touch, and where its relative paths start.
    pub root: PathBuf,
    /// SQL may touch what is under these, such as `s3://bucket/folder`.
    pub allowed_urls: Vec<String>,
    /// Refuses whatever changes a table, a model or a file.
    pub read_only: bool,
    pub token: Option<String>,
    /// The PEM files of the certificate chain and of its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub most_connections: usize,
    /// How many statements may run or wait for the device at once.
    pub most_statements: usize,
    /// After this, an unused prepared statement or an unread result is dropped.
    pub idle_timeout: Duration,
    /// How long running statements may take to finish at shutdown.
    pub drain_timeout: Duration,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            listen: "127.0.0.1:50051".into(),
            root: ".".into(),
            allowed_urls: Vec::new(),
            read_only: false,
            token: None,
            tls: None,
            most_connections: 1000,
            most_statements: 256,
            idle_timeout: Duration::from_secs(1800),
            drain_timeout: Duration::from_secs(60),
        }
    }
}

/// Listens, and answers once it is [run](Server::run). Its clients share the engine's tables and models.
pub struct Server {
    listener: TcpListener,
    transport: tonic::transport::Server,
    clients: Arc<Clients>,
    token: Token,
    drain_timeout: Duration,
}

impl Server {
    pub async fn bind(engine: &Engine, options: Options) -> io::Result<Server> {
        let Entrance { listener, transport, token, session } = Entrance::open(engine, &options).await?;
        let transport = transport
            .max_concurrent_streams(MOST_CALLS_OF_A_CONNECTION)
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_INTERVAL));
        let clients = Arc::new(Clients::new(session, &options));
        Ok(Server { transport, listener, clients, token, drain_timeout: options.drain_timeout })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until `stop` is ready. It then takes no new statements, and lets the others finish.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> io::Result<()> {
        tracing::info!("listening on {}", self.address()?);
        let (clients, token, closing) = (self.clients, self.token, CancellationToken::new());
        let flight = FlightServiceServer::new(Service { clients: clients.clone(), token: token.clone() })
            .max_decoding_message_size(MOST_MESSAGE_BYTES);
        let (health, health_service) = tonic_health::server::health_reporter();
        let report = async |status| {
            for service in ["", <FlightServiceServer<Service> as tonic::server::NamedService>::NAME] {
                health.set_service_status(service, status).await;
            }
        };
        report(ServingStatus::Serving).await;
        let router = self.transport.add_service(health_service).add_service(InterceptedService::new(flight, token));
        let serving = router
            .serve_with_incoming_shutdown(connection::accepted(self.listener, clients.clone()), closing.cancelled());
        let ending = async {
            stop.await;
            tracing::info!("draining");
            report(ServingStatus::NotServing).await;
            if tokio::time::timeout(self.drain_timeout, clients.drain()).await.is_err() {
                tracing::warn!("statements that are still running are cancelled");
                clients.cancel_all();
            }
            closing.cancel();
            tokio::time::sleep(CLOSING_TIME).await;
        };
        tokio::select! {
            served = serving => served.map_err(|error| failed("serve", &error))?,
            () = ending => {}
            () = clients.expire_idle_state() => {}
        }
        tracing::info!("stopped");
        Ok(())
    }
}

//! One machine of a cluster.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;

use super::Workers;
use super::channels::Dialler;
use crate::Engine;
use crate::server::Options;
use crate::server::entrance::{Entrance, failed};

/// Of a plan with its models, or of a command.
const MOST_MESSAGE_BYTES: usize = 2 << 30;

/// The fields that [`Options`] has too mean the same.
#[derive(Clone)]
pub struct WorkerOptions {
    pub listen: String,
    pub root: PathBuf,
    pub allowed_urls: Vec<String>,
    /// It is the same for all of a cluster.
    pub token: Option<String>,
    pub tls: Option<(PathBuf, PathBuf)>,
    /// The PEM file by which it trusts the other workers. By default, its own chain.
    pub tls_ca: Option<PathBuf>,
    /// A coordinator or a worker that is silent for this long is taken as lost, and what was held for it is freed.
    pub timeout: Duration,
    pub drain_timeout: Duration,
}

impl Default for WorkerOptions {
    fn default() -> WorkerOptions {
        let (Options { root, allowed_urls, token, tls, drain_timeout, .. }, listen) =
            (Options::default(), "127.0.0.1:50052".into());
        WorkerOptions {
            listen,
            root,
            allowed_urls,
            token,
            tls,
            tls_ca: None,
            timeout: Workers::USUAL_TIMEOUT,
            drain_timeout,
        }
    }
}

/// Listens, and works once it is [run](Worker::run), on the engine's devices and within its limits.
pub struct Worker {
    entrance: Entrance,
    dialler: Dialler,
    drain_timeout: Duration,
}

impl Worker {
    pub async fn bind(engine: &Engine, options: WorkerOptions) -> io::Result<Worker> {
        let WorkerOptions { listen, root, allowed_urls, token, tls, tls_ca, timeout, drain_timeout } = options;
        let authority = tls_ca.or_else(|| tls.clone().map(|(chain, _)| chain));
        let dialler = Dialler::new(token.as_deref(), authority.as_deref(), timeout)?;
        let options = Options { listen, root, allowed_urls, token, tls, read_only: true, ..Options::default() };
        let mut entrance = Entrance::open(engine, &options).await?;
        entrance.transport = entrance
            .transport
            .http2_keepalive_interval(Some(timeout / 3))
            .http2_keepalive_timeout(Some(timeout * 2 / 3));
        Ok(Worker { entrance, dialler, drain_timeout })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.entrance.listener.local_addr()
    }

    /// Works until `stop` is ready. It then takes no new tasks, and lets the others finish.
    pub async fn run(self, stop: impl Future<Output = ()>) -> io::Result<()> {
        tracing::info!("listening on {}", self.address()?);
        let (Entrance { listener, mut transport, token, session }, closing) = (self.entrance, CancellationToken::new());
        let service = session.into_worker(Arc::new(self.dialler)).into_worker_server();
        let router = transport
            .add_service(tonic_health::server::health_reporter().1)
            .add_service(InterceptedService::new(service.max_decoding_message_size(MOST_MESSAGE_BYTES), token));
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        let ending = async {
            stop.await;
            tracing::info!("draining");
            closing.cancel();
            tokio::time::sleep(self.drain_timeout).await;
        };
        tokio::select! {
            served = router.serve_with_incoming_shutdown(incoming, closing.cancelled()) => {
                served.map_err(|error| failed("serve", &error))?
            }
            () = ending => tracing::warn!("tasks that are still running are cancelled"),
        }
        tracing::info!("stopped");
        Ok(())
    }
}

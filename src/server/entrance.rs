//! What a server and a worker have in common: the address, the token, TLS, and the bounds of what may be touched.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::net::TcpListener;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use warpframe_sql::{Restrictions, Session};

use super::Options;
use super::auth::Token;
use crate::Engine;

pub(crate) const WINDOW_BYTES: u32 = 8 << 20;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Entrance {
    pub listener: TcpListener,
    pub transport: Server,
    pub token: Token,
    pub session: Session,
}

pub(crate) fn failed(doing: impl std::fmt::Display, error: &dyn std::error::Error) -> io::Error {
    let last = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    io::Error::other(format!("cannot {doing}: {last}"))
}

pub(crate) fn read_pem(path: &Path) -> io::Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| failed(format!("read {}", path.display()), &error))
}

fn with_tls(transport: Server, (chain, key): &(PathBuf, PathBuf)) -> io::Result<Server> {
    let identity = Identity::from_pem(read_pem(chain)?, read_pem(key)?);
    transport
        .tls_config(ServerTlsConfig::new().identity(identity).timeout(HANDSHAKE_TIMEOUT))
        .map_err(|error| failed(format!("use {} and {} for TLS", chain.display(), key.display()), &error))
}

impl Entrance {
    pub async fn open(engine: &Engine, options: &Options) -> io::Result<Entrance> {
        let unusable = |error: io::Error| failed(format!("listen on {}", options.listen), &error);
        let addresses: Vec<SocketAddr> = tokio::net::lookup_host(&options.listen).await.map_err(unusable)?.collect();
        let (token, is_local) =
            (Token::new(options.token.as_deref())?, addresses.iter().all(|at| at.ip().is_loopback()));
        if !is_local && !token.is_needed() {
            return Err(unusable(io::Error::other(
                "an address that is not loopback needs a token; set WARPFRAME_TOKEN",
            )));
        } else if !is_local && options.tls.is_none() {
            tracing::warn!("without TLS, the token and the data cross the network in the clear");
        }
        let restrictions = Restrictions {
            root: options.root.clone(),
            urls: options.allowed_urls.clone(),
            hidden: options.tls.iter().map(|(_, key)| key.clone()).collect(),
            read_only: options.read_only,
        };
        let session =
            engine.session.restricted(&restrictions).map_err(|error| io::Error::other(crate::Error::from(error)))?;
        let transport =
            Server::builder().initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(2 * WINDOW_BYTES);
        let transport = options.tls.iter().try_fold(transport, with_tls)?;
        Ok(Entrance { transport, listener: TcpListener::bind(&addresses[..]).await.map_err(unusable)?, token, session })
    }
}

//! Connections to workers, which carry the token and notice silence.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use datafusion::common::{DataFusionError, Result};
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{ChannelResolver, WorkerChannel};
use parking_lot::Mutex;
use tonic::body::Body;
use tonic::codegen::http::Request;
use tonic::metadata::MetadataMap;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tower::ServiceExt;
use url::Url;

use crate::server::auth::Token;
use crate::server::entrance::{WINDOW_BYTES, read_pem};

pub(super) struct Dialler {
    credentials: MetadataMap,
    tls: Option<ClientTlsConfig>,
    timeout: Duration,
    /// Each connects again by itself after a failure.
    open: Mutex<HashMap<Url, Channel>>,
}

impl Dialler {
    pub fn new(token: Option<&str>, authority: Option<&Path>, timeout: Duration) -> io::Result<Dialler> {
        let mut credentials = MetadataMap::new();
        Token::new(token)?.as_header().map(|header| credentials.insert("authorization", header));
        let trusting = |pem| ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)).timeout(timeout);
        let tls = authority.map(read_pem).transpose()?.map(trusting);
        Ok(Dialler { credentials, tls, timeout, open: Mutex::default() })
    }

    fn channel(&self, url: &Url) -> Result<Channel, tonic::transport::Error> {
        let mut open = self.open.lock();
        if let Some(channel) = open.get(url) {
            return Ok(channel.clone());
        }
        let endpoint = Endpoint::from_shared(url.to_string())?
            .connect_timeout(self.timeout)
            .http2_keep_alive_interval(self.timeout / 3)
            .keep_alive_timeout(self.timeout * 2 / 3)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(i32::MAX as u32);
        let channel = self.tls.clone().into_iter().try_fold(endpoint, Endpoint::tls_config)?.connect_lazy();
        Ok(open.entry(url.clone()).or_insert(channel).clone())
    }
}

#[tonic::async_trait]
impl ChannelResolver for Dialler {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let channel = self.channel(url).map_err(|error| DataFusionError::External(error.into()))?;
        let credentials = self.credentials.clone().into_headers();
        Ok(create_worker_client(BoxCloneSyncChannel::new(channel.map_request(move |mut request: Request<Body>| {
            request.headers_mut().extend(credentials.clone());
            request
        }))))
    }
}

//! A cluster: [`Worker`]s, and an [`Engine`](crate::Engine) that is told of them as [`Workers`].
//!
//! ```no_run
//! # async fn train() -> Result<(), warpframe::Error> {
//! use warpframe::{Engine, cluster::Workers};
//!
//! let workers = Workers::new(["10.0.0.1:50052", "10.0.0.2:50052"]).token("secret");
//! let engine = Engine::builder().workers(workers).build()?;
//! engine.sql("TRAIN kmeans FROM '/shared/points/'").await?.batches().await?;
//! # Ok(())
//! # }
//! ```

mod channels;
mod worker;

use std::path::PathBuf;
use std::time::Duration;

use datafusion::common::{DataFusionError, Result, config_datafusion_err, config_err};
use url::Url;
use warpframe_sql::Cluster;

use channels::Dialler;
pub use worker::{Worker, WorkerOptions};

/// How to reach a cluster.
#[derive(Clone)]
pub struct Workers {
    addresses: Vec<String>,
    token: Option<String>,
    authority: Option<PathBuf>,
    timeout: Duration,
}

impl std::fmt::Debug for Workers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(&self.addresses).finish()
    }
}

impl Workers {
    pub const USUAL_TIMEOUT: Duration = Duration::from_secs(15);

    /// Each is `host:port`, or a URL with `http` or `https`. The workers must reach one another by the same ones.
    pub fn new(addresses: impl IntoIterator<Item = impl Into<String>>) -> Workers {
        let addresses = addresses.into_iter().map(Into::into).collect();
        Workers { addresses, token: None, authority: None, timeout: Workers::USUAL_TIMEOUT }
    }

    pub fn token(self, token: impl Into<String>) -> Workers {
        Workers { token: Some(token.into()), ..self }
    }

    /// Uses TLS, and trusts the certificates that this PEM file's have signed.
    pub fn tls_ca(self, path: impl Into<PathBuf>) -> Workers {
        Workers { authority: Some(path.into()), ..self }
    }

    /// A worker that is silent for this long is taken as lost. One that is merely busy is never silent.
    pub fn timeout(self, timeout: Duration) -> Workers {
        Workers { timeout, ..self }
    }

    fn url(&self, address: &str) -> Result<Url> {
        let (scheme, address) = (if self.authority.is_some() { "https" } else { "http" }, address.trim());
        let url = Url::parse(&if address.contains("://") { address.into() } else { format!("{scheme}://{address}") });
        let is_bare = |url: &Url| url.path() == "/" && url.query().is_none() && !url.authority().contains('@');
        match url
            .ok()
            .filter(is_bare)
            .ok_or_else(|| config_datafusion_err!("a worker's address must be host:port, or such a URL"))?
        {
            url if url.scheme() == scheme => Ok(url),
            url if url.scheme() == "https" => {
                config_err!("{url} needs --tls-ca, the certificate that has signed the worker's")
            }
            url => config_err!("the address {url} must start with {scheme}://"),
        }
    }

    pub(crate) fn cluster(&self) -> Result<Cluster> {
        let workers: Vec<Url> = self.addresses.iter().map(|address| self.url(address)).collect::<Result<_>>()?;
        if workers.is_empty() || self.timeout.is_zero() {
            return config_err!("a cluster needs a worker, and a time-out above 0");
        } else if let Some(twice) = (1..workers.len()).find(|&at| workers[..at].contains(&workers[at])) {
            return config_err!("the worker {} is named twice", workers[twice]);
        }
        let dialler = Dialler::new(self.token.as_deref(), self.authority.as_deref(), self.timeout)?;
        let is_refusal = |error: &DataFusionError| match error.find_root() {
            DataFusionError::External(inner) => inner
                .downcast_ref::<tonic::Status>()
                .is_some_and(|status| status.code() == tonic::Code::Unauthenticated),
            _ => false,
        };
        Ok(Cluster { workers, channels: std::sync::Arc::new(dialler), patience: self.timeout / 3, is_refusal })
    }
}

//! `--workers`, and `warpframe worker`.

use std::path::PathBuf;
use std::time::Duration;

use warpframe::cluster::{self, WorkerOptions, Workers};
use warpframe::{DeviceChoice, EngineBuilder};

use super::Failure;
use super::services::{Common, token};

#[derive(clap::Args)]
pub struct Cluster {
    /// Run large jobs on these workers. They must have the token in $WARPFRAME_TOKEN, if any.
    #[arg(long, global = true, value_name = "URL,URL", value_delimiter = ',')]
    workers: Vec<String>,
    /// Reach workers by TLS, and trust those whose certificates this one has signed.
    #[arg(long, global = true, value_name = "PEM")]
    tls_ca: Option<PathBuf>,
    /// A machine of the cluster that is silent for this long is taken as lost.
    #[arg(
        long,
        global = true,
        value_name = "SECONDS",
        default_value_t = Workers::USUAL_TIMEOUT.as_secs() as u32,
        value_parser = clap::value_parser!(u32).range(1..)
    )]
    worker_timeout: u32,
}

impl Cluster {
    fn timeout(&self) -> Duration {
        Duration::from_secs(self.worker_timeout.into())
    }

    pub fn told_to(&self, builder: EngineBuilder) -> EngineBuilder {
        let workers = token().into_iter().fold(Workers::new(&self.workers).timeout(self.timeout()), Workers::token);
        if self.workers.is_empty() {
            builder
        } else {
            builder.workers(self.tls_ca.iter().fold(workers, Workers::tls_ca))
        }
    }
}

/// Be one of a cluster's workers. Coordinators must present $WARPFRAME_TOKEN, if it is set.
#[derive(clap::Args)]
pub struct Worker {
    /// An address that is not loopback needs a token.
    #[arg(long, value_name = "HOST:PORT", default_value_t = WorkerOptions::default().listen)]
    listen: String,
    #[command(flatten)]
    common: Common,
}

impl Worker {
    pub async fn run(&self, builder: EngineBuilder, device: DeviceChoice, cluster: &Cluster) -> Result<(), Failure> {
        if !cluster.workers.is_empty() {
            return Err("a worker takes no --workers; it learns of the others from the coordinator".into());
        }
        let warpframe::server::Options { root, allowed_urls, token, tls, drain_timeout, .. } = self.common.options();
        let (listen, tls_ca, timeout) = (self.listen.clone(), cluster.tls_ca.clone(), cluster.timeout());
        let options = WorkerOptions { listen, root, allowed_urls, token, tls, tls_ca, timeout, drain_timeout };
        let engine = self.common.engine(builder, device)?;
        Ok(cluster::Worker::bind(&engine, options).await?.run(super::services::stop_signal()?).await?)
    }
}

//! `warpframe serve`, and what `warpframe worker` shares with it.

use std::path::PathBuf;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use warpframe::server::{Options, Server};
use warpframe::{DeviceChoice, Engine, EngineBuilder};

use super::Failure;

fn size(text: &str) -> Result<usize, &'static str> {
    warpframe_sql::parse_size(text).ok_or("it must be a size such as 8GB")
}

pub fn token() -> Option<String> {
    std::env::var_os("WARPFRAME_TOKEN").map(|token| token.to_string_lossy().into())
}

pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[derive(clap::Args)]
pub struct Common {
    /// The only local folder that SQL may touch, and where its relative paths start.
    #[arg(long, value_name = "DIR", default_value = ".")]
    root: PathBuf,
    /// Let SQL touch what is under this URL, such as s3://bucket/folder. May be repeated.
    #[arg(long, value_name = "URL")]
    allow: Vec<String>,
    /// The certificate chain for TLS.
    #[arg(long, value_name = "PEM", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key.
    #[arg(long, value_name = "PEM", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The host memory that all statements together may hold.
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<usize>,
    /// The device memory that all statements and cached tables together may hold.
    #[arg(long, value_name = "SIZE", value_parser = size)]
    device_memory_limit: Option<usize>,
    /// How long running statements may take to finish after SIGTERM.
    #[arg(long, value_name = "SECONDS", default_value_t = Options::default().drain_timeout.as_secs() as u32)]
    drain_timeout: u32,
    /// What is logged to standard error: off, error, warn, info or debug.
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log: LevelFilter,
}

impl Common {
    pub fn options(&self) -> Options {
        Options {
            root: self.root.clone(),
            allowed_urls: self.allow.clone(),
            token: token(),
            tls: self.tls_cert.clone().zip(self.tls_key.clone()),
            drain_timeout: Duration::from_secs(self.drain_timeout.into()),
            ..Options::default()
        }
    }

    /// Also readies the process for a long life.
    pub fn engine(&self, mut builder: EngineBuilder, device: DeviceChoice) -> Result<Engine, Failure> {
        // The libraries below would log headers, and the token in them.
        let ours = Targets::new().with_target("warpframe", self.log);
        tracing_subscriber::registry()
            .with(tracing_subscriber::fmt::layer().with_writer(std::io::stderr))
            .with(ours)
            .init();
        builder = self.memory_limit.into_iter().fold(builder, EngineBuilder::memory_limit);
        let engine = self.device_memory_limit.into_iter().fold(builder, EngineBuilder::device_memory_limit).build()?;
        if device == DeviceChoice::Auto {
            engine.open_gpu_in_background();
        }
        super::memory::keep_giving_back();
        Ok(engine)
    }
}

/// Serve Arrow Flight SQL. Clients must present $WARPFRAME_TOKEN, if it is set.
#[derive(clap::Args)]
pub struct Serve {
    /// An address that is not loopback needs a token.
    #[arg(long, value_name = "HOST:PORT", default_value_t = Options::default().listen)]
    listen: String,
    #[command(flatten)]
    common: Common,
    /// Refuse whatever changes a table, a model or a file.
    #[arg(long)]
    read_only: bool,
    /// Run the SQL in this file first, such as views or cached tables for a read-only server.
    #[arg(long, value_name = "FILE")]
    init: Option<PathBuf>,
    #[arg(long, value_name = "COUNT", default_value_t = Options::default().most_connections)]
    max_connections: usize,
    /// How many statements may run or wait for the device at once.
    #[arg(long, value_name = "COUNT", default_value_t = Options::default().most_statements)]
    max_statements: usize,
    /// After this, an unused prepared statement or an unread result is dropped.
    #[arg(long, value_name = "SECONDS", default_value_t = Options::default().idle_timeout.as_secs() as u32)]
    idle_timeout: u32,
}

impl Serve {
    pub async fn run(&self, builder: EngineBuilder, device: DeviceChoice) -> Result<(), Failure> {
        let engine = self.common.engine(builder, device)?;
        if let Some(path) = &self.init {
            engine.sql(&super::read_file(path)?).await?.batches().await?;
        }
        let options = Options {
            listen: self.listen.clone(),
            read_only: self.read_only,
            most_connections: self.max_connections,
            most_statements: self.max_statements,
            idle_timeout: Duration::from_secs(self.idle_timeout.into()),
            ..self.common.options()
        };
        Ok(Server::bind(&engine, options).await?.run(stop_signal()?).await?)
    }
}

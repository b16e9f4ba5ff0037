//! Reads SQL from the arguments, a file, standard input or a terminal, and runs it.

#[cfg(feature = "cluster")]
mod cluster;
mod commands;
mod help;
mod last_result;
mod lexer;
mod memory;
mod messages;
mod output;
mod plot;
mod runner;
#[cfg(feature = "server")]
mod services;
mod shell;
mod table;
mod waiting;

use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

pub use messages::report_failure;
use output::Format;
use runner::Runner;
use tokio::runtime::Handle;
use warpframe::{DeviceChoice, Engine};
use warpframe_sql::MOST_SCRIPT_BYTES;

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// SQL and machine learning on the GPU, from Parquet to predictions.
#[derive(clap::Parser)]
#[command(version)]
pub struct Arguments {
    /// Run this SQL and exit. May be repeated.
    #[arg(short, long, value_name = "SQL", allow_hyphen_values = true)]
    command: Vec<String>,
    /// Run the SQL in this file and exit. May be repeated.
    #[arg(short, long, conflicts_with = "command")]
    file: Vec<PathBuf>,
    /// How results are written to standard output.
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    /// Write each statement's time to standard error.
    #[arg(long)]
    timing: bool,
    /// Where work runs: auto, gpu or cpu.
    #[arg(long, global = true, env = "WARPFRAME_DEVICE", default_value_t = DeviceChoice::Auto)]
    device: DeviceChoice,
    /// Where models are kept: a folder, a URL such as s3://bucket/models, or memory:// for nowhere.
    #[arg(
        long,
        global = true,
        env = "WARPFRAME_MODELS",
        value_name = "DIR-OR-URL",
        default_value = ".warpframe/models"
    )]
    models: String,
    #[cfg(feature = "cluster")]
    #[command(flatten)]
    cluster: cluster::Cluster,
    #[cfg(feature = "server")]
    #[command(subcommand)]
    service: Option<Service>,
}

#[cfg(feature = "server")]
#[derive(clap::Subcommand)]
enum Service {
    Serve(services::Serve),
    #[cfg(feature = "cluster")]
    Worker(cluster::Worker),
}

fn read_script(name: &str, reader: io::Result<impl Read>) -> Result<String, Failure> {
    let text = reader.and_then(|reader| io::read_to_string(reader.take(MOST_SCRIPT_BYTES as u64 + 1)));
    match text.map_err(|cause| format!("cannot read {name}: {cause}"))? {
        text if text.len() > MOST_SCRIPT_BYTES => {
            Err(format!("{name} is longer than the limit of {} MiB", MOST_SCRIPT_BYTES >> 20).into())
        }
        text => Ok(text),
    }
}

fn read_file(path: &Path) -> Result<String, Failure> {
    read_script(&path.display().to_string(), std::fs::File::open(path))
}

pub fn run(arguments: &Arguments, runtime: &Handle) -> Result<(), Failure> {
    let builder = Engine::builder().device(arguments.device).models(&arguments.models);
    #[cfg(feature = "cluster")]
    let builder = arguments.cluster.told_to(builder);
    #[cfg(feature = "server")]
    if let Some(service) = &arguments.service {
        if !arguments.command.is_empty() || !arguments.file.is_empty() {
            return Err("a service takes no -c or -f; serve takes its first statements from --init FILE".into());
        }
        return match service {
            Service::Serve(serve) => runtime.block_on(serve.run(builder, arguments.device)),
            #[cfg(feature = "cluster")]
            Service::Worker(worker) => runtime.block_on(worker.run(builder, arguments.device, &arguments.cluster)),
        };
    }
    let mut runner = Runner::new(builder.build()?, runtime.clone(), arguments.format, arguments.timing);
    let scripts = match (&arguments.command[..], &arguments.file[..]) {
        ([], []) if io::stdin().is_terminal() => {
            if arguments.device == DeviceChoice::Auto {
                runner.engine.open_gpu_in_background();
            }
            return shell::run(runner);
        }
        ([], []) => vec![read_script("standard input", Ok(io::stdin()))],
        ([], files) => files.iter().map(|path| read_file(path)).collect(),
        (commands, _) => commands.iter().cloned().map(Ok).collect(),
    };
    runner.keeps_results = scripts.iter().flatten().any(|script| script.contains(".plot") || script.contains(".read"));
    scripts.into_iter().try_for_each(|script| runner.run(&script?))
}

/// A reader that has seen enough, as `head` does, is no failure.
pub fn is_closed_pipe(failure: &Failure) -> bool {
    failure.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

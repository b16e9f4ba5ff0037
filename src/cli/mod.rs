//! Reads SQL from the arguments, a file, standard input or a terminal, and runs it.

mod output;
mod shell;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Instant;

use output::Format;
use tokio::runtime::Handle;
use warpframe::{DeviceChoice, Engine};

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
    #[arg(long, env = "WARPFRAME_DEVICE", default_value_t = DeviceChoice::Auto)]
    device: DeviceChoice,
}

struct Runner<'a> {
    engine: Engine,
    arguments: &'a Arguments,
    runtime: &'a Handle,
}

impl Runner<'_> {
    /// Stops at the first error.
    fn run(&self, script: &str) -> Result<(), Failure> {
        let mut started = Instant::now();
        for statement in self.engine.split(script.trim_start_matches('\u{feff}'))? {
            self.runtime.block_on(async {
                let mut results = self.engine.execute(statement).await?;
                let written = output::write(&mut results, self.arguments.format).await;
                results.take_warnings().iter().for_each(|warning| eprintln!("Warning: {warning}"));
                written
            })?;
            if self.arguments.timing {
                eprintln!("Time: {:.3} ms", started.elapsed().as_secs_f64() * 1e3);
            }
            started = Instant::now();
        }
        Ok(())
    }
}

pub fn run(arguments: &Arguments, runtime: &Handle) -> Result<(), Failure> {
    let runner = Runner { engine: Engine::builder().device(arguments.device).build()?, arguments, runtime };
    for command in &arguments.command {
        runner.run(command)?;
    }
    for path in &arguments.file {
        let script =
            std::fs::read_to_string(path).map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
        runner.run(&script)?;
    }
    match arguments.command.is_empty() && arguments.file.is_empty() {
        true if io::stdin().is_terminal() => shell::run(&runner),
        true => runner
            .run(&io::read_to_string(io::stdin()).map_err(|cause| format!("cannot read standard input: {cause}"))?),
        false => Ok(()),
    }
}

/// A reader that has seen enough, as `head` does, is no failure.
pub fn is_closed_pipe(failure: &Failure) -> bool {
    failure.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

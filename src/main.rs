//! The `warpframe` command.

mod cli;

use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments = <cli::Arguments as clap::Parser>::parse();
    // A panic reaches the user as its statement's error. The decoders' ones name the damaged file.
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build();
    let outcome = runtime.map_err(cli::Failure::from).and_then(|runtime| {
        let handle = runtime.handle().clone();
        let task = runtime.spawn_blocking(move || cli::run(&arguments, &handle));
        let outcome = runtime.block_on(task).unwrap_or_else(|panic| Err(panic.into()));
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Err(failure) if !cli::is_closed_pipe(&failure) => {
            cli::report_failure(&failure);
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

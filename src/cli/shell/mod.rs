//! The interactive shell: a statement ends with a semicolon, and an error does not end the shell.

mod completion;
mod editing;

use std::path::PathBuf;

use editing::Assistant;
use rustyline::error::ReadlineError;
use rustyline::{CompletionType, Config, Editor};

use super::messages::{report_failure, say, warn};
use super::runner::Runner;
use super::{Failure, is_closed_pipe};

const HISTORY_ENTRIES: usize = 10_000;

fn history_path() -> Option<PathBuf> {
    let usual = || Some(dirs::home_dir()?.join(".warpframe_history"));
    std::env::var_os("WARPFRAME_HISTORY").map(PathBuf::from).or_else(usual).filter(|path| path.file_name().is_some())
}

pub fn run(mut runner: Runner) -> Result<(), Failure> {
    (runner.is_interactive, runner.keeps_results) = (true, true);
    say(&format!("Warpframe {}. End a statement with ; and type .help for help.", env!("CARGO_PKG_VERSION")));
    let config = Config::builder().max_history_size(HISTORY_ENTRIES)?.history_ignore_space(true);
    let mut editor = Editor::with_config(config.completion_type(CompletionType::List).build())?;
    let mut history = history_path();
    if let Some(path) = history.as_ref().filter(|path| path.exists()) {
        editor.load_history(path).unwrap_or_else(|cause| warn(&format!("cannot read {}: {cause}", path.display())));
    }
    while !runner.has_quit {
        let last_columns = runner.last.iter().flat_map(|last| last.names().map(String::from)).collect();
        editor.set_helper(Some(Assistant {
            engine: runner.engine.clone(),
            runtime: runner.runtime.clone(),
            last_columns,
        }));
        let entry = match editor.readline("warpframe> ") {
            Ok(entry) => entry,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => break,
            Err(error) => return Err(error.into()),
        };
        if editor.add_history_entry(entry.trim_end())?
            && let Some(path) = &history
            && let Err(cause) = editor.append_history(path)
        {
            warn(&format!("cannot keep the history in {}: {cause}", path.display()));
            history = None;
        }
        match runner.run(editing::as_command(&entry).unwrap_or(&entry)) {
            Err(failure) if is_closed_pipe(&failure) => break,
            Err(failure) => report_failure(&failure),
            Ok(()) => {}
        }
    }
    Ok(())
}

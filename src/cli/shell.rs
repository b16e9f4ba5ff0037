//! The interactive shell: a statement ends with a semicolon, and an error does not end the shell.

use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use warpframe::DeviceChoice;

use super::{Failure, Runner};

pub(super) fn run(runner: &Runner) -> Result<(), Failure> {
    if runner.arguments.device == DeviceChoice::Auto {
        runner.engine.open_gpu_in_background();
    }
    eprintln!("Warpframe {}. End a statement with ; and leave with Ctrl-D.", env!("CARGO_PKG_VERSION"));
    let (mut editor, mut script) = (DefaultEditor::new()?, String::new());
    loop {
        match editor.readline(if script.is_empty() { "warpframe> " } else { "        -> " }) {
            Ok(line) if script.is_empty() && line.trim().is_empty() => {}
            Ok(line) => script.extend([&line, "\n"]),
            Err(ReadlineError::Interrupted) => script.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
        if script.trim_end().ends_with(';') {
            editor.add_history_entry(script.trim_end())?;
            if let Err(failure) = runner.run(&std::mem::take(&mut script)) {
                eprintln!("Error: {failure}");
            }
        }
    }
}

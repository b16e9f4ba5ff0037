//! Runs scripts: their statements, and the dot commands between them.

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use futures::TryStreamExt;
use tokio::runtime::Handle;
use warpframe::arrow::array::RecordBatch;
use warpframe::{Engine, Progress, Results, Statement};

use super::last_result::LastResult;
use super::lexer::split_at_command;
use super::output::{self, Format};
use super::table::Ends;
use super::waiting::Waiting;
use super::{Failure, commands, messages};

const USUAL_ROWS: usize = 40;

pub struct Runner {
    pub engine: Engine,
    pub runtime: Handle,
    pub format: Format,
    pub timing: bool,
    /// How many rows a table on a terminal shows.
    pub most_rows: usize,
    /// Whether Ctrl-C ends a statement, and not the process.
    pub is_interactive: bool,
    pub keeps_results: bool,
    pub last: Option<LastResult>,
    /// How many `.read`s are under way.
    pub nested_scripts: usize,
    pub has_quit: bool,
}

impl Runner {
    pub fn new(engine: Engine, runtime: Handle, format: Format, timing: bool) -> Runner {
        Runner {
            engine,
            runtime,
            format,
            timing,
            most_rows: USUAL_ROWS,
            is_interactive: false,
            keeps_results: false,
            last: None,
            nested_scripts: 0,
            has_quit: false,
        }
    }

    /// Stops at the first error.
    pub fn run(&mut self, script: &str) -> Result<(), Failure> {
        let (mut rest, mut lines_before) = (script.trim_start_matches('\u{feff}'), 0);
        while !rest.is_empty() && !self.has_quit {
            let (sql, command, after) = split_at_command(rest);
            let mut started = Instant::now();
            // Errors give their lines as the whole script has them.
            for statement in self.engine.split(&("\n".repeat(lines_before) + sql))? {
                self.runtime.clone().block_on(self.statement(statement))?;
                if self.timing {
                    messages::say(&format!("Time: {:.3} ms", started.elapsed().as_secs_f64() * 1e3));
                }
                started = Instant::now();
            }
            if !command.is_empty() {
                commands::run(self, command)?;
            }
            (rest, lines_before) = (after, lines_before + sql.matches('\n').count());
        }
        Ok(())
    }

    async fn statement(&mut self, statement: Statement) -> Result<(), Failure> {
        let (engine, progress) = (self.engine.clone(), Progress::default());
        let mut waiting = Waiting::new(progress.clone(), self.is_interactive)?;
        let mut results = waiting.on_task(async move { engine.execute_watched(statement, &progress).await }).await??;
        let written = self.write(&mut results, &mut waiting).await;
        drop(waiting);
        results.take_warnings().iter().for_each(|warning| messages::warn(warning));
        written
    }

    async fn write(&mut self, results: &mut Results, waiting: &mut Waiting) -> Result<(), Failure> {
        let (empty, on_terminal) = (RecordBatch::new_empty(results.schema()), io::stdout().is_terminal());
        let has_columns = empty.num_columns() > 0;
        let mut kept = (self.keeps_results && has_columns).then(|| LastResult::new(results.schema()));
        let (mut ends, mut all, mut has_written) = (Ends::new(results.schema(), self.most_rows), vec![empty], false);
        while let Some(batch) = waiting.on(results.try_next()).await?? {
            kept.iter_mut().for_each(|kept| kept.push(&batch));
            match self.format {
                _ if !has_columns => {}
                Format::Table if on_terminal => ends.push(batch),
                Format::Table => all.push(batch),
                format => {
                    if on_terminal {
                        waiting.hide();
                    }
                    let is_first = !std::mem::replace(&mut has_written, true);
                    io::stdout().write_all(&output::rows(&batch, format, is_first)?)?;
                }
            }
        }
        waiting.hide();
        self.last = kept.or(self.last.take());
        let text = match self.format {
            _ if !has_columns || has_written => Vec::new(),
            Format::Table if on_terminal => ends.fitted(console::Term::stdout().size().1.into())?.into(),
            Format::Table => output::whole_table(&all)?.into(),
            // The header waits until here, so that a statement that fails at once prints nothing.
            format => output::rows(&all[0], format, true)?,
        };
        Ok(io::stdout().write_all(&text)?)
    }
}

//! The dot commands.

use std::io::{self, Write};

use clap::ValueEnum;
use warpframe_models::names::suggestion;

use super::output::Format;
use super::runner::Runner;
use super::{Failure, help, plot, read_file};

const MOST_NESTED_SCRIPTS: usize = 16;

/// Each one's name, arguments and purpose.
pub const COMMANDS: &[(&str, &str, &str)] = &[
    (".help", "[TOPIC]", "This page, or one on an algorithm, train, predict, read_csv or plot"),
    (".tables", "", "List the tables"),
    (".models", "", "List the models"),
    (".plot", "scatter|line|histogram ...", "Plot the last result"),
    (".format", "table|csv|json", "Choose how results are written"),
    (".maxrows", "COUNT", "Choose how many rows a table shows"),
    (".timer", "on|off", "Show each statement's time"),
    (".read", "FILE", "Run a script"),
    (".quit", "", "Leave, as Ctrl-D does"),
];

const TABLES: &str = "SELECT table_name AS name, table_type AS kind FROM information_schema.tables \
                      WHERE table_schema <> 'information_schema' ORDER BY 1";

pub fn run(runner: &mut Runner, line: &str) -> Result<(), Failure> {
    let words = shlex::split(line.trim_end_matches(';')).ok_or("a quote is never closed")?;
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    match words[..] {
        [".help", ref topic @ ..] if topic.len() <= 1 => {
            io::stdout().write_all(help::page(topic.first().copied())?.as_bytes())?
        }
        [".tables"] => runner.run(TABLES)?,
        [".models"] => runner.run("SHOW MODELS")?,
        [".plot", ref arguments @ ..] => {
            plot::run(runner.last.as_ref().ok_or("there is no result to plot; run a query first")?, arguments)?;
        }
        [".format" | ".mode", name] if Format::from_str(name, true).is_ok() => {
            runner.format = Format::from_str(name, true)?
        }
        [".maxrows", count] if count.parse().is_ok_and(|count: usize| count > 0) => runner.most_rows = count.parse()?,
        [".timer", state @ ("on" | "off")] => runner.timing = state == "on",
        [".read", _] if runner.nested_scripts == MOST_NESTED_SCRIPTS => {
            return Err(format!("scripts read one another more than {MOST_NESTED_SCRIPTS} deep").into());
        }
        [".read", path] => {
            let script = read_file(path.as_ref())?;
            runner.nested_scripts += 1;
            let outcome = runner.run(&script);
            runner.nested_scripts -= 1;
            outcome?;
        }
        [".quit" | ".exit"] => runner.has_quit = true,
        _ => {
            let written = words.first().copied().unwrap_or_default();
            return Err(match COMMANDS.iter().find(|command| command.0 == written) {
                Some((name, arguments, _)) => format!("write it as: {name} {arguments}").into(),
                None => format!(
                    "there is no command {written}{}",
                    suggestion(written, COMMANDS.iter().map(|command| command.0))
                )
                .into(),
            });
        }
    }
    Ok(())
}

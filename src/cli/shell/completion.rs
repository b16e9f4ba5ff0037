//! Completes the word before the cursor with the names that can stand there.

use std::time::Duration;

use rustyline::Context;
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use warpframe::Names;
use warpframe_models::metrics::METRICS;
use warpframe_models::options::{self, OptionSpec};
use warpframe_models::pipeline::VALIDATE_OPTIONS;
use warpframe_models::registry::{ALGORITHMS, Algorithm};
use warpframe_sql::{KEYWORDS, TABLE_FUNCTIONS, TableFunction, relation_position};

use super::editing::Assistant;
use crate::cli::commands::COMMANDS;
use crate::cli::help;
use crate::cli::lexer::{Kind, significant};
use crate::cli::messages::printable;

/// A remote model store must not freeze the keyboard.
const PATIENCE: Duration = Duration::from_secs(2);

fn words<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<Pair> {
    words.into_iter().map(|word| Pair { display: word.into(), replacement: word.into() }).collect()
}

/// Names, in quotes where they need them.
fn names<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<Pair> {
    let pair = |name: &String| {
        let is_plain = matches!(significant(name)[..], [(Kind::Word, word)] if word == name)
            && !KEYWORDS.contains(&&*name.to_uppercase());
        let replacement = if is_plain { name.clone() } else { format!("\"{}\"", name.replace('"', "\"\"")) };
        Pair { display: name.clone(), replacement }
    };
    names.into_iter().filter(|name| printable(name) == **name).map(pair).collect()
}

fn options_of(function: &str) -> &'static [OptionSpec] {
    let of_table = TableFunction::named(function).map(|known| known.options);
    let of_algorithm = Algorithm::named(function.trim_start_matches("fit_")).map(|algorithm| algorithm.options);
    let of_metric = METRICS.iter().find(|metric| metric.name == function).map(|metric| metric.options());
    of_table.or(of_algorithm).or(of_metric).unwrap_or(if function == "validate" { VALIDATE_OPTIONS } else { &[] })
}

fn takes_model(function: &str) -> bool {
    TableFunction::named(function).is_some_and(TableFunction::takes_model)
}

/// The function in whose parentheses the tokens end, the word before it, and the commas since.
fn open_call(tokens: &[String]) -> Option<(&str, &str, usize)> {
    let (mut depth, mut commas) = (0, 0);
    for (at, token) in tokens.iter().enumerate().rev() {
        match token.as_str() {
            "(" | "[" if depth == 0 => {
                let before = |steps: usize| at.checked_sub(steps).map_or("", |at| tokens[at].as_str());
                return Some((before(1), before(2), commas));
            }
            "(" | "[" => depth -= 1,
            ")" | "]" => depth += 1,
            "," if depth == 0 => commas += 1,
            _ => {}
        }
    }
    None
}

impl Assistant {
    fn soon<T: Default>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(async { tokio::time::timeout(PATIENCE, work).await.unwrap_or_default() })
    }

    /// Those of the tables and files that the entry names, or else all that are known.
    fn columns(&self, entry: &str, known: &Names) -> Vec<Pair> {
        let mut columns = Vec::new();
        for (kind, text) in significant(entry) {
            match kind {
                Kind::Text => columns.extend(self.soon(self.engine.columns_of_file(text.trim_matches('\'')))),
                _ => {
                    let tables =
                        known.tables.iter().filter(|(name, _)| name.eq_ignore_ascii_case(text.trim_matches('"')));
                    columns.extend(tables.flat_map(|table| table.1.clone()));
                }
            }
        }
        if columns.is_empty() {
            columns.extend(known.tables.iter().flat_map(|table| &table.1).chain(&self.last_columns).cloned());
        }
        names(&columns)
    }

    fn for_command(&self, before: &str) -> Vec<Pair> {
        match before.split_whitespace().collect::<Vec<_>>()[..] {
            [] => words(COMMANDS.iter().map(|command| command.0)),
            [".help"] => words(help::topics()),
            [".format"] => words(["table", "csv", "json"]),
            [".timer"] => words(["on", "off"]),
            [".plot"] => words(["scatter", "line", "histogram"]),
            [".plot", ..] => [names(&self.last_columns), words(["by", "bins", "to"])].concat(),
            _ => Vec::new(),
        }
    }

    fn for_sql(&self, entry: &str, before: &str, typed: &str) -> Vec<Pair> {
        let known = self.soon(async { self.engine.names().await.unwrap_or_default() });
        let tokens: Vec<String> = significant(before).into_iter().map(|(_, text)| text.to_lowercase()).collect();
        let tokens = tokens.rsplit(|token| token == ";").next().unwrap_or_default();
        let last = |steps: usize| tokens.len().checked_sub(steps).map_or("", |at| tokens[at].as_str());
        let learners =
            || Algorithm::all().filter(|algorithm| algorithm.is_table_function()).map(|algorithm| algorithm.name());
        let functions = || TABLE_FUNCTIONS.iter().map(|function| function.name).chain(learners());
        let tables = || names(known.tables.iter().map(|table| &table.0));
        let as_typed =
            |word: &&str| if typed.contains(char::is_lowercase) { word.to_lowercase() } else { word.to_string() };
        let keywords = KEYWORDS.iter().map(as_typed).map(|word| Pair { display: word.clone(), replacement: word });
        match (last(1), open_call(tokens)) {
            ("", _) => keywords.collect(),
            ("train", _) => words(ALGORITHMS.iter().map(|algorithm| algorithm.name())),
            ("set" | "show", _) if tokens.len() == 1 => {
                [words(known.settings.iter().map(String::as_str)), keywords.collect()].concat()
            }
            ("call", _) => words(functions().filter(|name| relation_position(name).is_some())),
            ("model", _) => names(&known.models),
            ("into" | "exists", _) if tokens[0] == "train" || last(3) == "model" => names(&known.models),
            ("from" | "join", _) => [tables(), words(functions())].concat(),
            ("table" | "view" | "into" | "describe", _) => [tables(), keywords.collect()].concat(),
            ("(", Some((function, ..))) if takes_model(function) => names(&known.models),
            ("=>", Some((function, ..))) => match options_of(function)
                .iter()
                .find(|option| option.names.contains(&last(2)))
                .map(|option| option.kind)
            {
                Some(options::Kind::Choice(choices)) => choices
                    .iter()
                    .map(|choice| Pair { display: choice.to_string(), replacement: format!("'{choice}'") })
                    .collect(),
                Some(options::Kind::Flag(_) | options::Kind::Switch) => words(["true", "false"]),
                _ => self.columns(entry, &known),
            },
            ("(" | ",", Some((function, word_before, commas)))
                if takes_model(function) || !options_of(function).is_empty() =>
            {
                let takes_relation =
                    !matches!(word_before, "train" | "call") && relation_position(function) == Some(commas);
                let option = |spec: &OptionSpec| Pair {
                    display: spec.names[0].into(),
                    replacement: format!("{} => ", spec.names[0]),
                };
                let is_aggregate = function.starts_with("fit_") || METRICS.iter().any(|metric| metric.name == function);
                let columns = if is_aggregate { self.columns(entry, &known) } else { Vec::new() };
                if takes_relation { tables() } else { options_of(function).iter().map(option).chain(columns).collect() }
            }
            ("target" | "weight" | ".", _) | (_, Some(("features" | "exclude", ..))) => self.columns(entry, &known),
            _ if typed.is_empty() => self.columns(entry, &known),
            _ => [self.columns(entry, &known), keywords.collect(), words(known.functions.iter().map(String::as_str))]
                .concat(),
        }
    }
}

impl Completer for Assistant {
    type Candidate = Pair;

    fn complete(&self, entry: &str, cursor: usize, _: &Context) -> rustyline::Result<(usize, Vec<Pair>)> {
        let (before, is_command) = (&entry[..cursor], entry.starts_with('.'));
        let unclosed = significant(before).pop().filter(|last| last.0 == Kind::Unclosed).map(|last| last.1);
        if unclosed.is_some_and(|text| text.starts_with('\'')) || entry.starts_with(".read ") {
            return FilenameCompleter::new().complete_path(entry, cursor);
        }
        let is_setting = ["set ", "show "].iter().any(|verb| before.trim_start().to_lowercase().starts_with(verb));
        let is_in_word = |c: char| c.is_alphanumeric() || c == '_' || (c == '.' && (is_command || is_setting));
        let start = unclosed.map_or(before.trim_end_matches(is_in_word).len(), |text| cursor - text.len());
        let typed = before[start..].trim_start_matches('"');
        let mut found =
            if is_command { self.for_command(&entry[..start]) } else { self.for_sql(entry, &entry[..start], typed) };
        found.retain(|pair| pair.display.to_lowercase().starts_with(&typed.to_lowercase()));
        found.sort_by(|a, b| a.display.cmp(&b.display));
        found.dedup_by(|a, b| a.display == b.display);
        Ok((start, found))
    }
}

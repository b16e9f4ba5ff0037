//! `.help`. The pages on algorithms and options come from the registry.

use console::style;
use warpframe_models::metrics::METRICS;
use warpframe_models::names::suggestion;
use warpframe_models::options::{OptionSpec, Value};
use warpframe_models::pipeline::VALIDATE_OPTIONS;
use warpframe_models::registry::Algorithm;
use warpframe_sql::{TABLE_FUNCTIONS, TableFunction};

use super::Failure;
use super::commands::COMMANDS;

const WIDTH: usize = 79;

const FIRST_STEPS: &str = "\
End a statement with ; and press Tab to complete a name. Ctrl-C cancels.

  FROM 'customers.csv' LIMIT 5;
  TRAIN logistic_regression INTO churn TARGET churned FROM 'customers.csv';
  FROM EVALUATE(churn, 'held_out.csv');
  COPY (FROM PREDICT(churn, 'new.csv')) TO 'scores.csv';
";

const TRAIN: &str = "\
TRAIN algorithm [(option => value, ...)] [INTO name] [TARGET column]
      [WEIGHT column] [FEATURES (column, ...) | EXCLUDE (column, ...)]
      [VALIDATE (option => value, ...)] { FROM ... | AS query }

Training into a name again adds a version: m is the newest, 'm@1' the first.

  SHOW MODELS;                  DESCRIBE MODEL m;
  EXPORT MODEL m TO 'm.wfm' [FORMAT xgboost];
  IMPORT MODEL m FROM 'm.wfm';      or XGBoost's, LightGBM's or Treelite's file
  DROP MODEL [IF EXISTS] m;     FROM MODEL_PARAMETERS(m);
";

const VALIDATE: &str = "\
TRAIN ... VALIDATE [(option => value, ...)] FROM ...

Fits every step again in each fold, and adds score and score_std. Any option may
be grid(a, b, ...), uniform(a, b) or loguniform(a, b); MODEL_TRIALS(m) has the
scores, and the model has the best options.
";

pub const PLOT: &str = "\
.plot scatter [X Y] [by COLUMN] [to FILE]
.plot line [X Y...] [by COLUMN] [to FILE]
.plot histogram [X] [by COLUMN] [bins COUNT] [to FILE]

Plots columns of the last result, by default its first numbers, in the terminal
or to a .svg or .png file. `by` colours the rows by another column.
";

pub fn topics() -> impl Iterator<Item = &'static str> {
    ["train", "validate", "metrics", "plot"]
        .into_iter()
        .chain(TABLE_FUNCTIONS.iter().map(|function| function.name))
        .chain(Algorithm::all().map(|algorithm| algorithm.name()))
}

fn paragraph(text: &str, indent: usize) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < WIDTH => *line += &format!(" {word}"),
            _ => lines.push(format!("{:indent$}{word}", "")),
        }
    }
    lines.join("\n") + "\n"
}

fn options(specs: &[OptionSpec]) -> String {
    let entry = |OptionSpec { names, kind, about }: &OptionSpec| {
        let default = Some(kind.default()).filter(|default| *default != Value::Null);
        let default = default.map_or(String::new(), |default| format!(" => {default}"));
        format!("  {}{default}\n{}", style(names.join(", ")).bold(), paragraph(&format!("{about} Takes {kind}."), 6))
    };
    if specs.is_empty() {
        return String::new();
    }
    format!("\nOptions:\n{}", specs.iter().map(entry).collect::<String>())
}

fn algorithm_page(algorithm: &Algorithm) -> String {
    let (name, task) = (algorithm.name(), algorithm.task);
    let usage = match task.is_supervised() {
        true => format!("TRAIN {name} INTO m TARGET y FROM t;"),
        false if algorithm.is_call_only() => format!("FROM t |> CALL {name}();"),
        false if !algorithm.is_table_function() => format!("TRAIN {name} INTO m FROM t;\n  FROM NEIGHBORS(m, t);"),
        false => format!("TRAIN {name} INTO m FROM t;\n  FROM t |> CALL {name}();"),
    };
    let title = style(algorithm.names.join(", ")).bold();
    format!(
        "{title}: a {}\n\n{}\n  {usage}\n{}",
        task.name(),
        paragraph(algorithm.about, 0),
        options(algorithm.options)
    )
}

pub fn page(topic: Option<&str>) -> Result<String, Failure> {
    Ok(match topic.map(|topic| topic.trim_start_matches('.').to_lowercase()).as_deref() {
        None => {
            let line = |(name, arguments, about): &(&str, &str, &str)| {
                format!("  {}\n      {about}\n", format!("{} {arguments}", style(name).bold()).trim_end())
            };
            let algorithms: Vec<&str> = Algorithm::all().map(|algorithm| algorithm.name()).collect();
            let commands: String = COMMANDS.iter().map(line).collect();
            let functions =
                paragraph(&Vec::from_iter(TABLE_FUNCTIONS.iter().map(|function| function.name)).join(", "), 2);
            format!(
                "{FIRST_STEPS}\nCommands:\n{commands}\nTable functions:\n{functions}\nAlgorithms:\n{}",
                paragraph(&algorithms.join(", "), 2)
            )
        }
        Some("train" | "models" | "model") => TRAIN.into(),
        Some("validate") => VALIDATE.to_owned() + &options(VALIDATE_OPTIONS),
        Some("metrics") => METRICS
            .iter()
            .map(|metric| format!("{}(y, p)\n{}", style(metric.name).bold(), paragraph(metric.about, 4)))
            .collect(),
        Some(name) if let Some(function) = TableFunction::named(if name == "csv" { "read_csv" } else { name }) => {
            format!("FROM {}\n\n{}{}", function.usage(), paragraph(function.about, 0), options(function.options))
        }
        Some("plot") => PLOT.into(),
        Some(other) => algorithm_page(
            Algorithm::named(other).ok_or(format!("there is no help on {other}{}", suggestion(other, topics())))?,
        ),
    })
}

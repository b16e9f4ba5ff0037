//! `.help`. The pages on algorithms and options come from the registry.

use console::style;
use warpframe_models::PREDICT_OPTIONS;
use warpframe_models::names::suggestion;
use warpframe_models::options::{OptionSpec, Value};
use warpframe_models::registry::{ALGORITHMS, Algorithm};
use warpframe_sql::READ_CSV_OPTIONS;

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
      { FROM ... | AS query }

Training into a name again adds a version: m is the newest, 'm@1' the first.

  SHOW MODELS;                  DESCRIBE MODEL m;
  EXPORT MODEL m TO 'm.wfm' [FORMAT xgboost];
  IMPORT MODEL m FROM 'm.wfm';      or XGBoost's, LightGBM's or Treelite's file
  DROP MODEL [IF EXISTS] m;     FROM MODEL_PARAMETERS(m);
";

const PREDICT: &str = "\
FROM PREDICT(model, relation [, option => value, ...])    rows and predictions
FROM TRANSFORM(model, relation)                           rows after a transformer
FROM EVALUATE(model, relation)                            one row of metrics
";

pub const PLOT: &str = "\
.plot scatter [X Y] [by COLUMN] [to FILE]
.plot line [X Y...] [by COLUMN] [to FILE]
.plot histogram [X] [by COLUMN] [bins COUNT] [to FILE]

Plots columns of the last result, by default its first numbers, in the terminal
or to a .svg or .png file. `by` colours the rows by another column.
";

pub fn topics() -> impl Iterator<Item = &'static str> {
    ["train", "predict", "read_csv", "plot"].into_iter().chain(ALGORITHMS.iter().map(|algorithm| algorithm.name()))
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
    format!("\nOptions:\n{}", specs.iter().map(entry).collect::<String>())
}

fn algorithm_page(algorithm: &Algorithm) -> String {
    let (name, task) = (algorithm.name(), algorithm.task);
    let usage = match task.is_supervised() {
        true => format!("TRAIN {name} INTO m TARGET y FROM t;"),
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
            let algorithms: Vec<&str> = ALGORITHMS.iter().map(|algorithm| algorithm.name()).collect();
            let commands: String = COMMANDS.iter().map(line).collect();
            format!("{FIRST_STEPS}\nCommands:\n{commands}\nAlgorithms:\n{}", paragraph(&algorithms.join(", "), 2))
        }
        Some("train" | "models" | "model") => TRAIN.into(),
        Some("predict" | "transform" | "evaluate") => PREDICT.to_owned() + &options(PREDICT_OPTIONS),
        Some("read_csv" | "csv") => {
            format!("FROM READ_CSV('path' [, option => value, ...])\n{}", options(READ_CSV_OPTIONS))
        }
        Some("plot") => PLOT.into(),
        Some(other) => algorithm_page(
            Algorithm::named(other).ok_or(format!("there is no help on {other}{}", suggestion(other, topics())))?,
        ),
    })
}

//! The examples run, and the reference page says what the registry does.

use std::fmt::Write;

use warpframe_models::metrics::METRICS;
use warpframe_models::options::OptionSpec;
use warpframe_models::pipeline::VALIDATE_OPTIONS;
use warpframe_models::registry::Algorithm;
use warpframe_sql::{READ_CSV_OPTIONS, TABLE_FUNCTIONS};

use crate::command::{stdout, warpframe};
use crate::support::{Db, on_both_devices};

fn examples_give_good_models(db: &Db) {
    let last_row = |example: &str, settings: &str| -> serde_json::Value {
        let script = format!("{settings}; {}", std::fs::read_to_string(format!("examples/{example}.sql")).unwrap());
        let printed = stdout(&mut warpframe(&["--device", &db.device.to_string(), "--format", "json", "-c", &script]));
        serde_json::from_str(printed.lines().last().unwrap()).unwrap()
    };
    let all_on_gpu = format!("SET warpframe.require_gpu = {}", db.is_gpu());
    assert!(last_row("churn", &all_on_gpu)["roc_auc"].as_f64().unwrap() > 0.95);
    assert_eq!(last_row("segments", "")["age"], 69.0);
    assert!(last_row("spending", &all_on_gpu)["r2"].as_f64().unwrap() > 0.98);
    assert!(last_row("explain", &all_on_gpu)["r2"].as_f64().unwrap() > 0.96);
    assert!(last_row("features", &all_on_gpu)["roc_auc"].as_f64().unwrap() > 0.8);
    assert!(last_row("messy", "")["score"].as_f64().unwrap() > 0.8);
    assert!(last_row("reviews", "")["accuracy"].as_f64().unwrap() > 0.85);
    assert!(last_row("stores", "")["r2"].as_f64().unwrap() > 0.9);
    assert!(last_row("intervals", "")["covered"].as_f64().unwrap() > 0.85);
    assert!(last_row("survival", "")["concordance"].as_f64().unwrap() > 0.65);
    assert!(last_row("elasticity", "")["r2"].as_f64().unwrap() > 0.9);
    assert!(last_row("map", "")["silhouette"].as_f64().unwrap() > 0.5);
    assert_eq!(
        std::fs::read_dir("examples")
            .unwrap()
            .flatten()
            .filter(|e| e.path().extension().is_some_and(|x| x == "sql"))
            .count(),
        12
    );
}

on_both_devices!(examples_give_good_models);

fn also(names: &[&str]) -> String {
    names[1..].iter().map(|name| format!(" (also `{name}`)")).collect()
}

fn option_table(options: &[OptionSpec]) -> String {
    let row = |OptionSpec { names, kind, about }: &OptionSpec| {
        format!(
            "| `{}`{} | {kind} | {} | {about} |\n",
            names[0],
            also(names),
            kind.default().to_string().replace("NULL", "")
        )
    };
    format!(
        "| option | takes | default | meaning |\n|---|---|---|---|\n{}",
        options.iter().map(row).collect::<String>()
    )
}

/// Set WARPFRAME_UPDATE_DOCS to write the page anew.
fn assert_current(path: &str, page: &str) {
    if std::env::var_os("WARPFRAME_UPDATE_DOCS").is_some() {
        std::fs::write(path, page).unwrap();
    }
    assert_eq!(std::fs::read_to_string(path).unwrap(), page);
}

#[test]
fn the_algorithm_reference_is_current() {
    let mut page = String::from(
        "# Algorithms\n\nThis page is generated from the registry; see [architecture.md](architecture.md#adding-an-algorithm).\n\
         Every algorithm runs on both devices, and takes `WEIGHT` unless it says otherwise.\n\
         `MODEL_PARAMETERS` returns what it learns.\n",
    );
    for algorithm in Algorithm::all() {
        let (name, task) = (algorithm.name(), algorithm.task.name());
        let only = if algorithm.is_call_only() { ", only as a table function" } else { "" };
        let _ = writeln!(page, "\n## {name}\n\nA {task}{}{only}. {}\n", also(algorithm.names), algorithm.about);
        page += &option_table(algorithm.options);
    }
    assert_current("docs/algorithms.md", &page);
}

#[test]
fn the_function_reference_is_current() {
    let mut page = String::from(
        "# Functions\n\nThis page is generated from the code. [sql.md](sql.md) and [validation.md](validation.md) show how these are used.\n",
    );
    for function in TABLE_FUNCTIONS.iter().filter(|function| function.name != "read_csv") {
        let _ = writeln!(page, "\n## {}\n\n`{}`: {}", function.name, function.usage(), function.about);
        page.extend((!function.options.is_empty()).then(|| format!("\n{}", option_table(function.options))));
    }
    page += &format!(
        "\n## VALIDATE\n\n{}\n## Metrics\n\n| aggregate | options | gives |\n|---|---|---|\n",
        option_table(VALIDATE_OPTIONS)
    );
    for metric in METRICS {
        let options = Vec::from_iter(metric.options().iter().map(|option| format!("`{}`", option.names[0])));
        let _ = writeln!(page, "| `{}(y, p)` | {} | {} |", metric.name, options.join(", "), metric.about);
    }
    let most_options = METRICS.iter().map(|metric| metric.options()).max_by_key(|options| options.len()).unwrap();
    assert_current("docs/functions.md", &format!("{page}\n{}", option_table(most_options)));
}

#[test]
fn the_csv_reference_is_current() {
    let page = std::fs::read_to_string("docs/files.md").unwrap();
    let start = page.find("| option | takes |").unwrap();
    let end = start + page[start..].find("\n\n").unwrap() + 1;
    assert_current("docs/files.md", &[&page[..start], &option_table(READ_CSV_OPTIONS), &page[end..]].concat());
}

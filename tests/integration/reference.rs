//! Our numbers against scikit-learn's and XGBoost's, which tests/reference/generate.py recorded.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::support::{Db, assert_close, on_both_devices, texts};

fn answers_are_the_references(db: &Db) {
    db.run("CREATE VIEW t AS FROM 'tests/reference/data.parquet'");
    let text = std::fs::read_to_string("tests/reference/expected.json").unwrap();
    let cases: Vec<serde_json::Value> = serde_json::from_str(&text).unwrap();
    assert!(cases.len() > 200);
    let mut trained = "";
    let mut check = |case: &'_ serde_json::Value, train: &'static str, select: &str| {
        if !train.is_empty() && std::mem::replace(&mut trained, train) != train {
            assert_eq!(texts(&db.run(train).project(&[8]).unwrap()).concat(), ["true"], "it did not converge: {train}");
        }
        let expected: Vec<f64> = serde_json::from_value(case["expected"].clone()).unwrap();
        assert_close(&db.numbers(select), &expected, case["tolerance"].as_f64().unwrap(), &case["name"].to_string());
    };
    let fails = |case: &&'static serde_json::Value| {
        let script = case["sql"].as_str().unwrap();
        let (train, select) = script.split_once("; ").unwrap_or(("", script));
        catch_unwind(AssertUnwindSafe(|| check(case, train, select))).is_err()
    };
    assert_eq!(cases.leak().iter().filter(fails).count(), 0, "so many cases failed");
}

on_both_devices!(answers_are_the_references);

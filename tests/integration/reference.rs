//! Our numbers against scikit-learn's and XGBoost's, which tests/reference/generate.py recorded.

use crate::support::{Db, assert_close, on_both_devices};

fn answers_are_the_references(db: &Db) {
    db.run("CREATE VIEW t AS FROM 'tests/reference/data.parquet'");
    let text = std::fs::read_to_string("tests/reference/expected.json").unwrap();
    let cases: Vec<serde_json::Value> = serde_json::from_str(&text).unwrap();
    assert!(cases.len() > 40);
    for case in cases {
        let (train, select) = case["sql"].as_str().unwrap().split_once("; ").unwrap();
        let report = db.run(train);
        let converged = crate::support::texts(&report.project(&[8]).unwrap()).concat();
        assert_eq!(converged, ["true"], "{train}");
        let expected: Vec<f64> = serde_json::from_value(case["expected"].clone()).unwrap();
        assert_close(&db.numbers(select), &expected, case["tolerance"].as_f64().unwrap(), &case["name"].to_string());
    }
}

on_both_devices!(answers_are_the_references);

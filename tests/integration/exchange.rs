//! Other libraries' models, which tests/exchange/generate.py made and scored with the libraries themselves.
//! That XGBoost reads ours is checked by tests/exchange/check_export.py.

use std::fs;

use serde_json::Value;
use warpframe_models::{ImportedColumns, Model};

use crate::support::{Db, assert_close, mutated, on_both_devices, random};

const ROWS: &str = "CREATE VIEW t AS FROM 'tests/exchange/rows.parquet'";

fn cases() -> Vec<Value> {
    let cases: Vec<Value> = serde_json::from_slice(&fs::read("tests/exchange/expected.json").unwrap()).unwrap();
    assert!(cases.len() > 30);
    cases
}

fn import(file: &str, clause: &str) -> String {
    format!("IMPORT MODEL m FROM 'tests/exchange/{file}' {clause}")
}

fn predictions_and_contributions_are_the_librarys(db: &Db) {
    db.run(ROWS);
    for case in cases() {
        let text = |key: &str| case[key].as_str().unwrap();
        let import = import(text("file"), text("clause"));
        if let Some(words) = case["refusal"].as_str() {
            let error = db.error(&import);
            assert!(error.contains(words) && error.ends_with("is not supported"), "{error}");
            continue;
        }
        db.run(&import);
        let expected: Vec<f64> = serde_json::from_value(case["expected"].clone()).unwrap();
        assert_close(&db.numbers(text("select")), &expected, 1e-6, text("file"));
    }
}

fn a_damaged_file_is_refused_or_does_no_harm(db: &Db) {
    let (folder, random) = (tempfile::tempdir().unwrap(), &mut random(0));
    let path = folder.path().join("model");
    db.run(ROWS);
    for file in ["xgboost_binary.json", "xgboost_deep.ubj", "lightgbm_classes.txt", "treelite_classes.bin"] {
        let (whole, mut opened) = (fs::read(format!("tests/exchange/{file}")).unwrap(), 0);
        for _ in 0..2000 {
            let bytes = mutated(&whole, random);
            let Ok(model) = Model::import(&bytes, &ImportedColumns::default(), "") else { continue };
            Model::from_file(&model.to_file().unwrap()).unwrap();
            opened += 1;
            if opened % if db.is_gpu() { 100 } else { 10 } == 0 {
                fs::write(&path, bytes).unwrap();
                let renamed = "(SELECT *, a AS f0, b AS f1, c AS f2, often_zero AS f3 FROM t)";
                let script =
                    format!("IMPORT MODEL m FROM '{}'; FROM PREDICT(m, {renamed}, shap => true)", path.display());
                let error = db.try_run(&script).err().map(|error| error.to_string()).unwrap_or_default();
                assert!(!error.contains("panic") && !error.contains("GPU"), "{file}: {error}");
            }
        }
        assert!((100..1900).contains(&opened), "{file}: {opened} opened");
    }
}

fn an_exported_model_comes_back_the_same(db: &Db) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("m.json").display().to_string();
    db.run("CREATE VIEW t AS FROM 'tests/reference/data.parquet'");
    for (train, column) in [
        ("classifier(n_estimators => 2) INTO m TARGET kind", "probability_2"),
        ("regressor(n_estimators => 3, loss => 'poisson') INTO m TARGET visits", "prediction"),
    ] {
        db.run(&format!("TRAIN gradient_boosting_{train} FEATURES (a, k1, colour) FROM t"));
        db.run(&format!("EXPORT MODEL m TO '{file}' FORMAT xgboost; IMPORT MODEL back FROM '{file}'"));
        let scores = |model: &str| db.numbers(&format!("SELECT {column} FROM PREDICT({model}, t)"));
        assert_close(&scores("back"), &scores("m"), 1e-6, train);
    }
}

on_both_devices!(
    predictions_and_contributions_are_the_librarys,
    a_damaged_file_is_refused_or_does_no_harm,
    an_exported_model_comes_back_the_same
);

#[test]
fn what_is_no_tree_is_an_error() {
    let whole: Value = serde_json::from_slice(&fs::read("tests/exchange/xgboost_poisson.json").unwrap()).unwrap();
    for (field, number, expected) in [
        ("left_children/1", 0, "a tree reaches one of its nodes twice"),
        ("right_children/0", 1, "a tree reaches one of its nodes twice"),
        ("right_children/0", 99, "a tree refers to a node that it lacks"),
        ("left_children/0", -5, "node 0 of tree 1 is malformed"),
        ("split_indices/0", 4, "a tree tests feature 4, and there are 4"),
    ] {
        let mut file = whole.clone();
        *file.pointer_mut(&format!("/learner/gradient_booster/model/trees/1/{field}")).unwrap() = number.into();
        let error = Model::import(file.to_string().as_bytes(), &ImportedColumns::default(), "").unwrap_err();
        assert_eq!(error.to_string(), expected);
    }
}

#[test]
fn a_text_model_survives_windows() {
    let text = fs::read_to_string("tests/exchange/lightgbm_binary.txt").unwrap();
    let stored =
        |text: &str| Model::import(text.as_bytes(), &ImportedColumns::default(), "").unwrap().to_file().unwrap();
    assert_eq!(stored(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), stored(&text));
}

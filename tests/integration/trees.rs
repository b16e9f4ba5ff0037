//! What is particular to trees. Their exact numbers are among the reference cases.

use rand::Rng;
use warpframe::arrow::array::{BooleanArray, Float64Array, Int32Array, RecordBatch, StringArray};

use crate::support::{Db, array, assert_close, batch, doubles, noise, on_both_devices, random, singles};

/// `amount` depends on `x0`, `x1`, `town`, and on whether `gappy` is missing. The other features are noise.
pub fn table(rows: usize, width: usize, seed: u64) -> RecordBatch {
    let random = &mut random(seed);
    let numbers: Vec<Vec<f64>> = (0..width).map(|_| noise(random, rows)).collect();
    let towns: Vec<usize> = (0..rows).map(|_| random.random_range(0..40)).collect();
    let gappy: Float64Array = (0..rows).map(|_| random.random_bool(0.8).then(|| random.random())).collect();
    let amount = |(row, (error, gap)): (usize, (f64, Option<f64>))| {
        2.0 * numbers[0][row]
            + numbers[1][row].abs()
            + (towns[row] * 7 % 3) as f64
            + f64::from(gap.is_none())
            + 0.3 * error
    };
    let amounts: Vec<f64> = noise(random, rows).into_iter().zip(&gappy).enumerate().map(amount).collect();
    let named = towns.iter().map(|&town| (town > 0).then(|| format!("town {town}")));
    let others = [
        ("town", array(StringArray::from_iter(named))),
        ("gappy", array(gappy)),
        ("flag", array(BooleanArray::from_iter(amounts.iter().map(|&amount| Some(amount > 3.5))))),
        (
            "kind",
            array(Int32Array::from_iter_values(
                amounts.iter().map(|&amount| [-7, 0, 12][(amount / 1.5).clamp(0.0, 2.0) as usize]),
            )),
        ),
        ("w", doubles((0..rows).map(|_| random.random_range(0.0..3.0)))),
        ("amount", doubles(amounts)),
    ];
    let features = numbers.into_iter().enumerate().map(|(number, column)| (format!("x{number}"), singles(column)));
    batch(features.chain(others.map(|(name, column)| (name.into(), column))))
}

pub fn train(algorithm: &str, target: &str) -> String {
    let others: Vec<&str> = ["flag", "kind", "w", "amount"]
        .into_iter()
        .filter(|name| !target.split(' ').any(|word| word == *name))
        .collect();
    format!("TRAIN {algorithm} INTO m TARGET {target} EXCLUDE ({}) FROM t", others.join(", "))
}

fn score(db: &Db, algorithm: &str, target: &str, metric: &str) -> f64 {
    db.run(&train(algorithm, target));
    db.numbers(&format!("SELECT {metric} FROM EVALUATE(m, new)"))[0]
}

fn tables(db: &Db, rows: usize) {
    db.table("t", table(rows, 3, 1));
    db.table("new", table(1000, 3, 2));
}

fn every_learner_predicts_new_rows(db: &Db) {
    tables(db, 2000);
    let boosted = "n_estimators => 12, learning_rate => 0.4, max_depth => 4";
    for (algorithm, target, metric, least) in [
        (format!("gradient_boosting_regressor({boosted})"), "amount", "r2", 0.95),
        (
            format!("gradient_boosting_regressor({boosted}, subsample => 0.6, colsample_bynode => 0.7)"),
            "amount",
            "r2",
            0.9,
        ),
        (format!("gradient_boosting_classifier({boosted})"), "flag", "roc_auc", 0.98),
        (format!("gradient_boosting_classifier({boosted})"), "kind", "accuracy", 0.84),
        ("random_forest_regressor(n_estimators => 3, max_depth => 8)".into(), "amount", "r2", 0.88),
        ("random_forest_classifier(n_estimators => 5, max_depth => 7)".into(), "kind", "accuracy", 0.78),
    ] {
        let found = score(db, &algorithm, target, metric);
        assert!(found > least, "{algorithm}: {metric} is {found}");
        let importances = db.parameter("m", "feature_importances");
        assert!(importances[0] > 0.4 && importances[2] < 0.06, "{algorithm}: {importances:?}");
    }
    assert_eq!(db.texts("SELECT DISTINCT prediction FROM PREDICT(m, new) ORDER BY 1 /* cpu */"), ["-7", "0", "12"]);
}

fn a_whole_tree_fits_its_rows(db: &Db) {
    db.table("t", table(250, 3, 1));
    db.run(&train("decision_tree_regressor", "amount"));
    assert_close(
        &db.numbers("SELECT prediction FROM PREDICT(m, t)"),
        &db.numbers("SELECT amount FROM t"),
        1e-6,
        "leaves",
    );
    // No first split of an exclusive or gains anything.
    db.run(
        "CREATE TABLE xor(a INT, b INT, y TEXT) AS VALUES (0, 0, 'same'), (0, 1, 'not'), (1, 0, 'not'), (1, 1, 'same')",
    );
    db.run("TRAIN decision_tree_classifier(max_features => 1) INTO m TARGET y FROM xor");
    assert_eq!(db.texts("SELECT prediction FROM PREDICT(m, xor)"), ["same", "not", "not", "same"]);
}

fn one_split_parts_categories_and_finds_what_is_missing(db: &Db) {
    db.run(
        "CREATE TABLE t(s TEXT, x DOUBLE, y DOUBLE) AS VALUES
         ('a', 1, 0), ('b', NULL, 9), ('c', 2, 0), (NULL, 'NaN', 9), ('d', 3, 0), ('e', 4, 0), ('f', 0, 9);
         CREATE TABLE new(s TEXT, x DOUBLE) AS VALUES ('f', 0.4), ('e', 0.6), (NULL, NULL), ('unseen', 1e300)",
    );
    for feature in ["s", "x"] {
        db.run(&format!("TRAIN decision_tree_regressor(max_depth => 1) INTO m TARGET y FEATURES ({feature}) FROM t"));
        assert_eq!(db.numbers("SELECT prediction FROM PREDICT(m, new)"), [9.0, 0.0, 9.0, 0.0], "{feature}");
    }
}

fn a_leaf_is_its_rows_exact_quantile(db: &Db) {
    let errors = noise(&mut random(0), 1202);
    let sides = || (0..errors.len()).map(|row| (row % 2) as f64);
    db.table(
        "t",
        batch([
            ("x", doubles(sides())),
            ("y", doubles(sides().zip(&errors).map(|(x, error)| 3.0 * x + error.powi(3)))),
        ]),
    );
    for (loss, rank) in [("'absolute_error'", 300), ("'quantile', quantile => 0.9", 540)] {
        db.run(&format!("TRAIN gradient_boosting_regressor(loss => {loss}, n_estimators => 1, learning_rate => 1) INTO m TARGET y FROM t"));
        let expected = [0, 1].map(|x| db.numbers(&format!("SELECT y FROM t WHERE x = {x} ORDER BY y /* cpu */"))[rank]);
        assert_close(&db.numbers("SELECT prediction FROM PREDICT(m, t)")[..2], &expected, 1e-6, loss);
    }
}

fn robust_losses_ignore_outliers(db: &Db) {
    tables(db, 1000);
    db.run(
        "CREATE OR REPLACE TABLE t AS SELECT * REPLACE (CASE WHEN w < 0.1 THEN 1e4 ELSE amount END AS amount) FROM t",
    );
    let error = |loss: &str| {
        let options =
            format!("loss => {loss}, n_estimators => 10, learning_rate => 0.5, max_depth => 3, min_child_weight => 10");
        score(db, &format!("gradient_boosting_regressor({options})"), "amount", "mae")
    };
    assert!(error("'squared_error'") > 100.0);
    for loss in ["'absolute_error'", "'huber'", "'huber', huber_slope => 1"] {
        assert!(error(loss) < 0.75, "{loss}: {}", error(loss));
    }
}

fn early_stopping_keeps_the_best_round(db: &Db) {
    tables(db, 500);
    let boost = |options: &str| {
        db.run(&train(
            &format!("gradient_boosting_regressor(learning_rate => 0.7, max_depth => 3, {options})"),
            "amount",
        ));
        (db.parameter("m", "n_estimators")[0], db.numbers("SELECT prediction FROM PREDICT(m, new)"))
    };
    let (rounds, predictions) = boost("n_estimators => 1000000, early_stopping_rounds => 3");
    assert!((3.0..40.0).contains(&rounds), "{rounds}");
    assert_eq!(boost(&format!("n_estimators => {rounds}, early_stopping_rounds => 99")), (rounds, predictions));
}

fn weights_count_as_rows_and_classes_can_be_balanced(db: &Db) {
    db.run("CREATE TABLE t(x INT, y TEXT, w INT) AS VALUES (1, 'no', 9), (1, 'yes', 1), (2, 'no', 3), (2, 'yes', 3), (2, 'no', 0)");
    let boosting =
        "gradient_boosting_classifier(n_estimators => 12, learning_rate => 1, reg_lambda => 0, min_child_weight => 0";
    for algorithm in ["decision_tree_classifier(seed => 0", boosting] {
        for (weights, expected) in [
            ("", [0.1, 0.5]),
            (", class_weight => 'balanced'", [0.25, 0.75]),
            (", class_weight => {'no': 2, 'yes': 6}", [0.25, 0.75]),
        ] {
            db.run(&format!("TRAIN {algorithm}{weights}) INTO m TARGET y WEIGHT w FROM t"));
            assert_close(&db.numbers("SELECT probability_yes FROM PREDICT(m, t)")[1..3], &expected, 1e-5, weights);
        }
    }
}

fn outliers_are_isolated(db: &Db) {
    let mut x = noise(&mut random(0), 2000);
    x[..10].iter_mut().for_each(|x| *x += 12.0);
    db.table("t", batch([("x", singles(x)), ("z", singles(noise(&mut random(1), 2000)))]));
    let found = db.numbers("SELECT prediction FROM ISOLATION_FOREST(t, contamination => 0.01, max_samples => 0.5)");
    assert_eq!(found[..10], [-1.0; 10]);
    assert_eq!(found.iter().filter(|&&label| label < 0.0).count(), 20);
}

on_both_devices!(
    every_learner_predicts_new_rows,
    a_whole_tree_fits_its_rows,
    one_split_parts_categories_and_finds_what_is_missing,
    a_leaf_is_its_rows_exact_quantile,
    robust_losses_ignore_outliers,
    early_stopping_keeps_the_best_round,
    weights_count_as_rows_and_classes_can_be_balanced,
    outliers_are_isolated,
);

/// On shapes that reach every width of histogram, nodes without one, and sums that overflow 32 bits.
#[test]
#[ignore = "needs a GPU"]
fn both_devices_grow_the_same_trees() {
    let (cpu, gpu) = (Db::cpu(), Db::gpu());
    for (rows, width, algorithm, target) in [
        (20_011, 3, "gradient_boosting_classifier(n_estimators => 3, max_depth => 7)", "flag"),
        (
            9001,
            11,
            "gradient_boosting_classifier(n_estimators => 2, subsample => 0.7, colsample_bylevel => 0.5)",
            "kind WEIGHT w",
        ),
        (5003, 70, "gradient_boosting_regressor(n_estimators => 2, max_depth => 4, reg_alpha => 2)", "amount WEIGHT w"),
        (
            3001,
            20,
            "gradient_boosting_regressor(n_estimators => 2, loss => 'huber', early_stopping_rounds => 5)",
            "amount",
        ),
        (3001, 2, "gradient_boosting_regressor(n_estimators => 2, loss => 'quantile', subsample => 0.5)", "amount"),
        (3001, 2, "gradient_boosting_regressor(n_estimators => 3, loss => 'poisson', max_bin => 16)", "w"),
        (9001, 14, "random_forest_classifier(n_estimators => 2)", "kind WEIGHT w"),
        (3001, 14, "random_forest_classifier(n_estimators => 2, min_samples_leaf => 3)", "flag"),
        (1201, 2, "random_forest_regressor(n_estimators => 2)", "amount"),
    ] {
        let fit = |db: &Db| {
            db.table("t", table(rows, width, 3));
            db.run(&train(algorithm, target));
            db.parameter("m", "feature_importances")
        };
        assert_eq!(fit(&gpu), fit(&cpu), "{algorithm}");
        let column = if target.starts_with("kind") { "probability_12" } else { "prediction::DOUBLE" };
        let scores = |db: &Db| db.numbers(&format!("SELECT {column} FROM PREDICT(m, t)"));
        assert_close(&scores(&gpu), &scores(&cpu), 1e-13, algorithm);
    }
}

//! `shap => true` on our own models. Imported ones are compared with their libraries in `exchange`.

use crate::support::{Db, assert_close, on_both_devices};
use crate::trees::{table, train};

const FEATURES: [&str; 5] = ["x0", "x1", "x2", "town", "gappy"];

fn total(suffix: &str) -> String {
    FEATURES.iter().fold(format!("shap_base{suffix}"), |sum, feature| format!("{sum} + shap_{feature}{suffix}"))
}

fn shares_add_up_to_the_margin(db: &Db) {
    db.table("t", table(301, 3, 1));
    let (odds, ratio) = ("ln(probability / (1 - probability))", "ln(probability_12 / probability_0)");
    let difference = format!("{} - ({})", total("_12"), total("_0"));
    for (algorithm, target, sum, margin) in [
        ("gradient_boosting_regressor(n_estimators => 4)", "amount", total(""), "prediction"),
        ("gradient_boosting_regressor(n_estimators => 4, loss => 'poisson')", "w", total(""), "ln(prediction)"),
        ("gradient_boosting_classifier(n_estimators => 4)", "flag", total(""), odds),
        ("gradient_boosting_classifier(n_estimators => 2)", "kind", difference.clone(), ratio),
        ("random_forest_classifier(n_estimators => 2)", "kind", total("_12"), "probability_12"),
        ("random_forest_classifier(n_estimators => 2)", "flag", total(""), "probability"),
        ("decision_tree_regressor", "amount", total(""), "prediction"),
        ("linear_regression", "amount", total(""), "prediction"),
        ("logistic_regression", "flag", total(""), odds),
        ("logistic_regression", "kind", difference, ratio),
    ] {
        db.run(&train(algorithm, target));
        let column = |expression: &str| db.numbers(&format!("SELECT {expression} FROM PREDICT(m, t, shap => true)"));
        assert_close(&column(&sum), &column(margin), 1e-7, algorithm);
    }
}

fn a_linear_share_is_the_coefficient_times_the_distance_from_the_mean(db: &Db) {
    db.run(
        "CREATE TABLE t(x DOUBLE, s TEXT, y DOUBLE) AS VALUES (1, 'a', 3), (2, 'a', 6), (6, 'a', 18), (NULL, 'b', 17);
         TRAIN linear_regression INTO m TARGET y FROM t",
    );
    let found = db.numbers("SELECT shap_base, shap_x, shap_s FROM PREDICT(m, t, shap => true)");
    assert_close(&found, &[11.0, -6.0, -2.0, 11.0, -3.0, -2.0, 11.0, 9.0, -2.0, 11.0, 0.0, 6.0], 1e-9, "shares");
}

on_both_devices!(shares_add_up_to_the_margin, a_linear_share_is_the_coefficient_times_the_distance_from_the_mean);

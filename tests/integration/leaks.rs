//! Nothing that a fold is scored on reaches what it learns, and no row's target reaches its own features.

use rand::Rng;
use warpframe::arrow::array::{Int32Array, StringArray};

use crate::support::{Db, array, assert_close, batch, doubles, noise, on_both_devices, random};

const ROWS: usize = 600;

/// The later rows are unlike the earlier in every column, so any statistic of theirs would show.
fn drifting(db: &Db) {
    let random = &mut random(1);
    let [a, b, error] = [(); 3].map(|()| noise(random, ROWS));
    let third = |row: usize| row * 3 / ROWS;
    let a = Vec::from_iter((0..ROWS).map(|row| a[row] * (1 + 4 * third(row)) as f64 + 3.0 * third(row) as f64));
    let kinds = Vec::from_iter((0..ROWS).map(|row| third(row) + random.random_range(0..4)));
    db.table(
        "t",
        batch([
            ("id", array(Int32Array::from_iter_values(0..ROWS as i32))),
            ("y", doubles((0..ROWS).map(|row| a[row] / 4.0 - b[row] + (kinds[row] % 2) as f64 + error[row] / 4.0))),
            ("b", doubles((0..ROWS).map(|row| if row % 7 == 0 { f64::NAN } else { b[row] + third(row) as f64 }))),
            ("a", doubles(a)),
            (
                "kind",
                array(StringArray::from_iter_values(kinds.iter().map(|kind| format!("kind{kind} of{}", kind / 2)))),
            ),
        ]),
    );
}

fn a_fold_scores_as_a_model_that_never_saw_its_rows(db: &Db) {
    drifting(db);
    for steps in [
        "",
        "|> CALL standardize() |> EXTEND a * a AS q |> CALL pca(n_components => 2)",
        "|> CALL min_max_scaler(clip => true) |> CALL one_hot_encoder(min_frequency => 60)",
        "|> CALL simple_imputer(strategy => 'median') |> CALL robust_scaler() |> CALL ordinal_encoder(unknown_value => -1)",
        "|> CALL power_transformer() |> CALL target_encoder(shuffle => false)",
        "|> CALL quantile_transformer() |> CALL tfidf_vectorizer(max_features => 4)",
        "|> CALL k_bins_discretizer() |> CALL count_vectorizer() |> CALL truncated_svd(n_components => 3)",
    ] {
        let train = |validate: &str, rows: &str| {
            db.run(&format!("TRAIN ridge(alpha => 30) INTO m TARGET y {validate} FROM {rows} {steps}"))
        };
        train("VALIDATE (cv => 3, shuffle => false)", "t");
        let (found, of_all) =
            (db.numbers("SELECT fold_1, fold_2, fold_3 FROM MODEL_TRIALS(m) /* cpu */"), db.parameter("m", "coef"));
        let by_hand = (0..3).flat_map(|fold| {
            train("", &format!("(FROM t WHERE id / 200 <> {fold})"));
            db.numbers(&format!("SELECT r2 FROM EVALUATE(m, (FROM t WHERE id / 200 = {fold}))"))
        });
        assert_close(&found, &Vec::from_iter(by_hand), 1e-9, steps);
        train("", "t");
        assert_close(&of_all, &db.parameter("m", "coef"), 1e-9, steps);
    }
}

/// Each of 150 patients has four rows and a random label, which only a leak can predict.
fn random_labels_stay_unpredictable(db: &Db) {
    let random = &mut random(2);
    let labels = Vec::from_iter((0..ROWS).map(|_| random.random_range(0..2)));
    db.table(
        "t",
        batch([
            ("patient", array(StringArray::from_iter_values((0..ROWS).map(|row| format!("p{}", row / 4))))),
            ("of_patient", array(Int32Array::from_iter_values((0..ROWS).map(|row| labels[row / 4])))),
            ("of_row", array(Int32Array::from(labels))),
        ]),
    );
    let score = |statement: &str| db.numbers(&format!("{statement}; SELECT score FROM MODEL_TRIALS(m) /* cpu */"))[0];
    let by_name = |validate: &str| {
        score(&format!(
            "TRAIN logistic_regression INTO m TARGET of_patient FEATURES (name) {validate} FROM t |> EXTEND patient AS name |> CALL target_encoder()"
        ))
    };
    assert!(by_name("VALIDATE (scoring => 'roc_auc')") > 0.95);
    assert!(by_name("VALIDATE (scoring => 'roc_auc', groups => 'patient')") < 0.6);

    let ranking = |rows: &str| db.numbers(&format!("SELECT roc_auc_score(of_row, patient) FROM {rows}"))[0];
    db.run("TRAIN target_encoder(target => 'of_row') INTO encoder FROM t");
    assert!(ranking("TRANSFORM(encoder, t)") > 0.7);
    assert!(ranking("target_encoder(t, target => 'of_row')") < 0.56);
    db.run("TRAIN linear_regression INTO m TARGET of_row FEATURES (patient) FROM t |> CALL target_encoder()");
    assert!(db.parameter("m", "coef")[0] < 0.3, "the model learned from encodings that held each row's own target");
}

on_both_devices!(a_fold_scores_as_a_model_that_never_saw_its_rows, random_labels_stay_unpredictable);

//! What every algorithm in the registry must do, whatever it learns.

use std::panic::{AssertUnwindSafe, catch_unwind};

use datafusion::parquet::file::properties::WriterProperties;
use rand::Rng;
use warpframe::arrow::array::{Int32Array, RecordBatch};
use warpframe_models::registry::{ALGORITHMS, Algorithm, Task};

use crate::support::{Db, array, assert_close, batch, noise, on_both_devices, random, singles, write_parquet};

const ROWS: usize = 1237;

/// Float32 features `x0`, `x1`, ... of distinct sizes around eight centres, a label and a weight.
pub fn sample(rows: usize, width: usize, classes: usize) -> RecordBatch {
    let random = &mut random(width as u64);
    let mut columns: Vec<Vec<f64>> = (0..width).map(|_| noise(random, rows)).collect();
    let labels = (0..rows).map(|row| {
        let score = columns[0][row] - columns[width - 1][row] + random.random_range(-1.5..1.5);
        ((score + 2.0) / 4.0 * classes as f64).clamp(0.0, classes as f64 - 1.0) as i32
    });
    let labels = Int32Array::from_iter_values(labels);
    for (number, column) in columns.iter_mut().enumerate() {
        let size = 1.0 + 3.0 * 0.8f64.powi(number as i32);
        let centre = |row: usize| if number < 3 { 12.0 * (row >> number & 1) as f64 } else { 0.0 };
        column.iter_mut().enumerate().for_each(|(row, x)| *x = (*x + centre(row)) * size);
    }
    let features = columns.into_iter().enumerate().map(|(number, column)| (format!("x{number}"), singles(column)));
    let weights = Int32Array::from_iter_values((0..rows).map(|_| random.random_range(0..4)));
    batch(features.chain([("y".into(), array(labels)), ("w".into(), array(weights))]))
}

fn is_among(algorithm: &Algorithm, parts: &[&str]) -> bool {
    parts.iter().any(|part| algorithm.name().contains(part))
}

/// Trees learn a side for missing values, and cut features where the rows lie, whatever they weigh.
fn has_trees(algorithm: &Algorithm) -> bool {
    is_among(algorithm, &["boosting", "forest", "tree"])
}

fn reads_strings(algorithm: &Algorithm) -> bool {
    is_among(algorithm, &["encoder", "vectorizer", "categorical"])
}

fn reads_counts(algorithm: &Algorithm) -> bool {
    is_among(algorithm, &["multinomial", "complement"])
}

/// Its model has all the training rows.
pub fn holds_rows(algorithm: &Algorithm) -> bool {
    is_among(algorithm, &["neighbors", "density", "hdbscan", "umap"])
}

fn takes_weight(algorithm: &Algorithm) -> bool {
    !algorithm.about.contains("no WEIGHT")
        && !is_among(algorithm, &["isolation", "robust", "quantile", "k_bins", "target_encoder", "count_vec", "tfidf"])
}

/// With options that leave one right answer, up to rounding.
pub fn train(algorithm: &Algorithm, weighted: bool, source: &str) -> String {
    let options = match algorithm.name() {
        "kmeans" => "init => 'first'",
        "pca" | "gaussian_random_projection" | "sparse_random_projection" => "n_components => 2",
        "gaussian_mixture" => "reg_covar => 0.1",
        "polynomial_features" => "columns => ['x0', 'x2']",
        "target_encoder" => "target => 'y'",
        "hashing_vectorizer" => "n_features => 100",
        "lasso" | "elastic_net" => "alpha => 0.1",
        "logistic_regression" | "poisson_regressor" | "gamma_regressor" => "tol => 1e-6",
        "linear_svc" => "tol => 1e-6, c => 0.1",
        "linear_svr" => "tol => 1e-6, loss => 'squared_epsilon_insensitive', epsilon => 0.1",
        "tweedie_regressor" => "tol => 1e-6, power => 1.5",
        "gradient_boosting_classifier" | "gradient_boosting_regressor" => "n_estimators => 3, max_depth => 3",
        "random_forest_classifier" | "random_forest_regressor" => "n_estimators => 2, max_depth => 4",
        "decision_tree_classifier" | "decision_tree_regressor" => "max_depth => 5",
        "umap" => "n_epochs => 3, n_neighbors => 5, init => 'random'",
        "hdbscan" => "min_samples => 2",
        "kernel_density" => "bandwidth => 2",
        "isolation_forest" => "n_estimators => 5",
        "natural_boosting" | "weibull_boosting" => "n_estimators => 2",
        "formula_boosting" => "n_estimators => 2, formula => 'a + b * x1', init => {a: 0, b: 0}",
        _ => "",
    };
    let target = if algorithm.task.is_supervised() { "TARGET y" } else { "" };
    let weight = if weighted && takes_weight(algorithm) { "WEIGHT w" } else { "" };
    let (features, steps) = match algorithm.name() {
        _ if reads_strings(algorithm) => (
            "FEATURES (words)",
            "|> EXTEND CASE WHEN x0 > 20 THEN 'big red fox' WHEN x1 > 20 THEN 'red hen' ELSE 'Fox and fox' END AS words",
        ),
        _ if reads_counts(algorithm) => ("EXCLUDE (y, w)", "|> CALL min_max_scaler(clip => true)"),
        "gamma_regressor" | "weibull_boosting" => ("EXCLUDE (y, w)", "|> SET y = y + 1"),
        _ => ("EXCLUDE (y, w)", ""),
    };
    format!("TRAIN {}({options}) INTO m {target} {weight} {features} FROM {source} {steps}", algorithm.name())
}

pub fn apply(algorithm: &Algorithm, source: &str) -> String {
    let columns = match (algorithm.task, algorithm.name()) {
        (Task::Columnwise(_), _) => {
            if reads_strings(algorithm) {
                "words"
            } else {
                "x0, x1, x2"
            }
        }
        (_, "pca") => "pc1, pc2",
        (_, "truncated_svd") => "svd1, svd2",
        (_, "polynomial_features") => "x0, \"x0 x2\" / 10",
        (_, "umap") => "umap1, umap2",
        (Task::Projection(_), _) => "rp1, rp2",
        (Task::Clusterer, _) => "prediction, distance",
        (Task::Detector | Task::Mixture, _) => "prediction, score",
        (Task::Regressor | Task::Distribution | Task::Survival | Task::Formula, _) => "prediction",
        (Task::Classifier, _) => "probability_0, probability_1",
        (Task::MarginClassifier | Task::Density | Task::Measure { .. }, _) => "prediction",
        (Task::Membership, _) => "prediction, probability",
        (Task::Search, _) => return format!("SELECT rank, distance, neighbor_y FROM NEIGHBORS(m, {source})"),
    };
    let function = if algorithm.task.is_transformer() { "TRANSFORM" } else { "PREDICT" };
    format!("SELECT {columns} FROM {function}(m, {source})")
}

pub fn results(db: &Db, algorithm: &Algorithm, weighted: bool, source: &str) -> Vec<f64> {
    db.run(&train(algorithm, weighted, source));
    db.numbers(&apply(algorithm, "t"))
}

fn each(db: &Db, check: impl Fn(&Algorithm)) {
    db.table("t", sample(ROWS, 5, 3));
    let fails = |algorithm: &&&Algorithm| catch_unwind(AssertUnwindSafe(|| check(algorithm))).is_err();
    assert_eq!(Vec::from_iter(ALGORITHMS.iter().filter(fails).map(|algorithm| algorithm.name())), [""; 0]);
}

fn a_repeated_fit_has_the_same_bits(db: &Db) {
    each(db, |algorithm| {
        let fit = || {
            db.run(&train(algorithm, true, "t").replace("init => 'first'", "seed => 5"));
            [db.numbers("SELECT value FROM MODEL_PARAMETERS(m)"), db.numbers(&apply(algorithm, "t"))]
        };
        assert_eq!(fit(), fit(), "{}", algorithm.name());
    });
}

fn many_shards_agree_with_one(db: &Db) {
    let folder = tempfile::tempdir().unwrap();
    let table = sample(70_001, 3, 2);
    let one = write_parquet(&folder.path().join("one.parquet"), &table, WriterProperties::default());
    db.table("t", table.slice(0, 100));
    // Rows with a string are cut into shards of 65,536.
    db.run(&format!("CREATE TABLE noted AS SELECT *, 'a' AS note FROM {one}; CACHE TABLE noted /* cpu */"));
    // These gather their rows as the other searches do, and are slow on a simulated GPU.
    for algorithm in ALGORITHMS.iter().filter(|algorithm| !(db.is_gpu() && is_among(algorithm, &["hdbscan", "umap"]))) {
        let found = results(db, algorithm, true, "(SELECT * EXCLUDE (note) FROM noted)");
        assert_close(&found, &results(db, algorithm, true, &one), 1e-4, algorithm.name());
    }
}

fn columns_bind_by_name_and_convert(db: &Db) {
    each(db, |algorithm| {
        let expected = results(db, algorithm, false, "t");
        let shuffled = "(SELECT x4, 'extra' AS note, x2::DOUBLE AS x2, x1 AS \"X1\", x3, x0::DOUBLE AS x0 FROM t)";
        assert_close(&db.numbers(&apply(algorithm, shuffled)), &expected, 1e-6, algorithm.name());
    });
}

fn a_weight_counts_as_repeated_rows(db: &Db) {
    each(db, |algorithm| {
        // A step before the model is fitted without weights.
        if has_trees(algorithm) || reads_counts(algorithm) || !takes_weight(algorithm) {
            return;
        }
        // The first rows are k-means' starting points, so they must be the same in both.
        db.run(
            "CREATE OR REPLACE TABLE repeated AS SELECT t.* FROM (VALUES (1), (2), (3)) AS n(copy)
             JOIN (SELECT *, row_number() OVER () AS position FROM t) AS t ON copy <= w ORDER BY copy, position /* cpu */",
        );
        let expected = results(db, algorithm, false, "(SELECT * EXCEPT (position) FROM repeated)");
        assert_close(&results(db, algorithm, true, "t"), &expected, 1e-4, algorithm.name());
    });
}

fn null_and_nan_are_missing_alike(db: &Db) {
    each(db, |algorithm| {
        let with =
            |missing: &str| format!("(SELECT * REPLACE (CASE WHEN w = 0 THEN {missing} ELSE x3 END AS x3) FROM t)");
        let mean = db.numbers("SELECT avg(x3) FROM t WHERE w <> 0 /* cpu */")[0];
        let outcome = |missing: &str| {
            db.run(&train(algorithm, false, &with(missing)));
            db.numbers(&apply(algorithm, &with(missing)))
        };
        let expected = outcome(&if has_trees(algorithm) || algorithm.name() == "normalizer" {
            "NULL".into()
        } else {
            format!("({mean})::FLOAT")
        });
        assert_close(&outcome("NULL"), &expected, 1e-4, algorithm.name());
        assert_close(&outcome("'NaN'::FLOAT"), &expected, 1e-4, algorithm.name());
    });
}

fn infinity_names_its_column(db: &Db) {
    each(db, |algorithm| {
        if reads_strings(algorithm) {
            return;
        }
        let spoiled = "(SELECT * REPLACE (x2 / w::FLOAT AS x2) FROM t)";
        let expected = "column \"x2\" contains infinity";
        assert_eq!(db.error(&train(algorithm, false, spoiled)), expected);
        db.run(&train(algorithm, false, "t"));
        assert_eq!(db.error(&apply(algorithm, spoiled)), expected);
    });
}

fn empty_input_cannot_train_but_can_be_scored(db: &Db) {
    each(db, |algorithm| {
        let error = db.error(&train(algorithm, false, "t WHERE x0 > 1000"));
        let first = if reads_counts(algorithm) { "min_max_scaler" } else { algorithm.name() };
        assert_eq!(error, format!("{first} has no rows to learn from: its input is empty"));
        db.run(&train(algorithm, false, "t"));
        assert_eq!(db.run(&apply(algorithm, "(FROM t WHERE x0 > 1000)")).num_rows(), 0);
    });
}

fn a_cached_table_is_unchanged_by_fitting(db: &Db) {
    each(db, |algorithm| {
        let (before, expected) = (db.run("FROM t"), results(db, algorithm, true, "t"));
        db.run("CACHE TABLE t");
        assert_close(&results(db, algorithm, true, "t"), &expected, 1e-12, algorithm.name());
        assert_eq!(db.run("FROM t").columns(), before.columns());
        db.run("UNCACHE TABLE t");
    });
}

fn an_exported_model_is_the_same_in_another_engine_on_the_cpu(db: &Db) {
    let (folder, other) = (tempfile::tempdir().unwrap(), Db::cpu());
    other.table("t", sample(ROWS, 5, 3));
    each(db, |algorithm| {
        let (expected, file) = (results(db, algorithm, true, "t"), folder.path().join("m.wfm"));
        db.run(&format!("EXPORT MODEL m TO '{}'", file.display()));
        other.run(&format!("IMPORT MODEL m FROM '{}'", file.display()));
        assert_eq!(other.run("FROM MODEL_PARAMETERS(m)"), db.run("FROM MODEL_PARAMETERS(m)"));
        let tolerance = if db.is_gpu() { 1e-5 } else { 0.0 };
        assert_close(&other.numbers(&apply(algorithm, "t")), &expected, tolerance, algorithm.name());
    });
}

on_both_devices!(
    an_exported_model_is_the_same_in_another_engine_on_the_cpu,
    a_repeated_fit_has_the_same_bits,
    many_shards_agree_with_one,
    columns_bind_by_name_and_convert,
    a_weight_counts_as_repeated_rows,
    null_and_nan_are_missing_alike,
    infinity_names_its_column,
    empty_input_cannot_train_but_can_be_scored,
    a_cached_table_is_unchanged_by_fitting,
);

/// Each kernel against its twin, on shapes that reach every tiling and are multiples of nothing.
#[test]
#[ignore = "needs a GPU"]
fn the_devices_agree() {
    let (cpu, gpu) = (Db::cpu(), Db::gpu());
    for (rows, width, classes, wide) in [
        (9, 3, 2, true),
        (4099, 17, 2, false),
        (1021, 47, 5, true),
        (643, 113, 3, false),
        (777, 201, 2, false),
        (1999, 67, 37, false),
    ] {
        for db in [&cpu, &gpu] {
            db.table("t", sample(rows, width, classes));
        }
        let source = if wide { "(SELECT * REPLACE (x0::DOUBLE AS x0) FROM t)" } else { "t" };
        // neighbours.rs has the shapes that matter to searches, which take the square of the rows.
        for algorithm in ALGORITHMS.iter().filter(|algorithm| rows < 700 || !holds_rows(algorithm)) {
            let weighted = width % 3 == 2;
            let what = format!("{}, {rows} x {width}", algorithm.name());
            let fit = |db: &Db| {
                let statement = train(algorithm, weighted, source)
                    .replace("logistic_regression(", "logistic_regression(c => 0.01, ");
                db.run(&statement.replace("'first'", &format!("'first', n_clusters => {}", rows / 40 + 2)));
                db.numbers(&apply(algorithm, "t"))
            };
            let (found, expected) = (fit(&gpu), fit(&cpu));
            assert_close(&found, &expected, 2e-4, &what);
            let on_cpu = format!("SET warpframe.device = 'cpu'; {} /* cpu */", apply(algorithm, "t"));
            assert_close(
                &gpu.numbers(&on_cpu),
                &found,
                1e-5,
                &format!("{what}, trained on the GPU and run on the CPU"),
            );
            gpu.run("SET warpframe.device = 'gpu'");
        }
    }
}

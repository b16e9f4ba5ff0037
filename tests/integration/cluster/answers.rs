//! A cluster gives one machine's answers, and its workers do the work.

use warpframe_models::registry::ALGORITHMS;

use super::{Cluster, eventually};
use crate::common_checks::{apply, holds_rows, sample, train};
use crate::support::{Db, assert_close};
use crate::tpch;

/// In the second of each pair of tests, the workers differ in device.
macro_rules! on_both_clusters {
    ($($test:ident),+) => {
        mod cpu {
            $(#[test]
            fn $test() {
                super::$test(&super::Cluster::on(&["cpu"; 3]), "cpu")
            })+
        }
        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $test() {
                super::$test(&super::Cluster::on(&["gpu", "cpu"]), "gpu")
            })+
        }
    };
}

on_both_clusters!(
    every_algorithm_learns_there,
    seeded_fits_draw_the_same_rows,
    tpch_runs_there,
    predictions_are_made_there
);

fn every_algorithm_learns_there(cluster: &Cluster, device: &str) {
    let (db, alone, file) = (cluster.db(), Db::cpu(), cluster.write("t.parquet", &sample(1237, 4, 3)));
    for algorithm in ALGORITHMS {
        let (name, statement) = (algorithm.name(), train(algorithm, true, &file));
        let (row, warnings) = db.try_run(&statement).unwrap_or_else(|error| panic!("{name}: {error}"));
        let needs_all_rows =
            holds_rows(algorithm) || ["robust_scaler", "quantile_transformer", "k_bins_discretizer"].contains(&name);
        assert_eq!(
            warnings.iter().any(|own| own.contains("this machine alone")),
            needs_all_rows,
            "{name}: {warnings:?}"
        );
        assert_eq!(crate::support::texts(&row)[0][6], device, "{name}");
        alone.run(&statement);
        let query = apply(algorithm, &format!("(FROM {file} LIMIT 100)"));
        assert_close(&db.numbers(&query), &alone.numbers(&query), 1e-3, name);
    }
    assert!(cluster.workers.iter().all(|worker| worker.has_logged("HoldExec") == ALGORITHMS.len()));
}

fn seeded_fits_draw_the_same_rows(cluster: &Cluster, _: &str) {
    let (db, alone, rows) = (cluster.db(), Db::cpu(), sample(3001, 5, 3));
    std::fs::create_dir(cluster.folder.path().join("parts")).unwrap();
    cluster.write("parts/a.parquet", &rows.slice(0, 2500));
    cluster.write("parts/b.parquet", &rows.slice(2500, 501));
    let files = format!("'{}/parts'", cluster.folder.path().display());
    let messy = "|> SET x1 = CASE WHEN x4 > 0 THEN x1 END |> EXTEND 'c' || (abs(x0)::INT % 9) AS kind";
    for (fit, steps, tolerance) in [
        ("random_forest_classifier(n_estimators => 2, criterion => 'entropy') INTO m TARGET y", messy, 0.0),
        (
            "gradient_boosting_classifier(n_estimators => 3, subsample => 0.6, early_stopping_rounds => 2) INTO m TARGET y",
            messy,
            0.0,
        ),
        (
            "gradient_boosting_regressor(n_estimators => 2, loss => 'quantile', subsample => 0.5) INTO m TARGET x2",
            "",
            0.0,
        ),
        ("kmeans(n_clusters => 6, seed => 3) INTO m", "", 1e-5),
        // The last worker is left without rows.
        ("decision_tree_regressor INTO m TARGET x0", "|> CALL standardize() |> LIMIT 900 OFFSET 400", 1e-6),
        (
            "ridge(alpha => grid(1, 1000)) INTO m TARGET x0 VALIDATE (cv => 3)",
            "|> WHERE x1 > 0 |> CALL pca(n_components => 2)",
            1e-5,
        ),
    ] {
        let statement = format!("TRAIN {fit} FROM {files} {steps}");
        let (_, warnings) = db.try_run(&statement).unwrap_or_else(|error| panic!("{fit}: {error}"));
        assert!(!warnings.concat().contains("this machine alone"), "{fit}: {warnings:?}");
        alone.run(&statement);
        let mut queries = vec!["SELECT value FROM MODEL_PARAMETERS(m)"];
        queries.extend(fit.contains("VALIDATE").then_some("SELECT score FROM MODEL_TRIALS(m)"));
        queries.iter().for_each(|query| assert_close(&db.numbers(query), &alone.numbers(query), tolerance, fit));
    }
}

fn tpch_runs_there(cluster: &Cluster, device: &str) {
    let db = cluster.db();
    // Else every small table would be sent to all, and no join would shuffle.
    db.run("SET datafusion.optimizer.hash_join_single_partition_threshold = 20000");
    tpch::check_in(cluster.folder.path(), &db, if device == "gpu" { 5 } else { 1 });
    assert!(cluster.have_all_logged("NetworkShuffleExec") && cluster.have_all_logged("NetworkBroadcastExec"));
    let is_on_device = |operator| cluster.workers[0].has_logged(&format!(" {operator}: device=gpu")) > 0;
    assert_eq!(["ParquetScanExec", "JoinExec", "GroupExec"].map(is_on_device), [device == "gpu"; 3]);
}

fn predictions_are_made_there(cluster: &Cluster, device: &str) {
    let (db, alone, file) = (cluster.db(), Db::cpu(), cluster.write("t.parquet", &sample(2000, 4, 2)));
    for db in [&db, &alone] {
        db.run(&format!("TRAIN gradient_boosting_classifier(n_estimators => 3) INTO m TARGET y FROM {file}"));
        db.run("SET datafusion.execution.time_zone = '+09:00'; CREATE TABLE names AS VALUES (0, 5), (1, 7)");
    }
    for query in [
        format!("SELECT x0, probability, shap_x0 FROM PREDICT(m, {file}, shap => true) ORDER BY x0, x1"),
        format!(
            "SELECT column2, count(*), avg(probability) FROM PREDICT(m, {file}) JOIN names ON column1 = y GROUP BY 1 ORDER BY 1"
        ),
        format!("SELECT roc_auc_score(y, probability) FROM PREDICT(m, {file})"),
        format!("SELECT accuracy, roc_auc FROM EVALUATE(m, {file})"),
        format!("SELECT importance FROM PERMUTATION_IMPORTANCE(m, {file}, n_repeats => 1)"),
        format!("SELECT count(*) FROM (FROM {file} WHERE x0 > 0 LIMIT 77) JOIN names ON column1 = y"),
        format!("SELECT count(*) FROM {file} WHERE x0 > (SELECT avg(x0) FROM {file})"),
        format!("SELECT max(to_unixtime('2020-01-0' || (y + 1))) % 86400 FROM {file}"),
        format!("SELECT x0, sum(x1) OVER (PARTITION BY y ORDER BY x0) FROM {file} ORDER BY x0 DESC LIMIT 9"),
        format!("SELECT sum(x0) FROM (FROM {file} WHERE y = 1 UNION ALL FROM {file})"),
    ] {
        let before = cluster.workers[0].has_logged("a task runs");
        // The devices' last bits break ties among scores.
        let tolerance = if device == "gpu" && query.contains("roc_auc") { 1e-3 } else { 1e-5 };
        assert_close(&db.numbers(&query), &alone.numbers(&query), tolerance, &query);
        eventually(&query, || cluster.workers[0].has_logged("a task runs") > before);
    }
    assert!(cluster.workers[0].has_logged(&format!("RowProgramExec: device={device}")) > 0);
    let plan = db.texts(&format!("EXPLAIN FORMAT INDENT SELECT sum(probability) FROM PREDICT(m, {file})")).concat();
    assert!(plan.contains("ClusterExec: workers=") && plan.contains("Stage 1"), "{plan}");
}

#[test]
fn what_stays_on_the_coordinator_says_so_and_keeps_its_order() {
    let cluster = Cluster::on(&["cpu"]);
    let (db, alone, file) = (cluster.db(), Db::cpu(), cluster.write("t.parquet", &sample(2000, 4, 2)));
    let cached = format!("CACHE TABLE t AS FROM {file} WHERE x0 > 0; SELECT x1 FROM t");
    assert_eq!(db.numbers(&cached), alone.numbers(&cached));
    for statement in ["TRAIN kmeans FROM t".into(), format!("FROM STANDARDIZE({file})")] {
        assert!(db.try_run(&statement).unwrap().1.concat().contains("it learns on this machine alone"), "{statement}");
    }
    db.run(&format!("SET warpframe.cluster_threshold = '1MB'; TRAIN kmeans FROM {file}; SELECT sum(x0) FROM {file}"));
    assert_eq!(cluster.workers[0].has_logged("a task runs"), 0);

    // One worker is a cluster too.
    let analyzed = db.texts(&format!("{}; EXPLAIN ANALYZE TRAIN kmeans FROM {file}", super::ALL_SIZES)).concat();
    assert!(analyzed.contains("bytes_from_workers=") && cluster.have_all_logged("HoldExec"), "{analyzed}");
    let infinite = format!("TRAIN kmeans FROM {file} |> SET x0 = 1 / (x0 - x0)");
    assert_eq!(db.error(&infinite), alone.error(&infinite));
    let empty = format!("TRAIN kmeans FROM {file} WHERE x0 * x0 < 0");
    assert_eq!(db.error(&empty), alone.error(&empty));
}

//! Inputs that are larger than the device's memory or the host's.

use std::process::Command;

use datafusion::parquet::file::properties::WriterProperties;
use tempfile::TempDir;
use warpframe_models::registry::ALGORITHMS;

use crate::command::{outcome, stdout, warpframe};
use crate::common_checks::{apply, holds_rows, results, sample, train};
use crate::placement::{plan, total};
use crate::support::{Db, assert_close, floats, write_parquet};

const PIPELINE: &str = "|> CALL standardize() |> EXTEND x0 * x1 AS product |> CALL pca(n_components => 4)";

pub fn sample_file(folder: &TempDir, rows: usize, width: usize, group_rows: usize) -> String {
    let properties =
        WriterProperties::builder().set_dictionary_enabled(false).set_max_row_group_row_count(Some(group_rows));
    write_parquet(&folder.path().join(format!("{rows}-{width}.parquet")), &sample(rows, width, 2), properties.build())
}

/// One of the columns of SHOW DEVICES, for each GPU.
pub fn device_memory(db: &Db, column: &str) -> Vec<f64> {
    floats(db.run("SHOW DEVICES").column_by_name(column).unwrap()).split_off(1)
}

fn limited(db: &Db, setting: &str, size: &str) -> Db {
    let limited = Db::on(db.device);
    limited.run(&format!("SET warpframe.{setting} = '{size}'"));
    limited
}

fn parameters(db: &Db, train: &str) -> Vec<f64> {
    db.run(train);
    db.numbers("SELECT value FROM MODEL_PARAMETERS(m) WHERE parameter <> 'n_iter'")
}

#[test]
fn every_algorithm_learns_the_same_from_disk_or_says_what_it_needs() {
    let (free, folder) = (Db::cpu(), tempfile::tempdir().unwrap());
    let (tight, file) = (limited(&free, "memory_limit", "1KB"), sample_file(&folder, 70_001, 3, 40_000));
    [&free, &tight].iter().for_each(|db| db.table("t", sample(100, 3, 2)));
    for algorithm in ALGORITHMS {
        let name = algorithm.name();
        if holds_rows(algorithm)
            || ["robust", "quantile", "k_bins", "boosting", "random_forest", "tree"]
                .iter()
                .any(|part| name.contains(part))
        {
            let error = tight.error(&train(algorithm, true, &file));
            assert!(
                error.contains("needs all rows at once, in ") && error.contains("768 are the most"),
                "{name}: {error}"
            );
        } else {
            assert_close(&results(&tight, algorithm, true, &file), &results(&free, algorithm, true, &file), 1e-9, name);
        }
    }
}

#[test]
fn trees_quantiles_searches_and_calls_need_less_than_their_input() {
    let (free, folder) = (Db::cpu(), tempfile::tempdir().unwrap());
    let doubles = Vec::from_iter((0..16).map(|at| format!("x{at}::DOUBLE AS x{at}"))).join(", ");
    let file = format!("'{}'", folder.path().join("doubles.parquet").display());
    free.run(&format!(
        "COPY (SELECT {doubles}, y, 'kind number ' || w AS kind FROM {}) TO {file}",
        sample_file(&folder, 70_001, 16, 40_000)
    ));
    let tight = limited(&free, "memory_limit", "8MB");
    for script in [
        "TRAIN gradient_boosting_classifier(n_estimators => 2, max_depth => 3) INTO m TARGET y FROM t; FROM EVALUATE(m, t)",
        "TRAIN ridge(alpha => grid(1, 1e5)) INTO m TARGET y VALIDATE (cv => 2) FROM t; FROM MODEL_TRIALS(m)",
        "SELECT x3, kind FROM target_encoder(robust_scaler(t, columns => ['x3']), target => 'y')",
    ] {
        let [found, expected] =
            [&tight, &free].map(|db| db.numbers(&format!("CREATE OR REPLACE VIEW t AS FROM {file}; {script}")));
        assert_close(&found, &expected, 1e-12, script);
    }
    assert!(tight.error("CACHE TABLE kept AS FROM t").contains("Failed to allocate"));
    assert_eq!(floats(&tight.run("SHOW DEVICES")["memory_used"])[0], 0.0);
}

#[test]
fn a_full_disk_is_named_and_nothing_is_left_on_it() {
    let folder = tempfile::tempdir().unwrap();
    let train = "SET warpframe.memory_limit = '1MB'; TRAIN ridge TARGET y FROM make_regression(n_samples => 50000, n_features => 8)";
    let mut command = warpframe(&["--device", "cpu", "-c", train]);
    assert!(stdout(command.env("TMPDIR", folder.path())).contains("50000"));
    let mut full = Command::new("sh");
    full.args(["-c", "trap '' XFSZ; ulimit -f 100; exec \"$@\"", "sh"])
        .arg(command.get_program())
        .args(command.get_args());
    let (status, _, error) = outcome(full.env("TMPDIR", folder.path()).env("WARPFRAME_MODELS", "memory://"));
    let expected = format!("Error: cannot keep the rows that do not fit in memory in {}: ", folder.path().display());
    assert!(status == Some(1) && error.starts_with(&expected), "{error}");
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);

    let error = Db::cpu().error(&format!("SET datafusion.runtime.max_temp_directory_size = '100K'; {train}"));
    assert!(error.contains("over 102400 bytes on disk"), "{error}");
}

#[test]
#[ignore = "needs a GPU"]
fn every_algorithm_learns_the_same_on_a_nearly_full_gpu() {
    let (free, rows) = (Db::cpu(), sample(20_000, 3, 2));
    let tight = limited(&Db::gpu(), "device_memory_limit", "9MB");
    tight.run("CACHE TABLE a AS FROM range(500000); CACHE TABLE b AS FROM range(361000)");
    for db in [&free, &tight] {
        db.table("t", rows.slice(0, 100));
        db.table("rows", rows.clone());
    }
    for algorithm in ALGORITHMS {
        // A vocabulary's table alone takes more room than is left, and so does a graph.
        let fall_back = if ["count_vectorizer", "tfidf_vectorizer", "hdbscan", "umap"].contains(&algorithm.name()) {
            " /* cpu */"
        } else {
            ""
        };
        tight.run(&(train(algorithm, true, "rows") + fall_back));
        assert_close(
            &tight.numbers(&apply(algorithm, "t")),
            &results(&free, algorithm, true, "rows"),
            2e-4,
            algorithm.name(),
        );
    }
    let shown = plan(&tight, "EXPLAIN ANALYZE TRAIN standardize FROM rows |> CALL normalizer() |> CALL pca()");
    assert!(total(&shown, "bytes_to_device") > 2.0 * 20_000.0 * 20.0, "the rows went up only once: {shown:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn five_times_the_limit_gives_the_resident_answers() {
    let (free, folder) = (Db::gpu(), tempfile::tempdir().unwrap());
    let (tight, file) = (limited(&free, "device_memory_limit", "3MB"), sample_file(&folder, 220_000, 16, 50_000));
    // Through the host, and then through the disk as well.
    for host_limit in ["1GB", "4MB"] {
        tight.run(&format!("SET warpframe.memory_limit = '{host_limit}'"));
        for train in [
            format!("TRAIN logistic_regression(tol => 1e-6) INTO m TARGET y EXCLUDE (w) FROM {file} {PIPELINE}"),
            format!("TRAIN kmeans(n_clusters => 3, init => 'first', max_iter => 3) INTO m EXCLUDE (y, w) FROM {file}"),
        ] {
            assert_close(&parameters(&tight, &train), &parameters(&Db::cpu(), &train), 1e-4, &train);
        }
    }
    let evaluate = format!("SELECT rows FROM EVALUATE(m, {file})");
    assert_eq!((tight.numbers(&evaluate), device_memory(&tight, "memory_used")), (vec![220_000.0], vec![0.0]));
}

#[test]
#[ignore = "needs a GPU"]
fn trees_need_room_only_for_their_bins_and_else_grow_on_the_cpu() {
    let (cpu, rows) = (Db::cpu(), "make_classification(n_samples => 40000, n_features => 32)");
    let train =
        format!("TRAIN gradient_boosting_classifier(n_estimators => 2, max_depth => 3) INTO m TARGET y FROM {rows}");
    let (score, gpu) = (format!("SELECT probability FROM PREDICT(m, {rows}) LIMIT 500"), Db::gpu());
    let expected = cpu.numbers(&format!("{train}; {score}"));
    assert_close(
        &limited(&gpu, "device_memory_limit", "9MB").numbers(&format!("{train}; {score}")),
        &expected,
        1e-12,
        "binned",
    );

    let tight = limited(&gpu, "device_memory_limit", "2MB");
    let error = tight.error(&train);
    assert!(error.starts_with("growing trees needs all rows at once, in 2560000 bytes, and 2097152 are"), "{error}");
    let (report, warnings) = tight.try_run(&format!("{train} /* cpu */")).unwrap();
    assert!(
        crate::support::texts(&report)[0][6] == "cpu" && warnings[0].contains("ran on the CPU instead"),
        "{warnings:?}"
    );
    assert_close(&tight.numbers(&score), &expected, 1e-12, "on the CPU");
}

#[test]
#[ignore = "needs a GPU"]
fn queries_and_cached_tables_go_past_the_limit() {
    let (cpu, folder) = (Db::cpu(), tempfile::tempdir().unwrap());
    let (tight, file) = (limited(&Db::gpu(), "device_memory_limit", "2MB"), sample_file(&folder, 120_000, 8, 120_000));
    cpu.run("SET datafusion.execution.target_partitions = 1");
    for script in [
        // The outputs are many times as wide as the inputs.
        "CREATE VIEW t AS FROM {}; TRAIN polynomial_features(degree => 3) INTO m EXCLUDE (y, w) FROM t LIMIT 9;
         FROM TRANSFORM(m, (FROM t LIMIT 9000))",
        "CACHE TABLE kept AS SELECT *, 'a rather long note ' || w AS note FROM t; SELECT x0, length(note) FROM kept WHERE y = 1",
        "SELECT x1 FROM kept LIMIT 50 OFFSET 100000",
        "SELECT x0 + 1, x1, x2, x3 FROM kept ORDER BY x1, x2 /* cpu */",
        "SELECT count(*), sum(a.y), max(b.x7) FROM t a JOIN kept b ON a.x0 = b.x0 AND a.x1 = b.x1 AND a.x2 = b.x2 /* cpu */",
        "TRAIN ridge INTO m TARGET y FROM (SELECT x0, x1, max(x2) AS most, max(y) AS y FROM t GROUP BY x0, x1) /* cpu */;
         SELECT value FROM MODEL_PARAMETERS(m)",
    ] {
        let script = script.replace("{}", &file);
        assert_close(&tight.numbers(&script), &cpu.numbers(&script), 1e-6, &script);
    }
    assert!(
        (1e6..2.1e6).contains(&device_memory(&tight, "memory_used")[0]),
        "the cached table is partly on the device"
    );
}

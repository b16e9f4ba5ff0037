//! Formats, compression, folders, globs and COPY.

use std::fs;

use datafusion::parquet::file::properties::WriterProperties;

use crate::common_checks::sample;
use crate::support::{Db, mutated, on_both_devices, random, write_parquet};

const ROWS: &str = "SELECT value AS n, value / 4.0 AS x, 'a,\"b\" ' || value AS text, value % 3 AS part FROM range(30)";

fn every_format_goes_there_and_back(db: &Db) {
    let folder = tempfile::tempdir().unwrap();
    let expected = db.texts(&format!("CREATE TABLE t AS {ROWS}; FROM t /* cpu */"));
    db.run("TRAIN linear_regression INTO m TARGET x FEATURES (n) FROM t");
    let names = "t.parquet t.csv T.CSV t.tsv t.json t.jsonl t.ndjson t.arrow t.feather t.csv.gz t.tsv.zst t.csv.bz2 t.csv.xz t.jsonl.gz";
    for name in names.split(' ') {
        let file = format!("'{}/copy [2] of é/{name}'", folder.path().display());
        assert_eq!(db.numbers(&format!("COPY (FROM PREDICT(m, t)) TO {file}")), [30.0], "{name}");
        assert_eq!(db.texts(&format!("SELECT n, x, text, part FROM {file}")), expected, "{name}");
        assert!(db.numbers(&format!("SELECT prediction - x FROM {file}")).iter().all(|error| error.abs() < 1e-9));
    }
    let start = |name: &str| fs::read(folder.path().join("copy [2] of é").join(name)).unwrap()[..2].to_vec();
    assert_eq!([start("t.tsv"), start("t.csv.gz")], [b"n\t", b"\x1f\x8b"]);
}

fn hive_partitions_are_columns_and_are_pruned(db: &Db) {
    for format in ["parquet", "csv", "json", "arrow"] {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().display();
        db.run(&format!("COPY ({ROWS}) TO '{root}/' STORED AS {format} PARTITIONED BY (part) /* cpu */"));
        fs::write(folder.path().join("_SUCCESS"), "").unwrap();
        fs::write(folder.path().join("part=1/.part.crc"), "junk").unwrap();
        fs::rename(folder.path().join("part=2"), folder.path().join("part=__HIVE_DEFAULT_PARTITION__")).unwrap();
        for path in ["", "/", &format!("/*.{format}"), "/part=*/*", "/**"] {
            let sql = format!("SELECT part, sum(n) FROM '{root}{path}' GROUP BY part ORDER BY part /* cpu */");
            assert_eq!(db.texts(&sql), ["0", "135", "1", "145", "NULL", "155"], "{format} {path}");
        }
        assert_eq!(
            db.numbers(&format!("SELECT sum(n), count(*) FROM '{root}' WHERE part = 1 /* cpu */")),
            [145.0, 10.0]
        );
        assert_eq!(db.run(&format!("FROM '{root}' WHERE part = '7' /* cpu */")).num_rows(), 0);
        let plan = db.texts(&format!("EXPLAIN SELECT n FROM '{root}' WHERE part IS NULL")).concat();
        assert!(plan.contains("files=1") || plan.contains("{1 group: [[") && !plan.contains("part=1"), "{plan}");
        let trained = db.texts(&format!("TRAIN kmeans(n_clusters => 2) EXCLUDE (text) FROM '{root}'"));
        assert!(trained[3] == "30" && trained[5].contains("part"), "{trained:?}");
    }
}

/// The scans of placement's tests are ours; these queries are left to DataFusion's.
fn a_damaged_file_among_many_is_named(db: &Db) {
    let (folder, random) = (tempfile::tempdir().unwrap(), &mut random(2));
    let table = sample(200, 3, 2);
    let good = write_parquet(&folder.path().join("a-good.parquet"), &table, WriterProperties::new());
    for format in ["parquet", "arrow", "json", "csv.gz"] {
        let path = |name: &str| folder.path().join(format!("{name}.{format}"));
        db.run(&format!("COPY {good} TO '{}'", path("b-bad").display()));
        let whole = fs::read(path("b-bad")).unwrap();
        ["a-good", "c-good"].iter().for_each(|name| fs::write(path(name), &whole).unwrap());
        let (all, mut errors) = (format!("'{}'", path("*").display()), 0);
        for round in 0..if db.is_gpu() { 40 } else { 200 } {
            fs::write(path("b-bad"), mutated(&whole, random)).unwrap();
            let sql = [format!("FROM {all}"), format!("FROM {all} LIMIT 1000"), format!("CACHE TABLE t AS FROM {all}")];
            if let Err(error) = db.try_run(&sql[round % 3]) {
                assert!(
                    error.to_string().contains("b-bad") && !error.to_string().contains("panic"),
                    "{format}, {round}: {error}"
                );
                errors += 1;
            }
        }
        assert!(errors > 10, "only {errors} damaged {format} files were noticed");
        assert_eq!(db.run(&format!("FROM '{}'", path("?-good").display())).num_rows(), 400);
    }
}

on_both_devices!(
    every_format_goes_there_and_back,
    hive_partitions_are_columns_and_are_pruned,
    a_damaged_file_among_many_is_named
);

#[test]
fn globs_and_folders_mean_what_a_shell_means() {
    let (db, folder) = (Db::cpu(), tempfile::tempdir().unwrap());
    for (name, content) in [
        ("a/1.csv", "n\n1\n"),
        ("a/2.csv", "m;n\n5;2.5\n"),
        ("a/empty.csv", ""),
        ("a/b/3.csv", "n\n3\n"),
        ("c/4.csv", "n\n4\n"),
        ("c/x.json", "{}"),
    ] {
        fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
        fs::write(folder.path().join(name), content).unwrap();
    }
    let query = |path: &str| format!("SELECT n FROM '{}/{path}'", folder.path().display());
    for (path, expected) in
        [("a", &[1.0, 2.5][..]), ("*/*.csv", &[1.0, 2.5, 4.0]), ("**/[13].csv", &[1.0, 3.0]), ("c/../a/*/", &[3.0])]
    {
        assert_eq!(db.numbers(&query(path)), expected, "{path}");
    }
    for (path, cause) in
        [("c", "differ in format"), ("", "end the path with /**"), ("*.csv", "no such file"), ("a/[", "no glob")]
    {
        assert!(db.error(&query(path)).contains(cause), "{}", db.error(&query(path)));
    }
    assert!(db.error("FROM 'Cargo.toml'").contains("must end with .parquet"));
    assert!(db.error("FROM READ_CSV('/dev/null')").contains("pipe or a device"));
    assert!(db.error("COPY (SELECT 1) TO 'a.xlsx'").contains("cannot tell the format"));
}

#[test]
fn json_types_come_from_all_rows_and_an_array_is_read_too() {
    let (db, folder) = (Db::cpu(), tempfile::tempdir().unwrap());
    let rows = [vec!["{\"x\": 1}"; 5000], vec!["{\"x\": 0.5, \"late\": true}"]].concat();
    for content in [rows.join("\r\n"), format!(" [{}]", rows.join(",\n"))] {
        fs::write(folder.path().join("t.json"), content).unwrap();
        assert_eq!(
            db.numbers(&format!("SELECT sum(x), count(late) FROM '{}/t.json'", folder.path().display())),
            [5000.5, 1.0]
        );
    }
}

#[test]
fn a_copy_that_fails_leaves_the_old_file() {
    let (db, folder) = (Db::cpu(), tempfile::tempdir().unwrap());
    for name in ["t.csv", "t.parquet"] {
        let file = format!("'{}/{name}'", folder.path().display());
        db.run(&format!("COPY (SELECT 1 AS n) TO {file}; COPY (SELECT n + 1 AS n FROM {file}) TO {file}"));
        assert!(
            db.error(&format!("COPY (SELECT 1 / (value - 90000) AS n FROM range(100000)) TO {file}")).contains("zero")
        );
        assert!(db.error(&format!("COPY (SELECT [1] AS n) TO {file} STORED AS CSV")).contains("not supported"));
        assert_eq!(db.numbers(&format!("FROM {file}")), [2.0]);
        assert_eq!(db.run(&format!("COPY (SELECT 1 AS n WHERE false) TO {file}; SELECT n FROM {file}")).num_rows(), 0);
    }
}

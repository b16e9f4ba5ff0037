//! Where operators run, what crosses the bus, and how the limits hold.

use datafusion::parquet::file::properties::WriterProperties;
use warpframe::DeviceChoice;

use crate::beyond_memory::{device_memory, sample_file};
use crate::common_checks::sample;
use crate::support::{Db, batch, doubles, on_both_devices, write_parquet};

const PIPELINE: &str =
    "|> CALL standardize() |> EXTEND x0 * x0 AS q, ln(1 + abs(x3)) AS l |> CALL pca(n_components => 4)";

/// The physical plan's lines.
pub fn plan(db: &Db, explain: &str) -> Vec<String> {
    db.texts(explain).pop().unwrap().lines().map(|line| line.trim().to_owned()).collect()
}

/// Each operator as `Name@device`, from the top.
pub fn outline(db: &Db, query: &str) -> String {
    let place = |line: String| {
        let (name, rest) = line.split_once(": device=").unwrap_or_else(|| panic!("no device in: {line}"));
        assert!(rest.starts_with("gpu") || rest.starts_with("cpu, reason="), "no reason in: {line}");
        format!("{}@{}", name.trim_end_matches("Exec"), &rest[..3])
    };
    plan(db, &format!("EXPLAIN {query}")).into_iter().map(place).collect::<Vec<_>>().join(" ")
}

/// The sum of a metric over all operators.
pub fn total(plan: &[String], metric: &str) -> f64 {
    let value = |rest: &str| {
        let (number, unit) =
            rest.split([',', ']']).next().map(|text| text.split_once(' ').unwrap_or((text, ""))).unwrap();
        number.parse::<f64>().unwrap()
            * 1e3f64.powi(["", "K", "M"].iter().position(|known| *known == unit).unwrap() as i32)
    };
    plan.iter().filter_map(|line| line.split_once(&format!("{metric}="))).map(|(_, rest)| value(rest)).sum()
}

#[test]
#[ignore = "needs a GPU"]
fn the_pipeline_uploads_once_and_downloads_only_partials_and_the_answer() {
    let (db, folder) = (Db::gpu(), tempfile::tempdir().unwrap());
    let (rows, width) = (50_000, 20);
    let file = sample_file(&folder, rows, width, 10_000);
    let column_bytes = 4.0 * rows as f64;

    let train = format!("TRAIN logistic_regression INTO m TARGET y EXCLUDE (w) FROM {file} {PIPELINE}");
    assert_eq!(outline(&db, &train), "Train@gpu ParquetScan@gpu");
    let trained = plan(&db, &format!("EXPLAIN ANALYZE {train}"));
    let uploaded = total(&trained, "bytes_to_device") / column_bytes;
    assert!((21.0..21.5).contains(&uploaded), "{uploaded} columns' worth went up, for 20 features and a label");
    assert!((1.0..0.25 * column_bytes).contains(&total(&trained, "bytes_to_host")), "{trained:?}");

    let predict = format!("SELECT probability FROM PREDICT(m, {file})");
    assert_eq!(outline(&db, &predict), "Download@gpu RowProgram@gpu ParquetScan@gpu");
    let predicted = plan(&db, &format!("EXPLAIN ANALYZE {predict}"));
    assert!((20.0..20.5).contains(&(total(&predicted, "bytes_to_device") / column_bytes)), "{predicted:?}");
    assert!((2.0..2.01).contains(&(total(&predicted, "bytes_to_host") / column_bytes)), "{predicted:?}");

    db.run(&format!("CACHE TABLE t AS FROM {file}"));
    let cached = plan(&db, &format!("EXPLAIN ANALYZE {}", train.replace(&file, "t")));
    assert!(total(&cached, "bytes_to_device") < 0.25 * column_bytes, "{cached:?}");
    assert!(device_memory(&db, "memory_used")[0] >= 22.0 * column_bytes);
    db.run("UNCACHE TABLE t");
    assert_eq!(device_memory(&db, "memory_used")[0], 0.0);
}

#[test]
#[ignore = "needs a GPU"]
fn fall_backs_are_shown_and_can_be_forbidden() {
    let (db, folder) = (Db::gpu(), tempfile::tempdir().unwrap());
    db.run(&format!(
        "CREATE VIEW t AS FROM {}; SET datafusion.execution.target_partitions = 1",
        sample_file(&folder, 100, 3, 10_000)
    ));
    let grouped = "TRAIN kmeans(n_clusters => 2) AS SELECT approx_median(x0) AS middle FROM t GROUP BY w";
    assert_eq!(outline(&db, grouped), "Train@gpu RowProgram@gpu Upload@gpu Aggregate@cpu Download@gpu ParquetScan@gpu");
    assert_eq!(
        db.error(grouped),
        "warpframe.require_gpu is on, but AggregateExec would run on the CPU: there is no kernel for approx_median(Float32)"
    );
    assert!(db.error("SELECT unnest([x0, x1]) FROM t").contains("would run on the CPU: there is no "));
    for unsupported in [
        "lag(x0) IGNORE NULLS OVER (ORDER BY x1)",
        "sum(x0) FILTER (WHERE y > 0) OVER ()",
        "ntile(3) OVER (ORDER BY x1)",
    ] {
        assert!(db.error(&format!("SELECT {unsupported} FROM t")).contains("would run on the CPU"), "{unsupported}");
    }
    assert!(
        db.error("SELECT md5(x0::VARCHAR) FROM t").ends_with("there is no kernel for a cast from Float32 to Utf8View")
    );
    let stored = "TRAIN kmeans FROM t |> CALL standardize() |> EXTEND length(x0::VARCHAR) AS digits";
    assert!(
        db.error(stored)
            .starts_with("warpframe.require_gpu is on, but TrainExec would run on the CPU: there is no kernel")
    );
    assert_eq!(db.texts(&format!("{stored} /* cpu */"))[6], "cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_budget_holds() {
    let (db, folder) = (Db::gpu(), tempfile::tempdir().unwrap());
    let file = sample_file(&folder, 200_000, 24, 10_000);
    db.run(&format!("TRAIN standardize FROM {file} LIMIT 10; SET warpframe.device_memory_limit = '16MB'"));
    assert_eq!(db.texts(&format!("TRAIN standardize FROM {file}"))[6], "gpu");
    assert_eq!(device_memory(&db, "memory_used")[0], 0.0);

    assert_eq!(db.run(&format!("FROM TRANSFORM(standardize, {file})")).num_rows(), 200_000);
    assert!(device_memory(&db, "memory_peak")[0] <= f64::from(16 << 20));
    assert_eq!(db.texts(&format!("SET warpframe.device = 'auto'; TRAIN standardize FROM {file} /* cpu */"))[6], "cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn auto_follows_size_and_residence() {
    let db = Db::on(DeviceChoice::Auto);
    db.run("SHOW DEVICES");
    db.table("small", sample(100, 3, 2));
    db.table("large", sample(400_000, 16, 2));
    assert_eq!(outline(&db, "TRAIN kmeans FROM small"), "Train@cpu DataSource@cpu");
    assert_eq!(outline(&db, "TRAIN kmeans FROM large"), "Train@gpu Upload@gpu DataSource@cpu");
    assert!(!outline(&db, "SELECT x0 + 1 FROM large").contains("gpu"));
    let grouped =
        |table: &str| outline(&db, &format!("SELECT y, avg(x0) FROM {table} GROUP BY y")).contains("Group@gpu");
    assert!(!grouped("large"));
    db.run("CACHE TABLE small; CACHE TABLE wide AS FROM large");
    assert!(!grouped("small") && !grouped("large"));
    assert!(outline(&db, "SELECT count(DISTINCT x0), sum(x1 + x2) FROM wide").contains("Group@gpu"));
    assert_eq!(outline(&db, "TRAIN kmeans FROM small"), "Train@gpu CachedScan@gpu");
    db.run("SET warpframe.device = 'cpu'");
    assert_eq!(outline(&db, "TRAIN kmeans FROM small"), "Train@cpu Download@gpu CachedScan@gpu");
}

#[test]
fn the_cpu_says_why_and_plans_a_pipeline_as_one_node() {
    let (db, folder) = (Db::cpu(), tempfile::tempdir().unwrap());
    let train = format!("TRAIN logistic_regression TARGET y FROM {} {PIPELINE}", sample_file(&folder, 100, 5, 10_000));
    assert_eq!(outline(&db, &train), "Train@cpu ParquetScan@cpu");
    assert!(plan(&db, &format!("EXPLAIN {train}"))[0].contains("reason=warpframe.device is 'cpu'"));
    assert!(db.error("FROM MODEL_PARAMETERS(logistic_regression)").starts_with("there is no model"), "EXPLAIN trained");
}

fn row_groups_are_pruned_by_their_statistics(db: &Db) {
    let folder = tempfile::tempdir().unwrap();
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(100)).build();
    let file =
        write_parquet(&folder.path().join("t.parquet"), &batch([("x", doubles((0..1000).map(f64::from)))]), properties);
    db.run(&format!("TRAIN kmeans(n_clusters => 1) FROM {file}"));
    for query in [
        format!("SELECT x FROM PREDICT(kmeans, {file}) WHERE x >= 850"),
        format!("SELECT x FROM PREDICT(kmeans, (FROM {file} WHERE x >= 850))"),
    ] {
        assert!(plan(db, &format!("EXPLAIN {query}")).pop().unwrap().contains("row_groups=2, row_groups_pruned=8"));
        assert_eq!(db.numbers(&query), (850..1000).map(f64::from).collect::<Vec<_>>());
    }
}

/// DataFusion's operators were planned for its own partitions, and must get what they expect.
fn our_operators_fit_between_datafusions(db: &Db) {
    let folder = tempfile::tempdir().unwrap();
    let file = sample_file(&folder, 30_000, 3, 10_000);
    db.run(&format!("CREATE VIEW t AS FROM {file}; TRAIN kmeans(n_clusters => 3) FROM t; CACHE TABLE c AS FROM t"));
    db.run("SET datafusion.optimizer.repartition_file_min_size = 1000");
    for query in [
        "SELECT prediction, count(*), max(x0 + 1) FROM PREDICT(kmeans, t) WHERE x1 > 0 GROUP BY 1 ORDER BY 1",
        "SELECT a.w, count(*) FROM c AS a JOIN (SELECT w + 1 AS w FROM t GROUP BY w) AS b USING (w) GROUP BY 1 ORDER BY 1",
        "SELECT max(n * 2), min(s) FROM (SELECT row_number() OVER (PARTITION BY w ORDER BY x0) AS n, x0 * 2 AS s FROM c)",
        "SELECT x0 * 2 FROM (SELECT x0 FROM t UNION ALL SELECT x1 FROM c) ORDER BY 1 DESC LIMIT 5",
        "SELECT count(*) FROM (SELECT x0 FROM c WHERE x1 > 0 LIMIT 77)",
        "SELECT count(*) FROM t WHERE x0 > (SELECT avg(x0) FROM c)",
        "WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM r WHERE n < 5) SELECT sum(n) FROM r",
        "SELECT x0 FROM PREDICT(kmeans, (SELECT * FROM t ORDER BY x1)) LIMIT 3",
    ] {
        let with = |threads: usize, device: DeviceChoice| {
            db.numbers(&format!("SET warpframe.device = '{device}'; SET datafusion.execution.target_partitions = {threads}; {query} /* cpu */"))
        };
        assert_eq!(with(4, db.device), with(1, DeviceChoice::Cpu), "{query}");
    }
}

#[test]
fn the_host_limit_holds() {
    let db = Db::cpu();
    db.table("t", sample(100_000, 8, 2));
    assert!(db.error("SET warpframe.memory_limit = '1MB'; CACHE TABLE kept AS FROM t").contains("Failed to allocate"));
    assert_eq!(db.texts("SET warpframe.memory_limit = '100MB'; TRAIN standardize FROM t")[3], "100000");
}

on_both_devices!(row_groups_are_pruned_by_their_statistics, our_operators_fit_between_datafusions);

//! What the seeded queries do not show of the GPU's relational operators: their numbers, their plans and their limits.

use datafusion::parquet::file::properties::WriterProperties;
use warpframe::arrow::array::Int64Array;

use crate::placement::{outline, plan, total};
use crate::support::{Db, array, assert_close, batch, doubles, noise, random, write_parquet};

fn integers(rows: i64, value: impl Fn(i64) -> i64) -> warpframe::arrow::array::ArrayRef {
    array(Int64Array::from_iter_values((0..rows).map(value)))
}

#[test]
#[ignore = "needs a GPU"]
fn float_sums_do_not_depend_on_the_order_of_the_rows() {
    let (db, rows) = (Db::gpu(), 30_000);
    let sizes = noise(&mut random(0), rows)
        .into_iter()
        .enumerate()
        .map(|(row, x)| x * 1e7f64.powi(row as i32 % 3) * 1e-90f64.powi(row as i32 % 2));
    db.table("t", batch([("n", integers(rows as i64, |row| row)), ("x", doubles(sizes))]));
    for groups in [1, 2, 5000] {
        let query = |order: &str| {
            format!(
                "SELECT sum(x), avg(x), stddev(x) FROM (FROM t ORDER BY {order}) GROUP BY n % {groups} ORDER BY n % {groups}"
            )
        };
        assert_eq!(db.numbers(&query("x")), db.numbers(&query("n DESC")));
    }
    // The small group keeps its digits beside the large one.
    let sums = "SELECT sum(x) FROM t GROUP BY n % 2 ORDER BY n % 2";
    let (found, expected) = (db.numbers(sums), db.numbers(&format!("SET warpframe.device = 'cpu'; {sums} /* cpu */")));
    assert_close(&found[1..], &expected[1..], 1e-12, "the sum of the small values");
}

#[test]
#[ignore = "needs a GPU"]
fn an_offset_costs_no_digits_and_an_outlier_leaves_no_trace() {
    let db = Db::gpu();
    db.table("t", batch([("n", integers(5000, |row| row)), ("a", integers(5000, |row| row * row % 977 * 256))]));
    let spreads = |a: &str| db.numbers(&format!("SELECT var({a}), corr({a}, n) * 1e9, covar_pop(n, {a}) FROM t"));
    assert_close(&spreads("a + 1700000000000000000"), &spreads("a"), 1e-12, "spreads");
    let moving = "sum(CASE WHEN n = 3 THEN 1e300 ELSE 0.5 END) OVER (ORDER BY n ROWS 99 PRECEDING)";
    assert_eq!(db.numbers(&format!("SELECT {moving} FROM t"))[103..], [50.0; 4897]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_key_that_most_rows_share_joins_in_parts() {
    let db = Db::gpu();
    db.table(
        "t",
        batch([("n", integers(900, |row| row)), ("k", integers(900, |row| if row < 600 { i64::MIN } else { row }))]),
    );
    // All the pairs at once would take more than this.
    db.run("SET warpframe.device_memory_limit = '4MB'");
    let found = db.numbers("SELECT count(*), count(b.n) FROM t a LEFT JOIN t b ON a.k = b.k AND a.n > b.n + 500");
    assert_eq!(found, [4950.0 + 801.0, 4950.0]);
}

#[test]
#[ignore = "needs a GPU"]
fn what_does_not_fit_on_the_device_runs_on_the_cpu() {
    let db = Db::gpu();
    db.table("t", batch([("n", integers(1500, |row| row))]));
    let query = "SET warpframe.device_memory_limit = '8MB'; SELECT a.n, sum(b.n) FROM t a, t b GROUP BY 1 ORDER BY 1 DESC LIMIT 2";
    assert!(db.error(query).starts_with("out of device memory"));
    let (found, warnings) = db.try_run(&format!("{query} /* cpu */")).unwrap();
    assert_eq!(crate::support::texts(&found), [["1499", "1124250"], ["1498", "1124250"]]);
    assert_eq!(warnings, ["the device's memory was too small for a step, which ran on the CPU instead"]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_join_reads_only_the_row_groups_that_its_keys_may_be_in() {
    let (db, folder) = (Db::gpu(), tempfile::tempdir().unwrap());
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(1000)).set_dictionary_enabled(false);
    let file = write_parquet(
        &folder.path().join("t.parquet"),
        &batch([("k", integers(50_000, |row| row))]),
        properties.build(),
    );
    db.table("few", batch([("k", integers(3, |row| 6999 + row))]));
    for (join, filter, rows, is_pruned) in
        [("JOIN", "", 3.0, true), ("JOIN", "WHERE k % 9 = 5", 0.0, true), ("LEFT JOIN", "", 50_000.0, false)]
    {
        let query = format!("SELECT count(*) FROM {file} {join} (FROM few {filter}) USING (k)");
        assert_eq!(db.numbers(&query), [rows]);
        assert_eq!(
            total(&plan(&db, &format!("EXPLAIN ANALYZE {query}")), "bytes_to_device") < 40_000.0,
            is_pruned,
            "{query}"
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn features_reach_training_without_leaving_the_device() {
    let db = Db::gpu();
    let script = std::fs::read_to_string("examples/features.sql").unwrap();
    let query = script.split_once("features AS").unwrap().1.split_once(';').unwrap().0;
    let found =
        outline(&db, &format!("TRAIN logistic_regression TARGET has_left AS {query}")).replace("RowProgram@gpu ", "");
    assert_eq!(
        found,
        "Train@gpu Join@gpu Group@gpu Window@gpu Join@gpu ParquetScan@gpu ParquetScan@gpu ParquetScan@gpu"
    );
    let fused = "SELECT max(amount * 2) FROM 'examples/data/events.parquet' WHERE amount < 50";
    assert_eq!(outline(&db, fused), "Download@gpu Group@gpu ParquetScan@gpu");
}

//! The hard cases that need minutes and tens of gigabytes. Run them in a release build, one at a
//! time: `cargo test --release --test integration large:: -- --ignored --test-threads 1`.

use std::sync::Arc;

use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::WriterProperties;
use rand::Rng;
use warpframe::arrow::array::{Int8Array, LargeListArray, RecordBatch, StringViewArray};
use warpframe::arrow::buffer::OffsetBuffer;
use warpframe::arrow::compute::cast;
use warpframe::arrow::datatypes::{DataType, Field, Schema};

use crate::common_checks::sample;
use crate::support::{Db, array, assert_close, batch, random, singles};

fn forty_million_floats_sum_as_doubles(db: &Db) {
    let random = &mut random(0);
    let values: Vec<f64> = (0..40_000_000).map(|_| f64::from(random.random::<f32>())).collect();
    let mean = values.iter().sum::<f64>() / 4e7;
    let deviation = (values.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / 4e7).sqrt();
    db.table("t", batch([("x", singles(values))]));
    db.run("TRAIN standardize FROM t; TRAIN pca FROM t");
    assert_close(&db.parameter("standardize", "mean"), &[mean], 1e-9, "mean");
    assert_close(&db.parameter("standardize", "scale"), &[deviation], 1e-9, "deviation");
    assert_close(&db.parameter("pca", "explained_variance"), &[deviation * deviation], 1e-6, "variance");
}

/// Writes the batch `copies` times, in row groups of `group_rows`.
fn repeated(folder: &tempfile::TempDir, table: &RecordBatch, copies: usize, group_rows: usize) -> String {
    let path = folder.path().join("repeated.parquet");
    let properties = WriterProperties::builder()
        .set_max_row_group_row_count(Some(group_rows))
        .set_compression(Compression::SNAPPY)
        .build();
    let mut writer =
        ArrowWriter::try_new(std::fs::File::create(&path).unwrap(), table.schema(), Some(properties)).unwrap();
    (0..copies).for_each(|_| writer.write(table).unwrap());
    writer.close().unwrap();
    format!("'{}'", path.display())
}

/// A table that is one small one repeated has that one's statistics.
fn more_than_two_billion_cells(db: &Db) {
    let (folder, table) = (tempfile::tempdir().unwrap(), sample(1000, 64, 2));
    let part = repeated(&folder, &table, 1000, 1 << 20);
    for copy in 1..35 {
        std::fs::hard_link(part.trim_matches('\''), folder.path().join(format!("{copy}.parquet"))).unwrap();
    }
    db.table("small", table);
    db.run(&format!("CACHE TABLE large AS FROM '{}/*.parquet'", folder.path().display()));
    for (train, parameter) in [
        ("standardize INTO m EXCLUDE (y)", "scale"),
        ("pca(n_components => 3) INTO m EXCLUDE (y)", "components"),
        ("kmeans(init => 'first', max_iter => 3) INTO m EXCLUDE (y)", "cluster_centers"),
        ("linear_regression INTO m TARGET y", "coef"),
        ("logistic_regression(penalty => 'none', tol => 1e-6) INTO m TARGET y", "coef"),
    ] {
        let [expected, found] = ["small", "large"].map(|source| {
            db.run(&format!("TRAIN {train} FROM {source}"));
            db.parameter("m", parameter)
        });
        assert_close(&found, &expected, 1e-3, train);
    }
    let [expected, found] =
        ["small", "large"].map(|source| db.numbers(&format!("SELECT accuracy, log_loss FROM EVALUATE(m, {source})")));
    assert_close(&found, &expected, 1e-6, "scores");
}

fn more_than_two_billion_string_bytes(db: &Db) {
    let folder = tempfile::tempdir().unwrap();
    let texts = ["a", "b", "b", "b"].map(|letter| letter.repeat(10_000));
    let texts = cast(&StringViewArray::from_iter_values(texts.iter().cycle().take(1000)), &DataType::Utf8).unwrap();
    let file = repeated(&folder, &batch([("s", texts)]), 250, 1 << 20);
    db.run(&format!("TRAIN kmeans(n_clusters => 1) FROM {file}"));
    assert_close(&db.parameter("kmeans", "cluster_centers"), &[0.25, 0.75], 1e-12, "shares");
}

/// All in one row group, and of a list type with 32-bit offsets.
fn more_than_two_billion_list_elements(db: &Db) {
    const WIDTH: usize = 2100;
    let folder = tempfile::tempdir().unwrap();
    let values = Int8Array::from_iter_values((0..1024 * WIDTH).map(|at| (at / WIDTH % 4) as i8));
    let item = Arc::new(Field::new_list_field(DataType::Int8, false));
    let lists = LargeListArray::new(item.clone(), OffsetBuffer::from_lengths([WIDTH; 1024]), array(values), None);
    let lists = cast(&lists, &DataType::List(item)).unwrap();
    let schema = Schema::new(vec![Field::new("v", lists.data_type().clone(), false)]);
    let file = repeated(&folder, &RecordBatch::try_new(Arc::new(schema), vec![lists]).unwrap(), 1024, 1 << 20);
    db.run(&format!("TRAIN standardize FROM {file}"));
    assert_close(&db.parameter("standardize", "var"), &[1.25; WIDTH], 1e-12, "variances");
}

fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/statm").unwrap();
    status.split(' ').nth(1).unwrap().parse::<f64>().unwrap() * 4096.0
}

fn memory_stays_level_over_a_thousand_fits(db: &Db) {
    db.table("t", sample(50_000, 16, 2));
    let fit = |count: usize| {
        for _ in 0..count / 2 {
            db.run("TRAIN logistic_regression TARGET y FROM t |> CALL standardize() |> CALL pca(n_components => 2)");
            db.run("TRAIN kmeans(n_clusters => 2, max_iter => 3) FROM t");
        }
        resident_bytes()
    };
    let (host_before, host_after) = (fit(100), fit(1000));
    // Each version of a model is kept, at some kilobytes. One leaked dataset a fit would be 3 GB.
    assert!(host_after - host_before < 100e6, "the process grew by {} bytes", host_after - host_before);
    assert!(crate::support::floats(db.run("SHOW DEVICES").column(4)).iter().all(|&used| used == 0.0));
}

macro_rules! on_demand {
    ($($test:ident),+) => {
        $(mod $test {
            #[test]
            #[ignore = "large"]
            fn cpu() {
                super::$test(&super::Db::cpu())
            }

            #[test]
            #[ignore = "large, and needs a GPU"]
            fn gpu() {
                super::$test(&super::Db::gpu())
            }
        })+
    };
}

on_demand!(
    forty_million_floats_sum_as_doubles,
    more_than_two_billion_cells,
    more_than_two_billion_string_bytes,
    more_than_two_billion_list_elements,
    memory_stays_level_over_a_thousand_fits
);

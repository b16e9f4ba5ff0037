//! Our scan against arrow-rs's reader. CACHE TABLE always reads a local file with our scan.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use datafusion::parquet::basic::{Compression, Encoding};
use datafusion::parquet::file::properties::{
    EnabledStatistics, WriterProperties, WriterPropertiesBuilder, WriterVersion,
};
use rand::Rng;
use warpframe::arrow::array::*;
use warpframe::arrow::compute::{cast, concat_batches, nullif};
use warpframe::arrow::datatypes::{DataType, Field, Float32Type, Schema, TimeUnit};

use crate::placement::{plan, total};
use crate::support::{Db, array, batch, doubles, noise, on_both_devices, random, write_parquet};

/// Each type as random values, as few values in long runs, and with NULLs of several densities.
fn every_type(rows: usize) -> RecordBatch {
    use DataType::*;
    let random = &mut random(rows as u64);
    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    let zoned = Timestamp(TimeUnit::Microsecond, Some("+02:00".into()));
    let types = [Boolean, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Float32, Float64, Date32, Date64];
    let others = [Timestamp(TimeUnit::Nanosecond, None), zoned, Decimal128(30, 2), Utf8, Decimal128(18, 2)];
    for (number, data_type) in types.into_iter().chain(others).enumerate() {
        let bits = data_type.primitive_width().map_or(1, |bytes| (8 * bytes - 1).min(50));
        let low = if data_type.is_unsigned_integer() || bits == 1 { 0 } else { -(1i64 << bits) };
        let values = Int64Array::from_iter_values((0..rows).map(|row| match number % 3 {
            0 if row % 900 < 500 => (row / 300 % 2) as i64,
            _ => random.random_range(low..1 << bits),
        }));
        let values = if data_type == Date32 { cast(&values, &Int32).unwrap() } else { array(values) };
        let values = cast(&values, &data_type).unwrap();
        for (name, share) in [("required", 0.0), ("full", 0.0), ("sparse", [0.01, 0.5, 0.97][number % 3])] {
            let holes = (0..rows).map(|row| Some(share > 0.0 && (random.random_bool(share) || row / 700 % 5 == 3)));
            fields.push(Field::new(format!("{name}_{number}"), data_type.clone(), name != "required"));
            columns.push(nullif(&values, &BooleanArray::from_iter(holes)).unwrap());
        }
    }
    let lists = (0..rows).map(|row| (row % 7 > 0).then(|| vec![Some(row as f32); row % 3]));
    for column in [array(ListArray::from_iter_primitive::<Float32Type, _, _>(lists)), new_null_array(&Float64, rows)] {
        fields.push(Field::new(format!("last_{}", fields.len()), column.data_type().clone(), true));
        columns.push(column);
    }
    RecordBatch::try_new(Arc::new(Schema::new(fields)), columns).unwrap()
}

fn check_file(db: &Db, path: &Path) {
    let reader = match ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap()) {
        Ok(reader) => reader,
        Err(refusal) => return assert!(db.error(&format!("FROM '{}'", path.display())).contains(&refusal.to_string())),
    };
    let schema = reader.schema().clone();
    let expected = concat_batches(&schema, &reader.build().unwrap().collect::<Result<Vec<_>, _>>().unwrap()).unwrap();
    let found = db.run(&format!("CACHE TABLE t AS FROM '{}'; FROM t", path.display()));
    assert_eq!(found.num_columns(), expected.num_columns());
    for ((found, expected), field) in found.columns().iter().zip(expected.columns()).zip(schema.fields()) {
        let found = cast(found, expected.data_type()).unwrap();
        assert!(found.to_data() == expected.to_data(), "column {} of {} differs", field.name(), path.display());
    }
}

fn check(db: &Db, name: &str, table: &RecordBatch, properties: WriterPropertiesBuilder) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(format!("{name}.parquet"));
    write_parquet(&path, table, properties.build());
    check_file(db, &path);
}

#[test]
fn a_large_row_group_is_read_whole_and_in_order() {
    // More rows, and then more list elements, than one batch holds.
    for (rows, width) in [(140_001, 1), (9001, 1000)] {
        let list = |row: usize| (!row.is_multiple_of(97)).then(|| (0..width).map(move |at| Some((row + at) as f32)));
        let lists = ListArray::from_iter_primitive::<Float32Type, _, _>((0..rows).map(list));
        let table = batch([("n", doubles((0..rows).map(|row| row as f64))), ("list", array(lists))]);
        check(&Db::cpu(), "cut", &table, WriterProperties::builder());
        check(&Db::cpu(), "joined", &table.slice(0, rows / 2), WriterProperties::builder());
    }
}

fn every_codec_and_page_version(db: &Db) {
    let table = every_type(3001);
    let codecs = ["uncompressed", "snappy", "zstd(1)", "gzip(1)", "brotli(1)", "lz4_raw", "lz4"];
    for (number, codec) in codecs.into_iter().enumerate() {
        for version in [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0] {
            let properties = WriterProperties::builder()
                .set_writer_version(version)
                .set_compression(codec.parse::<Compression>().unwrap())
                .set_encoding(Encoding::PLAIN)
                .set_dictionary_enabled(number % 3 < 2)
                .set_dictionary_page_size_limit(if number % 3 == 0 { 1 << 20 } else { 2000 })
                .set_write_batch_size(111)
                .set_data_page_row_count_limit(333)
                .set_max_row_group_row_count(Some(1103));
            check(db, &format!("{number}-{version:?}"), &table, properties);
        }
    }
}

fn other_encodings_and_page_headers(db: &Db) {
    let table = every_type(20_011);
    // Delta encodings once a dictionary is full, and RLE booleans.
    let second = WriterProperties::builder().set_writer_version(WriterVersion::PARQUET_2_0);
    check(db, "version-2", &table, second.set_dictionary_page_size_limit(50_000).set_data_page_row_count_limit(9000));
    check(db, "page-statistics", &table, WriterProperties::builder().set_write_page_header_statistics(true));
    check(db, "no-statistics", &table, WriterProperties::builder().set_statistics_enabled(EnabledStatistics::None));
    check(db, "no-rows", &table.slice(0, 0), WriterProperties::builder());
}

fn pages_larger_than_a_slot_of_the_ring(db: &Db) {
    let values = doubles(noise(&mut random(0), 400_003));
    let alternate = BooleanArray::from_iter((0..values.len()).map(|row| Some(row % 3 == 0)));
    let runs = Int32Array::from_iter_values((0..values.len() as i32).map(|row| row / 9 % 5));
    let table = batch([("x", values.clone()), ("holes", nullif(&values, &alternate).unwrap()), ("runs", array(runs))]);
    let huge = || WriterProperties::builder().set_data_page_size_limit(1 << 30).set_data_page_row_count_limit(1 << 30);
    check(db, "plain", &table, huge().set_dictionary_enabled(false).set_compression(Compression::SNAPPY));
    check(db, "dictionary", &table, huge().set_dictionary_page_size_limit(1 << 30));
}

/// Snappy's every kind of tag: short and long literals, and copies from near, from far, and over their own output.
fn compressible(rows: usize) -> RecordBatch {
    let random = &mut random(1);
    let unique: Vec<i64> = (0..rows).map(|_| random.random()).collect();
    let periodic = |period: usize| Int64Array::from_iter_values((0..rows).map(|row| unique[row % period]));
    let stretches = (0..rows).map(|row| if row / 90 % 2 == 0 { unique[row] } else { 7 });
    let small = Int64Array::from_iter(unique.iter().map(|&x| (x % 5 != 0).then_some(x % 3000)));
    let lists =
        unique.iter().map(|&x| (x % 7 != 0).then(|| (0..x.rem_euclid(4)).map(move |at| Some((x % 9 + at) as f32))));
    let pairs = (0..rows).map(|row| (row % 11 > 0).then_some([Some(row as f32), Some(0.0)]));
    batch([
        ("constant", array(periodic(1))),
        ("near", array(periodic(3))),
        ("far", array(periodic(400))),
        ("stretches", array(Int64Array::from_iter_values(stretches))),
        ("price", cast(&small, &DataType::Decimal128(9, 2)).unwrap()),
        ("small", array(small)),
        ("list", array(ListArray::from_iter_primitive::<Float32Type, _, _>(lists))),
        ("pair", array(FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(pairs, 2))),
    ])
}

fn many_compressed_pages(db: &Db) {
    let (table, folder, random) = (compressible(24_000), tempfile::tempdir().unwrap(), &mut random(0));
    let path = folder.path().join("damaged.parquet");
    for (version, has_dictionary) in
        [(WriterVersion::PARQUET_1_0, true), (WriterVersion::PARQUET_2_0, false), (WriterVersion::PARQUET_1_0, false)]
    {
        let properties = WriterProperties::builder()
            .set_writer_version(version)
            .set_compression(Compression::SNAPPY)
            .set_encoding(Encoding::PLAIN)
            .set_dictionary_enabled(has_dictionary)
            .set_max_row_group_row_count(Some(1000));
        write_parquet(&path, &table, properties.build());
        check_file(db, &path);
    }
    let (whole, cache, mut errors) =
        (fs::read(&path).unwrap(), format!("CACHE TABLE t AS FROM '{}'", path.display()), 0);
    if db.is_gpu() && rayon::current_num_threads() <= 16 {
        let plan = plan(db, &format!("EXPLAIN ANALYZE SELECT sum(constant), sum(near) FROM '{}'", path.display()));
        assert!(total(&plan, "bytes_to_device") < 24_000.0 * 16.0 / 4.0, "the host decompressed: {plan:?}");
    }
    for _ in 0..10 {
        let mut bytes = whole.clone();
        (0..20).for_each(|_| bytes[random.random_range(0..whole.len() * 4 / 5)] = random.random());
        fs::write(&path, bytes).unwrap();
        errors += usize::from(db.try_run(&cache).is_err_and(|error| error.to_string().contains("damaged.parquet")));
    }
    assert!(errors >= 8, "only {errors} of the damaged files were noticed");
}

fn many_files_come_in_order_with_their_missing_columns(db: &Db) {
    let folder = tempfile::tempdir().unwrap();
    for file in 0..40 {
        let x = ("x", doubles((0..7).map(|row| f64::from(file * 7 + row))));
        let columns = if file == 3 { vec![x] } else { vec![("y", doubles([1.0; 7])), x] };
        write_parquet(&folder.path().join(format!("{file:02}.parquet")), &batch(columns), WriterProperties::new());
    }
    db.run(&format!("CACHE TABLE t AS FROM '{}/*.parquet'", folder.path().display()));
    assert_eq!(db.numbers("SELECT x FROM t"), (0..280).map(f64::from).collect::<Vec<_>>());
    assert_eq!(db.numbers("SELECT x FROM t WHERE y IS NULL"), (21..28).map(f64::from).collect::<Vec<_>>());
}

fn changed_and_new_files_are_read_afresh(db: &Db) {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, values: &[f64]| {
        write_parquet(&folder.path().join(name), &batch([("x", doubles(values.to_vec()))]), WriterProperties::new())
    };
    let file = write("a.parquet", &[1.0, 3.0]);
    db.run(&format!("CREATE VIEW scaled AS FROM STANDARDIZE({file}, with_std => false)"));
    db.run(&format!("CREATE VIEW all_files AS FROM '{}/'", folder.path().display()));
    assert_eq!(db.numbers("FROM all_files"), [1.0, 3.0]);
    write("a.parquet", &[1.0, 2.0, 6.0]);
    write("b.parquet", &[9.0]);
    assert_eq!(db.numbers("FROM scaled"), [-2.0, -1.0, 3.0]);
    assert_eq!(db.numbers("CACHE TABLE t AS FROM all_files; FROM t"), [1.0, 2.0, 6.0, 9.0]);
}

fn a_damaged_file_is_an_error_that_names_it(db: &Db) {
    let (folder, random) = (tempfile::tempdir().unwrap(), &mut random(0));
    let path = folder.path().join("damaged.parquet");
    let table = every_type(500).project(&[2, 9, 11, 14, 29, 32, 47, 50, 54]).unwrap();
    let mut errors = 0;
    for codec in [Compression::UNCOMPRESSED, Compression::SNAPPY] {
        let properties = WriterProperties::builder()
            .set_compression(codec)
            .set_write_batch_size(50)
            .set_data_page_row_count_limit(50);
        let file = write_parquet(&path, &table, properties.build());
        let whole = fs::read(&path).unwrap();
        for round in 0..150 {
            let mut bytes = whole.clone();
            for _ in 0..3 {
                bytes[random.random_range(0..whole.len())] = random.random();
            }
            bytes.truncate(if round % 25 == 0 { random.random_range(0..whole.len()) } else { whole.len() });
            fs::write(&path, bytes).unwrap();
            if let Err(error) = db.try_run(&format!("CACHE TABLE t AS FROM {file}")) {
                assert!(error.to_string().contains("damaged.parquet"), "{error}");
                errors += 1;
            }
        }
        fs::write(&path, whole).unwrap();
        check_file(db, &path);
    }
    assert!(errors > 50, "only {errors} of the damaged files were noticed");
}

on_both_devices!(
    every_codec_and_page_version,
    other_encodings_and_page_headers,
    pages_larger_than_a_slot_of_the_ring,
    many_compressed_pages,
    many_files_come_in_order_with_their_missing_columns,
    changed_and_new_files_are_read_afresh,
    a_damaged_file_is_an_error_that_names_it,
);

#[test]
#[ignore = "needs a GPU, and a folder of other writers' Parquet files in WARPFRAME_TEST_FILES"]
fn other_writers_files() {
    let folder = fs::read_dir(std::env::var("WARPFRAME_TEST_FILES").expect("WARPFRAME_TEST_FILES")).unwrap();
    let mut paths: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "parquet"));
    assert!(!paths.is_empty());
    for db in [Db::cpu(), Db::gpu()] {
        paths.iter().for_each(|path| check_file(&db, path));
    }
}

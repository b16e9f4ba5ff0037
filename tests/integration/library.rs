//! The public API: parameters, predictors, typed errors, and Warpframe in a user's own session.

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{Volatility, create_udf};
use datafusion::object_store::memory::InMemory;
use datafusion::prelude::{SessionConfig, SessionContext};
use warpframe::arrow::array::RecordBatch;
use warpframe::arrow::compute::concat_batches;
use warpframe::arrow::datatypes::DataType;
use warpframe::{Engine, ErrorKind, Predictor, Prepared, Value};
use warpframe_models::registry::ALGORITHMS;

use crate::common_checks::{sample, train};
use crate::support::{Db, assert_close, floats, on_both_devices, texts};

const MIXED: &str = "CREATE TABLE t AS SELECT
    value % 3 AS y, nullif(value % 11, 4) AS n, (value * 7 % 13)::SMALLINT AS small, sin(value)::FLOAT AS single,
    CASE WHEN value % 17 = 0 THEN 'NaN'::DOUBLE ELSE cos(value) END AS double, value % 5 = 0 AS flag,
    nullif('k' || (value % 6), 'k2') AS kind, to_timestamp(value * 1000) AS time, (value / 7.0)::DECIMAL(9, 2) AS price,
    [value % 4, value % 9]::FLOAT[] AS list, arrow_cast('d' || (value % 4), 'Dictionary(Int8, Utf8)') AS coded
    FROM range(300) /* cpu */";

fn model(db: &Db, name: &str) -> Predictor {
    db.runtime.block_on(db.engine.model(name)).unwrap()
}

fn row_of(rows: &RecordBatch, row: usize) -> Vec<(String, Value)> {
    let columns = rows.schema_ref().fields().iter().zip(rows.columns());
    columns.map(|(field, column)| (field.name().clone(), Value::try_from_array(column, row).unwrap())).collect()
}

/// A batch, a few rows and single rows must each give PREDICT's bits.
fn check_every_way(db: &Db, predictor: &Predictor, call: &str) {
    let rows = db.run("FROM t");
    let whole = predictor.predict(&rows).unwrap();
    let names = Vec::from_iter(whole.schema_ref().fields().iter().map(|field| format!("\"{}\"", field.name())));
    assert_eq!(texts(&whole), texts(&db.run(&format!("SELECT {} FROM {call}", names.join(", ")))), "{call}");
    assert_eq!(predictor.predict(&rows.slice(5, 3)).unwrap().columns(), whole.slice(5, 3).columns());
    assert_eq!(predictor.predict(&rows.slice(0, 0)).unwrap(), whole.slice(0, 0));
    for row in 0..100 {
        let found = predictor.predict_row(&row_of(&rows, row)).unwrap();
        assert_eq!(
            Vec::from_iter(found.iter().map(|(name, value)| (name.to_owned(), value.clone()))),
            row_of(&whole, row)
        );
    }
}

#[test]
fn one_row_has_the_bits_of_a_batch() {
    let db = Db::cpu();
    db.table("t", sample(300, 5, 3));
    for algorithm in ALGORITHMS.iter().filter(|algorithm| algorithm.name() != "nearest_neighbors") {
        db.run(&train(algorithm, false, "t"));
        check_every_way(
            &db,
            &model(&db, "m"),
            if algorithm.task.is_transformer() { "TRANSFORM(m, t)" } else { "PREDICT(m, t)" },
        );
    }
    db.run(&format!("DROP TABLE t; {MIXED}"));
    let steps =
        "|> EXTEND CASE WHEN small > 0 THEN 10 / small END AS guarded, ln(1 + abs(single)) * 2 AS l, upper(kind) AS u
        |> CALL standardize()";
    for algorithm in [
        "logistic_regression",
        "gradient_boosting_classifier(n_estimators => 20)",
        "random_forest_regressor(n_estimators => 17)",
    ] {
        db.run(&format!("TRAIN {algorithm} INTO m TARGET y FROM t {steps}"));
        check_every_way(&db, &model(&db, "m"), "PREDICT(m, t)");
    }
    check_every_way(&db, &model(&db, "m").with_option("shap", true).unwrap(), "PREDICT(m, t, shap => true)");
}

fn a_predictor_needs_no_runtime(db: &Db) {
    let rows = sample(3000, 5, 2);
    db.table("t", rows.clone());
    db.run("TRAIN gradient_boosting_classifier(n_estimators => 3) INTO m TARGET y FROM t");
    let (predictor, expected) = (model(db, "m"), db.numbers("SELECT probability FROM PREDICT(m, t)"));
    let found = std::thread::spawn(move || predictor.predict(&rows).unwrap()).join().unwrap();
    assert_close(&floats(&found["probability"]), &expected, 1e-12, "probabilities");
}

fn a_prepared_statement_takes_many_rows(db: &Db) {
    db.table("t", sample(50, 2, 2));
    db.run("TRAIN logistic_regression INTO m TARGET y EXCLUDE (w) FROM t");
    let expected = db.numbers("SELECT probability * 2 FROM PREDICT(m, t)");
    let parameters = db.run("SELECT x1, x0 FROM t");
    db.run("SELECT 1 /* cpu */");
    for relation in
        ["(SELECT $2 AS x0, $1 AS x1)", "(FROM (VALUES (?, ?)) AS v(x1, x0))", "(SELECT $2 AS x0, $1 AS x1 LIMIT 1)"]
    {
        let prepared = db.engine.prepare(&format!("SELECT probability * 2 FROM PREDICT(m, {relation})")).unwrap();
        let described = db.runtime.block_on(prepared.describe()).unwrap();
        assert!(
            relation.contains("LIMIT")
                || described.parameters.fields().iter().all(|field| *field.data_type() == DataType::Float32)
        );
        let found = db
            .runtime
            .block_on(async { prepared.execute_for_each(parameters.clone()).await?.batches().await })
            .unwrap();
        assert_close(&floats(concat_batches(&found[0].schema(), &found).unwrap().column(0)), &expected, 1e-6, relation);
    }
}

on_both_devices!(a_predictor_needs_no_runtime, a_prepared_statement_takes_many_rows);

#[test]
fn a_row_binds_by_name_whatever_its_types() {
    let db = Db::cpu();
    db.run("TRAIN linear_regression INTO m TARGET y AS SELECT value AS a, value % 3 AS b, value + 10 * (value % 3) AS y FROM range(9)");
    let predictor = model(&db, "m");
    let predict = |row: &[(&str, Value)]| predictor.predict_row(row).map(|found| found.number("prediction").unwrap());
    for (a, b, expected) in [
        (1.into(), 2.into(), 21.0),
        (0.5.into(), Value::Null, 10.5),
        (Value::Null, 1.5f32.into(), 19.0),
        (3u8.into(), true.into(), 13.0),
    ] {
        assert_close(
            &[predict(&[("B", b), ("other", "x".into()), ("a", a)]).unwrap()],
            &[expected],
            1e-9,
            "the prediction",
        );
    }
    for (row, message) in [
        (vec![("a", 1.into())], "needs column \"b\""),
        (vec![("a", "1".into()), ("b", 1.into())], "was a number in training"),
        (vec![("a", f64::INFINITY.into()), ("b", 1.into())], "\"a\" contains infinity"),
    ] {
        let error = predict(&row).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(message), "{error}");
    }
}

fn values(db: &Db, prepared: &Prepared, values: &[Value]) -> Result<Vec<String>, warpframe::Error> {
    let batches = db.runtime.block_on(async { prepared.execute(values).await?.batches().await })?;
    Ok(batches.iter().flat_map(texts).flatten().collect())
}

#[test]
fn what_is_kept_notices_every_change() {
    let folder = tempfile::tempdir().unwrap();
    let on_disk =
        || Db { engine: Engine::builder().models(folder.path().display().to_string()).build().unwrap(), ..Db::cpu() };
    let (db, other) = (on_disk(), on_disk());
    let train = |slope: u32| {
        other.run(&format!(
            "TRAIN linear_regression INTO m TARGET y AS SELECT value AS x, {slope} * value AS y FROM range(9)"
        ))
    };
    train(1);
    let (first, pinned) = (model(&db, "m"), model(&db, "m@1"));
    let prepared = db.engine.prepare("SELECT round(prediction)::INT FROM PREDICT(m, (SELECT ? AS x))").unwrap();
    let state = || {
        let [first, pinned] = [&first, &pinned].map(|predictor| db.runtime.block_on(predictor.is_current()).unwrap());
        (values(&db, &prepared, &[10.into()]).map(|found| found.concat()).map_err(|error| error.kind()), first, pinned)
    };
    assert_eq!(state(), (Ok("10".into()), true, true));
    train(2);
    assert_eq!(state(), (Ok("20".into()), false, true));
    other.run("DROP MODEL 'm@2'");
    assert_eq!(state(), (Ok("10".into()), true, true));
    train(3);
    assert_eq!(state(), (Ok("30".into()), false, true));
    other.run("DROP MODEL m");
    assert_eq!(state(), (Err(ErrorKind::NotFound), false, false));

    let (of_view, of_setting) =
        (db.engine.prepare("SELECT n + ? FROM v").unwrap(), db.engine.prepare("SELECT arrow_typeof(1.5), ?").unwrap());
    for (number, expected) in [(1, ["2", "Float64"]), (2, ["3", "Decimal128(2, 1)"])] {
        db.run(&format!("CREATE OR REPLACE VIEW v AS SELECT {number} AS n"));
        assert_eq!(
            [&of_view, &of_setting].map(|prepared| values(&db, prepared, &[1.into()]).unwrap().remove(0)),
            expected
        );
        db.run("SET datafusion.sql_parser.parse_float_as_decimal = true");
    }
    let random = db.engine.prepare("SELECT random() + ?").unwrap();
    assert_ne!(values(&db, &random, &[1.into()]).unwrap(), values(&db, &random, &[1.into()]).unwrap());
}

#[test]
fn parameters_stay_values() {
    let (db, folder) = (Db::cpu(), tempfile::tempdir().unwrap());
    let run = |sql: &str, given: &[Value]| values(&db, &db.engine.prepare(sql).unwrap(), given);
    let (text, path) = ("'); DROP TABLE t; -- ? $1", Value::from(format!("{}/it's.parquet", folder.path().display())));
    assert_eq!(run("SELECT ?, ?, '?'", &[text.into(), text.into()]).unwrap(), [text, text, "?"]);
    run("COPY (SELECT value AS x FROM range(?)) TO ?", &[9i64.into(), path.clone()]).unwrap();
    run("TRAIN kmeans(n_clusters => $2) INTO m FROM $1 WHERE x < $3", &[path.clone(), 3.into(), 7.into()]).unwrap();
    assert_eq!(
        run("SELECT count(DISTINCT prediction) FROM PREDICT(?, ?) LIMIT ?", &["m".into(), path, 1.into()]).unwrap(),
        ["3"]
    );
    assert_eq!(run("PREPARE p AS SELECT $1 + 1; EXECUTE p(4)", &[]).unwrap(), ["5"]);
    assert_eq!(run("SELECT ?", &[]).unwrap_err().to_string(), "the SQL has 1 parameters, and 0 values were given");
    assert!(db.engine.prepare("SELECT $99999999999").is_err());
}

#[test]
fn errors_have_kinds() {
    fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(Engine, Predictor, Prepared, warpframe::Error)>();
    let db = Db::cpu();
    for (sql, kind) in [
        ("SELEC 1", ErrorKind::Syntax),
        ("SELECT 1 / 0", ErrorKind::Invalid),
        ("FROM nowhere", ErrorKind::NotFound),
        ("FROM 'nowhere.csv'", ErrorKind::NotFound),
        ("DESCRIBE MODEL none", ErrorKind::NotFound),
        ("CREATE TABLE t (x INT); CREATE TABLE t (x INT)", ErrorKind::AlreadyExists),
        ("SET warpframe.memory_limit = '1KB'; TRAIN robust_scaler FROM range(100000)", ErrorKind::OutOfMemory),
    ] {
        assert_eq!(db.try_run(sql).unwrap_err().kind(), kind, "{sql}");
    }
}

#[test]
fn a_users_own_session_gains_warpframe() {
    let config = SessionConfig::new().with_batch_size(77);
    let own =
        SessionContext::new_with_state(SessionStateBuilder::new().with_config(config).with_default_features().build());
    let same = Arc::new(|arguments: &[datafusion::logical_expr::ColumnarValue]| Ok(arguments[0].clone()));
    own.register_udf(create_udf("same", vec![DataType::Float32], DataType::Float32, Volatility::Immutable, same));
    own.register_object_store(
        datafusion::execution::object_store::ObjectStoreUrl::parse("mine://store").unwrap().as_ref(),
        Arc::new(InMemory::new()),
    );
    own.register_batch("t", sample(100, 2, 2)).unwrap();

    let db = Db { engine: Engine::builder().build_on(own.state()).unwrap(), ..Db::cpu() };
    db.run("COPY t TO 'mine://store/t.parquet'");
    db.run("TRAIN logistic_regression INTO m TARGET y FROM 'mine://store/t.parquet' |> EXTEND same(x0) AS z");
    db.run("CREATE VIEW scored AS FROM PREDICT(m, t)");
    let counted = db.runtime.block_on(async { db.engine.context().table("scored").await?.count().await });
    assert_eq!((counted.unwrap(), db.engine.context().copied_config().batch_size()), (100, 77));
    assert_eq!(model(&db, "m").predict(&sample(100, 2, 2)).unwrap().num_rows(), 100);
}

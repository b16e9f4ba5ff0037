//! Row programs against stock DataFusion: values, NULLs, NaNs and errors.

use datafusion::prelude::SessionContext;
use rand::Rng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use warpframe::arrow::array::*;
use warpframe::arrow::compute::{cast, concat_batches};
use warpframe::arrow::datatypes::{DataType, TimeUnit};

use crate::support::{Db, array, batch, floats, on_both_devices, random};

const ROWS: usize = 333;
const FLOATS: [&str; 4] = ["f", "g", "d", "e"];
const INTEGERS: [&str; 8] = ["i8", "i16", "i32", "i64", "u8", "u32", "u64", "small"];

fn table() -> RecordBatch {
    let random = &mut random(0);
    fn column<T: Copy>(random: &mut ChaCha8Rng, special: &[T], usual: fn(&mut ChaCha8Rng) -> T) -> Vec<Option<T>> {
        let value = |_| match random.random_range(0..10) {
            0 => None,
            1..4 => special.choose(random).copied(),
            _ => Some(usual(random)),
        };
        (0..ROWS).map(value).collect()
    }
    let specials = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e30, f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
    let mut real =
        |to| cast(&Float64Array::from(column(random, &specials, |r| r.random_range(-4.0..4.0))), &to).unwrap();
    let reals = [DataType::Float32, DataType::Float32, DataType::Float64, DataType::Float64].map(&mut real);
    let times = array(Int64Array::from(column(random, &[0, -1, -1500], |r| r.random_range(-2e12 as i64..2e12 as i64))));
    let days = array(Int32Array::from(column(random, &[0, -1], |r| r.random_range(-20_000..30_000))));
    batch(FLOATS.into_iter().zip(reals).chain([
        ("i8", array(Int8Array::from(column(random, &[0, -1, i8::MIN, i8::MAX], Rng::random)))),
        ("i16", array(Int16Array::from(column(random, &[0, -1, i16::MIN], Rng::random)))),
        ("i32", array(Int32Array::from(column(random, &[0, -1, i32::MIN, i32::MAX], |r| r.random_range(-50..50))))),
        ("i64", array(Int64Array::from(column(random, &[0, -1, i64::MIN, i64::MAX], Rng::random)))),
        ("u8", array(UInt8Array::from(column(random, &[0, u8::MAX], Rng::random)))),
        ("u32", array(UInt32Array::from(column(random, &[0, u32::MAX], Rng::random)))),
        ("u64", array(UInt64Array::from(column(random, &[0, u64::MAX], Rng::random)))),
        ("small", array(Int64Array::from(column(random, &[0], |r| r.random_range(0..20))))),
        ("p", array(BooleanArray::from(column(random, &[true], Rng::random)))),
        ("q", array(BooleanArray::from(column(random, &[false], Rng::random)))),
        ("moment", cast(&times, &DataType::Timestamp(TimeUnit::Millisecond, None)).unwrap()),
        ("day", cast(&days, &DataType::Date32).unwrap()),
    ]))
}

struct Checker<'a> {
    db: &'a Db,
    stock: SessionContext,
}

impl Checker<'_> {
    fn new(db: &Db) -> Checker<'_> {
        let stock = SessionContext::new();
        stock.register_batch("t", table()).unwrap();
        db.table("t", table());
        Checker { db, stock }
    }

    /// Caching a query makes it a row program on either device. Floats may differ by `units` in
    /// the last place.
    fn check(&self, query: &str, units: f64) {
        let expected = self.db.runtime.block_on(async {
            let frame = self.stock.sql(query).await?;
            let batches = frame.collect().await?;
            Ok::<_, datafusion::error::DataFusionError>(
                batches.first().map(|first| concat_batches(&first.schema(), &batches).unwrap()),
            )
        });
        match (self.db.try_run(&format!("CACHE TABLE result AS {query}; FROM result")), expected) {
            (Err(found), Err(expected)) => {
                assert!(expected.to_string().ends_with(&found.to_string()), "{query}\n{found}\nis not\n{expected}");
            }
            (Ok((found, _)), Ok(None)) => assert_eq!(found.num_rows(), 0, "{query}"),
            (Ok((found, _)), Ok(Some(expected))) => {
                assert_eq!(found.num_rows(), expected.num_rows(), "{query}");
                for (number, (found, expected)) in found.columns().iter().zip(expected.columns()).enumerate() {
                    same_column(found, expected, units, &format!("column {number} of {query}"));
                }
            }
            (found, expected) => panic!("{query}\n{:?}\nis not\n{:?}", found.err(), expected.err()),
        }
    }

    /// All in one query, which is one compilation.
    fn check_all(&self, expressions: impl IntoIterator<Item = String>, units: f64) {
        let items: Vec<String> =
            expressions.into_iter().enumerate().map(|(number, sql)| format!("{sql} AS c{number}")).collect();
        let query = format!("SELECT {} FROM t", items.join(", "));
        assert!(self.db.try_run(&query).is_ok(), "an error would hide the other columns: {}", self.db.error(&query));
        self.check(&query, units);
    }
}

fn same_column(found: &ArrayRef, expected: &ArrayRef, units: f64, what: &str) {
    assert_eq!(found.data_type(), expected.data_type(), "{what}");
    if !expected.data_type().is_floating() {
        let differs = |&row: &usize| found.slice(row, 1).to_data() != expected.slice(row, 1).to_data();
        return assert_eq!((0..found.len()).find(differs), None, "a row differs in {what}");
    }
    let unit = if *expected.data_type() == DataType::Float32 { f64::from(f32::EPSILON) } else { f64::EPSILON };
    for (row, (a, b)) in floats(found).into_iter().zip(floats(expected)).enumerate() {
        let same = a.to_bits() == b.to_bits()
            || (a.is_nan() && b.is_nan())
            || (units > 0.0 && (a - b).abs() <= units * unit * b.abs());
        assert!(same && found.is_null(row) == expected.is_null(row), "row {row} is {a:?}, not {b:?}, in {what}");
    }
}

fn owned<const N: usize>(expressions: [&str; N]) -> impl Iterator<Item = String> {
    expressions.into_iter().map(str::to_owned)
}

fn operators(db: &Db) {
    let checker = Checker::new(db);
    let pairs = [("f", "g"), ("d", "f"), ("i8", "i8"), ("i32", "i64"), ("u8", "u32"), ("i16", "f")];
    let operators = ["+", "-", "*", "=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM", "IS NOT DISTINCT FROM"];
    checker.check_all(pairs.iter().flat_map(|(a, b)| operators.map(|operator| format!("({a} {operator} {b})"))), 0.0);
    checker.check_all(
        owned([
            "f / g",
            "d % e",
            "-f",
            "-i32",
            "f * g + f",
            "f * 0.5",
            "f / (abs(g) + 1)",
            "u64 * u64",
            "u64 > 9223372036854775807",
            "i32 / nullif(small::INT, 0)",
            "i64 % nullif(i64 / 7, 0)",
            "i32 % -1::INT",
            "f / g > 0",
            "d - e < 0",
            "-(f * g) < f",
            "(d / e)::FLOAT > 1",
            "p AND q",
            "p OR q",
            "NOT p",
            "p = q",
            "p < q",
            "f IS NULL",
            "(p OR q) IS NOT NULL",
            "p IS TRUE",
            "p IS NOT FALSE",
            "d BETWEEN -1 AND 1",
            "i32 IN (1, 2, 3, 5, 8)",
            "i32 NOT IN (1, 2, 3, 5, NULL)",
            "d IN (0.0, 1.0, 0.5, 7.0, 'NaN'::DOUBLE)",
            "coalesce(f, g, 0)",
            "coalesce(i32, i64)",
            "nullif(f, g)",
            "nanvl(d, e)",
            "greatest(f, g)",
            "least(d, e, 1.0)",
            "greatest(i32, 3)",
            "CASE WHEN p THEN f WHEN q THEN g END",
            "CASE d WHEN 0.0 THEN 1 WHEN e THEN 2 END",
            "CASE d WHEN 0.0 THEN 1 WHEN 1.0 THEN 2 END",
            "CASE i32 WHEN 0 THEN 1 WHEN -1 THEN NULL ELSE 3 END",
            "CASE WHEN small <> 0 THEN 100 / small ELSE -1 END",
            "CASE WHEN d >= 0 THEN sqrt(d) END",
            "moment > TIMESTAMP '2001-02-03'",
            "day < DATE '1999-12-31'",
            "day = moment",
        ]),
        0.0,
    );
}

fn casts(db: &Db) {
    let checker = Checker::new(db);
    let types = ["TINYINT", "INT", "BIGINT", "SMALLINT UNSIGNED", "BIGINT UNSIGNED", "FLOAT", "DOUBLE", "BOOLEAN"];
    let sources = ["f", "d", "i8", "i64", "u32", "u64", "p"];
    checker.check_all(sources.iter().flat_map(|from| types.map(|to| format!("TRY_CAST({from} AS {to})"))), 0.0);
    let times =
        ["day::TIMESTAMP", "moment::TIMESTAMP", "moment::TIMESTAMP(0)", "moment::BIGINT", "day::INT", "moment::DATE"];
    checker.check_all(owned(times), 0.0);
}

fn math_functions(db: &Db) {
    let checker = Checker::new(db);
    let on_both = |names: &'static str| names.split(' ').flat_map(|name| ["f", "d"].map(|x| format!("{name}({x})")));
    let exact = owned([
        "round(d, 2)",
        "round(f, -1)",
        "trunc(d, 1)",
        "trunc(f, 2)",
        "sqrt(abs(f))",
        "abs(small - 5)",
        "gcd(i32, small)",
        "lcm(i32, small)",
        "factorial(small)",
        "isnan(i32)",
        "round(i32)",
    ]);
    checker.check_all(on_both("abs ceil floor round trunc signum isnan iszero degrees radians").chain(exact), 0.0);
    let rounded = "exp ln log log2 log10 sin cos tan cot asin acos atan sinh cosh tanh asinh acosh atanh cbrt";
    let binary =
        owned(["atan2(f, g)", "atan2(d, e)", "power(nullif(abs(d), 0), e)", "power(f, 3)", "log(abs(d) + 2, e)"]);
    checker.check_all(on_both(rounded).chain(binary), 16.0);
    // Where a NaN sorts depends on its sign.
    checker.check_all(on_both(rounded).map(|call| format!("(isnan({call}) AND {call} > 0)")), 0.0);
}

fn errors(db: &Db) {
    let checker = Checker::new(db);
    for failing in [
        "100 / small",
        "100 % small",
        "sqrt(d)",
        "abs(i8)",
        "CAST(d AS INT)",
        "CAST(i64 AS INT)",
        "CAST(i8 AS INT UNSIGNED)",
        "power(d, -1)",
        "factorial(small + 5)",
        "lcm(i64, 1000003)",
        "i32 / -1::INT",
        "CASE WHEN p THEN 1 / small END",
    ] {
        let query = format!("SELECT {failing} AS c FROM t");
        assert!(db.try_run(&format!("CACHE TABLE result AS {query}")).is_err(), "{query}");
        checker.check(&query, 0.0);
    }
    let guarded =
        db.numbers("CACHE TABLE result AS SELECT small FROM t WHERE small <> 0 AND 40 / small = 2; FROM result");
    assert!(!guarded.is_empty() && guarded.iter().all(|small| (14.0..=20.0).contains(small)));
}

fn number(random: &mut ChaCha8Rng, depth: usize) -> String {
    if depth == 0 {
        return [&FLOATS[..], &INTEGERS[..6], &["2", "0.25"]].concat().choose(random).unwrap().to_string();
    }
    let (a, b) = (number(random, depth - 1), number(random, random.clone().random_range(0..depth)));
    match random.random_range(0..6) {
        0 => format!("CASE WHEN {} THEN {a} ELSE {b} END", condition(random, depth - 1)),
        1 => format!("coalesce({a}, {b})"),
        2 => format!("({a} / ({b})::DOUBLE)"),
        _ => format!("({a} {} {b})", ["+", "-", "*"].choose(random).unwrap()),
    }
}

fn condition(random: &mut ChaCha8Rng, depth: usize) -> String {
    match random.random_range(0..if depth == 0 { 2 } else { 5 }) {
        0 => ["p", "q", "NOT p", "f IS NULL"].choose(random).unwrap().to_string(),
        1 | 2 => format!(
            "{} {} {}",
            number(random, depth.min(1)),
            ["<", "=", ">="].choose(random).unwrap(),
            number(random, 0)
        ),
        _ => format!(
            "(({}) {} ({}))",
            condition(random, depth - 1),
            ["AND", "OR"].choose(random).unwrap(),
            condition(random, depth - 1)
        ),
    }
}

fn random_filters_and_projections(db: &Db) {
    let (checker, random) = (Checker::new(db), &mut random(1));
    for _ in 0..12 {
        let computed: Vec<String> = (0..6).map(|column| format!("{} AS c{column}", number(random, 3))).collect();
        checker.check(&format!("SELECT {}, * FROM t WHERE {}", computed.join(", "), condition(random, 2)), 0.0);
    }
}

on_both_devices!(operators, casts, math_functions, errors, random_filters_and_projections);

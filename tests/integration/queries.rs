//! Seeded queries on seeded tables of awkward values, on the GPU and in DataFusion as it comes.
//! WARPFRAME_TEST_SEEDS, such as `100..200`, runs others.

use datafusion::parquet::file::properties::{WriterProperties, WriterVersion};
use rand::Rng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use warpframe::arrow::array::*;
use warpframe::arrow::datatypes::{Float64Type, Int32Type};

use crate::stock::Stock;
use crate::support::{Db, array, batch, random, write_parquet};

const TEXTS: &[&str] = &[
    "",
    " ",
    "a",
    "A",
    "ab",
    "a%b",
    "a_b\\",
    "  padded  ",
    "twelve bytes",
    "thirteen byte",
    "thirteen bytes and more",
    "thirteen bytes and less",
    "straße",
    "ΟΔΟΣ ΣΟΦΟΣ. Σ",
    "İstanbul ǅ ﬁ",
    "日本語のテキストです",
    "naïve 🙂 café",
    "nul\0byte",
    "ababab abab aab",
];

fn table(random: &mut ChaCha8Rng, rows: usize) -> RecordBatch {
    fn column<T, A: FromIterator<Option<T>>>(
        random: &mut ChaCha8Rng,
        rows: usize,
        mut value: impl FnMut(&mut ChaCha8Rng) -> T,
    ) -> A {
        let nulls = *[0.0, 0.15, 0.15].choose(random).unwrap();
        (0..rows).map(|_| (!random.random_bool(nulls)).then(|| value(random))).collect()
    }
    macro_rules! of {
        ($array:ty, $value:expr) => {
            column::<_, $array>(random, rows, $value)
        };
    }
    let text = |random: &mut ChaCha8Rng| *TEXTS.choose(random).unwrap();
    let extremes = [i64::MIN, i64::MIN + 1, -1, 0, 1, 1 << 40, i64::MAX];
    let floats = [f64::NAN, 0.0, -0.0, 1.5, -1.5, f64::INFINITY, f64::NEG_INFINITY, 1e-310, 1e100];
    // Around the two changes of the clocks in New York in 2021, and far from them.
    let second = |random: &mut ChaCha8Rng| {
        let (centre, reach) =
            *[(1_615_705_200, 9000), (1_636_264_800, 9000), (0, 4_000_000_000i64)].choose(random).unwrap();
        centre + random.random_range(-reach..reach)
    };
    batch([
        ("id", array(Int64Array::from_iter_values(0..rows as i64))),
        ("k", array(of!(Int8Array, |random| random.random_range(-3..4)))),
        ("n", array(of!(Int32Array, |random| random.random_range(-50..=rows as i32)))),
        ("big", array(of!(Int64Array, |random| *extremes.choose(random).unwrap()))),
        ("huge", array(of!(UInt64Array, |random| *extremes.choose(random).unwrap() as u64))),
        ("f", array(of!(Float64Array, |random| *floats.choose(random).unwrap()))),
        ("x", array(of!(Float64Array, |random| random.random_range(-100.0..100.0)))),
        ("y", array(of!(Float32Array, |random| random.random_range(-40..40) as f32 / 4.0))),
        ("b", array(of!(BooleanArray, |random| random.random()))),
        ("s", array(of!(StringViewArray, text))),
        ("r", array(of!(StringArray, |random| format!("{}{}", text(random), random.random_range(0..300))))),
        ("c", array(of!(DictionaryArray<Int32Type>, text))),
        (
            "d",
            array(
                of!(Decimal128Array, |random| random.random_range(-999..999)).with_precision_and_scale(7, 2).unwrap(),
            ),
        ),
        (
            "e",
            array(
                of!(Decimal128Array, |random| random.random_range(-9..9) * 7i128.pow(random.random_range(0..29)))
                    .with_precision_and_scale(28, 6)
                    .unwrap(),
            ),
        ),
        (
            "v",
            array(ListArray::from_iter_primitive::<Float64Type, _, _>((0..rows).map(|row| {
                (row % 6 > 0).then(|| {
                    Vec::from_iter((0..row % 5).map(|at| (rows > 400 || at != 2).then_some((row * at) as f64)))
                })
            }))),
        ),
        ("day", array(of!(Date32Array, |random| random.random_range(-800..800) * [1, 61].choose(random).unwrap()))),
        (
            "ts",
            array(of!(TimestampMicrosecondArray, |random| second(random) * 1_000_000 + random.random_range(0..999_999))),
        ),
        (
            "york",
            array(of!(TimestampMillisecondArray, |random| second(random) * 1000 + 7).with_timezone("America/New_York")),
        ),
        (
            "delhi",
            array(of!(TimestampNanosecondArray, |random| second(random) * 1_000_000_000 + 9).with_timezone("+05:30")),
        ),
    ])
}

/// `<name>` stands for one of that name's alternatives, which `|` parts.
const GRAMMAR: &[(&str, &str)] = &[
    ("column", "k | n | big | huge | f | y | b | s | r | c | d | e | day | ts | york"),
    ("key", "<column> | <column> | k | s | <value>"),
    ("string", "s | r | c"),
    (
        "text",
        "<string> | <string> | upper(<text>) | lower(<string>) | substr(<text>, k) | substr(<string>, k + 2, abs(n) % 20) \
        | trim(<string>) | ltrim(s, 'aΟ ') | rtrim(<string>, s) | left(s, k) | right(r, k) | (<text> || <text>) | concat(s, ' and ', n, c) \
        | CASE WHEN b THEN s ELSE 'a literal that is long' END | coalesce(s, r) | nullif(s, 'a') | big::VARCHAR",
    ),
    ("pattern", "'%' | 'a%' | '%a' | '%ab%ab%' | '_' | '%__ト%' | 'a\\%b' | '%\\_%' | 'th%en b%s%' | '' | '%e_'"),
    (
        "decimal",
        "d | e | d + e | d - 1 | d * d | e * d | e / nullif(d, 0) | d % nullif(e, 0) | -e | abs(d) | e::DECIMAL(38, 2) \
        | TRY_CAST(e AS DECIMAL(9, 1)) | x::DECIMAL(10, 3) | TRY_CAST(big AS DECIMAL(20, 4)) | d::INT | e::DOUBLE | e * e | d / d",
    ),
    ("part", "year | quarter | month | week | day | hour | minute | second | millisecond"),
    ("span", "1 month | -13 months 2 days | 36 hours | 1 year 1 second | -1 microsecond"),
    (
        "time",
        "date_part('<part>', <instant>) | date_part('<part>', day) | extract(dow FROM <instant>) | extract(doy FROM day) \
        | extract(isodow FROM day) | date_part('isoyear', <instant>) | extract(epoch FROM <instant>) | date_trunc('<part>', ts) | date_trunc('<part>', delhi) | <instant>::DATE \
        | day + INTERVAL '<span>' | ts - INTERVAL '<span>' | delhi + INTERVAL '<span>' | day - DATE '2000-02-29' | ts - TIMESTAMP '2020-01-01'",
    ),
    ("instant", "ts | york | delhi"),
    (
        "value",
        "<text> | <text> | <decimal> | <decimal> | <time> | <time> | <test> | length(<text>) | octet_length(s) | v[k] | array_length(v) | cardinality(v) | empty(v) | n % 5",
    ),
    (
        "test",
        "b | n > 20 | k <> 1 | id % 7 < 3 | <string> < <text> | <string> = 'thirteen bytes and more' | s IN ('a', '', 'straße', 'thirteen byte') \
        | <string> LIKE <pattern> | s NOT LIKE <pattern> | r LIKE s | d BETWEEN -1 AND 4.5 | e > d | day < DATE '1970-06-01' | f IS NOT NULL | id < 0 \
        | starts_with(r, s) | ends_with(s, 'b') | contains(r, s) | x > (SELECT avg(x) FROM u)",
    ),
    ("where", " | WHERE <test> | WHERE (<test>) OR (<test>)"),
    (
        "measure",
        "count(*) | count(<column>) | count(DISTINCT <exact>) | sum(<summed>) | sum(f) | sum(DISTINCT n) | avg(<mean>) | avg(f) | min(<exact>) | max(<exact>) \
        | max(x) | min(<text>) | var(x) | var_pop(n) | stddev(y) | stddev_pop(x) | covar(x, n) | covar_pop(y, x) | corr(x, n) | median(x) | median(d) | median(n) \
        | percentile_cont(0.3) WITHIN GROUP (ORDER BY x DESC) | quantile_cont(n, 0.9) | sum(<summed>) FILTER (WHERE <test>) | count(*) FILTER (WHERE <test>) | sum(id / k)",
    ),
    ("exact", "k | n | big | huge | b | s | r | d | e | day | york"),
    ("summed", "k | n | big | huge | x | y | d | e | d * d"),
    ("mean", "n | x | d | e"),
    ("way", " | DESC | NULLS FIRST | DESC NULLS LAST"),
    ("join", "JOIN | LEFT JOIN | RIGHT JOIN | FULL JOIN"),
    (
        "equal",
        "t.k = u.k | t.n = u.id | t.id = u.n | t.n = u.n | t.big = u.big | t.f = u.f | t.s = u.c | t.r = u.r | t.d = u.d | t.e = u.e \
        | t.s IS NOT DISTINCT FROM u.s | t.n IS NOT DISTINCT FROM u.n | t.day = u.day AND t.b = u.b | upper(t.s) = upper(u.s) AND t.k = u.k",
    ),
    ("on", "<equal> | <equal> | <equal> AND t.x < u.x | <equal> AND (t.r < u.s OR t.id % 3 = 0) | t.id < u.k"),
    ("u", "u | (SELECT * FROM u <where>) u"),
    ("partition", " | PARTITION BY k | PARTITION BY <column> | PARTITION BY s, b"),
    (
        "edge",
        "UNBOUNDED PRECEDING AND CURRENT ROW | 3 PRECEDING AND 1 FOLLOWING | 70 PRECEDING AND 2 PRECEDING | CURRENT ROW AND UNBOUNDED FOLLOWING | 1 FOLLOWING AND 9 FOLLOWING",
    ),
    (
        "frame",
        "ORDER BY <column> <way>, id ROWS BETWEEN <edge> | ORDER BY <exact> <way> | | ORDER BY n <way> RANGE BETWEEN <edge> \
        | ORDER BY ts <way> RANGE BETWEEN INTERVAL '1 hour' PRECEDING AND CURRENT ROW | ORDER BY day RANGE BETWEEN CURRENT ROW AND INTERVAL '9 days' FOLLOWING",
    ),
    (
        "fold",
        "count(*) | count(s) | sum(n) | sum(big) | sum(y) | sum(d) | sum(e) | avg(y) | avg(d) | min(<exact>) | max(<exact>) | max(x)",
    ),
    (
        "window",
        "<fold> OVER (<partition> <frame>) | <fold> OVER (<partition> <frame>) | row_number() OVER (<partition> ORDER BY <column>, id) \
        | rank() OVER (<partition> ORDER BY <exact> <way>) | dense_rank() OVER (<partition> ORDER BY <exact> <way>, b) \
        | lag(<column>) OVER (<partition> ORDER BY id) | lead(n, 2, -1) OVER (<partition> ORDER BY x, id) | lag(s, -3, 'none') OVER (ORDER BY id DESC)",
    ),
];

const QUERIES: &[&str] = &[
    "SELECT id, <value> AS v, <value> AS w, <value> AS z FROM t <where>",
    "SELECT <measure> AS v, <measure> AS w FROM t <where>",
    "SELECT <key> AS g, <measure> AS v, <measure> AS w, <measure> AS z FROM t <where> GROUP BY 1",
    "SELECT <key> AS g, <key> AS h, <measure> AS v FROM t <where> GROUP BY 1, 2",
    "SELECT t.id, u.id AS other, t.c, u.r, u.b, u.v FROM t <join> <u> ON <on>",
    "SELECT id, s FROM t WHERE <not> EXISTS (SELECT 1 FROM <u> WHERE <on>) <or>",
    "SELECT id FROM t WHERE n <not> IN (SELECT n FROM u <where>) UNION ALL SELECT count(*) FROM (SELECT k FROM t LIMIT 9 OFFSET 30), u",
    "SELECT * FROM t <where> ORDER BY <column> <way>, <key> <way>, id <limit>",
    "SELECT id, <window> AS v, <window> AS w FROM t <where>",
    "SELECT c, b, e FROM t <where> UNION <all> SELECT c, b, e FROM u",
];
const PARTS: &[(&str, &str)] =
    &[("not", " | NOT"), ("or", " | OR b"), ("all", " | ALL"), ("limit", " | LIMIT 5 | LIMIT 40 OFFSET 3")];

fn expand(mut template: &str, random: &mut ChaCha8Rng) -> String {
    let mut text = String::new();
    while let Some(first) = template.chars().next() {
        let rule = GRAMMAR.iter().chain(PARTS).find(|rule| template.starts_with(&format!("<{}>", rule.0)));
        let (length, part) = match rule {
            Some((name, choices)) => {
                let choices = choices.replace("||", "\u{1}");
                let choice = Vec::from_iter(choices.split('|')).choose(random).unwrap().trim().replace('\u{1}', "||");
                (name.len() + 2, expand(&choice, random))
            }
            None => (first.len_utf8(), first.into()),
        };
        (text, template) = (text + &part, &template[length..]);
    }
    text
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_gives_datafusions_answers() {
    let seeds = std::env::var("WARPFRAME_TEST_SEEDS").unwrap_or("0..10".into());
    let [first, end] = <[&str; 2]>::from(seeds.split_once("..").unwrap()).map(|seed| seed.parse::<u64>().unwrap());
    let (mut failures, mut with_rows) = (Vec::new(), 0);
    for seed in first..end {
        let (db, stock, folder, random) = (Db::gpu(), Stock::new(), tempfile::tempdir().unwrap(), &mut random(seed));
        let sizes = [[4500, 60], [333, 700], [37, 0], [900, 333], [0, 1]][seed as usize % 5];
        for (name, rows) in ["t", "u"].into_iter().zip(sizes) {
            let table = table(random, rows);
            if seed % 2 == 0 {
                stock.0.register_batch(name, table.clone()).unwrap();
                db.table(name, table);
                continue;
            }
            // Small dictionaries fill up, so that a column's later pages are plain.
            let properties = WriterProperties::builder()
                .set_max_row_group_row_count(Some(250))
                .set_write_batch_size(64)
                .set_dictionary_page_size_limit(if seed % 4 == 1 { 600 } else { 1 << 20 })
                .set_writer_version(if seed % 3 == 0 {
                    WriterVersion::PARQUET_2_0
                } else {
                    WriterVersion::PARQUET_1_0
                });
            let path = write_parquet(&folder.path().join(format!("{name}.parquet")), &table, properties.build());
            db.runtime.block_on(stock.0.register_parquet(name, path.trim_matches('\''), Default::default())).unwrap();
            db.run(&format!("CREATE VIEW {name} AS FROM {path}"));
        }
        for template in QUERIES {
            match stock.check(&db, &expand(template, random)) {
                Ok(rows) => with_rows += u64::from(rows > Some(0)),
                Err(why) => failures.push(format!("seed {seed}: {why}")),
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    assert!(2 * with_rows > (end - first) * QUERIES.len() as u64, "only {with_rows} queries gave rows");
}

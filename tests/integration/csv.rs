//! CSV files as people save them.

use std::fs;

use rand::Rng;
use tempfile::TempDir;

use crate::support::{Db, mutated, on_both_devices, random};

struct Folder(TempDir);

impl Folder {
    fn new() -> Folder {
        Folder(tempfile::tempdir().unwrap())
    }

    /// Returns the quoted path.
    fn write(&self, content: impl AsRef<[u8]>) -> String {
        let path = self.0.path().join("t.csv");
        fs::write(&path, content).unwrap();
        format!("'{}'", path.display())
    }
}

/// The types, then the rows, with `|` between values; then the warnings.
fn read(db: &Db, content: impl AsRef<[u8]>, options: &str) -> Result<(String, String), String> {
    let folder = Folder::new();
    let sql =
        format!("FROM READ_CSV({}{}{options})", folder.write(content), if options.is_empty() { "" } else { ", " });
    let (batch, warnings) = db.try_run(&sql).map_err(|error| error.to_string())?;
    let schema = batch.schema();
    let fields: Vec<String> =
        schema.fields().iter().map(|field| format!("{} {}", field.name(), field.data_type())).collect();
    let lines: Vec<String> =
        [fields].into_iter().chain(crate::support::texts(&batch)).map(|row| row.join("|")).collect();
    Ok((lines.join("\n"), warnings.join("\n")))
}

fn clean_rows() -> Vec<[String; 6]> {
    let row = |n: usize| {
        let amount = if n % 11 == 5 { String::new() } else { format!("{}.{}", n * 397 % 5000, 25 + n % 3 * 25) };
        let (zip, town) = (["01234", "90210", "00501"][n % 3], ["Zürich", "New York"][n / 2 % 2]);
        [
            amount,
            zip.into(),
            town.into(),
            format!("2024-{:02}-{:02}", n % 12 + 1, n % 28 + 1),
            (n % 7).to_string(),
            (n % 5 < 2).to_string(),
        ]
    };
    [["amount", "zip", "town", "day", "visits", "y"].map(String::from)].into_iter().chain((0..300).map(row)).collect()
}

fn joined(delimiter: &str, cell: impl Fn(usize, usize, &str) -> String) -> String {
    let line = |(row, cells): (usize, &[String; 6])| {
        Vec::from_iter(cells.iter().enumerate().map(|(column, text)| cell(row, column, text))).join(delimiter) + "\n"
    };
    clean_rows().iter().enumerate().map(line).collect()
}

fn every_way_of_saving_gives_the_same_model(db: &Db) {
    let (folder, plain) = (Folder::new(), |delimiter| joined(delimiter, |_, _, text| text.into()));
    let clean = plain(",");
    let changed = |delimiter, wanted: usize, change: &dyn Fn(&str) -> String| {
        joined(delimiter, |row, column, text| if row > 0 && column == wanted { change(text) } else { text.into() })
    };
    let grouped = |text: &str| if text.len() > 6 { format!("\"{},{}\"", &text[..1], &text[1..]) } else { text.into() };
    let variants = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.trim_end().into(),
        clean.replacen('\n', "\n\n  \n,,,,,\n", 3) + "\n\n",
        clean.replace('\n', ",\n"),
        plain(";"),
        plain("\t"),
        plain("|"),
        plain(" , "),
        format!("sep=;\n{}", plain(";")),
        format!("Visits, by town\n\n{clean}"),
        format!("Report,,,,,\r\nExported:,2024-01-01,,,,\r\n,,,,,\r\n{clean}"),
        clean.replacen("\n397.50", "\namount,zip,town,day,visits,y\n397.50", 1),
        joined(", ", |_, _, text| format!("\"{text}\"")),
        changed(",", 0, &|text| if text.is_empty() { "NA" } else { text }.into()),
        changed(",", 0, &|text| if text.is_empty() { "n/a" } else { text }.into()),
        changed(",", 0, &grouped),
        changed(";", 0, &|text| text.replace('.', ",")),
        changed(",", 3, &|day| format!("{}/{}/{}", &day[8..], &day[5..7], &day[..4])),
        changed(",", 3, &|day| format!("{}/{}/{}", &day[5..7], &day[8..], &day[..4])),
        changed(",", 5, &|text| text.to_uppercase()),
    ];
    let utf16: Vec<u8> = format!("\u{feff}{}", plain("\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let model = |content: &[u8]| {
        db.texts(&format!(
            "TRAIN logistic_regression INTO m TARGET y FROM {}; FROM MODEL_PARAMETERS(m)",
            folder.write(content)
        ))
    };
    let expected = model(clean.as_bytes());
    assert!(expected.contains(&"zip=00501".into()) && expected.contains(&"day".into()));
    for content in variants.iter().map(String::as_bytes).chain([&utf16[..]]) {
        assert_eq!(model(content), expected, "{}", String::from_utf8_lossy(&content[..200]));
    }
}

fn a_late_value_decides_the_type(db: &Db) {
    let (folder, rows) = (Folder::new(), 150_000);
    let body: String = (0..rows).map(|row| format!("{row},{},7,,\"a\n,b\"\n", row % 10)).collect();
    let file = folder.write(format!("whole,fraction,word,sparse,note\n{body}1,0.5,unknown,NA,c\n2,NA,8,here,d\n"));
    // With rows kept from the survey, and without.
    for memory in ["SET warpframe.memory_limit = '1GB'", "SET warpframe.memory_limit = '1MB'"] {
        let sql = format!(
            "{memory}; SELECT count(*), sum(fraction), max(word), min(sparse), min(note) FROM {file} /* cpu */"
        );
        let (found, warnings) = db.try_run(&sql).unwrap();
        assert_eq!(crate::support::texts(&found).concat(), ["150002", "675000.5", "unknown", "NA", "a\n,b"]);
        let [warning] = &warnings[..] else { panic!("{warnings:?}") };
        assert!(warning.contains("line 300002: 'unknown' in column \"word\" is no plain number"), "{warning}");
    }
    db.run("SET warpframe.memory_limit = '1GB'");
    let told = db.texts(&format!("TRAIN kmeans(n_clusters => 2) FEATURES (fraction, word) FROM {file}"));
    assert!(told[9].contains("null_values => ['unknown']"), "{told:?}");
}

on_both_devices!(every_way_of_saving_gives_the_same_model, a_late_value_decides_the_type);

#[test]
fn what_is_ambiguous_is_refused_with_the_option_that_settles_it() {
    let db = Db::cpu();
    for (content, cause, option, expected) in [
        (
            &b"d,n\n01/02/2024,1\n"[..],
            "line 2: '01/02/2024' in column \"d\" may have the day or",
            "date_order => 'dmy'",
            "d Date32|n Int64\n2024-02-01|1",
        ),
        (
            b"x\n1\n\"1,234\"\n",
            "line 3: '1,234' in column \"x\" may have a decimal mark",
            "decimal => '.'",
            "x Float64\n1.0\n1234.0",
        ),
        (
            b"x;n\n1.234;1\n",
            "'1.234' in column \"x\" may have a decimal mark",
            "decimal => ','",
            "x Float64|n Int64\n1234.0|1",
        ),
        (b"x;y\n1,5;2.5\n", "seems to have a decimal comma", "decimal => '.'", "x Utf8|y Float64\n1,5|2.5"),
        (b"x\n1,5\n2,5\n3,25\n", "line 1: 'x' has fewer columns", "delimiter => ';'", "x Float64\n1.5\n2.5\n3.25"),
        (b"town\nZ\xfcrich\n", "line 2: the text is not UTF-8", "encoding => 'latin-1'", "town Utf8\nZürich"),
        (b"a\x00\n\x001\x00", "the text is not UTF-8", "encoding => 'utf-16le'", "a Int64\n1"),
        (
            b"k,n\na,1\nb,2\nTotal,3\n",
            "line 4: the last row, 'Total', may sum",
            "skip_footer => 1",
            "k Utf8|n Int64\na|1\nb|2",
        ),
        (b"h,w\ncm,kg\n1,2\n3,4\n", "line 2: 'cm,kg' has words", "skip_after_header => 1", "h Int64|w Int64\n1|2\n3|4"),
        (
            b"a,b\n1,2\n3,4\n5,6\n7\n",
            "line 5: '7' has 1 values for 2",
            "pad_short_rows => true",
            "a Int64|b Int64\n1|2\n3|4\n5|6\n7|NULL",
        ),
        (
            b"a\tb\n1\t2\n3\t\"x\" y\n",
            "line 3: a quoted value goes on",
            "quote => ''",
            "a Int64|b Utf8\n1|2\n3|\"x\" y",
        ),
        (b"a\n\"x\\\"y\"\n", "line 2: a quoted value goes on", "escape => '\\'", "a Utf8\nx\"y"),
    ] {
        let error = read(&db, content, "").unwrap_err();
        assert!(
            error.contains("t.csv") && error.contains(cause) && error.contains(option.split(' ').next().unwrap()),
            "{error}"
        );
        assert_eq!(read(&db, content, option).unwrap().0, expected);
    }
    let folder = Folder::new();
    assert_eq!(db.numbers(&format!("SELECT n FROM {}", folder.write("d,n\n01/02/2024,1\n"))), [1.0]);
}

#[test]
fn what_is_a_guess_is_told() {
    let db = Db::cpu();
    for (content, guessed, option, settled) in [
        ("1.5,2\n3,4\n", "column_1 Float64|column_2 Int64\n1.5|2\n3.0|4", "header => true", "1.5 Int64|2 Int64\n3|4"),
        (
            "k,2019,2020\na,1,2\n",
            "k Utf8|2019 Int64|2020 Int64\na|1|2",
            "header => true",
            "k Utf8|2019 Int64|2020 Int64\na|1|2",
        ),
        ("Title\na,b\n1,2\n", "a Int64|b Int64\n1|2", "skip => 1", "a Int64|b Int64\n1|2"),
        ("Source,ERP\n\na,b\n1,2\n3,4\n", "a Int64|b Int64\n1|2\n3|4", "skip => 2", "a Int64|b Int64\n1|2\n3|4"),
        ("a,b\n,\n1,2\n", "a Int64|b Int64\n1|2", "keep_empty_rows => true", "a Int64|b Int64\nNULL|NULL\n1|2"),
        ("p\n$5\n(2)\n", "p Utf8\n$5\n(2)", "number_columns => ['p']", "p Float64\n5.0\n-2.0"),
        ("p\n1\n2\n?\n", "p Utf8\n1\n2\n?", "null_values => ['?']", "p Int64\n1\n2\nNULL"),
        ("country\nNA\n", "country Null\nNULL", "text_columns => ['country']", "country Utf8\nNA"),
        ("d\n01/02/24\n", "d Utf8\n01/02/24", "date_order => 'mdy'", "d Date32\n2024-01-02"),
    ] {
        let (found, warning) = read(&db, content, "").unwrap();
        assert!(found == guessed && warning.contains(option.split(' ').next().unwrap()), "{found}\n{warning}");
        assert_eq!(read(&db, content, option).unwrap(), (settled.into(), String::new()));
    }
}

#[test]
fn values_keep_their_meaning() {
    let db = Db::cpu();
    for (content, expected) in [
        ("c,n\nNA,NA\nDE,1\n,null\n", "c Utf8|n Int64\nNA|NULL\nDE|1\nNULL|NULL"),
        ("id\n12345678901234567890123\n1\n", "id Utf8\n12345678901234567890123\n1"),
        ("t\n\" a \"\"b\"\", c\"\n5\" disk\n\"\"\n", "t Utf8\n a \"b\", c\n5\" disk\nNULL"),
        (
            "t\n2024-01-02\n2024-01-02T03:04:05.5+01:00\n",
            "t Timestamp(µs)\n2024-01-02T00:00:00\n2024-01-02T02:04:05.500",
        ),
        ("t\n2024-01-02 00:00:00.000000001\n", "t Timestamp(ns)\n2024-01-02T00:00:00.000000001"),
        ("a,b\n13/01/2024,01/02/2024\n", "a Date32|b Date32\n2024-01-13|2024-02-01"),
        ("a;b\n1,5;1.234\n", "a Float64|b Float64\n1.5|1234.0"),
        (",a,a\n0,1,2\n", "column_1 Int64|a Int64|a_2 Int64\n0|1|2"),
        ("name\nSmith; John\nAnn\nBo\n", "name Utf8\nSmith; John\nAnn\nBo"),
        ("a,b\n", "a Null|b Null"),
    ] {
        assert_eq!(read(&db, content, "").unwrap(), (expected.into(), String::new()));
    }
    assert_eq!(read(&db, "t,n\n a ,1\n", "trim => false").unwrap().0, "t Utf8|n Int64\n a |1");
    for (content, options, cause) in [
        ("", "", "has no header and no rows"),
        ("a,b\n1,2\n3,4\n5,6\n7,8,9\n", "", "line 5: '7,8,9' has 3 values for 2 columns"),
        ("a\n\"open\n", "", "line 2: a quote is never closed"),
        ("a\n1\nx\n", "number_columns => ['a']", "line 3: 'x' in column \"a\" is no number"),
        ("zip\n1\n", "text_columns => ['zipp']", "there is no column \"zipp\"; did you mean \"zip\"?"),
        ("a\n1\n", "delimeter => ';'", "did you mean \"delimiter\"?"),
        ("a\n1\n", "delimiter => '\"'", "must differ from its quote"),
        ("a\n1\n", "encoding => 'klingon'", "there is no encoding 'klingon'"),
    ] {
        let error = read(&db, content, options).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn views_and_external_tables_read_the_file_afresh() {
    let (db, folder) = (Db::cpu(), Folder::new());
    let file = folder.write("x;note\n1.5;a\nNA;b\n");
    db.run(&format!("CREATE VIEW v AS FROM {file}; CREATE EXTERNAL TABLE e STORED AS CSV LOCATION {file}"));
    for table in ["v", "e"] {
        folder.write("note,x\nc,7\nd,NA\n");
        assert_eq!(db.texts(&format!("FROM {table}")), ["7.0", "c", "NULL", "d"]);
        folder.write("x,note\nseven,c\n");
        assert!(db.error(&format!("FROM {table}")).contains("is no longer Float64"));
    }
}

/// Arrow's writer is the reference. The text is long enough to be cut into pieces at any of its quotes.
#[test]
fn what_copy_writes_is_read_back() {
    let (db, folder, random) = (Db::cpu(), Folder::new(), &mut random(0));
    let letters = ['a', 'é', ',', ';', '"', '\n', '\r', ' ', '\t'];
    let mut text = || {
        format!("x{}y", String::from_iter((0..random.random_range(0..90)).map(|_| letters[random.random_range(0..9)])))
    };
    let texts = warpframe::arrow::array::StringArray::from_iter_values((0..60_000).map(|_| text()));
    let numbers =
        crate::support::doubles((0..60_000).map(|row| f64::from(row - 9).powi(row % 41 - 20)).map(|x| x.min(1e300)));
    db.table("t", crate::support::batch([("text", crate::support::array(texts)), ("number", numbers)]));
    let file = folder.write("");
    assert_eq!(db.run(&format!("COPY t TO {file}; FROM {file}")).columns(), db.run("FROM t").columns());
}

#[test]
fn a_mutated_file_is_read_or_named_in_an_error() {
    let (db, folder, random) = (Db::cpu(), Folder::new(), &mut random(1));
    let whole = "Title\r\n\r\nn;x;\"da\"\"y\";note\r\n1;1.234,5;13.01.2024 10:00;\"a;\nb\"\r\n2;−3,5;1 Feb 2024;NA\r\n3;NA;2024-01-02T03:04:05Z; é\r\n";
    let (mut read, mut refused) = (0, 0);
    for round in 0..2500 {
        let options =
            ["", ", escape => '\\'", ", skip_footer => 1, skip => 1", ", number_columns => ['n'], date_order => 'mdy'"]
                [round % 4];
        match db.try_run(&format!("FROM READ_CSV({}{options})", folder.write(mutated(whole.as_bytes(), random)))) {
            Ok(_) => read += 1,
            Err(error) if error.to_string().contains("t.csv: line ") || error.to_string().contains("no column") => {
                refused += 1
            }
            Err(error) => panic!("round {round}: {error}"),
        }
    }
    assert!(read > 200 && refused > 200, "{read} were read and {refused} refused");
}

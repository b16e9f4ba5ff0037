//! Errors' places, the limits on statements, and text that is nearly SQL.

use rand::Rng;
use warpframe::Engine;

use crate::support::{Db, mutated, random};

#[test]
fn errors_point_at_their_place_and_suggest_the_nearest_name() {
    let db = Db::cpu();
    db.run("CREATE TABLE people AS SELECT 1 AS age, 2 AS income; TRAIN standardize INTO scaler FROM people");
    for (sql, line, part, message) in [
        ("SELECT 'é',\n  income, agee FROM people", 2, "agee", "there is no column \"agee\"; did you mean \"age\"?"),
        ("SELECT 1;\n\nFROM peple", 3, "peple", "there is no table \"peple\"; did you mean \"people\"?"),
        ("SELECT sqr(age) FROM people", 1, "sqr", "sqrt"),
        ("SELEC 1", 1, "SELEC", "did you mean SELECT?"),
        ("SELECT age FORM people", 1, "FORM", "did you mean FROM?"),
        ("SELECT 1 +", 1, "", "found: the end of the statement"),
        ("SELECT 1, 'open", 1, "'", "Unterminated string"),
        ("TRAIN kmean FROM people", 1, "kmean", "did you mean \"kmeans\"?"),
        ("TRAIN kmeans(n_cluster => 2) FROM people", 1, "n_cluster", "did you mean \"n_clusters\"?"),
        ("TRAIN kmeans(n_clusters => 0) FROM people", 1, "n_clusters", "must be a whole number"),
        ("TRAIN linear_regression TARGET incme FROM people", 1, "incme", "did you mean \"income\"?"),
        ("FROM TRANSFORM(scalar, people)", 1, "scalar", "did you mean \"scaler\"?"),
        ("FROM 'nothing.csv'", 1, "'nothing.csv'", "there is no such file"),
    ] {
        let error = db.try_run(sql).unwrap_err();
        let place = error.place().unwrap_or_else(|| panic!("{sql}: {error}"));
        assert!(error.to_string().contains(message), "{sql}: {error}");
        assert_eq!((place.line, &*place.excerpt[1]), (line, part), "{sql}");
        assert_eq!(place.excerpt.concat(), sql.lines().nth(line - 1).unwrap());
    }
}

/// On a runtime with the usual stacks, as a program that embeds the engine has.
#[test]
fn long_chains_run_and_longer_ones_are_refused() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let run = |sql: String| {
        let task = runtime.spawn(async move { Engine::new()?.sql(&sql).await?.batches().await });
        runtime.block_on(task).unwrap().map(|batches| batches.iter().map(|batch| batch.num_rows()).sum::<usize>())
    };
    let chain = |item: &str, link: &str, count: usize| vec![item; count].join(link);
    for count in [60, 700] {
        assert_eq!(run(format!("SELECT {} AS n FROM range(3)", chain("value", " + ", count))).unwrap(), 3);
    }
    assert_eq!(run(format!("FROM range(3) WHERE {}", chain("(value = 1)", " OR ", 3900))).unwrap(), 1);
    for count in [15, 150] {
        assert_eq!(run(chain("SELECT 1", " UNION ALL ", count)).unwrap(), count);
        assert_eq!(run(format!("FROM range(3) {}", chain("|> SET value = value + 1", " ", count))).unwrap(), 3);
    }
    assert_eq!(run(format!("VALUES {}", chain("(-1)", ", ", 12_000))).unwrap(), 12_000);
    for (sql, cause) in [
        (format!("SELECT {}", chain("1", " + ", 200_000)), "chains 199999 operators, and the limit is"),
        (format!("SELECT ({0}) OR {0}", chain("true", " OR ", 2500)), "operators, and the limit is"),
        (format!("SELECT {}", chain("CASE WHEN true THEN 1 END", " + ", 20_000)), "operators, and the limit is"),
        (chain("SELECT 1", " UNION ALL ", 5000), "chains 4999 joins"),
        (format!("FROM {}", chain("t", ", ", 5000)), "chains 4999 joins"),
        (format!("SELECT {}1{}", "(".repeat(500), ")".repeat(500)), "nested too deeply"),
        (format!("SELECT {}", "(".repeat(200_000)), "the limit is"),
        (" ".repeat((64 << 20) + 1), "longer than the limit of 64 MiB"),
    ] {
        let error = run(sql).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_mutated_statement_runs_or_is_an_error() {
    let (db, random) = (Db::cpu(), &mut random(3));
    db.run("CREATE TABLE t AS SELECT value AS a, value % 2 AS y FROM range(6)");
    let statements = [
        "EXPLAIN ( ANALYZE ) TRAIN kmeans ( n_clusters => 2 , columns => [ a ] ) INTO m WEIGHT y FROM t |> DROP a , y",
        "TRAIN linear_regression INTO m TARGET y FEATURES ( a ) AS FROM t |> CALL standardize ( ) |> EXTEND a * 2 AS b",
        "WITH u AS ( FROM t ) FROM PREDICT ( 'm@1' , u , output => 'é' ) UNION ALL FROM t SELECT a , y , 1",
        "CACHE TABLE c AS FROM t |> SET a = 1 |> RENAME y AS z ; UNCACHE TABLE IF EXISTS c",
        "DESCRIBE MODEL m ; SHOW MODELS ; DROP MODEL IF EXISTS 'm@2' ; IMPORT MODEL n FROM 'none.wfm'",
    ];
    let (mut ran, mut refused) = (0, 0);
    for round in 0..2000 {
        let mut words: Vec<&str> = statements[round % statements.len()].split(' ').collect();
        let [a, b] = [(); 2].map(|()| random.random_range(0..words.len()));
        match random.random_range(0..4) {
            0 => drop(words.remove(a)),
            1 => words.swap(a, b),
            2 => words.insert(a, words[b]),
            _ => words.truncate(a + 1),
        }
        let sql = words.join(" ");
        let sql = if round % 3 == 0 { String::from_utf8_lossy(&mutated(sql.as_bytes(), random)).into() } else { sql };
        match db.try_run(&sql) {
            Ok(_) => ran += 1,
            Err(error) if error.to_string().contains("panic") => panic!("{sql}: {error}"),
            Err(_) => refused += 1,
        }
    }
    assert!(ran > 50 && refused > 500, "{ran} ran and {refused} were refused");
}

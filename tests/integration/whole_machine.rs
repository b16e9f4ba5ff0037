//! Tests that need two GPUs, or all of one's memory, so that nothing else can run beside them.

use cudarc::driver::CudaContext;

use crate::beyond_memory::{device_memory, sample_file};
use crate::common_checks::sample;
use crate::support::{Db, assert_close, texts};

const WORDS: &str = "CASE WHEN x0 > 20 THEN 'a big red fox' ELSE 'the hen number ' || w END";

fn with_limit(devices: &str) -> Db {
    let db = Db::gpu();
    db.run(&format!("SET warpframe.device_memory_limit = '8MB'; SET warpframe.devices = '{devices}'"));
    db
}

#[test]
#[ignore = "needs two GPUs"]
fn shards_spread_over_the_gpus_and_give_the_same_answers() {
    let (cpu, folder) = (Db::cpu(), tempfile::tempdir().unwrap());
    let (file, rows) = (sample_file(&folder, 70_000, 8, 5000), sample(70_000, 8, 2));
    cpu.table("host", rows.clone());
    for script in [
        "TRAIN kmeans(n_clusters => 3, init => 'first', max_iter => 3) INTO m FROM {}; SELECT value FROM MODEL_PARAMETERS(m)",
        "TRAIN logistic_regression(tol => 1e-6) INTO m TARGET y FROM host |> CALL robust_scaler(); SELECT probability FROM PREDICT(m, {})",
        "TRAIN decision_tree_regressor(max_depth => 3) INTO m TARGET y FROM make_regression(n_samples => 40000, n_features => 8); FROM EVALUATE(m, {})",
        "TRAIN gaussian_nb INTO m TARGET y VALIDATE (cv => 2, scoring => 'roc_auc') FROM {}; FROM MODEL_TRIALS(m)",
        &format!("TRAIN multinomial_nb INTO m TARGET y FROM (SELECT *, {WORDS} AS words FROM host) |> CALL tfidf_vectorizer() |> CALL binarizer(); SELECT value FROM MODEL_PARAMETERS(m)"),
        &format!("CACHE TABLE kept AS SELECT *, {WORDS} AS words FROM (SELECT *, 1 AS w FROM make_regression(n_samples => 50000, n_features => 16));
                  SELECT length(words), count(*) FROM kept GROUP BY 1 ORDER BY 1"),
    ] {
        let (both, script) = (with_limit("all"), script.replace("{}", &file));
        both.table("host", rows.clone());
        assert_close(&both.numbers(&script), &cpu.numbers(&script), 1e-4, &script);
        let peaks = device_memory(&both, "memory_peak");
        assert!(peaks[..2].iter().all(|&peak| peak > 2e5), "{peaks:?} for {script}");
    }
}

#[test]
#[ignore = "needs two GPUs"]
fn only_the_chosen_gpus_work() {
    let db = with_limit("1");
    db.run("CACHE TABLE t AS FROM make_blobs(n_samples => 50000, n_features => 8); TRAIN pca FROM t");
    assert_eq!(
        Vec::from_iter(texts(&db.run("SHOW DEVICES")).into_iter().map(|mut row| row.remove(0))),
        ["cpu", "gpu:1"]
    );
    db.run("SET warpframe.devices = ' 0, 1'");
    assert_eq!(device_memory(&db, "memory_peak")[0], 0.0);
    let query =
        "TRAIN ridge INTO m TARGET y FROM t; SELECT y, avg(prediction) FROM PREDICT(m, t) GROUP BY y ORDER BY y";
    let expected = db.numbers(query);
    assert_close(
        &db.numbers(&format!("SET warpframe.devices = '0'; {query}")),
        &expected,
        1e-9,
        "a table on another GPU",
    );

    assert!(db.error("SET warpframe.devices = '0,99'").contains("there is no GPU 99; this machine has "));
    assert!(db.error("SET warpframe.devices = '1,1'").contains("each once"));
    assert!(db.error("SET warpframe.devices = 'both'").contains("numbers such as '0,1', not 'both'"));
}

#[test]
#[ignore = "needs all of a GPU's memory"]
fn someone_else_may_take_most_of_the_memory() {
    let (db, rows) = (Db::gpu(), "make_regression(n_samples => 150000, n_features => 16)");
    let train =
        format!("TRAIN ridge INTO m TARGET y FROM {rows} |> CALL standardize(); SELECT value FROM MODEL_PARAMETERS(m)");
    let score = format!("SELECT prediction FROM PREDICT(m, {rows})");
    // UNCACHE also gives back what earlier tests left idle.
    db.run("SET warpframe.devices = '0'; CACHE TABLE t AS FROM range(1); UNCACHE TABLE t");
    let (context, cpu) = (CudaContext::new(0).unwrap(), Db::cpu());
    let (stream, (free, _)) = (context.default_stream(), context.mem_get_info().unwrap());
    // SAFETY: it is never read.
    let _taken = unsafe { stream.alloc::<u8>(free - (8 << 20)) }.unwrap();
    for script in [train, score] {
        assert_close(&db.numbers(&format!("{script} /* cpu */")), &cpu.numbers(&script), 1e-9, &script);
    }
    let peak = device_memory(&db, "memory_peak")[0];
    assert!((1e6..1.2e7).contains(&peak), "the GPU held {peak} bytes of the input's 20 million");
}

//! Workers and coordinators that die or freeze.

use std::process::Stdio;
use std::time::Duration;

use warpframe::{Activity, Progress};

use super::{ALL_SIZES, Cluster, Process, Service, command, coordinator, eventually};
use crate::command::warpframe;
use crate::common_checks::sample;
use crate::support::Db;

const FREED: &str = "a task's rows are freed";

fn boosting(file: &str, rounds: usize) -> String {
    format!("TRAIN gradient_boosting_classifier(n_estimators => {rounds}, max_depth => 2) INTO m TARGET y FROM {file}")
}

/// Runs the statement, and does `mishap` once it has learned for a few rounds. Returns its warnings.
fn interrupted(db: &Db, sql: &str, mishap: impl FnOnce()) -> Result<Vec<String>, warpframe::Error> {
    let (engine, statement, progress) = (db.engine.clone(), db.engine.split(sql)?.remove(0), Progress::default());
    let watched = progress.clone();
    let task = db.runtime.spawn(async move {
        let mut results = engine.execute_watched(statement, &watched).await?;
        results.batches().await.map(|_| results.take_warnings())
    });
    eventually(
        "it learns",
        || matches!(progress.activity(), Some(Activity::Fitting { iteration: Some(round), .. }) if round.done > 2),
    );
    mishap();
    db.runtime.block_on(task).unwrap()
}

#[test]
fn the_others_finish_for_a_worker_that_is_killed_or_frozen() {
    for signal in ["KILL", "STOP"] {
        let cluster = Cluster::on(&["cpu"; 3]);
        let (db, alone) = (coordinator(cluster.addresses().timeout(Duration::from_secs(6))), Db::cpu());
        let statement = boosting(&cluster.write("t.parquet", &sample(2000, 4, 2)), 100);
        let warnings = interrupted(&db, &statement, || cluster.workers[1].process.signal(signal)).unwrap().concat();
        assert!(
            warnings.contains(&cluster.workers[1].address) && warnings.contains("the others do its work"),
            "{warnings}"
        );
        alone.run(&statement);
        let learned = "SELECT value FROM MODEL_PARAMETERS(m)";
        assert_eq!(db.numbers(learned), alone.numbers(learned), "{signal}");
        assert_eq!(db.run("SHOW MODELS").num_rows(), 1);
        eventually("both attempts are freed", || cluster.workers[0].has_logged(FREED) == 2);
    }
}

#[test]
fn without_any_worker_a_fit_fails_and_stores_nothing() {
    let cluster = Cluster::on(&["cpu"]);
    let (db, file) = (cluster.db(), cluster.write("t.parquet", &sample(2000, 4, 2)));
    let error = interrupted(&db, &boosting(&file, 100_000), || cluster.workers[0].process.signal("KILL")).unwrap_err();
    let message = error.to_string();
    assert!(message.contains(&cluster.workers[0].address) && message.contains("no worker is left"), "{message}");
    assert_eq!((error.kind(), db.run("SHOW MODELS").num_rows()), (warpframe::ErrorKind::Cluster, 0));
}

#[test]
fn a_lost_coordinators_rows_are_freed() {
    let folder = tempfile::tempdir().unwrap();
    let worker = Service::start(command("worker", folder.path(), "cpu").args(["--worker-timeout", "3"]));
    let cluster = Cluster { folder, workers: vec![worker] };
    let (worker, endless) =
        (&cluster.workers[0], boosting(&cluster.write("t.parquet", &sample(2000, 4, 2)), 1_000_000));
    for (tasks, signal) in [(2, "KILL"), (4, "STOP")] {
        let mut shell = warpframe(&["--device", "cpu", "--workers", &worker.address, "-c", ALL_SIZES, "-c", &endless]);
        let coordinator = Process(shell.env_remove("WARPFRAME_TOKEN").stdout(Stdio::null()).spawn().unwrap());
        eventually("its rows are held", || worker.has_logged("a task holds its rows") == tasks);
        assert_eq!(worker.has_logged(FREED), tasks - 2);
        coordinator.signal(signal);
        eventually(signal, || worker.has_logged(FREED) == tasks);
    }
    let db = cluster.db();
    let task = db.runtime.spawn({
        let engine = db.engine.clone();
        async move { engine.sql(&endless).await?.batches().await }
    });
    eventually("its rows are held", || worker.has_logged("a task holds its rows") == 6);
    task.abort();
    eventually("a cancelled statement's are freed too", || worker.has_logged(FREED) == 6);
}

//! Models in a folder, among other processes, crashes and damage.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use crate::command::{outcome, stdout, warpframe};

/// The model's one parameter is `mean`.
fn train(name: &str, mean: usize) -> String {
    format!("TRAIN standardize INTO {name} AS SELECT {mean} AS x")
}

fn with_store(store: &Path, sql: &str) -> Command {
    warpframe(&["--models", store.to_str().unwrap(), "--format", "csv", "-c", sql])
}

/// The first two columns of the last result.
fn pairs(printed: &str) -> Vec<String> {
    let pair = |line: &str| line.split(',').take(2).collect::<Vec<_>>().join("@");
    printed.lines().filter(|line| !line.starts_with("model,")).map(pair).collect()
}

fn shown(store: &Path) -> Vec<String> {
    pairs(&stdout(&mut with_store(store, "SHOW MODELS")))
}

fn mean_of(store: &Path, model: &str) -> String {
    let sql = format!("SELECT value::INT FROM MODEL_PARAMETERS({model}) WHERE parameter = 'mean'");
    stdout(&mut with_store(store, &sql)).lines().last().unwrap().into()
}

#[test]
fn the_default_store_is_made_at_the_first_train_and_outlasts_the_process() {
    let folder = tempfile::tempdir().unwrap();
    let run = |sql: &str| {
        stdout(warpframe(&["--format", "csv", "-c", sql]).env_remove("WARPFRAME_MODELS").current_dir(&folder))
    };
    assert_eq!(run("SHOW MODELS"), "model,version,algorithm,rows,created,bytes,error\n");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    run(&train("m", 4));
    assert_eq!(run("FROM TRANSFORM(m, (SELECT 7 AS x))"), "x\n3.0\n");
    assert!(folder.path().join(".warpframe/models/m/1.wfm").is_file());
}

#[test]
fn processes_that_train_one_name_at_once_lose_no_version() {
    let (folder, (processes, each)) = (tempfile::tempdir().unwrap(), (4usize, 15));
    let store = &folder.path().join("new/../new/store");
    fs::create_dir(folder.path().join("new")).unwrap();
    let told: Vec<Vec<String>> = std::thread::scope(|scope| {
        let run = |process: usize| {
            let script: Vec<String> = (0..each).map(|number| train("m", process * each + number)).collect();
            scope.spawn(move || pairs(&stdout(&mut with_store(store, &script.join(";")))))
        };
        Vec::from_iter((0..processes).map(run)).into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(shown(store), (1..=processes * each).map(|number| format!("m@{number}")).collect::<Vec<_>>());
    for (mean, version) in told.concat().iter().enumerate().step_by(7) {
        assert_eq!(mean_of(store, &format!("'{version}'")), mean.to_string());
    }
}

#[test]
fn a_write_that_is_killed_or_finds_no_room_leaves_nothing_in_sight() {
    let folder = tempfile::tempdir().unwrap();
    let store = folder.path();
    stdout(&mut with_store(store, &train("m", 1)));
    // Past this limit a write fails, and the signal kills the process unless it is ignored.
    let limited = |preamble: &str, name: &str| {
        let command = with_store(store, &train(name, 2));
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &format!("{preamble} ulimit -c 0; ulimit -f 1; exec \"$@\""), "sh"])
            .arg(command.get_program())
            .args(command.get_args());
        shell.output().unwrap()
    };
    for name in ["m", "other"] {
        let full = limited("trap '' XFSZ;", name);
        let error = String::from_utf8(full.stderr).unwrap();
        assert!(
            full.status.code() == Some(1) && error.starts_with(&format!("Error: cannot store model \"{name}\" as ")),
            "{error}"
        );
        assert!(fs::read_dir(store.join(name)).unwrap().all(|entry| entry.unwrap().file_name() == "1.wfm"));
        assert!(limited("", name).status.signal().is_some());
    }
    assert_eq!((shown(store), mean_of(store, "m")), (vec!["m@1".into()], "1".into()));

    let paths = || fs::read_dir(store.join("m")).unwrap().map(|entry| entry.unwrap().path());
    let left = paths().find(|path| !path.ends_with("1.wfm")).unwrap();
    fs::File::open(&left).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(pairs(&stdout(&mut with_store(store, &train("m", 3)))), ["m@2"]);
    assert!(!left.exists());
}

#[test]
fn a_damaged_or_newer_file_is_named_and_hides_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let store = folder.path();
    stdout(&mut with_store(store, &[train("m", 1), train("m", 2), train("other", 3)].join(";")));
    let path = store.join("m/2.wfm");
    let whole = fs::read(&path).unwrap();
    let newer = [&whole[..8], &[99], &whole[9..]].concat();
    for (content, cause) in
        [(&whole[..whole.len() - 1], "damaged"), (&whole[..8], "damaged"), (&[], "damaged"), (&newer, "99, is newer")]
    {
        fs::write(&path, content).unwrap();
        let (status, _, error) = outcome(&mut with_store(store, "DESCRIBE MODEL m"));
        assert!(status == Some(1) && error.contains(path.to_str().unwrap()) && error.contains(cause), "{error}");
        let listed = stdout(&mut with_store(store, "SHOW MODELS"));
        assert_eq!(listed.lines().map(|line| line.contains(cause)).collect::<Vec<_>>(), [false, false, true, false]);
        assert_eq!([mean_of(store, "'m@1'"), mean_of(store, "other")], ["1", "3"]);
    }
    stdout(&mut with_store(store, "DROP MODEL 'm@2'"));
    assert_eq!(mean_of(store, "m"), "1");
}

#[test]
fn no_name_reaches_outside_the_store() {
    let folder = tempfile::tempdir().unwrap();
    let store = &folder.path().join("a/store");
    let absolute = folder.path().join("x");
    let names =
        ["..", ".", "../x", "../../x", absolute.to_str().unwrap(), "a\\b", "%2E%2E", "m", "M", "näme 模型", "1.wfm#1"];
    for (mean, name) in names.iter().enumerate() {
        stdout(&mut with_store(store, &train(&format!("\"{name}\""), mean)));
    }
    for (mean, name) in names.iter().enumerate() {
        assert_eq!(mean_of(store, &format!("\"{name}\"")), mean.to_string());
    }
    let entries = |path: &Path| fs::read_dir(path).unwrap().count();
    assert_eq!([entries(folder.path()), entries(store.parent().unwrap()), entries(store)], [1, 1, names.len()]);
    assert!(outcome(&mut with_store(store, &train(&"m".repeat(256), 0))).2.contains("may have 255 bytes"));
}

#[test]
fn a_store_that_cannot_be_used_matters_only_to_models() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for store in [file.path(), Path::new("ftp://nowhere/models")] {
        let (status, results, error) = outcome(&mut with_store(store, &format!("SELECT 1 AS n; {}", train("m", 1))));
        assert!(status == Some(1) && results == "n\n1\n" && error.contains(store.to_str().unwrap()), "{error}");
    }
}

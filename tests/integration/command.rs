//! The `warpframe` command, as a process.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use datafusion::parquet::file::properties::WriterProperties;

use crate::common_checks::sample;
use crate::support::write_parquet;

/// The binary is beside the folder of the test binary, wherever the two have been copied.
pub fn warpframe(arguments: &[&str]) -> Command {
    let binary: PathBuf = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("warpframe");
    let mut command = Command::new(binary);
    command.args(arguments).env_remove("WARPFRAME_DEVICE").env("WARPFRAME_MODELS", "memory://").stdin(Stdio::null());
    command
}

/// The status, standard output and standard error.
pub fn outcome(command: &mut Command) -> (Option<i32>, String, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

pub fn stdout(command: &mut Command) -> String {
    let (status, stdout, stderr) = outcome(command);
    assert_eq!(status, Some(0), "{stderr}");
    stdout
}

fn without_gpu(arguments: &[&str]) -> (Option<i32>, String, String) {
    outcome(warpframe(arguments).env_remove("LD_LIBRARY_PATH").env("CUDA_VISIBLE_DEVICES", ""))
}

#[test]
fn formats() {
    let sql = "CREATE TABLE t AS SELECT 1 AS n, 'a,\"b\";' AS s, NULL::INT AS z, [1, 2] AS l; FROM t";
    let written = |format| stdout(&mut warpframe(&["--format", format, "-c", sql]));
    assert_eq!(written("csv"), "n,s,z,l\n1,\"a,\"\"b\"\";\",,\"[1, 2]\"\n");
    assert_eq!(written("json"), "{\"n\":1,\"s\":\"a,\\\"b\\\";\",\"z\":null,\"l\":[1,2]}\n");
    assert!(written("table").contains("| 1 | a,\"b\"; | NULL | [1, 2] |"));
    assert_eq!(stdout(&mut warpframe(&["--format", "csv", "-c", "SELECT 1 AS n WHERE false"])), "n\n");
}

#[test]
fn the_first_error_ends_the_run() {
    let found = outcome(&mut warpframe(&["--format", "csv", "-c", "SELECT 1 AS n; SELECT 1 / 0; SELECT 2"]));
    assert_eq!(found, (Some(1), "n\n1\n".into(), "Error: Divide by zero error\n".into()));
    let (status, _, error) = outcome(&mut warpframe(&["-f", "no-such.sql"]));
    assert!(status == Some(1) && error.starts_with("Error: cannot read no-such.sql: "), "{error}");
}

#[test]
fn times_and_warnings_go_to_standard_error() {
    let sql = "SELECT 1; TRAIN kmeans(n_clusters => 1) AS SELECT 1 AS id, 2 AS x";
    let (_, results, rest) = outcome(&mut warpframe(&["--timing", "--format", "json", "-c", sql]));
    assert_eq!(results.lines().count(), 2);
    let [first, warning, second] = rest.lines().collect::<Vec<_>>()[..] else { panic!("{rest}") };
    assert_eq!(warning, "Warning: left out as keys: id; name one in FEATURES to use it");
    for time in [first, second] {
        assert!(
            time.strip_prefix("Time: ").and_then(|time| time.strip_suffix(" ms")).unwrap().parse::<f64>().unwrap()
                > 0.0
        );
    }
}

#[test]
fn reads_standard_input_and_ends_quietly_on_a_closed_pipe() {
    let mut command = warpframe(&["--format", "csv"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all("\u{feff}-- a comment;\r\nFROM range(100000000)".as_bytes()).unwrap();
    let mut start = [0; 10];
    child.stdout.take().unwrap().read_exact(&mut start).unwrap();
    assert_eq!(&start, b"value\n0\n1\n");
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}

#[test]
fn without_a_gpu_auto_uses_the_cpu_and_gpu_is_an_error() {
    let sql = "CACHE TABLE t AS SELECT 1 AS x; TRAIN kmeans(n_clusters => 1) FROM t; SHOW DEVICES";
    let (status, results, _) = without_gpu(&["--format", "json", "-c", sql]);
    assert!(
        status == Some(0) && results.matches("\"device\":\"cpu\"").count() == 2 && !results.contains("gpu"),
        "{results}"
    );
    for arguments in [
        &["--device", "gpu", "-c", "SELECT 1"][..],
        &["-c", "SET warpframe.device = 'gpu'"],
        &["-c", "SET warpframe.require_gpu = true"],
    ] {
        let (status, _, error) = without_gpu(arguments);
        // On a machine with a driver, only the device can be hidden.
        let says_why = error.contains("install") || error.contains("NO_DEVICE");
        assert!(status == Some(1) && error.starts_with("Error: no GPU can be used: ") && says_why, "{error}");
    }
}

#[test]
fn the_environment_chooses_the_device_unless_the_flag_does() {
    let show = ["--format", "csv", "-c", "SHOW warpframe.device"];
    assert!(stdout(warpframe(&show).env("WARPFRAME_DEVICE", "cpu")).ends_with(",cpu\n"));
    assert!(stdout(warpframe(&show).args(["--device", "auto"]).env("WARPFRAME_DEVICE", "cpu")).ends_with(",auto\n"));
}

fn threads_change_no_bit(device: &str, rows: usize) {
    let folder = tempfile::tempdir().unwrap();
    let parquet = write_parquet(
        &folder.path().join("t.parquet"),
        &sample(rows, 6, 3),
        WriterProperties::builder().set_max_row_group_row_count(Some(7001)).build(),
    );
    let csv = format!("'{}'", folder.path().join("t.csv").display());
    stdout(&mut warpframe(&["-c", &format!("COPY (FROM {parquet}) TO {csv}")]));
    for source in [parquet, csv] {
        let parameters = |threads: &str| {
            let sql = format!(
                "SET datafusion.execution.target_partitions = {threads}; SET datafusion.optimizer.repartition_file_min_size = 1000;
                 TRAIN logistic_regression INTO m TARGET y WEIGHT w FROM {source} WHERE x3 > -2
                 |> CALL standardize() |> CALL kmeans(n_clusters => 3, max_iter => 5) |> CALL pca(n_components => 4);
                 FROM MODEL_PARAMETERS(m)"
            );
            let printed = stdout(
                warpframe(&["--device", device, "--format", "csv", "-c", &sql]).env("RAYON_NUM_THREADS", threads),
            );
            printed.split_once("step,parameter").unwrap().1.to_owned()
        };
        assert_eq!(parameters("1"), parameters("5"), "{source}");
    }
}

#[test]
fn threads_change_no_bit_on_the_cpu() {
    threads_change_no_bit("cpu", 100_003);
}

#[test]
fn threads_change_no_bit_of_a_wide_model() {
    let folder = tempfile::tempdir().unwrap();
    let source = write_parquet(&folder.path().join("t.parquet"), &sample(700, 520, 2), WriterProperties::default());
    let sql = format!("TRAIN pca(n_components => 3) INTO m FROM {source}; SELECT value FROM MODEL_PARAMETERS(m)");
    let parameters = |threads: &str| {
        let printed =
            stdout(warpframe(&["--device", "cpu", "--format", "csv", "-c", &sql]).env("RAYON_NUM_THREADS", threads));
        printed.split_once("\nvalue\n").unwrap().1.to_owned()
    };
    assert_eq!(parameters("1"), parameters("5"));
}

#[test]
#[ignore = "needs a GPU"]
fn threads_change_no_bit_on_the_gpu() {
    threads_change_no_bit("gpu", 20_003);
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_on_disk_are_shared_reused_and_replaced_when_damaged() {
    let folder = tempfile::tempdir().unwrap();
    let run = |factor: i32| {
        let sql = format!("SELECT value * {factor} AS n FROM range(3)");
        let printed = stdout(
            warpframe(&["--device", "gpu", "--format", "csv", "-c", &sql]).env("WARPFRAME_CACHE_DIR", folder.path()),
        );
        assert_eq!(printed, format!("n\n0\n{factor}\n{}\n", 2 * factor));
        let entries = std::fs::read_dir(folder.path().join("kernels")).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect::<Vec<_>>()
    };
    std::thread::scope(|scope| (2..5).for_each(|factor| drop(scope.spawn(move || run(factor)))));
    let [entry] = &run(7)[..] else { panic!("other literals must not need another kernel") };
    let written = || std::fs::metadata(entry).unwrap().modified().unwrap();
    let (whole, first_written) = (std::fs::read(entry).unwrap(), written());
    run(8);
    assert_eq!(written(), first_written);
    std::fs::write(entry, &whole[..whole.len() / 2]).unwrap();
    run(9);
    assert_eq!(std::fs::read(entry).unwrap().len(), whole.len());
}

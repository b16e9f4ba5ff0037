//! Clusters of `warpframe worker` processes, which each test starts on the loopback interface.

mod answers;
mod failures;
mod guards;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use datafusion::parquet::file::properties::WriterProperties;
use tempfile::TempDir;
use warpframe::arrow::array::RecordBatch;
use warpframe::cluster::Workers;
use warpframe::{DeviceChoice, Engine};

use crate::command::warpframe;
use crate::support::{Db, write_parquet};

const ALL_SIZES: &str = "SET warpframe.cluster_threshold = 1";

/// It is killed when it is dropped.
struct Process(Child);

impl Process {
    fn signal(&self, name: &str) {
        let status = Command::new("sh").args(["-c", &format!("kill -{name} {}", self.0.id())]).status();
        assert!(status.unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

struct Service {
    process: Process,
    address: String,
    log: Arc<Mutex<String>>,
}

fn eventually(what: &str, holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed().as_secs() < 120, "never: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn command(service: &str, root: &Path, device: &str) -> Command {
    let mut command = warpframe(&[service, "--listen", "127.0.0.1:0", "--log", "debug", "--device", device, "--root"]);
    command.arg(root).env_remove("WARPFRAME_TOKEN");
    command
}

impl Service {
    fn start(command: &mut Command) -> Service {
        let (mut child, log) = (command.stderr(Stdio::piped()).spawn().unwrap(), Arc::<Mutex<String>>::default());
        let (lines, written) = (BufReader::new(child.stderr.take().unwrap()).lines(), log.clone());
        std::thread::spawn(move || {
            lines.map_while(Result::ok).for_each(|line| *written.lock().unwrap() += &(line + "\n"))
        });
        let mut service = Service { process: Process(child), address: String::new(), log };
        eventually("it listens", || service.has_logged("listening on ") > 0);
        let address = service.log.lock().unwrap().split("listening on ").nth(1).unwrap().lines().next().unwrap().into();
        service.address = address;
        service
    }

    fn has_logged(&self, text: &str) -> usize {
        self.log.lock().unwrap().matches(text).count()
    }
}

/// The folder is every worker's root.
struct Cluster {
    folder: TempDir,
    workers: Vec<Service>,
}

impl Cluster {
    fn on(devices: &[&str]) -> Cluster {
        let folder = tempfile::tempdir().unwrap();
        let workers =
            devices.iter().map(|device| Service::start(&mut command("worker", folder.path(), device))).collect();
        Cluster { folder, workers }
    }

    fn addresses(&self) -> Workers {
        Workers::new(self.workers.iter().map(|worker| &worker.address))
    }

    fn db(&self) -> Db {
        coordinator(self.addresses())
    }

    /// Returns the quoted path of a file of small row groups.
    fn write(&self, name: &str, rows: &RecordBatch) -> String {
        let properties = WriterProperties::builder().set_max_row_group_row_count(Some(rows.num_rows().div_ceil(7)));
        write_parquet(&self.folder.path().join(name), rows, properties.build())
    }

    fn have_all_logged(&self, text: &str) -> bool {
        self.workers.iter().all(|worker| worker.has_logged(text) > 0)
    }
}

fn coordinator(workers: Workers) -> Db {
    let db = Db { engine: Engine::builder().device(DeviceChoice::Cpu).workers(workers).build().unwrap(), ..Db::cpu() };
    db.run(ALL_SIZES);
    db
}

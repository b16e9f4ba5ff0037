//! Runs parts of a plan on other machines, through datafusion-distributed. A rule cuts out what the workers can take
//! (`cut.rs`), and a node of the coordinator's plan stands for it (`exec.rs`).

mod codec;
mod cut;
mod exec;
mod holding;
mod scans;
mod worker;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SessionStateBuilder;
use datafusion_distributed::{ChannelResolver, GetWorkerInfoRequest};
use futures::future::join_all;
use url::Url;

use crate::error::cause;
use crate::scope::HasWorkers;
use crate::{ErrorKind, Session};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// These change what an expression gives, so the workers get the coordinator's. Each travels in a header of its name.
const SHARED_SETTINGS: [&str; 2] = ["datafusion.execution.time_zone", "datafusion.execution.enable_ansi_mode"];

pub type Channels = Arc<dyn ChannelResolver + Send + Sync>;

pub struct Cluster {
    pub workers: Vec<Url>,
    /// They must fail, and not wait, once a worker is silent.
    pub channels: Channels,
    /// How long a worker may take to say who it is.
    pub patience: Duration,
    /// Whether an error means that the worker would not have us, where others mean that it is not there.
    pub is_refusal: fn(&DataFusionError) -> bool,
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.workers).finish()
    }
}

/// Who answered a roll call.
struct Roll {
    present: Vec<Url>,
    /// The most that any of those has.
    threads: usize,
    /// What became of each of the others.
    absences: Vec<String>,
}

fn name_of(worker: &Url) -> &str {
    worker.as_str().trim_end_matches('/')
}

/// What a worker says of itself.
fn introduction() -> String {
    format!("{VERSION} {}", rayon::current_num_threads())
}

impl Cluster {
    async fn call_roll(&self, workers: &[Url]) -> Result<Roll> {
        let ask = async |worker| {
            self.channels.get_worker_client_for_url(worker).await?.get_worker_info(GetWorkerInfoRequest {}).await
        };
        let answers = join_all(workers.iter().map(|worker| tokio::time::timeout(self.patience, ask(worker)))).await;
        let mut roll = Roll { present: Vec::new(), threads: 1, absences: Vec::new() };
        for (worker, answer) in workers.iter().zip(answers) {
            let name = name_of(worker);
            match answer {
                Ok(Ok(info)) => {
                    let (version, threads) = info.version.split_once(' ').unwrap_or((&info.version, ""));
                    if version != VERSION {
                        let why = format!("worker {name} is of version '{version}', and this is Warpframe {VERSION}");
                        return Err(ErrorKind::Invalid.error(why));
                    }
                    roll.threads = roll.threads.max(threads.parse().unwrap_or(1));
                    roll.present.push(worker.clone());
                }
                Ok(Err(error)) if (self.is_refusal)(&error) => {
                    return Err(
                        ErrorKind::Denied.error(format!("worker {name} refuses: set WARPFRAME_TOKEN to its token"))
                    );
                }
                Ok(Err(error)) => {
                    roll.absences.push(format!("worker {name} cannot be reached ({})", last_cause(&error)))
                }
                Err(_) => roll.absences.push(format!("worker {name} does not answer")),
            }
        }
        Ok(roll)
    }
}

fn last_cause(error: &DataFusionError) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.last().map_or_else(|| cause(error), ToString::to_string)
}

impl Session {
    /// From now on, large jobs on Parquet files go to the cluster.
    pub fn use_cluster(&self, cluster: Cluster) {
        let shared = self.context().state_ref();
        let mut state = shared.write();
        state.config_mut().set_extension(Arc::new(HasWorkers));
        let mut rules = state.physical_optimizers().to_vec();
        rules.insert(0, Arc::new(cut::Cut(Arc::new(cluster))));
        *state = SessionStateBuilder::new_from_existing(state.clone()).with_physical_optimizer_rules(rules).build();
    }
}

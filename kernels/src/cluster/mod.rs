//! Rows on other machines. Each task of a cluster has a consecutive [`Part`] of them, and the coordinator's [`Remote`] sends
//! it commands and merges the answers. How the bytes travel is the business of a [`Link`].

mod part;
mod remote;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use part::Part;
pub use remote::Remote;

use crate::dataset::{Change, Tidying};
use crate::program::Program;
use crate::trees::{BinnedRows, TreeCommand};
use crate::{Error, Result};

/// Once it has failed, it always does.
pub trait Link: Send + Sync {
    /// Where each part is, in the order of their rows.
    fn workers(&self) -> &[String];

    /// Sends each part its message, and waits for all the answers.
    fn exchange(&self, messages: Vec<Vec<u8>>) -> Result<Vec<arrow::buffer::Buffer>>;

    fn warn(&self, warning: String);
}

/// Names one of the sets of rows that every part holds. The first is 0.
type SetId = u64;

#[derive(Serialize, Deserialize)]
enum Chore {
    Project { from: SetId, columns: Vec<usize>, into: SetId },
    Tidy(SetId, Tidying),
    Forget(SetId),
}

/// Rows are counted from the part's own first.
#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    /// Answered by a [`Status`], as is a change.
    Describe,
    Change(Change),
    /// The name of a pass's type, and the pass. Answered by its partial result.
    Pass(String, ByteBuf),
    /// Answered by the outputs in these rows, for each shard that has any.
    Fetch(Program, Vec<usize>),
    /// Answered by the outputs in one shard, if there are so many.
    Collect(Program, usize),
    Bin {
        rows: BinnedRows,
        into: SetId,
    },
    Tree(TreeCommand),
}

/// A message is the chores that have waited for it, and then perhaps a command about a set.
type Message = (Vec<Chore>, SetId, Option<Command>);

#[derive(Serialize, Deserialize)]
struct Status {
    rows: usize,
    /// For each column.
    may_have_nulls: Vec<bool>,
    is_on_gpu: bool,
}

#[derive(Serialize, Deserialize)]
enum Failure {
    /// Any machine would say the same.
    OfData(String),
    OfWorker(String),
}

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).map_err(|why| Error::Internal(format!("cannot make a message: {why}")))?;
    Ok(bytes)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    ciborium::from_reader(bytes).map_err(|why| Error::Cluster(format!("a message of the cluster is malformed: {why}")))
}

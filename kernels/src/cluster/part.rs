//! A worker's side: it holds some of the rows, and answers for them.

use std::any::type_name;
use std::collections::HashMap;

use serde::Serialize;

use super::{Chore, Command, Failure, Message, SetId, Status, decode, encode};
use crate::dataset::{Shard, Shards};
use crate::passes::{Distinct, Gram, GroupSums, LinearLoss, Lloyd, Moments, Pass, SegmentSums};
use crate::program::{Constant, Runtime};
use crate::text::Vocabulary;
use crate::trees::TreePart;
use crate::watch::Watch;
use crate::{Error, Result};

pub struct Part {
    sets: HashMap<SetId, Shards>,
    trees: HashMap<SetId, Box<dyn TreePart>>,
}

fn find<T>(sets: &mut HashMap<SetId, T>, id: SetId) -> Result<&mut T> {
    sets.get_mut(&id).ok_or_else(|| Error::Internal(format!("there is no set of rows {id}")))
}

fn success(answer: impl Serialize) -> Result<Vec<u8>> {
    encode(&Ok::<_, Failure>(answer))
}

fn status(shards: &Shards) -> Result<Vec<u8>> {
    let may_have_nulls = (0..shards.width()).map(|column| shards.may_have_nulls(column)).collect();
    success(Status { rows: shards.rows(), may_have_nulls, is_on_gpu: shards.runtime.device.is_gpu() })
}

fn run_named(name: &str, pass: &[u8], shards: &mut Shards) -> Result<Vec<u8>> {
    type Runner = fn(&[u8], &mut Shards) -> Result<Vec<u8>>;
    fn entry<P: Pass>() -> (&'static str, Runner) {
        (type_name::<P>(), |pass, shards| success(shards.run(&decode::<P>(pass)?)?))
    }
    let passes = [
        entry::<Distinct>(),
        entry::<Gram>(),
        entry::<GroupSums>(),
        entry::<LinearLoss>(),
        entry::<Lloyd>(),
        entry::<Moments>(),
        entry::<SegmentSums>(),
        entry::<Vocabulary>(),
    ];
    let known = passes.into_iter().find(|known| known.0 == name);
    known.ok_or_else(|| Error::Internal(format!("there is no pass {name}")))?.1(pass, shards)
}

fn constants(arrays: Vec<arrow::array::ArrayRef>) -> Vec<Constant> {
    arrays.into_iter().map(Constant).collect()
}

impl Part {
    pub fn new(shards: Vec<Shard>, runtime: Runtime, watch: Watch) -> Part {
        Part { sets: HashMap::from([(0, Shards::new(shards, runtime, watch))]), trees: HashMap::new() }
    }

    /// A command's failure is an answer too, since a solver may go on without what it asked for.
    pub fn answer(&mut self, message: &[u8]) -> Result<Vec<u8>> {
        let (chores, id, command): Message = decode(message)?;
        for chore in chores {
            match chore {
                Chore::Project { from, columns, into } => {
                    let projected = find(&mut self.sets, from)?.project(&columns);
                    self.sets.insert(into, projected);
                }
                Chore::Tidy(id, tidying) => find(&mut self.sets, id)?.tidy(&tidying),
                Chore::Forget(id) => drop((self.sets.remove(&id), self.trees.remove(&id))),
            }
        }
        command.map_or(Ok(Vec::new()), |command| self.obey(id, command)).or_else(|error| {
            let failure = if error.is_of_data() { Failure::OfData } else { Failure::OfWorker };
            encode(&Err::<(), _>(failure(error.to_string())))
        })
    }

    fn obey(&mut self, id: SetId, command: Command) -> Result<Vec<u8>> {
        let shards = find(&mut self.sets, id);
        match command {
            Command::Describe => status(shards?),
            Command::Change(change) => shards.and_then(|shards| shards.change(&change).and_then(|()| status(shards))),
            Command::Pass(name, pass) => run_named(&name, &pass, shards?),
            Command::Fetch(program, rows) => {
                success(Vec::from_iter(shards?.fetch(&program, &rows)?.into_iter().map(constants)))
            }
            Command::Collect(program, number) => {
                let shards = shards?;
                let values = |shard| shards.outputs(&program, shard)?.fetch(&shards.runtime.device).map(constants);
                success(shards.list.get(number).map(values).transpose()?)
            }
            Command::Bin { rows, into } => {
                self.trees.insert(into, shards?.binned(&rows)?);
                success(())
            }
            Command::Tree(command) => success(command.on(&mut **find(&mut self.trees, id)?)?),
        }
    }
}

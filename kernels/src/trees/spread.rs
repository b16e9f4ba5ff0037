//! Trees over a cluster's rows. Each part keeps its own list of rows, and tallies the bins of a level's nodes. The
//! coordinator adds the tallies up and finds the splits. The sums are integers, so the trees are one machine's.

use std::collections::HashMap;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::cpu::{self, Evidence, Histogram, Unslotted};
use super::{
    BINS, BinNode, Capacity, Level, Loss, Measures, NONE, NodeRows, OpenNode, ResidualCount, Sampling, Split, Splits,
    TreeRows, TreeStart, seed_from,
};
use crate::cluster::{Command, Remote};
use crate::program::packed;
use crate::{Error, Result};

/// A part's answer has at most about this many sums.
const MOST_TALLIED_SUMS: usize = 1 << 22;

/// For each node, and each feature that it tries, a list of the bins that have rows.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    #[serde(with = "packed")]
    pub lengths: Vec<u16>,
    #[serde(with = "packed")]
    pub bins: Vec<u8>,
    /// Each of those bins' channels.
    #[serde(with = "packed")]
    pub sums: Vec<i64>,
}

impl Tally {
    pub fn concat(mut parts: Vec<Tally>) -> Tally {
        fn joined<T: Copy>(parts: &[Tally], list: fn(&Tally) -> &[T]) -> Vec<T> {
            Vec::from_iter(parts.iter().map(list)).concat()
        }
        if parts.len() == 1 {
            return parts.remove(0);
        }
        Tally {
            lengths: joined(&parts, |own| &own.lengths),
            bins: joined(&parts, |own| &own.bins),
            sums: joined(&parts, |own| &own.sums),
        }
    }
}

/// The rows of one machine, which can also do the two halves of [`TreeRows::grow`] apart.
pub(crate) trait TreePart: TreeRows {
    fn features(&self) -> usize;

    /// Does the level's builds, and tallies its nodes.
    fn tally(&mut self, level: &Level) -> Result<Tally>;

    /// Moves the rows of the level's nodes, and sets each split's `left_rows`.
    fn divide(&mut self, level: &Level, splits: &mut [Split]) -> Result<()>;
}

#[derive(Serialize, Deserialize)]
pub(crate) enum TreeCommand {
    Advance(Vec<BinNode>, usize),
    Measure(Loss),
    Start(TreeStart),
    /// Of nodes without slots.
    Tally(Level),
    Divide(Level, Vec<Split>),
    CountResiduals(ResidualCount),
}

/// It is read as the type of its content.
#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum TreeAnswer {
    Done,
    Measures(Measures),
    Listed(usize),
    Tally(Tally),
    Counts(Vec<u64>),
}

impl TreeCommand {
    pub fn on(self, rows: &mut dyn TreePart) -> Result<TreeAnswer> {
        match self {
            TreeCommand::Advance(tree, margin) => rows.advance(&tree, margin).map(|()| TreeAnswer::Done),
            TreeCommand::Measure(loss) => rows.measure(loss).map(TreeAnswer::Measures),
            TreeCommand::Start(start) => rows.start_tree(&start).map(TreeAnswer::Listed),
            TreeCommand::Tally(level) => tally_in_waves(rows, level).map(TreeAnswer::Tally),
            TreeCommand::Divide(level, mut splits) => {
                rows.divide(&level, &mut splits)?;
                Ok(TreeAnswer::Counts(splits.iter().map(|split| split.left_rows.into()).collect()))
            }
            TreeCommand::CountResiduals(count) => rows.count_residuals(&count).map(TreeAnswer::Counts),
        }
    }
}

/// Large nodes get histograms, as many at a time as there are slots.
fn tally_in_waves(rows: &mut dyn TreePart, mut level: Level) -> Result<Tally> {
    let (capacity, mut all, mut nodes) = (rows.capacity(), Vec::new(), std::mem::take(&mut level.nodes).into_iter());
    while nodes.len() > 0 {
        (level.nodes, level.builds) = (Vec::new(), Vec::new());
        while level.builds.len() < capacity.slots
            && let Some(mut node) = nodes.next()
        {
            if node.rows.count() > capacity.few_rows_trying(node.features as usize, rows.features()) {
                node.rows.slot = level.builds.len() as u32;
                level.builds.push(node.rows);
            }
            level.nodes.push(node);
        }
        all.push(rows.tally(&level)?);
    }
    Ok(Tally::concat(all))
}

/// All parts' tallies of some nodes.
pub(super) struct Tallies {
    channels: usize,
    /// With where each list starts, and each node's first list by the node's `begin`.
    parts: Vec<(Tally, Vec<usize>, HashMap<u32, usize>)>,
}

impl Tallies {
    /// Each part's bins, with their channels.
    pub fn of(&self, node: NodeRows, attempt: usize) -> impl Iterator<Item = (usize, &[i64])> {
        let lists = self.parts.iter().filter_map(move |(tally, starts, firsts)| {
            let list = firsts.get(&node.begin)? + attempt;
            let (bins, sums) =
                (&tally.bins[starts[list]..starts[list + 1]], &tally.sums[starts[list] * self.channels..]);
            Some(bins.iter().map(|&bin| bin.into()).zip(sums.chunks(self.channels)))
        });
        lists.flatten()
    }
}

pub(super) struct SpreadRows {
    remote: Remote,
    features: usize,
    channels: usize,
    slots: Vec<Histogram>,
    /// The grower sees one list of rows. For each of its ranges that may be asked for, the range in each part's own.
    places: HashMap<[u32; 2], Vec<[u32; 2]>>,
}

fn shifted(sampling: &Option<Sampling>, first_row: usize) -> Option<Sampling> {
    sampling.clone().map(|own| Sampling { seed: seed_from(own.seed, first_row), ..own })
}

impl SpreadRows {
    pub fn new(remote: Remote, features: usize, channels: usize) -> SpreadRows {
        SpreadRows { remote, features, channels, slots: Vec::new(), places: HashMap::new() }
    }

    fn places_of(&self, node: &OpenNode) -> &[[u32; 2]] {
        &self.places[&[node.rows.begin, node.rows.end]]
    }

    /// Sends each part those of the nodes that it has rows of. Returns their numbers, with its answer.
    fn ask<T: serde::de::DeserializeOwned + Send>(
        &self,
        level: &Level,
        nodes: &[OpenNode],
        command: impl Fn(Level, &[usize]) -> TreeCommand,
    ) -> Result<Vec<(Vec<usize>, Option<T>)>> {
        let parts = nodes.first().map_or(0, |node| self.places_of(node).len());
        let mut shares = vec![(Vec::new(), Vec::new()); parts];
        for (number, node) in nodes.iter().enumerate() {
            for ((numbers, own), &[begin, end]) in
                shares.iter_mut().zip(self.places_of(node)).filter(|(_, at)| at[0] < at[1])
            {
                numbers.push(number);
                own.push(OpenNode { rows: NodeRows { begin, end, slot: NONE }, ..*node });
            }
        }
        let answers = self.remote.ask(|part, _| {
            let (numbers, nodes) = shares.get(part).filter(|share| !share.0.is_empty())?;
            let (builds, subtractions, features) = (Vec::new(), Vec::new(), level.features.clone());
            Some(Command::Tree(command(
                Level { builds, subtractions, nodes: nodes.clone(), features, ..*level },
                numbers,
            )))
        })?;
        Ok(shares.into_iter().map(|share| share.0).zip(answers).collect())
    }

    fn tally(&self, level: &Level, nodes: &[OpenNode]) -> Result<Tallies> {
        let answers =
            if nodes.is_empty() { Vec::new() } else { self.ask(level, nodes, |level, _| TreeCommand::Tally(level))? };
        let indexed = |(numbers, tally): (Vec<usize>, Option<Tally>)| {
            let (tally, mut starts, mut lists) = (tally.unwrap_or_default(), vec![0], 0);
            tally.lengths.iter().for_each(|&length| starts.push(starts[starts.len() - 1] + usize::from(length)));
            let first = |node: &OpenNode| {
                lists += node.features as usize;
                (node.rows.begin, lists - node.features as usize)
            };
            let firsts = numbers.iter().map(|&number| &nodes[number]).map(first).collect();
            match (tally.lengths.len(), tally.bins.len(), tally.sums.len()) {
                sizes if sizes == (lists, starts[lists.min(sizes.0)], sizes.1 * self.channels) => {
                    Ok((tally, starts, firsts))
                }
                _ => Err(Error::Cluster("a worker's tally is malformed".into())),
            }
        };
        Ok(Tallies { channels: self.channels, parts: answers.into_iter().map(indexed).collect::<Result<_>>()? })
    }

    /// Cuts the nodes into runs whose tallies fit in a message.
    fn runs<'a>(&self, nodes: &'a [OpenNode]) -> impl Iterator<Item = &'a [OpenNode]> + use<'a> {
        let (channels, mut sums) = (self.channels, 0);
        nodes.chunk_by(move |node, _| {
            if node.rows.slot == NONE {
                sums += node.rows.count().min(BINS) * node.features as usize * channels;
            }
            sums = if sums < MOST_TALLIED_SUMS { sums + 1 } else { 0 };
            sums > 0
        })
    }

    fn build_histograms(&mut self, level: &Level) -> Result<()> {
        let (features, pairs) = (self.features as u32, self.channels.div_ceil(2));
        let all =
            Level { features: (0..features).map(|feature| 2 * feature).collect(), nodes: Vec::new(), ..level.clone() };
        let whole =
            |&rows| OpenNode { rows: NodeRows { slot: NONE, ..rows }, first_feature: 0, features, order_channel: 1 };
        let (nodes, mut builds) = (Vec::from_iter(level.builds.iter().map(whole)), &level.builds[..]);
        for run in self.runs(&nodes) {
            let (tallies, own) = (self.tally(&all, run)?, builds.split_off(..run.len()).unwrap_or_default());
            self.slots.resize_with(
                own.iter().map(|build| build.slot as usize + 1).fold(self.slots.len(), usize::max),
                Vec::new,
            );
            let mut built =
                Vec::from_iter(own.iter().map(|build| (*build, std::mem::take(&mut self.slots[build.slot as usize]))));
            built.par_iter_mut().for_each(|(node, histogram)| {
                histogram.resize(self.features * pairs, [[0; 2]; BINS]);
                histogram.par_chunks_mut(pairs).enumerate().with_min_len(16).for_each(|(feature, sums)| {
                    sums.fill([[0; 2]; BINS]);
                    tallies.of(*node, feature).for_each(|(bin, more)| cpu::add_to_bin(sums, bin, more));
                });
            });
            built.into_iter().for_each(|(node, histogram)| self.slots[node.slot as usize] = histogram);
        }
        for pair in &level.subtractions {
            let [whole, part] = self.slots.get_disjoint_mut(pair.map(|slot| slot as usize)).expect("both were built");
            cpu::combine(whole, part, -1);
        }
        Ok(())
    }

    fn move_rows(&mut self, level: &Level, splits: &mut [Split]) -> Result<()> {
        let divide =
            |level, numbers: &[usize]| TreeCommand::Divide(level, numbers.iter().map(|&at| splits[at]).collect());
        let answers = self.ask::<Vec<u32>>(level, &level.nodes, divide)?;
        let mut lefts = vec![vec![0; answers.len()]; splits.len()];
        for (part, (numbers, counts)) in answers.into_iter().enumerate() {
            numbers
                .into_iter()
                .zip(counts.into_iter().flatten())
                .for_each(|(number, count)| lefts[number][part] = count);
        }
        let mut places = HashMap::with_capacity(2 * splits.len());
        for ((node, split), lefts) in level.nodes.iter().zip(splits).zip(lefts) {
            let (NodeRows { begin, end, .. }, own) = (node.rows, self.places_of(node));
            if split.feature == NONE {
                places.insert([begin, end], own.to_vec());
                continue;
            }
            split.left_rows = lefts.iter().sum();
            let (left, right) =
                own.iter().zip(lefts).map(|(&[from, to], left)| ([from, from + left], [from + left, to])).unzip();
            places.extend([([begin, begin + split.left_rows], left), ([begin + split.left_rows, end], right)]);
        }
        self.places = places;
        Ok(())
    }
}

impl TreeRows for SpreadRows {
    fn capacity(&self) -> Capacity {
        cpu::capacity(self.features, self.channels, self.remote.rows())
    }

    fn advance(&mut self, tree: &[BinNode], margin: usize) -> Result<()> {
        self.remote.ask_all::<()>(|_| Command::Tree(TreeCommand::Advance(tree.to_vec(), margin))).map(drop)
    }

    fn measure(&mut self, loss: Loss) -> Result<Measures> {
        let each = self.remote.ask_all(|_| Command::Tree(TreeCommand::Measure(loss)))?;
        Ok(each.iter().fold(Measures::default(), Measures::plus))
    }

    fn start_tree(&mut self, start: &TreeStart) -> Result<usize> {
        let listed = self.remote.ask::<u32>(|_, rows| {
            let own = TreeStart { sampling: shifted(&start.sampling, rows.start), ..start.clone() };
            (!rows.is_empty()).then_some(Command::Tree(TreeCommand::Start(own)))
        })?;
        let count = listed.iter().flatten().sum();
        self.places = HashMap::from([([0, count], listed.iter().map(|own| [0, own.unwrap_or(0)]).collect())]);
        Ok(count as usize)
    }

    fn grow(&mut self, level: &Level) -> Result<Splits> {
        self.build_histograms(level)?;
        let mut found = Splits { splits: Vec::new(), sums: Vec::new() };
        for nodes in self.runs(&level.nodes) {
            let tallies =
                self.tally(level, &Vec::from_iter(nodes.iter().copied().filter(|node| node.rows.slot == NONE)))?;
            let evidence =
                Evidence { channels: self.channels, slots: &self.slots, unslotted: Unslotted::Tallied(&tallies) };
            let Splits { splits, sums } = evidence.find_splits(level, nodes);
            found.splits.extend(splits);
            found.sums.extend(sums);
        }
        if level.moves_rows {
            self.move_rows(level, &mut found.splits)?;
        }
        Ok(found)
    }

    fn count_residuals(&mut self, count: &ResidualCount) -> Result<Vec<u64>> {
        let own = |first_row| ResidualCount { sampling: shifted(&count.sampling, first_row), ..count.clone() };
        let each =
            self.remote.ask_all::<Vec<u64>>(|first_row| Command::Tree(TreeCommand::CountResiduals(own(first_row))))?;
        Ok((0..count.prefixes.len() * BINS).map(|at| each.iter().filter_map(|own| own.get(at)).sum()).collect())
    }
}

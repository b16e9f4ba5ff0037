//! Grows one tree, a level at a time. It decides which nodes stay open and which get a histogram.

use std::sync::Arc;

use rand::Rng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use warpframe_kernels::program::{Branch, Forest, Test, TreeNode};
use warpframe_kernels::trees::{
    BinNode, Level, MISSING_BIN, Measures, NONE, NodeRows, OpenNode, Split, SplitRule, TreeRows,
};
use warpframe_kernels::watch::Watch;

use super::rows::Splittable;
use crate::{Error, Result};

/// The sizes of all rows' gradients add up to about this many units. That leaves each row the digits
/// of a Float32, and makes 32-bit partial sums overflow only a few thousand times.
const TOTAL_UNITS: f64 = (1u64 << 44) as f64;
const LEAST_UNITS_PER_ROW: f64 = (1 << 18) as f64;
/// A gain below this share of the node's own score is rounding.
pub(super) const NOISE: f64 = 1e-13;

/// The power of two that turns numbers whose sizes add up to `total` into integers.
pub(super) fn scale_for(total: f64, rows: usize) -> f64 {
    let units = TOTAL_UNITS.max(LEAST_UNITS_PER_ROW * rows as f64);
    // The devices' totals differ in their last bits, and those of plain counts are powers of two.
    if total > 0.0 { (units / total * 1.000_123).log2().floor().min(300.0).exp2() } else { 1.0 }
}

pub(super) fn scales(measures: &Measures, rows: usize) -> [f64; 2] {
    [measures.gradient_size, measures.hessian].map(|total| scale_for(total, rows))
}

pub(super) struct Grower {
    pub features: Arc<Splittable>,
    pub channels: usize,
    pub most_depth: usize,
    pub least_rows_to_split: usize,
    /// How many features a tree, each of its levels, and each of their nodes may try.
    pub tried: [usize; 3],
    /// Whether a node that none of its features splits goes on to try all of them.
    pub persists: bool,
    /// Whether the channels count classes, so that a node of one class is done.
    pub has_classes: bool,
    pub random: ChaCha8Rng,
    pub watch: Watch,
}

pub(super) struct Tree {
    pub nodes: Vec<BinNode>,
    /// In the units of the sums.
    gains: Vec<f64>,
    /// Each node's channels.
    sums: Vec<i64>,
    channels: usize,
    pub leaves: usize,
}

#[derive(Clone, Copy)]
struct Open {
    id: usize,
    depth: usize,
    rows: NodeRows,
    tries_all: bool,
}

/// Two children, of which the larger could use a histogram.
struct Siblings {
    parent_slot: u32,
    larger: usize,
    /// Its rows, and its place among the open nodes if it is one.
    smaller: (NodeRows, Option<usize>),
}

impl Tree {
    pub fn sums(&self, id: usize) -> &[i64] {
        &self.sums[id * self.channels..][..self.channels]
    }

    /// `gain_unit` and `cover_unit` are what one unit of the gains and of the weights is worth.
    pub fn add_to<'a>(
        &self,
        forest: &mut Forest,
        group: usize,
        features: &Splittable,
        [gain_unit, cover_unit]: [f64; 2],
        leaf: impl Fn(usize) -> TreeNode<'a>,
    ) -> Result<()> {
        let node = |id: usize| {
            let (BinNode { feature, left, left_bins, .. }, cover) =
                (self.nodes[id], (self.sums(id)[0] as f64 * cover_unit) as f32);
            if left == 0 {
                return Ok((leaf(id), cover));
            }
            let (feature, goes_left) = (feature as usize, |bin: usize| left_bins[bin / 32] >> (bin % 32) & 1 == 1);
            let (cuts, missing_goes_left) = (&features.cuts[feature], goes_left(MISSING_BIN));
            let last_left =
                left_bins.iter().map(|word| word.count_ones() as usize).sum::<usize>() - usize::from(missing_goes_left);
            let test = match features.is_categorical[feature] {
                true => Test::Among((0..=cuts.len()).filter(|&code| goes_left(code)).map(|code| code as u32).collect()),
                false => Test::AtMost(cuts.get(last_left - 1).copied().unwrap_or(f64::MAX)),
            };
            let (children, gain) = ([left as usize, left as usize + 1], (self.gains[id] * gain_unit) as f32);
            Ok((TreeNode::Branch(Branch { feature, test, missing_goes_left, children, gain }), cover))
        };
        forest.add_tree(group, self.nodes.len(), node).map_err(Error::Invalid)
    }

    /// Each feature's total gain, in the units of the sums.
    pub fn gains(&self, features: usize) -> Vec<f64> {
        let mut totals = vec![0.0; features];
        self.nodes.iter().zip(&self.gains).for_each(|(node, gain)| totals[node.feature as usize] += gain.max(0.0));
        totals
    }
}

impl Grower {
    fn can_split(&self, sums: &[i64], rule: &SplitRule) -> bool {
        let is_pure = || sums[1..].iter().all(|&sum| sum == 0 || sum.abs() == sums[0]);
        sums[0] as f64 >= 2.0 * rule.least_weight && !(self.has_classes && is_pure())
    }

    /// Keeps `count` of the features, in their order.
    fn some_of(&mut self, features: &[u32], count: usize) -> Vec<u32> {
        let mut features = features.to_vec();
        if count < features.len() {
            features = features.partial_shuffle(&mut self.random, count).0.to_vec();
            features.sort_unstable();
        }
        features
    }

    /// The tree's list of rows has been made, and has `count` of them.
    pub fn grow(&mut self, rows: &mut dyn TreeRows, count: usize, rule: SplitRule) -> Result<Tree> {
        let all: Vec<u32> =
            (0..).zip(&self.features.is_categorical).map(|(feature, &is)| 2 * feature + u32::from(is)).collect();
        let (of_tree, capacity, channels) = (self.some_of(&all, self.tried[0]), rows.capacity(), self.channels);
        let few_rows = capacity.few_rows_trying(self.tried[2], all.len());
        let mut free: Vec<u32> = (0..capacity.slots as u32).rev().collect();
        let root = NodeRows { begin: 0, end: count as u32, slot: free.pop_if(|_| count > few_rows).unwrap_or(NONE) };
        let mut tree =
            Tree { nodes: vec![BinNode::default()], gains: vec![0.0], sums: vec![0; channels], channels, leaves: 0 };
        let mut open = vec![Open { id: 0, depth: 0, rows: root, tries_all: false }];
        let builds = Vec::from_iter(Some(root).filter(|root| root.slot != NONE));
        let mut level =
            Level { builds, subtractions: Vec::new(), nodes: Vec::new(), features: Vec::new(), rule, moves_rows: true };
        while !open.is_empty() {
            self.watch.check()?;
            level.features = self.some_of(&of_tree, self.tried[1]);
            let (width, tried) = (level.features.len() as u32, self.tried[2] as u32);
            // Each node tries a stretch of one shuffled list.
            if tried < width {
                level.features.shuffle(&mut self.random);
            }
            let describe = |node: &Open| OpenNode {
                rows: node.rows,
                first_feature: if tried < width { self.random.random_range(0..width) } else { 0 },
                features: if node.tries_all { width } else { tried },
                order_channel: (1..channels).rev().max_by_key(|&channel| tree.sums(node.id)[channel]).unwrap_or(1)
                    as u32,
            };
            level.nodes = open.iter().map(describe).collect();
            level.moves_rows = open.iter().any(|node| node.depth + 1 < self.most_depth);
            let found = rows.grow(&level)?;

            let (mut next, mut pairs) = (Vec::new(), Vec::new());
            for ((node, split), sums) in open.into_iter().zip(found.splits).zip(found.sums.chunks(2 * channels)) {
                let (lefts, totals) = sums.split_at(channels);
                tree.sums[node.id * channels..][..channels].copy_from_slice(totals);
                let is_splittable = node.rows.count() >= self.least_rows_to_split && self.can_split(totals, &rule);
                if split.feature != NONE && is_splittable {
                    let children = self.add_children(&mut tree, &node, &split, lefts, &rule);
                    let mut places = [None; 2];
                    for (place, (child, is_open)) in places.iter_mut().zip(children) {
                        *place = is_open.then_some(next.len());
                        next.extend(is_open.then_some(child));
                    }
                    let larger = usize::from(children[1].0.rows.count() > children[0].0.rows.count());
                    if let Some(place) = places[larger].filter(|&place| next[place].rows.count() > few_rows) {
                        pairs.push(Siblings {
                            parent_slot: node.rows.slot,
                            larger: place,
                            smaller: (children[1 - larger].0.rows, places[1 - larger]),
                        });
                        continue;
                    }
                } else if is_splittable && self.persists && !node.tries_all && tried < width {
                    next.push(Open { tries_all: true, ..node });
                    continue;
                }
                free.extend(Some(node.rows.slot).filter(|&slot| slot != NONE));
            }
            plan_histograms(&mut level, &mut next, pairs, &mut free, few_rows);
            open = next;
        }
        for leaf in tree.nodes.iter_mut().filter(|node| node.left == 0) {
            (leaf.leaf, tree.leaves) = (tree.leaves as u32, tree.leaves + 1);
        }
        Ok(tree)
    }

    /// Returns each child, and whether it may be split in turn.
    fn add_children(
        &self,
        tree: &mut Tree,
        parent: &Open,
        split: &Split,
        lefts: &[i64],
        rule: &SplitRule,
    ) -> [(Open, bool); 2] {
        let (left, NodeRows { begin, end, .. }) = (tree.nodes.len(), parent.rows);
        tree.nodes[parent.id] =
            BinNode { feature: split.feature, left: left as u32, left_bins: split.left_bins, ..BinNode::default() };
        tree.gains[parent.id] = split.gain;
        tree.nodes.extend([BinNode::default(); 2]);
        tree.gains.extend([0.0; 2]);
        tree.sums.extend(lefts);
        (0..tree.channels).for_each(|channel| tree.sums.push(tree.sums(parent.id)[channel] - lefts[channel]));
        [(left, begin, begin + split.left_rows), (left + 1, begin + split.left_rows, end)].map(|(id, begin, end)| {
            let child =
                Open { id, depth: parent.depth + 1, rows: NodeRows { begin, end, slot: NONE }, tries_all: false };
            (
                child,
                child.depth < self.most_depth
                    && child.rows.count() >= self.least_rows_to_split
                    && self.can_split(tree.sums(id), rule),
            )
        })
    }
}

/// Only the smaller child is counted where its parent has a histogram, which then becomes the larger
/// one's. When slots run out, the largest nodes get them.
fn plan_histograms(
    level: &mut Level,
    open: &mut [Open],
    mut pairs: Vec<Siblings>,
    free: &mut Vec<u32>,
    few_rows: usize,
) {
    level.builds.clear();
    level.subtractions.clear();
    pairs.sort_by_key(|pair| std::cmp::Reverse(pair.smaller.0.count()));
    let mut lent = Vec::new();
    for Siblings { parent_slot, larger, smaller: (rows, place) } in pairs {
        let Some(larger_slot) = Some(parent_slot).filter(|&slot| slot != NONE).or_else(|| free.pop()) else { continue };
        open[larger].rows.slot = larger_slot;
        let smaller_slot = free.pop_if(|_| parent_slot != NONE || (place.is_some() && rows.count() > few_rows));
        if let Some(slot) = smaller_slot {
            level.builds.push(NodeRows { slot, ..rows });
            match place {
                Some(place) => open[place].rows.slot = slot,
                None => lent.push(slot),
            }
        }
        match smaller_slot.filter(|_| parent_slot != NONE) {
            Some(slot) => level.subtractions.push([larger_slot, slot]),
            None => level.builds.push(open[larger].rows),
        }
    }
    free.extend(lent);
}

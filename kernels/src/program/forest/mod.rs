//! Decision trees whose leaves add up, as one operation of a row program. Boosted models, forests
//! and imported models are all this.

mod predict;
mod shap;
mod shap_steps;

use std::collections::VecDeque;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

pub use shap::Explanation;

use super::stored::packed;

pub const MOST_TREE_DEPTH: usize = 1000;
const MOST_FEATURES: usize = 1 << 20;
const MOST_CATEGORY: u32 = 1 << 24;

/// The low bits of a node's test. The rest is its feature.
const MISSING_GOES_RIGHT: u32 = 1;
const IS_CATEGORICAL: u32 = 2;
const FLAG_BITS: u32 = 2;

/// Which rows go left.
#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    AtMost(f64),
    /// Those whose value, without its fraction, is one of these.
    Among(Vec<u32>),
}

#[derive(Clone, Debug)]
pub struct Branch {
    pub feature: usize,
    pub test: Test,
    pub missing_goes_left: bool,
    pub children: [usize; 2],
    pub gain: f32,
}

#[derive(Clone, Debug)]
pub enum TreeNode<'a> {
    Branch(Branch),
    Leaf(f64),
    /// In a forest whose leaves are wider than 1.
    Leaves(&'a [f32]),
}

/// Its inputs are floats with NaN for what is missing. It has an output for each value of each
/// group's leaves: a base, plus the sum over the group's trees divided by the divisor.
#[derive(Default, Serialize, Deserialize)]
pub struct Forest {
    pub features: usize,
    pub leaf_width: usize,
    /// The roots of each group's trees.
    pub groups: Vec<Vec<u32>>,
    pub bases: Vec<f64>,
    pub divisor: f64,
    #[serde(with = "packed")]
    tests: Vec<u32>,
    /// A node's left child, which its right one follows. 0 for a leaf.
    #[serde(with = "packed")]
    lefts: Vec<u32>,
    /// A threshold or a leaf's value; or else where the node's entry in `sets` or `leaves` starts.
    #[serde(with = "packed")]
    values: Vec<f64>,
    /// How much of the training data reached each node.
    #[serde(with = "packed")]
    covers: Vec<f32>,
    #[serde(with = "packed")]
    gains: Vec<f32>,
    /// For each set of categories, its number of words and then its bits.
    #[serde(with = "packed")]
    sets: Vec<u32>,
    #[serde(with = "packed")]
    leaves: Vec<f32>,
    #[serde(skip)]
    compiled: predict::Compiled,
    #[serde(skip)]
    shape: OnceLock<shap_steps::Shape>,
}

impl std::fmt::Debug for Forest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} trees", self.trees())
    }
}

/// The greatest Float32 that is not above `value`.
pub fn single_below(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) > value { nearest.next_down() } else { nearest }
}

#[inline(always)]
fn is_in_set(sets: &[u32], start: usize, value: f64) -> bool {
    let word = value as usize / 32;
    value >= 0.0 && word < sets[start] as usize && sets[start + 1 + word] >> (value as usize % 32) & 1 == 1
}

impl Forest {
    pub fn new(features: usize, leaf_width: usize, bases: Vec<f64>) -> Forest {
        Forest {
            features,
            leaf_width,
            groups: vec![Vec::new(); bases.len() / leaf_width],
            bases,
            divisor: 1.0,
            ..Forest::default()
        }
    }

    /// Adds a tree of `count` nodes, of which 0 is the root. `node` gives each one and its cover.
    /// Fails if they are no tree.
    pub fn add_tree<'a>(
        &mut self,
        group: usize,
        count: usize,
        mut node: impl FnMut(usize) -> Result<(TreeNode<'a>, f32), String>,
    ) -> Result<(), String> {
        if self.tests.len() + count > u32::MAX as usize {
            return Err(format!("a model may have {} nodes", u32::MAX));
        }
        self.groups.get_mut(group).ok_or("a tree is for a class that the model lacks")?.push(self.tests.len() as u32);
        let (mut waiting, mut seen) = (VecDeque::from([0]), vec![false; count]);
        while let Some(id) = waiting.pop_front() {
            if std::mem::replace(seen.get_mut(id).ok_or("a tree refers to a node that it lacks")?, true) {
                return Err("a tree reaches one of its nodes twice".into());
            }
            let (found, cover) = node(id)?;
            let (test, left, value, gain) = match found {
                TreeNode::Leaf(value) => (0, 0, value, 0.0),
                TreeNode::Leaves(values) => {
                    self.leaves.extend(values);
                    (0, 0, (self.leaves.len() - values.len()) as f64, 0.0)
                }
                TreeNode::Branch(Branch { feature, .. }) if feature >= self.features.min(MOST_FEATURES) => {
                    return Err(format!("a tree tests feature {feature}, and there are {}", self.features));
                }
                TreeNode::Branch(Branch { feature, test, missing_goes_left, children, gain }) => {
                    let left = self.tests.len() + waiting.len() + 1;
                    waiting.extend(children);
                    let (kind, value) = match test {
                        Test::AtMost(threshold) => (0, threshold.clamp(f64::MIN, f64::MAX)),
                        Test::Among(categories) => (IS_CATEGORICAL, self.add_set(&categories)? as f64),
                    };
                    ((feature as u32) << FLAG_BITS | kind | u32::from(!missing_goes_left), left as u32, value, gain)
                }
            };
            self.tests.push(test);
            self.lefts.push(left);
            self.values.push(value);
            self.covers.push(cover);
            self.gains.push(gain);
        }
        Ok(())
    }

    fn add_set(&mut self, categories: &[u32]) -> Result<usize, String> {
        let (start, last) = (self.sets.len(), categories.iter().copied().max().unwrap_or(0));
        if last >= MOST_CATEGORY || start > i32::MAX as usize / 4 {
            return Err(format!("a category's code, {last}, is too large"));
        }
        self.sets.push(last / 32 + 1);
        self.sets.resize(start + 2 + last as usize / 32, 0);
        categories.iter().for_each(|&category| self.sets[start + 1 + category as usize / 32] |= 1 << (category % 32));
        Ok(start)
    }

    pub fn trees(&self) -> usize {
        self.groups.iter().map(Vec::len).sum()
    }

    pub fn nodes(&self) -> usize {
        self.tests.len()
    }

    /// A node, with its children's numbers in this forest, and its cover.
    pub fn node(&self, id: usize) -> (TreeNode<'_>, f32) {
        let (test, left, value) = (self.tests[id], self.lefts[id] as usize, self.values[id]);
        let set =
            || (0..32 * self.sets[value as usize]).filter(|&code| is_in_set(&self.sets, value as usize, code.into()));
        let node = match left {
            0 if self.leaf_width == 1 => TreeNode::Leaf(value),
            0 => TreeNode::Leaves(&self.leaves[value as usize..][..self.leaf_width]),
            _ => TreeNode::Branch(Branch {
                feature: (test >> FLAG_BITS) as usize,
                test: if test & IS_CATEGORICAL == 0 { Test::AtMost(value) } else { Test::Among(set().collect()) },
                missing_goes_left: test & MISSING_GOES_RIGHT == 0,
                children: [left, left + 1],
                gain: self.gains[id],
            }),
        };
        (node, self.covers[id])
    }

    fn leaf_value(&self, id: usize, position: usize) -> f64 {
        if self.leaf_width == 1 { self.values[id] } else { self.leaves[self.values[id] as usize + position].into() }
    }

    /// Says what is wrong, if anything is. The kernels follow these numbers unchecked.
    pub fn check(&self) -> Result<(), String> {
        let count = self.tests.len();
        let lengths = [self.lefts.len(), self.values.len(), self.covers.len(), self.gains.len()];
        let is_whole = lengths == [count; 4]
            && (1..=MOST_FEATURES).contains(&self.features)
            && !self.bases.is_empty()
            && self.groups.len().checked_mul(self.leaf_width) == Some(self.bases.len());
        if !is_whole || self.divisor.is_nan() || self.divisor < 1.0 {
            return Err("its trees' tables do not agree".into());
        }
        // 0 for a node that nothing has reached.
        let mut depths = vec![0; count];
        let reach = |depths: &mut [u16], id: usize, depth: u16| {
            depths.get_mut(id).is_some_and(|own| std::mem::replace(own, depth) == 0)
        };
        let mut is_sound = self.groups.iter().flatten().all(|&root| reach(&mut depths, root as usize, 1));
        for id in 0..count {
            let (test, left, value, depth) = (self.tests[id], self.lefts[id] as usize, self.values[id], depths[id]);
            if usize::from(depth) > MOST_TREE_DEPTH + 1 {
                return Err(format!("a tree is deeper than {MOST_TREE_DEPTH}"));
            } else if !value.is_finite() || (id == 0 && self.bases.iter().any(|base| !base.is_finite())) {
                return Err("a threshold, a leaf or a base score is not a finite number".into());
            }
            let ends_by =
                |length: usize, limit: usize| value >= 0.0 && (value as usize).saturating_add(length) <= limit;
            let has_set =
                || self.sets.get(value as usize).is_some_and(|&words| ends_by(1 + words as usize, self.sets.len()));
            is_sound &= depth > 0
                && match left {
                    0 => test == 0 && (self.leaf_width == 1 || ends_by(self.leaf_width, self.leaves.len())),
                    _ => {
                        left > id
                            && [left, left + 1].into_iter().all(|child| reach(&mut depths, child, depth + 1))
                            && ((test >> FLAG_BITS) as usize) < self.features
                            && (test & IS_CATEGORICAL == 0 || has_set())
                    }
                };
        }
        is_sound.then_some(()).ok_or("its nodes are no trees".into())
    }
}

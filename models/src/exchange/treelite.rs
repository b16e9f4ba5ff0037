//! Reads version 4 of the format that Treelite's `Model.serialize` writes. It is the way in for
//! scikit-learn's forests, whose own files are pickles.

use arrow::datatypes::DataType;
use warpframe_kernels::program::{Branch, Forest, Test, TreeNode};

use super::foreign::{Encoding, Foreign, check_size};
use super::{Parsed, unsupported};
use crate::algorithms::trees::link::Link;

const VERSION: i32 = 4;
const FLOAT32: u8 = 2;
const FLOAT64: u8 = 3;
const BINARY_CLASSIFIER: u8 = 0;
const MULTICLASS_CLASSIFIER: u8 = 2;
const ISOLATION_FOREST: u8 = 4;
const LEAF: u8 = 0;
const NUMERICAL: u8 = 1;
/// The comparisons that send a row left.
const LESS: u8 = 2;
const AT_MOST: u8 = 3;
/// In the place of a tree's class.
const ALL_CLASSES: i32 = -1;

/// Little-endian numbers. An array follows its length.
struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn bytes(&mut self, count: u64, size: u64) -> Parsed<&[u8]> {
        let length = count.checked_mul(size).and_then(|length| usize::try_from(length).ok());
        length.and_then(|length| self.0.split_off(..length)).ok_or("it ends too soon".into())
    }

    fn one<T, const SIZE: usize>(&mut self, decode: fn([u8; SIZE]) -> T) -> Parsed<T> {
        Ok(decode(self.bytes(1, SIZE as u64)?.as_chunks().0[0]))
    }

    fn array<T, const SIZE: usize>(&mut self, decode: fn([u8; SIZE]) -> T) -> Parsed<Vec<T>> {
        let count = self.one(u64::from_le_bytes)?;
        Ok(self.bytes(count, SIZE as u64)?.as_chunks().0.iter().copied().map(decode).collect())
    }

    fn flags(&mut self) -> Parsed<Vec<u8>> {
        self.array(u8::from_le_bytes)
    }

    fn integers(&mut self) -> Parsed<Vec<i32>> {
        self.array(i32::from_le_bytes)
    }

    fn floats(&mut self, real: u8) -> Parsed<Vec<f64>> {
        if real == FLOAT32 {
            self.array(|bytes| f32::from_le_bytes(bytes).into())
        } else {
            self.array(f64::from_le_bytes)
        }
    }

    /// Where each node's part of some array begins and ends.
    fn ranges(&mut self) -> Parsed<Vec<std::ops::Range<usize>>> {
        let (begins, ends) = (self.array(u64::from_le_bytes)?, self.array(u64::from_le_bytes)?);
        Ok(begins.into_iter().zip(ends).map(|(begin, end)| begin as usize..end as usize).collect())
    }

    /// A value for each node, or 0 where a flag says that there is none.
    fn statistics(&mut self, decode: fn([u8; 8]) -> f64) -> Parsed<Vec<f32>> {
        let (values, present) = (self.array(decode)?, self.flags()?);
        Ok(values
            .into_iter()
            .zip(present)
            .map(|(value, present)| if present == 0 { 0.0 } else { value as f32 })
            .collect())
    }

    /// What later minor versions add: each a name, then its items' size and number, then the items.
    fn skip_optional_fields(&mut self) -> Parsed<()> {
        for _ in 0..self.one(i32::from_le_bytes)? {
            self.flags()?;
            let (size, count) = (self.one(u64::from_le_bytes)?, self.one(u64::from_le_bytes)?);
            self.bytes(count, size)?;
        }
        Ok(())
    }
}

/// Adds the next tree. `class` picks one value from leaves that have several.
fn add_tree(input: &mut Input, forest: &mut Forest, group: usize, real: u8, class: Option<usize>) -> Parsed<()> {
    input.bytes(1, 5)?;
    let (kinds, lefts, rights, features, missing_go_left) =
        (input.flags()?, input.integers()?, input.integers()?, input.integers()?, input.flags()?);
    let (values, thresholds, comparisons, lists_go_right) =
        (input.floats(real)?, input.floats(real)?, input.flags()?, input.flags()?);
    let (vectors, vector_ranges) = (input.floats(real)?, input.ranges()?);
    let (categories, category_ranges) = (input.array(u32::from_le_bytes)?, input.ranges()?);
    let counts = input.statistics(|bytes| u64::from_le_bytes(bytes) as f64)?;
    let (weights, gains) = (input.statistics(f64::from_le_bytes)?, input.statistics(f64::from_le_bytes)?);
    input.skip_optional_fields()?;
    input.skip_optional_fields()?;

    let (singles, width): (Vec<f32>, _) = (vectors.iter().map(|&value| value as f32).collect(), forest.leaf_width);
    let covers = if weights.first().is_some_and(|&root| root > 0.0) { weights } else { counts };
    let node = |id: usize| {
        let vector = vector_ranges.get(id).cloned().unwrap_or_default();
        if kinds[id] == LEAF {
            return match class {
                _ if width > 1 => singles.get(vector).filter(|values| values.len() == width).map(TreeNode::Leaves),
                Some(class) => vectors.get(vector)?.get(class).copied().map(TreeNode::Leaf),
                None => vectors.get(vector)?.first().or(values.get(id)).copied().map(TreeNode::Leaf),
            };
        }
        let [left, right, feature] =
            [&lefts, &rights, &features].map(|numbers| usize::try_from(*numbers.get(id)?).ok());
        let (test, is_turned) = match (kinds[id], *comparisons.get(id)?) {
            (NUMERICAL, AT_MOST) => (Test::AtMost(*thresholds.get(id)?), false),
            (NUMERICAL, LESS) => (Test::AtMost(thresholds.get(id)?.next_down()), false),
            (NUMERICAL, _) => return None,
            _ => {
                (Test::Among(categories.get(category_ranges.get(id)?.clone())?.to_vec()), *lists_go_right.get(id)? != 0)
            }
        };
        Some(TreeNode::Branch(Branch {
            feature: feature?,
            test,
            missing_goes_left: (*missing_go_left.get(id)? != 0) != is_turned,
            children: if is_turned { [right?, left?] } else { [left?, right?] },
            gain: gains.get(id).copied().unwrap_or(0.0),
        }))
    };
    let malformed = |id| format!("node {id} of a tree is malformed, or compares by other than < or <=");
    forest.add_tree(group, kinds.len(), |id| {
        Ok((node(id).ok_or_else(|| malformed(id))?, covers.get(id).copied().unwrap_or(0.0)))
    })
}

pub(super) fn read(bytes: &[u8]) -> Parsed<Foreign> {
    let input = &mut Input(bytes);
    let version = input.one(i32::from_le_bytes)?;
    if version != VERSION {
        return unsupported(format!("version {version} of Treelite's format"));
    }
    input.bytes(2, 4)?;
    let ([real, leaf_real], trees) = (input.one(|types: [u8; 2]| types)?, input.one(u64::from_le_bytes)?);
    if real != leaf_real || !matches!(real, FLOAT32 | FLOAT64) {
        return unsupported("a model whose thresholds and leaves are not floats of one type");
    }
    let (features, [task, is_averaged]) = (input.one(u32::from_le_bytes)? as usize, input.one(|flags: [u8; 2]| flags)?);
    let (_targets, classes, _leaf_shape) = (input.one(i32::from_le_bytes)?, input.integers()?, input.integers()?);
    let (_target_of_trees, class_of_trees) = (input.integers()?, input.integers()?);
    let objective = String::from_utf8_lossy(&input.flags()?).into_owned();
    let (slope, usual) = (f64::from(input.one(f32::from_le_bytes)?), f64::from(input.one(f32::from_le_bytes)?));
    let (mut bases, attributes) = (input.floats(FLOAT64)?, input.flags()?);
    input.skip_optional_fields()?;
    let [classes] = classes[..] else { return unsupported("a model of several targets") };
    check_size(features, classes as usize)?;
    if bases.len() != classes as usize || class_of_trees.len() as u64 != trees {
        return Err("its header disagrees with itself".into());
    }

    let has_vectors = classes > 1 && class_of_trees.first() == Some(&ALL_CLASSES);
    let link = match (objective.as_str(), task) {
        ("identity" | "identity_multiclass", MULTICLASS_CLASSIFIER) if has_vectors && classes > 2 => Link::Shares,
        ("identity" | "identity_multiclass", MULTICLASS_CLASSIFIER) if has_vectors => Link::Share { positive: 1 },
        ("identity", BINARY_CLASSIFIER) => Link::Share { positive: 1 },
        ("sigmoid", BINARY_CLASSIFIER) => Link::Logistic { positive: 1, slope },
        ("softmax", _) => Link::Softmax,
        ("exponential_standard_ratio", ISOLATION_FOREST) if usual > 0.0 => {
            let attributes: serde_json::Value = serde_json::from_slice(&attributes).unwrap_or_default();
            Link::Isolation { usual, offset: attributes["sklearn_iforest_offset"].as_f64().unwrap_or(-0.5) }
        }
        ("identity", _) => Link::Identity,
        ("exponential", _) => Link::Exponential,
        ("sigmoid", _) if slope == 1.0 => Link::Probability,
        (other, _) => return unsupported(format!("Treelite's postprocessor {other}")),
    };
    // Of two shares, the second says it all.
    let class = (has_vectors && link == Link::Share { positive: 1 }).then(|| bases.drain(..1).len());
    let mut forest = Forest::new(features, if has_vectors { bases.len() } else { 1 }, bases);
    for &of_tree in &class_of_trees {
        let group = if has_vectors && of_tree == ALL_CLASSES { 0 } else { of_tree as usize };
        add_tree(input, &mut forest, group, real, class)?;
    }
    if is_averaged != 0 {
        forest.divisor = forest.groups[0].len().max(1) as f64;
    }
    if !input.0.is_empty()
        || (is_averaged != 0 && forest.groups.iter().any(|roots| roots.len() != forest.groups[0].len()))
    {
        return Err("its trees are not those that its header announces".into());
    }
    // scikit-learn's forests round their inputs to Float32, though their thresholds are Float64.
    let real = if real == FLOAT32 || is_averaged != 0 { DataType::Float32 } else { DataType::Float64 };
    Ok(Foreign {
        library: "treelite",
        objective,
        names: Vec::new(),
        encodings: vec![Encoding::Number; features],
        real,
        forest,
        link,
    })
}

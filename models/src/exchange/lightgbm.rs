//! Reads the text that LightGBM's `save_model` writes.

use std::collections::HashMap;
use std::str::FromStr;

use arrow::datatypes::DataType;
use serde_json::Value;
use warpframe_kernels::program::{Branch, Forest, Test, TreeNode};

use super::foreign::{Encoding, Foreign, check_size};
use super::{Parsed, unsupported};
use crate::algorithms::trees::link::Link;

/// The bits of a node's `decision_type`. Above them is what counts as missing.
const IS_CATEGORICAL: u8 = 1;
const MISSING_GOES_LEFT: u8 = 2;
const NOTHING_IS_MISSING: u8 = 0;
const ZERO_IS_MISSING: u8 = 1;

/// Lines of `key=value`: the header, or one tree.
struct Section<'a>(HashMap<&'a str, &'a str>);

impl<'a> Section<'a> {
    fn new(text: &'a str) -> Section<'a> {
        Section(text.lines().map(|line| line.split_once('=').unwrap_or((line, ""))).collect())
    }

    fn list<T: FromStr>(&self, key: &str) -> Parsed<Vec<T>> {
        let items = self.0.get(key).into_iter().flat_map(|text| text.split(' ')).filter(|item| !item.is_empty());
        items.map(|item| item.parse().map_err(|_| format!("its {key} is malformed"))).collect()
    }

    fn count(&self, key: &str) -> Parsed<usize> {
        self.list(key)?.pop().ok_or(format!("it lacks {key}"))
    }
}

struct Tree {
    features: Vec<usize>,
    gains: Vec<f32>,
    thresholds: Vec<f64>,
    decisions: Vec<u8>,
    /// A leaf is the complement of its number.
    children: [Vec<i32>; 2],
    leaves: Vec<f64>,
    /// Those of the branches, and then those of the leaves.
    counts: Vec<f32>,
    set_starts: Vec<usize>,
    sets: Vec<u32>,
}

impl Tree {
    fn new(text: &str) -> Parsed<Tree> {
        let section = Section::new(text);
        if section.list::<u8>("is_linear")? == [1] {
            return unsupported("linear_tree");
        }
        Ok(Tree {
            features: section.list("split_feature")?,
            gains: section.list("split_gain")?,
            thresholds: section.list("threshold")?,
            decisions: section.list("decision_type")?,
            children: [section.list("left_child")?, section.list("right_child")?],
            leaves: section.list("leaf_value")?,
            counts: [section.list("internal_count")?, section.list("leaf_count")?].concat(),
            set_starts: section.list("cat_boundaries")?,
            sets: section.list("cat_threshold")?,
        })
    }

    fn node(&self, id: usize, encodings: &[Encoding]) -> Option<(TreeNode<'static>, f32)> {
        let (branches, cover) = (self.features.len(), self.counts.get(id).copied().unwrap_or(0.0));
        if let Some(leaf) = id.checked_sub(branches) {
            return Some((TreeNode::Leaf(*self.leaves.get(leaf)?), cover));
        }
        let child = |side: usize| match *self.children[side].get(id)? {
            leaf if leaf < 0 => Some(branches + !leaf as usize),
            branch => Some(branch as usize).filter(|&branch| branch < branches),
        };
        let (feature, decision, threshold) = (self.features[id], *self.decisions.get(id)?, *self.thresholds.get(id)?);
        let (test, missing_goes_left) = if decision & IS_CATEGORICAL != 0 {
            let &[start, end] = self.set_starts.get(threshold as usize..)?.first_chunk()?;
            let words = self.sets.get(start..end)?;
            let codes = (0..32 * words.len()).filter(|code| words[code / 32] >> (code % 32) & 1 == 1);
            (Test::Among(encodings.get(feature)?.recoded(codes.map(|code| code as u32).collect())), false)
        } else if decision >> 2 == NOTHING_IS_MISSING {
            // It reads NaN as 0.
            (Test::AtMost(threshold), 0.0 <= threshold)
        } else {
            (Test::AtMost(threshold), decision & MISSING_GOES_LEFT != 0)
        };
        let gain = self.gains.get(id).copied().unwrap_or(0.0);
        Some((
            TreeNode::Branch(Branch { feature, test, missing_goes_left, children: [child(0)?, child(1)?], gain }),
            cover,
        ))
    }
}

fn link_of(objective: &str) -> Parsed<Link> {
    let words: Vec<&str> = objective.split(' ').collect();
    let slope = words
        .iter()
        .find_map(|word| word.strip_prefix("sigmoid:")?.parse().ok())
        .filter(|slope: &f64| slope.is_finite());
    Ok(match words[0] {
        _ if words.contains(&"sqrt") => return unsupported("LightGBM's reg_sqrt"),
        "regression" | "regression_l1" | "huber" | "fair" | "quantile" | "mape" | "lambdarank" | "rank_xendcg" => {
            Link::Identity
        }
        "poisson" | "gamma" | "tweedie" => Link::Exponential,
        "cross_entropy" => Link::Probability,
        "binary" => Link::Logistic { positive: 1, slope: slope.ok_or("its sigmoid is malformed")? },
        "multiclass" => Link::Softmax,
        "" | "custom" => Link::Identity,
        other => return unsupported(format!("LightGBM's objective {other}")),
    })
}

/// Python's LightGBM lists the categories of a data frame's columns, in their order but without their names.
fn categories(header: &Section, footer: &str, encodings: &mut [Encoding]) -> Parsed<()> {
    let line = |prefix: &str| footer.lines().find_map(|line| line.strip_prefix(prefix));
    let lists: Option<Vec<Vec<Value>>> = serde_json::from_str(line("pandas_categorical:").unwrap_or("null"))
        .map_err(|_| "its pandas_categorical is malformed")?;
    let Some(lists) = lists.filter(|lists| !lists.is_empty()) else { return Ok(()) };
    let declared = line("[categorical_feature: ")
        .unwrap_or_default()
        .trim_end_matches(']')
        .split(',')
        .filter_map(|number| number.parse().ok());
    let described = header
        .list::<String>("feature_infos")?
        .into_iter()
        .enumerate()
        .filter(|(_, info)| info != "none" && !info.starts_with('['));
    let mut columns: Vec<usize> =
        declared.chain(described.map(|(column, _)| column)).filter(|&column| column < encodings.len()).collect();
    columns.sort_unstable();
    columns.dedup();
    if columns.len() != lists.len() {
        return unsupported("a data frame whose category columns are not exactly the model's categorical features");
    }
    for (column, list) in columns.into_iter().zip(lists) {
        let texts =
            list.iter().map(|value| value.as_str().map(String::from)).collect::<Option<_>>().map(Encoding::Texts);
        let integers = || {
            list.iter()
                .map(|value| value.as_i64().or(value.as_bool().map(i64::from)))
                .collect::<Option<_>>()
                .map(Encoding::Integers)
        };
        encodings[column] =
            texts.or_else(integers).map_or_else(|| unsupported("a categorical feature of floats"), Ok)?;
    }
    Ok(())
}

pub(super) fn read(bytes: &[u8]) -> Parsed<Foreign> {
    let text = str::from_utf8(bytes).map_err(|_| "it is not UTF-8")?;
    let (body, footer) = text.split_once("\nend of trees").ok_or("it ends before its trees do")?;
    let mut sections = body.split("\nTree=");
    let header = Section::new(sections.next().unwrap_or_default());
    let objective = header.0.get("objective").copied().unwrap_or_default();
    let (features, outputs) =
        (header.count("max_feature_idx")?.saturating_add(1), header.count("num_tree_per_iteration")?);
    check_size(features, outputs)?;
    let (link, trees) = (link_of(objective)?, sections.map(Tree::new).collect::<Parsed<Vec<_>>>()?);
    let announced = header.list::<usize>("tree_sizes")?.len();
    if !trees.len().is_multiple_of(outputs) || (announced > 0 && announced != trees.len()) {
        return Err("some of its trees are missing".into());
    }

    let mut encodings = vec![Encoding::Number; features];
    categories(&header, footer, &mut encodings)?;
    let tests = || {
        trees
            .iter()
            .flat_map(|tree| tree.features.iter().zip(&tree.decisions))
            .filter(|(_, decision)| *decision & IS_CATEGORICAL == 0)
    };
    for (&feature, _) in tests().filter(|(_, decision)| *decision >> 2 == ZERO_IS_MISSING) {
        encodings.get_mut(feature).into_iter().for_each(|encoding| *encoding = Encoding::ZeroIsMissing);
    }
    if tests().any(|(&feature, decision)| {
        decision >> 2 != ZERO_IS_MISSING && matches!(encodings.get(feature), Some(Encoding::ZeroIsMissing))
    }) {
        return unsupported("a feature whose zeros are missing in only some of the trees");
    }
    let mut forest = Forest::new(features, 1, vec![0.0; outputs]);
    if header.0.contains_key("average_output") {
        forest.divisor = (trees.len() / outputs).max(1) as f64;
    }
    for (number, tree) in trees.iter().enumerate() {
        let node = |id| tree.node(id, &encodings).ok_or(format!("node {id} of tree {number} is malformed"));
        forest.add_tree(number % outputs, tree.features.len() + tree.leaves.len(), node)?;
    }
    Ok(Foreign {
        library: "lightgbm",
        objective: objective.into(),
        names: header.list("feature_names")?,
        encodings,
        real: DataType::Float64,
        forest,
        link,
    })
}

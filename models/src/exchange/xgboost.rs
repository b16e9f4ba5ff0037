//! Reads the model that XGBoost's `save_model` writes.

use arrow::datatypes::DataType;
use serde::Deserialize;
use serde_json::Value;
use warpframe_kernels::program::{Branch, Forest, Test, TreeNode};

use super::foreign::{Encoding, Foreign, check_size};
use super::{Parsed, unsupported};
use crate::algorithms::trees::link::Link;

/// XGBoost's numbers for the types of a column's categories, from Int8 to UInt64.
const INTEGER_TYPES: std::ops::RangeInclusive<i64> = 9..=16;

#[derive(Deserialize)]
struct Tree {
    left_children: Vec<i64>,
    right_children: Vec<i64>,
    split_indices: Vec<usize>,
    /// A leaf's value too.
    split_conditions: Vec<Option<f64>>,
    /// Numbers or booleans, by the version.
    default_left: Vec<Value>,
    sum_hessian: Vec<f32>,
    loss_changes: Vec<f32>,
    #[serde(default)]
    split_type: Vec<u8>,
    #[serde(default)]
    categories: Vec<u32>,
    #[serde(default)]
    categories_nodes: Vec<usize>,
    #[serde(default)]
    categories_segments: Vec<usize>,
    #[serde(default)]
    categories_sizes: Vec<usize>,
}

impl Tree {
    fn node(&self, id: usize, weight: f64, encodings: &[Encoding]) -> Option<(TreeNode<'static>, f32)> {
        let (value, cover) = (self.split_conditions.get(id)?.map(|value| value as f32), *self.sum_hessian.get(id)?);
        if *self.left_children.get(id)? == -1 {
            return Some((TreeNode::Leaf(weight * f64::from(value?)), cover));
        }
        let [left, right] =
            [&self.left_children, &self.right_children].map(|children| usize::try_from(*children.get(id)?).ok());
        let (feature, missing_goes_left) =
            (*self.split_indices.get(id)?, self.default_left.get(id).map(|flag| *flag == true || *flag == 1)?);
        let (gain, children) = (*self.loss_changes.get(id)?, [left?, right?]);
        let branch = match self.split_type.get(id) {
            // The categories that it lists go right.
            Some(1) => {
                let at = self.categories_nodes.binary_search(&id).ok()?;
                let listed = self
                    .categories
                    .get(*self.categories_segments.get(at)?..)?
                    .get(..*self.categories_sizes.get(at)?)?;
                let test = Test::Among(encodings.get(feature)?.recoded(listed.to_vec()));
                Branch {
                    feature,
                    test,
                    missing_goes_left: !missing_goes_left,
                    children: [children[1], children[0]],
                    gain,
                }
            }
            _ => Branch { feature, test: Test::AtMost(value?.next_down().into()), missing_goes_left, children, gain },
        };
        Some((TreeNode::Branch(branch), cover))
    }
}

fn field<'a, T: Deserialize<'a>>(parent: &'a Value, path: &str) -> Parsed<T> {
    let value =
        parent.pointer(path).ok_or(format!("it is no XGBoost model: it lacks {path}; write it with save_model"))?;
    T::deserialize(value).map_err(|cause| format!("its {path} is malformed: {cause}"))
}

/// Its settings are numbers in strings.
fn setting(parent: &Value, path: &str) -> Parsed<Option<usize>> {
    let text = parent.pointer(path).map(|_| field::<&str>(parent, path)).transpose()?;
    text.map(|text| text.parse().map_err(|_| format!("its {path} is no count"))).transpose()
}

/// Turns a base score into a margin.
type InverseLink = fn(f64) -> f64;

fn link_of(objective: &str) -> Parsed<(Link, InverseLink)> {
    let logit = |chance: f64| (chance / (1.0 - chance)).ln();
    Ok(match objective {
        "reg:squarederror"
        | "reg:linear"
        | "reg:squaredlogerror"
        | "reg:absoluteerror"
        | "reg:pseudohubererror"
        | "reg:quantileerror"
        | "binary:logitraw"
        | "rank:pairwise"
        | "rank:ndcg"
        | "rank:map" => (Link::Identity, |margin| margin),
        "count:poisson" | "reg:gamma" | "reg:tweedie" | "survival:cox" | "survival:aft" => (Link::Exponential, f64::ln),
        "reg:logistic" => (Link::Probability, logit),
        "binary:logistic" => (Link::Logistic { positive: 1, slope: 1.0 }, logit),
        "multi:softprob" | "multi:softmax" => (Link::Softmax, |margin| margin),
        other => return unsupported(format!("XGBoost's objective {other}")),
    })
}

/// The categories that a data frame's column had, which version 3.1 and later record.
fn encoding(column: &Value) -> Parsed<Encoding> {
    let values: Vec<i64> = field(column, "/values")?;
    match column.get("type").and_then(Value::as_i64) {
        _ if values.is_empty() => Ok(Encoding::Number),
        Some(number) if INTEGER_TYPES.contains(&number) => Ok(Encoding::Integers(values)),
        Some(_) => unsupported("a categorical feature of floats"),
        None => {
            let (bytes, offsets): (Vec<u8>, Vec<usize>) =
                (values.into_iter().map(|byte| byte as u8).collect(), field(column, "/offsets")?);
            let text = |ends: &[usize]| String::from_utf8(bytes.get(ends[0]..ends[1])?.to_vec()).ok();
            offsets
                .windows(2)
                .map(text)
                .collect::<Option<_>>()
                .map(Encoding::Texts)
                .ok_or("its categories' names are not whole UTF-8".into())
        }
    }
}

pub(super) fn read(file: Value) -> Parsed<Foreign> {
    let objective: String = field(&file, "/learner/objective/name")?;
    let (learner, (link, as_margin)) = (&file["learner"], link_of(&objective)?);
    let booster = &learner["gradient_booster"];
    let model = match field(learner, "/gradient_booster/name")? {
        "gbtree" => &booster["model"],
        "dart" => &booster["gbtree"]["model"],
        other => return unsupported(format!("XGBoost's booster {other}")),
    };
    let features = setting(learner, "/learner_model_param/num_feature")?.unwrap_or(0);
    let outputs = setting(learner, "/learner_model_param/num_class")?.unwrap_or(0).max(1);
    check_size(features, outputs)?;
    if setting(learner, "/learner_model_param/num_target")?.is_some_and(|targets| targets > 1) {
        return unsupported("a model of several targets or quantiles");
    }
    let scores = field::<&str>(learner, "/learner_model_param/base_score")?.trim_matches(['[', ']']).split(',');
    let bases = scores.map(|score| score.trim().parse::<f32>().map(|score| as_margin(score.into())));
    let bases = match bases.collect::<Result<Vec<_>, _>>().map_err(|_| "its base_score is no number")?[..] {
        [shared] => vec![shared; outputs],
        ref each if each.len() == outputs => each.to_vec(),
        _ => return Err("its base_score is not one for each class".into()),
    };
    let mut encodings: Vec<Encoding> =
        model["cats"]["enc"].as_array().into_iter().flatten().map(encoding).collect::<Parsed<_>>()?;
    encodings.resize(features, Encoding::Number);

    let (groups, mut trees): (Vec<usize>, _) =
        (field(model, "/tree_info")?, model["trees"].as_array().map_or(&[][..], Vec::as_slice));
    let weights: Option<Vec<f64>> = [booster, model]
        .into_iter()
        .find(|part| part.get("weight_drop").is_some())
        .map(|part| field(part, "/weight_drop"))
        .transpose()?;
    if groups.len() != trees.len() || weights.as_ref().is_some_and(|weights| weights.len() != trees.len()) {
        return Err("its lists of trees differ in length".into());
    }
    // After early stopping, XGBClassifier and XGBRegressor predict with the best round's trees.
    if let Some(best) =
        setting(learner, "/attributes/best_iteration")?.filter(|_| learner["attributes"].get("scikit_learn").is_some())
    {
        let each_round = outputs.saturating_mul(setting(model, "/gbtree_model_param/num_parallel_tree")?.unwrap_or(1));
        trees = &trees[..trees.len().min(best.saturating_add(1).saturating_mul(each_round))];
    }
    let mut forest = Forest::new(features, 1, bases);
    for (number, (tree, group)) in trees.iter().zip(groups).enumerate() {
        if setting(tree, "/tree_param/size_leaf_vector")?.is_some_and(|size| size > 1) {
            return unsupported("multi_strategy 'multi_output_tree'");
        }
        let (tree, weight): (Tree, _) = (field(tree, "")?, weights.as_ref().map_or(1.0, |weights| weights[number]));
        let node = |id| tree.node(id, weight, &encodings).ok_or(format!("node {id} of tree {number} is malformed"));
        forest.add_tree(group, tree.left_children.len(), node)?;
    }
    let names = learner.get("feature_names").map(|_| field(learner, "/feature_names")).transpose()?.unwrap_or_default();
    Ok(Foreign { library: "xgboost", objective, names, encodings, real: DataType::Float32, forest, link })
}

//! Writes a boosted model as XGBoost's JSON.

use serde_json::{Value, json};
use warpframe_kernels::program::{Branch, Forest, Keys, NodeId, Op, Test, TreeNode, single_below};

use crate::algorithms::trees::{GRADIENT_BOOSTING_CLASSIFIER, GRADIENT_BOOSTING_REGRESSOR};
use crate::model::{Head, Model};
use crate::shap::margins_of;
use crate::{Result, refuse};

/// The first that records the names of categories.
const VERSION: [u32; 3] = [3, 1, 0];
const NO_PARENT: i32 = i32::MAX;
/// XGBoost's number for Int64 categories.
const INT64: u8 = 15;

/// XGBoost sends left what is below a threshold, after rounding to Float32.
fn condition(at_most: f64) -> f32 {
    single_below(at_most).next_up().min(f32::MAX)
}

/// `base` goes into the leaves, since older versions have no base score for each class.
fn tree(forest: &Forest, root: usize, base: f64, number: usize, categories: &[Option<&Keys>]) -> Value {
    let mut order = vec![(root, NO_PARENT)];
    let (mut children, mut features, mut conditions, mut missing_go_left) = ([vec![], vec![]], vec![], vec![], vec![]);
    let (mut covers, mut gains, mut kinds, mut listed, mut lists) =
        (vec![], vec![], vec![], vec![], [vec![], vec![], vec![]]);
    while let Some(&(id, _)) = order.get(covers.len()) {
        let (position, (node, cover)) = (covers.len(), forest.node(id));
        covers.push(cover);
        let TreeNode::Branch(Branch { feature, test, missing_goes_left, children: own, gain }) = node else {
            children.iter_mut().for_each(|side| side.push(-1));
            conditions.push(if let TreeNode::Leaf(value) = node { (base + value) as f32 } else { 0.0 });
            [&mut features, &mut missing_go_left, &mut kinds].into_iter().for_each(|list| list.push(0));
            gains.push(0.0);
            continue;
        };
        // The categories that XGBoost lists go right.
        let is_turned = usize::from(matches!(test, Test::Among(_)));
        for (side, children) in children.iter_mut().enumerate() {
            children.push(order.len() as i32);
            order.push((own[side ^ is_turned], position as i32));
        }
        conditions.push(match test {
            Test::AtMost(threshold) => condition(threshold),
            Test::Among(mut codes) => {
                // It cannot read an empty list, and no category has this code.
                codes.extend(codes.is_empty().then(|| categories[feature].map_or(0, Keys::count) as u32));
                lists.iter_mut().zip([position, listed.len(), codes.len()]).for_each(|(list, entry)| list.push(entry));
                listed.extend(codes);
                0.0
            }
        });
        features.push(feature);
        missing_go_left.push(usize::from(missing_goes_left) ^ is_turned);
        kinds.push(is_turned);
        gains.push(gain);
    }
    let weights: Vec<f32> =
        conditions.iter().zip(&children[0]).map(|(&value, &left)| if left < 0 { value } else { 0.0 }).collect();
    json!({
        "id": number,
        "tree_param": {"num_deleted": "0", "num_feature": forest.features.to_string(), "num_nodes": order.len().to_string(), "size_leaf_vector": "1"},
        "parents": order.iter().map(|node| node.1).collect::<Vec<_>>(), "left_children": children[0], "right_children": children[1],
        "split_indices": features, "split_conditions": conditions, "split_type": kinds, "default_left": missing_go_left,
        "base_weights": weights, "sum_hessian": covers, "loss_changes": gains,
        "categories": listed, "categories_nodes": lists[0], "categories_segments": lists[1], "categories_sizes": lists[2],
    })
}

/// XGBoost's record of a data frame's categories, by which it recodes those of another.
fn encoder(categories: &[Option<&Keys>]) -> Value {
    let (mut columns, mut ends, mut sorted) = (vec![], vec![0], vec![]);
    for keys in categories.iter().filter(|_| categories.iter().any(Option::is_some)) {
        columns.push(match keys {
            Some(Keys::Integers(values)) => json!({"type": INT64, "values": values}),
            Some(Keys::Texts(texts)) => {
                let offsets: Vec<usize> =
                    (0..=texts.len()).map(|count| texts[..count].iter().map(String::len).sum()).collect();
                json!({"offsets": offsets, "values": texts.concat().bytes().map(|byte| byte as i8).collect::<Vec<_>>()})
            }
            None => json!({"offsets": [], "values": []}),
        });
        sorted.extend(0..keys.map_or(0, Keys::count));
        ends.push(sorted.len());
    }
    json!({"feature_segments": if columns.is_empty() { vec![] } else { ends }, "sorted_idx": sorted, "enc": columns})
}

impl Model {
    /// The column that a feature is, and its categories if it has any. `None` if it is computed.
    fn plain_column(&self, feature: NodeId) -> Option<(&str, Option<&Keys>)> {
        let graph = &self.program.graph;
        let Op::Scale(scale) = &graph[feature].op else { return None };
        let (mut id, mut keys) = (
            Some(graph[feature].args[0]).filter(|_| [scale.centre, scale.factor, scale.offset] == [0.0, 1.0, 0.0])?,
            None,
        );
        loop {
            match &graph[id].op {
                Op::Input(column) => return Some((&self.inputs[*column], keys)),
                Op::Category(own) => keys = Some(&**own),
                Op::Cast(_) if graph.data_type(id).is_floating() || keys.is_some() => {}
                _ => return None,
            }
            id = graph[id].args[0];
        }
    }

    /// XGBoost's objective, and the base score at which its margin is 0.
    fn objective(&self, outputs: usize) -> (Value, &'static str) {
        let option = |name: &str| {
            self.steps
                .last()
                .into_iter()
                .flat_map(|step| &step.options)
                .find(|option| option.0 == name)
                .map(|option| option.1.as_str())
        };
        let plain = |name: &str| json!({"name": name, "reg_loss_param": {"scale_pos_weight": "1"}});
        match (&self.head, option("loss").unwrap_or_default()) {
            (Head::Classifier { positive: Some(_), .. }, _) => (plain("binary:logistic"), "0.5"),
            (Head::Classifier { .. }, _) => {
                (json!({"name": "multi:softprob", "softmax_multiclass_param": {"num_class": outputs.to_string()}}), "0")
            }
            (_, "'poisson'") => {
                (json!({"name": "count:poisson", "poisson_regression_param": {"max_delta_step": "0.7"}}), "1")
            }
            (_, "'absolute_error'") => (json!({"name": "reg:absoluteerror"}), "0"),
            (_, "'quantile'") => (
                json!({"name": "reg:quantileerror", "quantile_loss_param": {"quantile_alpha": option("quantile").unwrap_or("0.5")}}),
                "0",
            ),
            _ => (plain("reg:squarederror"), "0"),
        }
    }

    pub fn to_xgboost(&self) -> Result<Vec<u8>> {
        let is_boosted = [&GRADIENT_BOOSTING_CLASSIFIER, &GRADIENT_BOOSTING_REGRESSOR]
            .iter()
            .any(|algorithm| algorithm.name() == self.algorithm);
        let found = self
            .program
            .outputs
            .first()
            .filter(|_| is_boosted)
            .and_then(|&first| margins_of(&self.program.graph, first));
        let Some((Op::Forest(forest), features)) = found.map(|node| (&node.op, &node.args)) else {
            refuse!("FORMAT xgboost is for models of gradient boosting, and this is one of {}", self.algorithm);
        };
        let (mut names, mut categories) = (Vec::new(), Vec::new());
        let labels = self.steps.last().into_iter().flat_map(|step| &step.features);
        for (&feature, label) in features.iter().zip(labels.map(|label| &**label).chain(std::iter::repeat(""))) {
            let Some((name, keys)) = self.plain_column(feature) else {
                refuse!(
                    "the model computes its feature \"{label}\" by steps that XGBoost's format cannot hold; compute it in a \
                     plain SELECT below TRAIN, as a number or a string"
                );
            };
            if name.contains(['[', ']', '<']) {
                refuse!("XGBoost allows no [, ] or < in a feature's name, and one is \"{name}\"");
            }
            names.push(name);
            categories.push(keys);
        }
        let mut thresholds: Vec<(usize, f64)> = (0..forest.nodes())
            .filter_map(|id| match forest.node(id).0 {
                TreeNode::Branch(Branch { feature, test: Test::AtMost(threshold), .. }) => Some((feature, threshold)),
                _ => None,
            })
            .collect();
        thresholds.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        thresholds.dedup();
        if let Some(pair) =
            thresholds.windows(2).find(|pair| pair[0].0 == pair[1].0 && condition(pair[0].1) == condition(pair[1].1))
        {
            refuse!(
                "XGBoost reads features as Float32, which cannot tell the model's splits of \"{}\" apart",
                names[pair[0].0]
            );
        }

        let (outputs, rounds) = (forest.groups.len(), forest.groups.iter().map(Vec::len).min().unwrap_or(0));
        let one = |number: usize| {
            let (round, group) = (number / outputs, number % outputs);
            tree(
                forest,
                forest.groups[group][round] as usize,
                if round == 0 { forest.bases[group] } else { 0.0 },
                number,
                &categories,
            )
        };
        let (trees, (objective, base_score)) =
            (Vec::from_iter((0..rounds * outputs).map(one)), self.objective(outputs));
        let model = json!({
            "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": trees.len().to_string()},
            "iteration_indptr": Vec::from_iter((0..=rounds).map(|round| round * outputs)),
            "tree_info": Vec::from_iter((0..trees.len()).map(|number| number % outputs)),
            "cats": encoder(&categories),
            "trees": trees,
        });
        let learner = json!({
            "attributes": {},
            "feature_names": names,
            "feature_types": Vec::from_iter(categories.iter().map(|keys| if keys.is_some() { "c" } else { "float" })),
            "gradient_booster": {"name": "gbtree", "model": model},
            "learner_model_param": {
                "base_score": base_score, "boost_from_average": "0", "num_class": if outputs > 1 { outputs } else { 0 }.to_string(),
                "num_feature": forest.features.to_string(), "num_target": "1",
            },
            "objective": objective,
        });
        Ok(json!({"learner": learner, "version": VERSION}).to_string().into_bytes())
    }
}

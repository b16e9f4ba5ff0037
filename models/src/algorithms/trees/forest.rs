//! Decision trees and random forests, as scikit-learn defines them but on binned features.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warpframe_kernels::program::{Forest, MOST_TREE_DEPTH, TreeNode};
use warpframe_kernels::trees::{Loss, MOST_DRAWS, Sampling, SplitRule, TreeStart};

use super::grower::{Grower, NOISE, Tree, scales};
use super::link::Link;
use super::rows::{self, Shape};
use super::{MAX_BIN, N_ESTIMATORS, portion, shares};
use crate::linalg::add_scaled;
use crate::model::Parameter;
use crate::options::{CATEGORICAL_FEATURES, CLASS_WEIGHT, Kind, OptionSpec, POS_LABEL, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::target::{Target, weigh_classes};
use crate::{Result, refuse};

const CRITERION: OptionSpec = OptionSpec::new(
    &["criterion"],
    Kind::Choice(&["gini", "entropy", "log_loss"]),
    "The impurity that splits reduce. The last two are the same.",
);
const MAX_DEPTH: OptionSpec = OptionSpec::new(
    &["max_depth"],
    Kind::Between { least: 1, most: MOST_TREE_DEPTH as i64, default: None },
    "The most tests on a path.",
);
const MIN_SAMPLES_SPLIT: OptionSpec = OptionSpec::new(
    &["min_samples_split"],
    Kind::Count { least: 2, default: Some(2) },
    "A node with fewer rows is a leaf.",
);
const MIN_SAMPLES_LEAF: OptionSpec = OptionSpec::new(
    &["min_samples_leaf"],
    Kind::Count { least: 1, default: Some(1) },
    "Above 1, a leaf must weigh as much as this many rows of mean weight.",
);
const MIN_IMPURITY_DECREASE: OptionSpec = OptionSpec::new(
    &["min_impurity_decrease"],
    Kind::NotNegative(0.0),
    "A split must lower the whole tree's impurity by this much.",
);
const MAX_FEATURES: OptionSpec = OptionSpec::new(
    &["max_features"],
    Kind::Portion(None),
    "How many features a node tries; all of them, if none of those splits it.",
);
const SQRT_FEATURES: OptionSpec = OptionSpec { kind: Kind::Portion(Some("sqrt")), ..MAX_FEATURES };
const BOOTSTRAP: OptionSpec = OptionSpec::new(
    &["bootstrap"],
    Kind::Flag(true),
    "Whether each tree draws each row a random, Poisson number of times.",
);
const MAX_SAMPLES: OptionSpec = OptionSpec::new(
    &["max_samples"],
    Kind::Portion(None),
    "How many rows a tree draws on average; by default as many as there are.",
);

macro_rules! options {
    ($($own:ident),+) => {
        &[$($own,)+ MAX_DEPTH, MIN_SAMPLES_SPLIT, MIN_SAMPLES_LEAF, MIN_IMPURITY_DECREASE, MAX_BIN, CATEGORICAL_FEATURES, SEED]
    };
}

pub(crate) static RANDOM_FOREST_CLASSIFIER: Algorithm = Algorithm {
    names: &["random_forest_classifier"],
    about: "Averages the class shares of trees grown on random rows and features. Learns `feature_importances`.",
    task: Task::Classifier,
    options: options!(N_ESTIMATORS, CRITERION, SQRT_FEATURES, BOOTSTRAP, MAX_SAMPLES, CLASS_WEIGHT, POS_LABEL),
    inputs: Inputs::Numbered,
    effort: 300.0,
    fit,
};

pub(crate) static RANDOM_FOREST_REGRESSOR: Algorithm = Algorithm {
    names: &["random_forest_regressor"],
    about: "Averages trees grown on random rows, for the squared error. Learns `feature_importances`.",
    task: Task::Regressor,
    options: options!(N_ESTIMATORS, MAX_FEATURES, BOOTSTRAP, MAX_SAMPLES),
    ..RANDOM_FOREST_CLASSIFIER
};

pub(crate) static DECISION_TREE_CLASSIFIER: Algorithm = Algorithm {
    names: &["decision_tree_classifier"],
    about: "One tree, whose leaves give their classes' shares. Learns `feature_importances`.",
    options: options!(CRITERION, MAX_FEATURES, CLASS_WEIGHT, POS_LABEL),
    effort: 10.0,
    ..RANDOM_FOREST_CLASSIFIER
};

pub(crate) static DECISION_TREE_REGRESSOR: Algorithm = Algorithm {
    names: &["decision_tree_regressor"],
    about: "One tree, whose leaves give their means. Learns `feature_importances`.",
    task: Task::Regressor,
    options: options!(MAX_FEATURES),
    ..DECISION_TREE_CLASSIFIER
};

/// The points at which a Poisson number of this mean goes up by one.
fn poisson_thresholds(mean: f64) -> Vec<u32> {
    let (mut chance, mut below) = ((-mean).exp(), 0.0);
    let next = |count: usize| {
        (below, chance) = (below + chance, chance * mean / (count + 1) as f64);
        (below * f64::from(u32::MAX)) as u32
    };
    (0..MOST_DRAWS).map(next).collect()
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let (options, count, width) = (training.options, training.dataset.rows(), training.features.len());
    let tried = portion(&options.get(&MAX_FEATURES), width, "max_features")?;
    let drawn = portion(&options.get(&MAX_SAMPLES), count, "max_samples")? as f64 / count as f64;
    if drawn < 1.0 && !options.flag(&BOOTSTRAP) {
        refuse!("max_samples is for bootstrap => true");
    }
    let by_entropy = options.text(&CRITERION).is_some_and(|criterion| criterion != "gini");
    // Gini's impurity of two classes is twice the variance of one's indicator, which needs one channel.
    let (loss, link, classes, (centre, target)) = match training.target {
        Some(Target::Classes(classes)) => {
            weigh_classes(training, classes, None)?;
            let loss = if classes.positive.is_some() && !by_entropy { Loss::Squared } else { Loss::Votes };
            let link = classes.positive.map_or(Link::Shares, |positive| Link::Share { positive });
            (loss, link, classes.texts.len(), (0.0, rows::class_target(training.dataset, classes)))
        }
        Some(Target::Number(target)) => {
            rows::target_moments(training, target)?;
            (Loss::Squared, Link::Identity, 0, rows::centred(training.dataset, target)?)
        }
        None => refuse!("a tree needs a target"),
    };
    let (channels, leaf_width) =
        (if loss == Loss::Votes { classes + 1 } else { 2 }, if classes > 2 { classes } else { 1 });
    let (features, mut rows) =
        rows::bin(training, target, Shape { margins: 0, channels, held_out: (0, 0), objective: None })?;

    let measures = rows.measure(loss)?;
    let [own_scale, weight_scale] = scales(&measures, count);
    let gradient_scale = if classes > 0 { weight_scale } else { own_scale };
    let impurity_factor = match loss {
        Loss::Squared if classes == 2 => 2.0,
        _ if by_entropy => std::f64::consts::LOG2_E,
        _ => 1.0,
    };
    let gain_unit = impurity_factor * weight_scale / gradient_scale / gradient_scale;
    let rule = SplitRule {
        l1: 0.0,
        l2: 0.0,
        least_weight: match options.count(&MIN_SAMPLES_LEAF).unwrap_or_default() {
            1 => 1.0,
            least => ((least as f64 - 1e-3) * measures.weight / count as f64 * weight_scale).round(),
        },
        least_gain: (options.number(&MIN_IMPURITY_DECREASE).unwrap_or_default() * measures.weight * drawn) / gain_unit,
        // A split of mixed classes that gains nothing may still lead to some that do.
        noise: if classes > 0 { -NOISE } else { NOISE },
        by_entropy: by_entropy.into(),
    };
    let mut grower = Grower {
        features: features.clone(),
        channels,
        most_depth: options.count(&MAX_DEPTH).unwrap_or(MOST_TREE_DEPTH),
        least_rows_to_split: options.count(&MIN_SAMPLES_SPLIT).unwrap_or_default(),
        tried: [width, width, tried],
        persists: true,
        has_classes: classes > 0,
        random: ChaCha8Rng::seed_from_u64(options.count(&SEED).unwrap_or_default() as u64),
        watch: training.dataset.watch.clone(),
    };

    let trees = options.count(&N_ESTIMATORS).unwrap_or(1);
    let (mut forest, mut importances) = (Forest::new(width, leaf_width, vec![centre; leaf_width]), vec![0.0; width]);
    forest.divisor = trees as f64;
    let mut keep = |tree: Tree| {
        let mean = |id: usize, channel: usize| tree.sums(id)[channel] as f64 / tree.sums(id)[0] as f64;
        let votes: Vec<f32> = (0..tree.nodes.len() * usize::from(leaf_width > 1))
            .flat_map(|id| (1..channels).map(move |channel| mean(id, channel) as f32))
            .collect();
        let leaf = |id: usize| match loss {
            Loss::Votes if leaf_width > 1 => TreeNode::Leaves(&votes[id * classes..][..classes]),
            Loss::Votes => TreeNode::Leaf(mean(id, 2)),
            _ => TreeNode::Leaf(0.0 - mean(id, 1) * weight_scale / gradient_scale),
        };
        add_scaled(&mut importances, 1.0, &shares(tree.gains(width)));
        tree.add_to(&mut forest, 0, &features, [gain_unit, weight_scale.recip()], leaf)
    };
    let mut grown = None;
    for number in 0..trees {
        let mut start = TreeStart { loss, margin: 0, scales: [gradient_scale, weight_scale], sampling: None };
        let mut grow = || {
            let mut listed = 0;
            while listed == 0 {
                start.sampling = options
                    .flag(&BOOTSTRAP)
                    .then(|| Sampling { seed: grower.random.random(), thresholds: poisson_thresholds(drawn) });
                listed = rows.start_tree(&start)?;
            }
            grower.grow(&mut *rows, listed, rule)
        };
        // One tree is written down while the next one grows.
        let mut kept = Ok(());
        let next = rayon::in_place_scope(|scope| {
            scope.spawn(|_| kept = grown.take().map_or(Ok(()), &mut keep));
            grow()
        });
        grown = Some(kept.and(next)?);
        grower.watch.iterated(number + 1, trees, None);
    }
    grown.map_or(Ok(()), keep)?;
    Ok(Fitted {
        outputs: link.outputs(&mut training.dataset.graph, forest, &features.inputs),
        parameters: vec![Parameter::by_feature("feature_importances", shares(importances))],
        converged: true,
    })
}

//! Gradient boosting with Newton steps, as XGBoost defines it.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warpframe_kernels::program::{Forest, MOST_TREE_DEPTH, NodeId, TreeNode};
use warpframe_kernels::trees::{BinNode, Loss, Measures, Sampling, SplitRule, TreeRows, TreeStart};

use super::grower::{Grower, NOISE, Tree, scale_for, scales};
use super::link::Link;
use super::quantiles::Quantile;
use super::rows::{self, Shape};
use super::{CLASS_WEIGHT, MAX_BIN, N_ESTIMATORS, shares};
use crate::linalg::add_scaled;
use crate::model::Parameter;
use crate::options::{CATEGORICAL_FEATURES, Kind, OptionSpec, Options, POS_LABEL, SEED};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::target::{Target, weigh_classes};
use crate::{Result, refuse};

/// A Poisson leaf moves the log of the rate by at most this, before the learning rate.
const MOST_POISSON_STEP: f64 = 0.7;
/// Without a slope, the Huber loss is linear for the residuals above this quantile of their sizes.
const HUBER_LEVEL: f64 = 0.9;

const LEARNING_RATE: OptionSpec =
    OptionSpec::new(&["learning_rate", "eta"], Kind::Positive(0.1), "What each tree's leaves are multiplied by.");
const MAX_DEPTH: OptionSpec = OptionSpec::new(
    &["max_depth"],
    Kind::Between { least: 0, most: MOST_TREE_DEPTH as i64, default: Some(6) },
    "The most tests on a path; 0 for no limit.",
);
const MIN_CHILD_WEIGHT: OptionSpec =
    OptionSpec::new(&["min_child_weight"], Kind::NotNegative(1.0), "The least sum of hessians in a leaf.");
const GAMMA: OptionSpec =
    OptionSpec::new(&["gamma", "min_split_loss"], Kind::NotNegative(0.0), "A split must gain more than this.");
const REG_ALPHA: OptionSpec = OptionSpec::new(&["reg_alpha"], Kind::NotNegative(0.0), "The L1 penalty on leaves.");
const REG_LAMBDA: OptionSpec =
    OptionSpec::new(&["reg_lambda", "l2_regularization"], Kind::NotNegative(1.0), "The L2 penalty on leaves.");
const SUBSAMPLE: OptionSpec =
    OptionSpec::new(&["subsample"], Kind::Share, "The share of the rows that each tree sees.");
const COLSAMPLE_BYTREE: OptionSpec =
    OptionSpec::new(&["colsample_bytree"], Kind::Share, "The share of the features that each tree may use.");
const COLSAMPLE_BYLEVEL: OptionSpec =
    OptionSpec::new(&["colsample_bylevel"], Kind::Share, "The share of those that each level may use.");
const COLSAMPLE_BYNODE: OptionSpec =
    OptionSpec::new(&["colsample_bynode"], Kind::Share, "The share of those that each node tries.");
const EARLY_STOPPING_ROUNDS: OptionSpec = OptionSpec::new(
    &["early_stopping_rounds", "n_iter_no_change"],
    Kind::Count { least: 1, default: None },
    "Hold some rows out, stop when their loss has not fallen for this many rounds, and keep the best round.",
);
const VALIDATION_FRACTION: OptionSpec = OptionSpec::new(
    &["validation_fraction"],
    Kind::Inside(Some(0.1)),
    "The share of the rows that early stopping holds out.",
);
const SCALE_POS_WEIGHT: OptionSpec =
    OptionSpec::new(&["scale_pos_weight"], Kind::Positive(1.0), "What the positive class's rows are multiplied by.");
const LOSS: OptionSpec = OptionSpec::new(
    &["loss"],
    Kind::Choice(&["squared_error", "absolute_error", "huber", "quantile", "poisson"]),
    "What is minimized. For 'absolute_error' and 'quantile' a leaf is that quantile of its residuals.",
);
const QUANTILE: OptionSpec = OptionSpec::new(
    &["quantile", "quantile_alpha"],
    Kind::Inside(None),
    "Which quantile the 'quantile' loss predicts; by default the median.",
);
const HUBER_SLOPE: OptionSpec = OptionSpec::new(
    &["huber_slope"],
    Kind::Size,
    "The residual beyond which 'huber' is linear. By default each round's 0.9 quantile of them.",
);

macro_rules! options {
    ($($own:ident),+) => {
        &[$($own,)+ N_ESTIMATORS, LEARNING_RATE, MAX_DEPTH, MIN_CHILD_WEIGHT, GAMMA, REG_ALPHA, REG_LAMBDA, SUBSAMPLE,
          COLSAMPLE_BYTREE, COLSAMPLE_BYLEVEL, COLSAMPLE_BYNODE, EARLY_STOPPING_ROUNDS, VALIDATION_FRACTION, MAX_BIN,
          CATEGORICAL_FEATURES, SEED]
    };
}

pub(crate) static GRADIENT_BOOSTING_CLASSIFIER: Algorithm = Algorithm {
    names: &["gradient_boosting_classifier"],
    about: "Boosted trees for the log loss, with a tree for each class in each round if there are more than two. Learns \
            `feature_importances`, the shares of the total gain, and `n_estimators`, the rounds kept.",
    task: Task::Classifier,
    options: options!(CLASS_WEIGHT, SCALE_POS_WEIGHT, POS_LABEL),
    inputs: Inputs::Numbered,
    effort: 200.0,
    fit,
};

pub(crate) static GRADIENT_BOOSTING_REGRESSOR: Algorithm = Algorithm {
    names: &["gradient_boosting_regressor"],
    about: "Boosted trees for a quantity. Learns `feature_importances`, the shares of the total gain, and \
            `n_estimators`, the rounds kept.",
    task: Task::Regressor,
    options: options!(LOSS, QUANTILE, HUBER_SLOPE),
    ..GRADIENT_BOOSTING_CLASSIFIER
};

struct Objective {
    loss: Loss,
    link: Link,
    target: NodeId,
    /// What was taken from the target.
    centre: f64,
    /// The first margins, unless they are a quantile.
    starts: Vec<f64>,
}

fn objective(training: &mut Training) -> Result<Objective> {
    let options = training.options;
    let target = match training.target {
        Some(Target::Number(target)) => target,
        Some(Target::Classes(classes)) => {
            let logs: Vec<f64> = weigh_classes(training, classes, Some(&SCALE_POS_WEIGHT))?
                .into_iter()
                .map(|total| total.max(1e-300).ln())
                .collect();
            let mean = logs.iter().sum::<f64>() / logs.len() as f64;
            let (loss, link, starts) = match classes.positive {
                Some(positive) => {
                    (Loss::Logistic, Link::Logistic { positive, slope: 1.0 }, vec![logs[positive] - logs[1 - positive]])
                }
                None => (Loss::Softmax, Link::Softmax, logs.iter().map(|log| log - mean).collect()),
            };
            return Ok(Objective {
                loss,
                link,
                target: rows::class_target(training.dataset, classes),
                centre: 0.0,
                starts,
            });
        }
        None => refuse!("boosting needs a target"),
    };
    let name = options.text(&LOSS).unwrap_or_default();
    for (option, wanted) in [(&QUANTILE, "quantile"), (&HUBER_SLOPE, "huber")] {
        if options.number(option).is_some() && name != wanted {
            refuse!("{} is for loss => '{wanted}'", option.names[0]);
        }
    }
    let found = rows::target_moments(training, target)?;
    let loss = match name.as_str() {
        "poisson" if found.min < 0.0 || found.max == 0.0 => {
            refuse!("the 'poisson' loss needs counts, but \"{}\" runs from {} to {}", target.name, found.min, found.max)
        }
        "poisson" => {
            return Ok(Objective {
                loss: Loss::Poisson,
                link: Link::Exponential,
                target: target.node,
                centre: 0.0,
                starts: vec![found.mean().0.ln()],
            });
        }
        "huber" => Loss::Huber(options.number(&HUBER_SLOPE).unwrap_or(0.0)),
        "squared_error" => Loss::Squared,
        _ => Loss::Quantile(options.number(&QUANTILE).unwrap_or(0.5)),
    };
    let ((centre, target), (mean, rest)) = (rows::centred(training.dataset, target)?, found.mean());
    Ok(Objective { loss, link: Link::Identity, target, centre, starts: vec![mean - centre + rest] })
}

struct Booster<'a> {
    options: &'a Options,
    rows: Box<dyn TreeRows>,
    count: usize,
    grower: Grower<'a>,
    weight_scale: f64,
}

impl Booster<'_> {
    fn number(&self, option: &OptionSpec) -> f64 {
        self.options.number(option).unwrap_or_default()
    }

    fn quantile(&self, level: f64, of_sizes: bool) -> Quantile {
        Quantile { level, of_sizes, weight_scale: self.weight_scale }
    }

    /// Grows a tree and adds it to a margin. Returns it with what its units are worth.
    fn add_tree(&mut self, loss: Loss, margin: usize, measures: &Measures) -> Result<(Tree, [f64; 2])> {
        let ([gradient_scale, hessian_scale], share) = (scales(measures, self.count), self.number(&SUBSAMPLE));
        let thresholds = vec![((1.0 - share) * f64::from(u32::MAX)) as u32];
        let sampling = (share < 1.0).then(|| Sampling { seed: self.grower.random.random(), thresholds });
        let mut start = TreeStart { loss, margin, scales: [gradient_scale, hessian_scale], sampling };
        let mut listed = self.rows.start_tree(&start)?;
        if listed == 0 {
            start.sampling = None;
            listed = self.rows.start_tree(&start)?;
        }
        let gain_unit = hessian_scale / gradient_scale / gradient_scale;
        let rule = SplitRule {
            l1: self.number(&REG_ALPHA) * gradient_scale,
            l2: self.number(&REG_LAMBDA) * hessian_scale,
            least_weight: (self.number(&MIN_CHILD_WEIGHT) * hessian_scale).max(1.0),
            least_gain: self.number(&GAMMA) / gain_unit,
            noise: NOISE,
            by_entropy: 0,
        };
        let mut tree = self.grower.grow(&mut *self.rows, listed, rule)?;

        let newton = |sums: &[i64]| {
            let shrunk = ((sums[1] as f64).abs() - rule.l1).max(0.0).copysign(-sums[1] as f64);
            let step = shrunk / (sums[0] as f64 + rule.l2) * hessian_scale / gradient_scale;
            if loss == Loss::Poisson { step.clamp(-MOST_POISSON_STEP, MOST_POISSON_STEP) } else { step }
        };
        let quantiles = match loss {
            Loss::Quantile(level) => {
                Some(self.quantile(level, false).of_leaves(&mut *self.rows, &tree.nodes, &start.sampling)?)
            }
            _ => None,
        };
        for id in 0..tree.nodes.len() {
            let step = quantiles
                .as_ref()
                .map_or_else(|| newton(tree.sums(id)), |all| all[tree.nodes[id].leaf as usize].into());
            tree.nodes[id].value = (self.number(&LEARNING_RATE) * step) as f32;
        }
        self.rows.advance(&tree.nodes, margin)?;
        Ok((tree, [gain_unit, hessian_scale.recip()]))
    }
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let (options, count, width) = (training.options, training.dataset.rows(), training.features.len());
    let Objective { loss, link, target, centre, mut starts } = objective(training)?;
    let mut random = ChaCha8Rng::seed_from_u64(options.count(&SEED).unwrap_or_default() as u64);
    let patience = options.count(&EARLY_STOPPING_ROUNDS);
    let held_out = patience
        .and(options.number(&VALIDATION_FRACTION))
        .map_or(0, |share| (share * f64::from(u32::MAX)).ceil() as u32);
    let (features, mut rows) = rows::bin(
        training,
        target,
        Shape { margins: starts.len(), channels: 2, held_out: (random.random(), held_out) },
    )?;

    let first = rows.measure(loss)?;
    if patience.is_some() && (first.weight == 0.0 || first.held_out_weight == 0.0) {
        refuse!("{count} rows are too few to hold out a validation_fraction of them and to learn from the rest");
    }
    let mut tried = width;
    let tried = [COLSAMPLE_BYTREE, COLSAMPLE_BYLEVEL, COLSAMPLE_BYNODE].map(|option| {
        tried = ((tried as f64 * options.number(&option).unwrap_or(1.0)) as usize).max(1);
        tried
    });
    let most_depth = options.count(&MAX_DEPTH).filter(|&depth| depth > 0).unwrap_or(MOST_TREE_DEPTH);
    let watch = training.dataset.watch.clone();
    let grower = Grower {
        features: &features,
        channels: 2,
        most_depth,
        least_rows_to_split: 2,
        tried,
        persists: false,
        has_classes: false,
        random,
        watch,
    };
    let mut booster = Booster { options, rows, count, grower, weight_scale: scale_for(first.weight, count) };
    match loss {
        Loss::Quantile(level) => starts[0] = booster.quantile(level, false).of_all(&mut *booster.rows)?.into(),
        Loss::Huber(_) => starts[0] = booster.quantile(0.5, false).of_all(&mut *booster.rows)?.into(),
        _ => {}
    }
    for (margin, &start) in starts.iter().enumerate() {
        booster.rows.advance(&[BinNode { value: start as f32, ..BinNode::default() }], margin)?;
    }

    let (rounds, mut trees, mut best) =
        (options.count(&N_ESTIMATORS).unwrap_or_default(), Vec::new(), (f64::INFINITY, 1));
    for round in 0..=rounds {
        // A slope that follows the residuals makes one round's loss no match for another's.
        let adapts = loss == Loss::Huber(0.0);
        let mut measures = booster.rows.measure(if adapts { Loss::Quantile(0.5) } else { loss })?;
        if !(measures.loss + measures.gradient_size + measures.hessian).is_finite() {
            refuse!("boosting diverged in round {round}; lower learning_rate");
        }
        booster.grower.watch.iterated(round, rounds, Some(measures.loss / measures.weight));
        if round > 0 && (patience.is_none() || measures.held_out_loss < best.0) {
            best = (measures.held_out_loss, round);
        }
        if round == rounds || patience.is_some_and(|patience| round >= best.1.saturating_add(patience)) {
            break;
        }
        let mut loss = loss;
        if adapts {
            // Where nearly all residuals are 0, their mean size is still a scale.
            let usual = f64::from(booster.quantile(HUBER_LEVEL, true).of_all(&mut *booster.rows)?);
            loss = Loss::Huber(if usual > 0.0 { usual } else { (2.0 * measures.loss / measures.weight) as f32 as f64 });
            measures = booster.rows.measure(loss)?;
        }
        for margin in 0..starts.len() {
            trees.push(booster.add_tree(loss, margin, &measures)?);
        }
    }

    let mut forest = Forest::new(width, 1, starts.iter().map(|&start| centre + f64::from(start as f32)).collect());
    let mut gains = vec![0.0; width];
    for (number, (tree, units)) in trees.iter().take(best.1 * starts.len()).enumerate() {
        tree.add_to(&mut forest, number % starts.len(), &features, *units, |id| {
            TreeNode::Leaf(tree.nodes[id].value.into())
        })?;
        add_scaled(&mut gains, units[0], &tree.gains(width));
    }
    Ok(Fitted {
        outputs: link.outputs(&mut training.dataset.graph, forest, &features.inputs),
        parameters: vec![
            Parameter::by_feature("feature_importances", shares(gains)),
            Parameter::scalar("n_estimators", best.1 as f64),
        ],
        converged: true,
    })
}

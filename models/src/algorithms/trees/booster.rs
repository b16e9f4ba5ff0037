//! The rounds of boosting, for any loss: a tree for each margin, with Newton steps as XGBoost defines them.

use std::sync::Arc;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warpframe_kernels::program::{Forest, MOST_TREE_DEPTH, NodeId, Op, TreeNode};
use warpframe_kernels::trees::{Loss, Measures, Objective, Sampling, SplitRule, TreeRows, TreeStart};

use super::grower::{Grower, NOISE, Tree, scale_for, scales};
use super::quantiles::Quantile;
use super::rows::{self, Shape};
use super::{N_ESTIMATORS, shares};
use crate::linalg::add_scaled;
use crate::model::Parameter;
use crate::options::{Kind, OptionSpec, Options};
use crate::registry::Training;
use crate::{Result, refuse};

pub(super) const LEARNING_RATE: OptionSpec =
    OptionSpec::new(&["learning_rate", "eta"], Kind::Positive(0.1), "What each tree's leaves are multiplied by.");
pub(super) const fn max_depth(default: i64) -> OptionSpec {
    OptionSpec::new(
        &["max_depth"],
        Kind::Between { least: 0, most: MOST_TREE_DEPTH as i64, default: Some(default) },
        "The most tests on a path; 0 for no limit.",
    )
}
pub(super) const MIN_CHILD_WEIGHT: OptionSpec =
    OptionSpec::new(&["min_child_weight"], Kind::NotNegative(1.0), "The least sum of hessians in a leaf.");
pub(super) const fn gamma(default: f64) -> OptionSpec {
    OptionSpec::new(&["gamma", "min_split_loss"], Kind::NotNegative(default), "A split must gain more than this.")
}
pub(super) const REG_ALPHA: OptionSpec =
    OptionSpec::new(&["reg_alpha"], Kind::NotNegative(0.0), "The L1 penalty on leaves.");
pub(super) const REG_LAMBDA: OptionSpec =
    OptionSpec::new(&["reg_lambda", "l2_regularization"], Kind::NotNegative(1.0), "The L2 penalty on leaves.");
pub(super) const SUBSAMPLE: OptionSpec =
    OptionSpec::new(&["subsample"], Kind::Share, "The share of the rows that each tree sees.");
pub(super) const COLSAMPLE_BYTREE: OptionSpec =
    OptionSpec::new(&["colsample_bytree"], Kind::Share, "The share of the features that each tree may use.");
pub(super) const COLSAMPLE_BYLEVEL: OptionSpec =
    OptionSpec::new(&["colsample_bylevel"], Kind::Share, "The share of those that each level may use.");
pub(super) const COLSAMPLE_BYNODE: OptionSpec =
    OptionSpec::new(&["colsample_bynode"], Kind::Share, "The share of those that each node tries.");
pub(super) const EARLY_STOPPING_ROUNDS: OptionSpec = OptionSpec::new(
    &["early_stopping_rounds", "n_iter_no_change"],
    Kind::Count { least: 1, default: None },
    "Hold some rows out, stop when their loss has not fallen for this many rounds, and keep the best round.",
);
pub(super) const VALIDATION_FRACTION: OptionSpec = OptionSpec::new(
    &["validation_fraction"],
    Kind::Inside(Some(0.1)),
    "The share of the rows that early stopping holds out.",
);

/// An algorithm's own options, and those of all boosting with these defaults.
macro_rules! boosting_options {
    (depth $depth:expr, gamma $gamma:expr, $($own:expr),+) => {{
        use crate::algorithms::trees::{MAX_BIN, N_ESTIMATORS, booster::*};
        use crate::options::{CATEGORICAL_FEATURES, SEED};
        &[$($own,)+ N_ESTIMATORS, LEARNING_RATE, max_depth($depth), MIN_CHILD_WEIGHT, gamma($gamma), REG_ALPHA, REG_LAMBDA, SUBSAMPLE,
          COLSAMPLE_BYTREE, COLSAMPLE_BYLEVEL, COLSAMPLE_BYNODE, EARLY_STOPPING_ROUNDS, VALIDATION_FRACTION, MAX_BIN,
          CATEGORICAL_FEATURES, SEED]
    }};
}
pub(super) use boosting_options;

/// What a round starts from.
pub(super) struct Round {
    /// Its losses are compared with other rounds'.
    pub judged: Measures,
    /// For each margin.
    pub slopes: Vec<(Loss, Measures)>,
}

pub(super) struct Booster<'a> {
    options: &'a Options,
    pub rows: Box<dyn TreeRows>,
    count: usize,
    grower: Grower,
    weight_scale: f64,
    /// How far a leaf may move each margin, before the learning rate.
    most_steps: Vec<f64>,
    /// What each margin's least gain is multiplied by.
    pub noises: Vec<f64>,
    /// What to do when the loss is no longer finite.
    pub advice: &'static str,
}

impl<'a> Booster<'a> {
    /// Bins the rows. Their margins are 0.
    pub fn new(
        training: &mut Training<'a>,
        target: NodeId,
        (loss, objective): (Loss, Option<Objective>),
        most_steps: Vec<f64>,
    ) -> Result<Booster<'a>> {
        let (options, count, mut tried) = (training.options, training.dataset.rows(), training.features.len());
        let mut random = ChaCha8Rng::seed_from_u64(options.seed());
        let share = options.count(&EARLY_STOPPING_ROUNDS).and(options.number(&VALIDATION_FRACTION));
        let held_out = (random.random(), share.map_or(0, |share| (share * f64::from(u32::MAX)).ceil() as u32));
        let (features, mut rows) =
            rows::bin(training, target, Shape { margins: most_steps.len(), channels: 2, held_out, objective })?;
        let first = rows.measure(loss)?;
        if share.is_some() && (first.weight == 0.0 || first.held_out_weight == 0.0) {
            refuse!("{count} rows are too few to hold out a validation_fraction of them and to learn from the rest");
        }
        let tried = [COLSAMPLE_BYTREE, COLSAMPLE_BYLEVEL, COLSAMPLE_BYNODE].map(|option| {
            tried = ((tried as f64 * options.number(&option).unwrap_or(1.0)) as usize).max(1);
            tried
        });
        let grower = Grower {
            features,
            channels: 2,
            most_depth: options.count(&max_depth(0)).filter(|&depth| depth > 0).unwrap_or(MOST_TREE_DEPTH),
            least_rows_to_split: 2,
            tried,
            persists: false,
            has_classes: false,
            random,
            watch: training.dataset.watch.clone(),
        };
        let weight_scale = scale_for(first.weight, count);
        let noises = vec![1.0; most_steps.len()];
        Ok(Booster { options, rows, count, grower, weight_scale, most_steps, noises, advice: "lower learning_rate" })
    }

    fn number(&self, option: &OptionSpec) -> f64 {
        self.options.number(option).unwrap_or_default()
    }

    /// Of all training rows' residuals, or of their sizes.
    pub fn quantile(&mut self, level: f64, of_sizes: bool) -> Result<f64> {
        Ok(Quantile { level, of_sizes, weight_scale: self.weight_scale }.of_all(&mut *self.rows)?.into())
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
            least_gain: self.number(&gamma(0.0)) * self.noises[margin] / gain_unit,
            noise: NOISE,
            by_entropy: 0,
        };
        let mut tree = self.grower.grow(&mut *self.rows, listed, rule)?;

        let newton = |sums: &[i64]| {
            let shrunk = ((sums[1] as f64).abs() - rule.l1).max(0.0).copysign(-sums[1] as f64);
            let step = shrunk / (sums[0] as f64 + rule.l2) * hessian_scale / gradient_scale;
            step.clamp(-self.most_steps[margin], self.most_steps[margin])
        };
        let quantiles = match loss {
            Loss::Quantile(level) => {
                Some(Quantile { level, of_sizes: false, weight_scale: self.weight_scale }.of_leaves(
                    &mut *self.rows,
                    &tree.nodes,
                    &start.sampling,
                )?)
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

    /// Each of `sums` is a base, and what a unit of its margin adds to that. Returns those sums as nodes, and what was learned.
    pub fn run(
        mut self,
        training: &mut Training,
        sums: &[(f64, f64)],
        measure: impl Fn(&mut Booster) -> Result<Round>,
    ) -> Result<(Vec<NodeId>, Vec<Parameter>)> {
        let (rounds, patience) =
            (self.options.count(&N_ESTIMATORS).unwrap_or_default(), self.options.count(&EARLY_STOPPING_ROUNDS));
        let (mut trees, mut best) = (Vec::new(), (f64::INFINITY, 1));
        for round in 0..=rounds {
            let Round { judged, slopes } = measure(&mut self)?;
            if !slopes.iter().all(|(_, own)| (own.loss + own.gradient_size + own.hessian).is_finite()) {
                refuse!("boosting diverged in round {round}; {}", self.advice);
            }
            self.grower.watch.iterated(round, rounds, Some(judged.loss / judged.weight));
            if round > 0 && (patience.is_none() || judged.held_out_loss < best.0) {
                best = (judged.held_out_loss, round);
            }
            if round == rounds || patience.is_some_and(|patience| round >= best.1.saturating_add(patience)) {
                break;
            }
            for (margin, (loss, measures)) in slopes.iter().enumerate() {
                trees.push(self.add_tree(*loss, margin, measures)?);
            }
        }

        let (features, width) = (&self.grower.features, training.features.len());
        let (mut forest, mut gains) = (Forest::new(width, 1, sums.iter().map(|sum| sum.0).collect()), vec![0.0; width]);
        for (number, (tree, units)) in trees.iter().take(best.1 * sums.len()).enumerate() {
            let margin = number % sums.len();
            let leaf = |id: usize| TreeNode::Leaf(f64::from(tree.nodes[id].value) * sums[margin].1);
            tree.add_to(&mut forest, margin, features, *units, leaf)?;
            add_scaled(&mut gains, units[0], &tree.gains(width));
        }
        let learned = vec![
            Parameter::by_feature("feature_importances", shares(gains)),
            Parameter::scalar("n_estimators", best.1 as f64),
        ];
        Ok((training.dataset.graph.outputs(Op::Forest(Arc::new(forest)), &features.inputs), learned))
    }
}

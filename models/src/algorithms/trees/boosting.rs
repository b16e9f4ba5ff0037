//! Gradient boosting for classes and quantities.

use warpframe_kernels::program::NodeId;
use warpframe_kernels::trees::{BinNode, Loss};

use super::booster::{Booster, Round, boosting_options};
use super::link::Link;
use super::rows;
use crate::options::{CLASS_WEIGHT, Kind, OptionSpec, POS_LABEL};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::target::{Target, weigh_classes};
use crate::{Result, refuse};

/// A Poisson leaf moves the log of the rate by at most this, before the learning rate.
const MOST_POISSON_STEP: f64 = 0.7;
/// Without a slope, the Huber loss is linear for the residuals above this quantile of their sizes.
const HUBER_LEVEL: f64 = 0.9;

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

pub(crate) static GRADIENT_BOOSTING_CLASSIFIER: Algorithm = Algorithm {
    names: &["gradient_boosting_classifier"],
    about: "Boosted trees for the log loss, with a tree for each class in each round if there are more than two. Learns \
            `feature_importances`, the shares of the total gain, and `n_estimators`, the rounds kept.",
    task: Task::Classifier,
    options: boosting_options!(depth 6, gamma 0.0, CLASS_WEIGHT, SCALE_POS_WEIGHT, POS_LABEL),
    inputs: Inputs::Numbered,
    effort: 200.0,
    fit,
};

pub(crate) static GRADIENT_BOOSTING_REGRESSOR: Algorithm = Algorithm {
    names: &["gradient_boosting_regressor"],
    about: "Boosted trees for a quantity. Learns `feature_importances`, the shares of the total gain, and \
            `n_estimators`, the rounds kept.",
    task: Task::Regressor,
    options: boosting_options!(depth 6, gamma 0.0, LOSS, QUANTILE, HUBER_SLOPE),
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

fn fit(training: &mut Training) -> Result<Fitted> {
    let Objective { loss, link, target, centre, mut starts } = objective(training)?;
    let most_steps = vec![if loss == Loss::Poisson { MOST_POISSON_STEP } else { f64::INFINITY }; starts.len()];
    let mut booster = Booster::new(training, target, (loss, None), most_steps)?;
    match loss {
        Loss::Quantile(level) => starts[0] = booster.quantile(level, false)?,
        Loss::Huber(_) => starts[0] = booster.quantile(0.5, false)?,
        _ => {}
    }
    for (margin, &start) in starts.iter().enumerate() {
        booster.rows.advance(&[BinNode { value: start as f32, ..BinNode::default() }], margin)?;
    }
    let measure = |booster: &mut Booster| {
        if loss != Loss::Huber(0.0) {
            let judged = booster.rows.measure(loss)?;
            return Ok(Round { judged, slopes: vec![(loss, judged); starts.len()] });
        }
        // A slope that follows the residuals makes one round's loss no match for another's. Where nearly all residuals
        // are 0, their mean size is still a scale.
        let (judged, usual) = (booster.rows.measure(Loss::Quantile(0.5))?, booster.quantile(HUBER_LEVEL, true)?);
        let loss = Loss::Huber(if usual > 0.0 { usual } else { (2.0 * judged.loss / judged.weight) as f32 as f64 });
        Ok(Round { judged, slopes: vec![(loss, booster.rows.measure(loss)?)] })
    };
    let sums = Vec::from_iter(starts.iter().map(|&start| (centre + f64::from(start as f32), 1.0)));
    let (sums, parameters) = booster.run(training, &sums, measure)?;
    Ok(Fitted::new(link.of_sums(&mut training.dataset.graph, &sums), parameters))
}

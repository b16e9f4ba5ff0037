//! Boosts the parameters of a loss that is a row program, from the constants that minimize it.

use std::f64::consts::FRAC_PI_2;

use arrow::datatypes::DataType::Float32;
use faer::prelude::Solve;
use faer::{Mat, Side};
use warpframe_kernels::passes::Moments;
use warpframe_kernels::program::{Graph, NodeId};
use warpframe_kernels::trees::{Loss, Objective};

use super::booster::{Booster, Round};
use crate::calculus::{Term, Terms};
use crate::model::Parameter;
use crate::registry::Training;
use crate::{Error, Result};

const MOST_ITERATIONS: usize = 100;
/// The constants are found once a step would gain less than this share of what the loss varies by among the rows.
const TOLERANCE: f64 = 1e-9;

/// A row's loss, and what it says about the raw parameters.
pub(super) struct Slopes<'g> {
    pub loss: Term<'g>,
    pub gradients: Vec<Term<'g>>,
    /// Entries of its curvature, on and below the diagonal. The others are 0.
    pub curvature: Vec<([usize; 2], Term<'g>)>,
}

/// A raw parameter is `start + unit * margin`, within its range.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub start: f64,
    pub unit: f64,
    pub range: [f64; 2],
    /// Of its margin, in one step.
    pub most_step: f64,
    /// Whether its trees fit each row's own step, with all rows counting alike.
    pub is_even: bool,
}

impl Axis {
    pub fn free(start: f64) -> Axis {
        Axis { start, unit: 1.0, range: [f64::NEG_INFINITY, f64::INFINITY], most_step: f64::INFINITY, is_even: false }
    }

    fn confined(self, raw: Term<'_>) -> Term<'_> {
        if self.range[0].is_finite() { raw.within(self.range) } else { raw }
    }
}

/// Builds on the raw parameters and on the known nodes.
pub(super) trait Losses: for<'g> Fn(&[Term<'g>], &[NodeId]) -> Result<Slopes<'g>> {}

impl<F: for<'g> Fn(&[Term<'g>], &[NodeId]) -> Result<Slopes<'g>>> Losses for F {}

/// Gives a closure the lifetimes of [`Losses`].
pub(super) fn losses(build: impl for<'g> Fn(&[Term<'g>], &[NodeId]) -> Result<Slopes<'g>>) -> impl Losses {
    build
}

/// The means over all rows, for constant parameters.
pub(super) struct Means {
    loss: f64,
    loss_deviation: f64,
    gradient: Mat<f64>,
    pub curvature: Mat<f64>,
}

/// `None` where some row's are not finite.
pub(super) fn means(
    training: &mut Training,
    axes: &[Axis],
    known: &[NodeId],
    losses: &impl Losses,
) -> Result<Option<Means>> {
    // It must outlast the nodes that are added here.
    training.dataset.keep(training.weight.as_slice())?;
    training.dataset.scratch(|dataset| {
        let terms = Terms::on(&mut dataset.graph);
        let raw = Vec::from_iter(axes.iter().map(|axis| terms.number(axis.start)));
        let Slopes { loss, gradients, curvature } = losses(&raw, known)?;
        let (places, entries): (Vec<_>, Vec<_>) = curvature.into_iter().unzip();
        let nodes = Vec::from_iter([loss].iter().chain(&gradients).chain(&entries).map(|term| term.node));
        let pass = Moments(dataset.features(&nodes, training.weight)?);
        let found = dataset.run(&pass)?;
        let (size, mut curvature) = (axes.len(), Mat::zeros(axes.len(), axes.len()));
        for ([row, column], entry) in places.into_iter().zip(&found[1 + size..]) {
            curvature[(row, column)] = entry.mean().0;
        }
        let is_finite = found.iter().all(|column| column.missing == 0 && !column.has_infinity());
        let gradient = Mat::from_fn(size, 1, |at, _| found[1 + at].mean().0);
        Ok(is_finite.then(|| Means {
            loss: found[0].mean().0,
            loss_deviation: found[0].variance().sqrt(),
            gradient,
            curvature,
        }))
    })
}

/// Moves the starts, where the means are `here`, to the best constants, by Levenberg and Marquardt's method.
pub(super) fn fit_constants(
    training: &mut Training,
    axes: &mut [Axis],
    mut here: Means,
    known: &[NodeId],
    losses: &impl Losses,
) -> Result<Means> {
    let mut caution = 1e-3;
    for _ in 0..MOST_ITERATIONS {
        let mut matrix = here.curvature.clone();
        (0..axes.len()).for_each(|at| matrix[(at, at)] = matrix[(at, at)] * (1.0 + caution) + f64::MIN_POSITIVE);
        let Ok(factors) = matrix.llt(Side::Lower) else { break };
        let step = factors.solve(&here.gradient);
        let moved = |(at, axis): (usize, &Axis)| {
            let start = axis.start - step[(at, 0)].clamp(-axis.most_step, axis.most_step);
            Axis { start: start.clamp(axis.range[0], axis.range[1]), ..*axis }
        };
        let trial = Vec::from_iter(axes.iter().enumerate().map(moved));
        let gain: f64 = (0..axes.len()).map(|at| here.gradient[(at, 0)] * (axes[at].start - trial[at].start)).sum();
        if gain.is_nan() || gain.abs() <= TOLERANCE * here.loss_deviation {
            break;
        }
        let there = match means(training, &trial, known, losses) {
            // A step out of a function's domain is just too long.
            Err(Error::Kernel(error)) if error.is_of_data() => None,
            there => there?,
        };
        match there.filter(|there| there.loss < here.loss) {
            Some(there) => {
                axes.copy_from_slice(&trial);
                (here, caution) = (there, (caution / 10.0).max(1e-9));
            }
            None => caution = (caution * 10.0).max(0.1),
        }
        training.dataset.watch.check()?;
    }
    Ok(here)
}

/// The curvature must be its diagonal. Returns the raw parameters as nodes, and what was learned.
pub(super) fn boost(
    training: &mut Training,
    axes: &[Axis],
    known: &[NodeId],
    losses: &impl Losses,
    advice: &'static str,
) -> Result<(Vec<NodeId>, Vec<Parameter>)> {
    let mut graph = Graph::default();
    let types = axes.iter().map(|_| &Float32).chain(known.iter().map(|&node| training.dataset.graph.data_type(node)));
    let inputs = Vec::from_iter(types.enumerate().map(|(column, data_type)| graph.input(column, data_type.clone())));
    let terms = Terms::on(&mut graph);
    let raw = axes.iter().zip(&inputs).map(|(axis, &margin)| axis.confined(terms.of(margin) * axis.unit + axis.start));
    let Slopes { loss, gradients, curvature } = losses(&Vec::from_iter(raw), &inputs[axes.len()..])?;
    let by_margin =
        (axes.iter().zip(gradients).zip(curvature)).flat_map(|((axis, gradient), (_, hessian))| match axis.is_even {
            true => [gradient / hessian / axis.unit, terms.number(1.0)],
            false => [gradient * axis.unit, hessian * axis.unit * axis.unit],
        });
    let outputs = Vec::from_iter([loss].into_iter().chain(by_margin).map(|term| term.node));
    let not_a_number = graph.number(f64::NAN, &Float32);
    let narrowed = |output| {
        let output = graph.cast(output, Float32);
        graph.or_else(output, not_a_number)
    };
    let outputs = Vec::from_iter(outputs.into_iter().map(narrowed));

    known.iter().for_each(|&node| training.dataset.also_read(node));
    let objective = Objective { known, program: &graph.program(&outputs) };
    let most_steps = axes.iter().map(|axis| axis.most_step).collect();
    let mut booster = Booster::new(training, known[0], (Loss::Given(0), Some(objective)), most_steps)?;
    booster.advice = advice;
    let measure = |booster: &mut Booster| {
        let slopes = (0..axes.len()).map(Loss::Given).map(|loss| Ok((loss, booster.rows.measure(loss)?)));
        let slopes = slopes.collect::<Result<Vec<_>>>()?;
        for (at, (_, own)) in slopes.iter().enumerate().filter(|(at, _)| axes[*at].is_even) {
            // The steps' variance, from their mean size.
            booster.noises[at] = FRAC_PI_2 * (own.gradient_size / own.weight).powi(2);
        }
        Ok(Round { judged: slopes[0].1, slopes })
    };
    let (sums, learned) =
        booster.run(training, &Vec::from_iter(axes.iter().map(|axis| (axis.start, axis.unit))), measure)?;
    let terms = Terms::on(&mut training.dataset.graph);
    Ok((axes.iter().zip(sums).map(|(axis, sum)| axis.confined(terms.of(sum)).node).collect(), learned))
}

//! Families of distributions, as row programs.
//!
//! Each has *raw* parameters, which take any value and are orthogonal: their Fisher matrix is diagonal. The Weibull's is
//! not, and depends on the censoring, so there it is the diagonal of what each row's time at risk adds.

use std::f64::consts::{LN_2, PI, TAU};
use std::sync::Arc;

use arrow::datatypes::DataType::Int32;
use parking_lot::Mutex;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use warpframe_kernels::program::Comparison::{Equal, Greater, GreaterOrEqual};
use warpframe_kernels::program::{Curve, Special};

use crate::calculus::Term;

/// A logarithm may be this far from its start.
const LOG_RANGE: f64 = 20.0;
/// Keeps a row's cumulative hazard within Float32.
const MOST_LOG_HAZARD: f64 = 50.0;
/// The dispersion's information is tabulated for the logarithms of rates up to this size.
const TABLE_RANGE: f64 = 7.0;
const TABLE_STEP: f64 = 0.5;

/// Model files hold these names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Family {
    Normal,
    LogNormal,
    Gamma,
    Poisson,
    StudentT,
    NegativeBinomial,
    Tweedie { power: f64 },
    Weibull,
}

/// A Tweedie value is the sum of a Poisson number of gamma terms.
struct Compound<'g> {
    rate: Term<'g>,
    shape: Term<'g>,
    scale: Term<'g>,
}

fn term_shape(power: f64) -> f64 {
    (2.0 - power) / (power - 1.0)
}

impl<'g> Compound<'g> {
    fn new(parameters: &[Term<'g>], power: f64) -> Compound<'g> {
        let (mean, dispersion) = (parameters[0].ln(), parameters[1].ln());
        Compound {
            rate: (mean * (2.0 - power) - dispersion - (2.0 - power).ln()).exp(),
            shape: mean.terms.number(term_shape(power)),
            scale: (mean * (power - 1.0) + dispersion + (power - 1.0).ln()).exp(),
        }
    }
}

/// The mean square of the log dispersion's score, by the midpoint rule in a root of the value that smooths its density at 0.
fn dispersion_information(rate: f64, shape: f64) -> f64 {
    let (mean, deviation, root) = (rate * shape, (rate * shape * (1.0 + shape)).sqrt(), (2.0 / shape).max(1.0));
    let ends = [(mean - 8.0 * deviation).max(0.0), mean + 8.0 * deviation + shape + 6.0 * shape.sqrt() + 15.0];
    let ([low, high], points) = (ends.map(|end| end.powf(root.recip())), 64 + 8 * shape.max(root) as usize);
    let width = (high - low) / points as f64;
    let share = |point: usize| {
        let t = low + (point as f64 + 0.5) * width;
        let (value, given) = (t.powf(root), [rate.ln() + shape * root * t.ln(), shape, 0.0]);
        let score = rate + value - (1.0 + shape) * Special::CompoundCount.of(given);
        (Special::CompoundSeries.of(given) - rate - value).exp() * root / t * width * score * score
    };
    (-rate).exp() * rate * rate + (0..points).map(share).sum::<f64>()
}

/// That information in any row: a curve that is right for few terms and for many, times a tabulated correction.
fn tabulated_information(rate: Term<'_>, shape: f64) -> Term<'_> {
    let correction = |knot: usize| {
        let rate = (knot as f64 * TABLE_STEP - TABLE_RANGE).exp();
        dispersion_information(rate, shape) * (2.0 + 1.0 / (rate * (1.0 + shape)))
    };
    // A fit asks at each step, and a fit for each group in each group.
    static LAST: Mutex<Option<(f64, Arc<[f64]>)>> = Mutex::new(None);
    let known = LAST.lock().clone().filter(|last| last.0 == shape).map(|last| last.1);
    let table = known.unwrap_or_else(|| {
        let table: Arc<[f64]> =
            (0..=(2.0 * TABLE_RANGE / TABLE_STEP) as usize).into_par_iter().map(correction).collect();
        LAST.lock().insert((shape, table)).1.clone()
    });
    let place = (rate.ln().within([-TABLE_RANGE, TABLE_RANGE]) + TABLE_RANGE) / TABLE_STEP;
    let knot = place.call("floor");
    let [below, above] = [0, 1].map(|first| {
        rate.terms.add(|graph| {
            let position = graph.cast(knot.node, Int32);
            graph.pick(table[first..].to_vec(), position)
        })
    });
    (below + (place - knot) * (above - below)) / (2.0 + 1.0 / (rate * (1.0 + shape)))
}

/// The logarithm of a Weibull's cumulative hazard.
fn log_hazard<'g>(parameters: &[Term<'g>], time: Term<'g>) -> Term<'g> {
    parameters[1] * (time.ln() - parameters[0].ln())
}

impl Family {
    pub fn parameters(self) -> &'static [&'static str] {
        match self {
            Family::Normal | Family::LogNormal => &["loc", "scale"],
            Family::Gamma => &["mean", "shape"],
            Family::Poisson => &["rate"],
            Family::StudentT => &["loc", "scale", "df"],
            Family::NegativeBinomial => &["mean", "size"],
            Family::Tweedie { .. } => &["mean", "dispersion"],
            Family::Weibull => &["scale", "shape"],
        }
    }

    /// Whether the first raw parameter is a location, in the units of the second's exponential. All others are logarithms.
    pub fn has_location(self) -> bool {
        matches!(self, Family::Normal | Family::LogNormal | Family::StudentT)
    }

    /// If values cannot be negative: whether they can be 0.
    pub fn takes_zero(self) -> Option<bool> {
        match self {
            Family::Normal | Family::StudentT => None,
            Family::LogNormal | Family::Gamma | Family::Weibull => Some(false),
            _ => Some(true),
        }
    }

    /// Raw parameters for about this mean and variance, which for a lognormal are the logarithm's.
    pub fn guess(self, mean: f64, variance: f64) -> Vec<f64> {
        match self {
            Family::Normal | Family::LogNormal => vec![mean, variance.ln() / 2.0],
            Family::StudentT => vec![mean, variance.ln() / 2.0, 1.0],
            Family::Gamma => vec![mean.ln(), (mean * mean / variance).ln()],
            Family::Poisson => vec![mean.ln()],
            Family::NegativeBinomial => vec![mean.ln(), (mean * mean / (variance - mean).max(mean / 10.0)).ln()],
            Family::Tweedie { power } => vec![mean.ln(), variance.ln() - power * mean.ln()],
            Family::Weibull => vec![mean.ln(), 0.0],
        }
    }

    /// How far a raw parameter may go from `start`. A shape ends where the family has become its limit.
    pub fn range(self, parameter: usize, start: f64) -> [f64; 2] {
        match (self, parameter) {
            (_, 0) if self.has_location() => [f64::NEG_INFINITY, f64::INFINITY],
            (Family::StudentT, 2) => [-7.0, 7.0],
            (Family::NegativeBinomial, 1) => [-12.0, 11.0],
            (Family::Gamma, 1) => [-12.0, 20.0],
            (Family::Weibull, 1) => [-4.0, 8.0],
            _ => [start - LOG_RANGE, start + LOG_RANGE],
        }
    }

    pub fn of_raw<'g>(self, raw: &[Term<'g>]) -> Vec<Term<'g>> {
        match self {
            Family::Normal | Family::LogNormal => vec![raw[0], raw[1].exp()],
            // At least one degree of freedom leaves it a mean. The factor makes the scale orthogonal to them.
            Family::StudentT => {
                let freedom = raw[2].exp() + 1.0;
                vec![raw[0], raw[1].exp() * freedom / (freedom + 1.0), freedom]
            }
            _ => raw.iter().map(|raw| raw.exp()).collect(),
        }
    }

    /// The mean, or a Weibull's median.
    pub fn prediction<'g>(self, parameters: &[Term<'g>]) -> Term<'g> {
        match self {
            Family::LogNormal => (parameters[0] + parameters[1].squared() / 2.0).exp(),
            Family::Weibull => parameters[0] * (LN_2.ln() / parameters[1]).exp(),
            _ => parameters[0],
        }
    }

    /// Minus the log likelihood of `y`, where the family has such a value. Only a Weibull reads `event`, which is 0 or 1.
    pub fn surprise<'g>(self, parameters: &[Term<'g>], y: Term<'g>, event: Term<'g>) -> Term<'g> {
        let (first, last) = (parameters[0], parameters[parameters.len() - 1]);
        match self {
            Family::Normal => ((y - first) / last).squared() / 2.0 + last.ln() + TAU.ln() / 2.0,
            Family::LogNormal => Family::Normal.surprise(parameters, y.ln(), event) + y.ln(),
            Family::Gamma => last * (y / first - (y.ln() - first.ln()) - last.ln()) + last.ln_gamma() + y.ln(),
            Family::Poisson => first - y * first.ln() + (y + 1.0).ln_gamma(),
            Family::StudentT => {
                let (half, distance) = ((last + 1.0) / 2.0, ((y - first) / parameters[1]).squared() / last);
                let constant = (last / 2.0).ln_gamma() - half.ln_gamma() + (last * PI).ln() / 2.0;
                half * distance.ln_one_plus() + parameters[1].ln() + constant
            }
            Family::NegativeBinomial => {
                let ways = (y + last).ln_gamma() - last.ln_gamma() - (y + 1.0).ln_gamma();
                (y + last) * (first / last).ln_one_plus() - y * (first.ln() - last.ln()) - ways
            }
            Family::Tweedie { power } => {
                // The series is computed in every row, and is shortest for a small value.
                let Compound { rate, shape, scale } = Compound::new(parameters, power);
                let log = y.when(Greater, 0.0, y, f64::MIN_POSITIVE).ln();
                let series = (rate.ln() + shape * (log - scale.ln())).special(Special::CompoundSeries, &[shape]);
                rate + y.when(Equal, 0.0, 0.0, y / scale + log - series)
            }
            Family::Weibull => {
                let log = log_hazard(parameters, y);
                log.at_most(MOST_LOG_HAZARD).exp() - event * (log + last.ln() - y.ln())
            }
        }
    }

    /// As [`Family::surprise`], and infinite for any other value.
    pub fn surprise_of_any<'g>(self, parameters: &[Term<'g>], y: Term<'g>, event: Term<'g>) -> Term<'g> {
        let surprise = self.surprise(parameters, y, event);
        let if_possible =
            |takes_zero| y.when(if takes_zero { GreaterOrEqual } else { Greater }, 0.0, surprise, f64::INFINITY);
        self.takes_zero().map_or(surprise, if_possible)
    }

    /// Each raw parameter's Fisher information.
    pub fn information<'g>(self, parameters: &[Term<'g>], y: Term<'g>) -> Vec<Term<'g>> {
        let (first, last) = (parameters[0], parameters[parameters.len() - 1]);
        let trigamma = |x: Term<'g>| x.special(Special::Trigamma, &[]);
        match self {
            Family::Normal | Family::LogNormal => vec![1.0 / last.squared(), y.terms.number(2.0)],
            Family::Gamma => vec![last, last * (last * trigamma(last) - 1.0)],
            Family::Poisson => vec![first],
            Family::StudentT => {
                let (above, further) = (last + 1.0, last + 3.0);
                let of_freedom = (trigamma(last / 2.0) - trigamma(above / 2.0)) / 4.0
                    - ((last + 5.0) / 2.0 + 2.0 / above) / (last * above * further);
                vec![
                    above / further / parameters[1].squared(),
                    2.0 * last / further,
                    of_freedom * (last - 1.0).squared(),
                ]
            }
            Family::NegativeBinomial => {
                vec![first * last / (first + last), first.special(Special::SizeInformation, &[last])]
            }
            Family::Tweedie { power } => {
                let rate = Compound::new(parameters, power).rate;
                vec![rate * (2.0 - power), tabulated_information(rate, term_shape(power))]
            }
            Family::Weibull => {
                let log = log_hazard(parameters, y).at_most(MOST_LOG_HAZARD);
                vec![last.squared() * log.exp(), (1.0 + log.squared()) * log.exp()]
            }
        }
    }

    /// For a level strictly between 0 and 1.
    pub fn quantile<'g>(self, parameters: &[Term<'g>], level: f64) -> Term<'g> {
        let (first, last) = (parameters[0], parameters[parameters.len() - 1]);
        let given = first.terms.number(level);
        match self {
            Family::Normal => {
                first + last * first.terms.add(|graph| graph.curve(Curve::Normal { margin: 1e-300 }, given.node))
            }
            Family::LogNormal => Family::Normal.quantile(parameters, level).exp(),
            Family::Gamma => given.special(Special::GammaQuantile, &[last]) * first / last,
            Family::Poisson => given.special(Special::PoissonQuantile, parameters),
            Family::StudentT => first + parameters[1] * given.special(Special::StudentQuantile, &[last]),
            Family::NegativeBinomial => given.special(Special::NegativeBinomialQuantile, parameters),
            Family::Tweedie { power } => {
                let Compound { rate, shape, scale } = Compound::new(parameters, power);
                given.special(Special::CompoundQuantile, &[rate, shape]) * scale
            }
            Family::Weibull => first * ((-(-level).ln_1p()).ln() / last).exp(),
        }
    }
}

/// The chance that a Weibull time is above this one.
pub(crate) fn survival<'g>(parameters: &[Term<'g>], time: f64) -> Term<'g> {
    (-log_hazard(parameters, parameters[0].terms.number(time)).exp()).exp()
}

#[cfg(test)]
mod tests;

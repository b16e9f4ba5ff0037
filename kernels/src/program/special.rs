//! The special functions of probability distributions, on Float64. Every loop is bounded, whatever its arguments.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array};
use arrow::buffer::NullBuffer;
use libm::{erfc, lgamma};

use crate::simd::Real;

/// From here on, the asymptotic series of digamma and trigamma are exact to rounding.
const ASYMPTOTIC: f64 = 12.0;
/// Past these shapes a limiting distribution is good to 1e-6, and a continued fraction slow or inexact.
const NORMAL_SHAPE: f64 = 1e4;
const GAMMA_SHAPE: f64 = 1e7;
const MOST_TERMS: usize = 4000;
const MOST_SEARCHES: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Special {
    LnOnePlus,
    LnGamma,
    Digamma,
    Trigamma,
    /// Of a negative binomial's mean and size: the Fisher information of the size's logarithm.
    SizeInformation,
    /// Of z and a: the logarithm of the sum of exp(jz) / (j! Γ(ja)) for j from 1 on.
    CompoundSeries,
    /// Its derivative by z, which is the mean of j.
    CompoundCount,
    /// Each quantile takes its level first. Then the shape, for a scale of 1.
    GammaQuantile,
    /// Then the degrees of freedom.
    StudentQuantile,
    /// Then the rate.
    PoissonQuantile,
    /// Then the mean and the size.
    NegativeBinomialQuantile,
    /// Then the rate of a Poisson number of gamma terms, and their shape, for a scale of 1.
    CompoundQuantile,
}

fn digamma(mut x: f64) -> f64 {
    let mut sum = 0.0;
    while x > 0.0 && x < ASYMPTOTIC {
        (sum, x) = (sum - 1.0 / x, x + 1.0);
    }
    let s = 1.0 / (x * x);
    sum + x.ln() - 0.5 / x - s * (1.0 / 12.0 - s * (1.0 / 120.0 - s * (1.0 / 252.0 - s * (1.0 / 240.0 - s / 132.0))))
}

fn trigamma(mut x: f64) -> f64 {
    let mut sum = 0.0;
    while x > 0.0 && x < ASYMPTOTIC {
        (sum, x) = (sum + 1.0 / (x * x), x + 1.0);
    }
    let s = 1.0 / (x * x);
    let series = 1.0 / 6.0 - s * (1.0 / 30.0 - s * (1.0 / 42.0 - s * (1.0 / 30.0 - s * 5.0 / 66.0)));
    sum + (1.0 + 0.5 / x + s * series) / x
}

/// The mean of trigamma over the counts is an integral of their generating function, which is smooth in ln t.
fn size_information(mean: f64, size: f64) -> f64 {
    const STEP: f64 = 0.75;
    let (least, mut sum) = (0.01 / size.max(mean).max(mean / size).max(1.0), 0.0);
    let points = std::iter::successors(Some(25.0 / size), |t| Some(t * (-STEP).exp()));
    for t in points.take(MOST_SEARCHES).take_while(|&t| t > least) {
        let fallen = -(-t).exp_m1();
        let generated = -(-size * (mean * fallen / size).ln_1p()).exp_m1();
        sum += t * (-size * t).exp() * (t / fallen * generated + (-mean * t).exp_m1());
    }
    sum * STEP * size * size
}

/// Visits whole numbers from 1 on, outwards from a bell's peak, until `is_large` says that they no longer count. A wide
/// bell is sampled, and each visit stands for as many numbers as this returns.
fn around(peak: f64, deviation: f64, mut is_large: impl FnMut(f64) -> bool) -> f64 {
    let (peak, stride) = (peak.round().max(1.0), (deviation / 4.0).floor().max(1.0));
    for (first, step) in [(peak, stride), (peak - stride, -stride)] {
        let mut numbers = (0..MOST_TERMS).map(|at| first + at as f64 * step);
        numbers.all(|number| number >= 1.0 && is_large(number));
    }
    stride
}

/// [`Special::CompoundSeries`] and [`Special::CompoundCount`].
fn compound(z: f64, shape: f64) -> [f64; 2] {
    let peak = ((z - shape * shape.ln()) / (1.0 + shape)).exp();
    let term = |j: f64| j * z - lgamma(j + 1.0) - lgamma(j * shape);
    let (top, mut sum, mut moment) = (term(peak.round().max(1.0)), 0.0, 0.0);
    let stride = around(peak, (peak / (1.0 + shape)).sqrt(), |j| {
        let share = (term(j) - top).exp();
        (sum, moment) = (sum + share, moment + j * share);
        share > 1e-13
    });
    [top + (sum * stride).ln(), moment / sum]
}

/// 1 / (first + a₁ / (b₁ + a₂ / ...)), by Lentz's method.
fn continued(first: f64, terms: impl Fn(f64) -> [f64; 2]) -> f64 {
    let nonzero = |x: f64| if x == 0.0 { 1e-300 } else { x };
    let (mut value, mut upper, mut lower) = (nonzero(first), nonzero(first), 0.0);
    for n in 1..MOST_TERMS {
        let [a, b] = terms(n as f64);
        (upper, lower) = (nonzero(b + a / upper), 1.0 / nonzero(b + a * lower));
        value *= upper * lower;
        if (upper * lower - 1.0).abs() < 1e-14 {
            break;
        }
    }
    1.0 / value
}

fn gamma_below(shape: f64, x: f64) -> f64 {
    if shape > NORMAL_SHAPE {
        return 0.5 * erfc((1.0 - 1.0 / (9.0 * shape) - (x / shape).cbrt()) * (4.5 * shape).sqrt());
    }
    let front = (shape * x.ln() - x - lgamma(shape)).exp();
    if x > shape + 1.0 {
        return 1.0 - front * continued(x + 1.0 - shape, |n| [n * (shape - n), x + 1.0 - shape + 2.0 * n]);
    }
    let terms = (1..=MOST_TERMS)
        .scan(1.0 / shape, |next, n| Some(std::mem::replace(next, *next * x / (shape + n as f64))))
        .take_while(|term| term * shape > 1e-16);
    front * terms.sum::<f64>()
}

/// The incomplete beta function at `odds / (1 + odds)`.
fn beta_below(a: f64, b: f64, odds: f64) -> f64 {
    if b > GAMMA_SHAPE {
        return gamma_below(a, (b + (a - 1.0) / 2.0) * odds.ln_1p());
    }
    let front = (lgamma(a + b) - lgamma(a) - lgamma(b) - a * odds.recip().ln_1p() - b * odds.ln_1p()).exp();
    let is_upper = odds * (b + 1.0) > a + 1.0;
    let (a, b, x) = if is_upper { (b, a, 1.0 / (1.0 + odds)) } else { (a, b, odds / (1.0 + odds)) };
    let terms = |n: f64| {
        let m = (n / 2.0).floor();
        let above = if n == 2.0 * m { m * (b - m) } else { -(a + m) * (a + b + m) };
        [above * x / ((a + n - 1.0) * (a + n)), 1.0]
    };
    let near = front / a * continued(1.0, terms);
    if is_upper { 1.0 - near } else { near }
}

fn compound_below(rate: f64, shape: f64, x: f64) -> f64 {
    let mut sum = 0.0;
    let stride = around(rate, (rate / shape.max(1.0)).sqrt(), |j| {
        let chance = (j * rate.ln() - rate - lgamma(j + 1.0)).exp();
        sum += chance * gamma_below(j * shape, x);
        chance * rate.max(1.0).sqrt() > 1e-13
    });
    (-rate).exp() + sum * stride
}

/// Where a rising function of a positive number reaches `level`: by doubling steps in the logarithm, and then the Illinois rule.
fn reaching(level: f64, guess: f64, rising: impl Fn(f64) -> f64) -> f64 {
    let at = |log: f64| (log, rising(log.exp()) - level);
    let (mut old, mut step) = (at(guess.ln()), 0.25);
    let mut new = old;
    while (new.1 < 0.0) == (old.1 < 0.0) {
        if step > 1e3 {
            return if new.1 < 0.0 { f64::INFINITY } else { 0.0 };
        }
        (old, new, step) = (new, at((new.0 + if new.1 < 0.0 { step } else { -step }).clamp(-700.0, 700.0)), 2.0 * step);
    }
    for _ in 0..MOST_SEARCHES {
        if new.1 == 0.0 || (new.0 - old.0).abs() < 1e-12 {
            break;
        }
        let next = at(new.0 - new.1 * (new.0 - old.0) / (new.1 - old.1));
        (old, new) = (if (next.1 < 0.0) == (new.1 < 0.0) { (old.0, old.1 / 2.0) } else { new }, next);
    }
    new.0.exp()
}

/// The least count whose chance of not being exceeded reaches `level`. `up_to` gives that chance for a real count plus 1.
fn count_reaching(level: f64, mean: f64, up_to: impl Fn(f64) -> f64) -> f64 {
    (reaching(level, mean + 1.0, up_to) * (1.0 - 1e-11)).floor()
}

impl Special {
    pub fn of(self, [x, a, b]: [f64; 3]) -> f64 {
        match self {
            Special::LnOnePlus => x.ln_1p(),
            Special::LnGamma => lgamma(x),
            Special::Digamma => digamma(x),
            Special::Trigamma => trigamma(x),
            Special::SizeInformation => size_information(x, a),
            Special::CompoundSeries => compound(x, a)[0],
            Special::CompoundCount => compound(x, a)[1],
            Special::GammaQuantile => reaching(x, a, |y| gamma_below(a, y)),
            Special::StudentQuantile if x == 0.5 => 0.0,
            Special::StudentQuantile => {
                reaching((2.0 * x - 1.0).abs(), 1.0, |t| beta_below(0.5, a / 2.0, t * t / a)).copysign(x - 0.5)
            }
            Special::PoissonQuantile => count_reaching(x, a, |k| 1.0 - gamma_below(k, a)),
            Special::NegativeBinomialQuantile => count_reaching(x, a, |k| beta_below(b, k, b / a)),
            Special::CompoundQuantile if x <= (-a).exp() => 0.0,
            Special::CompoundQuantile => reaching(x, a * b, |y| compound_below(a, b, y)),
        }
    }

    pub(super) fn on_cpu(self, arguments: &[ArrayRef]) -> ArrayRef {
        let nulls = arguments.iter().fold(None, |nulls, next| NullBuffer::union(nulls.as_ref(), next.nulls()));
        let [x, a, b] = std::array::from_fn(|at| f64::slice(&arguments[at.min(arguments.len() - 1)]));
        Arc::new(Float64Array::new(x.iter().zip(a).zip(b).map(|((&x, &a), &b)| self.of([x, a, b])).collect(), nulls))
    }
}

//! Fitted functions of one float. Each is computed in f64; NULL and NaN stay as they are.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use serde::{Deserialize, Serialize};

use super::stored::packed;
use crate::simd::{Real, exp_minus_one, ln, ln_one_plus, vectorized, with_real};

/// Numbers in ascending order.
#[derive(Debug, Serialize, Deserialize)]
pub struct Knots(#[serde(with = "packed")] pub Vec<f64>);

impl Knots {
    /// The `Guide` of curves.cuh, with a bucket for each knot: its line, and each bucket's first knot and count.
    pub(super) fn guide(&self) -> ([f64; 2], Vec<[i32; 2]>) {
        // The outermost knots may be far out.
        let (count, margin) = (self.0.len(), self.0.len() / 200);
        let (start, slope) = (self.0[margin], count as f64 / (self.0[count - 1 - margin] - self.0[margin]));
        let line = if slope.is_normal() { [start, slope] } else { [0.0; 2] };
        let mut ranges = vec![[0; 2]; count];
        self.0.iter().for_each(|knot| ranges[(((knot - line[0]) * line[1]) as usize).min(count - 1)][1] += 1);
        (1..count).for_each(|bucket| ranges[bucket][0] = ranges[bucket - 1][0] + ranges[bucket - 1][1]);
        (line, ranges)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Curve {
    /// How many of the knots are at or below the value.
    Steps(Arc<Knots>),
    /// From 0 at the first knot to 1 at the last, by straight lines. Equal knots share their middle.
    Rank(Arc<Knots>),
    /// The normal distribution's quantile of a probability, which is kept this far from 0 and 1.
    Normal { margin: f64 },
    /// Box and Cox's transform of `x / exp(centre)`. It is NaN unless `x` is positive.
    BoxCox { power: f64, centre: f64 },
    /// Yeo and Johnson's transform, rescaled to be 0 with slope 1 where ln(1 + x) is `centre`.
    YeoJohnson { power: f64, centre: f64 },
}

/// Acklam's rational approximations, good to 1.2e-9: the numerator and the denominator for the
/// middle, and then for a tail.
const NORMAL: [[f64; 6]; 4] = [
    [
        -39.69683028665376,
        220.9460984245205,
        -275.9285104469687,
        138.357751867269,
        -30.66479806614716,
        2.506628277459239,
    ],
    [-54.47609879822406, 161.5858368580409, -155.6989798598866, 66.80131188771972, -13.28068155288572, 1.0],
    [
        -0.007784894002430293,
        -0.3223964580411365,
        -2.400758277161838,
        -2.549732539343734,
        4.374664141464968,
        2.938163982698783,
    ],
    [0.0, 0.007784695709041462, 0.3224671290700398, 2.445134137142996, 3.754408661907416, 1.0],
];
const NORMAL_TAIL: f64 = 0.02425;
/// Up to this many knots, counting them all in vectors is quicker than a search.
const FEW_KNOTS: usize = 16;
/// So many searches go on in step.
const SEARCHES: usize = 16;

/// It uses only arithmetic and a square root, so curves.cuh gives the same bits.
#[inline(always)]
fn normal(probability: f64, margin: f64) -> f64 {
    #[inline(always)]
    fn polynomial(terms: &[f64; 6], x: f64) -> f64 {
        terms[1..].iter().fold(terms[0], |sum, &term| sum.mul_add(x, term))
    }
    let nearer = if probability < 0.5 { probability } else { 1.0 - probability };
    let nearer = if nearer > margin { nearer } else { margin };
    let (off, depth) = (nearer - 0.5, (2.0 * ln_one_plus(1.0 / nearer - 1.0)).sqrt());
    let middle = [off * polynomial(&NORMAL[0], off * off), polynomial(&NORMAL[1], off * off)];
    let tail = [polynomial(&NORMAL[2], depth), polynomial(&NORMAL[3], depth)];
    let below =
        if nearer < NORMAL_TAIL { tail[0] } else { middle[0] } / if nearer < NORMAL_TAIL { tail[1] } else { middle[1] };
    if probability < 0.5 { below } else { 0.0 - below }
}

/// (exp(power * log) - 1) / power, or its limit.
#[inline(always)]
fn bent(log: f64, power: f64) -> f64 {
    let curved = exp_minus_one(power * log) / power;
    if power == 0.0 { log } else { curved }
}

/// The factor and the offset that Yeo and Johnson's negative branch gets from the centre.
pub(super) fn negative_branch(power: f64, centre: f64) -> [f64; 2] {
    [-(-power * centre).exp(), bent(-centre, power)]
}

/// For each value, how many knots are at or below it.
#[inline(always)]
fn positions(knots: &[f64], values: &[f64; SEARCHES]) -> [usize; SEARCHES] {
    let mut found = [0; SEARCHES];
    if knots.len() <= FEW_KNOTS {
        for &knot in knots {
            found = std::array::from_fn(|lane| found[lane] + usize::from(knot <= values[lane]));
        }
        return found;
    }
    let mut size = knots.len();
    while size > 1 {
        let half = size / 2;
        for (low, &x) in found.iter_mut().zip(values) {
            *low += half * usize::from(knots[*low + half] <= x);
        }
        size -= half;
    }
    std::array::from_fn(|lane| found[lane] + usize::from(knots[found[lane]] <= values[lane]))
}

#[inline(always)]
fn rank(knots: &[f64], x: f64, above: usize) -> f64 {
    let last = knots.len() - 1;
    match above {
        _ if x <= knots[0] => 0.0,
        _ if above == 0 || above > last => 1.0,
        _ if knots[above - 1] == x => (knots.partition_point(|&knot| knot < x) + above - 1) as f64 / 2.0 / last as f64,
        _ => ((above - 1) as f64 + (x - knots[above - 1]) / (knots[above] - knots[above - 1])) / last as f64,
    }
}

impl Curve {
    pub(super) fn is_sound(&self) -> bool {
        match self {
            Curve::Steps(knots) => knots.0.is_sorted() && i32::try_from(knots.0.len()).is_ok(),
            Curve::Rank(knots) => !knots.0.is_empty() && Curve::Steps(knots.clone()).is_sound(),
            _ => true,
        }
    }

    #[inline(always)]
    fn of_lanes(&self, x: &[f64; SEARCHES]) -> [f64; SEARCHES] {
        #[inline(always)]
        fn each(x: &[f64; SEARCHES], function: impl Fn(usize, f64) -> f64) -> [f64; SEARCHES] {
            let mut y = [0.0; SEARCHES];
            for lane in 0..SEARCHES {
                let value = function(lane, x[lane]);
                y[lane] = if x[lane].is_nan() { x[lane] } else { value };
            }
            y
        }
        match *self {
            Curve::Steps(ref knots) => {
                let found = positions(&knots.0, x);
                each(x, |lane, _| f64::from(found[lane] as i32))
            }
            Curve::Rank(ref knots) => {
                let found = positions(&knots.0, x);
                each(x, |lane, x| rank(&knots.0, x, found[lane]))
            }
            Curve::Normal { margin } => each(
                x,
                #[inline(always)]
                |_, x| normal(x, margin),
            ),
            Curve::BoxCox { power, centre } => each(
                x,
                #[inline(always)]
                |_, x| {
                    let curved = bent(ln(x) - centre, power);
                    if x > 0.0 { curved } else { f64::NAN }
                },
            ),
            Curve::YeoJohnson { power, centre } => {
                let [factor, offset] = if centre == 0.0 { [-1.0, 0.0] } else { negative_branch(power, centre) };
                each(
                    x,
                    #[inline(always)]
                    |_, x| {
                        let log = ln_one_plus(x.abs());
                        let curved =
                            bent(if x < 0.0 { log } else { log - centre }, if x < 0.0 { 2.0 - power } else { power });
                        if x < 0.0 { curved * factor + offset } else { curved }
                    },
                )
            }
        }
    }

    pub fn of(&self, x: f64) -> f64 {
        vectorized!(self.of_lanes(&[x; SEARCHES]))[0]
    }

    pub(super) fn on_cpu(&self, array: &ArrayRef) -> ArrayRef {
        with_real!(array.data_type(), T => {
            let mut results: Vec<T> = Vec::with_capacity(array.len().next_multiple_of(SEARCHES));
            let (whole, rest) = T::slice(array).as_chunks::<SEARCHES>();
            let last = std::array::from_fn(|lane| rest.get(lane).copied().unwrap_or_default());
            vectorized!(for values in whole.iter().chain([&last]).take(array.len().div_ceil(SEARCHES)) {
                results.extend_from_slice(&self.of_lanes(&values.map(Into::into)).map(T::of));
            });
            results.truncate(array.len());
            T::array(results, array.nulls().cloned())
        })
    }
}

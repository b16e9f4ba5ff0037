//! The losses of linear models. Each turns a block's margins into the loss's derivatives by them,
//! and returns each row's loss. linear.cu has their twins.

use serde::{Deserialize, Serialize};

use crate::simd::{Real, exp, exp_of_negative, ln_one_plus};

/// How a row's excess over what is free is charged.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Charge {
    Squared,
    /// As it is, but for a corner that is rounded over this width.
    Linear {
        rounding: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Loss {
    /// Of Int32 classes. There is a margin for each; or only one, for class 1 against class 0.
    Log,
    /// As `Log`, where each margin should be 1 or more for its class, and -1 or less for the others.
    Hinge(Charge),
    /// Of a Float64 target, which each margin should be within `free` of.
    Distance { free: f64, charge: Charge },
    /// Half the deviance of a Float64 target from the margin's exponential, less what is constant.
    Tweedie { power: f64 },
}

pub(super) enum Targets<'a> {
    Classes(&'a [i32]),
    Numbers(&'a [f64]),
}

impl Charge {
    /// The loss, and its derivative.
    #[inline(always)]
    fn of(self, excess: f64) -> (f64, f64) {
        let excess = if excess > 0.0 { excess } else { 0.0 };
        match self {
            Charge::Squared => (excess * excess, 2.0 * excess),
            Charge::Linear { rounding } => {
                let slope = if excess < rounding { excess * (1.0 / rounding) } else { 1.0 };
                (slope * (excess - slope * rounding / 2.0), slope)
            }
        }
    }
}

impl Loss {
    /// Its name in linear.cu, and its two numbers there. A rounding of 0 stands for `Squared`.
    pub(super) fn for_kernel(self) -> (&'static str, [f64; 2]) {
        let rounding = |charge| if let Charge::Linear { rounding } = charge { rounding } else { 0.0 };
        match self {
            Loss::Log => ("Log", [0.0; 2]),
            Loss::Hinge(charge) => ("Hinge", [0.0, rounding(charge)]),
            Loss::Distance { free, charge } => ("Distance", [free, rounding(charge)]),
            Loss::Tweedie { power } => ("Tweedie", [power, 0.0]),
        }
    }

    #[inline(always)]
    pub(super) fn apply<T: Real>(self, margins: &mut [Vec<T>], targets: Targets) -> Vec<f64> {
        /// `of` takes the margin's number, its value and the row's target.
        #[inline(always)]
        fn each<T: Real, Y: Copy>(
            margins: &mut [Vec<T>],
            targets: &[Y],
            of: impl Fn(i32, f64, Y) -> (f64, f64),
        ) -> Vec<f64> {
            let mut losses = vec![0.0; targets.len()];
            for (number, column) in (i32::from(margins.len() == 1)..).zip(margins) {
                for ((value, total), &target) in column.iter_mut().zip(&mut losses).zip(targets) {
                    let (loss, slope) = of(number, (*value).into(), target);
                    (*value, *total) = (T::of(slope), *total + loss);
                }
            }
            losses
        }
        match (self, targets) {
            (Loss::Hinge(charge), Targets::Classes(classes)) => each(
                margins,
                classes,
                #[inline(always)]
                |own, margin, class| {
                    let sign = if class == own { 1.0 } else { -1.0 };
                    let (loss, slope) = charge.of(1.0 - sign * margin);
                    (loss, -sign * slope)
                },
            ),
            (_, Targets::Classes(classes)) if margins.len() == 1 => binary(&mut margins[0], classes),
            (_, Targets::Classes(classes)) => multinomial(margins, classes),
            (Loss::Tweedie { power }, Targets::Numbers(targets)) => {
                let [lower, upper] = [1.0 - power, 2.0 - power];
                each(
                    margins,
                    targets,
                    #[inline(always)]
                    |_, margin, y| {
                        let (low, high) = (exp(lower * margin), exp(upper * margin));
                        let integral =
                            |value: f64, exponent: f64| if exponent == 0.0 { margin } else { value * (1.0 / exponent) };
                        (integral(high, upper) - y * integral(low, lower), high - y * low)
                    },
                )
            }
            (Loss::Distance { free, charge }, Targets::Numbers(targets)) => each(
                margins,
                targets,
                #[inline(always)]
                |_, margin, y| {
                    let (loss, slope) = charge.of((margin - y).abs() - free);
                    (loss, slope.copysign(margin - y))
                },
            ),
            _ => unreachable!("a classifier's loss has classes"),
        }
    }
}

/// Turns margins into probability less truth, and returns each row's loss.
#[inline(always)]
fn binary<T: Real>(margins: &mut [T], classes: &[i32]) -> Vec<f64> {
    let mut losses = vec![0.0; classes.len()];
    for ((value, loss), &class) in margins.iter_mut().zip(&mut losses).zip(classes) {
        let sign = f64::from(1i32.wrapping_sub(class.wrapping_mul(2)));
        let against: f64 = sign * (*value).into();
        let small = exp_of_negative(-against.abs());
        *loss = if against > 0.0 { against } else { 0.0 } + ln_one_plus(small);
        *value = T::of(sign * if against > 0.0 { 1.0 } else { small } / (1.0 + small));
    }
    losses
}

/// As `binary`. The other classes' powers are summed apart from the true one's, so that a loss
/// near 0 keeps its digits.
#[inline(always)]
fn multinomial<T: Real>(margins: &mut [Vec<T>], classes: &[i32]) -> Vec<f64> {
    let rows = classes.len();
    let mut greatest = margins[0].clone();
    for column in &margins[1..] {
        for (best, &margin) in greatest.iter_mut().zip(column) {
            *best = if margin > *best { margin } else { *best };
        }
    }
    let (mut others, mut behind) = (vec![0.0; rows], vec![0.0; rows]);
    for (class, column) in margins.iter_mut().enumerate() {
        let (column, greatest) = (&mut column[..rows], &greatest[..rows]);
        for row in 0..rows {
            let gap: f64 = (greatest[row] - column[row]).into();
            let (power, is_true) = (exp_of_negative(-gap), classes[row] == class as i32);
            others[row] += if is_true { 0.0 } else { power };
            behind[row] = if is_true { gap } else { behind[row] };
            column[row] = T::of(power);
        }
    }
    let (mut losses, mut shares) = (vec![0.0; rows], vec![0.0; rows]);
    for row in 0..rows {
        let own = exp_of_negative(-behind[row]);
        losses[row] = behind[row] + ln_one_plus(((own - 1.0) + others[row]).abs());
        shares[row] = 1.0 / (own + others[row]);
    }
    for (class, column) in margins.iter_mut().enumerate() {
        let column = &mut column[..rows];
        for row in 0..rows {
            let excess = if classes[row] == class as i32 { -others[row] } else { column[row].into() };
            column[row] = T::of(excess * shares[row]);
        }
    }
    losses
}

//! Powers and logarithms to about six digits, with the same bits as powers.cuh gives. An embedding would make much of any
//! difference. They have no branches, so loops over them become vector code.

use std::f32::consts::{LN_2, SQRT_2};

/// Adding this leaves a float's nearest integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;
const MOST_EXPONENT: f32 = 120.0;

/// NaN counts as very low.
#[inline(always)]
pub(super) fn exp2(x: f32) -> f32 {
    let x = if x > -MOST_EXPONENT { x } else { -MOST_EXPONENT };
    let x = if x < MOST_EXPONENT { x } else { MOST_EXPONENT };
    let rounded = x + ROUNDER;
    let rest = (x - (rounded - ROUNDER)) * LN_2;
    let mut series = 1.0f32 / 120.0;
    for term in [1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, term);
    }
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

/// For a positive, normal x.
#[inline(always)]
pub(super) fn log2(x: f32) -> f32 {
    let exponent = ((x * SQRT_2).to_bits() >> 23) as i32 - 127;
    let mantissa = f32::from_bits(x.to_bits().wrapping_sub((exponent as u32) << 23));
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let mut series = 1.0f32 / 7.0;
    for term in [0.2, 1.0 / 3.0, 1.0] {
        series = series.mul_add(ratio * ratio, term);
    }
    (series * ratio).mul_add(2.0 / LN_2, exponent as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_match_the_standard_library() {
        for x in (-10_000..10_000).map(|step| step as f32 * 0.0101) {
            assert!((exp2(x) / x.exp2() - 1.0).abs() < 4e-6, "exp2({x})");
            assert!((log2(x.exp2()) - x).abs() < 1e-6 * x.abs().max(1.0), "log2 of exp2({x})");
        }
    }
}

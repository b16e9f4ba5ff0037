//! What the CPU twins share. Their loops run over arrays of a fixed number of lanes, which the
//! compiler turns into whatever vectors the processor has. The order of the additions is the
//! source's, so the result does not depend on the processor.

use std::borrow::Cow;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{ArrowNativeType, ArrowPrimitiveType, Float32Type, Float64Type};
use num_traits::{Float, NumAssign};

pub(crate) const LANES: usize = 16;

/// Compiles `body` for the best instruction set of this processor. What it calls must be
/// `#[inline(always)]` to gain from that, and a loop should take its numbers as arguments: read
/// through the closure, they are loaded again for each element.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::simd::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

/// The bound matters: a closure not known to be `FnOnce` is called through a shim, which is
/// compiled for the baseline instruction set.
#[inline(always)]
pub(crate) fn dispatch<T>(body: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(body)
}

/// Whether sixteen sums of 64 bytes fit in registers. It may decide how many sums a loop keeps, but never their order.
#[inline(always)]
pub(crate) fn has_many_registers() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Runs `body` with `T` as the Rust type of a Float32 or Float64 `data_type`.
macro_rules! with_real {
    ($data_type:expr, $T:ident => $body:expr) => {
        if *$data_type == arrow::datatypes::DataType::Float32 {
            type $T = f32;
            $body
        } else {
            type $T = f64;
            $body
        }
    };
}
pub(crate) use with_real;

pub(crate) trait Real: Float + NumAssign + ArrowNativeType + bytemuck::Pod + Into<f64> {
    type Arrow: ArrowPrimitiveType<Native = Self>;

    fn of(value: f64) -> Self;

    fn slice(array: &ArrayRef) -> &[Self] {
        array.as_primitive::<Self::Arrow>().values()
    }

    fn array(values: Vec<Self>, nulls: Option<NullBuffer>) -> ArrayRef {
        std::sync::Arc::new(PrimitiveArray::<Self::Arrow>::new(values.into(), nulls))
    }

    /// The values, with NaN for NULL.
    fn or_nan(array: &ArrayRef) -> Cow<'_, [Self]> {
        let mut values = Cow::Borrowed(Self::slice(array));
        if let Some(nulls) = array.nulls().filter(|nulls| nulls.null_count() > 0) {
            let values = values.to_mut();
            for row in (!nulls.inner()).set_indices() {
                values[row] = <Self as Float>::nan();
            }
        }
        values
    }
}

impl Real for f32 {
    type Arrow = Float32Type;

    #[inline(always)]
    fn of(value: f64) -> f32 {
        value as f32
    }
}

impl Real for f64 {
    type Arrow = Float64Type;

    #[inline(always)]
    fn of(value: f64) -> f64 {
        value
    }
}

#[inline(always)]
pub(crate) fn sum_lanes<T: Real, const N: usize>(mut lanes: [T; N]) -> T {
    let mut width = N / 2;
    while width > 0 {
        for lane in 0..width {
            lanes[lane] += lanes[lane + width];
        }
        width /= 2;
    }
    lanes[0]
}

#[inline(always)]
pub(crate) fn sum<T: Real>(values: &[T]) -> T {
    let (chunks, rest) = values.as_chunks::<{ 4 * LANES }>();
    let mut lanes = [T::of(0.0); 4 * LANES];
    for chunk in chunks {
        for lane in 0..4 * LANES {
            lanes[lane] += chunk[lane];
        }
    }
    rest.iter().fold(sum_lanes(lanes), |sum, &x| sum + x)
}

#[inline(always)]
pub(crate) fn dot<T: Real>(left: &[T], right: &[T]) -> T {
    let (left, left_rest) = left.as_chunks::<{ 4 * LANES }>();
    let (right, right_rest) = right.as_chunks::<{ 4 * LANES }>();
    let mut lanes = [T::of(0.0); 4 * LANES];
    for (a, b) in left.iter().zip(right) {
        for lane in 0..4 * LANES {
            lanes[lane] = Float::mul_add(a[lane], b[lane], lanes[lane]);
        }
    }
    let rest = left_rest.iter().zip(right_rest);
    rest.fold(sum_lanes(lanes), |sum, (&a, &b)| Float::mul_add(a, b, sum))
}

/// Starts bringing a value into cache.
#[inline(always)]
pub(crate) fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it, and it reads nothing.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(std::ptr::from_ref(value).cast())
    };
    let _ = value;
}

/// Adding this to a float of modest size leaves its nearest integer in the low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// e to a power that is not positive. Unlike the C library's, it has no branch, so loops over it
/// become vector code. The relative error is below 1e-13.
#[inline(always)]
pub(crate) fn exp_of_negative(x: f64) -> f64 {
    const SMALLEST: f64 = -708.0;
    let clamped = if x < SMALLEST { SMALLEST } else { x };
    let rounded = clamped.mul_add(std::f64::consts::LOG2_E, ROUNDER);
    let rest = (rounded - ROUNDER).mul_add(-std::f64::consts::LN_2, clamped);
    let (mut series, mut factorial) = (0.0f64, 479_001_600.0);
    for term in (0..=12).rev() {
        series = series.mul_add(rest, 1.0 / factorial);
        factorial /= f64::from(term);
    }
    let power_of_two = f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52);
    if x < SMALLEST { 0.0 } else { series * power_of_two }
}

/// As [`exp_of_negative`], for any power. It is infinity past about 708.
#[inline(always)]
pub(crate) fn exp(x: f64) -> f64 {
    let small = exp_of_negative(-x.abs());
    if x > 0.0 { 1.0 / small } else { small }
}

/// It keeps its digits near 0.
#[inline(always)]
pub(crate) fn exp_minus_one(x: f64) -> f64 {
    let mut series = 1.0f64;
    for term in (2..=9).rev() {
        series = (series * x).mul_add(1.0 / f64::from(term), 1.0);
    }
    let far = exp(x) - 1.0;
    if x.abs() < 0.1 { series * x } else { far }
}

/// For a positive, finite x.
#[inline(always)]
pub(crate) fn ln(x: f64) -> f64 {
    let size = ln_one_plus(if x < 1.0 { 1.0 / x } else { x } - 1.0);
    if x < 1.0 { -size } else { size }
}

/// ln(1 + x) for a finite x that is not negative, without a branch. Any other gives nonsense.
#[inline(always)]
pub(crate) fn ln_one_plus(x: f64) -> f64 {
    // 1 + x = 2^exponent * mantissa, with the mantissa between 1/√2 and √2.
    let exponent = (((1.0 + x) * std::f64::consts::SQRT_2).to_bits() >> 52).wrapping_sub(1023);
    let inverse_power = f64::from_bits(1023u64.wrapping_sub(exponent) << 52);
    let above_one = x.mul_add(inverse_power, inverse_power - 1.0);
    let ratio = above_one / (2.0 + above_one);
    let mut series = 0.0f64;
    for term in (0..10).rev() {
        series = series.mul_add(ratio * ratio, 2.0 / f64::from(2 * term + 1));
    }
    let exponent = f64::from_bits(ROUNDER.to_bits().wrapping_add(exponent)) - ROUNDER;
    exponent.mul_add(std::f64::consts::LN_2, series * ratio)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_and_ln_match_the_standard_library() {
        for step in 0..70_000 {
            let x = f64::from(step) * 0.010_1;
            let (ours, exact) = (exp_of_negative(-x), (-x).exp());
            assert!((ours - exact).abs() <= 1e-13 * exact, "exp(-{x})");
            for y in [x, exact] {
                let (ours, exact) = (ln_one_plus(y), y.ln_1p());
                assert!((ours - exact).abs() <= 1e-14 * exact, "ln(1 + {y})");
            }
        }
        assert_eq!(exp_of_negative(-1e300), 0.0);
    }
}

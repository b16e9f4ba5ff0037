// The twins of curve.rs and of random.rs.
#pragma once
#include "cell.cuh"
#include "text.cuh"

template <class T> INLINE Cell<T> curved(Cell<T> a, f64 value) {
    return from(a.value == a.value ? T(value) : a.value, a);
}

// A straight line from values to buckets, and for each bucket the knots that a search must look at.
struct Guide {
    f64 start, slope;
    const int2* ranges;
};

INLINE i32 knots_up_to(f64 x, const f64* knots, i32 count) {
    return first_not_below(count, [&](i32 at) INLINED { return __ldg(knots + at) <= x; });
}

INLINE f64 rank_among(f64 x, const f64* knots, i32 count, Guide guide) {
    int2 range = __ldg(guide.ranges + min(max(__double2int_rz((x - guide.start) * guide.slope), 0), count - 1));
    i32 above = range.x + knots_up_to(x, knots + range.x, range.y);
    if (x <= __ldg(knots)) return 0;
    if (above == 0 || above == count) return 1;
    f64 low = __ldg(knots + above - 1), high = __ldg(knots + above);
    if (low != x) return (above - 1 + (x - low) / (high - low)) / (count - 1);
    return (first_not_below(above, [&](i32 at) INLINED { return __ldg(knots + at) < x; }) + above - 1) / 2.0 /
           (count - 1);
}

// Step for step as on the host, where the library's logarithm would differ in its last bit.
INLINE f64 ln_one_plus(f64 x) {
    i64 exponent = (bits_of((1 + x) * 1.4142135623730951) >> 52) - 1023;
    f64 inverse_power = bit_cast<f64>((1023 - exponent) << 52), above_one = fma(x, inverse_power, inverse_power - 1);
    f64 ratio = above_one / (2 + above_one), series = 0;
#pragma unroll
    for (int term = 9; term >= 0; term--) series = fma(series, ratio * ratio, 2.0 / (2 * term + 1));
    return fma(f64(exponent), 0.6931471805599453, series * ratio);
}

INLINE f64 polynomial(f64 x, f64 a, f64 b, f64 c, f64 d, f64 e, f64 f) {
    return fma(fma(fma(fma(fma(a, x, b), x, c), x, d), x, e), x, f);
}

INLINE f64 normal_quantile(f64 probability, f64 margin) {
    constexpr f64 TAIL = 0.02425;
    f64 nearer = fmax(probability < 0.5 ? probability : 1 - probability, margin), off = nearer - 0.5, over, under;
    if (nearer < TAIL) {
        f64 depth = sqrt(2 * ln_one_plus(1 / nearer - 1));
        over = polynomial(depth, -0.007784894002430293, -0.3223964580411365, -2.400758277161838, -2.549732539343734,
                          4.374664141464968, 2.938163982698783);
        under = polynomial(depth, 0, 0.007784695709041462, 0.3224671290700398, 2.445134137142996, 3.754408661907416, 1);
    } else {
        over = off * polynomial(off * off, -39.69683028665376, 220.9460984245205, -275.9285104469687, 138.357751867269,
                                -30.66479806614716, 2.506628277459239);
        under = polynomial(off * off, -54.47609879822406, 161.5858368580409, -155.6989798598866, 66.80131188771972,
                           -13.28068155288572, 1);
    }
    return probability < 0.5 ? over / under : 0 - over / under;
}

INLINE f64 bent(f64 log, f64 power) { return power == 0 ? log : expm1(power * log) / power; }

INLINE f64 box_cox(f64 x, f64 power, f64 centre) { return x > 0 ? bent(log(x) - centre, power) : not_a_number<f64>(); }

INLINE f64 yeo_johnson(f64 x, f64 power, f64 centre, f64 factor, f64 offset) {
    f64 log = ln_one_plus(fabs(x)), value = bent(x < 0 ? log : log - centre, x < 0 ? 2 - power : power);
    return x < 0 ? value * factor + offset : value;
}

template <class T> INLINE Cell<u64> stir(Cell<u64> state, Cell<T> a) {
    u64 word = 0xcbf29ce484222325ull;
    if constexpr (same<T, Text>)
        for (u32 at = 0; a.valid && at < a.value.length; at++) word = (word ^ a.value[at]) * 0x100000001b3ull;
    else if constexpr (same<T, f64>)
        word = a.value == a.value ? bits_of(a.value + 0) : 0x7ff8000000000000ll;
    else
        word = a.value;
    return {stirred(state.value, a.valid ? word : 0x6c6c756e6c6c756eull), true, state.fault || a.fault};
}

INLINE Cell<f64> fraction(Cell<u64> a) { return from((f64(i64(a.value >> 12)) + 0.5) * 0x1p-52, a); }

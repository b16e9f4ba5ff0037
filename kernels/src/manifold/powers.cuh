// The twins of powers.rs, bit for bit.
#pragma once
#include "common.cuh"

constexpr f32 LN_2 = 0.69314718056f, SQRT_2 = 1.41421356237f;

INLINE f32 own_exp2(f32 x) {
    constexpr f32 ROUNDER = 3 << 22, MOST_EXPONENT = 120;
    x = fminf(fmaxf(x, -MOST_EXPONENT), MOST_EXPONENT);
    f32 rounded = x + ROUNDER, rest = (x - (rounded - ROUNDER)) * LN_2;
    f32 series = fmaf(fmaf(fmaf(1.0f / 120, rest, 1.0f / 24), rest, 1.0f / 6), rest, 0.5f);
    return fmaf(fmaf(series, rest, 1), rest, 1) * __uint_as_float((__float_as_uint(rounded) + 127) << 23);
}

INLINE f32 own_log2(f32 x) {
    int exponent = int(__float_as_uint(x * SQRT_2) >> 23) - 127;
    f32 mantissa = __uint_as_float(__float_as_uint(x) - (u32(exponent) << 23));
    f32 ratio = (mantissa - 1) / (mantissa + 1), square = ratio * ratio;
    f32 series = fmaf(fmaf(fmaf(1.0f / 7, square, 0.2f), square, 1.0f / 3), square, 1);
    return fmaf(series * ratio, 2 / LN_2, f32(exponent));
}

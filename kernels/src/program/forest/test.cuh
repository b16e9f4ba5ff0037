// A tree's test, as mod.rs lays it out.
#pragma once
#include "common.cuh"

constexpr u32 MISSING_GOES_RIGHT = 1, IS_CATEGORICAL = 2, FLAG_BITS = 2;

// `set` is where a categorical test's entry in `sets` starts.
template <bool HAS_SETS, class X, class T>
INLINE bool goes_right(X x, u32 test, T threshold, u32 set, const u32* __restrict__ sets) {
    bool right = x > threshold;
    if (HAS_SETS && test & IS_CATEGORICAL) {
        u32 code = u32(x);
        right = !(x >= 0 && code / 32 < sets[set] && sets[set + 1 + code / 32] >> code % 32 & 1);
    }
    return x == x ? right : test & MISSING_GOES_RIGHT;
}

// Half-precision copies of 16 points by 16 features, laid out as the tensor cores' registers hold them,
// so that a warp loads one with a single coalesced access and no shared memory.
#pragma once
#include "common.cuh"

constexpr int FRAGMENT = 16;

// The squared lengths of a point and of what rounding took from it, as far as one lane has seen it.
struct Size {
    f32 kept, lost;

    // The lengths over the four lanes that share the point, rounded up.
    INLINE Size whole() const {
        Size sum = *this;
#pragma unroll
        for (int distance = 1; distance < 4; distance *= 2) {
            sum.kept += __shfl_xor_sync(ALL_LANES, sum.kept, distance);
            sum.lost += __shfl_xor_sync(ALL_LANES, sum.lost, distance);
        }
        return {sqrtf(sum.kept) * 1.001f, sqrtf(sum.lost) * 1.001f};
    }
};

template <class T> INLINE u32 to_half(T value, Size& size) {
    u16 half;
    f32 kept;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(f32(value)));
    asm("cvt.f32.f16 %0, %1;" : "=f"(kept) : "h"(half));
    f32 lost = value - kept;
    size = {fmaf(kept, kept, size.kept), fmaf(lost, lost, size.lost)};
    return half;
}

// This lane's part of a fragment. It holds points lane / 4 and 8 + lane / 4, whose `sizes` it adds to.
template <class Value> INLINE uint4 pack_fragment(Value value, Size (&sizes)[2]) {
    u32 words[4];
#pragma unroll
    for (int k = 0; k < 4; k++) {
        int point = lane_id() / 4 + 8 * (k % 2), feature = 2 * (lane_id() % 4) + 8 * (k / 2);
        u32 low = to_half(value(point, feature), sizes[k % 2]);
        words[k] = low | to_half(value(point, feature + 1), sizes[k % 2]) << 16;
    }
    return {words[0], words[1], words[2], words[3]};
}

// Adds the products of a fragment's points with eight others, whose words are `b0` and `b1`.
INLINE void multiply(f32 (&c)[4], uint4 a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

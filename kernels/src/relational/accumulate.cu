// Adds a row program's outputs up by group, as they are computed. Every sum is of integers, so no order of the
// rows changes it. A float is first turned into a multiple of a unit 2^-94 times its group's greatest size.
//
// A block takes one output. A thread combines the rows that follow each other in one group, which is all of
// them where there are no keys. Few groups are summed in shared memory, with a copy for each lane or few lanes,
// by 32-bit atomics, which alone are fast there. Many go straight to global memory.
#include "loader.cuh"

constexpr int THREADS = 256, CELLS = 2048, LIMBS = 4, SPARE_BITS = 42;
constexpr u64 SIGN = 1ull << 63, INFINITE = 0x7ffull << 52;

// See accumulate.rs. The last three keep the greatest of what `addend` gives.
enum Kind { Count, Sum, FloatSum, Size, Most, Least };

struct Accumulator {
    u64 kind, is_wide;
    u64* results;
    // For a FloatSum, the results of its Size.
    const u64* sizes;
};

// Where a group has an infinity, its sum counts the positive ones in one half and the negative ones in the other.
INLINE u128 fixed_point(f64 x, u64 size) {
    u64 bits = bit_cast<u64>(x), own = bits & ~SIGN;
    if (size >= INFINITE) return u128(own == INFINITE) << (bits & SIGN ? 64 : 0);
    u32 exponent = own >> 52, below = max(u32(size >> 52), 1u) - max(exponent, 1u);
    u128 units = u128(own & ~INFINITE | u64(exponent > 0) << 52) << SPARE_BITS >> min(below, 127u);
    return bits & SIGN ? 0 - units : units;
}

template <class T> INLINE u128 addend(const Accumulator& to, T value, u32 group) {
    if constexpr (!same<T, Text> && !same<T, Interval> && !same<T, List>) {
        if constexpr (same<T, f64>) {
            if (to.kind == FloatSum) return fixed_point(value, __ldg(to.sizes + group));
            if (to.kind == Size) return bit_cast<u64>(value) & ~SIGN;
        }
        if constexpr (!is_float<T>)
            if (to.kind == Sum) return value;
        u64 ordered = is_signed<T> ? u64(total_order(value)) ^ SIGN : u64(total_order(value));
        if (to.kind != Count) return to.kind == Most ? ordered : ~ordered;
    }
    return 1;
}

INLINE u128 combined(const Accumulator& to, u128 a, u128 b) { return to.kind >= Size ? max(u64(a), u64(b)) : a + b; }

INLINE void add_to_result(const Accumulator& to, u32 group, u128 value) {
    u64 *result = to.results + (u64(group) << to.is_wide), low = value, high = value >> 64;
    if (to.kind >= Size) {
        if (low > *result) atomicMax(result, low);
    } else if (to.is_wide) {
        high += atomicAdd(result, low) + low < low;
        if (high) atomicAdd(result + 1, high);
    } else {
        atomicAdd(result, low);
    }
}

struct Cells {
    union {
        u32 limbs[LIMBS][CELLS];
        u64 greatest[CELLS];
    };
    INLINE void add(const Accumulator& to, u32 cell, u128 value) {
        if (to.kind >= Size) {
            if (u64(value) > greatest[cell]) atomicMax(greatest + cell, u64(value));
            return;
        }
        i128 rest = value;
#pragma unroll
        for (int limb = 0; limb < LIMBS; limb++) {
            if (rest == 0) break;
            u32 own = rest;
            rest = (rest >> 32) + (atomicAdd(&limbs[limb][cell], own) + own < own);
        }
    }
    INLINE u128 get(const Accumulator& to, u32 cell) const {
        if (to.kind >= Size) return greatest[cell];
        return u128(u64(limbs[3][cell]) << 32 | limbs[2][cell]) << 64 | u64(limbs[1][cell]) << 32 | limbs[0][cell];
    }
};

// Without `numbers` there is one group. With no `copies`, there are too many for shared memory.
extern "C" __global__ void __launch_bounds__(THREADS)
    accumulate(u64* program, i64 rows, const Accumulator* __restrict__ accumulators, const u32* __restrict__ mask,
               u64 numbers, u64 groups, u64 wide_copies, i64 block_rows) {
    __shared__ Cells cells;
    Panel panel(program, 0);
    u32 copies = wide_copies, group = 0;
    for (int at = threadIdx.x; at < LIMBS * CELLS && copies; at += THREADS) cells.limbs[at / CELLS][at % CELLS] = 0;
    __syncthreads();

    Accumulator to;
    u128 pending = 0;
    auto flush = [&]() INLINED {
        if (pending && copies) cells.add(to, group * copies + (lane_id() & (copies - 1)), pending);
        if (pending && !copies) add_to_result(to, group, pending);
        pending = 0;
    };
    int entry = blockIdx.x % panel.entries();
    to = accumulators[panel.position(entry)];
    i64 begin = blockIdx.x / panel.entries() * block_rows;
    auto sink = [&](int, Rows rows, const auto& values) INLINED {
        Quad<u32> own = {};
        if (numbers) own = load_column<u32>(numbers, rows).values;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (!rows.has(i) || !values[i].valid) continue;
            if (own.at[i] != group) flush(), group = own.at[i];
            pending = combined(to, pending, addend(to, values[i].value, group));
        }
    };
    read_down<THREADS>(panel, entry, begin, min(begin + block_rows, rows), sink, mask);
    flush();
    __syncthreads();
    for (group = threadIdx.x; copies && group < groups; group += THREADS) {
        for (u32 copy = 0; copy < copies; copy++)
            pending = combined(to, pending, cells.get(to, group * copies + ((copy + group) & (copies - 1))));
        if (pending) add_to_result(to, group, pending);
        pending = 0;
    }
}

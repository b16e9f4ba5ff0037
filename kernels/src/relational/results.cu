// Turns what accumulate.cu leaves into values.
#include "common.cuh"

constexpr int SPARE_BITS = 42, UNIT_EXPONENT = -1075;
constexpr u64 SIGN = 1ull << 63, INFINITE = 0x7ffull << 52;

extern "C" __global__ void float_sums(i64 groups, const u64* __restrict__ sizes, const i128* __restrict__ units,
                                      f64* sums) {
    i64 group = thread_number();
    if (group >= groups) return;
    u64 size = sizes[group];
    bool has_positive = u64(units[group]), has_negative = units[group] >> 64;
    sums[group] = size < INFINITE ? ldexp(f64(units[group]), max(int(size >> 52), 1) + UNIT_EXPONENT - SPARE_BITS)
                  : size > INFINITE || (has_positive && has_negative) ? not_a_number<f64>()
                  : has_positive                                      ? infinity<f64>()
                                                                      : -infinity<f64>();
}

// `flip` is all ones for the least values.
extern "C" __global__ void extremes(i64 groups, const u64* __restrict__ greatest, u64 flip, u64 is_signed, u64 is_float,
                                    u64 bits, void* values) {
    i64 group = thread_number();
    if (group >= groups) return;
    i64 value = greatest[group] ^ flip ^ (is_signed ? SIGN : 0);
    if (is_float && value < 0) value ^= (1ull << (bits - 1)) - 1;
    if (bits == 64)
        static_cast<i64*>(values)[group] = value;
    else
        static_cast<i32*>(values)[group] = value;
}

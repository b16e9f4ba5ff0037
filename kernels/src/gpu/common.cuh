// Types and warp helpers for every kernel. NVRTC has no standard headers.
#pragma once

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef __int128 i128;
typedef unsigned __int128 u128;
typedef float f32;
typedef double f64;

#define INLINE __forceinline__
// For lambdas that use a kernel's registers.
#define INLINED __attribute__((always_inline))

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// Four values that move in one access.
template <class T> struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Quad {
    T at[4];
};

template <class To, class From> INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From), "sizes differ");
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

template <class T> INLINE T not_a_number() { return T(__int_as_float(0x7fc00000)); }
template <class T> INLINE T infinity() { return T(__int_as_float(0x7f800000)); }

INLINE int lane_id() { return threadIdx.x % WARP; }
INLINE int warp_id() { return threadIdx.x / WARP; }

// The same sum, added in the same order, in every lane.
template <class T> INLINE T warp_sum(T value) {
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// The sum of `value` over this lane and the earlier ones.
template <class T> INLINE T warp_running_sum(T value) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        T earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane_id() >= distance) value += earlier;
    }
    return value;
}

// The sum of `value` over the block's earlier threads. Every thread must call it.
template <int THREADS, class T> INLINE T sum_before(u64 wide_value, T& total) {
    __shared__ T warp_totals[THREADS / WARP];
    T value = wide_value, running = warp_running_sum(value);
    __syncthreads();
    if (lane_id() == WARP - 1) warp_totals[warp_id()] = running;
    __syncthreads();
    total = 0;
    for (int warp = 0; warp < THREADS / WARP; warp++) {
        if (warp < warp_id()) running += warp_totals[warp];
        total += warp_totals[warp];
    }
    return running - value;
}

// Ones in the low `count` bits, for any count.
INLINE u32 low_bits(i64 count) { return count >= 32 ? ~0u : count <= 0 ? 0 : (1u << count) - 1; }

// See `stirred` in random.rs.
INLINE u64 stirred(u64 state, u64 word) {
    u64 x = state + (word + 1) * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The first of `count` positions for which `is_below` is false. It is true for all before, and for none after.
template <class T, class Test> INLINE T first_not_below(T count, Test is_below) {
    T low = 0;
    for (T high = count; low < high;) {
        T middle = low + (high - low) / 2;
        if (is_below(middle))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

// For kernels with a thread for each item, which `Gpu::for_each` starts.
INLINE i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Without a bitmap, every bit is set.
INLINE bool bit_at(const u32* bitmap, u64 row) { return !bitmap || __ldg(bitmap + row / 32) >> row % 32 & 1; }

// The whole warp writes one word, of the rows from its first lane's on.
INLINE void store_bit(u32* bitmap, i64 row, i64 rows, bool bit) {
    u32 word = __ballot_sync(ALL_LANES, bit && row < rows);
    if (lane_id() == 0 && row < rows) bitmap[row / 32] = word;
}

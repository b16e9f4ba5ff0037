// Builds histograms, laid out by feature, channel and bin.
//
// A block sums some of a node's rows for GROUP features and two channels in shared memory, where each of the
// 32 banks holds one feature. A thread has one row, and goes through its features in the order of their number
// XOR its lane, so a warp's atomics never share a bank, whatever the data. With fewer than 32 features the
// banks hold several copies. Only 32-bit atomics are fast there: what overflows them, which the scale of the
// gradients makes rare, goes straight to the 64-bit sums in global memory.
//
// Settings: GROUP, CHANNELS, COUNTS_VOTES.
#include "generated.cuh"
#include "rows.cuh"

constexpr int THREADS = 512, WORDS = GROUP / 4, PAIRS = (CHANNELS + 1) / 2, COPY_THREADS = 256;

// The bins of one row, with the byte of feature f at place f XOR lane.
struct Bins {
    u32 words[WORDS];
    INLINE void load(const u8* address) {
        if constexpr (GROUP == 8) {
            uint2 both = __ldg(reinterpret_cast<const uint2*>(address));
            words[0] = both.x, words[1] = both.y;
        } else {
#pragma unroll
            for (int k = 0; k < WORDS; k += 4) {
                uint4 four = __ldg(reinterpret_cast<const uint4*>(address) + k / 4);
                words[k] = four.x, words[k + 1] = four.y, words[k + 2] = four.z, words[k + 3] = four.w;
            }
        }
    }
    INLINE void permute() {
#pragma unroll
        for (int bit = 1; bit < WORDS; bit *= 2) {
            bool swaps = lane_id() & bit * 4;
#pragma unroll
            for (int k = 0; k < WORDS; k++) {
                if (k & bit) continue;
                u32 low = words[k], high = words[k + bit];
                words[k] = swaps ? high : low, words[k + bit] = swaps ? low : high;
            }
        }
#pragma unroll
        for (int k = 0; k < WORDS; k++) words[k] = __byte_perm(words[k], 0, 0x3210 ^ lane_id() % 4 * 0x1111);
    }
    INLINE u32 operator[](int place) const { return __byte_perm(words[place / 4], 0, 0x4440 + place % 4); }
};

// Its sign bit says whether `before + added` overflowed.
INLINE i32 overflow(i32 before, i32 added) {
    i32 after = u32(before) + u32(added);
    return (before ^ after) & (added ^ after);
}

// What an addition to a 32-bit sum could not hold.
INLINE i64 excess(i32 before, i64 wanted) { return before + wanted - i32(u32(before) + u32(wanted)); }

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    build(const NodeRows* __restrict__ parts, const Row* __restrict__ list, const u8* __restrict__ bins, i64 stride,
          u64* histograms) {
    extern __shared__ i32 sums[];
    int groups = stride / GROUP, pair = blockIdx.x / groups % PAIRS, first_feature = blockIdx.x % groups * GROUP;
    NodeRows part = parts[blockIdx.x / groups / PAIRS];
    u64* histogram = histograms + ((part.slot * stride + first_feature) * PAIRS + pair) * 2 * BINS;

    // Each thread has its next row's bins, and the row after that, on their way.
    u32 at = part.begin + threadIdx.x;
    auto row_at = [&](u64 position) INLINED { return list[min(position, u64(part.end - 1))]; };
    Row row = row_at(at), next_row = row_at(u64(at) + THREADS);
    Bins own, next;
    own.load(bins + row.index * stride + first_feature);
    for (int k = threadIdx.x; k < 2 * BINS * WARP / 4; k += THREADS) reinterpret_cast<int4*>(sums)[k] = {};
    __syncthreads();

    for (u64 position = at; position < part.end; position += THREADS) {
        next.load(bins + next_row.index * stride + first_feature);
        Row later_row = row_at(position + 2 * THREADS);
        i64 first = addend<COUNTS_VOTES>(row, 2 * pair), second = addend<COUNTS_VOTES>(row, 2 * pair + 1);
        i32 is_large = first != i32(first) || second != i32(second) ? -1 : 0;
        own.permute();
#pragma unroll
        for (int word = 0; word < WORDS; word++) {
            i32 before[4][2], trouble = is_large;
#pragma unroll
            for (int k = 0; k < 4; k++) {
                i32* sum = sums + own[4 * word + k] * WARP + (4 * word + k ^ lane_id());
                before[k][0] = atomicAdd(sum, i32(first)), before[k][1] = atomicAdd(sum + BINS * WARP, i32(second));
            }
#pragma unroll
            for (int k = 0; k < 4; k++) trouble |= overflow(before[k][0], first) | overflow(before[k][1], second);
            if (trouble >= 0) continue;
#pragma unroll
            for (int k = 0; k < 4; k++) {
                u64* sum = histogram + (4 * word + k ^ lane_id()) % GROUP * PAIRS * 2 * BINS + own[4 * word + k];
                if (i64 more = excess(before[k][0], first)) atomicAdd(sum, u64(more));
                if (i64 more = excess(before[k][1], second)) atomicAdd(sum + BINS, u64(more));
            }
        }
        row = next_row, next_row = later_row, own = next;
    }
    __syncthreads();

    // Four lanes take neighbouring bins, which make one sector of global memory.
    for (int k = threadIdx.x; k < 2 * BINS * GROUP; k += THREADS) {
        int feature = k / 4 % GROUP, place = k / (4 * GROUP) * 4 + k % 4;
        i64 sum = 0;
#pragma unroll
        for (int copy = 0; copy < WARP; copy += GROUP) sum += sums[place * WARP + copy + feature];
        if (sum) atomicAdd(histogram + feature * PAIRS * 2 * BINS + place, u64(sum));
    }
}

// A block takes COPY_THREADS pairs of sums. `blocks` of them make a histogram.
extern "C" __global__ void __launch_bounds__(COPY_THREADS)
    clear(const NodeRows* __restrict__ builds, ulonglong2* histograms, i64 blocks) {
    u32 count = blocks;
    histograms[(builds[blockIdx.x / count].slot * blocks + blockIdx.x % count) * COPY_THREADS + threadIdx.x] = {};
}

extern "C" __global__ void __launch_bounds__(COPY_THREADS)
    subtract(const u32* __restrict__ slots, ulonglong2* histograms, i64 blocks) {
    u32 count = blocks;
    auto sums = [&](int which) INLINED -> ulonglong2& {
        return histograms[(slots[blockIdx.x / count * 2 + which] * blocks + blockIdx.x % count) * COPY_THREADS +
                          threadIdx.x];
    };
    ulonglong2 whole = sums(0), part = sums(1);
    sums(0) = {whole.x - part.x, whole.y - part.y};
}

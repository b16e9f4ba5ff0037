// Running sums of counts, in three steps: each tile's total, the totals before each tile, and the tiles again.
#include "common.cuh"

constexpr int THREADS = 256, EACH = 8;

// Without `starts` it writes each tile's total, and with them it reads what comes before the tile.
extern "C" __global__ void __launch_bounds__(THREADS)
    sum_tiles(i64 count, const u32* __restrict__ counts, u64* tiles, u64* starts) {
    i64 first = thread_number() * EACH;
    u32 own[EACH];
    u64 sum = 0, total;
#pragma unroll
    for (int k = 0; k < EACH; k++) sum += own[k] = first + k < count ? counts[first + k] : 0;
    sum = sum_before<THREADS>(sum, total);
    if (!starts) {
        if (threadIdx.x == 0) tiles[blockIdx.x] = total;
        return;
    }
    sum += tiles[blockIdx.x];
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        if (first + k <= count) starts[first + k] = sum;
        sum += own[k];
    }
}

// One block.
extern "C" __global__ void __launch_bounds__(THREADS) sum_totals(i64 count, u64* tiles, u64* all) {
    u64 carried = 0;
    for (i64 tile = threadIdx.x; tile - threadIdx.x < count; tile += THREADS) {
        u64 total, before = sum_before<THREADS>(tile < count ? tiles[tile] : 0, total);
        if (tile < count) tiles[tile] = carried + before;
        carried += total;
    }
    if (threadIdx.x == 0) *all = carried;
}

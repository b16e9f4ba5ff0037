// Takes each row through the steps that shap_steps.rs describes. All threads do the same step at the same
// time, so nothing diverges, and a block shares the steps' numbers through shared memory. A thread alone
// adds to its row's results, in the order of the steps: the atomics only spare it the wait for a load.
//
// Settings: Real, POINTS, DEPTH, HAS_SETS.
#include "generated.cuh"
#include "test.cuh"

constexpr int THREADS = 128, CASES = 3, NUMBERS = CASES * 2 * POINTS;
constexpr int CHUNK = POINTS <= 8 ? 32 : 8;
constexpr u8 HAS_FAILED = 2, ENTER = 0, LEAVE = 2, NO_ANCESTOR = 255;

struct alignas(16) Step {
    f64 leaf, value;
    u32 test, depth, ancestor_depth;
    u8 ancestor_way, kind;
};

// `columns` has the addresses of each feature's values and of its results.
extern "C" __global__ void __launch_bounds__(THREADS)
    explain(const uint4* __restrict__ all_steps, const double2* __restrict__ all_numbers, i64 count,
            const ulonglong2* __restrict__ columns, const u32* __restrict__ sets, i64 rows) {
    __shared__ Step steps[CHUNK];
    __shared__ double2 numbers[CHUNK * NUMBERS / 2];
    i64 own = i64(blockIdx.x) * THREADS + threadIdx.x, row = min(own, rows - 1);
    f64 product[POINTS], sum[POINTS], pending[DEPTH];
    u32 cases[DEPTH];
    for (i64 first = 0; first < count; first += CHUNK) {
        int here = min(i64(CHUNK), count - first);
        __syncthreads();
        for (int at = threadIdx.x; at < here * 2; at += THREADS)
            reinterpret_cast<uint4*>(steps)[at] = all_steps[first * 2 + at];
        for (int at = threadIdx.x; at < here * NUMBERS / 2; at += THREADS)
            numbers[at] = all_numbers[first * (NUMBERS / 2) + at];
        __syncthreads();
        for (int number = 0; number < here; number++) {
            const Step& step = steps[number];
            u32 depth = step.depth, way;
            f64 share = 0;
            if (step.kind == ENTER) {
                Real x = __ldg(reinterpret_cast<const Real*>(columns[step.test >> FLAG_BITS].x) + row);
                way = goes_right<HAS_SETS>(x, step.test, step.value, u32(step.value), sets);
                if (step.ancestor_way != NO_ANCESTOR && cases[step.ancestor_depth] != step.ancestor_way)
                    way = HAS_FAILED;
                cases[depth] = way;
                if (depth == 0) {
#pragma unroll
                    for (int k = 0; k < POINTS; k++) product[k] = 1, sum[k] = 0;
                }
            } else {
                way = cases[depth], share = pending[depth];
#pragma unroll
                for (int k = 0; k < POINTS; k++) sum[k] = fma(step.leaf, product[k], sum[k]);
            }
            f64 chosen[2 * POINTS];
#pragma unroll
            for (int k = 0; k < POINTS; k++) {
                double2 pair = numbers[(number * CASES + way) * POINTS + k];
                chosen[2 * k] = pair.x, chosen[2 * k + 1] = pair.y;
            }
#pragma unroll
            for (int k = 0; k < POINTS; k++) share = fma(chosen[k], sum[k], share), product[k] *= chosen[POINTS + k];
            if (step.kind != LEAVE)
                pending[depth] = share;
            else if (own < rows)
                atomicAdd(reinterpret_cast<f64*>(columns[step.test >> FLAG_BITS].y) + row, share);
        }
    }
}

// Sums for a few groups in one trip through memory. A block streams one feature over one range of rows. Each thread has
// a cell of shared memory for each group, so nothing is atomic and the order is fixed. The last feature of a range
// stands for the weights themselves.
#include "loader.cuh"

constexpr int THREADS = 128;

extern "C" __global__ void __launch_bounds__(THREADS)
    group_sums(u64* program, i64 rows, u64 numbers, i64 groups, u64 weights, i64 range_rows, f64* partials) {
    extern __shared__ f64 cells[];
    for (int group = 0; group < groups; group++) cells[group * THREADS + threadIdx.x] = 0;
    Panel panel(program, 0);
    int width = panel.entries() + 1, entry = blockIdx.x % width, feature = entry;
    i64 range = blockIdx.x / width, begin = range * range_rows, end = min(begin + range_rows, rows);
    auto add = [&](Rows rows, const Quad<f64>& values) INLINED {
        Quad<i32> own = load_column<i32>(numbers, rows).values;
        Quad<f64> factors = {1, 1, 1, 1};
        if (WEIGHTED) factors = load_column<f64>(weights, rows).values;
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (rows.has(i)) cells[own.at[i] * THREADS + threadIdx.x] += values.at[i] * factors.at[i];
    };
    read_down<THREADS>(panel, entry, begin, end, [&](int position, Rows rows, const auto& x) INLINED {
        feature = position;
        add(rows, {f64(x[0].value), f64(x[1].value), f64(x[2].value), f64(x[3].value)});
    });
    if (entry == width - 1)
#pragma unroll 4
        for (i64 row = begin + 4 * threadIdx.x; row < end; row += 4 * THREADS) add(Rows(row, end), {1, 1, 1, 1});
    __syncthreads();
    for (int group = warp_id(); group < groups; group += THREADS / WARP) {
        f64 sum = 0;
        for (int at = lane_id(); at < THREADS; at += WARP) sum += cells[group * THREADS + at];
        sum = warp_sum(sum);
        if (lane_id() == 0) partials[(range * width + feature) * groups + group] = sum;
    }
}

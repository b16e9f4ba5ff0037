// Samples features for their quantiles, turns them into bins, and copies the target and the weight.
#include "loader.cuh"
#include "rows.cuh"

constexpr int THREADS = 256, SORT_THREADS = 1024, PANEL = 64, TILE_ROWS = 256;
constexpr i64 COPIED_ROWS = 4096;

// Writes each output to its own stretch of `to`, `room` apart, with `missing` for NaN.
extern "C" __global__ void __launch_bounds__(THREADS)
    copy_outputs(u64* program, i64 rows, Real* to, i64 room, f64 missing) {
    Panel panel(program, 0);
    i64 begin = blockIdx.x / panel.entries() * COPIED_ROWS;
    read_down<THREADS>(panel, blockIdx.x % panel.entries(), begin, min(begin + COPIED_ROWS, rows),
                       [&](int output, Rows rows, const auto& cells) INLINED {
#pragma unroll
                           for (int i = 0; i < 4; i++) {
                               Real x = or_nan<Real>(cells[i]);
                               if (rows.has(i)) to[output * room + rows.first + i] = x == x ? x : Real(missing);
                           }
                       });
}

// A bitonic sort of one feature's sample by each block. `room` is a power of two, and the sample stays in L2.
extern "C" __global__ void __launch_bounds__(SORT_THREADS) sort_samples(Real* all, i64 count, i64 room) {
    Real* values = all + blockIdx.x * room;
    for (int at = count + threadIdx.x; at < room; at += SORT_THREADS) values[at] = infinity<Real>();
    for (int run = 2; run <= room; run *= 2) {
        for (int gap = run / 2; gap; gap /= 2) {
            __syncthreads();
#pragma unroll 4
            for (int pair = threadIdx.x; pair < room / 2; pair += SORT_THREADS) {
                int low = 2 * pair - (pair & (gap - 1));
                Real a = values[low], b = values[low + gap];
                if (low & run ? a < b : a > b) values[low] = b, values[low + gap] = a;
            }
        }
    }
}

// A block bins a tile of rows for a panel of features in shared memory, and writes it out row by row.
// Each feature has BINS cuts, which end with infinities.
extern "C" __global__ void __launch_bounds__(THREADS)
    find_bins(u64* program, i64 rows, const Real* __restrict__ all_cuts, u8* bins, i64 stride, i64 panels) {
    constexpr int QUADS = TILE_ROWS / 4, WORDS = PANEL / 4 + 1;
    __shared__ u32 tile[TILE_ROWS * WORDS];
    i64 first = blockIdx.x / panels * TILE_ROWS, first_feature = blockIdx.x % panels * PANEL;
    for (int at = threadIdx.x; at < TILE_ROWS * WORDS; at += THREADS) tile[at] = 0;
    __syncthreads();
    int row = threadIdx.x % QUADS * 4;
    read_across<THREADS / QUADS>(Panel(program, blockIdx.x % panels), threadIdx.x / QUADS, Rows(first + row, rows),
                                 [&](int feature, Quad<Real> values) INLINED {
                                     const Real* cuts = all_cuts + (first_feature + feature) * BINS;
#pragma unroll
                                     for (int i = 0; i < 4; i++) {
                                         int bin = 0;
#pragma unroll
                                         for (int step = BINS / 2; step; step /= 2)
                                             if (cuts[bin + step - 1] < values.at[i]) bin += step;
                                         reinterpret_cast<u8*>(tile + (row + i) * WORDS)[feature] =
                                             values.at[i] == values.at[i] ? bin : MISSING_BIN;
                                     }
                                 });
    __syncthreads();
    int words = min(i64(PANEL), stride - first_feature) / 4;
    for (int at = threadIdx.x; at < TILE_ROWS * words && first + at / words < rows; at += THREADS)
        reinterpret_cast<u32*>(bins + (first + at / words) * stride + first_feature)[at % words] =
            tile[at / words * WORDS + at % words];
}

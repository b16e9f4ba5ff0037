// Copies a shard's features into the two layouts that lloyd.cu reads. A block turns 128 rows around in
// shared memory, 32 features at a time, so that its loads and its stores are both coalesced.
#include "fragment.cuh"
#include "loader.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int ROWS = WARPS * FRAGMENT;
constexpr int FEATURES = 32;

// Spreads a thread's four rows over the tile, so that lanes store to different banks.
INLINE int place(int row) { return row % 4 * WARP + row / 4; }

extern "C" __global__ void __launch_bounds__(THREADS)
    pack_rows(u64* program, i64 rows, i64 width, f64 scale, Real* points, uint4* fragments, Size* sizes) {
    __shared__ Real tile[FEATURES][ROWS + 1];
    i64 first = i64(blockIdx.x) * ROWS, own = first + warp_id() * FRAGMENT;
    int depth = (width + FRAGMENT - 1) / FRAGMENT;
    Rows mine(first + 4 * lane_id(), rows);
    Size size[2] = {};
    for (int base = 0; base < width; base += FEATURES) {
        int here = min(i64(FEATURES), width - base);
        read_across<WARPS>(Panel(program, base / FEATURES), warp_id(), mine,
                           [&](int feature, const Quad<Real>& x) INLINED {
#pragma unroll
                               for (int i = 0; i < 4; i++)
                                   tile[feature][place(4 * lane_id() + i)] = mine.has(i) ? x.at[i] : 0;
                           });
        __syncthreads();
#pragma unroll 4
        for (int row = 0; row < FRAGMENT; row++)
            if (lane_id() < here && own + row < rows)
                points[(own + row) * width + base + lane_id()] = tile[lane_id()][place(warp_id() * FRAGMENT + row)];
        for (int part = 0; part < here; part += FRAGMENT) {
            auto value = [&](int row, int feature) INLINED {
                return part + feature < here ? tile[part + feature][place(warp_id() * FRAGMENT + row)] * Real(scale)
                                             : 0;
            };
            fragments[(own / FRAGMENT * depth + (base + part) / FRAGMENT) * WARP + lane_id()] =
                pack_fragment(value, size);
        }
        __syncthreads();
    }
#pragma unroll
    for (int k = 0; k < 2; k++) {
        Size whole = size[k].whole();
        if (lane_id() % 4 == 0) sizes[own + 8 * k + lane_id() / 4] = whole;
    }
}

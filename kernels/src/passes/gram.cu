// The Gram matrix on the f64 tensor cores, which give every input type an f64 answer at about the speed
// of memory.
//
// Some of a block's warps load a tile of rows of up to four groups of 32 features into shared memory,
// less each feature's value in row 0. Meanwhile the others multiply the tile before it, each keeping the
// 32 x 32 products of one pair of groups in registers for the whole pass. The two roles share no
// registers, so neither spills. The order of rows within a tile does not matter, so it is chosen to avoid
// bank conflicts.
#include "loader.cuh"

constexpr int THREADS = 512;
constexpr int GROUP = 32;
constexpr int PAIR_NUMBERS = GROUP * GROUP + GROUP + 1;
constexpr int MULTIPLIERS = PAIRS * SLICES * WARP;
constexpr int LOADERS = THREADS - MULTIPLIERS;
// The threads that load one feature's rows.
constexpr int QUADS = TILE_ROWS / 4;
constexpr int TILE_STRIDE = TILE_ROWS + 4;
// A tile is the features, and then the weights.
constexpr int WEIGHTS = GROUPS * GROUP * TILE_STRIDE;
constexpr int TILE_NUMBERS = WEIGHTS + TILE_ROWS;

// A negative `pair` leaves the warp idle. `left` and `right` are groups of the panel.
struct Task {
    i32 pair, left, right, left_group;
};

// A block's share of the rows: a tile at `first`, and at every `step` rows from there.
struct Share {
    i64 first, step, end;
    INLINE int tiles() const { return (end - first + step - 1) / step; }
};

// 16 x 8 products over 4 rows.
INLINE void multiply(f64 (&c)[4], f64 upper, f64 lower, f64 b) {
#if __CUDA_ARCH__ == 900
    // Hopper runs the small shape at half its rate.
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
        : "d"(upper), "d"(lower), "d"(b));
#else
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c[0]), "+d"(c[1])
        : "d"(upper), "d"(b));
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c[2]), "+d"(c[3])
        : "d"(lower), "d"(b));
#endif
}

INLINE f64 sum_of_four_lanes(f64 value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

// Both roles meet here once for each tile, from their own loops.
INLINE void hand_over() { asm volatile("barrier.sync 0;" ::: "memory"); }

INLINE void store_quad(f64* row, int quad, Rows rows, const Quad<f64>& x) {
    reinterpret_cast<double2*>(row)[quad] = {rows.has(0) ? x.at[0] : 0, rows.has(1) ? x.at[1] : 0};
    reinterpret_cast<double2*>(row)[QUADS + quad] = {rows.has(2) ? x.at[2] : 0, rows.has(3) ? x.at[3] : 0};
}

INLINE void load_tiles(Panel panel, Share share, u64 weights, const f64* shift, f64* tiles) {
    int thread = threadIdx.x - MULTIPLIERS, quad = thread % QUADS, turn = 0;
    for (i64 first = share.first; first < share.end; first += share.step, turn ^= 1) {
        f64* tile = tiles + turn * TILE_NUMBERS;
        Rows mine(first + 4 * quad, share.end, share.step);
        read_across<LOADERS / QUADS>(panel, thread / QUADS, mine, [&](int feature, const Quad<Real>& x) INLINED {
            f64 by = shift[feature];
            store_quad(tile + feature * TILE_STRIDE, quad, mine,
                       {x.at[0] - by, x.at[1] - by, x.at[2] - by, x.at[3] - by});
        });
        if (WEIGHTED && thread < QUADS) store_quad(tile + WEIGHTS, quad, mine, load_column<f64>(weights, mine).values);
        hand_over();
    }
}

// Only the first COLUMNS * 8 features of the right group are multiplied, and of a group with itself only
// the upper half.
template <bool DIAGONAL, int COLUMNS> INLINE void multiply_tiles(Task task, Share share, const f64* tiles, f64* out) {
    f64 products[2][4][4] = {}, sums[4] = {}, weight = 0;
    int slice = warp_id() % SLICES;
    for (int turn = 0, turns = share.tiles(); turn < turns; turn++) {
        hand_over();
        const f64* tile = tiles + turn % 2 * TILE_NUMBERS + 4 * slice + lane_id() % 4;
        const f64* left = tile + (task.left * GROUP + lane_id() / 4) * TILE_STRIDE;
        const f64* right = tile + (task.right * GROUP + lane_id() / 4) * TILE_STRIDE;
#pragma unroll 2
        for (int row = 0; row < TILE_ROWS; row += 4 * SLICES) {
            f64 a[4], b[4], w = WEIGHTED ? tile[WEIGHTS + row] : 1;
#pragma unroll
            for (int k = 0; k < 4; k++) {
                b[k] = k < COLUMNS ? right[8 * k * TILE_STRIDE + row] : 0;
                a[k] = w * (DIAGONAL ? b[k] : left[8 * k * TILE_STRIDE + row]);
                if (DIAGONAL && k < COLUMNS) sums[k] += a[k];
            }
            if (WEIGHTED && DIAGONAL) weight += w;
#pragma unroll
            for (int m = 0; m < 2; m++)
#pragma unroll
                for (int n = DIAGONAL ? 2 * m : 0; n < COLUMNS; n++)
                    multiply(products[m][n], a[2 * m], a[2 * m + 1], b[n]);
        }
    }

#pragma unroll
    for (int k = 0; k < 4; k++) {
#pragma unroll
        for (int m = 0; m < 2; m++)
#pragma unroll
            for (int n = 0; n < 4; n++)
                out[(16 * m + 8 * (k / 2) + lane_id() / 4) * GROUP + 8 * n + 2 * (lane_id() % 4) + k % 2] =
                    products[m][n][k];
        f64 sum = sum_of_four_lanes(sums[k]);
        if (lane_id() % 4 == 0) out[GROUP * GROUP + 8 * k + lane_id() / 4] = sum;
    }
    weight = WEIGHTED ? sum_of_four_lanes(weight) : share.first == 0 && slice == 0 ? f64(share.end) : 0;
    if (lane_id() == 0) out[PAIR_NUMBERS - 1] = weight;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gram(u64* program, i64 rows, u64 weights, const Task* tasks, i64 jobs, i64 all_pairs, f64* partials, f64* shifts) {
    extern __shared__ __align__(16) f64 tiles[];
    f64* shift = tiles + 2 * TILE_NUMBERS;
    int job = blockIdx.x % jobs, range = blockIdx.x / jobs;
    Share share = {i64(range) * TILE_ROWS, gridDim.x / jobs * TILE_ROWS, rows};
    Panel panel(program, job);

    for (int at = threadIdx.x; at < 2 * TILE_NUMBERS + GROUPS * GROUP; at += THREADS) tiles[at] = 0;
    __syncthreads();
    read_across<THREADS>(panel, threadIdx.x, Rows(0, 1),
                         [&](int feature, const Quad<Real>& x) INLINED { shift[feature] = x.at[0]; });
    __syncthreads();
    if (threadIdx.x >= MULTIPLIERS) return load_tiles(panel, share, weights, shift, tiles);

    Task task = tasks[job * PAIRS + warp_id() / SLICES];
    if (task.pair < 0) {
        for (int turns = share.tiles(); turns; turns--) hand_over();
        return;
    }
    int slice = warp_id() % SLICES;
    bool diagonal = task.left == task.right, narrow = panel.entries() - task.right * GROUP <= GROUP / 2;
    if (range == 0 && diagonal && slice == 0)
        shifts[task.left_group * GROUP + lane_id()] = shift[task.left * GROUP + lane_id()];
    f64* out = partials + (i64(range * SLICES + slice) * all_pairs + task.pair) * PAIR_NUMBERS;
    if (diagonal)
        narrow ? multiply_tiles<true, 2>(task, share, tiles, out) : multiply_tiles<true, 4>(task, share, tiles, out);
    else
        narrow ? multiply_tiles<false, 2>(task, share, tiles, out) : multiply_tiles<false, 4>(task, share, tiles, out);
}

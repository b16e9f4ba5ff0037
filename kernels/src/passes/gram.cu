// The Gram matrix on the f64 tensor cores, which give every input type an f64 answer at about the speed
// of memory.
//
// A block loads a tile of 64 rows of up to four groups of 32 features into shared memory, less each
// feature's value in row 0. A warp keeps the 32 x 32 products of one pair of groups in registers for the
// whole pass. The order of rows within a tile does not matter, so it is chosen to avoid bank conflicts.
#include "loader.cuh"

constexpr int GROUP = 32;
constexpr int TILE_ROWS = 64;
constexpr int TILE_STRIDE = TILE_ROWS + 4;
constexpr int PAIR_NUMBERS = GROUP * GROUP + GROUP + 1;
constexpr int THREADS = PAIRS * SLICES * WARP;
// Half a warp loads one feature's rows.
constexpr int LOADERS = TILE_ROWS / 4;
// Several blocks share a multiprocessor, so that some load while others multiply.
constexpr int BLOCKS = THREADS > 256 ? 1 : THREADS > 192 ? 2 : 3;

// A negative `pair` leaves the warp idle. `left` and `right` are groups of the panel.
struct Task {
  i32 pair, left, right, left_group;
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

INLINE void store_quad(f64* row, int quad, const Quad<f64>& values) {
  reinterpret_cast<double2*>(row)[quad] = {values.at[0], values.at[1]};
  reinterpret_cast<double2*>(row)[LOADERS + quad] = {values.at[2], values.at[3]};
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    gram(u64* program, i64 rows, u64 weights, const Task* tasks, i64 jobs, i64 all_pairs, f64* partials, f64* shifts) {
  extern __shared__ __align__(16) f64 tile[];
  f64* tile_weights = tile + GROUPS * GROUP * TILE_STRIDE;
  f64* shift = tile_weights + TILE_ROWS;

  int job = blockIdx.x % jobs, range = blockIdx.x / jobs, ranges = gridDim.x / jobs;
  Panel panel(program, job);
  int quad = threadIdx.x % LOADERS, first_entry = threadIdx.x / LOADERS, slice = warp_id() % SLICES;
  Task task = tasks[job * PAIRS + warp_id() / SLICES];
  bool diagonal = task.left == task.right;
  int left_width = panel.entries() - task.left * GROUP, right_width = panel.entries() - task.right * GROUP;

  for (int at = threadIdx.x; at < GROUPS * GROUP * (TILE_STRIDE + 1) + TILE_ROWS; at += THREADS) tile[at] = 0;
  __syncthreads();
  read_across<THREADS>(panel, threadIdx.x, Rows(0, 1), [&](int feature, const Quad<Real>& x) INLINED { shift[feature] = x.at[0]; });
  __syncthreads();
  if (range == 0 && task.pair >= 0 && diagonal && slice == 0)
    shifts[task.left_group * GROUP + lane_id()] = shift[task.left * GROUP + lane_id()];

  f64 products[2][4][4] = {}, sums[4] = {}, weight = 0;
  int own = lane_id() / 4 * TILE_STRIDE + lane_id() % 4;
  const f64* left = tile + task.left * GROUP * TILE_STRIDE + own;
  const f64* right = tile + task.right * GROUP * TILE_STRIDE + own;

  for (i64 first = i64(range) * TILE_ROWS; first < rows; first += i64(ranges) * TILE_ROWS) {
    Rows mine(first + 4 * quad, rows);
    read_across<THREADS / LOADERS>(panel, first_entry, mine, [&](int feature, const Quad<Real>& x) INLINED {
      Quad<f64> deviations;
#pragma unroll
      for (int i = 0; i < 4; i++) deviations.at[i] = mine.has(i) ? x.at[i] - shift[feature] : 0;
      store_quad(tile + feature * TILE_STRIDE, quad, deviations);
    });
    if (WEIGHTED && threadIdx.x < LOADERS) {
      Quad<f64> values = load_column<f64>(weights, mine.first).values;
#pragma unroll
      for (int i = 0; i < 4; i++) values.at[i] = mine.has(i) ? values.at[i] : 0;
      store_quad(tile_weights, quad, values);
    }
    __syncthreads();

    if (task.pair >= 0)
#pragma unroll 2
      for (int row = 4 * slice; row < TILE_ROWS; row += 4 * SLICES) {
        f64 a[4], b[4];
#pragma unroll
        for (int k = 0; k < 4; k++) {
          b[k] = right[8 * k * TILE_STRIDE + row];
          a[k] = diagonal ? b[k] : left[8 * k * TILE_STRIDE + row];
          if (WEIGHTED) a[k] *= tile_weights[row + lane_id() % 4];
          if (diagonal) sums[k] += a[k];
        }
        if (WEIGHTED) weight += tile_weights[row + lane_id() % 4];
#pragma unroll
        for (int m = 0; m < 2; m++)
#pragma unroll
          for (int n = 0; n < 4; n++)
            if (16 * m < left_width && 8 * n < right_width && !(diagonal && n < 2 * m))
              multiply(products[m][n], a[2 * m], a[2 * m + 1], b[n]);
      }
    __syncthreads();
  }

  if (task.pair < 0) return;
  f64* out = partials + (i64(range * SLICES + slice) * all_pairs + task.pair) * PAIR_NUMBERS;
#pragma unroll
  for (int m = 0; m < 2; m++)
#pragma unroll
    for (int n = 0; n < 4; n++)
#pragma unroll
      for (int k = 0; k < 4; k++)
        out[(16 * m + 8 * (k / 2) + lane_id() / 4) * GROUP + 8 * n + 2 * (lane_id() % 4) + k % 2] = products[m][n][k];
#pragma unroll
  for (int k = 0; k < 4; k++) {
    f64 sum = sum_of_four_lanes(sums[k]);
    if (lane_id() % 4 == 0) out[GROUP * GROUP + 8 * k + lane_id() / 4] = sum;
  }
  weight = WEIGHTED ? sum_of_four_lanes(weight) : range == 0 && slice == 0 ? f64(rows) : 0;
  if (lane_id() == 0) out[PAIR_NUMBERS - 1] = weight;
}

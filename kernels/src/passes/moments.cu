// A block streams one feature over one range of rows. Each thread sums in f64 around the first value
// that it meets, and the threads' sums are moved to one shift as they are joined, in a fixed order.
#include "loader.cuh"

constexpr int THREADS = 256;

struct Moments {
    f64 weight, shift, sum, squares, min, max;
    u64 missing;
};

INLINE Moments join(Moments a, Moments b) {
    Moments base = a.weight > 0 ? a : b, other = a.weight > 0 ? b : a;
    f64 step = other.weight > 0 ? other.shift - base.shift : 0;
    return {base.weight + other.weight,
            base.shift,
            base.sum + (other.sum + other.weight * step),
            base.squares + (other.squares + step * (2 * other.sum + other.weight * step)),
            fmin(base.min, other.min),
            fmax(base.max, other.max),
            base.missing + other.missing};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    moments(u64* program, i64 rows, u64 weights, i64 range_rows, Moments* results) {
    Panel panel(program, 0);
    i64 range = blockIdx.x / panel.entries(), begin = range * range_rows;
    f64 weight = 0, shift = 0, sum = 0, squares = 0;
    Real least = infinity<Real>(), most = -infinity<Real>();
    u32 present = 0, seen = 0;
    int feature = 0;
    auto add = [&](int position, Rows rows, const auto& cells) INLINED {
        feature = position;
        seen += __popc(rows.live);
        Quad<f64> row_weights = {1, 1, 1, 1};
        if (WEIGHTED) row_weights = load_column<f64>(weights, rows).values;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            Real x = cells[i].value;
            if (!rows.has(i) || !cells[i].valid || x != x) continue;
            if (present++ == 0) shift = x;
            f64 deviation = x - shift, weighted = WEIGHTED ? row_weights.at[i] * deviation : deviation;
            if (WEIGHTED) weight += row_weights.at[i];
            sum += weighted;
            squares = fma(weighted, deviation, squares);
            least = fmin(least, x);
            most = fmax(most, x);
        }
    };
    read_down<THREADS>(panel, blockIdx.x % panel.entries(), begin, min(begin + range_rows, rows), add);

    __shared__ Moments tree[THREADS];
    tree[threadIdx.x] = {WEIGHTED ? weight : present, shift, sum, squares, least, most, seen - present};
    for (int half = THREADS / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) tree[threadIdx.x] = join(tree[threadIdx.x], tree[threadIdx.x + half]);
    }
    if (threadIdx.x == 0) results[range * panel.entries() + feature] = tree[0];
}

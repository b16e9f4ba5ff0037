// Lays points out for sweep.cuh, in the order of `rows`, and sums up the nodes of their tree.
//
// Exact values are in panels: 32 points' first four features, then their next four, and so on. A warp reads either a
// point for each lane or one point for all lanes in a single access. The screen's copies are fragments.
#include "fragment.cuh"
#include "metric.cuh"

constexpr f32 LARGEST = 6e4f;

extern "C" __global__ void pack_panels(i64 count, const Quad<Real>* __restrict__ points, i64 quads,
                                       const u32* __restrict__ rows, Quad<Real>* panels) {
    i64 at = thread_number();
    points += rows[min(at, count - 1)] * quads, panels += at / WARP * quads * WARP + lane_id();
#pragma unroll 4
    for (int quad = 0; quad < quads; quad++) panels[quad * WARP] = points[quad];
}

// A warp for each 16 points; see `Screen` in index.rs.
extern "C" __global__ void pack_fragments(i64 count, const Real* __restrict__ points, i64 quads,
                                          const u32* __restrict__ rows, const f64* __restrict__ centre, f64 scale,
                                          f64 weight, f64 slack, uint4* fragments, f32* norms) {
    i64 first = thread_number() / WARP * FRAGMENT;
    int stride = 4 * quads, depth = (stride + FRAGMENT - 1) / FRAGMENT;
    f32 squares[2] = {};
    Size unused[2] = {};
    for (int part = 0; part < depth; part++) {
        auto value = [&](int point, int place) INLINED {
            int feature = part * FRAGMENT + place;
            if (feature >= stride) return 0.0f;
            f32 x = (points[i64(rows[min(first + point, count - 1)]) * stride + feature] - centre[feature]) * scale;
            x = fminf(fmaxf(x, -LARGEST), LARGEST);
            squares[0] += point < 8 ? x * x : 0, squares[1] += point < 8 ? 0 : x * x;
            return x;
        };
        fragments[(first / FRAGMENT * depth + part) * WARP + lane_id()] = pack_fragment(value, unused);
    }
#pragma unroll
    for (int k = 0; k < 2; k++) {
        f32 square = squares[k] + __shfl_xor_sync(ALL_LANES, squares[k], 1);
        square += __shfl_xor_sync(ALL_LANES, square, 2);
        norms[first + 8 * k + lane_id() / 4] =
            square < LARGEST * LARGEST ? square * f32(weight) + f32(slack) : infinity<f32>();
    }
}

// A warp for each leaf and four features.
extern "C" __global__ void leaf_boxes(i64 count, const Quad<Real>* __restrict__ panels, i64 quads, i64 leaf_rows,
                                      i64 leaves, Real* boxes) {
    i64 leaf = blockIdx.x / quads, quad = blockIdx.x % quads, end = min(count, (leaf + 1) * leaf_rows);
    for (int k = 0; k < 4; k++) {
        Real low = infinity<Real>(), high = -low;
#pragma unroll 4
        for (i64 at = leaf * leaf_rows + lane_id(); at < end; at += WARP) {
            Real x = panels[(at / WARP * quads + quad) * WARP + lane_id()].at[k];
            low = fmin(low, x), high = fmax(high, x);
        }
#pragma unroll
        for (int distance = WARP / 2; distance; distance /= 2) {
            low = fmin(low, __shfl_xor_sync(ALL_LANES, low, distance));
            high = fmax(high, __shfl_xor_sync(ALL_LANES, high, distance));
        }
        if (lane_id() < 2) boxes[((2 * (leaves + leaf) + lane_id()) * quads + quad) * 4 + k] = lane_id() ? high : low;
    }
}

// For the level that has `nodes`.
extern "C" __global__ void join_boxes(i64 nodes, i64 stride, Real* boxes) {
    i64 node = nodes + thread_number() / stride, feature = thread_number() % stride;
    if (node >= 2 * nodes) return;
    const Real* children = boxes + 4 * node * stride + feature;
    boxes[2 * node * stride + feature] = fmin(children[0], children[2 * stride]);
    boxes[(2 * node + 1) * stride + feature] = fmax(children[stride], children[3 * stride]);
}

// A lane for each end of a warp's range takes it up the tree, until it meets a node that has been told as much.
extern "C" __global__ void find_ranges(i64 count, const u32* __restrict__ rows, const u32* __restrict__ labels,
                                       i64 leaf_rows, i64 leaves, u32* ranges) {
    i64 at = thread_number();
    u32 label = at >= count ? NONE : labels ? labels[rows[at]] : rows[at];
    u32 low = label, high = label == NONE ? NONE : ~label;
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2) {
        low = min(low, __shfl_xor_sync(ALL_LANES, low, distance));
        high = min(high, __shfl_xor_sync(ALL_LANES, high, distance));
    }
    if (lane_id() >= 2 || low == NONE) return;
    u32 end = lane_id() ? high : low;
    for (i64 node = leaves + at / leaf_rows; node && atomicMin(ranges + 2 * node + lane_id(), end) > end;) node /= 2;
}

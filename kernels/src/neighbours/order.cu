// The keys by which one level of a k-d tree is sorted. Each node has `span` positions of the order.
#include "metric.cuh"

struct Cut {
    i64 feature;
    f64 middle;
};

// A warp for each node finds the feature that varies most in a sample, with a lane for each of its points.
extern "C" __global__ void choose_cuts(i64 count, const Real* __restrict__ points, i64 stride,
                                       const u32* __restrict__ order, i64 span, Cut* cuts) {
    i64 first = blockIdx.x * span;
    const Real* point = points + order[first + lane_id() * min(span, count - first) / WARP] * stride;
    Cut best = {0, 0};
    f64 widest = -1;
#pragma unroll 4
    for (int feature = 0; feature < stride; feature++) {
        f64 x = point[feature], mean = warp_sum(x) / WARP, spread = warp_sum((x - mean) * (x - mean));
        if (spread > widest) widest = spread, best = {feature, mean};
    }
    if (lane_id() == 0) cuts[blockIdx.x] = best;
}

// The node, and then the leading `bits` of a float that is small near the middle, where the order matters.
extern "C" __global__ void make_keys(i64 count, const Real* __restrict__ points, i64 stride,
                                     const u32* __restrict__ order, i64 span, const Cut* __restrict__ cuts, i64 bits,
                                     u32* keys) {
    i64 at = thread_number();
    if (at >= count) return;
    u32 node = at / span;
    u32 word = __float_as_uint(f32(points[order[at] * stride + cuts[node].feature] - cuts[node].middle));
    keys[at] = node << bits | (word >> 31 ? ~word : word | 1u << 31) >> (32 - bits);
}

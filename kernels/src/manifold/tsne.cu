// An iteration of t-SNE; see tsne.rs.
//
// Settings: SOFTENING, LEAST_GAIN.
#include "link.cuh"

#include "generated.cuh"

typedef Quad<f32> Point;
constexpr int WARPS = 4;

struct Node {
    Point centre, low, high;

    INLINE void join(const Node& other) {
        if (other.centre.at[3] == 0) return;
        centre.at[3] += other.centre.at[3];
#pragma unroll
        for (int axis = 0; axis < 3; axis++) {
            centre.at[axis] += (other.centre.at[axis] - centre.at[axis]) * (other.centre.at[3] / centre.at[3]);
            low.at[axis] = fminf(low.at[axis], other.low.at[axis]);
            high.at[axis] = fmaxf(high.at[axis], other.high.at[axis]);
            low.at[3] = fmaxf(low.at[3], (high.at[axis] - low.at[axis]) * (high.at[axis] - low.at[axis]));
        }
    }
};

INLINE f32 square(const Point& a, const Point& b, f32 sum) {
#pragma unroll
    for (int axis = 0; axis < 3; axis++) sum = fmaf(a.at[axis] - b.at[axis], a.at[axis] - b.at[axis], sum);
    return sum;
}

INLINE Point of_later_lane(const Point& own, int distance) {
    Point other;
#pragma unroll
    for (int k = 0; k < 4; k++) other.at[k] = __shfl_down_sync(ALL_LANES, own.at[k], distance);
    return other;
}

// A warp for each leaf.
extern "C" __global__ void sum_leaves(i64 count, i64 leaves, const u32* __restrict__ order, Point* sorted, Node* nodes,
                                      const Point* __restrict__ now) {
    i64 at = thread_number();
    if (at >= leaves * WARP) return;
    Point own = sorted[at] = now[order[min(at, count - 1)]];
    Node node = {{own.at[0], own.at[1], own.at[2], f32(at < count)}, own, own};
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2)
        node.join({of_later_lane(node.centre, distance), of_later_lane(node.low, distance),
                   of_later_lane(node.high, distance)});
    if (lane_id() == 0) nodes[leaves + at / WARP] = node;
}

// One block.
extern "C" __global__ void sum_nodes(i64 leaves, Node* nodes, u64* total) {
    if (threadIdx.x == 0) *total = 0;
    for (i64 first = leaves / 2; first; first /= 2) {
        for (i64 at = first + threadIdx.x; at < 2 * first; at += blockDim.x) {
            Node node = nodes[2 * at];
            node.join(nodes[2 * at + 1]);
            nodes[at] = node;
        }
        __syncthreads();
    }
}

INLINE void add_push(Point& sums, const Point& own, const Point& other, f32 mass) {
    f32 closeness = __fdividef(1, square(own, other, 1)), strength = mass * closeness * closeness;
    sums.at[3] = fmaf(mass, closeness, sums.at[3]);
#pragma unroll
    for (int axis = 0; axis < 3; axis++) sums.at[axis] = fmaf(strength, own.at[axis] - other.at[axis], sums.at[axis]);
}

// A block for each leaf. Its warps all walk the tree, and each takes a share of the points of the leaves that are near.
extern "C" __global__ void __launch_bounds__(WARPS* WARP)
    push(i64 count, i64 leaves, const u32* __restrict__ order, const Point* __restrict__ sorted,
         const Node* __restrict__ nodes, f64 angle, Point* pushes, u64* total, f64 unit) {
    __shared__ Point shares[WARPS][WARP];
    i64 position = i64(blockIdx.x) * WARP + lane_id();
    Point own = sorted[position], sums = {};
    f32 opening = angle * angle;
    for (u32 at = 1;;) {
        Point centre = nodes[at].centre;
        if (!__any_sync(ALL_LANES, nodes[at].low.at[3] > opening * square(own, centre, SOFTENING))) {
            if (warp_id() == 0) add_push(sums, own, centre, centre.at[3]);
        } else if (at < leaves) {
            at *= 2;
            continue;
        } else {
#pragma unroll
            for (int k = warp_id(); k < WARP; k += WARPS)
                add_push(sums, own, sorted[(at - leaves) * WARP + k], k < centre.at[3]);
        }
        at = (at + 1) >> (__ffs(at + 1) - 1);
        if (at == 1) break;
    }
    shares[warp_id()][lane_id()] = sums;
    __syncthreads();
    if (warp_id()) return;
    for (int warp = 1; warp < WARPS; warp++)
#pragma unroll
        for (int k = 0; k < 4; k++) sums.at[k] += shares[warp][lane_id()].at[k];
    if (position < count) pushes[order[position]] = sums;
    f64 closeness = warp_sum(position < count ? fmax(sums.at[3] - 1.0, 0.0) : 0);
    if (lane_id() == 0) atomicAdd(total, u64(closeness * unit));
}

struct Motion {
    Point velocity, gain;
};

// A warp for each row, and at the end a lane for each axis.
extern "C" __global__ void move(i64 count, const u32* __restrict__ starts, const Link* __restrict__ links,
                                const Point* __restrict__ pushes, const u64* __restrict__ total, f64 unit, f64 pull,
                                f64 momentum, f64 learning_rate, Motion* motions, const Point* __restrict__ now,
                                Point* next) {
    i64 row = thread_number() / WARP;
    if (row >= count) return;
    Point own = now[row], pulls = {};
#pragma unroll 2
    for (u32 at = starts[row] + lane_id(), end = starts[row + 1]; at < end; at += WARP) {
        Link link = links[at];
        Point other = now[link.to];
        f32 strength = __fdividef(link.weight, square(own, other, 1));
#pragma unroll
        for (int axis = 0; axis < 3; axis++)
            pulls.at[axis] = fmaf(strength, own.at[axis] - other.at[axis], pulls.at[axis]);
    }
    f32 x = warp_sum(pulls.at[0]), y = warp_sum(pulls.at[1]), z = warp_sum(pulls.at[2]);
    int axis = lane_id();
    if (axis == 3) next[row].at[axis] = 0;
    if (axis >= 3) return;
    f32 push = 1 / fmax(*total / unit, 1e-12), velocity = motions[row].velocity.at[axis];
    f32 slope = 4 * (f32(pull) * (axis == 0 ? x : axis == 1 ? y : z) - push * pushes[row].at[axis]);
    f32 gain = motions[row].gain.at[axis] + 1;
    gain = slope * velocity < 0 ? gain + 0.2f : fmaxf(gain * 0.8f, LEAST_GAIN);
    velocity = f32(momentum) * velocity - f32(learning_rate) * gain * slope;
    motions[row].gain.at[axis] = gain - 1, motions[row].velocity.at[axis] = velocity;
    next[row].at[axis] = now[row].at[axis] + velocity;
}

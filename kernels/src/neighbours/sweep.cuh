// Takes a warp's 32 queries, one to a lane, through the tree of an index; see sweep.rs and index.cu.
//
// The tensor cores screen 32 queries against 64 points at a time, from fragments that need no shared memory. Most such
// tiles end with one vote. Otherwise each lane gets a mask of its own candidates, to measure later.
//
// Settings: Real, METRIC, SCREENS.
#pragma once
#include "fragment.cuh"
#include "metric.cuh"

constexpr int TILE = 64, MOST_WAITING = 8;
constexpr int SWEEP_THREADS = 128, SWEEP_BLOCKS = 4;

struct Packed {
    const Quad<Real>* panels;
    const uint4* fragments;
    const f32* norms;
    const u32* rows;
    i64 count;
};

// A node's least label and the complement of its greatest.
struct alignas(8) Range {
    u32 least, inverse_most;
    INLINE bool has_only(u32 label) const { return least == NONE || (least == label && ~inverse_most == label); }
};

// It is a kernel's last parameter, so that it may take several words.
struct Sweep {
    Packed queries, points;
    const Quad<Real>* boxes;
    const Range* row_ranges;
    i64 quads, leaf_rows, leaves;
    f64 factor;
    i64 first_group, groups, parts;

    INLINE u32 warp() const { return blockIdx.x * (blockDim.x / WARP) + warp_id(); }
    INLINE u32 part() const { return warp() / u32(groups); }
    INLINE u32 group() const { return first_group + warp() % u32(groups); }
    INLINE bool has_query() const { return part() < parts && group() * WARP + lane_id() < queries.count; }
    // A lane without a query borrows another's row.
    INLINE u32 row() const { return __ldg(queries.rows + min(group() * WARP + lane_id(), u32(queries.count - 1))); }
};

// Declares a kernel that sweeps.
#define SWEEP extern "C" __global__ void __launch_bounds__(SWEEP_THREADS, SWEEP_BLOCKS)

// The bound of a visitor that needs to see no more.
INLINE Real finished() { return -infinity<Real>(); }

// What a kernel's visitor has unless it says otherwise; see `Visitor` in sweep.rs.
struct Visitor {
    enum { IS_ORDERED = false };
    Real bound;
    // Before each leaf, for a bound that other warps lower.
    INLINE void refresh() {}
    INLINE bool wants(u32, Real) const { return true; }
};

// A bound that warps share, as bits that sort as it does. It starts as all ones.
struct SharedBound {
    u64* bits;
    INLINE Real get() const {
        u64 key = *static_cast<volatile u64*>(bits);
        return fmin(infinity<f64>(), __longlong_as_double(key >> 63 ? key ^ 1ull << 63 : ~key));
    }
    INLINE void lower(f64 bound) const {
        u64 word = __double_as_longlong(bound);
        atomicMin(bits, word >> 63 ? ~word : word | 1ull << 63);
    }
};

// The mask of a tile's points whose screened score reaches this lane's limit.
INLINE u64 screen(const Sweep& job, u32 first, f32 limit) {
    int depth = (job.quads + 3) / 4;
    f32 scores[2][8][4];
#pragma unroll
    for (int eighth = 0; eighth < 8; eighth++) {
        float2 norms = __ldg(reinterpret_cast<const float2*>(job.points.norms + first) + 4 * eighth + lane_id() % 4);
#pragma unroll
        for (int k = 0; k < 8; k++) scores[k / 4][eighth][k % 4] = k % 2 ? norms.y : norms.x;
    }
    const uint4* queries = job.queries.fragments + i64(job.group()) * 2 * depth * WARP + lane_id();
    const uint4* points = job.points.fragments + i64(first / FRAGMENT) * depth * WARP + lane_id();
#pragma unroll 1
    for (int part = 0; part < depth; part++) {
        uint4 a[2] = {__ldg(queries + part * WARP), __ldg(queries + (depth + part) * WARP)};
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            uint4 b = __ldg(points + (quarter * depth + part) * WARP);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                multiply(scores[half][2 * quarter], a[half], b.x, b.z);
                multiply(scores[half][2 * quarter + 1], a[half], b.y, b.w);
            }
        }
    }
    // A lane has 16 scores for each of four queries: 8 * k + lane / 4.
    auto score = [&](int k, int at) INLINED { return scores[k / 2][at / 2][k % 2 * 2 + at % 2]; };
    u64 given = 0;
    bool has_any = false;
#pragma unroll
    for (int k = 0; k < 4; k++) {
        f32 own_limit = __shfl_sync(ALL_LANES, limit, 8 * k + lane_id() / 4), best = score(k, 0);
#pragma unroll
        for (int at = 1; at < 16; at++) best = fmaxf(best, score(k, at));
        if (!__any_sync(ALL_LANES, best >= own_limit)) continue;
        u64 mask = 0;
#pragma unroll
        for (int at = 0; at < 16; at++)
            if (score(k, at) >= own_limit) mask |= 1ull << (at / 2 * 8 + at % 2);
        mask <<= lane_id() % 4 * 2;
        mask |= __shfl_xor_sync(ALL_LANES, mask, 1);
        mask |= __shfl_xor_sync(ALL_LANES, mask, 2);
        if (lane_id() % 4 == k) given = mask;
        has_any = true;
    }
    return has_any ? __shfl_sync(ALL_LANES, given, lane_id() % 8 * 4 + lane_id() / 8) : 0;
}

INLINE const Quad<Real>* point_at(const Sweep& job, u32 at) {
    return job.points.panels + i64(at / WARP) * int(job.quads) * WARP + at % WARP;
}

template <class V> INLINE void show(V& visitor, u32 row, Real sum) {
    if (or_infinity(sum) <= visitor.bound) visitor.visit(row, or_infinity(sum));
}

// The positions that have passed a lane's screen. They wait until some lane has many, so that most lanes have one to
// measure.
struct Candidates {
    u32* positions;
    int count;

    template <class V> INLINE void measure(const Sweep& job, V& visitor, const Quad<Real>* query) {
        for (int next = 0, quads = job.quads; next < count; next++) {
            u32 at = positions[next * SWEEP_THREADS], row = __ldg(job.points.rows + at);
            const Quad<Real>* values = point_at(job, at);
            Real sum = 0;
#pragma unroll(32 / sizeof(Real))
            for (int quad = 0; quad < quads; quad++) sum = add_terms(sum, query[quad * WARP], values[quad * WARP]);
            show(visitor, row, sum);
        }
        count = 0;
        __syncwarp();
    }
};

// Shows a leaf's points to the lanes that want it.
template <class V>
INLINE void scan(const Sweep& job, V& visitor, const Quad<Real>* query, u32 leaf, bool wants, Candidates& waiting) {
    constexpr int AT_ONCE = 8;
    u32 begin = leaf * job.leaf_rows, end = min(job.points.count, begin + job.leaf_rows);
    visitor.refresh();
    if constexpr (SCREENS) {
        f32 norm = __ldg(job.queries.norms + job.group() * WARP + lane_id());
        for (u32 first = begin; first < end; first += TILE) {
            u64 mask = screen(job, first, wants ? -f32(visitor.bound * Real(job.factor)) - norm : not_a_number<f32>());
            if (end - first < TILE) mask &= (1ull << (end - first)) - 1;
            while (__any_sync(ALL_LANES, mask != 0)) {
                for (; mask && waiting.count < MOST_WAITING; mask &= mask - 1)
                    waiting.positions[waiting.count++ * SWEEP_THREADS] = first + __ffsll(mask) - 1;
                if (__any_sync(ALL_LANES, waiting.count == MOST_WAITING)) waiting.measure(job, visitor, query);
            }
        }
    } else {
        for (u32 first = begin; wants && first < end; first += AT_ONCE) {
            const Quad<Real>* values = point_at(job, first);
            Real sums[AT_ONCE] = {};
            for (int quad = 0, quads = job.quads; quad < quads; quad++) {
                Quad<Real> own = query[quad * WARP];
#pragma unroll
                for (int k = 0; k < AT_ONCE; k++) sums[k] = add_terms(sums[k], own, values[quad * WARP + k]);
            }
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++)
                if (first + k < end && !(sums[k] > visitor.bound))
                    show(visitor, __ldg(job.points.rows + first + k), sums[k]);
        }
        __syncwarp();
    }
}

// The whole warp must call it.
template <class V> INLINE void sweep(const Sweep& job, V& visitor) {
    if (job.part() >= job.parts) return;
    int quads = job.quads;
    const Quad<Real>* query = job.queries.panels + i64(job.group()) * quads * WARP + lane_id();
    bool has_query = job.has_query();
    __shared__ u32 positions[SCREENS ? MOST_WAITING : 1][SWEEP_THREADS];
    Candidates waiting = {positions[0] + threadIdx.x, 0};
    auto probe = [&](u32 node, Real& sum) INLINED {
        sum = 0;
        if (job.row_ranges[node].least == NONE) return false;
        const Quad<Real>* box = job.boxes + 2 * i64(node) * quads;
#pragma unroll 2
        for (int quad = 0; quad < quads; quad++) {
            Quad<Real> own = query[quad * WARP], low = box[quad], high = box[quads + quad];
#pragma unroll
            for (int k = 0; k < 4; k++) sum = add_term(sum, own.at[k], nearest_in(own.at[k], low.at[k], high.at[k]));
        }
        sum = fmax(sum, -infinity<Real>());
        return has_query && sum <= visitor.bound && visitor.wants(node, sum);
    };
    // A bit for each level above the node says whether the sibling there is yet to come.
    for (u32 node = job.parts + job.part(), pending = 0;;) {
        Real to_left, to_right;
        bool wants = probe(node, to_left);
        while (__any_sync(ALL_LANES, wants)) {
            if (node >= job.leaves) {
                scan(job, visitor, query, node - job.leaves, wants, waiting);
                break;
            }
            bool wants_left = probe(2 * node, to_left), wants_right = probe(2 * node + 1, to_right);
            u32 left = __ballot_sync(ALL_LANES, wants_left), right = __ballot_sync(ALL_LANES, wants_right);
            u32 prefer_right = right & (~left | __ballot_sync(ALL_LANES, to_right < to_left));
            bool goes_right = !left || (!V::IS_ORDERED && 2 * __popc(prefer_right) > __popc(left | right));
            node = 2 * node + goes_right, pending = 2 * pending + (left && right);
            wants = goes_right ? wants_right : wants_left;
        }
        if (!pending) return waiting.measure(job, visitor, query);
        int up = __ffs(pending) - 1;
        node = node >> up ^ 1, pending = pending >> up ^ 1;
    }
}

// The passes over all rows between one tree and the next. Their arithmetic is that of cpu/margins.rs,
// operation for operation, so that both devices round a gradient to the same integer.
//
// Settings: LOSS.
#include "rows.cuh"

enum Loss { Squared, Quantile, Huber, Poisson, Logistic, Softmax, Votes, Given };
#include "generated.cuh"

constexpr int THREADS = 256, LISTED = 4, MOST_DRAWS = 12, MEASURES = 6;
constexpr f64 POISSON_CAUTION = 2.0137527074704766;

// What stays the same for all trees. The margins lie one after another.
struct Data {
    i64 rows, stride, margin_count;
    const u8* bins;
    const f32 *targets, *weights;
    f32* margins;
    float2* normalizers;
    // An objective's outputs, in every second place.
    const f32* const* given;
    u64 held_out_seed, held_out_limit;
};

struct Sampling {
    u64 seed;
    u32 count, thresholds[MOST_DRAWS];
};

struct alignas(16) BinNode {
    u32 feature, left;
    f32 value;
    u32 leaf, left_bins[BINS / 32];
};

INLINE u32 draw(u64 seed, u64 row) {
    u64 x = seed + row * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    return (x ^ x >> 27) * 0x94d049bb133111ebull >> 32;
}

INLINE f64 exp_of_negative(f64 x) {
    constexpr f64 ROUNDER = f64(3ull << 51);
    if (x < -708) return 0;
    f64 rounded = fma(x, 1.4426950408889634, ROUNDER), rest = fma(rounded - ROUNDER, -0.6931471805599453, x);
    f64 series = 0, factorial = 479001600;
#pragma unroll
    for (int term = 12; term >= 0; term--) series = fma(series, rest, 1 / factorial), factorial /= max(term, 1);
    return series * bit_cast<f64>((bit_cast<u64>(rounded) + 1023) << 52);
}

INLINE bool is_held_out(const Data& data, i64 row) {
    return data.held_out_limit && draw(data.held_out_seed, row) < data.held_out_limit;
}

INLINE f64 weight_of(const Data& data, i64 row) { return data.weights ? data.weights[row] : 1; }

INLINE f64 drawn_weight(const Data& data, const Sampling* sampling, i64 row) {
    int draws = 1;
    if (sampling) {
        u32 drawn = draw(sampling->seed, row);
        for (draws = 0; draws < sampling->count && sampling->thresholds[draws] <= drawn;) draws++;
    }
    return is_held_out(data, row) ? 0 : draws * weight_of(data, row);
}

struct Slope {
    f64 gradient, hessian, loss;
};

INLINE Slope slope_of(const Data& data, i64 row, i64 margin, f64 parameter) {
    if (LOSS == Given) {
        const f32* const* own = data.given + 4 * int(parameter);
        return {own[2][row], own[4][row], data.given[0][row]};
    }
    f64 m = data.margin_count ? data.margins[margin * data.rows + row] : 0, y = data.targets[row], r = m - y;
    if (LOSS == Squared) return {r, 1, r * r};
    if (LOSS == Quantile) {
        f64 slope = m > y ? 1 - parameter : m < y ? -parameter : 0;
        return {slope, 1, slope * r};
    }
    if (LOSS == Huber) {
        f64 share = fabs(r) > parameter ? parameter / fabs(r) : 1;
        return {r * share, share, r * r * share * (1 - share / 2)};
    }
    if (LOSS == Poisson) {
        f64 small = exp_of_negative(-fmin(fabs(m), 300.0)), rate = m > 0 ? 1 / small : small;
        return {rate - y, rate * POISSON_CAUTION, rate - y * m};
    }
    if (LOSS == Logistic) {
        f64 small = exp_of_negative(-fabs(m)), greater = 1 / (1 + small), lesser = small * greater;
        return {(m > 0 ? greater : lesser) - y, greater * lesser, log1p(small) + fmax(m, 0.0) - y * m};
    }
    if (LOSS == Softmax) {
        f64 probability = exp_of_negative(m - data.normalizers[row].x) / data.normalizers[row].y;
        return {probability - (y == margin), 2 * probability * (1 - probability), 0};
    }
    return {0, 1, 0};
}

// Sets a row's normalizer. Its gradient and hessian are bounds on the sums over all classes.
INLINE Slope normalize(const Data& data, i64 row) {
    const f32* margins = data.margins + row;
    f32 greatest = margins[0];
    for (int k = 1; k < data.margin_count; k++) greatest = fmaxf(greatest, margins[k * data.rows]);
    f64 total = 0, below = f64(margins[int(data.targets[row]) * data.rows]) - greatest;
    for (int k = 0; k < data.margin_count; k++) total += exp_of_negative(f64(margins[k * data.rows]) - greatest);
    data.normalizers[row] = {greatest, f32(total)};
    f64 gradient = 2 * (1 - exp_of_negative(below) / total);
    return {gradient, 2 * gradient, log(total) - below};
}

INLINE const BinNode& leaf_of(const Data& data, const BinNode* __restrict__ tree, i64 row) {
    const u8* bins = data.bins + row * data.stride;
    for (const BinNode* node = tree;;) {
        uint2 test = *reinterpret_cast<const uint2*>(node);
        if (!test.y) return *node;
        u32 bin = __ldg(bins + test.x);
        node = tree + test.y + 1 - (node->left_bins[bin / 32] >> bin % 32 & 1);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    advance(const Data* __restrict__ shared, const BinNode* __restrict__ tree, f32* margins) {
    Data data = *shared;
    i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (row < data.rows) margins[row] += leaf_of(data, tree, row).value;
}

// Each block writes its own sums, which the host adds up in order.
extern "C" __global__ void __launch_bounds__(THREADS)
    measure(const Data* __restrict__ shared, f64 parameter, f64* partials) {
    __shared__ f64 of_warps[THREADS / WARP][MEASURES];
    Data data = *shared;
    f64 sums[MEASURES] = {};
    for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < data.rows; row += i64(gridDim.x) * THREADS) {
        Slope slope = LOSS == Softmax ? normalize(data, row) : slope_of(data, row, 0, parameter);
        f64 held_out = is_held_out(data, row) ? weight_of(data, row) : 0, weight = weight_of(data, row) - held_out;
        sums[0] += fabs(slope.gradient) * weight, sums[1] += slope.hessian * weight;
        sums[2] += slope.loss * weight, sums[3] += weight;
        sums[4] += slope.loss * held_out, sums[5] += held_out;
    }
#pragma unroll
    for (int k = 0; k < MEASURES; k++) {
        f64 total = warp_sum(sums[k]);
        if (lane_id() == 0) of_warps[warp_id()][k] = total;
    }
    __syncthreads();
    if (threadIdx.x >= MEASURES) return;
    f64 total = 0;
    for (int warp = 0; warp < THREADS / WARP; warp++) total += of_warps[warp][threadIdx.x];
    partials[blockIdx.x * MEASURES + threadIdx.x] = total;
}

// With `count`, only the rows that are drawn are listed, each block's wherever there is room.
extern "C" __global__ void __launch_bounds__(THREADS)
    list_rows(const Data* __restrict__ shared, f64 parameter, i64 margin, f64 gradient_scale, f64 hessian_scale,
              const Sampling* __restrict__ sampling, Row* list, u32* count) {
    __shared__ u32 start;
    Data data = *shared;
    i64 first = i64(blockIdx.x) * LISTED * THREADS + threadIdx.x;
    f64 weights[LISTED];
    u32 drawn = 0, place = 0;
#pragma unroll
    for (int k = 0; k < LISTED; k++) {
        weights[k] = first + k * THREADS < data.rows ? drawn_weight(data, sampling, first + k * THREADS) : 0;
        drawn += weights[k] > 0;
    }
    if (count) {
        place = sum_before<THREADS>(drawn, drawn);
        if (threadIdx.x == 0) start = atomicAdd(count, drawn);
        __syncthreads();
        place += start;
    }
#pragma unroll
    for (int k = 0; k < LISTED; k++) {
        i64 row = first + k * THREADS;
        if (count ? !(weights[k] > 0) : row >= data.rows) continue;
        Slope slope = slope_of(data, row, margin, parameter);
        f32 gradient = LOSS == Votes ? data.targets[row] : f32(rint(slope.gradient * weights[k] * gradient_scale));
        f32 hessian = fmax(rint(slope.hessian * weights[k] * hessian_scale), 1.0);
        list[count ? place++ : row] = {u32(row), gradient, hessian};
    }
}

// Blocks take turns among `copies` of the table, so that few leaves do not mean few addresses.
extern "C" __global__ void __launch_bounds__(THREADS)
    count_residuals(const Data* __restrict__ shared, const BinNode* __restrict__ tree, const u32* __restrict__ prefixes,
                    i64 leaves, i64 known_bytes, i64 of_sizes, f64 weight_scale, const Sampling* __restrict__ sampling,
                    u64* weights, i64 copies) {
    Data data = *shared;
    i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (row >= data.rows) return;
    f32 residual = data.targets[row] - data.margins[row];
    u32 bits = bit_cast<u32>(of_sizes ? fabsf(residual) : residual), leaf = leaf_of(data, tree, row).leaf;
    u64 key = u64(bits ^ (bits >> 31 ? ~0u : 1u << 31)) << 8 * known_bytes;
    if (key >> 32 != prefixes[leaf]) return;
    atomicAdd(weights + (blockIdx.x % copies * leaves + leaf) * BINS + (key >> 24) % BINS,
              u64(ceil(drawn_weight(data, sampling, row) * weight_scale)));
}

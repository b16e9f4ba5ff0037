// A loss and its gradient in one trip through memory. A block takes 128 rows at a time, and its warps share
// the features: first each sums its part of the margins; then a thread for each row turns them into
// residuals; then each warp reads its features again, from cache, and multiplies them by the residuals.
// A feature's sum belongs to one warp, so it is added to without atomics and in a fixed order.
//
// Few rows of very many features would leave most of the GPU idle, so there SPLITS blocks share a tile's features.
// That takes two launches: the first leaves each block's part of the margins in `shares`.
#include "loader.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int TILE_ROWS = 4 * WARP;

struct alignas(TILE == 1 ? sizeof(Real) : 16) Tile {
    Real at[TILE];
};

enum Loss { Log, Hinge, Distance, Tweedie };

// Each turns a row's margins, which lie TILE_ROWS apart, into the weighted derivatives by them, and returns its loss.
INLINE Real binary(Real* margin, int truth, Real weight) {
    Real sign = truth == 1 ? -1 : 1, against = sign * *margin, small = exp(-fabs(against));
    *margin = weight * sign * (against > 0 ? 1 : small) / (1 + small);
    return fmax(against, Real(0)) + log1p(small);
}

// The other classes' powers are summed apart from the true one's, so that a loss near 0 keeps its digits.
INLINE Real multinomial(Real* margins, int classes, int truth, Real weight) {
    Real greatest = margins[0], others = 0;
    for (int c = 1; c < classes; c++) greatest = fmax(greatest, margins[c * TILE_ROWS]);
    Real behind = greatest - margins[truth * TILE_ROWS], own = exp(-behind);
    for (int c = 0; c < classes; c++)
        if (c != truth) others += margins[c * TILE_ROWS] = exp(margins[c * TILE_ROWS] - greatest);
    margins[truth * TILE_ROWS] = -others;
    Real share = weight / (own + others);
    for (int c = 0; c < classes; c++) margins[c * TILE_ROWS] *= share;
    return behind + log1p((own - 1) + others);
}

// `number` is what is free or the power. A rounding of 0 stands for the square.
INLINE f64 each_alone(Real* margins, int count, f64 target, f64 weight, f64 number, f64 rounding) {
    f64 loss = 0;
    for (int c = 0; c < count; c++) {
        f64 margin = margins[c * TILE_ROWS], slope;
        if (LOSS == Tweedie) {
            f64 lower = 1 - number, upper = 2 - number, low = exp(lower * margin), high = exp(upper * margin);
            loss += (upper == 0 ? margin : high / upper) - target * (lower == 0 ? margin : low / lower);
            slope = high - target * low;
        } else {
            f64 sign = (LOSS == Hinge ? target == c + (count == 1) : margin < target) ? -1 : 1;
            f64 excess = fmax(LOSS == Hinge ? 1 + sign * margin : fabs(margin - target) - number, 0.0);
            slope = rounding == 0 ? 2 * excess : fmin(excess / rounding, 1.0);
            loss += rounding == 0 ? excess * excess : slope * (excess - slope * rounding / 2);
            slope *= sign;
        }
        margins[c * TILE_ROWS] = weight * slope;
    }
    return loss;
}

// With sparse columns, `exchange` brings their part of each margin, and takes the residual back.
extern "C" __global__ void __launch_bounds__(THREADS)
    linear_loss(u64* program, i64 rows, const void* __restrict__ targets, const f64* __restrict__ weights,
                const Tile* __restrict__ matrix, i64 margin_count, f64 number, f64 rounding, f64* exchange,
                Real* all_residuals, f64* partials, Real* shares, u64 only_shares) {
    extern __shared__ __align__(16) u8 workspace[];
    __shared__ Quad<Real> parts[TILE][WARPS][WARP];
    __shared__ f64 losses[WARPS];
    Panel panel(program, 0);
    const int margins = TILE == 1 ? 1 : margin_count, padded = (margins + TILE - 1) / TILE * TILE;
    const int stride = panel.entries() + 1, numbers = margins * stride;
    const int split = blockIdx.x % SPLITS, team = blockIdx.x / SPLITS, share = split * WARPS + warp_id();
    f64* out = partials + i64(team) * (numbers + 1);
    Real* residuals =
        IN_SHARED ? reinterpret_cast<Real*>(workspace) : all_residuals + i64(blockIdx.x) * padded * TILE_ROWS;
    f64* gradient = IN_SHARED ? reinterpret_cast<f64*>(residuals + padded * TILE_ROWS) : out;
    for (int at = threadIdx.x; SPLITS == 1 && at < numbers; at += THREADS) gradient[at] = 0;
    f64 loss = 0;

    for (i64 first = i64(team) * TILE_ROWS; first < rows; first += i64(gridDim.x / SPLITS) * TILE_ROWS) {
        Rows mine(first + 4 * lane_id(), rows);
        bool has_row = threadIdx.x < TILE_ROWS && first + threadIdx.x < rows;
        i64 row = has_row ? first + threadIdx.x : 0;
        int truth = has_row && LOSS <= Hinge ? static_cast<const i32*>(targets)[row] : 0;
        f64 target = has_row && LOSS > Hinge ? static_cast<const f64*>(targets)[row] : truth;
        f64 weight = WEIGHTED && has_row ? weights[first + threadIdx.x] : 1;

        if (SPLITS > 1 && only_shares) residuals = shares + (first * SPLITS + split * TILE_ROWS) * padded;
        for (int base = 0; (SPLITS == 1 || only_shares) && base < margins; base += TILE) {
            const Tile* tile = matrix + base / TILE * stride;
            Quad<Real> sums[TILE] = {};
            read_across<SPLITS * WARPS>(panel, share, mine, [&](int feature, const Quad<Real>& x) INLINED {
                Tile w = tile[feature + 1];
#pragma unroll
                for (int t = 0; t < TILE; t++)
#pragma unroll
                    for (int i = 0; i < 4; i++) sums[t].at[i] = fma(x.at[i], w.at[t], sums[t].at[i]);
            });
            if (base > 0) __syncthreads();
#pragma unroll
            for (int t = 0; t < TILE; t++) parts[t][warp_id()][lane_id()] = sums[t];
            __syncthreads();
            if (threadIdx.x < TILE_ROWS)
#pragma unroll
                for (int t = 0; t < TILE; t++) {
                    Real margin = split == 0 ? tile[0].at[t] : 0;
#pragma unroll
                    for (int warp = 0; warp < WARPS; warp++)
                        margin += reinterpret_cast<Real*>(parts[t][warp])[threadIdx.x];
                    residuals[(base + t) * TILE_ROWS + threadIdx.x] = has_row ? margin : 0;
                }
        }
        if (SPLITS > 1) {
            __syncthreads();
            if (only_shares) continue;
            for (int at = threadIdx.x; at < padded * TILE_ROWS; at += THREADS) {
                Real margin = 0;
                for (int from = 0; from < SPLITS; from++)
                    margin += shares[(first * SPLITS + from * TILE_ROWS) * padded + at];
                residuals[at] = margin;
            }
            __syncthreads();
        }
        if (has_row) {
            Real* own = residuals + threadIdx.x;
            for (int c = 0; HAS_SPARSE && c < margins; c++) own[c * TILE_ROWS] += exchange[c * rows + row];
            if constexpr (LOSS == Log)
                loss += weight * (TILE == 1 ? binary(own, truth, weight) : multinomial(own, margins, truth, weight));
            else
                loss += weight * each_alone(own, margins, target, weight, number, rounding);
            for (int c = 0; HAS_SPARSE && c < margins; c++) exchange[c * rows + row] = own[c * TILE_ROWS];
        }
        __syncthreads();

        for (int base = 0; base < margins; base += TILE) {
            Quad<Real> r[TILE];
#pragma unroll
            for (int t = 0; t < TILE; t++)
                r[t] = reinterpret_cast<const Quad<Real>*>(residuals + (base + t) * TILE_ROWS)[lane_id()];
            auto add = [&](int feature, const Quad<Real>& x) INLINED {
#pragma unroll
                for (int t = 0; t < TILE; t++) {
                    Real product = 0;
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        if (mine.has(i)) product = fma(x.at[i], r[t].at[i], product);
                    product = warp_sum(product);
                    if (lane_id() == 0 && base + t < margins) gradient[(base + t) * stride + feature + 1] += product;
                }
            };
            read_across<SPLITS * WARPS>(panel, share, mine, add);
            if (share == WARPS - 1) add(-1, {1, 1, 1, 1});
        }
    }

    loss = warp_sum(loss);
    if (lane_id() == 0) losses[warp_id()] = loss;
    __syncthreads();
    if (IN_SHARED)
        for (int at = threadIdx.x; at < numbers; at += THREADS) out[at] = gradient[at];
    if (threadIdx.x == 0 && split == 0) {
        for (int warp = 1; warp < WARPS; warp++) loss += losses[warp];
        out[numbers] = loss;
    }
}

// A k-means step that reads half the bytes of its input and gives the full-precision answer.
//
// The tensor cores score every centre against a half-precision copy of each row. What the copies lost
// bounds the error of a score, so most rows have one centre that is certainly nearest. The others
// measure their few candidates exactly. Only rows that change cluster touch the sums, which are
// integers, so atomics can add them in any order.
#include "fragment.cuh"
#include "generated.cuh"

// A block is one warp, so that the few with many rows to measure hold up no others.
constexpr int THREADS = WARP;
constexpr int BLOCKS = HELD > 4 ? 12 : 16;
// Centres measured at once, to overlap their loads.
constexpr int MEASURED = 4;
// Centres are dealt into this many lots, and a row tracks the best two scores of each. The best is a
// candidate; only if the second is close too must the whole lot be measured.
constexpr int LOTS = FRAGMENT;
constexpr int LOT_STRIDE = LOTS + 4;
constexpr f32 NEVER = 1e37f;
// A second integer takes what the first one's unit is too coarse for.
constexpr f64 FINE_UNITS = 1 << 30;
constexpr f64 ROUNDER = 3ull << 51;

// The greatest length of a centre and of its rounding error, then the tables of coarse and fine sums.
struct Sums {
    Size largest;
    u64 cells[1];
};

INLINE int fragments_for(i64 count) { return (count + FRAGMENT - 1) / FRAGMENT; }
// A lane's four lots are the centres that the tensor cores give it.
INLINE int centre_of(int tile, int lot) { return tile * FRAGMENT + lot / 4 * 2 + lot % 2 + (lot & 2) * 4; }

// One warp for each 16 centres. They are negated, so that a score is |c|²/2 - x·c.
extern "C" __global__ void pack_centres(const Real* centres, i64 count, i64 width, uint4* fragments, f32* half_norms,
                                        Sums* sums, f64 scale) {
    int depth = fragments_for(width);
    auto scaled = [&](i64 centre, i64 feature) INLINED {
        return centre < count && feature < width ? centres[centre * width + feature] * Real(scale) : 0;
    };
    Size size[2] = {};
    f64 norms[2] = {};
    for (int part = 0; part < depth; part++) {
        auto value = [&](int centre, int feature) INLINED {
            Real x = scaled(blockIdx.x * FRAGMENT + centre, part * FRAGMENT + feature);
            norms[0] += centre < 8 ? f64(x) * x : 0, norms[1] += centre < 8 ? 0 : f64(x) * x;
            return -x;
        };
        fragments[(blockIdx.x * depth + part) * WARP + lane_id()] = pack_fragment(value, size);
    }
#pragma unroll
    for (int k = 0; k < 2; k++) {
        Size whole = size[k].whole();
        f64 norm = norms[k] + __shfl_xor_sync(ALL_LANES, norms[k], 1);
        norm += __shfl_xor_sync(ALL_LANES, norm, 2);
        if (lane_id() % 4) continue;
        int centre = lane_id() / 4, lot = centre / 2 * 4 + 2 * k + centre % 2;
        half_norms[blockIdx.x * LOTS + lot] = centre_of(blockIdx.x, lot) < count ? f32(norm / 2) : NEVER;
        // Floats that are not negative sort as their bits.
        atomicMax(reinterpret_cast<u32*>(&sums->largest.kept), __float_as_uint(whole.kept + whole.lost));
        atomicMax(reinterpret_cast<u32*>(&sums->largest.lost), __float_as_uint(whole.lost));
    }
}

// For each of a warp's 32 rows, the best two scores of each lot. A score's low bits hold its tile.
struct alignas(16) Scores {
    f32 best[WARP][LOT_STRIDE], second[WARP][LOT_STRIDE];
};

INLINE void screen(const uint4* __restrict__ rows, const uint4* __restrict__ centres,
                   const float4* __restrict__ half_norms, int tiles, int depth, u32 tile_bits, Scores& scores) {
    uint4 held[2][HELD ? HELD : 1];
#pragma unroll
    for (int part = 0; part < HELD; part++)
        held[0][part] = __ldcs(rows + part * WARP), held[1][part] = __ldcs(rows + (HELD + part) * WARP);
    Quad<f32> best[4], second[4];
#pragma unroll
    for (int row = 0; row < 4; row++) best[row] = second[row] = {NEVER, NEVER, NEVER, NEVER};

#pragma unroll 2
    for (int tile = 0; tile < tiles; tile++) {
        float4 n = half_norms[tile * 4 + lane_id() % 4];
        f32 c[2][2][4] = {{{n.x, n.y, n.x, n.y}, {n.z, n.w, n.z, n.w}}, {{n.x, n.y, n.x, n.y}, {n.z, n.w, n.z, n.w}}};
#pragma unroll(HELD ? HELD : 4)
        for (int part = 0; part < (HELD ? HELD : depth); part++) {
            uint4 b = centres[(tile * depth + part) * WARP];
#pragma unroll
            for (int m = 0; m < 2; m++) {
                uint4 a = HELD ? held[m][HELD ? part : 0] : rows[(m * depth + part) * WARP];
                multiply(c[m][0], a, b.x, b.z);
                multiply(c[m][1], a, b.y, b.w);
            }
        }
#pragma unroll
        for (int row = 0; row < 4; row++)
#pragma unroll
            for (int lot = 0; lot < 4; lot++) {
                f32 score =
                    __uint_as_float((__float_as_uint(c[row / 2][lot / 2][row % 2 * 2 + lot % 2]) & ~tile_bits) | tile);
                second[row].at[lot] = fminf(second[row].at[lot], fmaxf(best[row].at[lot], score));
                best[row].at[lot] = fminf(best[row].at[lot], score);
            }
    }
#pragma unroll
    for (int row = 0; row < 4; row++) {
        reinterpret_cast<Quad<f32>*>(scores.best[8 * row + lane_id() / 4])[lane_id() % 4] = best[row];
        reinterpret_cast<Quad<f32>*>(scores.second[8 * row + lane_id() / 4])[lane_id() % 4] = second[row];
    }
    __syncwarp();
}

// The nearest centre found so far. The first wins a tie.
struct Nearest {
    Real distance;
    int centre;

    // The whole warp measures one point against some centres.
    template <int COUNT>
    INLINE void consider(const Real* __restrict__ point, const Real* __restrict__ centres, int width,
                         const int (&which)[COUNT]) {
        Real sums[COUNT] = {};
#pragma unroll 2
        for (int feature = lane_id(); feature < width; feature += WARP)
#pragma unroll
            for (int k = 0; k < COUNT; k++) {
                Real gap = point[feature] - centres[i64(which[k]) * width + feature];
                sums[k] = fma(gap, gap, sums[k]);
            }
#pragma unroll
        for (int k = 0; k < COUNT; k++) {
            Real sum = warp_sum(sums[k]);
            if (sum < distance || (sum == distance && which[k] < centre)) distance = sum, centre = which[k];
        }
    }
};

// A sum in two integers. Adding ROUNDER to a float leaves its nearest integer in the low bits, which is
// much faster than a conversion.
struct Fixed {
    i64 coarse = 0, fine = 0;

    INLINE void add(f64 value) {
        f64 rounded = value + ROUNDER;
        coarse += __double_as_longlong(rounded) - __double_as_longlong(ROUNDER);
        fine +=
            __double_as_longlong(fma(value - (rounded - ROUNDER), FINE_UNITS, ROUNDER)) - __double_as_longlong(ROUNDER);
    }
};

// One copy of the table of sums.
struct Table {
    u64* cells;
    i64 size;

    INLINE void add(i64 cell, i64 sign, Fixed amount) const {
        if (amount.coarse) atomicAdd(cells + cell, u64(sign * amount.coarse));
        if (amount.fine) atomicAdd(cells + size + cell, u64(sign * amount.fine));
    }
};

// Moves the features of the rows in `moved` from each lane's `old` cluster to its new one. They are first
// brought into shared memory, many loads at once. Rows of one cluster are then summed before they are
// added, which in the first steps spares most of the atomics.
INLINE void move_rows(u32 moved, int old, int cluster, const Real* __restrict__ points, const f64* __restrict__ weights,
                      int width, const f64* __restrict__ units, Table table, Real (&staged)[WARP][WARP]) {
    constexpr int AT_ONCE = 4;
    u32 leaving = moved & __ballot_sync(ALL_LANES, old >= 0);
    for (int base = 0; base < width; base += WARP) {
        int feature = min(base + lane_id(), width - 1);
        f64 unit = base + lane_id() < width ? units[feature] : 0;
        for (u32 left = moved; left;) {
            int rows[AT_ONCE];
            Real values[AT_ONCE];
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++, left &= left - 1) {
                rows[k] = __ffs(left ? left : moved) - 1;
                values[k] = points[rows[k] * width + feature];
            }
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++) staged[rows[k]][lane_id()] = values[k];
        }
#pragma unroll
        for (int sign = 1; sign >= -1; sign -= 2)
            for (u32 left = sign > 0 ? moved : leaving; left;) {
                int own = sign > 0 ? cluster : old, common = __shfl_sync(ALL_LANES, own, __ffs(left) - 1);
                u32 members = __ballot_sync(ALL_LANES, own == common) & left;
                Fixed sum;
                for (left &= ~members; members; members &= members - 1) {
                    int row = __ffs(members) - 1;
                    sum.add((weights ? unit * weights[row] : unit) * staged[row][lane_id()]);
                }
                table.add(i64(common) * (width + 2) + feature, sign, sum);
            }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    step(const Real* __restrict__ centres, i64 count, i64 width, const uint4* centre_fragments,
         const float4* half_norms, Sums* sums, const Real* __restrict__ points, const uint4* fragments,
         const Size* __restrict__ sizes, i32* clusters, const f64* __restrict__ weights, i64 rows,
         const f64* __restrict__ units, i64 copies) {
    __shared__ union {
        Scores scores;
        Real staged[WARP][WARP];
    } shared;
    Scores& scores = shared.scores;
    i64 row = i64(blockIdx.x) * THREADS + threadIdx.x, first = row - lane_id();
    int tiles = fragments_for(count), depth = HELD ? HELD : fragments_for(width);
    u32 tile_bits = low_bits(32 - __clz(tiles - 1));
    Size size = sizes[row], largest = sums->largest;
    int old = clusters[row];
    screen(fragments + first / FRAGMENT * depth * WARP + lane_id(), centre_fragments + lane_id(), half_norms, tiles,
           depth, tile_bits, scores);

    // Either score may be off by what the copies lost, by the sums' rounding, and by the tile's bits.
    f32 rounding = (4 * (depth + 4) + tile_bits + 1) * 0x1p-23f;
    f32 error =
        size.lost * largest.kept + size.kept * largest.lost + rounding * largest.kept * (size.kept + largest.kept / 2);
    Quad<f32> best[4], second[4];
    f32 lowest = NEVER;
#pragma unroll
    for (int lot = 0; lot < LOTS; lot++) {
        if (lot % 4 == 0) {
            best[lot / 4] = reinterpret_cast<Quad<f32>*>(scores.best[lane_id()])[lot / 4];
            second[lot / 4] = reinterpret_cast<Quad<f32>*>(scores.second[lane_id()])[lot / 4];
        }
        lowest = fminf(lowest, best[lot / 4].at[lot % 4]);
    }
    f32 limit = lowest + 2 * error + 1e-30f;
    u32 near = 0, crowded = 0;
#pragma unroll
    for (int lot = 0; lot < LOTS; lot++) {
        near |= (best[lot / 4].at[lot % 4] <= limit) << lot;
        crowded |= (second[lot / 4].at[lot % 4] <= limit) << lot;
    }
    int cluster = centre_of(__float_as_uint(lowest) & tile_bits, __ffs(near) - 1);
    bool unsure = row < rows && (crowded || __popc(near) > 1);
    if (unsure || (row < rows && cluster != old))
        for (int feature = 0; feature < width; feature += 64 / sizeof(Real)) prefetch(points + row * width + feature);

    for (u32 left = __ballot_sync(ALL_LANES, unsure); left; left &= left - 1) {
        int owner = __ffs(left) - 1, last = count - 1;
        const Real* point = points + (first + owner) * width;
        u32 whole_lots = __shfl_sync(ALL_LANES, crowded, owner);
        auto best_of = [&](u32 lots) INLINED {
            return min(last,
                       centre_of(__float_as_uint(scores.best[owner][__ffs(lots) - 1]) & tile_bits, __ffs(lots) - 1));
        };
        Nearest nearest = {infinity<Real>(), last};
        for (u32 lots = __shfl_sync(ALL_LANES, near, owner) & ~whole_lots; lots;) {
            u32 others = lots & lots - 1;
            nearest.consider<2>(point, centres, width, {best_of(lots), best_of(others ? others : lots)});
            lots = others & others - 1;
        }
        for (; whole_lots; whole_lots &= whole_lots - 1)
            for (int tile = 0; tile < tiles; tile += MEASURED) {
                int which[MEASURED];
#pragma unroll
                for (int k = 0; k < MEASURED; k++) which[k] = min(last, centre_of(tile + k, __ffs(whole_lots) - 1));
                nearest.consider(point, centres, width, which);
            }
        if (lane_id() == owner) cluster = nearest.centre;
    }

    u32 moved = __ballot_sync(ALL_LANES, row < rows && cluster != old);
    if (!moved) return;
    i64 stride = width + 2, cells = count * stride + 1;
    Table table = {sums->cells + blockIdx.x % u32(copies) * 2 * cells, cells};
    if (lane_id() == 0) table.add(cells - 1, 1, {__popc(moved), 0});
    if (moved >> lane_id() & 1) {
        clusters[row] = cluster;
        Fixed weight, one = {1, 0};
        weight.add(units[width] * (weights ? weights[row] : 1));
        table.add(cluster * stride + width, 1, weight), table.add(cluster * stride + width + 1, 1, one);
        if (old >= 0) table.add(old * stride + width, -1, weight), table.add(old * stride + width + 1, -1, one);
    }
    __syncwarp();
    move_rows(moved, old, cluster, points + first * width, weights ? weights + first : nullptr, width, units, table,
              shared.staged);
}

// Adds up the copies of the table, and turns its integers back into floats.
extern "C" __global__ void finish(const Sums* __restrict__ sums, i64 copies, i64 cells, i64 width, const f64* units,
                                  f64* totals) {
    i64 cell = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (cell >= cells) return;
    u64 coarse = 0, fine = 0;
#pragma unroll 8
    for (i64 copy = 0; copy < copies; copy++) {
        coarse += sums->cells[2 * copy * cells + cell];
        fine += sums->cells[(2 * copy + 1) * cells + cell];
    }
    totals[cell] =
        (f64(i64(coarse)) + f64(i64(fine)) / FINE_UNITS) / (cell == cells - 1 ? 1 : units[cell % (width + 2)]);
}

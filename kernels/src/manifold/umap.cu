// UMAP's descent; see umap.rs, whose sums these follow term by term. Each row has LANES threads: they look through its
// links together, and each works out one of a link's forces.
//
// Settings: STRIDE, NEGATIVES, LANES, AT_ONCE, MOST_LINKS.
#include "generated.cuh"
#include "link.cuh"
#include "powers.cuh"

static_assert(AT_ONCE == 2 && WARP % LANES == 0, "forces are added as pairs, within a warp");
constexpr f32 MOST_FORCE = 4;

struct alignas(STRIDE < 4 ? 8 : 16) Position {
    f32 at[STRIDE];
};

struct Descent {
    i64 others, epochs;
    f64 learning_rate, times, pull, push, a, b;
};

INLINE u32 mixed(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// Adds the force of one other row, `times` over.
INLINE void add_force(const Descent& how, const Position& own, Position other, bool pulls, f32 times, Position& sum) {
    f32 square = 0;
#pragma unroll
    for (int axis = 0; axis < STRIDE; axis++) {
        other.at[axis] = own.at[axis] - other.at[axis];
        square = fmaf(other.at[axis], other.at[axis], square);
    }
    square += 1e-20f;
    f32 power = own_exp2(f32(how.b) * own_log2(square)), above = pulls ? f32(how.pull) * power : f32(how.push);
    f32 factor = above / ((pulls ? square : square + 0.001f) * fmaf(f32(how.a), power, 1));
#pragma unroll
    for (int axis = 0; axis < STRIDE; axis++)
        sum.at[axis] += times * fminf(fmaxf(factor * other.at[axis], -MOST_FORCE), MOST_FORCE);
}

// The whole warp must call it, with no links for the rows that are not to move.
INLINE void step(const Descent& how, Position& own, const Position* __restrict__ others, const Link* __restrict__ links,
                 u32 count, u32 seed, u32 epoch) {
    f32 rate = how.learning_rate * (1 - f64(epoch) / how.epochs);
    u32 state = mixed(seed + mixed(epoch)), turn = epoch, lane = lane_id() % LANES;
    if (count > MOST_LINKS) {
        u32 runs = (count + MOST_LINKS - 1) / MOST_LINKS, first = epoch % runs * MOST_LINKS;
        turn /= runs, links += first, count = min(count - first, MOST_LINKS);
    }
    for (u32 window = 0; __any_sync(ALL_LANES, window < count); window += WARP) {
        u32 waiting = 0;
#pragma unroll
        for (int base = 0; base < WARP; base += LANES) {
            f32 weight = window + base + lane < count ? links[window + base + lane].weight : 0;
            u32 votes = __ballot_sync(ALL_LANES, floorf(f32(turn + 1) * weight) > floorf(f32(turn) * weight));
            waiting |= (votes >> (lane_id() - lane) & low_bits(LANES)) << base;
        }
        while (__any_sync(ALL_LANES, waiting != 0)) {
            u32 due[AT_ONCE] = {waiting, waiting & waiting - 1};
            waiting = due[1] & due[1] - 1;
            Position moves = {};
            for (u32 slot = lane; slot - lane <= NEGATIVES; slot += LANES) {
                u32 rows[AT_ONCE];
                Position sum = {};
#pragma unroll
                for (int k = 0; k < AT_ONCE; k++) {
                    u32 at = window + __ffs(due[k]) - 1, drawn = __umulhi(mixed(state + (at << 8) + slot), how.others);
                    rows[k] = !due[k] || slot > NEGATIVES ? 0 : slot ? drawn : links[at].to;
                }
                Position found[AT_ONCE] = {others[rows[0]], others[rows[1]]};
#pragma unroll
                for (int k = 0; k < AT_ONCE; k++)
                    add_force(how, own, found[k], !slot,
                              !due[k] || slot > NEGATIVES ? 0
                              : slot                      ? 1
                                                          : f32(how.times),
                              sum);
#pragma unroll
                for (int axis = 0; axis < STRIDE; axis++) {
#pragma unroll
                    for (int width = LANES / 2; width; width /= 2)
                        sum.at[axis] += __shfl_xor_sync(ALL_LANES, sum.at[axis], width);
                    moves.at[axis] += sum.at[axis];
                }
            }
#pragma unroll
            for (int axis = 0; axis < STRIDE; axis++) own.at[axis] = fmaf(rate, moves.at[axis], own.at[axis]);
        }
    }
}

extern "C" __global__ void take_epoch(const u32* __restrict__ starts, const Link* __restrict__ links, u64 seed,
                                      u64 epoch, const Position* __restrict__ now, Position* next, Descent how) {
    bool has_row = thread_number() / LANES < how.others;
    i64 row = has_row ? thread_number() / LANES : 0;
    Position own = now[row];
    step(how, own, now, links + starts[row], has_row ? starts[row + 1] - starts[row] : 0, stirred(seed, row), epoch);
    if (has_row && lane_id() % LANES == 0) next[row] = own;
}

extern "C" __global__ void place(i64 count, i64 each, const Link* __restrict__ links, const f64* __restrict__ distances,
                                 u64 seed, const Position* __restrict__ others, i64 components, f64* found,
                                 Descent how) {
    bool has_row = thread_number() / LANES < count;
    i64 row = has_row ? thread_number() / LANES : 0;
    links += row * each;
    Position own = others[links[0].to];
    bool moves = has_row && distances[row * each] > 0;
    if (moves) {
        f32 total = 0;
        own = {};
        for (int at = 0; at < each; at++) {
            total += links[at].weight;
#pragma unroll
            for (int axis = 0; axis < STRIDE; axis++) own.at[axis] += links[at].weight * others[links[at].to].at[axis];
        }
#pragma unroll
        for (int axis = 0; axis < STRIDE; axis++) own.at[axis] /= total;
    }
    for (int epoch = 0; epoch < how.epochs; epoch++)
        step(how, own, others, links, moves ? each : 0, stirred(seed, links[0].to), epoch);
#pragma unroll
    for (int axis = 0; axis < STRIDE; axis++)
        if (has_row && lane_id() % LANES == 0 && axis < components) found[row * components + axis] = own.at[axis];
}

// UMAP's descent, with a thread for each row; see umap.rs, whose sums these follow term by term.
//
// Settings: STRIDE, NEGATIVES, LANES, AT_ONCE, MOST_LINKS.
#include "generated.cuh"
#include "link.cuh"
#include "powers.cuh"

static_assert(AT_ONCE == 2, "forces are added as pairs");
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

// Adds the force of one other row.
INLINE void add_force(const Descent& how, const Position& own, Position other, bool pulls, Position& sum) {
    f32 square = 0;
#pragma unroll
    for (int axis = 0; axis < STRIDE; axis++) {
        other.at[axis] = own.at[axis] - other.at[axis];
        square = fmaf(other.at[axis], other.at[axis], square);
    }
    square += 1e-20f;
    f32 power = own_exp2(f32(how.b) * own_log2(square));
    f32 factor = (pulls ? f32(how.pull) * power : f32(how.push)) /
                 ((pulls ? square : square + 0.001f) * fmaf(f32(how.a), power, 1));
#pragma unroll
    for (int axis = 0; axis < STRIDE; axis++)
        sum.at[axis] += (pulls ? f32(how.times) : 1) * fminf(fmaxf(factor * other.at[axis], -MOST_FORCE), MOST_FORCE);
}

INLINE void step(const Descent& how, Position& own, const Position* __restrict__ others, const Link* __restrict__ links,
                 u32 count, u32 seed, u32 epoch) {
    f32 rate = how.learning_rate * (1 - f64(epoch) / how.epochs);
    u32 runs = (count + MOST_LINKS - 1) / MOST_LINKS, state = mixed(seed + mixed(epoch)), turn = epoch / runs;
    links += epoch % runs * MOST_LINKS, count = min(count - epoch % runs * MOST_LINKS, MOST_LINKS);
    // Lanes skip to their next due links apart, and then work on those together.
    auto next_due = [&](u32 at) INLINED {
        while (at < count && floorf(f32(turn + 1) * links[at].weight) <= floorf(f32(turn) * links[at].weight)) at++;
        return at;
    };
    for (u32 first = next_due(0); first < count;) {
        u32 due[AT_ONCE] = {first, next_due(first + 1)};
        Position moves = {};
#pragma unroll 1
        for (int base = 0; base <= NEGATIVES; base += LANES) {
            Position sums[LANES] = {};
#pragma unroll
            for (int link = 0; link < AT_ONCE; link++)
#pragma unroll
                for (int lane = 0; lane < LANES; lane++) {
                    if (lane > NEGATIVES || base + lane > NEGATIVES || due[link] >= count) continue;
                    u32 drawn = __umulhi(mixed(state + (due[link] << 8) + base + lane), how.others);
                    bool pulls = base + lane == 0;
                    add_force(how, own, others[pulls ? links[due[link]].to : drawn], pulls, sums[lane]);
                }
#pragma unroll
            for (int axis = 0; axis < STRIDE; axis++) {
#pragma unroll
                for (int width = LANES / 2; width; width /= 2)
#pragma unroll
                    for (int lane = 0; lane < width; lane++) sums[lane].at[axis] += sums[lane + width].at[axis];
                moves.at[axis] += sums[0].at[axis];
            }
        }
#pragma unroll
        for (int axis = 0; axis < STRIDE; axis++) own.at[axis] = fmaf(rate, moves.at[axis], own.at[axis]);
        first = next_due(due[1] + 1);
    }
}

extern "C" __global__ void take_epoch(const u32* __restrict__ starts, const Link* __restrict__ links, u64 seed,
                                      u64 epoch, const Position* __restrict__ now, Position* next, Descent how) {
    i64 row = thread_number();
    if (row >= how.others) return;
    Position own = now[row];
    step(how, own, now, links + starts[row], starts[row + 1] - starts[row], stirred(seed, row), epoch);
    next[row] = own;
}

extern "C" __global__ void place(i64 count, i64 each, const Link* __restrict__ links, const f64* __restrict__ distances,
                                 u64 seed, const Position* __restrict__ others, i64 components, f64* found,
                                 Descent how) {
    i64 row = thread_number();
    if (row >= count) return;
    links += row * each;
    Position own = others[links[0].to];
    if (distances[row * each] > 0) {
        f32 total = 0;
        own = {};
        for (int at = 0; at < each; at++) {
            total += links[at].weight;
#pragma unroll
            for (int axis = 0; axis < STRIDE; axis++) own.at[axis] += links[at].weight * others[links[at].to].at[axis];
        }
#pragma unroll
        for (int axis = 0; axis < STRIDE; axis++) own.at[axis] /= total;
        for (int epoch = 0; epoch < how.epochs; epoch++)
            step(how, own, others, links, each, stirred(seed, links[0].to), epoch);
    }
#pragma unroll
    for (int axis = 0; axis < STRIDE; axis++)
        if (axis < components) found[row * components + axis] = own.at[axis];
}

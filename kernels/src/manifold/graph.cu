// Builds the graph of graph.rs. Pairs that go one way only are sorted by where they go, which puts each row's other
// links together and in order.
#include "link.cuh"
#include "metric.cuh"
#include "powers.cuh"

enum Weighting { EVEN, FUZZY, PERPLEXITY };

// A thread for each row. Its links hold the gaps until they get their weights.
extern "C" __global__ void weigh(i64 count, i64 each, const u32* __restrict__ rows, const f64* __restrict__ reduced,
                                 Link* links, i64 weighting, f64 goal, f64 first_step, i64 steps) {
    i64 row = thread_number();
    if (row >= count) return;
    rows += row * each, reduced += row * each, links += row * each;
    bool is_fuzzy = weighting == FUZZY;
    auto measure = [&](int at) INLINED { return distance_of(reduced[at]) * (is_fuzzy ? 1 : distance_of(reduced[at])); };
    f64 least = measure(0), mean = 0;
    for (int at = 1; is_fuzzy && least == 0 && at < each; at++) least = measure(at);
    for (int at = 0; at < each; at++) mean += fmax(measure(at) - least, 0.0);
    mean /= each;
    for (int at = 0; at < each; at++) {
        f64 gap = measure(at) - least;
        links[at] = {rows[at], weighting == EVEN ? 0.5f : gap > 0 ? f32(gap / mean) : 0};
    }
    if (weighting == EVEN) return;
    f32 power = 0, rate, sum, step = first_step;
    for (int turn = 0; turn < steps; turn++, step /= 2) {
        f32 moment = 0;
        rate = own_exp2(power), sum = 0;
        for (int at = 0; at < each; at++) {
            f32 gap = links[at].weight, weight = own_exp2(-rate * gap);
            sum += weight, moment = fmaf(weight, gap, moment);
        }
        power += (is_fuzzy ? sum : own_log2(sum) + rate * moment / sum) > f32(goal) ? step : -step;
    }
    for (int at = 0; at < each; at++) links[at].weight = own_exp2(-rate * links[at].weight) / (is_fuzzy ? 1 : sum);
}

// A pair that goes both ways has a key after all rows.
extern "C" __global__ void pair_up(i64 count, i64 each, const Link* __restrict__ own, f64 overlap, f32* weights,
                                   u32* keys) {
    i64 pair = thread_number();
    if (pair >= count * each) return;
    Link link = own[pair];
    u32 row = pair / each, key = link.to;
    f32 other = 0;
    for (int at = 0; at < each; at++) {
        Link back = own[link.to * each + at];
        if (back.to == row) other = back.weight, key = count;
    }
    weights[pair] = link.weight + other - f32(overlap) * link.weight * other, keys[pair] = key;
}

extern "C" __global__ void find_starts(i64 count, i64 each, const u32* __restrict__ keys, const u32* __restrict__ order,
                                       u32* starts) {
    i64 row = thread_number();
    if (row > count) return;
    starts[row] = row * each + first_not_below(count * each, [&](i64 at) INLINED { return keys[order[at]] < row; });
}

extern "C" __global__ void write_links(i64 count, i64 each, const u32* __restrict__ keys, const u32* __restrict__ order,
                                       const u32* __restrict__ starts, const u32* __restrict__ rows,
                                       const f32* __restrict__ weights, Link* links) {
    i64 at = thread_number();
    if (at >= count * each) return;
    links[starts[at / each] + at % each] = {rows[at], weights[at]};
    u32 pair = order[at], key = keys[pair];
    if (key < count) links[(key + 1) * each + at] = {u32(pair / each), weights[pair]};
}

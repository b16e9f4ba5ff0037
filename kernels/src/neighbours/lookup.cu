// The answers of lookup.rs, with a thread for each query. They start as zeros.
#include "metric.cuh"

#define ANSWER(name, Table)                                                                                            \
    extern "C" __global__ void name(i64 count, i64 each, const u32* __restrict__ rows,                                 \
                                    const f64* __restrict__ distances, const Table* __restrict__ table, i64 setting,   \
                                    i64 width, f64* found)

template <class Add>
INLINE void weigh(i64 each, const u32* rows, const f64* distances, bool by_distance, i64 width, f64* found, Add add) {
    f64 total = 0, least = distances[0];
    for (int at = 0; at < each; at++) {
        f64 weight = by_distance && distances[at] > least ? distance_of(least) / distance_of(distances[at]) : 1;
        add(rows[at], weight), total += weight;
    }
    for (int output = 0; output < width; output++) found[output] /= total;
}

ANSWER(vote, f64) {
    i64 query = thread_number();
    if (query >= count) return;
    found += query * width;
    weigh(each, rows + query * each, distances + query * each, setting, width, found,
          [&](u32 row, f64 weight) INLINED { found[int(table[row])] += weight; });
}

ANSWER(average, f64) {
    i64 query = thread_number();
    if (query >= count) return;
    weigh(each, rows + query * each, distances + query * each, setting, width, found + query,
          [&](u32 row, f64 weight) INLINED { found[query] += weight * table[row]; });
}

struct Member {
    f64 label, strength, core, level, birth, peak;
};

ANSWER(find_members, Member) {
    i64 query = thread_number();
    if (query >= count) return;
    rows += query * each, distances += query * each, found += query * width;
    auto reach = [&](i64 at) INLINED { return fmax(distance_of(distances[max(at, setting)]), table[rows[at]].core); };
    int best = 0;
    for (int at = 1; at < each; at++)
        if (reach(at) < reach(best)) best = at;
    Member own = table[rows[best]];
    f64 level = 1 / reach(best), held = fmin(level, own.level);
    if (distances[0] == 0)
        found[0] = table[rows[0]].label, found[1] = table[rows[0]].strength;
    else if (own.label >= 0 && level >= own.birth)
        found[0] = own.label, found[1] = held >= own.peak ? 1 : held / own.peak;
    else
        found[0] = -1;
}

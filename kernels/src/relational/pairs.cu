// Lists the pairs of a join whose keys repeat. The build rows of each key are put together, and every pair has
// a thread that finds its probe row by bisection, so that one common key is no slower than many rare ones.
#include "keys.cuh"

// Each row takes a place among those of its key, which the key's first row counts.
extern "C" __global__ void count_members(i64 rows, const u32* __restrict__ firsts, const u32* validity, u32* counts,
                                         u32* places) {
    i64 row = thread_number();
    if (row < rows && bit_at(validity, row)) places[row] = atomicAdd(counts + firsts[row], 1u);
}

extern "C" __global__ void list_members(i64 rows, const u32* __restrict__ firsts, const u32* validity,
                                        const u32* __restrict__ places, const u64* __restrict__ starts, u32* members) {
    i64 row = thread_number();
    if (row < rows && bit_at(validity, row)) members[starts[firsts[row]] + places[row]] = row;
}

// `pair_starts` has where each of the `matched` probe rows' pairs start.
extern "C" __global__ void list_pairs(i64 count, u64 first_pair, u64 matched, const u64* __restrict__ pair_starts,
                                      const u32* __restrict__ probe_rows, const u32* __restrict__ firsts,
                                      const u64* __restrict__ starts, const u32* __restrict__ members, u32* probe,
                                      u32* build) {
    i64 at = thread_number();
    if (at >= count) return;
    u64 pair = first_pair + at;
    u32 own = first_not_below(u32(matched), [&](u32 other) INLINED { return pair_starts[other + 1] <= pair; });
    probe[at] = probe_rows[own], build[at] = members[starts[firsts[own]] + (pair - pair_starts[own])];
}

extern "C" __global__ void list_all_pairs(i64 count, u64 first_pair, u64 build_rows, u32* probe, u32* build) {
    i64 at = thread_number();
    if (at < count) probe[at] = (first_pair + at) / build_rows, build[at] = (first_pair + at) % build_rows;
}

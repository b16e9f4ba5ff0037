// Sorting by comparisons, for few rows and for strings.
#include "keys.cuh"

// Merges neighbouring sorted runs. Each row finds its place by bisecting the other run.
extern "C" __global__ void merge_runs(i64 count, Keys keys, i64 run, const u32* __restrict__ rows, u32* merged) {
    i64 at = thread_number();
    if (at >= count) return;
    i64 other = (at ^ run) & -run, size = max(min(run, count - other), 0ll);
    u32 row = rows[at],
        before = first_not_below(u32(size), [&](u32 k) INLINED { return keys.is_before(rows[other + k], row); });
    merged[(at & ~run) + before] = row;
}

// Undoes an order: each row gets its position in it.
extern "C" __global__ void rank_rows(i64 count, const u32* __restrict__ order, u32* ranks) {
    i64 at = thread_number();
    if (at < count) ranks[order[at]] = at;
}

// Which rows are not after the one at a position of `order`.
extern "C" __global__ void mark_leading(i64 rows, Keys keys, const u32* __restrict__ order, i64 position, u32* marks) {
    i64 row = thread_number();
    store_bit(marks, row, rows, row < rows && !keys.is_before(order[position], row));
}

// Each query's nearest points; see nearest.rs. A warp's 32 heaps are interleaved, so that lanes never share a bank.
#include "sweep.cuh"

struct alignas(2 * sizeof(Real)) Entry {
    Real distance;
    u32 row;
    INLINE bool operator<(Entry other) const {
        return distance < other.distance || (distance == other.distance && row < other.row);
    }
};

// The furthest is on top.
struct Heap {
    Entry* entries;
    INLINE Entry& operator[](int at) const { return entries[i64(at) * WARP]; }

    // Returns the new top.
    INLINE Entry replace_top(Entry entry, int size) const {
        int at = 0;
        for (int child = 1; child < size; at = child, child = 2 * at + 1) {
            Entry further = (*this)[child], other = (*this)[min(child + 1, size - 1)];
            if (further < other) further = other, child++;
            if (further < entry) break;
            (*this)[at] = further;
        }
        (*this)[at] = entry;
        return (*this)[0];
    }
};

struct Nearest : Visitor {
    Heap heap;
    int size;
    u32 top_row, skipped;
    const Range *row_ranges, *cell_ranges;
    const u32* cells;
    // How many of the cells before each one the query probes. Without it, all are.
    const u16* probed;

    INLINE bool precedes_top(Entry entry) const { return entry < Entry{bound, top_row}; }
    INLINE bool wants(u32 node, Real distance) const {
        return precedes_top({distance, row_ranges[node].least}) &&
               (!probed || probed[~cell_ranges[node].inverse_most + 1] > probed[cell_ranges[node].least]);
    }
    INLINE void visit(u32 row, Real distance) {
        if (!precedes_top({distance, row}) || row == skipped) return;
        if (probed && probed[cells[row] + 1] == probed[cells[row]]) return;
        Entry top = heap.replace_top({distance, row}, size);
        if (top.distance <= bound) bound = top.distance, top_row = top.row;
    }
};

// What a part has found bounds the search of the parts that start later.
SWEEP find_nearest(i64 size, Entry* heaps, i64 uses_shared, u64* bounds, i64 skips_own_row, const u32* query_cells,
                   const u32* cells, const Range* cell_ranges, const u16* probed, i64 cell_count, Sweep job) {
    extern __shared__ Entry shared[];
    if (job.part() >= job.parts) return;
    u32 row = job.row();
    SharedBound known = {bounds + row};
    Heap stored = {heaps + job.warp() * size * WARP + lane_id()};
    Heap heap = uses_shared ? Heap{shared + warp_id() * size * WARP + lane_id()} : stored;
    for (int at = 0; at < size; at++) heap[at] = {infinity<Real>(), NONE};
    if (probed) probed += query_cells[row] * (cell_count + 1);
    Nearest nearest = {{known.get()},  heap,        int(size), NONE,  skips_own_row ? row : NONE,
                       job.row_ranges, cell_ranges, cells,     probed};
    sweep(job, nearest);
    if (job.parts > 1 && job.has_query()) known.lower(nearest.bound);
    for (int at = 0; uses_shared && at < size; at++) stored[at] = heap[at];
}

// A warp for each group adds the other parts' entries to the first part's heaps, and takes them off in order.
extern "C" __global__ void merge_parts(i64 count, const u32* __restrict__ query_rows, i64 size, Entry* heaps, u32* rows,
                                       f64* distances, i64 first_group, i64 groups, i64 parts) {
    i64 position = first_group * WARP + thread_number();
    if (position >= count) return;
    Heap heap = {heaps + blockIdx.x * size * WARP + lane_id()};
    Entry top = heap[0];
    for (i64 part = 1; part < parts; part++)
        for (int at = 0; at < size; at++) {
            Entry entry = heap.entries[(part * groups * size + at) * WARP];
            if (entry < top) top = heap.replace_top(entry, size);
        }
    i64 first = query_rows[position] * size;
    for (int last = size - 1; last >= 0; last--) {
        rows[first + last] = top.row, distances[first + last] = top.distance;
        top = heap.replace_top(heap[last], last);
    }
}

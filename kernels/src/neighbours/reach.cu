// The visitors of reach.rs, each for an index's own points.
#include "sweep.cuh"

struct Count : Visitor {
    u32 count, most;
    INLINE void visit(u32, Real) {
        if (++count == most) bound = finished();
    }
};

SWEEP count_within(const f64* radii, i64 has_own_radius, u64 most, u32* counts, Sweep job) {
    Count visitor = {{Real(radii[has_own_radius ? job.row() : 0])}, 0, u32(most)};
    sweep(job, visitor);
    if (job.has_query()) counts[job.row()] = visitor.count;
}

extern "C" __global__ void mark_cores(i64 rows, const u32* __restrict__ counts, u64 least, u32* parents, u32* labels) {
    i64 row = thread_number();
    if (row < rows) parents[row] = row, labels[row] = counts[row] >= least ? row : NONE;
}

// Each row's parent is an earlier row, or itself. Any order of the joins leaves the same roots.
INLINE u32 root_of(volatile u32* parents, u32 row) {
    for (;;) {
        u32 parent = parents[row], above = parents[parent];
        if (above == parent) return parent;
        parents[row] = above, row = above;
    }
}

struct Link : Visitor {
    u32 own, links_left, last_joined, root;
    const u32* labels;
    const Range* ranges;
    u32* parents;
    INLINE bool wants(u32 node, Real) const {
        return !ranges[node].has_only(own) && !ranges[node].has_only(last_joined);
    }
    INLINE void visit(u32 row, Real) {
        u32 other = labels[row];
        if (other == NONE || other == own || other == last_joined) return;
        last_joined = other;
        if (!--links_left) bound = finished();
        for (;;) {
            root = root_of(parents, root), other = root_of(parents, other);
            u32 later = max(root, other);
            if (root == other || atomicCAS(parents + later, later, min(root, other)) == later) return;
        }
    }
};

SWEEP link_cores(f64 radius, const u32* labels, const Range* ranges, u32* parents, u64 most, u8* is_open, u32* any_open,
                 Sweep job) {
    u32 row = job.row(), own = labels[row];
    bool takes_part = job.has_query() && own != NONE && is_open[row];
    Link visitor = {{takes_part ? Real(radius) : finished()}, own, u32(most), own, own, labels, ranges, parents};
    sweep(job, visitor);
    if (takes_part) is_open[row] = !visitor.links_left;
    if (!visitor.links_left) *any_open = 1;
}

extern "C" __global__ void find_roots(i64 rows, u32* parents, u32* labels) {
    i64 row = thread_number();
    if (row < rows && labels[row] != NONE) labels[row] = root_of(parents, row);
}

struct Border : Visitor {
    u32 least;
    const u32* labels;
    const Range* ranges;
    INLINE bool wants(u32 node, Real) const { return ranges[node].least < least; }
    INLINE void visit(u32 row, Real) { least = min(least, labels[row]); }
};

SWEEP find_borders(f64 radius, const u32* labels, const Range* ranges, u32* found, Sweep job) {
    u32 own = labels[job.row()];
    Border visitor = {{own == NONE ? Real(radius) : finished()}, own, labels, ranges};
    sweep(job, visitor);
    if (job.has_query()) found[job.row()] = visitor.least;
}

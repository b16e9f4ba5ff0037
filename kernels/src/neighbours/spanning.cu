// The visitor of spanning.rs.
#include "sweep.cuh"

struct Foreign : Visitor {
    u32 own, other;
    Real core, weight;
    SharedBound lightest;
    const f64* cores;
    const u32* labels;
    const Range *ranges, *row_ranges;

    INLINE bool beats(Real new_weight, u32 row) const {
        return new_weight < weight || (new_weight == weight && row < other);
    }
    INLINE void refresh() {
        bound = fmin(bound, lightest.get());
        if (bound < core) bound = finished();
    }
    INLINE bool wants(u32 node, Real distance) const {
        return !ranges[node].has_only(own) && beats(fmax(distance, core), row_ranges[node].least);
    }
    INLINE void visit(u32 row, Real distance) {
        if (labels[row] == own) return;
        Real new_weight = fmax(fmax(distance, core), Real(cores[row]));
        if (!beats(new_weight, row)) return;
        weight = new_weight, other = row;
        if (weight < bound) bound = weight, lightest.lower(weight);
    }
};

SWEEP find_foreign(const f64* cores, const u32* labels, const Range* ranges, u64* lightest, f64* weights, u32* others,
                   Sweep job) {
    u32 row = job.row(), own = labels[row];
    Real far = infinity<Real>();
    Foreign visitor = {{far}, own,    NONE,   Real(cores[row]), far, {lightest + own},
                       cores, labels, ranges, job.row_ranges};
    visitor.refresh();
    sweep(job, visitor);
    if (job.has_query()) weights[row] = visitor.weight, others[row] = visitor.other;
}

// The visitors of sums.rs.
#include "sweep.cuh"

enum Shape { GAUSSIAN, EXPONENTIAL, TOPHAT, EPANECHNIKOV, LINEAR, COSINE };

INLINE f64 exponent(int shape, f64 bandwidth, f64 reduced) {
    if (shape == GAUSSIAN) return (METRIC == Euclidean ? reduced : reduced * reduced) * (0.5 / (bandwidth * bandwidth));
    return shape == EXPONENTIAL ? distance_of(reduced) / bandwidth : 0;
}

struct Shares : Visitor {
    enum { IS_ORDERED = true };
    int shape;
    f64 bandwidth, nearest, sum;
    const f64* weights;

    INLINE f64 share(f64 reduced) const {
        if (shape <= EXPONENTIAL) return exp(nearest - exponent(shape, bandwidth, reduced));
        f64 x = distance_of(reduced) / bandwidth;
        return x >= 1                  ? 0
               : shape == EPANECHNIKOV ? 1 - x * x
               : shape == LINEAR       ? 1 - x
               : shape == COSINE       ? cospi(x / 2)
                                       : 1;
    }
    INLINE void visit(u32 row, Real reduced) { sum += share(reduced) * (weights ? weights[row] : 1); }
};

SWEEP add_shares(i64 shape, f64 bandwidth, const f64* nearest_distances, f64 depth, const f64* weights, i64 has_weights,
                 f64* terms, Sweep job) {
    f64 least = nearest_distances[job.row()], nearest = exponent(shape, bandwidth, least);
    f64 reach = bandwidth * (shape == GAUSSIAN      ? sqrt(2 * (nearest + depth))
                             : shape == EXPONENTIAL ? nearest + depth
                                                    : 1);
    Real bound = fmax(METRIC == Euclidean ? reach * reach : reach, least);
    Shares visitor = {{bound}, int(shape), bandwidth, nearest, 0, has_weights ? weights : nullptr};
    sweep(job, visitor);
    if (job.has_query()) terms[job.part() * job.queries.count + job.row()] = visitor.sum;
}

extern "C" __global__ void take_logarithms(i64 shape, f64 bandwidth, const f64* __restrict__ nearest_distances,
                                           f64 log_total, i64 rows, f64* sums) {
    i64 row = thread_number();
    if (row >= rows) return;
    sums[row] = fmax(log(sums[row]) - exponent(shape, bandwidth, nearest_distances[row]) - log_total, -infinity<f64>());
}

struct Silhouette : Visitor {
    enum { IS_ORDERED = true };
    const u32* labels;
    u32 own, present, count;
    f64 sum, within, between;

    INLINE void end_cluster() {
        if (present == own)
            within = sum / (count - 1);
        else
            between = fmin(between, sum / count);
        sum = 0, count = 0;
    }
    INLINE void visit(u32 row, Real reduced) {
        if (labels[row] != present) end_cluster(), present = labels[row];
        sum += distance_of(reduced), count++;
    }
};

SWEEP find_silhouettes(const u32* labels, f64* found, Sweep job) {
    Silhouette visitor = {{infinity<Real>()}, labels, labels[job.row()], NONE, 0, 0, 0, infinity<f64>()};
    sweep(job, visitor);
    visitor.end_cluster();
    f64 value = (visitor.between - visitor.within) / fmax(visitor.within, visitor.between);
    if (job.has_query()) found[job.row()] = isnan(value) ? 0 : value;
}

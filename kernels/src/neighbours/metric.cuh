// The terms of a distance; see `Metric` in mod.rs.
//
// Settings: Real, METRIC.
#pragma once
#include "common.cuh"
#include "generated.cuh"

constexpr u32 NONE = ~0u;

enum Metric { Euclidean, Cosine, InnerProduct, Manhattan };

INLINE f64 distance_of(f64 reduced) {
    return METRIC == Euclidean ? sqrt(reduced) : METRIC == Cosine ? reduced / 2 : reduced;
}

INLINE Real add_term(Real sum, Real query, Real point) {
    if (METRIC == InnerProduct) return fma(-query, point, sum);
    return METRIC == Manhattan ? sum + fabs(query - point) : fma(query - point, query - point, sum);
}

INLINE Real add_terms(Real sum, const Quad<Real>& query, const Quad<Real>& point) {
#pragma unroll
    for (int k = 0; k < 4; k++) sum = add_term(sum, query.at[k], point.at[k]);
    return sum;
}

INLINE Real nearest_in(Real query, Real low, Real high) {
    return METRIC == InnerProduct ? (query < 0 ? low : high) : fmin(fmax(query, low), high);
}

// Products that overflow both ways have no sum.
INLINE Real or_infinity(Real sum) { return METRIC == InnerProduct ? fmin(sum, infinity<Real>()) : sum; }

// Makes and reads a matrix of points, whose rows are `quads` fours long.
#include "metric.cuh"

// A thread for each row. It reads columns as its neighbours do, and writes 16 bytes at a time.
extern "C" __global__ void fill(i64 rows, const Real* const* __restrict__ columns, i64 features, i64 quads, i64 first,
                                Quad<Real>* points) {
    i64 row = thread_number();
    if (row >= rows) return;
    f64 length = 0;
    for (int feature = 0; METRIC == Cosine && feature < features; feature++)
        length = fma(f64(columns[feature][row]), f64(columns[feature][row]), length);
    length = sqrt(length);
#pragma unroll 2
    for (int quad = 0; quad < quads; quad++) {
        Quad<Real> values;
#pragma unroll
        for (int k = 0; k < 4; k++) {
            int feature = 4 * quad + k;
            Real x = feature < features ? __ldg(columns[feature] + row) : 0;
            values.at[k] = METRIC != Cosine ? x : length > 0 ? Real(x / length) : feature == features ? 1 : x;
        }
        points[(first + row) * quads + quad] = values;
    }
}

extern "C" __global__ void take(i64 words, const u64* __restrict__ points, const u32* __restrict__ rows, i64 width,
                                u64* taken) {
    i64 at = thread_number();
    if (at < words) taken[at] = points[rows[at / width] * width + at % width];
}

extern "C" __global__ void measure(i64 pairs, const Quad<Real>* __restrict__ queries,
                                   const Quad<Real>* __restrict__ points, i64 quads, const u32* __restrict__ rows,
                                   i64 each, f64* distances) {
    i64 pair = thread_number();
    if (pair >= pairs) return;
    queries += pair / each * quads, points += rows[pair] * quads;
    Real sum = 0;
    for (int quad = 0; quad < quads; quad++) sum = add_terms(sum, queries[quad], points[quad]);
    distances[pair] = or_infinity(sum);
}

// Undoes `Metric::reduced`.
extern "C" __global__ void unreduce(i64 count, f64* distances) {
    i64 at = thread_number();
    if (at < count) distances[at] = distance_of(distances[at]);
}

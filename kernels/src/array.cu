// Small rearrangements of arrays, with a thread for each result.
#include "common.cuh"

extern "C" __global__ void take_column(i64 rows, const f64* __restrict__ matrix, i64 at, i64 width, f64* column) {
    i64 row = thread_number();
    if (row < rows) column[row] = matrix[row * width + at];
}

extern "C" __global__ void add_parts(i64 count, const f64* __restrict__ terms, i64 parts, f64* sums) {
    i64 at = thread_number();
    if (at >= count) return;
    f64 sum = 0;
#pragma unroll 8
    for (i64 part = 0; part < parts; part++) sum += terms[part * count + at];
    sums[at] = sum;
}

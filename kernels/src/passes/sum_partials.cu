// Adds the rows of a matrix of partial results in a fixed order. A block takes COLUMNS columns, which
// is one cache line of each row, and shares the rows among its threads.
#include "common.cuh"

constexpr int COLUMNS = 16;
constexpr int SHARES = 32;

extern "C" __global__ void sum_partials(const f64* __restrict__ partials, i64 count, i64 width, f64* total) {
    __shared__ f64 shares[SHARES][COLUMNS];
    int share = threadIdx.x / COLUMNS, at = threadIdx.x % COLUMNS;
    i64 column = i64(blockIdx.x) * COLUMNS + at;
    f64 sum = 0;
    if (column < width)
#pragma unroll 4
        for (i64 row = share; row < count; row += SHARES) sum += partials[row * width + column];
    shares[share][at] = sum;
    __syncthreads();
    if (share > 0 || column >= width) return;
    for (int other = 1; other < SHARES; other++) sum += shares[other][at];
    total[column] = sum;
}

// Sets each row's features against a small matrix. A thread owns four rows and keeps TILE sums for
// each in registers, so a feature is loaded once for every tile, straight from the row program.
// All lanes read the same weights, which is one cached broadcast.
#include "loader.cuh"

enum Kind { Linear, Softmax, Greatest, Distances, Nearest };
constexpr int THREADS = 128;
constexpr bool SQUARES = KIND == Distances || KIND == Nearest;

struct alignas(TILE * sizeof(Real) < 16 ? TILE * sizeof(Real) : 16) Tile {
    Real at[TILE];
};

template <class T> INLINE Quad<T>& quad_of(void* const* columns, int column, i64 row) {
    return static_cast<Quad<T>*>(columns[column])[row / 4];
}

// Turns the margins that this thread has just written into probabilities.
INLINE void normalize(void* const* columns, int classes, i64 row, const Quad<Real>& greatest) {
    Real totals[4] = {};
    for (int column = 0; column < classes; column++) {
        Quad<Real>& values = quad_of<Real>(columns, column, row);
        Quad<Real> powers = values;
#pragma unroll
        for (int i = 0; i < 4; i++) totals[i] += powers.at[i] = exp(powers.at[i] - greatest.at[i]);
        values = powers;
    }
    for (int column = 0; column < classes; column++) {
        Quad<Real>& values = quad_of<Real>(columns, column, row);
        Quad<Real> shares = values;
#pragma unroll
        for (int i = 0; i < 4; i++) shares.at[i] /= totals[i];
        values = shares;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    dense(u64* program, i64 rows, const Tile* __restrict__ matrix, i64 width, i64 outputs, void* const* columns) {
    i64 row = (i64(blockIdx.x) * THREADS + threadIdx.x) * 4;
    if (row >= rows) return;
    Quad<Real> best;
    Quad<i32> position = {};
    for (int first = 0; first < outputs; first += TILE, matrix += width + 1) {
        Quad<Real> sums[TILE];
        Tile bias = matrix[0];
#pragma unroll
        for (int t = 0; t < TILE; t++) sums[t] = {bias.at[t], bias.at[t], bias.at[t], bias.at[t]};

        read_across<1>(Panel(program, 0), 0, Rows(row, rows), [&](int feature, const Quad<Real>& x) INLINED {
            Tile weights = matrix[feature + 1];
#pragma unroll
            for (int t = 0; t < TILE; t++)
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    Real left = SQUARES ? x.at[i] - weights.at[t] : x.at[i];
                    sums[t].at[i] = fma(left, SQUARES ? left : weights.at[t], sums[t].at[i]);
                }
        });

#pragma unroll
        for (int t = 0; t < TILE; t++) {
            if (first + t >= outputs) break;
            if (KIND != Nearest) quad_of<Real>(columns, first + t, row) = sums[t];
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (first + t == 0 || (SQUARES ? sums[t].at[i] < best.at[i] : sums[t].at[i] > best.at[i])) {
                    best.at[i] = sums[t].at[i];
                    position.at[i] = first + t;
                }
        }
    }
    if (KIND == Nearest) {
        quad_of<i32>(columns, 0, row) = position;
        quad_of<Real>(columns, 1, row) = best;
    } else if (KIND == Softmax || KIND == Greatest) {
        quad_of<i32>(columns, outputs, row) = position;
        if (KIND == Softmax) normalize(columns, outputs, row, best);
    }
}

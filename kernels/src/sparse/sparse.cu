// Products with a sparse column. A row's entries lie together, so neighbouring threads take the outputs of one
// row, whose numbers in the matrix lie together too.
#include "list.cuh"

constexpr int TEAM = 8;

struct Input {
    const List* rows;
    const u32* validity;
    u64 reading;
    f64 threshold;
    u64 width;

    // Calls sink(index, value) for the entries `first`, `first + step`, ...
    template <class Sink> INLINE void read(i64 row, u32 first, u32 step, Sink sink) const {
        List list = bit_at(validity, row) ? rows[row] : List{};
        for (u32 at = first; at < list.length; at += step) {
            Entry entry = list.at<Entry>(at);
            f64 value = entry.value;
            if (entry.index < width)
                sink(entry.index, reading == 0 ? value : reading == 1 ? value * value : f64(value > threshold));
        }
    }
};
#define INPUT const List *rows, const u32 *validity, u64 reading, f64 threshold, u64 width

extern "C" __global__ void multiply(i64 count, INPUT, const f64* __restrict__ matrix, i64 outputs, f64* const* to) {
    i64 row = thread_number() / outputs, output = thread_number() % outputs;
    if (thread_number() >= count) return;
    f64 sum = 0;
    Input{rows, validity, reading, threshold, width}.read(
        row, 0, 1, [&](u32 index, f64 value) INLINED { sum += value * matrix[index * outputs + output]; });
    to[output][row] += sum;
}

extern "C" __global__ void measure(i64 count, const List* rows, const u32* validity, f64* ends, f64* least,
                                   f64* squares) {
    i64 row = thread_number();
    if (row >= count) return;
    f64 end = 0, low = 0, sum = 0;
    Input{rows, validity, 0, 0, ~0ull}.read(row, 0, 1, [&](u32 index, f64 value) INLINED {
        end = fmax(end, index + 1.0), low = fmin(low, value), sum += value * value;
    });
    ends[row] = end, least[row] = low, squares[row] = sum;
}

// The most that one row adds to any sum. The bits of positive floats sort as they do, with NaN last.
extern "C" __global__ void find_bound(i64 count, INPUT, const i32* groups, const f64* factors, i64 sums, u64* bound) {
    i64 row = thread_number();
    u64 bits = 0;
    if (row < count) {
        f64 size = 0, factor = factors ? 0 : 1;
        Input{rows, validity, reading, threshold, width}.read(row, 0, 1,
                                                              [&](u32, f64 value) INLINED { size += fabs(value); });
        for (i64 sum = 0; factors && sum < (groups ? 1 : sums); sum++) factor += fabs(factors[sum * count + row]);
        bits = bit_cast<u64>(fabs(size * factor));
    }
    for (int distance = WARP / 2; distance; distance /= 2) bits = max(bits, __shfl_xor_sync(ALL_LANES, bits, distance));
    if (lane_id() == 0) atomicMax(bound, bits);
}

// A power of two, so that counts stay exact, of which no sum holds more than 2^62.
INLINE f64 unit(f64 bound, i64 rows) {
    int exponent;
    frexp(bound * rows, &exponent);
    return bound < infinity<f64>() ? ldexp(1.0, max(exponent - 62, -1000)) : not_a_number<f64>();
}

extern "C" __global__ void add_rows(i64 threads, INPUT, const i32* groups, const f64* factors, i64 sums,
                                    const f64* bound, u64* totals) {
    i64 count = threads / TEAM, row = thread_number() / TEAM;
    if (row >= count) return;
    f64 units = 1 / unit(*bound, count);
    for (i64 sum = 0; sum < (groups ? 1 : sums); sum++) {
        f64 factor = units * (factors ? factors[sum * count + row] : 1);
        u64* own = totals + (groups ? groups[row] : sum);
        if (factor != 0)
            Input{rows, validity, reading, threshold, width}.read(
                row, threadIdx.x % TEAM, TEAM, [&](u32 index, f64 value) INLINED {
                    atomicAdd(own + index * sums, u64(__double2ll_rn(value * factor)));
                });
    }
}

extern "C" __global__ void to_floats(i64 count, i64 rows, const f64* bound, i64* totals) {
    if (thread_number() < count) totals[thread_number()] = bit_cast<i64>(totals[thread_number()] * unit(*bound, rows));
}

extern "C" __global__ void one_hot(i64 count, const u32* positions, u64 width, Entry* entries, List* rows) {
    i64 row = thread_number();
    if (row >= count) return;
    entries[row] = {positions[row], 1};
    rows[row] = {positions[row] < width, 0, u64(entries + row)};
}

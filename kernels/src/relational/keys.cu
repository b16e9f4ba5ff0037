#include "keys.cuh"

// For each key, the complement of its least value, and its greatest. Both start as 0.
extern "C" __global__ void find_ranges(i64 rows, Keys keys, u64* found) {
    for (int index = 0; index < keys.count(); index++) {
        Key key = keys[index];
        u64 extremes[2] = {};
#pragma unroll 4
        for (i64 row = thread_number(); row < rows; row += i64(gridDim.x) * blockDim.x) {
            u64 value = key.ordered(row);
            if (key.is_valid(row)) extremes[0] = max(extremes[0], ~value), extremes[1] = max(extremes[1], value);
        }
#pragma unroll
        for (int end = 0; end < 2; end++) {
            for (int distance = WARP / 2; distance; distance /= 2)
                extremes[end] = max(extremes[end], __shfl_xor_sync(ALL_LANES, extremes[end], distance));
            if (lane_id() == 0 && extremes[end] > found[2 * index + end])
                atomicMax(found + 2 * index + end, extremes[end]);
        }
    }
}

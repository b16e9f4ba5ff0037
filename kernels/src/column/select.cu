// Stable filtering in two steps: list the indices of the true rows, then gather every column by them.
// The mask is read as bits, so listing costs little beside the gather, whose reads ascend and whose
// writes are contiguous.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int GATHER_ROWS = 4;
constexpr u32 NO_ROW = ~0u;

// This thread's 32 rows of the mask. NULL counts as false.
INLINE u32 mask_word(const u32* values, const u32* validity, i64 rows) {
    i64 word = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (word * 32 >= rows) return 0;
    return values[word] & (validity ? validity[word] : ~0u) & low_bits(rows - word * 32);
}

extern "C" __global__ void count_true(const u32* values, const u32* validity, i64 rows, u32* counts) {
    u32 total;
    sum_before<THREADS>(__popc(mask_word(values, validity, rows)), total);
    if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

// Replaces each count by the sum of those before it. One block.
extern "C" __global__ void accumulate(u32* counts, i64 tiles, u32* total) {
    u32 carried = 0;
    for (i64 first = 0; first < tiles; first += THREADS) {
        i64 tile = first + threadIdx.x;
        u32 sum, before = sum_before<THREADS>(tile < tiles ? counts[tile] : 0, sum);
        if (tile < tiles) counts[tile] = carried + before;
        carried += sum;
    }
    if (threadIdx.x == 0) *total = carried;
}

extern "C" __global__ void list_true(const u32* values, const u32* validity, i64 rows, const u32* starts,
                                     u32* indices) {
    u32 word = mask_word(values, validity, rows), total;
    u32 start = starts[blockIdx.x] + sum_before<THREADS>(__popc(word), total);
    // The warp writes out one lane's word at a time, so that its stores are contiguous.
    u32 row = (blockIdx.x * THREADS + warp_id() * WARP) * 32 + lane_id();
    for (int owner = 0; owner < WARP; owner++, row += 32) {
        u32 bits = __shfl_sync(ALL_LANES, word, owner), at = __shfl_sync(ALL_LANES, start, owner);
        if (bits >> lane_id() & 1) indices[at + __popc(bits & low_bits(lane_id()))] = row;
    }
}

// The first `run` rows of each `period`, from `first` on.
extern "C" __global__ void list_runs(i64 count, u64 first, u64 run, u64 period, u32* indices) {
    i64 at = thread_number();
    if (at < count) indices[at] = first + at / run * period + at % run;
}

struct Gather {
    const void* values;
    const u32* validity;
    void* to_values;
    u32* to_validity;
    u64 bits;
};

template <class T> INLINE void gather_values(const Gather& column, const u32* from, i64 first, i64 rows) {
    T values[GATHER_ROWS] = {};
#pragma unroll
    for (int i = 0; i < GATHER_ROWS; i++)
        if (from[i] != NO_ROW) values[i] = static_cast<const T*>(column.values)[from[i]];
#pragma unroll
    for (int i = 0; i < GATHER_ROWS; i++)
        if (first + i * THREADS < rows) static_cast<T*>(column.to_values)[first + i * THREADS] = values[i];
}

INLINE void gather_bits(const u32* bitmap, u32* to, const u32* from, i64 first, i64 rows) {
#pragma unroll
    for (int i = 0; i < GATHER_ROWS; i++)
        store_bit(to, first + i * THREADS, rows, from[i] != NO_ROW && bit_at(bitmap, from[i]));
}

// Neighbouring blocks take the same rows of different columns, so the indices are read from cache.
extern "C" __global__ void gather(const Gather* columns, u64 column_count, const u32* indices, const u32* validity,
                                  i64 rows) {
    Gather column = columns[blockIdx.x % column_count];
    i64 first = blockIdx.x / column_count * (THREADS * GATHER_ROWS) + threadIdx.x;
    u32 from[GATHER_ROWS];
#pragma unroll
    for (int i = 0; i < GATHER_ROWS; i++) {
        i64 row = min(first + i * THREADS, rows - 1);
        from[i] = bit_at(validity, row) ? indices[row] : NO_ROW;
    }
    switch (column.bits) {
    case 1:
        gather_bits(static_cast<const u32*>(column.values), static_cast<u32*>(column.to_values), from, first, rows);
        break;
    case 8:
        gather_values<u8>(column, from, first, rows);
        break;
    case 16:
        gather_values<u16>(column, from, first, rows);
        break;
    case 32:
        gather_values<u32>(column, from, first, rows);
        break;
    case 64:
        gather_values<u64>(column, from, first, rows);
        break;
    default:
        gather_values<uint4>(column, from, first, rows);
    }
    if (column.to_validity) gather_bits(column.validity, column.to_validity, from, first, rows);
}

// A stable radix sort of rows by a Word each, a byte at a time from the lowest. For each byte, tiles count their
// digits, and after a running sum each tile orders itself in shared memory, so that it writes each digit's rows
// together.
//
// Settings: Word.
#include "keys.cuh"

#include "generated.cuh"

constexpr int THREADS = 256, WARPS = THREADS / WARP, EACH = 12, TILE = THREADS * EACH, DIGITS = 256;

// Some bits of a word: how far a key is above its least value, or else whether it is NULL.
struct Field {
    u64 key, is_null_flag, least, span, shift;
};

// Without `order`, the rows are in their own order.
extern "C" __global__ void make_words(i64 rows, Keys keys, const Field* __restrict__ fields, i64 count,
                                      const u32* __restrict__ order, Word* words) {
    i64 at = thread_number();
    if (at >= rows) return;
    u64 row = order ? order[at] : at, word = 0;
    for (int index = 0; index < count; index++) {
        Field field = fields[index];
        Key key = keys[field.key];
        bool is_valid = key.is_valid(row);
        u64 above = field.is_null_flag || !is_valid ? 0 : key.ordered(row) - field.least;
        word |= (field.is_null_flag ? is_valid == bool(key.nulls_first)
                 : key.descending   ? field.span - above
                                    : above)
                << field.shift;
    }
    words[at] = word;
}

// `counts` is laid out by digit, and then by tile.
extern "C" __global__ void __launch_bounds__(THREADS)
    count_digits(i64 rows, const Word* __restrict__ words, u64 shift, u32* counts) {
    __shared__ u32 own[DIGITS];
    own[threadIdx.x] = 0;
    __syncthreads();
    i64 first = i64(blockIdx.x) * TILE + threadIdx.x;
    u32 digits[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++)
        digits[k] = first + k * THREADS < rows ? u8(words[first + k * THREADS] >> shift) : NONE;
#pragma unroll
    for (int k = 0; k < EACH; k++)
        if (digits[k] != NONE) atomicAdd(own + digits[k], 1u);
    __syncthreads();
    counts[i64(threadIdx.x) * gridDim.x + blockIdx.x] = own[threadIdx.x];
}

// The last byte's words are not written.
extern "C" __global__ void __launch_bounds__(THREADS)
    scatter(i64 rows, const Word* __restrict__ words, const u32* __restrict__ order, u64 shift,
            const u64* __restrict__ starts, Word* to_words, u32* to_order) {
    __shared__ Word tile_words[TILE];
    __shared__ u32 tile_rows[TILE], before[WARPS][DIGITS], offsets[DIGITS];
    for (int warp = 0; warp < WARPS; warp++) before[warp][threadIdx.x] = 0;
    i64 tile = i64(blockIdx.x) * TILE, first = tile + warp_id() * WARP * EACH + lane_id();
    Word own[EACH];
    u32 own_rows[EACH], ranks[EACH];
    // Past the end are words of all ones, which stay last.
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        i64 at = first + k * WARP;
        own[k] = at < rows ? words[at] : ~Word(0), own_rows[k] = order && at < rows ? order[at] : at;
    }
    u32 start = starts[i64(threadIdx.x) * gridDim.x + blockIdx.x];
    __syncthreads();
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        u32 digit = u8(own[k] >> shift), peers = ALL_LANES;
#pragma unroll
        for (int bit = 1; bit < DIGITS; bit *= 2)
            peers &= __ballot_sync(ALL_LANES, digit & bit) ^ (digit & bit ? 0 : ALL_LANES);
        u32 earlier = before[warp_id()][digit];
        __syncwarp();
        ranks[k] = earlier + __popc(peers & low_bits(lane_id()));
        if (ranks[k] == earlier) before[warp_id()][digit] = earlier + __popc(peers);
        __syncwarp();
    }
    __syncthreads();
    u32 count = 0, total;
    for (int warp = 0; warp < WARPS; warp++) count += before[warp][threadIdx.x];
    u32 place = sum_before<THREADS>(count, total);
    offsets[threadIdx.x] = start - place;
    for (int warp = 0; warp < WARPS; warp++) {
        u32 here = before[warp][threadIdx.x];
        before[warp][threadIdx.x] = place, place += here;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        u32 at = before[warp_id()][u8(own[k] >> shift)] + ranks[k];
        tile_words[at] = own[k], tile_rows[at] = own_rows[k];
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        u32 at = k * THREADS + threadIdx.x, to = offsets[u8(tile_words[at] >> shift)] + at;
        if (tile + at >= rows) break;
        to_order[to] = tile_rows[at];
        if (to_words) to_words[to] = tile_words[at];
    }
}

// Decodes Parquet pages into columns. A block takes a tile of up to 8,192 rows of one page. A prefix sum
// over the validity gives each row the position of its value, and the host has found where each run
// starts, so every row is decoded on its own and consecutive lanes write consecutive rows.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr u32 REPEATED = 1u << 31;
constexpr u64 ALL_VALID = ~0ull;
constexpr i64 JULIAN_DAY_OF_1970 = 2440588;
constexpr u64 NANOSECONDS_A_DAY = 86400000000000ull;

// See parcel.rs and runs.rs.
struct Tile {
    u64 values, dictionary, to_values, to_validity, to_row, notes, validity, runs;
    u32 run_count, run_bits, rows, first_value, dictionary_size, stored_bits, to_bits, chunk, conversion, first_entry;
};
enum Conversion { None, SignExtended, BigEndian, Position };
struct Run {
    u32 start, payload;
};

// 32 bits from any bit of memory. Pages put their values at any byte, so this reads two aligned words.
INLINE u32 word_at(u64 address, u64 bit) {
    bit += address % 4 * 8;
    const u32* words = reinterpret_cast<const u32*>(address - address % 4) + bit / 32;
    return __funnelshift_r(__ldg(words), __ldg(words + 1), u32(bit % 32));
}

INLINE i128 plain_value(const Tile& tile, u64 address, u32 position) {
    u64 bits = tile.stored_bits, bit = position * bits;
    if (tile.conversion == BigEndian) {
        const u8* bytes = reinterpret_cast<const u8*>(address) + bit / 8;
        u128 value = i8(bytes[0]);
        for (u32 at = 1; at < bits / 8; at++) value = value << 8 | bytes[at];
        return value;
    }
    u64 value = word_at(address, bit);
    if (tile.conversion == SignExtended) return i32(value);
    if (bits >= 64) value |= u64(word_at(address, bit + 32)) << 32;
    if (bits == 96) value += u64(i32(word_at(address, bit + 64)) - JULIAN_DAY_OF_1970) * NANOSECONDS_A_DAY;
    return bits == 128 ? u128(reinterpret_cast<const u64*>(address)[2 * position + 1]) << 64 | value : i128(i64(value));
}

INLINE u32 value_in_runs(const Tile& tile, const Run* __restrict__ runs, u32 position) {
    u32 low = 0;
    for (u32 count = tile.run_count; count > 1; count -= count / 2)
        if ((runs[low + count / 2].start & ~REPEATED) <= position) low += count / 2;
    Run run = runs[low];
    if (run.start & REPEATED) return run.payload;
    return word_at(tile.values + run.payload, u64(position - run.start) * tile.run_bits) & low_bits(tile.run_bits);
}

// Bitmaps start as all ones. Tiles may share a word, so bits are cleared with atomics.
INLINE void clear_bits(u64 bitmap, u64 row, u32 bits) {
    u32* words = reinterpret_cast<u32*>(bitmap) + row / 32;
    u64 shifted = u64(bits) << row % 32;
    if (u32(shifted)) atomicAnd(words, ~u32(shifted));
    if (shifted >> 32) atomicAnd(words + 1, ~u32(shifted >> 32));
}

extern "C" __global__ void __launch_bounds__(THREADS) decode(const Tile* __restrict__ tiles, u64 notes, u32* fault) {
    __shared__ u32 valid[THREADS], values_before[THREADS];
    const Tile tile = tiles[blockIdx.x];
    notes += tile.notes;
    const Run* runs = reinterpret_cast<const Run*>(notes + tile.runs);

    u32 own_row = threadIdx.x * 32, present = low_bits(i64(tile.rows) - own_row), word = present, total;
    if (present && tile.validity != ALL_VALID) {
        word &= word_at(notes, tile.validity + own_row);
        if (tile.to_validity) clear_bits(tile.to_validity, tile.to_row + own_row, present & ~word);
    }
    valid[threadIdx.x] = word;
    values_before[threadIdx.x] = tile.first_value + sum_before<THREADS>(__popc(word), total);
    __syncthreads();

#pragma unroll 4
    for (u32 group = warp_id(); group * 32 < tile.rows; group += THREADS / WARP) {
        u32 row = group * 32 + lane_id(), position = values_before[group] + __popc(valid[group] & low_bits(lane_id()));
        i128 value = 0;
        if (valid[group] >> lane_id() & 1) {
            if (tile.run_count == 0)
                value = plain_value(tile, tile.values, position);
            else {
                value = position = value_in_runs(tile, runs, position);
                if ((tile.dictionary || tile.conversion == Position) && position >= tile.dictionary_size)
                    atomicMin(fault, tile.chunk), value = 0;
                else if (tile.conversion == Position)
                    value = position + tile.first_entry;
                else if (tile.dictionary)
                    value = plain_value(tile, tile.dictionary, position);
            }
            if (tile.to_bits == 64 && value != i64(value)) atomicMin(fault, tile.chunk);
        }
        u64 to = tile.to_row + row;
        if (tile.to_bits == 1) {
            u32 unset = __ballot_sync(ALL_LANES, row < tile.rows && !(value & 1));
            if (lane_id() == 0) clear_bits(tile.to_values, to, unset);
        } else if (row < tile.rows) {
            if (tile.to_bits == 32)
                reinterpret_cast<u32*>(tile.to_values)[to] = value;
            else if (tile.to_bits == 64)
                reinterpret_cast<u64*>(tile.to_values)[to] = value;
            else if (tile.to_bits == 128)
                reinterpret_cast<i128*>(tile.to_values)[to] = value;
            else if (tile.to_bits == 16)
                reinterpret_cast<u16*>(tile.to_values)[to] = value;
            else
                reinterpret_cast<u8*>(tile.to_values)[to] = value;
        }
    }
}

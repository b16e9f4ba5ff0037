// Copies rows between layouts: into one longer column, and from the device's strings and lists to Arrow's.
#include "list.cuh"
#include "text.cuh"

// The bitmap starts as zeros. Neighbouring warps share a word unless `at` is a multiple of 32.
INLINE void place_bit(u32* bitmap, u64 at, bool bit) {
    u64 word = u64(__ballot_sync(ALL_LANES, bit)) << at % 32;
    if (lane_id() == 0 && u32(word)) atomicOr(bitmap + at / 32, u32(word));
    if (lane_id() == 0 && word >> 32) atomicOr(bitmap + at / 32 + 1, u32(word >> 32));
}

template <class T> INLINE void copy(u64 from, i64 row, u64 to, i64 to_row) {
    reinterpret_cast<T*>(to)[to_row] = reinterpret_cast<const T*>(from)[row];
}

// A dictionary's positions become the strings themselves.
extern "C" __global__ void place_rows(i64 rows, u64 values, const u32* validity, u64 entries, u64 bits, u64 to,
                                      u32* to_validity, i64 first) {
    i64 row = thread_number(), at = first + row;
    bool is_valid = row < rows && bit_at(validity, row);
    if (to_validity) place_bit(to_validity, at, is_valid);
    if (bits == 1) place_bit(reinterpret_cast<u32*>(to), at, is_valid && bit_at(reinterpret_cast<u32*>(values), row));
    if (!is_valid) return;
    if (entries)
        reinterpret_cast<Text*>(to)[at] = text_in(values, entries, row);
    else if (bits == 8)
        copy<u8>(values, row, to, at);
    else if (bits == 16)
        copy<u16>(values, row, to, at);
    else if (bits == 32)
        copy<u32>(values, row, to, at);
    else if (bits == 64)
        copy<u64>(values, row, to, at);
    else if (bits == 128)
        copy<uint4>(values, row, to, at);
}

// Without `views` it only counts the bytes of the long strings. A buffer starts at each 2 GiB of `bytes`.
extern "C" __global__ void pack_texts(i64 rows, u64 values, const u32* validity, u64 entries, i64 first, u64* used,
                                      Text* views, u8* bytes) {
    i64 row = thread_number();
    Text text = row < rows && bit_at(validity, first + row) ? text_in(values, entries, first + row) : Text{};
    u64 own = text.is_long() ? text.length : 0, through = warp_running_sum(own), start = 0;
    if (lane_id() == WARP - 1 && through) start = atomicAdd(used, through);
    start = __shfl_sync(ALL_LANES, start, WARP - 1) + through - own;
    if (!views) return;
    for (u32 lanes = __ballot_sync(ALL_LANES, own); lanes; lanes &= lanes - 1) {
        int lane = __ffs(lanes) - 1;
        const u8* from = reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, text.rest, lane));
        u8* to = bytes + __shfl_sync(ALL_LANES, start, lane);
        for (u32 at = lane_id(), length = __shfl_sync(ALL_LANES, text.length, lane); at < length; at += WARP)
            to[at] = from[at];
    }
    if (own) text.rest = start >> 31 | (start & low_bits(31)) << 32;
    if (row < rows) views[row] = text;
}

extern "C" __global__ void measure_lists(i64 rows, const List* __restrict__ lists, const u32* validity, i64 first,
                                         u32* lengths) {
    i64 row = thread_number();
    if (row < rows) lengths[row] = bit_at(validity, first + row) ? lists[first + row].length : 0;
}

extern "C" __global__ void pack_lists(i64 count, const List* __restrict__ lists, i64 rows,
                                      const u64* __restrict__ starts, u64 bytes_each, u8* elements, u8* flags) {
    i64 at = thread_number();
    if (at >= count) return;
    u32 row = first_not_below(u32(rows), [&](u32 other) INLINED { return starts[other + 1] <= at; }),
        index = at - starts[row];
    List list = lists[row];
    for (u32 byte = 0; byte < bytes_each; byte++)
        elements[at * bytes_each + byte] = reinterpret_cast<const u8*>(list.address)[index * bytes_each + byte];
    flags[at] = list.has(index, bytes_each);
}

// Lists of one number from each of `width` columns, whose values and validity `columns` has the addresses of.
// With `flags`, which says how far on they start, there is a byte for whether each is there.
extern "C" __global__ void interleave(i64 count, const u64* __restrict__ columns, i64 width, i64 bytes_each, u64 flags,
                                      u8* elements, List* lists) {
    i64 at = thread_number(), row = at / width, column = at % width;
    if (at >= count) return;
    if (bytes_each == 4)
        reinterpret_cast<u32*>(elements)[at] = reinterpret_cast<const u32*>(columns[2 * column])[row];
    else
        reinterpret_cast<u64*>(elements)[at] = reinterpret_cast<const u64*>(columns[2 * column])[row];
    if (flags)
        elements[at * bytes_each + 16 * flags] = bit_at(reinterpret_cast<const u32*>(columns[2 * column + 1]), row);
    if (column == 0) lists[row] = {u32(width), u32(flags), u64(elements + at * bytes_each)};
}

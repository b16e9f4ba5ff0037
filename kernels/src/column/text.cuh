// A string on the device. It is Arrow's view, but that a long one has its address in place of a buffer and an offset.
// So strings are values of one width, which filter, join and sort like any other. The view of a NULL may hold anything.
#pragma once
#include "common.cuh"

constexpr u32 SHORT_BYTES = 12;

struct alignas(16) Text {
    u32 length, prefix;
    // The address, or the other eight bytes of a short string, padded with zeros.
    u64 rest;

    INLINE bool is_long() const { return length > SHORT_BYTES; }
    INLINE u8 operator[](u32 at) const {
        return is_long() ? reinterpret_cast<const u8*>(rest)[at] : at < 4 ? prefix >> 8 * at : rest >> 8 * (at - 4);
    }
    // Eight bytes from `at`, which is within the string, with zeros past its end.
    INLINE u64 word(u32 at) const {
        if (!is_long()) return at < 4 ? prefix >> 8 * at | rest << (32 - 8 * at) : rest >> 8 * (at - 4);
        const u64* words = reinterpret_cast<const u64*>((rest + at) / 8 * 8);
        u32 shift = (rest + at) % 8 * 8, left = length - at;
        u64 bytes = words[0] >> shift | words[1] << 1 << (63 - shift);
        return left < 8 ? bytes & ((1ull << 8 * left) - 1) : bytes;
    }
    INLINE Text part(u32 begin, u32 end) const {
        u32 size = end - begin;
        if (size == 0) return {};
        u32 first = u32(word(begin)) & low_bits(8 * min(size, 4u));
        if (size > SHORT_BYTES) return {size, first, rest + begin};
        return {size, first, size > 4 ? word(begin + 4) & ~0ull >> 8 * (SHORT_BYTES - size) : 0};
    }
};

INLINE bool operator==(Text a, Text b) {
    if (a.length != b.length || a.prefix != b.prefix) return false;
    if (a.rest == b.rest || !a.is_long()) return a.rest == b.rest;
    for (u32 at = 4; at < a.length; at += 8)
        if (a.word(at) != b.word(at)) return false;
    return true;
}

// Negative, zero or positive, by the order of the bytes.
INLINE int compare(Text a, Text b) {
    u64 x = a.prefix, y = b.prefix;
    for (u32 at = 4; x == y && at < min(a.length, b.length); at += 8) x = a.word(at), y = b.word(at);
    if (x == y) return (a.length > b.length) - (a.length < b.length);
    int shift = (__ffsll(x ^ y) - 1) / 8 * 8;
    return int(u8(x >> shift)) - int(u8(y >> shift));
}
INLINE bool operator!=(Text a, Text b) { return !(a == b); }
INLINE bool operator<(Text a, Text b) { return compare(a, b) < 0; }
INLINE bool operator<=(Text a, Text b) { return compare(a, b) <= 0; }
INLINE bool operator>(Text a, Text b) { return compare(a, b) > 0; }
INLINE bool operator>=(Text a, Text b) { return compare(a, b) >= 0; }

// A row that is not NULL. With `entries`, the values are positions among them.
INLINE Text text_in(u64 values, u64 entries, u64 row) {
    if (entries) row = __ldg(reinterpret_cast<const u32*>(values) + row), values = entries;
    return bit_cast<Text>(__ldg(reinterpret_cast<const uint4*>(values) + row));
}

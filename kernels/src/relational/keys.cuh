// Hashes and compares rows by columns of any type. All threads take the same branches.
#pragma once
#include "text.cuh"

constexpr u32 NONE = ~0u;
constexpr u64 SIGN = 1ull << 63;

// See keys.rs. A number of 128 bits is two keys.
struct alignas(16) Key {
    u64 values;
    const u32* validity;
    u64 entries;
    u8 bits, stride, is_signed, is_float, is_text, descending, nulls_first, padding;

    INLINE bool is_valid(u64 row) const { return bit_at(validity, row); }
    INLINE Text text(u64 row) const { return text_in(values, entries, row); }
    INLINE u64 raw(u64 row) const {
        u64 at = values + row * stride;
        if (bits == 64) return __ldg(reinterpret_cast<const u64*>(at));
        if (bits == 32) return __ldg(reinterpret_cast<const u32*>(at));
        if (bits == 16) return __ldg(reinterpret_cast<const u16*>(at));
        return bits == 8 ? __ldg(reinterpret_cast<const u8*>(at)) : bit_at(reinterpret_cast<const u32*>(values), row);
    }
    // It ascends as the value does.
    INLINE u64 ordered(u64 row) const {
        u64 value = raw(row), sign = 1ull << (bits - 1);
        return is_float && value & sign ? value ^ (2 * sign - 1) : is_signed ? value ^ sign : value;
    }
    // Negative if row `a` comes first.
    INLINE int order(u64 a, u64 b) const {
        bool has_a = is_valid(a), has_b = is_valid(b);
        if (!has_a || !has_b) return nulls_first ? has_a - has_b : has_b - has_a;
        int sign = is_text ? compare(text(a), text(b)) : (ordered(a) > ordered(b)) - (ordered(a) < ordered(b));
        return descending ? -sign : sign;
    }
};

INLINE u64 mix(u64 state, u64 word) {
    u64 product = (state ^ word) * 0x9e3779b97f4a7c15ull;
    return (product ^ product >> 32) * 0xbf58476d1ce4e5b9ull;
}

// The first word is the number of keys, and the keys start at the third.
struct Keys {
    const u64* words;
    INLINE int count() const { return __ldg(words); }
    INLINE Key operator[](int index) const {
        const uint4* halves = reinterpret_cast<const uint4*>(words) + 1 + 2 * index;
        uint4 both[2] = {__ldg(halves), __ldg(halves + 1)};
        Key key;
        memcpy(&key, both, sizeof(Key));
        return key;
    }

    INLINE u64 hash(u64 row, bool& has_null) const {
        u64 state = 0;
        has_null = false;
        for (int index = 0; index < count(); index++) {
            Key key = (*this)[index];
            if (!key.is_valid(row)) {
                state = mix(state, SIGN), has_null = true;
            } else if (key.is_text) {
                Text text = key.text(row);
                state = mix(state, u64(text.prefix) << 32 | text.length);
                for (u32 at = 4; at < text.length; at += 8) state = mix(state, text.word(at));
            } else {
                state = mix(state, key.raw(row));
            }
        }
        return state;
    }

    // NULL equals NULL.
    INLINE bool equal(u64 row, Keys others, u64 other_row) const {
        for (int index = 0; index < count(); index++) {
            Key own = (*this)[index], other = others[index];
            bool is_valid = own.is_valid(row);
            if (is_valid != other.is_valid(other_row)) return false;
            if (is_valid &&
                (own.is_text ? own.text(row) != other.text(other_row) : own.raw(row) != other.raw(other_row)))
                return false;
        }
        return true;
    }

    INLINE int order(u64 a, u64 b) const {
        for (int index = 0; index < count(); index++)
            if (int sign = (*this)[index].order(a, b)) return sign;
        return 0;
    }
    // Equal rows keep their order.
    INLINE bool is_before(u32 a, u32 b) const {
        int sign = order(a, b);
        return sign ? sign < 0 : a < b;
    }
};

// Rows that come in runs, or all alike, would otherwise queue at one word.
INLINE void set_bit(u32* bitmap, u32 row) {
    if (!(bitmap[row / 32] >> row % 32 & 1)) atomicOr(bitmap + row / 32, 1u << row % 32);
}

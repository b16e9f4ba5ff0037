// SQL's functions of strings. Positions count characters, and the strings are valid UTF-8.
#pragma once
#include "cell.cuh"
#include "text.cuh"

INLINE Text rank(Cell<Text> a) { return a.value; }

// A table holds views, in which a long string has its offset from the table for an address.
INLINE Text text_at(const u64* table, u32 position) {
    Text text = Words{table}.get<Text>(2 * position);
    if (text.is_long()) text.rest += u64(table);
    return text;
}
INLINE Cell<Text> pick_text(Cell<i32> a, const u64* table, u32 count) {
    return from(text_at(table, min(u32(a.value), count - 1)), a);
}
// The keys are in ascending order, and `positions` has where each one was before.
INLINE Cell<i32> category(Cell<Text> a, const u64* keys, const u64* positions, i32 count) {
    i32 low = first_not_below(count, [&](i32 at) INLINED { return text_at(keys, at) < a.value; });
    return from(low < count && text_at(keys, low) == a.value ? i32(positions[low]) : count, a);
}

INLINE u32 character_bytes(u8 first) { return first < 0x80 ? 1 : __clz(~(u32(first) << 24)); }
INLINE u32 previous_character(Text text, u32 at) {
    while ((text[--at] & 0xc0) == 0x80) {
    }
    return at;
}
INLINE u32 character_at(Text text, u32 at) {
    u32 bytes = character_bytes(text[at]), code = bytes == 1 ? text[at] : text[at] & 0x7f >> bytes;
    for (u32 k = 1; k < bytes; k++) code = code << 6 | text[at + k] & 0x3f;
    return code;
}
INLINE u32 skip_characters(Text text, u32 at, i64 count) {
    for (; count > 0 && at < text.length; count--) at += character_bytes(text[at]);
    return at;
}
INLINE i64 characters(Text text) {
    u32 count = text.length;
    for (u32 at = 0; at < text.length; at += 8) {
        u64 bytes = text.word(at);
        count -= __popcll(bytes & ~(bytes << 1) & 0x8080808080808080ull);
    }
    return count;
}

INLINE Cell<Text> substring(Cell<Text> a, Cell<i64> start, Cell<i64> count) {
    i64 first = u64(start.value) - 1,
        end = u64(first) + max(min(count.value, i64(GREATEST<i64>) - max(first, 0ll)), 0ll);
    u32 begin = skip_characters(a.value, 0, first);
    Text part = a.value.part(begin, skip_characters(a.value, begin, max(end, 0ll) - max(first, 0ll)));
    return from(part, from(true, a, start), count, count.value < 0 || start.value == LEAST<i64>);
}
INLINE Cell<Text> substring(Cell<Text> a, Cell<i64> start) {
    u32 begin = skip_characters(a.value, 0, u64(start.value) - 1);
    return from(a.value.part(begin, a.value.length), a, start, start.value == LEAST<i64>);
}
// A negative count is the number of characters to leave out.
template <bool IS_LEFT> INLINE Cell<Text> end_of(Cell<Text> a, Cell<i64> count) {
    i64 all = characters(a.value), kept = count.value < 0 ? max(all + count.value, 0ll) : min(count.value, all);
    u32 cut = skip_characters(a.value, 0, IS_LEFT ? kept : all - kept);
    return from(IS_LEFT ? a.value.part(0, cut) : a.value.part(cut, a.value.length), a, count);
}

template <bool START, bool END> INLINE Cell<Text> trim(Cell<Text> a, Cell<Text> unwanted = literal(Text{1, ' ', 0})) {
    auto is_unwanted = [&](u32 at) INLINED {
        for (u32 other = 0; other < unwanted.value.length; other += character_bytes(unwanted.value[other]))
            if (character_at(unwanted.value, other) == character_at(a.value, at)) return true;
        return false;
    };
    u32 begin = 0, end = a.value.length;
    while (START && begin < end && is_unwanted(begin)) begin += character_bytes(a.value[begin]);
    while (END && begin < end && is_unwanted(previous_character(a.value, end))) end = previous_character(a.value, end);
    return from(a.value.part(begin, end), a, unwanted);
}

INLINE bool has_at(Text text, i64 at, Text part) {
    return at >= 0 && at + part.length <= text.length && text.part(at, at + part.length) == part;
}
// The first byte from `at` on that is `wanted`, or the length.
INLINE u32 find_byte(Text text, u32 at, u8 wanted) {
    constexpr u64 ONES = 0x0101010101010101ull;
    for (; at < text.length; at += 8) {
        u64 others = text.word(at) ^ wanted * ONES, found = (others - ONES) & ~others & ONES << 7;
        if (found) return min(at + (__ffsll(found) - 1) / 8, text.length);
    }
    return text.length;
}
INLINE bool contains(Text text, Text part) {
    for (u32 at = 0; part.length && (at = find_byte(text, at, part[0])) < text.length; at++)
        if (has_at(text, at, part)) return true;
    return part.length == 0;
}

// On a mismatch only the last % needs to take more.
INLINE bool like(Text text, Text pattern) {
    constexpr u32 NO_STAR = ~0u;
    u32 at = 0, next = 0, star = NO_STAR, starred = 0;
    for (;;) {
        if (next < pattern.length) {
            u8 wanted = pattern[next++];
            if (wanted == '%') {
                star = next, starred = at;
                if (next == pattern.length) return true;
                continue;
            }
            bool is_any = wanted == '_', follows_star = next - 1 == star;
            if (wanted == '\\' && next < pattern.length) wanted = pattern[next++];
            if (follows_star && !is_any) at = starred = find_byte(text, at, wanted);
            if (at == text.length) return false;
            if (is_any || text[at] == wanted) {
                at += is_any ? character_bytes(text[at]) : 1;
                continue;
            }
        } else if (at == text.length) {
            return true;
        }
        if (star == NO_STAR || starred == text.length) return false;
        at = starred += character_bytes(text[starred]), next = star;
    }
}

// Where new long strings go. If it is too small they come out empty, and the host runs the kernel again.
struct Arena {
    u64 used, capacity, address;
};

struct TextWriter {
    Text text = {};
    u32 at = 0;
    INLINE TextWriter(Arena* arena, u32 length) {
        u64 start = length > SHORT_BYTES ? atomicAdd(&arena->used, u64(length)) : 0;
        if (length <= SHORT_BYTES)
            text.length = length;
        else if (start + length <= arena->capacity)
            text = {length, 0, arena->address + start};
    }
    INLINE void push(u8 byte) {
        if (at >= text.length) return;
        if (at < 4) text.prefix |= byte << 8 * at;
        if (text.is_long())
            reinterpret_cast<u8*>(text.rest)[at] = byte;
        else if (at >= 4)
            text.rest |= u64(byte) << 8 * (at - 4);
        at++;
    }
};

// NULL counts as empty.
template <class... Parts> INLINE Cell<Text> concatenate(Arena* arena, Parts... parts) {
    u64 length = ((parts.valid ? u64(parts.value.length) : 0) + ...);
    bool is_too_long = length > GREATEST<i32>;
    TextWriter writer(arena, is_too_long ? 0 : length);
    auto append = [&](Cell<Text> part) INLINED {
        for (u32 at = 0; part.valid && at < part.value.length && writer.text.length; at++) writer.push(part.value[at]);
    };
    (append(parts), ...);
    return {writer.text, true, (is_too_long || ... || parts.fault)};
}

// See `case_table` in strings.rs.
struct CaseTable {
    const u64* entries;
    i32 words;
    static constexpr u64 IS_CASED = 1ull << 32, IS_IGNORED = 1ull << 33;

    // The entry's two words, or zeros.
    INLINE ulonglong2 operator[](u32 code) const {
        i32 low = first_not_below(words / 2, [&](i32 at) INLINED { return u32(entries[2 * at]) < code; });
        if (low == words / 2 || u32(entries[2 * low]) != code) return {};
        return {entries[2 * low], entries[2 * low + 1]};
    }
    INLINE bool ends_word(Text text, u32 sigma) const {
        u64 before = IS_IGNORED, after = IS_IGNORED;
        for (u32 at = sigma; at > 0 && before & IS_IGNORED;)
            before = (*this)[character_at(text, at = previous_character(text, at))].x;
        for (u32 at = sigma + 2; at < text.length && after & IS_IGNORED; at += character_bytes(text[at]))
            after = (*this)[character_at(text, at)].x;
        return before & IS_CASED && !(after & IS_CASED);
    }
    template <bool UPPER, class Push> INLINE void convert(Text text, Push push) const {
        constexpr u32 SIGMA = 0x3a3, FINAL_SIGMA_BYTES = 0x82cf;
        for (u32 at = 0, size; at < text.length; at += size) {
            u8 first = text[at];
            size = character_bytes(first);
            if (size == 1) {
                push(u8(first - (UPPER ? 'a' : 'A')) < 26 ? first ^ 0x20 : first);
                continue;
            }
            u32 code = character_at(text, at);
            u64 bytes = !UPPER && code == SIGMA && ends_word(text, at) ? FINAL_SIGMA_BYTES : (*this)[code].y;
            for (bytes = bytes ? bytes : u32(text.word(at)) & low_bits(8 * size); bytes; bytes >>= 8) push(bytes);
        }
    }
};

template <bool UPPER> INLINE Cell<Text> change_case(Cell<Text> a, Arena* arena, CaseTable table) {
    u32 length = 0;
    table.convert<UPPER>(a.value, [&](u8) INLINED { length++; });
    TextWriter writer(arena, length);
    table.convert<UPPER>(a.value, [&](u8 byte) INLINED { writer.push(byte); });
    return from(writer.text, a);
}

template <class T> INLINE Cell<Text> digits_of(Cell<T> a, Arena* arena) {
    u64 size = a.value < 0 ? 0 - u64(a.value) : a.value, power = 1;
    u32 length = 1 + (a.value < 0);
    for (; size / power >= 10; power *= 10) length++;
    TextWriter writer(arena, length);
    if (a.value < 0) writer.push('-');
    for (; power; power /= 10) writer.push('0' + size / power % 10);
    return from(writer.text, a);
}

// The twin of text/mod.rs. A thread takes a row. It writes a word for each term into room that a first trip
// has counted, sorts those there, and turns each run of equal ones into an entry in place.
#include "list.cuh"
#include "text.cuh"

constexpr u32 CAPITAL_SIGMA = 0x3a3, FINAL_SIGMA = 0x3c2;
constexpr u64 NO_INDEX = ~0ull;
constexpr int PROBES = 128;

struct Fnv {
    u64 hash = 0xcbf29ce484222325ull;
    u32 length = 0;
    INLINE void add(u8 byte) { hash = (hash ^ byte) * 0x100000001b3ull, length++; }
};

struct Murmur {
    u32 state = 0, tail = 0, length = 0;
    static INLINE u32 rotated(u32 x, int by) { return x << by | x >> (32 - by); }
    INLINE u32 with_tail() const { return state ^ rotated(tail * 0xcc9e2d51, 15) * 0x1b873593; }
    INLINE void add(u8 byte) {
        tail |= u32(byte) << length++ % 4 * 8;
        if (length % 4 == 0) state = rotated(with_tail(), 13) * 5 + 0xe6546b64, tail = 0;
    }
    INLINE i32 hash() const {
        u32 x = with_tail() ^ length;
        x = (x ^ x >> 16) * 0x85ebca6b;
        x = (x ^ x >> 13) * 0xc2b2ae35;
        return x ^ x >> 16;
    }
};

struct Speller {
    u8* to;
    INLINE void add(u8 byte) { *to++ = byte; }
};

struct Letters {
    i32 first, last, to_lower;
};

struct Reader {
    u64 values;
    const u32* validity;
    u64 entries;
    const Letters* letters;
    u64 letter_runs, lowercase;
    const u64* stop_words;
    u64 stop_count;
    u32 fewest, most;

    INLINE Text text(i64 row) const { return bit_at(validity, row) ? text_in(values, entries, row) : Text{}; }

    // Moves past a character. Returns 0 unless it belongs in a word; else it, and it in the case to be used.
    INLINE uint2 take(const Text& text, u32& at) const {
        u32 code = text[at++];
        if (code < 0x80) {
            bool is_letter = (code | 32) - 'a' < 26;
            if (!is_letter && code - '0' > 9 && code != '_') return {0, 0};
            return {code, is_letter && lowercase ? code | 32 : code};
        }
        int more = code < 0xe0 ? 1 : code < 0xf0 ? 2 : 3;
        for (code &= 0x3f >> more; more && at < text.length; more--) code = code << 6 | (text[at++] & 0x3f);
        u32 run = first_not_below(u32(letter_runs), [&](u32 run) INLINED { return u32(letters[run].last) < code; });
        if (run == letter_runs || u32(letters[run].first) > code) return {0, 0};
        return {code, lowercase ? code + letters[run].to_lower : code};
    }

    template <class Sink> INLINE void spell(const Text& text, u32 at, u32 end, Sink& sink) const {
        while (at < end) {
            uint2 letter = take(text, at);
            u32 code = letter.x == CAPITAL_SIGMA && at == end && lowercase ? FINAL_SIGMA : letter.y;
            int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
            sink.add(more ? 0xff80 >> more | code >> 6 * more : code);
            while (more--) sink.add(0x80 | (code >> 6 * more & 0x3f));
        }
    }

    // Finds the first word after `end`.
    INLINE bool next_word(const Text& text, u32& begin, u32& end) const {
        for (u32 at = end; at < text.length;) {
            u32 count = 0;
            for (begin = end = at; at < text.length && take(text, at).x; count++) end = at;
            if (count < 2) continue;
            if (stop_count == 0) return true;
            Fnv word;
            spell(text, begin, end, word);
            u32 place = first_not_below(u32(stop_count), [&](u32 at) INLINED { return stop_words[at] < word.hash; });
            if (place == stop_count || stop_words[place] != word.hash) return true;
        }
        return false;
    }

    // Feeds the words from this one on to `state`, for as long as sink(state, words) says after each.
    template <class State, class Sink>
    INLINE void extend(const Text& text, u32 begin, u32 end, State state, Sink sink) const {
        for (u32 words = 1;; words++) {
            spell(text, begin, end, state);
            if (!sink(state, words) || !next_word(text, begin, end)) return;
            state.add(' ');
        }
    }

    // Calls sink(state, where the term begins) for each term.
    template <class State, class Sink> INLINE void each_term(const Text& text, Sink sink) const {
        for (u32 begin, end = 0; next_word(text, begin, end);)
            extend(text, begin, end, State(), [&](const State& state, u32 words) INLINED {
                if (words >= fewest) sink(state, begin);
                return words < most;
            });
    }
};

// A heap sort, which needs no room.
INLINE void sort(u64* words, u32 count) {
    for (u32 first = count / 2, end = count; end > 1;) {
        u64 word = words[first ? --first : --end];
        u32 at = first;
        if (end < count) words[end] = words[0];
        for (u32 child; (child = 2 * at + 1) < end; at = child) {
            child += child + 1 < end && words[child + 1] > words[child];
            if (words[child] <= word) break;
            words[at] = words[child];
        }
        words[at] = word;
    }
}

INLINE u64 first_slot(u64 hash, u64 slots) { return hash * 0x9e3779b97f4a7c15ull >> 32 & (slots - 1); }

extern "C" __global__ void count_terms(i64 rows, const Reader* shared, u32* counts) {
    if (thread_number() >= rows) return;
    Reader reader = *shared;
    Text text = reader.text(thread_number());
    u32 words = 0, terms = 0;
    for (u32 begin, end = 0; reader.next_word(text, begin, end);) words++;
    for (u32 length = reader.fewest; length <= min(reader.most, words); length++) terms += words - length + 1;
    counts[thread_number()] = terms;
}

// A hash of 0 marks a free slot. Whoever takes one says where the term can be read.
struct Slot {
    u64 hash;
    u32 row, begin;
    u64 times;
    u32 rows, length;
};

extern "C" __global__ void gather_terms(i64 rows, const Reader* shared, const u64* starts, u64* room, Slot* table,
                                        u64 slots, u32* lengths, u32* is_full) {
    i64 row = thread_number();
    if (row >= rows) return;
    Reader reader = *shared;
    u64* found = room + starts[row];
    u32 count = 0;
    reader.each_term<Fnv>(reader.text(row), [&](const Fnv& term, u32 begin) INLINED {
        u64 slot = first_slot(term.hash, slots), hash = term.hash + !term.hash;
        for (int probe = 0; probe < PROBES && !*static_cast<volatile u32*>(is_full);
             probe++, slot = (slot + 1) & (slots - 1)) {
            u64 holder = *static_cast<volatile u64*>(&table[slot].hash);
            if (holder == 0 && (holder = atomicCAS(&table[slot].hash, 0ull, hash)) == 0)
                table[slot].row = row, table[slot].begin = begin, table[slot].length = lengths[slot] = term.length;
            if (holder != 0 && holder != hash) continue;
            found[count++] = slot;
            return;
        }
        atomicMax(is_full, 1u);
    });
    sort(found, count);
    for (u32 first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && found[end] == found[first];) end++;
        atomicAdd(&table[found[first]].times, u64(end - first));
        atomicAdd(&table[found[first]].rows, 1u);
    }
}

extern "C" __global__ void spell_terms(i64 slots, const Reader* shared, const Slot* table, const u64* starts,
                                       u8* spelled) {
    if (thread_number() >= slots || table[thread_number()].hash == 0) return;
    Reader reader = *shared;
    Slot slot = table[thread_number()];
    Text text = reader.text(slot.row);
    u32 begin, end = slot.begin;
    u8* to = spelled + starts[thread_number()];
    reader.next_word(text, begin, end);
    reader.extend(text, begin, end, Speller{to},
                  [&](const Speller& speller, u32) INLINED { return speller.to < to + slot.length; });
}

enum Frequency { Count, Presence, Logarithm };
enum Norm { None, L1, L2 };

// Without a table, `size` is the width to hash into. A code is twice the index, plus 1 for a term that counts down.
extern "C" __global__ void encode_terms(i64 rows, const Reader* shared, const u64* starts, u64* room,
                                        const ulonglong2* __restrict__ table, u64 size, u64 is_signed, u64 frequency,
                                        const f64* __restrict__ weights, u64 norm, List* lists) {
    i64 row = thread_number();
    if (row >= rows) return;
    Reader reader = *shared;
    u64* codes = room + starts[row];
    u32 count = 0;
    if (table)
        reader.each_term<Fnv>(reader.text(row), [&](const Fnv& term, u32) INLINED {
            u64 slot = first_slot(term.hash, size);
            while (table[slot].y != NO_INDEX && table[slot].x != term.hash) slot = (slot + 1) & (size - 1);
            if (table[slot].y != NO_INDEX) codes[count++] = 2 * table[slot].y;
        });
    else
        reader.each_term<Murmur>(reader.text(row), [&](const Murmur& term, u32) INLINED {
            i32 hash = term.hash();
            codes[count++] = (hash < 0 ? 0 - u32(hash) : u32(hash)) % u32(size) * 2ull + (is_signed && hash < 0);
        });
    sort(codes, count);

    auto each_index = [&](auto sink) INLINED {
        for (u32 at = 0; at < count;) {
            u32 index = codes[at] / 2;
            f64 times = 0;
            for (; at < count && codes[at] / 2 == index; at++) times += codes[at] % 2 ? -1 : 1;
            sink(index, (frequency == Count      ? times
                         : frequency == Presence ? 1
                                                 : 1 + log(times)) *
                            (weights ? weights[index] : 1));
        }
    };
    f64 total = 0;
    if (norm != None) each_index([&](u32, f64 value) INLINED { total += norm == L1 ? fabs(value) : value * value; });
    total = total == 0 ? 1 : norm == L2 ? sqrt(total) : total;
    u32 length = 0;
    each_index([&](u32 index, f64 value)
                   INLINED { codes[length++] = bit_cast<u64>(Entry{index, f32(value / total)}); });
    lists[row] = {length, 0, u64(codes)};
}

// Feeds a row program's outputs to a hand-written kernel, so that they are never written to memory.
//
// Outputs that differ only in their columns and numbers share a Shape, which "generated.cuh" defines.
// Each output is an entry of words: its position, then its addresses and numbers. Entries are stored
// shape after shape, so a run of like columns is a loop, and the code does not depend on their count.
// A thread loads four consecutive rows in one access, and several such loads before it uses any.
#pragma once
#include "curves.cuh"
#include "decimals.cuh"
#include "lists.cuh"
#include "special.cuh"
#include "strings.cuh"
#include "times.cuh"

// A thread's four rows. Past the end it reads row 0 instead, so that warps stay together. A kernel that
// will come to the rows `ahead` of these can have them brought into cache now.
struct Rows {
    i64 first;
    u32 live, ahead;
    INLINE Rows(i64 row, i64 end, u32 ahead = 0)
        : first(row < end ? row : 0), live(low_bits(min(end - row, 4ll))), ahead(row + ahead < end ? ahead : 0) {}
    INLINE bool has(int i) const { return live >> i & 1; }
    // Only those of the rows whose bit is set.
    INLINE Rows among(const u32* mask) const {
        Rows kept = *this;
        if (mask) kept.live &= __ldg(mask + first / 32) >> first % 32;
        if (mask && !kept.live) kept.first = 0;
        return kept;
    }
};

// Four rows of a column.
template <class T> struct Loaded {
    Quad<T> values;
    u32 valid;
    INLINE Cell<T> operator[](int i) const { return {values.at[i], bool(valid >> i & 1), false}; }
};

INLINE u32 load_nibble(u64 bitmap, i64 row) {
    return __ldg(reinterpret_cast<const u32*>(bitmap) + row / 32) >> row % 32;
}

template <class T> INLINE Loaded<T> load_column(u64 address, Rows rows) {
    const T* first = reinterpret_cast<const T*>(address) + rows.first;
    if (!same<T, bool> && rows.ahead) prefetch(first + rows.ahead);
    Quad<T> values;
    if constexpr (same<T, bool>) {
        u32 bits = load_nibble(address, rows.first);
        values = {bool(bits & 1), bool(bits & 2), bool(bits & 4), bool(bits & 8)};
    } else if constexpr (sizeof(T) == 1)
        values = bit_cast<Quad<T>>(__ldg(reinterpret_cast<const u32*>(first)));
    else if constexpr (sizeof(T) == 2)
        values = bit_cast<Quad<T>>(__ldg(reinterpret_cast<const uint2*>(first)));
    else if constexpr (sizeof(T) == 4)
        values = bit_cast<Quad<T>>(__ldg(reinterpret_cast<const uint4*>(first)));
    else if constexpr (sizeof(T) == 16) {
#pragma unroll
        for (int i = 0; i < 4; i++) values.at[i] = bit_cast<T>(__ldg(reinterpret_cast<const uint4*>(first) + i));
    } else {
        const ulonglong2* halves = reinterpret_cast<const ulonglong2*>(first);
        ulonglong2 low = __ldg(halves), high = __ldg(halves + 1);
        values = {bit_cast<T>(low.x), bit_cast<T>(low.y), bit_cast<T>(high.x), bit_cast<T>(high.y)};
    }
    return {values, 15};
}
template <class T> INLINE Loaded<T> load_column(u64 address, u64 validity, Rows rows) {
    return {load_column<T>(address, rows).values, load_nibble(validity, rows.first)};
}

// A string that is NULL or not live is empty, since its view may point anywhere.
template <bool HAS_ENTRIES> INLINE Loaded<Text> load_texts(u64 address, u64 entries, u32 valid, Rows rows) {
    Loaded<Text> texts = {{}, valid};
    Quad<u32> positions;
    if (HAS_ENTRIES) positions = load_column<u32>(address, rows).values;
#pragma unroll
    for (int i = 0; i < 4; i++)
        if ((valid & rows.live) >> i & 1)
            texts.values.at[i] =
                HAS_ENTRIES ? text_in(entries, 0, positions.at[i]) : text_in(address, 0, rows.first + i);
    return texts;
}

INLINE Loaded<List> load_lists(u64 address, u32 valid, Rows rows) {
    Loaded<List> lists = {load_column<List>(address, rows).values, valid};
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (!((valid & rows.live) >> i & 1)) lists.values.at[i] = {};
    return lists;
}

// Defines Real, SHAPES, each Shape, for_each_shape, and the settings of the including kernel.
#include "generated.cuh"

// Some of the outputs. Word 0 of the program is the first row with a fault; then come the panels' offsets.
struct Panel {
    u64* program;
    Words header;
    INLINE Panel(u64* program, int index) : program(program), header{program + __ldg(program + 1 + index)} {}
    INLINE int first_entry(int shape) const { return header[shape]; }
    INLINE int entries() const { return header[SHAPES]; }
    template <class Shape> INLINE Words entry(int shape, int index) const {
        return {header.at + int(header[SHAPES + 1 + shape]) + index * Shape::WORDS};
    }
    // Which of the panel's outputs an entry is.
    INLINE int position(int entry) const {
        int found = 0;
        for_each_shape([&](auto kind, int shape) INLINED {
            if (entry >= first_entry(shape) && entry < first_entry(shape + 1))
                found = this->entry<decltype(kind)>(shape, entry - first_entry(shape))[0];
        });
        return found;
    }
    INLINE void report(Rows rows, u32 faults) const {
        if (faults & rows.live) atomicMin(program, u64(rows.first + __ffs(faults & rows.live) - 1));
    }
};

template <class T, class Value> INLINE T or_nan(Cell<Value> cell) {
    return cell.valid ? T(cell.value) : not_a_number<T>();
}

// Calls sink(position, values) for the entries `first`, `first + STRIDE`, ... NULL arrives as NaN, and
// rows that are not live hold anything.
template <int STRIDE, class Sink> INLINE void read_across(Panel panel, int first, Rows rows, Sink sink) {
    u32 faults = 0;
    for_each_shape([&](auto kind, int shape) INLINED {
        typedef decltype(kind) Shape;
        constexpr int DEPTH = Shape::MANY ? Shape::DEPTH : 1;
        int start = panel.first_entry(shape), count = panel.first_entry(shape + 1) - start;
        Words base = panel.entry<Shape>(shape, 0);
#pragma unroll 1
        for (int index = (first + STRIDE - start % STRIDE) % STRIDE; index < count; index += DEPTH * STRIDE) {
            typename Shape::Inputs inputs[DEPTH];
#pragma unroll
            for (int k = 0; k < DEPTH; k++)
                if (index + k * STRIDE < count)
                    inputs[k] = Shape::load({base.at + (index + k * STRIDE) * Shape::WORDS}, rows);
#pragma unroll
            for (int k = 0; k < DEPTH; k++) {
                if (index + k * STRIDE >= count) break;
                Words words = {base.at + (index + k * STRIDE) * Shape::WORDS};
                Quad<Real> values;
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    auto cell = Shape::evaluate(words, inputs[k], i);
                    values.at[i] = or_nan<Real>(cell);
                    if (cell.fault) faults |= 1 << i;
                }
                sink(int(words[0]), values);
            }
        }
    });
    panel.report(rows, faults);
}

// The whole block calls sink(position, rows, cells) for one entry over the rows from `begin` to `end`.
// Those that a `mask` leaves out are not live.
template <int THREADS, class Sink>
INLINE void read_down(Panel panel, int entry, i64 begin, i64 end, Sink sink, const u32* mask = nullptr) {
    for_each_shape([&](auto kind, int shape) INLINED {
        typedef decltype(kind) Shape;
        if (entry < panel.first_entry(shape) || entry >= panel.first_entry(shape + 1)) return;
        Words words = panel.entry<Shape>(shape, entry - panel.first_entry(shape));
#pragma unroll 1
        for (i64 row = begin; row < end; row += Shape::DEPTH * THREADS * 4) {
            auto rows_at = [&](int k) INLINED { return Rows(row + (k * THREADS + threadIdx.x) * 4, end).among(mask); };
            typename Shape::Inputs inputs[Shape::DEPTH];
#pragma unroll
            for (int k = 0; k < Shape::DEPTH; k++) inputs[k] = Shape::load(words, rows_at(k));
#pragma unroll
            for (int k = 0; k < Shape::DEPTH; k++) {
                decltype(Shape::evaluate(words, inputs[k], 0)) cells[4];
                u32 faults = 0;
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    cells[i] = Shape::evaluate(words, inputs[k], i);
                    if (cells[i].fault) faults |= 1 << i;
                }
                panel.report(rows_at(k), faults);
                sink(int(words[0]), rows_at(k), cells);
            }
        }
    });
}

// Folds each row's frame, of any length, from a tree of partial results over FAN, FAN², ... rows. Nothing is
// ever subtracted, so a huge value that has left the frame leaves no trace, and the order of the sums is fixed.
//
// Settings: MODE.
#include "keys.cuh"

enum Mode { Integers, Floats, First };
#include "generated.cuh"

constexpr u32 FAN = 8;

template <Mode> struct Value {
    i128 sum;
};
template <> struct Value<Floats> {
    f64 sum;
};
// The row whose key comes first.
template <> struct Value<First> {
    u32 sum;
};

struct Partial {
    decltype(Value<MODE>::sum) value;
    u32 count;

    static INLINE Partial of(Keys keys, Key key, u32 row) {
        if (!key.is_valid(row)) return {};
        if (MODE == First) return {decltype(value)(row), 1};
        if (MODE == Floats) return {decltype(value)(bit_cast<f64>(key.raw(row))), 1};
        i128 high = key.is_signed ? i128(i64(key.raw(row))) : key.raw(row);
        return {decltype(value)(key.stride == 16 ? i128(u128(high) << 64 | keys[1].raw(row)) : high), 1};
    }
    INLINE void add(Keys keys, Partial other) {
        if (MODE == Floats) value += other.value;
        if (MODE == Integers) value = u128(value) + u128(other.value);
        if (MODE == First && other.count && (!count || keys.order(other.value, value) < 0)) value = other.value;
        count += other.count;
    }
};

// Without `below`, it is the first level, over the rows.
extern "C" __global__ void fold_level(i64 count, Keys keys, const Partial* __restrict__ below, Partial* level) {
    i64 at = thread_number();
    if (at >= count) return;
    Key key = keys[0];
    Partial all = {};
    for (u32 k = at * FAN; k < (at + 1) * FAN; k++) all.add(keys, below ? below[k] : Partial::of(keys, key, k));
    level[at] = all;
}

// `levels` lie one after another, each with the whole groups of the one before. `bytes` is the width of a result.
extern "C" __global__ void fold_frames(i64 rows, Keys keys, const Partial* __restrict__ levels,
                                       const uint2* __restrict__ frames, u64 bytes, void* values, u32* validity,
                                       i64* counts) {
    i64 row = thread_number();
    Key key = keys[0];
    Partial all = {};
    uint2 frame = row < rows ? frames[row] : uint2{};
    auto take_ends = [&](auto item) INLINED {
        for (; frame.x < frame.y && frame.x % FAN; frame.x++) all.add(keys, item(frame.x));
        for (; frame.x < frame.y && frame.y % FAN; frame.y--) all.add(keys, item(frame.y - 1));
        frame.x /= FAN, frame.y /= FAN;
    };
    take_ends([&](u32 at) INLINED { return Partial::of(keys, key, at); });
    for (u32 size = rows / FAN; frame.x < frame.y; levels += size, size /= FAN)
        take_ends([&](u32 at) INLINED { return levels[at]; });
    store_bit(validity, row, rows, all.count);
    if (row >= rows) return;
    counts[row] = all.count;
    if (MODE == Integers && bytes == 8)
        static_cast<i64*>(values)[row] = all.value;
    else
        static_cast<decltype(all.value)*>(values)[row] = all.value;
}

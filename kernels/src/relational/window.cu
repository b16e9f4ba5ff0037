// Where each row stands in its partition and among its peers. The rows are sorted.
#include "keys.cuh"

// Stretches of rows, by where each starts.
struct Runs {
    const u32* starts;
    u64 count;
    INLINE u32 number(u32 row) const {
        return first_not_below(u32(count) - 1, [&](u32 at) INLINED { return __ldg(starts + at + 1) <= row; });
    }
    INLINE uint2 around(u32 row, u32 rows) const {
        u32 own = number(row);
        return {starts[own], own + 1 < count ? starts[own + 1] : rows};
    }
};

// Which rows differ from the one before.
extern "C" __global__ void mark_starts(i64 rows, Keys keys, u32* marks) {
    i64 row = thread_number();
    store_bit(marks, row, rows, row == 0 || (row < rows && !keys.equal(row, keys, row - 1)));
}

enum Numbering { RowNumber, Rank, DenseRank };

extern "C" __global__ void number_rows(i64 rows, const Runs* __restrict__ runs, u64 numbering, u64* numbers) {
    i64 row = thread_number();
    if (row >= rows) return;
    Runs peers = runs[1];
    u32 begin = runs[0].around(row, rows).x;
    numbers[row] = 1 + (numbering == DenseRank ? peers.number(row) - peers.number(begin)
                                               : (numbering == Rank ? peers.around(row, rows).x : row) - begin);
}

// The row that is `offset` on in the partition, or NULL.
extern "C" __global__ void shift_rows(i64 rows, const Runs* __restrict__ runs, i64 offset, u32* others, u32* validity) {
    i64 row = thread_number();
    uint2 partition = row < rows ? runs[0].around(row, rows) : uint2{};
    if (row < rows) others[row] = row + offset;
    store_bit(validity, row, rows, row + offset >= partition.x && row + offset < partition.y);
}

// See `Bound` in window.rs.
enum Unit { Rows, Peers, Values };

// The first row of a frame, or with IS_END the one after its last.
template <bool IS_END>
INLINE u32 bound(u32 row, u32 rows, uint2 partition, Runs peers, Keys order, u64 unit, i64 offset) {
    if (unit == Rows) return min(max(row + offset + IS_END, i64(partition.x)), i64(partition.y));
    if (unit == Peers || !order[0].is_valid(row)) return IS_END ? peers.around(row, rows).y : peers.around(row, rows).x;
    Key key = order[0];
    auto place = [&](u32 other)
                     INLINED { return key.descending ? -i128(key.ordered(other)) : i128(key.ordered(other)); };
    i128 limit = place(row) + offset + IS_END;
    return partition.x + first_not_below(partition.y - partition.x, [&](u32 at) INLINED {
               return key.is_valid(partition.x + at) ? place(partition.x + at) < limit : bool(key.nulls_first);
           });
}

extern "C" __global__ void find_frames(i64 rows, const Runs* __restrict__ runs, Keys order, u64 start_unit, i64 start,
                                       u64 end_unit, i64 end, uint2* frames) {
    i64 row = thread_number();
    if (row >= rows) return;
    uint2 partition = runs[0].around(row, rows);
    frames[row] = {bound<false>(row, rows, partition, runs[1], order, start_unit, start),
                   bound<true>(row, rows, partition, runs[1], order, end_unit, end)};
}

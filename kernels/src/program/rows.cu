// Writes a row program's outputs as columns. Neighbouring blocks take the same rows of different
// outputs, so a column that several outputs read comes from memory once.
#include "loader.cuh"

constexpr int THREADS = 256;
constexpr i64 BLOCK_ROWS = 4096;

// Eight lanes hold the four bits each that make one word.
INLINE void store_nibble(u64 bitmap, Rows rows, u32 nibble) {
    u32 word = (nibble & rows.live) << lane_id() % 8 * 4;
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) word |= __shfl_xor_sync(ALL_LANES, word, distance);
    if (rows.live && lane_id() % 8 == 0) reinterpret_cast<u32*>(bitmap)[rows.first / 32] = word;
}

// `columns` has the addresses of each output's values and validity.
extern "C" __global__ void __launch_bounds__(THREADS)
    write_rows(u64* program, i64 rows, const u64* __restrict__ columns) {
    Panel panel(program, 0);
    i64 begin = blockIdx.x / panel.entries() * BLOCK_ROWS, end = min(begin + BLOCK_ROWS, rows);
    read_down<THREADS>(
        panel, blockIdx.x % panel.entries(), begin, end, [&](int output, Rows rows, const auto& cells) INLINED {
            typedef decltype(cells[0].value) T;
            u64 values = columns[2 * output], validity = columns[2 * output + 1];
            if constexpr (same<T, bool>)
                store_nibble(values, rows,
                             cells[0].value | cells[1].value << 1 | cells[2].value << 2 | cells[3].value << 3);
            else if (rows.live)
                reinterpret_cast<Quad<T>*>(values)[rows.first / 4] = {cells[0].value, cells[1].value, cells[2].value,
                                                                      cells[3].value};
            if (validity)
                store_nibble(validity, rows,
                             cells[0].valid | cells[1].valid << 1 | cells[2].valid << 2 | cells[3].valid << 3);
        });
}

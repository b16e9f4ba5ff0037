// Counts keys in a small hash table in shared memory, which takes the contention of the usual few
// labels, and spills into one in global memory. Counts are integers, so the order does not matter.
#include "loader.cuh"

constexpr int THREADS = 256;
constexpr i64 BLOCK_ROWS = 16384;
constexpr int SHARED_SLOTS = 512;
constexpr int SHARED_PROBES = 4;
constexpr int GLOBAL_PROBES = 256;
// Keys are stored XOR this, so that a zeroed table is empty. This key itself has a counter.
constexpr u64 EMPTY_KEY = 1ull << 63;

struct Slot {
    u64 key, count;
};

struct Table {
    u64 too_small, nulls, empty_keys, unused;
    Slot slots[1];
};

INLINE u64 hash(u64 key) {
    key = (key ^ key >> 32) * 0x9e3779b97f4a7c15ull;
    return key ^ key >> 29;
}

// Whether the slot is this key's, or has just become so.
INLINE bool claim(u64* slot, u64 key) {
    u64 holder = *static_cast<volatile u64*>(slot);
    if (holder == 0) holder = atomicCAS(slot, 0ull, key);
    return holder == 0 || holder == key;
}

__noinline__ void add_globally(Table* table, u64 slots, u64 key, u64 count) {
    if (*static_cast<volatile u64*>(&table->too_small)) return;
    for (int probe = 0; probe < GLOBAL_PROBES; probe++) {
        Slot* slot = table->slots + ((hash(key) + probe) & (slots - 1));
        if (claim(&slot->key, key)) {
            atomicAdd(&slot->count, count);
            return;
        }
    }
    atomicMax(&table->too_small, 1ull);
}

extern "C" __global__ void __launch_bounds__(THREADS) count_keys(u64* program, i64 rows, Table* table, u64 slots) {
    __shared__ u64 keys[SHARED_SLOTS];
    __shared__ u32 counts[SHARED_SLOTS];
    for (int slot = threadIdx.x; slot < SHARED_SLOTS; slot += THREADS) keys[slot] = counts[slot] = 0;
    __syncthreads();

    u32 nulls = 0, empty_keys = 0;
    auto add = [&](u64 key) INLINED {
#pragma unroll 1
        for (int probe = 0; probe < SHARED_PROBES; probe++) {
            int slot = (hash(key) + probe) % SHARED_SLOTS;
            if (claim(keys + slot, key)) {
                atomicAdd(counts + slot, 1u);
                return;
            }
        }
        add_globally(table, slots, key, 1);
    };
    i64 begin = blockIdx.x * BLOCK_ROWS;
    read_down<THREADS>(Panel(program, 0), 0, begin, min(begin + BLOCK_ROWS, rows),
                       [&](int, Rows rows, const auto& cells) INLINED {
#pragma unroll
                           for (int i = 0; i < 4; i++) {
                               if (!rows.has(i)) continue;
                               if (!cells[i].valid)
                                   nulls++;
                               else if (u64(cells[i].value) == EMPTY_KEY)
                                   empty_keys++;
                               else
                                   add(cells[i].value ^ EMPTY_KEY);
                           }
                       });

    __syncthreads();
    for (int slot = threadIdx.x; slot < SHARED_SLOTS; slot += THREADS)
        if (counts[slot]) add_globally(table, slots, keys[slot], counts[slot]);
    nulls = warp_sum(nulls), empty_keys = warp_sum(empty_keys);
    if (lane_id() == 0 && nulls) atomicAdd(&table->nulls, u64(nulls));
    if (lane_id() == 0 && empty_keys) atomicAdd(&table->empty_keys, u64(empty_keys));
}

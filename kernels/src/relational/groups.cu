// A hash table whose slots hold the first row of each distinct key. The keys stay in their columns. One integer key
// of a small range is its own slot, so that nothing is compared, and sorted keys read the table in order.
#include "keys.cuh"

struct Table {
    u32* slots;
    u64 capacity, is_direct, least;

    // NONE for a key outside the range of a direct table, whose last slot is for NULL.
    INLINE u32 first_slot(Keys keys, u64 row, bool& has_null) const {
        if (!is_direct) return __umul64hi(keys.hash(row, has_null), capacity);
        Key key = keys[0];
        has_null = !key.is_valid(row);
        u64 offset = key.ordered(row) - least;
        return has_null ? capacity - 1 : offset < capacity - 1 ? offset : NONE;
    }
    INLINE u32 after(u32 slot) const { return slot + 1 == capacity ? 0 : slot + 1; }
};

// Notes each row's slot, or NONE for one that is left out. A stale read of a slot is harmless: it is either
// empty, which the atomic corrects, or holds a row with the same key as now.
extern "C" __global__ void insert(i64 rows, u32* slots, u64 capacity, u64 is_direct, u64 least, Keys keys,
                                  const u32* mask, u64 nulls_match, u32* places, u32* has_repeats) {
    Table table = {slots, capacity, is_direct, least};
    i64 row = thread_number();
    if (row >= rows) return;
    bool has_null;
    u32 slot = bit_at(mask, row) ? table.first_slot(keys, row, has_null) : NONE;
    for (slot = slot == NONE || (has_null && !nulls_match) ? NONE : slot; slot != NONE; slot = table.after(slot)) {
        u32 first = slots[slot];
        if (first == NONE && (first = atomicCAS(slots + slot, NONE, u32(row))) == NONE) break;
        if (!is_direct && !keys.equal(row, keys, first)) continue;
        if (row < first) atomicMin(slots + slot, u32(row));
        if (!*has_repeats) *has_repeats = 1;
        break;
    }
    places[row] = slot;
}

// For each row, the first row of the table that has its key, or else NULL.
extern "C" __global__ void find(i64 rows, u32* slots, u64 capacity, u64 is_direct, u64 least, Keys table_keys,
                                Keys keys, u64 nulls_match, u32* matches, u32* validity) {
    Table table = {slots, capacity, is_direct, least};
    i64 row = thread_number();
    bool has_null;
    u32 slot = row < rows ? table.first_slot(keys, row, has_null) : NONE, first = NONE;
    if (slot != NONE && (nulls_match || !has_null))
        while ((first = __ldg(slots + slot)) != NONE && !is_direct && !keys.equal(row, table_keys, first))
            slot = table.after(slot);
    if (row < rows) matches[row] = first;
    store_bit(validity, row, rows, first != NONE);
}

// Replaces each row's slot by what the slot holds. A row that was left out gets 0, and NULL.
extern "C" __global__ void read_slots(i64 rows, const u32* __restrict__ slots, u32* places, u32* validity) {
    i64 row = thread_number();
    u32 slot = row < rows ? places[row] : NONE;
    if (row < rows) places[row] = slot == NONE ? 0 : slots[slot];
    if (validity) store_bit(validity, row, rows, slot != NONE);
}

extern "C" __global__ void number_slots(i64 groups, const u32* __restrict__ firsts, const u32* __restrict__ places,
                                        u32* slots) {
    i64 group = thread_number();
    if (group < groups) slots[places[firsts[group]]] = group;
}

// Sets the bit of each row that is listed, and is neither NULL nor NONE. A thread takes four.
extern "C" __global__ void mark_rows(i64 quads, i64 count, const Quad<u32>* __restrict__ rows, const u32* validity,
                                     u32* bitmap) {
    i64 quad = thread_number();
    if (quad >= quads) return;
    Quad<u32> own = rows[quad];
#pragma unroll
    for (int k = 0; k < 4; k++)
        if (4 * quad + k < count && own.at[k] != NONE && bit_at(validity, 4 * quad + k)) set_bit(bitmap, own.at[k]);
}

// A list of numbers on the device: like a string, a view of one width. The view of a NULL may hold anything.
#pragma once
#include "common.cuh"

struct alignas(16) List {
    u32 length;
    // Where an element may be NULL, the byte that is so many times 16 after it says whether it is there.
    u32 flags;
    u64 address;

    template <class T> INLINE T at(u32 index) const { return reinterpret_cast<const T*>(address)[index]; }
    INLINE bool has(u32 index, u64 bytes_each) const {
        return !flags || reinterpret_cast<const u8*>(address)[index * bytes_each + 16ull * flags];
    }
};

// The element of a sparse column.
struct alignas(8) Entry {
    u32 index;
    f32 value;
};

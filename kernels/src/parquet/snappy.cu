// Decompresses Snappy pages, one for each block, in windows of THREADS bytes of input.
//
// Each thread reads its byte as if a tag began there, and following the tags' sizes from the window's start picks out
// the true ones. A running sum of their lengths then tells each byte of output its tag, and so where it comes from.
// A byte that comes from one of the same batch follows that one's source, so a whole batch is copied at once.
#include "common.cuh"

constexpr int THREADS = 256, EACH = 2, BATCH = THREADS * EACH;

// See snappy.rs. Both sizes are below 2^30.
struct Page {
    const u8* from;
    u8* to;
    u64 stored_bytes, plain_bytes, chunk;
};

struct Tag {
    // Its bytes of input and of output.
    u32 size, length;
    // How far back a copy starts; 0 for a literal, whose bytes are the last of its size.
    u32 offset;
    bool is_sound;

    INLINE Tag(const Page& page, u32 at) {
        u32 tag = page.from[at], after = 0;
#pragma unroll
        for (int k = 0; k < 4; k++) after |= page.from[at + 1 + k] << 8 * k;
        u32 kind = tag % 4, extra = kind ? (kind == 3 ? 4 : kind) : tag / 4 < 60 ? 0 : tag / 4 - 59;
        after &= low_bits(8 * extra);
        length = kind == 1 ? tag / 4 % 8 + 4 : min(kind || !extra ? tag / 4 : after, u32(page.plain_bytes)) + 1;
        offset = kind == 1 ? tag / 32 << 8 | after : kind ? after : 0;
        size = 1 + extra + (kind ? 0 : length);
        is_sound = (kind == 0 || offset > 0) && at + size <= page.stored_bytes;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) decompress(const Page* __restrict__ pages, u32* fault) {
    __shared__ u32 exits[THREADS], chains[THREADS], ends[THREADS];
    // What is added to a byte's position to give its source. Positions in the input have the top bit set.
    __shared__ u32 shifts[THREADS];
    __shared__ volatile u32 sources[BATCH];
    constexpr u32 IN_INPUT = 1u << 31;
    Page page = pages[blockIdx.x];
    u32 read = 0, written = 0, own = threadIdx.x;
    while (read < page.stored_bytes) {
        bool is_inside = read + own < page.stored_bytes;
        Tag tag(page, is_inside ? read + own : read);
        // The tags that follow from this one within the warp's bytes, and where they lead.
        u32 next = is_inside ? own + tag.size : THREADS, chain = is_inside << lane_id();
#pragma unroll
        for (int round = 0; round < 4; round++) {
            u32 later = __shfl_sync(ALL_LANES, chain, next % WARP), beyond = __shfl_sync(ALL_LANES, next, next % WARP);
            if (next / WARP == warp_id()) chain |= later, next = beyond;
        }
        exits[own] = next, chains[own] = chain;
        __syncthreads();
        u32 consumed = 0;
        for (chain = 0; consumed < THREADS; consumed = exits[consumed])
            if (consumed / WARP == warp_id()) chain = chains[consumed];

        bool is_tag = chain >> lane_id() & 1;
        u32 total, length = is_tag ? tag.length : 0, start = written + sum_before<THREADS>(length, total);
        ends[own] = start + length;
        shifts[own] = tag.offset ? 0 - tag.offset : IN_INPUT + read + own + tag.size - tag.length - start;
        if (__syncthreads_or((is_tag && (!tag.is_sound || tag.offset > start)) || written + total > page.plain_bytes))
            break;

        for (u32 first = written; first < written + total; first += BATCH) {
            u32 from[EACH];
#pragma unroll
            for (int k = 0; k < EACH; k++) {
                u32 at = min(first + k * THREADS + own, written + total - 1), owner = 0;
#pragma unroll
                for (int step = THREADS / 2; step; step /= 2)
                    if (ends[owner + step - 1] <= at) owner += step;
                sources[k * THREADS + own] = from[k] = at + shifts[owner];
            }
            __syncthreads();
#pragma unroll
            for (int k = 0; k < EACH; k++)
                while (from[k] - first < BATCH) sources[k * THREADS + own] = from[k] = sources[from[k] - first];
            u8 bytes[EACH];
#pragma unroll
            for (int k = 0; k < EACH; k++)
                bytes[k] = from[k] & IN_INPUT ? page.from[from[k] - IN_INPUT] : page.to[from[k]];
#pragma unroll
            for (int k = 0; k < EACH; k++)
                if (first + k * THREADS + own < written + total) page.to[first + k * THREADS + own] = bytes[k];
            __syncthreads();
        }
        read += consumed, written += total;
    }
    if (own == 0 && (read < page.stored_bytes || written != page.plain_bytes)) atomicMin(fault, u32(page.chunk));
}

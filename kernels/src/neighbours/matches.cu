// See `numbered` in matches.rs.
#include "common.cuh"

extern "C" __global__ void number_pairs(i64 pairs, i64 each, i64 is_of_query, u32* numbers) {
    i64 pair = thread_number();
    if (pair < pairs) numbers[pair] = is_of_query ? pair / each : pair % each;
}

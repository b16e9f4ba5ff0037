// Sums a forest's leaves. A block puts ROWS rows into shared memory, feature by feature, so that a warp
// reads without bank conflicts whichever features its lanes test. Its threads form teams that share out the
// trees. A thread walks several trees at once to hide the latency of the nodes, which come through L1.
//
// Settings: ROWS, THREADS, HAS_SETS, IS_NARROW, TEST_BITS, LEAF_WIDTH.
#include "loader.cuh"
#include "test.cuh"

constexpr int TEAMS = THREADS / ROWS, TREES = 4;
// How many of a leaf's values one walk adds up.
constexpr int SUMS = LEAF_WIDTH < 8 ? LEAF_WIDTH : 8;

// `step` leads to the left child. A leaf has a step of 0 and a test that nothing fails.
template <bool> struct alignas(16) Node {
    f64 threshold;
    u32 own_test, own_step;
    INLINE u32 test() const { return own_test; }
    INLINE u32 step() const { return own_step; }
    INLINE u32 set() const { return u32(bit_cast<u64>(threshold)); }
};
template <> struct alignas(8) Node<true> {
    f32 threshold;
    u32 packed;
    INLINE u32 test() const { return packed & ((1u << TEST_BITS) - 1); }
    INLINE u32 step() const { return packed >> TEST_BITS; }
    INLINE u32 set() const { return bit_cast<u32>(threshold); }
};

// `groups` has where each group's roots start in `roots`, and `outputs` each output's address and base.
extern "C" __global__ void __launch_bounds__(THREADS)
    predict(u64* program, i64 rows, const Node<IS_NARROW>* __restrict__ nodes, const f64* __restrict__ values,
            const f32* __restrict__ leaves, const u32* __restrict__ sets, const u32* __restrict__ roots,
            const u32* __restrict__ groups, i64 group_count, const u64* __restrict__ outputs, f64 divisor) {
    extern __shared__ Quad<Real> quads[];
    __shared__ f64 partials[THREADS];
    constexpr int QUADS = ROWS / 4;
    i64 first = i64(blockIdx.x) * ROWS;
    read_across<THREADS / QUADS>(Panel(program, 0), threadIdx.x / QUADS, Rows(first + threadIdx.x % QUADS * 4, rows),
                                 [&](int feature, Quad<Real> quad)
                                     INLINED { quads[feature * QUADS + threadIdx.x % QUADS] = quad; });
    __syncthreads();

    int row = threadIdx.x % ROWS, team = threadIdx.x / ROWS;
    const Real* features = reinterpret_cast<const Real*>(quads) + row;
    for (int group = 0; group < group_count; group++) {
        for (int position = 0; position < LEAF_WIDTH; position += SUMS) {
            f64 sums[SUMS] = {};
            u32 end = groups[group + 1];
            for (u32 tree = groups[group] + team * TREES; tree < end; tree += TEAMS * TREES) {
                u32 at[TREES], moved;
#pragma unroll
                for (int k = 0; k < TREES; k++) at[k] = roots[min(tree + k, end - 1)];
                do {
                    moved = 0;
#pragma unroll
                    for (int k = 0; k < TREES; k++) {
                        Node<IS_NARROW> node = nodes[at[k]];
                        Real x = features[(node.test() >> FLAG_BITS) * ROWS];
                        at[k] += node.step() + goes_right<HAS_SETS>(x, node.test(), node.threshold, node.set(), sets);
                        moved |= node.step();
                    }
                } while (moved);
#pragma unroll
                for (int k = 0; k < TREES; k++) {
                    if (tree + k >= end) break;
                    f64 value = values[at[k]];
#pragma unroll
                    for (int j = 0; j < SUMS; j++)
                        if (position + j < LEAF_WIDTH)
                            sums[j] += LEAF_WIDTH == 1 ? value : f64(leaves[u64(value) + position + j]);
                }
            }
#pragma unroll
            for (int j = 0; j < SUMS; j++) {
                if (position + j >= LEAF_WIDTH) break;
                if (TEAMS > 1) {
                    __syncthreads();
                    partials[threadIdx.x] = sums[j];
                    __syncthreads();
                    if (team == 0)
                        for (int other = 1; other < TEAMS; other++) sums[j] += partials[other * ROWS + row];
                }
                const u64* output = outputs + 2 * (group * LEAF_WIDTH + position + j);
                if (team == 0 && first + row < rows)
                    reinterpret_cast<f64*>(output[0])[first + row] = bit_cast<f64>(output[1]) + sums[j] / divisor;
            }
        }
    }
}

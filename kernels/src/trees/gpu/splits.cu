// Finds each node's best split, as cpu/splits.rs does, and moves the rows.
//
// A warp scans one feature at a time, with eight consecutive bins in each lane. It reads the node's histogram,
// or, for a node without one, counts the feature in shared memory of its own.
//
// Settings: CHANNELS, COUNTS_VOTES, BY_ENTROPY.
#include "generated.cuh"
#include "rows.cuh"

constexpr int WARPS = 4, THREADS = WARPS * WARP, EACH = BINS / WARP, PAIRS = (CHANNELS + 1) / 2;
constexpr int MOVE_THREADS = 256, MOVED = 8;
constexpr f64 NO_GAIN = -1.7976931348623157e308;

struct SplitRule {
    f64 l1, l2, least_weight, least_gain, noise;
    u64 by_entropy;
};

struct Level {
    SplitRule rule;
    const OpenNode* nodes;
    const u32* features;
    const Row* list;
    const u8* bins;
    const i64* histograms;
    u64 node_count, feature_count, stride, warps_per_node;
};

// Of equal gains the lowest `choice` wins: the attempt, then the side of the missing values, then the position.
struct Candidate {
    f64 gain;
    u64 choice;
    INLINE void consider(f64 other_gain, u64 other) {
        if (other_gain > gain || (other_gain == gain && other < choice)) gain = other_gain, choice = other;
    }
    INLINE void share() {
#pragma unroll
        for (int distance = WARP / 2; distance; distance /= 2)
            consider(__shfl_xor_sync(ALL_LANES, gain, distance), __shfl_xor_sync(ALL_LANES, choice, distance));
    }
};

struct alignas(16) Scratch {
    i64 counted[2][BINS];
    f64 means[BINS];
    u8 order[BINS];
};

// One channel in the order of the scan.
struct Running {
    i64 sums[EACH], missing, total;
    // Which of this lane's bins add anything.
    u32 filled;
};

struct Scan {
    const Level& level;
    OpenNode node;
    Scratch& scratch;
    u32 feature;
    bool is_categorical;
    int counted_pair = -1;

    INLINE Scan(const Level& level, OpenNode node, u32 attempt, Scratch& scratch)
        : level(level), node(node), scratch(scratch) {
        u32 entry = level.features[(node.first_feature + attempt) % u32(level.feature_count)];
        feature = entry / 2, is_categorical = entry % 2;
        if (is_categorical) order_categories();
    }

    // Two 32-bit atomics, since a 64-bit one on shared memory is a loop.
    static INLINE void add(i64* sum, i64 value) {
        u32* halves = reinterpret_cast<u32*>(sum);
        u32 low = value, high = (value >> 32) + (u32(atomicAdd(halves, low) + low) < low);
        if (high) atomicAdd(halves + 1, high);
    }

    INLINE void count(int pair) {
        constexpr int AHEAD = 4;
        __syncwarp();
        for (int k = lane_id(); k < BINS; k += WARP) reinterpret_cast<longlong2*>(scratch.counted)[k] = {};
        __syncwarp();
        for (u64 first = node.rows.begin + lane_id(); first < node.rows.end; first += AHEAD * WARP) {
            Row rows[AHEAD];
            u32 bins[AHEAD];
#pragma unroll
            for (int k = 0; k < AHEAD; k++) rows[k] = level.list[min(first + k * WARP, u64(node.rows.end - 1))];
#pragma unroll
            for (int k = 0; k < AHEAD; k++) bins[k] = __ldg(level.bins + rows[k].index * level.stride + feature);
#pragma unroll
            for (int k = 0; k < AHEAD; k++) {
                if (first + k * WARP >= node.rows.end) break;
                add(&scratch.counted[0][bins[k]], addend<COUNTS_VOTES>(rows[k], 2 * pair));
                add(&scratch.counted[1][bins[k]], addend<COUNTS_VOTES>(rows[k], 2 * pair + 1));
            }
        }
        __syncwarp();
        counted_pair = pair;
    }

    INLINE const i64* sums_of(int channel) {
        if (node.rows.slot != NONE)
            return level.histograms + ((node.rows.slot * level.stride + feature) * 2 * PAIRS + channel) * BINS;
        if (counted_pair != channel / 2) count(channel / 2);
        return scratch.counted[channel % 2];
    }

    // By their means, and those without rows last. Each lane counts how many come before its own.
    INLINE void order_categories() {
        const i64* weights = sums_of(0);
        int used = 0;
        __syncwarp();
        for (int bin = lane_id(); bin < BINS; bin += WARP) {
            scratch.means[bin] = weights[bin], scratch.order[bin] = bin;
            if (weights[bin] > 0) used = bin + 1;
        }
        used = __reduce_max_sync(ALL_LANES, used);
        const i64* sums = sums_of(node.order_channel);
        for (int bin = lane_id(); bin < used; bin += WARP) {
            f64 weight = scratch.means[bin];
            scratch.means[bin] = weight > 0 ? f64(sums[bin]) / (weight + level.rule.l2) : infinity<f64>();
        }
        __syncwarp();
        for (int bin = lane_id(); bin < used; bin += WARP) {
            f64 own = scratch.means[bin];
            int rank = 0;
            for (int other = 0; other < used; other++)
                rank += scratch.means[other] < own || (scratch.means[other] == own && other < bin);
            scratch.order[rank] = bin;
        }
        __syncwarp();
    }

    INLINE int bin_at(int position) const { return is_categorical ? scratch.order[position] : position; }

    INLINE Running running(int channel) {
        const i64* sums = sums_of(channel);
        Running found;
        found.missing = is_categorical ? 0 : sums[MISSING_BIN], found.filled = 0;
        i64 own = 0;
#pragma unroll
        for (int k = 0; k < EACH; k++) {
            int position = lane_id() * EACH + k;
            i64 sum = is_categorical || position != MISSING_BIN ? sums[bin_at(position)] : 0;
            found.filled |= (sum != 0) << k;
            found.sums[k] = own += sum;
        }
        i64 through = warp_running_sum(own);
#pragma unroll
        for (int k = 0; k < EACH; k++) found.sums[k] += through - own;
        found.total = __shfl_sync(ALL_LANES, through, WARP - 1) + found.missing;
        return found;
    }

    INLINE f64 term(f64 sum) const {
        if (BY_ENTROPY) return sum > 0 ? sum * log(sum) : 0;
        f64 shrunk = fmax(fabs(sum) - level.rule.l1, 0.0);
        return shrunk * shrunk;
    }

    INLINE void try_splits(u64 attempt, Candidate& best) {
        SplitRule rule = level.rule;
        Running weights = running(0);
        f64 weight = weights.total;
        for (int missing_goes_left = 0; missing_goes_left <= (weights.missing > 0); missing_goes_left++) {
            f64 lefts[EACH] = {}, rights[EACH] = {}, own = 0;
            for (int channel = 1; channel < CHANNELS; channel++) {
                Running sums = running(channel);
                own += term(sums.total);
#pragma unroll
                for (int k = 0; k < EACH; k++) {
                    f64 left = sums.sums[k] + missing_goes_left * sums.missing;
                    lefts[k] += term(left), rights[k] += term(sums.total - left);
                }
            }
            own = BY_ENTROPY ? own - term(weight) : own / (weight + rule.l2);
#pragma unroll
            for (int k = 0; k < EACH; k++) {
                f64 left = weights.sums[k] + missing_goes_left * weights.missing;
                if (!(weights.filled >> k & 1) || left < rule.least_weight || weight - left < rule.least_weight)
                    continue;
                f64 a = left + rule.l2, b = weight - left + rule.l2;
                f64 gain = (BY_ENTROPY ? lefts[k] - term(left) + (rights[k] - term(weight - left))
                                       : (lefts[k] * b + rights[k] * a) / (a * b)) -
                           own;
                if (gain > rule.least_gain + rule.noise * fabs(own))
                    best.consider(gain, (2 * attempt + missing_goes_left) * BINS + lane_id() * EACH + k);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) try_features(const Level* __restrict__ shared, Candidate* found) {
    __shared__ Scratch scratch[WARPS];
    Level level = *shared;
    u32 warp = blockIdx.x * WARPS + warp_id(), warps = level.warps_per_node;
    if (warp / warps >= level.node_count) return;
    OpenNode node = level.nodes[warp / warps];
    Candidate best = {NO_GAIN, 0};
    for (u32 attempt = warp % warps; attempt < node.features; attempt += warps)
        Scan(level, node, attempt, scratch[warp_id()]).try_splits(attempt, best);
    best.share();
    if (lane_id() == 0) found[warp] = best;
}

// A warp for each node scans the winner again, for its sums and its bins. It also clears the cursors of `move_rows`.
extern "C" __global__ void __launch_bounds__(THREADS)
    choose(const Level* __restrict__ shared, const Candidate* __restrict__ found, Split* splits, i64* all_sums,
           u32* right_rows) {
    __shared__ Scratch scratch[WARPS];
    __shared__ u32 all_bins[WARPS][BINS / 32];
    Level level = *shared;
    u64 number = blockIdx.x * WARPS + warp_id();
    if (number >= level.node_count) return;
    Candidate best = {NO_GAIN, 0};
    for (int k = lane_id(); k < level.warps_per_node; k += WARP) {
        Candidate other = found[number * level.warps_per_node + k];
        best.consider(other.gain, other.choice);
    }
    best.share();
    int position = best.choice % BINS, missing_goes_left = best.choice / BINS % 2;
    Scan scan(level, level.nodes[number], best.choice / BINS / 2, scratch[warp_id()]);

    Running running;
    i64 left;
    for (int channel = CHANNELS - 1; channel >= 0; channel--) {
        running = scan.running(channel);
#pragma unroll
        for (int k = 0; k < EACH; k++)
            if (k == 0 || k == position % EACH) left = running.sums[k];
        left = __shfl_sync(ALL_LANES, left, position / EACH) + missing_goes_left * running.missing;
        i64* sums = all_sums + number * 2 * CHANNELS + channel;
        if (lane_id() == 0) sums[0] = left, sums[CHANNELS] = running.total;
    }

    bool is_left_heavier = 2 * left > running.total;
    u32 later = running.filled & ~low_bits(position + 1 - lane_id() * EACH);
    int next = __reduce_min_sync(ALL_LANES, later ? lane_id() * EACH + __ffs(later) - 1 : BINS);
    int left_count = next == BINS ? MISSING_BIN : (position + next + 1) / 2;
    u32* bins = all_bins[warp_id()];
    if (lane_id() < BINS / 32) bins[lane_id()] = 0;
    __syncwarp();
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        int at = lane_id() * EACH + k, bin = scan.bin_at(at);
        bool goes_left = scan.is_categorical  ? (running.filled >> k & 1 ? at <= position : is_left_heavier)
                         : bin != MISSING_BIN ? bin < left_count
                         : running.missing    ? missing_goes_left
                                              : is_left_heavier;
        if (goes_left) atomicOr(bins + bin / 32, 1u << bin % 32);
    }
    __syncwarp();
    Split& split = splits[number];
    if (lane_id() < BINS / 32) split.left_bins[lane_id()] = bins[lane_id()];
    if (lane_id() == 0)
        split.gain = best.gain, split.feature = best.gain == NO_GAIN ? NONE : scan.feature, split.left_rows = 0,
        right_rows[number] = 0;
}

// A warp lists the bins of one feature that have rows: each one's number, and then its channels.
extern "C" __global__ void __launch_bounds__(THREADS)
    tally(const Level* __restrict__ shared, const u64* __restrict__ starts, u64 most_features, i64* entries) {
    __shared__ Scratch scratch[WARPS];
    Level level = *shared;
    u64 warp = u64(blockIdx.x) * WARPS + warp_id(), number = warp / most_features, attempt = warp % most_features;
    if (number >= level.node_count || attempt >= level.nodes[number].features) return;
    Scan scan(level, level.nodes[number], attempt, scratch[warp_id()]);
    entries += (starts[number] + attempt * min(scan.node.rows.end - scan.node.rows.begin, BINS)) * (1 + CHANNELS);
    u32 filled[EACH];
    for (int channel = 0; channel < CHANNELS; channel++) {
        const i64* sums = scan.sums_of(channel);
        int before = 0;
#pragma unroll
        for (int k = 0; k < EACH; k++) {
            int bin = k * WARP + lane_id();
            if (channel == 0) filled[k] = __ballot_sync(ALL_LANES, sums[bin] > 0);
            i64* entry = entries + (before + __popc(filled[k] & low_bits(lane_id()))) * (1 + CHANNELS);
            if (filled[k] >> lane_id() & 1) entry[0] = bin, entry[1 + channel] = sums[bin];
            before += __popc(filled[k]);
        }
    }
}

// A block takes a tile of one node's rows, and claims room for them from both ends of the node's range. Their order
// there is chance, which sums of integers do not notice. `tiles` has where each node's tiles start.
extern "C" __global__ void __launch_bounds__(MOVE_THREADS)
    move_rows(const Level* __restrict__ shared, const u32* __restrict__ tiles, Split* splits, u32* right_rows,
              Row* __restrict__ moved) {
    constexpr int MOVE_WARPS = MOVE_THREADS / WARP;
    __shared__ u32 left_bins[BINS / 32], lefts[MOVE_WARPS], starts[2];
    u32 number = first_not_below(u32(shared->node_count), [&](u32 at) INLINED { return tiles[at + 1] <= blockIdx.x; });
    NodeRows node = shared->nodes[number].rows;
    u32 feature = splits[number].feature, tile = node.begin + (blockIdx.x - tiles[number]) * MOVE_THREADS * MOVED;
    u32 count = min(node.end - tile, MOVE_THREADS * MOVED), first = warp_id() * WARP * MOVED + lane_id();
    if (threadIdx.x < BINS / 32) left_bins[threadIdx.x] = feature == NONE ? ~0u : splits[number].left_bins[threadIdx.x];
    const Row* list = shared->list + tile;
    const u8* column = shared->bins + (feature == NONE ? 0 : feature);
    u64 stride = shared->stride;

    Row rows[MOVED];
    u32 bins[MOVED], votes[MOVED], left = 0;
#pragma unroll
    for (int k = 0; k < MOVED; k++)
        if (first + k * WARP < count) rows[k] = list[first + k * WARP];
#pragma unroll
    for (int k = 0; k < MOVED; k++) bins[k] = first + k * WARP < count ? __ldg(column + rows[k].index * stride) : 0;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < MOVED; k++) {
        votes[k] = __ballot_sync(ALL_LANES, first + k * WARP < count && left_bins[bins[k] / 32] >> bins[k] % 32 & 1);
        left += __popc(votes[k]);
    }
    if (lane_id() == 0) lefts[warp_id()] = left;
    __syncthreads();
    u32 before = 0, total = 0;
    for (int warp = 0; warp < MOVE_WARPS; warp++) before += warp < warp_id() ? lefts[warp] : 0, total += lefts[warp];
    if (threadIdx.x == 0) starts[0] = node.begin + atomicAdd(&splits[number].left_rows, total);
    if (threadIdx.x == WARP) starts[1] = node.end - atomicAdd(right_rows + number, count - total) - (count - total);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < MOVED; k++) {
        u32 at = first + k * WARP, lefts_before = before + __popc(votes[k] & low_bits(lane_id()));
        if (at < count)
            moved[votes[k] >> lane_id() & 1 ? starts[0] + lefts_before : starts[1] + at - lefts_before] = rows[k];
        before += __popc(votes[k]);
    }
}

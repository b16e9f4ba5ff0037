// The types of trees/mod.rs.
#pragma once
#include "common.cuh"

constexpr int BINS = 256, MISSING_BIN = 255;
constexpr u32 NONE = 0xffffffffu;

struct Row {
    u32 index;
    f32 gradient, hessian;
};

struct NodeRows {
    u32 begin, end, slot;
};

struct OpenNode {
    NodeRows rows;
    u32 first_feature, features, order_channel;
};

struct Split {
    f64 gain;
    u32 feature, left_rows, left_bins[BINS / 32];
};

// What a row adds to a channel. Its class takes the place of its gradient where votes are counted.
template <bool COUNTS_VOTES> INLINE i64 addend(Row row, int channel) {
    if (!COUNTS_VOTES) return i64(channel ? row.gradient : row.hessian);
    return channel == 0 || channel == int(row.gradient) + 1 ? i64(row.hessian) : 0;
}

// One way along an edge of the graph.
#pragma once
#include "common.cuh"

struct alignas(8) Link {
    u32 to;
    f32 weight;
};

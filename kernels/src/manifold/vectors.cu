// The kernels of vectors.rs. Neighbouring threads take neighbouring numbers of a row, so each link is one access.
#include "link.cuh"

extern "C" __global__ void draw(i64 count, i64 stride, u64 seed, f64* values) {
    i64 at = thread_number();
    if (at < count) values[at] = at % stride ? i32(stirred(seed, at) >> 32) * 0x1p-31 : 1;
}

extern "C" __global__ void combine(i64 count, const f64* __restrict__ from, i64 from_stride,
                                   const f64* __restrict__ matrix, i64 stride, f64* to) {
    i64 at = thread_number();
    if (at >= count) return;
    from += at / stride * from_stride, matrix += at % stride;
    f64 sum = 0;
#pragma unroll 8
    for (int old = 0; old < from_stride; old++) sum = fma(from[old], matrix[old * stride], sum);
    to[at] = sum;
}

// A thread for each two numbers.
extern "C" __global__ void walk(i64 count, const u32* __restrict__ starts, const Link* __restrict__ links, i64 stride,
                                const double2* __restrict__ now, const double2* __restrict__ before, f64 of_mean,
                                f64 of_now, f64 of_before, double2* to) {
    i64 at = thread_number(), pairs = stride / 2, row = at / pairs;
    if (at >= count) return;
    const double2* own = now + at % pairs;
    f64 x = 0, y = 0, degree = 0;
#pragma unroll 4
    for (u32 next = starts[row], end = starts[row + 1]; next < end; next++) {
        Link link = links[next];
        double2 other = own[link.to * pairs];
        degree += link.weight, x = fma(f64(link.weight), other.x, x), y = fma(f64(link.weight), other.y, y);
    }
    to[at] = {fma(of_before, before[at].x, fma(of_now, now[at].x, of_mean / degree * x)),
              fma(of_before, before[at].y, fma(of_now, now[at].y, of_mean / degree * y))};
}

extern "C" __global__ void add_weights(i64 rows, const u32* __restrict__ starts, const Link* __restrict__ links,
                                       f64* degrees) {
    i64 row = thread_number();
    if (row >= rows) return;
    f64 degree = 0;
    for (u32 next = starts[row]; next < starts[row + 1]; next++) degree += links[next].weight;
    degrees[row] = degree;
}

// A block sums its share of the rows, with a thread for each product.
extern "C" __global__ void multiply(i64 rows, i64 stride, const f64* __restrict__ degrees, const f64* __restrict__ left,
                                    const f64* __restrict__ right, f64* terms) {
    i64 begin = rows * blockIdx.x / gridDim.x, end = rows * (blockIdx.x + 1) / gridDim.x;
    for (int cell = threadIdx.x; cell < stride * stride; cell += blockDim.x) {
        int a = cell / stride, b = cell % stride;
        f64 sum = 0;
#pragma unroll 8
        for (i64 row = begin; row < end; row++)
            sum = fma(degrees[row] * left[row * stride + a], right[row * stride + b], sum);
        terms[blockIdx.x * stride * stride + cell] = sum;
    }
}

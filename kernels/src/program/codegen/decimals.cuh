// Decimal128 as Arrow computes it. A value is its digits as an integer, of 64 bits where its precision allows.
#pragma once
#include "cell.cuh"

INLINE u128 wide_magnitude(i128 x) { return x < 0 ? 0 - u128(x) : x; }

INLINE i128 product(i128 a, i128 b, bool& overflows) {
    overflows = false;
    if (a == i64(a) && b == i64(b)) return i128(i64(a)) * i64(b);
    u128 x = wide_magnitude(a), y = wide_magnitude(b), large = x < y ? y : x, small = x < y ? x : y;
    u128 low = u128(u64(large)) * u64(small), high = u128(u64(large >> 64)) * u64(small) + (low >> 64);
    overflows = small >> 64 || high >> 64 || (high << 64 | u64(low)) > (u128(1) << 127) - ((a < 0) == (b < 0));
    return u128(a) * u128(b);
}

// Most quotients can do without a division of 128 bits. The divisor is not 0.
INLINE i128 quotient(i128 a, i128 b) {
    u128 x = wide_magnitude(a), y = wide_magnitude(b), size = (x | y) >> 64 ? x / y : u64(x) / u64(y);
    return (a < 0) != (b < 0) ? 0 - size : size;
}

template <class To, class From> INLINE Cell<To> resized(Cell<From> a) { return from(To(a.value), a); }

INLINE Cell<i128> decimal_multiply(Cell<i128> a, Cell<i128> b) {
    bool overflows;
    i128 value = product(a.value, b.value, overflows);
    return from(value, a, b, overflows);
}
INLINE Cell<i128> decimal_add(Cell<i128> a, Cell<i128> b) {
    i128 value = u128(a.value) + u128(b.value);
    return from(value, a, b, ((a.value ^ value) & (b.value ^ value)) < 0);
}
INLINE Cell<i128> decimal_subtract(Cell<i128> a, Cell<i128> b) {
    i128 value = u128(a.value) - u128(b.value);
    return from(value, a, b, ((a.value ^ b.value) & (a.value ^ value)) < 0);
}
INLINE Cell<i128> decimal_divide(Cell<i128> a, Cell<i128> b) {
    return from(quotient(a.value, b.value ? b.value : 1), a, b, b.value == 0);
}
INLINE Cell<i128> decimal_remainder(Cell<i128> a, Cell<i128> b) {
    return from(a.value - quotient(a.value, b.value ? b.value : 1) * b.value, a, b, b.value == 0);
}
// Brings `a` to a greater scale. That cannot fail where `other` is NULL.
template <class A, class B> INLINE Cell<i128> aligned(Cell<A> a, Cell<B> other, i128 factor) {
    bool overflows;
    i128 value = product(a.value, factor, overflows);
    return from(value, a, overflows && other.valid);
}

// `limit` is the least size that the precision cannot hold.
template <class To, CastMode MODE, class From> INLINE Cell<To> scale_up(Cell<From> a, i128 factor, i128 limit) {
    bool overflows;
    i128 value = product(a.value, factor, overflows);
    return checked<MODE>(To(value), a, !overflows && wide_magnitude(value) < limit);
}
// Halves round away from 0.
template <class To, CastMode MODE, class From> INLINE Cell<To> scale_down(Cell<From> a, i128 divisor, i128 limit) {
    i128 value = quotient(a.value, divisor);
    if (wide_magnitude(a.value - value * divisor) >= divisor / 2) value += a.value < 0 ? -1 : 1;
    return checked<MODE>(To(value), a, wide_magnitude(value) < limit);
}
template <class To, CastMode MODE, class From> INLINE Cell<To> decimal_of_float(Cell<From> a, f64 factor, i128 limit) {
    f64 rounded = round(factor * a.value);
    i128 value = fabs(rounded) < 1.5e38 ? i128(rounded) : limit;
    return checked<MODE>(To(value), a, wide_magnitude(value) < limit);
}
template <class To, CastMode MODE, class From> INLINE Cell<To> integer_of_decimal(Cell<From> a, i128 divisor) {
    i128 value = quotient(a.value, divisor);
    bool is_whole = MODE != Conform || value * divisor == a.value;
    return checked<MODE>(To(value), a, value >= LEAST<To> && value <= i128(GREATEST<To>) && is_whole);
}

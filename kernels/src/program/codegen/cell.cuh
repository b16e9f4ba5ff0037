// The operations of a row program on one value. Generated code is a straight line of these calls.
// Validity and faults travel with each value as booleans, which the compiler folds away wherever they
// are known, and which `choose` and the logical operators drop for the side that does not count.
#pragma once
#include "common.cuh"

template <class T> struct Cell {
    T value;
    bool valid;
    bool fault;
};

// The words that follow a program's code: column addresses, literals and fitted numbers.
struct Words {
    const u64* at;
    INLINE u64 operator[](int index) const { return __ldg(at + index); }

    template <class T> INLINE T get(int index) const {
        u64 words[(sizeof(T) + 7) / 8];
#pragma unroll
        for (int k = 0; k < (sizeof(T) + 7) / 8; k++) words[k] = (*this)[index + k];
        T value;
        memcpy(&value, words, sizeof(T));
        return value;
    }
};

template <class T> constexpr bool is_float = same<T, f32> || same<T, f64>;
template <class T> constexpr bool is_signed = T(-1) < T(0);
template <class T> constexpr u64 GREATEST = ~0ull >> (64 - 8 * sizeof(T) + is_signed<T>);
template <class T> constexpr i64 LEAST = is_signed<T> ? -i64(GREATEST<T>) - 1 : 0;

template <class T> INLINE Cell<T> literal(T value) { return {value, true, false}; }
template <class T> INLINE Cell<T> null() { return {T(), false, false}; }

// A result that is NULL if its arguments are. It `fails` only where it is not NULL.
template <class T, class A> INLINE Cell<T> from(T value, Cell<A> a, bool fails = false) {
    return {value, a.valid, a.fault || (a.valid && fails)};
}
template <class T, class A, class B> INLINE Cell<T> from(T value, Cell<A> a, Cell<B> b, bool fails = false) {
    bool valid = a.valid && b.valid;
    return {value, valid, a.fault || b.fault || (valid && fails)};
}

template <class T, class A, class B> INLINE Cell<T> unless_null(Cell<T> result, Cell<A> a, Cell<B> b) {
    return from(result.value, a, b, result.fault);
}

// Floats compare by their bits, so the sign of a NaN decides where it sorts. A NaN therefore keeps
// its sign through each operation, and a new one gets the sign that the host would give it.
INLINE i32 bits_of(f32 x) { return __float_as_int(x); }
INLINE i64 bits_of(f64 x) { return __double_as_longlong(x); }
template <class T> INLINE bool sign_bit(T x) { return bits_of(x) < 0; }
template <class T> INLINE T with_sign(T x, bool negative) {
    typedef decltype(bits_of(x)) Bits;
    return bit_cast<T>(Bits((bits_of(x) & GREATEST<Bits>) | (negative ? LEAST<Bits> : 0)));
}
template <class T> INLINE T signed_nan(bool negative) {
    if constexpr (same<T, f32>)
        return __int_as_float(negative ? 0xffc00000 : 0x7fc00000);
    else
        return __longlong_as_double(negative ? 0xfff8000000000000 : 0x7ff8000000000000);
}
template <class T> INLINE T like_host(T result, T a, T b, bool negative) {
    return result == result ? result : a != a ? a : b != b ? b : signed_nan<T>(negative);
}

template <class T> INLINE Cell<T> math(T result, Cell<T> a, bool negative_nan, bool fails = false) {
    return from(like_host(result, a.value, a.value, negative_nan), a, fails);
}
template <class T> INLINE Cell<T> math(T result, Cell<T> a, Cell<T> b, bool negative_nan, bool fails = false) {
    return from(like_host(result, a.value, b.value, negative_nan), a, b, fails);
}

template <class T> INLINE Cell<T> integer_divide(Cell<T> a, Cell<T> b) {
    bool fails = b.value == 0 || (is_signed<T> && a.value == T(LEAST<T>) && b.value == T(-1));
    return from(T(a.value / (fails ? T(1) : b.value)), a, b, fails);
}
template <class T> INLINE Cell<T> integer_remainder(Cell<T> a, Cell<T> b) {
    bool trivial = b.value == 0 || (is_signed<T> && b.value == T(-1));
    return from(T(a.value % (trivial ? T(1) : b.value)), a, b, b.value == 0);
}

template <class T> INLINE Cell<T> negate(Cell<T> a) {
    if constexpr (is_float<T>)
        return from(with_sign(a.value, !sign_bit(a.value)), a);
    else
        return from(T(0 - u128(a.value)), a);
}
template <class T> INLINE Cell<T> absolute(Cell<T> a) {
    if constexpr (is_float<T>)
        return from(with_sign(a.value, false), a);
    else
        return from(a.value < 0 ? negate(a).value : a.value, a, a.value < 0 && negate(a).value < 0);
}
template <class T> INLINE Cell<T> signum(Cell<T> a) {
    return from(a.value != a.value ? signed_nan<T>(false) : T((a.value > 0) - (a.value < 0)), a);
}

INLINE u64 magnitude(i64 x) { return x < 0 ? 0 - u64(x) : x; }
INLINE u64 euclid(u64 a, u64 b) {
    while (b) {
        u64 rest = a % b;
        a = b, b = rest;
    }
    return a;
}
INLINE Cell<i64> gcd(Cell<i64> a, Cell<i64> b) {
    i64 divisor = euclid(magnitude(a.value), magnitude(b.value));
    return from(divisor, a, b, divisor < 0);
}
INLINE Cell<i64> lcm(Cell<i64> a, Cell<i64> b) {
    u64 x = magnitude(a.value), y = magnitude(b.value);
    if (y) x /= euclid(x, y);
    return from(i64(x * y), a, b, __umul64hi(x, y) || i64(x * y) < 0);
}
INLINE Cell<i64> factorial(Cell<i64> a) {
    constexpr i64 LARGEST = 20;
    i64 product = 1;
    for (i64 factor = min(a.value, LARGEST); factor > 1; factor--) product *= factor;
    return from(product, a, a.value < 0 || a.value > LARGEST);
}

// An integer that sorts as Arrow sorts the value.
template <class T> INLINE auto total_order(T x) {
    if constexpr (is_float<T>)
        return bits_of(x) ^ (bits_of(x) < 0 ? decltype(bits_of(x))(GREATEST<decltype(bits_of(x))>) : 0);
    else
        return x;
}
// As `total_order`, but the two zeros are equal.
template <class T> INLINE auto rank(Cell<T> a) { return total_order(a.value == 0 ? T(0) : a.value); }

template <class T> INLINE Cell<bool> distinct(Cell<T> a, Cell<T> b) {
    return {a.valid != b.valid || (a.valid && rank(a) != rank(b)), true, a.fault || b.fault};
}
INLINE Cell<bool> logical_not(Cell<bool> a) { return from(!a.value, a); }
INLINE Cell<bool> logical_and(Cell<bool> a, Cell<bool> b) {
    bool a_false = a.valid && !a.value, b_false = b.valid && !b.value;
    return {!a_false && !b_false, a_false || b_false || (a.valid && b.valid), a.fault || (b.fault && !a_false)};
}
INLINE Cell<bool> logical_or(Cell<bool> a, Cell<bool> b) {
    return logical_not(logical_and(logical_not(a), logical_not(b)));
}
template <class T> INLINE Cell<bool> is_null(Cell<T> a) { return {!a.valid, true, a.fault}; }

template <class T> INLINE Cell<T> choose(Cell<bool> condition, Cell<T> a, Cell<T> b) {
    bool first = condition.valid && condition.value;
    return {first ? a.value : b.value, first ? a.valid : b.valid, condition.fault || (first ? a.fault : b.fault)};
}
// Like `choose`, for functions, which evaluate both arguments.
template <class T> INLINE Cell<T> either(bool first, Cell<T> a, Cell<T> b) {
    return {first ? a.value : b.value, first ? a.valid : b.valid, a.fault || b.fault};
}
template <class T> INLINE Cell<T> nullif(Cell<T> a, Cell<T> b) {
    return {a.value, a.valid && !(b.valid && total_order(a.value) == total_order(b.value)), a.fault || b.fault};
}
template <class T> INLINE Cell<T> nanvl(Cell<T> a, Cell<T> b) { return either(!a.valid || a.value == a.value, a, b); }
template <class T> INLINE Cell<T> least(Cell<T> a, Cell<T> b) {
    return either(!b.valid || (a.valid && total_order(a.value) <= total_order(b.value)), a, b);
}
template <class T> INLINE Cell<T> greatest(Cell<T> a, Cell<T> b) {
    return either(!b.valid || (a.valid && total_order(a.value) >= total_order(b.value)), a, b);
}

enum CastMode { Error, Null, Conform };

template <CastMode MODE, class To, class From> INLINE Cell<To> checked(To value, Cell<From> a, bool fits) {
    return MODE == Null ? Cell<To>{value, a.valid && fits, a.fault} : from(value, a, !fits);
}
template <class To, CastMode MODE, class From> INLINE Cell<To> cast(Cell<From> a) {
    From x = a.value;
    if constexpr (is_float<To> && is_float<From>)
        return from(x == x ? To(x) : signed_nan<To>(sign_bit(x)), a);
    else if constexpr (is_float<To> || same<From, bool>)
        return from(To(x), a);
    else if constexpr (same<To, bool>)
        return checked<MODE>(x != 0, a, MODE != Conform || x == 0 || x == 1);
    else if constexpr (is_float<From>) {
        From whole = trunc(x), beyond = From(GREATEST<To> / 2 + 1) * 2;
        bool fits = whole >= From(LEAST<To>) && whole < beyond && (MODE != Conform || whole == x);
        return checked<MODE>(To(fits ? whole : 0), a, fits);
    } else
        return checked<MODE>(To(x), a, x < 0 ? i64(x) >= LEAST<To> : u64(x) <= GREATEST<To>);
}
template <class T> struct Scale {
    T centre, factor, offset, fill;
};
template <bool FILL, class T> INLINE Cell<T> scale(Cell<T> a, Scale<T> by) {
    Cell<T> scaled = from((a.value - by.centre) * by.factor + by.offset, a, fabs(a.value) == infinity<T>());
    return {a.valid && a.value == a.value ? scaled.value : by.fill, FILL || a.valid, scaled.fault};
}

INLINE Cell<i64> float_key(Cell<f64> a) {
    i64 size = bits_of(with_sign(a.value, false));
    return {a.value < 0 ? -size : size, a.valid && a.value == a.value, a.fault};
}
INLINE Cell<i32> category(Cell<i64> a, const i64* keys, i32 count) {
    i32 low = first_not_below(count, [&](i32 at) INLINED { return __ldg(keys + at) < a.value; });
    return from(low < count && __ldg(keys + low) == a.value ? low : count, a);
}
// A negative `which` stands for NULL.
template <class T> INLINE Cell<T> indicator(Cell<i32> a, i32 which) {
    return {T(a.valid ? a.value == which : which < 0), true, a.fault};
}
// Rows past the end of a batch hold anything, so the position is clamped.
template <class T> INLINE Cell<T> pick(Cell<i32> a, const u64* table, u32 count) {
    return from(Words{table}.get<T>(min(u32(a.value), count - 1) * ((sizeof(T) + 7) / 8)), a);
}

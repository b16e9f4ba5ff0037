// The twin of special.rs, which says what each function is. Those with long loops are called, and not inlined.
#pragma once
#include "cell.cuh"

namespace special {

constexpr f64 ASYMPTOTIC = 12, NORMAL_SHAPE = 1e4, GAMMA_SHAPE = 1e7;
constexpr int MOST_TERMS = 4000, MOST_SEARCHES = 200;

INLINE f64 LnOnePlus(f64 x) { return log1p(x); }

inline __noinline__ f64 LnGamma(f64 x) { return lgamma(x); }

inline __noinline__ f64 Digamma(f64 x) {
    f64 sum = 0;
    for (; x > 0 && x < ASYMPTOTIC; x++) sum -= 1 / x;
    f64 s = 1 / (x * x);
    return sum + log(x) - 0.5 / x - s * (1.0 / 12 - s * (1.0 / 120 - s * (1.0 / 252 - s * (1.0 / 240 - s / 132))));
}

inline __noinline__ f64 Trigamma(f64 x) {
    f64 sum = 0;
    for (; x > 0 && x < ASYMPTOTIC; x++) sum += 1 / (x * x);
    f64 s = 1 / (x * x), series = 1.0 / 6 - s * (1.0 / 30 - s * (1.0 / 42 - s * (1.0 / 30 - s * 5 / 66)));
    return sum + (1 + 0.5 / x + s * series) / x;
}

inline __noinline__ f64 SizeInformation(f64 mean, f64 size) {
    constexpr f64 STEP = 0.75;
    f64 least = 0.01 / fmax(fmax(size, mean), fmax(mean / size, 1.0)), sum = 0, t = 25 / size;
    for (int point = 0; point < MOST_SEARCHES && t > least; point++, t *= exp(-STEP)) {
        f64 fallen = -expm1(-t), generated = -expm1(-size * log1p(mean * fallen / size));
        sum += t * exp(-size * t) * (t / fallen * generated + expm1(-mean * t));
    }
    return sum * STEP * size * size;
}

template <class IsLarge> INLINE f64 around(f64 peak, f64 deviation, IsLarge is_large) {
    f64 stride = fmax(floor(deviation / 4), 1.0);
    for (int side = 0; side < 2; side++)
        for (int at = side; at < MOST_TERMS + side; at++) {
            f64 number = fmax(round(peak), 1.0) + at * (side ? -stride : stride);
            if (!(number >= 1 && is_large(number))) break;
        }
    return stride;
}

inline __noinline__ f64 compound(f64 z, f64 shape, bool counts) {
    f64 peak = exp((z - shape * log(shape)) / (1 + shape));
    auto term = [&](f64 j) { return j * z - LnGamma(j + 1) - LnGamma(j * shape); };
    f64 top = term(fmax(round(peak), 1.0)), sum = 0, moment = 0;
    f64 stride = around(peak, sqrt(peak / (1 + shape)), [&](f64 j) {
        f64 share = exp(term(j) - top);
        sum += share, moment += j * share;
        return share > 1e-13;
    });
    return counts ? moment / sum : top + log(sum * stride);
}

INLINE f64 CompoundSeries(f64 z, f64 shape) { return compound(z, shape, false); }
INLINE f64 CompoundCount(f64 z, f64 shape) { return compound(z, shape, true); }

struct Pair {
    f64 first, second;
};

template <class Terms> INLINE f64 continued(f64 first, Terms terms) {
    auto nonzero = [](f64 x) { return x == 0 ? 1e-300 : x; };
    f64 value = nonzero(first), upper = value, lower = 0;
    for (int n = 1; n < MOST_TERMS; n++) {
        auto [a, b] = terms(n);
        upper = nonzero(b + a / upper), lower = 1 / nonzero(b + a * lower), value *= upper * lower;
        if (fabs(upper * lower - 1) < 1e-14) break;
    }
    return 1 / value;
}

inline __noinline__ f64 gamma_below(f64 shape, f64 x) {
    if (shape > NORMAL_SHAPE) return 0.5 * erfc((1 - 1 / (9 * shape) - cbrt(x / shape)) * sqrt(4.5 * shape));
    f64 front = exp(shape * log(x) - x - LnGamma(shape)), first = x + 1 - shape, sum = 0, term = 1 / shape;
    if (x > shape + 1) return 1 - front * continued(first, [&](f64 n) { return Pair{n * (shape - n), first + 2 * n}; });
    for (int n = 1; n <= MOST_TERMS && term * shape > 1e-16; n++) sum += term, term = term * x / (shape + n);
    return front * sum;
}

inline __noinline__ f64 beta_below(f64 own, f64 other, f64 odds) {
    if (other > GAMMA_SHAPE) return gamma_below(own, (other + (own - 1) / 2) * log1p(odds));
    f64 front = exp(LnGamma(own + other) - LnGamma(own) - LnGamma(other) - own * log1p(1 / odds) - other * log1p(odds));
    bool is_upper = odds * (other + 1) > own + 1;
    f64 a = is_upper ? other : own, b = is_upper ? own : other, x = (is_upper ? 1 : odds) / (1 + odds);
    auto terms = [&](f64 n) {
        f64 m = floor(n / 2), above = n == 2 * m ? m * (b - m) : -(a + m) * (a + b + m);
        return Pair{above * x / ((a + n - 1) * (a + n)), 1};
    };
    f64 near = front / a * continued(1, terms);
    return is_upper ? 1 - near : near;
}

inline __noinline__ f64 compound_below(f64 rate, f64 shape, f64 x) {
    f64 sum = 0, stride = around(rate, sqrt(rate / fmax(shape, 1.0)), [&](f64 j) {
                     f64 chance = exp(j * log(rate) - rate - LnGamma(j + 1));
                     sum += chance * gamma_below(j * shape, x);
                     return chance * sqrt(fmax(rate, 1.0)) > 1e-13;
                 });
    return exp(-rate) + sum * stride;
}

template <class Rising> INLINE f64 reaching(f64 level, f64 guess, Rising rising) {
    auto at = [&](f64 log) { return Pair{log, rising(exp(log)) - level}; };
    Pair old = at(log(guess)), now = old;
    for (f64 step = 0.25; (now.second < 0) == (old.second < 0); step *= 2) {
        if (step > 1e3) return now.second < 0 ? bit_cast<f64>(0x7ffull << 52) : 0;
        old = now, now = at(fmin(fmax(now.first + (now.second < 0 ? step : -step), -700.0), 700.0));
    }
    for (int search = 0; search < MOST_SEARCHES && now.second != 0 && !(fabs(now.first - old.first) < 1e-12);
         search++) {
        Pair next = at(now.first - now.second * (now.first - old.first) / (now.second - old.second));
        old = (next.second < 0) == (now.second < 0) ? Pair{old.first, old.second / 2} : now, now = next;
    }
    return exp(now.first);
}

template <class UpTo> INLINE f64 count_reaching(f64 level, f64 mean, UpTo up_to) {
    return floor(reaching(level, mean + 1, up_to) * (1 - 1e-11));
}

inline __noinline__ f64 GammaQuantile(f64 level, f64 shape) {
    return reaching(level, shape, [&](f64 y) { return gamma_below(shape, y); });
}

inline __noinline__ f64 StudentQuantile(f64 level, f64 freedom) {
    auto within = [&](f64 t) { return beta_below(0.5, freedom / 2, t * t / freedom); };
    return level == 0.5 ? 0 : copysign(reaching(fabs(2 * level - 1), 1, within), level - 0.5);
}

inline __noinline__ f64 PoissonQuantile(f64 level, f64 rate) {
    return count_reaching(level, rate, [&](f64 k) { return 1 - gamma_below(k, rate); });
}

inline __noinline__ f64 NegativeBinomialQuantile(f64 level, f64 mean, f64 size) {
    return count_reaching(level, mean, [&](f64 k) { return beta_below(size, k, size / mean); });
}

inline __noinline__ f64 CompoundQuantile(f64 level, f64 rate, f64 shape) {
    auto below = [&](f64 y) { return compound_below(rate, shape, y); };
    return level <= exp(-rate) ? 0 : reaching(level, rate * shape, below);
}

template <class... Cells> INLINE Cell<f64> of(f64 value, Cells... arguments) {
    return {value, (arguments.valid && ...), (arguments.fault || ...)};
}

} // namespace special

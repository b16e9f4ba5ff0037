// Dates and timestamps in the proleptic Gregorian calendar, within the years that the host's has.
#pragma once
#include "cell.cuh"

// The years from -262143 to 262142.
constexpr i64 FIRST_DAY = -96465292, LAST_DAY = 95026236;
constexpr i64 SECOND = 1000000000, DAY = 86400 * SECOND;

struct alignas(16) Interval {
    i32 months, days;
    i64 nanoseconds;
};

template <class T> INLINE T floor_divide(T a, T b) { return a / b - (a % b < 0); }
INLINE bool is_in_calendar(i64 day) { return day >= FIRST_DAY && day <= LAST_DAY; }

// These count years from March, so that the leap day comes last, in cycles of 400 years from the year 0.
constexpr i32 CYCLE_DAYS = 146097, DAYS_BEFORE_1970 = 719468;

// Months count from January of the year 0.
INLINE i64 first_day_of(i64 months) {
    i64 year = floor_divide(months - 2, 12ll), cycle = floor_divide(year, 400ll);
    i32 month = months - 2 - 12 * year, years = year - 400 * cycle;
    return cycle * CYCLE_DAYS + years * 365 + years / 4 - years / 100 + (153 * month + 2) / 5 - DAYS_BEFORE_1970;
}

struct Date {
    i32 year, month, day;
    INLINE Date(i32 since_1970) {
        i32 cycle = floor_divide(since_1970 + DAYS_BEFORE_1970, CYCLE_DAYS);
        u32 days = since_1970 + DAYS_BEFORE_1970 - cycle * CYCLE_DAYS;
        u32 years = (days - days / 1460 + days / 36524 - days / (CYCLE_DAYS - 1)) / 365;
        u32 in_year = days - (years * 365 + years / 4 - years / 100), from_march = (5 * in_year + 2) / 153;
        year = 400 * cycle + years + (from_march >= 10), month = (from_march + 2) % 12 + 1;
        day = in_year - (153 * from_march + 2) / 5 + 1;
    }
    INLINE i64 months() const { return 12ll * year + month - 1; }
};

// Pairs of a second since 1970 and the offset, in seconds, that holds from it on. The first holds before it too.
struct Zone {
    const i64* changes;
    i32 words;
    INLINE i64 offset(i64 second) const {
        i32 earlier = first_not_below(words / 2 - 1, [&](i32 at) INLINED { return changes[2 * at + 2] <= second; });
        return changes[2 * earlier + 1];
    }
};
struct Utc {
    INLINE i64 offset(i64) const { return 0; }
};

// What a clock and a calendar show, for a time in ticks of TICK nanoseconds.
template <i64 TICK> struct Local {
    i64 day, nanosecond, offset;
    template <class AnyZone> INLINE Local(i64 ticks, AnyZone zone) {
        day = floor_divide(ticks, DAY / TICK), nanosecond = (u64(ticks) - u64(day) * (DAY / TICK)) * TICK;
        offset = zone.offset(day * 86400 + nanosecond / SECOND) * SECOND;
        pass(offset);
    }
    INLINE void pass(i64 nanoseconds) {
        i64 carried = floor_divide(nanosecond + nanoseconds % DAY, DAY);
        day += nanoseconds / DAY + carried, nanosecond += nanoseconds % DAY - carried * DAY;
    }
    INLINE i32 days_since_monday() const { return day + 3 - 7 * floor_divide(day + 3, 7ll); }
    // At the same offset. It fails outside the calendar and the range of the ticks.
    template <class A, class B> INLINE Cell<i64> ticks(Cell<A> a, Cell<B> b, bool fails) {
        pass(-offset);
        i128 value = i128(day) * (DAY / TICK) + nanosecond / TICK;
        return from(i64(value), a, b, fails || !is_in_calendar(day) || value != i64(value));
    }
};

enum Part {
    Year,
    Quarter,
    Month,
    Week,
    Day,
    Hour,
    Minute,
    Second,
    Millisecond,
    Microsecond,
    DayOfYear,
    DayOfWeek,
    IsoDayOfWeek,
    IsoYear
};

INLINE constexpr i64 nanoseconds_in(Part part) {
    return part == Hour          ? 3600 * SECOND
           : part == Minute      ? 60 * SECOND
           : part == Second      ? SECOND
           : part == Millisecond ? 1000000
           : part == Microsecond ? 1000
                                 : DAY;
}

// Outside the calendar it is NULL.
template <Part PART, i64 TICK, class T, class AnyZone> INLINE Cell<i32> date_part(Cell<T> a, AnyZone zone) {
    Local<TICK> time(a.value, zone);
    // A week belongs to the year of its Thursday.
    i32 day = time.day + (PART == Week || PART == IsoYear ? 3 - time.days_since_monday() : 0);
    Date date(day);
    i32 in_year = day - first_day_of(12ll * date.year);
    i32 value = PART == Year || PART == IsoYear ? date.year
                : PART == Quarter               ? (date.month + 2) / 3
                : PART == Month                 ? date.month
                : PART == Week                  ? in_year / 7 + 1
                : PART == Day                   ? date.day
                : PART == DayOfYear             ? in_year + 1
                : PART == DayOfWeek             ? (time.days_since_monday() + 1) % 7
                : PART == IsoDayOfWeek          ? time.days_since_monday() + 1
                                                : time.nanosecond %
                                                      nanoseconds_in(PART == Hour     ? Day
                                                                     : PART == Minute ? Hour
                                                                                      : Minute) /
                                                      nanoseconds_in(PART);
    bool needs_calendar = TICK != DAY || nanoseconds_in(PART) == DAY;
    return {value, a.valid && (!needs_calendar || is_in_calendar(time.day)), a.fault};
}

template <Part PART, i64 TICK, class AnyZone> INLINE Cell<i64> date_trunc(Cell<i64> a, AnyZone zone) {
    Local<TICK> time(a.value, zone);
    bool fails = !is_in_calendar(time.day);
    Date date(time.day);
    if (PART <= Month)
        time.day = first_day_of(date.months() - (date.month - 1) % (PART == Year ? 12 : PART == Quarter ? 3 : 1));
    if (PART == Week) time.day -= time.days_since_monday();
    time.nanosecond -= time.nanosecond % nanoseconds_in(PART);
    return time.ticks(a, a, fails);
}

// Months first, staying within the month; then days; then the rest, of which a date takes whole days.
template <int SIGN, i64 TICK, class T, class AnyZone>
INLINE Cell<T> add_interval(Cell<T> a, Cell<Interval> b, AnyZone zone) {
    Local<TICK> time(a.value, zone);
    bool fails = !is_in_calendar(time.day);
    if (b.value.months) {
        Date date(time.day);
        i64 months = date.months() + SIGN * i64(b.value.months);
        time.day = min(first_day_of(months) + date.day, first_day_of(months + 1)) - 1;
    }
    fails |= !is_in_calendar(time.day);
    time.day += SIGN * (b.value.days + b.value.nanoseconds / DAY);
    if (TICK != DAY) time.pass(SIGN * (b.value.nanoseconds % DAY));
    Cell<i64> sum = time.ticks(a, b, fails);
    return {T(sum.value), sum.valid, sum.fault};
}

template <int SIGN> INLINE Cell<i64> add_ticks(Cell<i64> a, Cell<i64> b) {
    i128 value = a.value + SIGN * i128(b.value);
    return from(i64(value), a, b, value != i64(value));
}

// Changes the unit of a date or timestamp.
template <CastMode MODE, class From> INLINE Cell<i64> retime(Cell<From> a, i64 times, i64 per) {
    i64 product = i64(u64(i64(a.value)) * times);
    return checked<MODE>(product / per, a, __mul64hi(a.value, times) == product >> 63);
}

template <i64 TICK, class AnyZone> INLINE Cell<i32> day_of(Cell<i64> a, AnyZone zone) {
    i64 day = Local<TICK>(a.value, zone).day;
    return from(i32(day), a, !is_in_calendar(day));
}

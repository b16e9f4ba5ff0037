//! Dates and times as they are written in CSV files. The order of day and month is not in the
//! value, so each order is a way of reading that a column may or may not survive.

use chrono::{Month, NaiveDate};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DateOrder {
    /// Only what needs no convention: the year first, or the month as a word.
    YearFirst,
    DayFirst,
    MonthFirst,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Calendar {
    pub order: DateOrder,
    /// Whether a year may have two digits, which POSIX places in 1969 to 2068.
    pub short_years: bool,
}

/// A moment in UTC.
pub(super) struct Moment {
    pub seconds: i64,
    pub nanoseconds: i64,
}

/// Takes up to `most` digits off the front. Returns their value and how many there were.
fn digits(text: &mut &[u8], most: usize) -> Option<(u32, usize)> {
    let count = text.iter().take(most).take_while(|byte| byte.is_ascii_digit()).count();
    let value = text.split_off(..count)?.iter().fold(0, |sum, byte| 10 * sum + u32::from(byte - b'0'));
    (count > 0).then_some((value, count))
}

fn take(text: &mut &[u8], prefix: &[u8]) -> bool {
    let found = text.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix));
    found && text.split_off(..prefix.len()).is_some()
}

/// A number and its digits, or a month's name with no digits.
fn part(text: &mut &[u8]) -> Option<(u32, usize)> {
    digits(text, 4).or_else(|| {
        let word = text.split_off(..text.iter().take_while(|byte| byte.is_ascii_alphabetic()).count())?;
        Some((str::from_utf8(word).ok()?.parse::<Month>().ok()?.number_from_month(), 0))
    })
}

impl Calendar {
    /// Takes a date off the front, as days since 1970.
    fn take_date(self, text: &mut &[u8]) -> Option<i32> {
        let first = part(text)?;
        let separator = *text.split_off_first().filter(|byte| b"-/. ".contains(byte))?;
        let second = part(text)?;
        (take(text, b", ") || take(text, &[separator])).then_some(())?;
        let third = digits(text, 4)?;
        let (year, month, day) = match (first.1, second.1, self.order) {
            (4, 0..=2, _) if third.1 <= 2 => (first, second, third),
            (0, 1..=2, _) => (third, first, second),
            (1..=2, 0, _) => (third, second, first),
            _ if separator == b' ' => return None,
            (1..=2, 1..=2, DateOrder::DayFirst) => (third, second, first),
            (1..=2, 1..=2, DateOrder::MonthFirst) => (third, first, second),
            _ => return None,
        };
        let year = match year {
            (year, 4) => year,
            (year, 2) if self.short_years => year + if year < 69 { 2000 } else { 1900 },
            _ => return None,
        };
        Some(NaiveDate::from_ymd_opt(year as i32, month.0, day.0)?.to_epoch_days())
    }

    pub fn date(self, mut text: &[u8]) -> Option<i32> {
        self.take_date(&mut text).filter(|_| text.is_empty())
    }

    /// A date, perhaps with a time, perhaps with an offset from UTC.
    pub fn moment(self, mut text: &[u8]) -> Option<Moment> {
        let text = &mut text;
        let mut moment = Moment { seconds: 86_400 * i64::from(self.take_date(text)?), nanoseconds: 0 };
        if take(text, b"T") || take(text, b" ") {
            let sixtieths = |text: &mut &[u8]| digits(text, 2).filter(|&(n, count)| n < 60 && count == 2).map(|n| n.0);
            let hour = digits(text, 2)?.0;
            let minute = take(text, b":").then(|| sixtieths(text))??;
            let second = if take(text, b":") { sixtieths(text)? } else { 0 };
            if take(text, b".") {
                let (fraction, count) = digits(text, 9)?;
                moment.nanoseconds = i64::from(fraction) * 10i64.pow(9 - count as u32);
            }
            take(text, b" ");
            let hour = match (take(text, b"am"), take(text, b"pm")) {
                (false, false) if hour < 24 => hour,
                (morning, later) if morning != later && (1..=12).contains(&hour) => hour % 12 + 12 * u32::from(later),
                _ => return None,
            };
            moment.seconds += i64::from(3600 * hour + 60 * minute + second);
            let ahead = take(text, b"+");
            if ahead || take(text, b"-") {
                let hours = digits(text, 2).filter(|hours| hours.0 < 24)?.0;
                let minutes = if take(text, b":") || !text.is_empty() { sixtieths(text)? } else { 0 };
                moment.seconds += i64::from(3600 * hours + 60 * minutes) * if ahead { -1 } else { 1 };
            } else if !take(text, b"Z") {
                take(text, b"UTC");
            }
        }
        text.is_empty().then_some(moment)
    }
}

#[cfg(test)]
mod tests {
    use super::DateOrder::*;
    use super::*;

    #[test]
    fn each_order_reads_its_own_dates() {
        let (january_2, february_1) = (Some(19_724), Some(19_754));
        for (text, expected) in [
            ("2024-02-01", [february_1; 3]),
            ("2024/2/1", [february_1; 3]),
            ("1 Feb 2024", [february_1; 3]),
            ("February 1, 2024", [february_1; 3]),
            ("01/02/2024", [None, february_1, january_2]),
            ("13.01.2024", [None, Some(19_735), None]),
            ("01/02/24", [None; 3]),
            ("2023-02-29", [None; 3]),
            ("2024-02/01", [None; 3]),
        ] {
            let read = |order| Calendar { order, short_years: false }.date(text.as_bytes());
            assert_eq!([YearFirst, DayFirst, MonthFirst].map(read), expected, "{text}");
        }
    }

    #[test]
    fn times_are_in_utc() {
        let calendar = Calendar { order: MonthFirst, short_years: true };
        let read = |text: &str| calendar.moment(text.as_bytes()).map(|moment| (moment.seconds, moment.nanoseconds));
        assert_eq!(read("1970-01-01T02:00:01.25+01:30"), Some((1801, 250_000_000)));
        assert_eq!(read("1/2/70 12:05 AM"), Some((86_700, 0)));
        assert_eq!(read("1970-01-01 13:00:00Z"), read("1/1/1970 1:00:00 pm"));
        assert_eq!(["1970-01-01 24:00", "1970-01-01 13:00 pm", "1970-01-01 1"].map(read), [None; 3]);
    }
}

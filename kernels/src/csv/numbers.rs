//! Numbers as they are written in CSV files.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DecimalMark {
    Point,
    Comma,
}

const MINUS_SIGN: &str = "\u{2212}";
const GROUPING_SPACES: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'];
const SYMBOLS: [char; 9] = ['$', '€', '£', '¥', '₹', '₩', '₽', '%', '°'];
const MOST_UNIT_CHARACTERS: usize = 4;

#[inline(always)]
fn unsigned(value: &[u8]) -> (bool, &[u8]) {
    match value {
        [b'-', rest @ ..] | [0xe2, 0x88, 0x92, rest @ ..] => (true, rest),
        [b'+', rest @ ..] => (false, rest),
        _ => (false, value),
    }
}

/// Whether the value is digits that a number would spoil: a postal code with a leading zero, a
/// telephone number, or an identifier too long for an integer.
#[inline(always)]
pub(super) fn is_code(value: &[u8]) -> bool {
    const LEAST_TELEPHONE_DIGITS: usize = 9;
    const MOST_SAFE_DIGITS: usize = 18;
    let digits = unsigned(value).1;
    let all_digits = || digits.iter().all(u8::is_ascii_digit);
    match value {
        [b'0', b'0'..=b'9', ..] => all_digits(),
        [b'+', ..] if digits.len() >= LEAST_TELEPHONE_DIGITS => all_digits(),
        _ => digits.len() > MOST_SAFE_DIGITS && all_digits() && whole(value).is_none(),
    }
}

#[inline(always)]
fn whole(value: &[u8]) -> Option<i64> {
    let (negative, digits) = unsigned(value);
    let add = |sum: u64, byte: &u8| sum.checked_mul(10)?.checked_add(u64::from(char::from(*byte).to_digit(10)?));
    let size = digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())?;
    if negative { 0i64.checked_sub_unsigned(size) } else { size.try_into().ok() }
}

#[inline(always)]
pub(super) fn integer(value: &[u8]) -> Option<i64> {
    whole(value).filter(|_| !is_code(value))
}

#[inline(always)]
pub(super) fn number(value: &[u8], mark: DecimalMark) -> Option<f64> {
    if is_code(value) { None } else { any_number(value, mark) }
}

#[inline(always)]
fn any_number(value: &[u8], mark: DecimalMark) -> Option<f64> {
    if mark == DecimalMark::Point
        && let Ok(number) = fast_float2::parse(value)
    {
        return Some(number);
    }
    local_number(value, mark)
}

/// A number with a decimal comma, a typographic minus, or its thousands set apart.
fn local_number(value: &[u8], mark: DecimalMark) -> Option<f64> {
    let (decimal, grouping) = if mark == DecimalMark::Point { (b'.', b',') } else { (b',', b'.') };
    let (negative, value) = unsigned(value);
    let mut plain = [0; 64];
    let plain = plain.get_mut(..value.len())?;
    let digits = |text: &[u8]| text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let (first, mut rest) = value.split_at(digits(value));
    plain[..first.len()].copy_from_slice(first);
    let (mut length, mut last_group) = (first.len(), 3);
    if (1..=3).contains(&length) && first[0] != b'0' {
        let space = |rest: &[u8]| {
            let next = rest.utf8_chunks().next()?.valid().chars().next()?;
            GROUPING_SPACES.contains(&next).then(|| next.len_utf8())
        };
        while rest.first().is_some_and(|&byte| byte != decimal)
            && let Some(gap) = if rest[0] == grouping { Some(1) } else { space(rest) }
        {
            last_group = digits(&rest[gap..]);
            // India groups by two above the first thousand.
            if last_group != 3 && (last_group != 2 || rest[0] != b',') {
                return None;
            }
            plain[length..][..last_group].copy_from_slice(&rest[gap..][..last_group]);
            (length, rest) = (length + last_group, &rest[gap + last_group..]);
        }
    }
    if last_group != 3 || rest.contains(&grouping) || matches!(value, [b'+' | b'-', ..]) {
        return None;
    }
    for (to, &byte) in plain[length..].iter_mut().zip(rest) {
        *to = if byte == decimal { b'.' } else { byte };
    }
    let size: f64 = fast_float2::parse(&plain[..length + rest.len()]).ok()?;
    Some(if negative { -size } else { size })
}

/// The number in a value that may also have leading zeros, a currency, a unit after a space, or
/// an accountant's sign.
pub(super) fn amount(value: &[u8], mark: DecimalMark) -> Option<f64> {
    if let Some(number) = any_number(value, mark) {
        return Some(number);
    }
    let bare = |text| str::trim_matches(text, |c: char| c.is_whitespace() || SYMBOLS.contains(&c));
    let mut text = str::from_utf8(value).ok()?;
    if let Some((front, unit)) = text.rsplit_once(char::is_whitespace)
        && unit.chars().count() <= MOST_UNIT_CHARACTERS
        && !unit.contains(|c: char| c.is_ascii_digit() || c == ')')
    {
        text = front;
    }
    text = bare(text);
    let in_brackets = text.strip_prefix('(').and_then(|text| text.strip_suffix(')'));
    let negative = in_brackets.or(text.strip_suffix('-')).or(text.strip_prefix('-')).or(text.strip_prefix(MINUS_SIGN));
    let size = any_number(bare(negative.unwrap_or(text)).as_bytes(), mark)?;
    Some(if negative.is_some() { -size.abs() } else { size })
}

#[cfg(test)]
mod tests {
    use super::DecimalMark::{Comma, Point};
    use super::*;

    #[test]
    fn each_mark_reads_only_its_own_numbers() {
        for (text, point, comma) in [
            ("1,234.5", Some(1234.5), None),
            ("1.234,5", None, Some(1234.5)),
            ("1\u{a0}234,5", None, Some(1234.5)),
            ("1.234", Some(1.234), Some(1234.0)),
            ("0.234", Some(0.234), None),
            ("12,34,567", Some(1234567.0), None),
            ("3,25", None, Some(3.25)),
            ("\u{2212}2,5e2", None, Some(-250.0)),
            ("1,2,3", None, None),
            ("1.2.3", None, None),
            ("--1", None, None),
            ("01234", None, None),
            ("+4912345678", None, None),
            ("92233720368547758080", None, None),
        ] {
            assert_eq!([Point, Comma].map(|mark| number(text.as_bytes(), mark)), [point, comma], "{text}");
        }
    }

    #[test]
    fn integers_reach_both_ends() {
        for value in [i64::MIN, -1, 0, i64::MAX] {
            assert_eq!(integer(value.to_string().as_bytes()), Some(value));
        }
        assert_eq!(["9223372036854775808", "-", "007", "1.0"].map(|text| integer(text.as_bytes())), [None; 4]);
    }

    #[test]
    fn amounts() {
        let found = ["$1,200.50", "-$3", "($4.50)", "5-", "12 kg", "7%", "007", "ca. 5", "12 Main Street"];
        let expected = [1200.5, -3.0, -4.5, -5.0, 12.0, 7.0, 7.0].map(Some);
        assert_eq!(found.map(|text| amount(text.as_bytes(), Point))[..], [&expected[..], &[None; 2]].concat());
    }
}

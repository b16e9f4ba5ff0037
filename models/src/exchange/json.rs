//! JSON as XGBoost writes it: as text, where NaN may stand bare, or as Universal Binary JSON.

use serde_json::{Map, Value};

use super::Parsed;

const MOST_DEPTH: usize = 32;

pub(super) fn parse(bytes: &[u8]) -> Parsed<Value> {
    // In UBJSON a key starts with the type of its length.
    if bytes.get(1).is_some_and(|marker| b"iUIlL$#".contains(marker)) {
        let mut rest = &bytes[1..];
        return binary_value(b'{', &mut rest, 0).filter(|_| rest.is_empty()).ok_or("its UBJSON is damaged".into());
    }
    serde_json::from_slice(&without_bare_words(bytes)).map_err(|cause| format!("its JSON is damaged: {cause}"))
}

/// NaN becomes null, and Infinity a number too large for a Float32.
fn without_bare_words(mut rest: &[u8]) -> Vec<u8> {
    let (mut text, mut is_quoted) = (Vec::with_capacity(rest.len()), false);
    while let Some(&byte) = rest.first() {
        let (length, new) = match byte {
            b'\\' if is_quoted => (rest.len().min(2), None),
            b'N' if !is_quoted && rest.starts_with(b"NaN") => (3, Some(&b"null"[..])),
            b'I' if !is_quoted && rest.starts_with(b"Infinity") => (8, Some(&b"1e300"[..])),
            _ => (1, None),
        };
        is_quoted ^= byte == b'"';
        text.extend_from_slice(new.unwrap_or(&rest[..length]));
        rest = &rest[length..];
    }
    text
}

fn take<const BYTES: usize>(rest: &mut &[u8]) -> Option<[u8; BYTES]> {
    rest.split_off(..BYTES)?.try_into().ok()
}

fn integer(marker: u8, rest: &mut &[u8]) -> Option<i64> {
    Some(match marker {
        b'i' => i8::from_be_bytes(take(rest)?).into(),
        b'U' => u8::from_be_bytes(take(rest)?).into(),
        b'I' => i16::from_be_bytes(take(rest)?).into(),
        b'l' => i32::from_be_bytes(take(rest)?).into(),
        b'L' => i64::from_be_bytes(take(rest)?),
        _ => return None,
    })
}

/// Each item takes a byte at least, so no honest count exceeds what is left.
fn count(rest: &mut &[u8]) -> Option<usize> {
    usize::try_from(integer(take::<1>(rest)?[0], rest)?).ok().filter(|&count| count <= rest.len())
}

fn text(rest: &mut &[u8]) -> Option<String> {
    let length = count(rest)?;
    String::from_utf8(rest.split_off(..length)?.to_vec()).ok()
}

fn skip(rest: &mut &[u8], marker: u8) -> bool {
    rest.first() == Some(&marker) && rest.split_off_first().is_some()
}

fn binary_value(marker: u8, rest: &mut &[u8], depth: usize) -> Option<Value> {
    let finite = |value: f64| Value::from(value.clamp(-1e300, 1e300));
    Some(match marker {
        b'Z' => Value::Null,
        b'T' | b'F' => Value::Bool(marker == b'T'),
        b'd' => finite(f32::from_be_bytes(take(rest)?).into()),
        b'D' => finite(f64::from_be_bytes(take(rest)?)),
        b'C' => take::<1>(rest)?[0].into(),
        b'S' => text(rest)?.into(),
        b'[' | b'{' if depth < MOST_DEPTH => {
            let shared = if skip(rest, b'$') {
                Some(take::<1>(rest).filter(|marker| !b"ZTF".contains(&marker[0]))?[0])
            } else {
                None
            };
            let mut left = if skip(rest, b'#') { Some(count(rest)?) } else { None };
            let (mut items, mut fields) = (Vec::new(), Map::new());
            // Each closing bracket is two characters after its opening one.
            while left.map_or_else(|| !skip(rest, marker + 2), |left| left > 0) {
                let key = if marker == b'{' { Some(text(rest)?) } else { None };
                let value = binary_value(shared.or_else(|| rest.split_off_first().copied())?, rest, depth + 1)?;
                match key {
                    Some(key) => drop(fields.insert(key, value)),
                    None => items.push(value),
                }
                left = left.map(|left| left - 1);
            }
            if marker == b'{' { fields.into() } else { items.into() }
        }
        _ => integer(marker, rest)?.into(),
    })
}

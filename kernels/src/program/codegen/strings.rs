//! The expressions over strings.cuh.

use std::sync::LazyLock;

use arrow::array::{Array, StringViewArray};
use arrow::datatypes::DataType;

use super::{Words, c_type};
use crate::column::texts::pack;
use crate::program::{Graph, NodeId, Op, is_text};

const IS_CASED: u64 = 1 << 32;
const IS_IGNORED: u64 = 1 << 33;

/// Two words for each character that matters, in order: its code with what it is to a final sigma
/// beside it, and the UTF-8 that it becomes, or 0. It is made of the answers of the host's functions.
fn case_table(convert: fn(&str) -> String) -> Vec<u64> {
    let ends_word = |before: String| convert(&(before + "Σ")).ends_with('ς');
    let entry = |character: char| {
        let (own, mut bytes) = (character.to_string(), [0; 8]);
        let changed = Some(convert(&own)).filter(|changed| *changed != own).unwrap_or_default();
        bytes[..changed.len()].copy_from_slice(changed.as_bytes());
        let role = match ends_word(format!("a{own}")) {
            true if ends_word(own) => IS_CASED,
            true => IS_IGNORED,
            false => 0,
        };
        (role != 0 || !changed.is_empty()).then(|| [u64::from(character) | role, u64::from_le_bytes(bytes)])
    };
    // The other planes have only ideographs and private characters.
    ('\0'..'\u{20000}').chain('\u{e0000}'..'\u{e1000}').filter_map(entry).flatten().collect()
}

static UPPER_CASE: LazyLock<Vec<u64>> = LazyLock::new(|| case_table(str::to_uppercase));
static LOWER_CASE: LazyLock<Vec<u64>> = LazyLock::new(|| case_table(str::to_lowercase));

impl Words {
    /// The code for the address of a table for `text_at`.
    pub(super) fn texts(&mut self, texts: &dyn Array) -> Option<String> {
        let (views, mut bytes) = pack(texts, |_| Ok(16 * texts.len() as u64)).ok()?;
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        let tail = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        Some(self.address_of("u64", bytemuck::cast_slice(&views).iter().copied().chain(tail).collect()))
    }

    pub(super) fn text(&mut self, text: &dyn Array) -> Option<String> {
        let (views, bytes) = pack(text, |_| Ok(0)).ok()?;
        match bytes.is_empty() {
            true => Some(self.add("Text", bytemuck::cast_slice(&views))),
            false => Some(format!("text_at({}, 0)", self.texts(text)?)),
        }
    }

    fn arena(&mut self) -> String {
        self.arenas.push(self.words.len());
        self.add("Arena*", &[0])
    }
}

pub(super) fn category(keys: &[String], a: &str, words: &mut Words) -> Option<String> {
    let mut positions = Vec::from_iter(0..keys.len() as u64);
    positions.sort_by_key(|&position| &keys[position as usize]);
    let sorted = words.texts(&StringViewArray::from_iter_values(positions.iter().map(|&at| &keys[at as usize])))?;
    Some(format!("category({a}, {sorted}, {})", words.table("u64", positions)))
}

pub(super) fn convert(from: &DataType, to: &DataType, a: &str, words: &mut Words) -> Option<String> {
    match (is_text(from), is_text(to)) {
        (true, true) => Some(a.into()),
        (_, true) if from.is_integer() => Some(format!("digits_of({a}, {})", words.arena())),
        _ => None,
    }
}

impl Graph {
    /// Whether a node writes strings of its own, which only the kernel that makes columns has room for.
    pub(in crate::program) fn makes_text(&self, id: NodeId) -> bool {
        match &self[id].op {
            Op::Call(name) => matches!(&**name, "upper" | "lower" | "concat" | "||"),
            Op::Cast(_) => is_text(self.data_type(id)) && !is_text(self.data_type(self[id].args[0])),
            _ => false,
        }
    }
}

/// `types` are the arguments', of which the first is a string.
pub(super) fn function(
    name: &str,
    types: &[&DataType],
    returns: &DataType,
    args: &[String],
    words: &mut Words,
) -> Option<String> {
    let (all, a, t) = (args.join(", "), &args[0], c_type(returns)?);
    let (then_texts, then_counts) =
        (types[1..].iter().all(|given| is_text(given)), types[1..].iter().all(|given| **given == DataType::Int64));
    let of_two = |value: String| Some(format!("from({value}, {all})")).filter(|_| then_texts && t == "bool");
    let (x, y) = (format!("{a}.value"), format!("{}.value", args[args.len() - 1]));
    match (name, args.len()) {
        ("character_length", 1) if returns.is_integer() => Some(format!("from({t}(characters({x})), {a})")),
        ("octet_length", 1) if returns.is_integer() => Some(format!("from({t}({x}.length), {a})")),
        ("~~", 2) => of_two(format!("like({x}, {y})")),
        ("!~~", 2) => of_two(format!("!like({x}, {y})")),
        ("starts_with", 2) => of_two(format!("has_at({x}, 0, {y})")),
        ("ends_with", 2) => of_two(format!("has_at({x}, i64({x}.length) - {y}.length, {y})")),
        ("contains", 2) => of_two(format!("contains({x}, {y})")),
        _ if !is_text(returns) => None,
        ("substr", 2 | 3) if then_counts => Some(format!("substring({all})")),
        ("left" | "right", 2) if then_counts => Some(format!("end_of<{}>({all})", name == "left")),
        _ if !then_texts => None,
        ("btrim" | "ltrim" | "rtrim", 1 | 2) => Some(format!("trim<{}, {}>({all})", name != "rtrim", name != "ltrim")),
        ("concat", _) => Some(format!("concatenate({}, {all})", words.arena())),
        ("||", 2) => Some(format!("unless_null(concatenate({}, {all}), {all})", words.arena())),
        ("upper" | "lower", 1) => {
            let table = if name == "upper" { &UPPER_CASE } else { &LOWER_CASE };
            Some(format!(
                "change_case<{}>({a}, {}, {{{}}})",
                name == "upper",
                words.arena(),
                words.table("u64", table.to_vec())
            ))
        }
        _ => None,
    }
}

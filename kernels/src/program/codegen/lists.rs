//! The expressions over lists.cuh.

use arrow::datatypes::DataType::{self, Boolean, Int64, UInt64};

use super::{Words, c_type};
use crate::column::lists::elements_of;

pub(super) fn element(
    list: &DataType,
    to: &DataType,
    [index, width]: [usize; 2],
    a: &str,
    words: &mut Words,
) -> Option<String> {
    let (own, t) = (c_type(elements_of(list)?.0.data_type())?, c_type(to)?);
    let [index, width] = [index, width].map(|number| words.add("u32", &[number.min(u32::MAX as usize) as u64]));
    Some(format!("cast<{t}, Null>(element<{own}>({a}, {index}, {width}))"))
        .filter(|_| to.is_integer() || to.is_floating())
}

/// The first argument is a list.
pub(super) fn function(name: &str, types: &[&DataType], returns: &DataType, args: &[String]) -> Option<String> {
    let (element, a) = (elements_of(types[0])?.0.data_type(), &args[0]);
    match (name, &types[1..], returns) {
        ("array_length" | "cardinality", [], UInt64) => Some(format!("from(u64({a}.value.length), {a})")),
        ("empty", [], Boolean) => Some(format!("from({a}.value.length == 0, {a})")),
        ("array_element", [Int64], _) if returns == element => {
            Some(format!("array_element<{}>({})", c_type(element)?, args.join(", ")))
        }
        _ => None,
    }
}

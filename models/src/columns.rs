//! What a column's name and type mean for learning.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use warpframe_kernels::program::is_text;
use warpframe_kernels::sparse::is_like_sparse;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Number,
    Boolean,
    Time,
    Text,
    /// A list of numbers.
    Vector,
    Sparse,
    Other,
}

impl Kind {
    pub fn of(data_type: &DataType) -> Kind {
        match data_type {
            _ if is_text(data_type) => Kind::Text,
            DataType::Dictionary(_, values) => Kind::of(values),
            DataType::Boolean => Kind::Boolean,
            DataType::Date32 | DataType::Date64 | DataType::Timestamp(..) => Kind::Time,
            // A column with no value but NULL, as a reader of text infers it.
            DataType::Null => Kind::Number,
            _ if data_type.is_numeric() => Kind::Number,
            _ if list_item(data_type).is_some_and(|item| item.data_type().is_numeric()) => Kind::Vector,
            _ if is_like_sparse(data_type) => Kind::Sparse,
            _ => Kind::Other,
        }
    }

    /// Columns whose kinds have the same description can stand in for one another.
    pub fn description(self) -> &'static str {
        match self {
            Kind::Number | Kind::Boolean => "a number",
            Kind::Time => "a time",
            Kind::Text => "a string",
            Kind::Vector => "a list of numbers",
            Kind::Sparse => "a sparse column",
            Kind::Other => "of another type",
        }
    }
}

pub(crate) fn list_item(data_type: &DataType) -> Option<&FieldRef> {
    match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => Some(item),
        _ => None,
    }
}

/// The type of a column's single values: a list's items, a dictionary's values, or its own.
pub(crate) fn value_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => values,
        _ => list_item(data_type).map_or(data_type, |item| item.data_type()),
    }
}

/// The float type in which columns of these types are computed together. Float32 data stays
/// Float32 unless something beside it would not fit.
pub(crate) fn real_for<'a>(types: impl Iterator<Item = &'a DataType> + Clone) -> DataType {
    use DataType::*;
    // A sparse column has no say: its sums are taken apart.
    let mut values = types.filter(|t| !is_like_sparse(t)).map(value_type);
    let is_single = |t: &DataType| matches!(t, Float16 | Float32);
    let fits = |t: &DataType| is_single(t) || matches!(t, Boolean | Int8 | Int16 | UInt8 | UInt16);
    match values.clone().any(is_single) && values.all(fits) {
        true => Float32,
        false => Float64,
    }
}

/// The type that a column-wise transformer gives a column.
pub(crate) fn in_floats(data_type: &DataType) -> DataType {
    let real = real_for([data_type].into_iter());
    let item = |item: &Field| Arc::new(Field::new(item.name(), real.clone(), true));
    match data_type {
        DataType::List(old) => DataType::List(item(old)),
        DataType::LargeList(old) => DataType::LargeList(item(old)),
        DataType::FixedSizeList(old, width) => DataType::FixedSizeList(item(old), *width),
        _ => real,
    }
}

/// Whether a column's name marks it as an identifier rather than a measurement.
pub(crate) fn is_key(name: &str) -> bool {
    let lower = name.to_ascii_lowercase();
    lower == "id" || lower.ends_with("_id") || name.ends_with("Id")
}

/// The column of strings that SPLIT adds.
pub const SPLIT_COLUMN: &str = "split";

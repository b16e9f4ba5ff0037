//! The operations of a row program. SQL's have DataFusion's meaning for NULL, NaN and errors.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use serde::{Deserialize, Serialize};

use super::{Constant, Curve, Dense, Explanation, Forest, Special, Subquery};
use crate::column::Batch;
use crate::neighbours::Lookup;
use crate::simd::Real;
use crate::sparse::Sparse;
use crate::text::Terms;
use arrow::array::ArrayRef;

/// Model files hold these names and fields, and those of the types in them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Op {
    /// A column of the batch, by position.
    Input(usize),
    /// An array of one value.
    Literal(Constant),
    /// On two integers or two floats of one type. Integers wrap, except in division.
    Arithmetic(Arithmetic),
    /// On two values of one type, which [`is_plain`].
    Compare(Comparison),
    /// Where the first argument decides the result, an error in the second is no error.
    And,
    Or,
    Not,
    Negate,
    IsNull,
    /// Condition, then, otherwise. An error in the branch not taken is no error.
    If,
    Cast(CastMode),
    /// A function by name. See [`super::Functions`].
    Call(Arc<str>),

    Scale(Scale),
    /// The smaller of two floats that are neither NULL nor NaN.
    Least,
    /// A date or timestamp as Float64 seconds since 1970.
    Seconds,
    /// A Float64 as an Int64 that sorts the same way. NaN becomes NULL.
    FloatKey,
    /// The Int32 position of a value among the keys, or their count if it is not there.
    Category(Arc<Keys>),
    /// A float: 1 where a category is this one (`None` for NULL), and 0 elsewhere.
    Indicator(Option<i32>),
    /// The value at an Int32 position of this table, or its last for a position outside it.
    Pick(Constant),
    /// One number of a list that must have `width` of them. NULL in a NULL list.
    Element {
        index: usize,
        width: usize,
        column: Arc<str>,
    },
    /// A list of the arguments after the first, NULL where the first is NULL.
    List,
    /// Floats without NULLs in, several columns out. Read them with [`Op::Output`].
    Dense(Arc<Dense>),
    Output(usize),
    /// Floats without NULLs in, Float64 columns out.
    Forest(Arc<Forest>),
    Shap(Explanation),
    /// From a float to one of the same type.
    Curve(Curve),
    /// From Utf8View to a sparse column.
    Terms(Arc<Terms>),
    /// From an Int32 position to a sparse row with a 1 there, if it is below this width.
    OneHot(usize),
    /// A sparse column in, Float64 columns out.
    Sparse(Arc<Sparse>),
    /// Floats without NULLs in, Float64 columns out.
    Lookup(Arc<Lookup>),
    /// A UInt64 state with an Int64, a Float64 or a Utf8View stirred into it. It is never NULL. No model file holds it.
    Stir,
    /// Such a state as a Float64 between 0 and 1.
    Fraction,
    /// No model file holds it.
    Special(Special),
    #[serde(skip)]
    Subquery(Subquery),
}

impl Op {
    pub(super) fn has_several_outputs(&self) -> bool {
        matches!(self, Op::Dense(_) | Op::Forest(_) | Op::Shap(_) | Op::Sparse(_) | Op::Lookup(_))
    }

    /// For an operation with several outputs, over floats of type `real`.
    pub(super) fn output_types(&self, real: &DataType) -> Vec<DataType> {
        match self {
            Op::Dense(dense) => dense.output_types(real),
            Op::Forest(forest) => vec![DataType::Float64; forest.bases.len()],
            Op::Shap(explanation) => vec![DataType::Float64; explanation.forest.features],
            Op::Sparse(sparse) => vec![DataType::Float64; sparse.outputs()],
            Op::Lookup(lookup) => vec![DataType::Float64; lookup.outputs()],
            _ => Vec::new(),
        }
    }

    /// For an operation with several outputs.
    pub(super) fn outputs_on_cpu(&self, inputs: &[ArrayRef]) -> crate::Result<Vec<ArrayRef>> {
        match self {
            Op::Dense(dense) => Ok(dense.on_cpu(inputs)),
            Op::Forest(forest) => Ok(forest.on_cpu(inputs)),
            Op::Shap(explanation) => Ok(explanation.on_cpu(inputs)),
            Op::Sparse(sparse) => sparse.on_cpu(&inputs[0]),
            Op::Lookup(lookup) => {
                let Batch { rows, columns } = Batch::of_arrays(inputs[0].len(), inputs.to_vec());
                Batch { rows, columns: lookup.run(crate::Device::Cpu, &columns, rows)? }.arrays()
            }
            _ => unreachable!("it has one output"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Distinct,
    NotDistinct,
    /// As `Equal`, but the two zeros differ, as they do in IN and in `CASE x WHEN`.
    Identical,
}

/// What happens to a value that the new type cannot hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CastMode {
    Error,
    Null,
    /// Gives a column the type that a model was trained on. A fraction lost is an error too.
    Conform {
        column: Arc<str>,
    },
}

/// `(x - centre) * factor + offset` on a float. Infinity is an error that names `column`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scale {
    pub centre: f64,
    pub factor: f64,
    pub offset: f64,
    /// The result for NULL and NaN. Without it they stay as they are.
    pub fill: Option<f64>,
    pub column: Arc<str>,
}

impl Scale {
    /// One scale that does the work of `self` and then of `outer`.
    pub(super) fn then(&self, outer: &Scale) -> Scale {
        let apply_outer = |x: f64| (x - outer.centre) * outer.factor + outer.offset;
        Scale {
            centre: self.centre,
            factor: self.factor * outer.factor,
            offset: apply_outer(self.offset),
            fill: self.fill.map(apply_outer).or(outer.fill),
            column: self.column.clone(),
        }
    }

    /// Centre, factor, offset and fill. What rounding takes from the centre moves into the
    /// offset, so that data far from the origin loses nothing.
    pub(super) fn rounded<T: Real>(&self) -> [T; 4] {
        let centre: f64 = T::of(self.centre).into();
        let offset = self.offset + (centre - self.centre) * self.factor;
        [centre, self.factor, offset, self.fill.unwrap_or(f64::NAN)].map(T::of)
    }
}

/// The distinct values of an Int64 or a Utf8View column. Integers are in ascending order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Keys {
    Integers(Vec<i64>),
    Texts(Vec<String>),
}

impl Keys {
    pub fn count(&self) -> usize {
        match self {
            Keys::Integers(keys) => keys.len(),
            Keys::Texts(keys) => keys.len(),
        }
    }
}

pub(crate) fn key_of_float(value: f64) -> i64 {
    let magnitude = value.abs().to_bits() as i64;
    if value < 0.0 { -magnitude } else { magnitude }
}

/// Undoes [`Op::FloatKey`].
pub fn float_of_key(key: i64) -> f64 {
    f64::from_bits(key.unsigned_abs()).copysign(key as f64)
}

/// Whether the type's arithmetic and comparisons are operations of their own, and not calls.
pub fn is_plain(data_type: &DataType) -> bool {
    use DataType::*;
    data_type.is_integer() || matches!(data_type, Boolean | Float32 | Float64 | Date32 | Date64 | Timestamp(..))
}

pub fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_text(values),
        other => other.is_string(),
    }
}

/// How many nanoseconds one tick of a date or timestamp lasts.
pub fn tick_nanoseconds(data_type: &DataType) -> Option<i64> {
    Some(match data_type {
        DataType::Date32 => 86_400_000_000_000,
        DataType::Timestamp(TimeUnit::Second, _) => 1_000_000_000,
        DataType::Date64 | DataType::Timestamp(TimeUnit::Millisecond, _) => 1_000_000,
        DataType::Timestamp(TimeUnit::Microsecond, _) => 1_000,
        DataType::Timestamp(TimeUnit::Nanosecond, _) => 1,
        _ => return None,
    })
}

/// Ticks become seconds when multiplied by the first number and divided by the second.
pub(super) fn seconds_ratio(data_type: &DataType) -> [f64; 2] {
    let nanoseconds = tick_nanoseconds(data_type).unwrap_or(1) as f64;
    [(nanoseconds / 1e9).max(1.0), (1e9 / nanoseconds).max(1.0)]
}

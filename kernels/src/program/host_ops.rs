//! Each operation on host arrays. SQL's operations are Arrow's kernels, as in DataFusion.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int32Array, UInt32Array};
use arrow::compute::kernels::{boolean, cmp, numeric, zip::zip};
use arrow::compute::{CastOptions, cast, cast_with_options, take};
use arrow::datatypes::{DataType, Float64Type, Int32Type, Int64Type, UInt32Type};
use num_traits::Float;

use super::host_lists::{elements, list};
use super::op::{key_of_float, seconds_ratio};
use super::{Arithmetic, CastMode, Comparison, Functions, Keys, Node, Op, Operand, Scale, random};
use crate::simd::{Real, vectorized, with_real};
use crate::{Error, Result, sparse};

pub(super) fn expand(operand: &Operand, rows: usize) -> Result<ArrayRef> {
    if !operand.scalar || rows == 1 {
        return Ok(operand.array.clone());
    }
    let zeros = UInt32Array::from_value(0, rows);
    Ok(take(&operand.array, &zeros, None)?)
}

pub(super) fn apply(node: &Node, args: &[Operand], rows: usize, functions: &dyn Functions) -> Result<ArrayRef> {
    let column = |position: usize| expand(&args[position], rows);
    let to = &node.data_type;
    Ok(match &node.op {
        Op::Literal(value) => value.0.clone(),
        Op::Subquery(value) => (value.0)()?,
        Op::Arithmetic(how) => arithmetic(*how, &args[0], &args[1])?,
        Op::Compare(how) => Arc::new(compare(*how, &args[0], &args[1])?),
        Op::And => Arc::new(boolean::and_kleene(column(0)?.as_boolean(), column(1)?.as_boolean())?),
        Op::Or => Arc::new(boolean::or_kleene(column(0)?.as_boolean(), column(1)?.as_boolean())?),
        Op::Not => Arc::new(boolean::not(column(0)?.as_boolean())?),
        Op::Negate => numeric::neg_wrapping(&column(0)?)?,
        Op::IsNull => Arc::new(boolean::is_null(&column(0)?)?),
        Op::If if column(0)?.as_boolean().true_count() == rows => column(1)?,
        Op::If => zip(column(0)?.as_boolean(), &args[1], &args[2])?,
        Op::Cast(mode) => convert(&column(0)?, to, mode)?,
        Op::Call(name) => functions.call(name, args, rows, to)?,
        Op::Scale(how) => with_real!(to, T => scale::<T>(&column(0)?, how)?),
        Op::Least => with_real!(to, T => least::<T>(&column(0)?, &column(1)?)),
        Op::Seconds => seconds(&column(0)?)?,
        Op::FloatKey => {
            let key = |x: f64| (!x.is_nan()).then(|| key_of_float(x));
            let floats = column(0)?;
            Arc::new(floats.as_primitive::<Float64Type>().unary_opt::<_, Int64Type>(key))
        }
        Op::Category(keys) => Arc::new(category(&column(0)?, keys)),
        Op::Indicator(which) => with_real!(to, T => indicator::<T>(&column(0)?, *which)),
        Op::Pick(table) => {
            let within = |position: i32| (position as u32).min(table.0.len() as u32 - 1);
            take(&table.0, &column(0)?.as_primitive::<Int32Type>().unary::<_, UInt32Type>(within), None)?
        }
        Op::Curve(curve) => curve.on_cpu(&column(0)?),
        Op::Special(function) => function.on_cpu(&(0..args.len()).map(column).collect::<Result<Vec<_>>>()?),
        Op::Terms(terms) => terms.on_cpu(&column(0)?)?,
        Op::OneHot(width) => sparse::one_hot(&column(0)?, *width)?,
        Op::Stir => random::stir(&column(0)?, &column(1)?),
        Op::Fraction => random::fraction(&column(0)?),
        Op::Element { index, width, column: name } => {
            cast(&elements(&column(0)?, *index..index + 1, *width, name)?[0], to)?
        }
        Op::List => {
            let columns: Vec<ArrayRef> = (0..args.len()).map(column).collect::<Result<_>>()?;
            list(&columns[0], &columns[1..], to)?
        }
        Op::Input(_) | Op::Dense(_) | Op::Forest(_) | Op::Shap(_) | Op::Sparse(_) | Op::Lookup(_) | Op::Output(_) => {
            unreachable!("the evaluator's own")
        }
    })
}

fn arithmetic(how: Arithmetic, left: &Operand, right: &Operand) -> Result<ArrayRef> {
    let kernel = match how {
        Arithmetic::Add => numeric::add_wrapping,
        Arithmetic::Subtract => numeric::sub_wrapping,
        Arithmetic::Multiply => numeric::mul_wrapping,
        Arithmetic::Divide => numeric::div,
        Arithmetic::Remainder => numeric::rem,
    };
    Ok(kernel(left, right)?)
}

fn compare(how: Comparison, left: &Operand, right: &Operand) -> Result<BooleanArray> {
    let kernel = match how {
        Comparison::Equal => cmp::eq,
        Comparison::NotEqual => cmp::neq,
        Comparison::Less => cmp::lt,
        Comparison::LessOrEqual => cmp::lt_eq,
        Comparison::Greater => cmp::gt,
        Comparison::GreaterOrEqual => cmp::gt_eq,
        Comparison::Distinct => cmp::distinct,
        Comparison::NotDistinct => cmp::not_distinct,
        Comparison::Identical => return Ok(cmp::eq(left, right)?),
    };
    // Arrow orders floats by their bits; SQL's two zeros are equal.
    let one_zero = |operand: &Operand| {
        let mut operand = operand.clone();
        let array = &operand.array;
        if array.data_type().is_floating() {
            operand.array = with_real!(array.data_type(), T => {
                let values = T::slice(array).iter().map(|&x| if x == 0.0 { 0.0 } else { x });
                T::array(values.collect(), array.nulls().cloned())
            });
        }
        operand
    };
    Ok(kernel(&one_zero(left), &one_zero(right))?)
}

/// Arrow's cast does not use wide vectors.
fn refloated<From: Real, To: Real>(array: &ArrayRef) -> ArrayRef {
    let (values, mut converted) = (From::slice(array), Vec::with_capacity(array.len()));
    vectorized!(for (to, &x) in converted.spare_capacity_mut().iter_mut().zip(values) {
        to.write(To::of(x.into()));
    });
    // SAFETY: the loop wrote one result for each value.
    unsafe { converted.set_len(values.len()) };
    To::array(converted, array.nulls().cloned())
}

fn convert(array: &ArrayRef, to: &DataType, mode: &CastMode) -> Result<ArrayRef> {
    match (array.data_type(), to) {
        (DataType::Float32, DataType::Float64) => return Ok(refloated::<f32, f64>(array)),
        (DataType::Float64, DataType::Float32) => return Ok(refloated::<f64, f32>(array)),
        _ => {}
    }
    let options = CastOptions { safe: *mode == CastMode::Null, ..CastOptions::default() };
    let converted = cast_with_options(array, to, &options);
    let CastMode::Conform { column } = mode else {
        return Ok(converted?);
    };
    let unfit =
        |cause: &dyn std::fmt::Display| Error::Data(format!("column \"{column}\" was {to} in training: {cause}"));
    let converted = converted.map_err(|error| unfit(&error))?;
    if (to.is_integer() || *to == DataType::Boolean) && array.data_type().is_numeric() {
        let operand = |array| Operand { array, scalar: false };
        let (given, kept) = (cast(array, &DataType::Float64)?, cast(&converted, &DataType::Float64)?);
        if compare(Comparison::NotEqual, &operand(given), &operand(kept))?.true_count() > 0 {
            return Err(unfit(&"it now has a value that this type cannot hold"));
        }
    }
    Ok(converted)
}

#[inline(always)]
pub(super) fn scaled<T: Real>(x: T, [centre, factor, offset, fill]: [T; 4]) -> T {
    let scaled = (x - centre) * factor + offset;
    if Float::is_nan(x) { fill } else { scaled }
}

fn scale<T: Real>(array: &ArrayRef, how: &Scale) -> Result<ArrayRef> {
    #[inline(always)]
    fn write<T: Real>(values: &[T], how: [T; 4], to: &mut [MaybeUninit<T>]) -> bool {
        let mut infinities = 0u32;
        for (to, &x) in to.iter_mut().zip(values) {
            infinities |= u32::from(Float::abs(x) == <T as Float>::infinity());
            to.write(scaled(x, how));
        }
        infinities != 0
    }
    let values = T::or_nan(array);
    let mut scaled = Vec::with_capacity(values.len());
    let infinite = vectorized!(write(&values, how.rounded(), scaled.spare_capacity_mut()));
    if infinite {
        return Err(Error::Infinity(how.column.to_string()));
    }
    // SAFETY: the loop wrote one result for each value.
    unsafe { scaled.set_len(values.len()) };
    let nulls = array.nulls().filter(|_| how.fill.is_none());
    Ok(T::array(scaled, nulls.cloned()))
}

fn least<T: Real>(left: &ArrayRef, right: &ArrayRef) -> ArrayRef {
    let pairs = T::slice(left).iter().zip(T::slice(right));
    T::array(pairs.map(|(&a, &b)| if a < b { a } else { b }).collect(), None)
}

fn seconds(array: &ArrayRef) -> Result<ArrayRef> {
    let [times, per] = seconds_ratio(array.data_type());
    let ticks = cast(array, &DataType::Int64)?;
    let seconds = |tick: i64| tick as f64 * times / per;
    Ok(Arc::new(ticks.as_primitive::<Int64Type>().unary::<_, Float64Type>(seconds)))
}

fn category(array: &ArrayRef, keys: &Keys) -> Int32Array {
    match keys {
        Keys::Integers(keys) => {
            let position = |key| keys.binary_search(&key).unwrap_or(keys.len()) as i32;
            array.as_primitive::<Int64Type>().unary(position)
        }
        Keys::Texts(keys) => {
            let positions: HashMap<&str, i32, ahash::RandomState> = keys.iter().map(String::as_str).zip(0..).collect();
            let position = |text| *positions.get(text).unwrap_or(&(keys.len() as i32));
            Int32Array::from_unary(array.as_string_view(), position)
        }
    }
}

fn indicator<T: Real>(categories: &ArrayRef, which: Option<i32>) -> ArrayRef {
    let flag = |set: bool| T::of(f64::from(u8::from(set)));
    let values = categories.as_primitive::<Int32Type>().values().iter();
    let (wanted, [no, yes]) = (which.unwrap_or(-1), [false, true].map(flag));
    let mut flags: Vec<T> = vectorized!(values.map(|&value| if value == wanted { yes } else { no }).collect());
    if let Some(nulls) = categories.nulls() {
        for row in (!nulls.inner()).set_indices() {
            flags[row] = flag(which.is_none());
        }
    }
    T::array(flags, None)
}

//! The expressions over decimals.cuh.

use arrow::datatypes::DataType::{self, Decimal128};

use super::{Words, c_type};

impl Words {
    fn power_of_ten(&mut self, digits: i8) -> Option<String> {
        let power = 10i128.checked_pow(digits.try_into().ok()?)?;
        Some(self.add("i128", bytemuck::cast_slice(&[power])))
    }
}

pub(super) fn convert(from: &DataType, to: &DataType, mode: &str, a: &str, words: &mut Words) -> Option<String> {
    let t = c_type(to)?;
    match (from, to) {
        (&Decimal128(_, scale), _) if to.is_floating() => {
            let divisor = words.real(&DataType::Float64, 10f64.powi(scale.into()));
            Some(format!("from({t}(f64({a}.value) / {divisor}), {a})"))
        }
        (&Decimal128(_, scale), _) if to.is_integer() => {
            Some(format!("integer_of_decimal<{t}, {mode}>({a}, {})", words.power_of_ten(scale)?))
        }
        (_, &Decimal128(precision, scale)) => {
            let (function, factor) = match *from {
                Decimal128(digits, old) if old == scale && digits <= precision => {
                    return Some(format!("resized<{t}>({a})"));
                }
                Decimal128(_, old) if old > scale => ("scale_down", words.power_of_ten(old - scale)?),
                Decimal128(_, old) => ("scale_up", words.power_of_ten(scale - old)?),
                _ if from.is_integer() => ("scale_up", words.power_of_ten(scale)?),
                _ if from.is_floating() => {
                    ("decimal_of_float", words.real(&DataType::Float64, 10f64.powi(scale.into())))
                }
                _ => return None,
            };
            Some(format!("{function}<{t}, {mode}>({a}, {factor}, {})", words.power_of_ten(precision as i8)?))
        }
        _ => None,
    }
}

/// A quotient has the digits of `returns`, without rounding.
pub(super) fn function(
    name: &str,
    types: &[&DataType],
    returns: &DataType,
    args: &[String],
    words: &mut Words,
) -> Option<String> {
    let (&[&Decimal128(_, left), &Decimal128(_, right)], &Decimal128(_, scale), [a, b]) = (types, returns, args) else {
        return None;
    };
    let (function, shifts) = match name {
        "+" => ("add", [scale - left, scale - right]),
        "-" => ("subtract", [scale - left, scale - right]),
        "%" => ("remainder", [scale - left, scale - right]),
        "*" if left + right == scale => ("multiply", [0, 0]),
        "/" => ("divide", [(scale - left + right).max(0), (left - right - scale).max(0)]),
        _ => return None,
    };
    let mut aligned = |own: &str, other: &str, shift: i8| match shift {
        0 => Some(format!("resized<i128>({own})")),
        _ => Some(format!("aligned({own}, {other}, {})", words.power_of_ten(shift)?)),
    };
    let (x, y) = (aligned(a, b, shifts[0])?, aligned(b, a, shifts[1])?);
    Some(format!("resized<{}>(decimal_{function}({x}, {y}))", c_type(returns)?))
}

//! Turns a node into a CUDA expression over the functions of `cell.cuh` and its neighbours.
//!
//! Only type names, node numbers and the fixed strings of this file reach the source. Literals
//! and fitted numbers go into words that travel beside it, and users' text goes nowhere.

mod decimals;
mod lists;
mod strings;
mod times;

use std::hint::black_box;
use std::mem::discriminant;

use arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};

use super::curve::negative_branch;
use super::{Arithmetic, CastMode, Comparison, Constant, Curve, Graph, Keys, Node, NodeId, Op, is_plain, is_text};
use crate::column::lists::elements_of;
use crate::column::{device_bits, unpacked};
use crate::simd::with_real;

/// The numbers that one output's code reads at run time.
#[derive(Default)]
pub(super) struct Words {
    pub words: Vec<u64>,
    /// Arrays to upload, each with the word that is to hold its address.
    pub tables: Vec<(usize, Vec<u64>)>,
    /// The words that are to hold the address of the `Arena`.
    pub arenas: Vec<usize>,
    /// Set where the code is known already, and only the words are wanted.
    pub without_code: bool,
}

impl Words {
    /// Adds `words`, and returns the code that reads them as one value of `c_type`.
    pub fn add(&mut self, c_type: &str, words: &[u64]) -> String {
        self.words.extend(words);
        if self.without_code { String::new() } else { format!("w.get<{c_type}>({})", self.words.len() - words.len()) }
    }

    fn real(&mut self, data_type: &DataType, value: f64) -> String {
        match data_type {
            DataType::Float32 => self.add("f32", &[u64::from((value as f32).to_bits())]),
            _ => self.add("f64", &[value.to_bits()]),
        }
    }

    fn address_of(&mut self, c_type: &str, table: Vec<u64>) -> String {
        self.tables.push((self.words.len(), table));
        self.add(&format!("const {c_type}*"), &[0])
    }

    /// The code for the table's address and length.
    fn table(&mut self, c_type: &str, table: Vec<u64>) -> String {
        let length = self.add("i32", &[table.len() as u64]);
        format!("{}, {length}", self.address_of(c_type, table))
    }

    fn value(&mut self, value: &ArrayRef) -> Option<String> {
        let t = c_type(value.data_type())?;
        match is_text(value.data_type()) {
            _ if value.logical_null_count() > 0 => Some(format!("null<{t}>()")),
            true => Some(format!("literal({})", self.text(value)?)),
            false if t == "List" => None,
            false => Some(format!("literal({})", self.add(t, &Constant(value.clone()).words()?))),
        }
    }
}

pub(super) fn c_type(data_type: &DataType) -> Option<&'static str> {
    use DataType::*;
    Some(match unpacked(data_type) {
        Boolean => "bool",
        Int8 => "i8",
        Int16 => "i16",
        Int32 | Date32 => "i32",
        Int64 | Date64 | Timestamp(..) | Duration(_) => "i64",
        UInt8 => "u8",
        UInt16 => "u16",
        UInt32 => "u32",
        UInt64 => "u64",
        Float32 => "f32",
        Float64 => "f64",
        Decimal128(..) => {
            if device_bits(data_type)? == 64 {
                "i64"
            } else {
                "i128"
            }
        }
        Interval(_) => device_bits(data_type).map(|_| "Interval")?,
        text if is_text(text) => "Text",
        list => elements_of(list).map(|_| "List")?,
    })
}

/// Whether the host's result of an operation without a defined value has its sign bit set.
macro_rules! negative_nan {
    ($data_type:expr, $x:expr, $operation:expr) => {
        with_real!($data_type, T => {
            let operation: fn(T) -> T = $operation;
            black_box(operation(black_box($x as T))).is_sign_negative()
        })
    };
}

/// Whether two nodes with like arguments certainly get the same expression. It knows only the
/// operations that wide tables repeat.
pub(super) fn same_expression(a: &Node, b: &Node) -> bool {
    a.data_type == b.data_type
        && match (&a.op, &b.op) {
            (Op::Scale(a), Op::Scale(b)) => a.fill.is_some() == b.fill.is_some(),
            (Op::Cast(a), Op::Cast(b)) => discriminant(a) == discriminant(b),
            (Op::Curve(a), Op::Curve(b)) => discriminant(a) == discriminant(b),

            (Op::Input(_), Op::Input(_))
            | (Op::Indicator(_), Op::Indicator(_))
            | (Op::Element { .. }, Op::Element { .. }) => true,
            _ => false,
        }
}

/// The expression for a node whose arguments are the variables `args`, if a kernel can compute it.
pub(super) fn expression(graph: &Graph, id: NodeId, args: &[String], words: &mut Words) -> Option<String> {
    let node = &graph[id];
    let t = c_type(&node.data_type)?;
    let arg_type = |position: usize| graph.data_type(node.args[position]);
    (0..args.len()).try_for_each(|position| c_type(arg_type(position)).map(drop))?;
    let call = |function: &str| format!("{function}({})", args.join(", "));
    let a = args.first().map_or("", String::as_str);
    Some(match &node.op {
        Op::Literal(value) => words.value(&value.0)?,
        // Before the statement runs, it is only asked whether there is a kernel.
        Op::Subquery(value) => words.value(&(value.0)().unwrap_or_else(|_| new_null_array(&node.data_type, 1)))?,
        Op::Arithmetic(how) if is_plain(&node.data_type) => arithmetic(*how, &node.data_type, a, &args[1])?,
        Op::Compare(how) if is_ordered(arg_type(0)) => compare(*how, a, &args[1]),
        Op::Negate if is_ordered(&node.data_type) && t != "Text" => call("negate"),
        Op::And => call("logical_and"),
        Op::Or => call("logical_or"),
        Op::Not => call("logical_not"),

        Op::IsNull => call("is_null"),
        Op::If => call("choose"),
        Op::Least => call("least"),
        Op::FloatKey => call("float_key"),
        Op::Cast(mode) => convert(unpacked(arg_type(0)), unpacked(&node.data_type), mode, a, words)?,
        Op::Call(name) => function(graph, id, name, args, words)?,
        Op::Scale(scale) => {
            let numbers: Vec<u64> = with_real!(&node.data_type, T => {
                let bytes = scale.rounded::<T>().map(T::to_ne_bytes);
                let words = bytes.as_flattened().as_chunks().0.iter();
                words.map(|word| u64::from_ne_bytes(*word)).collect()
            });
            let numbers = words.add(if t == "f32" { "Scale<f32>" } else { "Scale<f64>" }, &numbers);
            format!("scale<{}>({a}, {numbers})", scale.fill.is_some())
        }
        Op::Curve(curve) => format!("curved({a}, {})", curve_of(curve, a, words)),
        Op::Special(function) => {
            let values = Vec::from_iter(args.iter().map(|arg| format!("{arg}.value")));
            format!("special::of(special::{function:?}({}), {})", values.join(", "), args.join(", "))
        }
        Op::Stir => call("stir"),
        Op::Fraction => call("fraction"),
        Op::Seconds => times::seconds(arg_type(0), a, words),
        Op::Category(keys) => match &**keys {
            Keys::Integers(keys) => {
                format!("category({a}, {})", words.table("i64", bytemuck::cast_slice(keys).to_vec()))
            }
            Keys::Texts(keys) => strings::category(keys, a, words)?,
        },
        Op::Indicator(which) => {
            let which = words.add("i32", &[which.unwrap_or(-1) as u64]);
            format!("indicator<{t}>({a}, {which})")
        }
        Op::Element { index, width, .. } => lists::element(arg_type(0), &node.data_type, [*index, *width], a, words)?,
        Op::Pick(table) if t != "List" => {
            let count = words.add("u32", &[table.0.len() as u64]);
            match is_text(&node.data_type) {
                true => format!("pick_text({a}, {}, {count})", words.texts(&table.0)?),
                false => format!("pick<{t}>({a}, {}, {count})", words.address_of("u64", table.words()?)),
            }
        }
        _ => return None,
    })
}

fn curve_of(curve: &Curve, a: &str, words: &mut Words) -> String {
    let mut of_numbers = |function: &str, numbers: &[f64]| {
        let numbers = Vec::from_iter(numbers.iter().map(|&number| words.real(&DataType::Float64, number)));
        format!("{function}({a}.value, {})", numbers.join(", "))
    };
    match *curve {
        Curve::Normal { margin } => of_numbers("normal_quantile", &[margin]),
        Curve::BoxCox { power, centre } => of_numbers("box_cox", &[power, centre]),
        Curve::YeoJohnson { power, centre } => {
            of_numbers("yeo_johnson", &[[power, centre], negative_branch(power, centre)].concat())
        }
        Curve::Steps(ref knots) => {
            format!("knots_up_to({a}.value, {})", words.table("f64", bytemuck::cast_slice(&knots.0).to_vec()))
        }
        Curve::Rank(ref knots) => {
            let (line, ranges) = knots.guide();
            let [start, slope] = line.map(|number| words.real(&DataType::Float64, number));
            let ranges = words.address_of("int2", ranges.into_iter().map(bytemuck::cast).collect());
            let knots = words.table("f64", bytemuck::cast_slice(&knots.0).to_vec());
            format!("rank_among({a}.value, {knots}, {{{start}, {slope}, {ranges}}})")
        }
    }
}

/// Whether the device can compare two values of the type.
pub fn is_ordered(data_type: &DataType) -> bool {
    c_type(data_type).is_some_and(|t| !matches!(t, "Interval" | "List"))
}

fn arithmetic(how: Arithmetic, data_type: &DataType, a: &str, b: &str) -> Option<String> {
    let t = c_type(data_type)?;
    let sign = match how {
        Arithmetic::Add => '+',
        Arithmetic::Subtract => '-',
        Arithmetic::Multiply => '*',
        Arithmetic::Divide | Arithmetic::Remainder => '/',
    };
    Some(match (how, data_type.is_floating()) {
        (Arithmetic::Remainder, true) => {
            let negative = negative_nan!(data_type, 0.0, |x| 1.0 % x);
            format!("math(fmod({a}.value, {b}.value), {a}, {b}, {negative})")
        }
        (_, true) => {
            let negative = negative_nan!(data_type, f64::INFINITY, |x| x * 0.0);
            format!("math({a}.value {sign} {b}.value, {a}, {b}, {negative})")
        }
        (Arithmetic::Divide, false) => format!("integer_divide({a}, {b})"),
        (Arithmetic::Remainder, false) => format!("integer_remainder({a}, {b})"),
        (_, false) => format!("from({t}(u64({a}.value) {sign} u64({b}.value)), {a}, {b})"),
    })
}

fn compare(how: Comparison, a: &str, b: &str) -> String {
    let sign = match how {
        Comparison::Equal => "==",
        Comparison::NotEqual => "!=",
        Comparison::Less => "<",
        Comparison::LessOrEqual => "<=",
        Comparison::Greater => ">",
        Comparison::GreaterOrEqual => ">=",
        Comparison::Identical => return format!("from(total_order({a}.value) == total_order({b}.value), {a}, {b})"),
        Comparison::Distinct => return format!("distinct({a}, {b})"),
        Comparison::NotDistinct => return format!("logical_not(distinct({a}, {b}))"),
    };
    format!("from(rank({a}) {sign} rank({b}), {a}, {b})")
}

fn convert(from: &DataType, to: &DataType, mode: &CastMode, a: &str, words: &mut Words) -> Option<String> {
    use DataType::*;
    let mode = match mode {
        CastMode::Error => "Error",
        CastMode::Null => "Null",
        CastMode::Conform { .. } => "Conform",
    };
    let is_number = |data_type: &DataType| is_plain(data_type) && !data_type.is_temporal();
    match (from, to) {
        _ if is_number(from) && is_number(to) => Some(format!("cast<{}, {mode}>({a})", c_type(to)?)),
        _ if is_text(from) || is_text(to) => strings::convert(from, to, a, words),
        (Decimal128(..), _) | (_, Decimal128(..)) => decimals::convert(from, to, mode, a, words),
        _ => times::convert(from, to, mode, a, words),
    }
}

fn comparison(operator: &str) -> Option<Comparison> {
    Some(match operator {
        "=" => Comparison::Equal,
        "!=" => Comparison::NotEqual,
        "<" => Comparison::Less,
        "<=" => Comparison::LessOrEqual,
        ">" => Comparison::Greater,
        ">=" => Comparison::GreaterOrEqual,
        "IS DISTINCT FROM" => Comparison::Distinct,
        "IS NOT DISTINCT FROM" => Comparison::NotDistinct,
        _ => return None,
    })
}

/// DataFusion's functions that have a kernel.
fn function(graph: &Graph, id: NodeId, name: &str, args: &[String], words: &mut Words) -> Option<String> {
    let node = &graph[id];
    let types: Vec<&DataType> = node.args.iter().map(|&arg| unpacked(graph.data_type(arg))).collect();
    let (first, returns) = (*types.first()?, unpacked(&node.data_type));
    let is_like = |one: &DataType, other: &DataType| one == other || (is_text(one) && is_text(other));
    let alike = types.iter().all(|given| is_like(given, returns)) && is_ordered(returns);
    let a = &args[0];
    let x = format!("{a}.value");
    if let (Some(how), [_, b]) = (comparison(name), args) {
        return (is_like(first, types[1]) && is_ordered(first) && *returns == DataType::Boolean)
            .then(|| compare(how, a, b));
    }
    match (name, args) {
        ("nullif", [_, b]) if alike => Some(format!("nullif({a}, {b})")),
        ("least" | "greatest", _) if alike => {
            let function = if name == "least" { "least" } else { "greatest" };
            args.iter().cloned().reduce(|a, b| format!("{function}({a}, {b})"))
        }
        _ if types.iter().any(|given| given.is_temporal()) => times::function(graph, id, name, args, words),
        _ if elements_of(first).is_some() => lists::function(name, &types, returns, args),
        _ if is_text(first) => strings::function(name, &types, returns, args, words),
        ("+" | "-" | "*" | "/" | "%", _) => decimals::function(name, &types, returns, args, words),
        ("isnan", [_]) => Some(format!("from({x} != {x}, {a})")),
        ("iszero", [_]) => Some(format!("from({x} == 0, {a})")),
        ("round" | "trunc", [_, _]) if first.is_floating() && *first == node.data_type => {
            let Op::Literal(digits) = &graph[node.args[1]].op else {
                return None;
            };
            let digits = cast(&digits.0, &DataType::Int64).ok()?;
            let digits = i32::try_from(digits.as_primitive::<Int64Type>().iter().next()??).ok()?;
            let (rounding, factor) = match (name, first) {
                ("round", _) => ("round", 10f64.powi(digits)),
                (_, DataType::Float32) => ("trunc", f64::from(10f32.powi(digits))),
                _ => ("trunc", 10f64.powi(digits)),
            };
            let factor = words.real(first, factor);
            let negative = negative_nan!(first, f64::INFINITY, |x| x * 0.0);
            Some(format!("math({rounding}({x} * {factor}) / {factor}, {a}, {negative})"))
        }
        _ if !alike => None,
        ("abs", [_]) => Some(format!("absolute({a})")),
        _ if first.is_floating() => float_function(name, first, args),
        ("gcd", [_, b]) if *first == DataType::Int64 => Some(format!("gcd({a}, {b})")),
        ("lcm", [_, b]) if *first == DataType::Int64 => Some(format!("lcm({a}, {b})")),
        ("factorial", [_]) if *first == DataType::Int64 => Some(format!("factorial({a})")),
        ("round", [_]) if first.is_integer() => Some(a.clone()),
        _ => None,
    }
}

fn float_function(name: &str, real: &DataType, args: &[String]) -> Option<String> {
    const INFINITY: f64 = f64::INFINITY;
    let t = c_type(real)?;
    let (a, x) = (&args[0], format!("{}.value", args[0]));
    if let [_, b] = args {
        let y = format!("{b}.value");
        return Some(match name {
            "nanvl" => format!("nanvl({a}, {b})"),
            "atan2" => format!("math(atan2({x}, {y}), {a}, {b}, false)"),
            "power" => {
                let negative = negative_nan!(real, -1.0, |x| x.powf(black_box(0.3)));
                format!("math(pow({x}, {y}), {a}, {b}, {negative}, {x} == 0 && {y} < 0)")
            }
            "log" => {
                let ln = |arg: &String| float_function("ln", real, std::slice::from_ref(arg));
                return arithmetic(Arithmetic::Divide, real, &ln(b)?, &ln(a)?);
            }
            _ => return None,
        });
    }
    let of_x = |function: &str| format!("{function}({x})");
    let (value, negative) = match name {
        "signum" => return Some(format!("signum({a})")),
        "sqrt" => return Some(format!("math(sqrt({x}), {a}, false, {x} < 0)")),
        "ln" => (of_x("log"), negative_nan!(real, -1.0, |x| x.ln())),
        "log" => (format!("log({x}) / {t}(2.302585092994045684)"), negative_nan!(real, -1.0, |x| x.ln())),
        "log2" => (of_x("log2"), negative_nan!(real, -1.0, |x| x.log2())),
        "log10" => (of_x("log10"), negative_nan!(real, -1.0, |x| x.log10())),
        "sin" => (of_x("sin"), negative_nan!(real, INFINITY, |x| x.sin())),
        "cos" => (of_x("cos"), negative_nan!(real, INFINITY, |x| x.cos())),
        "tan" => (of_x("tan"), negative_nan!(real, INFINITY, |x| x.tan())),
        "cot" => (format!("1 / tan({x})"), negative_nan!(real, INFINITY, |x| x.tan())),
        "asin" => (of_x("asin"), negative_nan!(real, 2.0, |x| x.asin())),
        "acos" => (of_x("acos"), negative_nan!(real, 2.0, |x| x.acos())),
        "acosh" => (of_x("acosh"), negative_nan!(real, 0.0, |x| x.acosh())),
        "atanh" => (of_x("atanh"), negative_nan!(real, 2.0, |x| x.atanh())),
        "degrees" => (format!("{x} * {t}(57.295779513082320877)"), false),
        "radians" => (format!("{x} * ({t}(3.14159265358979323846) / 180)"), false),
        "trunc" => (format!("({x} == 0 ? 0 : trunc({x}))"), false),
        "exp" | "cbrt" | "atan" | "sinh" | "cosh" | "tanh" | "asinh" | "floor" | "ceil" | "round" => {
            (of_x(name), false)
        }
        _ => return None,
    };
    Some(format!("math({value}, {a}, {negative})"))
}

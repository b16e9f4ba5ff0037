//! Differentiates a row program, forwards from one of its nodes.

use std::f64::consts::{LN_2, LN_10};

use warpframe_kernels::program::{Arithmetic, Comparison, Node, NodeId, NodeMap, Op, Special, is_plain};

use super::Term;

/// `None` is 0 in every row.
type Slope<'g> = Option<Term<'g>>;

/// As a user would write it.
pub(crate) fn operation_name(node: &Node) -> String {
    match &node.op {
        Op::Call(name) if name.starts_with(char::is_alphabetic) => format!("{name}()"),
        Op::Call(operator) => format!("the operator {operator}"),
        Op::Arithmetic(how) => format!("the operator {}", ["+", "-", "*", "/", "%"][*how as usize]),
        Op::Cast(_) => format!("a cast to {}", node.data_type),
        Op::If => "a CASE".into(),
        _ => format!("an expression of type {}", node.data_type),
    }
}

fn sum<'g>(parts: impl IntoIterator<Item = Slope<'g>>) -> Slope<'g> {
    parts.into_iter().flatten().reduce(|a, b| a + b)
}

/// The slope of a function of `x` whose value is `y`.
fn of_one<'g>(function: &str, x: Term<'g>, y: Term<'g>) -> Option<Term<'g>> {
    Some(match function {
        "exp" => y,
        "ln" => 1.0 / x,
        "log2" => 1.0 / (x * LN_2),
        "log" | "log10" => 1.0 / (x * LN_10),
        "sqrt" => 0.5 / y,
        "cbrt" => 1.0 / (3.0 * y.squared()),
        "abs" => x.call("signum"),
        "sin" => x.call("cos"),
        "cos" => -x.call("sin"),
        "tan" => 1.0 + y.squared(),
        "cot" => -1.0 - y.squared(),
        "asin" => 1.0 / y.call("cos"),
        "acos" => -1.0 / y.call("sin"),
        "atan" => 1.0 / (1.0 + x.squared()),
        "sinh" => x.call("cosh"),
        "cosh" => x.call("sinh"),
        "tanh" => 1.0 - y.squared(),
        "asinh" => 1.0 / y.call("cosh"),
        "acosh" => 1.0 / y.call("sinh"),
        "atanh" => 1.0 / (1.0 - x.squared()),
        "degrees" => x.terms.number(1f64.to_degrees()),
        "radians" => x.terms.number(1f64.to_radians()),
        _ => return None,
    })
}

/// The slope of `y`, a float that is `node`, given those of its arguments. `None` if it has none.
fn chained<'g>(y: Term<'g>, node: &Node, slopes: &[Slope<'g>]) -> Option<Slope<'g>> {
    use Arithmetic::*;
    let (terms, x) = (y.terms, |at: usize| y.terms.of(node.args[at]));
    let or_zero = |slope: Slope<'g>| slope.unwrap_or_else(|| terms.number(0.0));
    let times = |at: usize, factor: Term<'g>| slopes[at].map(|slope| slope * factor);
    // Where an argument stands still, a slope that is infinite there does not count.
    let guarded = |at: usize, factor: Term<'g>| slopes[at].map(|slope| slope.times_unless_zero(factor));
    Some(match (&node.op, slopes) {
        (Op::Cast(_), _) => slopes[0],
        (Op::Negate, _) => slopes[0].map(|slope| -slope),
        (Op::Arithmetic(Add), _) => sum([slopes[0], slopes[1]]),
        (Op::Arithmetic(Subtract), _) => sum([slopes[0], slopes[1].map(|slope| -slope)]),
        (Op::Arithmetic(Multiply), _) => sum([times(0, x(1)), times(1, x(0))]),
        (Op::Arithmetic(Divide), _) => {
            sum([slopes[0].map(|slope| slope / x(1)), slopes[1].map(|slope| -y.times_unless_zero(slope / x(1)))])
        }
        (Op::If, &[_, then, otherwise]) => {
            let (then, otherwise) = (or_zero(then).node, or_zero(otherwise).node);
            Some(terms.add(|graph| graph.choose(node.args[0], then, otherwise)))
        }
        (Op::Least, [_, None]) => slopes[0],
        (Op::Special(Special::LnOnePlus), _) => times(0, 1.0 / (1.0 + x(0))),
        (Op::Special(Special::LnGamma), _) => times(0, x(0).special(Special::Digamma, &[])),
        (Op::Special(Special::CompoundSeries), [_, None]) => times(0, x(0).special(Special::CompoundCount, &[x(1)])),
        (Op::Call(name), _) => {
            match (&**name, slopes) {
                ("least" | "greatest", _) => Some((0..slopes.len()).fold(terms.number(0.0), |others, at| {
                    y.when(Comparison::Equal, x(at), or_zero(slopes[at]), others)
                })),
                ("power", [_, _]) => {
                    let (base, lower) = (x(0).node, (x(1) - 1.0).node);
                    let lowered = terms.add(|graph| graph.call("power", &[base, lower]));
                    sum([guarded(0, x(1) * lowered), times(1, y.times_unless_zero(x(0).ln()))])
                }
                ("log", [_, _]) => sum([times(0, -y / (x(0) * x(0).ln())), times(1, 1.0 / (x(1) * x(0).ln()))]),
                ("atan2", [_, _]) => {
                    let square = x(0).squared() + x(1).squared();
                    sum([times(0, x(1) / square), times(1, -x(0) / square)])
                }
                ("sqrt" | "cbrt", [_]) => guarded(0, of_one(name, x(0), y)?),
                (_, [_]) => times(0, of_one(name, x(0), y)?),
                _ => return None,
            }
        }
        _ => return None,
    })
}

impl<'g> Term<'g> {
    /// Conditions count as constants, and so does the bound of [`Term::at_most`]. An error names the operation that has no
    /// derivative.
    pub fn derivative(self, by: Term<'g>) -> Result<Slope<'g>, String> {
        let terms = self.terms;
        let order = terms.0.borrow().reachable(&[self.node], |id| id == by.node);
        // Of the nodes that depend on it.
        let mut slopes: NodeMap<Slope> = NodeMap::from_iter([(by.node, Some(terms.number(1.0)))]);
        for id in order.into_iter().filter(|&id| id != by.node) {
            let node = terms.0.borrow()[id].clone();
            if !node.args.iter().any(|arg| slopes.contains_key(arg)) {
                continue;
            }
            let given = Vec::from_iter(node.args.iter().map(|arg| slopes.get(arg).copied().flatten()));
            let is_number = |id: &NodeId| is_plain(terms.0.borrow().data_type(*id));
            let slope = match &node.op {
                _ if !node.args.iter().chain([&id]).all(is_number) => None,
                Op::Compare(_) | Op::IsNull => Some(None),
                _ if given.iter().all(Option::is_none) => Some(None),
                _ if node.data_type.is_floating() => chained(terms.of(id), &node, &given),
                _ => None,
            };
            slopes.insert(id, slope.ok_or_else(|| operation_name(&node))?);
        }
        Ok(slopes.get(&self.node).copied().flatten())
    }
}

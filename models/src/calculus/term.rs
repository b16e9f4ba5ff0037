//! Float64 nodes of a graph, with the operators of numbers.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use arrow::datatypes::DataType::Float64;
use warpframe_kernels::program::{Arithmetic, Comparison, Graph, NodeId, Op, Special};

/// A graph, lent to the terms that add to it.
pub(crate) struct Terms<'g>(pub RefCell<&'g mut Graph>);

#[derive(Clone, Copy)]
pub(crate) struct Term<'g> {
    pub terms: &'g Terms<'g>,
    pub node: NodeId,
    /// What it is the exponential of, if [`Term::exp`] made it.
    log: Option<NodeId>,
}

impl<'g> Terms<'g> {
    pub fn on(graph: &'g mut Graph) -> Terms<'g> {
        Terms(RefCell::new(graph))
    }

    pub fn add(&'g self, add: impl FnOnce(&mut Graph) -> NodeId) -> Term<'g> {
        Term { terms: self, node: add(&mut self.0.borrow_mut()), log: None }
    }

    /// A node of any numeric type.
    pub fn of(&'g self, node: NodeId) -> Term<'g> {
        self.add(|graph| graph.cast(node, Float64))
    }

    pub fn all(&'g self, nodes: &[NodeId]) -> Vec<Term<'g>> {
        nodes.iter().map(|&node| self.of(node)).collect()
    }

    pub fn number(&'g self, value: f64) -> Term<'g> {
        self.add(|graph| graph.number(value, &Float64))
    }
}

/// A term, or a number that becomes one.
pub(crate) trait Operand<'g>: Copy {
    fn among(self, terms: &'g Terms<'g>) -> Term<'g>;
}

impl<'g> Operand<'g> for Term<'g> {
    fn among(self, _: &'g Terms<'g>) -> Term<'g> {
        self
    }
}

impl<'g> Operand<'g> for f64 {
    fn among(self, terms: &'g Terms<'g>) -> Term<'g> {
        terms.number(self)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $how:ident),+) => {$(
        impl<'g, Right: Operand<'g>> $trait<Right> for Term<'g> {
            type Output = Term<'g>;

            fn $method(self, right: Right) -> Term<'g> {
                let right = right.among(self.terms).node;
                self.terms.add(|graph| graph.compute(self.node, Arithmetic::$how, right))
            }
        }

        impl<'g> $trait<Term<'g>> for f64 {
            type Output = Term<'g>;

            fn $method(self, right: Term<'g>) -> Term<'g> {
                right.terms.number(self).$method(right)
            }
        }
    )+};
}

operators!(Add add Add, Sub sub Subtract, Mul mul Multiply, Div div Divide);

impl<'g> Neg for Term<'g> {
    type Output = Term<'g>;

    fn neg(self) -> Term<'g> {
        self.terms.add(|graph| graph.add(Op::Negate, &[self.node], Float64))
    }
}

impl<'g> Term<'g> {
    pub fn call(self, function: &str) -> Term<'g> {
        self.terms.add(|graph| graph.call(function, &[self.node]))
    }

    pub fn exp(self) -> Term<'g> {
        Term { log: Some(self.node), ..self.call("exp") }
    }

    pub fn ln(self) -> Term<'g> {
        self.log.map_or_else(|| self.call("ln"), |log| self.terms.of(log))
    }

    pub fn squared(self) -> Term<'g> {
        self * self
    }

    pub fn special(self, function: Special, others: &[Term<'g>]) -> Term<'g> {
        let args = Vec::from_iter([self].iter().chain(others).map(|term| term.node));
        self.terms.add(|graph| graph.add(Op::Special(function), &args, Float64))
    }

    pub fn ln_gamma(self) -> Term<'g> {
        self.special(Special::LnGamma, &[])
    }

    pub fn ln_one_plus(self) -> Term<'g> {
        self.special(Special::LnOnePlus, &[])
    }

    /// `then` where this compares so with `other`, and `otherwise` elsewhere.
    pub fn when(
        self,
        how: Comparison,
        other: impl Operand<'g>,
        then: impl Operand<'g>,
        otherwise: impl Operand<'g>,
    ) -> Term<'g> {
        let [other, then, otherwise] = [other.among(self.terms), then.among(self.terms), otherwise.among(self.terms)];
        self.terms.add(|graph| {
            let holds = graph.compare(how, self.node, other.node);
            graph.choose(holds, then.node, otherwise.node)
        })
    }

    pub fn at_most(self, limit: f64) -> Term<'g> {
        let limit = self.terms.number(limit).node;
        self.terms.add(|graph| graph.add(Op::Least, &[self.node, limit], Float64))
    }

    pub fn within(self, [low, high]: [f64; 2]) -> Term<'g> {
        -(-self.at_most(high)).at_most(-low)
    }

    /// The product, which is 0 where this is 0 even if `other` is not finite.
    pub fn times_unless_zero(self, other: Term<'g>) -> Term<'g> {
        self.when(Comparison::Equal, 0.0, 0.0, self * other)
    }
}

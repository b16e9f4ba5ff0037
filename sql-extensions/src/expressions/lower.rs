//! Turns DataFusion's physical expressions into nodes of a row program.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, new_null_array};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::DataFusionError;
use datafusion::logical_expr::{Operator, Volatility};
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr, Literal, NegativeExpr,
    NotExpr, TryCastExpr,
};
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};

use warpframe_kernels::program::{Arithmetic, CastMode, Comparison, Graph, NodeId, Op, Subquery, is_plain};

use super::GraphFunction;
use super::functions::OPERATORS;
use crate::aggregates::Predict;

/// Keeps the recursion within a thread's stack.
const MOST_DEPTH: usize = 500;

/// Why an expression cannot be part of a row program.
#[derive(Debug)]
pub(crate) struct Unlowerable(pub String);

impl From<DataFusionError> for Unlowerable {
    fn from(error: DataFusionError) -> Self {
        Unlowerable(error.strip_backtrace())
    }
}

type Lowered = Result<NodeId, Unlowerable>;

pub(crate) struct Lowering<'a> {
    graph: &'a mut Graph,
    schema: &'a Schema,
    /// The node for each field of the schema.
    columns: &'a [NodeId],
    depth: usize,
}

impl<'a> Lowering<'a> {
    pub fn new(graph: &'a mut Graph, schema: &'a Schema, columns: &'a [NodeId]) -> Self {
        Lowering { graph, schema, columns, depth: 0 }
    }

    pub fn lower(&mut self, expr: &Arc<dyn PhysicalExpr>) -> Lowered {
        if self.depth == MOST_DEPTH {
            return Err(Unlowerable(format!("an expression is nested more than {MOST_DEPTH} deep")));
        }
        self.depth += 1;
        let node = self.node(expr);
        self.depth -= 1;
        node
    }

    fn unary(&mut self, op: Op, arg: &Arc<dyn PhysicalExpr>, returns: Option<&DataType>) -> Lowered {
        let arg = self.lower(arg)?;
        let data_type = returns.unwrap_or(self.graph.data_type(arg)).clone();
        Ok(self.graph.add(op, &[arg], data_type))
    }

    fn not(&mut self, value: NodeId) -> NodeId {
        self.graph.add(Op::Not, &[value], DataType::Boolean)
    }

    fn node(&mut self, expr: &Arc<dyn PhysicalExpr>) -> Lowered {
        let boolean = Some(&DataType::Boolean);
        if let Some(column) = expr.downcast_ref::<Column>() {
            Ok(self.columns[column.index()])
        } else if let Some(literal) = expr.downcast_ref::<Literal>() {
            Ok(self.graph.literal(literal.value().to_array()?))
        } else if expr.is::<ScalarSubqueryExpr>() {
            let (subquery, nothing) = (expr.clone(), RecordBatch::new_empty(Arc::new(Schema::empty())));
            let value = move || {
                subquery
                    .evaluate(&nothing)
                    .and_then(|value| value.into_array(1))
                    .map_err(|error| warpframe_kernels::Error::Function(Box::new(error)))
            };
            Ok(self.graph.add(Op::Subquery(Subquery(Arc::new(value))), &[], expr.data_type(self.schema)?))
        } else if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
            let (left, right) = (self.lower(binary.left())?, self.lower(binary.right())?);
            let schema = self.schema;
            self.binary(*binary.op(), left, right, || expr.data_type(schema))
        } else if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            let mode = if cast.cast_options().safe { CastMode::Null } else { CastMode::Error };
            self.cast(mode, cast.expr(), cast.cast_type())
        } else if let Some(cast) = expr.downcast_ref::<TryCastExpr>() {
            self.cast(CastMode::Null, cast.expr(), cast.cast_type())
        } else if let Some(not) = expr.downcast_ref::<NotExpr>() {
            self.unary(Op::Not, not.arg(), boolean)
        } else if let Some(negative) = expr.downcast_ref::<NegativeExpr>() {
            self.unary(Op::Negate, negative.arg(), None)
        } else if let Some(test) = expr.downcast_ref::<IsNullExpr>() {
            self.unary(Op::IsNull, test.arg(), boolean)
        } else if let Some(test) = expr.downcast_ref::<IsNotNullExpr>() {
            self.unary(Op::IsNull, test.arg(), boolean).map(|null| self.not(null))
        } else if let Some(case) = expr.downcast_ref::<CaseExpr>() {
            self.case(case, &expr.data_type(self.schema)?)
        } else if let Some(list) = expr.downcast_ref::<InListExpr>() {
            self.in_list(list)
        } else if let Some(like) = expr.downcast_ref::<LikeExpr>() {
            let (text, pattern) = (self.lower(like.expr())?, self.lower(like.pattern())?);
            let operator = if like.case_insensitive() { Operator::ILikeMatch } else { Operator::LikeMatch };
            let matches = self.binary(operator, text, pattern, || Ok(DataType::Boolean))?;
            Ok(if like.negated() { self.not(matches) } else { matches })
        } else if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
            if call.fun().signature().volatility == Volatility::Volatile {
                return Err(Unlowerable(format!("{}() is volatile", call.name())));
            } else if call.fun().inner().is::<Predict>() {
                return Err(Unlowerable("predict() has a model for each row".into()));
            }
            let args: Vec<NodeId> = call.args().iter().map(|arg| self.lower(arg)).collect::<Result<_, _>>()?;
            Ok(match call.fun().inner().downcast_ref::<GraphFunction>() {
                Some(function) => (function.build)(self.graph, &args),
                None => self.graph.add(Op::Call(call.fun().name().into()), &args, call.return_type().clone()),
            })
        } else {
            Err(Unlowerable(format!("{expr} is not a row-wise expression")))
        }
    }

    fn cast(&mut self, mode: CastMode, arg: &Arc<dyn PhysicalExpr>, to: &DataType) -> Lowered {
        // DataFusion matches a struct's fields by name, where Arrow goes by position.
        if to.to_string().contains("Struct") {
            return Err(Unlowerable("a cast to a struct is not a row-wise expression".into()));
        }
        self.unary(Op::Cast(mode), arg, Some(to))
    }

    fn binary(
        &mut self,
        operator: Operator,
        left: NodeId,
        right: NodeId,
        returns: impl FnOnce() -> datafusion::common::Result<DataType>,
    ) -> Lowered {
        let operands = self.graph.data_type(left).clone();
        let plain = operands == *self.graph.data_type(right) && is_plain(&operands);
        let (op, data_type) = match (arithmetic(operator), comparison(operator), operator) {
            (Some(how), ..) if plain && operands.is_numeric() => (Op::Arithmetic(how), operands),
            (_, Some(how), _) if plain => (Op::Compare(how), DataType::Boolean),
            (.., Operator::And) if plain => (Op::And, DataType::Boolean),
            (.., Operator::Or) if plain => (Op::Or, DataType::Boolean),
            _ if OPERATORS.contains(&operator) => (Op::Call(operator.to_string().into()), returns()?),
            _ => return Err(Unlowerable(format!("{operator} on {operands} is not a row-wise expression"))),
        };
        Ok(self.graph.add(op, &[left, right], data_type))
    }

    fn equal(&mut self, left: NodeId, right: &Arc<dyn PhysicalExpr>) -> Lowered {
        let right = self.lower(right)?;
        match self.graph.data_type(left) {
            real @ (DataType::Float32 | DataType::Float64) if real == self.graph.data_type(right) => {
                Ok(self.graph.compare(Comparison::Identical, left, right))
            }
            _ => self.binary(Operator::Eq, left, right, || Ok(DataType::Boolean)),
        }
    }

    fn case(&mut self, case: &CaseExpr, returns: &DataType) -> Lowered {
        let subject = case.expr().map(|subject| self.lower(subject)).transpose()?;
        let mut result = match case.else_expr() {
            Some(otherwise) => self.cast(CastMode::Error, otherwise, returns)?,
            None => self.graph.literal(new_null_array(returns, 1)),
        };
        for (when, then) in case.when_then_expr().iter().rev() {
            let condition = match subject {
                Some(subject) => self.equal(subject, when)?,
                None => self.cast(CastMode::Error, when, &DataType::Boolean)?,
            };
            let then = self.cast(CastMode::Error, then, returns)?;
            result = self.graph.choose(condition, then, result);
        }
        Ok(result)
    }

    fn in_list(&mut self, list: &InListExpr) -> Lowered {
        // DataFusion hashes a long list, which beats one comparison for each value.
        const MOST_VALUES: usize = 500;
        if list.is_empty() || list.len() > MOST_VALUES {
            return Err(Unlowerable(format!("an IN list has {} values, not 1 to {MOST_VALUES}", list.len())));
        }
        let value = self.lower(list.expr())?;
        let mut found = self.equal(value, &list.list()[0])?;
        for candidate in &list.list()[1..] {
            let here = self.equal(value, candidate)?;
            found = self.graph.add(Op::Or, &[found, here], DataType::Boolean);
        }
        Ok(if list.negated() { self.not(found) } else { found })
    }
}

fn arithmetic(operator: Operator) -> Option<Arithmetic> {
    Some(match operator {
        Operator::Plus => Arithmetic::Add,
        Operator::Minus => Arithmetic::Subtract,
        Operator::Multiply => Arithmetic::Multiply,
        Operator::Divide => Arithmetic::Divide,
        Operator::Modulo => Arithmetic::Remainder,
        _ => return None,
    })
}

fn comparison(operator: Operator) -> Option<Comparison> {
    Some(match operator {
        Operator::Eq => Comparison::Equal,
        Operator::NotEq => Comparison::NotEqual,
        Operator::Lt => Comparison::Less,
        Operator::LtEq => Comparison::LessOrEqual,
        Operator::Gt => Comparison::Greater,
        Operator::GtEq => Comparison::GreaterOrEqual,
        Operator::IsDistinctFrom => Comparison::Distinct,
        Operator::IsNotDistinctFrom => Comparison::NotDistinct,
        _ => return None,
    })
}

//! A scalar function that is a piece of a row program, and so runs wherever its neighbours do.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use warpframe_kernels::column::Batch;
use warpframe_kernels::program::{Arithmetic, Graph, NodeId, Op};

use super::on_cpu;
use crate::external;

type Build = dyn Fn(&mut Graph, &[NodeId]) -> NodeId + Send + Sync;

/// It gives a Float64. Its name must tell all that it does.
pub(crate) struct GraphFunction {
    name: String,
    /// If it takes only numbers, the function that the user wrote.
    numbers_for: Option<&'static str>,
    signature: Signature,
    pub(super) build: Box<Build>,
}

impl GraphFunction {
    pub fn udf(
        name: String,
        numbers_for: Option<&'static str>,
        build: impl Fn(&mut Graph, &[NodeId]) -> NodeId + Send + Sync + 'static,
    ) -> Arc<ScalarUDF> {
        Arc::new(
            GraphFunction {
                name,
                numbers_for,
                signature: Signature::variadic_any(Volatility::Immutable),
                build: Box::new(build),
            }
            .into(),
        )
    }
}

/// `sigmoid(x)`, which is 1 / (1 + exp(-x)).
pub(crate) fn sigmoid() -> Arc<ScalarUDF> {
    let build = |graph: &mut Graph, x: &[NodeId]| {
        let (x, one) = (graph.cast(x[0], DataType::Float64), graph.number(1.0, &DataType::Float64));
        let negated = graph.add(Op::Negate, &[x], DataType::Float64);
        let odds_against = graph.call("exp", &[negated]);
        let total = graph.compute(one, Arithmetic::Add, odds_against);
        graph.compute(one, Arithmetic::Divide, total)
    };
    let (name, signature) = ("sigmoid", Signature::any(1, Volatility::Immutable));
    Arc::new(GraphFunction { name: name.into(), numbers_for: Some(name), signature, build: Box::new(build) }.into())
}

impl ScalarUDFImpl for GraphFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        let is_number = |given: &DataType| given.is_numeric() || matches!(given, DataType::Boolean | DataType::Null);
        match self.numbers_for.zip(types.iter().find(|given| !is_number(given))) {
            Some((function, other)) => plan_err!("{function} needs a number where it has a value of type {other}"),
            None => Ok(DataType::Float64),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (arrays, mut graph) = (
            call.args.into_iter().map(|value| value.into_array(call.number_rows)).collect::<Result<Vec<_>>>()?,
            Graph::default(),
        );
        let inputs =
            Vec::from_iter(arrays.iter().enumerate().map(|(at, array)| graph.input(at, array.data_type().clone())));
        let output = (self.build)(&mut graph, &inputs);
        let result = graph.program(&[output]).run(on_cpu(), &Batch::of_arrays(call.number_rows, arrays));
        Ok(ColumnarValue::Array(result.and_then(|result| result.arrays()).map_err(external)?.remove(0)))
    }
}

identified_by_name!(GraphFunction);

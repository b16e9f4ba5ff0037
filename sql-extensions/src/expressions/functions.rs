//! Answers a row program's calls by name with DataFusion's own functions and operators.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::{FunctionRegistry, TaskContext};
use datafusion::logical_expr::Operator::{self, *};
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::prelude::SessionContext;
use warpframe_kernels::Device;
use warpframe_kernels::program::{Functions, Operand, Runtime};

/// A call names one of these by its SQL spelling.
pub(super) const OPERATORS: &[Operator] = &[
    Eq,
    NotEq,
    Lt,
    LtEq,
    Gt,
    GtEq,
    IsDistinctFrom,
    IsNotDistinctFrom,
    Plus,
    Minus,
    Multiply,
    Divide,
    Modulo,
    StringConcat,
    LikeMatch,
    ILikeMatch,
    NotLikeMatch,
    NotILikeMatch,
    RegexMatch,
    RegexIMatch,
    RegexNotMatch,
    RegexNotIMatch,
    BitwiseAnd,
    BitwiseOr,
    BitwiseXor,
    BitwiseShiftLeft,
    BitwiseShiftRight,
];

pub(crate) struct SessionFunctions(pub Arc<TaskContext>);

/// For programs that call only DataFusion's own functions.
pub(crate) fn on_cpu() -> &'static Runtime {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime {
        host: None,
        device: Device::Cpu,
        functions: Arc::new(SessionFunctions(SessionContext::new().task_ctx())),
    });
    &RUNTIME
}

impl SessionFunctions {
    fn evaluate(&self, name: &str, arguments: &[Operand], rows: usize, returns: &DataType) -> Result<ArrayRef> {
        let (mut fields, mut columns, mut args) = (Vec::new(), Vec::new(), Vec::<Arc<dyn PhysicalExpr>>::new());
        for Operand { array, scalar } in arguments {
            if *scalar {
                args.push(Arc::new(Literal::new(ScalarValue::try_from_array(array, 0)?)));
            } else {
                args.push(Arc::new(Column::new("", columns.len())));
                fields.push(Field::new("", array.data_type().clone(), true));
                columns.push(array.clone());
            }
        }
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), columns, &options)?;
        let is_operator = !name.starts_with(|first: char| first.is_ascii_lowercase());
        let operator = OPERATORS.iter().find(|operator| is_operator && operator.to_string() == name);
        let value = match (operator, &args[..]) {
            (Some(&operator), [left, right]) => {
                BinaryExpr::new(left.clone(), operator, right.clone()).evaluate(&batch)?
            }
            _ => {
                let field = Arc::new(Field::new("", returns.clone(), true));
                let config = self.0.session_config().options().clone();
                ScalarFunctionExpr::new(name, self.0.udf(name)?, args, field, config).evaluate(&batch)?
            }
        };
        Ok(cast(&value.into_array(rows)?, returns)?)
    }
}

impl Functions for SessionFunctions {
    fn call(
        &self,
        name: &str,
        arguments: &[Operand],
        rows: usize,
        returns: &DataType,
    ) -> warpframe_kernels::Result<ArrayRef> {
        self.evaluate(name, arguments, rows, returns)
            .map_err(|error| warpframe_kernels::Error::Function(Box::new(error)))
    }
}

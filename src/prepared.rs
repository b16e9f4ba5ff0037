//! SQL with parameters.

use datafusion::arrow::array::RecordBatch;

use crate::{Description, Result, Results, Value};

/// SQL with `?` or `$1`, `$2` in it, from [`Engine::prepare`](crate::Engine::prepare). A parameter
/// may stand for a value, an option, a path or a model's name. Each execution sees the tables and
/// models of its own moment.
#[derive(Clone)]
pub struct Prepared(pub(crate) warpframe_sql::Prepared);

impl Prepared {
    /// Its columns and its parameters' types. Nothing runs.
    pub async fn describe(&self) -> Result<Description> {
        self.0.describe().await
    }

    pub async fn execute(&self, values: &[Value]) -> Result<Results> {
        self.0.execute(values).await.map(Results)
    }

    /// Runs it for each row of `parameters`, and returns all of the results in that order.
    pub async fn execute_for_each(&self, parameters: RecordBatch) -> Result<Results> {
        self.0.execute_for_each(parameters).await.map(Results)
    }
}

//! Plans a statement without running it.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{self, LogicalPlan};

use super::{Session, deep};
use crate::operators::train_schema;
use crate::syntax::{Header, Parsed};
use crate::{Error, Progress, Statement, Warnings, planning};

fn analyzed(state: &SessionState, plan: LogicalPlan) -> Result<LogicalPlan> {
    state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {})
}

impl Session {
    /// The columns of the result, and the types of the `count` parameters.
    pub(crate) async fn describe(
        &self,
        statement: Statement,
        count: usize,
    ) -> Result<(SchemaRef, Vec<DataType>), Error> {
        let statement = Arc::new(statement);
        let work = Box::pin(self.clone().columns_and_parameters(statement.clone(), count));
        let described = if self.is_deep(&statement) { deep::run(work).await } else { work.await };
        described.map_err(|error| self.explained(error, &statement))
    }

    async fn columns_and_parameters(
        self,
        statement: Arc<Statement>,
        count: usize,
    ) -> Result<(SchemaRef, Vec<DataType>)> {
        let (parsed, mut state) = self.parse(&statement, Warnings::default(), Progress::default())?;
        let (no_columns, unknown) = (Arc::new(Schema::empty()), vec![DataType::Null; count]);
        let (query, header) = match parsed {
            Parsed::Models(statement) => return Ok((statement.columns()?, unknown)),
            Parsed::ShowDevices => {
                return Ok((self.start(statement, Default::default(), Default::default()).await?.0.schema(), unknown));
            }
            Parsed::Uncache { .. } => return Ok((no_columns, unknown)),
            // Planning may read whole files, so it is spared where the answer is known.
            Parsed::Sql { header: Some(Header::Train(train)), .. } if statement.starts_with("TRAIN") && count == 0 => {
                return Ok((train_schema(train.validation.is_some()), unknown));
            }
            _ if count == 0 && ["CREATE", "CACHE", "COPY", "INSERT"].iter().any(|word| statement.starts_with(word)) => {
                return Ok((no_columns, unknown));
            }
            Parsed::Sql { statement, header } => (*statement, header),
        };
        let mut plan = planning::plan(&mut state, query, header, &self.shared.models).await?;
        let types = planning::parameter_types(&plan, count)?;
        if let LogicalPlan::Statement(logical_expr::Statement::Execute(_)) = plan {
            plan = self.context.execute_logical_plan(plan).await?.into_unoptimized_plan();
        }
        let columns = match plan {
            LogicalPlan::Ddl(_) | LogicalPlan::Dml(_) | LogicalPlan::Copy(_) | LogicalPlan::Statement(_) => no_columns,
            _ => analyzed(&state, plan.clone()).unwrap_or(plan).schema().inner().clone(),
        };
        Ok((columns, types))
    }

    /// The analyzed plan of a shallow query that reads no table, view or file.
    pub(crate) async fn plan_without_tables(
        &self,
        statement: Statement,
    ) -> Result<Option<(SessionState, LogicalPlan)>> {
        if !statement.is_shallow() {
            return Ok(None);
        }
        let (parsed, mut state) = self.parse(&statement, Warnings::default(), Progress::default())?;
        let Parsed::Sql { statement: mut query, header: None } = parsed else { return Ok(None) };
        if planning::reads_tables(&state, &mut query)? {
            return Ok(None);
        }
        let plan = planning::plan(&mut state, *query, None, &self.shared.models).await?;
        let plan = analyzed(&state, plan)?;
        Ok(Some((state, plan)))
    }
}

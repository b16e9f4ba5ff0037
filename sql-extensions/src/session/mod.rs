//! Runs statements: a DataFusion session with Warpframe's planners and rules in it.

mod assembly;
mod deep;
mod describing;
mod limits;
mod names;
mod running;
mod tables;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{self, DdlStatement, LogicalPlan, SetVariable};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{SendableRecordBatchStream, execute_stream};
use datafusion::prelude::SessionContext;

use limits::Limits;
pub use limits::Restrictions;
pub use names::Names;
use names::default_schema;
use running::Planned;
pub use tables::IfExists;

use crate::devices::Devices;
use crate::files::{Access, write_all_or_nothing};
use crate::model_store::ModelStore;
use crate::planning;
use crate::scope::Scope;
use crate::syntax::Parsed;
use crate::{Error, Progress, Settings, Statement, Warnings};

/// How much of their decoded rows CSV files keep between their survey and their scan: for a
/// statement that holds its input anyway, and for one that streams.
const KEEP_BYTES_WHEN_HELD: usize = 4 << 30;
const KEEP_BYTES_WHEN_STREAMED: usize = 128 << 20;

pub struct Response {
    /// Has no columns for a statement that returns nothing. Dropping it cancels the statement.
    pub batches: SendableRecordBatchStream,
    pub warnings: Warnings,

    pub reading: Reading,
}

/// What reading a statement's batches does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading {
    /// They are all there already.
    Nothing,
    RunsQuery,
    /// As for TRAIN, COPY and INSERT.
    MakesChange,
}

impl Response {
    pub(crate) fn of(batch: RecordBatch) -> Response {
        let (batches, reading) = done(batch);
        Response { batches, reading, warnings: Warnings::default() }
    }
}

type Started = (SendableRecordBatchStream, Reading);

fn done(batch: RecordBatch) -> Started {
    let schema = batch.schema();
    (Box::pin(RecordBatchStreamAdapter::new(schema, futures::stream::iter([Ok(batch)]))), Reading::Nothing)
}

fn nothing() -> Started {
    done(RecordBatch::new_empty(Arc::new(Schema::empty())))
}

/// Tables, models and settings, and the statements that use them.
#[derive(Clone)]
pub struct Session {
    context: SessionContext,
    pub(crate) shared: Arc<Shared>,
    limits: Option<Arc<Limits>>,
}

/// The same for all of an engine's connections.
pub(crate) struct Shared {
    pub models: Arc<ModelStore>,
    pub devices: Arc<Devices>,
    /// Set once a statement has been deep, since a view may have kept it.
    is_deep: AtomicBool,
}

impl Session {
    /// For registering tables and functions.
    pub fn context(&self) -> &SessionContext {
        &self.context
    }

    /// Starts opening the GPU, so that later statements need not choose between waiting for it
    /// and doing without.
    pub fn open_gpu_in_background(&self) {
        Devices::open_in_background(&Settings::of(self.context.state().config_options()));
    }

    /// Splits a script into its statements.
    pub fn split(&self, script: &str) -> Result<Vec<Statement>, Error> {
        Statement::split(script, self.context.state_ref().read().config_options())
    }

    pub async fn execute(&self, statement: Statement, progress: &Progress) -> Result<Response, Error> {
        let (statement, warnings) = (Arc::new(statement), Warnings::default());
        // Unboxed, its size would be on the stack again for each caller.
        let start = Box::pin(self.clone().start(statement.clone(), warnings.clone(), progress.clone()));
        let started = match self.is_deep(&statement) {
            true => deep::run(async { start.await.map(|(batches, reading)| (deep::relayed(batches), reading)) }).await,
            false => start.await,
        };
        let (batches, reading) = started.map_err(|error| self.explained(error, &statement))?;
        Ok(Response { batches, warnings, reading })
    }

    fn is_deep(&self, statement: &Statement) -> bool {
        self.shared.is_deep.fetch_or(!statement.is_shallow(), Relaxed) || !statement.is_shallow()
    }

    fn explained(&self, error: datafusion::error::DataFusionError, statement: &Statement) -> Error {
        let tables = default_schema(&self.context.state()).map_or(Vec::new(), |schema| schema.table_names());
        Error::explained(error, statement, &tables)
    }

    /// A statement's own copy of the session.
    fn statement_state(&self, warnings: Warnings, progress: Progress, holds_input: bool) -> SessionState {
        let mut state = self.context.state();
        let allowed = Settings::of(state.config_options()).memory_limit.map_or(usize::MAX, |limit| limit / 2);
        state.config_mut().set_extension(Arc::new(Scope {
            warnings,
            watch: progress.watch.clone(),
            keep_bytes: allowed.min(if holds_input { KEEP_BYTES_WHEN_HELD } else { KEEP_BYTES_WHEN_STREAMED }),
            is_served: self.limits.is_some(),
            ..Scope::default()
        }));
        state.config_mut().set_extension(Arc::new(progress));
        // Footers serve one statement, so that a changed file is always read afresh.
        let caches = &state.runtime_env().cache_manager;
        caches.get_file_metadata_cache().clear();
        caches.get_file_statistic_cache().inspect(|cache| cache.clear());
        state
    }

    fn parse(&self, statement: &Statement, warnings: Warnings, progress: Progress) -> Result<(Parsed, SessionState)> {
        let config = self.context.copied_config();
        let parsed = statement.parse(config.options(), &Access::of(&config))?;
        let mut state = self.statement_state(warnings, progress, matches!(parsed, Parsed::Sql { header: Some(_), .. }));
        for parameter in &statement.parameters {
            state.register_udf(parameter.clone())?;
        }
        Ok((parsed, state))
    }

    async fn start(self, statement: Arc<Statement>, warnings: Warnings, progress: Progress) -> Result<Started> {
        let (parsed, mut state) = self.parse(&statement, warnings, progress)?;
        if parsed.is_change() {
            self.allow_change()?;
        }
        let Shared { models, devices, .. } = &*self.shared;
        Ok(match parsed {
            Parsed::Models(statement) => done(models.run(statement, &state).await?),
            Parsed::ShowDevices => {
                done(devices.table(&Settings::of(state.config_options()), &*state.runtime_env().memory_pool)?)
            }
            Parsed::Uncache { table, if_exists } => {
                planning::table_slot(&state, table)?.uncache(if_exists).await?;
                devices.release_idle_memory();
                nothing()
            }
            Parsed::Sql { statement, header } => {
                let plan = planning::plan(&mut state, *statement, header, models).await?;
                self.run(state, plan).await?
            }
        })
    }

    async fn run(&self, state: SessionState, plan: LogicalPlan) -> Result<Started> {
        if planning::changes_anything(&plan) {
            self.allow_change()?;
        }
        let plan = match plan {
            LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(create)) if !create.temporary => {
                return self.create_table(state, create).await.map(|()| nothing());
            }
            LogicalPlan::Statement(logical_expr::Statement::SetVariable(set)) => {
                return self.set(set).await.map(|()| nothing());
            }
            LogicalPlan::Statement(logical_expr::Statement::ResetVariable(reset))
                if let Some(limits) = &self.limits
                    && let Some(value) =
                        limits.allow_setting(&reset.variable, None).map(|()| limits.value(&reset.variable))? =>
            {
                return self.set(SetVariable { variable: reset.variable, value }).await.map(|()| nothing());
            }
            // These change the session itself. What is left of one to run is a plain query.
            LogicalPlan::Ddl(_) | LogicalPlan::Statement(_) => {
                self.context.execute_logical_plan(plan).await?.into_unoptimized_plan()
            }
            query => query,
        };
        let writes = plan.exists(|part| Ok(matches!(part, LogicalPlan::Copy(_) | LogicalPlan::Dml(_))))?;
        let reading = match planning::changes_anything(&plan) {
            true => self.allow_change().map(|()| Reading::MakesChange)?,
            false if plan.schema().fields().is_empty() && matches!(plan, LogicalPlan::EmptyRelation(_)) => {
                return Ok(nothing());
            }
            false => Reading::RunsQuery,
        };
        let (planned, devices) = (Planned::new(state, plan).await?, self.shared.devices.clone());
        let batches = match writes {
            true => planned.stream(devices, |plan, context| Ok(write_all_or_nothing(plan, context))),
            false => planned.stream(devices, |plan, context| execute_stream(plan, Arc::new(context))),
        };
        Ok((batches, reading))
    }

    async fn set(&self, set: SetVariable) -> Result<()> {
        self.limits.iter().try_for_each(|limits| limits.allow_setting(&set.variable, Some(&set.value)))?;
        let run =
            |set| self.context.execute_logical_plan(LogicalPlan::Statement(logical_expr::Statement::SetVariable(set)));
        let host_limit = crate::parse_size(&set.value).filter(|_| set.variable == "warpframe.memory_limit");
        run(set).await?;
        if let Some(bytes) = host_limit {
            let (variable, value) = ("datafusion.runtime.memory_limit".into(), format!("{}K", bytes.div_ceil(1024)));
            run(SetVariable { variable, value }).await?;
        }
        Ok(())
    }
}

//! Runs statements: a DataFusion session with Warpframe's planners and rules in it.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::{Result, exec_err};
use datafusion::datasource::MemTable;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::{self, CreateMemoryTable, DdlStatement, LogicalPlan, SetVariable};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, SendableRecordBatchStream, collect_partitioned, execute_stream};
use datafusion::prelude::{SessionConfig, SessionContext};
use parking_lot::Mutex;

use crate::devices::Devices;
use crate::model_catalog::ModelCatalog;
use crate::operators::needs_row_order;
use crate::placement::{Explaining, physical_rules};
use crate::planning::{self, PhysicalPlanner, RemovePipeMarks};
use crate::syntax::Parsed;
use crate::{Settings, Statement};

/// What a statement wants its user to know. It is complete once the results have been read.
#[derive(Clone, Debug, Default)]
pub struct Warnings(Arc<Mutex<Vec<String>>>);

impl Warnings {
    /// Removes and returns the warnings so far.
    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }

    pub(crate) fn add(&self, warnings: &[String]) {
        self.0.lock().extend_from_slice(warnings);
    }
}

pub struct Response {
    /// Has no columns for a statement that returns nothing. Dropping it cancels the statement.
    pub batches: SendableRecordBatchStream,
    pub warnings: Warnings,
}

/// Tables, models and settings, and the statements that use them.
#[derive(Clone)]
pub struct Session {
    context: SessionContext,
    models: Arc<ModelCatalog>,
    devices: Arc<Devices>,
}

impl Session {
    pub fn new(settings: Settings) -> Result<Session> {
        settings.check()?;
        // A listing kept from an earlier statement would hide new files.
        let mut runtime = RuntimeEnvBuilder::new().with_object_list_cache_limit(0);
        if let Some(bytes) = settings.memory_limit {
            runtime = runtime.with_memory_limit(bytes, 1.0);
        }
        let mut config = SessionConfig::new().with_information_schema(true).with_option_extension(settings);
        // ORDER BY in a subquery decides the order in which TRAIN sees rows.
        config.options_mut().sql_parser.enable_subquery_sort_elimination = false;
        let devices = Arc::new(Devices::default());
        let mut state = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime.build_arc()?)
            .with_default_features()
            .with_query_planner(Arc::new(PhysicalPlanner))
            .with_physical_optimizer_rules(physical_rules(devices.clone()))
            .build();
        state.add_analyzer_rule(Arc::new(RemovePipeMarks));
        Ok(Session { context: SessionContext::new_with_state(state), models: Arc::default(), devices })
    }

    /// For registering tables and functions.
    pub fn context(&self) -> &SessionContext {
        &self.context
    }

    /// Starts opening the GPU, so that later statements need not choose between waiting for it
    /// and doing without.
    pub fn open_gpu_in_background(&self) {
        Devices::open_in_background();
    }

    /// Splits a script into its statements.
    pub fn split(&self, script: &str) -> Result<Vec<Statement>> {
        Statement::split(script, self.context.state_ref().read().config_options())
    }

    pub async fn execute(&self, statement: Statement) -> Result<Response> {
        let mut state = self.context.state();
        let warnings = Warnings::default();
        state.config_mut().set_extension(Arc::new(warnings.clone()));
        // Footers serve one statement, so that a changed file is always read afresh.
        let caches = &state.runtime_env().cache_manager;
        caches.get_file_metadata_cache().clear();
        caches.get_file_statistic_cache().inspect(|cache| cache.clear());

        let batches = match statement.parse(state.config_options())? {
            Parsed::ShowDevices => {
                let settings = Settings::of(state.config_options());
                stream_of(self.devices.table(&settings, &*state.runtime_env().memory_pool)?)
            }
            Parsed::Uncache { table, if_exists } => {
                planning::table_slot(&state, table)?.uncache(if_exists).await?;
                self.devices.release_idle_memory();
                nothing()
            }
            Parsed::Sql { statement, header } => {
                let plan = planning::plan(&mut state, *statement, header, &self.models).await?;
                self.run(state, plan).await?
            }
        };
        Ok(Response { batches, warnings })
    }

    async fn run(&self, state: SessionState, plan: LogicalPlan) -> Result<SendableRecordBatchStream> {
        let plan = match plan {
            LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(create)) if !create.temporary => {
                return create_table(state, create).await.map(|()| nothing());
            }
            LogicalPlan::Statement(logical_expr::Statement::SetVariable(set)) => {
                return self.set(set).await.map(|()| nothing());
            }
            // These change the session itself. What is left of one to run is a plain query.
            LogicalPlan::Ddl(_) | LogicalPlan::Statement(_) => {
                self.context.execute_logical_plan(plan).await?.into_unoptimized_plan()
            }
            query => query,
        };
        let (plan, context) = prepare(state, &plan).await?;
        execute_stream(plan, context)
    }

    async fn set(&self, set: SetVariable) -> Result<()> {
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

async fn prepare(mut state: SessionState, plan: &LogicalPlan) -> Result<(Arc<dyn ExecutionPlan>, Arc<TaskContext>)> {
    let explaining = match plan {
        LogicalPlan::Explain(_) => Some(Explaining::PlanOnly),
        LogicalPlan::Analyze(_) => Some(Explaining::WithRun),
        _ => None,
    };
    if let Some(explaining) = explaining {
        state.config_mut().options_mut().extensions.insert(explaining);
    }
    let plan = state.query_planner().create_physical_plan(&planning::optimize(&state, plan)?, &state).await?;
    if needs_row_order(&plan) {
        state.config_mut().options_mut().execution.enable_file_stream_work_stealing = false;
    }
    Ok((plan, state.task_ctx()))
}

/// DataFusion drops a table before it runs the query that is to replace it, so a failure would
/// lose both. This runs the query first.
async fn create_table(state: SessionState, create: CreateMemoryTable) -> Result<()> {
    let slot = planning::slot_of(&state, create.name.clone())?;
    match (slot.get().await?.is_some(), create.if_not_exists, create.or_replace) {
        (true, true, true) => return exec_err!("'IF NOT EXISTS' cannot coexist with 'REPLACE'"),
        (true, true, false) => return Ok(()),
        (true, false, false) => return exec_err!("Table '{}' already exists", create.name),
        _ => {}
    }
    planning::check_distinct_names(create.input.schema())?;
    let (plan, context) = prepare(state, &create.input).await?;
    // What the optimizer has learned about NULLs must not forbid them in later inserts.
    let (physical, logical) = (plan.schema(), create.input.schema().fields());
    let fields =
        physical.fields().iter().zip(logical).map(|(field, declared)| {
            field.as_ref().clone().with_nullable(field.is_nullable() || declared.is_nullable())
        });
    let schema = Arc::new(Schema::new_with_metadata(fields.collect::<Vec<_>>(), physical.metadata().clone()));
    let table = MemTable::try_new(schema, collect_partitioned(plan, context).await?)?
        .with_constraints(create.constraints)
        .with_column_defaults(create.column_defaults.into_iter().collect());
    slot.set(Some(Arc::new(table)))
}

fn stream_of(batch: RecordBatch) -> SendableRecordBatchStream {
    let schema = batch.schema();
    Box::pin(RecordBatchStreamAdapter::new(schema, futures::stream::iter([Ok(batch)])))
}

fn nothing() -> SendableRecordBatchStream {
    stream_of(RecordBatch::new_empty(Arc::new(Schema::empty())))
}

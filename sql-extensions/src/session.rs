//! Runs statements: a DataFusion session with Warpframe's planners and rules in it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, exec_err};
use datafusion::datasource::MemTable;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::{self, CreateMemoryTable, DdlStatement, LogicalPlan, SetVariable};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, SendableRecordBatchStream, collect_partitioned, execute_stream};
use datafusion::prelude::{SessionConfig, SessionContext};

use crate::devices::Devices;
use crate::files::{ExternalCsv, Stores, write_all_or_nothing};
use crate::model_store::ModelStore;
use crate::names::default_schema;
use crate::operators::needs_row_order;
use crate::placement::{Explaining, physical_rules};
use crate::planning::{self, PhysicalPlanner, RemovePipeMarks};
use crate::scope::Scope;
use crate::syntax::Parsed;
use crate::{Error, Progress, Settings, Statement, Warnings, deep};

/// How much of their decoded rows CSV files keep between their survey and their scan: for a
/// statement that holds its input anyway, and for one that streams.
const KEEP_BYTES_WHEN_HELD: usize = 4 << 30;
const KEEP_BYTES_WHEN_STREAMED: usize = 128 << 20;

pub struct Response {
    /// Has no columns for a statement that returns nothing. Dropping it cancels the statement.
    pub batches: SendableRecordBatchStream,
    pub warnings: Warnings,
}

/// Tables, models and settings, and the statements that use them.
#[derive(Clone)]
pub struct Session {
    context: SessionContext,
    pub(crate) models: Arc<ModelStore>,
    devices: Arc<Devices>,
    /// Set once a statement has been deep, since a view may have kept it.
    is_deep: Arc<AtomicBool>,
}

impl Session {
    /// `models` is the folder or URL of the model store. Without one they are kept in memory.
    pub fn new(settings: Settings, models: Option<String>) -> Result<Session> {
        settings.check()?;
        // A listing kept from an earlier statement would hide new files.
        let mut runtime = RuntimeEnvBuilder::new().with_object_list_cache_limit(0);
        let stores = Arc::new(Stores::default());
        runtime = runtime.with_object_store_registry(stores.clone());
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
        state.table_factories_mut().insert("CSV".into(), Arc::new(ExternalCsv));
        // A type that comes from the first rows alone fails on a later one, or cuts its fraction off.
        let formats = state.table_options_mut();
        (formats.json.schema_infer_max_rec, formats.csv.schema_infer_max_rec) = (Some(usize::MAX), Some(usize::MAX));
        let models = Arc::new(ModelStore::new(models, stores));
        Ok(Session { context: SessionContext::new_with_state(state), models, devices, is_deep: Arc::default() })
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
    pub fn split(&self, script: &str) -> Result<Vec<Statement>, Error> {
        Statement::split(script, self.context.state_ref().read().config_options())
    }

    pub async fn execute(&self, statement: Statement, progress: &Progress) -> Result<Response, Error> {
        let (statement, warnings) = (Arc::new(statement), Warnings::default());
        let is_deep = self.is_deep.fetch_or(!statement.is_shallow(), Relaxed) || !statement.is_shallow();
        let start = self.clone().start(statement.clone(), warnings.clone(), progress.clone());
        match if is_deep { deep::run(start).await } else { start.await } {
            Ok(batches) => Ok(Response { batches, warnings }),
            Err(error) => {
                let tables = default_schema(&self.context.state()).map_or(Vec::new(), |schema| schema.table_names());
                Err(Error::explained(error, &statement, &tables))
            }
        }
    }

    async fn start(
        self,
        statement: Arc<Statement>,
        warnings: Warnings,
        progress: Progress,
    ) -> Result<SendableRecordBatchStream> {
        let mut state = self.context.state();
        let parsed = statement.parse(state.config_options())?;
        let holds_input = matches!(parsed, Parsed::Sql { header: Some(_), .. });
        let allowed = Settings::of(state.config_options()).memory_limit.map_or(usize::MAX, |limit| limit / 2);
        let keep_bytes = allowed.min(if holds_input { KEEP_BYTES_WHEN_HELD } else { KEEP_BYTES_WHEN_STREAMED });
        state.config_mut().set_extension(Arc::new(Scope {
            warnings,
            watch: progress.watch.clone(),
            keep_bytes,
            ..Scope::default()
        }));
        state.config_mut().set_extension(Arc::new(progress));
        // Footers serve one statement, so that a changed file is always read afresh.
        let caches = &state.runtime_env().cache_manager;
        caches.get_file_metadata_cache().clear();
        caches.get_file_statistic_cache().inspect(|cache| cache.clear());

        Ok(match parsed {
            Parsed::Models(statement) => stream_of(self.models.run(statement).await?),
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
        })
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
        let writes = plan.exists(|part| Ok(matches!(part, LogicalPlan::Copy(_) | LogicalPlan::Dml(_))))?;
        let (plan, context) = prepare(state, &plan).await?;
        if writes { Ok(write_all_or_nothing(plan, context)) } else { execute_stream(plan, Arc::new(context)) }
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

async fn prepare(mut state: SessionState, plan: &LogicalPlan) -> Result<(Arc<dyn ExecutionPlan>, TaskContext)> {
    let explaining = match plan {
        LogicalPlan::Explain(_) => Some(Explaining::PlanOnly),
        LogicalPlan::Analyze(_) => Some(Explaining::WithRun),
        _ => None,
    };
    if let Some(explaining) = explaining {
        state.config_mut().options_mut().extensions.insert(explaining);
    }
    let plan = state.query_planner().create_physical_plan(&planning::optimize(&state, plan)?, &state).await?;
    state.config().get_extension::<Progress>().inspect(|progress| progress.follow(&plan));
    if needs_row_order(&plan) {
        state.config_mut().options_mut().execution.enable_file_stream_work_stealing = false;
    }
    Ok((plan, TaskContext::from(&state)))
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
    let table = MemTable::try_new(schema, collect_partitioned(plan, Arc::new(context)).await?)?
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

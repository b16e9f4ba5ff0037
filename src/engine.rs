//! The library's entry point.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{TableReference, plan_datafusion_err};
use datafusion::datasource::MemTable;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use warpframe_sql::{Session, Settings};

use crate::{DeviceChoice, Names, Predictor, Prepared, Progress, Result, Results, Statement, Value};

/// Tables, models and settings, and the means to run SQL on them. Clones share all of these. It
/// needs a tokio runtime.
#[derive(Clone)]
pub struct Engine {
    pub(crate) session: Session,
}

/// An engine's first settings. `SET warpframe.…` changes them later.
#[derive(Clone, Debug, Default)]
pub struct EngineBuilder {
    settings: Settings,
    models: Option<String>,
    #[cfg(feature = "cluster")]
    workers: Option<crate::cluster::Workers>,
}

impl EngineBuilder {
    pub fn device(mut self, device: DeviceChoice) -> Self {
        self.settings.device = device;
        self
    }

    /// Makes any fall-back to the CPU an error.
    pub fn require_gpu(mut self, required: bool) -> Self {
        self.settings.require_gpu = required;
        self
    }

    /// Uses only the GPUs with these of CUDA's numbers.
    pub fn devices(mut self, ordinals: impl IntoIterator<Item = usize>) -> Self {
        self.settings.devices = Some(ordinals.into_iter().collect());
        self
    }

    /// Limits the memory that is used on each GPU.
    pub fn device_memory_limit(mut self, bytes: usize) -> Self {
        self.settings.device_memory_limit = Some(bytes);
        self
    }

    /// Limits the host memory that operators and cached tables may hold.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.settings.memory_limit = Some(bytes);
        self
    }

    /// Keeps models in this folder, or under a URL such as `s3://bucket/models`, rather than in memory.
    pub fn models(mut self, store: impl Into<String>) -> Self {
        self.models = Some(store.into());
        self
    }

    /// Sends large jobs on Parquet files to a cluster. No worker is contacted until there is one.
    #[cfg(feature = "cluster")]
    pub fn workers(mut self, workers: crate::cluster::Workers) -> Self {
        self.workers = Some(workers);
        self
    }

    /// Fails if the settings ask for a GPU and there is none.
    pub fn build(self) -> Result<Engine> {
        self.assemble(None)
    }

    /// Adds Warpframe to a DataFusion session, whose tables, functions, stores, rules and settings stay.
    pub fn build_on(self, state: SessionState) -> Result<Engine> {
        self.assemble(Some(state))
    }

    fn assemble(self, base: Option<SessionState>) -> Result<Engine> {
        let session = Session::new(base, self.settings, self.models)?;
        #[cfg(feature = "cluster")]
        if let Some(workers) = self.workers {
            session.use_cluster(workers.cluster()?);
        }
        Ok(Engine { session })
    }
}

impl Engine {
    /// An engine that picks the faster device for each job.
    pub fn new() -> Result<Engine> {
        Engine::builder().build()
    }

    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    /// Opening a GPU takes a few tenths of a second, so a small job does without. A long-lived
    /// program calls this once, to have the GPU ready for those too.
    pub fn open_gpu_in_background(&self) {
        self.session.open_gpu_in_background();
    }

    /// Makes batches of one schema into a table of exactly this name.
    pub fn register_batches(&self, name: &str, batches: Vec<RecordBatch>) -> Result<()> {
        let first = batches.first().ok_or_else(|| plan_datafusion_err!("table \"{name}\" needs at least one batch"))?;
        let table = MemTable::try_new(first.schema(), vec![batches])?;
        self.session.context().register_table(TableReference::bare(name), Arc::new(table))?;
        Ok(())
    }

    /// Runs a script, and returns the results of its last statement. That statement, if it is a
    /// query or a TRAIN, runs as its results are read.
    pub async fn sql(&self, script: &str) -> Result<Results> {
        self.sql_with(script, &[]).await
    }

    /// As [`Engine::sql`], with values for the script's `?` or `$1`, `$2`.
    pub async fn sql_with(&self, script: &str, values: &[Value]) -> Result<Results> {
        self.prepare(script)?.execute(values).await
    }

    pub fn prepare(&self, script: &str) -> Result<Prepared> {
        self.session.prepare(script).map(Prepared)
    }

    /// The newest version of a model, or the one that `name@2` says, for scoring rows in memory.
    pub async fn model(&self, name: &str) -> Result<Predictor> {
        self.session.predictor(name).await
    }

    /// An engine with the same tables, models and memory, whose settings are its own from here on.
    pub fn connect(&self) -> Engine {
        Engine { session: self.session.connect() }
    }

    /// The DataFusion session within. Its SQL and its DataFrames are placed on the GPU too, but
    /// only [`Engine::sql`] knows TRAIN, PREDICT and quoted paths.
    pub fn context(&self) -> &SessionContext {
        self.session.context()
    }

    /// Splits a script into statements for [`Engine::execute`].
    pub fn split(&self, script: &str) -> Result<Vec<Statement>> {
        self.session.split(script)
    }

    pub async fn execute(&self, statement: Statement) -> Result<Results> {
        self.execute_watched(statement, &Progress::default()).await
    }

    /// As [`Engine::execute`], with a new `progress` that another task can ask how far the statement is.
    pub async fn execute_watched(&self, statement: Statement, progress: &Progress) -> Result<Results> {
        self.session.execute(statement, progress).await.map(Results)
    }

    /// The tables, columns, models, functions and settings that SQL can name.
    pub async fn names(&self) -> Result<Names> {
        Ok(self.session.names().await?)
    }

    /// The columns of a local file, or none if they cannot be found at once.
    pub async fn columns_of_file(&self, path: &str) -> Vec<String> {
        self.session.columns_of_file(path).await
    }
}

//! The library's entry point.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{TableReference, plan_datafusion_err};
use datafusion::datasource::MemTable;
use futures::{Stream, StreamExt, TryStreamExt};
use warpframe_sql::{DeviceChoice, Names, Progress, Response, Session, Settings, Statement};

use crate::{Error, Result};

/// Tables, models and settings, and the means to run SQL on them. Clones share all of these. It
/// needs a tokio runtime.
#[derive(Clone)]
pub struct Engine {
    session: Session,
}

/// An engine's first settings. `SET warpframe.…` changes them later.
#[derive(Clone, Debug, Default)]
pub struct EngineBuilder {
    settings: Settings,
    models: Option<String>,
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

    /// Fails if the settings ask for a GPU and there is none.
    pub fn build(self) -> Result<Engine> {
        let session = Session::new(self.settings, self.models)?;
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
        let mut statements = self.split(script)?;
        let last = statements.pop().ok_or_else(|| plan_datafusion_err!("the SQL has no statement"))?;
        let mut warnings = Vec::new();
        for statement in statements {
            let mut results = self.execute(statement).await?;
            while results.try_next().await?.is_some() {}
            warnings.extend(results.take_warnings());
        }
        Ok(Results { warnings, ..self.execute(last).await? })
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
        Ok(Results { response: self.session.execute(statement, progress).await?, warnings: Vec::new() })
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

/// A stream of a statement's batches. Dropping it cancels the statement.
#[must_use = "a statement runs as its results are read"]
pub struct Results {
    response: Response,
    /// From the script's earlier statements.
    warnings: Vec<String>,
}

impl Results {
    /// It has no fields for a statement that returns nothing.
    pub fn schema(&self) -> SchemaRef {
        self.response.batches.schema()
    }

    /// Reads all remaining batches.
    pub async fn batches(&mut self) -> Result<Vec<RecordBatch>> {
        self.try_collect().await
    }

    /// Removes and returns the warnings so far. They are complete once the batches are.
    pub fn take_warnings(&mut self) -> Vec<String> {
        self.warnings.drain(..).chain(self.response.warnings.take()).collect()
    }
}

impl Stream for Results {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.response.batches.poll_next_unpin(context).map_err(Error::from)
    }
}

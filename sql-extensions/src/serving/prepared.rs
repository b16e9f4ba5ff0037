//! A script that is run again and again with other parameters.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{Result, ScalarValue, plan_datafusion_err};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::scorer::{Scorer, Setting};
use crate::model_store::Loaded;
use crate::scope::Scope;
use crate::syntax::MOST_PARAMETERS;
use crate::{Error, Progress, Response, Session, Settings, Statement, joined, planning};

/// For how many sets of parameter types a plan is kept.
const MOST_SHORTCUTS: usize = 16;

/// Clones share what has been planned.
#[derive(Clone)]
pub struct Prepared {
    session: Session,
    statements: Arc<[Statement]>,
    parameter_count: usize,
    shortcuts: Arc<Mutex<Vec<Arc<Shortcut>>>>,
}

/// What is known of a statement before it runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// Has no fields for a statement that only changes something, for a script, and where the
    /// columns depend on a parameter.
    pub columns: SchemaRef,
    /// A type that nothing tells is Null. Values of any type may be given.
    pub parameters: SchemaRef,
}

/// The statement as a row program over parameters of these types, for as long as nothing changes.
struct Shortcut {
    types: Vec<DataType>,
    options: Arc<ConfigOptions>,
    models: Vec<Loaded>,
    /// `None` if the statement is not row-wise.
    scorer: Option<Scorer>,
}

fn values_of(parameters: &RecordBatch, row: usize) -> Result<Vec<ScalarValue>> {
    parameters.columns().iter().map(|column| ScalarValue::try_from_array(column, row)).collect()
}

impl Session {
    /// Nothing runs, and names are not looked up, until it is executed.
    pub fn prepare(&self, script: &str) -> Result<Prepared, Error> {
        let statements: Arc<[Statement]> = self.split(script)?.into();
        match statements.iter().map(Statement::parameter_count).max() {
            None => Err(plan_datafusion_err!("the SQL has no statement").into()),
            Some(count) if count > MOST_PARAMETERS => {
                Err(plan_datafusion_err!("a statement may have {MOST_PARAMETERS} parameters").into())
            }
            Some(parameter_count) => {
                Ok(Prepared { session: self.clone(), statements, parameter_count, shortcuts: Arc::default() })
            }
        }
    }
}

impl Prepared {
    /// Runs nothing.
    pub async fn describe(&self) -> Result<Description, Error> {
        let count = self.parameter_count;
        let unknown = || (Arc::new(Schema::empty()), vec![DataType::Null; count]);
        let (columns, types) = match &self.statements[..] {
            [only] if count == 0 => self.session.describe(only.clone(), count).await?,
            // A parameter may stand for a path or a model, without which nothing can be planned.
            [only] => self.session.describe(only.clone(), count).await.unwrap_or_else(|_| unknown()),
            _ => unknown(),
        };
        let fields = (1..).zip(types).map(|(number, data_type)| Field::new(format!("${number}"), data_type, true));
        Ok(Description { columns, parameters: Arc::new(Schema::new(Vec::from_iter(fields))) })
    }

    fn check_count(&self, given: usize) -> Result<()> {
        match self.parameter_count {
            count if count == given => Ok(()),
            count => Err(plan_datafusion_err!("the SQL has {count} parameters, and {given} values were given")),
        }
    }

    /// Runs the script, and returns the results of its last statement.
    pub async fn execute(&self, values: &[ScalarValue]) -> Result<Response, Error> {
        self.check_count(values.len())?;
        if values.is_empty() {
            return self.planned(values).await;
        }
        let columns = values.iter().map(|value| Ok(("", value.to_array()?))).collect::<Result<Vec<_>>>()?;
        self.execute_for_each(
            RecordBatch::try_from_iter(columns).map_err(Into::<datafusion::error::DataFusionError>::into)?,
        )
        .await
    }

    /// Runs the script for each row of `parameters`, and returns all of the results in that order.
    pub async fn execute_for_each(&self, parameters: RecordBatch) -> Result<Response, Error> {
        self.check_count(parameters.num_columns())?;
        let rows = parameters.num_rows();
        if rows == 0 {
            return Ok(Response::of(RecordBatch::new_empty(self.describe().await?.columns)));
        }
        if let Some(shortcut) = self.shortcut(&parameters).await?
            && let Some(is_quick) = shortcut.scorer.as_ref().map(|scorer| scorer.is_quick(rows))
        {
            let score = move || shortcut.scorer.as_ref().expect("just seen").batch(&parameters);
            return Ok(Response::of(if is_quick {
                score()
            } else {
                joined(tokio::task::spawn_blocking(score).await)?
            }?));
        }
        let mut response = self.planned(&values_of(&parameters, 0)?).await?;
        if rows > 1 {
            let (prepared, warnings) = (self.clone(), response.warnings.clone());
            let later = stream::iter(1..rows).then(move |row| {
                let (prepared, values, warnings) = (prepared.clone(), values_of(&parameters, row), warnings.clone());
                async move {
                    let response = prepared.planned(&values?).await.map_err(Error::into_source)?;
                    warnings.add(&response.warnings.take());
                    Result::<_>::Ok(response.batches)
                }
            });
            // A constant's column admits NULL only in the run where it is NULL.
            let first = response.batches.schema();
            let fields = first.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
            let schema = Arc::new(Schema::new(Vec::from_iter(fields)));
            let common = schema.clone();
            let all = response.batches.chain(later.try_flatten()).map(move |batch| {
                let (_, columns, rows) = batch?.into_parts();
                let options = RecordBatchOptions::new().with_row_count(Some(rows));
                Ok(RecordBatch::try_new_with_options(common.clone(), columns, &options)?)
            });
            response.batches = Box::pin(RecordBatchStreamAdapter::new(schema, all));
        }
        Ok(response)
    }

    async fn planned(&self, values: &[ScalarValue]) -> Result<Response, Error> {
        let (last, earlier) = self.statements.split_last().expect("a script has a statement");
        let mut warnings = Vec::new();
        for statement in earlier {
            let mut response = self.session.execute(statement.bound(values), &Progress::default()).await?;
            while response.batches.try_next().await?.is_some() {}
            warnings.extend(response.warnings.take());
        }
        let response = self.session.execute(last.bound(values), &Progress::default()).await?;
        warnings.extend(response.warnings.take());
        response.warnings.add(&warnings);
        Ok(response)
    }

    async fn shortcut(&self, parameters: &RecordBatch) -> Result<Option<Arc<Shortcut>>> {
        let [statement] = &self.statements[..] else { return Ok(None) };
        let options = self.session.context().state_ref().read().config_options().clone();
        let types = parameters.columns().iter().map(|column| column.data_type());
        let is_it = |known: &Arc<Shortcut>| known.types.iter().eq(types.clone());
        let known = self.shortcuts.lock().iter().find(|known| is_it(known)).cloned();
        if let Some(known) = known.filter(|known| Arc::ptr_eq(&known.options, &options)) {
            let mut is_current = true;
            for model in &known.models {
                is_current = is_current && model.is_current().await?;
            }
            if is_current {
                return Ok(Some(known));
            }
        }
        let (bound, types) = (statement.bound(&values_of(parameters, 0)?), Vec::from_iter(types.clone().cloned()));
        let is_possible = !bound.has_written_values && !Settings::of(&options).require_gpu;
        let mut new = Shortcut { types, options, models: Vec::new(), scorer: None };
        // Where planning fails, running the statement says why.
        if is_possible {
            let Ok(found) = Box::pin(self.session.plan_without_tables(bound)).await else { return Ok(None) };
            if let Some((state, plan)) = found
                && let Some(program) = planning::program_of(&plan, &new.types)
            {
                let setting = Setting::new(&state, self.session.shared.devices.clone());
                new.scorer = Some(Scorer::new(&program, &new.types, plan.schema().inner().clone(), setting));
                new.models = std::mem::take(&mut Scope::of(state.config()).models.lock());
            }
        }
        let (new, mut shortcuts) = (Arc::new(new), self.shortcuts.lock());
        shortcuts.retain(|known| !is_it(known));
        shortcuts.insert(0, new.clone());
        shortcuts.truncate(MOST_SHORTCUTS);
        Ok(Some(new))
    }
}

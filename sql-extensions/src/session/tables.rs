//! Makes tables in memory: from a query, or from batches that a client sends.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{DFSchema, Result, TableReference, exec_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{CreateMemoryTable, Expr, LogicalPlanBuilder, cast, ident, lit};
use datafusion::physical_plan::collect_partitioned;
use futures::{Stream, TryStreamExt};
use warpframe_kernels::column::Batch;
use warpframe_models::names::Name;

use super::Session;
use super::running::Planned;
use crate::catalog::already_exists;
use crate::{Error, ErrorKind, Progress, Warnings, external, planning};

/// What to do where a table to be loaded exists already.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IfExists {
    Fail,
    Append,
    Replace,
}

/// Later inserts may have NULLs, whatever these rows have.
fn admitting_nulls(schema: &Schema, admits: impl Fn(usize) -> bool) -> SchemaRef {
    let fields = schema.fields().iter().enumerate();
    let fields = fields.map(|(at, field)| field.as_ref().clone().with_nullable(field.is_nullable() || admits(at)));
    Arc::new(Schema::new_with_metadata(Vec::from_iter(fields), schema.metadata().clone()))
}

impl Session {
    /// DataFusion drops a table before it runs the query that is to replace it, so a failure would
    /// lose both. This runs the query first.
    pub(super) async fn create_table(&self, state: SessionState, create: CreateMemoryTable) -> Result<()> {
        let slot = planning::slot_of(&state, create.name.clone())?;
        match (slot.get().await?.is_some(), create.if_not_exists, create.or_replace) {
            (true, true, true) => return exec_err!("'IF NOT EXISTS' cannot coexist with 'REPLACE'"),
            (true, true, false) => return Ok(()),
            (true, false, false) => return Err(already_exists(&slot.name)),
            _ => {}
        }
        planning::check_distinct_names(create.input.schema())?;
        let planned = Planned::new(state, create.input.as_ref().clone()).await?;
        let schema = admitting_nulls(&planned.physical.schema(), |at| create.input.schema().field(at).is_nullable());
        let rows = planned.in_turn(&self.shared.devices, |plan, context| collect_partitioned(plan, Arc::new(context)));
        let table = MemTable::try_new(schema, rows.await?)?
            .with_constraints(create.constraints)
            .with_column_defaults(create.column_defaults.into_iter().collect());
        match create.or_replace {
            true => slot.set(Some(Arc::new(table))),
            false => slot.add(Arc::new(table)).or_else(|taken| if create.if_not_exists { Ok(()) } else { Err(taken) }),
        }
    }

    /// Loads all of the batches into a table, or none if one fails. Returns the number of rows.
    pub async fn load(
        &self,
        name: TableReference,
        (if_exists, may_create): (IfExists, bool),
        schema: SchemaRef,
        batches: impl Stream<Item = Result<RecordBatch>>,
    ) -> Result<usize, Error> {
        self.allow_change()?;
        let state = self.statement_state(Warnings::default(), Progress::default(), false);
        let slot = planning::slot_of(&state, name.clone())?;
        match slot.get().await? {
            Some(_) if if_exists == IfExists::Fail => return Err(already_exists(&slot.name).into()),
            None if !may_create => {
                return Err(ErrorKind::NotFound.error(format!("there is no table \"{name}\"")).into());
            }
            _ => planning::check_distinct_names(&DFSchema::try_from(schema.clone())?)?,
        }
        let memory = MemoryConsumer::new("loading a table").register(&state.runtime_env().memory_pool);
        let claimed = |batch: &RecordBatch| memory.try_grow(Batch::from(batch.clone()).host_bytes());
        let batches: Vec<_> =
            batches.and_then(|batch| std::future::ready(claimed(&batch).map(|()| batch))).try_collect().await?;
        let rows = batches.iter().map(RecordBatch::num_rows).sum();
        let new = Arc::new(MemTable::try_new(admitting_nulls(&schema, |_| true), vec![batches])?);
        match if_exists {
            IfExists::Replace => slot.set(Some(new))?,
            IfExists::Fail => slot.add(new)?,
            IfExists::Append if slot.add(new.clone()).is_ok() => {}
            IfExists::Append => Box::pin(self.append(state, name, new)).await?,
        }
        Ok(rows)
    }

    /// Columns go by name, and those left out take their default.
    async fn append(&self, state: SessionState, name: TableReference, rows: Arc<MemTable>) -> Result<()> {
        let table = self.context.table_provider(name.clone()).await?;
        let (wanted, source) = (table.schema(), LogicalPlanBuilder::scan("rows", provider_as_source(rows), None)?);
        let mut columns: Vec<Option<Expr>> = vec![None; wanted.fields().len()];
        for given in source.schema().fields() {
            let names = wanted.fields().iter().map(|field| field.name().as_str());
            let at = Name::bare(given.name()).find("column", names).map_err(external)?;
            if columns[at].replace(ident(given.name())).is_some() {
                return exec_err!("more than one column is named \"{}\"", wanted.field(at).name());
            }
        }
        let columns = columns.into_iter().zip(wanted.fields()).map(|(given, field)| {
            let value = given
                .or(table.get_column_default(field.name()).cloned())
                .unwrap_or(lit(datafusion::scalar::ScalarValue::Null));
            cast(value, field.data_type().clone()).alias(field.name())
        });
        let source = source.project(columns)?.build()?;
        let insert = LogicalPlanBuilder::insert_into(source, name, provider_as_source(table), InsertOp::Append)?;
        self.run(state, insert.build()?).await?.0.try_for_each(|_| async { Ok(()) }).await
    }
}

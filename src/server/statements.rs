//! Runs what clients ask for. A change is made by the call that asks for it, since a client may
//! never fetch its result. A query runs when its ticket is used, which it can be once.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Instant;

use arrow_flight::sql::{
    ActionCreatePreparedStatementResult, CommandStatementIngest, ProstMessageExt, TableExistsOption,
    TableNotExistOption, TicketStatementQuery,
};
use arrow_flight::{FlightEndpoint, FlightInfo, Ticket};
use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::{Schema, SchemaRef, UInt64Type};
use datafusion::common::TableReference;
use datafusion::error::DataFusionError;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use prost::Message;
use prost::bytes::Bytes;
use tonic::Status;
use warpframe_sql::{IfExists, Reading, Response};

use super::clients::{Bound, Client, Clients};
use super::incoming::Incoming;
use super::outgoing::{self, Messages, plain_schema};
use super::status::{cancelled, internal, status};

/// One client's call.
#[derive(Clone)]
pub(super) struct Call {
    pub clients: Arc<Clients>,
    pub client: Arc<Client>,
}

pub(super) fn flight_info(schema: &Schema, ticket: impl Into<Bytes>) -> Result<FlightInfo, Status> {
    let endpoint = FlightEndpoint::new().with_ticket(Ticket::new(ticket));
    Ok(FlightInfo::new()
        .try_with_schema(&plain_schema(schema))
        .map_err(internal)?
        .with_endpoint(endpoint)
        .with_ordered(true))
}

impl Call {
    /// Counts `work` as a statement, and ends it if the client goes away.
    async fn counted<T>(&self, work: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        let _permit = self.clients.begin()?;
        let outcome = self.client.gone.run_until_cancelled(AssertUnwindSafe(work).catch_unwind()).await;
        let outcome = outcome.ok_or_else(cancelled)?.unwrap_or_else(|_| Err(internal("the statement panicked")));
        outcome.inspect_err(|failure| tracing::info!(peer = %self.client.peer, code = ?failure.code(), "failed"))
    }

    pub fn unprepared(&self, sql: &str) -> Result<Bound, Status> {
        Ok(Bound { statement: self.client.session.prepare(sql).map_err(status)?, parameters: None })
    }

    pub async fn prepare(&self, sql: &str) -> Result<ActionCreatePreparedStatementResult, Status> {
        let statement = self.unprepared(sql)?.statement;
        let description = self.counted(async { statement.describe().await.map_err(status) }).await?;
        let encoded = |schema: &SchemaRef| flight_info(schema, "").map(|info| info.schema);
        Ok(ActionCreatePreparedStatementResult {
            dataset_schema: encoded(&description.columns)?,
            parameter_schema: encoded(&description.parameters)?,
            prepared_statement_handle: self.client.keep(statement)?,
        })
    }

    /// Plans a query, and runs a change to its end.
    async fn start(&self, Bound { statement, parameters }: Bound) -> Result<Response, Status> {
        let (started, peer) = (Instant::now(), self.client.peer);
        let mut response = match parameters {
            Some(parameters) => statement.execute_for_each(parameters).await,
            None => statement.execute(&[]).await,
        }
        .map_err(status)?;
        if response.reading == Reading::MakesChange {
            let schema = response.batches.schema();
            let batches: Vec<RecordBatch> = response.batches.try_collect().await.map_err(status)?;
            response.batches = Box::pin(RecordBatchStreamAdapter::new(schema, stream::iter(batches).map(Ok)));
            response.reading = Reading::Nothing;
            tracing::info!(%peer, seconds = started.elapsed().as_secs_f64(), "change made");
        } else {
            tracing::debug!(%peer, "statement started");
        }
        Ok(response)
    }

    pub async fn query(&self, bound: Bound) -> Result<FlightInfo, Status> {
        self.counted(async {
            let response = self.start(bound).await?;
            let (schema, warnings) = (response.batches.schema(), response.warnings.take().join("\n"));
            let ticket = TicketStatementQuery { statement_handle: self.client.issue_ticket(response) };
            Ok(flight_info(&schema, ticket.as_any().encode_to_vec())?.with_app_metadata(warnings))
        })
        .await
    }

    pub fn fetch(&self, handle: &[u8]) -> Result<Messages, Status> {
        let (permit, (response, redeemed)) = (self.clients.resume()?, self.clients.redeem(handle)?);
        let messages = outgoing::messages(response.batches);
        Ok(match response.reading {
            Reading::Nothing => messages,
            _ => outgoing::ahead(messages, redeemed.cancel.clone(), self.clients.idle_timeout, (permit, redeemed)),
        })
    }

    /// The number of rows that the statement says it changed or wrote.
    pub async fn update(&self, bound: Bound) -> Result<i64, Status> {
        self.counted(async {
            let response = self.start(bound).await?;
            let is_count = |batch: &RecordBatch| response.reading == Reading::Nothing && batch.num_columns() == 1;
            let count = |batch: RecordBatch| {
                let counts =
                    batch.column_by_name("count").filter(|_| is_count(&batch))?.as_primitive_opt::<UInt64Type>()?;
                Some(counts.iter().flatten().sum::<u64>() as i64)
            };
            let add = |total: i64, batch| std::future::ready(Ok(total.saturating_add(count(batch).unwrap_or(0))));
            response.batches.try_fold(0, add).await.map_err(status)
        })
        .await
    }

    /// Answers each batch of parameters with one batch, all in one call.
    pub fn exchange(self, bound: Bound, mut incoming: Incoming) -> Messages {
        let requests = stream::once(async move { incoming.schema().await.map(|_| incoming.batches()) }).try_flatten();
        let answer = move |parameters: RecordBatch| {
            let (call, bound) = (self.clone(), Bound { parameters: Some(parameters), ..bound.clone() });
            async move {
                call.counted(async {
                    let batches = call.start(bound).await?.batches;
                    let schema = plain_schema(&batches.schema());
                    let parts = batches.map(|batch| outgoing::in_schema(&batch.map_err(status)?, &schema));
                    concat_batches(&schema, &parts.try_collect::<Vec<_>>().await?).map_err(internal)
                })
                .await
            }
        };
        let mut sent: Option<SchemaRef> = None;
        let mut encode = move |batch: RecordBatch| {
            let mut messages = Vec::new();
            if sent.as_ref() != Some(batch.schema_ref()) {
                if sent.replace(batch.schema()).is_some() {
                    return Err(Status::aborted("the result's columns have changed; start a new exchange"));
                }
                messages.push(outgoing::schema_message(batch.schema_ref()));
            }
            messages.push(outgoing::batch_message(&batch)?);
            Ok(stream::iter(messages).map(Ok))
        };
        requests.and_then(answer).map(move |batch| encode(batch?)).try_flatten().boxed()
    }

    pub async fn ingest(&self, command: CommandStatementIngest, mut incoming: Incoming) -> Result<i64, Status> {
        if command.temporary || command.transaction_id.is_some() {
            return Err(Status::unimplemented("there are no temporary tables or transactions"));
        } else if let Some(option) = command.options.keys().next() {
            return Err(Status::invalid_argument(format!("ingest has no option {option}")));
        }
        let options = command.table_definition_options.unwrap_or_default();
        let if_exists = match options.if_exists() {
            TableExistsOption::Append => IfExists::Append,
            TableExistsOption::Replace => IfExists::Replace,
            _ => IfExists::Fail,
        };
        let rules = (if_exists, options.if_not_exist() != TableNotExistOption::Fail);
        let (session, given) = (&*self.client.session, |name: Option<String>| name.filter(|name| !name.is_empty()));
        let usual = session.context().copied_config().options().catalog.clone();
        let (catalog, schema) = (given(command.catalog), given(command.schema));
        let table = TableReference::full(
            catalog.unwrap_or(usual.default_catalog),
            schema.unwrap_or(usual.default_schema),
            command.table,
        );
        self.counted(async {
            let schema = incoming.schema().await?.ok_or(Status::invalid_argument("there is no data to ingest"))?;
            let mut failure = None;
            let batches = incoming.batches().map_err(|cause| {
                failure = Some(cause);
                DataFusionError::Execution("the upload failed".into())
            });
            let loaded = session.load(table, rules, schema, batches).await;
            let rows = loaded.map_err(|error| failure.unwrap_or_else(|| status(error)))?;
            tracing::info!(peer = %self.client.peer, rows, "ingested");
            Ok(rows as i64)
        })
        .await
    }
}

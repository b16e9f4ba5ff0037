//! Turns results into messages that any Flight client can read, no faster than it reads them.

use std::sync::Arc;
use std::time::Duration;

use arrow_flight::{FlightData, SchemaAsIpc};
use datafusion::arrow::array::{Array, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::ipc::writer::{DictionaryTracker, IpcDataGenerator, IpcWriteOptions};
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::DataFusionError;
use datafusion::physical_plan::SendableRecordBatchStream;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::status::{cancelled, internal, status};

/// Clients take 4 MiB by default, and rows differ in size.
const USUAL_MESSAGE_BYTES: usize = 2 << 20;
const MESSAGES_AHEAD: usize = 4;

pub(super) type Messages = BoxStream<'static, Result<FlightData, Status>>;

/// Without the encodings that older clients lack.
fn plain_type(data_type: &DataType) -> DataType {
    use DataType::*;
    match data_type {
        Utf8View => Utf8,
        BinaryView => Binary,
        Decimal32(digits, scale) | Decimal64(digits, scale) => Decimal128(*digits, *scale),
        Dictionary(_, values) => plain_type(values),
        RunEndEncoded(_, values) => plain_type(values.data_type()),
        List(item) | ListView(item) => List(plain_field(item)),
        LargeList(item) | LargeListView(item) => LargeList(plain_field(item)),
        FixedSizeList(item, size) => FixedSizeList(plain_field(item), *size),
        Map(entries, is_sorted) => Map(plain_field(entries), *is_sorted),
        Struct(fields) => Struct(fields.iter().map(plain_field).collect()),
        other => other.clone(),
    }
}

fn plain_field(field: &FieldRef) -> FieldRef {
    match plain_type(field.data_type()) {
        same if same == *field.data_type() => field.clone(),
        plain => Arc::new(field.as_ref().clone().with_data_type(plain)),
    }
}

pub(super) fn plain_schema(schema: &Schema) -> SchemaRef {
    Arc::new(Schema::new_with_metadata(
        Vec::from_iter(schema.fields().iter().map(plain_field)),
        schema.metadata().clone(),
    ))
}

fn unsendable(error: ArrowError) -> Status {
    status(DataFusionError::from(error))
}

pub(super) fn in_schema(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, Status> {
    let columns = batch.columns().iter().zip(schema.fields()).map(|(column, field)| cast(column, field.data_type()));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    let plain = columns
        .collect::<Result<_, _>>()
        .and_then(|all| RecordBatch::try_new_with_options(schema.clone(), all, &options));
    plain.map_err(unsendable)
}

/// A slice may keep more than this alive.
pub(super) fn own_bytes(batch: &RecordBatch) -> usize {
    let bytes = |column: &Arc<dyn Array>| match column.data_type().primitive_width() {
        Some(width) => width * column.len(),
        None => column.to_data().get_slice_memory_size().unwrap_or(0),
    };
    batch.columns().iter().map(bytes).sum()
}

pub(super) fn schema_message(schema: &Schema) -> FlightData {
    SchemaAsIpc::new(schema, &IpcWriteOptions::default()).into()
}

pub(super) fn batch_message(batch: &RecordBatch) -> Result<FlightData, Status> {
    let (mut dictionaries, options) = (DictionaryTracker::new(false), IpcWriteOptions::default());
    let encoded = IpcDataGenerator::default().encode(batch, &mut dictionaries, &options, &mut Default::default());
    Ok(encoded.map_err(unsendable)?.1.into())
}

/// Halves the rows until they fit. Only encoding tells the size of a slice of nested columns.
fn push_messages(batch: &RecordBatch, messages: &mut Vec<FlightData>) -> Result<(), Status> {
    let (message, rows) = (batch_message(batch)?, batch.num_rows());
    if message.data_body.len() <= USUAL_MESSAGE_BYTES * 3 / 2 || rows == 1 {
        messages.push(message);
        return Ok(());
    }
    push_messages(&batch.slice(0, rows / 2), messages)?;
    push_messages(&batch.slice(rows / 2, rows - rows / 2), messages)
}

pub(super) fn messages(batches: SendableRecordBatchStream) -> Messages {
    let schema = plain_schema(&batches.schema());
    let first = schema_message(&schema);
    let row_bytes: usize = schema.fields().iter().map(|field| field.data_type().primitive_width().unwrap_or(16)).sum();
    let size = (USUAL_MESSAGE_BYTES / row_bytes.max(1)).max(1);
    let encoded = move |part: RecordBatch| {
        let mut messages = Vec::new();
        push_messages(&in_schema(&part, &schema)?, &mut messages)?;
        Ok::<_, Status>(stream::iter(messages).map(Ok))
    };
    let parts = batches.map_err(status).map_ok(move |batch| {
        let rows = batch.num_rows();
        stream::iter((0..rows).step_by(size))
            .map(move |first| Ok::<_, Status>(batch.slice(first, size.min(rows - first))))
    });
    stream::iter([Ok(first)]).chain(parts.try_flatten().map(move |part| encoded(part?)).try_flatten()).boxed()
}

/// Makes the next messages on a task of their own while these are sent. That task also gives up on
/// a reader who stalls for as long as `patience`, and then drops `held`.
pub(super) fn ahead(
    mut messages: Messages,
    cancel: CancellationToken,
    patience: Duration,
    held: impl Send + 'static,
) -> Messages {
    let (sender, mut receiver) = mpsc::channel(MESSAGES_AHEAD);
    let send_all = async move {
        let _held = held;
        while let Some(message) = messages.try_next().await? {
            let stalled = |_| Status::deadline_exceeded("the result was left unread for too long");
            sender.send_timeout(message, patience).await.map_err(stalled)?;
        }
        // Shutdown waits until the last message has been taken.
        let _ = tokio::time::timeout(patience, sender.reserve_many(MESSAGES_AHEAD)).await;
        Ok(())
    };
    let task =
        SpawnedTask::spawn(async move { cancel.run_until_cancelled(send_all).await.unwrap_or(Err(cancelled())) });
    let failure = stream::once(task).filter_map(async |ended| ended.map_err(internal).flatten().err().map(Err));
    stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(failure).boxed()
}

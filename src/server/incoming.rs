//! Reads the Arrow data that a client sends.

use std::future::ready;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use arrow_flight::FlightData;
use arrow_flight::decode::{DecodedPayload, FlightDataDecoder};
use arrow_flight::error::FlightError;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::SchemaRef;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use tonic::Status;
use warpframe_sql::check_message;

use super::MOST_MESSAGE_BYTES;

pub(super) struct Incoming {
    decoder: FlightDataDecoder,
    patience: Duration,
}

fn unreadable(why: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("cannot read the Arrow data: {why}"))
}

impl Incoming {
    /// A client that sends nothing for as long as `patience` has its call ended.
    pub fn new(messages: impl Stream<Item = Result<FlightData, Status>> + Send + 'static, patience: Duration) -> Self {
        let checked = |data: FlightData| {
            check_message(&data.data_header, &data.data_body, MOST_MESSAGE_BYTES).map_err(unreadable).map(|()| data)
        };
        // The first may have only the command.
        let messages = messages.try_filter(|data| ready(!data.data_header.is_empty()));
        let decoder =
            FlightDataDecoder::new(messages.and_then(move |data| ready(checked(data))).map_err(FlightError::from));
        Incoming { decoder, patience }
    }

    async fn next(&mut self) -> Result<Option<DecodedPayload>, Status> {
        // Arrow's decoder panics on some damaged messages.
        let next = AssertUnwindSafe(self.decoder.try_next()).catch_unwind();
        match tokio::time::timeout(self.patience, next).await {
            Err(_) => Err(Status::deadline_exceeded("the client sent nothing for too long")),
            Ok(Err(_)) => Err(unreadable("it is damaged")),
            Ok(Ok(Err(FlightError::Tonic(status)))) => Err(*status),
            Ok(Ok(Err(error))) => Err(unreadable(error)),
            Ok(Ok(Ok(Some(data)))) => Ok(Some(data.payload)),
            Ok(Ok(Ok(None))) => {
                // A cancelled call looks like one that has sent all. It is dropped once it yields.
                tokio::task::yield_now().await;
                Ok(None)
            }
        }
    }

    /// `None` if the client sends no data.
    pub async fn schema(&mut self) -> Result<Option<SchemaRef>, Status> {
        Ok(self.next().await?.and(self.decoder.schema().cloned()))
    }

    /// The batches after the schema.
    pub fn batches(self) -> BoxStream<'static, Result<RecordBatch, Status>> {
        let next = async |mut incoming: Incoming| loop {
            match incoming.next().await? {
                Some(DecodedPayload::RecordBatch(batch)) => return Ok(Some((batch, incoming))),
                Some(DecodedPayload::Schema(_)) => return Err(unreadable("it has a second schema")),
                Some(DecodedPayload::None) => {}
                None => return Ok(None),
            }
        };
        stream::try_unfold(self, next).boxed()
    }

    /// All rows of parameters, or `None` if there are no columns.
    pub async fn parameters(mut self) -> Result<Option<RecordBatch>, Status> {
        let Some(schema) = self.schema().await?.filter(|schema| !schema.fields().is_empty()) else { return Ok(None) };
        let (mut batches, mut all, mut bytes) = (self.batches(), Vec::new(), 0);
        while let Some(batch) = batches.try_next().await? {
            // A column of the Null type takes no bytes here, and some for each row later.
            bytes += super::outgoing::own_bytes(&batch)
                .max(batch.num_rows().saturating_mul(batch.num_columns()).min(usize::MAX / 2));
            if bytes > MOST_MESSAGE_BYTES {
                return Err(Status::resource_exhausted(format!(
                    "parameters may take {} MiB; load more rows into a table",
                    MOST_MESSAGE_BYTES >> 20
                )));
            }
            all.push(batch);
        }
        if all.len() == 1 { Ok(all.pop()) } else { concat_batches(&schema, &all).map(Some).map_err(unreadable) }
    }
}

//! What a statement returns.

use std::pin::Pin;
use std::task::{Context, Poll};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use futures::{Stream, StreamExt, TryStreamExt};
use warpframe_sql::Response;

use crate::{Error, Result};

/// A stream of a statement's batches. Dropping it cancels the statement.
#[must_use = "a statement runs as its results are read"]
pub struct Results(pub(crate) Response);

impl Results {
    /// It has no fields for a statement that returns nothing.
    pub fn schema(&self) -> SchemaRef {
        self.0.batches.schema()
    }

    /// Reads all remaining batches.
    pub async fn batches(&mut self) -> Result<Vec<RecordBatch>> {
        self.try_collect().await
    }

    /// Removes and returns the warnings so far. They are complete once the batches are.
    pub fn take_warnings(&mut self) -> Vec<String> {
        self.0.warnings.take()
    }
}

impl Stream for Results {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.batches.poll_next_unpin(context).map_err(Error::from)
    }
}

//! The last result, kept for `.plot`.

use warpframe::arrow::array::{Array, ArrayRef, RecordBatch, new_empty_array};
use warpframe::arrow::compute::concat;
use warpframe::arrow::datatypes::SchemaRef;

use super::Failure;

const MOST_BYTES: usize = 256 << 20;

pub struct LastResult {
    pub schema: SchemaRef,
    batches: Vec<RecordBatch>,
    bytes: usize,
}

impl LastResult {
    pub fn new(schema: SchemaRef) -> LastResult {
        LastResult { schema, batches: Vec::new(), bytes: 0 }
    }

    pub fn push(&mut self, batch: &RecordBatch) {
        self.bytes += batch.columns().iter().flat_map(|array| array.to_data().get_slice_memory_size()).sum::<usize>();
        match self.bytes <= MOST_BYTES {
            true => self.batches.push(batch.clone()),
            false => self.batches.clear(),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.schema.fields().iter().map(|field| field.name().as_str())
    }

    pub fn column(&self, position: usize) -> Result<ArrayRef, Failure> {
        if self.bytes > MOST_BYTES {
            return Err(
                format!("the last result is over {} MiB; select fewer columns or rows", MOST_BYTES >> 20).into()
            );
        }
        let empty = new_empty_array(self.schema.field(position).data_type());
        let parts: Vec<&dyn Array> =
            self.batches.iter().map(|batch| &**batch.column(position)).chain([&*empty]).collect();
        Ok(concat(&parts)?)
    }
}

use std::io::Cursor;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::error::ArrowError;
use arrow::ipc::{reader::StreamReader, writer::StreamWriter};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// An array that is part of a program: a literal, or a table of labels.
#[derive(Clone, Debug)]
pub struct Constant(pub ArrayRef);

impl Constant {
    /// Each value in the low bytes of a word. The type must be a device type.
    pub(super) fn words(&self) -> Vec<u64> {
        if let Some(booleans) = self.0.as_boolean_opt() {
            return booleans.values().iter().map(u64::from).collect();
        }
        let data = self.0.to_data();
        let width = data.data_type().primitive_width().unwrap_or(1);
        let values = data.buffers()[0][data.offset() * width..].chunks(width);
        let widen = |value: &[u8]| {
            let mut word = [0; 8];
            word[..width].copy_from_slice(value);
            u64::from_le_bytes(word)
        };
        values.take(data.len()).map(widen).collect()
    }

    fn encode(&self) -> Result<Vec<u8>, ArrowError> {
        let batch = RecordBatch::try_from_iter([("", self.0.clone())])?;
        let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema())?;
        writer.write(&batch)?;
        writer.into_inner()
    }

    fn decode(bytes: Vec<u8>) -> Result<Constant, ArrowError> {
        let batch = StreamReader::try_new(Cursor::new(bytes), None)?.next();
        let array = batch.transpose()?.and_then(|b| b.columns().first().cloned());
        let missing = || ArrowError::IpcError("a constant has no values".into());
        array.map(Constant).ok_or_else(missing)
    }
}

impl Serialize for Constant {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.encode().map_err(ser::Error::custom)?)
    }
}

impl<'de> Deserialize<'de> for Constant {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Constant::decode(Vec::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// Serializes a type as Arrow prints it.
pub(super) mod type_as_text {
    use arrow::datatypes::DataType;

    use super::*;

    pub fn serialize<S: Serializer>(data_type: &DataType, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(data_type)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<DataType, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}

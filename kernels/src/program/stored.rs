//! How graphs and their constants are serialized. Types and arrays are in Arrow's IPC format, which
//! no release of any library changes.

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::{Field, Schema};
use arrow::error::ArrowError;
use arrow::ipc::{reader::StreamDecoder, writer::StreamWriter};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_bytes::ByteBuf;

use super::{Constant, Graph, Node, NodeId, Op};

/// One batch, as a byte string.
pub struct Ipc(pub RecordBatch);

impl Serialize for Ipc {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let encode = || -> Result<Vec<u8>, ArrowError> {
            let mut writer = StreamWriter::try_new(Vec::new(), &self.0.schema())?;
            writer.write(&self.0)?;
            writer.into_inner()
        };
        serializer.serialize_bytes(&encode().map_err(ser::Error::custom)?)
    }
}

impl<'de> Deserialize<'de> for Ipc {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut bytes = Buffer::from(ByteBuf::deserialize(deserializer)?.into_vec());
        crate::ipc::check_lengths(std::io::Cursor::new(&bytes[..])).map_err(de::Error::custom)?;
        // arrow-rs panics on some malformed messages.
        let decoded =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| StreamDecoder::new().decode(&mut bytes)));
        let batch = decoded.unwrap_or(Ok(None)).map_err(de::Error::custom)?;
        batch.map(Ipc).ok_or_else(|| de::Error::custom("an Arrow stream is malformed"))
    }
}

impl Serialize for Constant {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Ipc(RecordBatch::try_from_iter([("", self.0.clone())]).map_err(ser::Error::custom)?).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Constant {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let first = Ipc::deserialize(deserializer)?.0.columns().first().cloned();
        first.map(Constant).ok_or_else(|| de::Error::custom("a constant has no values"))
    }
}

#[derive(Serialize, Deserialize)]
struct StoredGraph<'a> {
    /// No rows, and a column of each type that a node has.
    types: Ipc,
    /// Each node's operation, its arguments, and the position of its type.
    nodes: Vec<(Cow<'a, Op>, Cow<'a, [NodeId]>, usize)>,
}

impl Serialize for Graph {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut fields, mut positions, mut nodes) = (Vec::new(), HashMap::new(), Vec::new());
        for Node { op, args, data_type } in self.nodes() {
            let position = positions.entry(data_type).or_insert_with(|| {
                fields.push(Field::new("", data_type.clone(), true));
                fields.len() - 1
            });
            nodes.push((Cow::Borrowed(op), Cow::Borrowed(&args[..]), *position));
        }
        StoredGraph { types: Ipc(RecordBatch::new_empty(Schema::new(fields).into())), nodes }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Graph {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (StoredGraph { types, nodes }, mut graph) = (StoredGraph::deserialize(deserializer)?, Graph::default());
        for (op, args, position) in nodes {
            let column = types.0.columns().get(position).ok_or_else(|| de::Error::custom("a node has no type"))?;
            graph.push(op.into_owned(), args.into_owned(), column.data_type().clone());
        }
        Ok(graph)
    }
}

/// Serializes many numbers as one byte string, in little-endian order.
pub(crate) mod packed {
    use bytemuck::Pod;

    use super::*;

    const _: () = assert!(cfg!(target_endian = "little"));

    pub fn serialize<T: Pod, S: Serializer>(numbers: &[T], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytemuck::cast_slice(numbers))
    }

    pub fn deserialize<'de, T: Pod, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
        let bytes = ByteBuf::deserialize(deserializer)?;
        let mut numbers = vec![T::zeroed(); bytes.len() / size_of::<T>()];
        if size_of_val(&numbers[..]) != bytes.len() {
            return Err(de::Error::custom("an array ends within a number"));
        }
        bytemuck::cast_slice_mut(&mut numbers).copy_from_slice(&bytes);
        Ok(numbers)
    }
}

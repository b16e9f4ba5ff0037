//! Columns on disk. Their file has no name, so no one else can open it, and it goes when they or the process do.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::buffer::MutableBuffer;
use arrow::datatypes::DataType;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use parking_lot::Mutex;

use crate::{Error, Result};

/// It is made in the temporary folder when it is first written to.
#[derive(Debug)]
pub(crate) struct SpillFile {
    most_bytes: u64,
    file: OnceLock<std::io::Result<File>>,
    space: Mutex<Space>,
}

#[derive(Debug, Default)]
struct Space {
    end: u64,
    /// The starts of the freed places of each size. An iteration's columns take those of the one before.
    free: BTreeMap<usize, Vec<u64>>,
}

impl Space {
    /// A start and a size.
    fn take(&mut self, bytes: usize) -> (u64, usize) {
        let freed = self.free.range_mut(bytes..=2 * bytes).find_map(|(&size, starts)| Some((starts.pop()?, size)));
        freed.unwrap_or_else(|| {
            self.end += bytes as u64;
            (self.end - bytes as u64, bytes)
        })
    }
}

/// A column as an Arrow IPC stream.
#[derive(Debug)]
pub struct Spilled {
    pub(super) data_type: DataType,
    pub(super) has_nulls: bool,
    file: Arc<SpillFile>,
    place: (u64, usize),
    bytes: usize,
}

fn failed(cause: &std::io::Error) -> Error {
    Error::Spill { folder: std::env::temp_dir(), cause: cause.to_string() }
}

impl SpillFile {
    pub fn new(most_bytes: u64) -> SpillFile {
        SpillFile { most_bytes, file: OnceLock::new(), space: Mutex::default() }
    }

    fn file(&self) -> Result<&File> {
        self.file.get_or_init(tempfile::tempfile).as_ref().map_err(failed)
    }

    pub fn write(self: &Arc<Self>, array: &ArrayRef) -> Result<Spilled> {
        // A slice of views would bring all of its parent's strings along.
        let own = array.as_string_view_opt().map_or_else(|| array.clone(), |views| Arc::new(views.gc()));
        let batch = RecordBatch::try_from_iter([("values", own)])?;
        let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema())?;
        writer.write(&batch)?;
        let stream = writer.into_inner()?;
        let spilled = Spilled {
            data_type: array.data_type().clone(),
            has_nulls: array.logical_null_count() > 0,
            file: self.clone(),
            place: self.space.lock().take(stream.len()),
            bytes: stream.len(),
        };
        if spilled.place.0 + stream.len() as u64 > self.most_bytes {
            return Err(Error::TooMuchSpilled(self.most_bytes));
        }
        self.file()?.write_all_at(&stream, spilled.place.0).map_err(|cause| failed(&cause))?;
        Ok(spilled)
    }
}

impl Spilled {
    pub(super) fn read(&self) -> Result<ArrayRef> {
        let mut stream = MutableBuffer::from_len_zeroed(self.bytes);
        self.file.file()?.read_exact_at(&mut stream, self.place.0).map_err(|cause| failed(&cause))?;
        let batch = StreamDecoder::new().decode(&mut stream.into())?;
        batch
            .map(|batch| batch.column(0).clone())
            .ok_or_else(|| Error::Internal("a spilled column is cut short".into()))
    }
}

impl Drop for Spilled {
    fn drop(&mut self) {
        self.file.space.lock().free.entry(self.place.1).or_default().push(self.place.0);
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Float32Array, StringViewArray};

    use super::*;

    #[test]
    fn slices_come_back_and_places_are_used_again() {
        let (file, texts) =
            (Arc::new(SpillFile::new(4000)), (0..9000).map(|row| (row % 3 > 0).then(|| format!("{row:40}"))));
        let arrays: [ArrayRef; 2] = [
            Arc::new(StringViewArray::from_iter(texts).slice(5, 10)),
            Arc::new(Float32Array::from_iter_values((0..9000).map(|row| row as f32)).slice(7, 100)),
        ];
        for _ in 0..50 {
            let spilled = arrays.each_ref().map(|array| file.write(array).unwrap());
            assert_eq!(spilled.map(|column| column.read().unwrap()), arrays);
        }
        assert!(matches!(
            file.write(&(Arc::new(Float32Array::from(vec![0.0; 1000])) as ArrayRef)),
            Err(Error::TooMuchSpilled(4000))
        ));
    }
}

//! A Parquet file's footer, and access to its bytes from many threads.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};

use crate::{Error, Result};

/// Page headers are read through a buffer of this size.
const HEADER_BUFFER_BYTES: usize = 512;

#[derive(Debug)]
pub struct ParquetFile {
    path: PathBuf,
    /// The size and time that the footer belongs to.
    version: (u64, Option<SystemTime>),
    pub(super) reader: ArrowReaderMetadata,
    /// For each top-level column, its position and its Parquet columns.
    columns: HashMap<String, (usize, Vec<usize>), ahash::RandomState>,
}

impl ParquetFile {
    /// Reads the footer.
    pub fn open(path: PathBuf) -> Result<ParquetFile> {
        ParquetFile::with_footer(path, |_, _| None)
    }

    /// `known` gives the footer of a file of that size and time, if it has been read already.
    pub fn with_footer(
        path: PathBuf,
        known: impl Fn(u64, SystemTime) -> Option<Arc<ParquetMetaData>>,
    ) -> Result<ParquetFile> {
        let open = || -> Result<ParquetFile, Box<dyn std::error::Error>> {
            let contents = Contents::open(&path)?;
            let footer = match contents.version.1.and_then(|time| known(contents.version.0, time)) {
                Some(footer) => footer,
                None => Arc::new(ParquetMetaDataReader::new().parse_and_finish(&contents)?),
            };
            check_layout(&footer, contents.version.0)?;
            let reader = ArrowReaderMetadata::try_new(footer, ArrowReaderOptions::new())?;
            let mut leaves = vec![Vec::new(); reader.schema().fields().len()];
            for leaf in 0..reader.parquet_schema().num_columns() {
                let root = reader.parquet_schema().get_column_root_idx(leaf);
                leaves.get_mut(root).ok_or("the schema has an empty group")?.push(leaf);
            }
            let names = reader.schema().fields().iter().map(|field| field.name().clone());
            Ok(ParquetFile {
                path: path.clone(),
                version: contents.version,
                columns: names.zip(leaves.into_iter().enumerate()).collect(),
                reader,
            })
        };
        unless_damaged(&path, || open().map_err(|cause| Error::file(&path, cause)))
    }

    /// Reads strings as views where `wanted` has them so.
    pub fn viewed_as(mut self, wanted: &Schema) -> Result<ParquetFile> {
        if let Some(schema) = with_views(self.schema(), wanted) {
            let options = ArrowReaderOptions::new().with_schema(schema);
            self.reader = ArrowReaderMetadata::try_new(self.reader.metadata().clone(), options)
                .map_err(|cause| self.error(cause))?;
        }
        Ok(self)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the footer is still the file's.
    pub fn is_current(&self) -> bool {
        self.contents().is_ok()
    }

    pub fn schema(&self) -> &Schema {
        self.reader.schema()
    }

    pub fn footer(&self) -> &ParquetMetaData {
        self.reader.metadata()
    }

    /// A top-level column's position and field.
    pub fn column(&self, name: &str) -> Option<(usize, &FieldRef)> {
        let position = self.columns.get(name)?.0;
        Some((position, &self.reader.schema().fields()[position]))
    }

    pub fn rows(&self, row_group: usize) -> usize {
        self.footer().row_group(row_group).num_rows() as usize
    }

    /// The chunks of a top-level column: one, unless it is nested.
    pub fn chunks(&self, row_group: usize, name: &str) -> impl Iterator<Item = &ColumnChunkMetaData> {
        let leaves = self.columns.get(name).into_iter().flat_map(|column| &column.1);
        leaves.map(move |&leaf| self.footer().row_group(row_group).column(leaf))
    }

    /// The most list elements or string bytes in one of the columns that need 32-bit offsets.
    pub(super) fn host_values(&self, row_group: usize, schema: &Schema) -> usize {
        let has_offsets = |t: &DataType| {
            !t.is_primitive() && !matches!(t, DataType::Boolean | DataType::Utf8View | DataType::BinaryView)
        };
        let fields = schema.fields().iter().filter(|field| has_offsets(field.data_type()));
        let sizes = fields.flat_map(|field| self.chunks(row_group, field.name())).map(|chunk| {
            let bytes = chunk.unencoded_byte_array_data_bytes().unwrap_or(chunk.uncompressed_size());
            chunk.num_values().max(bytes).max(0) as usize
        });
        sizes.max().unwrap_or(0)
    }

    /// Opened for each task, since a scan may have more files than a process may hold open.
    pub(super) fn contents(&self) -> Result<Contents> {
        match Contents::open(&self.path) {
            Ok(contents) if contents.version == self.version => Ok(contents),
            Ok(_) => Err(self.error("it changed while the statement ran")),
            Err(cause) => Err(self.error(cause)),
        }
    }

    pub(super) fn error(&self, cause: impl ToString) -> Error {
        Error::file(&self.path, cause)
    }
}

/// arrow-rs trusts some of a file's numbers, and panics when a damaged file lies about them.
pub(super) fn unless_damaged<T>(path: &Path, read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(Error::file(path, "it is damaged")))
}

/// Later code relies on every chunk lying inside the file, and on the counts agreeing.
fn check_layout(footer: &ParquetMetaData, file_bytes: u64) -> Result<(), &'static str> {
    for row_group in footer.row_groups() {
        for chunk in row_group.columns() {
            let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
            let end = start.saturating_add(chunk.compressed_size());
            if start < 0 || end < start || end as u64 > file_bytes {
                return Err("its footer places a column outside the file");
            }
            let flat = chunk.column_descr().max_rep_level() == 0;
            if row_group.num_rows() < 0 || (flat && chunk.num_values() != row_group.num_rows()) {
                return Err("its footer disagrees with itself about the number of rows");
            }
        }
    }
    Ok(())
}

/// The file's schema with the views that `wanted` has, if that changes it.
fn with_views(schema: &Schema, wanted: &Schema) -> Option<SchemaRef> {
    use DataType::*;
    let viewed = |field: &FieldRef| {
        let bytes = matches!(field.data_type(), Utf8 | LargeUtf8 | Binary | LargeBinary);
        let (_, wanted) = bytes.then(|| wanted.column_with_name(field.name()))??;
        let view = matches!(wanted.data_type(), Utf8View | BinaryView);
        view.then(|| Arc::new(field.as_ref().clone().with_data_type(wanted.data_type().clone())))
    };
    let fields = schema.fields().iter();
    let fields: Vec<FieldRef> = fields.map(|field| viewed(field).unwrap_or(field.clone())).collect();
    (fields[..] != schema.fields()[..]).then(|| Arc::new(Schema::new(fields)))
}

/// An open file that is read by position, so that readers do not disturb one another.
#[derive(Clone)]
pub(super) struct Contents {
    pub file: Arc<File>,
    version: (u64, Option<SystemTime>),
}

impl Contents {
    fn open(path: &Path) -> io::Result<Contents> {
        let file = File::open(path)?;
        let status = file.metadata()?;
        Ok(Contents { file: Arc::new(file), version: (status.len(), status.modified().ok()) })
    }
}

pub(super) struct Cursor {
    file: Arc<File>,
    position: u64,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.file.read_at(buffer, self.position)?;
        self.position += read as u64;
        Ok(read)
    }
}

impl Length for Contents {
    fn len(&self) -> u64 {
        self.version.0
    }
}

impl ChunkReader for Contents {
    type T = BufReader<Cursor>;

    fn get_read(&self, position: u64) -> parquet::errors::Result<Self::T> {
        let file = self.file.clone();
        Ok(BufReader::with_capacity(HEADER_BUFFER_BYTES, Cursor { file, position }))
    }

    fn get_bytes(&self, position: u64, length: usize) -> parquet::errors::Result<Bytes> {
        if position.saturating_add(length as u64) > self.len() {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, position)?;
        Ok(bytes.into())
    }
}

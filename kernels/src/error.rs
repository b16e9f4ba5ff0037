use std::path::{Path, PathBuf};

use arrow::error::ArrowError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no GPU can be used: {0}")]
    NoGpu(String),
    #[error("the GPU failed in {call}: {status}")]
    Driver { call: &'static str, status: String },
    #[error("the GPU has failed ({0}), and what it held is lost; it cannot be used until this process is restarted")]
    Lost(String),
    #[error("kernel {kernel} did not compile: {log}")]
    Compile { kernel: &'static str, log: String },
    #[error(
        "out of device memory: {wanted} more bytes are needed, with {used} in use and a limit of \
         {limit}; raise warpframe.device_memory_limit or SET warpframe.device = 'cpu'"
    )]
    OutOfMemory { wanted: usize, used: usize, limit: usize },
    #[error(
        "{purpose} needs all rows at once, in {needed} bytes, and {limit} are the most that {}",
        if *is_on_gpu { "the GPU may hold; raise warpframe.device_memory_limit or SET warpframe.device = 'cpu'" } else { "rows may take on the host; raise warpframe.memory_limit" }
    )]
    TooLarge { purpose: &'static str, needed: usize, limit: usize, is_on_gpu: bool },
    #[error("cannot keep the rows that do not fit in memory in {}: {cause}; free some space there, or name another folder in TMPDIR", folder.display())]
    Spill { folder: PathBuf, cause: String },
    #[error(
        "the rows that do not fit in memory take over {0} bytes on disk; raise warpframe.memory_limit or datafusion.runtime.max_temp_directory_size"
    )]
    TooMuchSpilled(u64),
    #[error("the GPU joins, groups and sorts at most 2,147,483,648 rows; SET warpframe.device = 'cpu'")]
    TooManyRows,
    #[error("cannot read {}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("column \"{0}\" contains infinity")]
    Infinity(String),
    /// The rows break a rule; the text says which.
    #[error("{0}")]
    Data(String),
    /// A worker, or the way to it, has failed.
    #[error("{0}")]
    Cluster(String),
    #[error("the statement was cancelled")]
    Cancelled,
    #[error("internal error: {0}")]
    Internal(String),
    #[error(transparent)]
    Arrow(#[from] ArrowError),
    /// A function called by name failed.
    #[error(transparent)]
    Function(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Whether any machine would fail alike on these rows.
    pub fn is_of_data(&self) -> bool {
        matches!(self, Error::Infinity(_) | Error::Data(_) | Error::Arrow(_) | Error::Function(_))
    }

    pub fn is_device_full(&self) -> bool {
        match self {
            Error::OutOfMemory { .. } | Error::TooLarge { is_on_gpu: true, .. } => true,
            // The driver needs memory too, as for a kernel's code.
            Error::Driver { status, .. } => status.ends_with("OUT_OF_MEMORY"),
            _ => false,
        }
    }

    pub(crate) fn file(path: &Path, cause: impl ToString) -> Self {
        Error::File { path: path.to_owned(), cause: cause.to_string() }
    }
}

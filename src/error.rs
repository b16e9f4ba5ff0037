use std::fmt;

use datafusion::arrow::error::ArrowError;
use datafusion::error::DataFusionError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a statement failed. It prints as the cause alone; `source` gives the layers around that.
#[derive(Debug, thiserror::Error)]
pub struct Error(#[from] DataFusionError);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&cause(&self.0))
    }
}

fn cause(error: &DataFusionError) -> String {
    match error.find_root() {
        DataFusionError::SQL(parser, _) => parser.to_string(),
        DataFusionError::External(inner) => match inner.source().and_then(|source| source.downcast_ref()) {
            Some(wrapped) => cause(wrapped),
            None => inner.to_string(),
        },
        DataFusionError::ArrowError(arrow, _) => match &**arrow {
            ArrowError::ExternalError(inner) => inner.to_string(),
            other => other.to_string(),
        },
        root => root.message().into_owned(),
    }
}

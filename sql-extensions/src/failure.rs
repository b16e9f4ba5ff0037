//! What kind of thing went wrong, for callers who act on that.

use datafusion::arrow::error::ArrowError;
use datafusion::common::DataFusionError;
use warpframe_kernels::Error as KernelError;
use warpframe_models::Error as ModelError;

use crate::error::cause;
use crate::external;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    Syntax,
    /// The statement or its data breaks a rule, or asks for what is not supported.
    Invalid,
    /// A table, a model or a file does not exist.
    NotFound,
    AlreadyExists,
    /// A server's limits or a store's permissions forbid it.
    Denied,
    OutOfMemory,
    /// The GPU is missing or has failed.
    Device,
    /// A worker is lost or has failed.
    Cluster,
    /// Reading or writing failed.
    Storage,
    Cancelled,
    Internal,
}

#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Failure(ErrorKind, String);

impl ErrorKind {
    pub(crate) fn error(self, message: impl Into<String>) -> DataFusionError {
        external(Failure(self, message.into()))
    }

    pub(crate) fn of(error: &DataFusionError) -> ErrorKind {
        match error.find_root() {
            DataFusionError::SQL(..) => ErrorKind::Syntax,
            DataFusionError::ResourcesExhausted(_) => ErrorKind::OutOfMemory,
            DataFusionError::Internal(_) | DataFusionError::ExecutionJoin(_) => ErrorKind::Internal,
            DataFusionError::IoError(_) => ErrorKind::Storage,
            DataFusionError::ObjectStore(store) => ErrorKind::of_foreign(&**store),
            DataFusionError::External(inner) => ErrorKind::of_foreign(&**inner),
            DataFusionError::ArrowError(arrow, _) => match &**arrow {
                ArrowError::ExternalError(inner) => ErrorKind::of_foreign(&**inner),
                _ => ErrorKind::Invalid,
            },
            _ => ErrorKind::Invalid,
        }
    }

    fn of_foreign(error: &(dyn std::error::Error + 'static)) -> ErrorKind {
        if let Some(Failure(kind, _)) = error.downcast_ref() {
            return *kind;
        } else if let Some(store) = error.downcast_ref::<object_store::Error>() {
            return match store {
                object_store::Error::NotFound { .. } => ErrorKind::NotFound,
                object_store::Error::PermissionDenied { .. } => ErrorKind::Denied,
                _ => ErrorKind::Storage,
            };
        }
        match kernel_error(error) {
            Some(KernelError::NoGpu(_) | KernelError::Driver { .. } | KernelError::Lost(_)) => ErrorKind::Device,
            Some(KernelError::OutOfMemory { .. } | KernelError::TooLarge { .. } | KernelError::TooMuchSpilled(_)) => {
                ErrorKind::OutOfMemory
            }
            Some(KernelError::Compile { .. } | KernelError::Internal(_)) => ErrorKind::Internal,
            Some(KernelError::File { .. } | KernelError::Spill { .. }) => ErrorKind::Storage,
            Some(KernelError::Cluster(_)) => ErrorKind::Cluster,
            Some(KernelError::Cancelled) => ErrorKind::Cancelled,
            _ => ErrorKind::Invalid,
        }
    }
}

fn kernel_error<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a KernelError> {
    match error.downcast_ref() {
        Some(ModelError::Kernel(kernel)) => Some(kernel),
        _ => error.downcast_ref(),
    }
}

pub(crate) fn kernel_cause(error: &DataFusionError) -> Option<&KernelError> {
    if let DataFusionError::External(inner) = error.find_root() { kernel_error(&**inner) } else { None }
}

pub(crate) fn is_device_full(error: &DataFusionError) -> bool {
    kernel_cause(error).is_some_and(KernelError::is_device_full)
}

/// An error of the same kind, which says what was being done and then the cause.
pub(crate) fn within(doing: impl std::fmt::Display, error: impl Into<DataFusionError>) -> DataFusionError {
    let error = error.into();
    ErrorKind::of(&error).error(format!("{doing}: {}", cause(&error)))
}

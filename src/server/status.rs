//! Errors as gRPC has them.

use tonic::{Code, Status};

use crate::{Error, ErrorKind};

/// A message travels in a header, of which clients take 8 KiB, at three bytes for each that is escaped.
const MOST_MESSAGE_BYTES: usize = 2000;

pub(super) fn status(error: impl Into<Error>) -> Status {
    let error = error.into();
    let code = match error.kind() {
        ErrorKind::Syntax | ErrorKind::Invalid => Code::InvalidArgument,
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::AlreadyExists => Code::AlreadyExists,
        ErrorKind::Denied => Code::PermissionDenied,
        ErrorKind::OutOfMemory => Code::ResourceExhausted,
        ErrorKind::Cluster => Code::Unavailable,
        ErrorKind::Cancelled => Code::Cancelled,
        _ => {
            tracing::error!(%error, "a statement failed");
            Code::Internal
        }
    };
    let mut message = error.to_string();
    message.truncate(message.floor_char_boundary(MOST_MESSAGE_BYTES));
    let place = error.place().map_or(String::new(), |place| format!(" (line {}, column {})", place.line, place.column));
    Status::new(code, message + &place)
}

pub(super) fn cancelled() -> Status {
    Status::cancelled("the statement was cancelled")
}

pub(super) fn internal(error: impl std::fmt::Display) -> Status {
    tracing::error!(%error, "internal error");
    Status::internal(format!("internal error: {error}"))
}

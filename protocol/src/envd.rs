//! The API of envd, as E2B clients speak it: the Connect protocol, with messages in the JSON mapping of proto3.
//!
//! A call is `POST /process.Process/{Method}` or `POST /filesystem.Filesystem/{Method}`. A unary call carries one
//! message each way as [`UNARY_CONTENT_TYPE`], and fails with a status other than 200 and an [`RpcError`]. A streaming
//! call carries [`frame`]s each way as [`STREAM_CONTENT_TYPE`], and reports failure in its last frame.

pub mod filesystem;
pub mod frame;
pub(crate) mod json;
pub mod process;

use serde::{Deserialize, Serialize};

/// The content type of unary calls.
pub const UNARY_CONTENT_TYPE: &str = "application/json";
/// The content type of streaming calls. The Python SDK refuses it with a charset.
pub const STREAM_CONTENT_TYPE: &str = "application/connect+json";
/// The header with a call's time limit in milliseconds. On `Start` it is also the limit of the process.
pub const TIMEOUT_HEADER: &str = "connect-timeout-ms";
/// The header with the idle seconds after which a stream sends a keepalive.
pub const KEEPALIVE_HEADER: &str = "keepalive-ping-interval";

/// A message with no fields.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Empty {}

/// The kinds of failure in the Connect protocol that envd and the edge report.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    /// The caller gave up.
    Canceled,
    /// The request is malformed, or names the wrong kind of thing.
    InvalidArgument,
    /// The call's time limit passed.
    DeadlineExceeded,
    /// The process, path or watcher does not exist.
    NotFound,
    /// The folder to make exists.
    AlreadyExists,
    /// The caller may not do this.
    PermissionDenied,
    /// A size or count limit is reached.
    ResourceExhausted,
    /// The call cannot go on without losing data.
    DataLoss,
    /// There is no such method.
    Unimplemented,
    /// The operation failed inside the guest.
    Internal,
    /// The sandbox is gone or out of reach.
    Unavailable,
    /// The token or the user is unknown.
    Unauthenticated,
    /// Any other code.
    #[serde(other)]
    Unknown,
}

impl Code {
    /// The HTTP status with which a unary call reports this code.
    pub fn status(self) -> u16 {
        match self {
            Self::InvalidArgument => 400,
            Self::Unauthenticated => 401,
            Self::PermissionDenied => 403,
            Self::NotFound => 404,
            Self::AlreadyExists => 409,
            Self::ResourceExhausted => 429,
            Self::Canceled => 499,
            Self::DataLoss | Self::Internal | Self::Unknown => 500,
            Self::Unimplemented => 501,
            Self::Unavailable => 503,
            Self::DeadlineExceeded => 504,
        }
    }
}

/// Why a call failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct RpcError {
    /// What sort of failure it is.
    pub code: Code,
    /// The cause.
    #[serde(default)]
    pub message: String,
}

impl RpcError {
    /// An error with the given code.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

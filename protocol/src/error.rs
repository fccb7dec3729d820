//! The error that one role reports to another.

use serde::{Deserialize, Serialize};

/// Whose fault a failure was, and whether a retry helps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The request is malformed, or asks for something that is not offered.
    Invalid,
    /// The credential is missing or wrong.
    Unauthenticated,
    /// The thing that the request names does not exist.
    NotFound,
    /// The request does not fit the thing's state, or carries an older epoch.
    Conflict,
    /// The sandbox is paused, and the request needs it running.
    Paused,
    /// The request needs the guest's help, and envd does not answer. Nothing was done.
    Unresponsive,
    /// The request is over a size limit.
    TooLarge,
    /// A count or rate limit is reached. Nothing was done, and a later retry can succeed.
    Full,
    /// Nothing listens on the guest port.
    PortClosed,
    /// A part that the request needs is starting, stopping or out of reach. Nothing was done.
    Unavailable,
    /// The runner is stopping, and the next one may take the same request. Nothing was done.
    Restarting,
    /// A fault of Hotbed or its host.
    #[serde(other)]
    Internal,
}

impl ErrorKind {
    /// The HTTP status that reports this kind.
    pub fn status(self) -> u16 {
        match self {
            Self::Invalid => 400,
            Self::Unauthenticated => 401,
            Self::NotFound => 404,
            Self::Conflict | Self::Paused | Self::Unresponsive => 409,
            Self::TooLarge => 413,
            Self::Full => 429,
            Self::Internal => 500,
            Self::PortClosed => 502,
            Self::Unavailable | Self::Restarting => 503,
        }
    }
}

/// The JSON body of every failed call between roles.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// What sort of failure it is.
    pub kind: ErrorKind,
    /// The cause, and what to do about it.
    pub message: String,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// An error whose message is `cause` followed by each of its sources.
    pub fn from_cause(kind: ErrorKind, cause: &dyn std::error::Error) -> Self {
        let causes: Vec<_> =
            std::iter::successors(Some(cause), |cause| cause.source()).map(ToString::to_string).collect();
        Self::new(kind, causes.join(": "))
    }
}

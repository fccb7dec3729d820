//! Why a call failed.

use hotbed_protocol::envd::{Code, RpcError};

/// A failed call, with a message for the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A variable that the client needs is missing.
    #[error("{0} is not set; for a node on this host, run: eval \"$(sudo hotbed env)\"")]
    Unset(&'static str),
    /// A variable or an argument cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// No connection could be made, so nothing was done.
    #[error("cannot reach the node at {url}: {cause}; is `hotbed up` running?")]
    Unreachable {
        /// Where the node was expected.
        url: String,
        /// What the system said.
        cause: String,
    },
    /// The call was sent, and its outcome is unknown.
    #[error("the connection to the node broke: {0}")]
    Broken(String),
    /// The API, the edge or envd's file routes answered with an error.
    #[error("{message}")]
    Refused {
        /// The HTTP status.
        status: u16,
        /// The cause, in the server's words.
        message: String,
    },
    /// The tenant stayed over its rate of requests, so nothing was done.
    #[error("{0}")]
    TooFast(String),
    /// A call to envd failed.
    #[error(transparent)]
    Rpc(#[from] RpcError),
    /// The reply is not what the protocol says.
    #[error("the reply makes no sense: {0}")]
    Malformed(String),
}

impl Error {
    /// Whether the thing that the call names does not exist.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused { status: 404, .. }) || self.code() == Some(Code::NotFound)
    }

    pub(crate) fn code(&self) -> Option<Code> {
        if let Self::Rpc(error) = self { Some(error.code) } else { None }
    }

    pub(crate) fn malformed(cause: impl ToString) -> Self {
        Self::Malformed(cause.to_string())
    }
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        // The outer layers only say that a request failed.
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        match error.url() {
            Some(url) if error.is_connect() => Self::Unreachable { url: url.origin().ascii_serialization(), cause },
            _ => Self::Broken(cause),
        }
    }
}

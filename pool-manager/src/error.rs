//! Failures, and the one place where they become HTTP.

use std::{io, path::PathBuf};

use axum::{
    Json,
    http::{HeaderValue, StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
};
use hotbed_protocol::{
    Error, ErrorKind,
    api::{ErrorBody, SHOULD_RETRY_HEADER},
};

/// Messages quote the caller's text, which may be as long as a whole request.
const MAX_MESSAGE_CHARS: usize = 1000;
/// The SDKs try three more times, and a node that is short of memory takes some seconds to make room.
const WAIT_FOR_ROOM_S: u32 = 2;

/// Why the pool manager cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// A setting is out of range.
    #[error("{0}")]
    Settings(String),
    /// A file in the data directory cannot be read or written.
    #[error("cannot use {}", path.display())]
    File {
        /// Which one.
        path: PathBuf,
        /// Why.
        source: io::Error,
    },
    /// The key file holds something else.
    #[error("{} must hold one API key: \"e2b_\" and 40 lowercase hex digits", .0.display())]
    BadKey(PathBuf),
    /// The key file holds a key that was given to a tenant.
    #[error("{} holds a tenant's key, and must hold one that only the operator knows", .0.display())]
    TenantsKey(PathBuf),
    /// A secret's file holds nothing.
    #[error("{} is empty; remove it, and a new one is made", .0.display())]
    EmptySecret(PathBuf),
    /// The database failed.
    #[error("cannot open the catalog")]
    Catalog(#[from] sqlx::Error),
    /// The schema cannot be brought up to date.
    #[error("cannot migrate the catalog, which may be damaged or come from a newer Hotbed")]
    Migrate(#[from] sqlx::migrate::MigrateError),
    /// The HTTP client cannot be made.
    #[error("cannot make the client for runners")]
    Client(#[from] reqwest::Error),
}

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

/// A failed call of the public API.
#[derive(Debug)]
pub(crate) struct ApiError {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
    error_code: Option<&'static str>,
    /// If the same call is safe to repeat, after how many seconds it may succeed.
    retry_after_s: Option<u32>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let retry_after_s = match status {
            StatusCode::TOO_MANY_REQUESTS => Some(WAIT_FOR_ROOM_S),
            StatusCode::SERVICE_UNAVAILABLE => Some(1),
            _ => None,
        };
        Self { status, message: message.into(), error_code: None, retry_after_s }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub(crate) fn coded(self, error_code: &'static str) -> Self {
        Self { error_code: Some(error_code), ..self }
    }

    pub(crate) fn worth_a_retry(self) -> Self {
        Self { retry_after_s: Some(1), ..self }
    }

    pub(crate) fn not_worth_a_retry(self) -> Self {
        Self { retry_after_s: None, ..self }
    }

    pub(crate) fn into_body(self) -> ErrorBody {
        let Self { status, mut message, error_code, .. } = self;
        if status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!("{message}");
        }
        if let Some((cut, _)) = message.char_indices().nth(MAX_MESSAGE_CHARS) {
            message.replace_range(cut.., "...");
        }
        ErrorBody { code: status.as_u16(), message, error_code: error_code.map(Into::into) }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error.kind {
            // Between roles these mean that Hotbed is set up wrongly. They must not read as the caller's fault.
            ErrorKind::Unauthenticated | ErrorKind::Conflict => None,
            kind => StatusCode::from_u16(kind.status()).ok(),
        };
        let error_code = (error.kind == ErrorKind::Unresponsive).then_some("sandbox_snapshot_guest_agent_unresponsive");
        Self { error_code, ..Self::new(status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), error.message) }
    }
}

impl From<sqlx::Error> for ApiError {
    fn from(error: sqlx::Error) -> Self {
        catalog_failed(error).into()
    }
}

pub(crate) fn catalog_failed(error: sqlx::Error) -> Error {
    // PostgreSQL's codes for a lost connection, a server that stops or starts, and a character that it cannot store.
    let code =
        error.as_database_error().and_then(|error| error.code()).filter(|code| code.len() == 5).unwrap_or_default();
    let is_away = matches!(error, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed);
    if is_away || code.starts_with("08") || code.starts_with("57P") {
        Error::new(ErrorKind::Unavailable, format!("the catalog cannot be reached: {error}"))
    } else if code == "22021" {
        Error::new(ErrorKind::Invalid, "the request holds a NUL character")
    } else {
        Error::new(ErrorKind::Internal, format!("the catalog failed: {error}"))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, wait) = (self.status, self.retry_after_s);
        let mut response = (status, Json(self.into_body())).into_response();
        let headers = response.headers_mut();
        headers.insert(SHOULD_RETRY_HEADER, HeaderValue::from_static(if wait.is_some() { "true" } else { "false" }));
        if let Some(seconds) = wait {
            headers.insert(RETRY_AFTER, seconds.into());
        }
        response
    }
}

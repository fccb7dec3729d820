//! The replies that the edge makes itself. The SDKs pick their exception by the status and by the exact words.

use bytes::Bytes;
use hotbed_protocol::{Error, ErrorKind, SandboxId, api::SHOULD_RETRY_HEADER, envd::RpcError, function};
use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_MAX_AGE,
    ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER,
};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};
use serde_json::{Value, json};

const NOT_FOUND: &str = "The sandbox was not found";
/// Ends a stream whose sandbox has gone.
pub(crate) const STREAM_NOT_FOUND: &str =
    "The sandbox was not found: the sandbox was killed or reached its end of life";
/// Ends a stream whose sandbox was paused. The SDKs have no exception but that one for it.
pub(crate) const STREAM_PAUSED: &str = "The sandbox was not found: the sandbox was paused";

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: u16,
    body: Value,
    /// In seconds, for a status that invites a retry.
    retry_after: u32,
}

/// A head could not be rewritten.
impl From<Box<pingora_core::Error>> for Failure {
    fn from(error: Box<pingora_core::Error>) -> Self {
        Self::new(400, format!("cannot pass the request on: {}", error.etype().as_str()))
    }
}

impl From<function::Failure> for Failure {
    fn from(failure: function::Failure) -> Self {
        let (status, error_code) = failure.fault.reported();
        Self::new(status, failure.message).with("error_code", error_code)
    }
}

impl Failure {
    pub(crate) fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, body: json!({ "code": status, "message": message.into() }), retry_after: 1 }
    }

    /// The API's own refusal.
    pub(crate) fn from_api(status: u16, body: Value, retry_after: Option<u32>) -> Self {
        Self { status, body, retry_after: retry_after.unwrap_or(1) }
    }

    pub(crate) fn rpc(error: &RpcError) -> Self {
        Self { status: error.code.status(), body: json!(error), retry_after: 1 }
    }

    /// It is 502, since the SDKs read a 404 as envd's answer about a file or a process.
    pub(crate) fn not_found(id: &str) -> Self {
        Self::new(502, NOT_FOUND).with("sandboxId", id)
    }

    pub(crate) fn port_closed(id: &SandboxId, port: u16) -> Self {
        Self::new(502, "The sandbox is running but port is not open").with("sandboxId", id.as_str()).with("port", port)
    }

    /// Another role's error on the way to a guest's port.
    pub(crate) fn reaching(id: &SandboxId, port: u16, error: &Error) -> Self {
        match error.kind {
            _ if is_gone(error) => Self::not_found(id.as_str()),
            ErrorKind::Paused => Self::not_found(id.as_str()),
            ErrorKind::PortClosed => Self::port_closed(id, port),
            ErrorKind::Full => Self { retry_after: 2, ..Self::new(429, &error.message).with("sandboxId", id.as_str()) },
            // The SDKs take a 502 to mean that the sandbox has ended.
            ErrorKind::Unavailable | ErrorKind::Restarting => Self::unreachable(503, id, error),
            _ => Self::unreachable(502, id, error),
        }
    }

    pub(crate) fn unreachable(status: u16, id: &SandboxId, cause: impl std::fmt::Display) -> Self {
        Self::new(status, format!("The sandbox cannot be reached: {cause}")).with("sandboxId", id.as_str())
    }

    pub(crate) fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.body[field] = value.into();
        self
    }

    pub(crate) fn message(&self) -> &str {
        self.body["message"].as_str().unwrap_or_default()
    }

    pub(crate) fn reply(&self) -> Result<(ResponseHeader, Bytes)> {
        let body = Bytes::from(self.body.to_string());
        let mut head = ResponseHeader::build(self.status, None)?;
        head.insert_header(CONTENT_TYPE, "application/json")?;
        head.insert_header(CONTENT_LENGTH, body.len())?;
        head.insert_header(ACCESS_CONTROL_ALLOW_ORIGIN, "*")?;
        if let Some(code) = self.body["error_code"].as_str().filter(|code| code.starts_with("function_")) {
            head.insert_header(function::ERROR_HEADER, code)?;
        }
        // The edge sends these two only when nothing was done. After a 502 the call may have run.
        let retry = matches!(self.status, 429 | 503);
        head.insert_header(SHOULD_RETRY_HEADER, if retry { "true" } else { "false" })?;
        if retry {
            head.insert_header(RETRY_AFTER, self.retry_after)?;
        }
        Ok((head, body))
    }
}

/// Whether an error says that the sandbox is not where it was looked for.
pub(crate) fn is_gone(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict)
}

/// Lets any page make a request that needs a token. That gives nothing away, since no cookie stands in for one.
pub(crate) fn allow_preflight(request: &RequestHeader) -> Result<(ResponseHeader, Bytes)> {
    let mut head = ResponseHeader::build(204, None)?;
    head.insert_header(ACCESS_CONTROL_ALLOW_ORIGIN, "*")?;
    head.insert_header(ACCESS_CONTROL_MAX_AGE, "7200")?;
    for (question, answer) in [
        (ACCESS_CONTROL_REQUEST_METHOD, ACCESS_CONTROL_ALLOW_METHODS),
        (ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_ALLOW_HEADERS),
    ] {
        if let Some(asked) = request.headers.get(question) {
            head.insert_header(answer, asked)?;
        }
    }
    Ok((head, Bytes::new()))
}

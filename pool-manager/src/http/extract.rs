//! Reads the parts of a request, and fails in the API's own JSON where axum's extractors would answer in plain text.

use std::{collections::HashMap, fmt::Display, str::FromStr, time::Duration};

use axum::{
    body::{Body, BodyDataStream},
    extract::{FromRequest, FromRequestParts, Path, Request},
    http::{Method, StatusCode, request::Parts},
    middleware::Next,
    response::Response,
};
use futures_util::StreamExt;
use hotbed_protocol::SandboxId;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::uploads;
use crate::{
    error::{ApiError, Result},
    lifecycle,
};

const MAX_BODY: usize = 1 << 20;
/// How much of an oversized body is read and dropped.
const MAX_DRAIN: usize = 64 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// Reads each body before its handler runs. Closing on a client that is still sending resets the connection, and the
/// client then sees no reply.
pub(super) async fn read_body(request: Request, next: Next) -> Result<Response> {
    if request.method() == Method::PUT && request.uri().path().starts_with(uploads::PREFIX) {
        return Ok(next.run(request).await);
    }
    let (parts, body) = request.into_parts();
    let read = async {
        let (mut chunks, mut kept, mut size) = (body.into_data_stream(), Vec::new(), 0);
        while size <= MAX_DRAIN
            && let Some(chunk) = chunks.next().await
        {
            let chunk = chunk.map_err(|error| ApiError::invalid(format!("cannot read the request body: {error}")))?;
            size += chunk.len();
            if size <= MAX_BODY {
                kept.extend_from_slice(&chunk);
            }
        }
        if size > MAX_BODY {
            let message = format!("the request body is too large: the limit is {MAX_BODY} bytes");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        Ok(kept)
    };
    let body = tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(|_| {
        let message = format!("the request body did not arrive within {} s", BODY_TIMEOUT.as_secs());
        ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
    })??;
    Ok(next.run(Request::from_parts(parts, Body::from(body))).await)
}

/// Reads and drops the rest of a body that was refused, within the same bounds and for the same reason.
pub(super) async fn drain(mut body: BodyDataStream) {
    let read = async {
        let mut size = 0;
        while size <= MAX_DRAIN
            && let Some(Ok(chunk)) = body.next().await
        {
            size += chunk.len();
        }
    };
    let _ = tokio::time::timeout(BODY_TIMEOUT, read).await;
}

/// The two parameters of the path, decoded.
pub(super) struct Pair(pub(super) String, pub(super) String);

impl<S: Send + Sync> FromRequestParts<S> for Pair {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Path((first, second)) =
            Path::from_request_parts(parts, state).await.map_err(|bad| ApiError::invalid(bad.body_text()))?;
        Ok(Self(first, second))
    }
}

/// The one parameter of the path, decoded.
pub(super) struct Name(pub(super) String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Path(name) =
            Path::from_request_parts(parts, state).await.map_err(|bad| ApiError::invalid(bad.body_text()))?;
        Ok(Self(name))
    }
}

/// The sandbox that the path names. Text that cannot be an id names a sandbox that does not exist.
pub(super) struct Id(pub(super) SandboxId);

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Name(name) = Name::from_request_parts(parts, state).await?;
        name.parse().map(Self).map_err(|_| lifecycle::not_found(&name, None))
    }
}

/// A JSON object, whatever the `Content-Type`. No body at all reads as `{}`.
pub(super) struct Object<T>(pub(super) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Object<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let body = axum::body::to_bytes(request.into_body(), MAX_BODY).await;
        let body = body.map_err(|error| ApiError::invalid(format!("cannot read the request body: {error}")))?;
        let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
        let text = if text.trim_ascii().is_empty() { b"{}" } else { text };
        serde_json::from_slice::<IgnoredAny>(text)
            .map_err(|error| ApiError::invalid(format!("the request body is not valid JSON: {error}")))?;
        if !text.trim_ascii_start().starts_with(b"{") {
            return Err(ApiError::invalid("the request body must be a JSON object"));
        }
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(text))
            .map(Self)
            .map_err(|error| ApiError::invalid(format!("the request body is not valid: {error}")))
    }
}

/// The query. A handler takes the parameters that it knows, and [`Params::finish`] refuses the rest.
pub(super) struct Params {
    given: HashMap<String, String>,
    /// What the table of routes lists, and the handler has not asked for yet.
    #[cfg(test)]
    unasked: Vec<&'static str>,
}

impl<S: Send + Sync> FromRequestParts<S> for Params {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let mut params = HashMap::new();
        for (name, value) in form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes()) {
            if params.insert(name.to_string(), value.into_owned()).is_some() {
                return Err(ApiError::invalid(format!("the parameter {name:?} is repeated; join a list with commas")));
            }
        }
        #[cfg(test)]
        let unasked = {
            let path = parts.extensions.get::<axum::extract::MatchedPath>().unwrap().as_str();
            let is_this =
                |it: &super::routes::Route| it.path == path && it.method.eq_ignore_ascii_case(parts.method.as_str());
            super::routes::all().into_iter().find(is_this).unwrap().query.into()
        };
        Ok(Self {
            given: params,
            #[cfg(test)]
            unasked,
        })
    }
}

impl Params {
    /// An empty value reads as none.
    pub(super) fn text(&mut self, name: &str) -> Option<String> {
        #[cfg(test)]
        self.unasked.remove(self.unasked.iter().position(|listed| *listed == name).expect("the table lists it"));
        self.given.remove(name).filter(|value| !value.is_empty())
    }

    pub(super) fn parsed<T: FromStr<Err: Display>>(&mut self, name: &str) -> Result<Option<T>> {
        self.text(name).map(|text| text.parse().map_err(|error| bad_param(name, &text, error))).transpose()
    }

    /// A value that is spelled as in JSON bodies.
    pub(super) fn word<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.text(name).map(|text| word(name, &text)).transpose()
    }

    /// Such values, joined with commas.
    pub(super) fn words<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<Vec<T>>> {
        self.text(name).map(|text| text.split(',').map(|item| word(name, item)).collect()).transpose()
    }

    /// `limit`, which is `most` if it is missing or larger.
    pub(super) fn limit(&mut self, most: u16) -> Result<u16> {
        let asked = self.parsed::<std::num::NonZeroU64>("limit")?;
        Ok(asked.and_then(|asked| u16::try_from(asked.get()).ok()).map_or(most, |asked| asked.min(most)))
    }

    pub(super) fn finish(self) -> Result<()> {
        #[cfg(test)]
        assert!(self.unasked.is_empty(), "the table lists {:?}", self.unasked);
        match self.given.keys().min() {
            Some(name) => Err(ApiError::invalid(format!("this route has no parameter {name:?}"))),
            None => Ok(()),
        }
    }
}

fn word<T: DeserializeOwned>(name: &str, text: &str) -> Result<T> {
    serde_json::from_value(text.into()).map_err(|error| bad_param(name, text, error))
}

pub(super) fn bad_param(name: &str, text: &str, problem: impl Display) -> ApiError {
    ApiError::invalid(format!("the parameter {name} is not valid: {problem} (it is {text:?})"))
}

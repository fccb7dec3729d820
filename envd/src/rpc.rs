//! The server's side of the Connect protocol.

use std::{fmt::Display, io, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use bytes::Bytes;
use futures_util::stream;
use hotbed_protocol::envd::{
    Code, KEEPALIVE_HEADER, RpcError, STREAM_CONTENT_TYPE, TIMEOUT_HEADER, UNARY_CONTENT_TYPE,
    frame::{self, Decoder, Frame},
};
use http::{
    HeaderMap,
    header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE},
};
use hyper::body::Incoming;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    body::{self, Request, Response},
    clock::{CLOCK, Moment},
};

const MAX_MESSAGE_LEN: usize = 16 << 20;
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);
/// The protocol allows ten digits of milliseconds.
const MAX_HEADER_NUMBER: u64 = 9_999_999_999;

pub(crate) fn invalid(message: impl Display) -> RpcError {
    RpcError::new(Code::InvalidArgument, message.to_string())
}

pub(crate) fn internal(message: impl Display) -> RpcError {
    RpcError::new(Code::Internal, message.to_string())
}

pub(crate) fn exhausted(message: impl Display) -> RpcError {
    RpcError::new(Code::ResourceExhausted, message.to_string())
}

pub(crate) fn failure(error: &RpcError) -> Response {
    body::json(error.code.status(), error)
}

/// What the headers of a call say.
#[derive(Debug, Clone)]
pub(crate) struct Terms {
    pub(crate) user: Option<String>,
    pub(crate) deadline: Option<Moment>,
    keepalive: Duration,
}

impl Terms {
    fn parse(headers: &HeaderMap) -> Result<Self, RpcError> {
        let number = |name: &str| {
            let Some(value) = headers.get(name) else { return Ok(None) };
            let number = value.to_str().ok().and_then(|text| text.parse::<u64>().ok());
            let number =
                number.ok_or_else(|| invalid(format!("the header {name} must be a whole number, not {value:?}")))?;
            Ok(Some(number.min(MAX_HEADER_NUMBER)).filter(|&number| number > 0))
        };
        let basic = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Basic "));
        let user = basic.map(|encoded| {
            let decoded = STANDARD_NO_PAD.decode(String::from_utf8_lossy(encoded).trim_end_matches('=')).ok();
            let pair = decoded.and_then(|pair| String::from_utf8(pair).ok());
            let user = pair.as_deref().and_then(|pair| pair.rsplit_once(':')).map(|(user, _)| user.to_owned());
            user.ok_or_else(|| {
                RpcError::new(Code::Unauthenticated, "Authorization must be Basic, with base64 of \"user:\"")
            })
        });
        Ok(Self {
            user: user.transpose()?,
            deadline: number(TIMEOUT_HEADER)?.map(|millis| CLOCK.now() + Duration::from_millis(millis)),
            keepalive: number(KEEPALIVE_HEADER)?.map_or(DEFAULT_KEEPALIVE, Duration::from_secs),
        })
    }

    /// Gives up on `work` at the call's deadline, even if it has a result by then.
    async fn limit<T>(&self, work: impl Future<Output = Result<T, RpcError>>) -> Result<T, RpcError> {
        let Some(deadline) = self.deadline else { return work.await };
        tokio::select! {
            biased;
            () = CLOCK.sleep_until(deadline) => Err(RpcError::new(Code::DeadlineExceeded, "the call's time limit has passed")),
            result = work => result,
        }
    }
}

fn check_format(headers: &HeaderMap, expected: &str) -> Result<(), RpcError> {
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or("");
    if !content_type.split(';').next().is_some_and(|kind| kind.trim().eq_ignore_ascii_case(expected)) {
        return Err(invalid(format!("the content type of this call must be {expected}, not {content_type:?}")));
    }
    match headers.get(CONTENT_ENCODING) {
        Some(encoding) if encoding != "identity" => {
            Err(RpcError::new(Code::Unimplemented, format!("calls cannot be compressed with {encoding:?}")))
        }
        _ => Ok(()),
    }
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, RpcError> {
    let json = if json.is_empty() { b"{}" } else { json };
    serde_json::from_slice(json).map_err(|error| invalid(format!("the request is malformed: {error}")))
}

fn cut_short(error: hyper::Error) -> RpcError {
    RpcError::new(Code::Canceled, format!("the request was cut short: {error}"))
}

/// Reads a body that is one JSON value.
pub(crate) async fn read_json<T: DeserializeOwned>(body: &mut Incoming) -> Result<T, RpcError> {
    let mut json = Vec::new();
    while let Some(piece) = body::next_piece(body).await.map_err(cut_short)? {
        if json.len() + piece.len() > MAX_MESSAGE_LEN {
            body::discard(body).await;
            return Err(invalid(format!("the request is over the limit of {MAX_MESSAGE_LEN} bytes")));
        }
        json.extend_from_slice(&piece);
    }
    parse(&json)
}

/// Serves a call with one message each way.
pub(crate) async fn unary<T, F>(request: Request, handle: impl FnOnce(Terms, T) -> F) -> Response
where
    T: DeserializeOwned,
    F: Future<Output = Result<Response, RpcError>>,
{
    let (head, mut body) = request.into_parts();
    let call = async {
        let message = read_json(&mut body).await;
        check_format(&head.headers, UNARY_CONTENT_TYPE)?;
        let terms = Terms::parse(&head.headers)?;
        terms.clone().limit(handle(terms, message?)).await
    };
    call.await.unwrap_or_else(|error| failure(&error))
}

/// The framed messages of a request.
pub(crate) struct Messages {
    body: Incoming,
    decoder: Decoder,
}

impl Messages {
    fn new(body: Incoming) -> Self {
        Self { body, decoder: Decoder::new(MAX_MESSAGE_LEN) }
    }

    pub(crate) async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, RpcError> {
        loop {
            match self.decoder.next_frame().map_err(invalid)? {
                Some(Frame::Message(json)) => return parse(&json).map(Some),
                Some(Frame::End(_)) => return Ok(None),
                None => match body::next_piece(&mut self.body).await.map_err(cut_short)? {
                    Some(piece) => self.decoder.push(&piece),
                    None if self.decoder.is_empty() => return Ok(None),
                    None => return Err(invalid("the request ends inside a frame")),
                },
            }
        }
    }
}

fn framed(body: body::Body) -> Response {
    body::response(200, STREAM_CONTENT_TYPE, body)
}

/// Serves a call with many messages in and one out.
pub(crate) async fn client_stream<R: Serialize>(
    request: Request,
    handle: impl AsyncFnOnce(&mut Messages) -> Result<R, RpcError>,
) -> Response {
    let (head, body) = request.into_parts();
    let mut messages = Messages::new(body);
    let call = async {
        check_format(&head.headers, STREAM_CONTENT_TYPE)?;
        Terms::parse(&head.headers)?.limit(handle(&mut messages)).await
    };
    match call.await {
        Ok(reply) => framed(body::whole([frame::message(&reply), frame::end(None)].concat())),
        Err(error) => {
            // The client may keep its stream open for long, so it is answered first.
            tokio::spawn(async move { body::discard(&mut messages.body).await });
            framed(body::whole(frame::end(Some(&error))))
        }
    }
}

/// Where the frames of a response come from.
pub(crate) trait Source: Send + 'static {
    /// The next frames, or none at the end. Dropping the future loses nothing.
    fn next(&mut self) -> impl Future<Output = Result<Option<Bytes>, RpcError>> + Send;

    fn keepalive(&self) -> Bytes;
}

/// Serves a call with one message in and many out. `open` gives the first frame, and the source of the rest.
pub(crate) async fn server_stream<T, S, F>(request: Request, open: impl FnOnce(Terms, T) -> F) -> Response
where
    T: DeserializeOwned,
    S: Source,
    F: Future<Output = Result<(Bytes, S), RpcError>>,
{
    let (head, body) = request.into_parts();
    let mut messages = Messages::new(body);
    let call = async {
        let message = messages.next().await;
        // Only once the request is read does hyper notice that the client has gone.
        body::discard(&mut messages.body).await;
        check_format(&head.headers, STREAM_CONTENT_TYPE)?;
        let terms = Terms::parse(&head.headers)?;
        let message = message?.ok_or_else(|| invalid("the request holds no message"))?;
        Ok((terms.limit(open(terms.clone(), message)).await?, terms))
    };
    let ((first, source), terms) = match call.await {
        Ok(opened) => opened,
        Err(error) => return framed(body::whole(frame::end(Some(&error)))),
    };
    let frames = stream::unfold((Some(first), Some((source, terms))), |(first, rest)| async move {
        if let Some(first) = first {
            return Some((io::Result::Ok(first), (None, rest)));
        }
        let (mut source, terms) = rest?;
        let next = async {
            match tokio::time::timeout(terms.keepalive, source.next()).await {
                Ok(next) => next,
                Err(_) => Ok(Some(source.keepalive())),
            }
        };
        Some(match terms.limit(next).await {
            Ok(Some(frames)) => (Ok(frames), (None, Some((source, terms)))),
            end => (Ok(frame::end(end.err().as_ref())), (None, None)),
        })
    });
    framed(body::streamed(frames))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn terms(name: &'static str, value: &str) -> Result<Terms, RpcError> {
        Terms::parse(&HeaderMap::from_iter([(http::HeaderName::from_static(name), value.parse().unwrap())]))
    }

    #[test]
    fn the_user_is_all_that_comes_before_the_password() {
        assert_eq!(terms("authorization", "Basic cm9vdDo=").unwrap().user.as_deref(), Some("root"));
        assert_eq!(terms("authorization", "Basic MTI6MzQ6").unwrap().user.as_deref(), Some("12:34"));
        assert_eq!(terms("authorization", "Bearer x").unwrap().user, None);
        assert_eq!(terms("authorization", "Basic !").unwrap_err().code, Code::Unauthenticated);
    }

    #[test]
    fn a_time_limit_of_zero_is_none_and_a_huge_one_does_not_overflow() {
        assert_eq!(terms(TIMEOUT_HEADER, "0").unwrap().deadline, None);
        assert!(terms(TIMEOUT_HEADER, &u64::MAX.to_string()).unwrap().deadline.is_some());
        assert_eq!(terms(KEEPALIVE_HEADER, "0").unwrap().keepalive, DEFAULT_KEEPALIVE);
        assert_eq!(terms(TIMEOUT_HEADER, "soon").unwrap_err().code, Code::InvalidArgument);
    }
}

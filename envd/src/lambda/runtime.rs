//! The routes that a Lambda runtime calls.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures_util::stream;
use hotbed_protocol::function::{HOOK_HEADER, MAX_EVENT};
use http::{Method, header::CONTENT_TYPE};
use http_body_util::{BodyExt, LengthLimitError};
use hyper::body::Incoming;
use tokio::sync::mpsc;

use super::{Answer, Invocation, Lambda, done, error, failure, read, url::JSON};
use crate::body::{self, Request, Response};

const PREFIX: &str = "/2018-06-01/runtime/";
const MODE_HEADER: &str = "lambda-runtime-function-response-mode";
/// As a trailer, it says that a stream has failed.
const ERROR_HEADER: &str = "lambda-runtime-function-error-type";

pub(super) async fn respond(lambda: Arc<Lambda>, request: Request) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let route = Vec::from_iter(uri.path().strip_prefix(PREFIX).unwrap_or_default().split('/'));
    match (method, &route[..]) {
        (Method::GET, ["invocation", "next"]) => next(&lambda, request.headers().contains_key(HOOK_HEADER)).await,
        (Method::POST, ["invocation", id, "response"]) => answer(&lambda, id, request, false).await,
        (Method::POST, ["invocation", id, "error"]) => answer(&lambda, id, request, true).await,
        (Method::GET, ["restore", "next"]) => {
            lambda.state.send_modify(|state| state.awaits_restore = true);
            let _ = lambda.state.subscribe().wait_for(|state| !state.awaits_restore).await;
            done()
        }
        (Method::POST, ["init" | "restore", "error"]) => {
            let report = read(request.into_body()).await.unwrap_or_default();
            lambda.state.send_modify(|state| state.failure = Some(report));
            accepted()
        }
        (method, _) => failure(404, "NotFound", &format!("the Runtime API has no route {method} {}", uri.path())),
    }
}

async fn next(lambda: &Lambda, takes_hooks: bool) -> Response {
    lambda.state.send_modify(|state| (state.is_asking, state.takes_hooks) = (true, takes_hooks));
    let mut states = lambda.state.subscribe();
    loop {
        let mut given = None;
        // Nobody waits for this change.
        lambda.state.send_if_modified(|state| {
            if let Some(Invocation { id, headers, event, answer }) = state.queue.pop_front() {
                state.taken.insert(id, answer);
                given = Some((headers, event));
            }
            false
        });
        if let Some((headers, event)) = given {
            let mut response = body::response(200, JSON, body::whole(event));
            response.headers_mut().extend(headers);
            return response;
        }
        let _ = states.changed().await;
    }
}

/// Also accepts the answer to an invocation whose caller has left, since a runtime may end at any refusal.
async fn answer(lambda: &Lambda, id: &str, request: Request, has_failed: bool) -> Response {
    let mut waiting = None;
    lambda.state.send_if_modified(|state| {
        waiting = state.taken.remove(id);
        false
    });
    let tell = |answer| drop(waiting.map(|waiting| waiting.send(answer)));
    let (head, body) = request.into_parts();
    let kind = head.headers.get(CONTENT_TYPE).cloned();
    if !has_failed && head.headers.get(MODE_HEADER).is_some_and(|mode| mode == "streaming") {
        let (pieces, mut received) = mpsc::channel(1);
        tell(Answer::Streamed(kind, body::streamed(stream::poll_fn(move |cx| received.poll_recv(cx)))));
        return pass_on(body, &pieces).await;
    }
    match read(body).await {
        Ok(bytes) if has_failed => tell(Answer::Failed(bytes)),
        Ok(bytes) => tell(Answer::Whole(kind, bytes)),
        Err(cause) if cause.is::<LengthLimitError>() => {
            let message = format!("a result may have {MAX_EVENT} bytes, unless it is streamed");
            tell(Answer::Failed(error("Function.ResponseSizeTooLarge", &message)));
            return failure(413, "RequestEntityTooLarge", &message);
        }
        Err(_) => {}
    }
    accepted()
}

async fn pass_on(mut body: Incoming, pieces: &mpsc::Sender<io::Result<Bytes>>) -> Response {
    while let Some(frame) = body.frame().await {
        let piece = match frame.map(hyper::body::Frame::into_data) {
            Ok(Ok(piece)) => Ok(piece),
            Ok(Err(last)) if last.trailers_ref().is_none_or(|trailers| !trailers.contains_key(ERROR_HEADER)) => break,
            _ => Err(io::Error::other("the handler failed")),
        };
        let is_last = piece.is_err();
        // Once the caller has left, the rest is read and dropped.
        let _ = pieces.send(piece).await;
        if is_last {
            break;
        }
    }
    accepted()
}

fn accepted() -> Response {
    body::response(202, JSON, body::whole(r#"{"status":"OK"}"#))
}

//! Lambda's Runtime API, for a program that asks for its work. To the host, this makes it an HTTP server like any other.
//!
//! ```text
//! host ──request──► INVOKE_PORT ──► queue ◄──GET next── runtime ──POST response──► the host's reply
//! ```

mod runtime;
#[cfg(test)]
mod tests;
mod url;

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    io,
    net::Ipv4Addr,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use hotbed_protocol::{
    function::{
        DEADLINE_HEADER, EVENT_HEADER, HOOK_HEADER, MAX_EVENT, READY_HOOK, REQUEST_ID_HEADER, RESTORE_HOOK,
        SNAPSHOT_HOOK, WARM_UP_HOOK,
    },
    guest::{INVOKE_PORT, RUNTIME_API_PORT},
};
use http::{HeaderMap, HeaderValue, request::Parts};
use http_body_util::{BodyExt, Limited};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{oneshot, watch},
};

use crate::{
    body::{self, Body, Request, Response},
    connections::HostListener,
};

/// Headers that the host sets for an event, each with the name under which a runtime gets it.
const PASSED_ON: [(&str, &str); 4] = [
    (REQUEST_ID_HEADER, "lambda-runtime-aws-request-id"),
    (DEADLINE_HEADER, "lambda-runtime-deadline-ms"),
    ("hotbed-client-context", "lambda-runtime-client-context"),
    ("x-amzn-trace-id", "lambda-runtime-trace-id"),
];

struct Lambda {
    arn: HeaderValue,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Invocation>,
    /// By the id that the runtime was given.
    taken: HashMap<String, oneshot::Sender<Answer>>,
    /// Whether the runtime has asked for an invocation.
    is_asking: bool,
    /// Whether it has asked to be captured. It then takes no invocation until it is restored.
    awaits_restore: bool,
    /// Whether it is one of Hotbed's own, which take hooks as invocations.
    takes_hooks: bool,
    /// What it reported instead of starting or of being restored.
    failure: Option<Bytes>,
}

struct Invocation {
    id: String,
    headers: HeaderMap,
    event: Bytes,
    answer: oneshot::Sender<Answer>,
}

/// What a runtime made of an invocation, with the type that it gave that.
enum Answer {
    Whole(Option<HeaderValue>, Bytes),
    Streamed(Option<HeaderValue>, Body),
    Failed(Bytes),
}

/// Opens both ports, for the rest of the guest's life and that of its copies.
pub(crate) fn offer(arn: String) -> io::Result<()> {
    let lambda = Arc::new(Lambda::new(HeaderValue::try_from(arn).map_err(io::Error::other)?));
    let (host, inside) =
        (HostListener::bind(INVOKE_PORT)?, std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, RUNTIME_API_PORT))?);
    inside.set_nonblocking(true)?;
    tokio::spawn(lambda.clone().serve_runtime(TcpListener::from_std(inside)?));
    tokio::spawn(async move {
        loop {
            lambda.serve(host.accept().await, Lambda::invoke);
        }
    });
    Ok(())
}

impl Lambda {
    fn new(arn: HeaderValue) -> Self {
        Self { arn, state: watch::Sender::default() }
    }

    async fn serve_runtime(self: Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => self.serve(stream, runtime::respond),
                // Out of memory or descriptors. The connection waits in the queue.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    fn serve<F>(self: &Arc<Self>, stream: TcpStream, respond: fn(Arc<Self>, Request) -> F)
    where
        F: Future<Output = Response> + Send + 'static,
    {
        let (lambda, _) = (self.clone(), stream.set_nodelay(true));
        let service = service_fn(move |request| {
            let response = respond(lambda.clone(), request);
            async { Ok::<_, Infallible>(response.await) }
        });
        // Some runtimes look for a header by its exact spelling.
        let mut server = http1::Builder::new();
        tokio::spawn(
            server.title_case_headers(true).auto_date_header(false).serve_connection(TokioIo::new(stream), service),
        );
    }

    async fn invoke(self: Arc<Self>, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let Ok(bytes) = read(body).await else {
            return failure(413, "RequestTooLargeException", &format!("a request may have {MAX_EVENT} bytes"));
        };
        match head.headers.get(HOOK_HEADER).and_then(|hook| hook.to_str().ok()) {
            Some(READY_HOOK) => self.until(|state| state.is_asking || state.awaits_restore).await,
            Some(RESTORE_HOOK) if self.state.borrow().awaits_restore => {
                self.state.send_modify(|state| (state.awaits_restore, state.is_asking) = (false, false));
                self.until(|state| state.is_asking).await
            }
            Some(RESTORE_HOOK | SNAPSHOT_HOOK) if !self.state.borrow().takes_hooks => done(),
            // Its own hooks have run, so it has to be captured as it is.
            Some(WARM_UP_HOOK) if self.state.borrow().awaits_restore => done(),
            _ if head.headers.contains_key(EVENT_HEADER) => match self.hand_over(&head, bytes).await {
                Answer::Whole(kind, bytes) => url::typed(kind, body::whole(bytes)),
                Answer::Streamed(kind, body) => url::typed(kind, body),
                Answer::Failed(error) => body::response(500, url::JSON, body::whole(error)),
            },
            _ => url::reply(self.hand_over(&head, url::event(&head, &bytes)).await).await,
        }
    }

    async fn until(&self, is_there: impl Fn(&State) -> bool) -> Response {
        let mut states = self.state.subscribe();
        let state = states.wait_for(|state| is_there(state) || state.failure.is_some()).await;
        let failure = state.ok().and_then(|state| state.failure.clone());
        failure.map_or_else(done, |error| body::response(500, url::JSON, body::whole(error)))
    }

    async fn hand_over(&self, head: &Parts, event: Bytes) -> Answer {
        let mut headers = HeaderMap::new();
        for (ours, theirs) in PASSED_ON {
            headers.extend(head.headers.get(ours).map(|value| (http::HeaderName::from_static(theirs), value.clone())));
        }
        if let Some(hook) = head.headers.get(HOOK_HEADER).filter(|hook| *hook != WARM_UP_HOOK) {
            headers.insert(HOOK_HEADER, hook.clone());
        }
        headers.insert("lambda-runtime-invoked-function-arn", self.arn.clone());
        let id = head.headers.get(REQUEST_ID_HEADER).and_then(|id| id.to_str().ok()).unwrap_or_default().to_owned();
        let (answer, answered) = oneshot::channel();
        self.state.send_modify(|state| {
            state.queue.retain(|waiting| !waiting.answer.is_closed());
            state.taken.retain(|_, answer| !answer.is_closed());
            state.queue.push_back(Invocation { id, headers, event, answer });
        });
        let lost = |_| Answer::Failed(error("Runtime.Unknown", "the runtime's answer broke off"));
        answered.await.unwrap_or_else(lost)
    }
}

async fn read(body: Incoming) -> Result<Bytes, Box<dyn std::error::Error + Send + Sync>> {
    Ok(Limited::new(body, MAX_EVENT).collect().await?.to_bytes())
}

fn done() -> Response {
    body::response(200, url::JSON, body::whole(""))
}

fn error(kind: &str, message: &str) -> Bytes {
    json!({"errorType": kind, "errorMessage": message}).to_string().into()
}

fn failure(status: u16, kind: &str, message: &str) -> Response {
    body::response(status, url::JSON, body::whole(error(kind, message)))
}

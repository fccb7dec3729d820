//! HTTP to the program in a guest, over connections that are used again.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::body::Body;
use hotbed_protocol::{
    function::{
        DEADLINE_HEADER, EVENT_HEADER, HOOK_HEADER, Interface, Message, Program, READY_HOOK, REQUEST_ID_HEADER,
        RESTORE_HOOK, SNAPSHOT_HOOK, WARM_UP_HOOK, WarmUp,
    },
    guest::INVOKE_PORT,
};
use http::{
    HeaderValue, Request, Response,
    header::{CONTENT_LENGTH, CONTENT_TYPE, HOST},
};
use http_body_util::BodyExt;
use hyper::{
    body::Incoming,
    client::conn::http1::{Builder, SendRequest},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    envd::Envd,
    error::{Error, MAX_REASON, describe, printable},
    tunnel,
};

/// How long a connection to a user's server is kept idle. A request that crosses the server's own close is lost, and
/// common servers close after as little as 2 s.
pub(super) const KEEP_IDLE: Duration = Duration::from_millis(1500);
const MAX_HEAD: usize = 64 << 10;

pub(super) type Sender = SendRequest<Body>;

pub(crate) struct Link {
    envd: Arc<Envd>,
    program: Program,
    idle: Mutex<Vec<(Sender, Instant)>>,
    /// Cancelled when the program has ended, and when this is dropped.
    pub(super) cut: CancellationToken,
    _cut: DropGuard,
}

/// Why a request has no reply.
pub(super) enum Unanswered {
    /// The program has had none of it.
    Unsent(Box<Request<Body>>, io::Error),
    Broke(hyper::Error),
}

impl Link {
    pub(crate) fn new(envd: Arc<Envd>, program: Program) -> Self {
        let cut = CancellationToken::new();
        Self { envd, program, idle: Mutex::default(), _cut: cut.clone().drop_guard(), cut }
    }

    /// Gives the reply, and its connection for [`Self::keep`].
    pub(super) async fn send(&self, mut request: Request<Body>) -> Result<(Response<Incoming>, Sender), Unanswered> {
        loop {
            self.sweep();
            let kept = self.idle.lock().pop();
            let is_new = kept.is_none();
            let mut sender = match kept {
                Some((sender, _)) => sender,
                None => match self.connect().await {
                    Ok(sender) => sender,
                    Err(error) => return Err(Unanswered::Unsent(Box::new(request), error)),
                },
            };
            // If it has closed, the request comes back below.
            let _ = sender.ready().await;
            let mut error = match sender.try_send_request(request).await {
                Ok(response) => return Ok((response, sender)),
                Err(error) => error,
            };
            match error.take_message() {
                Some(unsent) if is_new => {
                    return Err(Unanswered::Unsent(Box::new(unsent), io::Error::other(error.into_error())));
                }
                Some(unsent) => request = unsent,
                None => return Err(Unanswered::Broke(error.into_error())),
            }
        }
    }

    /// Takes back a connection whose request and reply are whole.
    pub(super) fn keep(&self, sender: Sender) {
        self.idle.lock().push((sender, Instant::now()));
    }

    /// Closes the connections that a user's server may be about to.
    pub(super) fn sweep(&self) {
        let is_envd = self.program.interface == Interface::RuntimeApi;
        self.idle.lock().retain(|(sender, since)| !sender.is_closed() && (is_envd || since.elapsed() < KEEP_IDLE));
    }

    /// Closes those that would not outlast a pause.
    pub(super) fn rest(&self) {
        if self.program.interface != Interface::RuntimeApi {
            self.hang_up();
        }
    }

    pub(crate) fn hang_up(&self) {
        self.idle.lock().clear();
    }

    /// Waits, for as long as the caller does, until the program could take a request.
    pub(crate) async fn until_ready(&self) -> Result<(), Error> {
        if self.program.interface == Interface::RuntimeApi {
            return self.hook(READY_HOOK, "its initialisation", event(""), Duration::from_secs(86_400)).await;
        }
        while self.connect().await.is_err() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    pub(crate) async fn warm_up(&self, limit: Duration) -> Result<(), Error> {
        let Some(WarmUp { path, body }) = &self.program.warm_up else { return Ok(()) };
        let http = path.clone().map(|path| (if body.is_some() { "POST" } else { "GET" }.into(), path));
        let message = Message { http, ..event(body.as_deref().unwrap_or(if path.is_some() { "" } else { "{}" })) };
        self.hook(WARM_UP_HOOK, "the warm-up request", message, limit).await
    }

    pub(crate) async fn before_snapshot(&self, limit: Duration) -> Result<(), Error> {
        match self.program.interface {
            Interface::RuntimeApi => self.hook(SNAPSHOT_HOOK, "the hook before the snapshot", event(""), limit).await,
            Interface::Http(_) => Ok(()),
        }
    }

    pub(super) async fn after_restore(&self, limit: Duration) -> Result<(), Error> {
        let http = match (self.program.interface, &self.program.on_restore) {
            (Interface::RuntimeApi, _) => None,
            (Interface::Http(_), Some(path)) => Some(("POST".into(), path.clone())),
            (Interface::Http(_), None) => return Ok(()),
        };
        self.hook(RESTORE_HOOK, "the hook after the restore", Message { http, ..event("") }, limit).await
    }

    /// Sends a request of the runner's own, which must succeed.
    async fn hook(&self, name: &'static str, what: &str, message: Message, limit: Duration) -> Result<(), Error> {
        let call = async {
            let mut request = request_of(message).map_err(|error| error.to_string())?;
            request.headers_mut().insert(HOOK_HEADER, HeaderValue::from_static(name));
            stamp(&mut request, limit);
            let (response, sender) = self.send(request).await.map_err(|unanswered| unanswered.to_string())?;
            let (status, mut body) = (response.status(), response.into_body());
            while body.frame().await.transpose().map_err(|error| describe(&error))?.is_some() {}
            self.keep(sender);
            // The body may hold a secret, and this text reaches callers.
            if status.as_u16() < 400 { Ok(()) } else { Err(format!("it answered {status}")) }
        };
        let outcome =
            tokio::time::timeout(limit, call).await.unwrap_or_else(|_| Err(format!("it took more than {limit:?}")));
        outcome.map_err(|cause| Error::Program(format!("{what} failed: {}", printable(&cause, MAX_REASON))))
    }

    async fn connect(&self) -> io::Result<Sender> {
        let stream = match self.program.interface {
            Interface::Http(port) => tunnel::connect(self.envd.slot(), port, true).await?,
            Interface::RuntimeApi => self.envd.slot().connect(INVOKE_PORT).await?,
        };
        let handshake =
            Builder::new().preserve_header_case(true).max_buf_size(MAX_HEAD).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(self.cut.clone().run_until_cancelled_owned(connection.with_upgrades()));
        Ok(sender)
    }
}

impl std::fmt::Display for Unanswered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unsent(_, error) => write!(f, "the program takes no connection ({error})"),
            Self::Broke(error) => write!(f, "the connection to the program broke ({})", describe(error)),
        }
    }
}

fn event(body: &str) -> Message {
    Message { http: None, content_type: None, body: body.to_owned().into() }
}

/// An event is a `POST` to `/`.
pub(super) fn request_of(Message { http, content_type, body }: Message) -> http::Result<Request<Body>> {
    let mut request = match &http {
        Some((method, path)) => Request::builder().method(method.as_str()).uri(path),
        None => Request::post("/").header(EVENT_HEADER, "1"),
    };
    if !body.is_empty() || request.method_ref().is_some_and(|method| !method.is_safe()) {
        let kind = content_type.unwrap_or_else(|| "application/json".into());
        request = request.header(CONTENT_TYPE, kind).header(CONTENT_LENGTH, body.len());
    }
    request.header(HOST, "localhost").body(body.into())
}

/// Gives a request its deadline, and an id unless it has one.
pub(super) fn stamp(request: &mut Request<Body>, limit: Duration) {
    let deadline = jiff::Timestamp::now().as_millisecond().saturating_add_unsigned(limit.as_millis() as u64);
    request.headers_mut().insert(DEADLINE_HEADER, deadline.into());
    name(request);
}

/// A request's id, which it is given if it has none.
pub(super) fn name(request: &mut Request<Body>) -> HeaderValue {
    let new = || HeaderValue::try_from(uuid::Uuid::new_v4().to_string()).expect("a UUID is ASCII");
    request.headers_mut().entry(REQUEST_ID_HEADER).or_insert_with(new).clone()
}

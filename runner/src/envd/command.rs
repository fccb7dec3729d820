//! Running a command in a guest, as an SDK would.

use std::collections::BTreeMap;

use bytes::Bytes;
use hotbed_protocol::envd::{
    STREAM_CONTENT_TYPE,
    frame::{self, Decoder, Frame},
    process::{Config, End, Event, EventResponse, Output, ProcessRequest, Pty, Selector, StartRequest},
};
use http::header::{CONTENT_TYPE, HOST};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    net::TcpStream,
};
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, MAX_REASON, printable};

/// How much is read in all, with the headers and the framing. The runner's own commands print a few lines.
const MAX_RESPONSE: usize = 1 << 20;
/// How long one of the runner's own commands may go on in a guest that was captured with it.
const OWN_LIMIT_MS: &str = "86400000";
const START: &str = "/process.Process/Start";
const CONNECT: &str = "/process.Process/Connect";

fn of_bash(arguments: &[&str]) -> StartRequest {
    let args = arguments.iter().map(ToString::to_string).collect();
    let process = Config { cmd: "/bin/bash".into(), args, envs: BTreeMap::new(), cwd: None };
    StartRequest { process, pty: None, tag: None, stdin: Some(false) }
}

/// Runs bash to its end, for as long as the caller waits. It must succeed.
pub(super) async fn bash(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    arguments: &[&str],
    pty: Option<Pty>,
    mut on_output: impl FnMut() + Send,
) -> Result<(), Error> {
    let (from_guest, to_guest) = tokio::io::split(stream);
    let stream = tokio::io::join(from_guest.take(MAX_RESPONSE as u64), to_guest);
    let outcome = async {
        let mut command =
            Command::call(stream, START, &StartRequest { pty, ..of_bash(arguments) }, Some(OWN_LIMIT_MS)).await?;
        loop {
            match command.read().await? {
                Heard::Output(_) => on_output(),
                Heard::End(end) if end.exit_code == 0 => return Ok(()),
                Heard::End(end) => return Err(end.status.into()),
            }
        }
    };
    outcome.await.map_err(|error: Fault| {
        Error::Envd(format!("bash {arguments:?} failed: {}", printable(&error.to_string(), MAX_REASON)))
    })
}

type Fault = Box<dyn std::error::Error + Send + Sync>;

/// What a command did next.
pub(crate) enum Heard {
    Output(Bytes),
    End(End),
}

/// A bash that runs in a guest. It goes on when this is dropped.
pub(crate) struct Command {
    body: Incoming,
    frames: Decoder,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Command {
    /// Starts a user's command with no time limit, as an SDK would.
    pub(super) async fn login(
        stream: TcpStream,
        script: &str,
        tag: Option<&str>,
        envs: BTreeMap<String, String>,
    ) -> Result<Self, Error> {
        let mut request = StartRequest { tag: tag.map(Into::into), ..of_bash(&["-l", "-c", script]) };
        request.process.envs = envs;
        Self::call(stream, START, &request, None).await.map_err(blame_envd)
    }

    /// Follows one that was started with this tag, from the first output that nobody has read.
    pub(super) async fn attach(stream: TcpStream, tag: &str) -> Result<Self, Error> {
        Self::call(stream, CONNECT, &ProcessRequest { process: Selector::Tag(tag.into()) }, None)
            .await
            .map_err(blame_envd)
    }

    /// Waits for its next output, or its end. Giving up on the wait loses nothing.
    pub(crate) async fn next(&mut self) -> Result<Heard, Error> {
        self.read().await.map_err(blame_envd)
    }

    async fn call(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        path: &str,
        message: &impl serde::Serialize,
        limit_ms: Option<&str>,
    ) -> Result<Self, Fault> {
        let body = Full::<Bytes>::new(frame::message(message));
        let mut request = http::Request::post(path).header(HOST, "envd");
        if let Some(limit) = limit_ms {
            request = request.header("connect-timeout-ms", limit);
        }
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let response = sender.send_request(request.header(CONTENT_TYPE, STREAM_CONTENT_TYPE).body(body)?).await?;
        Ok(Self { body: response.into_body(), frames: Decoder::new(MAX_RESPONSE), _connection })
    }

    async fn read(&mut self) -> Result<Heard, Fault> {
        loop {
            match self.frames.next_frame()? {
                Some(Frame::Message(json)) => match serde_json::from_slice::<EventResponse>(&json)?.event {
                    Event::Data(Output::Stdout(bytes) | Output::Stderr(bytes) | Output::Pty(bytes)) => {
                        return Ok(Heard::Output(bytes));
                    }
                    Event::End(end) => return Ok(Heard::End(end)),
                    Event::Start { .. } | Event::Keepalive(_) => {}
                },
                Some(Frame::End(error)) => error.map_or(Ok(()), Err)?,
                None => {
                    let piece = self.body.frame().await.ok_or("it did not end")?;
                    self.frames.push(&piece?.into_data().unwrap_or_default());
                }
            }
        }
    }
}

fn blame_envd(fault: Fault) -> Error {
    Error::Envd(printable(&fault.to_string(), MAX_REASON))
}

//! Running one of the runner's own commands in a guest, as an SDK would.

use std::collections::BTreeMap;

use bytes::Bytes;
use hotbed_protocol::envd::{
    STREAM_CONTENT_TYPE,
    frame::{self, Decoder, Frame},
    process::{Config, Event, EventResponse, Pty, StartRequest},
};
use http::header::{CONTENT_TYPE, HOST};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, MAX_REASON, printable};

/// How much is read in all, with the headers and the framing. These commands print a few lines.
const MAX_RESPONSE: usize = 1 << 20;

/// Runs bash to its end, for as long as the caller waits. It must succeed.
pub(super) async fn bash(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    arguments: &[&str],
    pty: Option<Pty>,
    mut on_output: impl FnMut() + Send,
) -> Result<(), Error> {
    let args = arguments.iter().map(ToString::to_string).collect();
    let process = Config { cmd: "/bin/bash".into(), args, envs: BTreeMap::new(), cwd: None };
    let body = Full::<Bytes>::new(frame::message(&StartRequest { process, pty, tag: None, stdin: Some(false) }));
    let (from_guest, to_guest) = tokio::io::split(stream);
    let stream = TokioIo::new(tokio::io::join(from_guest.take(MAX_RESPONSE as u64), to_guest));
    let exchange = async {
        let request = http::Request::post("/process.Process/Start").header(HOST, "envd");
        let request = request.header(CONTENT_TYPE, STREAM_CONTENT_TYPE).header("connect-timeout-ms", "86400000");
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let mut response = sender.send_request(request.body(body)?).await?;
        let (mut frames, mut outcome) = (Decoder::new(MAX_RESPONSE), Err("it did not end".into()));
        while let Some(piece) = response.frame().await {
            frames.push(&piece?.into_data().unwrap_or_default());
            while let Some(frame) = frames.next_frame()? {
                match frame {
                    Frame::Message(json) => match serde_json::from_slice::<EventResponse>(&json)?.event {
                        Event::Data(_) => on_output(),
                        Event::End(end) => outcome = if end.exit_code == 0 { Ok(()) } else { Err(end.status.into()) },
                        Event::Start { .. } | Event::Keepalive(_) => {}
                    },
                    Frame::End(error) => error.map_or(Ok(()), Err)?,
                }
            }
        }
        outcome
    };
    let outcome: Result<(), Box<dyn std::error::Error + Send + Sync>> = exchange.await;
    outcome.map_err(|error| {
        Error::Envd(format!("bash {arguments:?} failed: {}", printable(&error.to_string(), MAX_REASON)))
    })
}

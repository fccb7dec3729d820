//! The host's side of envd. Whatever comes from it is bounded in size and in time.

use std::{collections::BTreeMap, io, time::Duration};

use bytes::Bytes;
use hotbed_protocol::{
    envd::{
        STREAM_CONTENT_TYPE,
        frame::{self, Decoder, Frame},
        process::{Config, Event, EventResponse, Pty, Size, StartRequest},
    },
    guest::{CONTROL_PORT, ENVD_PORT, Identity, MAX_LINE, Reply, Request},
    random_bytes,
};
use http::header::{CONTENT_TYPE, HOST};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::Mutex,
};

use crate::{
    error::{Doing, Error, within},
    net::NetSlot,
};

const REPLY_LIMIT: Duration = Duration::from_secs(30);
const MAX_FRAME: usize = 1 << 20;

/// The message that starts a guest's next life, as of now.
pub(crate) fn adoption(identity: &Identity, rehearsal: bool) -> Request {
    Request::Adopt { identity: identity.clone(), now: jiff::Timestamp::now(), seed: random_bytes(), rehearsal }
}

/// The way into one guest.
pub(crate) struct Envd {
    slot: NetSlot,
    /// Empty during a call, so that a call which fails or is given up on takes its connection with it.
    control: Mutex<Option<BufReader<TcpStream>>>,
}

impl Envd {
    pub(crate) fn new(slot: NetSlot) -> Self {
        Self { slot, control: Mutex::default() }
    }

    pub(crate) fn slot(&self) -> &NetSlot {
        &self.slot
    }

    /// Waits, for as long as the caller does, until envd answers. Returns the version of its control channel.
    pub(crate) async fn wait_until_up(&self) -> Result<u32, Error> {
        loop {
            match self.exchange(&Request::Ping).await {
                Ok(Reply::Pong { version }) => return Ok(version),
                Ok(_) => return Err(Error::Envd("it answered a ping with something else".into())),
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }

    /// Gives a restored guest the time, fresh randomness and an identity.
    pub(crate) async fn adopt(&self, identity: &Identity, rehearsal: bool) -> Result<(), Error> {
        self.call(&adoption(identity, rehearsal)).await.map(drop)
    }

    pub(crate) async fn call(&self, request: &Request) -> Result<Reply, Error> {
        self.call_within(REPLY_LIMIT, request).await
    }

    pub(crate) async fn call_within(&self, limit: Duration, request: &Request) -> Result<Reply, Error> {
        match within(limit, "the answer of envd", self.exchange(request)).await? {
            Reply::Failed(reason) => Err(Error::Envd(reason.escape_debug().take(500).collect())),
            reply => Ok(reply),
        }
    }

    async fn exchange(&self, request: &Request) -> Result<Reply, Error> {
        let mut kept = self.control.lock().await;
        let exchange = async {
            let mut connection = match kept.take() {
                Some(connection) => connection,
                None => BufReader::new(self.slot.connect(CONTROL_PORT).await?),
            };
            let mut line = serde_json::to_vec(request)?;
            line.push(b'\n');
            connection.write_all(&line).await?;
            line.clear();
            (&mut connection).take(MAX_LINE as u64).read_until(b'\n', &mut line).await?;
            let reply =
                serde_json::from_slice(&line).map_err(|_| io::Error::other("its answer is cut short or malformed"))?;
            *kept = Some(connection);
            io::Result::Ok(reply)
        };
        exchange.await.doing("talk to envd")
    }

    /// Runs bash to its end as an SDK would, for as long as the caller waits. It must succeed.
    pub(crate) async fn run(&self, arguments: &[&str], on_output: impl FnMut() + Send) -> Result<(), Error> {
        self.start(arguments, None, on_output).await
    }

    /// Has an interactive shell on a terminal read one command.
    pub(crate) async fn use_terminal(&self) -> Result<(), Error> {
        let script = "TERM=xterm-256color LC_ALL=C.UTF-8 HISTFILE= exec bash -i -l <<< 'echo $TERM'";
        self.start(&["-c", script], Some(Pty { size: Size { cols: 80, rows: 24 } }), || ()).await
    }

    async fn start(
        &self,
        arguments: &[&str],
        pty: Option<Pty>,
        mut on_output: impl FnMut() + Send,
    ) -> Result<(), Error> {
        let args = arguments.iter().map(ToString::to_string).collect();
        let process = Config { cmd: "/bin/bash".into(), args, envs: BTreeMap::new(), cwd: None };
        let body = Full::<Bytes>::new(frame::message(&StartRequest { process, pty, tag: None, stdin: Some(false) }));
        let stream = self.slot.connect(ENVD_PORT).await.doing("connect to envd")?;
        let exchange = async {
            let request = http::Request::post("/process.Process/Start").header(HOST, "envd");
            let request = request.header(CONTENT_TYPE, STREAM_CONTENT_TYPE).header("connect-timeout-ms", "86400000");
            let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            let _connection = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(connection));
            let mut response = sender.send_request(request.body(body)?).await?;
            let (mut frames, mut outcome) = (Decoder::new(MAX_FRAME), Err("it did not end".into()));
            while let Some(piece) = response.frame().await {
                frames.push(&piece?.into_data().unwrap_or_default());
                while let Some(frame) = frames.next_frame()? {
                    match frame {
                        Frame::Message(json) => match serde_json::from_slice::<EventResponse>(&json)?.event {
                            Event::Data(_) => on_output(),
                            Event::End(end) => {
                                outcome = if end.exit_code == 0 { Ok(()) } else { Err(end.status.into()) }
                            }
                            Event::Start { .. } | Event::Keepalive(_) => {}
                        },
                        Frame::End(error) => error.map_or(Ok(()), Err)?,
                    }
                }
            }
            outcome
        };
        let outcome: Result<(), Box<dyn std::error::Error + Send + Sync>> = exchange.await;
        outcome.map_err(|error| Error::Envd(format!("bash {arguments:?} failed: {}", error.to_string().escape_debug())))
    }
}

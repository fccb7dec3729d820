//! Carries a request's body one way and its reply the other. Neither direction ever waits for the other, and neither
//! side is read while the other has a backlog.

use std::{
    future::poll_fn,
    io,
    pin::pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use pingora_http::ResponseHeader;
use tokio::time::{Instant, sleep_until, timeout};

use crate::{
    client::{Client, DRAIN_TIMEOUT},
    frames::Frames,
    headers::{self, Way},
    outlet::{Framing, Outlet},
    upstream::{Inlet, Part},
};

const BROKEN_STREAM: &str = "The sandbox cannot be reached: the stream from envd broke off";

/// Why an exchange did not end in a whole reply.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The client has left, or its body is malformed.
    Client(io::Error),
    /// The connection to the guest or the pool manager broke.
    Broke(io::Error),
    /// The reply is not one that can be passed on.
    Reply(&'static str),
    /// No reply began in time.
    Late(Duration),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Upload {
    Open,
    Ended,
    /// The other side takes no more. Its reply may still be whole.
    Refused,
}

pub(crate) struct Exchange {
    inlet: Inlet,
    outlet: Outlet,
    way: Way,
    /// How long the other side may keep the request waiting.
    patience: Option<Duration>,
    upload: Upload,
    upgraded: bool,
    /// Whether the whole reply has been read.
    answered: bool,
    /// Set once envd has begun a Connect stream.
    frames: Option<Frames>,
}

enum Event {
    Reply(Part),
    Request(Option<Bytes>),
    Sent,
    Refused,
    Silence,
}

impl Exchange {
    pub(crate) fn new((inlet, outlet): (Inlet, Outlet), has_body: bool, way: Way, patience: Option<Duration>) -> Self {
        let upload = if has_body { Upload::Open } else { Upload::Ended };
        Self { inlet, outlet, way, patience, upload, upgraded: false, answered: false, frames: None }
    }

    pub(crate) async fn run(&mut self, client: &mut Client) -> Result<(), Fault> {
        let mut timer = pin!(sleep_until(Instant::now()));
        loop {
            let is_uploaded = self.upload != Upload::Open && self.outlet.is_sent();
            let is_delivered = self.answered && client.outlet.is_sent();
            if is_uploaded && is_delivered {
                return Ok(());
            }
            let limit = if is_delivered && !self.upgraded {
                // A reply may come before the end of its request, which goes on for as long as it moves.
                Some(DRAIN_TIMEOUT)
            } else {
                self.patience.filter(|_| !client.replied && (self.upload != Upload::Open || !self.outlet.has_room()))
            };
            if let Some(limit) = limit {
                timer.as_mut().reset(Instant::now() + limit);
            }
            let reads_reply = !self.answered && client.outlet.has_room();
            let reads_request = self.upload == Upload::Open && self.outlet.has_room();
            // The end of a backlog matters only if it has held something up.
            let awaits = [self.answered || !self.outlet.has_room(), !reads_reply];
            let event = tokio::select! {
                biased;
                part = self.inlet.read(), if reads_reply => Event::Reply(part?),
                piece = client.session.read(reads_request), if reads_request || !self.answered => match piece {
                    Ok(piece) => Event::Request(piece),
                    Err(error) => return Err(self.abandon(io::Error::other(error)).await),
                },
                sent = poll_fn(|cx| poll_send([&mut self.outlet, &mut client.outlet], awaits, cx)) => sent?,
                () = &mut timer, if limit.is_some() => Event::Silence,
            };
            match event {
                Event::Reply(Part::Head(head, has_body)) => self.begin(client, head, has_body).await?,
                Event::Reply(Part::Body(piece, is_last)) => {
                    client.outlet.push(match &mut self.frames {
                        Some(frames) => frames.push(piece),
                        None => piece,
                    });
                    if is_last {
                        self.end(client, None)?;
                    }
                }
                Event::Reply(Part::Trailers(trailers)) => self.end(client, Some(*trailers))?,
                Event::Request(piece) => {
                    let is_last = piece.is_none() || client.session.is_body_done();
                    self.outlet.push(piece.unwrap_or_default());
                    if is_last {
                        self.outlet.end(None);
                        self.upload = Upload::Ended;
                    }
                }
                Event::Sent => {}
                Event::Silence if !self.answered => return Err(Fault::Late(limit.unwrap_or_default())),
                Event::Refused | Event::Silence => {
                    self.outlet = Outlet::Shut;
                    self.upload = Upload::Refused;
                }
            }
        }
    }

    async fn begin(&mut self, client: &mut Client, mut head: Box<ResponseHeader>, has_body: bool) -> Result<(), Fault> {
        headers::for_client(&mut head, &self.way).map_err(Fault::Reply)?;
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            self.upgraded = true;
            if let Outlet::H1(_, framing) = &mut self.outlet {
                *framing = Framing::Close;
                self.upload = Upload::Open;
            }
        }
        if has_body && self.way.is_envd && headers::is_connect_stream(&head) {
            self.frames = Some(Frames::default());
        }
        client.reply(head, has_body).await.map_err(|error| Fault::Client(io::Error::other(error)))?;
        self.answered = client.replied && !has_body;
        Ok(())
    }

    fn end(&mut self, client: &mut Client, trailers: Option<HeaderMap>) -> Result<(), Fault> {
        if let Some(frames) = &mut self.frames {
            client.outlet.push(frames.ending(BROKEN_STREAM).ok_or(Fault::Reply("it ends within a frame"))?);
        }
        client.outlet.end(trailers);
        self.answered = true;
        Ok(())
    }

    /// The client has gone. On an upgraded connection, what it sent before that still counts.
    async fn abandon(&mut self, error: io::Error) -> Fault {
        if self.upgraded {
            let _ = timeout(DRAIN_TIMEOUT, self.outlet.send()).await;
        }
        Fault::Client(error)
    }

    pub(crate) fn is_connect_stream(&self) -> bool {
        self.frames.is_some()
    }

    /// Passes on what has arrived of a reply that broke off. A Connect stream then gets an end that says why. Any other
    /// is cut, so that it cannot pass for whole.
    pub(crate) async fn break_off(self, client: &mut Client, why: Option<&str>) -> io::Result<()> {
        let Self { inlet, outlet, frames, .. } = self;
        drop((inlet, outlet));
        let Some(ending) = frames.and_then(|mut frames| frames.ending(why.unwrap_or(BROKEN_STREAM))) else {
            client.outlet.send().await?;
            return Err(io::ErrorKind::ConnectionAborted.into());
        };
        client.outlet.push(ending);
        client.outlet.end(None);
        client.outlet.send().await
    }

    /// After a whole reply: whether the connection can take another request.
    pub(crate) fn leaves_connection_usable(&mut self) -> bool {
        self.upload == Upload::Ended && !self.upgraded && self.inlet.keeps_alive()
    }
}

/// Sends both backlogs. Ready on a failure, or when one that is awaited has gone.
fn poll_send(outlets: [&mut Outlet; 2], awaits: [bool; 2], cx: &mut Context<'_>) -> Poll<Result<Event, Fault>> {
    let [upstream, client] = outlets;
    let had = [!upstream.is_sent(), !client.is_sent()];
    match (upstream.poll_send(cx), client.poll_send(cx)) {
        (_, Poll::Ready(Err(error))) => Poll::Ready(Err(Fault::Client(error))),
        (Poll::Ready(Err(_)), _) => Poll::Ready(Ok(Event::Refused)),
        (Poll::Ready(_), _) if had[0] && awaits[0] => Poll::Ready(Ok(Event::Sent)),
        (_, Poll::Ready(_)) if had[1] && awaits[1] => Poll::Ready(Ok(Event::Sent)),
        _ => Poll::Pending,
    }
}

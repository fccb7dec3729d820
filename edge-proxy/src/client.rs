//! One request of a client and the way back to it, in either version of HTTP.

use std::{
    future::pending,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use http::{
    HeaderValue, Method, StatusCode, Version,
    header::{CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING},
};
use pingora_core::protocols::http::{v1, v2};
use pingora_http::{RequestHeader, ResponseHeader};
use tokio::time::timeout;

use crate::{
    failure::Failure,
    measure::{self, Kind},
    outlet::{Framing, Outlet},
    wire::Wire,
};

/// How long a body that nobody wants is read and dropped. Closing on a client that is still sending resets the
/// connection, and the client then sees no reply.
pub(crate) const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// The other end of a connection.
pub(crate) struct Peer {
    /// Its IP address.
    pub(crate) address: HeaderValue,
    pub(crate) tls: bool,
}

impl Peer {
    pub(crate) fn scheme(&self) -> &'static str {
        if self.tls { "https" } else { "http" }
    }
}

pub(crate) enum Session {
    H1(Box<v1::server::HttpSession>),
    H2(Box<v2::server::HttpSession>),
}

pub(crate) struct Client {
    pub(crate) session: Session,
    pub(crate) outlet: Outlet,
    pub(crate) peer: Arc<Peer>,
    /// Whether a final head has been written.
    pub(crate) replied: bool,
    pub(crate) kind: Kind,
    pub(crate) asked_at: Instant,
}

impl Session {
    pub(crate) fn request(&self) -> &RequestHeader {
        match self {
            Self::H1(session) => session.req_header(),
            Self::H2(session) => session.req_header(),
        }
    }

    pub(crate) fn request_mut(&mut self) -> &mut RequestHeader {
        match self {
            Self::H1(session) => session.req_header_mut(),
            Self::H2(session) => session.req_header_mut(),
        }
    }

    pub(crate) fn is_body_done(&mut self) -> bool {
        match self {
            Self::H1(session) => session.is_body_done(),
            Self::H2(session) => session.is_body_done(),
        }
    }

    /// The next piece of the body or of an upgraded connection. With `wanted` false it only fails if the client
    /// leaves. It can be cancelled.
    pub(crate) async fn read(&mut self, wanted: bool) -> pingora_core::Result<Option<Bytes>> {
        let is_done = !wanted && self.is_body_done();
        match self {
            Self::H1(session) if wanted => session.read_body_bytes().await,
            Self::H2(session) if wanted => session.read_body_bytes().await,
            Self::H1(session) if is_done && !session.was_upgraded() => session.read_body_or_idle(true).await,
            // After the head, the outlet hears of a reset.
            Self::H2(session) if session.response_written().is_none() => session.read_body_or_idle(true).await,
            _ => pending().await,
        }
    }
}

impl Client {
    pub(crate) fn h1(mut session: Box<v1::server::HttpSession>, wire: Wire, peer: Arc<Peer>) -> Self {
        // envd answers a stream before its request has ended, and the connection is still good afterwards. But a
        // client that waits for leave to send its body may never send it.
        let may_withhold = session.req_header().headers.contains_key(EXPECT);
        session.set_close_on_response_before_downstream_finish(may_withhold);
        Self::new(Session::H1(session), Outlet::H1(wire, Framing::Length), peer)
    }

    pub(crate) fn h2(session: Box<v2::server::HttpSession>, peer: Arc<Peer>) -> Self {
        Self::new(Session::H2(session), Outlet::Shut, peer)
    }

    fn new(session: Session, outlet: Outlet, peer: Arc<Peer>) -> Self {
        Self { session, outlet, peer, replied: false, kind: Kind::Edge, asked_at: Instant::now() }
    }

    pub(crate) fn close_after_reply(&mut self) {
        if let Session::H1(session) = &mut self.session {
            session.set_server_keepalive(None);
        }
    }

    /// Queues a head that has no `Transfer-Encoding`. An interim one is dropped where it cannot be sent.
    pub(crate) async fn reply(&mut self, mut head: Box<ResponseHeader>, has_body: bool) -> pingora_core::Result<()> {
        let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
        let version = self.session.request().version;
        self.replied = is_upgrade || !head.status.is_informational();
        if self.replied {
            measure::replied(self.kind, head.status.as_u16(), self.asked_at);
            hotbed_observe::finish(&tracing::Span::current(), head.status);
        } else if version != Version::HTTP_11 {
            return Ok(());
        }
        match &mut self.session {
            Session::H1(session) => {
                let framing = if is_upgrade {
                    Framing::Close
                } else if !has_body || !self.replied || head.headers.contains_key(CONTENT_LENGTH) {
                    Framing::Length
                } else if version == Version::HTTP_11 {
                    head.insert_header(TRANSFER_ENCODING, "chunked")?;
                    Framing::Chunked
                } else {
                    Framing::Close
                };
                if let Outlet::H1(_, current) = &mut self.outlet {
                    *current = framing;
                }
                head.set_version(Version::HTTP_11);
                session.write_response_header(head).await
            }
            Session::H2(session) => {
                session.write_response_header(head, !has_body)?;
                self.outlet = session.take_response_body_writer().filter(|_| has_body).map_or(Outlet::Shut, Outlet::h2);
                Ok(())
            }
        }
    }

    /// Sends a whole reply of the edge's own.
    pub(crate) async fn send(&mut self, reply: pingora_core::Result<(ResponseHeader, Bytes)>) -> io::Result<()> {
        let (head, body) = reply.map_err(io::Error::other)?;
        let has_body = !body.is_empty() && self.session.request().method != Method::HEAD;
        self.reply(Box::new(head), has_body).await.map_err(io::Error::other)?;
        if has_body {
            self.outlet.push(body);
            self.outlet.end(None);
        }
        self.outlet.send().await
    }

    /// Follows a whole reply. If the connection takes another request, gives what has been read of it.
    pub(crate) async fn finish(mut self) -> io::Result<Option<BytesMut>> {
        if !self.session.is_body_done() {
            let drain = async {
                while self.session.read(true).await.map_err(io::Error::other)?.is_some() {}
                io::Result::Ok(())
            };
            timeout(DRAIN_TIMEOUT, drain).await??;
        }
        let Session::H1(session) = self.session else { return Ok(None) };
        match session.reuse().await.map_err(io::Error::other)? {
            Some(reusable) => Ok(Some(reusable.into_parts().1.unwrap_or_default())),
            None => timeout(DRAIN_TIMEOUT, self.outlet.send()).await?.map(|()| None),
        }
    }
}

/// Answers a connection on which no request could be read, and closes it.
pub(crate) async fn turn_away(mut wire: Wire, failure: &Failure) -> io::Result<()> {
    let (head, body) = failure.reply().map_err(io::Error::other)?;
    let mut session = Box::new(v1::server::HttpSession::new(Box::new(wire.clone())));
    session.write_response_header(Box::new(head)).await.map_err(io::Error::other)?;
    wire.push(body);
    wire.close();
    let close = async {
        wire.send().await?;
        tokio::io::copy(&mut wire, &mut tokio::io::sink()).await.map(drop)
    };
    timeout(DRAIN_TIMEOUT, close).await?
}

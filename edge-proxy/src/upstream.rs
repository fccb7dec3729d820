//! A connection to a guest's port or to the pool manager, in either version of HTTP.

use std::{
    io,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use h2::{
    RecvStream,
    client::{ResponseFuture, SendRequest},
};
use hotbed_protocol::route::FORWARD_PROTOCOL;
use http::{
    HeaderMap, HeaderValue, Request, StatusCode, Uri, Version,
    header::{CONTENT_LENGTH, CONTENT_TYPE, HOST, TE, TRANSFER_ENCODING, UPGRADE},
};
use pingora_core::{
    ErrorType,
    protocols::http::{HttpTask, v1::client::HttpSession},
};
use pingora_http::{RequestHeader, ResponseHeader};
use tokio::io::AsyncReadExt;

use crate::{
    exchange::Fault,
    outlet::{Framing, Outlet},
    socket::Socket,
    tls::GuestTls,
    wire::{MAX_HEAD, Transport, Wire},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// How much of an HTTP/2 reply may wait in the edge for a slow client.
const WINDOW: u32 = 512 << 10;
const PIECE: usize = 64 << 10;

/// What is spoken to a port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Dialect {
    H1,
    /// By prior knowledge.
    H2,
    Tls {
        offers_h2: bool,
    },
}

impl Dialect {
    /// Without TLS a server cannot be asked what it speaks, so only gRPC, which has no other way, gets HTTP/2.
    pub(crate) fn choose(request: &RequestHeader, tls: bool) -> Self {
        let is_h2 = request.version == Version::HTTP_2;
        let is_grpc = |kind: &HeaderValue| {
            kind.as_bytes().strip_prefix(b"application/grpc").is_some_and(|rest| !rest.starts_with(b"-web"))
        };
        match tls {
            true => Self::Tls { offers_h2: is_h2 },
            false if is_h2 && request.headers.get(CONTENT_TYPE).is_some_and(is_grpc) => Self::H2,
            false => Self::H1,
        }
    }
}

/// It carries one request at a time, also with HTTP/2, so that none waits for another.
pub(crate) enum Upstream {
    H1(Wire, Socket),
    H2 { sender: SendRequest<Bytes>, tls: bool },
}

/// Where a reply is read from.
pub(crate) enum Inlet {
    H1(Box<HttpSession>, Wire),
    H2Head(ResponseFuture),
    H2Body(RecvStream),
    /// Plain TCP, behind a head that is the edge's own.
    Raw(Option<Box<ResponseHeader>>, Wire, BytesMut),
}

pub(crate) enum Part {
    /// With whether anything follows it.
    Head(Box<ResponseHeader>, bool),
    /// With whether it is the last part.
    Body(Bytes, bool),
    Trailers(Box<HeaderMap>),
}

impl Upstream {
    pub(crate) fn plain(socket: Socket) -> Self {
        Self::H1(Wire::new(Box::new(socket.clone())), socket)
    }

    pub(crate) async fn open(socket: Socket, dialect: Dialect, tls: &GuestTls) -> io::Result<Self> {
        let handshake = async {
            match dialect {
                Dialect::H1 => Ok(Self::plain(socket)),
                Dialect::H2 => Self::h2(Box::new(socket), false).await,
                Dialect::Tls { offers_h2 } => match tls.connect(socket.clone(), offers_h2).await? {
                    stream if stream.get_ref().1.alpn_protocol() == Some(b"h2") => {
                        Self::h2(Box::new(stream), true).await
                    }
                    stream => Ok(Self::H1(Wire::new(Box::new(stream)), socket)),
                },
            }
        };
        tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await?
    }

    async fn h2(transport: Box<dyn Transport>, tls: bool) -> io::Result<Self> {
        let mut options = h2::client::Builder::new();
        options.enable_push(false).max_header_list_size(MAX_HEAD as u32);
        options.initial_window_size(WINDOW).initial_connection_window_size(WINDOW);
        let (sender, connection) = options.handshake(transport).await.map_err(io::Error::other)?;
        // It ends when the sender and its stream have been dropped.
        tokio::spawn(connection);
        Ok(Self::H2 { sender, tls })
    }

    /// For one that is idle.
    pub(crate) fn is_usable(&mut self) -> bool {
        match self {
            Self::H1(_, socket) => socket.is_quiet(),
            Self::H2 { sender, .. } => {
                matches!(sender.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Ok(())))
            }
        }
    }

    /// Like [`Self::is_usable`], for the thread that is about to use it.
    pub(crate) fn claim(&mut self) -> bool {
        if let Self::H1(_, socket) = self { socket.claim() } else { self.is_usable() }
    }

    /// Queues a head that is in HTTP/1.1's form, and has no `Transfer-Encoding`.
    pub(crate) async fn send(
        &mut self,
        mut head: Box<RequestHeader>,
        has_body: bool,
    ) -> Result<(Inlet, Outlet), Fault> {
        match self {
            Self::H1(wire, _) => {
                let mut framing = Framing::Length;
                if has_body && !head.headers.contains_key(CONTENT_LENGTH) {
                    head.insert_header(TRANSFER_ENCODING, "chunked").map_err(broke)?;
                    framing = Framing::Chunked;
                }
                let mut session = Box::new(HttpSession::new(Box::new(wire.clone())));
                session.write_request_header(head).await.map_err(broke)?;
                wire.limit_reads(Some(MAX_HEAD));
                Ok((Inlet::H1(session, wire.clone()), Outlet::H1(wire.clone(), framing)))
            }
            Self::H2 { sender, tls } => {
                let mut parts = http::request::Parts::from(*head);
                let host = parts.headers.remove(HOST).unwrap_or(HeaderValue::from_static("localhost"));
                let uri = Uri::builder().scheme(if *tls { "https" } else { "http" }).authority(host.as_bytes());
                let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
                parts.uri = uri.path_and_query(path).build().map_err(|error| Fault::Client(io::Error::other(error)))?;
                parts.version = Version::HTTP_2;
                parts.headers.insert(TE, HeaderValue::from_static("trailers"));
                let (reply, body) = sender.send_request(Request::from_parts(parts, ()), !has_body).map_err(broke)?;
                Ok((Inlet::H2Head(reply), if has_body { Outlet::h2(body) } else { Outlet::Shut }))
            }
        }
    }
}

/// Both ends of a connection on which a whole GET has been sent.
pub(crate) fn awaiting(wire: Wire) -> (Inlet, Outlet) {
    wire.limit_reads(Some(MAX_HEAD));
    (Inlet::H1(Box::new(HttpSession::new(Box::new(wire.clone()))), wire), Outlet::Shut)
}

/// Both ends of a connection that carries plain TCP.
pub(crate) fn raw(socket: Socket) -> pingora_core::Result<(Inlet, Outlet)> {
    let (wire, mut head) = (Wire::new(Box::new(socket)), ResponseHeader::build(StatusCode::SWITCHING_PROTOCOLS, None)?);
    head.insert_header(UPGRADE, FORWARD_PROTOCOL)?;
    Ok((Inlet::Raw(Some(Box::new(head)), wire.clone(), BytesMut::new()), Outlet::H1(wire, Framing::Close)))
}

impl Inlet {
    /// It can be cancelled.
    pub(crate) async fn read(&mut self) -> Result<Part, Fault> {
        match self {
            Self::H1(session, wire) => match session.read_response_task().await {
                Ok(HttpTask::Header(head, is_last)) => {
                    if head.status == StatusCode::SWITCHING_PROTOCOLS || !head.status.is_informational() {
                        wire.limit_reads(None);
                    }
                    Ok(Part::Head(head, !is_last))
                }
                Ok(HttpTask::Body(piece, is_last) | HttpTask::UpgradedBody(piece, is_last)) => {
                    Ok(Part::Body(piece.unwrap_or_default(), is_last))
                }
                Ok(HttpTask::Trailer(_) | HttpTask::Done) => Ok(Part::Body(Bytes::new(), true)),
                Err(_) if wire.is_at_limit() => Err(Fault::Reply("its head is over the limit of 64 KiB")),
                Err(error) if error.etype() == &ErrorType::InvalidHTTPHeader => {
                    Err(Fault::Reply("it is not HTTP/1, or its head has over 256 fields"))
                }
                Ok(HttpTask::Failed(error)) | Err(error) => Err(broke(error)),
            },
            Self::H2Head(reply) => {
                let (head, body) = reply.await.map_err(broke)?.into_parts();
                let has_body = !body.is_end_stream();
                *self = Self::H2Body(body);
                Ok(Part::Head(Box::new(head.into()), has_body))
            }
            Self::H2Body(body) => match body.data().await.transpose().map_err(broke)? {
                Some(piece) => {
                    body.flow_control().release_capacity(piece.len()).map_err(broke)?;
                    Ok(Part::Body(piece, body.is_end_stream()))
                }
                None => Ok(Part::Trailers(Box::new(body.trailers().await.map_err(broke)?.unwrap_or_default()))),
            },
            Self::Raw(head, wire, buffer) => {
                if let Some(head) = head.take() {
                    return Ok(Part::Head(head, true));
                }
                buffer.reserve(PIECE);
                let len = wire.read_buf(buffer).await.map_err(Fault::Broke)?;
                Ok(Part::Body(buffer.split().freeze(), len == 0))
            }
        }
    }

    /// After a whole reply: whether the server takes another request on the connection.
    pub(crate) fn keeps_alive(&mut self) -> bool {
        match self {
            Self::H1(session, _) => {
                session.respect_keepalive();
                session.will_keepalive()
            }
            Self::H2Body(_) => true,
            Self::H2Head(_) | Self::Raw(..) => false,
        }
    }
}

fn broke(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Fault {
    Fault::Broke(io::Error::other(error))
}

//! One client's connection: TLS, the choice of protocol, and its requests.

use std::{io, net::IpAddr, pin::pin, sync::Arc, time::Duration};

use bytes::BytesMut;
use http::HeaderValue;
use pingora_core::{
    ErrorType,
    protocols::{
        Digest,
        http::{
            v1,
            v2::{self, server::H2Accept},
        },
    },
};
use tokio::{
    io::AsyncReadExt,
    net::TcpStream,
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{
    client::{self, Client, DRAIN_TIMEOUT, Peer},
    express::{self, Outcome},
    failure::Failure,
    measure::Kind,
    proxy::Edge,
    wire::{Direct, MAX_HEAD, Transport, Wire},
};

/// The Python SDK keeps idle connections for 300 s, and does not repeat a request that dies on one.
pub(crate) const IDLE: Duration = Duration::from_secs(620);
/// How long a new connection has for its handshake, and then for its first request's head.
const OPENING: Duration = Duration::from_secs(60);
/// Each running command holds a stream.
const MAX_STREAMS: u32 = 1024;
/// Uploads that their guests do not read use up the connection's window, so it is that of many streams.
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 16 << 20;
/// Room for most heads.
const FIRST_READ: usize = 2048;
const H2_PREFACE: &[u8] = b"PRI * HTTP/2.0";
const TLS_HANDSHAKE: u8 = 0x16;

/// What all connections share.
pub(crate) struct Shared {
    pub(crate) edge: Edge,
    pub(crate) tls: Option<TlsAcceptor>,
    /// From then on, clients are asked to make their next request on a new connection.
    pub(crate) draining: CancellationToken,
    /// From then on, no request is waited for.
    pub(crate) stopping: CancellationToken,
}

enum Opened {
    /// With the bytes that were read to tell.
    H1(Box<dyn Transport>, BytesMut),
    H2(Box<dyn Transport>),
    /// Plain text on a port that speaks TLS.
    Unencrypted(TcpStream),
}

/// `socket` must not block.
pub(crate) async fn serve(socket: std::net::TcpStream, address: IpAddr, shared: Arc<Shared>) -> io::Result<()> {
    let address = HeaderValue::try_from(address.to_canonical().to_string()).map_err(io::Error::other)?;
    let peer = Arc::new(Peer { address, tls: shared.tls.is_some() });
    let opening = timeout(OPENING, open(TcpStream::from_std(socket)?, shared.tls.as_ref()));
    let Some(opened) = shared.stopping.run_until_cancelled(opening).await else { return Ok(()) };
    match opened?? {
        Opened::H1(transport, start) => serve_h1(Wire::new(transport), start, peer, &shared).await,
        Opened::H2(transport) => Box::pin(serve_h2(transport, peer, shared)).await,
        Opened::Unencrypted(socket) => {
            Box::pin(client::turn_away(
                Wire::new(Box::new(socket)),
                &Failure::new(400, "this port speaks TLS; use https://"),
            ))
            .await
        }
    }
}

async fn open(mut socket: TcpStream, tls: Option<&TlsAcceptor>) -> io::Result<Opened> {
    if let Some(tls) = tls {
        let mut first = [0];
        socket.peek(&mut first).await?;
        if first != [TLS_HANDSHAKE] {
            return Ok(Opened::Unencrypted(socket));
        }
        let stream = Box::new(Box::pin(tls.accept(socket)).await?);
        let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        return Ok(if is_h2 { Opened::H2(stream) } else { Opened::H1(stream, BytesMut::new()) });
    }
    let mut start = BytesMut::with_capacity(FIRST_READ);
    while start.len() < H2_PREFACE.len() && H2_PREFACE.starts_with(&start) {
        if socket.read_buf(&mut start).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    if start.starts_with(H2_PREFACE) {
        let (reader, writer) = socket.into_split();
        Ok(Opened::H2(Box::new(tokio::io::join(io::Cursor::new(start).chain(reader), writer))))
    } else if start[0] == TLS_HANDSHAKE {
        Err(io::Error::other("this port does not speak TLS"))
    } else {
        Ok(Opened::H1(Box::new(socket), start))
    }
}

/// While the edge drains, an idle connection stays open. Closing it could cross a request, which would be lost.
async fn serve_h1(mut wire: Wire, mut pending: BytesMut, peer: Arc<Peer>, shared: &Shared) -> io::Result<()> {
    // Tokens of its own, since asking one takes its lock.
    let (draining, stopping) = (shared.draining.child_token(), shared.stopping.child_token());
    let (mut timer, mut stopped) = (pin!(sleep(OPENING)), pin!(stopping.cancelled()));
    loop {
        if pending.is_empty() {
            pending.reserve(FIRST_READ);
            tokio::select! {
                biased;
                read = wire.read_buf(&mut pending) => if read? == 0 {
                    return Ok(());
                },
                () = &mut timer => return Ok(()),
                () = &mut stopped => return Ok(()),
            }
        }
        let (is_last, due) = (draining.is_cancelled(), timer.deadline());
        let sent = match express::answer(&shared.edge, &mut wire, &peer, &mut pending, is_last, timer.as_mut()).await? {
            Outcome::Answered(true) => {
                timer.as_mut().reset(Instant::now() + IDLE);
                continue;
            }
            Outcome::Answered(false) => {
                wire.close();
                return timeout(DRAIN_TIMEOUT, wire.send()).await?;
            }
            Outcome::Sent(sent, at) => Some((sent, at)),
            Outcome::Declined => None,
        };
        let usual = Box::pin(async {
            let reading = stopping.run_until_cancelled(timeout_at(due, read_head(&wire, pending)));
            let Some(Ok(read)) = reading.await else { return Ok(None) };
            let Some(mut session) = read? else { return Ok(None) };
            if is_last {
                session.set_server_keepalive(None);
            }
            let mut client = Client::h1(session, wire.clone(), peer.clone());
            match sent {
                Some((sent, at)) => {
                    (client.kind, client.asked_at) = (Kind::Port, at);
                    shared.edge.answer_sent(&mut client, *sent).await?;
                }
                None => shared.edge.answer(&mut client).await?,
            }
            client.finish().await
        });
        let Some(next) = usual.await? else { return Ok(()) };
        pending = next;
        timer.as_mut().reset(Instant::now() + IDLE);
    }
}

/// Reads a request that begins with `start`. `None` if there is none, or if it has been refused.
async fn read_head(wire: &Wire, start: BytesMut) -> io::Result<Option<Box<v1::server::HttpSession>>> {
    let mut session = Box::new(v1::server::HttpSession::new(Box::new(wire.clone())));
    // A terminal's input or a WebSocket may be silent for as long as it likes.
    session.set_read_timeout(None);
    session.set_pipelining_enabled(true);
    wire.limit_reads(Some(MAX_HEAD.saturating_sub(start.len())));
    session.set_pipelined_prefix(start);
    let read = session.read_request().await;
    let is_too_long = wire.is_at_limit();
    wire.limit_reads(None);
    let refusal = match read {
        Ok(Some(_)) => return Ok(Some(session)),
        Err(_) if is_too_long => Failure::new(431, format!("a request's head is limited to {MAX_HEAD} bytes")),
        Err(error) if error.etype() == &ErrorType::InvalidHTTPHeader => Failure::new(400, MALFORMED),
        Ok(None) | Err(_) => return Ok(None),
    };
    client::turn_away(wire.clone(), &refusal).await.map(|()| None)
}

const MALFORMED: &str = "the request's head is malformed, has over 256 fields, or its URL needs percent-encoding";

async fn serve_h2(transport: Box<dyn Transport>, peer: Arc<Peer>, shared: Arc<Shared>) -> io::Result<()> {
    let mut options = v2::server::H2Options::default();
    options.max_header_list_size(MAX_HEAD as u32).max_concurrent_streams(MAX_STREAMS);
    options.initial_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    let handshake = v2::server::handshake(Box::new(Direct(transport)), Some(options));
    let mut connection = timeout(OPENING, handshake).await?.map_err(io::Error::other)?;
    let (digest, mut streams) = (Arc::new(Digest::default()), JoinSet::new());
    let (mut draining, mut told) = (pin!(shared.draining.child_token().cancelled_owned()), false);
    loop {
        tokio::select! {
            biased;
            Some(_) = streams.join_next() => {}
            () = &mut draining, if !told => {
                connection.graceful_shutdown();
                told = true;
            }
            accepted = v2::server::HttpSession::from_h2_conn(&mut connection, digest.clone()) => {
                match accepted.map_err(io::Error::other)? {
                    None => return Ok(()),
                    // A stream that its client has reset no longer counts for the protocol, and may still be at work.
                    Some(H2Accept::Session(mut session)) if streams.len() >= 2 * MAX_STREAMS as usize => {
                        session.shutdown_with_reason(h2::Reason::REFUSED_STREAM);
                    }
                    Some(H2Accept::Session(session)) => {
                        let (mut client, shared) = (Client::h2(Box::new(session), peer.clone()), shared.clone());
                        streams.spawn(async move {
                            match shared.edge.answer(&mut client).await {
                                Ok(()) => drop(client.finish().await),
                                Err(_) => client.outlet.abort(),
                            }
                        });
                    }
                    Some(H2Accept::Rejected) => {}
                }
            }
            () = sleep(IDLE), if streams.is_empty() => return Ok(()),
        }
    }
}

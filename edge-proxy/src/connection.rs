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
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::AsyncReadExt,
    net::TcpStream,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{
    client::{self, Client, Peer},
    failure::Failure,
    proxy::Edge,
    wire::{Direct, MAX_HEAD, Transport, Wire},
};

/// The Python SDK keeps idle connections for 300 s, and does not repeat a request that dies on one.
pub(crate) const IDLE: Duration = Duration::from_secs(620);
/// How long a new connection has for its handshake, and then for its first request's head.
const OPENING: Duration = Duration::from_secs(60);
/// Streams may be silent for ever, so only the kernel's probes find a client that has vanished.
const PROBES: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(120)).with_interval(Duration::from_secs(30)).with_retries(4);
/// Each running command holds a stream.
const MAX_STREAMS: u32 = 1024;
/// Uploads that their guests do not read use up the connection's window, so it is that of many streams.
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 16 << 20;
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

pub(crate) async fn serve(socket: std::net::TcpStream, address: IpAddr, shared: Arc<Shared>) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&PROBES)?;
    let address = HeaderValue::try_from(address.to_canonical().to_string()).map_err(io::Error::other)?;
    let peer = Arc::new(Peer { address, tls: shared.tls.is_some() });
    let opening = timeout(OPENING, Box::pin(open(TcpStream::from_std(socket)?, shared.tls.as_ref())));
    let Some(opened) = shared.stopping.run_until_cancelled(opening).await else { return Ok(()) };
    match opened?? {
        Opened::H1(transport, start) => serve_h1(Wire::new(transport), start, peer, &shared).await,
        Opened::H2(transport) => Box::pin(serve_h2(transport, peer, shared)).await,
        Opened::Unencrypted(socket) => {
            client::turn_away(Wire::new(Box::new(socket)), &Failure::new(400, "this port speaks TLS; use https://"))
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
        let stream = Box::new(tls.accept(socket).await?);
        let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        return Ok(if is_h2 { Opened::H2(stream) } else { Opened::H1(stream, BytesMut::new()) });
    }
    let mut start = BytesMut::with_capacity(4096);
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
async fn serve_h1(wire: Wire, mut start: BytesMut, peer: Arc<Peer>, shared: &Shared) -> io::Result<()> {
    // Tokens of its own, since asking one takes its lock.
    let (draining, stopping) = (shared.draining.child_token(), shared.stopping.child_token());
    let (mut patience, mut stopping) = (pin!(sleep(OPENING)), pin!(stopping.cancelled_owned()));
    loop {
        let mut session = Box::new(v1::server::HttpSession::new(Box::new(wire.clone())));
        // A terminal's input or a WebSocket may be silent for as long as it likes.
        session.set_read_timeout(None);
        session.set_pipelining_enabled(true);
        wire.limit_reads(Some(MAX_HEAD.saturating_sub(start.len())));
        session.set_pipelined_prefix(start);
        let read = tokio::select! {
            biased;
            read = session.read_request() => read,
            () = &mut patience => return Ok(()),
            () = &mut stopping => return Ok(()),
        };
        let refusal = match read {
            Ok(Some(_)) => None,
            Err(_) if wire.is_at_limit() => Some((431, format!("a request's head is limited to {MAX_HEAD} bytes"))),
            Err(error) if error.etype() == &ErrorType::InvalidHTTPHeader => Some((400, MALFORMED.into())),
            Ok(None) | Err(_) => return Ok(()),
        };
        wire.limit_reads(None);
        if let Some((status, message)) = refusal {
            return client::turn_away(wire, &Failure::new(status, message)).await;
        }
        if draining.is_cancelled() {
            session.set_server_keepalive(None);
        }
        let mut client = Client::h1(session, wire.clone(), peer.clone());
        shared.edge.answer(&mut client).await?;
        match client.finish().await? {
            Some(next) => start = next,
            None => return Ok(()),
        }
        patience.as_mut().reset(Instant::now() + IDLE);
    }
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

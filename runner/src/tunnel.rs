//! Carrying a connection from the edge to a port of a guest.

pub(crate) mod carrier;
pub(crate) mod lend;

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
    pin::pin,
    time::Duration,
};

use axum::{
    extract::Request,
    http::{
        StatusCode,
        header::{CONNECTION, UPGRADE},
    },
    response::{IntoResponse, Response},
};
use futures_util::future::select;
use hotbed_protocol::{
    Error, ErrorKind,
    guest::{ENVD_PORT, RELAY_PORT},
    route::{RELAY_FULL, RELAY_OPEN, TUNNEL_PROTOCOL, is_envds},
};
use hyper_util::rt::TokioIo;
use rustix::net::{
    Shutdown, shutdown,
    sockopt::{set_socket_linger, set_socket_recv_buffer_size},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
};
use tokio_util::sync::CancellationToken;

use crate::{
    net::NetSlot,
    sandbox::{Guest, Handle, MAX_TUNNELS},
};

const BUFFER: usize = 64 << 10;
/// The most of envd's output that the host acknowledges ahead of its reader. An edge keeps all of it at a cut.
const ENVD_WINDOW: libc::c_int = 512 << 10;
const CONNECT_LIMIT: Duration = Duration::from_secs(30);
/// How long the edge gets, once the tunnel is cut, to take what the guest had sent by then.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// A server that was started a moment ago may not listen yet.
const RETRIES: [Duration; 3] = [Duration::from_millis(50), Duration::from_millis(150), Duration::from_millis(300)];

/// A connection to a port of a guest.
struct Tunnel {
    inside: TcpStream,
    cut: CancellationToken,
    left: CancellationToken,
    permit: OwnedSemaphorePermit,
}

impl Tunnel {
    /// `localhost` says whether a server on the guest's loopback may answer.
    async fn open(sandbox: &Handle, port: u16, localhost: bool) -> Result<Self, Error> {
        let guest = sandbox.guest().await?;
        let permit = admit(&guest)?;
        let connected = tokio::time::timeout(CONNECT_LIMIT, connect(guest.envd.slot(), port, localhost));
        let (kind, message) = match sandbox.unless_cut(&guest, connected).await? {
            Ok(Ok(inside)) => return Ok(Self { inside, cut: guest.cut.clone(), left: guest.left.clone(), permit }),
            Ok(Err(error)) if is_refused(&error) => (ErrorKind::PortClosed, format!("nothing listens on port {port}")),
            Ok(Err(error)) if error.kind() == io::ErrorKind::QuotaExceeded => {
                (ErrorKind::Full, "the sandbox has reached its limit of connections to its loopback".into())
            }
            Ok(Err(error)) => (ErrorKind::Unavailable, format!("cannot reach port {port}: {error}")),
            Err(_) => (ErrorKind::Unavailable, format!("the guest does not answer on port {port}")),
        };
        Err(Error::new(kind, message))
    }

    /// Takes over a connection that an earlier runner made, unless the sandbox has had another VM since.
    async fn adopt(sandbox: &Handle, inside: TcpStream) -> Result<Self, Error> {
        let guest = sandbox.guest().await?;
        if !guest.envd.slot().has_socket(&inside).unwrap_or(false) {
            return Err(Error::new(ErrorKind::PortClosed, "the connection leads to an earlier VM"));
        }
        Ok(Self { inside, cut: guest.cut.clone(), left: guest.left.clone(), permit: admit(&guest)? })
    }
}

fn admit(guest: &Guest) -> Result<OwnedSemaphorePermit, Error> {
    let full =
        |_| Error::new(ErrorKind::Full, format!("the sandbox has {MAX_TUNNELS} connections, which is the limit"));
    guest.tunnels.clone().try_acquire_owned().map_err(full)
}

/// Connects to the port, and answers `request` so that its connection becomes the other end.
pub(crate) async fn open(sandbox: &Handle, port: u16, localhost: bool, request: Request) -> Result<Response, Error> {
    if request.headers().get(UPGRADE).is_none_or(|protocol| protocol != TUNNEL_PROTOCOL) {
        return Err(Error::new(ErrorKind::Invalid, format!("this route needs Upgrade: {TUNNEL_PROTOCOL}")));
    }
    let Tunnel { inside, cut, left, permit } = Tunnel::open(sandbox, port, localhost).await?;
    tokio::spawn(async move {
        let _permit = permit;
        if let Ok(outside) = hyper::upgrade::on(request).await {
            // Either side may go away at any time, which the other then sees.
            let _ = carry(TokioIo::new(outside), inside, select(pin!(cut.cancelled()), pin!(left.cancelled()))).await;
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, TUNNEL_PROTOCOL)]).into_response())
}

async fn carry(outside: impl AsyncRead + AsyncWrite, mut inside: TcpStream, cut: impl Future) -> io::Result<()> {
    let socket = inside.as_fd().try_clone_to_owned()?;
    let ((from_edge, to_edge), (from_guest, to_guest)) = (tokio::io::split(outside), inside.split());
    let mut outward = pin!(copy(from_guest, to_edge));
    let mut drained = false;
    let both = async {
        let outward = async { outward.as_mut().await.inspect(|()| drained = true) };
        tokio::try_join!(copy(from_edge, to_guest), outward)
    };
    let outcome = tokio::select! { outcome = both => Some(outcome), _ = cut => None };
    match outcome {
        // Both sides ended in good order, so what is still on its way to the guest must arrive.
        Some(outcome) => outcome.and_then(|_| Ok(set_socket_linger(&socket, None)?)),
        None if drained => Ok(()),
        // The guest takes whatever the host has acknowledged as delivered. This makes the copy end after that.
        None => {
            shutdown(&socket, Shutdown::Read)?;
            tokio::time::timeout(DRAIN_LIMIT, outward).await?
        }
    }
}

async fn copy(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, from), &mut to).await?;
    to.shutdown().await
}

pub(crate) async fn connect(slot: &NetSlot, port: u16, localhost: bool) -> io::Result<TcpStream> {
    if is_envds(port) && port != ENVD_PORT {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let mut pauses = RETRIES.into_iter();
    loop {
        let outcome = match slot.connect(port).await {
            // A user's server must never stand in for envd.
            Err(error) if is_refused(&error) && localhost && port != ENVD_PORT => relay(slot, port).await,
            outcome => outcome,
        };
        match (outcome, pauses.next()) {
            (Err(error), Some(pause)) if is_refused(&error) => tokio::time::sleep(pause).await,
            (Ok(envd), _) if port == ENVD_PORT => return limit_window(&envd).map(|()| envd),
            (outcome, _) => return outcome,
        }
    }
}

fn limit_window(socket: &TcpStream) -> io::Result<()> {
    // The kernel doubles it, and no longer widens the window by itself.
    set_socket_recv_buffer_size(socket, ENVD_WINDOW as usize / 2)?;
    let window = ENVD_WINDOW;
    let (pointer, len) = ((&raw const window).cast(), size_of_val(&window) as libc::socklen_t);
    // SAFETY: the pointer and the length describe `window`, which outlives the call.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, pointer, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

async fn relay(slot: &NetSlot, port: u16) -> io::Result<TcpStream> {
    let mut envd = slot.connect(RELAY_PORT).await?;
    envd.write_u16(port).await?;
    match envd.read_u8().await? {
        RELAY_OPEN => Ok(envd),
        RELAY_FULL => Err(io::ErrorKind::QuotaExceeded.into()),
        _ => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}

fn is_refused(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionRefused
}

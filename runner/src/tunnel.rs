//! Carrying a connection from the edge to a port of a guest.

use std::{io, os::fd::AsFd, pin::pin, time::Duration};

use axum::{
    extract::Request,
    http::{
        StatusCode,
        header::{CONNECTION, UPGRADE},
    },
    response::{IntoResponse, Response},
};
use hotbed_protocol::{Error, ErrorKind, guest::CONTROL_PORT, route::TUNNEL_PROTOCOL};
use hyper_util::rt::TokioIo;
use rustix::net::{Shutdown, shutdown, sockopt::set_socket_linger};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpStream,
};
use tokio_util::sync::CancellationToken;

use crate::{
    net::NetSlot,
    sandbox::{Handle, MAX_TUNNELS},
};

const BUFFER: usize = 64 << 10;
const CONNECT_LIMIT: Duration = Duration::from_secs(30);
/// How long the edge gets, once the tunnel is cut, to take what the guest had sent by then.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// A server that was started a moment ago may not listen yet.
const RETRIES: [Duration; 3] = [Duration::from_millis(50), Duration::from_millis(150), Duration::from_millis(300)];

/// Connects to the port, and answers `request` so that its connection becomes the other end.
pub(crate) async fn open(sandbox: &Handle, port: u16, request: Request) -> Result<Response, Error> {
    if request.headers().get(UPGRADE).is_none_or(|protocol| protocol != TUNNEL_PROTOCOL) {
        return Err(Error::new(ErrorKind::Invalid, format!("this route needs Upgrade: {TUNNEL_PROTOCOL}")));
    }
    let guest = sandbox.guest().await?;
    let full =
        |_| Error::new(ErrorKind::Full, format!("the sandbox has {MAX_TUNNELS} connections, which is the limit"));
    let permit = guest.tunnels.clone().try_acquire_owned().map_err(full)?;
    let connected = tokio::time::timeout(CONNECT_LIMIT, connect(guest.envd.slot(), port));
    let inside = match sandbox.unless_cut(&guest, connected).await? {
        Ok(Ok(stream)) => stream,
        Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
            return Err(Error::new(ErrorKind::PortClosed, format!("nothing listens on port {port}")));
        }
        Ok(Err(error)) => return Err(Error::new(ErrorKind::Unavailable, format!("cannot reach port {port}: {error}"))),
        Err(_) => return Err(Error::new(ErrorKind::Unavailable, format!("the guest does not answer on port {port}"))),
    };
    let cut = guest.cut.clone();
    tokio::spawn(async move {
        let _permit = permit;
        if let Ok(outside) = hyper::upgrade::on(request).await {
            // Either side may go away at any time, which the other then sees.
            let _ = carry(TokioIo::new(outside), inside, cut).await;
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, TUNNEL_PROTOCOL)]).into_response())
}

async fn carry(outside: impl AsyncRead + AsyncWrite, mut inside: TcpStream, cut: CancellationToken) -> io::Result<()> {
    let socket = inside.as_fd().try_clone_to_owned()?;
    let ((from_edge, to_edge), (from_guest, to_guest)) = (tokio::io::split(outside), inside.split());
    let mut outward = pin!(copy(from_guest, to_edge));
    let mut drained = false;
    let both = async {
        let outward = async { outward.as_mut().await.inspect(|()| drained = true) };
        tokio::try_join!(copy(from_edge, to_guest), outward)
    };
    match cut.run_until_cancelled(both).await {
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

async fn connect(slot: &NetSlot, port: u16) -> io::Result<TcpStream> {
    if port == CONTROL_PORT {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let mut pauses = RETRIES.into_iter();
    loop {
        match (slot.connect(port).await, pauses.next()) {
            (Err(error), Some(pause)) if error.kind() == io::ErrorKind::ConnectionRefused => {
                tokio::time::sleep(pause).await
            }
            (outcome, _) => return outcome,
        }
    }
}

//! Carrying a connection from the edge to a port of a guest.

use std::{io, time::Duration};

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
use tokio::net::TcpStream;

use crate::{
    net::NetSlot,
    sandbox::{Handle, MAX_TUNNELS},
};

const BUFFER: usize = 64 << 10;
const CONNECT_LIMIT: Duration = Duration::from_secs(30);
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
    let mut inside = match tokio::time::timeout(CONNECT_LIMIT, connect(guest.envd.slot(), port)).await {
        Ok(Ok(stream)) => stream,
        Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
            return Err(Error::new(ErrorKind::PortClosed, format!("nothing listens on port {port}")));
        }
        Ok(Err(error)) => return Err(Error::new(ErrorKind::Unavailable, format!("cannot reach port {port}: {error}"))),
        Err(_) => return Err(Error::new(ErrorKind::Unavailable, format!("the guest does not answer on port {port}"))),
    };
    let carry = async move {
        let _permit = permit;
        let mut outside = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
        tokio::io::copy_bidirectional_with_sizes(&mut outside, &mut inside, BUFFER, BUFFER).await.ok()?;
        // Both sides ended in good order, so what is still on its way to the guest must arrive.
        rustix::net::sockopt::set_socket_linger(&inside, None).ok()
    };
    tokio::spawn(sandbox.gone.clone().run_until_cancelled_owned(carry));
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, TUNNEL_PROTOCOL)]).into_response())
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

//! Passes the host's connections on to servers that listen only on the guest's loopback.
//!
//! A relayed connection is a client's: it stands still during a freeze, and a new life drops it.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::{Arc, Weak},
    time::Duration,
};

use hotbed_protocol::route::{RELAY_CLOSED, RELAY_FULL, RELAY_OPEN, is_envds};
use rustix::net::sockopt::set_socket_linger;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};

use crate::{connections::HostListener, guest::Guest};

const MAX_RELAYED: usize = 1024;
/// For each direction of each connection.
const BUFFER: usize = 16 << 10;
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Counts the relayed connections, each of which holds a weak reference to it.
pub(crate) struct Relay;

impl Relay {
    pub(crate) fn len(self: &Arc<Self>) -> usize {
        Arc::weak_count(self)
    }

    pub(crate) async fn serve(self: Arc<Self>, listener: HostListener, guest: Arc<Guest>) {
        loop {
            let (host, counted) = (listener.accept().await, Arc::downgrade(&self));
            // A connection that fails has nobody left to tell.
            guest.clients.spawn(async move { drop(relay(host, counted).await) });
        }
    }
}

async fn relay(mut host: TcpStream, counted: Weak<Relay>) -> io::Result<()> {
    let port = host.read_u16().await?;
    if counted.weak_count() > MAX_RELAYED {
        return host.write_u8(RELAY_FULL).await;
    }
    let Some(mut server) = connect(port).await else { return host.write_u8(RELAY_CLOSED).await };
    server.set_nodelay(true)?;
    // Until both sides have ended in good order, dropping them resets them, so that nothing cut short looks whole.
    let linger = |sockets: [&TcpStream; 2], time| sockets.into_iter().try_for_each(|it| set_socket_linger(it, time));
    linger([&host, &server], Some(Duration::ZERO))?;
    host.write_u8(RELAY_OPEN).await?;
    let (mut from_host, mut to_host) = host.split();
    let (mut from_server, mut to_server) = server.split();
    let inward = async {
        // A server may answer and close without reading all. The host must still get that answer.
        match copy(&mut from_host, &mut to_server).await {
            Err(Side::Writer) => Ok(()),
            other => other,
        }
    };
    let outward = copy(&mut from_server, &mut to_host);
    match tokio::try_join!(inward, outward) {
        Ok(_) => Ok(linger([&host, &server], None)?),
        Err(_) => Ok(()),
    }
}

enum Side {
    Reader,
    Writer,
}

async fn copy(from: &mut (impl AsyncRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> Result<(), Side> {
    let mut buffer = Vec::with_capacity(BUFFER);
    while from.read_buf(&mut buffer).await.map_err(|_| Side::Reader)? > 0 {
        to.write_all(&buffer).await.map_err(|_| Side::Writer)?;
        buffer.clear();
    }
    to.shutdown().await.map_err(|_| Side::Writer)
}

async fn connect(port: u16) -> Option<TcpStream> {
    if is_envds(port) {
        return None;
    }
    for address in LOOPBACK {
        // With nobody listening, a socket that happens to get the same port connects to itself.
        if let Ok(server) = TcpStream::connect((address, port)).await
            && server.local_addr().is_ok_and(|local| local.port() != port)
        {
            return Some(server);
        }
    }
    None
}

//! Accepts other roles' connections.

use std::{future::pending, io, net::SocketAddr, time::Duration};

use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use crate::{Link, OPEN_TIMEOUT, Stream, TUNNEL_MARK, watch};

/// The most handshakes at a time. More connections wait to be accepted.
const MAX_HANDSHAKES: usize = 1024;
/// The pause after a failed accept, which is most often a lack of descriptors.
const BACKOFF: Duration = Duration::from_millis(100);
/// The first byte of a TLS handshake, which begins no HTTP request.
const HANDSHAKE: u8 = 0x16;

/// Gives the connections of members. If its link encrypts, only this host may do without.
#[derive(Debug)]
pub struct Listener {
    socket: TcpListener,
    link: Link,
    handshakes: JoinSet<Option<(Stream, SocketAddr)>>,
    tunnels: Option<mpsc::Sender<TcpStream>>,
}

/// Gives the connections that it is sent.
#[derive(Debug)]
pub struct Queue(pub mpsc::UnboundedReceiver<Stream>);

impl Listener {
    /// Serves on `socket`.
    pub fn new(socket: TcpListener, link: Link) -> Self {
        Self { socket, link, handshakes: JoinSet::new(), tunnels: None }
    }

    /// Gives the connections of [`Link::open_tunnel`] from now on. Their peers have proved nothing yet.
    pub fn divert_tunnels(&mut self) -> mpsc::Receiver<TcpStream> {
        let (sender, tunnels) = mpsc::channel(1);
        self.tunnels = Some(sender);
        tunnels
    }

    /// It can be cancelled.
    pub async fn next(&mut self) -> (Stream, SocketAddr) {
        loop {
            let accepted = tokio::select! {
                Some(done) = self.handshakes.join_next() => match done {
                    Ok(Some(member)) => return member,
                    _ => continue,
                },
                accepted = self.socket.accept(), if self.handshakes.len() < MAX_HANDSHAKES => accepted,
            };
            match (accepted, &self.link.0) {
                (Err(error), _) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(BACKOFF).await;
                }
                (Ok((socket, peer)), None) => {
                    // It fails only on a connection that is already broken.
                    let _ = socket.set_nodelay(true);
                    return (Box::new(socket), peer);
                }
                (Ok((socket, peer)), Some(identity)) => {
                    let greeting = timeout(
                        OPEN_TIMEOUT,
                        greet(socket, peer, identity.server.clone().into(), self.tunnels.clone()),
                    );
                    self.handshakes.spawn(async move {
                        let stream = greeting.await.map_err(io::Error::from).flatten();
                        Some((stream.inspect_err(|error| tracing::debug!("{peer} is refused: {error}")).ok()??, peer))
                    });
                }
            }
        }
    }
}

/// Gives nothing for a tunnel.
async fn greet(
    mut socket: TcpStream,
    peer: SocketAddr,
    acceptor: TlsAcceptor,
    tunnels: Option<mpsc::Sender<TcpStream>>,
) -> io::Result<Option<Stream>> {
    watch(&socket)?;
    let mut first = [0];
    socket.peek(&mut first).await?;
    if let Some(tunnels) = tunnels.filter(|_| first == [TUNNEL_MARK]) {
        socket.read_u8().await?;
        return tunnels.send(socket).await.map(|()| None).map_err(io::Error::other);
    }
    let is_local = peer.ip().to_canonical().is_loopback() || peer.ip() == socket.local_addr()?.ip();
    Ok(Some(if first != [HANDSHAKE] && is_local { Box::new(socket) } else { Box::new(acceptor.accept(socket).await?) }))
}

impl axum::serve::Listener for Listener {
    type Io = Stream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Stream, SocketAddr) {
        self.next().await
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}

impl axum::serve::Listener for Queue {
    type Io = Stream;
    type Addr = ();

    async fn accept(&mut self) -> (Stream, ()) {
        match self.0.recv().await {
            Some(stream) => (stream, ()),
            None => pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}

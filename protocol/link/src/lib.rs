//! Connections between the roles. In a cluster they are TLS 1.3, and both ends prove that they have the cluster token.
//!
//! [`reach`] bounds the connections that a role opens to servers outside.

pub mod descriptors;
mod identity;
mod listener;
pub mod loan;
mod opened;
pub mod reach;
mod relay;
#[cfg(test)]
mod tests;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use hotbed_protocol::Secret;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use self::identity::Identity;
pub use self::{
    listener::{Listener, Queue},
    opened::Opened,
    relay::{Relay, splice, turn_away},
};

/// The shortest cluster token that encrypts. Whoever can connect may try guesses at it offline.
pub const MIN_TOKEN_LEN: usize = 32;
/// How long a connection may take to open, with its handshake.
const OPEN_TIMEOUT: Duration = Duration::from_secs(3);
const PROBE_AFTER: Duration = Duration::from_secs(5);
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const PROBES: u32 = 3;
/// How long a host may leave what it was sent unacknowledged.
const DEAF_AFTER: Duration = Duration::from_secs(12);

/// Comes before the handshake of a tunnel, so that a runner can pass the connection on unread.
const TUNNEL_MARK: u8 = 1;

/// A byte stream to another role.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Either kind of connection.
pub type Stream = Box<dyn Io>;

/// How this process talks to other roles. The default does not encrypt, and suits roles that share a host.
#[derive(Debug, Clone, Default)]
pub struct Link(Option<Arc<Identity>>);

impl Link {
    /// One that talks only to the holders of `cluster_token`.
    pub fn encrypted(cluster_token: &Secret) -> io::Result<Self> {
        if cluster_token.expose().len() < MIN_TOKEN_LEN {
            return Err(io::Error::other(format!(
                "a cluster needs a cluster_token of at least {MIN_TOKEN_LEN} characters; `openssl rand -hex 32` makes one"
            )));
        }
        Ok(Self(Some(Arc::new(Identity::of(cluster_token).map_err(io::Error::other)?))))
    }

    /// Whether it is that of a cluster.
    pub fn is_encrypted(&self) -> bool {
        self.0.is_some()
    }

    /// The start of the URLs of the role at `address`.
    pub fn origin(&self, address: SocketAddr) -> String {
        format!("{}://{address}", if self.is_encrypted() { "https" } else { "http" })
    }

    /// An HTTP client for those URLs.
    pub fn client(&self) -> reqwest::ClientBuilder {
        let client = reqwest::Client::builder().no_proxy().tls_built_in_root_certs(false).tcp_nodelay(true);
        let Some(identity) = &self.0 else { return client };
        client
            .use_preconfigured_tls(rustls::ClientConfig::clone(&identity.client))
            .connect_timeout(OPEN_TIMEOUT)
            .tcp_keepalive(PROBE_AFTER)
            .tcp_keepalive_interval(PROBE_INTERVAL)
            .tcp_keepalive_retries(PROBES)
            .tcp_user_timeout(DEAF_AFTER)
    }

    /// Opens a connection to the role at `address`.
    pub async fn open(&self, address: SocketAddr) -> io::Result<Opened> {
        let Some(identity) = &self.0 else {
            let socket = TcpStream::connect(address).await?;
            return socket.set_nodelay(true).map(|()| Opened::Plain(socket));
        };
        open_encrypted(identity, address, &[]).await
    }

    /// Opens a connection that the runner at `address` gives to a process which outlives it. It needs encryption.
    pub async fn open_tunnel(&self, address: SocketAddr) -> io::Result<Opened> {
        open_encrypted(self.identity()?, address, &[TUNNEL_MARK]).await
    }

    /// The other end of that, for a socket that a [`Listener`] has diverted.
    pub async fn accept_tunnel(&self, socket: TcpStream) -> io::Result<impl Io + use<>> {
        timeout(OPEN_TIMEOUT, TlsAcceptor::from(self.identity()?.server.clone()).accept(socket)).await?
    }

    fn identity(&self) -> io::Result<&Identity> {
        self.0.as_deref().ok_or_else(|| io::Error::other("this link does not encrypt"))
    }

    /// Opens a connection to a pool manager, which reads what it is sent. So one that does not counts as gone.
    pub async fn open_to_manager(&self, address: SocketAddr) -> io::Result<Stream> {
        Ok(match timeout(OPEN_TIMEOUT, self.open(address)).await?? {
            Opened::Plain(socket) => Box::new(socket),
            Opened::Encrypted(stream) => {
                SockRef::from(stream.get_ref().0).set_tcp_user_timeout(Some(DEAF_AFTER))?;
                stream
            }
        })
    }
}

async fn open_encrypted(identity: &Identity, address: SocketAddr, mark: &[u8]) -> io::Result<Opened> {
    let open = async {
        let mut socket = TcpStream::connect(address).await?;
        watch(&socket)?;
        socket.write_all(mark).await?;
        TlsConnector::from(identity.client.clone()).connect(ServerName::from(address.ip()), socket).await
    };
    Ok(Opened::Encrypted(Box::new(timeout(OPEN_TIMEOUT, open).await??)))
}

/// Has the kernel find out when the other host has gone.
fn watch(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let probes = TcpKeepalive::new().with_time(PROBE_AFTER).with_interval(PROBE_INTERVAL).with_retries(PROBES);
    SockRef::from(socket).set_tcp_keepalive(&probes)
}

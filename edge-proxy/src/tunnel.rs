//! Reaches a guest's port through its runner.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use hotbed_protocol::{
    Error, ErrorKind, Secret,
    route::{Route, TUNNEL_PROTOCOL},
};
use http::{
    Request, StatusCode,
    header::{AUTHORIZATION, CONNECTION, HOST, UPGRADE},
};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use pingora_core::{
    ErrorType,
    connectors::L4Connect,
    protocols::l4::{socket::SocketAddr, stream::Stream},
};
use tokio::net::TcpStream;

/// The runner waits for the guest to accept, and an emulated guest under load is slow to.
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REFUSAL_BYTES: usize = 64 << 10;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The way to one port of one placement of a sandbox.
#[derive(Debug)]
pub(crate) struct Tunnel {
    pub(crate) route: Arc<Route>,
    pub(crate) port: u16,
    pub(crate) cluster_token: Arc<Secret>,
}

impl Tunnel {
    /// Fails with the runner's own error if it refuses.
    pub(crate) async fn open(&self) -> Result<Stream, Error> {
        let opened = tokio::time::timeout(OPEN_TIMEOUT, self.handshake()).await;
        opened.unwrap_or_else(|late| Err(late.into())).unwrap_or_else(|error| {
            Err(Error::new(ErrorKind::Unavailable, format!("its runner did not answer ({error})")))
        })
    }

    async fn handshake(&self) -> Result<Result<Stream, Error>, BoxError> {
        let Route { sandbox, epoch, runner, .. } = &*self.route;
        let socket = TcpStream::connect(runner).await?;
        socket.set_nodelay(true)?;
        let request = Request::get(format!("/v1/sandboxes/{sandbox}/ports/{}?epoch={epoch}", self.port))
            .header(HOST, runner.to_string())
            .header(AUTHORIZATION, format!("Bearer {}", self.cluster_token.expose()))
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, TUNNEL_PROTOCOL)
            .body(Empty::<Bytes>::new())?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(request).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            let refusal = Limited::new(response.into_body(), MAX_REFUSAL_BYTES).collect().await?;
            return Ok(Err(serde_json::from_slice(&refusal.to_bytes())?));
        }
        let upgraded = hyper::upgrade::on(response).await?;
        let parts =
            upgraded.downcast::<TokioIo<TcpStream>>().map_err(|_| "the tunnel is not the socket that opened it")?;
        let mut stream = Stream::from(parts.io.into_inner());
        stream.rewind(&parts.read_buf);
        Ok(Ok(stream))
    }
}

#[async_trait]
impl L4Connect for Tunnel {
    async fn connect(&self, _runner: &SocketAddr) -> pingora_core::Result<Stream> {
        self.open().await.map_err(|error| pingora_core::Error::because(ErrorType::ConnectError, "tunnel", error))
    }
}

/// The error of [`Tunnel::open`] inside one that came back through Pingora. With it, nothing was sent to the guest.
pub(crate) fn refusal(error: &pingora_core::Error) -> Option<&Error> {
    error.root_cause().downcast_ref()
}

//! Reaches a guest's port through its runner.

use std::{io, net::SocketAddr, time::Duration};

use bytes::Bytes;
use hotbed_link::{Link, Opened};
use hotbed_protocol::{
    Error, ErrorKind, Secret,
    function::{GATE_PATH, PLAN_HEADER, Plan},
    route::{Loan, Route, TUNNEL_PROTOCOL, lender_name},
};
use http::{
    Request, StatusCode,
    header::{AUTHORIZATION, CONNECTION, HOST, UPGRADE},
};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{TcpStream, UnixStream},
};

use crate::{descriptors, socket::Socket};

/// The runner waits for the guest to accept, and an emulated guest under load is slow to.
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);
/// A gate needs no guest.
const GATE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REFUSAL_BYTES: usize = 64 << 10;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The way to runners.
pub(crate) struct Tunnels {
    pub(crate) cluster_token: Secret,
    pub(crate) link: Link,
    pub(crate) borrow_sockets: bool,
}

impl Tunnels {
    /// Fails with the runner's own error if it refuses. `localhost` says whether the guest's loopback may answer.
    pub(crate) async fn open(&self, route: &Route, port: u16, localhost: bool) -> Result<Socket, Error> {
        let open = async {
            // Only a runner in this network namespace has the name.
            match self.borrow_sockets.then(|| descriptors::connect(&lender_name(route.runner))) {
                Some(Ok(lender)) => self.borrow(UnixStream::from_std(lender)?, route, port, localhost).await,
                _ => {
                    let Route { sandbox, epoch, runner, .. } = route;
                    let path = format!("/v1/sandboxes/{sandbox}/ports/{port}?localhost={localhost}&epoch={epoch}");
                    self.upgrade(*runner, Request::get(path)).await
                }
            }
        };
        within(OPEN_TIMEOUT, open).await
    }

    /// Opens a connection on which a runner gives each request to an instance of a version.
    pub(crate) async fn gate(&self, runner: SocketAddr, plan: &Plan) -> Result<Socket, Error> {
        within(
            GATE_TIMEOUT,
            self.upgrade(runner, Request::get(GATE_PATH).header(PLAN_HEADER, serde_json::json!(plan).to_string())),
        )
        .await
    }

    async fn borrow(
        &self,
        mut lender: UnixStream,
        route: &Route,
        port: u16,
        localhost: bool,
    ) -> Result<Result<Socket, Error>, BoxError> {
        let (cluster_token, sandbox) = (self.cluster_token.clone(), route.sandbox.clone());
        let mut line = serde_json::to_vec(&Loan { cluster_token, sandbox, epoch: route.epoch, port, localhost })?;
        line.push(b'\n');
        lender.write_all(&line).await?;
        let (first, mut passed) = lender.async_io(Interest::READABLE, || descriptors::receive(&lender)).await?;
        if let Some(socket) = passed.pop() {
            return Ok(Ok(Socket::borrowed(TcpStream::from_std(socket.into())?, lender)));
        }
        let mut refusal = match first {
            Some(b'\n') => return Err("the edge is out of descriptors".into()),
            first => vec![first.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?],
        };
        lender.take(MAX_REFUSAL_BYTES as u64).read_to_end(&mut refusal).await?;
        Ok(Err(serde_json::from_slice(&refusal)?))
    }

    async fn upgrade(
        &self,
        runner: SocketAddr,
        request: http::request::Builder,
    ) -> Result<Result<Socket, Error>, BoxError> {
        let socket = self.link.open(runner).await?;
        let request = request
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
            upgraded.downcast::<TokioIo<Opened>>().map_err(|_| "the tunnel is not the socket that opened it")?;
        Ok(Ok(Socket::new(parts.io.into_inner(), parts.read_buf)))
    }
}

async fn within(
    limit: Duration,
    open: impl Future<Output = Result<Result<Socket, Error>, BoxError>>,
) -> Result<Socket, Error> {
    let opened = tokio::time::timeout(limit, Box::pin(open)).await;
    opened
        .unwrap_or_else(|late| Err(late.into()))
        .unwrap_or_else(|error| Err(Error::new(ErrorKind::Unavailable, format!("its runner did not answer ({error})"))))
}

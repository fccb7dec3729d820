//! Reaches a guest's port through its runner.

use std::{io, net::SocketAddr, time::Duration};

use bytes::Bytes;
use hotbed_link::{
    Link, Opened,
    loan::{Lender, borrow_through},
};
use hotbed_protocol::{
    Error, ErrorKind, Secret,
    function::{GATE_PATH, PLAN_HEADER, Plan},
    route::{Loan, Route, TUNNEL_PROTOCOL},
};
use http::{
    Request, StatusCode,
    header::{AUTHORIZATION, CONNECTION, HOST, UPGRADE},
};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;

use crate::socket::Socket;

/// The runner waits for the guest to accept, and an emulated guest under load is slow to.
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);
/// A node that has stopped reporting is still tried, since it may only be cut off from the pool manager.
const SILENT_TIMEOUT: Duration = Duration::from_secs(3);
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
            let (cluster_token, sandbox) = (self.cluster_token.clone(), route.sandbox.clone());
            let loan = Loan { cluster_token, sandbox, epoch: route.epoch, port, localhost, is_renewal: false };
            match self.borrow_sockets.then(|| Lender::connect(route.runner)) {
                Some(Ok(lender)) => {
                    Ok(lender.borrow(loan).await?.map(|(stream, lease)| Socket::borrowed(stream, lease)))
                }
                _ if self.link.is_encrypted() => {
                    let mut tunnel = self.link.open_tunnel(route.runner).await?;
                    Ok(borrow_through(&mut tunnel, &loan).await?.map(|()| Socket::new(tunnel, Bytes::new())))
                }
                _ => {
                    let Route { sandbox, epoch, runner, .. } = route;
                    let path = format!("/v1/sandboxes/{sandbox}/ports/{port}?localhost={localhost}&epoch={epoch}");
                    self.upgrade(*runner, Request::get(path)).await
                }
            }
        };
        within(if route.is_node_silent { SILENT_TIMEOUT } else { OPEN_TIMEOUT }, open).await
    }

    /// Opens a connection on which a runner gives each request to an instance of a version.
    pub(crate) async fn gate(&self, runner: SocketAddr, plan: &Plan) -> Result<Socket, Error> {
        within(
            GATE_TIMEOUT,
            self.upgrade(runner, Request::get(GATE_PATH).header(PLAN_HEADER, serde_json::json!(plan).to_string())),
        )
        .await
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
    let (kind, cause) = match tokio::time::timeout(limit, Box::pin(open)).await {
        Ok(Ok(outcome)) => return outcome,
        Ok(Err(error)) if is_restart(&*error) => (ErrorKind::Restarting, error),
        Ok(Err(error)) => (ErrorKind::Unavailable, error),
        Err(late) => (ErrorKind::Unavailable, late.into()),
    };
    Err(Error::new(kind, format!("its runner did not answer ({cause})")))
}

/// Whether the runner's host is there, and the runner is not.
fn is_restart(error: &(dyn std::error::Error + 'static)) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    let is_closed =
        |error: &io::Error| matches!(error.kind(), ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof);
    error.downcast_ref().is_some_and(is_closed)
        || error.downcast_ref::<hyper::Error>().is_some_and(|error| !error.is_parse() && !error.is_timeout())
}

//! Opening a connection to the pool manager or to a guest, which may have moved or may have to be woken.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use hotbed_protocol::{Error, ErrorKind, route::Route};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use super::{Edge, Guest};
use crate::{
    access::Pass,
    failure::{Failure, is_gone},
    socket::Socket,
    upstream::{Dialect, Upstream},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A sandbox may have to be looked up again, and then woken, before anything is sent.
const MAX_REROUTES: usize = 2;
/// How long a request waits for a runner that is restarting.
pub(super) const RESTART_TIMEOUT: Duration = Duration::from_secs(20);
pub(super) const RESTART_POLL: Duration = Duration::from_millis(50);

impl Edge {
    pub(super) async fn connect(&self, guest: Option<&mut Guest>, dialect: Dialect) -> Result<Upstream, Failure> {
        let Some(guest) = guest else {
            let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(self.pool_manager)).await;
            let stream = stream.ok().and_then(Result::ok).filter(|stream| stream.set_nodelay(true).is_ok());
            let stream = stream.ok_or_else(|| Failure::new(503, "the pool manager cannot be reached"))?;
            return Ok(Upstream::plain(Socket::new(stream, Bytes::new())));
        };
        let socket = self.reach(guest, !guest.route.ingress.hide_localhost).await?;
        Upstream::open(socket, dialect, &self.guest_tls).await.map_err(|error| {
            let protocol = if dialect == Dialect::H2 { "HTTP/2" } else { "TLS, which httpsPorts asks for," };
            guest.failure(502, format!("{protocol} failed on port {}: {error}", guest.port))
        })
    }

    /// Nothing is sent here, so it is safe to try again if the sandbox has moved or can be woken.
    pub(super) async fn reach(&self, guest: &mut Guest, localhost: bool) -> Result<Socket, Failure> {
        let mut reroutes = 0..MAX_REROUTES;
        loop {
            let refusal = match self.open_across_restart(guest, localhost).await {
                Ok(socket) => return Ok(socket),
                Err(refusal) => refusal,
            };
            if is_gone(&refusal) {
                self.routes.forget(&guest.route.sandbox);
            }
            let is_stale = is_gone(&refusal)
                || matches!(refusal.kind, ErrorKind::Unavailable | ErrorKind::Restarting | ErrorKind::Paused);
            let next =
                if is_stale && reroutes.next().is_some() { self.reroute(guest, refusal).await } else { Err(refusal) };
            guest.route = next.map_err(|error| Failure::reaching(&guest.route.sandbox, guest.port, &error))?;
        }
    }

    /// Waits for a runner that is restarting, unless the pool manager has stopped hearing from its node.
    async fn open_across_restart(&self, guest: &mut Guest, localhost: bool) -> Result<Socket, Error> {
        let deadline = Instant::now() + RESTART_TIMEOUT;
        loop {
            match self.tunnels.open(&guest.route, guest.port, localhost).await {
                Err(error)
                    if error.kind == ErrorKind::Restarting
                        && !guest.route.is_node_silent
                        && Instant::now() < deadline => {}
                outcome => return outcome,
            }
            sleep(RESTART_POLL).await;
            match self.routes.find(&guest.route.sandbox).await {
                Ok(route) => guest.route = route,
                Err(error) if is_gone(&error) => return Err(error),
                // On a single node, the pool manager restarts with the runner.
                Err(_) => {}
            }
        }
    }

    /// Where to try again after a runner has refused, if anywhere.
    async fn reroute(&self, guest: &Guest, refusal: Error) -> Result<Arc<Route>, Error> {
        let Guest { route, pass, .. } = guest;
        let is_paused = refusal.kind == ErrorKind::Paused;
        if is_paused && route.auto_resume && !matches!(pass, Some(Pass::Health)) {
            return self.routes.wake(&route.sandbox).await;
        }
        let fresh = match self.routes.refresh(&route.sandbox).await {
            Ok(fresh) if fresh.moving => return self.routes.wake(&route.sandbox).await,
            Err(_) if is_paused => return Err(refusal),
            fresh => fresh?,
        };
        if (fresh.epoch, fresh.runner) == (route.epoch, route.runner) { Err(refusal) } else { Ok(fresh) }
    }
}

//! What a client is told when its exchange fails.

use std::{io, time::Duration};

use hotbed_protocol::{ErrorKind, guest::ENVD_PORT, route::Route};
use tokio::time::timeout;

use super::{Edge, Guest};
use crate::{
    client::Client,
    exchange::{Exchange, Fault},
    failure::{Failure, STREAM_NOT_FOUND, STREAM_PAUSED, is_gone},
};

/// How long a broken request waits to learn whether its sandbox is gone.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

impl Edge {
    pub(super) async fn recover(
        &self,
        client: &mut Client,
        exchange: Exchange,
        fault: Fault,
        guest: Option<&Guest>,
    ) -> Result<io::Result<()>, Failure> {
        // The query may hold a signature.
        tracing::debug!("{} {}: {fault:?}", client.session.request().method, client.session.request().uri.path());
        match (fault, guest) {
            (Fault::Client(error), _) => {
                drop(exchange);
                if !client.replied {
                    client.close_after_reply();
                    client.send(Failure::new(400, "cannot read the request's body").reply()).await.ok();
                }
                Ok(Err(error))
            }
            (fault, _) if !client.replied => {
                drop(exchange);
                Err(self.explain(fault, guest).await)
            }
            (_, Some(guest)) if exchange.is_connect_stream() => {
                Ok(exchange.break_off(client, self.fate(&guest.route).await).await)
            }
            _ => Ok(exchange.break_off(client, None).await),
        }
    }

    /// What to tell a client that has had no reply yet.
    pub(super) async fn explain(&self, fault: Fault, guest: Option<&Guest>) -> Failure {
        match (fault, guest) {
            (Fault::Client(error), _) => Failure::new(400, format!("cannot pass the request on: {error}")),
            (_, None) => {
                Failure::new(502, "the connection to the pool manager broke; the call may or may not have run")
            }
            (Fault::Late(limit), Some(guest)) => {
                guest.failure(504, format!("port {} began no reply in {limit:?}", guest.port))
            }
            (Fault::Reply(problem), Some(guest)) => {
                guest.failure(502, format!("the reply from port {} cannot be passed on: {problem}", guest.port))
            }
            (Fault::Broke(_), Some(guest)) if self.fate(&guest.route).await.is_some() => {
                Failure::not_found(guest.route.sandbox.as_str())
            }
            (Fault::Broke(error), Some(guest)) => {
                tracing::debug!("port {} of {}: {error}", guest.port, guest.route.sandbox);
                guest.failure(502, "the connection to its port broke")
            }
        }
    }

    /// What to say if a connection broke because its sandbox has gone or paused. The runner knows first, and the pool
    /// manager if the runner is down.
    async fn fate(&self, route: &Route) -> Option<&'static str> {
        let probe = async {
            match self.tunnels.open(route, ENVD_PORT, false).await {
                Err(error) if is_gone(&error) => {
                    self.routes.forget(&route.sandbox);
                    let now = timeout(PROBE_TIMEOUT / 5, self.routes.refresh(&route.sandbox)).await;
                    let has_moved = matches!(now, Ok(Ok(now)) if now.epoch != route.epoch);
                    Some(if has_moved { STREAM_PAUSED } else { STREAM_NOT_FOUND })
                }
                Err(error) if error.kind == ErrorKind::Paused => Some(STREAM_PAUSED),
                _ => self
                    .routes
                    .refresh(&route.sandbox)
                    .await
                    .is_err_and(|error| is_gone(&error))
                    .then_some(STREAM_NOT_FOUND),
            }
        };
        timeout(PROBE_TIMEOUT, probe).await.ok().flatten()
    }
}

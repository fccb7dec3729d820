//! The phases of a request, as Pingora calls them.

use std::{
    hash::{BuildHasher, RandomState},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use hotbed_protocol::{
    Error, ErrorKind, Secret,
    envd::STREAM_CONTENT_TYPE,
    guest::{CONTROL_PORT, ENVD_PORT},
    route::Route,
};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use jiff::Timestamp;
use pingora_core::{ErrorSource, ErrorType, Result, modules::http::HttpModules, upstreams::peer::HttpPeer};
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::{FailToProxy, ProxyHttp, ProxyWarnLogContext, Session};

use crate::{
    access::{self, Pass},
    failure::{self, Failure, STREAM_NOT_FOUND, STREAM_PAUSED, is_gone},
    frames::Frames,
    routes::Routes,
    target::{self, Target},
    tunnel::{self, Tunnel},
};

/// The Python SDK keeps idle connections for 300 s, and does not repeat a request that dies on one.
const IDLE: Duration = Duration::from_secs(620);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the body of a refused request is read and dropped. Closing on a client that is still sending resets the
/// connection, and the client then sees no reply.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a broken request waits to learn whether its sandbox is gone.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const BROKE: &str = "the connection to its port broke";
const BROKEN_STREAM: &str = "The sandbox cannot be reached: the stream from envd broke off";

type ProxyError = pingora_core::Error;

pub(crate) struct Edge {
    pool_manager: SocketAddr,
    cluster_token: Arc<Secret>,
    routes: Routes,
    /// Keyed, so that nobody can work out two tunnels that would share a pool.
    pool_keys: RandomState,
}

/// A request's state.
#[derive(Default)]
pub(crate) struct Context {
    /// Without it, the request is for the pool manager.
    guest: Option<Guest>,
    /// Why no connection could be made, if none could.
    refused: Option<Error>,
}

struct Guest {
    route: Arc<Route>,
    port: u16,
    /// Set for envd.
    pass: Option<Pass>,
    /// Set once envd has begun a Connect stream.
    frames: Option<Frames>,
}

enum Admitted {
    Api,
    Preflight,
    Guest(Guest),
}

impl Edge {
    pub(crate) fn new(pool_manager: SocketAddr, cluster_token: Secret) -> reqwest::Result<Self> {
        let routes = Routes::new(pool_manager, cluster_token.clone())?;
        Ok(Self { pool_manager, cluster_token: Arc::new(cluster_token), routes, pool_keys: RandomState::new() })
    }

    async fn admit(&self, request: &RequestHeader) -> Result<Admitted, Failure> {
        let (route, port) = match target::target(request)? {
            Target::Api => return Ok(Admitted::Api),
            Target::SomeEnvd | Target::Guest(_, ENVD_PORT) if target::is_preflight(request) => {
                return Ok(Admitted::Preflight);
            }
            Target::SomeEnvd => (self.signer(request).await?, ENVD_PORT),
            Target::Guest(id, port) => {
                (self.routes.find(&id).await.map_err(|error| Failure::reaching(&id, port, &error))?, port)
            }
        };
        let pass = match port {
            CONTROL_PORT => return Err(Failure::port_closed(&route.sandbox, port)),
            ENVD_PORT => match access::admit(request, &route, Timestamp::now()) {
                Ok(pass) => Some(pass),
                Err(failure) => return Err(self.unless_paused(&route, failure).await),
            },
            _ => None,
        };
        Ok(Admitted::Guest(Guest { route, port, pass, frames: None }))
    }

    /// Clients expect another reply to a wrong token if the sandbox is paused.
    async fn unless_paused(&self, route: &Route, failure: Failure) -> Failure {
        if failure.status != 401 || !(route.paused || route.auto_resume) {
            return failure;
        }
        match self.routes.refresh(&route.sandbox).await {
            Ok(route) if route.paused && route.auto_resume => {
                Failure::new(403, "the sandbox is paused, and only its access token or a valid signature wakes it")
            }
            Ok(route) if route.paused => Failure::not_found(route.sandbox.as_str()),
            _ => failure,
        }
    }

    /// Where to try again after a tunnel was refused, if anywhere.
    async fn reroute(&self, guest: &Guest, refusal: &Error) -> Result<Arc<Route>, Error> {
        let Guest { route, pass, .. } = guest;
        if refusal.kind == ErrorKind::Paused {
            let may_wake = route.auto_resume && !matches!(pass, Some(Pass::Health));
            return if may_wake { self.routes.wake(&route.sandbox).await } else { Err(refusal.clone()) };
        }
        let fresh = self.routes.refresh(&route.sandbox).await?;
        if (fresh.epoch, fresh.runner) == (route.epoch, route.runner) { Err(refusal.clone()) } else { Ok(fresh) }
    }

    async fn signer(&self, request: &RequestHeader) -> Result<Arc<Route>, Failure> {
        let url = access::signed_url(request)?.ok_or_else(|| {
            let ways = "sign it, send E2b-Sandbox-Id and E2b-Sandbox-Port, or use host routing: 49983-{id}.{domain}";
            Failure::new(400, format!("this URL names no sandbox; {ways}"))
        })?;
        self.routes.search(&url).await.map_err(|error| match error.kind {
            ErrorKind::NotFound => Failure::new(401, format!("invalid signature: {error}")),
            ErrorKind::Invalid | ErrorKind::Full => Failure::new(error.kind.status(), error.message),
            _ => Failure::new(502, format!("The sandbox cannot be reached: {error}")),
        })
    }

    fn tunnel(&self, route: &Arc<Route>, port: u16) -> Tunnel {
        Tunnel { route: route.clone(), port, cluster_token: self.cluster_token.clone() }
    }

    /// What to say if a tunnel broke because its sandbox has gone or paused. The runner knows first, and the pool
    /// manager if the runner is down.
    async fn fate(&self, route: &Arc<Route>) -> Option<&'static str> {
        let probe = async {
            match self.tunnel(route, ENVD_PORT).open().await {
                Err(error) if is_gone(&error) => {
                    self.routes.forget(&route.sandbox);
                    Some(STREAM_NOT_FOUND)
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
        tokio::time::timeout(PROBE_TIMEOUT, probe).await.ok().flatten()
    }

    /// What to tell a client that has had no reply yet.
    async fn explain(&self, error: &ProxyError, context: &Context) -> Failure {
        if error.esource() == &ErrorSource::Downstream {
            return Failure::new(400, format!("cannot read the request: {}", error.etype().as_str()));
        }
        let Some(Guest { route, port, .. }) = &context.guest else {
            return if context.refused.is_some() {
                Failure::new(503, "the pool manager cannot be reached")
            } else {
                Failure::new(502, "the connection to the pool manager broke; the call may or may not have run")
            };
        };
        match tunnel::refusal(error) {
            Some(refusal) => Failure::reaching(&route.sandbox, *port, refusal),
            None if self.fate(route).await.is_some() => Failure::not_found(route.sandbox.as_str()),
            None => Failure::reaching(&route.sandbox, *port, &Error::new(ErrorKind::Unavailable, BROKE)),
        }
    }

    /// Ends a reply that has begun, if it is a Connect stream. Any other is cut, so that it cannot pass for whole.
    async fn end_stream(&self, session: &mut Session, guest: &mut Guest) -> Result<()> {
        let Some(frames) = &mut guest.frames else { return Ok(()) };
        let message = self.fate(&guest.route).await.unwrap_or(BROKEN_STREAM);
        match frames.ending(message) {
            Some(ending) => session.write_response_body(Some(ending), true).await,
            None => Ok(()),
        }
    }
}

#[async_trait]
impl ProxyHttp for Edge {
    type CTX = Context;

    fn new_ctx(&self) -> Context {
        Context::default()
    }

    /// Leaves out the compression module, which Pingora adds by default.
    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn request_filter(&self, session: &mut Session, context: &mut Context) -> Result<bool> {
        if session.get_keepalive().is_some() {
            session.set_keepalive(Some(IDLE.as_secs()));
        }
        session.set_total_drain_timeout(Some(DRAIN_TIMEOUT));
        // envd answers a stream before its request has ended, and the connection is still good afterwards.
        session.set_close_on_response_before_downstream_finish(false);
        match self.admit(session.req_header()).await {
            Ok(Admitted::Api) => Ok(false),
            Ok(Admitted::Guest(guest)) => {
                // A terminal's input or a WebSocket may be silent for as long as it likes.
                session.set_read_timeout(None);
                context.guest = Some(guest);
                Ok(false)
            }
            Ok(Admitted::Preflight) => failure::allow_preflight(session).await.map(|()| true),
            Err(failure) => failure.send(session).await.map(|()| true),
        }
    }

    async fn upstream_peer(&self, _: &mut Session, context: &mut Context) -> Result<Box<HttpPeer>> {
        let mut peer = match &mut context.guest {
            None => HttpPeer::new(self.pool_manager, false, String::new()),
            Some(guest) => {
                if let Some(refusal) = &context.refused {
                    let route = self.reroute(guest, refusal).await;
                    guest.route =
                        route.map_err(|error| ProxyError::because(ErrorType::ConnectError, "route", error))?;
                }
                let Guest { route, port, .. } = guest;
                let mut peer = HttpPeer::new(route.runner, false, String::new());
                // A runner's sandboxes share its address, so the address alone must not pick a pooled connection.
                peer.group_key = self.pool_keys.hash_one((&route.sandbox, route.epoch, *port));
                peer.options.custom_l4 = Some(Arc::new(self.tunnel(route, *port)));
                peer
            }
        };
        peer.options.connection_timeout = Some(CONNECT_TIMEOUT);
        peer.options.idle_timeout = Some(IDLE);
        Ok(Box::new(peer))
    }

    fn fail_to_connect(
        &self,
        _: &mut Session,
        _: &HttpPeer,
        context: &mut Context,
        mut error: Box<ProxyError>,
    ) -> Box<ProxyError> {
        let refusal = tunnel::refusal(&error).cloned();
        let refusal = refusal.unwrap_or_else(|| Error::new(ErrorKind::Internal, error.to_string()));
        if let Some(guest) = context.guest.as_ref().filter(|_| is_gone(&refusal)) {
            self.routes.forget(&guest.route.sandbox);
        }
        // Nothing was sent, so it is safe to try again if the sandbox has moved or can be woken.
        let stale = is_gone(&refusal) || matches!(refusal.kind, ErrorKind::Unavailable | ErrorKind::Paused);
        error.set_retry(stale);
        context.refused = Some(refusal);
        error
    }

    async fn upstream_request_filter(
        &self,
        _: &mut Session,
        request: &mut RequestHeader,
        context: &mut Context,
    ) -> Result<()> {
        context.guest.as_ref().map_or(Ok(()), |guest| access::strip(request, guest.pass.as_ref()))
    }

    async fn response_filter(
        &self,
        _: &mut Session,
        response: &mut ResponseHeader,
        context: &mut Context,
    ) -> Result<()> {
        let is_stream = response.headers.get(CONTENT_TYPE).is_some_and(|value| value == STREAM_CONTENT_TYPE);
        if let Some(guest) = context.guest.as_mut().filter(|guest| guest.port == ENVD_PORT)
            && is_stream
            && response.status == 200
            && !response.headers.contains_key(CONTENT_LENGTH)
        {
            guest.frames = Some(Frames::default());
        }
        Ok(())
    }

    fn response_body_filter(
        &self,
        _: &mut Session,
        body: &mut Option<Bytes>,
        end: bool,
        context: &mut Context,
    ) -> Result<Option<Duration>> {
        if let Some(frames) = context.guest.as_mut().and_then(|guest| guest.frames.as_mut()) {
            let mut ready = frames.push(body.take().unwrap_or_default());
            if end && let Some(ending) = frames.ending(BROKEN_STREAM).filter(|ending| !ending.is_empty()) {
                ready = [ready, ending].concat().into();
            }
            *body = Some(ready).filter(|ready| !ready.is_empty());
        }
        Ok(None)
    }

    /// Pingora would repeat a GET that died on a pooled connection. It may have run, so it is not repeated.
    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        _: &mut Session,
        mut error: Box<ProxyError>,
        _: &mut Context,
        _: bool,
    ) -> Box<ProxyError> {
        error.set_retry(false);
        error
    }

    async fn fail_to_proxy(&self, session: &mut Session, error: &ProxyError, context: &mut Context) -> FailToProxy {
        tracing::debug!("{} {}: {error}", session.req_header().method, session.req_header().uri.path());
        let from_client = error.esource() == &ErrorSource::Downstream;
        let replied =
            session.response_written().is_some_and(|head| !head.status.is_informational() || head.status == 101);
        // Pingora closes the connection after this, so the reply has to say so.
        session.set_keepalive(None);
        let told = match &mut context.guest {
            _ if !replied => self.explain(error, context).await.send(session).await,
            Some(guest) if guest.frames.is_some() && !from_client => self.end_stream(session, guest).await,
            _ => return FailToProxy { error_code: 0, can_reuse_downstream: false },
        };
        if told.is_ok() && !replied && !from_client {
            let _ = session.drain_request_body().await;
        }
        FailToProxy { error_code: 0, can_reuse_downstream: false }
    }

    /// Pingora's lines hold the query, and with it any signature. Most are about clients that hung up.
    fn suppress_error_log(&self, _: &Session, _: &Context, _: &ProxyError) -> bool {
        true
    }

    fn suppress_proxy_warn_log(&self, _: &Session, _: &Context, _: &ProxyError, _: ProxyWarnLogContext) -> bool {
        true
    }
}

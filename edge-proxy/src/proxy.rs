//! A request from its head to its end: who may make it, where it goes, and what the client is told if that fails.

mod function;
mod lambda;

use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use hotbed_link::Link;
use hotbed_observe::Role;
use hotbed_protocol::{
    Error, ErrorKind, SandboxId, Secret,
    api::API_KEY_HEADER,
    guest::ENVD_PORT,
    network::Ingress,
    route::{Route, is_envds},
};
use http::Method;
use jiff::Timestamp;
use pingora_http::RequestHeader;
use tokio::{net::TcpStream, time::timeout};
use tracing::{Instrument, Span};

use crate::{
    Settings,
    access::{self, Pass},
    client::Client,
    connection::IDLE,
    console::{self, Asset},
    directory::Directory,
    exchange::{Exchange, Fault},
    failure::{self, Failure, STREAM_NOT_FOUND, STREAM_PAUSED, is_gone},
    headers::{self, Way},
    measure::Kind,
    pool::Pool,
    routes::Routes,
    socket::Socket,
    target::{self, Address, Called, Target},
    tls::GuestTls,
    tunnel::Tunnels,
    upstream::{self, Dialect, Upstream},
    wire::Wire,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a broken request waits to learn whether its sandbox is gone.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a connection to a user's server is kept idle. A POST that crosses the server's own close is lost, and
/// common servers close after as little as 2 s.
const USER_IDLE: Duration = Duration::from_millis(1500);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// A sandbox may have to be looked up again, and then woken, before anything is sent.
const MAX_REROUTES: usize = 2;

pub(crate) struct Edge {
    pool_manager: SocketAddr,
    routes: Routes,
    directory: Directory,
    tunnels: Tunnels,
    guest_tls: GuestTls,
    reply_timeout: Duration,
    has_console: bool,
    pool: Pool,
    /// Keyed, so that nobody can work out two ports that would share their connections.
    pool_keys: RandomState,
}

/// The port that a request has been let in to.
struct Guest {
    route: Arc<Route>,
    port: u16,
    address: Address,
    /// Set for envd.
    pass: Option<Pass>,
}

/// A connection that the short cut uses for one request.
pub(crate) struct Sent {
    pub(crate) socket: Socket,
    wire: Wire,
    guest: Guest,
    key: u64,
}

enum Admitted {
    Api,
    Preflight,
    Asset(&'static Asset),
    Guest(Guest),
    /// Plain TCP, for the sandbox's owner.
    Forward(Guest),
    Function(Called),
}

impl Edge {
    pub(crate) fn new(settings: &Settings, cluster_token: Secret, link: Link) -> io::Result<Self> {
        Ok(Self {
            pool_manager: settings.pool_manager,
            routes: Routes::new(settings.pool_manager, cluster_token.clone()).map_err(io::Error::other)?,
            directory: Directory::new(settings.pool_manager, cluster_token.clone(), link.clone())
                .map_err(io::Error::other)?,
            tunnels: Tunnels { cluster_token, link, borrow_sockets: settings.borrow_sockets },
            guest_tls: GuestTls::new().map_err(io::Error::other)?,
            reply_timeout: Duration::from_secs(settings.reply_timeout_s.get().into()),
            has_console: settings.console,
            pool: Pool::new(),
            pool_keys: RandomState::new(),
        })
    }

    pub(crate) async fn keep_house(&self) {
        let sweep = async {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                self.pool.sweep(Instant::now());
            }
        };
        let standby = async {
            if self.tunnels.link.is_encrypted() {
                self.routes.keep_standby().await;
            }
        };
        tokio::join!(sweep, standby, self.directory.keep_watching());
    }

    /// Sends a whole reply, or fails. The client's connection or stream must then be dropped.
    pub(crate) async fn answer(&self, client: &mut Client) -> io::Result<()> {
        let admitted = self.admit(client.session.request_mut(), &mut client.kind).await;
        let request = client.session.request();
        let enter = |route| hotbed_observe::enter(Role::Edge, &request.method, route, &request.headers);
        let span = match &admitted {
            Ok(Admitted::Api) if request.uri.path() != "/health" => enter("api"),
            Ok(Admitted::Guest(guest)) if guest.port == ENVD_PORT => {
                let span = enter("envd");
                span.record("sandbox", guest.route.sandbox.as_str());
                span
            }
            _ => Span::none(),
        };
        self.serve(client, admitted).instrument(span).await
    }

    async fn serve(&self, client: &mut Client, admitted: Result<Admitted, Failure>) -> io::Result<()> {
        let outcome = match admitted {
            Ok(Admitted::Asset(asset)) => return client.send(asset.reply()).await,
            Ok(Admitted::Api) => self.pass_on(client, None, true).await,
            Ok(Admitted::Guest(guest)) => self.pass_on(client, Some(guest), true).await,
            Ok(Admitted::Forward(guest)) => Box::pin(self.forward(client, guest)).await,
            Ok(Admitted::Function(Called::Lambda(name))) => {
                return Box::pin(self.answer_as_lambda(client, &name)).await;
            }
            Ok(Admitted::Function(called)) => Box::pin(self.invoke(client, &called)).await,
            Ok(Admitted::Preflight) => return client.send(failure::allow_preflight(client.session.request())).await,
            Err(failure) => Err(failure),
        };
        match outcome {
            Ok(sent) => sent,
            Err(failure) => client.send(failure.reply()).await,
        }
    }

    /// An idle connection to a user's port for which a request needs no check and no rewrite.
    pub(crate) fn idle_public_port(&self, sandbox: &SandboxId, port: u16) -> Option<Sent> {
        let route = self.routes.fresh(sandbox)?;
        let Ingress { traffic_token: None, mask_host: None, https_ports, hide_localhost: _ } = &route.ingress else {
            return None;
        };
        if is_envds(port) || https_ports.contains(&port) {
            return None;
        }
        let guest = Guest { route, port, address: Address::Host, pass: None };
        let key = self.pool_key(Some(&guest), Dialect::H1);
        let Upstream::H1(wire, socket) = self.pool.take(key)? else { return None };
        Some(Sent { socket, wire, guest, key })
    }

    pub(crate) fn keep(&self, sent: Sent) {
        self.pool.put(sent.key, Upstream::H1(sent.wire, sent.socket), USER_IDLE);
    }

    /// Like [`Self::answer`], for a request that the short cut has sent.
    pub(crate) async fn answer_sent(&self, client: &mut Client, sent: Sent) -> io::Result<()> {
        let Sent { socket, wire, guest, key } = sent;
        let way = Way { address: Some(guest.address), ..Way::default() };
        let exchange = Exchange::new(upstream::awaiting(wire.clone()), false, way, Some(self.reply_timeout));
        let outcome = match self.carry(client, exchange, Upstream::H1(wire, socket), key, Some(&guest), true).await {
            Some(outcome) => outcome,
            None => Box::pin(self.pass_on(client, Some(guest), false)).await,
        };
        match outcome {
            Ok(sent) => sent,
            Err(failure) => client.send(failure.reply()).await,
        }
    }

    async fn admit(&self, request: &mut RequestHeader, kind: &mut Kind) -> Result<Admitted, Failure> {
        if request.method == Method::CONNECT {
            return Err(Failure::new(405, "CONNECT is not served; for plain TCP, use `hotbed port-forward`"));
        }
        if headers::has_foreign_coding(&request.headers) {
            return Err(Failure::new(501, "the only Transfer-Encoding that is served is chunked"));
        }
        let target = match self.has_console && console::is_asked(request) {
            true => console::target(request)?,
            false => target::target(request)?,
        };
        *kind = target.kind();
        let (route, port, address) = match target {
            Target::Asset(asset) => return Ok(Admitted::Asset(asset)),
            Target::Api => return Ok(Admitted::Api),
            Target::Function(called) => return Ok(Admitted::Function(called)),
            Target::SomeEnvd | Target::Guest(_, ENVD_PORT, _) if target::is_preflight(request) => {
                return Ok(Admitted::Preflight);
            }
            Target::SomeEnvd => (Box::pin(self.signer(request)).await?, ENVD_PORT, Address::Signature),
            Target::Guest(id, port, address) => {
                (self.routes.find(&id).await.map_err(|error| Failure::reaching(&id, port, &error))?, port, address)
            }
            Target::Forward(id, port) => {
                Box::pin(self.routes.check_owner(&id, request.headers.get(API_KEY_HEADER))).await?;
                let route = self.routes.find(&id).await.map_err(|error| Failure::reaching(&id, port, &error))?;
                if is_envds(port) {
                    return Err(Failure::new(400, format!("port {port} is envd's, and cannot be forwarded")));
                }
                return Ok(Admitted::Forward(Guest { route, port, address: Address::Headers, pass: None }));
            }
        };
        let pass = match port {
            ENVD_PORT => match access::admit(request, &route, Timestamp::now()) {
                Ok(pass) => Some(pass),
                Err(failure) => return Err(Box::pin(self.unless_paused(&route, failure)).await),
            },
            _ if is_envds(port) => return Err(Failure::port_closed(&route.sandbox, port)),
            _ => match access::admit_traffic(request, &route) {
                Ok(()) => None,
                // A browser asks first, and never with a token. The question neither reaches the guest nor wakes it.
                Err(_) if target::is_preflight(request) => return Ok(Admitted::Preflight),
                Err(failure) => return Err(failure),
            },
        };
        Ok(Admitted::Guest(Guest { route, port, address, pass }))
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

    /// Sends the request to a guest, or else to the pool manager. `reuse` says whether an idle connection may carry it.
    /// A [`Failure`] is for a client that has had no reply yet.
    async fn pass_on(
        &self,
        client: &mut Client,
        mut guest: Option<Guest>,
        mut reuse: bool,
    ) -> Result<io::Result<()>, Failure> {
        loop {
            if let Some(outcome) = self.attempt(client, &mut guest, reuse).await? {
                return Ok(outcome);
            }
            reuse = false;
        }
    }

    /// `None` if the request is to be sent again, which only follows a reuse.
    async fn attempt(
        &self,
        client: &mut Client,
        guest: &mut Option<Guest>,
        reuse: bool,
    ) -> Result<Option<io::Result<()>>, Failure> {
        let has_body = !client.session.is_body_done();
        let (request, user) = (client.session.request(), guest.as_ref().filter(|guest| guest.port != ENVD_PORT));
        let way = Way {
            address: guest.as_ref().map(|guest| guest.address),
            is_envd: guest.is_some() && user.is_none(),
            may_upgrade: user.is_some() && !has_body && headers::asks_upgrade(request),
        };
        let mut head = headers::for_upstream(request, has_body, way.may_upgrade)?;
        match &guest {
            Some(guest) => access::strip(&mut head, guest.pass.as_ref())?,
            None => headers::tell_scheme(&mut head, &client.peer).and_then(|()| headers::tell_trace(&mut head))?,
        }
        let dialect = match user {
            Some(Guest { route, port, .. }) => {
                headers::introduce(&mut head, &client.peer, route.ingress.mask_host.as_deref(), *port)?;
                Dialect::choose(request, route.ingress.https_ports.contains(port))
            }
            None => Dialect::H1,
        };

        let mut key = self.pool_key(guest.as_ref(), dialect);
        let idle = reuse.then(|| self.pool.take(key)).flatten();
        // A user's server may close a connection just as it is reused. As a browser would, the edge then repeats a
        // request that changes nothing. No other is ever sent twice, since it may have run.
        let may_repeat = idle.is_some() && user.is_some() && !has_body && request.method.is_safe();
        let mut upstream = match idle {
            Some(idle) => idle,
            None => {
                let opened = Box::pin(self.connect(guest.as_mut(), dialect)).await?;
                key = self.pool_key(guest.as_ref(), dialect);
                opened
            }
        };
        let ends = match upstream.send(head, has_body).await {
            Ok(ends) => ends,
            Err(fault) => return Err(Box::pin(self.explain(fault, guest.as_ref())).await),
        };
        let exchange = Exchange::new(ends, has_body, way, guest.is_some().then_some(self.reply_timeout));
        self.carry(client, exchange, upstream, key, guest.as_ref(), may_repeat).await.transpose()
    }

    /// Runs an exchange, and keeps its connection under `key` if that can take another. `None` if the
    /// connection broke and the request may be repeated.
    async fn carry(
        &self,
        client: &mut Client,
        mut exchange: Exchange,
        upstream: Upstream,
        key: u64,
        guest: Option<&Guest>,
        may_repeat: bool,
    ) -> Option<Result<io::Result<()>, Failure>> {
        let keep = if guest.is_some_and(|guest| guest.port != ENVD_PORT) { USER_IDLE } else { IDLE };
        match exchange.run(client).await {
            Ok(()) if exchange.leaves_connection_usable() => self.pool.put(key, upstream, keep),
            Ok(()) => {}
            Err(Fault::Broke(_)) if may_repeat && !client.replied => return None,
            Err(fault) => {
                drop(upstream);
                return Some(Box::pin(self.recover(client, exchange, fault, guest)).await);
            }
        }
        Some(Ok(Ok(())))
    }

    async fn forward(&self, client: &mut Client, mut guest: Guest) -> Result<io::Result<()>, Failure> {
        if !client.session.is_body_done() {
            return Err(Failure::new(400, "a request to forward a port has no body"));
        }
        // The owner can run anything in the guest, so its loopback is not hidden here.
        let ends = upstream::raw(self.reach(&mut guest, true).await?)?;
        let mut exchange = Exchange::new(ends, false, Way { may_upgrade: true, ..Way::default() }, None);
        match exchange.run(client).await {
            Ok(()) => Ok(Ok(())),
            Err(fault) => self.recover(client, exchange, fault, Some(&guest)).await,
        }
    }

    /// A runner's sandboxes share its address, and its guests share theirs, so no address is part of it.
    fn pool_key(&self, guest: Option<&Guest>, dialect: Dialect) -> u64 {
        self.pool_keys.hash_one(guest.map(|guest| (&guest.route.sandbox, guest.route.epoch, guest.port, dialect)))
    }

    async fn connect(&self, guest: Option<&mut Guest>, dialect: Dialect) -> Result<Upstream, Failure> {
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
    async fn reach(&self, guest: &mut Guest, localhost: bool) -> Result<Socket, Failure> {
        let mut reroutes = 0..MAX_REROUTES;
        loop {
            let refusal = match self.tunnels.open(&guest.route, guest.port, localhost).await {
                Ok(socket) => return Ok(socket),
                Err(refusal) => refusal,
            };
            if is_gone(&refusal) {
                self.routes.forget(&guest.route.sandbox);
            }
            let is_stale = is_gone(&refusal) || matches!(refusal.kind, ErrorKind::Unavailable | ErrorKind::Paused);
            let next =
                if is_stale && reroutes.next().is_some() { self.reroute(guest, refusal).await } else { Err(refusal) };
            guest.route = next.map_err(|error| Failure::reaching(&guest.route.sandbox, guest.port, &error))?;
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

    async fn recover(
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
    async fn explain(&self, fault: Fault, guest: Option<&Guest>) -> Failure {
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

impl Guest {
    fn failure(&self, status: u16, cause: impl std::fmt::Display) -> Failure {
        Failure::unreachable(status, &self.route.sandbox, cause)
    }
}

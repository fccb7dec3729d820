//! A request from its head to its end, over a connection that is kept for the next.

mod admit;
mod function;
mod lambda;
mod reach;
mod recover;

use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use hotbed_link::Link;
use hotbed_observe::Role;
use hotbed_protocol::{
    SandboxId, Secret,
    guest::ENVD_PORT,
    network::Ingress,
    route::{Route, is_envds},
};
use tracing::{Instrument, Span};

use self::admit::Admitted;
use crate::{
    Settings,
    access::{self, Pass},
    client::Client,
    connection::IDLE,
    directory::Directory,
    exchange::{Exchange, Fault},
    failure::{self, Failure},
    headers::{self, Way},
    pool::Pool,
    routes::Routes,
    socket::Socket,
    target::{Address, Called},
    tls::GuestTls,
    tunnel::Tunnels,
    upstream::{self, Dialect, Upstream},
    wire::Wire,
};

/// How long a connection to a user's server is kept idle. A POST that crosses the server's own close is lost, and
/// common servers close after as little as 2 s.
const USER_IDLE: Duration = Duration::from_millis(1500);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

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
    pub(crate) fn idle_public_port(&self, sandbox: &SandboxId, port: u16, address: Address) -> Option<Sent> {
        let route = self.routes.fresh(sandbox)?;
        let Ingress { traffic_token: None, mask_host: None, https_ports, hide_localhost: _ } = &route.ingress else {
            return None;
        };
        if is_envds(port) || https_ports.contains(&port) {
            return None;
        }
        let guest = Guest { route, port, address, pass: None };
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
}

impl Guest {
    fn failure(&self, status: u16, cause: impl std::fmt::Display) -> Failure {
        Failure::unreachable(status, &self.route.sandbox, cause)
    }
}

//! A request to a function: whose it is, which version gets it, and its way through a runner's gate.

use std::{hash::BuildHasher, io, net::SocketAddr, sync::Arc, time::Instant};

use hotbed_protocol::{
    Error, ErrorKind,
    api::API_KEY_HEADER,
    function::{self, Address, Caller, Credential, FunctionRoute, PATH_PREFIX, Plan, VERSION_HEADER, VersionRoute},
    random_bytes,
};
use pingora_http::RequestHeader;

use super::{
    Edge,
    reach::{RESTART_POLL, RESTART_TIMEOUT},
};
use crate::{
    access,
    client::Client,
    connection::IDLE,
    exchange::{Exchange, Fault},
    failure::{self, Failure},
    headers::{self, Way},
    target::{self, Called},
    upstream::Upstream,
};

/// What every API key begins with. Another value of that header is a public function's own.
const KEY_PREFIX: &[u8] = b"e2b_";
const PREFIX_HEADER: &str = "x-forwarded-prefix";

impl Edge {
    pub(super) async fn invoke(&self, client: &mut Client, called: &Called) -> Result<io::Result<()>, Failure> {
        let has_body = !client.session.is_body_done();
        let request = client.session.request();
        let caller = self.key_holder(request).await?;
        let address = match called {
            Called::Host(label) => Address::Label(label.clone()),
            Called::Path(name) | Called::Lambda(name) => match name.split_once('.') {
                Some((name, tenant)) => Address::Name { tenant: Some(tenant.into()), name: name.into() },
                None => {
                    Address::Name { tenant: caller.as_ref().map(|caller| caller.tenant.clone()), name: name.clone() }
                }
            },
        };
        let route = match self.open_route(&address, caller.as_deref(), false).await {
            // A browser asks first, and never with a key.
            Err(failure) if failure.status == 401 && target::is_preflight(request) => {
                return Ok(client.send(failure::allow_preflight(client.session.request())).await);
            }
            route => route?,
        };
        let version = match request.headers.get(VERSION_HEADER) {
            Some(_) if caller.as_ref().is_none_or(|caller| caller.tenant != route.tenant) => {
                return Err(Failure::new(403, "only the function's owner may pick a version"));
            }
            asked => asked.map(|asked| version_number(&String::from_utf8_lossy(asked.as_bytes()))).transpose()?,
        };

        // A page at a path has the API's origin, and is treated as a signed file is.
        let shown_as =
            if matches!(called, Called::Host(_)) { target::Address::Host } else { target::Address::Signature };
        let way =
            Way { address: Some(shown_as), is_envd: false, may_upgrade: !has_body && headers::asks_upgrade(request) };
        let mut head = headers::for_upstream(request, has_body, way.may_upgrade)?;
        access::strip(&mut head, None)?;
        if let Some(own) = request.headers.get(API_KEY_HEADER).filter(|_| caller.is_none()) {
            head.insert_header(API_KEY_HEADER, own)?;
        }
        headers::introduce(&mut head, &client.peer, None, 0)?;
        head.remove_header(PREFIX_HEADER);
        if let Called::Path(name) = called {
            head.insert_header(PREFIX_HEADER, format!("{PATH_PREFIX}{name}"))?;
        }

        let (mut upstream, key, plan) = match self.gate(pick(&route, version)?).await {
            Ok(gate) => gate,
            Err(_) => self.gate(pick(&*self.open_route(&address, caller.as_deref(), true).await?, version)?).await?,
        };
        let ends = upstream.send(head, has_body).await.map_err(|_| silent_runner(true))?;
        let mut exchange = Exchange::new(ends, has_body, way, Some(plan.patience()));
        match exchange.run(client).await {
            Ok(()) if exchange.leaves_connection_usable() => self.pool.put(key, upstream, IDLE),
            Ok(()) => {}
            Err(Fault::Broke(_) | Fault::Late(_)) if !client.replied => return Err(silent_runner(false)),
            Err(Fault::Reply(problem)) if !client.replied => {
                return Err(function::Fault::Broke.because(format!("the reply cannot be passed on: {problem}")).into());
            }
            Err(fault) => {
                drop(upstream);
                return self.recover(client, exchange, fault, None).await;
            }
        }
        Ok(Ok(()))
    }

    /// Whose API key the request has, if it has one.
    pub(super) async fn key_holder(&self, request: &RequestHeader) -> Result<Option<Arc<Caller>>, Failure> {
        let Some(key) = request.headers.get(API_KEY_HEADER).filter(|key| key.as_bytes().starts_with(KEY_PREFIX)) else {
            return Ok(None);
        };
        let caller = self.directory.caller(&Credential::of_key(key.as_bytes())).await;
        caller.map(Some).map_err(|error| unless_missing(&error, Failure::new(401, "the API key is not valid")))
    }

    /// Answers alike for a function that does not exist and one that the caller may not invoke.
    pub(super) async fn open_route(
        &self,
        address: &Address,
        caller: Option<&Caller>,
        doubt: bool,
    ) -> Result<Arc<FunctionRoute>, Failure> {
        let refusal = || match caller {
            Some(_) => Failure::new(404, "there is no such function; GET /functions lists those that exist"),
            None => Failure::new(401, "no public function has this name; for one that is not public, send X-API-Key"),
        };
        let route = self.directory.route(address, doubt).await.map_err(|error| unless_missing(&error, refusal()))?;
        if route.public || caller.is_some_and(|caller| caller.tenant == route.tenant) {
            Ok(route)
        } else {
            Err(refusal())
        }
    }

    /// A connection to the first of a version's runners that answers, with its key in the pool.
    async fn gate(&self, version: &VersionRoute) -> Result<(Upstream, u64, Plan), Failure> {
        let deadline = Instant::now() + RESTART_TIMEOUT;
        loop {
            let mut is_restarting = false;
            for (runner, plan) in hosts(version) {
                let key = self.pool_keys.hash_one((runner, plan));
                if let Some(idle) = self.pool.take(key) {
                    return Ok((idle, key, plan.clone()));
                }
                match self.tunnels.gate(*runner, plan).await {
                    Ok(socket) => return Ok((Upstream::plain(socket), key, plan.clone())),
                    Err(error) => {
                        tracing::debug!("no gate at {runner}: {error}");
                        is_restarting |= error.kind == ErrorKind::Restarting;
                    }
                }
            }
            if !is_restarting || Instant::now() >= deadline {
                return Err(silent_runner(true));
            }
            tokio::time::sleep(RESTART_POLL).await;
        }
    }
}

pub(super) fn pick(route: &FunctionRoute, named: Option<u32>) -> Result<&VersionRoute, Failure> {
    let is_split = route.versions.iter().all(|version| version.weight < 100);
    route.pick(named, if is_split { u32::from_le_bytes(random_bytes()) } else { 0 }).ok_or_else(|| match named {
        Some(number) => Failure::new(404, format!("function {:?} has no version {number} that is ready", route.name)),
        None => function::Fault::Unavailable.because(format!("no version of {:?} has traffic yet", route.name)).into(),
    })
}

/// Each of a version's runners, from any one on.
pub(super) fn hosts(VersionRoute { hosts, .. }: &VersionRoute) -> impl Iterator<Item = &(SocketAddr, Plan)> {
    let first = if hosts.len() > 1 { usize::from_le_bytes(random_bytes()) % hosts.len() } else { 0 };
    hosts[first..].iter().chain(&hosts[..first])
}

pub(super) fn version_number(text: &str) -> Result<u32, Failure> {
    text.parse().map_err(|_| Failure::new(400, "a version is a number"))
}

pub(super) fn unless_missing(error: &Error, missing: Failure) -> Failure {
    if error.kind == ErrorKind::NotFound {
        missing
    } else {
        function::Fault::Unavailable.because(&error.message).into()
    }
}

fn silent_runner(is_unsent: bool) -> Failure {
    function::Fault::of_a_silent_runner(is_unsent).into()
}

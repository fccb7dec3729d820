//! Asks the pool manager where sandboxes are, and remembers the answers for a short time.

mod standby;

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use hotbed_protocol::{
    Error, ErrorKind, SandboxId, Secret,
    api::API_KEY_HEADER,
    route::{Route, SignedUrl},
};
use http::{HeaderValue, header::RETRY_AFTER};
use parking_lot::RwLock;
use reqwest::{Client, RequestBuilder};

use crate::{
    failure::{Failure, is_gone},
    rate::Rate,
};

/// A runner refuses a route that has gone stale, so this only bounds how long a killed sandbox stays in reach on a
/// runner that could not be told.
const FRESH: Duration = Duration::from_secs(5);
const MAX_ROUTES: usize = 16_384;
/// A wake may have to wait for a capture to finish, and then restore it.
const WAKE_TIMEOUT: Duration = Duration::from_secs(300);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a request that has a route waits for a newer one.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(1);
/// A search for a signature is work done for a caller with no credentials.
const SEARCHES_PER_SECOND: u32 = 50;
const SEARCH_BURST: u32 = 100;

pub(crate) struct Routes {
    client: Client,
    api_url: String,
    base_url: String,
    cluster_token: Secret,
    known: RwLock<HashMap<SandboxId, (Arc<Route>, Instant)>>,
    standby: RwLock<standby::Table>,
    searches: Rate,
}

impl Routes {
    pub(crate) fn new(pool_manager: SocketAddr, cluster_token: Secret) -> reqwest::Result<Self> {
        let client = Client::builder().no_proxy().tcp_nodelay(true).pool_idle_timeout(None).pool_max_idle_per_host(32);
        Ok(Self {
            client: client.timeout(LOOKUP_TIMEOUT).build()?,
            api_url: format!("http://{pool_manager}"),
            base_url: format!("http://{pool_manager}/internal/v1/routes"),
            cluster_token,
            known: RwLock::default(),
            standby: RwLock::default(),
            searches: Rate::new(SEARCHES_PER_SECOND, SEARCH_BURST),
        })
    }

    /// What [`Self::find`] would give without asking.
    pub(crate) fn fresh(&self, id: &SandboxId) -> Option<Arc<Route>> {
        self.known.read().get(id).filter(|(_, since)| since.elapsed() < FRESH).map(|(route, _)| route.clone())
    }

    pub(crate) async fn find(&self, id: &SandboxId) -> Result<Arc<Route>, Error> {
        let known = self.known.read().get(id).cloned();
        match known {
            Some((route, since)) if since.elapsed() < FRESH => Ok(route),
            Some((route, _)) => {
                // Only this request asks, and those that come meanwhile go on with the old route.
                if let Some((_, since)) = self.known.write().get_mut(id) {
                    *since = Instant::now();
                }
                Box::pin(self.renew(id, Some(route))).await
            }
            None => Box::pin(self.renew(id, None)).await,
        }
    }

    /// An old route is better than none while the pool manager restarts.
    async fn renew(&self, id: &SandboxId, old: Option<Arc<Route>>) -> Result<Arc<Route>, Error> {
        let standby = self.standby.read().get(id).cloned();
        let Some(spare) = standby.into_iter().chain(old).max_by_key(|route| route.epoch) else {
            return self.refresh(id).await;
        };
        match tokio::time::timeout(RENEWAL_TIMEOUT, self.refresh(id)).await {
            Ok(answer) if answer.as_ref().err().is_none_or(is_gone) => answer,
            _ => {
                self.remember(spare.clone(), Instant::now());
                Ok(spare)
            }
        }
    }

    /// Succeeds if the API would show the sandbox to the holder of `key`, and otherwise fails as the API does.
    pub(crate) async fn check_owner(&self, id: &SandboxId, key: Option<&HeaderValue>) -> Result<(), Failure> {
        let request = self.client.get(format!("{}/sandboxes/{id}", self.api_url));
        let no_answer = |_| Failure::new(503, "the pool manager cannot be reached");
        let request = key.into_iter().fold(request, |request, key| request.header(API_KEY_HEADER, key));
        let response = request.send().await.map_err(no_answer)?;
        let retry_after = response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        match response.status().as_u16() {
            200 => Ok(()),
            status => Err(Failure::from_api(status, response.json().await.map_err(no_answer)?, retry_after)),
        }
    }

    pub(crate) async fn refresh(&self, id: &SandboxId) -> Result<Arc<Route>, Error> {
        let answer = self.ask(self.client.get(format!("{}/{id}", self.base_url))).await;
        if answer.as_ref().is_err_and(is_gone) {
            self.forget(id);
        }
        answer
    }

    /// Has a paused sandbox resumed. The pool manager makes one resume of many such calls.
    pub(crate) async fn wake(&self, id: &SandboxId) -> Result<Arc<Route>, Error> {
        self.ask(self.client.post(format!("{}/{id}/wake", self.base_url)).timeout(WAKE_TIMEOUT)).await
    }

    /// The sandbox whose token made a signature.
    pub(crate) async fn search(&self, url: &SignedUrl) -> Result<Arc<Route>, Error> {
        if !self.searches.admit(Instant::now()) {
            let message = format!(
                "signed URLs that name no sandbox are limited to {SEARCHES_PER_SECOND} a second; \
                 host routing has no such limit"
            );
            return Err(Error::new(ErrorKind::Full, message));
        }
        self.ask(self.client.post(format!("{}/by-signature", self.base_url)).json(url)).await
    }

    pub(crate) fn forget(&self, id: &SandboxId) {
        self.known.write().remove(id);
    }

    async fn ask(&self, request: RequestBuilder) -> Result<Arc<Route>, Error> {
        let no_answer = |error: reqwest::Error| {
            tracing::debug!("route lookup: {}", Error::from_cause(ErrorKind::Unavailable, &error));
            Error::new(ErrorKind::Unavailable, "the pool manager did not answer")
        };
        let request = request.headers(hotbed_observe::carried());
        let response = request.bearer_auth(self.cluster_token.expose()).send().await.map_err(no_answer)?;
        if !response.status().is_success() {
            return Err(response.json().await.map_err(no_answer)?);
        }
        let route = Arc::new(response.json::<Route>().await.map_err(no_answer)?);
        self.remember(route.clone(), Instant::now());
        Ok(route)
    }

    fn remember(&self, route: Arc<Route>, now: Instant) {
        let mut known = self.known.write();
        if known.len() >= MAX_ROUTES {
            // Half go at once, so that the cost of finding the oldest is spread over many lookups.
            let mut ages: Vec<_> = known.values().map(|(_, since)| *since).collect();
            let median = *ages.select_nth_unstable(MAX_ROUTES / 2).1;
            known.retain(|_, (_, since)| *since > median);
        }
        known.insert(route.sandbox.clone(), (route, now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_stays_bounded_and_keeps_the_newest_routes() {
        let runner = "127.0.0.1:1".parse().unwrap();
        let (routes, start) = (Routes::new(runner, Secret::random()).unwrap(), Instant::now());
        let id = |n: usize| n.to_string().parse::<SandboxId>().unwrap();
        for n in 0..3 * MAX_ROUTES {
            let route = Route {
                sandbox: id(n),
                epoch: 1,
                runner,
                envd_token: None,
                auto_resume: false,
                paused: false,
                moving: false,
                is_node_silent: false,
                ingress: Default::default(),
            };
            routes.remember(Arc::new(route), start + Duration::from_micros(n as u64));
            let known = routes.known.read();
            assert!(known.len() <= MAX_ROUTES && known.contains_key(&id(n.saturating_sub(1000))));
        }
    }
}

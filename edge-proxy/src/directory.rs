//! Functions' routes and callers' keys, which are remembered until the pool manager says that they have changed.

use std::{collections::HashMap, hash::Hash, net::SocketAddr, sync::Arc, time::Duration};

use hotbed_link::Link;
use hotbed_protocol::{
    Error, ErrorKind, Secret,
    api::Invocation,
    function::{
        Address, CALLS_PATH, Call, Caller, Changes, Credential, Deferred, Fault, FunctionRoute, INTERNAL_PATH, Outcome,
        Watch,
    },
    random_bytes,
};
use parking_lot::RwLock;
use reqwest::{Client, RequestBuilder};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::{Notify, watch};

const MAX_ENTRIES: usize = 65_536;
/// Longer than the pool manager keeps a watch open.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Directory {
    client: Client,
    link: Link,
    base_url: String,
    cluster_token: Secret,
    /// With whether each may have changed.
    routes: RwLock<HashMap<Address, (Arc<FunctionRoute>, bool)>>,
    callers: RwLock<HashMap<Credential, Arc<Caller>>>,
    /// Counts the changes, so that an answer which has crossed one is not believed.
    changes: watch::Sender<u64>,
    /// Told at each look-up. An edge that serves no function watches nothing.
    needed: Notify,
}

impl Directory {
    pub(crate) fn new(pool_manager: SocketAddr, cluster_token: Secret, link: Link) -> reqwest::Result<Self> {
        let client = link.client().timeout(LOOKUP_TIMEOUT);
        let (routes, callers, changes, needed) = Default::default();
        let base_url = format!("http://{pool_manager}{INTERNAL_PATH}");
        Ok(Self { client: client.build()?, link, base_url, cluster_token, routes, callers, changes, needed })
    }

    /// With `doubt`, it asks again. An old route is better than none while the pool manager restarts.
    pub(crate) async fn route(&self, address: &Address, doubt: bool) -> Result<Arc<FunctionRoute>, Error> {
        let known = self.routes.read().get(address).cloned();
        if let Some((route, false)) = known.as_ref().filter(|_| !doubt) {
            return Ok(route.clone());
        }
        let before = self.watched().await;
        match Box::pin(self.ask::<Arc<FunctionRoute>>("route", address)).await {
            Ok(route) => {
                let mut routes = self.routes.write();
                remember(&mut routes, address, (route.clone(), *self.changes.borrow() != before));
                Ok(route)
            }
            Err(error) if error.kind == ErrorKind::NotFound => {
                self.routes.write().remove(address);
                Err(error)
            }
            Err(error) => known.map(|(route, _)| route).ok_or(error),
        }
    }

    pub(crate) async fn caller(&self, credential: &Credential) -> Result<Arc<Caller>, Error> {
        if let Some(caller) = self.callers.read().get(credential) {
            return Ok(caller.clone());
        }
        let before = self.watched().await;
        let caller = Box::pin(self.ask::<Arc<Caller>>("caller", credential)).await?;
        let mut callers = self.callers.write();
        if *self.changes.borrow() == before {
            remember(&mut callers, credential, caller.clone());
        }
        Ok(caller)
    }

    pub(crate) async fn defer(&self, asked: &Deferred) -> Result<Invocation, Error> {
        self.ask("invocations", asked).await
    }

    pub(crate) async fn call(&self, runner: SocketAddr, call: &Call) -> Outcome {
        let request =
            self.post(format!("{}{CALLS_PATH}", self.link.origin(runner)), call).timeout(call.plan.patience());
        let outcome = async { request.send().await?.error_for_status()?.json().await };
        let silence = |error: reqwest::Error| Fault::of_a_silent_runner(error.is_connect() || error.is_status());
        outcome.await.unwrap_or_else(|error| Outcome::Failed(silence(error)))
    }

    /// Follows the pool manager's changes, for as long as it is polled.
    pub(crate) async fn keep_watching(&self) {
        self.needed.notified().await;
        let mut watch = Watch { edge: u64::from_le_bytes(random_bytes()), after: None };
        loop {
            let Ok(Changes { cursor, tenants }) = self.ask("changes", &watch).await else {
                tokio::time::sleep(RETRY_PAUSE).await;
                continue;
            };
            if watch.after.replace(cursor) != Some(cursor) {
                let has_changed = |tenant: &String| tenants.as_ref().is_none_or(|tenants| tenants.contains(tenant));
                self.changes.send_modify(|count| *count += 1);
                self.callers.write().retain(|_, caller| !has_changed(&caller.tenant));
                self.routes.write().values_mut().for_each(|(route, doubted)| *doubted |= has_changed(&route.tenant));
            }
        }
    }

    /// The count of changes. A first look-up waits for the watch, whose first answer would otherwise undo it.
    async fn watched(&self) -> u64 {
        self.needed.notify_one();
        let begun = async { self.changes.subscribe().wait_for(|&count| count > 0).await.is_ok() };
        let _ = Box::pin(tokio::time::timeout(4 * RETRY_PAUSE, begun)).await;
        *self.changes.borrow()
    }

    async fn ask<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T, Error> {
        let no_answer = |_| Error::new(ErrorKind::Unavailable, "the pool manager did not answer");
        let response = self.post(format!("{}/{route}", self.base_url), body).send().await.map_err(no_answer)?;
        match response.status().is_success() {
            true => response.json().await.map_err(no_answer),
            false => Err(response.json().await.map_err(no_answer)?),
        }
    }

    fn post(&self, url: String, body: &impl Serialize) -> RequestBuilder {
        self.client.post(url).bearer_auth(self.cluster_token.expose()).json(body)
    }
}

/// When it is full, any half of it goes.
fn remember<K: Clone + Eq + Hash, V>(known: &mut HashMap<K, V>, key: &K, value: V) {
    if known.len() >= MAX_ENTRIES {
        let mut stays = [true, false].into_iter().cycle();
        known.retain(|_, _| stays.next() == Some(true));
    }
    known.insert(key.clone(), value);
}

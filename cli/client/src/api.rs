//! The control plane: sandboxes and pools.

use std::collections::BTreeMap;

use hotbed_protocol::{
    SandboxId,
    api::{
        API_KEY_HEADER, NEXT_TOKEN_HEADER, NewSandbox, POOL_HEADER, Pool, Reserve, Sandbox, SandboxDetail, SetNetwork,
        SetPool, SetTimeout,
    },
    route::FORWARD_PROTOCOL,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, RequestBuilder, StatusCode, Upgraded, header::HeaderValue};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Envd, Error,
    http::{CALL_TIMEOUT, Server, json, secret_header, send, send_expecting},
    templates::BUILD_TIMEOUT,
};

/// A node, and the key to it. Clones share their connections.
#[derive(Debug, Clone)]
pub struct Client {
    pub(crate) api: Server,
    sandboxes: Server,
    key: HeaderValue,
}

/// A new sandbox.
#[derive(Debug)]
pub struct Created {
    /// How to reach it.
    pub sandbox: Sandbox,
    /// Whether the node said that a warm VM served it.
    pub pool_hit: bool,
}

/// What every listed sandbox must match.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    /// Any of these states. None means all.
    pub states: Vec<String>,
    /// This template.
    pub template: Option<String>,
    /// All of these labels.
    pub metadata: BTreeMap<String, String>,
}

impl Filter {
    fn query(&self) -> Vec<(&'static str, String)> {
        // The server decodes each key and value twice after the query itself, since that is what E2B's clients send.
        let once = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let twice = |text: &str| once(&once(text));
        let pairs: Vec<_> =
            self.metadata.iter().map(|(key, value)| format!("{}={}", twice(key), twice(value))).collect();
        let joined = [("state", self.states.join(",")), ("metadata", pairs.join("&"))];
        let template = self.template.clone().map(|template| ("template", template));
        joined.into_iter().filter(|(_, value)| !value.is_empty()).chain(template).collect()
    }
}

impl Client {
    /// The node at `E2B_API_URL`, or else at `https://api.` and `E2B_DOMAIN`, with `E2B_API_KEY`. There is no default
    /// host, so a key is never sent where the user did not point it. One port serves both kinds of traffic, so
    /// `E2B_SANDBOX_URL` is optional.
    pub fn from_env() -> Result<Self, Error> {
        let read = |name| {
            let value = std::env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_owned();
            if value.is_empty() { Err(Error::Unset(name)) } else { Ok(value) }
        };
        let api = match (read("E2B_API_URL"), read("E2B_DOMAIN")) {
            (Err(_), Ok(domain)) => Server::new("the URL made from E2B_DOMAIN", &format!("https://api.{domain}"))?,
            (url, _) => Server::new("E2B_API_URL", &url?)?,
        };
        let sandboxes = match read("E2B_SANDBOX_URL") {
            Ok(url) if Some(&url) != read("E2B_API_URL").ok().as_ref() => Server::new("E2B_SANDBOX_URL", &url)?,
            _ => api.clone(),
        };
        Ok(Self { api, sandboxes, key: secret_header("E2B_API_KEY", &read("E2B_API_KEY")?)? })
    }

    /// The node at `url`, for both kinds of traffic.
    pub fn new(url: &str, key: &str) -> Result<Self, Error> {
        let api = Server::new("the node's URL", url)?;
        Ok(Self { sandboxes: api.clone(), api, key: secret_header("the key", key)? })
    }

    pub(crate) fn call(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.api.request(method, path).header(API_KEY_HEADER, self.key.clone()).timeout(CALL_TIMEOUT)
    }

    /// Creates a sandbox. It is usable on return.
    pub async fn create(&self, new: &NewSandbox) -> Result<Created, Error> {
        let timeout = if new.cpu_count.or(new.memory_mb).is_some() { BUILD_TIMEOUT } else { CALL_TIMEOUT };
        let response = send(self.call(Method::POST, &["v2", "sandboxes"]).json(new).timeout(timeout)).await?;
        let pool_hit = response.headers().get(POOL_HEADER).is_some_and(|value| value == "hit");
        Ok(Created { sandbox: json(response).await?, pool_hit })
    }

    /// Describes a sandbox, token included. Unlike E2B's connect call, it leaves the deadline alone.
    pub async fn get(&self, id: &SandboxId) -> Result<SandboxDetail, Error> {
        json(send(self.call(Method::GET, &["sandboxes", id.as_str()])).await?).await
    }

    /// Every sandbox that matches, newest first, from as many pages as that takes.
    pub async fn list(&self, filter: &Filter) -> Result<Vec<SandboxDetail>, Error> {
        self.pages(&["v2", "sandboxes"], &filter.query()).await
    }

    /// The newest sandboxes, from one page of up to 100.
    pub async fn newest_sandboxes(&self, limit: u8) -> Result<Vec<SandboxDetail>, Error> {
        json(send(self.call(Method::GET, &["v2", "sandboxes"]).query(&[("limit", limit)])).await?).await
    }

    pub(crate) async fn pages<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
    ) -> Result<Vec<T>, Error> {
        let (mut all, mut token) = (Vec::new(), None::<String>);
        loop {
            let request = self.call(Method::GET, path).query(query);
            let response = send(request.query(&[("nextToken", &token)])).await?;
            let next = response.headers().get(NEXT_TOKEN_HEADER).filter(|next| !next.is_empty());
            let next = next.map(|next| next.to_str().map(str::to_owned)).transpose().map_err(Error::malformed)?;
            all.extend(json::<Vec<_>>(response).await?);
            match next {
                None => return Ok(all),
                next if next == token => return Err(Error::malformed("a page of the list leads to itself")),
                next => token = next,
            }
        }
    }

    /// Makes the sandbox end this many seconds from now.
    pub async fn set_timeout(&self, id: &SandboxId, timeout: u32) -> Result<(), Error> {
        let request = self.call(Method::POST, &["sandboxes", id.as_str(), "timeout"]);
        send(request.json(&SetTimeout { timeout })).await.map(drop)
    }

    /// Replaces all of a running sandbox's outbound settings.
    pub async fn set_network(&self, id: &SandboxId, network: &SetNetwork) -> Result<(), Error> {
        send(self.call(Method::PUT, &["sandboxes", id.as_str(), "network"]).json(network)).await.map(drop)
    }

    /// A plain TCP connection to a port of a sandbox.
    pub async fn open_port(&self, id: &SandboxId, port: u16) -> Result<Upgraded, Error> {
        let request = self.call(Method::GET, &["sandboxes", id.as_str(), "ports", &port.to_string()]);
        let request = request.header("connection", "upgrade").header("upgrade", FORWARD_PROTOCOL);
        let response = send_expecting(request, |&status| status == StatusCode::SWITCHING_PROTOCOLS).await?;
        Ok(response.upgrade().await?)
    }

    /// Ends a sandbox.
    pub async fn kill(&self, id: &SandboxId) -> Result<(), Error> {
        send(self.call(Method::DELETE, &["sandboxes", id.as_str()])).await.map(drop)
    }

    /// The state of a template's warm pool.
    pub async fn pool(&self, template: &str) -> Result<Pool, Error> {
        json(send(self.call(Method::GET, &["templates", template, "pool"])).await?).await
    }

    /// Sets the size of a template's warm pool. `None` returns to the size in the node's settings.
    pub async fn set_pool(&self, template: &str, size: Option<u32>) -> Result<Pool, Error> {
        json(send(self.call(Method::PUT, &["templates", template, "pool"]).json(&SetPool { size, grow: false })).await?)
            .await
    }

    /// Replaces the tenant's reservation of a template's warm VMs.
    pub async fn reserve(&self, template: &str, reserve: Reserve) -> Result<Pool, Error> {
        json(send(self.call(Method::PUT, &["templates", template, "pool", "reservation"]).json(&reserve)).await?).await
    }

    /// The inside of a sandbox, as its default user. This sends nothing.
    pub fn envd(&self, sandbox: &Sandbox) -> Result<Envd, Error> {
        Envd::new(self.sandboxes.clone(), sandbox)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_add_a_pair_to_the_filter() {
        let metadata = [("a b", "v"), ("k", "1&x=%")].map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        let query = Filter { metadata, ..Filter::default() }.query();
        assert_eq!(query, [("metadata", "a%2520b=v&k=1%2526x%253D%2525".to_owned())]);
    }
}

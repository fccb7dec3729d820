//! The runner of a node on this host, which takes the baselines.

use std::{fs, net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, bail};
use hotbed_protocol::{
    SandboxId, Secret, SnapshotId,
    node::{BareCapture, BareVms, Baseline, Capture, NodeMemory, Report, Usage},
};
use reqwest::{Method, RequestBuilder, Response};
use serde::de::DeserializeOwned;

const CALL_TIMEOUT: Duration = Duration::from_secs(300);
const FETCH_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub(crate) struct Runner {
    http: reqwest::Client,
    address: SocketAddr,
    token: Secret,
}

impl Runner {
    /// The runner of this data directory.
    pub(crate) fn find(data_dir: &Path) -> anyhow::Result<Self> {
        let read = |name: &str, advice: &str| {
            let path = data_dir.join(name);
            let text =
                fs::read_to_string(&path).with_context(|| format!("cannot read {} ({advice})", path.display()))?;
            anyhow::Ok(text.trim().to_owned())
        };
        let address = read("runner-address", "run as root, on a runner's host, with its --data-dir")?;
        let token = match std::env::var("HOTBED_CLUSTER_TOKEN") {
            Ok(token) if !token.trim().is_empty() => token.trim().to_owned(),
            _ => read("cluster-token", "run as root; if the settings hold the token, set HOTBED_CLUSTER_TOKEN")?,
        };
        Self::at(&address, &token)
    }

    pub(crate) fn at(address: &str, token: &str) -> anyhow::Result<Self> {
        Ok(Self {
            http: reqwest::Client::builder().no_proxy().timeout(CALL_TIMEOUT).build()?,
            address: address.parse().with_context(|| format!("a runner's address is {address:?}"))?,
            token: token.to_owned().into(),
        })
    }

    pub(crate) async fn report(&self) -> anyhow::Result<Report> {
        self.call(Method::GET, "/v1/report").await
    }

    pub(crate) async fn baseline(&self, snapshot: &SnapshotId) -> anyhow::Result<Baseline> {
        self.call(Method::POST, &format!("/v1/baselines/{snapshot}")).await
    }

    pub(crate) async fn bare_capture(&self, snapshot: &SnapshotId, dirty_mib: u32) -> anyhow::Result<Capture> {
        let ask = |request: RequestBuilder| request.json(&BareCapture { dirty_mib });
        Ok(self.send(Method::POST, &format!("/v1/baselines/{snapshot}/capture"), ask).await?.json().await?)
    }

    pub(crate) async fn usage(&self, sandbox: &SandboxId) -> anyhow::Result<Usage> {
        self.call(Method::GET, &format!("/v1/sandboxes/{sandbox}/usage")).await
    }

    pub(crate) async fn memory(&self) -> anyhow::Result<NodeMemory> {
        self.call(Method::GET, "/v1/memory").await
    }

    /// What a snapshot takes in the repository.
    pub(crate) async fn repository_bytes(&self, snapshot: &SnapshotId) -> anyhow::Result<u64> {
        let sizes: serde_json::Value = self.call(Method::GET, &format!("/v1/snapshots/{snapshot}")).await?;
        sizes["repository_bytes"].as_u64().context("the runner does not say how large the snapshot is")
    }

    /// Returns once all of a snapshot is in the node's cache.
    pub(crate) async fn fetch(&self, snapshot: &SnapshotId) -> anyhow::Result<()> {
        let patient = |request: RequestBuilder| request.timeout(FETCH_TIMEOUT);
        self.send(Method::POST, &format!("/v1/snapshots/{snapshot}/fetch"), patient).await.map(drop)
    }

    /// The pids of `count` idle bare VMMs, which run until the response is dropped.
    pub(crate) async fn bare_vms(&self, snapshot: &SnapshotId, count: u32) -> anyhow::Result<(Vec<u32>, Response)> {
        let ask = |request: RequestBuilder| request.json(&BareVms { count }).timeout(CALL_TIMEOUT * count);
        let mut response = self.send(Method::POST, &format!("/v1/baselines/{snapshot}/idle"), ask).await?;
        let (mut pids, mut text) = (Vec::new(), String::new());
        while pids.len() < count as usize {
            text.push_str(&String::from_utf8_lossy(&response.chunk().await?.context("the runner ended the baseline")?));
            while let Some((line, rest)) = text.split_once('\n') {
                pids.push(line.parse().ok().with_context(|| format!("a bare VMM did not start: {line}"))?);
                text = rest.to_owned();
            }
        }
        Ok((pids, response))
    }

    async fn call<T: DeserializeOwned>(&self, method: Method, path: &str) -> anyhow::Result<T> {
        Ok(self.send(method, path, |request| request).await?.json().await?)
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        finish: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> anyhow::Result<Response> {
        let request = self.http.request(method, format!("http://{}{path}", self.address));
        let request = finish(request.bearer_auth(self.token.expose()));
        let response = request.send().await.with_context(|| format!("cannot reach the runner at {}", self.address))?;
        let status = response.status();
        if !status.is_success() {
            let reason =
                response.json::<hotbed_protocol::Error>().await.map_or(status.to_string(), |error| error.message);
            bail!("the runner refused {path}: {reason}");
        }
        Ok(response)
    }
}

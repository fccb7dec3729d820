//! Calls to runners, over connections that are kept open.

use std::{net::SocketAddr, time::Duration};

use hotbed_protocol::{
    Error, ErrorKind, LogEntry, Metric, SandboxId, Secret,
    node::{Epoch, SetDeadline, Start, Started},
};
use reqwest::{Client, Method, RequestBuilder, Response};
use serde::de::DeserializeOwned;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough for a restore on a host that is emulated and busy.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// A deadline is set without the guest's help, and a report may be waiting for the answer.
const DEADLINE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Runners {
    client: Client,
    cluster_token: Secret,
}

/// One sandbox on one runner. A runner that does not answer reads as `Unavailable`.
pub(crate) struct Remote<'a> {
    runners: &'a Runners,
    address: SocketAddr,
    id: &'a SandboxId,
}

impl Runners {
    pub(crate) fn new(cluster_token: Secret) -> reqwest::Result<Self> {
        let client = Client::builder().no_proxy().tcp_nodelay(true).pool_idle_timeout(None).pool_max_idle_per_host(32);
        Ok(Self { client: client.connect_timeout(CONNECT_TIMEOUT).timeout(CALL_TIMEOUT).build()?, cluster_token })
    }

    pub(crate) fn at<'a>(&'a self, address: SocketAddr, id: &'a SandboxId) -> Remote<'a> {
        Remote { runners: self, address, id }
    }
}

impl Remote<'_> {
    pub(crate) async fn start(&self, start: &Start) -> Result<Started, Error> {
        self.read(self.request(Method::PUT, "").json(start)).await
    }

    pub(crate) async fn set_deadline(&self, deadline: SetDeadline) -> Result<(), Error> {
        self.send(self.request(Method::PUT, "/deadline").timeout(DEADLINE_TIMEOUT).json(&deadline)).await.map(drop)
    }

    pub(crate) async fn kill(&self, epoch: Epoch) -> Result<(), Error> {
        self.send(self.request(Method::DELETE, &format!("?epoch={epoch}"))).await.map(drop)
    }

    pub(crate) async fn metrics(&self) -> Result<Vec<Metric>, Error> {
        self.read(self.request(Method::GET, "/metrics")).await
    }

    pub(crate) async fn logs(&self) -> Result<Vec<LogEntry>, Error> {
        self.read(self.request(Method::GET, "/logs")).await
    }

    fn request(&self, method: Method, rest: &str) -> RequestBuilder {
        let url = format!("http://{}/v1/sandboxes/{}{rest}", self.address, self.id);
        self.runners.client.request(method, url).bearer_auth(self.runners.cluster_token.expose())
    }

    async fn read<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Error> {
        self.send(request).await?.json().await.map_err(|error| self.no_answer(error))
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        let response = request.send().await.map_err(|error| self.no_answer(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let unreadable =
            |_| Error::new(ErrorKind::Internal, format!("the runner at {} answered {status}", self.address));
        Err(response.json().await.unwrap_or_else(unreadable))
    }

    fn no_answer(&self, error: reqwest::Error) -> Error {
        let cause = Error::from_cause(ErrorKind::Unavailable, &error.without_url());
        Error::new(cause.kind, format!("the runner at {} did not answer: {cause}", self.address))
    }
}

//! Telling the pool manager how the node is, and taking its orders.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use hotbed_protocol::{
    NodeId, Secret, api,
    function::INTERNAL_PATH,
    node::{NODES_PATH, Orders, REPORT_INTERVAL, REPORTS_PATH, Report},
};
use reqwest::{Method, Response};
use serde::Serialize;

use crate::{
    error::{Doing, Error, describe},
    function::Logbook,
    node::Node,
};

const REPORT_LIMIT: Duration = Duration::from_secs(10);
/// How many versions' activity goes in one call.
const TOLD_AT_ONCE: usize = 16;

pub(crate) struct Reporter {
    client: reqwest::Client,
    origin: String,
    token: Secret,
}

impl Reporter {
    pub(crate) fn new(pool_manager: SocketAddr, token: Secret) -> Result<Self, Error> {
        let client = reqwest::Client::builder().no_proxy().tls_built_in_root_certs(false).timeout(REPORT_LIMIT).build();
        let client = client.map_err(io::Error::other).doing("make an HTTP client")?;
        Ok(Self { client, origin: format!("http://{pool_manager}"), token })
    }

    /// Reports for as long as it is polled.
    pub(crate) async fn keep_reporting(&self, node: &Arc<Node>) {
        let mut failing = false;
        loop {
            match self.report(node).await {
                Ok(()) if std::mem::take(&mut failing) => tracing::info!("the pool manager answers again"),
                Err(error) if !std::mem::replace(&mut failing, true) => {
                    tracing::warn!("cannot report to the pool manager, and will keep trying: {}", describe(&error));
                }
                _ => {}
            }
            let _ = tokio::time::timeout(REPORT_INTERVAL, node.news.notified()).await;
        }
    }

    async fn report(&self, node: &Arc<Node>) -> io::Result<()> {
        let report = node.report();
        node.obey(&report, &self.send(&report).await?).await;
        Ok(())
    }

    pub(crate) async fn send(&self, report: &Report) -> io::Result<Orders> {
        self.post(REPORTS_PATH, report).await?.json().await.map_err(io::Error::other)
    }

    /// Passes on the functions' logs and counts, for as long as it is polled.
    pub(crate) async fn keep_telling(&self, logbook: &Logbook) {
        loop {
            tokio::time::sleep(REPORT_INTERVAL).await;
            self.tell(logbook).await;
        }
    }

    /// What cannot be passed on waits for the next time.
    pub(crate) async fn tell(&self, logbook: &Logbook) {
        let mut untold = logbook.take();
        while let Some(start) = untold.len().checked_sub(1).map(|last| last.saturating_sub(TOLD_AT_ONCE - 1))
            && self.post(&format!("{INTERNAL_PATH}/activity"), &untold[start..]).await.is_ok()
        {
            untold.truncate(start);
        }
        logbook.put_back(untold);
    }

    /// How a node stands, after its drain has been begun or ended if `draining` says so.
    pub(crate) async fn standing(&self, node: &NodeId, draining: Option<bool>) -> io::Result<api::Node> {
        let (method, path) =
            (if draining.is_some() { Method::PUT } else { Method::GET }, format!("{NODES_PATH}/{node}"));
        self.call(method, &path, &draining).await?.json().await.map_err(io::Error::other)
    }

    async fn post(&self, path: &str, body: &(impl Serialize + ?Sized)) -> io::Result<Response> {
        self.call(Method::POST, path, body).await
    }

    async fn call(&self, method: Method, path: &str, body: &(impl Serialize + ?Sized)) -> io::Result<Response> {
        let request = self.client.request(method, format!("{}{path}", self.origin)).bearer_auth(self.token.expose());
        let response = request.json(body).send().await.map_err(io::Error::other)?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, said) = (response.status(), response.json::<hotbed_protocol::Error>().await);
        Err(io::Error::other(said.map_or(status.to_string(), |said| format!("{status}: {}", said.message))))
    }
}

//! Telling the pool manager how the node is, and taking its orders.

use std::{net::SocketAddr, time::Duration};

use hotbed_protocol::{
    Secret,
    node::{Orders, REPORT_INTERVAL, REPORTS_PATH, Report},
};

use crate::{
    error::{Doing, Error, describe},
    node::Node,
};

const REPORT_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Reporter {
    client: reqwest::Client,
    url: String,
    token: Secret,
}

impl Reporter {
    pub(crate) fn new(pool_manager: SocketAddr, token: Secret) -> Result<Self, Error> {
        let client = reqwest::Client::builder().no_proxy().tls_built_in_root_certs(false).timeout(REPORT_LIMIT).build();
        let client = client.map_err(std::io::Error::other).doing("make an HTTP client")?;
        Ok(Self { client, url: format!("http://{pool_manager}{REPORTS_PATH}"), token })
    }

    /// Reports for as long as it is polled.
    pub(crate) async fn keep_reporting(&self, node: &Node) {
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

    async fn report(&self, node: &Node) -> Result<(), reqwest::Error> {
        let report = node.report();
        node.obey(&report, &self.send(&report).await?).await;
        Ok(())
    }

    pub(crate) async fn send(&self, report: &Report) -> Result<Orders, reqwest::Error> {
        let response = self.client.post(&self.url).bearer_auth(self.token.expose()).json(report).send().await?;
        response.error_for_status()?.json().await
    }
}

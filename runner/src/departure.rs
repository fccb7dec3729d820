//! A runner whose VMs cannot outlive it drains its node before it stops, and ends that drain at its next start.

use std::{path::Path, time::Duration};

use hotbed_images::files;
use hotbed_protocol::{NodeId, api::NodeStatus, node::REPORT_INTERVAL};
use tokio::time::{sleep, timeout};

use crate::{
    error::{Error, describe},
    report::Reporter,
};

/// Stands in the data directory while the node's drain is the runner's own, and not an operator's.
const MARK_FILE: &str = "self-drained";

pub(crate) struct Departure<'a> {
    pub(crate) node: &'a NodeId,
    pub(crate) data_dir: &'a Path,
    pub(crate) reporter: &'a Reporter,
}

impl Departure<'_> {
    /// Ends the last run's drain, as soon as a pool manager answers.
    pub(crate) async fn come_back(&self) {
        let mark = self.data_dir.join(MARK_FILE);
        while mark.exists() {
            if self.reporter.standing(self.node, Some(false)).await.is_ok() {
                tracing::info!("the node takes sandboxes again");
                return files::remove(&mark).unwrap_or_else(|error| tracing::warn!("{}", describe(&error)));
            }
            sleep(REPORT_INTERVAL).await;
        }
    }

    /// Returns once the node has nothing left, or fails after `limit`.
    pub(crate) async fn drain(&self, limit: Duration) -> Result<(), Error> {
        tracing::info!("draining the node for up to {limit:?} before stopping");
        let mut problem = None;
        let drain = async {
            loop {
                match self.look().await {
                    Ok(node) if node.status == NodeStatus::Drained => return,
                    Ok(node) => problem = node.problem,
                    Err(error) => problem = Some(describe(&error)),
                }
                sleep(REPORT_INTERVAL / 2).await;
            }
        };
        let drained = timeout(limit, drain).await;
        drained.map_err(|_| Error::Undrained(problem.unwrap_or_else(|| "the time is over".into())))
    }

    /// Begins the drain, unless it is under way.
    async fn look(&self) -> std::io::Result<hotbed_protocol::api::Node> {
        let node = self.reporter.standing(self.node, None).await?;
        match node.status {
            NodeStatus::Ready => files::write_durably(self.data_dir, MARK_FILE, b"").map_err(std::io::Error::other)?,
            NodeStatus::Cordoned => {}
            _ => return Ok(node),
        }
        self.reporter.standing(self.node, Some(true)).await
    }
}

//! The gauges of the pool manager that decides.

use hotbed_observe::{Role, Scrapes, names};
use hotbed_protocol::api::NodeStatus::{Cordoned, Drained, Draining, Lost, Ready, Silent};
use metrics::{counter, gauge};

use crate::Manager;

impl Manager {
    /// Sets them for each scrape, for as long as it is polled.
    pub(crate) async fn keep_measuring(&self) {
        let mut scrapes = Scrapes::of(Role::PoolManager);
        // A counter that appeared with its first count would hide that from a rate.
        for reason in ["killed", "expired", "lost"] {
            counter!(names::SANDBOXES_ENDED, "reason" => reason).increment(0);
        }
        for outcome in ["delivered", "failed", "abandoned"] {
            counter!(names::WEBHOOK_ATTEMPTS, "outcome" => outcome).increment(0);
        }
        loop {
            scrapes.next().await;
            if !self.catalog.is_shared() {
                gauge!(names::LEADING).set(1);
            }
            let nodes = self.nodes();
            for status in [Ready, Cordoned, Draining, Drained, Silent, Lost] {
                let count = nodes.iter().filter(|node| node.status == status).count();
                gauge!(names::NODES, "status" => format!("{status:?}").to_lowercase()).set(count as f64);
            }
        }
    }
}

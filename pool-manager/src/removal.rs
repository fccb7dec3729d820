//! Takes deleted snapshots out of the repository. No report need list one, so the catalog remembers each until a
//! runner has said that it is gone.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use hotbed_protocol::{NodeId, SnapshotId};

use crate::{Manager, error::Result, templates::Deleted};

const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How long a client's delete waits for the removal, which goes on without it.
const PATIENCE: Duration = Duration::from_secs(20);
const AT_ONCE: usize = 8;
const PAGE: u16 = 256;

impl Manager {
    /// Works without a runner too.
    pub(crate) async fn delete_template(&self, tenant: &str, reference: &str) -> Result<()> {
        self.clear_away(self.templates.delete(tenant, reference).await?).await;
        Ok(())
    }

    pub(crate) async fn clear_away(&self, deleted: Deleted) {
        for id in &deleted.unfinished {
            self.builds.jobs.cancel(id, "it was deleted");
        }
        let removals = stream::iter(0..deleted.builds.len()).for_each_concurrent(AT_ONCE, |n| {
            let build = &deleted.builds[n];
            self.remove_snapshot(&build.snapshot, &build.node)
        });
        let _ = tokio::time::timeout(PATIENCE, removals).await;
    }

    pub(crate) async fn keep_removing(&self) {
        loop {
            let _ = tokio::time::timeout(RETRY_INTERVAL, self.doomed.notified()).await;
            if let Err(error) = self.remove_doomed().await {
                tracing::warn!("cannot look for deleted snapshots: {error}");
            }
        }
    }

    pub(crate) async fn remove_doomed(&self) -> sqlx::Result<()> {
        let mut after = None;
        loop {
            let page = self.catalog.doomed(after.as_ref(), PAGE).await?;
            let Some((last, _)) = page.last() else { return Ok(()) };
            after = Some(last.clone());
            let removals = stream::iter(page).for_each_concurrent(AT_ONCE, |(id, maker)| async move {
                // One that was only reserved may have been published since. Once its lock is free, its row is final.
                if !self.taking.is_locked(&id) && self.catalog.is_deleted(&id).await.unwrap_or(false) {
                    self.remove_snapshot(&id, &maker).await;
                }
            });
            removals.await;
        }
    }

    /// Asks its maker, and then the others. Any of those that have it in their caches hear when they next report.
    async fn remove_snapshot(&self, id: &SnapshotId, maker: &NodeId) {
        let mut nodes = self.fleet.reporting();
        nodes.sort_by_key(|node| node != maker);
        for node in nodes {
            match async { self.runners.delete_snapshot(self.fleet.address(&node)?, id).await }.await {
                Ok(()) => {
                    if let Err(error) = self.catalog.set_removed(id).await {
                        tracing::warn!("cannot store that snapshot {id} is removed: {error}");
                    }
                    return;
                }
                Err(error) => tracing::warn!("snapshot {id} will be removed later: {error}"),
            }
        }
    }
}

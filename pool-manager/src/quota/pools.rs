//! A warm VM costs a node what a sandbox does, so a tenant's pools get only the seats that its sandboxes leave.

use std::collections::{BTreeMap, HashMap, HashSet};

use axum::http::StatusCode;
use hotbed_protocol::{SnapshotId, node::Report};

use crate::{
    Manager, catalog,
    error::{ApiError, Result},
    templates::{Found, Shelf},
};

impl Manager {
    /// How many warm VMs the node that reports is to keep of each snapshot.
    pub(crate) async fn pool_targets(&self, report: &Report) -> sqlx::Result<BTreeMap<SnapshotId, u32>> {
        let shelf = self.templates.shelf();
        let held = report.snapshots.iter().filter_map(|held| shelf.holding(&held.id));
        let pools: Vec<_> = held.filter(|found| found.pool_size(&self.settings) > 0).collect();
        let owners: HashSet<_> =
            pools.iter().filter(|found| !found.template.builtin).map(|found| &found.template.tenant).collect();
        let mut allowed = HashMap::new();
        for tenant in owners {
            let Some(most) = self.sandbox_quota(tenant) else { continue };
            let mut free = most.saturating_sub(self.catalog.count_sandboxes(tenant, catalog::now()).await?.0);
            for (found, size) in self.pools_of(&shelf, tenant) {
                allowed.insert(&found.build.snapshot, size.min(free));
                free = free.saturating_sub(size);
            }
        }
        let target = |found: &Found<'_>| {
            let snapshot = &found.build.snapshot;
            let size = allowed.get(snapshot).copied().unwrap_or_else(|| found.pool_size(&self.settings));
            (snapshot.clone(), self.fleet.pool_target(found.wanted(), size, &report.node))
        };
        Ok(pools.iter().map(target).collect())
    }

    /// Refuses to grow a pool to a size that could never be reached.
    pub(crate) fn check_pool(&self, shelf: &Shelf, pool: &Found<'_>, size: u32) -> Result<()> {
        let tenant = &pool.template.tenant;
        let grows = !pool.template.builtin && size > pool.pool_size(&self.settings);
        let Some(most) = self.sandbox_quota(tenant).filter(|_| grows) else { return Ok(()) };
        let others = self.pools_of(shelf, tenant).filter(|(found, _)| found.build.id != pool.build.id);
        let total = others.fold(size, |total, (_, size)| total.saturating_add(size));
        if total <= most {
            return Ok(());
        }
        let message =
            format!("tenant {tenant:?} would have {total} warm VMs in its pools, and its quota is {most} sandboxes");
        Err(ApiError::new(StatusCode::FORBIDDEN, message).coded("quota_sandboxes"))
    }

    /// The pools of a tenant's own templates with their sizes, always in the same order.
    pub(super) fn pools_of<'a>(&'a self, shelf: &'a Shelf, tenant: &'a str) -> impl Iterator<Item = (Found<'a>, u32)> {
        let tagged = shelf.builds_of(tenant).filter_map(|build| shelf.holding(&build.snapshot));
        tagged.filter_map(|found| {
            Some(found.pool_size(&self.settings)).filter(|&size| size > 0).map(|size| (found, size))
        })
    }

    fn sandbox_quota(&self, tenant: &str) -> Option<u32> {
        self.tenants.get(tenant).ok()?.quotas().sandboxes
    }
}

//! A warm VM costs a node what a sandbox does, so a tenant's pools get only the seats that its sandboxes leave.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Instant,
};

use axum::http::StatusCode;
use hotbed_protocol::{SnapshotId, node::Report};

use crate::{
    Manager,
    catalog::{self, DEFAULT_TAG, OPERATOR},
    error::{ApiError, Result},
    templates::Found,
};

impl Manager {
    /// How many warm VMs the node that reports is to keep of each snapshot.
    pub(crate) async fn pool_targets(&self, report: &Report) -> sqlx::Result<BTreeMap<SnapshotId, u32>> {
        let builtin = report.snapshots.iter().filter(|held| held.builtin.is_some());
        let builtin = builtin.filter_map(|held| self.templates.shelf().holding(&held.id));
        let mut pools: Vec<_> = builtin.filter_map(|found| Some((found.pool_size(&self.settings)?, found))).collect();
        let mut seats = HashMap::new();
        for (found, mut size) in self.pools() {
            let tenant = &found.template.tenant;
            if let Some(most) = self.sandbox_quota(tenant) {
                let free = match seats.get(tenant) {
                    Some(&free) => free,
                    None => most.saturating_sub(self.catalog.count_sandboxes(tenant, catalog::now()).await?.0),
                };
                size = size.min(free);
                seats.insert(tenant.clone(), free - size);
            }
            pools.push((size, found));
        }
        let target = |(size, found): &(u32, Found)| {
            (found.build.snapshot.clone(), self.fleet.pool_target(found.wanted(), *size, &report.node))
        };
        Ok(pools.iter().map(target).filter(|&(_, target)| target > 0).collect())
    }

    /// Counts a create towards the pool that a built template earns, unless it has a size.
    pub(crate) fn note_demand(&self, found: &Found) {
        let is_built = !found.template.is_builtin() && found.build.source.is_none();
        if is_built && found.largest_pool_size(&self.settings).is_none() {
            self.demand.lock().note(&found.build.snapshot, self.settings.pool_size, Instant::now());
        }
    }

    /// The size that was set for a tag's pool, or else the one that its build has earned.
    pub(crate) fn pool_size(&self, pool: &Found) -> u32 {
        let earned = || self.earned_pools().find(|(found, _)| found.build.id == pool.build.id).map(|(_, size)| size);
        pool.pool_size(&self.settings).or_else(earned).unwrap_or(0)
    }

    /// Refuses to grow a pool to a size that could never be reached.
    pub(crate) fn check_pool(&self, pool: &Found, size: u32) -> Result<()> {
        let tenant = &pool.template.tenant;
        let grows = !pool.template.is_builtin() && size > pool.pool_size(&self.settings).unwrap_or(0);
        let Some(most) = self.sandbox_quota(tenant).filter(|_| grows) else { return Ok(()) };
        let is_other = |found: &Found| &found.template.tenant == tenant && found.build.id != pool.build.id;
        let others = self.set_pools().into_iter().filter(|(found, _)| is_other(found));
        let total = others.fold(size, |total, (_, size)| total.saturating_add(size));
        if total <= most {
            return Ok(());
        }
        let message =
            format!("tenant {tenant:?} would have {total} warm VMs in its pools, and its quota is {most} sandboxes");
        Err(ApiError::new(StatusCode::FORBIDDEN, message).coded("quota_sandboxes"))
    }

    /// Every pool that is not a built-in template's, with its size. Those whose size was set come first.
    pub(super) fn pools(&self) -> Vec<(Found, u32)> {
        self.set_pools().into_iter().chain(self.earned_pools()).collect()
    }

    /// Always in the same order. The tags of one build share a pool.
    fn set_pools(&self) -> Vec<(Found, u32)> {
        let shelf = self.templates.shelf();
        let named = self.settings.pool_sizes.keys().filter_map(|key| {
            let (tenant, name) = key.split_once('/').unwrap_or((OPERATOR, key));
            Found::of(&shelf.named(tenant, name).filter(|template| !template.is_builtin())?, DEFAULT_TAG)
        });
        let pooled = shelf.pooled();
        let tagged = pooled.iter().flat_map(|template| {
            template.tags.iter().filter(|tag| tag.pool_size.is_some()).filter_map(|tag| Found::of(template, &tag.tag))
        });
        let mut seen = HashSet::new();
        let builds = named.chain(tagged).filter(|found| seen.insert(found.build.id.clone()));
        builds.filter_map(|found| found.largest_pool_size(&self.settings).map(|size| (found, size))).collect()
    }

    fn earned_pools(&self) -> impl Iterator<Item = (Found, u32)> {
        let sizes = self.demand.lock().sizes(self.settings.pool_size, Instant::now());
        let pools = sizes.into_iter().filter_map(|(id, size)| Some((self.templates.shelf().holding(&id)?, size)));
        pools.filter(|(found, _)| found.largest_pool_size(&self.settings).is_none())
    }

    fn sandbox_quota(&self, tenant: &str) -> Option<u32> {
        self.tenants.get(tenant).ok()?.quotas().sandboxes
    }
}

//! How many warm VMs each node keeps of each snapshot: minimums, then reservations, then what demand needs.
//!
//! A warm VM costs a node what a sandbox does, so a tenant's pools get only the seats that its sandboxes and instances
//! leave.

mod book;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

use axum::http::StatusCode;
use hotbed_protocol::{
    SnapshotId,
    api::{BASE_TEMPLATE, Pool, PoolEntry, Reserve},
    node::Report,
};
use hotbed_sizing::Want;

pub(crate) use self::book::Book;
use crate::{
    Manager,
    catalog::{DEFAULT_TAG, Kind, OPERATOR},
    error::{ApiError, Result},
    templates::Found,
};

const USUAL_RESERVATION_S: u32 = 300;
const LONGEST_RESERVATION_S: u32 = 3600;

/// The sizes between which a pool follows demand.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Bounds {
    /// Over all nodes.
    pub(crate) least: u32,
    /// What demand may earn on one node, which is none for a pool of a fixed size.
    pub(crate) most: u32,
}

/// What is left of each tenant's seats, as its pools are served in turn.
struct Seats<'a>(&'a Manager, HashMap<String, Option<u32>>);

impl Seats<'_> {
    async fn take(&mut self, tenant: &str, wanted: u32) -> sqlx::Result<u32> {
        if wanted > 0 && !self.1.contains_key(tenant) {
            let spare = self.0.spare_seats(tenant).await?;
            self.1.insert(tenant.into(), spare.map(|spare| spare.saturating_sub(self.0.instances_of_tenant(tenant))));
        }
        let Some(Some(free)) = self.1.get_mut(tenant) else { return Ok(wanted) };
        let taken = wanted.min(*free);
        *free -= taken;
        Ok(taken)
    }
}

impl Manager {
    /// How many warm VMs the node that reports is to keep of each snapshot.
    pub(crate) async fn pool_targets(&self, report: &Report) -> sqlx::Result<BTreeMap<SnapshotId, u32>> {
        let (now, shelf, node) = (Instant::now(), self.templates.shelf(), &report.node);
        self.pool_book.lock().hear(report, now);
        for used in &report.pools.used {
            // A create is counted as it is made, where its tenant is known.
            if let Some(pool) = shelf.holding(&used.snapshot).filter(|pool| pool.template.kind == Kind::Function) {
                self.pool_book.lock().use_up(&pool, &pool.template.tenant, used.starts_ms_ago.len() as u32);
            }
        }
        let builtin =
            report.snapshots.iter().filter(|held| held.builtin.is_some()).filter_map(|held| shelf.holding(&held.id));
        let in_use = self.pool_book.lock().snapshots(Some(node));
        let is_open = self.fleet.takes_more(node);
        let pools = Vec::from_iter(builtin.chain(self.pools_among(&in_use)).filter(|_| is_open));

        let (mut seats, mut wants) = (Seats(self, HashMap::new()), Vec::new());
        for pool in &pools {
            let least = self.bounds(pool).least;
            let least =
                if pool.template.is_builtin() { least } else { seats.take(&pool.template.tenant, least).await? };
            let (mut all, reservations) = (least, self.pool_book.lock().reserved(pool, now));
            for (tenant, left) in reservations {
                all += seats.take(&tenant, left).await?;
            }
            let [minimum, all] = [least, all]
                .map(|size| self.fleet.pool_target(pool.wanted(), self.fleet.attainable(pool.needs()), size, node));
            let (demand, mib) = self.pool_book.lock().demand(node, &pool.build.snapshot, now);
            wants.push(Want { minimum, reserved: all.saturating_sub(minimum), demand, mib });
        }
        let nodes = self.pool_book.lock().node_count().max(1);
        for (pool, want) in pools.iter().zip(&mut wants) {
            let (assured, demand) =
                (want.minimum + want.reserved, want.demand.min(self.bounds(pool).most).min(report.max_sandboxes));
            let more = demand.saturating_sub(assured);
            // Every other node may ask for as many.
            let seated = if pool.template.is_builtin() {
                more
            } else {
                seats.take(&pool.template.tenant, more * nodes).await? / nodes
            };
            want.demand = demand.min(assured + seated);
        }
        let sizes = pools.iter().zip(hotbed_sizing::share(report.pools.budget_mib, &wants));
        let sizes =
            sizes.filter(|(_, size)| *size > 0).map(|(pool, size)| (pool.build.snapshot.clone(), size)).collect();
        self.pool_book.lock().grant(node, &sizes);
        Ok(sizes)
    }

    /// A pool as a tenant sees it.
    pub(crate) fn show_pool(&self, pool: &Found, tenant: &str) -> Pool {
        let (book, set) = (self.pool_book.lock(), pool.pool_bounds(&self.settings));
        let (reservations, granted) = (book.reserved(pool, Instant::now()), book.granted(pool));
        drop(book);
        let Bounds { least, most } = set.unwrap_or_else(|| self.usual_bounds(pool));
        let assured = reservations.iter().fold(least, |sum, (_, left)| sum.saturating_add(*left));
        let size = if most > 0 { assured.max(granted) } else { assured };
        Pool {
            size,
            minimum: (size > least).then_some(least),
            warm: self.fleet.warm(pool.wanted()),
            reserved: reservations.iter().find(|(holder, _)| holder == tenant).map(|(_, left)| *left),
        }
    }

    /// That of `base`, and those of a tenant's templates that have warm VMs or have had a create lately.
    pub(crate) fn list_pools(&self, tenant: &str) -> Vec<PoolEntry> {
        let mut in_use = self.pool_book.lock().started(tenant);
        in_use.extend(self.pool_book.lock().snapshots(None));
        let is_own = |pool: &Found| pool.template.tenant == tenant && pool.template.kind != Kind::Function;
        let base = self.templates.shelf().builtin(BASE_TEMPLATE).and_then(|base| Found::of(&base, DEFAULT_TAG));
        let entry = |found: Found| {
            let (hits, misses) = self.pool_book.lock().hits_and_misses(&found, tenant);
            PoolEntry {
                template_id: found.template.id.clone(),
                name: found.template.names.first().cloned(),
                tag: found.tag.as_ref().map(|tag| tag.tag.clone()),
                pool: self.show_pool(&found, tenant),
                hits,
                misses,
            }
        };
        base.into_iter().chain(self.pools_among(&in_use).into_iter().filter(is_own)).map(entry).collect()
    }

    /// Replaces a tenant's reservation in a pool.
    pub(crate) async fn reserve(
        &self,
        pool: &Found,
        tenant: &str,
        Reserve { count, timeout }: Reserve,
    ) -> Result<Pool> {
        let (seconds, now) = (timeout.unwrap_or(USUAL_RESERVATION_S), Instant::now());
        if !(1..=LONGEST_RESERVATION_S).contains(&seconds) {
            return Err(ApiError::invalid(format!(
                "timeout is {seconds}, and must be from 1 to {LONGEST_RESERVATION_S}"
            )));
        }
        if pool.template.is_builtin() && pool.pinned() {
            return Err(ApiError::invalid("a built-in template is reserved by its bare name"));
        }
        if let Some(spare) = self.spare_seats(tenant).await?.filter(|&spare| count > spare) {
            let message = format!("count is {count}, and the quota of tenant {tenant:?} leaves {spare} seats");
            return Err(ApiError::new(StatusCode::FORBIDDEN, message).coded("quota_sandboxes"));
        }
        let capacity = self.pool_book.lock().capacity(pool, now);
        if count > capacity {
            let message =
                format!("count is {count}, and the nodes' memory for pools holds {capacity} (memory.pool_percent)");
            return Err(ApiError::new(StatusCode::CONFLICT, message).coded("pool_budget"));
        }
        self.pool_book.lock().reserve(pool, tenant, count, now + Duration::from_secs(seconds.into()));
        Ok(self.show_pool(pool, tenant))
    }

    /// Refuses to grow a pool to a size that could never be reached.
    pub(crate) fn check_pool(&self, pool: &Found, size: u32) -> Result<()> {
        let tenant = &pool.template.tenant;
        let grows = !pool.template.is_builtin() && size > pool.pool_bounds(&self.settings).unwrap_or_default().least;
        let Some(most) = self.sandbox_quota(tenant).filter(|_| grows) else { return Ok(()) };
        let is_other = |found: &Found| &found.template.tenant == tenant && found.build.id != pool.build.id;
        let others = self.pools_among(&[]).into_iter().filter(is_other);
        let total = others.fold(size, |total, other| total.saturating_add(self.bounds(&other).least));
        if total <= most {
            return Ok(());
        }
        let message =
            format!("tenant {tenant:?} would have {total} warm VMs in its pools, and its quota is {most} sandboxes");
        Err(ApiError::new(StatusCode::FORBIDDEN, message).coded("quota_sandboxes"))
    }

    /// Every pool that is not a built-in template's.
    pub(crate) fn pools(&self) -> Vec<Found> {
        let in_use = self.pool_book.lock().snapshots(None);
        self.pools_among(&in_use)
    }

    /// Those that have a minimum, always in the same order, and then those of these snapshots. The tags of one build
    /// share a pool.
    fn pools_among(&self, snapshots: &[SnapshotId]) -> Vec<Found> {
        let shelf = self.templates.shelf();
        let named = self.settings.pool_sizes.keys().filter_map(|key| {
            let (tenant, name) = key.split_once('/').unwrap_or((OPERATOR, key));
            Found::of(&shelf.named(tenant, name)?, DEFAULT_TAG)
        });
        let pooled = shelf.pooled();
        let tagged = pooled.iter().flat_map(|template| {
            template.tags.iter().filter(|tag| tag.pool_size.is_some()).filter_map(|tag| Found::of(template, &tag.tag))
        });
        let all =
            named.chain(tagged).chain(self.standing_pools()).chain(snapshots.iter().filter_map(|id| shelf.holding(id)));
        let mut seen = HashSet::new();
        all.filter(|found| !found.template.is_builtin() && seen.insert(found.build.id.clone())).collect()
    }

    fn bounds(&self, pool: &Found) -> Bounds {
        let set = if pool.template.is_builtin() { Found::pool_bounds } else { Found::widest_pool_bounds };
        set(pool, &self.settings).unwrap_or_else(|| self.usual_bounds(pool))
    }

    /// A snapshot of a sandbox earns no pool, since most are started once.
    fn usual_bounds(&self, pool: &Found) -> Bounds {
        let earns = pool.build.source.is_none() && self.settings.pool_size > 0;
        let usual = Bounds { least: 0, most: if earns { self.settings.max_pool_size } else { 0 } };
        let own = self.function_pool_bounds(pool);
        own.map_or(usual, |own| Bounds { least: own.least, most: own.most.min(usual.most) })
    }
}

//! What the sizes of pools rest on: each node's demand, and callers' reservations. A restart forgets it.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use hotbed_protocol::{
    NodeId, SnapshotId,
    node::{REPORT_INTERVAL, Report},
};
use hotbed_sizing::{Demand, Refill};

use crate::{placement::SILENCE, templates::Found};

/// What a warm VM is taken to cost on a node that has not said yet.
const USUAL_MIB: u32 = 64;
/// How long after its last create a pool's counts are kept, and for how many pools of a tenant.
const COUNTED_FOR: Duration = Duration::from_secs(3600);
const MAX_COUNTED: usize = 256;

pub(crate) struct Book {
    origin: Instant,
    swept_at: Instant,
    nodes: HashMap<NodeId, NodeBook>,
    /// By pool, and then by tenant.
    reservations: BTreeMap<(String, String), Reservation>,
    /// By tenant, and then by pool.
    starts: HashMap<String, HashMap<String, Starts>>,
}

struct NodeBook {
    heard_at: Instant,
    budget_mib: u32,
    used: HashMap<SnapshotId, (Demand, u32)>,
    granted: BTreeMap<SnapshotId, u32>,
}

/// A tenant's creates from one pool.
struct Starts {
    snapshot: SnapshotId,
    last_at: Instant,
    hits: u64,
    misses: u64,
}

struct Reservation {
    snapshot: SnapshotId,
    left: u32,
    until: Instant,
}

impl Default for Book {
    fn default() -> Self {
        let (now, (nodes, reservations, starts)) = (Instant::now(), Default::default());
        Self { origin: now, swept_at: now, nodes, reservations, starts }
    }
}

/// Each node has its own build of a built-in template, and they are one pool.
fn key(pool: &Found) -> String {
    if pool.template.is_builtin() { pool.template.id.clone() } else { pool.build.id.clone() }
}

impl Book {
    pub(super) fn hear(&mut self, report: &Report, now: Instant) {
        if now - self.swept_at >= REPORT_INTERVAL {
            self.nodes.retain(|_, node| now - node.heard_at < SILENCE);
            self.starts.values_mut().for_each(|pools| pools.retain(|_, starts| now - starts.last_at < COUNTED_FOR));
            self.swept_at = now;
        }
        self.reservations.retain(|_, reservation| reservation.left > 0 && now < reservation.until);
        let (seconds, budget_mib) = ((now - self.origin).as_secs_f64(), report.pools.budget_mib);
        let new = || NodeBook { heard_at: now, budget_mib, used: HashMap::new(), granted: BTreeMap::new() };
        let node = self.nodes.entry(report.node.clone()).or_insert_with(new);
        (node.heard_at, node.budget_mib) = (now, budget_mib);
        node.used.retain(|_, (demand, _)| demand.size(seconds) > 0);
        for told in &report.pools.used {
            let (demand, mib) = node.used.entry(told.snapshot.clone()).or_default();
            let refill = Refill { seconds: f64::from(told.refill_ms) / 1e3, lanes: report.pools.lanes };
            told.starts_ms_ago.iter().for_each(|&ago| demand.note(seconds - f64::from(ago) / 1e3, refill));
            *mib = told.warm_mib;
        }
    }

    /// The size that a node's demand needs, and the memory of one warm VM there.
    pub(super) fn demand(&self, node: &NodeId, snapshot: &SnapshotId, now: Instant) -> (u32, u32) {
        let used = self.nodes.get(node).and_then(|node| node.used.get(snapshot));
        used.map_or((0, USUAL_MIB), |(demand, mib)| (demand.size((now - self.origin).as_secs_f64()), *mib))
    }

    /// The snapshots that have a reservation, or demand: on one node, or on any.
    pub(super) fn snapshots(&self, only: Option<&NodeId>) -> Vec<SnapshotId> {
        let nodes = only.map_or_else(|| Vec::from_iter(self.nodes.values()), |id| Vec::from_iter(self.nodes.get(id)));
        let mut used = Vec::from_iter(nodes.into_iter().flat_map(|node| node.used.keys()));
        used.sort();
        self.reservations.values().map(|reservation| &reservation.snapshot).chain(used).cloned().collect()
    }

    pub(super) fn node_count(&self) -> u32 {
        self.nodes.len() as u32
    }

    pub(super) fn grant(&mut self, node: &NodeId, sizes: &BTreeMap<SnapshotId, u32>) {
        self.nodes.get_mut(node).into_iter().for_each(|node| node.granted = sizes.clone());
    }

    /// How many warm VMs the nodes were last told to keep together.
    pub(super) fn granted(&self, pool: &Found) -> u32 {
        let builds =
            pool.template.builds.iter().filter(|build| pool.template.is_builtin() || build.id == pool.build.id);
        builds.flat_map(|build| self.nodes.values().filter_map(|node| node.granted.get(&build.snapshot))).sum()
    }

    /// How many warm VMs of a pool the nodes' budgets would hold, if they had no other.
    pub(super) fn capacity(&self, pool: &Found, now: Instant) -> u32 {
        let on =
            |(id, node): (&NodeId, &NodeBook)| node.budget_mib / self.demand(id, &pool.build.snapshot, now).1.max(1);
        self.nodes.iter().map(on).fold(0, u32::saturating_add)
    }

    pub(super) fn reserve(&mut self, pool: &Found, tenant: &str, count: u32, until: Instant) {
        let reservation = Reservation { snapshot: pool.build.snapshot.clone(), left: count, until };
        self.reservations.insert((key(pool), tenant.into()), reservation);
    }

    /// What is left of each tenant's reservation in a pool.
    pub(super) fn reserved(&self, pool: &Found, now: Instant) -> Vec<(String, u32)> {
        let key = key(pool);
        let all = self.reservations.range((key.clone(), String::new())..).take_while(|((pool, _), _)| *pool == key);
        let live = all.filter(|(_, reservation)| reservation.left > 0 && now < reservation.until);
        live.map(|((_, tenant), reservation)| (tenant.clone(), reservation.left)).collect()
    }

    /// Counts starts against a tenant's reservation.
    pub(crate) fn use_up(&mut self, pool: &Found, tenant: &str, starts: u32) {
        if !self.reservations.is_empty()
            && let Some(reservation) = self.reservations.get_mut(&(key(pool), tenant.into()))
        {
            reservation.left = reservation.left.saturating_sub(starts);
        }
    }

    pub(crate) fn count_start(&mut self, pool: &Found, tenant: &str, was_warm: bool) {
        let (pools, key, last_at) = (self.starts.entry(tenant.into()).or_default(), key(pool), Instant::now());
        if pools.len() < MAX_COUNTED || pools.contains_key(&key) {
            let new = Starts { snapshot: pool.build.snapshot.clone(), last_at, hits: 0, misses: 0 };
            let starts = pools.entry(key).or_insert(new);
            starts.last_at = last_at;
            *if was_warm { &mut starts.hits } else { &mut starts.misses } += 1;
        }
    }

    /// The snapshots that a tenant has started lately.
    pub(super) fn started(&self, tenant: &str) -> Vec<SnapshotId> {
        self.starts.get(tenant).into_iter().flat_map(HashMap::values).map(|starts| starts.snapshot.clone()).collect()
    }

    pub(super) fn hits_and_misses(&self, pool: &Found, tenant: &str) -> (u64, u64) {
        self.starts.get(tenant).and_then(|pools| pools.get(&key(pool))).map_or((0, 0), |it| (it.hits, it.misses))
    }

    pub(crate) fn forget_tenant(&mut self, tenant: &str) {
        self.starts.remove(tenant);
        self.reservations.retain(|(_, holder), _| holder != tenant);
    }
}

//! The node's warm VMs, and how they are refilled.

mod warm;

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use hotbed_observe::{names, phase};
use hotbed_protocol::{
    SnapshotId,
    node::{PoolUse, Pools, Resources},
};
use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinSet};

pub(crate) use self::warm::{WarmVm, stand_in};
use crate::{
    error::{describe, longer},
    library::Stored,
    node::Node,
    pressure::{Probe, cores, start_mib},
};

/// How often the pool looks for warm VMs that have died.
const INSPECTION: Duration = Duration::from_secs(1);
/// After a failure a shelf waits this many times as long as the attempt took, so that it cannot starve the others.
const PENALTY: u32 = 4;
/// How long no refill begins beside a restore that a client waits for. One that takes longer waits for something else.
const PRECEDENCE: Duration = Duration::from_secs(2);
/// What a refill is taken to last before the first has been timed.
const USUAL_REFILL: Duration = Duration::from_millis(500);
/// The most starts of one snapshot, and the most snapshots, that wait to be reported.
const MAX_UNTOLD: usize = 4096;

/// The warm VMs of one snapshot.
struct Shelf {
    snapshot: Arc<Stored>,
    target: usize,
    ready: VecDeque<WarmVm>,
    coming: usize,
    /// When it last failed, and how long it waits from then.
    backoff: Option<(Instant, Duration)>,
    /// A running mean of how long its refills took.
    refill: Option<Duration>,
}

impl Shelf {
    fn new(snapshot: Arc<Stored>) -> Self {
        Self { snapshot, target: 0, ready: VecDeque::new(), coming: 0, backoff: None, refill: None }
    }

    /// What one more is expected to take, under the VMM that needs the most.
    fn start_mib(&self) -> i64 {
        start_mib(self.snapshot.resources, true)
    }
}

/// The node's warm VMs.
#[derive(Default)]
pub(crate) struct Pool {
    shelves: Mutex<HashMap<SnapshotId, Shelf>>,
    changed: Notify,
    /// While the node is short of memory, no VM is added.
    closed: AtomicBool,
    /// The starts that the pool manager has not heard of, with the size of their guests.
    starts: Mutex<HashMap<SnapshotId, (Resources, Vec<Instant>)>>,
    /// When each restore began that a client waits for.
    urgent: Mutex<Vec<Weak<Instant>>>,
}

/// Holds refills back, until it is dropped.
pub(crate) struct Precedence<'a>(&'a Pool, Option<Arc<Instant>>);

impl Drop for Precedence<'_> {
    fn drop(&mut self) {
        self.1 = None;
        self.0.refill();
    }
}

/// Half of the cores stay free for the sandboxes themselves.
fn lanes() -> usize {
    (cores() / 2).max(1)
}

impl Pool {
    /// Sets how many warm VMs to keep of each snapshot. Those that are not named get none.
    pub(crate) fn set_targets(&self, targets: impl IntoIterator<Item = (Arc<Stored>, u32)>) {
        let mut shelves = self.shelves.lock();
        shelves.values_mut().for_each(|shelf| shelf.target = 0);
        for (snapshot, target) in targets.into_iter().filter(|(_, target)| *target > 0) {
            let id = snapshot.id.clone();
            shelves.entry(id).or_insert(Shelf::new(snapshot)).target = target as usize;
        }
        shelves.retain(|_, shelf| shelf.target > 0);
        shelves.values_mut().for_each(|shelf| shelf.ready.truncate(shelf.target));
        self.changed.notify_one();
    }

    pub(crate) fn remove(&self, snapshot: &SnapshotId) {
        self.shelves.lock().remove(snapshot);
    }

    pub(crate) fn ready(&self, snapshot: &SnapshotId) -> u32 {
        let alive = |shelf: &Shelf| shelf.ready.iter().filter(|vm| vm.vm.process.is_alive()).count();
        self.shelves.lock().get(snapshot).map_or(0, alive) as u32
    }

    /// Counts a start, and takes the warm VM that has waited longest. Call [`Self::refill`] once it is claimed.
    pub(crate) fn take(&self, snapshot: &Stored) -> Option<WarmVm> {
        let mut starts = self.starts.lock();
        if starts.len() < MAX_UNTOLD {
            let (_, times) = starts.entry(snapshot.id.clone()).or_insert((snapshot.resources, Vec::new()));
            times.extend((times.len() < MAX_UNTOLD).then(Instant::now));
        }
        drop(starts);
        let first =
            |shelf: &mut Shelf| std::iter::from_fn(|| shelf.ready.pop_front()).find(|vm| vm.vm.process.is_alive());
        let taken = self.shelves.lock().get_mut(&snapshot.id).and_then(first);
        metrics::counter!(names::POOL_CLAIMS, "result" => if taken.is_some() { "hit" } else { "miss" }).increment(1);
        taken
    }

    pub(crate) fn refill(&self) {
        self.changed.notify_one();
    }

    /// For a restore that a client waits for.
    pub(crate) fn give_way(&self) -> Precedence<'_> {
        let began = Arc::new(Instant::now());
        self.urgent.lock().push(Arc::downgrade(&began));
        Precedence(self, Some(began))
    }

    fn must_give_way(&self) -> bool {
        let mut urgent = self.urgent.lock();
        urgent.retain(|began| began.upgrade().is_some_and(|began| began.elapsed() < PRECEDENCE));
        !urgent.is_empty()
    }

    /// What the pool manager sizes the pools by.
    pub(crate) fn usage(&self, node: &Node) -> Pools {
        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u32::MAX);
        let (mut starts, budget_mib) = (self.starts.lock().clone(), node.admission.memory.pool_budget_mib());
        let shelves = self.shelves.lock();
        for (id, shelf) in &*shelves {
            starts.entry(id.clone()).or_insert((shelf.snapshot.resources, Vec::new()));
        }
        let used = starts.into_iter().map(|(snapshot, (resources, times))| {
            let shelf = shelves.get(&snapshot);
            let measured = shelf.and_then(|shelf| Some(shelf.ready.back()?.probe.own_mib()));
            PoolUse {
                starts_ms_ago: times.iter().map(|at| millis(at.elapsed())).collect(),
                refill_ms: millis(shelf.and_then(|shelf| shelf.refill).unwrap_or(USUAL_REFILL)),
                warm_mib: measured.unwrap_or(start_mib(resources, node.host.emulated)).try_into().unwrap_or(0).max(1),
                snapshot,
            }
        });
        Pools { budget_mib, lanes: lanes() as u32, used: used.collect() }
    }

    /// Forgets the starts of a report that has been answered.
    pub(crate) fn forget_starts(&self, told: &Pools) {
        let mut starts = self.starts.lock();
        for PoolUse { snapshot, starts_ms_ago, .. } in &told.used {
            if let Some((_, times)) = starts.get_mut(snapshot) {
                times.drain(..starts_ms_ago.len().min(times.len()));
            }
        }
        starts.retain(|_, (_, times)| !times.is_empty());
    }

    pub(crate) fn set_closed(&self, closed: bool) {
        self.closed.store(closed, Ordering::Relaxed);
        self.changed.notify_one();
    }

    /// Ends warm VMs, from the fullest shelves, until they have given up `mib`. Says whether it ended any.
    pub(crate) fn shed(&self, mib: i64) -> bool {
        let (mut shelves, mut freed) = (self.shelves.lock(), 0);
        while freed < mib
            && let Some(vm) = shelves.values_mut().max_by_key(|it| it.ready.len()).and_then(|it| it.ready.pop_back())
        {
            freed += vm.probe.own_mib().max(1);
        }
        freed > 0
    }

    /// The warm VMs' VMMs, and the MiB that those on their way will take.
    pub(crate) fn memory(&self) -> (Vec<Arc<Probe>>, i64) {
        let shelves = self.shelves.lock();
        let vmms = shelves.values().flat_map(|shelf| &shelf.ready).map(|vm| vm.probe.clone());
        (vmms.collect(), shelves.values().map(|shelf| shelf.coming as i64 * shelf.start_mib()).sum())
    }

    /// The most that one more warm VM could take, in MiB.
    pub(crate) fn dearest_mib(&self) -> i64 {
        self.shelves.lock().values().map(Shelf::start_mib).max().unwrap_or(0)
    }

    /// Keeps every shelf at its target, for as long as it is polled.
    pub(crate) async fn keep_full(&self, node: &Arc<Node>) {
        let (at_once, mut warming) = (lanes(), JoinSet::new());
        loop {
            while !self.must_give_way()
                && warming.len() < at_once
                && !self.closed.load(Ordering::Relaxed)
                && let Some(snapshot) = self.order_one()
            {
                let node = node.clone();
                warming.spawn(async move {
                    (snapshot.id.clone(), Instant::now(), phase("refill", WarmVm::prepare(&node, &snapshot)).await)
                });
            }
            tokio::select! {
                () = self.changed.notified() => {}
                () = tokio::time::sleep(INSPECTION) => {}
                Some(Ok((snapshot, began, warmed))) = warming.join_next() => {
                    if let Err(error) = &warmed {
                        tracing::warn!(%snapshot, "cannot refill the pool: {}", describe(error));
                    }
                    self.deliver(&snapshot, warmed.ok(), began.elapsed());
                    node.news.notify_one();
                }
            }
        }
    }

    /// The snapshot of the emptiest shelf that is short of a VM, which is then counted as coming.
    fn order_one(&self) -> Option<Arc<Stored>> {
        let mut shelves = self.shelves.lock();
        shelves.values_mut().for_each(|shelf| shelf.ready.retain(|vm| vm.vm.process.is_alive()));
        let stock = |shelf: &Shelf| shelf.ready.len() + shelf.coming;
        let waits = |shelf: &Shelf| shelf.backoff.is_some_and(|(since, wait)| since.elapsed() < wait);
        let shelf = shelves
            .values_mut()
            .filter(|shelf| stock(shelf) < shelf.target && !waits(shelf))
            .min_by_key(|shelf| stock(shelf))?;
        shelf.coming += 1;
        Some(shelf.snapshot.clone())
    }

    fn deliver(&self, snapshot: &SnapshotId, vm: Option<WarmVm>, took: Duration) {
        if let Some(shelf) = self.shelves.lock().get_mut(snapshot) {
            // The shelf may be a later one than the VM was ordered for.
            shelf.coming = shelf.coming.saturating_sub(1);
            let waited = shelf.backoff.map_or(Duration::ZERO, |(_, wait)| wait);
            shelf.backoff = vm.is_none().then(|| (Instant::now(), longer(waited).max(took * PENALTY)));
            if vm.is_some() {
                shelf.refill = Some(shelf.refill.map_or(took, |mean| (3 * mean + took) / 4));
            }
            shelf.ready.extend(vm);
            shelf.ready.truncate(shelf.target);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::library::tests::{keep, open};

    #[test]
    fn refills_give_way_until_the_last_restore_that_a_client_waits_for_has_ended() {
        let pool = Pool::default();
        assert!(!pool.must_give_way());
        let (first, second) = (pool.give_way(), pool.give_way());
        drop(first);
        assert!(pool.must_give_way());
        drop(second);
        assert!(!pool.must_give_way());

        let stuck = Arc::new(Instant::now() - PRECEDENCE);
        pool.urgent.lock().push(Arc::downgrade(&stuck));
        assert!(!pool.must_give_way());
    }

    #[tokio::test]
    async fn a_shelf_whose_refill_failed_waits_longer_each_time_and_holds_up_no_other() {
        let dir = tempfile::tempdir().unwrap();
        let (library, pool) = (open(&dir), Pool::default());
        let keys = [keep(&library, &[]).await, keep(&library, &[]).await];
        pool.set_targets(keys.map(|key| (library.get(&key).unwrap(), 1)));
        let order = || pool.order_one().map(|snapshot| snapshot.id.clone());
        let failing = order().unwrap();
        let fail = |took| {
            pool.deliver(&failing, None, took);
            pool.shelves.lock()[&failing].backoff.unwrap().1
        };
        let first = fail(Duration::ZERO);
        assert!(fail(Duration::ZERO) > first);
        let slow = Duration::from_secs(600);
        assert_eq!(fail(slow), slow * PENALTY);
        assert_ne!(order().unwrap(), failing);
        assert_eq!(order(), None);

        pool.shelves.lock().get_mut(&failing).unwrap().backoff = Some((Instant::now() - first, first));
        assert_eq!(order(), Some(failing));
    }
}

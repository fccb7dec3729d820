//! Warm VMs: restored, rehearsed and paused, with no identity.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use hotbed_images::snapshot::Purpose;
use hotbed_protocol::{
    SandboxId, SnapshotId,
    guest::{Identity, Request},
};
use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinSet};

use crate::{
    error::{Error, describe, longer},
    library::Stored,
    pressure::{Probe, start_mib},
    vm::{Launcher, Urgency, Vm, step},
};

/// How often the pool looks for warm VMs that have died.
const INSPECTION: Duration = Duration::from_secs(1);
/// How many times as long as a freeze the guest of a user's snapshot may take over its rehearsal.
const USERS_REHEARSAL: u32 = 6;
/// After a failure a shelf waits this many times as long as the attempt took, so that it cannot starve the others.
const PENALTY: u32 = 4;

/// A paused VM that nobody owns yet.
pub(crate) struct WarmVm(Vm, Arc<Probe>);

impl WarmVm {
    /// Restores a snapshot, and takes it through a claim, a command and a freeze, so that the real ones find their
    /// pages mapped and, under emulation, their code translated.
    async fn rehearse(launcher: &Arc<Launcher>, snapshot: &Arc<Stored>) -> Result<Self, Error> {
        let mut vm = launcher.launch(&snapshot.image().await?, Urgency::Background).await?;
        let is_builtin = matches!(snapshot.purpose, Purpose::Builtin { .. });
        let rehearsal = async {
            vm.machine.resume().await?;
            vm.envd.adopt(&stand_in(), true).await?;
            if is_builtin {
                vm.envd.use_terminal().await?;
                vm.envd.run(&["-l", "-c", "echo rehearsal"], || ()).await?;
            } else {
                // A user's profile could do anything, and their guest need not have a bash that works.
                let _ = vm.envd.run(&["-c", "echo rehearsal"], || ()).await;
            }
            vm.envd.call(&Request::Freeze).await?;
            vm.envd.call(&Request::Thaw { now: jiff::Timestamp::now() }).await?;
            // A second time, since a claim also clears what the rehearsal left, and follows a pause.
            vm.machine.pause().await?;
            vm.machine.resume().await?;
            vm.envd.adopt(&stand_in(), true).await?;
            vm.envd.call(&Request::Ping).await?;
            vm.machine.pause().await
        };
        let limit = if is_builtin { launcher.patience } else { launcher.freeze_limit * USERS_REHEARSAL };
        step(&vm.process, limit, "warming the VM", rehearsal).await?;
        vm.promote()?;
        let probe = Arc::new(Probe::new(vm.process.pid()));
        Ok(Self(vm, probe))
    }

    /// Continues the VM and gives it its identity. After a failure it is gone.
    pub(crate) async fn claim(mut self, identity: &Identity) -> Result<Vm, Error> {
        self.0.claim(identity).await.map(|()| self.0)
    }
}

/// The identity of a rehearsal.
pub(crate) fn stand_in() -> Identity {
    Identity {
        sandbox_id: SandboxId::random(),
        template_id: "rehearsal".into(),
        env: BTreeMap::new(),
        default_user: "user".into(),
        default_workdir: None,
    }
}

/// The warm VMs of one snapshot.
struct Shelf {
    snapshot: Arc<Stored>,
    target: usize,
    ready: VecDeque<WarmVm>,
    coming: usize,
    /// When it last failed, and how long it waits from then.
    backoff: Option<(Instant, Duration)>,
}

impl Shelf {
    fn new(snapshot: Arc<Stored>) -> Self {
        Self { snapshot, target: 0, ready: VecDeque::new(), coming: 0, backoff: None }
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
        let alive = |shelf: &Shelf| shelf.ready.iter().filter(|vm| vm.0.process.is_alive()).count();
        self.shelves.lock().get(snapshot).map_or(0, alive) as u32
    }

    /// Takes the warm VM that has waited longest. Call [`Self::refill`] once it is claimed.
    pub(crate) fn take(&self, snapshot: &SnapshotId) -> Option<WarmVm> {
        let mut shelves = self.shelves.lock();
        let ready = &mut shelves.get_mut(snapshot)?.ready;
        std::iter::from_fn(|| ready.pop_front()).find(|vm| vm.0.process.is_alive())
    }

    pub(crate) fn refill(&self) {
        self.changed.notify_one();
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
            freed += vm.1.own_mib().max(1);
        }
        freed > 0
    }

    /// The warm VMs' VMMs, and the MiB that those on their way will take.
    pub(crate) fn memory(&self) -> (Vec<Arc<Probe>>, i64) {
        let shelves = self.shelves.lock();
        let vmms = shelves.values().flat_map(|shelf| &shelf.ready).map(|vm| vm.1.clone());
        (vmms.collect(), shelves.values().map(|shelf| shelf.coming as i64 * shelf.start_mib()).sum())
    }

    /// The most that one more warm VM could take, in MiB.
    pub(crate) fn dearest_mib(&self) -> i64 {
        self.shelves.lock().values().map(Shelf::start_mib).max().unwrap_or(0)
    }

    /// Keeps every shelf at its target, for as long as it is polled. `on_ready` is called for each new warm VM.
    pub(crate) async fn keep_full(&self, launcher: &Arc<Launcher>, on_ready: impl Fn()) {
        // Half of the cores stay free for the sandboxes themselves.
        let at_once = (std::thread::available_parallelism().map_or(1, usize::from) / 2).max(1);
        let mut warming = JoinSet::new();
        loop {
            while warming.len() < at_once
                && !self.closed.load(Ordering::Relaxed)
                && let Some(snapshot) = self.order_one()
            {
                let launcher = launcher.clone();
                warming.spawn(async move {
                    (snapshot.id.clone(), Instant::now(), WarmVm::rehearse(&launcher, &snapshot).await)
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
                    on_ready();
                }
            }
        }
    }

    /// The snapshot of the emptiest shelf that is short of a VM, which is then counted as coming.
    fn order_one(&self) -> Option<Arc<Stored>> {
        let mut shelves = self.shelves.lock();
        shelves.values_mut().for_each(|shelf| shelf.ready.retain(|vm| vm.0.process.is_alive()));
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
            shelf.ready.extend(vm);
            shelf.ready.truncate(shelf.target);
        }
    }
}

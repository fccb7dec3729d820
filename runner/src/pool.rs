//! Warm VMs: restored, rehearsed and paused, with no identity.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use hotbed_images::snapshot::Snapshot;
use hotbed_protocol::{
    SandboxId, SnapshotId,
    guest::{Identity, Request},
};
use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinSet};

use crate::{
    error::{Error, describe},
    vm::{Launcher, Source, Urgency, Vm, starting},
};

/// How often the pool looks for warm VMs that have died.
const INSPECTION: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

/// A paused VM that nobody owns yet.
pub(crate) struct WarmVm(Vm);

impl WarmVm {
    /// Restores a snapshot and no more, for a caller who is waiting.
    pub(crate) async fn restore(launcher: &Arc<Launcher>, snapshot: Arc<Snapshot>) -> Result<Self, Error> {
        launcher.launch(Source::Snapshot(snapshot), Urgency::Now).await.map(Self)
    }

    /// Restores a snapshot, and takes it through a claim and a command, so that the real ones find their pages mapped
    /// and, under emulation, their code translated.
    async fn rehearse(launcher: &Arc<Launcher>, snapshot: Arc<Snapshot>) -> Result<Self, Error> {
        let mut vm = launcher.launch(Source::Snapshot(snapshot), Urgency::Background).await?;
        let rehearsal = async {
            vm.machine.resume().await?;
            vm.envd.adopt(stand_in(), true).await?;
            vm.envd.run("echo rehearsal", || ()).await?;
            // A second time, since a claim also clears what the rehearsal left, and follows a pause.
            vm.machine.pause().await?;
            vm.machine.resume().await?;
            vm.envd.adopt(stand_in(), true).await?;
            vm.envd.call(&Request::Ping).await?;
            vm.machine.pause().await
        };
        starting(&vm.process, launcher.patience, "warming the VM", rehearsal).await?;
        vm.promote()?;
        Ok(Self(vm))
    }

    /// Continues the VM and gives it its identity. After a failure it is gone.
    pub(crate) async fn claim(self, identity: Identity, patience: Duration) -> Result<Vm, Error> {
        let mut vm = self.0;
        // The message waits in the tap for the guest, and so need not wait for the VMM's reply.
        let claim = async { tokio::try_join!(vm.machine.resume(), vm.envd.adopt(identity, false)) };
        starting(&vm.process, patience, "giving the VM its identity", claim).await?;
        Ok(vm)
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
    snapshot: Arc<Snapshot>,
    target: usize,
    ready: VecDeque<WarmVm>,
    coming: usize,
}

/// The node's warm VMs.
#[derive(Default)]
pub(crate) struct Pool {
    shelves: Mutex<HashMap<SnapshotId, Shelf>>,
    changed: Notify,
}

impl Pool {
    /// Sets how many warm VMs to keep of a snapshot.
    pub(crate) fn set_target(&self, snapshot: &Arc<Snapshot>, target: u32) {
        let empty = || Shelf { snapshot: snapshot.clone(), target: 0, ready: VecDeque::new(), coming: 0 };
        let mut shelves = self.shelves.lock();
        let shelf = shelves.entry(snapshot.id.clone()).or_insert_with(empty);
        if std::mem::replace(&mut shelf.target, target as usize) != shelf.target {
            shelf.ready.truncate(shelf.target);
            self.changed.notify_one();
        }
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

    /// Keeps every shelf at its target, for as long as it is polled. `on_ready` is called for each new warm VM.
    pub(crate) async fn keep_full(&self, launcher: &Arc<Launcher>, on_ready: impl Fn()) {
        // Half of the cores stay free for the sandboxes themselves.
        let at_once = (std::thread::available_parallelism().map_or(1, usize::from) / 2).max(1);
        let (mut warming, mut backoff) = (JoinSet::new(), Duration::ZERO);
        loop {
            while warming.len() < at_once
                && let Some(snapshot) = self.order_one()
            {
                let launcher = launcher.clone();
                warming.spawn(async move {
                    tokio::time::sleep(backoff).await;
                    (snapshot.id.clone(), WarmVm::rehearse(&launcher, snapshot).await)
                });
            }
            tokio::select! {
                () = self.changed.notified() => {}
                () = tokio::time::sleep(INSPECTION) => {}
                Some(Ok((snapshot, warmed))) = warming.join_next() => {
                    backoff = match &warmed {
                        Ok(_) => Duration::ZERO,
                        Err(error) => {
                            tracing::warn!(%snapshot, "cannot refill the pool: {}", describe(error));
                            (backoff * 2).clamp(Duration::from_millis(250), LONGEST_BACKOFF)
                        }
                    };
                    self.deliver(&snapshot, warmed.ok());
                    on_ready();
                }
            }
        }
    }

    /// The snapshot of the emptiest shelf that is short of a VM, which is then counted as coming.
    fn order_one(&self) -> Option<Arc<Snapshot>> {
        let mut shelves = self.shelves.lock();
        shelves.values_mut().for_each(|shelf| shelf.ready.retain(|vm| vm.0.process.is_alive()));
        let stock = |shelf: &Shelf| shelf.ready.len() + shelf.coming;
        let shelf =
            shelves.values_mut().filter(|shelf| stock(shelf) < shelf.target).min_by_key(|shelf| stock(shelf))?;
        shelf.coming += 1;
        Some(shelf.snapshot.clone())
    }

    fn deliver(&self, snapshot: &SnapshotId, vm: Option<WarmVm>) {
        if let Some(shelf) = self.shelves.lock().get_mut(snapshot) {
            shelf.coming -= 1;
            shelf.ready.extend(vm);
            shelf.ready.truncate(shelf.target);
        }
    }
}

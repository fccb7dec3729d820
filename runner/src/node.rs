//! The table of what this node holds and runs.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
    },
    time::Duration,
};

use hotbed_images::snapshot::Purpose;
use hotbed_protocol::{
    Error, ErrorKind, NodeId, SandboxId, SnapshotId,
    node::{EndReason, Ended, Epoch, HeldSandbox, HeldSnapshot, Labels, Orders, Report, Start, Started},
};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    OnStop,
    admission::{Admission, Arrival, Seat},
    base,
    build::{self, Works},
    function::Functions,
    host::Host,
    library::{Key, Library, Stored},
    peers::Peers,
    platform::needs,
    pool::Pool,
    sandbox::{self, Askers, Beginning, Facts, Handle, Source, not_found},
    vm::Launcher,
    working_set,
};

pub(crate) struct Node {
    pub(crate) id: NodeId,
    pub(crate) address: SocketAddr,
    pub(crate) labels: Labels,
    pub(crate) peers: Peers,
    pub(crate) host: Host,
    pub(crate) admission: Arc<Admission>,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) library: Arc<Library>,
    pub(crate) pool: Pool,
    pub(crate) functions: Functions,
    pub(crate) works: Works,
    /// How long a pause waits before its capture.
    pub(crate) linger: Duration,
    pub(crate) on_stop: OnStop,
    pub(crate) stopping: CancellationToken,
    /// The sandboxes' tasks.
    pub(crate) tasks: TaskTracker,
    /// Woken when the pool manager should not wait for the next report.
    pub(crate) news: Notify,
    pub(crate) revision: AtomicU64,
    /// Until it is set, any `base` that the library has may be of another guest, and is not reported.
    pub(crate) has_base: AtomicBool,
    /// How many sandboxes a stop was to pause, and could not.
    pub(crate) unsaved: AtomicUsize,
    pub(crate) sandboxes: Mutex<Sandboxes>,
}

/// Under one lock, so that a report has each sandbox in one list or the other.
#[derive(Default)]
pub(crate) struct Sandboxes {
    live: HashMap<SandboxId, Handle>,
    ended: Vec<Ended>,
}

impl Node {
    pub(crate) fn next_revision(&self) -> u64 {
        self.revision.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn count_unsaved(&self) {
        self.unsaved.fetch_add(1, Ordering::Relaxed);
    }

    /// A snapshot of this node, or else of the repository, in a form that runs here if it can have one.
    pub(crate) async fn snapshot(self: &Arc<Self>, id: &SnapshotId) -> Result<Arc<Stored>, Error> {
        let stored = self.find_snapshot(id).await?;
        build::make_runnable(self, &stored).await?;
        Ok(stored)
    }

    async fn find_snapshot(&self, id: &SnapshotId) -> Result<Arc<Stored>, Error> {
        let key = Key::Snapshot(id.clone());
        hotbed_observe::phase("find_snapshot", self.library.find(&key)).await?.ok_or_else(|| {
            match self.library.damage(&key) {
                Some(damage) => Error::new(ErrorKind::Internal, damage),
                None => {
                    Error::new(ErrorKind::NotFound, format!("neither this node nor the repository has snapshot {id}"))
                }
            }
        })
    }

    /// Removes a snapshot from this node. The repository loses it later.
    async fn discard_snapshot(&self, id: &SnapshotId) -> Result<(), Error> {
        let key = Key::Snapshot(id.clone());
        if self.library.get(&key).is_some_and(|stored| matches!(stored.purpose, Purpose::Builtin { .. })) {
            return Err(Error::new(ErrorKind::Invalid, format!("snapshot {id} is the node's own `{}`", base::NAME)));
        }
        self.library.discard(key).await?;
        self.pool.remove(id);
        for recapture in self.library.recaptures_of(id) {
            self.library.discard(recapture).await?;
        }
        Ok(())
    }

    /// Returns once the repository has lost it too.
    pub(crate) async fn delete_snapshot(&self, id: &SnapshotId) -> Result<(), Error> {
        self.discard_snapshot(id).await?;
        Ok(self.library.erase_now(Key::Snapshot(id.clone())).await?)
    }

    /// Admits and starts a sandbox. It goes on starting if the caller gives up.
    pub(crate) async fn start(self: &Arc<Self>, start: Start) -> Result<Started, Error> {
        let (stored, mut identity) = (self.snapshot(&start.snapshot).await?, start.identity);
        identity.env = stored.purpose.env().into_iter().chain(identity.env).collect();
        let seat = self.admit(stored.resources, Arrival::New)?;
        if self.pool.ready(&stored.id) == 0 {
            working_set::anticipate(self, &stored);
        }
        let facts = Facts {
            epoch: start.epoch,
            identity,
            on_deadline: start.on_deadline,
            egress: start.egress,
            auto_resume: start.auto_resume,
            record: start.record,
        };
        let (_, warm) = self.begin(facts, seat, Source::Snapshot(stored), start.deadline).await?;
        Ok(Started { warm })
    }

    /// Starts a sandbox that has been admitted. Returns it, and whether a warm VM served.
    pub(crate) async fn begin(
        self: &Arc<Self>,
        facts: Facts,
        seat: Seat,
        source: Source,
        deadline: Timestamp,
    ) -> Result<(Handle, bool), Error> {
        if self.stopping.is_cancelled() {
            return Err(crate::Error::Stopping.into());
        }
        let ((reply, outcome), askers) = (oneshot::channel(), Askers::default());
        let _asking = askers.join();
        let handle = sandbox::spawn(self, Beginning::New { facts, seat, source, deadline, reply, askers })?;
        let killed = |_| Error::new(ErrorKind::Unavailable, "the sandbox was killed as it started");
        Ok((handle, outcome.await.map_err(killed)??))
    }

    /// A sandbox, if it is here, and at `epoch` if one is given.
    pub(crate) fn sandbox(&self, id: &SandboxId, epoch: Option<Epoch>) -> Result<Handle, Error> {
        let Some(handle) = self.sandboxes.lock().live.get(id).cloned() else {
            let damaged = |damage| Error::new(ErrorKind::Internal, format!("its pause cannot be read: {damage}"));
            return Err(self
                .library
                .damage(&Key::pause(id, epoch.unwrap_or(1)))
                .map_or_else(|| not_found(id), damaged));
        };
        match epoch.filter(|&epoch| epoch != handle.epoch) {
            Some(epoch) => {
                Err(Error::new(ErrorKind::Conflict, format!("sandbox {id} is at epoch {}, not {epoch}", handle.epoch)))
            }
            None => Ok(handle),
        }
    }

    pub(crate) fn all_sandboxes(&self) -> Vec<Handle> {
        self.sandboxes.lock().live.values().cloned().collect()
    }

    pub(crate) async fn kill(&self, id: &SandboxId, epoch: Epoch) -> Result<(), Error> {
        let pause = Key::pause(id, epoch);
        match self.sandbox(id, Some(epoch)) {
            Ok(sandbox) => sandbox.kill().await,
            Err(_) if self.library.damage(&pause).is_some() => self.library.discard(pause).await?,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub(crate) fn enter(&self, id: &SandboxId, handle: Handle) -> Result<(), Error> {
        let live = &mut self.sandboxes.lock().live;
        if live.contains_key(id) {
            return Err(Error::new(ErrorKind::Conflict, format!("sandbox {id} is on this node already")));
        }
        live.insert(id.clone(), handle);
        Ok(())
    }

    /// Takes a sandbox off the table. With a reason, its end is news to the pool manager.
    pub(crate) fn forget(&self, id: &SandboxId, reason: Option<EndReason>) {
        let mut sandboxes = self.sandboxes.lock();
        if let (Some(handle), Some(reason)) = (sandboxes.live.remove(id), reason) {
            sandboxes.ended.push(Ended { id: id.clone(), epoch: handle.epoch, reason });
            self.news.notify_one();
        }
    }

    pub(crate) fn report(&self) -> Report {
        let held = |stored: &Arc<Stored>| HeldSnapshot {
            id: stored.id.clone(),
            builtin: matches!(stored.purpose, Purpose::Builtin { .. }).then(|| base::NAME.into()),
            resources: stored.resources,
            warm: self.pool.ready(&stored.id),
            durability: stored.saved().borrow().durability,
            stored_bytes: self.library.stored_bytes(&Key::Snapshot(stored.id.clone())),
        };
        let offers_base = self.has_base.load(Ordering::Acquire) && *self.library.enrollment.readiness().borrow();
        let snapshots =
            self.library.snapshots().iter().filter(|it| offers_base || !it.is_builtin()).map(held).collect();
        let (pools, services, memory) =
            (self.pool.usage(self), self.functions.held(), self.admission.memory.last_use());
        let sandboxes = self.sandboxes.lock();
        let held = |(id, handle): (&SandboxId, &Handle)| HeldSandbox {
            id: id.clone(),
            epoch: handle.epoch,
            status: handle.status(),
            egress_digest: handle.egress_digest(),
            stored_bytes: self.library.stored_bytes(&Key::pause(id, handle.epoch)),
        };
        Report {
            node: self.id.clone(),
            address: self.address,
            vmm: self.host.vmm_label(),
            emulated: self.host.emulated,
            max_sandboxes: self.admission.max_sandboxes(),
            snapshots,
            sandboxes: sandboxes.live.iter().map(held).collect(),
            ended: sandboxes.ended.clone(),
            pools,
            services,
            platform: Some(needs(&self.launcher.platforms.current(&[]))),
            labels: self.labels.clone(),
            peers: self.peers.digest(&self.launcher.store),
            memory,
            membership: self.library.enrollment.membership(),
        }
    }

    /// Carries out the answer to `report`, which must be the last one that was sent.
    pub(crate) async fn obey(self: &Arc<Self>, report: &Report, orders: &Orders) {
        self.sandboxes.lock().ended.drain(..report.ended.len());
        if let Some(invitation) = &orders.invitation {
            self.library.enrollment.invite(invitation);
        }
        self.pool.forget_starts(&report.pools);
        self.functions.obey(self, &report.services, &orders.plans);
        let pools = orders.pools.iter().filter(|(_, size)| **size > 0);
        let held = |(id, &size): (&SnapshotId, _)| {
            let store = self.launcher.store.clone();
            let on_found = move |snapshot: &Arc<Stored>| working_set::fetch_ahead(&store, snapshot);
            Some((self.library.want(Key::Snapshot(id.clone()), on_found)?, size))
        };
        self.pool.set_targets(pools.filter_map(held).collect::<Vec<_>>());
        for stray in &orders.strays {
            if let Ok(handle) = self.sandbox(&stray.id, Some(stray.epoch)) {
                tracing::warn!(sandbox = %stray.id, "killed, since the catalog does not place it here");
                drop(handle.kill());
            }
        }
        self.peers.obey(&self.launcher.store, orders.peers.as_ref()).await;
        for id in &orders.deleted_snapshots {
            if let Err(error) = self.discard_snapshot(id).await {
                tracing::warn!(snapshot = %id, "cannot delete it: {error}");
            }
        }
    }
}

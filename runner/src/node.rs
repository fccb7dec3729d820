//! The table of what this node holds and runs.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
};

use hotbed_images::snapshot::Snapshot;
use hotbed_protocol::{
    Error, ErrorKind, NodeId, SandboxId, SnapshotId,
    node::{EndReason, Ended, Epoch, HeldSnapshot, Orders, Placed, Report, Start, Started},
};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    base,
    host::Host,
    pool::Pool,
    sandbox::{Handle, not_found},
    vm::Launcher,
};

pub(crate) struct Node {
    pub(crate) id: NodeId,
    pub(crate) address: SocketAddr,
    pub(crate) host: Host,
    pub(crate) max_sandboxes: u32,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) snapshots: BTreeMap<SnapshotId, Arc<Snapshot>>,
    pub(crate) pool: Pool,
    pub(crate) stopping: CancellationToken,
    /// The sandboxes' tasks.
    pub(crate) tasks: TaskTracker,
    /// Woken when the pool manager should not wait for the next report.
    pub(crate) news: Notify,
    pub(crate) sandboxes: Mutex<Sandboxes>,
}

/// Under one lock, so that a report has each sandbox in one list or the other.
#[derive(Default)]
pub(crate) struct Sandboxes {
    live: HashMap<SandboxId, Handle>,
    ended: Vec<Ended>,
}

impl Node {
    pub(crate) fn snapshot(&self, id: &SnapshotId) -> Result<Arc<Snapshot>, Error> {
        let missing = || Error::new(ErrorKind::NotFound, format!("this node does not have snapshot {id}"));
        self.snapshots.get(id).cloned().ok_or_else(missing)
    }

    /// Admits and starts a sandbox. It goes on starting if the caller gives up.
    pub(crate) async fn start(self: &Arc<Self>, start: Start) -> Result<Started, Error> {
        let (id, snapshot) = (start.identity.sandbox_id.clone(), self.snapshot(&start.snapshot)?);
        let (started, outcome) = oneshot::channel();
        {
            let live = &mut self.sandboxes.lock().live;
            if live.contains_key(&id) {
                return Err(Error::new(ErrorKind::Conflict, format!("sandbox {id} is on this node already")));
            }
            if live.len() >= self.max_sandboxes as usize {
                let limit = format!("runner.max_sandboxes is {}", self.max_sandboxes);
                let message = format!("the node is at its maximum number of concurrent sandboxes ({limit})");
                return Err(Error::new(ErrorKind::Full, message));
            }
            let (handle, task) = Handle::new(self.clone(), snapshot, start, started);
            live.insert(id, handle);
            self.tasks.spawn(task);
        }
        outcome.await.map_err(|_| Error::new(ErrorKind::Internal, "the sandbox's task failed"))?
    }

    /// A sandbox, if it is here, and at `epoch` if one is given.
    pub(crate) fn sandbox(&self, id: &SandboxId, epoch: Option<Epoch>) -> Result<Handle, Error> {
        let handle = self.sandboxes.lock().live.get(id).cloned().ok_or_else(|| not_found(id))?;
        match epoch.filter(|&epoch| epoch != handle.epoch) {
            Some(epoch) => {
                Err(Error::new(ErrorKind::Conflict, format!("sandbox {id} is at epoch {}, not {epoch}", handle.epoch)))
            }
            None => Ok(handle),
        }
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
        let held = |snapshot: &Arc<Snapshot>| HeldSnapshot {
            id: snapshot.id.clone(),
            builtin: snapshot.manifest.recipe.as_ref().map(|_| base::NAME.into()),
            resources: snapshot.manifest.resources,
            warm: self.pool.ready(&snapshot.id),
        };
        let snapshots = self.snapshots.values().map(held).collect();
        let sandboxes = self.sandboxes.lock();
        Report {
            node: self.id.clone(),
            address: self.address,
            vmm: self.host.vmm_label(),
            emulated: self.host.emulated,
            max_sandboxes: self.max_sandboxes,
            snapshots,
            sandboxes: sandboxes
                .live
                .iter()
                .map(|(id, handle)| Placed { id: id.clone(), epoch: handle.epoch })
                .collect(),
            ended: sandboxes.ended.clone(),
        }
    }

    /// Carries out the answer to `report`, which must be the last one that was sent.
    pub(crate) fn obey(&self, report: &Report, orders: &Orders) {
        self.sandboxes.lock().ended.drain(..report.ended.len());
        for (id, snapshot) in &self.snapshots {
            self.pool.set_target(snapshot, orders.pools.get(id).copied().unwrap_or(0));
        }
        for stray in &orders.strays {
            if let Ok(handle) = self.sandbox(&stray.id, Some(stray.epoch)) {
                tracing::warn!(sandbox = %stray.id, "killed, since the catalog does not place it here");
                handle.kill();
            }
        }
    }
}

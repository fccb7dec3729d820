//! The node's store, as its VMs use it. It stays the same while one store process replaces another.

mod supervisor;

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use hotbed_images::store::{Client, Connection, Export, ExportName, Stall};
use hotbed_protocol::{LayerId, node::Resources};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub(crate) use self::supervisor::{Predecessor, Recipe, start};
use crate::error::Error;

const SLOW_FETCH: &str = "it waits for the repository or a registry to answer";

pub(crate) struct Store {
    pub(crate) client: Client,
    /// Kills every VM that this runner has.
    pub(crate) kill_vms: CancellationToken,
    /// Counts the VMs whose resources are not yet freed.
    pub(crate) vms: TaskTracker,
    /// How many bytes of the host's disk are kept for pauses.
    pub(crate) reserved_bytes: Arc<AtomicU64>,
    memories: Mutex<HashMap<Vec<LayerId>, Weak<Export>>>,
    /// Whether it serves VMs that this runner does not have, and so must outlive it.
    needed: AtomicBool,
    /// What the next store process inherits. That of release 0.1.0 leaves nothing.
    connection: Mutex<Option<Arc<Connection>>>,
    /// Counts the store processes, each of which has to be told its peers.
    generation: AtomicU64,
    stalls: watch::Sender<Vec<Stall>>,
    replacements: mpsc::Sender<oneshot::Sender<Result<(), Error>>>,
}

impl Store {
    /// The one file through which all VMs of a stack share its memory, and whether it is new. It may block.
    pub(crate) fn memory(&self, layers: Vec<LayerId>, resources: Resources) -> Result<(Arc<Export>, bool), Error> {
        let mut memories = self.memories.lock();
        if let Some(memory) = memories.get(&layers).and_then(Weak::upgrade) {
            return Ok((memory, false));
        }
        let memory = Arc::new(self.client.open_memory(&layers, u64::from(resources.memory_mib) << 20)?);
        memories.retain(|_, memory| memory.strong_count() > 0);
        memories.insert(layers, Arc::downgrade(&memory));
        Ok((memory, true))
    }

    /// Says that every VM which the store serves is this runner's now.
    pub(crate) fn take_over(&self) {
        self.needed.store(false, Ordering::SeqCst);
    }

    /// Says that a VM which the store serves is left for the next runner.
    pub(crate) fn leave_running(&self) {
        self.needed.store(true, Ordering::SeqCst);
    }

    /// Whether any VM is left for the next runner.
    pub(crate) fn is_needed(&self) -> bool {
        self.needed.load(Ordering::SeqCst)
    }

    /// What keeps the guests' files alive while no store runs.
    pub(crate) fn connection(&self) -> Option<Arc<Connection>> {
        self.connection.lock().clone()
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    /// Ends a store that cannot be taken over, and starts a new one. It waits until the last VM has been freed.
    pub(crate) async fn replace(&self) -> Result<(), Error> {
        self.vms.close();
        self.vms.wait().await;
        self.vms.reopen();
        let (reply, outcome) = oneshot::channel();
        self.replacements.send(reply).await.map_err(|_| Error::Stopping)?;
        outcome.await.map_err(|_| Error::Stopping)?
    }

    /// Follows whether a request to any of these exports has to wait.
    pub(crate) fn watch_stalls(&self, exports: Vec<ExportName>) -> StallWatch {
        StallWatch { exports, stalls: self.stalls.subscribe() }
    }
}

/// Whether one VM waits for its disks or its memory. A memory that is shared counts for each VM that maps it.
#[derive(Clone)]
pub(crate) struct StallWatch {
    exports: Vec<ExportName>,
    stalls: watch::Receiver<Vec<Stall>>,
}

impl StallWatch {
    /// What it waits for, if it does.
    pub(crate) fn reason(&self) -> Option<String> {
        reason(&self.exports, &self.stalls.borrow())
    }

    /// Waits until [`Self::reason`] is one that `is_wanted`.
    pub(crate) async fn until(&self, is_wanted: impl Fn(Option<&str>) -> bool) -> Option<String> {
        let mut stalls = self.stalls.clone();
        if stalls.wait_for(|stalls| is_wanted(reason(&self.exports, stalls).as_deref())).await.is_err() {
            std::future::pending::<()>().await;
        }
        self.reason()
    }

    /// Gives up on `work` once a request has failed and is being repeated. That suits a VM which nobody has yet, and one
    /// which is being captured.
    pub(crate) async fn unless_failing<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            reason = self.until(|reason| reason.is_some_and(|reason| reason != SLOW_FETCH)) => {
                Err(Error::Stalled(reason.unwrap_or_else(|| SLOW_FETCH.into())))
            }
        }
    }
}

fn reason(exports: &[ExportName], stalls: &[Stall]) -> Option<String> {
    let own = stalls.iter().filter(|stall| exports.iter().any(|export| stall.is_of(export)));
    own.map(|stall| &stall.failure).max().map(|failure| failure.as_deref().unwrap_or(SLOW_FETCH).to_owned())
}

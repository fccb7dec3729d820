//! The snapshots and pauses that a node keeps, and the layers under them.

mod compaction;
mod image;
mod layers;
mod membership;
mod remote;
mod stored;
mod tally;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use hotbed_images::{
    layer::LayerDir,
    oci::Registries,
    repository::{CacheSettings, Holds, Repository, RepositorySettings, Shelf},
    snapshot::{Purpose, SnapshotDir, recaptured_from},
    store::Layout,
};
use hotbed_protocol::{
    NodeId, SandboxId, SnapshotId,
    node::{Durability, Epoch},
};
use parking_lot::Mutex;

pub(crate) use self::{
    image::{Disk, Image},
    layers::{Layers, Lease, ids, shorten},
    stored::{Saved, Stored},
};
use self::{membership::Enrollment, remote::Remote};
use crate::error::{Error, blocking, describe, gently};

/// How often unused layers are looked for.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Names a stored capture.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Snapshot(SnapshotId),
    /// See [`Key::pause`].
    Pause(SandboxId),
    /// A disk as a step of a build left it, by a hash of all that led to it.
    Step(SnapshotId),
}

impl Key {
    /// Each placement has an entry of its own, so a node that a sandbox has left can neither replace nor remove the pause
    /// that counts. No random id has a zero in it.
    pub(crate) fn pause(id: &SandboxId, epoch: Epoch) -> Self {
        Self::Pause(format!("{id}0{epoch}").parse().ok().filter(|_| epoch > 1).unwrap_or_else(|| id.clone()))
    }

    /// The epoch of the placement of `sandbox` that the entry with this id is the pause of, if it is one.
    fn epoch_of(entry: &SnapshotId, sandbox: &SandboxId) -> Option<Epoch> {
        match entry.as_str().strip_prefix(sandbox.as_str())? {
            "" => Some(1),
            rest => rest.strip_prefix('0')?.parse().ok(),
        }
    }

    fn at(shelf: Shelf, id: SnapshotId) -> Self {
        match shelf {
            Shelf::Snapshots => Self::Snapshot(id),
            Shelf::Pauses => Self::Pause(id.as_str().parse().expect("all kinds of id have one form")),
            Shelf::Steps => Self::Step(id),
        }
    }

    fn place(&self) -> (Shelf, SnapshotId) {
        match self {
            Self::Snapshot(id) => (Shelf::Snapshots, id.clone()),
            Self::Pause(id) => (Shelf::Pauses, id.as_str().parse().expect("all kinds of id have one form")),
            Self::Step(id) => (Shelf::Steps, id.clone()),
        }
    }
}

/// What a library is opened with.
pub(crate) struct Plan<'a> {
    pub(crate) data_dir: PathBuf,
    pub(crate) node: NodeId,
    pub(crate) max_layers: u32,
    pub(crate) repository: &'a RepositorySettings,
    pub(crate) cache: &'a CacheSettings,
    pub(crate) secret_key: Option<hotbed_protocol::Secret>,
}

/// All that is stored on this node. An entry keeps its layers, and leaves only when its manifest has been removed.
pub(crate) struct Library {
    pub(crate) node: NodeId,
    pub(crate) layers: Arc<Layers>,
    pub(crate) enrollment: Enrollment,
    data_dir: PathBuf,
    remote: Arc<Remote>,
    /// The most committed entries that stay although nothing uses them.
    max_idle: usize,
    runtime: tokio::runtime::Handle,
    stored: Mutex<HashMap<Key, Arc<Stored>>>,
    /// Why each manifest that could not be read at the start could not.
    unreadable: Mutex<HashMap<Key, String>>,
    /// Every layer that was there at the start, for as long as a manifest that might need it is unreadable.
    in_doubt: Mutex<Vec<Lease>>,
    /// The last tally, and whether an entry has come, gone or changed since.
    shares: Mutex<HashMap<Key, u64>>,
    changed: AtomicBool,
}

impl Library {
    /// Reads the data directory. No layer is removed before [`Self::keep_house`]. It blocks.
    pub(crate) fn open(plan: Plan) -> Result<Self, Error> {
        let (data_dir, path) = (&plan.data_dir, Layout::new(&plan.data_dir).layers);
        hotbed_images::files::create_private_dir(&path)?;
        let (dir, repository) =
            (LayerDir::new(path), Arc::new(Repository::open(plan.repository, data_dir)?.with_key(plan.secret_key)));
        dir.remove_scratch_files()?;
        dir.set_repository(repository.clone());
        let holds = Holds::new(repository.clone(), &plan.node, dir.uploaded()?);
        let layers = Arc::new(Layers::new(dir, plan.max_layers as usize, holds));
        let enrollment = Enrollment::open(repository.clone(), layers.clone(), data_dir, plan.repository.location())?;
        let present = layers.lease_all(&layers.dir.ids()?);
        let keep_steps = Duration::from_secs(plan.repository.keep_steps_s.into());
        let library = Self {
            node: plan.node,
            layers,
            enrollment,
            remote: Arc::new(Remote::open(repository, data_dir, keep_steps)?),
            data_dir: plan.data_dir,
            max_idle: plan.cache.max_snapshots as usize,
            runtime: tokio::runtime::Handle::current(),
            stored: Mutex::default(),
            unreadable: Mutex::default(),
            in_doubt: Mutex::default(),
            shares: Mutex::default(),
            changed: true.into(),
        };
        for shelf in Shelf::ALL {
            library.shelf(shelf).ids()?.into_iter().try_for_each(|id| library.read(Key::at(shelf, id)))?;
        }
        if !library.unreadable.lock().is_empty() {
            *library.in_doubt.lock() = present;
        }
        library.entries().iter().for_each(|(_, stored)| stored.start_saving());
        Ok(library)
    }

    fn read(&self, key: Key) -> Result<(), Error> {
        let (dir, id) = self.place(&key);
        match dir.manifest(&id) {
            Ok(Some(manifest)) => {
                let stored = Stored::found(self, &key, manifest);
                stored.pin(true)?;
                self.stored.lock().insert(key, stored);
            }
            Ok(None) => dir.remove(&id)?,
            Err(error) => {
                tracing::error!("{}; until it is deleted, no older layer is collected", describe(&error));
                self.unreadable.lock().insert(key, describe(&error));
            }
        }
        Ok(())
    }

    fn shelf(&self, shelf: Shelf) -> SnapshotDir {
        SnapshotDir::new(self.data_dir.join(shelf.name()))
    }

    fn place(&self, key: &Key) -> (SnapshotDir, SnapshotId) {
        let (shelf, id) = key.place();
        (self.shelf(shelf), id)
    }

    fn note_change(&self) {
        self.changed.store(true, Ordering::Release);
    }

    /// Keeps `image`, and starts making it durable. Nothing may be stored under `key`.
    pub(crate) fn keep(&self, key: Key, image: Image, purpose: Purpose) -> Arc<Stored> {
        let stored = Stored::new(self, &key, image, purpose);
        self.stored.lock().insert(key, stored.clone());
        self.note_change();
        stored.start_saving();
        stored
    }

    /// An entry's share of the disk. It reads no file, and may be a second old.
    pub(crate) fn stored_bytes(&self, key: &Key) -> u64 {
        self.shares.lock().get(key).copied().unwrap_or(0)
    }

    pub(crate) fn get(&self, key: &Key) -> Option<Arc<Stored>> {
        self.stored.lock().get(key).cloned()
    }

    /// Why the manifest under `key` cannot be read, if it cannot.
    pub(crate) fn damage(&self, key: &Key) -> Option<String> {
        self.unreadable.lock().get(key).cloned()
    }

    pub(crate) fn entries(&self) -> Vec<(Key, Arc<Stored>)> {
        self.stored.lock().iter().map(|(key, stored)| (key.clone(), stored.clone())).collect()
    }

    /// The entries that sandboxes can be created from.
    pub(crate) fn snapshots(&self) -> Vec<Arc<Stored>> {
        let stored = self.stored.lock();
        stored.iter().filter(|(key, _)| matches!(key, Key::Snapshot(_))).map(|(_, stored)| stored.clone()).collect()
    }

    /// Removes whatever is under `key`, readable or not. VMs that came from it go on. The repository loses it
    /// later, so this never waits for that.
    pub(crate) async fn discard(self: &Arc<Self>, key: Key) -> Result<(), Error> {
        let stored = self.get(&key);
        if stored.is_none() && self.damage(&key).is_none() {
            return Ok(());
        }
        let library = self.clone();
        blocking(move || {
            let (dir, id) = library.place(&key);
            stored.iter().for_each(|stored| stored.stop_writing());
            match stored.filter(|stored| stored.is_builtin()) {
                Some(builtin) => builtin.pin(false)?,
                None => library.remote.erase_later(&key),
            }
            dir.remove(&id)?;
            library.stored.lock().remove(&key);
            library.shares.lock().remove(&key);
            library.note_change();
            let mut unreadable = library.unreadable.lock();
            if unreadable.remove(&key).is_some() && unreadable.is_empty() {
                library.in_doubt.lock().clear();
            }
            Ok::<_, Error>(())
        })
        .await
    }

    /// The steps in which this node has captured a snapshot again.
    pub(crate) fn recaptures_of(&self, snapshot: &SnapshotId) -> Vec<Key> {
        let is_its =
            |key: &&Key| matches!(key, Key::Step(id) if recaptured_from(id.as_str()) == Some(snapshot.as_str()));
        self.stored.lock().keys().filter(is_its).cloned().collect()
    }

    /// Waits until every entry is on disk, or has failed to get there. Says how many of the users' snapshots have failed.
    pub(crate) async fn settle(&self) -> usize {
        let mut unsaved = 0;
        for (key, stored) in self.entries() {
            if let Err(error) = stored.reach(Durability::Local).await {
                tracing::error!(snapshot = %stored.id, "{}", describe(&error));
                unsaved += usize::from(matches!(key, Key::Snapshot(_)) && !stored.is_builtin());
            }
        }
        unsaved
    }

    /// Removes an entry from this node alone, if the repository has it and nothing uses it. It blocks.
    pub(crate) fn let_go(&self, key: &Key) -> Result<(), Error> {
        let mut stored = self.stored.lock();
        if stored.get(key).is_some_and(|it| is_idle(key, it)) {
            let (dir, id) = self.place(key);
            dir.remove(&id)?;
            stored.remove(key);
            self.note_change();
        }
        Ok(())
    }

    /// Lets go of the idle entries that were used longest ago, and of steps that have expired. It blocks.
    fn thin_out(&self) -> Result<(), Error> {
        let mut idle: Vec<_> = {
            let stored = self.stored.lock();
            stored.iter().filter(|(key, it)| is_idle(key, it)).map(|(key, it)| (it.last_use(), key.clone())).collect()
        };
        idle.sort_by_key(|(used, _)| std::cmp::Reverse(*used));
        for (place, (used, key)) in idle.iter().enumerate() {
            let has_expired = matches!(key, Key::Step(_)) && used.elapsed().is_ok_and(|it| it > self.remote.keep_steps);
            if place >= self.max_idle || has_expired {
                self.let_go(key)?;
            }
        }
        Ok(())
    }

    /// Collects unused layers here and in the repository, tallies the rest and compacts deep stacks, for as long as it is
    /// polled. Whatever uses a layer must hold its lease by now.
    pub(crate) async fn keep_house(self: &Arc<Self>, registries: &Registries) {
        let sweep = async {
            loop {
                let library = self.clone();
                if let Err(error) = blocking(move || library.tidy()).await {
                    tracing::warn!("cannot remove an unused layer: {}", describe(&error));
                }
                tokio::time::sleep(SWEEP_INTERVAL).await;
            }
        };
        let compact = async {
            loop {
                let (stack, library) = (self.layers.next_deep_stack().await, self.clone());
                if let Err(error) = gently(move || library.compact(&stack)).await {
                    tracing::warn!("cannot compact a stack of layers: {}", describe(&error));
                }
            }
        };
        let in_repository = async {
            self.enrollment.join().await;
            tokio::join!(self.keep_erasing(), self.keep_collecting(), self.keep_copying(registries));
        };
        tokio::join!(sweep, compact, in_repository);
    }

    fn tidy(&self) -> Result<(), Error> {
        if self.changed.swap(false, Ordering::Acquire) {
            let shares = self.tally();
            *self.shares.lock() = shares;
        }
        let thinned = self.thin_out();
        if self.layers.sweep()? {
            self.remote.to_collect.notify_one();
        }
        thinned
    }

    fn compact(&self, stack: &[Lease]) -> Result<(), Error> {
        if compaction::compact(&self.layers, stack)? {
            self.entries().iter().try_for_each(|(_, stored)| stored.shorten())?;
            self.note_change();
        }
        Ok(())
    }
}

/// Only the library has it, and it could be brought back. A pause stays with its sandbox.
fn is_idle(key: &Key, stored: &Arc<Stored>) -> bool {
    Arc::strong_count(stored) == 1 && !matches!(key, Key::Pause(_)) && stored.is_in_repository()
}

#[cfg(test)]
pub(crate) mod tests;

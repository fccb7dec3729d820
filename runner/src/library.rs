//! The snapshots and pauses that a node keeps, and the layers under them.

mod compaction;
mod image;
mod layers;
mod stored;
mod tally;

use std::{
    collections::HashMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use hotbed_images::{
    layer::LayerDir,
    snapshot::{Purpose, SnapshotDir},
    store::Layout,
};
use hotbed_protocol::{SandboxId, SnapshotId, node::Durability};
use parking_lot::Mutex;

pub(crate) use self::{
    image::{Disk, Image},
    layers::{Layers, Lease, ids, shorten},
    stored::{Saved, Stored},
};
use crate::error::{Error, blocking, describe};

/// How often unused layers are looked for.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Names a stored capture.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Snapshot(SnapshotId),
    Pause(SandboxId),
    /// A disk as a step of a build left it, by a hash of all that led to it.
    Step(SnapshotId),
}

/// Everything that is stored. An entry keeps its layers, and leaves only when its manifest has been removed.
pub(crate) struct Library {
    pub(crate) layers: Arc<Layers>,
    shelves: Shelves,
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
    pub(crate) fn open(data_dir: &Path, max_layers: u32) -> Result<Self, Error> {
        let path = Layout::new(data_dir).layers;
        hotbed_images::files::create_private_dir(&path)?;
        let dir = LayerDir::new(path);
        dir.remove_scratch_files()?;
        let layers = Arc::new(Layers::new(dir, max_layers as usize));
        let present = layers.lease_all(&layers.dir.ids()?);
        let [snapshots, pauses, steps] =
            ["snapshots", "paused", "steps"].map(|name| SnapshotDir::new(data_dir.join(name)));
        let shelves = Shelves { snapshots, pauses, steps };

        let (mut stored, mut unreadable) = (HashMap::new(), HashMap::new());
        for key in shelves.keys()? {
            let (dir, id) = shelves.place(&key);
            match dir.manifest(&id) {
                Ok(Some(manifest)) => drop(stored.insert(key, Stored::found(dir, id, manifest, &layers))),
                Ok(None) => dir.remove(&id)?,
                Err(error) => {
                    tracing::error!("{}; until it is deleted, no older layer is collected", describe(&error));
                    unreadable.insert(key, describe(&error));
                }
            }
        }
        let in_doubt = Mutex::new(if unreadable.is_empty() { Vec::new() } else { present });
        Ok(Self {
            layers,
            shelves,
            stored: Mutex::new(stored),
            unreadable: Mutex::new(unreadable),
            in_doubt,
            shares: Mutex::default(),
            changed: true.into(),
        })
    }

    /// Keeps `image`, and starts making it durable. Nothing may be stored under `key`.
    pub(crate) fn keep(&self, key: Key, image: Image, purpose: Purpose) -> Arc<Stored> {
        let (dir, id) = self.shelves.place(&key);
        let stored = Stored::new(dir, id, image, purpose, &self.layers);
        self.stored.lock().insert(key, stored.clone());
        self.changed.store(true, Ordering::Release);
        tokio::spawn(stored.clone().save());
        stored
    }

    /// An entry's share of the disk. It reads no file, and may be a second old.
    pub(crate) fn stored_bytes(&self, key: &Key) -> u64 {
        self.shares.lock().get(key).copied().unwrap_or(0)
    }

    pub(crate) fn get(&self, key: &Key) -> Option<Arc<Stored>> {
        self.stored.lock().get(key).cloned()
    }

    /// An entry of this node, or else of the repository.
    pub(crate) async fn find(self: &Arc<Self>, key: &Key) -> Result<Option<Arc<Stored>>, Error> {
        Ok(self.get(key)) // SEAM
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

    /// Removes whatever is under `key`, readable or not. VMs that came from it go on.
    pub(crate) async fn discard(self: &Arc<Self>, key: Key) -> Result<(), Error> {
        let stored = self.get(&key);
        if stored.is_none() && self.damage(&key).is_none() {
            return Ok(());
        }
        let library = self.clone();
        blocking(move || {
            let (dir, id) = library.shelves.place(&key);
            stored.inspect(|stored| stored.stop_writing());
            dir.remove(&id)?;
            library.stored.lock().remove(&key);
            library.shares.lock().remove(&key);
            library.changed.store(true, Ordering::Release);
            let mut unreadable = library.unreadable.lock();
            if unreadable.remove(&key).is_some() && unreadable.is_empty() {
                library.in_doubt.lock().clear();
            }
            Ok::<_, Error>(())
        })
        .await
    }

    /// Waits until every entry is on disk, or has failed to get there.
    pub(crate) async fn settle(&self) {
        for (_, stored) in self.entries() {
            if let Err(error) = stored.reach(Durability::Local).await {
                tracing::error!(snapshot = %stored.id, "{}", describe(&error));
            }
        }
    }

    /// Collects unused layers, tallies the rest and compacts deep stacks, for as long as it is polled. Whatever uses a layer must hold
    /// its lease by now.
    pub(crate) async fn keep_house(self: &Arc<Self>) {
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
                if let Err(error) = blocking(move || library.compact(&stack)).await {
                    tracing::warn!("cannot compact a stack of layers: {}", describe(&error));
                }
            }
        };
        tokio::join!(sweep, compact);
    }

    fn tidy(&self) -> Result<(), Error> {
        if self.changed.swap(false, Ordering::Acquire) {
            let shares = self.tally();
            *self.shares.lock() = shares;
        }
        self.layers.sweep()
    }

    fn compact(&self, stack: &[Lease]) -> Result<(), Error> {
        if compaction::compact(&self.layers, stack)? {
            self.entries().iter().try_for_each(|(_, stored)| stored.shorten())?;
            self.changed.store(true, Ordering::Release);
        }
        Ok(())
    }
}

/// The folder of each kind of entry.
struct Shelves {
    snapshots: SnapshotDir,
    pauses: SnapshotDir,
    steps: SnapshotDir,
}

impl Shelves {
    fn keys(&self) -> Result<Vec<Key>, Error> {
        let pauses = self.pauses.ids()?.into_iter().filter_map(|id| id.as_str().parse().ok()).map(Key::Pause);
        let steps = self.steps.ids()?.into_iter().map(Key::Step);
        Ok(self.snapshots.ids()?.into_iter().map(Key::Snapshot).chain(pauses).chain(steps).collect())
    }

    fn place(&self, key: &Key) -> (SnapshotDir, SnapshotId) {
        match key {
            Key::Snapshot(id) => (self.snapshots.clone(), id.clone()),
            Key::Pause(id) => (self.pauses.clone(), id.as_str().parse().expect("all kinds of id have one form")),
            Key::Step(id) => (self.steps.clone(), id.clone()),
        }
    }
}

#[cfg(test)]
mod tests;

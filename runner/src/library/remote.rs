//! A library's dealings with the repository: bringing entries from it, removing them from it, and collecting in it.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use hotbed_images::{
    files,
    layer::Chunks,
    oci::Registries,
    parallel::{self, Turn},
    repository::{Collector, Repository, Shelf},
    snapshot::Manifest,
};
use hotbed_protocol::{LayerId, NodeId, SandboxId, SnapshotId, node::Epoch};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::{Key, Lease, Library, Stored};
use crate::error::{Error, apart, blocking, describe, gently, longer};

/// Holds an empty file for each entry that has still to be removed from the repository.
const DELETED: &str = "deleted";
/// How many entries are uploaded at a time, and how many layers of one are asked for at a time.
const UPLOADS: usize = 8;
const SUMMONS: usize = 16;
/// How often the repository is collected when this node has given no cause.
const COLLECT_INTERVAL: Duration = Duration::from_secs(600);
/// The collector rests this many times as long as its last pass took.
const REST: u32 = 10;
/// How often the uploaded layers are searched for overlaybd images, and how long one waits whose copy has failed.
const COPY_POLL: Duration = Duration::from_secs(2);
const COPY_RETRY: Duration = Duration::from_secs(15);
/// How long a pool waits before it asks again for a snapshot that could not be had.
const WANT_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct Remote {
    pub(super) repository: Arc<Repository>,
    pub(super) uploads: Semaphore,
    pub(super) keep_steps: Duration,
    turns: Mutex<HashMap<Key, Weak<Turn>>>,
    deleted_dir: PathBuf,
    /// By the names of their files.
    deleted: Mutex<HashMap<String, Key>>,
    to_erase: Notify,
    pub(super) to_collect: Notify,
    wanted: Mutex<HashSet<Key>>,
}

impl Remote {
    pub(super) fn open(repository: Arc<Repository>, data_dir: &Path, keep_steps: Duration) -> Result<Self, Error> {
        let deleted_dir = data_dir.join(DELETED);
        files::create_private_dir(&deleted_dir)?;
        let read = |path: &PathBuf| {
            let name = path.file_name()?.to_str()?;
            let mut parts = name.split('.');
            let shelf = parts.next().and_then(|part| Shelf::ALL.into_iter().find(|shelf| shelf.name() == part))?;
            Some((name.to_owned(), Key::at(shelf, parts.next()?.parse().ok()?)))
        };
        Ok(Self {
            deleted: Mutex::new(files::entries(&deleted_dir)?.iter().filter_map(read).collect()),
            uploads: Semaphore::new(UPLOADS),
            turns: Mutex::default(),
            to_erase: Notify::new(),
            to_collect: Notify::new(),
            wanted: Mutex::default(),
            repository,
            keep_steps,
            deleted_dir,
        })
    }

    /// Whoever reads, writes or deletes an entry in the repository takes this.
    pub(super) fn turn(&self, key: &Key) -> Arc<Turn> {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(key).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(key.clone(), Arc::downgrade(&turn));
        turn
    }

    /// Has an entry removed from the repository as soon as that can be reached. It blocks, but not for long.
    pub(super) fn erase_later(&self, key: &Key) {
        let (shelf, id) = key.place();
        let name = format!("{}.{id}.{}", shelf.name(), SnapshotId::random());
        // A delete has to work on a full disk too.
        if let Err(error) = File::create(self.deleted_dir.join(&name)) {
            tracing::warn!("a restart would leave {name} in the repository: {error}");
        }
        self.deleted.lock().insert(name, key.clone());
        self.to_erase.notify_one();
    }

    fn is_deleted(&self, key: &Key) -> bool {
        self.deleted.lock().values().any(|deleted| deleted == key)
    }
}

impl Library {
    /// An entry of this node, or else of the repository. Only its records are fetched.
    pub(crate) async fn find(self: &Arc<Self>, key: &Key) -> Result<Option<Arc<Stored>>, Error> {
        let mut found = self.get(key);
        if found.is_none() && self.damage(key).is_none() {
            let (library, key) = (self.clone(), key.clone());
            found = apart(move || library.remote.turn(&key).take(|| library.summon(&key))).await?;
        }
        Ok(found.inspect(|stored| stored.note_use()))
    }

    /// An entry of this node. One that it lacks is looked for in the background, and `on_found` called.
    pub(crate) fn want(
        self: &Arc<Self>,
        key: Key,
        on_found: impl FnOnce(&Arc<Stored>) + Send + 'static,
    ) -> Option<Arc<Stored>> {
        let stored = self.get(&key);
        if stored.is_none() && self.remote.wanted.lock().insert(key.clone()) {
            let library = self.clone();
            tokio::spawn(async move {
                match library.find(&key).await {
                    Ok(Some(stored)) => on_found(&stored),
                    Ok(None) => tracing::warn!(?key, "it cannot have a pool, since the repository lacks it"),
                    Err(error) => tracing::warn!(?key, "it has no pool yet: {}", describe(&error)),
                }
                tokio::time::sleep(WANT_PAUSE).await;
                library.remote.wanted.lock().remove(&key);
            });
        }
        stored
    }

    fn summon(&self, key: &Key) -> Result<Option<Arc<Stored>>, hotbed_images::Error> {
        let ((shelf, id), repository) = (key.place(), &self.remote.repository);
        if let held @ Some(_) = self.get(key) {
            return Ok(held);
        } else if self.remote.is_deleted(key) {
            return Ok(None);
        }
        let Some((manifest, state)) = repository.entry(shelf, &id)? else { return Ok(None) };
        let (_leases, lost) = self.summon_layers(&manifest)?;
        if let Some(lost) = lost {
            // It may have been deleted before its layers were held. A step can be made again.
            if shelf == Shelf::Steps || repository.entry(shelf, &id)?.is_none() {
                return Ok(None);
            }
            return Err(hotbed_images::Error::Lost(format!("layer {lost} of snapshot {id} is missing")));
        }
        let working_set = match shelf {
            Shelf::Snapshots => repository.working_set(&id).unwrap_or_default(),
            _ => Chunks::new(),
        };
        let stored = Stored::summoned(self, key, manifest, &state, working_set)?;
        self.note_change();
        Ok(Some(self.stored.lock().entry(key.clone()).or_insert(stored).clone()))
    }

    /// Holds the layers of a manifest and makes them known here. Also gives one that the repository lacks, if any.
    fn summon_layers(&self, manifest: &Manifest) -> Result<(Vec<Lease>, Option<LayerId>), hotbed_images::Error> {
        let ids = Vec::from_iter(manifest.layers().cloned().collect::<HashSet<_>>());
        let leases = self.layers.lease_all(&ids);
        self.layers.holds.hold(&ids)?;
        let found = parallel::each(&leases, SUMMONS, |layer| self.layers.summon(layer))?;
        Ok((leases, ids.into_iter().zip(found).find_map(|(id, found)| (!found).then_some(id))))
    }

    /// Keeps under `to` a copy of an entry of the repository, once `amend` has seen its manifest, and starts committing
    /// that. This node never has `from`, and so never removes it. It blocks.
    pub(crate) fn inherit<T>(
        &self,
        from: &Key,
        to: Key,
        amend: impl FnOnce(&mut Manifest) -> Result<T, Error>,
    ) -> Result<Option<(Arc<Stored>, T)>, Error> {
        let (shelf, id) = from.place();
        let Some((mut manifest, state)) = self.remote.repository.entry(shelf, &id)? else { return Ok(None) };
        let amended = amend(&mut manifest)?;
        let (_leases, lost) = self.summon_layers(&manifest)?;
        if let Some(lost) = lost {
            return Err(hotbed_images::Error::Lost(format!("layer {lost} of {id} is missing")).into());
        }
        let (dir, id) = self.place(&to);
        dir.save(&id, &manifest, &state)?;
        let stored = Stored::found(self, &to, manifest);
        self.stored.lock().insert(to, stored.clone());
        self.note_change();
        stored.start_saving();
        Ok(Some((stored, amended)))
    }

    /// The latest placement of a sandbox whose pause the repository has. It blocks.
    pub(crate) fn newest_pause(&self, sandbox: &SandboxId) -> Result<Option<Epoch>, Error> {
        let entries = self.remote.repository.entry_ids(Shelf::Pauses)?;
        Ok(entries.iter().filter_map(|entry| Key::epoch_of(entry, sandbox)).max())
    }

    /// Checks the overlaybd images that this node's layers stand for, and copies them into the repository, one at a time,
    /// for as long as it is polled.
    pub(super) async fn keep_copying(&self, registries: &Registries) {
        // With when to try again, unless a layer needs no registry.
        let mut seen = HashMap::<LayerId, Option<Instant>>::new();
        loop {
            let layers = self.layers.clone();
            let uploaded = blocking(move || layers.dir.uploaded()).await.unwrap_or_default();
            seen.retain(|id, _| uploaded.contains(id));
            for id in uploaded {
                if seen.get(&id).is_some_and(|retry_at| retry_at.is_none_or(|at| at > Instant::now())) {
                    continue;
                }
                let (layers, registries, runtime, own_id) =
                    (self.layers.clone(), registries.clone(), self.runtime.clone(), id.clone());
                let copied = gently(move || {
                    let layer = layers.lease(&own_id);
                    if layers.dir.is_uploaded(&layer.id) {
                        layers.dir.copy_overlaybd(&layer.id, &registries, &runtime)
                    } else {
                        Ok(())
                    }
                });
                let failure = copied.await.err();
                if let Some(error) = &failure {
                    tracing::warn!(
                        "cannot copy an image into the repository, and will keep trying: {}",
                        describe(error)
                    );
                }
                seen.insert(id, failure.map(|_| Instant::now() + COPY_RETRY));
            }
            tokio::time::sleep(COPY_POLL).await;
        }
    }

    /// Lets go of all that another node holds in the repository.
    pub(crate) async fn drop_holds_of(&self, node: NodeId) -> Result<(), Error> {
        let repository = self.remote.repository.clone();
        apart(move || repository.drop_holds(&node)).await?;
        self.remote.to_collect.notify_one();
        Ok(())
    }

    /// Removes from the repository an entry that this node has discarded, or never had.
    pub(crate) async fn erase_now(self: &Arc<Self>, key: Key) -> Result<(), Error> {
        let library = self.clone();
        apart(move || library.erase(&key)).await
    }

    fn erase(&self, key: &Key) -> Result<(), hotbed_images::Error> {
        self.remote.turn(key).take(|| {
            let done: Vec<_> = self.remote.deleted.lock().clone().into_iter().filter(|(_, it)| it == key).collect();
            // A sandbox's next pause may have taken its place.
            if !self.get(key).is_some_and(|stored| stored.is_in_repository()) {
                let (shelf, id) = key.place();
                self.remote.repository.delete_entry(shelf, &id)?;
            }
            for (name, _) in done {
                files::remove(&self.remote.deleted_dir.join(&name))?;
                self.remote.deleted.lock().remove(&name);
            }
            self.remote.to_collect.notify_one();
            Ok(())
        })
    }

    /// Removes from the repository what has been discarded, for as long as it is polled.
    pub(super) async fn keep_erasing(self: &Arc<Self>) {
        let mut backoff = Duration::ZERO;
        loop {
            let (library, keys) = (self.clone(), Vec::from_iter(self.remote.deleted.lock().values().cloned()));
            if keys.is_empty() {
                self.remote.to_erase.notified().await;
            } else if let Err(error) = apart(move || parallel::each(&keys, UPLOADS, |key| library.erase(key))).await {
                tracing::warn!("cannot delete yet, and will keep trying: {}", describe(&error));
                backoff = longer(backoff);
                tokio::time::sleep(backoff).await;
            } else {
                backoff = Duration::ZERO;
            }
        }
    }

    /// Collects in the repository soon after this node has let go of something, and now and then besides.
    pub(super) async fn keep_collecting(self: &Arc<Self>) {
        let collector = Collector::new(self.remote.repository.clone(), &self.node, self.remote.keep_steps);
        let (collector, mut backoff, mut renew) = (Arc::new(Mutex::new(collector)), Duration::ZERO, false);
        loop {
            let (began, layers, collector) = (Instant::now(), self.layers.clone(), collector.clone());
            let pass = apart(move || {
                if renew { layers.holds.renew() } else { layers.holds.publish() }?;
                collector.lock().collect()
            });
            if let Err(error) = pass.await {
                tracing::warn!("cannot collect, and will try again: {}", describe(&error));
                backoff = (2 * backoff).clamp(Duration::from_secs(1), COLLECT_INTERVAL);
                let _ = tokio::time::timeout(backoff, self.remote.to_collect.notified()).await;
                renew = true;
                continue;
            }
            backoff = Duration::ZERO;
            tokio::time::sleep((began.elapsed() * REST).clamp(super::SWEEP_INTERVAL, COLLECT_INTERVAL)).await;
            renew = tokio::time::timeout(COLLECT_INTERVAL, self.remote.to_collect.notified()).await.is_err();
        }
    }
}

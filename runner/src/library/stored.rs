//! One snapshot or pause, on its way from `resident` to `committed`.

mod commit;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use hotbed_images::snapshot::{Manifest, Platform, Purpose, SnapshotDir};
use hotbed_observe::phase;
use hotbed_protocol::{
    LayerId, SnapshotId,
    node::{Durability, Resources},
};
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch};
use tokio_util::sync::CancellationToken;

use self::commit::Commit;
use super::{Disk, Image, Key, Layers, Lease, Library, ids, remote::Remote, shorten};
use crate::error::{Error, blocking, describe, longer};

/// How far a capture has come.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Saved {
    pub(crate) durability: Durability,
    /// Why the last attempt at the next level failed.
    pub(crate) failure: Option<String>,
}

pub(crate) struct Stored {
    pub(crate) id: SnapshotId,
    pub(crate) resources: Resources,
    pub(crate) purpose: Purpose,
    /// When this runner made or found it.
    pub(crate) since: Instant,
    /// For a built snapshot whose memory is of another platform: the same guest, captured again for this one.
    pub(crate) recaptured: OnceLock<Arc<Stored>>,
    key: Key,
    dir: SnapshotDir,
    layers: Arc<Layers>,
    remote: Arc<Remote>,
    content: Mutex<Content>,
    commit: Mutex<Option<Commit>>,
    used: Mutex<SystemTime>,
    has_started: AtomicBool,
    /// Held by the one task that makes it safer.
    saving: tokio::sync::Mutex<()>,
    runtime: Handle,
    /// Held while its files are written.
    writing: Mutex<()>,
    discarded: CancellationToken,
    saved: watch::Sender<Saved>,
}

#[derive(Clone)]
struct Content {
    manifest: Manifest,
    memory: Vec<Lease>,
    disks: Vec<Disk>,
    /// The VMM's state, until it is on disk.
    unwritten: Option<Arc<[u8]>>,
}

impl Stored {
    pub(super) fn new(library: &Library, key: &Key, image: Image, purpose: Purpose) -> Arc<Self> {
        let manifest = image.manifest(purpose);
        let content = Content { manifest, memory: image.memory, disks: image.disks, unwritten: Some(image.state) };
        Self::with(library, key, content, Durability::Resident)
    }

    /// One that is on disk. It blocks.
    pub(super) fn found(library: &Library, key: &Key, manifest: Manifest) -> Arc<Self> {
        let memory = library.layers.lease_all(&manifest.memory);
        let disks = manifest.disks.iter().map(|disk| Disk::lease(disk, &library.layers)).collect();
        let stored = Self::with(library, key, Content { manifest, memory, disks, unwritten: None }, Durability::Local);
        if let Some(commit) = stored.read_commit() {
            *stored.used.lock() = commit.at;
            *stored.commit.lock() = Some(commit);
            stored.saved.send_modify(|saved| saved.durability = Durability::Committed);
        }
        stored
    }

    fn with(library: &Library, key: &Key, content: Content, durability: Durability) -> Arc<Self> {
        let (dir, id) = library.place(key);
        Arc::new(Self {
            id,
            resources: content.manifest.resources,
            purpose: content.manifest.purpose.clone(),
            since: Instant::now(),
            recaptured: OnceLock::new(),
            key: key.clone(),
            dir,
            layers: library.layers.clone(),
            remote: library.remote.clone(),
            content: Mutex::new(content),
            commit: Mutex::default(),
            used: Mutex::new(SystemTime::now()),
            has_started: false.into(),
            saving: Default::default(),
            runtime: library.runtime.clone(),
            writing: Mutex::default(),
            discarded: CancellationToken::new(),
            saved: watch::Sender::new(Saved { durability, failure: None }),
        })
    }

    /// What a VM needs to start from it.
    pub(crate) async fn image(self: &Arc<Self>) -> Result<Image, Error> {
        self.recaptured.get().unwrap_or(self).own_image().await
    }

    /// What its memory was captured on, if it has any.
    pub(crate) fn memory_platform(&self) -> Option<Platform> {
        let manifest = &self.content.lock().manifest;
        (!manifest.memory.is_empty()).then(|| manifest.platform.clone())
    }

    async fn own_image(self: &Arc<Self>) -> Result<Image, Error> {
        let (content, stored) = (self.content.lock().clone(), self.clone());
        if let Some(state) = content.unwritten.clone() {
            return Ok(content.into_image(state));
        }
        let manifest = content.manifest.clone();
        let state = match blocking(move || stored.dir.state(&stored.id, &manifest)).await {
            Err(error) => self.state_from_repository(error).await?,
            Ok(state) => state,
        };
        Ok(content.into_image(state.into()))
    }

    pub(crate) fn layer_ids(&self) -> Vec<LayerId> {
        self.content.lock().manifest.layers().cloned().collect()
    }

    /// The node makes it by itself. The repository gets its layers only when another entry has them.
    pub(crate) fn is_builtin(&self) -> bool {
        matches!(self.purpose, Purpose::Builtin { .. })
    }

    /// Says whether the layers of a built-in snapshot stay whole on this node, so that it needs no repository. It blocks.
    pub(super) fn pin(&self, pinned: bool) -> Result<(), Error> {
        let layers = if self.is_builtin() { self.layer_ids() } else { Vec::new() };
        Ok(layers.iter().try_for_each(|layer| self.layers.dir.set_pinned(layer, pinned))?)
    }

    pub(crate) fn last_use(&self) -> SystemTime {
        *self.used.lock()
    }

    pub(super) fn note_use(self: &Arc<Self>) {
        *self.used.lock() = SystemTime::now();
        if let Some(recaptured) = self.recaptured.get() {
            recaptured.note_use();
        }
        if matches!(self.key, Key::Step(_)) && self.is_in_repository() && self.is_due() {
            self.start_saving();
        }
    }

    /// True for the first caller alone.
    pub(crate) fn is_first_start(&self) -> bool {
        !self.has_started.swap(true, Ordering::Relaxed)
    }

    /// Its disk alone, which needs nothing else to be whole.
    pub(crate) fn disk_image(&self) -> Image {
        self.content.lock().clone().into_image(Arc::default()).without_memory()
    }

    /// The layers of its memory, and its disks.
    pub(super) fn stacks(&self) -> (Vec<Lease>, Vec<Disk>) {
        let content = self.content.lock();
        (content.memory.clone(), content.disks.clone())
    }

    pub(crate) fn saved(&self) -> watch::Receiver<Saved> {
        self.saved.subscribe()
    }

    /// Waits until it has `level`, or has failed to get there.
    pub(crate) async fn reach(&self, level: Durability) -> Result<Durability, Error> {
        let mut saved = self.saved();
        let settled = saved.wait_for(|saved| saved.durability >= level || saved.failure.is_some());
        match self.discarded.run_until_cancelled(settled).await.and_then(Result::ok).as_deref() {
            Some(saved) if saved.durability >= level => Ok(saved.durability),
            Some(Saved { durability: Durability::Local, failure: Some(why) }) => Err(Error::Uncommitted(why.clone())),
            Some(Saved { failure: Some(failure), .. }) => Err(Error::Unsaved(failure.clone())),
            _ => Err(Error::Unsaved("it was deleted".into())),
        }
    }

    pub(super) fn start_saving(self: &Arc<Self>) {
        self.runtime.spawn(self.clone().save());
    }

    /// Takes it through the levels, and tries again after a failure, until it is committed or discarded.
    async fn save(self: Arc<Self>) {
        let (_saving, mut backoff) = (self.saving.lock().await, Duration::ZERO);
        while !self.discarded.is_cancelled() {
            let (reached, stored) = (self.saved.borrow().durability, self.clone());
            let raised = match reached {
                Durability::Resident => {
                    phase("save", blocking(move || stored.write())).await.map(|()| Durability::Local)
                }
                _ if self.is_builtin() || !self.is_due() => return,
                _ => phase("commit", self.upload()).await.map(|()| Durability::Committed),
            };
            match raised {
                _ if self.discarded.is_cancelled() => {}
                Ok(durability) => drop(self.saved.send_replace(Saved { durability, failure: None })),
                Err(error) => {
                    tracing::warn!(snapshot = %self.id, "cannot save it, and will keep trying: {}", describe(&error));
                    if reached < Durability::Committed {
                        self.saved.send_modify(|saved| saved.failure = Some(describe(&error)));
                    }
                    backoff = longer(backoff);
                    self.discarded.run_until_cancelled(tokio::time::sleep(backoff)).await;
                }
            }
        }
    }

    /// Puts it on this node's disk.
    fn write(&self) -> Result<(), Error> {
        let content = self.content.lock().clone();
        for layer in content.layers().take_while(|_| !self.discarded.is_cancelled()) {
            if self.is_builtin() { self.layers.hash(layer) } else { self.layers.sync(layer) }?;
        }
        // Compaction may have changed the stacks meanwhile, but it brings in only layers that are on disk.
        let _writing = self.writing.lock();
        let Content { manifest, unwritten, .. } = self.content.lock().clone();
        if let Some(state) = unwritten.filter(|_| !self.discarded.is_cancelled()) {
            self.pin(true)?;
            self.dir.save(&self.id, &manifest, &state)?;
            self.content.lock().unwritten = None;
        }
        Ok(())
    }

    /// Moves it onto the layers that compaction has made. It blocks.
    pub(super) fn shorten(self: &Arc<Self>) -> Result<(), Error> {
        let _writing = self.writing.lock();
        let old = self.content.lock().clone();
        let disks = old.disks.iter().map(Disk::shortened).collect();
        let mut new = Content { memory: shorten(&old.memory), disks, ..old.clone() };
        new.manifest.memory = ids(&new.memory);
        new.manifest.disks = new.disks.iter().map(Disk::listed).collect();
        if new.manifest == old.manifest || self.discarded.is_cancelled() {
            return Ok(());
        }
        if new.unwritten.is_none()
            && let Err(error) = self.dir.rewrite(&self.id, &new.manifest)
        {
            // Either manifest may be the one on disk, so the layers of both have to stay.
            std::mem::forget((old, new));
            return Err(error.into());
        }
        *self.content.lock() = new;
        // The merged layer can be evicted only once the repository has it.
        self.start_saving();
        Ok(())
    }

    /// Once this returns, none of its files is written again. It blocks.
    pub(super) fn stop_writing(&self) {
        self.discarded.cancel();
        drop(self.writing.lock());
    }
}

impl Content {
    fn layers(&self) -> impl Iterator<Item = &Lease> {
        self.memory.iter().chain(self.disks.iter().flat_map(|disk| &disk.layers))
    }

    fn into_image(self, state: Arc<[u8]>) -> Image {
        let Manifest { platform, control_version, resources, .. } = self.manifest;
        Image { platform, control_version, resources, memory: self.memory, disks: self.disks, state }
    }
}

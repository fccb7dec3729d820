//! One snapshot or pause, on its way from `resident` to `committed`.

use std::{sync::Arc, time::Duration};

use hotbed_images::snapshot::{Manifest, Purpose, SnapshotDir};
use hotbed_protocol::{
    SnapshotId,
    node::{Durability, Resources},
};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Disk, Image, Layers, Lease, ids, shorten};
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
    dir: SnapshotDir,
    layers: Arc<Layers>,
    content: Mutex<Content>,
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
    pub(super) fn new(
        dir: SnapshotDir,
        id: SnapshotId,
        image: Image,
        purpose: Purpose,
        layers: &Arc<Layers>,
    ) -> Arc<Self> {
        let manifest = image.manifest(purpose);
        let content = Content { manifest, memory: image.memory, disks: image.disks, unwritten: Some(image.state) };
        Self::with(dir, id, content, Durability::Resident, layers)
    }

    /// One that an earlier run wrote. It blocks.
    pub(super) fn found(dir: SnapshotDir, id: SnapshotId, manifest: Manifest, layers: &Arc<Layers>) -> Arc<Self> {
        let committed = manifest.layers().all(|id| layers.dir.summary(id).is_ok_and(|layer| layer.committed));
        let memory = layers.lease_all(&manifest.memory);
        let disks = manifest.disks.iter().map(|disk| Disk::lease(disk, layers)).collect();
        let content = Content { manifest, memory, disks, unwritten: None };
        let stored =
            Self::with(dir, id, content, if committed { Durability::Committed } else { Durability::Local }, layers);
        tokio::spawn(stored.clone().save());
        stored
    }

    fn with(
        dir: SnapshotDir,
        id: SnapshotId,
        content: Content,
        durability: Durability,
        layers: &Arc<Layers>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id,
            resources: content.manifest.resources,
            purpose: content.manifest.purpose.clone(),
            dir,
            layers: layers.clone(),
            content: Mutex::new(content),
            writing: Mutex::default(),
            discarded: CancellationToken::new(),
            saved: watch::Sender::new(Saved { durability, failure: None }),
        })
    }

    /// What a VM needs to start from it.
    pub(crate) async fn image(self: &Arc<Self>) -> Result<Image, Error> {
        let (content, stored) = (self.content.lock().clone(), self.clone());
        blocking(move || {
            let read = || stored.dir.state(&stored.id, &content.manifest).map(Arc::from);
            let state = content.unwritten.clone().map_or_else(read, Ok)?;
            Ok::<_, Error>(content.into_image(state))
        })
        .await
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
            Some(Saved { failure: Some(failure), .. }) => Err(Error::Unsaved(failure.clone())),
            _ => Err(Error::Unsaved("it was deleted".into())),
        }
    }

    /// Takes it through the levels, and tries again after a failure, until it is committed or discarded.
    pub(super) async fn save(self: Arc<Self>) {
        let mut backoff = Duration::ZERO;
        while !self.discarded.is_cancelled() {
            let level = match self.saved.borrow().durability {
                Durability::Resident => Durability::Local,
                Durability::Local => Durability::Committed,
                Durability::Committed => return,
            };
            let stored = self.clone();
            match blocking(move || stored.raise(level)).await {
                Ok(()) if self.discarded.is_cancelled() => {}
                Ok(()) => drop(self.saved.send_replace(Saved { durability: level, failure: None })),
                Err(error) => {
                    tracing::warn!(snapshot = %self.id, "cannot save it: {}", describe(&error));
                    self.saved.send_modify(|saved| saved.failure = Some(describe(&error)));
                    backoff = longer(backoff);
                    self.discarded.run_until_cancelled(tokio::time::sleep(backoff)).await;
                }
            }
        }
    }

    fn raise(&self, level: Durability) -> Result<(), Error> {
        let image = self.content.lock().clone().into_image(Arc::default());
        for layer in image.layers().take_while(|_| !self.discarded.is_cancelled()) {
            self.layers.save(layer, level)?;
        }
        // Compaction may have changed the stacks meanwhile, but it brings in only committed layers.
        let _writing = self.writing.lock();
        let Content { manifest, unwritten, .. } = self.content.lock().clone();
        if let Some(state) = unwritten.filter(|_| !self.discarded.is_cancelled()) {
            self.dir.save(&self.id, &manifest, &state)?;
            self.content.lock().unwritten = None;
        }
        Ok(())
    }

    /// Moves it onto the layers that compaction has made. It blocks.
    pub(super) fn shorten(&self) -> Result<(), Error> {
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
        Ok(())
    }

    /// Once this returns, none of its files is written again. It blocks.
    pub(super) fn stop_writing(&self) {
        self.discarded.cancel();
        drop(self.writing.lock());
    }
}

impl Content {
    fn into_image(self, state: Arc<[u8]>) -> Image {
        let Manifest { platform, control_version, resources, .. } = self.manifest;
        Image { platform, control_version, resources, memory: self.memory, disks: self.disks, state }
    }
}

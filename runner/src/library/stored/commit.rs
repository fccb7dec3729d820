//! Taking an entry to the repository, and what is kept beside its manifest about that.

use std::{
    fs,
    sync::Arc,
    time::{Duration, SystemTime},
};

use hotbed_images::{
    Context,
    layer::Chunks,
    snapshot::{Manifest, hash},
};
use hotbed_protocol::node::Durability;

use super::{Key, Library, Stored};
use crate::error::{Error, apart, describe, gently};

/// Has the hash of the manifest that the repository has. Losing it costs one upload.
const COMMITTED_FILE: &str = "committed";
const WORKING_SET_FILE: &str = "working-set";
/// A step that is in use is written again this many times within the time for which steps are kept.
const RENEWALS: u32 = 8;

/// The last write of an entry to the repository.
#[derive(Debug, Clone)]
pub(super) struct Commit {
    manifest_blake3: String,
    pub(super) at: SystemTime,
}

fn hash_of(manifest: &Manifest) -> String {
    hash(manifest.encode().unwrap_or_default())
}

impl Stored {
    /// One that the repository has, and whose layers are known here. It blocks.
    pub(in crate::library) fn summoned(
        library: &Library,
        key: &Key,
        manifest: Manifest,
        state: &[u8],
        working_set: Chunks,
    ) -> Result<Arc<Self>, hotbed_images::Error> {
        let (dir, id) = library.place(key);
        dir.save(&id, &manifest, state)?;
        let stored = Self::found(library, key, manifest.clone());
        // When it was written is not known, so a step is renewed.
        stored.note_commit(&manifest, SystemTime::UNIX_EPOCH);
        stored.saved.send_modify(|saved| saved.durability = Durability::Committed);
        stored.write_working_set(&working_set)?;
        Ok(stored)
    }

    pub(super) fn read_commit(&self) -> Option<Commit> {
        let path = self.dir.file(&self.id, COMMITTED_FILE);
        Some(Commit { manifest_blake3: fs::read_to_string(&path).ok()?, at: path.metadata().ok()?.modified().ok()? })
    }

    fn note_commit(&self, manifest: &Manifest, at: SystemTime) {
        let (_writing, manifest_blake3) = (self.writing.lock(), hash_of(manifest));
        if !self.discarded.is_cancelled() {
            let _ = fs::write(self.dir.file(&self.id, COMMITTED_FILE), &manifest_blake3);
            *self.commit.lock() = Some(Commit { manifest_blake3, at });
        }
    }

    pub(in crate::library) fn is_in_repository(&self) -> bool {
        self.commit.lock().is_some() && !self.discarded.is_cancelled()
    }

    /// Whether the repository lacks it, has it on the layers from before a compaction, or would let it expire.
    pub(super) fn is_due(&self) -> bool {
        let Some(commit) = self.commit.lock().clone() else { return true };
        let idle = self.last_use().duration_since(commit.at).unwrap_or(Duration::ZERO);
        (matches!(self.key, Key::Step(_)) && idle > self.remote.keep_steps / RENEWALS)
            || commit.manifest_blake3 != hash_of(&self.content.lock().manifest)
    }

    /// Uploads its layers, and then itself. The threads have a low priority, and nothing waits for them at a stop.
    pub(super) async fn upload(self: &Arc<Self>) -> Result<(), Error> {
        let (content, stored) = (self.content.lock().clone(), self.clone());
        let content = gently(move || {
            content
                .layers()
                .take_while(|_| !stored.discarded.is_cancelled())
                .try_for_each(|it| stored.layers.hash(it))?;
            stored.layers.holds.hold(&Vec::from_iter(content.manifest.layers().cloned()))?;
            Ok::<_, Error>(content)
        });
        let (content, stored) = (content.await?, self.clone());
        let _permit = self.remote.uploads.acquire().await;
        gently(move || {
            let (stop, repository) = (|| stored.discarded.is_cancelled(), &stored.remote.repository);
            content
                .layers()
                .try_for_each(|layer| stored.layers.upload(layer, content.manifest.is_secret(&layer.id), &stop))?;
            let ((shelf, id), manifest) = (stored.key.place(), &content.manifest);
            stored.remote.turn(&stored.key).take(|| {
                if stop() {
                    return Ok(());
                }
                // A snapshot that another node has deleted must not come back.
                let is_again = matches!(stored.key, Key::Snapshot(_)) && stored.is_in_repository();
                if !is_again || repository.entry(shelf, &id)?.is_some() {
                    repository.put_entry(shelf, &id, manifest, &stored.dir.state(&id, manifest)?)?;
                }
                stored.note_commit(manifest, SystemTime::now());
                Ok(())
            })
        })
        .await
    }

    /// The VMM's state from the repository, after the file here gave `error`.
    pub(super) async fn state_from_repository(self: &Arc<Self>, error: Error) -> Result<Vec<u8>, Error> {
        if !self.is_in_repository() {
            return Err(error);
        }
        tracing::warn!("{}; it is fetched again", describe(&error));
        let (stored, (shelf, id)) = (self.clone(), self.key.place());
        let found = apart(move || stored.remote.repository.entry(shelf, &id)).await?;
        let wanted = self.content.lock().manifest.state_blake3.clone();
        found.filter(|(manifest, _)| manifest.state_blake3 == wanted).map(|(_, state)| state).ok_or(error)
    }

    /// What it reads as it starts, as far as that is known. It blocks.
    pub(crate) fn working_set(&self) -> Chunks {
        let text = fs::read(self.dir.file(&self.id, WORKING_SET_FILE)).unwrap_or_default();
        serde_json::from_slice(&text).unwrap_or_default()
    }

    /// Stores that, here and in the repository. It must be on disk, and it blocks.
    pub(crate) fn set_working_set(&self, chunks: &Chunks) -> Result<(), hotbed_images::Error> {
        self.write_working_set(chunks)?;
        self.remote.turn(&self.key).take(|| match self.discarded.is_cancelled() {
            true => Ok(()),
            false => self.remote.repository.put_working_set(&self.id, chunks),
        })
    }

    fn write_working_set(&self, chunks: &Chunks) -> Result<(), hotbed_images::Error> {
        let (_writing, path) = (self.writing.lock(), self.dir.file(&self.id, WORKING_SET_FILE));
        if chunks.is_empty() || self.discarded.is_cancelled() {
            return Ok(());
        }
        fs::write(&path, serde_json::json!(chunks).to_string()).context("write", &path)
    }
}

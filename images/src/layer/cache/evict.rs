//! Keeping the cache within its bound, by dropping what was used longest ago.

use std::{
    collections::BTreeMap,
    fs::File,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use hotbed_protocol::LayerId;

use super::{Cache, Layer};
use crate::{
    Context, Error,
    layer::{packs::PACK, space, sparse::release_space},
};

/// Eviction frees this share of the bound beyond what is needed, since choosing looks at every chunk.
const SLACK: u64 = 16;

/// Space in the cache that is promised, until this is dropped.
pub(in crate::layer) struct Room<'a>(&'a AtomicU64, u64);

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

enum Victim<'a> {
    Chunk(&'a LayerId, usize),
    Piece([u8; 32]),
}

impl Cache {
    /// Makes room for `bytes`, if that is possible. The caller must hold no layer steady.
    pub(in crate::layer) fn reserve(&self, bytes: u64) -> Option<Room<'_>> {
        let (_evicting, most) = (self.evicting.lock(), self.bound().checked_sub(bytes)?);
        let used = || self.used.load(Ordering::Relaxed);
        if used() > most {
            self.evict_coldest(used().saturating_sub(most.saturating_sub(self.bound() / SLACK)));
        }
        (used() <= most).then(|| {
            self.used.fetch_add(bytes, Ordering::Relaxed);
            Room(&self.used, bytes)
        })
    }

    /// Takes in the layers that have been uploaded, forgets those that have been removed, and gets back within the bound.
    pub(crate) fn tidy(&self) -> Result<(), Error> {
        let dir = self.dir()?;
        let known: Vec<_> = self.layers.lock().keys().cloned().collect();
        let mut uploaded = dir.uploaded()?;
        for gone in known.iter().filter(|id| !uploaded.remove(id)) {
            self.layers.lock().remove(gone);
        }
        for id in uploaded.iter().filter(|id| !dir.stays_whole(id)) {
            // Its files may be on their way in or out.
            let _ = dir.layer(id).inspect_err(|error| tracing::debug!("cannot look at a layer: {}", error.describe()));
        }
        if let Some(free) = space::free_bytes(File::open(&dir.path).context("open", &dir.path)?) {
            let bound = space::cache_bound(self.used.load(Ordering::Relaxed), free, self.reserved_bytes());
            self.bound_by_space.store(bound, Ordering::Relaxed);
        }
        self.tick();
        self.reserve(0);
        Ok(())
    }

    /// Drops all that the cache has of these layers.
    pub(crate) fn evict(&self, layers: &[LayerId]) -> Result<(), Error> {
        for id in layers {
            let layer = self.dir()?.layer(id)?;
            evict_chunks(&layer, &Vec::from_iter(0..layer.chunk_count()));
        }
        Ok(())
    }

    fn evict_coldest(&self, bytes: u64) {
        let layers = self.layers.lock().clone();
        let mut all: Vec<_> = self.pieces.list().map(|(key, len, stamp)| (stamp, len, Victim::Piece(key))).collect();
        for (id, slots) in &layers {
            all.extend(slots.present().map(|(chunk, stamp)| (stamp, slots.len(chunk), Victim::Chunk(id, chunk))));
        }
        all.sort_by_key(|(stamp, ..)| *stamp);
        let (mut chosen, mut freed) = (BTreeMap::<_, Vec<_>>::new(), 0);
        for (_, len, victim) in all {
            if freed >= bytes {
                break;
            }
            freed += len;
            match victim {
                Victim::Chunk(id, chunk) => chosen.entry(id).or_default().push(chunk),
                Victim::Piece(key) => self.evict_piece(&key),
            }
        }
        for (id, mut chunks) in chosen {
            chunks.sort_unstable();
            match self.dir().and_then(|dir| dir.layer(id)) {
                Ok(layer) => evict_chunks(&layer, &chunks),
                Err(_) => drop(self.layers.lock().remove(id)),
            }
        }
    }
}

/// The chunks are in order. Readers get their turn between packs.
fn evict_chunks(layer: &Layer, chunks: &[usize]) {
    for run in chunks.chunk_by(|&a, &b| a + 1 == b && b % PACK != 0) {
        evict_run(layer, run[0]..run[0] + run.len());
    }
}

pub(super) fn evict_run(layer: &Layer, chunks: Range<usize>) {
    let Some(cached) = layer.cached.get() else { return };
    let _alone = layer.steady.write();
    // Between the places of neighbouring chunks the file has nothing, so one hole does for all.
    if let Some(hole) = layer.places(chunks.clone()).reduce(|first, last| first.start..last.end) {
        release_space(&cached.writer, hole);
    }
    for chunk in chunks {
        layer.checked[chunk].store(false, Ordering::Release);
        cached.slots.set(chunk, 0);
    }
}

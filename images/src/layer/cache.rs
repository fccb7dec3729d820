//! The node's cache: every byte that could be fetched again, within one bound.
//!
//! A chunk is cached in its layer's own data file, and is evicted by punching a hole there. So a layer that was made
//! on this node joins the cache without a copy, once the repository has it. Nothing here is written down: what is cached
//! is read from the files' holes, and the hashes decide whether it is right.

mod evict;
mod steer;

use std::{
    collections::HashMap,
    fs::{File, OpenOptions},
    ops::Range,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::PathBuf,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use hotbed_protocol::LayerId;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::{
    CHUNK, LayerDir,
    fetch::{Fetched, Source},
    pieces::Pieces,
    remote::stays_whole,
    sealed::Layer,
    sparse,
};
use crate::{Context, Error, oci::Registries, parallel::Background, peers::Peers};

/// How full a node's cache is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheUsage {
    /// The most that it keeps.
    pub bound_bytes: u64,
    /// What it has now.
    pub used_bytes: u64,
    /// How much of packs the store has downloaded since it started, as they are stored.
    pub fetched_bytes: u64,
    /// How much it has had from peers, which send chunks as they are read.
    #[serde(default)]
    pub peer_bytes: u64,
}

#[derive(Debug)]
pub(crate) struct Cache {
    bound: AtomicU64,
    /// What the host's free space allowed at the last tidying.
    bound_by_space: AtomicU64,
    /// How much of the filesystem the runner keeps for pauses.
    reserved: AtomicU64,
    /// With the room that is promised to chunks and pieces on their way in.
    pub(super) used: Arc<AtomicU64>,
    fetched: AtomicU64,
    pub(super) from_peers: AtomicU64,
    pub(super) peers: RwLock<Option<Arc<Peers>>>,
    pub(super) changing_peers: Mutex<()>,
    /// Milliseconds since 1970, as of the last miss or tidying. Reading it costs a hit nothing.
    clock: AtomicU64,
    layers: Mutex<HashMap<LayerId, Arc<Slots>>>,
    pub(super) pieces: Pieces,
    /// Held while room is made.
    evicting: Mutex<()>,
    /// The last failed read of each layer that has had one lately.
    failures: Mutex<HashMap<LayerId, (Instant, String)>>,
    pub(super) registries: RwLock<Option<Registries>>,
    pub(super) threads: Background,
    pub(super) this: Weak<Self>,
    dir: OnceLock<Weak<LayerDir>>,
}

/// What the cache has of one layer, whether that is open or not.
#[derive(Debug)]
struct Slots {
    /// When each chunk was last used, or 0 if it is missing.
    stamps: Vec<AtomicU64>,
    data_len: u64,
    used: Arc<AtomicU64>,
}

impl Slots {
    fn len(&self, chunk: usize) -> u64 {
        CHUNK.min(self.data_len - chunk as u64 * CHUNK)
    }

    fn bytes(&self) -> u64 {
        self.present().map(|(chunk, _)| self.len(chunk)).sum()
    }

    fn present(&self) -> impl Iterator<Item = (usize, u64)> {
        self.stamps.iter().map(|stamp| stamp.load(Relaxed)).enumerate().filter(|(_, stamp)| *stamp != 0)
    }

    fn set(&self, chunk: usize, stamp: u64) {
        match (self.stamps[chunk].swap(stamp, Relaxed), stamp) {
            (0, 1..) => self.used.fetch_add(self.len(chunk), Relaxed),
            (1.., 0) => self.used.fetch_sub(self.len(chunk), Relaxed),
            _ => 0,
        };
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes(), Relaxed);
    }
}

/// An open layer's part in the cache.
#[derive(Debug)]
pub(super) struct Cached {
    slots: Arc<Slots>,
    writer: File,
}

impl Cached {
    pub(super) fn has(&self, chunk: usize) -> bool {
        self.slots.stamps[chunk].load(Relaxed) != 0
    }

    /// The chunks must be in the data file, and the layer held steady.
    pub(super) fn touch(&self, chunks: Range<usize>, source: &Source) {
        let now = source.cache.as_ref().map_or(1, |cache| cache.now());
        chunks.for_each(|chunk| self.slots.set(chunk, now));
    }
}

pub(super) fn millis(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64).max(1)
}

impl Cache {
    /// It has no bound until it is given one.
    pub(super) fn open(pieces: PathBuf) -> Result<Arc<Self>, Error> {
        let (pieces, threads) = (Pieces::open(pieces)?, Background::new("fetch")?);
        Ok(Arc::new_cyclic(|this| Self {
            bound: u64::MAX.into(),
            bound_by_space: u64::MAX.into(),
            reserved: 0.into(),
            used: Arc::new(pieces.bytes().into()),
            fetched: 0.into(),
            from_peers: 0.into(),
            peers: RwLock::default(),
            changing_peers: Mutex::default(),
            clock: millis(SystemTime::now()).into(),
            layers: Mutex::default(),
            pieces,
            evicting: Mutex::default(),
            failures: Mutex::default(),
            registries: RwLock::default(),
            threads,
            this: this.clone(),
            dir: OnceLock::new(),
        }))
    }

    pub(super) fn serve(&self, dir: &Arc<LayerDir>) {
        let _ = self.dir.set(Arc::downgrade(dir));
    }

    pub(super) fn dir(&self) -> Result<Arc<LayerDir>, Error> {
        self.dir.get().and_then(Weak::upgrade).ok_or_else(|| Error::Store("it is stopping".into()))
    }

    pub(super) fn bound(&self) -> u64 {
        self.bound.load(Relaxed).min(self.bound_by_space.load(Relaxed))
    }

    pub(super) fn reserved_bytes(&self) -> u64 {
        self.reserved.load(Relaxed)
    }

    pub(crate) fn set_reserved_bytes(&self, bytes: u64) {
        self.reserved.store(bytes, Relaxed);
    }

    /// The runtime for work that may wait for the network.
    pub(crate) fn runtime(&self) -> &tokio::runtime::Handle {
        self.threads.handle()
    }

    pub(super) fn now(&self) -> u64 {
        self.clock.load(Relaxed)
    }

    /// Moves the clock on, and gives a time that nothing has had yet.
    pub(super) fn tick(&self) -> u64 {
        self.clock.fetch_max(millis(SystemTime::now()), Relaxed);
        self.clock.fetch_add(1, Relaxed) + 1
    }

    pub(super) fn count_fetched(&self, bytes: u64) {
        self.fetched.fetch_add(bytes, Relaxed);
    }

    /// Does `work` on a thread that may wait for the network.
    pub(crate) fn in_background(&self, work: impl FnOnce(&Self) + Send + 'static) {
        let this = self.this.clone();
        self.threads.handle().spawn_blocking(move || this.upgrade().map(|cache| work(&cache)));
    }

    /// Takes a layer in, if the repository has it and it need not stay whole.
    pub(super) fn track(&self, layer: &Layer) -> Result<(), Error> {
        if layer.cached.get().is_none() {
            if layer.packs.get().is_none() || stays_whole(&layer.path) {
                return Ok(());
            }
            // Nobody may fill or evict between the look at the file and the first use of what was seen.
            let _alone = layer.steady.write();
            if layer.cached.get().is_none() {
                let _ = layer.cached.set(self.look_at(layer).context("open", &layer.path)?);
            }
        }
        if layer.cached.get().is_some_and(|it| self.layers.lock().insert(layer.id.clone(), it.slots.clone()).is_none())
        {
            self.announce(layer);
        }
        Ok(())
    }

    fn look_at(&self, layer: &Layer) -> std::io::Result<Cached> {
        let writer = OpenOptions::new().write(true).open(format!("/proc/self/fd/{}", layer.file.as_raw_fd()))?;
        let about = writer.metadata()?;
        // The layer may have been removed and summoned again since it was last open.
        let known = self.layers.lock().get(&layer.id).cloned();
        if let Some(slots) = known.filter(|slots| slots.bytes() <= about.blocks() * 512) {
            return Ok(Cached { slots, writer });
        }
        let stamps = (0..layer.chunk_count()).map(|_| AtomicU64::new(0)).collect();
        let slots = Arc::new(Slots { stamps, data_len: layer.data_len, used: self.used.clone() });
        let (written, stamp) = (sparse::written_ranges(&writer)?, millis(about.modified()?.max(about.accessed()?)));
        let is_written = |place: Range<u64>| {
            written.get(written.partition_point(|it| it.end <= place.start)).is_some_and(|it| it.start < place.end)
        };
        for chunk in (0..layer.chunk_count()).filter(|&chunk| layer.places(chunk..chunk + 1).any(is_written)) {
            slots.set(chunk, stamp);
        }
        Ok(Cached { slots, writer })
    }

    /// Keeps chunks if it can. Whoever fetched them does not depend on that.
    pub(super) fn keep(&self, layer: &Layer, fetched: &Fetched) {
        let Some(cached) = layer.cached.get() else { return };
        let Some(_room) = self.reserve(fetched.chunks.iter().map(|chunk| chunk.len() as u64).sum()) else { return };
        let (steady, now) = (layer.steady.read(), self.tick());
        for (chunk, bytes) in fetched.iter() {
            if let Err(error) = layer.write_chunk(&cached.writer, chunk, bytes) {
                tracing::debug!("cannot cache a chunk: {}", error.describe());
                drop(steady);
                return evict::evict_run(layer, chunk..chunk + 1);
            }
            cached.slots.set(chunk, now);
            layer.checked[chunk].store(true, std::sync::atomic::Ordering::Release);
        }
    }
}

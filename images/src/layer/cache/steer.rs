//! What the runner asks of the cache.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use hotbed_protocol::LayerId;

use super::{Cache, CacheUsage, Layer};
use crate::{
    Error,
    layer::{CHUNK, Chunks, fetch::MAX_RUN},
    oci::Registries,
    parallel,
};

/// How many requests fetch ahead at a time.
const FETCHES: usize = 16;
/// For how long a failed read may be what has ended a VM.
const REMEMBERED: Duration = Duration::from_secs(60);

impl Cache {
    pub(crate) fn configure(&self, bound: u64, registries: Registries) {
        self.bound.store(bound, Relaxed);
        *self.registries.write() = Some(registries);
    }

    pub(crate) fn usage(&self) -> CacheUsage {
        let (used_bytes, fetched_bytes) = (self.used.load(Relaxed), self.fetched.load(Relaxed));
        // Chunks that are being written count twice for a moment: as room, and as chunks.
        let cached = self.layers.lock().values().map(|slots| slots.bytes()).sum::<u64>() + self.pieces.bytes();
        let peer_bytes = self.from_peers.load(Relaxed);
        CacheUsage { bound_bytes: self.bound(), used_bytes: used_bytes.min(cached), fetched_bytes, peer_bytes }
    }

    /// Fetches those of some chunks that are missing, as far as they fit in half of the cache.
    pub(crate) fn prefetch(&self, chunks: &Chunks) -> Result<(), Error> {
        let (mut runs, mut room) = (Vec::new(), (self.bound() / CHUNK / 2) as usize);
        // Compaction may have replaced a layer.
        for (layer, chunks) in chunks.iter().filter_map(|(id, it)| Some((self.dir().ok()?.layer(id).ok()?, it))) {
            let missing = chunks.range(..layer.chunk_count()).copied().filter(|&chunk| !layer.may_have(chunk));
            let missing: Vec<_> = missing.take(room).collect();
            room -= missing.len();
            let neighbours = missing.chunk_by(|&a, &b| a + 1 == b && b % MAX_RUN != 0);
            runs.extend(neighbours.map(|run| (layer.clone(), run[0]..run[0] + run.len())));
        }
        self.fill(&runs, false)
    }

    /// Checks every chunk of some layers, and fetches those that are missing or damaged.
    pub(crate) fn complete(&self, layers: &[LayerId]) -> Result<(), Error> {
        let mut runs = Vec::new();
        for id in layers {
            let layer = self.dir()?.layer(id)?;
            let count = layer.chunk_count();
            runs.extend((0..count).step_by(MAX_RUN).map(|first| (layer.clone(), first..count.min(first + MAX_RUN))));
        }
        self.fill(&runs, true)
    }

    fn fill(&self, runs: &[(Arc<Layer>, Range<usize>)], check: bool) -> Result<(), Error> {
        parallel::each(runs, FETCHES, |(layer, chunks)| layer.fill(self, chunks.clone(), check)).map(drop)
    }

    /// Begins to watch some layers. The result gives the chunks that anybody has read since, the least recent first.
    pub(crate) fn watch(&self, layers: &[LayerId]) -> Result<impl FnOnce() -> Vec<(LayerId, usize)> + use<>, Error> {
        let layers = layers.iter().map(|id| self.dir()?.layer(id)).collect::<Result<Vec<_>, _>>()?;
        let since = self.tick();
        Ok(move || {
            let mut read = Vec::new();
            for layer in &layers {
                let times = layer.touched.iter().map(|touched| touched.load(Relaxed)).enumerate();
                read.extend(times.filter(|(_, time)| *time >= since).map(|(chunk, time)| (time, &layer.id, chunk)));
            }
            read.sort_unstable();
            read.into_iter().map(|(_, id, chunk)| (id.clone(), chunk)).collect()
        })
    }

    pub(in crate::layer) fn note_failure(&self, layer: &LayerId, error: &Error) {
        if !matches!(error, Error::Miss) {
            let mut failures = self.failures.lock();
            failures.retain(|_, (at, _)| at.elapsed() < REMEMBERED);
            failures.insert(layer.clone(), (Instant::now(), error.describe()));
        }
    }

    /// Why a read of one of these layers has failed lately, if one has.
    pub(crate) fn failure(&self, layers: &[LayerId]) -> Option<String> {
        let failures = self.failures.lock();
        let recent = layers.iter().filter_map(|id| failures.get(id)).filter(|(at, _)| at.elapsed() < REMEMBERED);
        recent.max().map(|(_, reason)| reason.clone())
    }
}

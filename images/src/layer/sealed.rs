//! Reading one sealed layer, and checking it against its hashes.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use hotbed_protocol::LayerId;
use parking_lot::{Mutex, RwLock};

use super::{
    CHUNK, Cache, Wait,
    cache::Cached,
    dir::{INDEX, PACKS},
    extents::part,
    fetch::{Fetched, Fetching, Source},
    index::{Hash, Index, Kind},
    packs::Packs,
};
use crate::{Context, Error, overlaybd};

/// A data extent, and how much data lies before it.
#[derive(Debug)]
struct Run {
    bytes: Range<u64>,
    packed: u64,
}

#[derive(Debug)]
pub(super) struct Layer {
    pub(super) id: LayerId,
    /// Without its hashes.
    pub(super) index: Index,
    pub(super) file: File,
    pub(super) path: PathBuf,
    runs: Vec<Run>,
    pub(super) data_len: u64,
    /// These three are set in this order, as the layer is hashed, uploaded, and taken into the cache.
    pub(super) hashes: OnceLock<Vec<Hash>>,
    pub(super) packs: OnceLock<Packs>,
    pub(super) cached: OnceLock<Cached>,
    /// For each chunk, whether it has matched its hash since the layer was opened, and has not been evicted since.
    pub(super) checked: Vec<AtomicBool>,
    /// When each chunk was last read, by the cache's clock.
    pub(super) touched: Vec<AtomicU64>,
    /// Shared by those who read or fill the data file, and taken alone to evict from it.
    pub(super) steady: RwLock<()>,
    pub(super) source: Arc<Source>,
    pub(super) fetching: Mutex<Fetching>,
    /// What a process without the cache has read last.
    recent: Mutex<Fetched>,
    pub(super) overlaybd: Mutex<Option<Arc<overlaybd::Disk>>>,
}

impl Layer {
    pub(super) fn new(id: LayerId, mut index: Index, file: File, path: PathBuf, source: Arc<Source>) -> Self {
        let (mut runs, mut data_len) = (Vec::new(), 0);
        for (bytes, _) in index.extents.iter().filter(|(_, kind)| *kind == Kind::Data) {
            let packed = data_len;
            data_len += bytes.end - bytes.start;
            runs.push(Run { bytes, packed });
        }
        let chunks = 0..data_len.div_ceil(CHUNK);
        Self {
            hashes: index.hashes.take().map(OnceLock::from).unwrap_or_default(),
            packs: OnceLock::new(),
            cached: OnceLock::new(),
            checked: chunks.clone().map(|_| AtomicBool::new(false)).collect(),
            touched: chunks.map(|_| AtomicU64::new(0)).collect(),
            steady: RwLock::default(),
            fetching: Mutex::default(),
            recent: Mutex::default(),
            overlaybd: Mutex::default(),
            id,
            index,
            file,
            path,
            runs,
            data_len,
            source,
        }
    }

    pub(super) fn chunk_count(&self) -> usize {
        self.checked.len()
    }

    pub(super) fn chunk_len(&self, chunk: usize) -> u64 {
        CHUNK.min(self.data_len - chunk as u64 * CHUNK)
    }

    /// Learns whether the layer has been hashed or uploaded since it was opened.
    pub(super) fn catch_up(&self) -> Result<(), Error> {
        if !self.find_packs()? && self.hashes.get().is_none() {
            let path = self.path.with_extension(INDEX);
            if let Some(hashes) = Index::decode(&fs::read(&path).context("read", &path)?, &path)?.hashes {
                let _ = self.hashes.set(hashes);
            }
        }
        Ok(())
    }

    /// Whether the layer is in the repository.
    pub(super) fn find_packs(&self) -> Result<bool, Error> {
        if self.packs.get().is_none() {
            let path = self.path.with_extension(PACKS);
            let (index, packs) = match fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
                bytes => Packs::decode(&self.id, &bytes.context("read", &path)?, &path)?,
            };
            let _ = self.hashes.set(index.hashes.unwrap_or_default());
            let _ = self.packs.set(packs);
        }
        Ok(true)
    }

    /// Reads bytes that lie within one of this layer's data extents.
    pub(super) fn read(self: &Arc<Self>, buf: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        let Some(cache) = &self.source.cache else { return self.read_beside_cache(buf, offset) };
        let outcome = match &self.index.overlaybd {
            Some(_) if wait == Wait::No => Err(Error::Miss),
            Some(descriptor) => cache.open_overlaybd(self, descriptor).and_then(|disk| disk.read_at(buf, offset)),
            None => self.read_through(cache, buf, offset, wait),
        };
        outcome.inspect_err(|error| cache.note_failure(&self.id, error))
    }

    fn read_through(self: &Arc<Self>, cache: &Cache, buf: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        let (packed, chunks) = self.locate(offset, buf.len());
        self.touched[chunks.clone()].iter().for_each(|touched| touched.store(cache.now(), Ordering::Relaxed));
        if self.read_local(buf, offset, chunks.clone())? {
            return Ok(());
        } else if wait == Wait::No {
            return Err(Error::Miss);
        }
        let (until, mut fetched) = (self.read_ahead(cache, chunks.clone()), Fetched::default());
        for chunk in chunks {
            let piece = overlap(chunk, packed, buf.len());
            let (at, buf) = (offset + piece.start - packed, part(buf, packed, &piece));
            while !fetched.copy_to(buf, piece.start) && !self.read_local(buf, at, chunk..chunk + 1)? {
                fetched = self.fetch(cache, chunk..until)?;
            }
        }
        Ok(())
    }

    /// Reads from the data file, and says whether that had the bytes.
    pub(super) fn read_local(&self, buf: &mut [u8], offset: u64, chunks: Range<usize>) -> Result<bool, Error> {
        let _steady = self.steady.read();
        let mut read = || {
            for chunk in chunks.clone().filter(|&chunk| !self.checked[chunk].load(Ordering::Acquire)) {
                if self.hashes.get().is_some() {
                    if !self.may_have(chunk) {
                        return Ok(false);
                    }
                    self.checked_chunk(chunk)?;
                    self.checked[chunk].store(true, Ordering::Release);
                }
            }
            self.cached.get().inspect(|cached| cached.touch(chunks.clone(), &self.source));
            self.file.read_exact_at(buf, offset).context("read", &self.path).map(|()| true)
        };
        read().or_else(|error| {
            if !self.find_packs()? {
                return Err(error);
            }
            tracing::warn!("{}; it is fetched again", error.describe());
            self.checked[chunks.clone()].iter().for_each(|checked| checked.store(false, Ordering::Release));
            Ok(false)
        })
    }

    /// For a process that cannot keep the cache from evicting. It believes only bytes that it has hashed itself, or that
    /// it read before the layer was in the repository.
    fn read_beside_cache(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        if self.index.overlaybd.is_some() {
            return Err(Error::Store("only it can read an overlaybd image".into()));
        }
        if self.hashes.get().is_none() {
            self.file.read_exact_at(buf, offset).context("read", &self.path)?;
            if !self.find_packs()? {
                return Ok(());
            }
        }
        let ((packed, chunks), mut recent) = (self.locate(offset, buf.len()), self.recent.lock());
        for chunk in chunks {
            let piece = overlap(chunk, packed, buf.len());
            while !recent.copy_to(part(buf, packed, &piece), piece.start) {
                *recent = self.read_or_download(chunk)?;
            }
        }
        Ok(())
    }

    /// Where bytes of a data extent are in the data laid end to end, and the chunks that have them.
    fn locate(&self, offset: u64, len: usize) -> (u64, Range<usize>) {
        let run = &self.runs[self.runs.partition_point(|run| run.bytes.end <= offset)];
        let packed = run.packed + offset - run.bytes.start;
        (packed, (packed / CHUNK) as usize..(packed + len as u64).div_ceil(CHUNK) as usize)
    }

    /// The ranges of the data file that hold some chunks, in order.
    pub(super) fn places(&self, chunks: Range<usize>) -> impl Iterator<Item = Range<u64>> {
        let (start, end) = (chunks.start as u64 * CHUNK, chunks.end as u64 * CHUNK);
        let runs = &self.runs[self.runs.partition_point(|run| run.packed <= start).saturating_sub(1)..];
        runs.iter().take_while(move |run| run.packed < end).map(move |Run { bytes, packed }| {
            bytes.start + start.saturating_sub(*packed)..bytes.end.min(bytes.start + end - packed)
        })
    }

    /// The index, with a hash for each chunk of the data as it is now.
    pub(super) fn hashed_index(&self) -> Result<Index, Error> {
        let hash = |chunk| Ok(blake3::hash(&self.chunk(chunk)?).into());
        let hashes = match self.hashes.get() {
            Some(hashes) => hashes.clone(),
            None => (0..self.chunk_count()).map(hash).collect::<Result<_, Error>>()?,
        };
        Ok(Index { hashes: Some(hashes), ..self.index.clone() })
    }

    /// Checks every chunk, if they have hashes and the data file is their only copy.
    pub(super) fn verify(&self) -> Result<(), Error> {
        if self.hashes.get().is_none() || self.packs.get().is_some() {
            return Ok(());
        }
        let checked = (0..self.chunk_count()).try_for_each(|chunk| self.checked_chunk(chunk).map(drop));
        checked.or_else(|error| if self.find_packs()? { Ok(()) } else { Err(error) })
    }

    /// A chunk from the data file, if it matches its hash.
    pub(super) fn checked_chunk(&self, chunk: usize) -> Result<Vec<u8>, Error> {
        let bytes = self.chunk(chunk)?;
        self.check(chunk, &bytes).map(|()| bytes)
    }

    pub(super) fn check(&self, chunk: usize, bytes: &[u8]) -> Result<(), Error> {
        match self.hashes.get().and_then(|hashes| hashes.get(chunk)) {
            Some(hash) if blake3::hash(bytes) == *hash => Ok(()),
            _ => Err(Error::damaged(&self.path, format!("chunk {chunk} does not match its hash"))),
        }
    }

    fn chunk(&self, chunk: usize) -> Result<Vec<u8>, Error> {
        let (mut bytes, mut filled) = (vec![0; self.chunk_len(chunk) as usize], 0);
        for place in self.places(chunk..chunk + 1) {
            let end = filled + (place.end - place.start) as usize;
            self.file.read_exact_at(&mut bytes[filled..end], place.start).context("read", &self.path)?;
            filled = end;
        }
        Ok(bytes)
    }
}

/// What a chunk has of the `len` bytes from `packed` on.
fn overlap(chunk: usize, packed: u64, len: usize) -> Range<u64> {
    packed.max(chunk as u64 * CHUNK)..(packed + len as u64).min((chunk as u64 + 1) * CHUNK)
}

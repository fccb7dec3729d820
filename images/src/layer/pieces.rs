//! The cache's pieces of overlaybd images: a file each, which begins with a hash of its key and its bytes.

use std::{
    collections::{HashMap, VecDeque},
    fs,
    io::Write,
    path::PathBuf,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{BLOCK, Cache, cache::millis, dir::COPIED, sealed::Layer};
use crate::{
    Context, Error, files, oci,
    overlaybd::{self, ImageCopy, PieceCache},
};

/// How many bytes of pieces stay in memory, so that small reads need not hash a whole piece each.
const IN_MEMORY: usize = 16 << 20;

type Key = [u8; 32];
/// A fetch that every reader of its piece waits for.
type Flight = Arc<OnceLock<Result<Bytes, Error>>>;

#[derive(Debug)]
pub(super) struct Pieces {
    dir: PathBuf,
    /// The space that each takes, and when it was last used.
    kept: Mutex<HashMap<Key, (u64, u64)>>,
    recent: Mutex<VecDeque<(Key, Bytes)>>,
    flights: Mutex<HashMap<Key, Flight>>,
}

impl Pieces {
    pub(super) fn open(dir: PathBuf) -> Result<Self, Error> {
        files::create_private_dir(&dir)?;
        let mut kept = HashMap::new();
        for path in files::entries(&dir)? {
            let key = path.file_name().and_then(|name| Key::try_from(hex::decode(name.as_encoded_bytes()).ok()?).ok());
            match key.zip(path.metadata().and_then(|it| Ok((it.len(), it.modified()?))).ok()) {
                Some((key, (len, at))) => drop(kept.insert(key, (len.next_multiple_of(BLOCK), millis(at)))),
                None => files::remove(&path)?,
            }
        }
        Ok(Self { dir, kept: Mutex::new(kept), recent: Mutex::default(), flights: Mutex::default() })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.kept.lock().values().map(|(len, _)| len).sum()
    }

    /// The key of each, the space that it takes, and when it was last used.
    pub(super) fn list(&self) -> impl Iterator<Item = (Key, u64, u64)> {
        self.kept.lock().clone().into_iter().map(|(key, (len, stamp))| (key, len, stamp))
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.dir.join(hex::encode(key))
    }

    fn read(&self, key: &Key) -> Option<Bytes> {
        let mut file = Bytes::from(fs::read(self.path(key)).ok()?);
        let bytes = file.split_off(file.len().min(blake3::OUT_LEN));
        (blake3::keyed_hash(key, &bytes) == file[..]).then_some(bytes)
    }

    fn write(&self, key: &Key, bytes: &[u8]) -> std::io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
        file.write_all(blake3::keyed_hash(key, bytes).as_bytes())?;
        file.write_all(bytes)?;
        Ok(file.persist(self.path(key)).map(drop)?)
    }

    fn remember(&self, key: Key, bytes: &Bytes) {
        let (mut recent, mut total) = (self.recent.lock(), 0);
        recent.push_front((key, bytes.clone()));
        recent.retain(|(_, bytes)| {
            total += bytes.len().max(BLOCK as usize * 16);
            total <= IN_MEMORY
        });
    }
}

impl Cache {
    /// The image that a layer stands for: from the repository's copy once there is one, and until then from its
    /// registry. The first call for each reads its indexes.
    pub(super) fn open_overlaybd(&self, layer: &Layer, descriptor: &str) -> Result<Arc<overlaybd::Disk>, Error> {
        let (mut disk, copied) = (layer.overlaybd.lock(), layer.path.with_extension(COPIED));
        if let Some(disk) = disk.as_ref().filter(|disk| disk.reads_the_copy() || !copied.exists()) {
            return Ok(disk.clone());
        }
        let descriptor = serde_json::from_str(descriptor).context("read the image's descriptor beside", &layer.path)?;
        let unconfigured = || oci::Error::Unavailable("the store has not been given its settings".into());
        let (registries, cache) = self.registries.read().clone().zip(self.this.upgrade()).ok_or_else(unconfigured)?;
        let runtime = self.threads.handle().clone();
        let opened = if copied.exists() {
            let copy = ImageCopy::open(layer.source.repository()?, &layer.id)?;
            overlaybd::Disk::open_copy(&descriptor, copy, cache, runtime)?
        } else {
            overlaybd::Disk::open(&descriptor, &registries, cache, runtime)?
        };
        Ok(disk.insert(Arc::new(opened)).clone())
    }

    pub(super) fn evict_piece(&self, key: &Key) {
        let mut kept = self.pieces.kept.lock();
        if let Some((len, _)) = kept.remove(key) {
            let _ = fs::remove_file(self.pieces.path(key));
            self.used.fetch_sub(len, Relaxed);
        }
    }

    fn load_piece(&self, key: &Key, fetch: &mut dyn FnMut() -> Result<Vec<u8>, Error>) -> Result<Bytes, Error> {
        if let Some(bytes) = self.pieces.read(key) {
            return Ok(bytes);
        }
        self.evict_piece(key);
        let bytes = fetch()?;
        let len = ((blake3::OUT_LEN + bytes.len()) as u64).next_multiple_of(BLOCK);
        if let Some(_room) = self.reserve(len)
            && self.pieces.write(key, &bytes).is_ok()
        {
            self.used.fetch_add(len, Relaxed);
            self.pieces.kept.lock().insert(*key, (len, self.tick()));
        }
        Ok(bytes.into())
    }
}

impl PieceCache for Cache {
    fn get(&self, key: Key, fetch: &mut dyn FnMut() -> Result<Vec<u8>, Error>) -> Result<Bytes, Error> {
        let pieces = &self.pieces;
        pieces.kept.lock().entry(key).and_modify(|(_, stamp)| *stamp = self.now());
        if let Some((_, bytes)) = pieces.recent.lock().iter().find(|(recent, _)| *recent == key) {
            return Ok(bytes.clone());
        }
        let flight = pieces.flights.lock().entry(key).or_default().clone();
        let outcome = flight.get_or_init(|| {
            let loaded = self.load_piece(&key, fetch).inspect(|bytes| pieces.remember(key, bytes));
            pieces.flights.lock().remove(&key);
            loaded
        });
        outcome.as_ref().cloned().map_err(Error::duplicate)
    }
}
